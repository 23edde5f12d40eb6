"""`tm_tensor.scatter` as an update that touches only the elements that it names.

Atomics serve a body that adds, or takes a minimum or a maximum. Where updates replace, only the last one for
each place is made. Any other body, on places that may repeat, is a loop over the updates for every element.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import i1, i32, i64

from ....dialects.tile.memory import COMBINERS, has_atomic
from ....dialects.upstream import tm_tensor
from ..algebra.build import all_of, apply, check, constant, convert, in_range, negation, select
from ..algebra.integers import at_least_zero, estimate
from ..algebra.nodes import (
    INT,
    ONE,
    TRUE,
    ZERO,
    Complaint,
    Node,
    State,
    Tensor,
    axes_of,
    axis,
    index,
    product,
)
from ..algebra.rewrite import find, reduce
from .bodies import as_combiner, evaluate, fold, only_where
from .scalars import dtype_of
from .shaped import contents, deliver
from .tracer import Tracer, Update

# A table of the last update for each place costs as much as comparing this many pairs, a place.
_TABLE_COST = 64
_LAUNCH_COST = 2**24  # And so do its two launches.


class _Scatter:
    def __init__(self, tracer: Tracer, op: tm_tensor.ScatterOp) -> None:
        self.tracer, self.op = tracer, op
        self.updates, given, self.base = (
            contents(tracer, op, x) for x in (op.updates, op.indices, op.original)
        )
        self.count, *window = self.updates.shape
        self.window = [ONE] * (len(self.base.shape) - len(window)) + window
        tracer.require_equal(op, given.shape[:1], [self.count], "there must be indices for each update")
        fits = all_of(at_least_zero(whole - part) for whole, part in zip(self.base.shape, self.window))
        if not op.skips_outside:
            is_empty = apply("eq", self.count, ZERO)
            tracer.require(op, apply("or", is_empty, fits), f"the updates of {op.name} must fit")
        self.starts: dict[int, Tensor] = {}
        row, inside = axes_of([self.count]), list[Node]()
        for column, along in enumerate(op.dimension_map):
            value = convert(tracer.read(given, [*row, index(column)]), INT)
            inside.append(in_range([value], [self.base.shape[along] - self.window[along] + 1]))
            start = select(inside[-1], value, ZERO)
            if not op.skips_outside:
                start = check(start, inside[-1], Complaint(f"an index of {op.name} is out of range", op))
            self.starts[along] = tracer.define(op, [self.count], i64, lambda _, start=start: start)
        made = all_of(inside) if op.skips_outside else TRUE
        self.made = tracer.define(op, [self.count], i1, lambda _: made)
        """For each update, whether it is made rather than skipped."""

    def corner(self, number: Node) -> list[Node]:
        starts = (self.starts.get(along) for along in range(len(self.window)))
        return [ZERO if x is None else self.tracer.read(x, [number]) for x in starts]

    def place(self, at: Sequence[Node]) -> tuple[Node, ...]:
        """Of an element of the updates."""
        number, *within = at
        offsets = [ZERO] * (len(self.window) - len(within)) + within
        return tuple(start + offset for start, offset in zip(self.corner(number), offsets))

    def combined(self, update: Node, old: Node, at: Sequence[Node]) -> Node:
        return evaluate(self.tracer, self.op.body.block, [update, old], at)[0]

    def updated(self, base: Tensor, update: Update) -> Tensor:
        result = self.tracer.memory(self.op, base.shape, base.element)
        self.tracer.block.steps.append(result)
        self.tracer.updates[result] = update
        return result

    def is_last(self) -> Tensor:
        """For each update, whether no later one has its place."""
        tracer, op, shape = self.tracer, self.op, [self.base.shape[along] for along in self.starts]

        def key(number: Node) -> tuple[Node, ...]:
            return tuple(tracer.read(x, [number]) for x in self.starts.values())

        def by_pairs(at: Sequence[Node]) -> Node:
            other = axis("other", self.count)
            same = (apply("eq", a, b) for a, b in zip(key(*at), key(other)))
            later = [at_least_zero(other - at[0] - 1), tracer.read(self.made, [other])]
            return negation(reduce("or", [other], all_of([*later, *same])))

        if estimate(self.count) ** 2 <= _LAUNCH_COST + _TABLE_COST * estimate(product(shape)):
            return tracer.define(op, [self.count], i1, by_pairs)
        dtype = dtype_of(op, i32)
        numbers = tracer.define(op, [self.count], i32, lambda at: convert(at[0], dtype))
        empty = tracer.define(op, shape, i32, lambda _: constant(0, dtype))
        made = tracer.read(self.made, numbers.indices)
        last = self.updated(empty, Update(empty, numbers, key(*numbers.indices), made, "max"))
        return tracer.define(
            op,
            [self.count],
            i1,
            lambda at: apply("eq", tracer.read(last, key(*at)), tracer.read(numbers, at)),
        )

    def in_order(self, at: Sequence[Node]) -> Node:
        """An element of the result, by going through all the updates."""
        number = axis(f"f{next(self.tracer.plan.numbers)}", self.count)
        within = [position - start for position, start in zip(at, self.corner(number))]
        hit = all_of([in_range(within, self.window), self.tracer.read(self.made, [number])])
        update = self.tracer.read(
            self.updates, [number, *within[len(within) + 1 - len(self.updates.shape) :]], hit
        )

        def advance(states: Sequence[Node]) -> list[Node]:
            return only_where(hit, [self.combined(update, states[0], [*at, number])], states)

        return fold(self.tracer, [number], at, [self.tracer.read(self.base, at)], advance)[0]

    def result(self) -> Tensor:
        tracer, op, base, at = self.tracer, self.op, self.base, self.updates.indices
        old, guard, combiner = State(base.dtype, "original", *at), tracer.read(self.made, at[:1]), None
        value = self.combined(tracer.read(self.updates, at), old, at)
        replaces, found = old not in find(State, [value]), as_combiner(value, old, [old])
        if found and found[0] in COMBINERS and has_atomic(found[0], base.dtype):
            combiner, value = found
        elif op.unique_indices or self.count is ONE:
            value = self.combined(tracer.read(self.updates, at), tracer.read(base, self.place(at)), at)
        elif replaces and all(self.window[along] is ONE for along in self.starts):
            guard = all_of([guard, tracer.read(self.is_last(), at[:1])])
        else:
            return tracer.define(op, base.shape, base.element, self.in_order)
        values = tracer.define(op, self.updates.shape, base.element, lambda _: value)
        return self.updated(base, Update(base, values, self.place(at), guard, combiner))


def scatter(tracer: Tracer, op: tm_tensor.ScatterOp) -> None:
    nest = _Scatter(tracer, op)
    empty = ZERO in (*nest.updates.shape, *nest.base.shape)
    deliver(tracer, op, [op.original], [nest.base if empty else nest.result()])
