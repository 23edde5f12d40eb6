"""Loops over axes, a tile at a time, and the folds that must run in order."""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from ....dialects.builder import INDEX, Builder
from ..algebra.nodes import Axis, Fold, Node
from ..tiling import Tiling
from .memory import Accesses, Surroundings
from .values import Binding, Bindings, Scope

Body = Callable[[Bindings, Scope, Sequence[SSAValue]], Sequence[SSAValue]]


class Loops(Accesses):
    def __init__(self, host: Surroundings, root: Scope, tiling: Tiling) -> None:
        super().__init__(host, root, tiling.rank)
        self.tiling = tiling

    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        if isinstance(node, Fold):
            return self._fold(node, bindings, builder)
        return super().make(node, bindings, builder)

    def binding(self, axis: Axis, origin: SSAValue | None, scope: Scope) -> Binding:
        """With no origin, one tile covers the axis."""
        size = self.tiling.size(axis)
        tiled = axis in self.tiling.sizes
        position = self.tiling.positions.get(axis.name, 1) if tiled else None
        if origin is None or self.tiling.is_whole(axis):
            origin, scope = self.scalar(0), self.root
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
        limits = self.scalar(0), self.scalar(axis.extent), self.scalar(self.tiling.size(axis))
        return scope.builder.insert(scf.ForOp(*limits, carried, block)).results

    def _fold(self, node: Fold, bindings: Bindings, builder: Builder) -> SSAValue:
        shape = self.shape(node.axes, bindings)

        def step(bindings: Bindings, scope: Scope, states: Sequence[SSAValue]) -> list[SSAValue]:
            bindings = {**bindings, **{name: Binding(x, scope) for name, x in zip(node.names, states)}}
            return [self.spread(update, bindings, shape, scope.builder) for update in node.nexts]

        firsts = [self.spread(first, bindings, shape, builder) for first in node.firsts]
        return self.nest(node.bound, bindings, self.home(node, bindings), firsts, step)[node.detail[0]]
