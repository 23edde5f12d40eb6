"""Register naming, which takes a kernel out of SSA form with as few `mov`s as possible.

ptxas allocates the real registers and removes most copies itself, but it serialises a wgmma whose
accumulators pass through a `mov` while it is in flight. So copies are coalesced here: the two sides of a copy
(a tied result and its initial value, or a yielded value and the loop's argument) share one name whenever
their lifetimes are disjoint. That is always so for a well-formed chain of accumulators.

Statements are numbered in printing order, and a lifetime is a bit mask whose bit `i` says that the
value is needed just after point `i`. Masks follow the control flow: a value that only the `else`
branch reads is dead in the `then` branch, and one that a loop reads from outside lives throughout it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .statements import FOR, IF, WHILE, Body, Register, Source, Statement

PREFIXES = {1: "%p", 16: "%h", 32: "%r", 64: "%rd", 128: "%q"}

Pair = tuple[Register, Register]


def _span(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start)


class _Lifetimes:
    """Numbers a kernel's program points, and collects the copies that control flow and tied results imply."""

    def __init__(self, body: Body) -> None:
        self.point = 0
        self.born: dict[Source | None, int] = {}
        self.last: dict[Source | None, int] = {}  # The last use in a register's own body.
        self.spans = defaultdict[Source | None, list[tuple[int, int]]](list)  # Where else it is needed.
        self.same: list[Pair] = []
        self.ties: list[Pair] = []
        self.yields: list[Pair] = []
        self.starts: list[Pair] = []
        self._number(body)

    def _keep(self, values: Iterable[Source | None], start: int, stop: int) -> None:
        for value in values:
            self.spans[value].append((start, stop))

    def _number(self, body: Body) -> dict[Source | None, int]:
        """Return the registers that the body takes from outside, each with its last use."""
        self.point = entry = self.point + 1
        born, used = self.born, dict[Source | None, int]()
        born.update(dict.fromkeys(body.arguments, entry))
        # A wgmma reads its A registers until a wait retires its group. The last group is not committed yet.
        groups: list[list[tuple[Sequence[Source], int]]] = [[]]
        for statement in body.statements:
            self.point = point = self.point + 1
            for source in statement.sources:
                used[source] = point
            used[statement.guard] = point
            if statement.bodies:
                used.update(dict.fromkeys(self._number_control(statement), point))
                point = self.point
            for result in statement.results:
                born[result] = point
            if statement.into:
                used.update(dict.fromkeys(statement.into, point))
                self._number_tied(statement)
            if (opcode := statement.form.opcode).startswith("wgmma"):
                if opcode.startswith("wgmma.mma_async"):
                    groups[-1].append((statement.sources, self.point))
                elif opcode.startswith("wgmma.commit_group"):
                    groups.append([])
                elif opcode.startswith("wgmma.wait_group"):
                    (pending,) = statement.sources
                    assert isinstance(pending, int)
                    while len(groups) > max(pending, 0) + 1:
                        self._retire(groups.pop(0))
        for group in groups:
            self._retire(group)
        self.last.update(used)
        return {value: point for value, point in used.items() if born.get(value, entry) < entry}

    def _retire(self, group: list[tuple[Sequence[Source], int]]) -> None:
        for sources, issued in group:
            self._keep(sources, issued, self.point)

    def _number_tied(self, statement: Statement) -> None:
        """The copies into the results come first, so the sources must outlive them."""
        self._keep((*statement.sources, statement.guard), self.point, self.point + 1)
        self.ties += [(x, old) for x, old in zip(statement.results, statement.into) if type(old) is Register]
        self.point += 1

    def _number_control(self, statement: Statement) -> set[Source | None]:
        """Return the registers that its bodies take from outside."""
        entry, ends, taken = self.point, list[int](), set[Source | None]()
        for body in statement.bodies:
            start, used = self.point + 1, self._number(body)
            ends.append(self.point)
            taken.update(used)
            for value, point in used.items() if statement.form is IF else ():
                self.spans[value].append((start, point))
        self.point += 1
        if statement.form is IF:
            for body, end in zip(statement.bodies, ends):
                self._copy(self.yields, statement.results, body.yielded, end)
            return taken
        self._keep(taken, entry, self.point)
        first, last = statement.bodies[0], statement.bodies[-1]
        if statement.form is FOR:
            index, *carried = first.arguments
            self._keep((index, *statement.sources[1:3]), entry, self.point)
            self.same += zip(statement.results, carried)
            self._copy(self.starts, carried, statement.sources[3:], entry)
            self._copy(self.yields, carried, first.yielded, ends[0])
        elif statement.form is WHILE:
            self._keep(first.yielded[:1], ends[0], ends[0] + 1)
            self.same += zip(statement.results, last.arguments)
            self._copy(self.starts, first.arguments, statement.sources, entry)
            self._copy(self.yields, last.arguments, first.yielded[1:], ends[0])
            self._copy(self.yields, first.arguments, last.yielded, ends[1])
        return taken

    def _copy(self, kind: list[Pair], targets: Sequence[Register], sources: Sequence[Any], at: int) -> None:
        self._keep(targets, at, at + 1)
        kind += zip(targets, sources)

    def mask(self, value: Register) -> int:
        born = self.born[value]
        mask = 1 << born | _span(born, self.last.get(value, born))
        for start, stop in self.spans.get(value, ()):
            mask |= _span(start, stop)
        return mask


class RegisterNames(dict[Register, str]):
    """The name of each value of one kernel. Names are numbered in the order they are first asked for."""

    def __init__(self, body: Body) -> None:
        self.counts = defaultdict[int, int](int)
        self._leaders: dict[Register, Register] = {}
        lifetimes = _Lifetimes(body)
        masks: dict[Register, int] = {}

        def join(first: Register, second: Register, always: bool) -> None:
            first, second = self._leader(first), self._leader(second)
            if first is second:
                return
            one, other = (
                masks.get(first) or lifetimes.mask(first),
                masks.get(second) or lifetimes.mask(second),
            )
            if always or not one & other:
                self._leaders[second] = first
                masks[first] = one | other
            else:
                masks[first], masks[second] = one, other

        for pair in lifetimes.same:
            join(*pair, always=True)
        # A copy before a loop is the cheapest to keep, so those are tried last.
        for pair in (*lifetimes.ties, *lifetimes.yields, *lifetimes.starts):
            join(*pair, always=False)

    def _leader(self, value: Register) -> Register:
        leader = value
        while leader in self._leaders:
            leader = self._leaders[leader]
        if leader is not value:
            self._leaders[value] = leader
        return leader

    def fresh(self, bits: int) -> str:
        self.counts[bits] = (number := self.counts[bits]) + 1
        return f"{PREFIXES[bits]}{number}"

    def __missing__(self, value: Register) -> str:
        leader = self._leaders.get(value)
        self[value] = name = self.fresh(value.bits) if leader is None else self[self._leader(leader)]
        return name
