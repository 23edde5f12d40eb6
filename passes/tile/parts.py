"""Compute some rows or columns of a tile from the same part of the tiles that it depends on."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ..analysis.alignment import axis_before_reshape
from ..analysis.flow import definer, evaluate, is_tile
from ..rewriting import retype


class Parts:
    """Builds, once for each tile, the `length` places from `first` along one of its axes.

    Gathers and the ops that treat each place independently are repeated for the part. Other tiles are sliced,
    for which `first` must be a number.
    """

    def __init__(self, builder: Builder, first: SSAValue | int, length: int) -> None:
        self.builder, self.first, self.length = builder, first, length
        self.made: dict[tuple[SSAValue, int], SSAValue] = {}

    def of(self, top: SSAValue, axis: int) -> SSAValue:
        def is_missing(value: SSAValue) -> bool:
            return (value, axis) not in self.made and not self.is_whole(value, axis)

        def part(value: SSAValue) -> SSAValue:
            if is_missing(value):
                shape = list(tile.shape_of(value.type))
                shape[axis] = self.length
                self.made[value, axis] = self.make(value, axis, shape)
            return self.made.get((value, axis), value)

        def follow(op: Operation) -> bool:
            return bool(tile.function_of(op)) and is_missing(op.results[0]) and self.repeats(op, axis)

        return evaluate(part, top, follow)

    def is_whole(self, value: SSAValue, axis: int) -> bool:
        """Whether a value serves as its own part."""
        return not is_tile(value) or tile.shape_of(value.type)[axis] == 1

    def repeats(self, op: Operation, axis: int) -> bool:
        if isinstance(op, tile.ReshapeOp):
            return axis_before_reshape(op, axis) is not None
        simple = tile.SplatOp | tile.IotaOp | tile.BroadcastOp | tile.GatherOp
        return isinstance(op, simple) or bool(tile.function_of(op))

    def origin(self, axis: int, rank: int) -> list[SSAValue | int]:
        return [self.first if own == axis else 0 for own in range(rank)]

    def make(self, value: SSAValue, axis: int, shape: Sequence[int]) -> SSAValue:
        op, element = definer(value), tile.element_of(value.type)
        if not self.repeats(op, axis):
            assert isinstance(self.first, int)
            at = [self.first * (own == axis) for own in range(len(shape))]
            return self.builder.value(tile.SliceOp(value, at, shape))
        source_axis = axis_before_reshape(op, axis) if isinstance(op, tile.ReshapeOp) else axis
        assert source_axis is not None
        copy = op.clone({x: self.of(x, source_axis) for x in op.operands if is_tile(x)})
        builder = Builder(self.builder.point, op.location)
        part = retype(builder.value(copy), tile.RegType(shape, element))
        if isinstance(op, tile.IotaOp) and op.axis.data == axis and (first := self.first) != 0:
            return builder.add(part, first if isinstance(first, int) else builder.convert(first, element))
        return part
