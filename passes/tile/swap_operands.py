"""Compute a matmul with few rows as its transpose: (A B)' = B' A'.

The tensor cores take rows in multiples of 64, but columns in multiples of 8. A 16x128 result therefore wastes
three quarters of each instruction, and of the shared memory that holds A, while a 128x16 result wastes
nothing. The transposes move no data: a load reads its window along other axes, and transposing the result
only changes its layout.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...hardware import cost
from ..analysis.flow import accumulates_in_place, carried_position, result_of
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
    """Transpose a kernel's matmuls, if all of them then fit the tensor cores with less padding."""

    name = "tile-swap-operands"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            if (matmuls := tensor_core_matmuls(grid)) and all(map(_is_worth_swapping, matmuls)):
                for matmul in matmuls:
                    _swap(matmul)
                remove_dead_code(grid)
