"""Decodes a block of IR to closures once, and runs it as a generator that can sleep.

A *rule* takes an op and gives the function that performs it. That function takes the frame and then the op's
operands as its definition groups them: a list for a variadic one, None for an optional one that is absent.
It returns the op's result, or a list if the op may have several. A function that may have to wait is a
generator, which yields the scheduler a `Wait`. Structured control flow is decoded here; everything else comes
from the rules.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from inspect import isgeneratorfunction
from itertools import repeat
from operator import call, itemgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.traits import IsTerminator

from ..dialects import tile
from ..dialects.location import refuse, where
from ..errors import CheckError
from .checker import Site, Spin, Task, WarpClock, address_of
from .dependences import LoopDependences

Function: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[[Any], Function]
Step: TypeAlias = Callable[["Frame"], Task | None]
RuleT = TypeVar("RuleT", bound=Rule)


class Rules:
    """The semantics of each op that may appear in one context, such as the host plan."""

    def __init__(self, *inherited: Rules) -> None:
        self._rules: dict[type[Operation], Rule] = {}
        for rules in inherited:
            self._rules |= rules._rules

    def of(self, *kinds: type[Operation]) -> Callable[[RuleT], RuleT]:
        """A decorator. A rule for a base class serves the ops that have no rule of their own."""

        def register(rule: RuleT) -> RuleT:
            self._rules |= dict.fromkeys(kinds, rule)
            return rule

        return register

    def __call__(self, op: Operation) -> Function:
        for kind in type(op).__mro__:
            if rule := self._rules.get(kind):
                return rule(op)
        raise misplaced(op)


def misplaced(op: Operation) -> Exception:
    return refuse(op, f"{op.name} cannot run here, at this level; move it, or use an op that can")


def site_of(op: Operation) -> Site:
    return Site(op.name, where(op))


def failure(op: Operation, complaint: str) -> CheckError:
    """The error for an op that fails at run time. The op's name is put in front of the complaint."""
    return CheckError(f"{where(op)}: {op.name} {complaint}")


class Frame:
    """The values of one run of a routine. Subclasses add what the ops of their level act on."""

    routine: Routine
    values: list[Any]

    @property
    def who(self) -> Sequence[WarpClock] | str:
        """Names the frame in the report of a deadlock."""
        return "the host"

    def __getitem__(self, value: SSAValue) -> Any:
        return self.values[self.routine.slots[value]]


def captured_by(block: Block) -> list[SSAValue]:
    """The values from outside that a block uses, at any depth."""
    ops = list(block.walk())
    blocks = [block, *(inner for op in ops for region in op.regions for inner in region.blocks)]
    defined = {value for op in ops for value in op.results} | {x for inner in blocks for x in inner.args}
    return list(dict.fromkeys(x for op in ops for x in op.operands if x not in defined))


class Routine:
    """A decoded block: a host plan, or the body of a kernel or a role. `loops` are watched for spinning."""

    def __init__(
        self, block: Block, rules: Rule, loops: Mapping[scf.WhileOp, LoopDependences] | None = None
    ) -> None:
        self._rules, self._loops = rules, loops or {}
        self.slots: dict[SSAValue, int] = {}
        self.captured = captured_by(block)
        self._slots([*self.captured, *block.args])
        self._steps = self._decode(block)

    def run(self, frame: Frame, outer: Frame | None = None, arguments: Sequence[Any] = ()) -> Task:
        """Run in `frame`, taking captured values from the frame `outer`."""
        return self.start(frame, [*self.capture(outer), *arguments])

    def capture(self, outer: Frame | None) -> list[Any]:
        return [outer[value] for value in self.captured] if outer else []

    def start(self, frame: Frame, inputs: list[Any]) -> Task:
        """`run`, given the captured values and then the arguments."""
        frame.routine, frame.values = self, inputs + [None] * (len(self.slots) - len(inputs))
        return _run(self._steps, frame)

    def run_through(self, frame: Frame, outer: Frame | None = None, arguments: Sequence[Any] = ()) -> None:
        """`run`, for rules that never wait."""
        for _ in self.run(frame, outer, arguments):
            raise AssertionError("only a kernel can wait")

    def _slots(self, values: Iterable[SSAValue]) -> list[int]:
        return [self.slots.setdefault(value, len(self.slots)) for value in values]

    def _decode(self, block: Block) -> list[Step]:
        return [self._step(op) for op in block.ops if not op.has_trait(IsTerminator)]

    def _step(self, op: Operation) -> Step:
        match op:
            case scf.ForOp():
                return self._for(op)
            case scf.WhileOp():
                return self._while(op)
            case scf.IfOp():
                return self._if(op)
        function, operands = self._rules(op), self._operands(op)
        if isinstance(op, tile.FoldWithOp):
            results = self._slots(op.results)
            return lambda frame: _assign(frame, results, function(frame, *operands(frame.values)))
        (result,) = self._slots(op.results) or [None]

        def step(frame: Frame) -> None:
            values = frame.values
            outcome = function(frame, *operands(values))
            if result is not None:
                values[result] = outcome

        def waiting_step(frame: Frame) -> Task:
            outcome = yield from function(frame, *operands(frame.values))
            if result is not None:
                frame.values[result] = outcome

        return waiting_step if isgeneratorfunction(function) else step

    def _operands(self, op: Operation) -> Callable[[list[Any]], Iterable[Any]]:
        """A function that picks the operands of `op` from a frame's values, grouped as in its definition."""

        def getter(group: SSAValue | Sequence[SSAValue] | None) -> Callable[[list[Any]], Any]:
            if isinstance(group, SSAValue):
                return itemgetter(*self._slots([group]))
            if group is None:
                return lambda _: None
            return _picker(self._slots(group))

        assert isinstance(op, IRDLOperation)
        groups = [getattr(op, name) for name, _ in op.get_irdl_definition().operands]
        if all(isinstance(group, SSAValue) for group in groups):
            return _picker(self._slots(groups))
        getters = [getter(group) for group in groups]
        return lambda values: map(call, getters, repeat(values))  # pyright: ignore

    def _yielded(self, block: Block) -> list[int]:
        assert block.last_op is not None
        return self._slots(block.last_op.operands)

    def _for(self, op: scf.ForOp) -> Step:
        bounds, initial = self._slots([op.lb, op.ub, op.step]), self._slots(op.iter_args)
        counter, *carried = self._slots(op.body.block.args)
        body, yielded, results = (
            self._decode(op.body.block),
            self._yielded(op.body.block),
            self._slots(op.results),
        )

        def loop(frame: Frame) -> Task:
            start, stop, stride = (frame.values[slot] for slot in bounds)
            if stride <= 0 and start < stop:
                raise failure(op, f"has a step of {stride}; it must be positive")
            _copy(frame, initial, carried)
            for number in range(start, stop, max(stride, 1)):
                frame.values[counter] = type(start)(number)
                yield from _run(body, frame)
                _copy(frame, yielded, carried)
            _copy(frame, carried, results)

        return loop

    def _while(self, op: scf.WhileOp) -> Step:
        before, after = op.before_region.block, op.after_region.block
        initial, tested, passed = map(self._slots, (op.operands, before.args, after.args))
        test, body = self._decode(before), self._decode(after)
        condition, *forwarded = self._yielded(before)
        yielded, results = self._yielded(after), self._slots(op.results)
        watched, site = self._loops.get(op), site_of(op)
        state = [(self.slots[x], isinstance(x.type, tile.ViewType)) for x in watched.state] if watched else []

        def loop(frame: Frame) -> Task:
            spin = watched and Spin(watched.polls)
            _copy(frame, initial, tested)
            yield from _run(test, frame)
            while frame.values[condition]:
                if spin and spin.ends_slice(tuple(_frozen(frame.values[x], is_view) for x, is_view in state)):
                    yield spin.wait(frame.who, site)
                _copy(frame, forwarded, passed)
                yield from _run(body, frame)
                _copy(frame, yielded, tested)
                yield from _run(test, frame)
            _copy(frame, forwarded, results)
            if spin:
                spin.idle = False

        return loop

    def _if(self, op: scf.IfOp) -> Step:
        (condition,), results = self._slots([op.cond]), self._slots(op.results)
        then, otherwise = (
            (self._decode(region.block), self._yielded(region.block)) if region.blocks else ([], [])
            for region in op.regions
        )

        def branch(frame: Frame) -> Task:
            body, yielded = then if frame.values[condition] else otherwise
            yield from _run(body, frame)
            _copy(frame, yielded, results)

        return branch


def _picker(slots: list[int]) -> Callable[[list[Any]], list[Any]]:
    """A function that lists the values in some slots."""
    if len(slots) <= 1:
        return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
    pick = itemgetter(*slots)
    return lambda values: list(pick(values))


def _frozen(value: Any, is_view: bool) -> Hashable:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return (address_of(np.asarray(value)), value.shape, value.strides) if is_view else value.tobytes()


def _run(steps: list[Step], frame: Frame) -> Task:
    for step in steps:
        if (task := step(frame)) is not None:
            yield from task


def _assign(frame: Frame, slots: list[int], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values):
        frame.values[slot] = value


def _copy(frame: Frame, sources: list[int], targets: list[int]) -> None:
    _assign(frame, targets, [frame.values[slot] for slot in sources])
