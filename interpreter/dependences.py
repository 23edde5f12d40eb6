"""Dependence analysis of a kernel: which arrays it may write, and what decides when each loop ends."""

from collections.abc import Callable, Hashable, Iterable
from types import UnionType
from typing import NamedTuple, TypeVar

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ..dialects import async_copy, tile
from ..passes.analysis.flow import control_dependences, controls, dependencies, inputs_of, is_inside
from ..passes.analysis.memory import GLOBAL_WRITES_AND_TMA_STORES

T = TypeVar("T", bound=Hashable)

_GLOBAL = tile.ViewType | async_copy.MapType
_MEMORY = _GLOBAL | tile.SharedType
_TO_SHARED = (
    tile.WriteOp
    | tile.CountOp
    | tile.CopyToSharedOp
    | async_copy.CpAsyncOp
    | async_copy.LoadOp
    | async_copy.SendOp
)


def closure(roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> set[T]:
    found, pending = set[T](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += inputs(node)
    return found


def _memories(values: Iterable[SSAValue], kind: type | UnionType = _MEMORY) -> set[SSAValue]:
    """Those of `values` that name memory, and all that they may be views of."""

    def named(candidates: Iterable[SSAValue]) -> list[SSAValue]:
        return [value for value in candidates if isinstance(value.type, kind)]

    return closure(named(values), lambda value: named(inputs_of(value)))


def observes(op: Operation) -> bool:
    return any(result.first_use for result in op.results)


def acquires(op: Operation) -> bool:
    """Whether an op acquires. An update whose result is unused does not, since it might have run first."""
    return isinstance(op, tile.AtomicAccess) and op.acquires and (not op.writes or observes(op))


def _written_by(op: Operation) -> set[SSAValue]:
    if isinstance(op, GLOBAL_WRITES_AND_TMA_STORES):
        return _memories(op.operands, _GLOBAL)
    return _memories(op.operands, tile.SharedType) if isinstance(op, _TO_SHARED) else set()


def _read_for(values: Iterable[SSAValue]) -> set[SSAValue]:
    """The memory from which `values` are loaded."""
    loads = [x.owner for x in values if isinstance(x.owner, Operation) and not isinstance(x.type, _MEMORY)]
    return _memories(x for op in loads if not isinstance(op, tile.DimOp | tile.StrideOp) for x in op.operands)


def _slice(loop: scf.WhileOp, roots: Iterable[SSAValue]) -> set[SSAValue]:
    """The backward slice of `roots` within a loop."""
    return {x for x in dependencies(roots, lambda x: not is_inside(x, loop)) if is_inside(x, loop)}


class LoopDependences(NamedTuple):
    state: list[SSAValue]
    """The values that decide whether this loop, or another that waits for it, ever ends."""
    polls: bool
    """Whether any of them is read from memory that the kernel writes."""


class Dependences:
    def __init__(self, kernel: Operation) -> None:
        ops = list(kernel.walk())
        self._writers = {op: memories for op in ops if (memories := _written_by(op))}
        self.written = set[SSAValue]().union(*self._writers.values())
        """The views, maps and shared tiles through which the kernel may write."""
        self.acquires = any(map(acquires, ops))
        self.may_wait = any(isinstance(op, tile.WaitOp | scf.WhileOp) for op in ops)
        loops = {op: _slice(op, controls(op)) for op in ops if isinstance(op, scf.WhileOp)}
        self._awaited = _memories(op.view for op in ops if isinstance(op, tile.WaitOp))
        self._awaited |= _read_for(value for values in loops.values() for value in values)
        self.loops = {loop: self._loop(loop, values) for loop, values in loops.items()}

    def _loop(self, loop: scf.WhileOp, state: set[SSAValue]) -> LoopDependences:
        """Extend a loop's state with whatever decides its writes to memory that something waits on."""
        writers = [op for op in loop.walk() if op in self._writers]
        while read := _read_for(state):
            roots = list(state)
            for op in writers:
                if not self._writers[op].isdisjoint(read | self._awaited):
                    roots += [*op.operands, *control_dependences(op, loop)]
            if (wider := _slice(loop, roots)) == state:
                break
            state = wider
        return LoopDependences(list(state), not read.isdisjoint(self.written))
