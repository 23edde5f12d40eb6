"""Global memory as PTX instructions access it: by address, with bounds and alignment checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ...errors import CheckError, RaceError
from .actors import READ, UPDATE, WRITE, RecordedAccess, Warps
from .clocks import Event, WarpClock
from .global_memory import GlobalMemory
from .history import Units
from .regions import Region
from .reports import Site, describe, report

Unsettled = list[tuple[int, int]] | None
"""The ranges of addresses that unfinished kernels may be writing."""


class AddressedMemory:
    """Addresses are flat arrays, and data is `uint8[len(addresses), width]`.

    `event` identifies the asynchronous operation that makes an access; without one, the warp itself makes it.
    A launch that `starts_early` overlaps the previous kernel until a warp runs `griddepcontrol.wait`. Until
    then it may only read, and not the `unsettled` arrays. None stands for all arrays.
    """

    def __init__(self, memory: GlobalMemory, starts_early: bool, unsettled: Unsettled = None) -> None:
        self._memory, self._space = memory, memory.space
        self._starts_early, self._unsettled = starts_early, unsettled

    def read(
        self,
        by: Warps,
        addresses: np.ndarray,
        width: int,
        site: Site,
        event: Event | None = None,
        kind: str = READ,
    ) -> np.ndarray:
        data = np.empty((len(addresses), width), np.uint8)
        for region, part, here in self._parts(by.warps[0], addresses, width, site):
            if self._memory.follows(region.arrays[0]):
                self._memory.note(by, kind, site, Units(here, width), [event] if event else ())
            units, base = region.units(width)
            data[part] = units.take((here - base) // width, axis=0)
        return data

    def write(
        self, by: Warps, addresses: np.ndarray, data: np.ndarray, site: Site, event: Event | None = None
    ) -> None:
        width = data.shape[-1]
        for region, part, here in self._parts(by.warps[0], addresses, width, site, write=True):
            self._memory.note(by, WRITE, site, Units(here, width), [event] if event else ())
            units, base = region.units(width)
            units[(here - base) // width] = data[part]

    def update(
        self,
        by: Warps,
        place: Units,
        change: Callable[[np.ndarray], np.ndarray],
        site: Site,
        function: str,
        observes: bool = False,
        event: Event | None = None,
    ) -> list[RecordedAccess]:
        """Atomically apply `change` to the data at some distinct addresses."""
        (addresses, width), accesses, targets = place, [], []
        old = np.empty((len(addresses), width), np.uint8)
        for region, part, here in self._parts(by.warps[0], addresses, width, site, write=True):
            events = [event] if event else ()
            accesses.append(
                self._memory.note(by, UPDATE, site, Units(here, width), events, function, observes)
            )
            units, base = region.units(width)
            targets.append((units, rows := (here - base) // width, part))
            old[part] = units[rows]
        new = change(old)
        for units, rows, part in targets:
            units[rows] = new[part]
        return [access for access in accesses if access]

    def check_available(self, warp: WarpClock, site: Site, read: tuple[int, int] | None = None) -> None:
        """`read` bounds the addresses of an access that only reads."""
        if not self._starts_early or warp.has_awaited_earlier_kernel():
            return
        unsettled = self._unsettled
        if not read or unsettled is None or any(a < read[1] and read[0] < b for a, b in unsettled):
            headline = "global memory is used while the kernel before this one may still be running"
            fix = "put griddepcontrol.wait before the first global access"
            raise RaceError(report(headline, describe(warp, site), fix=fix))

    def _parts(
        self, warp: WarpClock, addresses: np.ndarray, width: int, site: Site, write: bool = False
    ) -> Iterator[tuple[Region, slice | np.ndarray, np.ndarray]]:
        """Each region that an access touches, which of its addresses lie there, and those addresses."""
        part, here = slice(None), addresses
        while here.size:
            lowest = int(here[here.argmin()])  # On few addresses, several times faster than min().
            region = self._space.region_at(lowest)
            self.check_available(warp, site, (region.start, region.stop) if region and not write else None)
            if region is None or lowest + width > region.stop:
                raise self._out_of_bounds(warp, site, lowest, width)
            if np.bitwise_or.reduce(here) % width:
                address = int(here[(here % width).argmax()])
                headline = f"misaligned access of {width} bytes to {self._space.name(address)}"
                fix = f"use a narrower access unless the view is known to be aligned to {width} bytes"
                raise CheckError(report(headline, describe(warp, site), fix=fix))
            last, rest = region.stop - width, here[:0]
            if here is not addresses or here[here.argmax()] > last:
                part = (addresses >= lowest) & (addresses <= last)
                here, rest = addresses[part], addresses[addresses > last]
            if write and (address := region.first_unwritable(here, width)) is not None:
                raise self._out_of_bounds(warp, site, address, width)
            yield region, part, here
            here = rest

    def _out_of_bounds(self, warp: WarpClock, site: Site, address: int, width: int) -> CheckError:
        return CheckError(
            report(
                f"out-of-bounds access of {width} bytes to {self._space.name(address)}",
                describe(warp, site),
                fix="mask the access at the array's edge, write only to writable arrays, "
                "and store by TMA only to rows that end on a multiple of 16 bytes",
            )
        )
