"""The happens-before order between blocks, for accesses to global memory.

A *party* is a unit that has its own vector clocks: a cluster, or at the `tile` level one work tile. An
*actor* is the part of a party that makes an access: some warps, or the whole work tile.

Whenever a party releases, it saves a copy of the releasing clock under a number that is unique in the launch.
*Knowledge* is a set of such numbers, held as the bits of an integer. A releasing atomic leaves its actor's
knowledge at its address, and an acquire picks up the knowledge that lies there. An access therefore happens
before another party's actor if that actor knows of a release that covers it. This order is transitive.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, Protocol, SupportsInt, TypeAlias

from .clocks import Clock, Event, WarpClock
from .reports import Site, name_warps

Knowledge: TypeAlias = int

READ, WRITE, POLL, UPDATE = "read", "write", "atomic read", "atomic"
"""The kinds of access. An update is an atomic that writes, or a store with `combine`."""


class Party:
    """The releases and acquires of one party. `numbers` supplies the release numbers of the whole launch."""

    def __init__(self, numbers: Iterator[int], fenced: int = 0) -> None:
        self.numbers = numbers
        self.fenced = fenced
        """The offset from a warp's clock entry to the entry that a global proxy fence sets."""
        self._releases: list[tuple[int, Clock | Sequence[int]]] = []
        # For each timeline, its total knowledge after each tick that acquired.
        self._acquires: dict[int, list[tuple[int, Knowledge]]] = {}

    def release(self, clock: Clock | Sequence[int]) -> Knowledge:
        number = next(self.numbers)
        self._releases.append((number, clock))
        return 1 << number

    def has_released(self, timeline: int, tick: int, knowledge: Knowledge) -> bool:
        """Whether `knowledge` holds a release of this party that covers the event."""
        return any(clock[timeline] >= tick and knowledge >> n & 1 for n, clock in reversed(self._releases))

    def acquire(self, event: Event, knowledge: Knowledge) -> None:
        acquires = self._acquires.setdefault(event.timeline, [(0, 0)])
        tick, known = acquires[-1]
        if (knowledge := knowledge | known) != known:
            acquires[len(acquires) - (tick == event.tick) :] = [(event.tick, knowledge)]

    def knowledge(self, clock: Clock, fenced: bool = False) -> Knowledge:
        """The knowledge of the acquires that `clock` covers, or with `fenced` of those before a fence."""
        known = 0
        for timeline, acquires in self._acquires.items():
            tick = clock[timeline + fenced * self.fenced]
            known |= acquires[bisect_right(acquires, tick, key=itemgetter(0)) - 1][1]
        return known


class Author(NamedTuple):
    """What the history remembers of an actor. It must not keep a block's memory alive."""

    party: Party
    block: int
    role: str = ""
    warps: tuple[int, ...] = ()
    as_one: bool = False
    """Whether it is a whole `async` role, in which the warp that accesses each element is unknown."""
    point: Sequence[SupportsInt] = ()

    def __str__(self) -> str:
        if self.warps:
            return name_warps(self.warps, self.role, self.block)
        return f"block {self.block}, the work tile at {[int(x) for x in self.point]}"


@dataclass(slots=True)
class RecordedAccess:
    kind: str
    site: Site
    author: Author
    events: Sequence[Event]
    function: str = ""
    """How an update combines, by the name that `tile.atomic` gives it."""
    observes: bool = False
    """Whether an update's old value is used."""
    number: int | None = None
    """The release number of a relaxed atomic, which covers only the atomic itself."""

    def is_in(self, knowledge: Knowledge) -> bool:
        return self.number is not None and bool(knowledge >> self.number & 1)

    @property
    def by_tma(self) -> bool:
        return self.events[0].async_proxy

    def __str__(self) -> str:
        return f"{self.site.what} at {self.site.where}, by {self.author}"


class Actor(Protocol):
    author: Author

    def now(self) -> Sequence[Event]: ...

    def knows(self, earlier: RecordedAccess, fenced: bool = False) -> bool:
        """Whether `earlier` happens before this point and, with `fenced`, is also visible to TMA."""
        ...

    def release(self) -> Knowledge: ...

    def acquire(self, knowledge: Knowledge) -> None: ...


class WorkTile:
    """A block of the `tile` level: one sequential program, and so a party with a single timeline."""

    def __init__(self, numbers: Iterator[int], block: int, point: Sequence[SupportsInt]) -> None:
        self.author = Author(Party(numbers), block, point=point)
        self._now = (Event(0, 1),)
        self._knowledge = 0

    def now(self) -> Sequence[Event]:
        return self._now

    def knows(self, earlier: RecordedAccess, fenced: bool = False) -> bool:
        party = earlier.author.party
        if party is self.author.party or earlier.is_in(self._knowledge):
            return True
        return party.has_released(0, earlier.events[0].tick, self._knowledge)

    def release(self) -> Knowledge:
        tick = self._now[0].tick
        self._now = (Event(0, tick + 1),)
        return self._knowledge | self.author.party.release((tick,))

    def acquire(self, knowledge: Knowledge) -> None:
        self._knowledge |= knowledge


class Warps:
    """Some warps of one block that act together. An access counts for each, and must be ordered for each."""

    def __init__(self, party: Party, warps: Sequence[WarpClock], as_one: bool = False) -> None:
        first, indices = warps[0], tuple(warp.index for warp in warps)
        self.warps = warps
        self.author = Author(party, first.block, first.role, indices, as_one)

    def now(self) -> Sequence[Event]:
        return [warp.now() for warp in self.warps]

    def knows(self, earlier: RecordedAccess, fenced: bool = False) -> bool:
        return all(self._knows(warp.clock, earlier, x, fenced) for warp in self.warps for x in earlier.events)

    def _knows(self, clock: Clock, earlier: RecordedAccess, event: Event, fenced: bool) -> bool:
        mine, theirs = self.author.party, earlier.author.party
        timeline = event.timeline + fenced * theirs.fenced
        if theirs is mine and clock[timeline] >= event.tick:
            return True
        if theirs.has_released(timeline, event.tick, mine.knowledge(clock)):
            return True
        knowledge = mine.knowledge(clock, fenced)  # The fence may also follow the acquire.
        return earlier.is_in(knowledge) or (
            fenced and theirs.has_released(event.timeline, event.tick, knowledge)
        )

    def release(self) -> Knowledge:
        party, clock = self.author.party, self.warps[0].clock.copy()
        for warp in self.warps:
            warp.release(clock)
        return party.knowledge(clock) | party.release(clock)

    def acquire(self, knowledge: Knowledge) -> None:
        for warp in self.warps:
            self.author.party.acquire(warp.now(), knowledge)
