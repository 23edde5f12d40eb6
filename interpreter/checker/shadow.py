"""Shadow memory: for each cell of a memory, a stamp that says who last accessed it.

A stamp is one integer, `tick << 36 | timeline << 24 | origin`, so that a whole access is checked against a
clock by a few array operations. Zero means untouched.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from .clocks import Clock, Event, WarpClock
from .reports import Origin, Site

TICK_SHIFT = 36
TIMELINE_SHIFT = 24
TIMELINE_MASK = (1 << TICK_SHIFT - TIMELINE_SHIFT) - 1
WIDEST_ACCESS = 16  # In bytes: a vector of four words, a row of ldmatrix, or a chunk of TMA.


class Stamps:
    """Makes the stamps of one launch, and reads them back for reports."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, int, str, Site], int] = {}

    def make(self, warp: WarpClock, site: Site, event: Event) -> int:
        origin = self._numbers.setdefault((warp.rank, warp.index, warp.role, site), len(self._numbers))
        return event.tick << TICK_SHIFT | event.timeline << TIMELINE_SHIFT | origin

    def origin(self, stamp: int) -> Origin:
        return Origin(*list(self._numbers)[stamp & (1 << TIMELINE_SHIFT) - 1])


def timeline_of(stamp: int) -> int:
    return stamp >> TIMELINE_SHIFT & TIMELINE_MASK


def unknown(stamps: np.ndarray, clock: Clock) -> np.ndarray:
    """Which of `stamps` are not known to be complete, according to `clock`."""
    return clock.take(stamps >> TIMELINE_SHIFT & TIMELINE_MASK) < stamps >> TICK_SHIFT


@lru_cache(maxsize=64)
def _sawtooth(teeth: int, height: int) -> np.ndarray:
    """The array 0, 1, 2, 0, 1, 2, ... Adding it is much faster than broadcasting along a short axis."""
    return np.tile(np.arange(height), teeth)


class Shadow:
    """Rows of integers, with a column for each cell of a memory.

    Cells start as wide as the widest access and split when a narrower one first comes, so the check is exact
    to the byte but a kernel that moves only vectors pays for a sixteenth of the cells.
    """

    def __init__(self, size: int, rows: int) -> None:
        self.cell_bytes = WIDEST_ACCESS
        self.table = np.zeros((rows, -(-size // WIDEST_ACCESS)), np.int64)

    def cells(self, addresses: np.ndarray, width: int) -> np.ndarray:
        """The columns that aligned accesses of `width` bytes cover, access by access. May replace `table`."""
        if width < self.cell_bytes:
            self._split(self.cell_bytes // width)
        first = addresses >> self.cell_bytes.bit_length() - 1
        if width == self.cell_bytes:
            return first
        parts = width // self.cell_bytes
        return first.repeat(parts) + _sawtooth(len(first), parts)

    def grow(self, rows: int) -> None:
        table = np.zeros((rows, self.table.shape[1]), np.int64)
        table[: len(self.table)] = self.table
        self.table = table

    def _split(self, parts: int) -> None:
        # Only touched columns are copied: the pages of the rest are never committed.
        old, touched = self.table, np.flatnonzero(self.table.any(axis=0))
        self.table = np.zeros((len(old), old.shape[1] * parts), np.int64)
        self.table.reshape(len(old), -1, parts)[:, touched] = old[:, touched, None]
        self.cell_bytes //= parts
