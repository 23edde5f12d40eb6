"""The race check on global memory, which the blocks of one launch share at every level.

Two accesses to a byte conflict unless both only read or both are atomic. Of two conflicting accesses, one
must happen before the other. Atomics of one block also conflict if they do not commute. Only the arrays that
the kernel writes are tracked. `actors` defines happens-before, and `history` stores the earlier accesses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from ...errors import RaceError
from .actors import POLL, READ, UPDATE, WRITE, Actor, Knowledge, RecordedAccess
from .clocks import Event
from .history import History, Place, Units
from .regions import AddressSpace, Region, address_of
from .reports import Site, report
from .scheduler import PartyRun, run_parties

_WRITES = (WRITE, UPDATE)
# An atomic on more addresses synchronises with its whole region, which can hide a race but not invent one.
MANY_ADDRESSES = 64


@dataclass
class _Pool:
    """The knowledge released in a region: at any address, and by atomics that count for every address."""

    anywhere: Knowledge = 0
    everywhere: Knowledge = 0


class _Counter:
    """The signals to one address. A signal is an atomic add whose result is unused."""

    def __init__(self) -> None:
        self._signals: list[tuple[int, Knowledge]] = []
        self._total: Knowledge = 0

    def add(self, amount: int, released: Knowledge) -> None:
        self._signals.append((amount, released))
        self._total |= released

    def known(self, surplus: int) -> Knowledge:
        """The knowledge that a wait acquires when the counter exceeds its count by `surplus`.

        Such a wait would also have passed without some of the signals. So it acquires only what it would have
        acquired both without the earliest ones and without the latest ones.
        """
        if not surplus:
            return self._total
        return _all_but(self._signals, surplus) & _all_but(reversed(self._signals), surplus)


class GlobalMemory:
    """`arrays` are all the arrays that the kernel may access, and `written` those that it may write.

    Unless the kernel `acquires` somewhere, callers need not report its releases.
    """

    def __init__(
        self, arrays: Iterable[np.ndarray] = (), written: Iterable[np.ndarray] = (), acquires: bool = False
    ) -> None:
        self.acquires = acquires
        self.space = AddressSpace(arrays)
        self.numbers = count()
        """The source of release numbers."""
        ids = set(map(id, written))
        self._histories: dict[Region, History] = {}
        self._read_only: set[int] = set()
        for region in self.space.regions:
            if ids.isdisjoint(map(id, region.arrays)):
                self._read_only.update(map(id, region.arrays))
            else:
                self._histories[region] = History(region)
        self._left: dict[int, Knowledge] = {}  # What atomics have released at each address.
        self._counters: defaultdict[int, _Counter] = defaultdict(_Counter)  # The same for signals.
        self._pools: defaultdict[Region | None, _Pool] = defaultdict(_Pool)
        self._system: GlobalMemory | None = None
        self.run_parties: Callable[[Iterator[PartyRun], bool], None] = run_parties

    def of_one_gpu(self, run_parties: Callable[[Iterator[PartyRun], bool], None]) -> GlobalMemory:
        """The same memory, for one of several GPUs. Only at system scope does it see the others' releases."""
        own = copy(self)
        own._left, own._counters, own._pools = {}, defaultdict(_Counter), defaultdict(_Pool)
        own._system, own.run_parties = self, run_parties
        return own

    def follows(self, view: np.ndarray) -> bool:
        """Whether accesses to a view may need checking. It is quick, and passes some that `note` ignores."""
        return bool(self._histories) and id(view) not in self._read_only

    def note(
        self,
        actor: Actor,
        kind: str,
        site: Site,
        place: Place,
        events: Sequence[Event] = (),
        function: str = "",
        observes: bool = False,
    ) -> RecordedAccess | None:
        """Check and record an access to all of an array, or to some units, within one region.

        `events` identify the asynchronous operation that makes the access; without any, the actor makes it.
        """
        if isinstance(place, Units):
            if not place.addresses.size:
                return None
            address = int(place.addresses[0])
        else:
            address = address_of(place)
        region = self.space.region_at(address)
        if region is None or (history := self._histories.get(region)) is None:
            return None
        access = RecordedAccess(kind, site, actor.author, events or actor.now(), function, observes)
        if conflict := history.add(access, place, address, partial(_conflicts, actor, access)):
            raise _race(actor, conflict.earlier, access, self.space.name(conflict.address))
        return access

    def number(self, relaxed: RecordedAccess) -> Knowledge:
        """Number a relaxed atomic, and return the knowledge of that atomic alone."""
        relaxed.number = next(self.numbers)
        return 1 << relaxed.number

    def meet(
        self, addresses: np.ndarray, released: Knowledge = 0, surplus: int = 0, system: bool = False
    ) -> Knowledge:
        """Return the knowledge that an atomic finds at `addresses`, and add what it has `released` there.

        A wait passes the `surplus` by which the counter exceeds the count that it waits for.
        """
        if system and self._system:
            return self._system.meet(addresses, released, surplus) | self.meet(addresses, released, surplus)
        pool = self._pools[self.space.region_at(int(addresses[0]))]
        found, everything = pool.everywhere, pool.anywhere
        pool.anywhere |= released
        if len(addresses) > MANY_ADDRESSES:
            pool.everywhere |= released
            return everything
        for address in addresses.tolist():
            left, counter = self._left.get(address, 0), self._counters.get(address)
            found |= left | counter.known(surplus) if counter else left
            if released:
                self._left[address] = left | released
        return found

    def signal(self, address: int, amount: int, released: Knowledge, system: bool = False) -> None:
        """Like `meet`, for an atomic add to a counter whose old value is unused."""
        if system and self._system:
            self._system.signal(address, amount, released)
        self._pools[self.space.region_at(address)].anywhere |= released
        self._counters[address].add(amount, released)


def _all_but(signals: Iterable[tuple[int, Knowledge]], surplus: int) -> Knowledge:
    """The knowledge of all signals but the first few, which add up to no more than `surplus`."""
    known = 0
    for amount, knowledge in signals:
        if 0 < amount <= surplus:
            surplus -= amount
        else:
            known |= knowledge
    return known


def _same_role(earlier: RecordedAccess, later: RecordedAccess) -> bool:
    return earlier.author[:3] == later.author[:3]


def _commute(earlier: RecordedAccess, later: RecordedAccess) -> bool:
    """Whether two updates commute. The elements of a single op may be applied in any order."""
    if earlier.function != later.function:
        return False
    if later.function == "cas":  # This is the PTX loop for a float's min or max.
        return True
    in_any_order = later.function != "exchange" and not (earlier.observes or later.observes)
    return in_any_order or earlier.site.source == later.site.source


def _conflicts(actor: Actor, later: RecordedAccess, earlier: RecordedAccess) -> bool:
    if earlier.kind == later.kind == UPDATE:
        if not _same_role(earlier, later) or _commute(earlier, later):
            return False
    elif (
        earlier.author.as_one and (later.author.as_one or earlier.kind == READ) and _same_role(earlier, later)
    ):
        return False  # One thread may make both accesses. The `ptx` level checks whether it does.
    return not actor.knows(earlier, fenced=later.by_tma and not earlier.by_tma and earlier.kind in _WRITES)


def _race(actor: Actor, earlier: RecordedAccess, later: RecordedAccess, place: str) -> RaceError:
    first = f"{earlier.kind}: {earlier}"
    if actor.knows(earlier):
        second = f"{later.kind} by TMA, which may not see that {earlier.kind}: {later}"
        fix = "put fence.proxy.async, for global memory, between the two"
        return RaceError(report(f"missing proxy fence on {place}", first, second, fix=fix))
    headline, apart = f"race on {place}", earlier.author.block != later.author.block
    if apart and earlier.kind == later.kind:
        headline += ": two blocks write it"
        fix = "give each block its own part of the output, or use an atomic"
    elif apart and {earlier.kind, later.kind} == {POLL, WRITE}:
        fix = (
            "write what another block waits for with `signal` or an atomic, and reset it only after the wait"
        )
    elif apart:
        fix = (
            "write to an array that no other block reads, or use atomics for both accesses, "
            "or put a signal after the one and a wait before the other"
        )
    elif earlier.kind == later.kind == UPDATE:
        headline += ": two atomics that do not commute"
        fix = "put a barrier between the two"
    else:
        fix = "put a barrier between the two"
    if apart and later.author.warps:
        fix += "; a release needs a barrier of the block before it, and an acquire needs one after it"
    if earlier.by_tma and earlier.kind in _WRITES:
        fix += "; a TMA store must first be awaited until it has written, not only until it has read"
    second = f"{later.kind}, with nothing to order it after that: {later}"
    return RaceError(report(headline, first, second, fix=fix))
