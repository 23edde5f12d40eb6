"""Which earlier work tiles each work tile must wait for, and the counters on which it does so.

A work tile depends on those of earlier stages whose footprints overlap its own, unless both only read. Any
that another of them already follows is dropped. The set that is left has one counter, which each of its
members signals. So a work tile waits once, and all the work tiles that need the same set share a counter.

A set of work tiles is an integer with one bit for each.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from .footprints import StageFootprint
from .stages import Stage

# If one work tile would signal more counters than this for a single stage, that stage gets just one counter.
MAX_FAN_OUT = 16


def as_set(numbers: np.ndarray) -> int:
    flags = np.zeros(numbers.max(initial=0) + 1, bool)
    flags[numbers] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def members_of(tiles: int) -> np.ndarray:
    data = np.frombuffer(tiles.to_bytes(-(-tiles.bit_length() // 8), "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little"))


class Counter(NamedTuple):
    signallers: np.ndarray
    finished: int
    """All the work tiles that have finished once each of the signallers has."""


class Order:
    """Counter 0 has no signallers, and serves the work tiles that need not wait."""

    def __init__(self, work_tiles: int) -> None:
        self.counters = [Counter(np.zeros(0, int), 0)]
        self.waits = np.zeros(work_tiles, int)
        """The counter that each work tile waits on."""
        self._numbers = {0: 0}

    def _finished_before(self, tiles: np.ndarray) -> list[int]:
        return [self.counters[number].finished for number in np.unique(self.waits[tiles])]

    def before_all(self, tiles: int) -> int:
        """The work tiles that are sure to have finished before any of these starts."""
        return reduce(and_, self._finished_before(members_of(tiles)))

    def _essential(self, needed: np.ndarray) -> int:
        return as_set(needed) & ~reduce(or_, self._finished_before(needed), 0)

    def _counter_for(self, tiles: int) -> int:
        if tiles not in self._numbers:
            self._numbers[tiles], members = len(self.counters), members_of(tiles)
            self.counters.append(Counter(members, reduce(or_, self._finished_before(members), tiles)))
        return self._numbers[tiles]

    def add(self, stage: Stage, earlier: np.ndarray, conflicts: np.ndarray) -> None:
        """`conflicts` says whether each of the stage's work tiles depends on each of the `earlier` ones."""
        rows = {row.tobytes(): row for row in conflicts}
        needs = {key: self._essential(earlier[row]) for key, row in rows.items()}
        signals = np.concatenate([members_of(tiles) for tiles in set(needs.values())])
        if np.bincount(signals).max(initial=0) > MAX_FAN_OUT:
            needs = dict.fromkeys(needs, self._essential(np.unique(signals)))
        counters = {key: self._counter_for(tiles) for key, tiles in needs.items()}
        self.waits[stage.work_tiles] = [counters[row.tobytes()] for row in conflicts]

    def signals(self) -> list[list[int]]:
        """The counters that each work tile signals."""
        found: list[list[int]] = [[] for _ in self.waits]
        for number, counter in enumerate(self.counters):
            for work_tile in counter.signallers.tolist():
                found[work_tile].append(number)
        return found


def order_work_tiles(stages: Sequence[Stage]) -> Order:
    order = Order(sum(len(stage.work_tiles) for stage in stages))
    history = defaultdict[SSAValue, list[tuple[Stage, StageFootprint]]](list)
    for stage in stages:
        conflicts: dict[Stage, np.ndarray] = {}
        for own in stage.footprints:
            for other, theirs in history[own.root]:
                if own.writes or theirs.writes:
                    conflicts[other] = own.overlaps(theirs) | conflicts.get(other, False)
        if conflicts:
            earlier = np.concatenate([other.work_tiles for other in conflicts])
            order.add(stage, earlier, np.concatenate(list(conflicts.values()), axis=1))
        for own in stage.footprints:
            history[own.root].append((stage, own))
    return order
