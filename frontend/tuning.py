"""Finds the fastest candidate program by timing on a call's arguments, and caches the choice on disk.

The candidates are a kernel's configs, for `wl.autotune`, or a graph's best few schedules, for the option
`autotune`. They are timed on copies of the arrays that they write, so no update is applied twice.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..dialects.reader import read
from ..errors import ArgumentError, CompileError, WarploomError
from ..runtime import cache, timing
from ..runtime.arguments import CheckedArguments, check
from ..runtime.arrays import Array
from ..runtime.device import device
from ..runtime.launcher import Launcher
from ..runtime.libraries import leader
from .cached import Entry
from .levels import Levels
from .progress import Progress
from .variants import plan_all

SCHEDULES = 4  # How many schedules are timed: the scheduler's choice and its runners-up.
NOISE = 1.02  # A runner-up must win by this factor.


class TimedSearch(ABC):
    """One search among `count` candidates, which are identified by index."""

    handicap = 1.0
    """The factor by which any other candidate must beat the first."""

    def __init__(self, label: str, count: int, quiet: bool = False) -> None:
        self.label, self.count, self.quiet = label, count, quiet
        self.refusals: dict[int, WarploomError] = {}

    @abstractmethod
    def levels(self, index: int) -> Levels: ...

    @abstractmethod
    def arguments(self, index: int) -> Sequence[Any]: ...

    @abstractmethod
    def described(self, index: int) -> str: ...

    @abstractmethod
    def say(self, text: str) -> None: ...

    def failure(self) -> WarploomError:
        return self.refusals[min(self.refusals)]

    def winner(self, first: Array, *identity: str) -> int | None:
        """Return the winner from the cache, or else by timing. Return None during CUDA graph capture."""
        assert first.device is not None
        key = cache.key("choice", device(first.device).name, *identity)
        stored = {b"%s %d" % (key.encode(), index): index for index in range(self.count)}
        best = stored.get(cache.fetch(key) or b"")
        if best is None and not timing.is_capturing(first):
            cache.store(key, list(stored)[best := self._fastest()])
        return best

    def _fastest(self) -> int:
        with Progress(self.label, quiet=self.quiet) as progress:
            candidates = self._compiled(progress)
        if not candidates:
            raise self.failure()
        for index, refusal in sorted(self.refusals.items()):
            self.say(f"dropped {self.described(index)}: {refusal}")
        if len(candidates) == 1:
            return next(iter(candidates))
        self.say(f"timing {len(candidates)} of {self.count} configs")
        times = dict(zip(candidates, timing.time_each(list(candidates.values()))))
        best = min(times, key=lambda index: times[index] * (self.handicap if index else 1))
        self.say(f"chose {self.described(best)}, at {times[best] * 1e6:.1f} us")
        return best

    def _compiled(self, progress: Progress) -> dict[int, tuple[Launcher, CheckedArguments]]:
        jobs: dict[int, Levels] = {}
        for index in range(self.count):
            try:
                jobs[index] = self.levels(index)
            except (ArgumentError, CompileError) as refusal:
                self.refusals[index] = refusal
        candidates: dict[int, tuple[Launcher, CheckedArguments]] = {}
        plans = plan_all([*jobs.values()], lambda done, total: progress.say(f"compiled {done}/{total}"))
        for index, plan in zip(jobs, plans):
            if isinstance(plan, CompileError):
                self.refusals[index] = plan
            elif self.admits(index, launcher := Launcher(plan)):
                candidates[index] = (launcher, check(launcher.plan, self.arguments(index)))
        with ThreadPoolExecutor() as threads:  # The driver compiles each kernel's PTX as it loads it.
            list(threads.map(self._load, candidates, candidates.values()))
        return {index: candidate for index, candidate in candidates.items() if index not in self.refusals}

    def admits(self, index: int, launcher: Launcher) -> bool:
        """Whether a candidate that has compiled is worth timing."""
        return True

    def _load(self, index: int, candidate: tuple[Launcher, CheckedArguments]) -> None:
        try:
            candidate[0].bind(candidate[1])
        except WarploomError as refusal:
            self.refusals[index] = refusal


class _ScheduleSearch(TimedSearch):
    """In candidate k, each kernel of the graph uses its k-th runner-up schedule."""

    handicap = NOISE

    def __init__(self, levels: Levels, default: Launcher, given: Sequence[Any]) -> None:
        super().__init__(f"warploom: tuning {default.plan.name}", SCHEDULES)
        self.source, self.given, self.launchers = levels.source, given, {0: default}
        self.options = replace(levels.options, arch=default.plan.arch, autotune=False)

    def levels(self, index: int) -> Levels:
        return Levels(read(self.source), replace(self.options, candidate=index or self.options.candidate))

    def arguments(self, index: int) -> Sequence[Any]:
        return self.given

    def described(self, index: int) -> str:
        return f"candidate={index}" if index else "the default"

    def say(self, text: str) -> None:
        logging.getLogger("warploom").info("%s: %s", self.label, text)

    def admits(self, index: int, launcher: Launcher) -> bool:
        is_new = all(launcher.plan.whole().ptx != other.plan.whole().ptx for other in self.launchers.values())
        if is_new:
            self.launchers.setdefault(index, launcher)
        return is_new or index == 0

    def launcher(self, index: int) -> Launcher:
        if index not in self.launchers:
            (plan,) = plan_all([self.levels(index)])
            self.launchers[index] = self.launchers[0] if isinstance(plan, CompileError) else Launcher(plan)
        return self.launchers[index]


class Tuner:
    """Finds a graph's fastest schedule for each kind of call. Extents are bucketed by powers of two."""

    def __init__(self, levels: Levels) -> None:
        self._levels, self._tuning = levels, threading.Lock()
        self._winners: dict[Hashable, Launcher] = {}

    def launcher(self, default: Launcher, checked: CheckedArguments, given: Sequence[Any]) -> Launcher | None:
        """Return the winner's launcher, or None if there is no winner yet and nothing can be timed."""
        first = leader(checked.arrays)
        assert first is not None
        sizes = [[extent.bit_length() for extent in array.shape] for array in checked.arrays]
        with self._tuning:
            if (situation := (first.device, repr(sizes))) not in self._winners:
                search = _ScheduleSearch(self._levels, default, given)
                best = search.winner(first, Entry.of(search.source, search.options).key, repr(sizes))
                if best is None:
                    return None
                self._winners[situation] = search.launcher(best)
            return self._winners[situation]
