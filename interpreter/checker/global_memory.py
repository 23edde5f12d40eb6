"""Global memory: the launch's NumPy arrays, at their real addresses.

Using the host's addresses keeps what matters of a view: its alignment, and what it aliases. Only bytes of the
arrays given can be reached. Plain writes leave the block's number behind, so a second block's write shows.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...errors import CheckError, RaceError
from .clocks import Event, Warp
from .reports import Site, describe, report
from .shadow import WIDEST_ACCESS, Shadow, Stamps, unknown


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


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
        self.aligned_start = start - start % WIDEST_ACCESS
        self.shadow: Shadow | None = None  # Made by the first write. Its rows: 1 + the block, and the stamp.
        self._units: dict[int, np.ndarray] = {}

    def units(self, width: int) -> tuple[np.ndarray, int]:
        """The region as rows of `width` aligned bytes, and the address of the first."""
        skip = -self.start % width
        if width not in self._units:
            data = np.asarray(self)[skip:]
            self._units[width] = data[: len(data) - len(data) % width].reshape(-1, width)
        return self._units[width], self.start + skip

    def writable(self, addresses: np.ndarray, width: int) -> np.ndarray:
        """Which accesses fall on elements of a writable array, rather than between its rows."""
        inside = np.zeros(len(addresses), bool)
        for array in self.arrays:
            if array.flags.writeable:
                inside |= _holds(array, addresses) & _holds(array, addresses + (width - 1))
        return inside


def _holds(array: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    start, stop = byte_bounds(array)
    inside = (addresses >= start) & (addresses < stop)
    if array.flags.c_contiguous:
        return inside
    axes = sorted(
        (abs(stride), extent) for stride, extent in zip(array.strides, array.shape) if extent > 1 and stride
    )
    spans = [array.itemsize]
    for stride, extent in axes:
        if stride < spans[-1]:
            return inside  # Axes that interleave have no simple test; the bounds must do.
        spans.append(spans[-1] + stride * (extent - 1))
    offsets = addresses - start
    for (stride, _), span in zip(axes[::-1], spans[-2::-1]):
        offsets = offsets % stride
        inside &= offsets < span
    return inside


class GlobalMemory:
    def __init__(self, arrays: Iterable[np.ndarray], stamps: Stamps) -> None:
        self._stamps = stamps
        self._regions: list[Region] = []
        for array in sorted((array for array in arrays if array.size), key=byte_bounds):
            start, stop = byte_bounds(array)
            if self._regions and start < (last := self._regions[-1]).stop:
                self._regions[-1] = Region(last.start, max(stop, last.stop), [*last.arrays, array])
            else:
                self._regions.append(Region(start, stop, [array]))
        self._starts = [region.start for region in self._regions]

    def read(self, warp: Warp, addresses: np.ndarray, width: int, site: Site) -> np.ndarray:
        """The `width` bytes at each of a flat array of addresses, as `uint8[len(addresses), width]`."""
        if not addresses.size:
            return np.zeros((0, width), np.uint8)
        region, here = self._locate(warp, addresses, width, site)
        if here is None:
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
        """Store `data`, which is `uint8[len(addresses), width]`. Atomic writes conflict with nothing."""
        if not addresses.size:
            return
        width = data.shape[-1]
        region, here = self._locate(warp, addresses, width, site)
        if here is not None:
            for part in (here, ~here):
                self.write(warp, addresses[part], data[part], site, event, atomic)
            return
        if not (allowed := region.writable(addresses, width)).all():
            raise self._out_of_bounds(warp, site, int(addresses[allowed.argmin()]), width)
        if not atomic:
            self._claim(region, warp, addresses, width, site, event or warp.now())
        units, base = region.units(width)
        units[(addresses - base) // width] = data

    def _locate(
        self, warp: Warp, addresses: np.ndarray, width: int, site: Site
    ) -> tuple[Region, np.ndarray | None]:
        """The region of the lowest address and, unless it holds them all, which addresses it holds."""
        lowest = int(addresses.min())
        index = bisect_right(self._starts, lowest) - 1
        if index < 0 or lowest + width > self._regions[index].stop:
            raise self._out_of_bounds(warp, site, lowest, width)
        if np.bitwise_or.reduce(addresses) % width:
            address = int(addresses[(addresses % width).argmax()])
            headline = f"misaligned access of {width} bytes to {self._name(address)}"
            fix = f"use a narrower access unless the view is known to be aligned to {width} bytes"
            raise CheckError(report(headline, describe(warp, site), fix=fix))
        region = self._regions[index]
        return region, None if addresses.max() + width <= region.stop else addresses + width <= region.stop

    def _claim(
        self, region: Region, warp: Warp, addresses: np.ndarray, width: int, site: Site, event: Event
    ) -> None:
        shadow = region.shadow = region.shadow or Shadow(region.stop - region.aligned_start, rows=2)
        cells = shadow.cells(addresses - region.aligned_start, width)
        owners, stamps = shadow.table
        block, earlier = warp.block, owners.take(cells)
        if earlier.any():
            foreign = cells[(earlier != 0) & (earlier != block.number + 1)]
            # Only the blocks of one cluster have any way to order their writes.
            ranks = owners[foreign] - 1 - block.cluster.first_block
            unordered = (
                (ranks < 0) | (ranks >= len(block.cluster.blocks)) | unknown(stamps[foreign], warp.clock)
            )
            if unordered.any():
                cell = int(foreign[unordered.argmax()])
                address = region.aligned_start + cell * shadow.cell_bytes
                origin = self._stamps.origin(int(stamps[cell]))
                raise RaceError(
                    report(
                        f"race on {self._name(address)}: two blocks write it",
                        f"write: {origin.describe(int(owners[cell]) - 1 - origin.rank)}",
                        f"write, with nothing to order it after that: {describe(warp, site)}",
                        fix="give each block its own part of the output, or use an atomic",
                    )
                )
        owners[cells] = block.number + 1
        stamps[cells] = self._stamps.make(warp, site, event)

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
