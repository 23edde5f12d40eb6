"""TMA loads and stores, as both checked levels perform them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...errors import CheckError
from ..tensor_map import CHUNK_BYTES, TensorMap
from .clocks import Warp
from .reports import Site, describe, report


def tma_load(
    warp: Warp,
    site: Site,
    tensor_map: TensorMap,
    coordinates: Sequence[int],
    address: int,
    barrier: int,
    ranks: Iterable[int] | None = None,
    half: int | None = None,
) -> None:
    """Copy a box to shared offset `address` and credit the mbarrier at offset `barrier`.

    Both are in each block of `ranks`; by default, in the warp's own. For pairs, the barrier is instead in
    that `half`, 0 or 1, of each such block's pair.
    """
    _check_faults(warp, site, tensor_map.fault(coordinates, address, store=False))
    warp.block.cluster.launch.memory.check_available(warp, site)
    chunks, data = tensor_map.shared_chunks(address), tensor_map.load(coordinates)
    for rank in [warp.block.rank] if ranks is None else ranks:
        block = warp.block.cluster.peer(warp, site, rank)
        owner = block if half is None else block.cluster.peer(warp, site, rank & ~1 | half)
        mbarrier = owner.mbarrier(warp, site, barrier)
        block.shared.write(warp, chunks, data, site, mbarrier.completion())
        block.shared.require_fenced_reads(warp, chunks, CHUNK_BYTES, site)
        mbarrier.complete_bytes(warp, site, tensor_map.box_bytes)


def tma_store(
    warp: Warp,
    site: Site,
    tensor_map: TensorMap,
    coordinates: Sequence[int],
    address: int,
    combine: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> None:
    """Copy a box from shared offset `address`, in the warp's bulk queue. `combine` makes it a reduction."""
    _check_faults(warp, site, tensor_map.fault(coordinates, address, store=True))
    memory, event = warp.block.cluster.launch.memory, warp.bulk.issue()
    targets, inside = tensor_map.store_targets(coordinates)
    targets, chunks = targets[inside], tensor_map.shared_chunks(address)[inside]
    data = warp.block.shared.read(warp, chunks, CHUNK_BYTES, site, event)
    if combine:
        dtype = tensor_map.array.dtype
        old = memory.read(warp, targets, CHUNK_BYTES, site)
        data = combine(old.view(dtype), data.view(dtype)).view(np.uint8)
    memory.write(warp, targets, data, site, event, atomic=combine is not None)


def _check_faults(warp: Warp, site: Site, fault: str | None) -> None:
    if fault:
        fix = "align the tile and its coordinates, or copy it without TMA"
        raise CheckError(report(f"TMA would fault with {fault}", describe(warp, site), fix=fix))
