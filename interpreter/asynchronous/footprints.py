"""Which warp of a role touches which bytes of a shared tile.

A footprint is in the widest aligned pieces that cover exactly those bytes, since the checker's cost is by the
piece. Its offsets count from the start of the tile.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xdsl.ir import Attribute

from ...dialects import tile
from ...hardware import wgmma
from ...hardware.architectures import LANES, VECTOR_BYTES, WARPGROUP
from ...hardware.layout import offsets, replicated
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


class Share(NamedTuple):
    """A warp's part in an ordinary access: its footprint, and the same bytes in pieces of one lane each."""

    footprint: Footprint
    pieces: Footprint
    lanes: np.ndarray


def _in_no_set_way(footprint: Footprint, warps: int, write: bool) -> list[Share]:
    """Writes are shuffled and every warp reads everything, so a kernel that relies on one way fails."""
    offsets, width = footprint
    if not write:
        return [Share(footprint, footprint, np.arange(len(offsets)) % LANES)] * warps
    shuffled = np.random.default_rng(0).permutation(offsets)
    parts = (Footprint(shuffled[warp::warps], width) for warp in range(warps))
    return [Share(part, part, np.arange(len(part.offsets)) % LANES) for part in parts]


@lru_cache(CACHED_FOOTPRINTS)
def of_whole_tile(type: tile.SharedType, warps: int, write: bool) -> list[Share]:
    return _in_no_set_way(_footprint(type, element_offsets(type)), warps, write)


@lru_cache(CACHED_FOOTPRINTS)
def of_access(
    type: tile.SharedType, at: tuple[int, ...], held: Attribute, warps: int, write: bool
) -> list[Share]:
    """For each warp, in a `tile.read` or `tile.write`. Every replica reads, and only the first writes."""
    if not isinstance(held, tile.RegType):
        held = tile.RegType([1] * type.rank, held, replicated([1] * type.rank, warps))
    part = element_offsets(type)[tuple(slice(x, x + extent) for x, extent in zip(at, held.shape))]
    if held.layout is None:
        return _in_no_set_way(_footprint(type, part), warps, write)
    registers, starts, origins = (offsets(digits, held.rank) for digits in held.layout.dimensions)
    acting = [lane for lane, start in enumerate(starts) if not write or starts.index(start) == lane]
    in_warp = (np.array(starts)[acting, None] + np.array(registers)).reshape(-1, held.rank)
    lanes, shares = np.repeat(acting, len(registers)), []
    for warp, origin in enumerate(origins):
        points = in_warp + origin
        real = (points < held.shape).all(axis=1) & (not write or origins.index(origin) == warp)
        elements = part[tuple(points[real].T)]
        pieces = Footprint(elements, tile.format_of(type).bytes)
        shares.append(Share(_footprint(type, elements), pieces, lanes[real]))
    return shares


@lru_cache(CACHED_FOOTPRINTS)
def of_operand(split: wgmma.Split, type: tile.SharedType, left: bool) -> list[Footprint]:
    """For each warp of a wgmma: the rows of the left operand that it computes, or its warpgroup's columns."""
    table, row_warps = element_offsets(type), split.row_groups * WARPGROUP
    if left:
        bands = table.reshape(split.slabs, row_warps, -1)
        return [_footprint(type, bands[:, warp]) for warp in range(row_warps)] * split.column_groups
    groups = [_footprint(type, columns) for columns in np.split(table, split.column_groups, axis=1)]
    return [footprint for footprint in groups for _ in range(row_warps)]
