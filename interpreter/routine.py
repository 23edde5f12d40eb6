"""Decodes a block of IR to closures once, and runs it as a generator that can sleep.

A *rule* takes an op and gives the function that performs it. That function takes the frame and then the op's
operands as its definition groups them: a list for a variadic one, None for an optional one that is absent.
It returns the op's result. A function that may have to wait is a generator, which yields the scheduler a
`Wait`. Structured control flow is decoded here; everything else comes from the rules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from inspect import isgeneratorfunction
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.traits import IsTerminator

from ..dialects.location import refuse, where
from ..errors import CheckError
from .checker import Task

Function: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[[Any], Function]
Step: TypeAlias = Callable[["Frame"], Task | None]
RuleT = TypeVar("RuleT", bound=Rule)


class Rules:
    """The meaning of each op that may stand in some place, such as the host plan."""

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


def failure(op: Operation, complaint: str) -> CheckError:
    """For a running op. The complaint completes a sentence that begins with the op's name."""
    return CheckError(f"{where(op)}: {op.name} {complaint}")


class Frame:
    """The values of one run of a routine. Subclasses add what the ops of their level act on."""

    routine: Routine
    values: list[Any]

    def __getitem__(self, value: SSAValue) -> Any:
        return self.values[self.routine.slots[value]]


def captured_by(block: Block) -> list[SSAValue]:
    """The values from outside that a block uses, at any depth."""
    ops = list(block.walk())
    blocks = [block, *(inner for op in ops for region in op.regions for inner in region.blocks)]
    defined = {value for op in ops for value in op.results} | {x for inner in blocks for x in inner.args}
    return list(dict.fromkeys(x for op in ops for x in op.operands if x not in defined))


class Routine:
    """A decoded block: a host plan, the body of a kernel or that of a role."""

    def __init__(self, block: Block, rules: Rule) -> None:
        self._rules = rules
        self.slots: dict[SSAValue, int] = {}
        self.captured = captured_by(block)
        self._inputs = self._slots([*self.captured, *block.args])
        self._steps = self._decode(block)

    def run(self, frame: Frame, outer: Frame | None = None, arguments: Sequence[Any] = ()) -> Task:
        """Run in `frame`, taking captured values from the frame `outer`."""
        frame.routine, frame.values = self, [None] * len(self.slots)
        captured = [outer[value] for value in self.captured] if outer else []
        _assign(frame, self._inputs, [*captured, *arguments])
        return _run(self._steps, frame)

    def run_through(self, frame: Frame, outer: Frame | None = None, arguments: Sequence[Any] = ()) -> None:
        """`run`, for rules that never wait."""
        for _ in self.run(frame, outer, arguments):
            raise AssertionError("only a role can wait")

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
        function, getters = self._rules(op), self._getters(op)
        (result,) = self._slots(op.results) or [None]

        def call(frame: Frame) -> Any:
            values = frame.values
            return function(frame, *[get(values) for get in getters])

        def step(frame: Frame) -> None:
            outcome = call(frame)
            if result is not None:
                frame.values[result] = outcome

        def waiting_step(frame: Frame) -> Task:
            outcome = yield from call(frame)
            if result is not None:
                frame.values[result] = outcome

        return waiting_step if isgeneratorfunction(function) else step

    def _getters(self, op: Operation) -> list[Callable[[list[Any]], Any]]:
        def getter(group: SSAValue | Sequence[SSAValue] | None) -> Callable[[list[Any]], Any]:
            if isinstance(group, SSAValue):
                return itemgetter(*self._slots([group]))
            if group is None:
                return lambda _: None
            slots = self._slots(group)
            return lambda values: [values[slot] for slot in slots]

        assert isinstance(op, IRDLOperation)
        return [getter(getattr(op, name)) for name, _ in op.get_irdl_definition().operands]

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

        def loop(frame: Frame) -> Task:
            _copy(frame, initial, tested)
            yield from _run(test, frame)
            while frame.values[condition]:
                _copy(frame, forwarded, passed)
                yield from _run(body, frame)
                _copy(frame, yielded, tested)
                yield from _run(test, frame)
            _copy(frame, forwarded, results)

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


def _run(steps: list[Step], frame: Frame) -> Task:
    for step in steps:
        if (task := step(frame)) is not None:
            yield from task


def _assign(frame: Frame, slots: list[int], values: Sequence[Any]) -> None:
    for slot, value in zip(slots, values):
        frame.values[slot] = value


def _copy(frame: Frame, sources: list[int], targets: list[int]) -> None:
    _assign(frame, targets, [frame.values[slot] for slot in sources])
