"""A checked mbarrier, which tracks each phase by its number and not only by its parity.

The hardware counts arrivals and bytes towards whichever phase is open, and a wait sees only that phase's
parity. A kernel behaves the same in every interleaving if two rules hold. Vector clocks check both:

1. Whatever counts towards phase n comes after the end of phase n - 1. Otherwise it could have counted there.
2. Phase n + 1 ends after every wait for phase n. Otherwise the parity could flip back unseen.

The phase that a wait is *for* follows from the waiter's clock: it is the earliest phase of that parity at
which the wait could pass.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...errors import CheckError, RaceError
from .clocks import Clock, Event, WarpClock
from .reports import Site, Step, counted, report
from .scheduler import Task, Wait
from .shared_memory import SharedMemory

BARRIER_BYTES = 8
# The most arrivals, and the most bytes outstanding either way, that the hardware can count.
MAX_COUNT = 2**20 - 1


class BarrierPhase:
    def __init__(self, number: int, arrivals: int, clock: Clock) -> None:
        self.number = number
        self.pending = arrivals
        self.expected_bytes = 0
        self.landed_bytes = 0
        self.clock = clock  # What a warp acquires by waiting for this phase.
        self.arrivals: list[Step] = []
        # Steps that extend the phase, and that no arrival is yet known to follow.
        self.holds: list[Step] = []
        self.asynchronous = False  # Whether an asynchronous operation, not a warp, may complete it.
        self.last: Step | None = None
        self.waits: dict[WarpClock, Step] = {}


class MBarrier:
    def __init__(
        self, shared: SharedMemory, address: int, count: int, init: Step, earlier: MBarrier | None
    ) -> None:
        self._shared = shared
        self._address = address
        self._count = count
        self._init = init
        self._timelines = shared.scope.timelines
        # A reinitialised barrier continues on the same timeline, from a tick that no warp knows.
        self._timeline = earlier._timeline if earlier else self._timelines.new_barrier()
        self._first_tick = earlier.completion().tick + 1 if earlier else 1
        # A fresh barrier passes a wait on parity 1.
        self._ended = BarrierPhase(-1, 0, self._timelines.new_clock())
        self._open = BarrierPhase(0, count, self._timelines.new_clock())
        if not 0 < count <= MAX_COUNT:
            headline = f"{self} is given an arrival count of {count}"
            raise CheckError(report(headline, str(init), fix=f"use a count from 1 to {MAX_COUNT}"))
        shared.note_write(init.warp, np.array([address]), BARRIER_BYTES, init.site)
        self._stamp = shared.last_write(address)

    def __str__(self) -> str:
        buffers = self._shared.buffers_at(self._address)
        names = [f"{buffer.name}[{(self._address - buffer.offset) // BARRIER_BYTES}]" for buffer in buffers]
        name = " or ".join(names) or f"at shared offset {self._address}"
        return f"mbarrier {name} of block {self._shared.block}"

    def completion(self) -> Event:
        """The end of the open phase, which is also the event of a TMA load that signals it."""
        return Event(self._timeline, self._first_tick + self._open.number, async_proxy=True)

    def arrive(self, warp: WarpClock, site: Site, count: int = 1, expect_bytes: int = 0) -> None:
        """Make `count` arrivals from one warp, which first adds `expect_bytes` to the expected bytes."""
        step, phase = self._contribute(warp, site, warp.now()), self._open
        if not 0 < count <= phase.pending:
            raise CheckError(
                report(
                    f"wrong arrival count on {self}: {self._progress()}",
                    f"{counted(count, 'more arrival')}: {step}",
                    f"initialised: {self._init}",
                    fix="make the barrier's count the number of threads that arrive in each phase",
                )
            )
        phase.pending -= count
        phase.expected_bytes += expect_bytes
        phase.arrivals.append(step)
        phase.holds = [hold for hold in phase.holds if not warp.knows(hold.event)]
        warp.release(phase.clock)
        self._settle(step)

    def expect(self, warp: WarpClock, site: Site, size: int) -> None:
        """Keep the phase open until `size` more bytes land. This is not an arrival."""
        step = self._contribute(warp, site, warp.now())
        self._open.expected_bytes += size
        self._open.holds.append(step)
        self._settle(step)

    def complete_bytes(self, warp: WarpClock, site: Site, size: int) -> None:
        """Count the bytes of a copy that `warp` issued."""
        step = self._contribute(warp, site, self.completion())
        self._open.landed_bytes += size
        self._open.asynchronous = True
        warp.release(self._open.clock)
        self._settle(step)

    def arrive_after_cp_async(self, warp: WarpClock, site: Site, count: int) -> None:
        """`cp.async.mbarrier.arrive`: the phase waits for the warp's copies so far.

        With `.noinc`, `count` is the number of lanes; without it the net count is 0.
        """
        phase, queue = self._open, warp.cp_async
        phase.clock[queue.timeline] = max(phase.clock[queue.timeline], queue.issued)
        phase.asynchronous = True
        if count:
            self.arrive(warp, site, count)
        else:
            self.expect(warp, site, 0)

    def arrive_after_mmas(self, warp: WarpClock, site: Site) -> None:
        """`tcgen05.commit`: one arrival, once the warp's earlier MMAs have completed."""
        phase, queue = self._open, warp.mma
        phase.clock[queue.timeline] = max(phase.clock[queue.timeline], queue.issued)
        phase.asynchronous = True
        self.arrive(warp, site)

    def wait(self, warps: Sequence[WarpClock], site: Site, parity: int) -> Task:
        """Each of `warps` waits for the phase of `parity` to end."""
        for position, warp in enumerate(warps):
            if not self.try_wait(warp, site, parity):
                yield self.sleep(warps[position:], site, parity)
                self.try_wait(warp, site, parity)

    def try_wait(self, warp: WarpClock, site: Site, parity: int) -> bool:
        """Pass the wait if its phase has ended, and say whether it has."""
        step = Step(warp, site, warp.now())
        self._check_usable(step)
        number = self._phase_awaited(warp, parity)
        if number == self._open.number:
            return False
        if number < self._ended.number:
            raise self._overtaken(step, number, self._ended.last)
        self._ended.waits[warp] = step
        warp.acquire(self._ended.clock)
        return True

    def sleep(self, warps: Sequence[WarpClock], site: Site, parity: int) -> Wait:
        """What to yield after `try_wait` has failed."""
        phase = self._open
        return Wait(
            warps,
            site,
            lambda: self._open is not phase,
            lambda: f"waits on parity {parity} of {self}, where {self._progress()}",
            "check that barrier's arrival count, expected bytes and parity, and that every owner arrives",
        )

    def _phase_awaited(self, warp: WarpClock, parity: int) -> int:
        if self._knows_ended(warp):
            ended = self._open.number
        else:
            ended = max(0, int(warp.clock[self._timeline]) - self._first_tick + 1)
        return ended if ended % 2 == parity else ended - 1

    def _knows_ended(self, warp: WarpClock) -> bool:
        """Whether `warp` knows that the last phase is complete, by a wait or by knowing all its arrivals."""
        phase = self._ended
        if warp.clock[self._timeline] >= self._first_tick + phase.number:
            return True
        return not phase.asynchronous and all(warp.knows(step.event) for step in phase.arrivals)

    def _contribute(self, warp: WarpClock, site: Site, event: Event) -> Step:
        step = Step(warp, site, event)
        self._check_usable(step)
        if not self._knows_ended(warp):
            phase = self._ended
            raise RaceError(
                report(
                    f"wrong {'byte count' if event.async_proxy else 'arrival count'} or phase on {self}",
                    f"phase {phase.number} ended, with {counted(self._count, 'arrival')} and "
                    f"{counted(phase.landed_bytes, 'byte')}, at: {phase.last}",
                    f"this may count towards that phase or the next: {step}",
                    fix="raise the arrival count or the expected bytes to cover the whole phase, "
                    "or wait, with the right parity, for the slot before using its barrier again",
                )
            )
        return step

    def _check_usable(self, step: Step) -> None:
        warp, init = step.warp, self._init
        fenced = Event(self._timelines.init_fence + init.event.timeline, init.event.tick)
        if not (warp.knows(init.event) or warp.knows(fenced)):
            raise RaceError(
                report(
                    f"{self} may be used before it is initialised",
                    f"initialised: {init}",
                    f"used, with nothing to order it after that: {step}",
                    fix="follow the initialisation with a barrier of the whole block; "
                    "in a cluster, with fence.mbarrier_init and a cluster barrier",
                )
            )
        if (stamp := self._shared.last_write(self._address)) != self._stamp:
            raise CheckError(
                report(
                    f"{self} is used after being overwritten",
                    f"write: {self._shared.scope.describe(stamp)}",
                    f"use: {step}",
                    fix="give the barrier shared memory of its own",
                )
            )
        self._shared.note_barrier_use(warp, self._address, BARRIER_BYTES, step.site)
        if warp.block != self._shared.block:
            self._shared.keep_alive(warp, step.site, step.event)

    def _settle(self, step: Step) -> None:
        """End the open phase if nothing is missing."""
        phase = self._open
        if abs(phase.expected_bytes - phase.landed_bytes) > MAX_COUNT:
            headline = f"wrong byte count on {self}: {self._progress()}"
            raise CheckError(report(headline, str(step), fix=f"keep at most {MAX_COUNT} bytes in one phase"))
        if phase.pending or phase.expected_bytes != phase.landed_bytes:
            return
        for wait in self._ended.waits.values():
            if phase.clock[wait.event.timeline] < wait.event.tick:
                raise self._overtaken(wait, self._ended.number, step)
        if phase.holds:
            raise RaceError(
                report(
                    f"phase {phase.number} of {self} may end before it is told what to wait for",
                    f"told by: {phase.holds[0]}",
                    f"last arrival, with nothing to order it after that: {phase.arrivals[-1]}",
                    fix="announce the bytes or copies in a warp that arrives afterwards",
                )
            )
        phase.last = step
        phase.clock[self._timeline] = self.completion().tick
        self._ended, self._open = phase, BarrierPhase(phase.number + 1, self._count, phase.clock.copy())

    def _overtaken(self, wait: Step, number: int, ender: Step | None) -> RaceError:
        awaited = f"phase {number}" if number >= 0 else "no phase: a fresh barrier passes parity 1"
        return RaceError(
            report(
                f"wrong or overtaken phase on {self}",
                f"wait, for {awaited}: {wait}",
                f"a later phase can end before that wait looks, and flip the parity under it: {ender}",
                fix="check the wait's parity, that it flips when the ring wraps, "
                "and that the next phase needs an arrival from every warp that waits for this one",
            )
        )

    def _progress(self) -> str:
        phase = self._open
        text = f"phase {phase.number} has {self._count - phase.pending} of {counted(self._count, 'arrival')}"
        if phase.expected_bytes or phase.landed_bytes:
            text += f" and {phase.landed_bytes} of {phase.expected_bytes} expected bytes"
        return text
