"""Races between the lanes of one warp, which the per-warp vector clocks cannot see.

Lanes are ordered only by the operations that synchronise (`gather`) the warp: `bar.warp.sync`, a barrier, or
a wait. Between two of those, each cell of shared memory remembers one lane that wrote it and one that read
it, and no other lane may conflict with them. Remembering a single reader can miss a race, but never invents
one.
"""

from __future__ import annotations

from itertools import count

import numpy as np

from ...errors import RaceError
from ...hardware.architectures import LANES
from .clocks import WarpClock
from .reports import Site, describe, report
from .shadow import Shadow
from .shared_memory import SharedMemory

# A mark is `interval << 32 | site << 6 | lane`. An interval is one warp's time between two synchronisations.
_INTERVAL_SHIFT = 32
_SITE_SHIFT = 6
_LANE_MASK = (1 << _SITE_SHIFT) - 1
_SEVERAL_LANES = LANES  # Several lanes stored to one cell at once, and each may read its own copy back.
_VERBS = ("write", "read")


class LaneOrder:
    """Tracks the lanes of the warps of one block."""

    def __init__(self, warps: int, shared: SharedMemory) -> None:
        self._shared = shared
        self._shadow = Shadow(shared.size, rows=len(_VERBS))
        self._sites: dict[Site, int] = {}
        self._counter = count(1)
        self._intervals = [next(self._counter) for _ in range(warps)]
        self._used = [[False, False] for _ in range(warps)]  # Whether the interval has any write, any read.

    def gather(self, warp: WarpClock) -> None:
        self._intervals[warp.index] = next(self._counter)
        self._used[warp.index] = [False, False]

    def access(
        self, warp: WarpClock, lanes: np.ndarray, addresses: np.ndarray, width: int, site: Site, write: bool
    ) -> None:
        """Check and record that each of `lanes` touches `width` bytes at its address."""
        cells = self._shadow.cells(addresses, width)
        lanes = lanes.repeat(len(cells) // len(lanes))
        interval, used, row = self._intervals[warp.index], self._used[warp.index], 0 if write else 1
        for earlier in (0, 1) if write else (0,):
            if used[earlier]:
                self._check(warp, lanes, cells, site, earlier, _VERBS[row])
        used[row] = True
        base = interval << _INTERVAL_SHIFT | self._sites.setdefault(site, len(self._sites)) << _SITE_SHIFT
        table, marks = self._shadow.table[row], lanes + base
        table[cells] = marks
        if write:
            table[cells[table.take(cells) != marks]] = base + _SEVERAL_LANES

    def _check(
        self, warp: WarpClock, lanes: np.ndarray, cells: np.ndarray, site: Site, row: int, verb: str
    ) -> None:
        marks = self._shadow.table[row].take(cells)
        recent = marks >> _INTERVAL_SHIFT == self._intervals[warp.index]
        if not np.count_nonzero(recent):
            return
        others = marks & _LANE_MASK
        clash = recent & (others != lanes) & (others != _SEVERAL_LANES)
        if clash.any():
            at = clash.argmax()
            earlier = list(self._sites)[int(marks[at]) % (1 << _INTERVAL_SHIFT) >> _SITE_SHIFT]
            place = self._shared.name(int(cells[at]) * self._shadow.cell_bytes)
            raise RaceError(
                report(
                    f"race between lanes on {place}",
                    f"{_VERBS[row]} in lane {others[at]}: {describe(warp, earlier)}",
                    f"{verb} in lane {lanes[at]}, with no order after that: {describe(warp, site)}",
                    fix="put `warp.sync warp` (bar.warp.sync in PTX) or a barrier between the two",
                )
            )
