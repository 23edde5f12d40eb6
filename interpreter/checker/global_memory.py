"""Global memory: the launch's NumPy arrays, at their real addresses.

Using the host's addresses keeps what matters of a view: its alignment, and what it aliases. Only bytes of the
arrays given can be reached. Each cell remembers its last plain write and its last read, with their blocks.
Within a cluster, an access must know of those that it conflicts with; between clusters, only one may write.
An atomic counts as a read, since it conflicts with plain writes alone.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...errors import CheckError, RaceError
from .clocks import Event, Warp
from .reports import Site, describe, report
from .shadow import WIDEST_ACCESS, Shadow, Stamps, unknown

PAGE_BYTES = 2**22  # Shadows are made a page at a time, so a few blocks of a huge problem cost little.
# The first of two rows of a shadow: 1 + the number of the block that last did so, and the access's stamp.
_ROWS = {"write": 0, "read": 2}


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class Footprint:
    """Which bytes belong to an array's elements, rather than lying between its rows."""

    def __init__(self, array: np.ndarray) -> None:
        self.start, self.stop = byte_bounds(array)
        self.gaps: list[tuple[int, int]] = []  # Outermost first: of each `stride` bytes, `span` are used.
        span = array.itemsize
        for stride, extent in sorted(zip(map(abs, array.strides), array.shape)):
            if extent == 1 or not stride:
                continue
            if stride < span:  # Axes that interleave have no simple test; what they cover must do.
                self.gaps.clear()
            elif stride > span or self.gaps:
                self.gaps.insert(0, (stride, span))
            span += stride * (extent - 1)

    def holds(self, addresses: np.ndarray, width: int) -> np.ndarray:
        offsets = addresses - self.start
        inside = (offsets >= 0) & (offsets <= self.stop - self.start - width)
        for stride, span in self.gaps:
            offsets = offsets % stride
            if stride > span:
                inside &= offsets <= span - width
        return inside


class Region:
    """The bytes from the first to the last of some arrays that overlap."""

    def __init__(self, start: int, stop: int, arrays: list[np.ndarray]) -> None:
        self.start, self.stop, self.arrays = start, stop, arrays
        self.__array_interface__ = {
            "data": (start, False),
            "shape": (stop - start,),
            "typestr": "|u1",
            "version": 3,
        }
        self._writable = [Footprint(array) for array in arrays if array.flags.writeable]
        self._solid = any((x.start, x.stop, x.gaps) == (start, stop, []) for x in self._writable)
        self._units: dict[int, np.ndarray] = {}
        self._shadows: dict[int, Shadow] = {}

    @property
    def is_written(self) -> bool:
        return bool(self._shadows)

    def units(self, width: int) -> tuple[np.ndarray, int]:
        """The region as rows of `width` aligned bytes, and the address of the first."""
        skip = -self.start % width
        if width not in self._units:
            data = np.asarray(self)[skip:]
            self._units[width] = data[: len(data) - len(data) % width].reshape(-1, width)
        return self._units[width], self.start + skip

    def first_unwritable(self, addresses: np.ndarray, width: int) -> int | None:
        if self._solid:
            return None
        inside = np.zeros(len(addresses), bool)
        for footprint in self._writable:
            inside |= footprint.holds(addresses, width)
        return None if inside.all() else int(addresses[inside.argmin()])

    def shadows(self, addresses: np.ndarray) -> Iterator[tuple[Shadow, int, np.ndarray]]:
        """For each page touched: its shadow, its address, and the offsets of `addresses` in it."""
        base = self.start - self.start % WIDEST_ACCESS
        size = min(PAGE_BYTES, self.stop - base)
        offsets = addresses - base
        if size < PAGE_BYTES:
            parts = [(0, offsets)]
        else:
            pages, offsets = np.divmod(offsets, PAGE_BYTES)
            parts = [(page, offsets[pages == page]) for page in np.unique(pages).tolist()]
        for page, part in parts:
            if page not in self._shadows:
                self._shadows[page] = Shadow(size, rows=2 * len(_ROWS))
            yield self._shadows[page], base + page * PAGE_BYTES, part


class Access(NamedTuple):
    verb: str
    addresses: np.ndarray
    width: int
    block: int
    stamp: int


class GlobalMemory:
    def __init__(self, arrays: Iterable[np.ndarray], stamps: Stamps, starts_early: bool) -> None:
        self._starts_early = starts_early
        self._stamps = stamps
        self._regions: list[Region] = []
        for array in sorted((array for array in arrays if array.size), key=byte_bounds):
            start, stop = byte_bounds(array)
            if self._regions and start < (last := self._regions[-1]).stop:
                self._regions[-1] = Region(last.start, max(stop, last.stop), [*last.arrays, array])
            else:
                self._regions.append(Region(start, stop, [array]))
        self._starts = [region.start for region in self._regions]
        # Most arrays are only read, and need no shadow. The running cluster's reads wait here for a write.
        self._waiting: dict[Region, list[Access]] = {}

    def end_cluster(self) -> None:
        self._waiting.clear()

    def read(self, warp: Warp, addresses: np.ndarray, width: int, site: Site) -> np.ndarray:
        """The `width` bytes at each of a flat array of addresses, as `uint8[len(addresses), width]`."""
        if not addresses.size:
            return np.zeros((0, width), np.uint8)
        region, here = self._locate(warp, addresses, width, site)
        if here is None:
            stamp = self._stamps.make(warp, site, warp.now())
            access = Access("read", addresses.copy(), width, warp.block.number, stamp)
            if region.is_written:
                self._record(region, access, (warp, site))
            else:
                self._waiting.setdefault(region, []).append(access)
            units, base = region.units(width)
            return units.take((addresses - base) // width, axis=0)
        data = np.empty((len(addresses), width), np.uint8)
        for part in (here, ~here):
            data[part] = self.read(warp, addresses[part], width, site)
        return data

    def write(
        self,
        warp: Warp,
        addresses: np.ndarray,
        data: np.ndarray,
        site: Site,
        event: Event | None = None,
        atomic: bool = False,
    ) -> None:
        """Store `data`, which is `uint8[len(addresses), width]`. An atomic's own read stands for it."""
        if not addresses.size:
            return
        width = data.shape[-1]
        region, here = self._locate(warp, addresses, width, site)
        if here is not None:
            for part in (here, ~here):
                self.write(warp, addresses[part], data[part], site, event, atomic)
            return
        if (address := region.first_unwritable(addresses, width)) is not None:
            raise self._out_of_bounds(warp, site, address, width)
        if not atomic:
            for read in self._waiting.pop(region, ()):
                self._record(region, read)
            stamp = self._stamps.make(warp, site, event or warp.now())
            self._record(region, Access("write", addresses, width, warp.block.number, stamp), (warp, site))
        units, base = region.units(width)
        units[(addresses - base) // width] = data

    def check_available(self, warp: Warp, site: Site) -> None:
        if self._starts_early and not warp.clock[warp.block.cluster.timelines.earlier_kernel]:
            headline = "global memory is used while the kernel before this one may still be running"
            fix = "put griddepcontrol.wait before the first global access"
            raise RaceError(report(headline, describe(warp, site), fix=fix))

    def _locate(
        self, warp: Warp, addresses: np.ndarray, width: int, site: Site
    ) -> tuple[Region, np.ndarray | None]:
        """The region of the lowest address and, unless it holds them all, which addresses it holds."""
        self.check_available(warp, site)
        lowest = int(addresses[addresses.argmin()])  # On few addresses, several times faster than min().
        index = bisect_right(self._starts, lowest) - 1
        if index < 0 or lowest + width > self._regions[index].stop:
            raise self._out_of_bounds(warp, site, lowest, width)
        if np.bitwise_or.reduce(addresses) % width:
            address = int(addresses[(addresses % width).argmax()])
            headline = f"misaligned access of {width} bytes to {self._name(address)}"
            fix = f"use a narrower access unless the view is known to be aligned to {width} bytes"
            raise CheckError(report(headline, describe(warp, site), fix=fix))
        region = self._regions[index]
        last = region.stop - width
        return region, None if addresses[addresses.argmax()] <= last else addresses <= last

    def _record(self, region: Region, access: Access, by: tuple[Warp, Site] | None = None) -> None:
        """With `by`, first check it against what came before."""
        row = _ROWS[access.verb]
        for shadow, base, offsets in region.shadows(access.addresses):
            cells = shadow.cells(offsets, access.width)
            for earlier in _ROWS if access.verb == "write" else ["write"]:
                if by and np.count_nonzero(shadow.table[_ROWS[earlier]].take(cells)):
                    self._check_order(shadow, base, cells, earlier, access.verb, *by)
            shadow.table[row][cells], shadow.table[row + 1][cells] = access.block + 1, access.stamp

    def _check_order(
        self, shadow: Shadow, base: int, cells: np.ndarray, earlier: str, verb: str, warp: Warp, site: Site
    ) -> None:
        """Clocks span one cluster. Atomics may order a read and another cluster's write, so those pass."""
        row, cluster = _ROWS[earlier], warp.block.cluster
        owners, stamps = shadow.table[row : row + 2].take(cells, axis=1)
        ranks = owners - 1 - cluster.first_block
        near = (ranks >= 0) & (ranks < len(cluster.blocks))
        unordered = np.where(near, unknown(stamps, warp.clock), (owners != 0) & (earlier == verb))
        if not unordered.any():
            return
        at = unordered.argmax()
        origin, block = self._stamps.origin(int(stamps[at])), int(owners[at]) - 1
        headline = f"race on {self._name(base + int(cells[at]) * shadow.cell_bytes)}"
        fix = "put a barrier between the two, after waiting for the first if it is a TMA store"
        if block != warp.block.number:
            headline += ": two blocks write it" * (earlier == verb)
            fix = "give each block its own part of the output, or use an atomic"
        raise RaceError(
            report(
                headline,
                f"{earlier}: {origin.describe(block - origin.rank)}",
                f"{verb}, with nothing to order it after that: {describe(warp, site)}",
                fix=fix,
            )
        )

    def _name(self, address: int) -> str:
        """An address in terms of the nearest array, since the number itself changes from run to run."""
        arrays = [array for region in self._regions for array in region.arrays]
        if not arrays:
            return f"global address {address:#x}"
        nearest = min(
            arrays, key=lambda array: max(byte_bounds(array)[0] - address, address - byte_bounds(array)[1])
        )
        return (
            f"byte {address - address_of(nearest)} of the global {nearest.dtype}{list(nearest.shape)} array"
        )

    def _out_of_bounds(self, warp: Warp, site: Site, address: int, width: int) -> CheckError:
        return CheckError(
            report(
                f"out-of-bounds access of {width} bytes to {self._name(address)}",
                describe(warp, site),
                fix="mask the access at the array's edge, write only to writable arrays, "
                "and store by TMA only to rows that end on a multiple of 16 bytes",
            )
        )
