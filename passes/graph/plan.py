"""A function as a list of steps: what tracing makes, fusion rewrites and emission turns into IR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Operation

from .algebra.build import read
from .algebra.nodes import Apply, Axis, Complaint, Node, Read, Symbol, Tensor, axes_among
from .algebra.rewrite import find, substitute


class Store(NamedTuple):
    place: Read
    """The element written, spelled as a read of it."""
    value: Node


@dataclass(frozen=True)
class Kernel:
    """Stores made at every point of some axes, outermost first."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    op: Operation
    """What messages about the kernel point to."""
    fused: tuple[Tensor, ...] = field(default=(), compare=False)
    """The tensors whose formulas it has taken in."""

    @classmethod
    def storing(cls, tensor: Tensor, place: Node | None = None) -> Kernel:
        """The kernel that computes a tensor that is not empty, into its own memory or some other place."""
        place = place or read(tensor, tensor.indices)
        assert isinstance(place, Read) and tensor.body is not None
        return cls(axes_among(tensor.indices), (Store(place, tensor.body),), tensor.op, (tensor,))

    def origin(self, node: Node) -> Operation:
        """The op that a read or a float function came from, if only one can have; else the kernel's own."""
        bodies = [(tensor.op, tensor.body) for tensor in self.fused if tensor.body]
        if isinstance(node, Read):
            ops = {op for op, body in bodies if node.tensor in body.tensors}
        elif isinstance(node, Apply) and node.format.is_float:
            ops = {op for op, body in bodies if node.function in body.kinds}
        else:
            return self.op
        return ops.pop() if len(ops) == 1 else self.op

    @property
    def values(self) -> list[Node]:
        return [store.value for store in self.stores]

    @property
    def inputs(self) -> frozenset[Tensor]:
        return frozenset().union(*(value.tensors for value in self.values))

    @property
    def outputs(self) -> frozenset[Tensor]:
        return frozenset(store.place.tensor for store in self.stores)

    @property
    def writes_in_place(self) -> bool:
        return any(tensor.body is None for tensor in self.outputs)

    @property
    def accesses(self) -> list[Read]:
        return [*find(Read, self.values), *(store.place for store in self.stores)]

    def with_values(self, values: Sequence[Node]) -> Kernel:
        return replace(self, stores=tuple(Store(old.place, new) for old, new in zip(self.stores, values)))

    def over(self, axes: Sequence[Node], old: Mapping[Axis, Node]) -> Kernel:
        """The same work over other axes, given the old ones in terms of them."""
        nodes = substitute([node for store in self.stores for node in store], old)
        stores = tuple(Store(place, value) for place, value in zip(nodes[::2], nodes[1::2]))  # pyright: ignore
        return replace(self, axes=axes_among(axes), stores=stores)


class Require(NamedTuple):
    """A condition on the plan's scalars, without which the call is refused."""

    condition: Node
    complaint: Complaint


class Allocate(NamedTuple):
    """Memory that steps write in place: what a loop carries, or what a branch gives."""

    tensor: Tensor


class Loop(NamedTuple):
    op: Operation
    counter: Symbol
    limits: tuple[Node, Node, Node]
    """Start, stop and step."""
    carried: tuple[Symbol, ...]
    firsts: tuple[Node, ...]
    body: Block
    results: tuple[Symbol, ...]


class While(NamedTuple):
    """A loop that goes on while the first of the scalars that it carries is true."""

    op: Operation
    carried: tuple[Symbol, ...]
    firsts: tuple[Node, ...]
    body: Block
    results: tuple[Symbol, ...]


class Branch(NamedTuple):
    op: Operation
    condition: Node
    sides: tuple[Block, Block]
    results: tuple[Symbol, ...]


Step = Tensor | Kernel | Require | Allocate | Loop | While | Branch
"""Tensors are steps only until fusion has put them in kernels."""


@dataclass
class Block:
    steps: list[Step] = field(default_factory=list)
    kept: set[Tensor] = field(default_factory=set)
    """Tensors that must end up in memory."""
    places: dict[Tensor, Node] = field(default_factory=dict)
    """Those of them that belong in another's memory, and the element that each of theirs replaces."""
    yields: tuple[Node, ...] = ()
    """The scalars that it hands to the loop or branch around it."""


def blocks_of(step: Step) -> tuple[Block, ...]:
    return (step.body,) if isinstance(step, Loop | While) else step.sides if isinstance(step, Branch) else ()


@dataclass
class Plan:
    block: Block = field(default_factory=Block)
    arguments: list[Tensor | Symbol] = field(default_factory=list)
    measures: dict[Symbol, tuple[Tensor, int, bool]] = field(default_factory=dict)
    """What the symbols for arguments' extents and strides stand for: (argument, axis, is a stride)."""
    constants: dict[Tensor, DenseIntOrFPElementsAttr] = field(default_factory=dict)
    results: list[Tensor | Node] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)
    """For tensors, symbols and states that are yet to be made."""
