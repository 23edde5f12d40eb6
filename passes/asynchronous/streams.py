"""Find the copies in a loop whose data is read only once, so that L2 should not keep it.

When one operand of a matmul is a single tile wide, each tile of the other operand has only one reader.
Streaming that operand through L2 would evict the narrow one, which every block needs. A wrong guess only
costs speed.
"""

from xdsl.dialects import scf

from ...dialects import tile, warp
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ...hardware import wgmma
from ..analysis.flow import dependencies
from ..analysis.memory import accesses_of, buffer_of


def _is_one_tile_across(copy: tile.CopyToSharedOp, loop: scf.ForOp) -> bool:
    """Whether one tile covers the operand along the axes that the loop does not step through.

    If the extent is unknown, a tile of few rows is taken to cover it, since it would not be chosen otherwise.
    """
    counter, shape = loop.body.block.args[0], tile.ViewType.of(copy.view).shape
    across = [
        extent < wgmma.ROWS if (whole := shape[axis]) is None else whole <= extent
        for axis, extent in zip(copy.axes.data, copy.extents)
        if counter not in dependencies([copy.at[axis]])
    ]
    return 0 < len(across) < len(copy.extents) and all(across)


def _is_a_row(copy: tile.CopyToSharedOp) -> bool:
    """Whether it is a vector that is only loaded as a matrix, and so is no matmul's operand."""
    buffer = buffer_of(copy.shared)
    reads = (op for op in (accesses_of(buffer.result) if buffer else ()) if isinstance(op, tile.ReadOp))
    return any(tile.shape_of(op.result.type)[:1] == (1,) for op in reads)


def is_streamed(copy: tile.CopyToSharedOp) -> bool:
    """Whether it is likely that no other block loads this copy's tiles."""
    loop = copy.parent_op()
    if copy.im2col or not isinstance(loop, scf.ForOp) or LoopSchedule.work_tiles.is_set(loop):
        return False
    thin = [
        op for op in loop.body.ops if isinstance(op, tile.CopyToSharedOp) and _is_one_tile_across(op, loop)
    ]
    return (not all(map(_is_a_row, thin)) or meets_a_vector(copy)) and copy not in thin


def meets_a_vector(copy: tile.CopyToSharedOp) -> bool:
    """Whether a loop of a merged kernel copies a few rows of a matrix at a time, to meet a vector."""
    loop = copy.parent_op()
    if not (isinstance(loop, scf.ForOp) and LaunchSchedule.ordered.is_set(warp.launch_of(copy))):
        return False
    return all(min(op.extents) < wgmma.ROWS for op in loop.body.ops if isinstance(op, tile.CopyToSharedOp))
