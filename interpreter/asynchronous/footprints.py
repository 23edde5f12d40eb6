"""Which warp of a role accesses which bytes of a shared tile.

A footprint lists those bytes as the widest aligned pieces that cover them exactly, because the checker's cost
is per piece. Its offsets count from the start of the tile.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xdsl.ir import Attribute

from ...dialects import tile
from ...hardware import wgmma
from ...hardware.architectures import LANES, VECTOR_BYTES, WARPGROUP
from ...hardware.layout import offsets, replicated
from ..tile.shared import element_offsets

CACHED_FOOTPRINTS = 256  # This is more than the number of shared accesses in a kernel.


class SharedFootprint(NamedTuple):
    offsets: np.ndarray
    width: int


def _footprint(type: tile.SharedType, elements: np.ndarray) -> SharedFootprint:
    """The footprint of the elements at these byte offsets."""
    starts, width = np.unique(elements), tile.dtype_of(type).bytes
    while width < VECTOR_BYTES and len(starts) % 2 == 0:
        low, high = starts[::2], starts[1::2]
        if (low % (2 * width)).any() or (high != low + width).any():
            break
        starts, width = low, 2 * width
    return SharedFootprint(starts, width)


class Share(NamedTuple):
    """One warp's part of an ordinary access: its footprint, and the same bytes divided among its lanes."""

    footprint: SharedFootprint
    pieces: SharedFootprint
    lanes: np.ndarray


def _unspecified_shares(footprint: SharedFootprint, warps: int, write: bool) -> list[Share]:
    """Shares for an unspecified distribution. Writes are shuffled and every warp reads everything.

    A kernel that relies on one particular distribution therefore fails.
    """
    offsets, width = footprint
    if not write:
        return [Share(footprint, footprint, np.arange(len(offsets)) % LANES)] * warps
    shuffled = np.random.default_rng(0).permutation(offsets)
    parts = (SharedFootprint(shuffled[warp::warps], width) for warp in range(warps))
    return [Share(part, part, np.arange(len(part.offsets)) % LANES) for part in parts]


@lru_cache(CACHED_FOOTPRINTS)
def of_whole_tile(type: tile.SharedType, warps: int, write: bool) -> list[Share]:
    return _unspecified_shares(_footprint(type, element_offsets(type)), warps, write)


@lru_cache(CACHED_FOOTPRINTS)
def of_access(
    type: tile.SharedType, at: tuple[int, ...], held: Attribute, warps: int, write: bool
) -> list[Share]:
    """Each warp's share of a `tile.read` or `tile.write`. Every replica reads, but only the first writes."""
    if not isinstance(held, tile.RegType):
        held = tile.RegType([1] * type.rank, held, replicated([1] * type.rank, warps))
    part = element_offsets(type)[tuple(slice(x, x + extent) for x, extent in zip(at, held.shape))]
    if held.layout is None:
        return _unspecified_shares(_footprint(type, part), warps, write)
    registers, starts, origins = (offsets(digits, held.rank) for digits in held.layout.dimensions)
    acting = [lane for lane, start in enumerate(starts) if not write or starts.index(start) == lane]
    in_warp = (np.array(starts)[acting, None] + np.array(registers)).reshape(-1, held.rank)
    lanes, shares = np.repeat(acting, len(registers)), []
    for warp, origin in enumerate(origins):
        points = in_warp + origin
        real = (points < held.shape).all(axis=1) & (not write or origins.index(origin) == warp)
        elements = part[tuple(points[real].T)]
        pieces = SharedFootprint(elements, tile.dtype_of(type).bytes)
        shares.append(Share(_footprint(type, elements), pieces, lanes[real]))
    return shares


@lru_cache(CACHED_FOOTPRINTS)
def holders(held: Attribute, warps: int, replicas: bool) -> Sequence[int]:
    """The warps that hold part of a value. Without `replicas`, only an element's first holder counts."""
    if tile.is_scalar(held):
        return range(warps if replicas else 1)
    if not isinstance(held, tile.RegType) or held.layout is None:
        return range(warps)
    origins = offsets(held.layout.dimensions[-1], held.rank)[:warps]
    real = [warp for warp, origin in enumerate(origins) if np.less(origin, held.shape).all()]
    return [warp for warp in real if replicas or origins.index(origins[warp]) == warp]


@lru_cache(CACHED_FOOTPRINTS)
def of_operand(split: wgmma.WgmmaSplit, type: tile.SharedType, left: bool) -> list[SharedFootprint]:
    """What each warp of a wgmma reads: its own rows of the left operand, or its warpgroup's columns."""
    table, row_warps = element_offsets(type), split.row_groups * WARPGROUP
    if left:
        warp_rows = table.reshape(split.slabs, row_warps, -1)
        return [_footprint(type, warp_rows[:, warp]) for warp in range(row_warps)] * split.column_groups
    groups = [_footprint(type, columns) for columns in np.split(table, split.column_groups, axis=1)]
    return [footprint for footprint in groups for _ in range(row_warps)]
