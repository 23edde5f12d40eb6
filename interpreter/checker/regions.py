"""Where a launch's arrays lie. Global memory is the host's NumPy arrays, at their real addresses.

Using the host's addresses preserves what matters about a view: its alignment, and what it aliases. Only the
bytes of the given arrays can be accessed.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.lib.array_utils import byte_bounds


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
            if stride < span:  # Interleaved axes have no simple test, so use their whole span.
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
        self._units: dict[int, np.ndarray] = {}

    def units(self, width: int) -> tuple[np.ndarray, int]:
        """The region as rows of `width` aligned bytes, and the address of the first."""
        skip = -self.start % width
        if width not in self._units:
            data = np.asarray(self)[skip:]
            self._units[width] = data[: len(data) - len(data) % width].reshape(-1, width)
        return self._units[width], self.start + skip

    @cached_property
    def _writable(self) -> list[Footprint]:
        return [Footprint(array) for array in self.arrays if array.flags.writeable]

    @cached_property
    def _solid(self) -> bool:
        return any((x.start, x.stop, x.gaps) == (self.start, self.stop, []) for x in self._writable)

    def first_unwritable(self, addresses: np.ndarray, width: int) -> int | None:
        if self._solid:
            return None
        inside = np.zeros(len(addresses), bool)
        for footprint in self._writable:
            inside |= footprint.holds(addresses, width)
        return None if inside.all() else int(addresses[inside.argmin()])


class AddressSpace:
    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self.regions: list[Region] = []
        for array in sorted((array for array in arrays if array.size), key=byte_bounds):
            start, stop = byte_bounds(array)
            if self.regions and start < (last := self.regions[-1]).stop:
                self.regions[-1] = Region(last.start, max(stop, last.stop), [*last.arrays, array])
            else:
                self.regions.append(Region(start, stop, [array]))
        self._starts = [region.start for region in self.regions]

    def region_at(self, address: int) -> Region | None:
        index = bisect_right(self._starts, address) - 1
        return self.regions[index] if index >= 0 and address < self.regions[index].stop else None

    def name(self, address: int) -> str:
        """An address in terms of the nearest array, since the number itself changes from run to run."""
        arrays = [array for region in self.regions for array in region.arrays]
        if not arrays:
            return f"global address {address:#x}"
        nearest = min(
            arrays, key=lambda array: max(byte_bounds(array)[0] - address, address - byte_bounds(array)[1])
        )
        return (
            f"byte {address - address_of(nearest)} of the global {nearest.dtype}{list(nearest.shape)} array"
        )
