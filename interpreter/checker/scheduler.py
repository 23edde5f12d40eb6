"""A cooperative scheduler, which runs generators until all have finished or none can continue.

The tasks of a party (a cluster, or a work tile) run until the party ends or has to wait for another party.
Only then does the next party start, so a kernel whose blocks never wait keeps one party in memory at a time.
The order is fixed, so reports are reproducible.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ...errors import DeadlockError
from .clocks import WarpClock
from .reports import Site, counted, name_warps, report

# After this many iterations, a polling loop lets others run, even if it might end by itself.
ITERATIONS_PER_SLICE = 16
LONGEST_CYCLE = 2**16
QUIET_ROUNDS = 3  # The warps of a spinning block can be an iteration or two apart.
LISTED_WAITS = 12


class Spin:
    """Detects spinning in one run of a loop, by watching its *state*: the values that decide when it ends.

    A loop that returns to an earlier state is stuck until something else changes memory. An iteration counter
    that nothing tests is not part of the state. A long but finite loop never returns to an earlier state.
    """

    def __init__(self, polls: bool) -> None:
        self.idle = False
        """Whether the loop is still running, and has reached no new state for a whole time slice."""
        self._polls = polls
        self._seen: set[int] = set()
        self._cycle: set[int] = set()
        self._new = 0  # The new states in this time slice.

    def ends_slice(self, state: Hashable) -> bool:
        """Record one iteration, and return whether to let other tasks run."""
        key = hash(state)
        if len(self._seen) == LONGEST_CYCLE:
            self._seen, self._cycle = set(), set()
        if key not in self._seen:
            self._seen.add(key)
            self._new, self.idle = self._new + 1, False
        if key in self._cycle:
            self._cycle, self._new, self.idle = {key}, 0, not self._new
            return True
        self._cycle.add(key)
        if self._polls and self._new == ITERATIONS_PER_SLICE:
            self._new = 0
            return True
        return False

    def wait(self, who: Sequence[WarpClock] | str, site: Site) -> Wait:
        reason = "repeats a loop whose condition nothing will change"
        fix = "make some block change what the loop tests, before that block itself waits"
        return Wait(who, site, lambda: True, lambda: reason, fix, on_others=True, spin=self)


class Wait(NamedTuple):
    """What a task yields to sleep until `ready()`. In a deadlock, `explain()` says what is missing."""

    who: Sequence[WarpClock] | str
    site: Site
    ready: Callable[[], bool]
    explain: Callable[[], str]
    fix: str
    on_others: bool = False
    """Whether another party can end the wait."""
    spin: Spin | None = None


Task: TypeAlias = Generator[Wait, None, None]


class Stall(NamedTuple):
    """What a party yields when it has to wait for another party."""

    progressed: bool
    waits: list[Wait]


PartyRun: TypeAlias = Generator[Stall, None, None]


def run_tasks(tasks: Iterable[Task]) -> PartyRun:
    """Run the tasks of one party. A spinning task runs for one time slice in each round."""
    sleeping: dict[Task, Wait | None] = dict.fromkeys(tasks)
    spins: dict[Task, Spin] = {}
    while True:
        moved, progressed, spun = True, False, set[Task]()
        while moved:
            moved = False
            for task, wait in list(sleeping.items()):
                if task in spun or not (wait is None or wait.ready()):
                    continue
                moved = True
                sleeping[task] = wait = next(task, None)
                if wait is None:
                    del sleeping[task]
                elif wait.spin:
                    spins[task] = wait.spin
                    spun.add(task)
                progressed |= wait is None or task not in spins or not spins[task].idle
        if not sleeping:
            return
        waits = [wait for wait in sleeping.values() if wait]
        if not any(wait.on_others for wait in waits):
            raise _deadlock(waits, partial=False)
        yield Stall(progressed, waits)


def run_parties(parties: Iterator[PartyRun], partial: bool) -> None:
    """Run the parties of a launch. It is `partial` if some blocks are left out."""
    stalled: dict[PartyRun, Stall] = {}

    def resume_all() -> bool:
        """Resume the newest first, since a stalled party is waiting for one that started after it."""
        progressed = False
        for party in reversed(list(stalled)):
            if stall := next(party, None):
                stalled[party] = stall
            else:
                del stalled[party]
            progressed |= stall is None or stall.progressed
        return progressed

    ended = 0
    for party in parties:
        if stall := next(party, None):
            stalled[party] = stall
        elif stalled and (ended := ended + 1) >= len(stalled):  # More often would take quadratic time.
            resume_all()
            ended = 0
    quiet = 0
    while stalled:
        quiet = 0 if resume_all() else quiet + 1
        if quiet == QUIET_ROUNDS:
            raise _deadlock([wait for stall in stalled.values() for wait in stall.waits], partial)


def _deadlock(waits: list[Wait], partial: bool) -> DeadlockError:
    """A deadlock report. A block's warps share a line if they wait at one place for the same reason."""
    places: dict[tuple[Site, str, str | tuple[str, int]], list[int]] = {}
    for wait in waits:
        if isinstance(wait.who, str):
            places[wait.site, wait.explain(), wait.who] = []
            continue
        for warp in wait.who:
            places.setdefault((wait.site, wait.explain(), (warp.role, warp.block)), []).append(warp.index)
    lines = []
    for (site, reason, who), warps in places.items():
        name = who if isinstance(who, str) else name_warps(warps, *who)
        lines.append(f"{site.what} at {site.where}, by {name}: {reason}")
    if len(lines) > LISTED_WAITS:
        lines[LISTED_WAITS:] = [f"and {counted(len(lines) - LISTED_WAITS, 'more wait')}"]
    fixes = list(dict.fromkeys(wait.fix for wait in waits if wait.who))
    unit = "block" if isinstance(waits[0].who, str) else "warp"
    headline = f"deadlock: every {unit} that has not exited is waiting"
    if partial:
        headline += ", perhaps for a block that `only_blocks` leaves out"
        fixes.insert(0, "add the blocks that these wait for to `only_blocks`")
    return DeadlockError(report(headline, *lines, fix="; or ".join(fixes)))
