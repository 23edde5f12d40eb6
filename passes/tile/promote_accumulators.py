"""Keep long fp8 matmuls accurate on tensor cores that accumulate them with only about 14 bits.

After this pass, such a matmul never takes an accumulator, and never covers more than `PROMOTION_K` of K.
Ordinary f32 additions add its result to the accumulator:

    acc = matmul(a, b, acc)      becomes      acc = acc + matmul(a, b)

The accumulator and the matmul's result are then in registers at the same time. If they do not both fit, the
matmul and the arithmetic after it are split into pieces, and each piece is added before the next one starts.
While one warpgroup adds, the tensor cores work for the other. A matmul of any dtype that the program itself
scales and adds to an accumulator is split in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f16, f32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of, is_exact
from ...hardware import wgmma
from ...hardware.architectures import WARPGROUP
from ...hardware.mma_dtypes import is_fp8
from ..analysis.alignment import axis_before_reshape
from ..analysis.flow import carried_position, definer, dependencies, elementwise_chain, is_tile, result_of
from ..analysis.matmuls import (
    WORKING_REGISTERS,
    computing_registers,
    promoted_accumulator,
    registers_of,
    tensor_core_matmuls,
)
from ..cse import cse
from ..rewriting import all_of, remove_dead_code, replace

PROMOTION_K = 128  # This many terms give a relative error of about 1e-4, well below that of fp8 itself.


def _gathered_part(builder: Builder, value: SSAValue, axis: int, part: range) -> SSAValue:
    """Part of a gather, or of its indices. Those are computed again, so that it can still be a copy."""
    shape, op = list(tile.shape_of(value.type)), definer(value)
    if not is_tile(value) or shape[axis] == 1:
        return value
    shape[axis] = len(part)
    type = tile.RegType(shape, tile.element_of(value.type))
    if isinstance(op, tile.IotaOp):
        counted = builder.value(op.create(result_types=[type], properties=dict(op.properties)))
        return builder.add(counted, part.start) if op.axis.data == axis and part.start else counted
    if isinstance(op, tile.ReshapeOp) and (before := axis_before_reshape(op, axis)) is not None:
        return builder.reshape(_gathered_part(builder, op.source, before, part), shape)
    if isinstance(op, tile.BroadcastOp | tile.SplatOp):
        return builder.broadcast(_gathered_part(builder, op.source, axis, part), shape)
    if isinstance(op, tile.GatherOp) or tile.function_of(op):
        operands = [_gathered_part(builder, x, axis, part) for x in op.operands]
        return builder.value(
            op.create(operands=operands, result_types=[type], properties=dict(op.properties))
        )
    return builder.value(tile.SliceOp(value, [part.start * (i == axis) for i in range(len(shape))], shape))


def _part(
    builder: Builder, value: SSAValue, axis: int, part: range, repeated: Sequence[Operation] = ()
) -> SSAValue:
    """Some rows or columns of a value. Loads, broadcasts and the `repeated` ops are rebuilt, not sliced."""
    shape, op = list(tile.shape_of(value.type)), definer(value)
    if not shape or shape[axis] in (1, len(part)):
        return value
    shape[axis] = len(part)
    if load := result_of(value, tile.LoadOp):
        early, at = Builder.before(load), list(load.at)
        at[load.axes.data[axis]] = early.add(at[load.axes.data[axis]], part.start)
        return early.value(tile.LoadOp(load.view, at, load.axes.data, shape, load.fill))
    if isinstance(op, tile.GatherOp):
        return _gathered_part(Builder.before(op), value, axis, part)
    if isinstance(op, tile.TransposeOp) and op.order.data == (1, 0) and result_of(op.source, tile.GatherOp):
        return builder.value(tile.TransposeOp(_part(builder, op.source, 1 - axis, part), (1, 0)))
    if isinstance(op, tile.BroadcastOp | tile.SplatOp):
        return builder.broadcast(_part(builder, op.source, axis, part), shape)
    if isinstance(op, tile.DecompressOp):
        shares = [tile.shape_of(value.type)[axis] // tile.shape_of(x.type)[axis] for x in op.operands]
        ranges = [range(part.start // share, part.stop // share) for share in shares]
        return builder.value(
            tile.DecompressOp(*(_part(builder, x, axis, own) for x, own in zip(op.operands, ranges)))
        )
    type = tile.RegType(shape, tile.element_of(value.type))
    if isinstance(op, tile.MatmulOp) and op in repeated:
        sides = [op.left, op.right]
        sides[axis] = _part(builder, sides[axis], axis, part)
        return builder.value(tile.MatmulOp(sides[0], sides[1], type.element))
    if op in repeated or (tile.function_of(op) and value.has_one_use() and op.parent is builder.point.block):
        operands = [_part(builder, x, axis, part, repeated) for x in op.operands]
        return builder.value(
            op.create(operands=operands, result_types=[type], properties=dict(op.properties))
        )
    return builder.value(tile.SliceOp(value, [part.start * (i == axis) for i in range(2)], shape))


def _promote(op: tile.MatmulOp) -> None:
    builder, k_size = Builder.before(op), tile.shape_of(op.left.type)[1]
    total = op.accumulator
    for start in range(0, k_size, PROMOTION_K):
        part = range(start, min(start + PROMOTION_K, k_size))
        matmul = builder.value(
            tile.MatmulOp(_part(builder, op.left, 1, part), _part(builder, op.right, 0, part), f32)
        )
        total = matmul if total is None else builder.add(total, matmul)
    assert total is not None
    replace(op, total)


def _pieces(total: SSAValue, matmuls: Sequence[Operation], warps: int) -> tuple[int, int] | None:
    """The axis and the extent of the largest pieces that fit in registers beside the accumulator."""
    shape, held = tile.shape_of(total.type), registers_of(total, warps)
    room = computing_registers(architecture_of(definer(total)), warps) - WORKING_REGISTERS - held
    # An operand that an earlier matmul of the loop leads to stays in registers through all the pieces.
    for left in {op.operands[0] for op in matmuls}:
        steps = dependencies([left], lambda x: definer(x).parent is not definer(total).parent)
        room -= registers_of(left, warps) * any(isinstance(x.owner, tile.MatmulOp) for x in steps)
    split = wgmma.split(shape[0], shape[1], warps)
    if held <= room or split is None or split.column_groups > 1:
        return None
    for count in range(2, split.slabs * split.columns):
        if held <= room * count and split.slabs % count == 0:
            return 0, shape[0] // count
        if held <= room * count and split.columns % (count * wgmma.COLUMN_STEP) == 0:
            return 1, shape[1] // count
    return None


def _compute_in_pieces(chains: list[list[Operation]], grid: tile.GridOp) -> None:
    """Compute the result of these chains piece by piece, if a loop carries it and registers are short."""
    last = chains[0][-1]
    (total,), builder = last.results, Builder.before(last)
    slabs = tile.shape_of(total.type)[0] // wgmma.ROWS
    warps = number_or(grid.warps, WARPGROUP * next(groups for groups in (2, 3, 1) if slabs % groups == 0))
    if carried_position(last) is None or not (
        pieces := _pieces(total, [chain[0] for chain in chains], warps)
    ):
        return
    (axis, extent), repeated = pieces, [op for chain in chains for op in chain]
    starts = range(0, tile.shape_of(total.type)[axis], extent)
    parts = [_part(builder, total, axis, range(start, start + extent), repeated) for start in starts]
    replace(last, builder.value(tile.ConcatOp(parts, axis)))


def _matmuls(grid: tile.GridOp) -> list[tile.MatmulOp]:
    return [op for op in tensor_core_matmuls(grid) if is_tile(op.left) and is_tile(op.right)]


def _fp8_matmuls(grid: tile.GridOp) -> list[tile.MatmulOp]:
    return [op for op in _matmuls(grid) if is_fp8(tile.dtype_of(op.left.type))]


@dataclass(frozen=True)
class PromoteAccumulators(ModulePass):
    """Add fp8 matmuls to their accumulators in f32, 128 of K at a time. With `exact`, multiply in f16."""

    name = "tile-promote-sums"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        features = architecture_of(op).features
        if features.isdisjoint({"coarse fp8 accumulation", "tcgen05"}):
            return
        for grid in all_of(tile.GridOp, op):
            # Blackwell accumulates accurately, but a matmul with a scaled result may still need pieces.
            if "coarse fp8 accumulation" in features and (coarse := _fp8_matmuls(grid)):
                for matmul in coarse:
                    if is_exact(op):
                        for side in (0, 1):
                            matmul.operands[side] = Builder.before(matmul).convert(matmul.operands[side], f16)
                    else:
                        _promote(matmul)
                remove_dead_code(grid)
            ends: dict[Operation, list[list[Operation]]] = {}
            for chain in map(elementwise_chain, filter(promoted_accumulator, _matmuls(grid))):
                ends.setdefault(chain[-1], []).append(chain)
            for chains in ends.values():
                _compute_in_pieces(chains, grid)
            if ends or _fp8_matmuls(grid):
                remove_dead_code(grid)
                cse(grid.body)
