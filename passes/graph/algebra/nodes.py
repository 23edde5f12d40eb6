"""The nodes of a formula. Equal formulas are one object, so `is` compares them and sharing is free."""

from __future__ import annotations

from _weakref import _remove_dead_weakref  # pyright: ignore[reportAttributeAccessIssue]
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, Self
from weakref import ref
from zlib import crc32

from xdsl.ir import Attribute, Operation

from ....hardware.dtypes import DTYPES, DType
from .memo import remembered

INT = DTYPES["i64"]
"""The dtype of indices. Upstream's `index` is the same thing here."""
BOOL, F32 = DTYPES["i1"], DTYPES["f32"]

Terms = Mapping[tuple["Node", ...], int]
"""A polynomial: each product of atoms, with its coefficient. The constant term is the empty product."""

_NOTHING = frozenset[Any]()
_LEAST_ROOM = 2**15
_new = object.__new__
_ORDER = attrgetter("order")
_DETAIL: Any = property(attrgetter("detail"))


class _Table(dict[Hashable, ref[Any]]):
    """The nodes by their keys. A `WeakValueDictionary`'s callbacks would take as long as making the nodes."""

    room = _LEAST_ROOM

    def sweep(self) -> None:
        for key in [key for key, entry in self.copy().items() if entry() is None]:
            _remove_dead_weakref(self, key)  # This is atomic, so another thread may be adding nodes.
        self.room = 2 * len(self) + _LEAST_ROOM


_INTERNED = _Table()


@lru_cache(maxsize=4096)
def _own(kind: type, dtype: str, detail: Hashable) -> tuple[frozenset[str], int]:
    """What a node adds to the `kinds` and to the `order` of its operands."""
    name = str(detail) if kind is Apply else kind.__name__
    return frozenset([name]), crc32(f"{kind.__name__} {dtype} {detail}".encode())


class Node:
    """One scalar, as a function of its free axes. `+`, `-` and `*` are for indices only."""

    __slots__ = ("__weakref__", "axes", "depth", "detail", "dtype", "kinds", "operands", "order", "tensors")
    dtype: DType
    detail: Any
    """What tells the node from others of its class with the same operands."""
    operands: tuple[Node, ...]
    axes: frozenset[Axis]
    """The axes that it depends on."""
    tensors: frozenset[Tensor]
    """The tensors that it reads."""
    kinds: frozenset[str]
    """The functions and classes that occur in it."""
    depth: int
    order: int
    """A sort key that depends only on the formula, so that output is the same from run to run."""

    def __new__(cls, dtype: DType, detail: Any, *operands: Node) -> Self:
        # A key outlives its node, so it must keep no operand, tensor or op alive.
        own = detail if cls is Apply else id(detail) if cls is Read else cls.identify(detail)
        found = _INTERNED.get(key := (cls, dtype.name, own, *map(id, operands)))
        node: Any = found and found()
        if node is None:
            node = _new(cls)
            node.dtype, node.detail, node.operands = dtype, detail, operands
            axes = tensors = _NOTHING
            kinds, order = _own(cls, dtype.name, detail if cls is Apply or cls is Sum else str(detail))
            depth, orders = 0, [order]
            for x in operands:  # A node shares its operand's set where it can, which saves time and memory.
                if (more := x.axes) and not more <= axes:
                    axes = more if axes <= more else axes | more
                if (more := x.tensors) and not more <= tensors:
                    tensors = more if tensors <= more else tensors | more
                if not (more := x.kinds) <= kinds:
                    kinds = more if kinds <= more else kinds | more
                if x.depth > depth:
                    depth = x.depth
                orders.append(x.order)
            node.axes, node.tensors, node.kinds = axes, tensors, kinds
            node.depth, node.order = depth + 1, hash(tuple(orders))
            if cls is not Apply:
                node.finish()
            _INTERNED[key] = ref(node)
            if len(_INTERNED) > _INTERNED.room:
                _INTERNED.sweep()
        return node

    @staticmethod
    def identify(detail: Any) -> Hashable:
        return detail

    def finish(self) -> None:
        """Correct what the node inherited from its operands."""

    def __repr__(self) -> str:
        return f"{self.detail}({', '.join(map(repr, self.operands))})" if self.operands else str(self.detail)

    @property
    def terms(self) -> Terms:
        return {(self,): 1}

    @remembered
    def __add__(self, other: Node | int) -> Node:
        other = index(other)
        if ZERO in (self, other):
            return self if other is ZERO else other
        return polynomial([*self.terms.items(), *other.terms.items()])

    @remembered
    def __mul__(self, other: Node | int) -> Node:
        other = index(other)
        if ONE in (self, other):
            return self if other is ONE else other
        if type(self) is type(other) is Const:
            return index(self.detail * other.detail)
        theirs = other.terms.items()
        return polynomial([(a + b, m * n) for a, m in self.terms.items() for b, n in theirs])

    @remembered
    def __sub__(self, other: Node | int) -> Node:
        negated = [(atoms, -factor) for atoms, factor in index(other).terms.items()]
        return polynomial([*self.terms.items(), *negated])


class Const(Node):
    __slots__ = ()
    value: Any = _DETAIL
    identify: Any = staticmethod(repr)  # This tells 0.0 from -0.0, and makes NaN equal itself.

    @property
    def terms(self) -> Terms:
        return {(): self.value} if self.value else {}


@dataclass(frozen=True)
class Unknown:
    number: int
    low: float = float("-inf")
    high: float = float("inf")
    likely: int | None = field(default=None, repr=False, kw_only=True)


class Symbol(Node):
    """A scalar of the host plan: an extent, a stride, an argument or a loop's counter."""

    __slots__ = ()
    detail: Unknown


class Axis(Node):
    """An index from 0 up to its extent. Axes of one name advance together, even if their extents differ."""

    __slots__ = ()
    name: str = _DETAIL

    @property
    def extent(self) -> Node:
        return self.operands[0]

    def finish(self) -> None:
        self.axes, self.kinds = frozenset([self]), _NOTHING


class Sum(Node):
    """An integer polynomial in canonical form. Its operands are the atoms of its terms, end to end."""

    __slots__ = ("terms",)
    detail: tuple[tuple[int, int], ...]
    terms: Terms  # pyright: ignore[reportIncompatibleMethodOverride]

    def terms_over(self, operands: Sequence[Node]) -> list[tuple[tuple[Node, ...], int]]:
        terms, start, operands = [], 0, tuple(operands)
        for factor, count in self.detail:
            terms.append((operands[start : (start := start + count)], factor))
        return terms

    def finish(self) -> None:
        self.terms = dict(self.terms_over(self.operands))  # pyright: ignore[reportIncompatibleMethodOverride]


class Apply(Node):
    """A function of `tile.elementwise`, `convert`, `bitcast`, or `inside`: whether a lane is on its axis."""

    __slots__ = ()
    function: str = _DETAIL


class Times(Node):
    """Two operands of one dtype, multiplied in the node's own. Under a sum it is a `tile.matmul`.

    A third operand, the scale, is a factor in the node's dtype, which is the same throughout a tile.
    """

    __slots__ = ()

    @property
    def sides(self) -> tuple[Node, ...]:
        return self.operands[:2]

    @property
    def scale(self) -> Node | None:
        return self.operands[2] if len(self.operands) > 2 else None


class Read(Node):
    """An element of a tensor. Where the guard is false the indices may be wild, and the value is junk."""

    __slots__ = ()
    tensor: Tensor = _DETAIL

    @property
    def guard(self) -> Node:
        return self.operands[0]

    @property
    def indices(self) -> tuple[Node, ...]:
        return self.operands[1:]

    def finish(self) -> None:
        self.tensors = self.tensors.union((self.detail,))


@dataclass(frozen=True)
class Complaint:
    message: str
    op: Operation = field(repr=False)


class Check(Node):
    """Its first operand; and an error unless the second is true."""

    __slots__ = ()
    detail: Complaint

    @staticmethod
    def identify(detail: Any) -> Hashable:
        return detail.message, id(detail.op)


class Binder(Node):
    """A node that runs over axes of its own: its first `count` operands."""

    __slots__ = ()

    @property
    def count(self) -> int:
        return self.detail[1]

    @property
    def bound(self) -> tuple[Axis, ...]:
        return self.operands[: self.count]  # pyright: ignore[reportReturnType]

    def finish(self) -> None:
        self.axes -= set(self.bound)


class Reduce(Binder):
    """A combiner folded over some axes, in any order. Its detail is (combiner, count)."""

    __slots__ = ()

    @property
    def combiner(self) -> str:
        return self.detail[0]

    @property
    def body(self) -> Node:
        return self.operands[-1]


class Fold(Binder):
    """One result of a loop that must run in order. Its detail is (which result, count, names of states).

    After its axes come the states' first values, and then their next ones.
    """

    @property
    def names(self) -> tuple[str, ...]:
        return self.detail[2]

    @property
    def firsts(self) -> tuple[Node, ...]:
        return self.operands[self.count : -len(self.names)]

    @property
    def nexts(self) -> tuple[Node, ...]:
        return self.operands[-len(self.names) :]


class Repeat(Fold):
    """A fold that ends when its first state is false. Its one axis only marks what is inside the loop."""

    def finish(self) -> None:
        super().finish()
        self.kinds |= {"Fold"}


class State(Node):
    """What a loop carries, by name. Its operands are the axes along which it may vary."""

    __slots__ = ()


class Scan(Node):
    """The running fold of a value along an axis: operands (axis, value), and a combiner as the detail.

    With no combiner it is a recurrence: the value is the result, and reads the one before as a State.
    """

    @property
    def axis(self) -> Axis:
        return self.operands[0]  # pyright: ignore[reportReturnType]

    @property
    def body(self) -> Node:
        return self.operands[1]


@lru_cache(maxsize=4096)
def _constant_index(value: int) -> Node:
    return Const(INT, value)


def index(value: Node | int) -> Node:
    return value if isinstance(value, Node) else _constant_index(value)


ZERO, ONE = index(0), index(1)
TRUE, FALSE = Const(BOOL, 1), Const(BOOL, 0)


def known(node: Node) -> Any:
    """The value of a constant; None for anything else."""
    return node.detail if type(node) is Const else None


def is_call(node: Node, *functions: str) -> bool:
    return type(node) is Apply and node.detail in functions


@remembered
def _orders(atoms: tuple[Node, ...]) -> tuple[int, ...]:
    return tuple(map(_ORDER, atoms))


def polynomial(terms: Iterable[tuple[tuple[Node, ...], int]]) -> Node:
    totals: dict[tuple[Node, ...], int] = {}
    for atoms, factor in terms:
        if len(atoms) > 1:
            atoms = tuple(sorted(atoms, key=_ORDER))
        totals[atoms] = totals.get(atoms, 0) + factor
    kept = [atoms for atoms, factor in totals.items() if factor]
    if len(kept) > 1:
        kept.sort(key=_orders)
    elif not kept or not kept[0]:
        return index(totals.get((), 0))
    elif len(kept[0]) == totals[kept[0]] == 1:
        return kept[0][0]
    layout = tuple([(totals[atoms], len(atoms)) for atoms in kept])
    return Sum(INT, layout, *chain.from_iterable(kept))


def total(nodes: Iterable[Node]) -> Node:
    return polynomial(term for node in nodes for term in node.terms.items())


def product(nodes: Iterable[Node]) -> Node:
    result = ONE
    for node in nodes:
        result *= node
    return result


@remembered
def axis(name: str, extent: Node) -> Node:
    """An axis; or 0, where that is the only index."""
    return ZERO if extent is ONE else Axis(INT, name, extent)


def with_item(items: Sequence[Node], position: int, item: Node) -> tuple[Node, ...]:
    return (*items[:position], item, *items[position + 1 :])


def axes_among(nodes: Iterable[Node]) -> tuple[Axis, ...]:
    return tuple(node for node in nodes if isinstance(node, Axis))


def in_order(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=_place)


@remembered
def _place(axis: Axis) -> tuple[int, str, int]:
    return len(axis.name), axis.name, axis.order


def axes_of(shape: Sequence[Node]) -> tuple[Node, ...]:
    """The indices in terms of which a tensor of this shape is defined."""
    return _axes_of(*shape)


@remembered
def _axes_of(*shape: Node) -> tuple[Node, ...]:
    return tuple(axis(f"p{position}", extent) for position, extent in enumerate(shape))


@remembered
def dense_strides(shape: tuple[Node, ...]) -> tuple[Node, ...]:
    return tuple(product(shape[position + 1 :]) for position in range(len(shape)))


@dataclass(eq=False, repr=False)
class Tensor:
    """A whole array: a formula over `axes_of(shape)`, or, with no body, memory that is simply there."""

    number: int
    shape: tuple[Node, ...]
    element: Attribute
    dtype: DType
    op: Operation
    body: Node | None = None
    strides: tuple[Node, ...] | None = None
    """Those of an argument. Whatever the plan allocates is dense."""
    zero_padded: bool = False
    """Whether its rows are longer than the axis that they are read along, and hold zeros past its end."""

    def __repr__(self) -> str:
        return f"t{self.number}"

    @property
    def indices(self) -> tuple[Node, ...]:
        return _axes_of(*self.shape)

    @cached_property
    def size(self) -> Node:
        return product(self.shape)
