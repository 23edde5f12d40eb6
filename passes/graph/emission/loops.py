"""Loops over axes, a tile at a time, and the folds that must run in order."""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Region, SSAValue

from ....dialects import tile
from ....dialects.builder import INDEX, Builder
from ..algebra.build import all_of
from ..algebra.nodes import Axis, Fold, Node, Repeat, Scan
from ..plan import Tiling
from .memory import Accesses, Surroundings
from .values import Binding, Bindings, Scope, is_tile

Body = Callable[[Bindings, Scope, Sequence[SSAValue]], Sequence[SSAValue]]


class Loops(Accesses):
    def __init__(self, host: Surroundings, root: Scope, tiling: Tiling) -> None:
        super().__init__(host, root, tiling.rank)
        self.tiling = tiling
        self.pieces: dict[Axis, tuple[SSAValue, SSAValue]] = {}
        """For each axis that is split, where this block's piece starts and ends."""

    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        if isinstance(node, Fold):
            return self._fold(node, bindings, builder)
        if isinstance(node, Scan):
            assert self.tiling.is_whole(node.axis), "only the loop around the stores carries a scan's total"
            terms = self.spread(node.body, bindings, self.shape(node.axes, bindings), builder)
            position = bindings[node.axis.name].position
            return terms if position is None else builder.value(tile.ScanOp(node.detail, terms, position))
        return super().make(node, bindings, builder)

    def binding(self, axis: Axis, origin: SSAValue | None, scope: Scope) -> Binding:
        """With no origin, one tile covers the axis."""
        size = self.tiling.size(axis)
        tiled = axis in self.tiling.sizes
        position = self.tiling.positions.get(axis.name, 1) if tiled else None
        if origin is None or self.tiling.is_whole(axis):
            origin, scope = self.pieces[axis][0] if axis in self.pieces else self.scalar(0), self.root
        return Binding(origin, scope, size, position, axis.extent)

    def nest(
        self, axes: Sequence[Axis], bindings: Bindings, scope: Scope, carried: Sequence[SSAValue], body: Body
    ) -> Sequence[SSAValue]:
        """Run over some axes a tile at a time."""
        if not axes:
            return body(bindings, scope, carried)
        axis, rest = axes[0], axes[1:]
        if self.tiling.is_whole(axis):
            return self.nest(
                rest, {**bindings, axis.name: self.binding(axis, None, scope)}, scope, carried, body
            )
        block = Block(arg_types=[INDEX, *(value.type for value in carried)])
        inner = Scope(scope.builder.at_end(block), scope.depth + 1)
        inside = {**bindings, axis.name: self.binding(axis, block.args[0], inner)}
        inner.builder.insert(scf.YieldOp(*self.nest(rest, inside, inner, block.args[1:], body)))
        limits = self.pieces.get(axis) or (self.scalar(0), self.scalar(axis.extent))
        return scope.builder.insert(
            scf.ForOp(*limits, self.scalar(self.tiling.size(axis)), carried, block)
        ).results

    def _fold(self, node: Fold, bindings: Bindings, builder: Builder) -> SSAValue:
        shape = self.shape(node.axes, bindings)

        def step(bindings: Bindings, scope: Scope, states: Sequence[SSAValue]) -> list[SSAValue]:
            bindings = {**bindings, **{name: Binding(x, scope) for name, x in zip(node.names, states)}}
            return [self.spread(update, bindings, shape, scope.builder) for update in node.nexts]

        starts, run = list(node.firsts), self.nest
        if isinstance(node, Repeat):  # Lanes past an edge hold junk, on which the loop might never end.
            starts[0], run = all_of([starts[0], self.inside(node.axes, bindings)]), self._repeat
        firsts = [self.spread(first, bindings, shape, builder) for first in starts]
        return run(node.bound, bindings, self.home(node, bindings), firsts, step)[node.detail[0]]

    def _repeat(
        self, axes: Sequence[Axis], bindings: Bindings, scope: Scope, carried: Sequence[SSAValue], body: Body
    ) -> Sequence[SSAValue]:
        """Run while the first carried value is true in any lane."""
        (trip,) = axes

        def step(builder: Builder, states: Sequence[SSAValue]) -> Sequence[SSAValue]:
            inner = Scope(builder, scope.depth + 1)
            return body(
                {**bindings, trip.name: Binding(self.scalar(0), inner, reach=trip.extent)}, inner, states
            )

        return repeat(scope.builder, carried, step)


def anywhere(builder: Builder, condition: SSAValue) -> SSAValue:
    """Whether a condition, or any element of it, is true."""
    if not is_tile(condition):
        return condition
    for position in reversed(range(len(tile.shape_of(condition.type)))):
        condition = builder.value(tile.ReduceOp("or", condition, position))
    return builder.value(tile.ExtractOp(condition, tile.element_of(condition.type)))


def repeat(
    builder: Builder,
    carried: Sequence[SSAValue],
    body: Callable[[Builder, Sequence[SSAValue]], Sequence[SSAValue]],
) -> Sequence[SSAValue]:
    """An `scf.while` that goes on while the first carried value, or any element of it, is true."""
    types = [value.type for value in carried]
    test, block = Block(arg_types=types), Block(arg_types=types)
    testing = builder.at_end(test)
    testing.insert(scf.ConditionOp(anywhere(testing, test.args[0]), *test.args))
    inner = builder.at_end(block)
    inner.insert(scf.YieldOp(*body(inner, block.args)))
    return builder.insert(scf.WhileOp(carried, types, Region(test), Region(block))).results
