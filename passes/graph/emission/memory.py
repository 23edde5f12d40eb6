"""A kernel's accesses to memory, and its checks."""

from collections.abc import Iterable, Sequence, Set
from typing import Protocol

from xdsl.ir import Attribute, SSAValue

from ....dialects import tile
from ....dialects.builder import INDEX, Builder
from ..algebra.build import all_of, apply, conjuncts, negation
from ..algebra.nodes import (
    TRUE,
    ZERO,
    Axis,
    Check,
    Const,
    Node,
    Read,
    Symbol,
    Tensor,
    in_order,
    is_call,
    known,
)
from ..algebra.rewrite import needs_kernel, walk
from ..algebra.windows import Window, bounds_of, padded_read, window
from ..plan import Store
from .values import Bindings, Scope, Values, is_tile


class Surroundings(Protocol):
    """What a kernel asks of the host plan."""

    def scalar(self, node: Node | int) -> SSAValue: ...
    def buffer(self, tensor: Tensor) -> SSAValue: ...
    def zeros(self, shape: Sequence[Node], element: Attribute) -> SSAValue: ...
    def view(self, tensor: Tensor, window: Window) -> SSAValue: ...
    def views(self, tensor: Tensor, windows: Sequence[Window]) -> list[SSAValue]: ...


def _is_for_host(node: Node) -> bool:
    """Whether it is one of the plan's scalars, or an integer that is made from them alone."""
    if node.axes or needs_kernel(node) or "State" in node.kinds or isinstance(node, Const):
        return False
    return isinstance(node, Symbol) or not node.dtype.is_float


class Accesses(Values):
    def __init__(self, host: Surroundings, root: Scope, rank: int) -> None:
        super().__init__(root, {}, rank)
        self.host = host
        self.shares_vectors = False
        """Whether reads at computed indices are padded gathers, whose neighbours share their loads."""
        self.fills: dict[Tensor, Node] = {}
        """What all such gathers of a tensor give outside it, since only those that agree can share."""

    def share_vectors(self, values: Sequence[Node]) -> None:
        selects = walk(values, lambda node: "select" in node.kinds)
        self.shares_vectors = True
        self.fills = {access.tensor: x.operands[2] for x in selects if (access := padded_read(x))}

    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        access = padded_read(node) if self.fills else None
        if (
            access
            and node.operands[2] is self.fills.get(access.tensor)
            and not self._window(access, bindings)
        ):
            return self.value(access, bindings)
        if isinstance(node, Read):
            return self._load(node, bindings, builder)
        if isinstance(node, Check):
            value, condition = node.operands
            holds = apply("or", condition, negation(self.inside(condition.axes, bindings)))
            check = tile.AssertOp(self.value(holds, bindings), node.detail.message)
            check.location = node.detail.op.location
            builder.insert(check)
            return self.value(value, bindings)
        return self.host.scalar(node) if _is_for_host(node) else super().make(node, bindings, builder)

    def inside(self, axes: Iterable[Axis], bindings: Bindings) -> Node:
        """The condition that a lane is no padding along any of these axes."""
        return all_of(apply("inside", axis) for axis in in_order(axes) if self.overhangs(axis, bindings))

    def _window(self, access: Read, bindings: Bindings) -> Window | None:
        return window(access, {axis for axis in access.axes if bindings[axis.name].position is not None})

    def is_zero_past(self, node: Node, axis: Axis, bindings: Bindings) -> bool:
        """Whether a value is zero in the padding along an axis, with no mask."""
        if is_call(node, "convert", "select"):
            return all(self.is_zero_past(x, axis, bindings) for x in node.operands[-2:])
        if isinstance(node, Read) and any(axis in at.axes for at in node.indices):
            found = self._window(node, bindings)
            return found.exact if found else known(self.fills.get(node.tensor, ZERO)) == 0
        return known(node) == 0

    def _placed(
        self, access: Read, found: Window, bindings: Bindings
    ) -> tuple[SSAValue, list[SSAValue], list[int], list[Axis]]:
        """The view, the window's corner, and for each axis of the tile the view's axis and the kernel's."""
        corner = {name: binding._replace(position=None) for name, binding in bindings.items()}
        at = [self.typed(dimension.at, corner, INDEX) for dimension in found.dimensions]
        tiled = {
            position: (number, axis)
            for number, dimension in enumerate(found.dimensions)
            for axis in dimension.at.axes
            if (position := bindings[axis.name].position) is not None
        }
        ordered = [tiled[position] for position in sorted(tiled)]
        return self.host.view(access.tensor, found), at, [x for x, _ in ordered], [x for _, x in ordered]

    def _named(
        self, access: Read, guard: Node, axes: Set[Axis], bindings: Bindings, builder: Builder
    ) -> tuple[list[SSAValue], SSAValue | None]:
        """The indices and the mask of a gather or a scatter."""
        shape = self.shape(axes, bindings)

        def stretched(node: Node) -> SSAValue:
            value = self.value(node, bindings)
            return builder.broadcast(value, shape) if is_tile(value) else value

        mask = all_of([guard, self.inside(axes, bindings)])
        return list(map(stretched, access.indices)), None if mask is TRUE else stretched(mask)

    def _gather(self, access: Read, bindings: Bindings, builder: Builder) -> SSAValue:
        padded, guard = self.shares_vectors and not any(at.tensors for at in access.indices), access.guard
        if padded:
            guard = all_of(x for x in conjuncts(guard) if x not in bounds_of(access))
        indices, mask = self._named(access, guard, access.axes, bindings, builder)
        memory, shape = self.host.buffer(access.tensor), self.shape(access.axes, bindings)
        fill = self.fills.get(access.tensor) if padded else None
        fill = fill and self.typed(fill, {}, access.tensor.element)
        return builder.value(tile.GatherOp(memory, indices, shape, mask, fill, padded))

    def _load(self, access: Read, bindings: Bindings, builder: Builder) -> SSAValue:
        if (found := self._window(access, bindings)) is None:
            return self._gather(access, bindings, builder)
        view, at, numbers, axes = self._placed(access, found, bindings)
        loaded = builder.value(tile.LoadOp(view, at, numbers, _extents(axes, bindings)))
        return builder.reshape(loaded, self.shape(axes, bindings))

    def store(self, store: Store, axes: Set[Axis], bindings: Bindings, builder: Builder) -> None:
        """There is one write for each point of `axes`. Those of a scatter may go to the same place."""
        (place, _, combiner), memory = store, self.host.buffer(store.place.tensor)
        value = self.typed(store.value, bindings, place.tensor.element)
        value, found = builder.broadcast(value, self.shape(axes, bindings)), self._window(place, bindings)
        if found and found.exact and not found.dense and place.guard is TRUE and axes == place.axes:
            view, at, numbers, own = self._placed(place, found, bindings)
            builder.insert(
                tile.StoreOp(builder.reshape(value, _extents(own, bindings)), view, at, numbers, combiner)
            )
            return
        indices, mask = self._named(place, place.guard, axes, bindings, builder)
        if combiner:
            builder.insert(tile.AtomicOp(combiner, value, memory, indices, mask, "relaxed"))
        else:
            builder.insert(tile.ScatterOp(value, memory, indices, mask))


def _extents(axes: Sequence[Axis], bindings: Bindings) -> list[int]:
    return [bindings[axis.name].size for axis in axes]
