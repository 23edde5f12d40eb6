"""Keep the axis that a reduction leaves, with extent 1, in the values that are computed from its result.

Triton drops that axis, computes on vectors, and adds it again to broadcast them. The passes for row
statistics look for the tile language's form, which has no reshapes:

    m = max(m, reshape(reduce(s)));  p = exp(s - broadcast(reshape(m)))
    m = max(m, reduce(s));           p = exp(s - broadcast(m))
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder
from ..analysis.flow import flows, is_tile, ops_of, result_of
from ..rewriting import all_of, remove_dead_code, retype

Shape = tuple[int, ...]


def _followers(op: Operation, position: int) -> Sequence[SSAValue]:
    """The values that must have the same shape as one of the op's operands."""
    holder = op.parent_op() if isinstance(op, scf.YieldOp) else op
    if isinstance(holder, scf.ForOp | scf.IfOp):
        return flows(holder)[position - len(op.operands)].targets
    return op.results if tile.function_of(op) else ()


def _kept_shapes(grid: tile.GridOp) -> dict[SSAValue, Shape]:
    reshapes = (op for op in all_of(tile.ReshapeOp, grid) if result_of(op.source, tile.ReduceOp))
    shapes: dict[SSAValue, Shape] = {op.result: tile.shape_of(op.source.type) for op in reshapes}
    pending = list(shapes)
    while pending:
        value = pending.pop(0)
        for follower in (
            x for use in value.uses for x in _followers(use.operation, use.index) if x not in shapes
        ):
            shapes[follower] = shapes[value]
            pending.append(follower)
    return shapes


def _reshaped(builder: Builder, value: SSAValue, shape: Shape) -> SSAValue:
    if splat := result_of(value, tile.SplatOp):
        return builder.broadcast(splat.source, shape)
    return builder.reshape(inner.source if (inner := result_of(value, tile.ReshapeOp)) else value, shape)


def _keep_axes(grid: tile.GridOp) -> None:
    shapes, wanted = _kept_shapes(grid), list[tuple[Operation, int, Shape]]()
    for op in ops_of(grid):
        for position, operand in enumerate(op.operands):
            if is_tile(operand):
                kept = (shapes[x] for x in _followers(op, position) if x in shapes)
                wanted.append((op, position, next(kept, tile.shape_of(operand.type))))
    for value, shape in shapes.items():
        retype(value, tile.RegType(shape, tile.element_of(value.type)))
    for op, position, shape in wanted:
        if tile.shape_of((operand := op.operands[position]).type) != shape and not isinstance(
            op, tile.ReshapeOp
        ):
            op.operands[position] = _reshaped(Builder.before(op), operand, shape)
    for op in all_of(tile.ReshapeOp, grid):
        if op.source.type == op.result.type:
            op.result.replace_all_uses_with(op.source)
    remove_dead_code(grid)


@dataclass(frozen=True)
class KeepAxes(ModulePass):
    """Compute on the results of reductions without dropping the reduced axis."""

    name = "tt-keep-axes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            _keep_axes(grid)
