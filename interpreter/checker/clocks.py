"""Vector clocks: what each warp knows to have happened.

A *timeline* is a sequence of events that complete in order, numbered by ticks from 1. A clock holds, for each
timeline of a cluster, the last tick known to be over. There is a timeline for

- each warp's own instructions, which ticks whenever the warp tells others how far it has come;
- each warp's wgmmas, its cp.asyncs and its TMA stores, whose ticks only a wait adds to a clock;
- each warp's loads from tensor memory and its stores there, which `tensor_memory` explains;
- each mbarrier, whose ticks are its phases. A TMA load is an event on the phase that it credits.

So an asynchronous operation moves its data at once, yet counts as unfinished, for each warp, until a chain of
waits leads from it to that warp. It is as late as the hardware could ever make it.

Fences are clock entries too. `fence.proxy.async` copies what a warp knows of ordinary accesses into a second
set of entries, which travel with the rest and are the only ones that TMA and wgmma may rely on.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ...errors import CheckError

if TYPE_CHECKING:
    from .cluster import Block

Clock: TypeAlias = np.ndarray

BARRIERS_PER_BLOCK = 256  # Clocks have a fixed length; the deepest rings use a tenth of this.


class Event(NamedTuple):
    """A point on a timeline. TMA and wgmma reach shared memory through the asynchronous proxy."""

    timeline: int
    tick: int
    async_proxy: bool = False


class Timelines:
    """Where each timeline of a cluster sits in a clock. Warps are counted across the cluster."""

    def __init__(self, blocks: int, warps_per_block: int) -> None:
        warps = blocks * warps_per_block
        self.cp_async = warps  # The warps' own timelines come first.
        self.generic = slice(0, 2 * warps)
        self.fenced = slice(2 * warps, 4 * warps)
        self.mma = 4 * warps
        self.bulk = 5 * warps
        self.init_fence = 6 * warps
        self.started = 7 * warps
        # All that a relaxed cluster barrier passes on: fenced initialisations, and which blocks are running.
        self.relaxed = slice(self.init_fence, self.started + blocks)
        self.earlier_kernel = self.relaxed.stop  # Its one tick is the end of the launch before this one.
        self.tensor_loads = self.earlier_kernel + 1
        self.tensor_stores = self.tensor_loads + warps
        self._next_barrier = self.tensor_stores + warps
        self.count = self._next_barrier + blocks * BARRIERS_PER_BLOCK
        # The entry that the asynchronous proxy must consult for a write on each timeline.
        self.through_proxy = np.arange(self.count)
        self.through_proxy[self.generic] += self.fenced.start

    def new_clock(self) -> Clock:
        return np.zeros(self.count, np.int64)

    def new_barrier(self) -> int:
        if self._next_barrier == self.count:
            raise CheckError(f"the checker follows at most {BARRIERS_PER_BLOCK} mbarriers a block; use fewer")
        self._next_barrier += 1
        return self._next_barrier - 1


class Queue:
    """One warp's asynchronous operations of one kind, committed in groups and awaited oldest first."""

    def __init__(self, clock: Clock, timeline: int, async_proxy: bool) -> None:
        self._clock = clock
        self.timeline = timeline
        self._async_proxy = async_proxy
        self.issued = 0
        self._groups: deque[int] = deque()

    def issue(self) -> Event:
        self.issued += 1
        return Event(self.timeline, self.issued, self._async_proxy)

    def commit(self) -> None:
        self._groups.append(self.issued)

    def wait(self, pending: int) -> None:
        """Learn that all but the newest `pending` groups are over. What is not committed stays in flight."""
        while len(self._groups) > pending:
            self._clock[self.timeline] = max(self._clock[self.timeline], self._groups.popleft())

    def wait_all(self) -> None:
        self.commit()
        self.wait(0)


class Warp:
    """One warp's clock and queues. `role` names it in reports, and may change as it runs."""

    def __init__(self, block: Block, index: int, timeline: int, timelines: Timelines) -> None:
        self.block = block
        self.index = index
        self.role = ""
        self.exited = False
        self.timeline = timeline
        self._timelines = timelines
        self.clock = timelines.new_clock()
        self.tick = 1
        self.clock[timeline] = self.clock[timelines.started + block.rank] = 1
        self.cp_async = Queue(self.clock, timelines.cp_async + timeline, async_proxy=False)
        self.mma = Queue(self.clock, timelines.mma + timeline, async_proxy=True)
        self.bulk = Queue(self.clock, timelines.bulk + timeline, async_proxy=True)

    def now(self) -> Event:
        return Event(self.timeline, self.tick)

    def knows(self, event: Event) -> bool:
        """Whether `event` is over by now, in every interleaving."""
        return self.clock[event.timeline] >= event.tick

    def acquire(self, clock: Clock) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def release(self, into: Clock) -> None:
        np.maximum(into, self.clock, out=into)
        self._advance()

    def proxy_fence(self) -> None:
        """`fence.proxy.async`: show TMA and wgmma every ordinary access that this warp knows of."""
        self.clock[self._timelines.fenced] = self.clock[self._timelines.generic]
        self._advance()

    def has_fenced(self, tick: int) -> bool:
        return self.clock[self._timelines.fenced.start + self.timeline] >= tick

    def init_fence(self) -> None:
        """`fence.mbarrier_init`: let even a relaxed cluster barrier publish this warp's initialisations."""
        self.clock[self._timelines.init_fence + self.timeline] = self.tick
        self._advance()

    def await_earlier_kernel(self) -> None:
        """`griddepcontrol.wait`."""
        self.clock[self._timelines.earlier_kernel] = 1

    def _advance(self) -> None:
        self.tick += 1
        self.clock[self.timeline] = self.tick
