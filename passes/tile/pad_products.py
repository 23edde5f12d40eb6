"""Round products up to shapes that the tensor cores have.

Extra rows of the left operand and extra columns of the right one may hold anything, since they only reach
the part of the result that is cut off again: a load simply reads further. Extra depth must be zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import architecture_of
from ...hardware import tcgen05, wgmma
from ..analysis.flow import accumulates_in_place, carried_position, is_tile
from ..analysis.products import tensor_products
from ..rewriting import replace, replace_later_uses, result_of, retype


def _round_up(extent: int, step: int) -> int:
    return -(-extent // step) * step


def _with_zeros(builder: Builder, value: SSAValue, shape: Sequence[int]) -> SSAValue:
    element = tile.element_of(value.type)
    if constant_of(value) == 0:
        return builder.constant(0, tile.RegType(shape, element))
    for axis, extent in enumerate(shape):
        rest = list(tile.shape_of(value.type))
        rest[axis] = extent - rest[axis]
        if rest[axis]:
            value = builder.value(
                tile.ConcatOp([value, builder.constant(0, tile.RegType(rest, element))], axis)
            )
    return value


def _padded(builder: Builder, operand: SSAValue, shape: Sequence[int], free_axis: int) -> SSAValue:
    wider = list(tile.shape_of(operand.type))
    if wider[free_axis] < shape[free_axis] and (load := result_of(operand, tile.LoadOp)):
        wider[free_axis] = shape[free_axis]
        operand = Builder.before(load).value(
            tile.LoadOp(load.view, load.at, load.axes.data, wider, load.fill)
        )
    return _with_zeros(builder, operand, shape)


def _pad(op: tile.MatmulOp) -> None:
    (m, k), n = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    narrow = "tcgen05" in architecture_of(op).features and tile.format_of(op.left.type).bytes == 1
    step = tcgen05.COLUMN_STEP if narrow else wgmma.COLUMN_STEP
    rows = _round_up(m, wgmma.ROWS)
    columns = _round_up(n, step * -(-n // wgmma.MAX_COLUMNS))
    depth = _round_up(k, wgmma.DEPTH_BYTES // tile.format_of(op.left.type).bytes)
    if (rows, columns, depth) == (m, n, k) or not (is_tile(op.left) and is_tile(op.right)):
        return
    builder, type = Builder.before(op), tile.RegType((rows, columns), tile.element_of(op.result.type))
    left, right = _padded(builder, op.left, (rows, depth), 0), _padded(builder, op.right, (depth, columns), 1)

    loop, position = op.parent_op(), carried_position(op)
    if position is not None and isinstance(op.accumulator, BlockArgument) and accumulates_in_place(op):
        # The loop carries the padded sum, so that it is padded and cut only once.
        assert isinstance(loop, scf.ForOp)
        start = _with_zeros(Builder.before(loop), loop.iter_args[position], type.shape)
        loop.operands[3 + position] = start
        replace(op, builder.value(op.on(left, right, retype(op.accumulator, type))))
        total = retype(loop.results[position], type)
        cut = Builder.after(loop).insert(tile.SliceOp(total, (0, 0), (m, n)))
        replace_later_uses(total, cut.result, [cut])
        return
    start = op.accumulator and _with_zeros(builder, op.accumulator, type.shape)
    replace(op, builder.value(tile.SliceOp(builder.value(op.on(left, right, start)), (0, 0), (m, n))))


@dataclass(frozen=True)
class PadProducts(ModulePass):
    """Pad tensor-core products to 64 rows, 8 columns and 32 bytes of depth, and cut their results back."""

    name = "tile-pad-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for product in tensor_products(op):
            _pad(product)
