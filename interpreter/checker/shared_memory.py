"""One block's shared memory, with every access checked.

Each cell remembers its last write, and its last read on each timeline. A read must happen after that write. A
write must happen after that write and after all those reads. An atomic update is remembered like a read,
but updates and reads must be ordered with each other too. Addresses count from the start of the block's
shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import CheckError, RaceError
from .clocks import Event, WarpClock
from .reports import Site, Step, describe, report
from .scope import ClusterScope
from .shadow import TICK_SHIFT, Shadow, timeline_of, unknown

UNWRITTEN_BYTE = 0xFF  # A NaN in every float dtype.
_WRITES = 0  # The shadow row of last writes. Each reader gets a later row when it first appears.
_USES = ("read", "atomic update")


class SharedBuffer(NamedTuple):
    """A named range of shared memory. Ranges overlap when buffers reuse the same memory."""

    name: str
    offset: int
    size: int


class SharedMemory:
    def __init__(
        self, scope: ClusterScope, warps: Sequence[WarpClock], size: int, buffers: Sequence[SharedBuffer]
    ) -> None:
        self.scope = scope
        self.block, self._rank = warps[0].block, warps[0].rank
        self._warps = warps
        self._buffers = buffers
        self._stamps = scope.stamps
        self._outside_uses: dict[int, Step] = {}  # Each timeline's last use that may outlive the block.
        self._retired = False
        self.size = size
        self._shadow = Shadow(size, rows=2 + 2 * len(warps))  # Enough for most kernels.
        self.data = np.full(self._shadow.table.shape[1] * self._shadow.cell_bytes, UNWRITTEN_BYTE, np.uint8)
        self._rows: dict[tuple[int, bool], int] = {}  # By timeline, and whether the row holds updates.
        self._is_updated = False
        self._readers = np.zeros(0, np.int64)  # The timeline of each row after the first.

    def read(
        self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site, event: Event | None = None
    ) -> np.ndarray:
        """The `width` bytes at each address, as `uint8[*addresses.shape, width]`.

        `event` identifies the asynchronous operation that reads; without one, the warp itself reads.
        """
        self.note_read(warp, addresses, width, site, event)
        return self.data.reshape(-1, width).take(addresses // width, axis=0)

    def write(
        self, warp: WarpClock, addresses: np.ndarray, data: np.ndarray, site: Site, event: Event | None = None
    ) -> None:
        """Store `data`, which is `uint8[*addresses.shape, width]`."""
        width = data.shape[-1]
        self.note_write(warp, addresses, width, site, event)
        self.data.reshape(-1, width)[addresses // width] = data

    def note_read(
        self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site, event: Event | None = None
    ) -> None:
        """Check and record a read without returning its bytes."""
        self._note_use(warp, addresses, width, site, event or warp.now(), updates=False)

    def note_update(self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site) -> None:
        """Check and record an atomic update without changing any bytes."""
        self._is_updated = True
        self._note_use(warp, addresses, width, site, warp.now(), updates=True)

    def _note_use(
        self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site, event: Event, updates: bool
    ) -> None:
        if not addresses.size:
            return
        cells = self._cells(warp, addresses, width, site, event)
        written = self._check_last_writes(warp, cells, site, event, _USES[updates])
        if np.count_nonzero(written) < len(written):
            self._suspect_unwritten(warp, site, cells[written.argmin()])
        for (_, other), row in self._rows.items() if self._is_updated else ():
            if other != updates and (unordered := unknown(self._shadow.table[row][cells], warp.clock)).any():
                cell = int(cells[unordered.argmax()])
                raise self._race(
                    warp, site, _USES[updates], cell, _USES[other], int(self._shadow.table[row][cell])
                )
        row = self._reader_row(event.timeline, updates)
        self._shadow.table[row][cells] = self._stamps.make(warp, site, event)

    def note_write(
        self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site, event: Event | None = None
    ) -> None:
        """Check and record a write without changing any bytes."""
        if not addresses.size:
            return
        event = event or warp.now()
        cells = self._cells(warp, addresses, width, site, event)
        self._check_last_writes(warp, cells, site, event, "write")
        reads = self._shadow.table[1 : 1 + len(self._readers)].take(cells, axis=1)
        unordered = reads >> TICK_SHIFT > warp.clock[self._readers, None]
        if np.count_nonzero(unordered):
            row, column = np.argwhere(unordered)[0].tolist()
            use = _USES[list(self._rows)[row][1]]
            raise self._race(warp, site, "write", int(cells[column]), use, int(reads[row, column]))
        self._shadow.table[_WRITES][cells] = self._stamps.make(warp, site, event)

    def require_fenced_reads(self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site) -> None:
        """Check for a proxy fence before an asynchronous write. A barrier alone lets TMA overtake loads."""
        cells = self._shadow.cells(addresses.ravel(), width)
        reads = self._shadow.table[1 : 1 + len(self._readers)].take(cells, axis=1)
        unordered = reads >> TICK_SHIFT > warp.clock[self.scope.timelines.through_proxy[self._readers], None]
        if np.count_nonzero(unordered):
            row, column = np.argwhere(unordered)[0].tolist()
            raise RaceError(
                report(
                    f"missing proxy fence on {self._cell_name(int(cells[column]))}",
                    f"read: {self.scope.describe(int(reads[row, column]))}",
                    f"write by an asynchronous engine, which may overtake that read: {describe(warp, site)}",
                    fix="put fence.proxy.async after the read, before the barrier that hands the buffer back",
                )
            )

    def note_barrier_use(self, warp: WarpClock, address: int, width: int, site: Site) -> None:
        """Record the use of an mbarrier as a read: uses may overlap each other, but no write."""
        row, size = self._reader_row(warp.timeline), self._shadow.cell_bytes
        stamp = self._stamps.make(warp, site, warp.now())
        self._shadow.table[row, address // size : (address + width) // size] = stamp

    def keep_alive(self, warp: WarpClock, site: Site, event: Event) -> None:
        """Record that a peer or an asynchronous operation uses this memory until `event`."""
        step = self._outside_uses[event.timeline] = Step(warp, site, event)
        if self._retired:
            raise self._early_exit(step)
        if not warp.clock[self.scope.timelines.started + self._rank]:
            headline = (
                f"the shared memory of block {self.block} is used before that block is known to have started"
            )
            raise RaceError(report(headline, str(step), fix="pass a cluster barrier first"))

    def retire(self) -> None:
        """Called when the block's last warp has exited. Checks that nothing still uses the memory."""
        self._retired = True
        for step in self._outside_uses.values():
            if not any(warp.knows(step.event) for warp in self._warps):
                raise self._early_exit(step)

    def last_write(self, address: int) -> int:
        return int(self._shadow.table[_WRITES, address // self._shadow.cell_bytes])

    def name(self, address: int) -> str:
        """Describe an address, as in "byte 128 of a_ring (shared offset 1152 of block 0)"."""
        place = f"shared offset {address} of block {self.block}"
        owners = [f"byte {address - buffer.offset} of {buffer.name}" for buffer in self.buffers_at(address)]
        return f"{' or '.join(owners)} ({place})" if owners else place

    def buffers_at(self, address: int) -> list[SharedBuffer]:
        return [buffer for buffer in self._buffers if 0 <= address - buffer.offset < buffer.size]

    def _cells(
        self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site, event: Event
    ) -> np.ndarray:
        addresses = addresses.ravel()
        # A negative address sets the sign of the OR, and a misaligned one its low bits.
        bits = int(np.bitwise_or.reduce(addresses))
        if bits < 0 or bits % width or (bits + width > self.size and addresses.max() + width > self.size):
            raise self._bad_address(warp, addresses, width, site)
        if warp.block != self.block or event.async_proxy:
            self.keep_alive(warp, site, event)
        return self._shadow.cells(addresses, width)

    def _check_last_writes(
        self, warp: WarpClock, cells: np.ndarray, site: Site, event: Event, verb: str
    ) -> np.ndarray:
        written = self._shadow.table[_WRITES].take(cells)
        clock = warp.clock[self.scope.timelines.through_proxy] if event.async_proxy else warp.clock
        if not np.count_nonzero(unknown(written, clock)):
            return written
        if (unordered := unknown(written, warp.clock)).any():
            raise self._race(
                warp, site, verb, cells[unordered.argmax()], "write", int(written[unordered.argmax()])
            )
        first = unknown(written, clock).argmax()
        raise RaceError(
            report(
                f"missing proxy fence on {self._cell_name(cells[first])}",
                f"write: {self.scope.describe(int(written[first]))}",
                f"{verb} by an asynchronous engine, which may not see that write: {describe(warp, site)}",
                fix="put fence.proxy.async after the write, before the barrier that hands the buffer over",
            )
        )

    def _reader_row(self, timeline: int, updates: bool = False) -> int:
        if row := self._rows.get((timeline, updates)):
            return row
        row = self._rows[timeline, updates] = len(self._rows) + 1
        self._readers = np.append(self._readers, timeline)
        if row == len(self._shadow.table):
            self._shadow.grow(2 * row)
        return row

    def _cell_name(self, cell: int) -> str:
        return self.name(int(cell) * self._shadow.cell_bytes)

    def _race(
        self, warp: WarpClock, site: Site, verb: str, cell: int, earlier_verb: str, stamp: int
    ) -> RaceError:
        return RaceError(
            report(
                f"race on {self._cell_name(cell)}",
                f"{earlier_verb}: {self.scope.describe(stamp)}",
                f"{verb}, with nothing to order it after that: {describe(warp, site)}",
                fix=self._remedy(timeline_of(stamp)),
            )
        )

    def _remedy(self, timeline: int) -> str:
        """How to wait for something on `timeline`."""
        timelines = self.scope.timelines
        if timeline < timelines.cp_async:
            return "put a barrier between the two, or an mbarrier that one arrives at and the other waits on"
        if timeline < timelines.generic.stop:
            return "commit the cp.async and wait for its group, then pass a barrier if other warps use it"
        if timeline < timelines.bulk:
            return "the MMA may still be reading: wait for it, release the slot, and wait for that release"
        if timeline < timelines.init_fence:
            return "the TMA store may still be reading: commit it and wait for it in the warp that issued it"
        return (
            "the TMA load may still be writing: wait on its mbarrier, for the phase that the load completes"
        )

    def _early_exit(self, step: Step) -> RaceError:
        if step.warp.block == self.block:
            user, fix = "an asynchronous operation", "wait for the operation before the kernel ends"
        else:
            user = "a peer"
            fix = "end with a cluster barrier, or wait for the peers' last arrivals and copies"
        headline = f"block {self.block} may exit while {user} still needs its shared memory"
        return RaceError(report(headline, str(step), fix=fix))

    def _suspect_unwritten(self, warp: WarpClock, site: Site, cell: int) -> None:
        self.scope.suspect(
            report(
                f"read of {self._cell_name(cell)}, which nothing has written",
                f"read: {describe(warp, site)}",
                fix="fill the whole buffer first, padding included, and wait for whoever fills it",
            )
        )

    def _bad_address(self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site) -> CheckError:
        outside = (addresses < 0) | (addresses + width > self.size)
        if outside.any():
            address = addresses[outside.argmax()]
            headline = f"out-of-bounds access to shared offset {address}: the block has {self.size} bytes"
            fix = "correct the slot or index, or give the kernel more shared memory"
        else:
            address = int(addresses[(addresses % width).argmax()])
            headline = f"misaligned access of {width} bytes to {self.name(address)}"
            fix = f"align the address to {width} bytes, or use a narrower access"
        return CheckError(report(headline, describe(warp, site), fix=fix))
