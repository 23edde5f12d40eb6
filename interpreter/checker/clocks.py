"""Vector clocks, which record the events that happen before each warp's current point.

A *timeline* is a sequence of events that complete in order, numbered by *ticks* from 1. For each timeline of
a cluster, a clock holds the last tick that is known to be complete. A warp *knows* the events that its clock
covers. There is a timeline for:

- each warp's own instructions, which ticks whenever the warp releases;
- each warp's wgmmas, its cp.asyncs and its TMA (Tensor Memory Accelerator) stores, whose ticks only a wait
  adds to a clock. A TMA store completes twice: when it has read shared memory, and when it has written global
  memory;
- each warp's loads from tensor memory and its stores there, which `tensor_memory` explains;
- each mbarrier, whose ticks are its phases. A TMA load is an event of the phase that counts its bytes.

An asynchronous operation moves its data at once, but each warp treats it as in flight until a chain of waits
leads from the operation to that warp. It thus completes as late as the hardware could ever complete it, which
is why one run covers every interleaving.

Fences are clock entries too. `fence.proxy.async` copies a warp's entries for ordinary accesses into a second
set of entries. These propagate with the rest, and are the only ones that TMA and wgmma may rely on. Shared
and global memory each have such a set, since a fence may name just one of them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container
from typing import NamedTuple, TypeAlias

import numpy as np

from ...errors import CheckError

Clock: TypeAlias = np.ndarray

BARRIERS_PER_BLOCK = 256  # Clocks have a fixed length. The deepest pipelines use a tenth of this.


class Event(NamedTuple):
    """A point on a timeline. TMA and wgmma access shared memory through the async proxy."""

    timeline: int
    tick: int
    async_proxy: bool = False


class Timelines:
    """The index in a clock of each of a cluster's timelines. Warps are numbered across the cluster."""

    def __init__(self, blocks: int, warps_per_block: int) -> None:
        warps = blocks * warps_per_block
        self.cp_async = warps  # The warps' own timelines come first.
        self.generic = slice(0, 2 * warps)
        self.fenced = slice(2 * warps, 4 * warps)
        self.mma = 4 * warps
        self.bulk = 5 * warps
        self.init_fence = 6 * warps
        self.started = 7 * warps
        # The only entries that a relaxed cluster barrier propagates: fenced initialisations, and which blocks
        # have started.
        self.relaxed = slice(self.init_fence, self.started + blocks)
        self.earlier_kernel = self.relaxed.stop  # Its one tick is the end of the previous kernel.
        self.tensor_loads = self.earlier_kernel + 1
        self.tensor_stores = self.tensor_loads + warps
        self.bulk_writes = self.tensor_stores + warps
        self.fenced_global = slice(self.bulk_writes + warps, self.bulk_writes + 2 * warps)
        self._next_barrier = self.fenced_global.stop
        self.count = self._next_barrier + blocks * BARRIERS_PER_BLOCK
        # For a write on each timeline, the entry that the async proxy must consult.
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
        """Complete all but the newest `pending` groups. Uncommitted operations stay in flight."""
        while len(self._groups) > pending:
            self._clock[self.timeline] = max(self._clock[self.timeline], self._groups.popleft())

    def wait_all(self) -> None:
        self.commit()
        self.wait(0)


class WarpClock:
    """The clock and queues of warp `index` in block number `block`, which has `rank` in its cluster.

    `role` names it in reports, and may change as it runs.
    """

    def __init__(self, block: int, rank: int, index: int, timeline: int, timelines: Timelines) -> None:
        self.block = block
        self.rank = rank
        self.index = index
        self.role = ""
        self.exited = False
        self.timeline = timeline
        self._timelines = timelines
        self.clock = timelines.new_clock()
        self.tick = 1
        self.clock[timeline] = self.clock[timelines.started + rank] = 1
        self.cp_async = Queue(self.clock, timelines.cp_async + timeline, async_proxy=False)
        self.mma = Queue(self.clock, timelines.mma + timeline, async_proxy=True)
        self.bulk = Queue(self.clock, timelines.bulk + timeline, async_proxy=True)
        self.bulk_writes = Queue(self.clock, timelines.bulk_writes + timeline, async_proxy=True)

    def now(self) -> Event:
        return Event(self.timeline, self.tick)

    def knows(self, event: Event) -> bool:
        """Whether `event` happens before this point, in every interleaving."""
        return self.clock[event.timeline] >= event.tick

    def acquire(self, clock: Clock) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def release(self, into: Clock) -> None:
        np.maximum(into, self.clock, out=into)
        self._advance()

    def proxy_fence(self, spaces: Container[str] = ("shared",)) -> None:
        """`fence.proxy.async`: make the ordinary accesses that this warp knows visible to TMA and wgmma."""
        timelines = self._timelines
        if "shared" in spaces:
            self.clock[timelines.fenced] = self.clock[timelines.generic]
        if "global" in spaces:
            self.clock[timelines.fenced_global] = self.clock[: timelines.cp_async]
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

    def has_awaited_earlier_kernel(self) -> bool:
        return bool(self.clock[self._timelines.earlier_kernel])

    def _advance(self) -> None:
        self.tick += 1
        self.clock[self.timeline] = self.tick
