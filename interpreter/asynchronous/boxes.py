"""Where the boxes of a TMA op lie, in the tensor map and in shared memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...dialects import async_copy, tile
from ...hardware.shared_layout import byte_offset
from ...hardware.stacking import place_of
from ...hardware.tcgen05 import PAIR
from ..checker import Warp
from ..routine import failure
from .role import Role


def boxes(
    op: async_copy.BoxOp, role: Role, at: Sequence[int], address: int, origin: Sequence[int]
) -> Iterator[tuple[Warp, list[int], int]]:
    """For each box: the warp that starts its copy, its coordinates in the map, and its shared address."""
    type, box = tile.SharedType.of(op.shared), async_copy.MapType.of(op.map)
    size, minor = tile.format_of(type).bytes, type.minor
    banded, across = (op.banded, op.across) if isinstance(op, async_copy.StoreOp) else (None, None)
    for band, warp in enumerate(role.warps if banded or across else [role.leader]):
        coordinates, point = np.array(at).astype(np.int32).tolist(), [int(x) for x in origin]
        if band and across:
            coordinates[-1] += band * box.shape[-1]
            point[minor] += band * box.shape[-1]
            if point[minor] >= type.shape[minor]:
                return
        elif band:
            assert isinstance(op, async_copy.StoreOp)
            for axis, offset in enumerate(reversed(place_of(band * box.rows, op.band_extents))):
                coordinates[-2 - axis] += offset
            point[1 - minor] += band * box.rows
        in_panel = point[minor] in range(0, type.shape[minor], box.width // size)
        if not in_panel or not 0 <= point[1 - minor] <= type.shape[1 - minor] - box.rows:
            raise failure(
                op,
                f"is out of bounds: {box.rows} rows from {point} in a shared {list(type.shape)}; "
                "start a box at the first column of a panel, and keep it inside",
            )
        yield warp, coordinates, address + byte_offset(point, type.shape, size, type.panels)


def ranks_of(op: async_copy.LoadOp, role: Role) -> Sequence[int]:
    """The blocks in which a load lands."""
    rank, step = role.block.rank, PAIR if op.pair else 1
    return range(rank % step, len(role.block.cluster.blocks), step) if op.multicast else [rank]
