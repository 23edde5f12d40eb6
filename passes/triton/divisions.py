"""Show the lowering that the divisions which split a flat index have positive operands.

`program_id * BLOCK` may wrap round, and an argument may be zero or negative. So each element would pay for
the signs in `index // width` and `index % width`, and neighbours could not share a quotient or a vector. The
host plan rules those cases out, and the kernel then clamps its values to the ranges that they already have.
"""

from collections.abc import Iterator

from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import Builder, integer_of
from ..analysis.alignment import divisor
from ..analysis.flow import dependencies, is_tile, users
from ..rewriting import all_of
from .conversion import hoist

MAX_START = 2**30  # This leaves an i32 room for the offsets that are added to a program's first index.


def index_divisions(grid: tile.GridOp) -> list[tile.ElementwiseOp]:
    """The divisions of signed tiles by scalars. In a kernel with matmuls, their time does not matter."""
    return [
        op
        for op in ([] if all_of(tile.MatmulOp, grid) else all_of(tile.ElementwiseOp, grid))
        if op.function.data in ("div", "rem")
        and tile.dtype_of(op.result.type).kind == "signed"
        and not is_tile(op.operands[1])
    ]


def _clamp(grid: tile.GridOp, value: SSAValue, function: str, limit: int) -> None:
    clamped = Builder.before(grid).at_start(grid.body.block).apply(function, value, limit)
    value.replace_uses_with_if(
        clamped, lambda use: grid.is_ancestor(use.operation) and use.operation is not clamped.owner
    )


def _factors(value: SSAValue, among: set[SSAValue]) -> Iterator[int]:
    """The constants by which a value, in any dtype, is multiplied to give one of those."""
    for op in users(value):
        if (function := tile.function_of(op)) == "convert":
            yield from _factors(op.results[0], among)
        elif function == "mul" and op.results[0] in among:
            yield from filter(None, map(integer_of, op.operands))


def bound_divisions(grid: tile.GridOp) -> Iterator[SSAValue]:
    """Clamp the divisions' inputs, and yield the tests in the host plan that show this to change nothing."""
    plan, divisions = Builder.before(grid), index_divisions(grid)
    dividends = dependencies(op.operands[0] for op in divisions)
    for coordinate, extent in zip(grid.body.block.args, grid.extents):
        factor = max(_factors(coordinate, dividends), default=0)
        if 1 < factor <= MAX_START // 2:
            _clamp(grid, coordinate, "min", MAX_START // factor - 1)
            yield plan.apply("le", extent, MAX_START // factor)
    widths = [x for x in dict.fromkeys(op.operands[1] for op in divisions) if integer_of(x) is None]
    for width in [x for x in widths if hoist(x, grid)]:
        _clamp(grid, width, "max", divisor(width))
        yield plan.apply("gt", width, 0)
