"""Expand each matmul that the tensor cores cannot run into a loop of multiply-adds.

The loop adds one outer product for each step along K, and reads both operands from shared memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...hardware.architectures import VECTOR_BYTES
from ...hardware.mma_dtypes import is_fp8
from ..analysis.flow import is_tile
from ..analysis.matmuls import on_tensor_cores
from ..rewriting import LaunchPass, all_of, apply_patterns

UNROLLED = 8  # The K steps in one iteration. The reads of one step then overlap the arithmetic of another.


def _earliest_builder(operand: SSAValue, op: tile.MatmulOp) -> Builder:
    """The earliest place in the matmul's block to stage an operand. Its registers are free from there on."""
    here = Builder.before(op)
    if isinstance(operand.owner, Block):
        return here.at_start(operand.owner) if operand.owner is op.parent else here
    return (
        Builder(InsertPoint.after(operand.owner), op.location)
        if is_tile(operand) and operand.owner.parent is op.parent
        else here
    )


def _expand_matmul(op: tile.MatmulOp) -> SSAValue:
    """Compute a matmul as a sum of outer products. Both operands are staged with K as their row axis."""
    builder, type = Builder.before(op), tile.RegType.of(op.result)
    element, k_size = type.element, tile.shape_of(op.left.type)[1]

    def staged(label: str, operand: SSAValue, order: Sequence[int]) -> SSAValue:
        builder = _earliest_builder(operand, op)
        if not is_tile(operand):
            whole = tile.RegType(tile.shape_of(operand.type), tile.element_of(operand.type))
            operand = builder.value(tile.ReadOp(operand, builder.indices([0, 0]), whole))
        rows = builder.value(tile.TransposeOp(builder.convert(operand, element), order))
        # Padding the rows spreads the elements that a warp writes down one column over different banks.
        shape = (k_size, tile.shape_of(rows.type)[1] + VECTOR_BYTES // tile.dtype_of(element).bytes)
        shared = builder.value(tile.AllocOp(label, tile.SharedType(shape, element), managed=True))
        builder.insert(tile.WriteOp(rows, shared, builder.indices([0, 0])))
        return shared

    left, right = staged("left", op.left, (1, 0)), staged("right", op.right, (0, 1))

    def step(builder: Builder, k: SSAValue, total: SSAValue) -> SSAValue:
        column, row = (
            builder.value(tile.ReadOp(shared, builder.indices([k, 0]), tile.RegType((1, extent), element)))
            for shared, extent in zip((left, right), type.shape)
        )
        a, b = (
            builder.broadcast(x, type.shape) for x in (builder.value(tile.TransposeOp(column, (1, 0))), row)
        )
        if tile.dtype_of(element).is_float:
            return builder.apply("fma", a, b, total)
        return builder.add(builder.mul(a, b), total)

    unrolled = max(count for count in range(1, UNROLLED + 1) if k_size % count == 0)

    def steps(builder: Builder, first: SSAValue, carried: Sequence[SSAValue]) -> list[SSAValue]:
        (total,) = carried
        for k in range(unrolled):
            total = step(builder, builder.add(first, k), total)
        return [total]

    return builder.loop(0, k_size, unrolled, [op.accumulator or builder.constant(0, type)], steps)[0]


class ExpandMatmul(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.MatmulOp, rewriter: PatternRewriter) -> None:
        if not on_tensor_cores(op):
            rewriter.replace(op, [], [_expand_matmul(op)])


@dataclass(frozen=True)
class Expand(LaunchPass):
    """Turn the matmuls that the tensor cores cannot run into loops of multiply-adds."""

    name = "tile-expand"

    def rewrite(self, launch: host.LaunchOp) -> None:
        matmuls = all_of(tile.MatmulOp, launch)
        for op in matmuls:
            if is_fp8(tile.dtype_of(op.left.type)) and (lack := architecture_of(op).lacks("fp8 MMA")):
                raise refuse(op, f"cannot multiply 8-bit floats: {lack}")
        if not all(map(on_tensor_cores, matmuls)):
            apply_patterns(launch, ExpandMatmul(), repeat=False)
