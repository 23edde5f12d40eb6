"""One block's tensor memory, with every access checked.

A warp has three timelines here: its MMAs, its loads and its stores. Its copies share the MMAs' timeline, as
the hardware keeps the two in order. Only a commit to an mbarrier makes an MMA's completion known. A wait
makes the warp's own loads or stores known to it, and the fence before a barrier adds them to what the warp
releases. Accesses are checked against a separate clock, which catches up with the warp's only at the fence
after a barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...errors import CheckError, RaceError
from ...hardware.architectures import WARPGROUP
from ...hardware.tcgen05 import COLUMNS, LANE_GROUP, LANES, QUARTER, RESERVATIONS
from .clocks import Event, Queue, Timelines, WarpClock
from .reports import Site, Step, describe, report
from .shadow import timeline_of, unknown
from .shared_memory import SharedMemory

UNWRITTEN_CELL = 0xFFFFFFFF  # A NaN in every float dtype.


class TensorMemoryAccessor:
    """The clock and queues against which one warp's accesses to tensor memory are checked."""

    def __init__(self, warp: WarpClock, timelines: Timelines) -> None:
        self._warp = warp
        self.clock = timelines.new_clock()
        self.queues = {
            "loads": Queue(self.clock, timelines.tensor_loads + warp.timeline, async_proxy=False),
            "stores": Queue(self.clock, timelines.tensor_stores + warp.timeline, async_proxy=False),
        }

    def fence(self, side: str) -> None:
        if side == "after":
            np.maximum(self.clock, self._warp.clock, out=self.clock)
            return
        for queue in self.queues.values():
            self._warp.clock[queue.timeline] = self.clock[queue.timeline]


class TensorMemory:
    """An access covers a range of columns in some groups of 16 lanes, the fewest that an instruction uses."""

    def __init__(
        self, shared: SharedMemory, warps: Sequence[WarpClock], of_rank: Callable[[int], TensorMemory]
    ) -> None:
        self._shared = shared
        self._scope = shared.scope
        self._rank = warps[0].rank
        self._of_rank = of_rank
        self.data = np.full((LANES, COLUMNS), UNWRITTEN_CELL, np.uint32)
        self.accessors = [TensorMemoryAccessor(warp, shared.scope.timelines) for warp in warps]
        self._writes = np.zeros((LANES // LANE_GROUP, COLUMNS), np.int64)
        self._reads: dict[int, np.ndarray] = {}  # The last read on each timeline.
        self._held: dict[range, Step] = {}
        self._most = COLUMNS  # The most columns that the next allocation may ask for.
        self._group: int | None = None

    def use_group(self, warp: WarpClock, site: Site, blocks: int) -> None:
        """Check an instruction's `cta_group`, which must be the same throughout the kernel."""
        self._group = self._group or blocks
        if blocks != self._group or self._scope.blocks % blocks:
            fix = "give every tcgen05 instruction the same group, and a pair a cluster of an even size"
            raise _error(f"an instruction for a group of {blocks} does not suit this kernel", warp, site, fix)

    def reserve(self, warp: WarpClock, site: Site, columns: int, blocks: int, mailbox: int) -> None:
        """`tcgen05.alloc`. It takes the last free columns, so that a kernel which assumes address 0 fails."""
        self.use_group(warp, site, blocks)
        if columns not in RESERVATIONS or columns > self._most:
            fix = f"ask for one of {RESERVATIONS}, never more than before, and before giving up the permit"
            raise _error(f"{columns} columns of tensor memory cannot be allocated", warp, site, fix)
        if blocks > 1 and not warp.clock[self._scope.timelines.started + (self._rank ^ 1)]:
            raise _error(
                "a pair allocates before both have started", warp, site, "pass a cluster barrier first"
            )
        stop = min((held.start for held in self._held), default=COLUMNS)
        if stop < columns:
            raise _error("the allocation would wait for ever", warp, site, f"hold at most {COLUMNS} columns")
        self._most, self._held[range(stop - columns, stop)] = columns, Step(warp, site, warp.now())
        address = np.array([[stop - columns]], np.uint32).view(np.uint8)
        self._shared.write(warp, np.array([mailbox]), address, site)

    def relinquish(self) -> None:
        self._most = 0

    def free(self, warp: WarpClock, site: Site, base: int, columns: int, blocks: int) -> None:
        self.use_group(warp, site, blocks)
        held = range(base, base + columns)
        if held not in self._held:
            fix = "free each allocation once, with its own address and size"
            raise _error(f"columns {base} to {held.stop - 1} are freed but not allocated", warp, site, fix)
        pair = [self._of_rank(self._rank ^ other) for other in range(blocks)]
        for memory in pair:
            memory._follow(
                warp, site, "deallocation", slice(None), held, [memory._writes, *memory._reads.values()]
            )
        del self._held[held]

    def require_freed(self) -> None:
        for step in self._held.values():
            headline = f"block {self._shared.block} exits without freeing its tensor memory"
            raise CheckError(report(headline, f"allocated: {step}", fix="free it after its last use"))

    def transfer(self, warp: WarpClock, site: Site, lane_groups: slice, columns: range, write: bool) -> None:
        """A warp's load or store."""
        first = warp.index % WARPGROUP * QUARTER
        if not first <= lane_groups.start * LANE_GROUP < lane_groups.stop * LANE_GROUP <= first + QUARTER:
            headline = (
                f"lanes {lane_groups.start * LANE_GROUP} to {lane_groups.stop * LANE_GROUP - 1} of tensor "
                f"memory are out of reach"
            )
            raise _error(
                headline, warp, site, f"this warp reaches only lanes {first} to {first + QUARTER - 1}"
            )
        event = self.accessors[warp.index].queues["stores" if write else "loads"].issue()
        self.access(warp, site, event, lane_groups, columns, read=not write, write=write)

    def access(
        self,
        warp: WarpClock,
        site: Site,
        event: Event,
        lane_groups: slice,
        columns: range,
        *,
        read: bool,
        write: bool,
    ) -> None:
        if not any(held.start <= columns.start and columns.stop <= held.stop for held in self._held):
            headline = f"columns {columns.start} to {columns.stop - 1} of tensor memory are not allocated"
            raise _error(
                headline, warp, site, "add the allocation's address, stay inside it, and free it last"
            )
        earlier = [self._writes, *(self._reads.values() if write else ())]
        self._follow(warp, site, "write" if write else "read", lane_groups, columns, earlier, event)
        cells = lane_groups, slice(columns.start, columns.stop)
        if read and not self._writes[cells].all():
            headline = f"read of tensor memory from column {columns.start}, which nothing has written"
            fix = "do not accumulate in the first MMA, or store to the accumulator first"
            self._scope.suspect(report(headline, describe(warp, site), fix=fix))
        if not write and event.timeline not in self._reads:
            self._reads[event.timeline] = np.zeros_like(self._writes)
        stamps = self._writes if write else self._reads[event.timeline]
        stamps[cells] = self._scope.stamps.make(warp, site, event)

    def _follow(
        self,
        warp: WarpClock,
        site: Site,
        verb: str,
        lane_groups: slice,
        columns: range,
        earlier: list[np.ndarray],
        event: Event | None = None,
    ) -> None:
        """Require that these earlier accesses to some cells have ended."""
        clock = self._of_rank(warp.rank).accessors[warp.index].clock
        if event and event.timeline == warp.mma.timeline:
            clock = clock.copy()
            clock[event.timeline] = event.tick
        for table in earlier:
            stamps = table[lane_groups, columns.start : columns.stop]
            if (unordered := unknown(stamps, clock)).any():
                stamp, column = int(stamps[unordered][0]), columns[np.argwhere(unordered)[0][1]]
                raise RaceError(
                    report(
                        f"race on column {column} of the tensor memory of block {self._shared.block}",
                        f"{'write' if table is self._writes else 'read'}: {self._scope.describe(stamp)}",
                        f"{verb}, with nothing to order it after that: {describe(warp, site)}",
                        fix=self._remedy(warp, stamp),
                    )
                )

    def _remedy(self, warp: WarpClock, stamp: int) -> str:
        if not unknown(np.array(stamp), warp.clock):
            return "put `mma.order after` (tcgen05.fence::after_thread_sync) after the barrier"
        if timeline_of(stamp) < self._scope.timelines.tensor_loads:
            return "the MMA may still be running: signal an mbarrier (tcgen05.commit), and wait on that"
        return (
            "complete the load or store (tcgen05.wait), then put `mma.order before` "
            "(tcgen05.fence::before_thread_sync) and a barrier between the two warps"
        )


def _error(headline: str, warp: WarpClock, site: Site, fix: str) -> CheckError:
    return CheckError(report(headline, describe(warp, site), fix=fix))
