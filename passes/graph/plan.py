"""A function as a list of steps: what tracing makes, fusion and scheduling rewrite, and emission lowers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Operation

from .algebra.build import read
from .algebra.integers import estimate
from .algebra.nodes import TRUE, Apply, Axis, Complaint, Node, Read, Reduce, Symbol, Tensor, axes_among, known
from .algebra.rewrite import find, needs_kernel, reads_of, substitute, walk

MAX_STORES = 8  # Of one kernel, whose registers must hold them all.


class Store(NamedTuple):
    place: Read
    """The element written, spelled as a read of it. Its indices may read other tensors, as a scatter's do."""
    value: Node
    combiner: str | None = None
    """The function that atomically combines the value with what is there. None replaces that."""


class Split(NamedTuple):
    """One axis cut into pieces, of which each point of the kernel covers one.

    A reduction over the axis then folds only that piece, and a scan along it starts afresh in each.
    """

    axis: Axis
    piece: Axis
    """The kernel's axis that counts the pieces."""
    length: int
    """A power of two. The last piece may be shorter."""


@dataclass(frozen=True)
class Kernel:
    """Stores made at every point of some axes, outermost first. A point reads before it writes."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    op: Operation
    """What messages about the kernel point to."""
    fused: tuple[Tensor, ...] = field(default=(), compare=False)
    """The tensors whose formulas it has taken in."""
    splits: tuple[Split, ...] = ()

    def __hash__(self) -> int:
        return hash(self.stores)

    @classmethod
    def storing(cls, tensor: Tensor) -> Kernel:
        """The kernel that computes a tensor that is not empty."""
        assert tensor.body is not None
        store = Store(place_in(tensor, tensor.indices), tensor.body)
        return cls(axes_among(tensor.indices), (store,), tensor.op, (tensor,))

    def helper(self, temporary: Tensor) -> Kernel:
        """The kernel that computes a temporary for this one, and is named like it."""
        return replace(Kernel.storing(temporary), fused=self.fused)

    def origin(self, node: Node) -> Operation:
        """The op that a read or a float function came from, if only one can have; else the kernel's own."""
        if isinstance(node, Read):
            ops = {x.op for x in self.fused if x.body and node.detail in x.body.tensors}
        elif isinstance(node, Apply) and node.dtype.is_float:
            ops = {x.op for x in self.fused if x.body and node.detail in x.body.kinds}
        else:
            return self.op
        return ops.pop() if len(ops) == 1 else self.op

    @cached_property
    def values(self) -> list[Node]:
        """What it stores, and then those indices of its stores that it has to read or check."""
        indices = (at for store in self.stores for at in store.place.operands if needs_kernel(at))
        return [*(store.value for store in self.stores), *indices]

    @cached_property
    def inputs(self) -> frozenset[Tensor]:
        return frozenset().union(*(value.tensors for value in self.values))

    @cached_property
    def outputs(self) -> frozenset[Tensor]:
        return frozenset(store.place.tensor for store in self.stores)

    @property
    def roots(self) -> list[Node]:
        """The place and the value of each store."""
        return [node for store in self.stores for node in store[:2]]

    @property
    def has_ordered_loops(self) -> bool:
        return any(not value.kinds.isdisjoint(("Fold", "Scan")) for value in self.values)

    @property
    def writes_in_place(self) -> bool:
        return any(tensor.body is None for tensor in self.outputs)

    @cached_property
    def accesses(self) -> list[Read]:
        return [*find(Read, self.values), *(store.place for store in self.stores)]

    @cached_property
    def epilogue(self) -> list[Node]:
        """The nodes that it needs outside its reductions."""
        return list(walk(self.values, lambda node: not isinstance(node, Reduce)))

    @property
    def column_sums(self) -> list[Reduce]:
        """The stored reductions over a piece of an axis along which the kernel stores other values too."""
        rows = [(split.axis,) for split in self.splits if split.axis in self.axes]
        return [x.value for x in self.stores if isinstance(x.value, Reduce) and [x.value.bound] == rows]

    def unused_name(self, skipped: int = 0) -> str:
        """For a new axis, after so many other new ones."""
        return f"p{1 + skipped + max((int(axis.name[1:]) for axis in self.axes), default=0)}"

    def with_values(self, values: Sequence[Node]) -> Kernel:
        if values == self.values:
            return self
        indices, stores = iter(values[len(self.stores) :]), []
        for (place, _, combiner), value in zip(self.stores, values):
            guard, *at = (next(indices) if needs_kernel(x) else x for x in place.operands)
            stores.append(Store(place_in(place.tensor, at, guard), value, combiner))
        return Kernel(self.axes, tuple(stores), self.op, self.fused, self.splits)

    def over(self, axes: Sequence[Node], old: Mapping[Axis, Node]) -> Kernel:
        """The same work over other axes, given the old ones in terms of them."""
        return replace(self, axes=axes_among(axes), stores=self.changed_stores(lambda x: substitute(x, old)))

    def changed_stores(self, change: Callable[[list[Node]], Iterable[Node]]) -> tuple[Store, ...]:
        """The stores, once a function has changed the list of all their guards, places and values.

        Each guard goes separately, since a read would lose it as soon as its indices were in range.
        """
        parts = [(x.place.guard, place_in(x.place.tensor, x.place.indices), x.value) for x in self.stores]
        new, stores = iter(change([node for own in parts for node in own])), list[Store]()
        for old, guard, place, value in zip(self.stores, new, new, new):
            assert isinstance(place, Read)
            stores.append(Store(place_in(place.tensor, place.indices, guard), value, old.combiner))
        return tuple(stores)

    def reads_only_what_it_replaces(self) -> bool:
        """Whether each point reads, of the memory that the kernel writes, just the element that it writes."""
        for place, _, combiner in self.stores:
            own = {place} if not combiner and place.tensors == {place.tensor} else set()
            if place.tensor in self.inputs and not set(reads_of(place.tensor, self.values)) <= own:
                return False
        return True


def place_in(tensor: Tensor, indices: Sequence[Node], guard: Node = TRUE) -> Read:
    """An element to write. Its guard says whether to, so it stays even if the element is known to exist."""
    place = read(tensor, indices)
    return Read(tensor.dtype, tensor, guard, *(place.indices if isinstance(place, Read) else indices))


class PatchWork(NamedTuple):
    """What a thread needs for one patch of a result."""

    slots: float
    l1_cycles: float
    """For a whole warp."""
    registers: float
    steps: int
    """The loads that it waits for one after another."""


@dataclass
class Tiling:
    """How much of each axis a block takes at a time. Every tiling is correct; they differ in speed."""

    rank: int
    """Of every tile. A value has extent 1 where it does not depend on an axis."""
    grid: list[Axis]
    serial: list[Axis]
    """The kernel's other axes, which each block loops over, outermost first."""
    sizes: dict[Axis, int] = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)
    """Where an axis lies in a tile, unless a matmul wants it elsewhere."""
    whole: set[Axis] = field(default_factory=set)
    """Axes that one tile covers although their extents do not show it: pieces, and `?` axes that fit."""
    matmuls: bool = False
    """Whether sums of products become `tile.matmul`."""
    overrides: dict[str, int] = field(default_factory=dict)
    """What the choice of tile counted on, in the words of `tile.grid`."""
    looks_back: bool = False
    """Whether the axis of the kernel's one scan is the grid's last, and blocks pass their totals along it."""
    patch: PatchWork | None = field(default=None, compare=False)
    """For the cost model alone, if `scheduling.patches` made it."""

    def size(self, axis: Axis) -> int:
        return self.sizes.get(axis, 1)

    def elements(self, axes: Iterable[Axis]) -> int:
        return prod(map(self.size, axes))

    @property
    def blocks(self) -> int:
        """The work tiles of the grid, for likely extents."""
        return prod(-(-estimate(axis.extent) // self.size(axis)) for axis in self.grid)

    def is_whole(self, axis: Axis) -> bool:
        extent = known(axis.extent)
        return axis in self.whole or (extent is not None and extent <= self.size(axis))


class Part(NamedTuple):
    kernel: Kernel
    tiling: Tiling


@dataclass(frozen=True)
class Launch:
    """Scheduled kernels that run as one grid. Each block runs one of them, so they must be independent."""

    parts: tuple[Part, ...]

    @property
    def inputs(self) -> frozenset[Tensor]:
        return frozenset().union(*(part.kernel.inputs for part in self.parts))

    @property
    def outputs(self) -> frozenset[Tensor]:
        return frozenset().union(*(part.kernel.outputs for part in self.parts))


@dataclass(frozen=True)
class Variants:
    """Several schedules of one kernel. The first whose condition holds runs; the last one's is true."""

    cases: tuple[tuple[Node, tuple[Launch | Variants, ...]], ...]

    @property
    def inputs(self) -> frozenset[Tensor]:
        return frozenset().union(*(step.inputs for _, steps in self.cases for step in steps))

    @property
    def outputs(self) -> frozenset[Tensor]:
        """What every case writes, and so not the temporaries of one."""
        return frozenset.intersection(*(steps[-1].outputs for _, steps in self.cases))


def launches_in(steps: Iterable[Step]) -> Iterator[Launch]:
    for step in steps:
        if isinstance(step, Launch):
            yield step
        elif isinstance(step, Variants):
            yield from launches_in(x for _, own in step.cases for x in own)


class Require(NamedTuple):
    """A condition on the plan's scalars, without which the call is refused."""

    condition: Node
    complaint: Complaint


class Allocate(NamedTuple):
    """Memory that steps write in place: what a loop carries, or what a branch gives."""

    tensor: Tensor


class Fetch(NamedTuple):
    """The host waits for the kernels so far, and reads a flag that they wrote in place."""

    flag: Tensor
    value: Symbol
    assumed: bool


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


Step = Tensor | Kernel | Launch | Variants | Require | Allocate | Fetch | Loop | While | Branch
"""Fusion turns tensors into kernels, and scheduling turns kernels into launches and variants."""


@dataclass
class Block:
    steps: list[Step] = field(default_factory=list)
    yields: tuple[Node, ...] = ()
    """The scalars that it hands to the loop or branch around it."""


def blocks_of(step: Step) -> tuple[Block, ...]:
    return (step.body,) if isinstance(step, Loop | While) else step.sides if isinstance(step, Branch) else ()


def blocks_in(block: Block) -> Iterator[Block]:
    """The block and all those inside it, innermost first."""
    for step in block.steps:
        for inner in blocks_of(step):
            yield from blocks_in(inner)
    yield block


def inputs_of(step: Step) -> frozenset[Tensor]:
    """The tensors that a step reads, with any steps inside it."""
    if isinstance(step, Tensor):
        return step.body.tensors if step.body else frozenset()
    if isinstance(step, Kernel | Launch | Variants):
        return step.inputs
    if isinstance(step, Fetch):
        return frozenset([step.flag])
    return frozenset().union(*(inputs_of(x) for block in blocks_of(step) for x in block.steps))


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
