"""Which warp of a role touches which bytes of a shared tile.

A footprint is in the widest aligned pieces that cover exactly those bytes, since the checker's cost is by the
piece. Its offsets count from the start of the tile.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...dialects import tile
from ...hardware import wgmma
from ...hardware.architectures import VECTOR_BYTES, WARPGROUP
from ...hardware.layout import offsets
from ..tile.shared import element_offsets

CACHED_FOOTPRINTS = 256  # More than a kernel has accesses to shared memory.


class Footprint(NamedTuple):
    offsets: np.ndarray
    width: int


def _footprint(type: tile.SharedType, elements: np.ndarray) -> Footprint:
    """Of the elements at these byte offsets."""
    starts, width = np.unique(elements), tile.format_of(type).bytes
    while width < VECTOR_BYTES and len(starts) % 2 == 0:
        low, high = starts[::2], starts[1::2]
        if (low % (2 * width)).any() or (high != low + width).any():
            break
        starts, width = low, 2 * width
    return Footprint(starts, width)


@lru_cache(CACHED_FOOTPRINTS)
def whole(type: tile.SharedType) -> Footprint:
    return _footprint(type, element_offsets(type))


def _dealt(footprint: Footprint, warps: int) -> list[Footprint]:
    """Shuffle the pieces among the warps, so that a kernel that relies on any one way to share them fails."""
    shuffled = np.random.default_rng(0).permutation(footprint.offsets)
    return [Footprint(np.sort(shuffled[warp::warps]), footprint.width) for warp in range(warps)]


@lru_cache(CACHED_FOOTPRINTS)
def of_fetch(type: tile.SharedType, warps: int) -> list[Footprint]:
    return _dealt(whole(type), warps)


@lru_cache(CACHED_FOOTPRINTS)
def of_access(
    type: tile.SharedType, at: tuple[int, ...], held: tile.RegType, warps: int, write: bool
) -> list[Footprint]:
    """For each warp, in a `tile.read` or `tile.write`. Every replica reads, and only the first writes."""
    part = element_offsets(type)[tuple(slice(x, x + extent) for x, extent in zip(at, held.shape))]
    if held.layout is None:
        return _dealt(_footprint(type, part), warps) if write else [_footprint(type, part)] * warps
    registers, lanes, origins = (offsets(digits, held.rank) for digits in held.layout.dimensions)
    in_warp = (np.array(registers)[:, None] + np.array(sorted(set(lanes)))).reshape(-1, held.rank)
    footprints = []
    for warp, origin in enumerate(origins):
        points = in_warp[:0] if write and origins.index(origin) < warp else in_warp + origin
        footprints.append(_footprint(type, part[tuple(points[(points < held.shape).all(axis=1)].T)]))
    return footprints


@lru_cache(CACHED_FOOTPRINTS)
def of_operand(split: wgmma.Split, type: tile.SharedType, left: bool) -> list[Footprint]:
    """For each warp of a wgmma: the rows of the left operand that it computes, or its warpgroup's columns."""
    table, row_warps = element_offsets(type), split.row_groups * WARPGROUP
    if left:
        bands = table.reshape(split.slabs, row_warps, -1)
        return [_footprint(type, bands[:, warp]) for warp in range(row_warps)] * split.column_groups
    groups = [_footprint(type, columns) for columns in np.split(table, split.column_groups, axis=1)]
    return [footprint for footprint in groups for _ in range(row_warps)]
