"""The earlier accesses to one region of global memory, and which of them a new access conflicts with.

Each cell remembers its last plain write and, for each other kind of access, a linked list of all those since
that write. Cells start as large as the first access allows, and split as later accesses require. So the check
is exact to the byte, yet a kernel that moves whole tiles needs only a few cells per tile.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .actors import POLL, READ, UPDATE, WRITE, RecordedAccess
from .regions import Region

CONFLICTS = {
    READ: (WRITE, UPDATE),
    WRITE: (WRITE, UPDATE, READ, POLL),
    POLL: (WRITE,),
    UPDATE: (WRITE, READ, UPDATE),
}
RECENT_UPDATES = 16  # An update can conflict only with those of its own block, which are the latest.
FEW_CELLS = 64  # Up to here, Python's sets are faster than NumPy.


class Units(NamedTuple):
    """`width` bytes at each of a flat array of addresses."""

    addresses: np.ndarray
    width: int


Place: TypeAlias = Units | np.ndarray
"""What an access touches: some units, or all the elements of a strided array."""


class _Runs(NamedTuple):
    """A strided array as runs of adjacent bytes. The first starts `lowest` bytes from the array's address."""

    lowest: int
    length: int
    counts: tuple[int, ...]
    pitches: tuple[int, ...]


@lru_cache(maxsize=256)
def _runs(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> _Runs:
    lowest, length, counts, pitches = 0, itemsize, (), ()
    for pitch, stride, extent in sorted(zip(map(abs, strides), strides, shape)):
        lowest += min(stride, 0) * (extent - 1)
        if pitch == length:
            length *= extent
        elif pitch and extent > 1:
            counts, pitches = (extent, *counts), (pitch, *pitches)
    return _Runs(lowest, length, counts, pitches)


def _distinct(links: np.ndarray) -> Collection[int]:
    if not np.count_nonzero(links):
        return (0,)
    if links.size <= FEW_CELLS:
        return set(links.ravel().tolist())
    highest = int(links.max())
    return (highest,) if highest == links.min() else np.unique(links).tolist()


def _same_elements(a: Place, b: Place) -> bool:
    """Whether two places that start at one address cover the same elements."""
    if isinstance(a, Units) or isinstance(b, Units):
        return False
    return a.shape == b.shape and a.strides == b.strides and a.itemsize == b.itemsize


Cells: TypeAlias = tuple[Callable[[np.ndarray], np.ndarray], Any]
"""A selection of cells: a function that takes a view of any row, and an index into that view."""


class Conflict(NamedTuple):
    earlier: RecordedAccess
    address: int


class History:
    def __init__(self, region: Region) -> None:
        self._start, self._size = region.start, region.stop - region.start
        self._cell = 0  # The size of a cell in bytes.
        self._rows: dict[str, np.ndarray] = {}  # For each kind of access, each cell's latest link.
        self._links: list[Any] = [None]  # Each is an access and the link before it. Link 0 ends a chain.
        self._dtype = np.dtype(np.uint16)  # The dtype of links, which widens when there are too many.
        # Commuting updates and the latest read are checked at once, but recorded only when a later access
        # needs it.
        self._updates: list[tuple[RecordedAccess, Place, int]] = []
        self._read: tuple[RecordedAccess, Place, int, Cells] | None = None

    def add(
        self, access: RecordedAccess, place: Place, address: int, conflicts: Callable[[RecordedAccess], bool]
    ) -> Conflict | None:
        """Record an access, unless `conflicts` holds for an earlier one that overlaps it.

        `address` is that of the place's first element.
        """
        kind = access.kind
        if kind == UPDATE and self._commutes_with_all(access):
            self._updates.append((access, place, address))
            return None
        while self._updates:
            update, where, start = self._updates.pop()
            self._record(update, self._cells(where, start))
        cells, kinds = None, CONFLICTS[kind]
        if self._read:
            (read, where, start, read_cells), self._read = self._read, None
            by_one_work_tile = read.author is access.author and not read.author.warps
            if kind == WRITE and by_one_work_tile and start == address and _same_elements(where, place):
                cells, kinds = read_cells, (READ, POLL)  # As in `x += 1`, the write subsumes the read.
            else:
                self._record(read, read_cells)
        select, index = cells = cells or self._cells(place, address)
        for earlier in self._rows:
            if earlier in kinds:
                limit = RECENT_UPDATES if earlier == kind == UPDATE else -1
                if conflict := self._find(earlier, cells, limit, conflicts):
                    return conflict
            if kind == WRITE != earlier:
                select(self._rows[earlier])[index] = 0  # Ordering after the write implies these.
        if kind == READ:
            self._read = access, place, address, cells
        else:
            self._record(access, cells)
        return None

    def _commutes_with_all(self, update: RecordedAccess) -> bool:
        """Whether the region has seen only updates with the same function, which is a common fast case."""
        if self._rows or self._read or update.observes or update.function == "exchange":
            return False
        return not self._updates or self._updates[0][0].function == update.function

    def _find(
        self, kind: str, cells: Cells, limit: int, conflicts: Callable[[RecordedAccess], bool]
    ) -> Conflict | None:
        """Searches the first `limit` links of each chain, or with -1 all of them."""
        (select, index), row = cells, self._rows[kind]
        heads = select(row)[index]
        for head in _distinct(heads):
            link, left = head, limit
            while link and left:
                (earlier, link), left = self._links[link], left - 1
                if conflicts(earlier):
                    cell = select(np.arange(len(row)))[index][heads == head].min()
                    return Conflict(earlier, self._start + int(cell) * self._cell)
        return None

    def _record(self, access: RecordedAccess, cells: Cells) -> None:
        select, index = cells
        if access.kind not in self._rows:
            self._rows[access.kind] = np.zeros(-(-self._size // self._cell), self._dtype)
        row = select(self._rows[access.kind])
        # An update that observes the earlier ones at its address follows them, and so subsumes them.
        earlier = [0] if access.kind == WRITE or access.observes else sorted(_distinct(row[index]))
        links = [self._link(access, link) for link in earlier]
        if len(self._links) > 256**self._dtype.itemsize:
            self._dtype = np.dtype(np.uint32)
            self._copy_rows(1)
            row = select(self._rows[access.kind])
        row[index] = links[0] if len(links) == 1 else np.take(links, np.searchsorted(earlier, row[index]))

    def _link(self, access: RecordedAccess, link: int) -> int:
        if link:
            last, before = self._links[link]
            if last.author is access.author and last.site is access.site and not access.by_tma:
                link = before  # A loop's latest iteration subsumes its earlier ones.
        self._links.append((access, link))
        return len(self._links) - 1

    def _cells(self, place: Place, address: int) -> Cells:
        if isinstance(place, Units):
            offsets = place.addresses - self._start
            self._split(place.width, address - self._start)
            cells = offsets // self._cell
            if place.width > self._cell:
                cells = (cells[:, None] + np.arange(place.width // self._cell)).ravel()
            return np.asarray, cells
        lowest, length, counts, pitches = _runs(place.shape, place.strides, place.itemsize)
        offset = address + lowest - self._start
        if not counts:
            # The last cell may be cut short, so that a ragged last tile splits no others.
            self._split(offset, 0 if offset and offset + length == self._size else length)
            return np.asarray, slice(offset // self._cell, -(-(offset + length) // self._cell))
        self._split(offset, length, *pitches)
        cell = self._cell

        def select(row: np.ndarray) -> np.ndarray:
            size = row.itemsize
            strides = (*[pitch // cell * size for pitch in pitches], size)
            return np.ndarray((*counts, length // cell), row.dtype, row, offset // cell * size, strides)

        return select, ...

    def _split(self, *multiples: int) -> None:
        """Make the size of a cell divide each of `multiples`."""
        if (cell := gcd(self._cell, *multiples)) != self._cell:
            self._copy_rows(self._cell // cell)
            self._cell = cell

    def _copy_rows(self, parts: int) -> None:
        """Only touched cells are copied, so the pages of the rest are never committed."""
        for kind, old in self._rows.items():
            touched, new = np.flatnonzero(old), np.zeros((len(old), parts), self._dtype)
            new[touched] = old[touched, None]
            self._rows[kind] = new.reshape(-1)
