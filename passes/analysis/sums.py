"""A kernel's accumulating loop, and the matrix product that the cost model should see in it."""

from math import prod

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import integer_of
from ...hardware import cost
from ..rewriting import has_effects, result_of
from .facts import facts
from .flow import terminator
from .products import tensor_products


def _only_grows(variable: SSAValue, loop: scf.ForOp, position: int) -> bool:
    """Whether a matrix is only added to on its way round the loop, and so nothing else depends on it."""
    end, value = terminator(loop.body.block), variable
    while (use := value.get_unique_use()) and use.operation.parent is loop.body.block:
        op = use.operation
        if op is end:
            return use.index == position and len(tile.shape_of(value.type)) == 2
        if not (tile.function_of(op) == "add" or (isinstance(op, tile.MatmulOp) and use.index == 2)):
            return False
        value = op.results[0]
    return False


def summing_loop(grid: tile.GridOp) -> scf.ForOp | None:
    """The loop whose iterations could run apart and be added up: the first, if nothing is written yet."""
    for op in grid.body.ops:
        if any(map(has_effects, op.walk())):
            return None
        if isinstance(op, scf.ForOp):
            variables = op.body.block.args[1:]
            sums = all(_only_grows(x, op, position) for position, x in enumerate(variables))
            return op if variables and sums else None
    return None


def trips(start: int | None, stop: SSAValue, step: SSAValue) -> int | None:
    end, stride = integer_of(stop), integer_of(step)
    return None if start is None or end is None or not stride else max(-((start - end) // stride), 0)


def _runs_along(operand: SSAValue, axis: int) -> bool:
    load = result_of(operand, tile.LoadOp)
    return load is None or facts(load.view, likely=True).unit == load.axes.data[axis]


def problem_of(grid: tile.GridOp, loop: scf.ForOp) -> tuple[cost.Problem, cost.Tile] | None:
    """If the loop has products on the tensor cores, and the extents are known."""
    products = tensor_products(loop)
    steps = trips(integer_of(loop.lb), loop.ub, loop.step)
    counts = [trips(0, extent, step) or 0 for extent, step in zip(grid.extents, grid.steps)]
    if not (products and steps and all(counts)):
        return None
    left, right = products[0].left, products[0].right
    (rows, depth), columns = tile.shape_of(left.type), tile.shape_of(right.type)[1]
    *outer, down, across = [1, 1, *counts]
    sizes = [tile.format_of(x.type).bytes for x in (left, right)]
    problem = cost.Problem(
        down * rows,
        across * columns,
        steps * depth,
        prod(outer),
        *sizes,
        products=len(products),
        left_by_depth=_runs_along(left, 1),
        right_by_depth=_runs_along(right, 0),
    )
    return problem, cost.Tile(rows, columns, depth)
