"""Formulas as ops. A value is emitted once, in the outermost loop that its axes allow.

A loop's body is built before the loop is put in its block, so whatever is added to an outer scope meanwhile
lands ahead of the loop. That is all the hoisting there is.

An index is an `index` while it is a scalar. In a tile it is i32 if its range fits, and else i64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import i32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from ....dialects import tile
from ....dialects.builder import INDEX, Builder
from ..algebra.build import convert, element_type
from ..algebra.integers import bounds, never_negative
from ..algebra.matmuls import multiplied
from ..algebra.memo import remembered
from ..algebra.nodes import (
    INT,
    ZERO,
    Apply,
    Axis,
    Const,
    Node,
    State,
    Sum,
    Times,
    in_order,
    index,
    known,
    polynomial,
)


@dataclass(eq=False)
class Scope:
    builder: Builder
    depth: int = 0


class Binding(NamedTuple):
    """What an axis stands for: `size` indices from `origin` on. A state has only its value, as the origin."""

    origin: SSAValue
    scope: Scope
    size: int = 1
    position: int | None = None
    reach: Node | None = None
    """Origins are multiples of the size, below this."""


Bindings = Mapping[str, Binding]
Key = tuple[Node, tuple[Binding, ...]]


@remembered
def _names(axes: frozenset[Axis]) -> list[str]:
    return [axis.name for axis in in_order(axes)]


def is_tile(value: SSAValue) -> bool:
    return isinstance(value.type, tile.RegType)


def fits_i32(node: Node) -> bool:
    low, high = bounds(node)
    return low >= -(2**31) and high < 2**31


def combine(builder: Builder, function: str, *values: SSAValue) -> SSAValue:
    """An elementwise function of scalars and of tiles that may have extents of 1."""
    shapes = [tile.shape_of(value.type) for value in values if is_tile(value)]
    shape = [max(extents) for extents in zip(*shapes)]
    return builder.apply(function, *(builder.broadcast(x, shape) if is_tile(x) else x for x in values))


class Values:
    """Emits arithmetic. As it stands it serves the host plan; kernels add memory and loops."""

    origin: Callable[[Node], Operation] | None = None
    """The op whose place in the source a node takes."""

    def __init__(self, root: Scope, done: MutableMapping[Key, SSAValue], rank: int = 0) -> None:
        self.root, self.done, self.rank = root, done, rank

    @staticmethod
    def key(node: Node, bindings: Bindings) -> Key:
        return node, tuple(map(bindings.__getitem__, _names(node.axes)))

    def home(self, node: Node, bindings: Bindings) -> Scope:
        home = self.root
        for name in _names(node.axes):
            if (scope := bindings[name].scope).depth > home.depth:
                home = scope
        return home

    def shape(self, axes: Iterable[Axis], bindings: Bindings) -> tuple[int, ...]:
        """Of a tile along these axes; () if they are all scalars."""
        sizes = {x.position: x.size for axis in axes if (x := bindings[axis.name]).position is not None}
        return tuple(sizes.get(position, 1) for position in range(self.rank)) if sizes else ()

    def value(self, node: Node, bindings: Bindings) -> SSAValue:
        if (found := self.done.get(key := self.key(node, bindings))) is None:
            builder = self.home(node, bindings).builder
            if self.origin:
                builder = Builder(builder.point, self.origin(node).location)
            found = self.done[key] = self.make(node, bindings, builder)
        return found

    def scalar(self, node: Node | int) -> SSAValue:
        """A value that depends on no axis; an `index`, if it is an index."""
        node = index(node)
        return self.typed(node, {}, INDEX if node.dtype == INT else element_type(node.dtype))

    def typed(self, node: Node, bindings: Bindings, element: Attribute) -> SSAValue:
        if tile.element_of((value := self.value(node, bindings)).type) is element:
            return value
        return self.home(node, bindings).builder.convert(value, element)

    def spread(self, node: Node, bindings: Bindings, shape: Sequence[int], builder: Builder) -> SSAValue:
        """The value in its dtype's own type, stretched to a shape."""
        return builder.broadcast(self.typed(node, bindings, element_type(node.dtype)), shape)

    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        match node:
            case Const():
                return builder.constant(node.value, INDEX if node.dtype == INT else element_type(node.dtype))
            case State():
                return bindings[node.detail].origin
            case Axis() if bindings[node.name].position is None:
                return bindings[node.name].origin
            case Axis():
                origin = builder.convert(bindings[node.name].origin, i32)
                return builder.add(self._lanes(node, bindings, builder), origin)
            case Sum():
                return self._polynomial(node, bindings, builder)
            case Times():
                return self.value(multiplied(convert(x, node.dtype) for x in node.operands), bindings)
            case Apply(function="inside", operands=(Axis() as axis,)):
                return self._inside(axis, bindings, builder)
        assert isinstance(node, Apply), f"{node} has no value here"
        return self._function(node, bindings, builder)

    def _lanes(self, axis: Axis, bindings: Bindings, builder: Builder) -> SSAValue:
        position = bindings[axis.name].position
        assert position is not None
        return builder.value(tile.IotaOp(self.shape([axis], bindings), position))

    def _inside(self, axis: Axis, bindings: Bindings, builder: Builder) -> SSAValue:
        left = builder.sub(self.scalar(axis.extent), bindings[axis.name].origin)
        if bindings[axis.name].position is None:
            return builder.apply("gt", left, 0)
        return builder.apply("lt", self._lanes(axis, bindings, builder), builder.convert(left, i32))

    @staticmethod
    def overhangs(axis: Axis, bindings: Bindings) -> bool:
        """Whether some lanes may lie past the axis's end."""
        binding = bindings[axis.name]
        return binding.reach is not axis.extent or (known(axis.extent) or 1) % binding.size != 0

    def _index_type(self, nodes: Sequence[Node], tiled: bool) -> Attribute:
        return INDEX if not tiled else i32 if all(fits_i32(x) for x in nodes if x.dtype == INT) else i64

    def _polynomial(self, node: Sum, bindings: Bindings, builder: Builder) -> SSAValue:
        """Scalars are added first, then tiles from the smallest up, so that most work is on few lanes."""
        type = self._index_type([node], bool(self.shape(node.axes, bindings)))

        def cost(term: tuple[tuple[Node, ...], int]) -> tuple[bool, int, int]:
            axes = [axis for atom in term[0] for axis in atom.axes]
            shape = self.shape(axes, bindings)
            return (
                bool(shape),
                sum(shape),
                max((bindings[axis.name].scope.depth for axis in axes), default=-1),
            )

        *others, (atoms, factor) = sorted(node.terms.items(), key=cost)
        if others:
            parts = [polynomial(others), polynomial([(atoms, abs(factor))])]
            function = "add" if factor > 0 else "sub"
        else:
            parts, function = [polynomial([(atoms[1:], factor)]), atoms[0]], "mul"
        return combine(builder, function, *(self.typed(part, bindings, type) for part in parts))

    def _function(self, node: Apply, bindings: Bindings, builder: Builder) -> SSAValue:
        function, operands = node.function, node.operands
        if function == "ge" and operands[1] is ZERO and isinstance(operands[0], Sum):
            operands = _two_sides(operands[0])
        if function in ("floordiv", "mod") and node.dtype == INT and all(map(never_negative, operands)):
            function = "div" if function == "floordiv" else "rem"
        tiled = any(is_tile(self.value(operand, bindings)) for operand in operands)
        whole = i64 if function == "bitcast" else self._index_type([node, *operands], tiled)
        values = [
            self.typed(x, bindings, whole if x.dtype == INT else element_type(x.dtype)) for x in operands
        ]
        element = whole if node.dtype == INT else element_type(node.dtype)
        if function == "convert":
            return builder.convert(values[0], element)
        if function == "bitcast":
            return builder.value(tile.BitcastOp(values[0], tile.with_element(values[0].type, element)))
        return combine(builder, function, *values)


def _two_sides(node: Node) -> tuple[Node, Node]:
    """`a` and `b` for `a - b >= 0`: a causal mask then compares a row with a column directly."""
    if bounds(node)[1] == float("inf"):
        return node, ZERO
    positive = polynomial(term for term in node.terms.items() if term[1] > 0)
    return positive, positive - node
