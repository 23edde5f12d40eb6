"""The state of a walk over a function.

Memrefs are traced as values too: each allocation or argument has a current tensor, which a write replaces.
`in_place` decides afterwards which of those writes reuse memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import i1
from xdsl.ir import Attribute, Operation, SSAValue

from ....dialects.location import refuse
from ....hardware.architectures import MAX_EXTENT
from ....hardware.dtypes import DType
from ..algebra.build import all_of, apply, check, conjuncts, constant, in_range, read
from ..algebra.integers import at_least_zero, bounds
from ..algebra.nodes import (
    FALSE,
    INT,
    TRUE,
    ZERO,
    Complaint,
    Node,
    Symbol,
    Tensor,
    Unknown,
    axes_of,
    is_call,
    known,
)
from ..algebra.rewrite import can_fail, element, find, guarded, needs_kernel
from ..plan import Block, Plan, Require
from .scalars import dtype_of

MAX_DEPTH = 1000  # Of one op's formula. Formulas are emitted by recursion.
_MAX_COPIED_DEPTH = 32  # Formulas of the indices alone, up to this depth, are copied into their readers.

Formula = Callable[[Sequence[Node]], Node]


class Slice(NamedTuple):
    """Part of a tensor. The slice's own axes are the `kept` ones; the others have size 1."""

    offsets: Sequence[Node]
    sizes: Sequence[Node]
    steps: Sequence[Node]
    kept: Sequence[int]

    @property
    def shape(self) -> tuple[Node, ...]:
        return tuple(self.sizes[axis] for axis in self.kept)

    def locate(self, indices: Sequence[Node]) -> list[Node]:
        own = dict(zip(self.kept, indices))
        return [
            at + own.get(axis, ZERO) * step for axis, (at, step) in enumerate(zip(self.offsets, self.steps))
        ]


class Recast(NamedTuple):
    """A view that holds all of a tensor in another arrangement: a reshape or a transpose, say."""

    forward: Callable[[Operation, Tensor], Tensor]
    back: Callable[[Operation, Tensor], Tensor]


class Memory(NamedTuple):
    """A memref: views, applied in turn to the allocation or argument `root`."""

    root: SSAValue
    path: tuple[Slice | Recast, ...] = ()


class Update(NamedTuple):
    """How a tensor differs from its `base`: each element of `values` goes to the place at `indices`."""

    base: Tensor
    values: Tensor
    indices: tuple[Node, ...]
    """Like the guard, in terms of the indices of `values`."""
    guard: Node = TRUE
    combiner: str | None = None

    @property
    def tensors(self) -> frozenset[Tensor]:
        return frozenset([self.base, self.values]).union(*(x.tensors for x in (self.guard, *self.indices)))


class Write(NamedTuple):
    """At some point in a block, `target`'s memory must come to hold `new`."""

    block: Block
    target: Tensor
    new: Tensor
    copy: Tensor
    """Of `new`, made before any write at that point."""
    after: Tensor
    """The step that marks the point."""


class Equality(NamedTuple):
    """An argument's `?` extent that must equal something else."""

    extent: tuple[int, int]
    """The argument's position, and the axis."""
    value: Node
    complaint: Complaint


class Tracer:
    def __init__(self, in_memory: set[SSAValue]) -> None:
        self.plan = Plan()
        self.block: Block = self.plan.block
        self.values: dict[SSAValue, Node | Tensor | Memory] = {}
        self.contents: dict[SSAValue, Tensor] = {}
        """What each root memref holds by now."""
        self.updates: dict[Tensor, Update] = {}
        """The tensors that differ from another only in part. Those that a scatter makes have no formula."""
        self.writes: list[Write] = []
        self.extents: dict[Symbol, tuple[int, int]] = {}
        self.equalities: dict[Symbol, Equality] = {}
        self.in_memory = in_memory
        """The integer results of loops and branches that have turned out to depend on tensors' elements."""
        self.taken: Node = TRUE
        """Whether the ops at hand run. Only kernels can tell, so they are traced as if they did."""
        self._defined: dict[Hashable, Tensor] = {}
        self._required: set[Node] = set()

    def symbol(self, dtype: DType = INT, *limits: float) -> Symbol:
        return Symbol(dtype, Unknown(next(self.plan.numbers), *limits))

    def scalar(self, value: SSAValue) -> Node:
        node = self.values[value]
        assert isinstance(node, Node)
        return node

    def for_host(self, op: Operation, node: Node, what: str) -> Node:
        """A scalar that the host plan needs."""
        if needs_kernel(node):
            raise refuse(
                op,
                f"{what} of {op.name} depends on the elements of a tensor, which only kernels can read; "
                "compute it from shapes and scalar arguments, or use arith.select",
            )
        return node

    def memory(self, op: Operation, shape: Sequence[Node], type: Attribute) -> Tensor:
        """A tensor with no formula."""
        for extent in shape:
            if (known(self.for_host(op, extent, "a size")) or 0) > MAX_EXTENT:
                raise refuse(op, f"an axis has at most {MAX_EXTENT} elements, not {extent}; split it in two")
            low, high = bounds(extent)
            if low < 0 or high > MAX_EXTENT:
                fits = all_of([at_least_zero(extent), at_least_zero(extent * -1 + MAX_EXTENT)])
                self.require(op, fits, f"each size in {op.name} must be from 0 to {MAX_EXTENT}")
        return Tensor(next(self.plan.numbers), tuple(shape), type, dtype_of(op, type), op)

    def define(
        self, op: Operation, shape: Sequence[Node], type: Attribute, formula: Formula, fresh: bool = False
    ) -> Tensor:
        """Unless it must be `fresh`, this is an earlier tensor of the block if that has the same formula."""
        tensor = self.memory(op, shape, type)
        tensor.body = constant(0, tensor.dtype) if ZERO in shape else formula(axes_of(shape))
        if can_fail(tensor.body):
            tensor.body = guarded(tensor.body, self.taken)
        if tensor.body.depth > MAX_DEPTH:
            raise refuse(op, f"{op.name} chains more than {MAX_DEPTH} scalar ops; split it into several")
        key = id(self.block), tensor.body, tensor.shape, type
        if fresh or not tensor.body.tensors or self._defined.setdefault(key, tensor) is tensor:
            self.block.steps.append(tensor)
            return tensor
        return self._defined[key]

    def copy(self, op: Operation, source: Tensor, shape: Sequence[Node] | None = None) -> Tensor:
        return self.define(op, shape or source.shape, source.element, partial(self.read, source), fresh=True)

    def read(self, tensor: Tensor, indices: Sequence[Node], guard: Node = TRUE) -> Node:
        """An element that is known to exist, at least where the guard holds."""
        body, values = tensor.body, self.plan.constants.get(tensor)
        if body and not needs_kernel(body) and body.depth <= _MAX_COPIED_DEPTH:
            return element(tensor, indices)
        position = known(indices[0]) if len(indices) == 1 else None
        if values and not tensor.dtype.is_float and position is not None and 0 <= position < len(values):
            return constant(values.get_values()[position], tensor.dtype)  # It may be a size, for the host.
        return read(tensor, indices, guard)

    def extract(self, op: Operation, tensor: Tensor, indices: Sequence[Node]) -> Node:
        """An element at any indices."""
        exists = in_range(indices, tensor.shape)
        complaint = Complaint(f"an index of {op.name} is out of range", op)
        return check(self.read(tensor, indices, exists), exists, complaint)

    def require(self, op: Operation, condition: Node, message: str) -> None:
        if condition is TRUE or condition in self._required:
            return
        complaint = Complaint(message, op)
        if needs_kernel(condition):
            self.define(op, (), i1, lambda _: check(TRUE, condition, complaint))
            return
        self.block.steps.append(Require(condition, complaint))
        if self.block is self.plan.block:
            self._required.add(condition)
            for part in conjuncts(condition):
                if is_call(part, "eq"):
                    self._learn(part.operands[0], part.operands[1], complaint)

    def require_equal(self, op: Operation, first: Sequence[Node], second: Sequence[Node], what: str) -> None:
        for a, b in zip(first, second, strict=True):
            message = f"mismatched shapes in {op.name}: {what}"
            if (equal := apply("eq", a, b)) is FALSE and self.block is self.plan.block:
                raise refuse(op, message)
            self.require(op, equal, message)

    def _learn(self, a: Node, b: Node, complaint: Complaint) -> None:
        """Note that an extent is a formula of earlier ones, so that the next walk can do without it."""
        for extent, value in ((a, b), (b, a)):
            if isinstance(extent, Symbol) and extent in self.extents:
                others = find(Symbol, [value])
                if all(x in self.extents and self.extents[x] < self.extents[extent] for x in others):
                    self.equalities.setdefault(extent, Equality(self.extents[extent], value, complaint))
