"""Barriers that count warps: a block's sixteen named barriers, and the barrier of a cluster."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import CheckError, RaceError
from ...hardware.architectures import LANES
from .clocks import Timelines, WarpClock
from .reports import Site, Step, counted, describe, report
from .scheduler import Task, Wait

NAMED_BARRIERS = 16


class Round:
    """One use of a barrier, by `needed` warps or, if that is None, all `members` that have not exited."""

    def __init__(
        self, name: str, members: Sequence[WarpClock], needed: int | None, timelines: Timelines
    ) -> None:
        self._name = name
        self._members = members
        self.needed = needed
        self.clock = timelines.new_clock()
        self.arrivals: dict[WarpClock, Step] = {}

    def missing(self) -> int:
        if self.needed is not None:
            return self.needed - len(self.arrivals)
        return sum(not warp.exited and warp not in self.arrivals for warp in self._members)

    def add(self, warp: WarpClock, site: Site) -> None:
        step = Step(warp, site, warp.now())
        if warp in self.arrivals:
            raise CheckError(
                report(
                    f"a warp arrives twice at {self._name} before the others have arrived once",
                    f"first: {self.arrivals[warp]}",
                    f"second: {step}",
                    fix="wait for the other warps between two arrivals",
                )
            )
        self.arrivals[warp] = step

    def wait(self, warps: Sequence[WarpClock], site: Site) -> Task:
        if self.missing():
            yield Wait(
                warps,
                site,
                lambda: not self.missing(),
                lambda: f"waits at {self._name}, which lacks {counted(self.missing(), 'warp')}",
                "make every warp that the barrier counts reach it, equally often",
            )
        for warp in warps:
            warp.acquire(self.clock)


class NamedBarrier:
    """`bar.sync` and `bar.arrive`. `threads` is None for the whole block."""

    def __init__(self, name: str, members: Sequence[WarpClock], timelines: Timelines) -> None:
        self._name = name
        self._members = members
        self._timelines = timelines
        self._ended = self._round = Round(name, members, 0, timelines)

    def sync(self, warps: Sequence[WarpClock], site: Site, threads: int | None = None) -> Task:
        yield from self.arrive(warps, site, threads).wait(warps, site)

    def arrive(self, warps: Sequence[WarpClock], site: Site, threads: int | None = None) -> Round:
        for warp in warps:
            self._join_round(warp, site, threads)
            warp.release(self._round.clock)
        return self._round

    def _join_round(self, warp: WarpClock, site: Site, threads: int | None) -> None:
        if threads is not None and (threads <= 0 or threads % LANES):
            headline = f"{self._name} is given a count of {threads} threads"
            raise CheckError(report(headline, describe(warp, site), fix="count whole warps of 32 threads"))
        needed = threads and threads // LANES
        if not self._round.missing():
            self._ended, self._round = self._round, Round(self._name, self._members, needed, self._timelines)
        if (needed or len(self._members)) != (self._round.needed or len(self._members)):
            raise CheckError(
                report(
                    f"two warps disagree on how many threads {self._name} counts",
                    str(next(iter(self._round.arrivals.values()))),
                    describe(warp, site),
                    fix="give both the same count, or different barriers",
                )
            )
        self._check_follows_last_round(warp, site)
        self._round.add(warp, site)

    def _check_follows_last_round(self, warp: WarpClock, site: Site) -> None:
        for step in self._ended.arrivals.values():
            if not warp.knows(step.event):
                raise RaceError(
                    report(
                        f"wrong arrival count on {self._name}: too many warps can reach it at once",
                        f"arrival: {step}",
                        f"arrival that may pair with that one or with the next: {describe(warp, site)}",
                        fix="count every thread that takes part, and give each group its own barrier",
                    )
                )


class ClusterBarrier:
    """`barrier.cluster.arrive` and `.wait`, among all the warps of a cluster that have not exited."""

    def __init__(self, members: Sequence[WarpClock], timelines: Timelines) -> None:
        self._members = members
        self._timelines = timelines
        self._round = self._new_round()
        self._arrived_at: dict[WarpClock, Round] = {}

    def sync(self, warps: Sequence[WarpClock], site: Site) -> Task:
        self.arrive(warps, site)
        yield from self.wait(warps, site)

    def arrive(self, warps: Sequence[WarpClock], site: Site, relaxed: bool = False) -> None:
        """A relaxed arrival orders no memory access, only initialisations before a `fence.mbarrier_init`."""
        for warp in warps:
            if not self._round.missing():
                self._round = self._new_round()
            self._arrived_at.setdefault(warp, self._round).add(warp, site)
            if relaxed:
                part, clock = self._timelines.relaxed, self._round.clock
                clock[part] = clock[part].clip(min=warp.clock[part])
            else:
                warp.release(self._round.clock)

    def wait(self, warps: Sequence[WarpClock], site: Site) -> Task:
        for position, warp in enumerate(warps):
            # A warp that has not arrived waits for itself, in a round that cannot end.
            awaited = self._arrived_at.pop(warp, None) or self._new_round()
            yield from awaited.wait(warps[position:], site)

    def _new_round(self) -> Round:
        return Round("the cluster barrier", self._members, None, self._timelines)
