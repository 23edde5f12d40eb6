"""Where the boxes of a TMA (Tensor Memory Accelerator) op lie, in the tensor map and in shared memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...dialects import async_copy, tile
from ...hardware.shared_layout import byte_offset
from ...hardware.stacking import place_of
from ...hardware.tcgen05 import PAIR
from ..checker import WarpClock
from ..routine import failure
from .role import Role


def boxes(
    op: async_copy.BoxOp, role: Role, at: Sequence[int], address: int, origin: Sequence[int]
) -> Iterator[tuple[WarpClock, list[int], int]]:
    """For each box: the warp that starts its copy, its coordinates in the map, and its shared address."""
    type, box = tile.SharedType.of(op.shared), async_copy.MapType.of(op.map)
    size, minor = tile.dtype_of(type).bytes, type.minor
    per_warp, across = (op.banded, op.across) if isinstance(op, async_copy.StoreOp) else (None, None)
    for slice_number, warp in enumerate(role.warps if per_warp or across else [role.leader]):
        coordinates, point = np.array(at).astype(np.int32).tolist(), [int(x) for x in origin]
        if slice_number and across:
            coordinates[-1] += slice_number * box.shape[-1]
            point[minor] += slice_number * box.shape[-1]
            if point[minor] >= type.shape[minor]:
                return
        elif slice_number:
            assert isinstance(op, async_copy.StoreOp)
            for axis, offset in enumerate(reversed(place_of(slice_number * box.rows, op.warp_extents))):
                coordinates[-2 - axis] += offset
            point[1 - minor] += slice_number * box.rows
        in_atom = point[minor] in range(0, type.shape[minor], box.width // size)
        if not in_atom or not 0 <= point[1 - minor] <= type.shape[1 - minor] - box.rows:
            raise failure(
                op,
                f"is out of bounds: {box.rows} rows from {point} in a shared {list(type.shape)}; "
                "start a box at the first column of a panel, and keep it inside",
            )
        yield warp, coordinates, address + byte_offset(point, type.shape, size, type.swizzle_atom)


def ranks_of(op: async_copy.LoadOp, role: Role) -> Sequence[int]:
    """The ranks of the blocks that a load writes to."""
    rank, step = role.block.rank, PAIR if op.pair else 1
    return range(rank % step, len(role.block.cluster.blocks), step) if op.multicast else [rank]
