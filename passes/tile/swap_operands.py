"""Compute a matmul with few rows as its transpose: (A B)' = B' A'.

The tensor cores take rows in multiples of 64, but columns in multiples of 8. A 16x128 result therefore wastes
three quarters of each instruction, and of the shared memory that holds A, while a 128x16 result wastes
nothing. The transposes move no data: a load reads its window along other axes, and transposing the result
only changes its layout.
"""

from dataclasses import dataclass
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import architecture_of
from ...hardware import cost, wgmma
from ..analysis.flow import accumulates_in_place, carried_position, dependencies, result_of
from ..analysis.matmuls import tensor_core_matmuls
from ..rewriting import all_of, remove_dead_code, replace, replace_later_uses, retype


def _transposed_type(value: SSAValue) -> tile.RegType:
    return tile.RegType(tile.shape_of(value.type)[::-1], tile.element_of(value.type))


def _transposed(builder: Builder, value: SSAValue) -> SSAValue:
    if constant_of(value) == 0:
        return builder.constant(0, _transposed_type(value))
    if load := result_of(value, tile.LoadOp):
        shape, axes = _transposed_type(value).shape, load.axes.data[::-1]
        return Builder.before(load).value(tile.LoadOp(load.view, load.at, axes, shape, load.fill))
    return builder.value(tile.TransposeOp(value, (1, 0)))


def _is_carried(op: tile.MatmulOp) -> bool:
    alone = isinstance(op.accumulator, BlockArgument) and carried_position(op) is not None
    return alone and accumulates_in_place(op)


def _is_worth_swapping(op: tile.MatmulOp) -> bool:
    """Both operands must be loaded, because the left one cannot stay in registers when it moves right."""
    in_place = _is_carried(op) or not isinstance(op.parent_op(), scf.ForOp)
    loaded = all(result_of(x, tile.LoadOp) for x in (op.left, op.right))
    return in_place and loaded and cost.swaps(*tile.shape_of(op.result.type))


def _have_few_queries(matmuls: list[tile.MatmulOp]) -> bool:
    """Whether they are chained as in decoding attention, where each padded row would cost a softmax too.

    The weights then pass through shared memory, but there are few of them.
    """
    if len(matmuls) != 2 or "wgmma" not in architecture_of(matmuls[0]).features:
        return False
    shapes = [tile.shape_of(op.result.type) for op in matmuls]
    few = all(rows <= wgmma.COLUMN_STEP and cost.swaps(rows, columns) for rows, columns in shapes)
    plain = all(
        result_of(op.right, tile.LoadOp) and tile.dtype_of(op.right.type).bytes == 2 for op in matmuls
    )
    return few and plain and matmuls[0].result in dependencies([matmuls[1].left])


def _swap(op: tile.MatmulOp) -> None:
    builder = Builder.before(op)
    left, right = _transposed(builder, op.right), _transposed(builder, op.left)
    if not _is_carried(op):
        start = op.accumulator and _transposed(builder, op.accumulator)
        replace(op, _transposed(builder, builder.value(op.on(left, right, start))))
        return
    # The loop carries the transposed accumulator.
    loop, position, type = op.parent_op(), carried_position(op), _transposed_type(op.result)
    assert isinstance(loop, scf.ForOp) and position is not None and op.accumulator is not None
    loop.operands[3 + position] = _transposed(Builder.before(loop), loop.iter_args[position])
    replace(op, builder.value(op.on(left, right, retype(op.accumulator, type))))
    total = retype(loop.results[position], type)
    back = Builder.after(loop).insert(tile.TransposeOp(total, (1, 0)))
    replace_later_uses(total, back.result, [back])


@dataclass(frozen=True)
class SwapOperands(ModulePass):
    """Transpose a kernel's matmuls, if all of them then fit the tensor cores with less padding.

    `chained=false` leaves attention alone, whose masks earlier passes must see first.
    """

    name = "tile-swap-operands"
    chained: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            matmuls = tensor_core_matmuls(grid)
            chosen = matmuls if all(map(_is_worth_swapping, matmuls)) else []
            if self.chained and not chosen:
                stages = (
                    [list(x) for _, x in groupby(matmuls, Operation.parent_op)] if grid.ordered else [matmuls]
                )
                chosen = [matmul for stage in filter(_have_few_queries, stages) for matmul in stage]
            for matmul in chosen:
                _swap(matmul)
            if chosen:
                remove_dead_code(grid)
