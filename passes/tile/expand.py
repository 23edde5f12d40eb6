"""Spell out, in simpler tile ops, what the hardware has no instruction for."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...dialects.tile.functions import identity
from ..analysis.flow import is_tile
from ..analysis.products import on_tensor_cores
from ..rewriting import LaunchPass, all_of, replace


def _expand_product(op: tile.MatmulOp) -> None:
    """A sum of outer products. Both operands wait in shared memory with K as their rows."""
    builder, type = Builder.before(op), tile.RegType.of(op.result)
    element, depth = type.element, tile.shape_of(op.left.type)[1]

    def staged(label: str, operand: SSAValue, order: Sequence[int]) -> SSAValue:
        if not is_tile(operand):
            whole = tile.RegType(tile.shape_of(operand.type), tile.element_of(operand.type))
            operand = builder.value(tile.ReadOp(operand, builder.indices([0, 0]), whole))
        rows = builder.value(tile.TransposeOp(builder.convert(operand, element), order))
        shared = builder.value(
            tile.AllocOp(label, tile.SharedType(tile.shape_of(rows.type), element), managed=True)
        )
        builder.insert(tile.WriteOp(rows, shared, builder.indices([0, 0])))
        return shared

    left, right = staged("left", op.left, (1, 0)), staged("right", op.right, (0, 1))

    def step(builder: Builder, k: SSAValue, carried: Sequence[SSAValue]) -> list[SSAValue]:
        column, row = (
            builder.value(tile.ReadOp(shared, builder.indices([k, 0]), tile.RegType((1, extent), element)))
            for shared, extent in zip((left, right), type.shape)
        )
        a, b = (
            builder.broadcast(x, type.shape) for x in (builder.value(tile.TransposeOp(column, (1, 0))), row)
        )
        if tile.format_of(element).is_float:
            return [builder.apply("fma", a, b, carried[0])]
        return [builder.add(builder.mul(a, b), carried[0])]

    replace(op, *builder.loop(0, depth, 1, [op.accumulator or builder.constant(0, type)], step))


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
            if not on_tensor_cores(product):
                _expand_product(product)
        for scan in all_of(tile.ScanOp, launch):
            _expand_scan(scan)
