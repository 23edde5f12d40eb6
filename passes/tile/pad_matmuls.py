"""Pad matmuls to the shapes that the tensor cores support.

Extra rows of the left operand and extra columns of the right one may hold any values, because they only reach
the part of the result that is sliced off again. So a load simply reads a larger window. Padding along K is
added into the result, and must therefore be zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import architecture_of, has_small_mmas
from ...hardware import mma_sync, tcgen05, wgmma
from ..analysis.flow import accumulates_in_place, carried_position, is_tile, result_of
from ..analysis.matmuls import on_tensor_cores, tensor_core_matmuls
from ..rewriting import apply_patterns, replace_later_uses, retype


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


def _padded_extents(op: tile.MatmulOp) -> tuple[int, int, int] | None:
    """The smallest supported (M, N, K) that holds the matmul, or None if it has that shape already."""
    (m, k), n = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    narrow = "tcgen05" in architecture_of(op).features and tile.dtype_of(op.left.type).bytes == 1
    step = tcgen05.COLUMN_STEP if narrow else wgmma.COLUMN_STEP
    rows = _round_up(m, mma_sync.ROWS if has_small_mmas(op) else wgmma.ROWS)
    columns = _round_up(n, step * -(-n // wgmma.MAX_COLUMNS))
    k_size = _round_up(k, wgmma.K_BYTES // tile.dtype_of(op.left.type).bytes)
    return None if (rows, columns, k_size) == (m, n, k) else (rows, columns, k_size)


class PadMatmul(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.MatmulOp, rewriter: PatternRewriter) -> None:
        in_registers = is_tile(op.left) and is_tile(op.right)
        if not (in_registers and on_tensor_cores(op) and (extents := _padded_extents(op))):
            return
        (rows, columns, k_size), shape = extents, tile.shape_of(op.result.type)
        builder, type = Builder.before(op), tile.RegType((rows, columns), tile.element_of(op.result.type))
        left = _padded(builder, op.left, (rows, k_size), 0)
        right = _padded(builder, op.right, (k_size, columns), 1)

        loop, position = op.parent_op(), carried_position(op)
        if position is None or not (isinstance(op.accumulator, BlockArgument) and accumulates_in_place(op)):
            # ptxas serialises an MMA whose accumulator is partly constant zeros, so that is added afterwards.
            added = op.accumulator if type.shape != shape else None
            padded = builder.value(op.on(left, right, None if added else op.accumulator))
            product = builder.value(tile.SliceOp(padded, (0, 0), shape))
            rewriter.replace(op, [], [builder.add(added, product) if added else product])
            return
        # The loop carries the padded accumulator, so that it is padded and sliced only once.
        assert isinstance(loop, scf.ForOp)
        loop.operands[3 + position] = _with_zeros(Builder.before(loop), loop.iter_args[position], type.shape)
        rewriter.replace(op, [], [builder.value(op.on(left, right, retype(op.accumulator, type)))])
        total = retype(loop.results[position], type)
        sliced = Builder.after(loop).insert(tile.SliceOp(total, (0, 0), shape))
        replace_later_uses(total, sliced.result, [sliced])


@dataclass(frozen=True)
class PadMatmuls(ModulePass):
    """Pad tensor-core matmuls to multiples of 64 rows, 8 columns and 32 bytes of K, and slice the results."""

    name = "tile-pad-products"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(map(_padded_extents, tensor_core_matmuls(op))):
            apply_patterns(op, PadMatmul(), repeat=False)
