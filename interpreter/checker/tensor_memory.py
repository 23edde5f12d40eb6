"""One block's tensor memory, with every access checked.

A warp has three timelines here: its products (with its copies, which the hardware keeps in order with them),
its loads and its stores. Only a commit to an mbarrier tells anyone that a product has ended. A wait tells
the warp itself of its loads or stores, and the fence before a barrier adds them to what it passes on.
Accesses are checked against a clock of their own, which learns from the warp's only at the fence after one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...errors import CheckError, RaceError
from ...hardware.architectures import WARPGROUP
from ...hardware.tcgen05 import BAND, COLUMNS, LANES, QUARTER, RESERVATIONS
from .clocks import Event, Queue, Warp
from .mbarrier import Step
from .reports import Site, describe, report
from .shadow import timeline_of, unknown

if TYPE_CHECKING:
    from .cluster import Block

UNWRITTEN_CELL = 0xFFFFFFFF  # A NaN in every float format.


class Accessor:
    """What one warp's accesses to tensor memory can rely on."""

    def __init__(self, warp: Warp) -> None:
        timelines = warp.block.cluster.timelines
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
    """An access names bands of 16 lanes, the least that an instruction touches, and a run of columns."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._cluster = block.cluster
        self.data = np.full((LANES, COLUMNS), UNWRITTEN_CELL, np.uint32)
        self.accessors = [Accessor(warp) for warp in block.warps]
        self._writes = np.zeros((LANES // BAND, COLUMNS), np.int64)
        self._reads: dict[int, np.ndarray] = {}  # The last on each timeline.
        self._held: dict[range, Step] = {}
        self._most = COLUMNS  # That the next reservation may ask for.
        self._group: int | None = None

    def use_group(self, warp: Warp, site: Site, blocks: int) -> None:
        """Note an instruction for one block, or for a pair."""
        self._group = self._group or blocks
        if blocks != self._group or len(self._cluster.blocks) % blocks:
            fix = "give every tcgen05 instruction the same group, and a pair a cluster of an even size"
            raise _error(f"an instruction for a group of {blocks} does not suit this kernel", warp, site, fix)

    def reserve(self, warp: Warp, site: Site, columns: int, blocks: int, mailbox: int) -> None:
        """`tcgen05.alloc`. It takes the last free columns, so that a kernel which assumes address 0 fails."""
        self.use_group(warp, site, blocks)
        if columns not in RESERVATIONS or columns > self._most:
            fix = f"ask for one of {RESERVATIONS}, never more than before, and before giving up the permit"
            raise _error(f"{columns} columns of tensor memory cannot be allocated", warp, site, fix)
        if blocks > 1 and not warp.clock[self._cluster.timelines.started + (self._block.rank ^ 1)]:
            raise _error(
                "a pair allocates before both have started", warp, site, "pass a cluster barrier first"
            )
        stop = min((held.start for held in self._held), default=COLUMNS)
        if stop < columns:
            raise _error("the allocation would wait for ever", warp, site, f"hold at most {COLUMNS} columns")
        self._most, self._held[range(stop - columns, stop)] = columns, Step(warp, site, warp.now())
        address = np.array([[stop - columns]], np.uint32).view(np.uint8)
        self._block.shared.write(warp, np.array([mailbox]), address, site)

    def relinquish(self) -> None:
        self._most = 0

    def free(self, warp: Warp, site: Site, base: int, columns: int, blocks: int) -> None:
        self.use_group(warp, site, blocks)
        held = range(base, base + columns)
        if held not in self._held:
            fix = "free each allocation once, with its own address and size"
            raise _error(f"columns {base} to {held.stop - 1} are freed but not allocated", warp, site, fix)
        pair = [self._cluster.blocks[self._block.rank ^ other].tensor_memory for other in range(blocks)]
        for memory in pair:
            memory._follow(
                warp, site, "deallocation", slice(None), held, [memory._writes, *memory._reads.values()]
            )
        del self._held[held]

    def require_freed(self) -> None:
        for step in self._held.values():
            headline = f"block {self._block.number} exits without freeing its tensor memory"
            raise CheckError(report(headline, f"allocated: {step}", fix="free it after its last use"))

    def transfer(self, warp: Warp, site: Site, bands: slice, columns: range, write: bool) -> None:
        """A warp's load or store."""
        first = warp.index % WARPGROUP * QUARTER
        if not first <= bands.start * BAND < bands.stop * BAND <= first + QUARTER:
            headline = (
                f"lanes {bands.start * BAND} to {bands.stop * BAND - 1} of tensor memory are out of reach"
            )
            raise _error(
                headline, warp, site, f"this warp reaches only lanes {first} to {first + QUARTER - 1}"
            )
        event = self.accessors[warp.index].queues["stores" if write else "loads"].issue()
        self.access(warp, site, event, bands, columns, read=not write, write=write)

    def access(
        self, warp: Warp, site: Site, event: Event, bands: slice, columns: range, *, read: bool, write: bool
    ) -> None:
        if not any(held.start <= columns.start and columns.stop <= held.stop for held in self._held):
            headline = f"columns {columns.start} to {columns.stop - 1} of tensor memory are not allocated"
            raise _error(
                headline, warp, site, "add the allocation's address, stay inside it, and free it last"
            )
        earlier = [self._writes, *(self._reads.values() if write else ())]
        self._follow(warp, site, "write" if write else "read", bands, columns, earlier, event)
        cells = bands, slice(columns.start, columns.stop)
        if read and not self._writes[cells].all():
            headline = f"read of tensor memory from column {columns.start}, which nothing has written"
            fix = "do not accumulate in the first product, or store a sum first"
            self._cluster.suspect(report(headline, describe(warp, site), fix=fix))
        if not write and event.timeline not in self._reads:
            self._reads[event.timeline] = np.zeros_like(self._writes)
        stamps = self._writes if write else self._reads[event.timeline]
        stamps[cells] = self._cluster.launch.stamps.make(warp, site, event)

    def _follow(
        self,
        warp: Warp,
        site: Site,
        verb: str,
        bands: slice,
        columns: range,
        earlier: list[np.ndarray],
        event: Event | None = None,
    ) -> None:
        """Require that these earlier accesses to some cells have ended."""
        clock = warp.block.tensor_memory.accessors[warp.index].clock
        if event and event.timeline == warp.mma.timeline:
            clock = clock.copy()
            clock[event.timeline] = event.tick
        for table in earlier:
            stamps = table[bands, columns.start : columns.stop]
            if (late := unknown(stamps, clock)).any():
                stamp, column = int(stamps[late][0]), columns[np.argwhere(late)[0][1]]
                raise RaceError(
                    report(
                        f"race on column {column} of the tensor memory of block {self._block.number}",
                        f"{'write' if table is self._writes else 'read'}: {self._cluster.describe(stamp)}",
                        f"{verb}, with nothing to order it after that: {describe(warp, site)}",
                        fix=self._remedy(warp, stamp),
                    )
                )

    def _remedy(self, warp: Warp, stamp: int) -> str:
        if not unknown(np.array(stamp), warp.clock):
            return "put `mma.order after` (tcgen05.fence::after_thread_sync) after the barrier"
        if timeline_of(stamp) < self._cluster.timelines.tensor_loads:
            return "the product may still be running: signal an mbarrier (tcgen05.commit), and wait on that"
        return (
            "complete the load or store (tcgen05.wait), then put `mma.order before` "
            "(tcgen05.fence::before_thread_sync) and a barrier between the two warps"
        )


def _error(headline: str, warp: Warp, site: Site, fix: str) -> CheckError:
    return CheckError(report(headline, describe(warp, site), fix=fix))


def pair_of(warp: Warp, site: Site, blocks: int) -> list[Block]:
    """The blocks that take part in a product that `warp` starts."""
    rank = warp.block.rank
    warp.block.tensor_memory.use_group(warp, site, blocks)
    if rank % blocks:
        raise _error("the odd block of a pair starts a product", warp, site, "leave that to the even block")
    return warp.block.cluster.blocks[rank : rank + blocks]
