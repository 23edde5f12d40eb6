"""Occupancy: how many blocks of a kernel fit on one multiprocessor at once."""

from typing import NamedTuple

from .architectures import LANES, SYSTEM_SHARED_BYTES, Architecture
from .latencies import MAX_RESIDENT_BLOCKS, MAX_RESIDENT_WARPS, QUARTERS


class Occupancy(NamedTuple):
    blocks: int
    limit: str
    """What keeps another block out."""


def occupancy(target: Architecture, warps: int, registers: float, shared_bytes: int = 0) -> Occupancy:
    """`registers` are one thread's. A warp's must all lie in one quarter of the multiprocessor."""
    blocks, limit = min(
        (
            (target.shared_bytes + SYSTEM_SHARED_BYTES) // (shared_bytes + SYSTEM_SHARED_BYTES),
            "shared memory",
        ),
        (int(target.registers // QUARTERS // (registers * LANES)) * QUARTERS // warps, "registers"),
        (MAX_RESIDENT_WARPS // warps, "warps"),
        (MAX_RESIDENT_BLOCKS, "blocks"),
        key=lambda pair: pair[0],
    )
    return Occupancy(max(blocks, 1), limit)
