"""Find a kernel's K loop, and describe the matmul that it computes to the cost model."""

from math import prod

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from ...dialects import tile
from ...hardware import cost
from .alignment import alignment_of
from .effects import has_effects
from .flow import result_of, steps_of, terminator, work_tiles_along
from .matmuls import tensor_core_matmuls


def _is_only_added_to(variable: SSAValue, loop: scf.ForOp, position: int) -> bool:
    """Whether the loop only adds to this carried matrix, so that nothing else in the loop depends on it."""
    end, value = terminator(loop.body.block), variable
    while (use := value.get_unique_use()) and use.operation.parent is loop.body.block:
        op = use.operation
        if op is end:
            return use.index == position and len(tile.shape_of(value.type)) == 2
        if not (tile.function_of(op) == "add" or (isinstance(op, tile.MatmulOp) and use.index == 2)):
            return False
        value = op.results[0]
    return False


def k_loop_of(grid: tile.GridOp) -> scf.ForOp | None:
    """The loop whose iterations could run separately, with their results added up afterwards.

    It must be the kernel's first loop, and no op in it or before it may write to memory.
    """
    for op in grid.body.ops:
        if any(map(has_effects, op.walk())):
            return None
        if isinstance(op, scf.ForOp):
            variables = op.body.block.args[1:]
            accumulates = all(_is_only_added_to(x, op, position) for position, x in enumerate(variables))
            return op if variables and accumulates else None
    return None


def _is_contiguous_along(operand: SSAValue, axis: int) -> bool:
    load = result_of(operand, tile.LoadOp)
    return load is None or alignment_of(load.view, likely=True).unit == load.axes.data[axis]


def problem_of(grid: tile.GridOp, loop: scf.ForOp) -> tuple[cost.MatmulProblem, cost.TileShape] | None:
    """The whole matmul and its tile shape, if the loop uses the tensor cores and all extents are known."""
    matmuls = tensor_core_matmuls(loop)
    steps, counts = len(steps_of(loop) or ()), [count or 0 for count in work_tiles_along(grid)]
    if not (matmuls and steps and all(counts)):
        return None
    left, right = matmuls[0].left, matmuls[0].right
    (rows, k_size), columns = tile.shape_of(left.type), tile.shape_of(right.type)[1]
    *outer, down, across = [1, 1, *counts]
    sizes = [tile.dtype_of(x.type).bytes for x in (left, right)]
    problem = cost.MatmulProblem(
        down * rows,
        across * columns,
        steps * k_size,
        prod(outer),
        *sizes,
        matmuls=len(matmuls),
        left_k_major=_is_contiguous_along(left, 1),
        right_k_major=_is_contiguous_along(right, 0),
    )
    return problem, cost.TileShape(rows, columns, k_size)
