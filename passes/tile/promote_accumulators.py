"""Keep long fp8 matmuls accurate on tensor cores that accumulate them with only about 14 bits.

After this pass, such a matmul never takes an accumulator, and never covers more than `PROMOTION_K` of K.
Ordinary f32 additions add its result to the accumulator:

    acc = matmul(a, b, acc)      becomes      acc = acc + matmul(a, b)

The accumulator and the matmul's result are then in registers at the same time. If they do not both fit, the
matmul and the arithmetic after it are split into pieces, and each piece is added before the next one starts.
While one warpgroup adds, the tensor cores work for the other. A matmul of any dtype that the program itself
scales and adds to an accumulator is split in the same way.
"""

from collections.abc import Iterable, Sequence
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
from ..stacked import load_part
from .parts import Parts

PROMOTION_K = 128  # This many terms give a relative error of about 1e-4, well below that of fp8 itself.


class _Piece(Parts):
    """Some rows or columns of tiles. Loads, broadcasts and the `repeated` ops are rebuilt, not sliced."""

    def __init__(self, builder: Builder, part: range, repeated: Iterable[Operation] = ()) -> None:
        super().__init__(builder, part.start, len(part))
        self.part, self.repeated = part, set(repeated)

    def is_whole(self, value: SSAValue, axis: int) -> bool:
        return super().is_whole(value, axis) or tile.shape_of(value.type)[axis] == self.length

    def repeats(self, op: Operation, axis: int) -> bool:
        if op in self.repeated or isinstance(op, tile.BroadcastOp | tile.SplatOp):
            return True
        is_local = op.parent is self.builder.point.block
        return bool(tile.function_of(op)) and op.results[0].has_one_use() and is_local

    def make(self, value: SSAValue, axis: int, shape: Sequence[int]) -> SSAValue:
        builder, op, part = self.builder, definer(value), self.part
        if isinstance(op, tile.LoadOp):
            early = Builder.before(op)
            return early.value(load_part(early, op, self.origin(axis, len(shape)), shape))
        if isinstance(op, tile.GatherOp):  # Its indices are computed again, so that it can still be a copy.
            return Parts(Builder.before(op), part.start, len(part)).of(value, axis)
        if (
            isinstance(op, tile.TransposeOp)
            and op.order.data == (1, 0)
            and result_of(op.source, tile.GatherOp)
        ):
            return builder.value(tile.TransposeOp(self.of(op.source, 1 - axis), (1, 0)))
        if isinstance(op, tile.DecompressOp):
            shares = [tile.shape_of(value.type)[axis] // tile.shape_of(x.type)[axis] for x in op.operands]
            pieces = [_Piece(builder, range(part.start // share, part.stop // share)) for share in shares]
            return builder.value(tile.DecompressOp(*(own.of(x, axis) for x, own in zip(op.operands, pieces))))
        if isinstance(op, tile.MatmulOp) and op in self.repeated:
            sides = [op.left, op.right]
            sides[axis] = _Piece(builder, part).of(sides[axis], axis)
            return builder.value(tile.MatmulOp(sides[0], sides[1], tile.element_of(value.type)))
        return super().make(value, axis, shape)


def _promote(op: tile.MatmulOp) -> None:
    builder, k_size = Builder.before(op), tile.shape_of(op.left.type)[1]
    total = op.accumulator
    for start in range(0, k_size, PROMOTION_K):
        piece = _Piece(builder, range(start, min(start + PROMOTION_K, k_size)))
        matmul = builder.value(tile.MatmulOp(piece.of(op.left, 1), piece.of(op.right, 0), f32))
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
    parts = [_Piece(builder, range(start, start + extent), repeated).of(total, axis) for start in starts]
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
