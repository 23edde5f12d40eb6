"""Spell out, in simpler tile ops, what the hardware has no instruction for."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...dialects.tile.functions import identity
from ...hardware.architectures import VECTOR_BYTES
from ...hardware.multiplicands import is_fp8
from ..analysis.flow import is_tile
from ..analysis.products import on_tensor_cores
from ..rewriting import LaunchPass, all_of, replace

UNROLLED = 8  # Steps of K in one trip, so that the reads of one run under the arithmetic of another.


def _once_known(operand: SSAValue, op: tile.MatmulOp) -> Builder:
    """The earliest place in the product's block for an operand, whose registers are free from there."""
    here = Builder.before(op)
    if isinstance(operand.owner, Block):
        return here.at_start(operand.owner) if operand.owner is op.parent else here
    return (
        Builder(InsertPoint.after(operand.owner), op.location)
        if is_tile(operand) and operand.owner.parent is op.parent
        else here
    )


def _expand_product(op: tile.MatmulOp) -> None:
    """A sum of outer products. Both operands wait in shared memory with K as their rows."""
    builder, type = Builder.before(op), tile.RegType.of(op.result)
    element, depth = type.element, tile.shape_of(op.left.type)[1]

    def staged(label: str, operand: SSAValue, order: Sequence[int]) -> SSAValue:
        builder = _once_known(operand, op)
        if not is_tile(operand):
            whole = tile.RegType(tile.shape_of(operand.type), tile.element_of(operand.type))
            operand = builder.value(tile.ReadOp(operand, builder.indices([0, 0]), whole))
        rows = builder.value(tile.TransposeOp(builder.convert(operand, element), order))
        # Longer rows put the elements that a warp writes down a column into different banks.
        shape = (depth, tile.shape_of(rows.type)[1] + VECTOR_BYTES // tile.format_of(element).bytes)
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
        if tile.format_of(element).is_float:
            return builder.apply("fma", a, b, total)
        return builder.add(builder.mul(a, b), total)

    unrolled = max(count for count in range(1, UNROLLED + 1) if depth % count == 0)

    def steps(builder: Builder, first: SSAValue, carried: Sequence[SSAValue]) -> list[SSAValue]:
        (total,) = carried
        for k in range(unrolled):
            total = step(builder, builder.add(first, k), total)
        return [total]

    replace(op, *builder.loop(0, depth, unrolled, [op.accumulator or builder.constant(0, type)], steps))


def _expand_scan(op: tile.ScanOp) -> None:
    """Combine each element with the one 1, 2, 4... places before it."""
    builder, type, axis = Builder.before(op), tile.RegType.of(op.result), op.axis.data
    format, function = tile.format_of(type), op.function.data
    neutral = identity(function, format.kind, format.bytes)

    def shape_with(extent: int) -> list[int]:
        return [extent if i == axis else other for i, other in enumerate(type.shape)]

    value, distance = op.source, 1
    while distance < type.shape[axis]:
        head = builder.constant(neutral, tile.RegType(shape_with(distance), type.element))
        longer = builder.value(tile.ConcatOp([head, value], axis))
        earlier = builder.value(tile.SliceOp(longer, [0] * type.rank, type.shape))
        value, distance = builder.apply(function, earlier, value), 2 * distance
    replace(op, value)


@dataclass(frozen=True)
class Expand(LaunchPass):
    """Turn products that the tensor cores cannot take into loops of multiply-adds, and scans into shifts."""

    name = "tile-expand"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for product in all_of(tile.MatmulOp, launch):
            if is_fp8(tile.format_of(product.left.type)) and (
                lack := architecture_of(launch).lacks("fp8 products")
            ):
                raise refuse(product, f"cannot multiply 8-bit floats: {lack}")
            if not on_tensor_cores(product):
                _expand_product(product)
        for scan in all_of(tile.ScanOp, launch):
            _expand_scan(scan)
