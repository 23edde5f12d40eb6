"""The time that a tiling takes if it uses no tensor cores.

A kernel takes a launch, and then about the longest of four times that overlap: its bytes over the memory's
bandwidth, each multiprocessor's traffic with L2, its instructions over the rate of issue, and the latency
of each block's dependent steps, wave after wave. The last is what punishes too few loads in flight.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, gcd, inf, log2, prod
from typing import NamedTuple

from ....hardware import cost
from ....hardware.architectures import LANES, VECTOR_BYTES, Architecture
from ....hardware.latencies import CLOCK, QUARTERS, SECTOR_BYTES
from ....hardware.layout import is_exchanged, is_short_row
from ....hardware.occupancy import occupancy
from ...tile.block_shape import BLOCK_ELEMENTS, plain_warps
from .workload import Access, Workload

SMALL_BYTES = 2**22  # A kernel that touches no more than this is likely to find it in L2.
# These three were measured on an H200.
_REFILL_BYTES = 128  # A sector that is written in part is read, merged and written, which takes this long.
_NARROW_BYTES = 0.3  # What an access of less than a vector costs beyond its own bytes.
_SECTOR_WRITES = 1.15  # L2 takes in sectors, however little of each is written, this much faster than memory.


class Constants(NamedTuple):
    """Fitted to timings, on an H100, of about 600 tilings of 40 kernels."""

    overlap: float = 2.3
    """The power of the norm that stands for the longest of several times."""
    launch: float = 0.18e-6
    """What a kernel adds to a chain of them, beyond its blocks."""
    dispatch: float = 0.45e-9
    """The card starts one block in this time."""
    drain: float = 0.27e-6
    """From a block's last instruction to the start of the next in its place."""
    tail: float = 0.53
    """The share of a block's time that the first wave's start and the last one's end add."""
    issue: float = 0.56
    """Cycles for each issue slot. Packed instructions and folded conversions bring it under 1."""
    dependent: float = 1.4
    """Cycles from one of a thread's instructions to the next."""
    setup: float = 36
    """The slots that a thread spends on finding its place."""
    access: float = 4.9
    """The slots of one load or store."""
    gather: float = 4
    """The slots that each element of a gather adds."""
    shuffle: float = 8.2
    """The slots of one step of a reduction across threads."""
    barrier: float = 0.13e-6
    cluster: float = 0.4e-6
    """The seconds that a reduction waits for the other warps, and for the other blocks of a cluster."""
    latency: float = 0.3e-6
    cached: float = 0.06e-6
    """The latency that a load exposes, and the same in a kernel so small that its inputs are in L2."""
    exposed: float = 0.1
    """How much of a block's own traffic and instructions adds to its latency."""
    segment: float = 4.4
    line: float = 113
    """Each contiguous run of a tile costs as much as this many more bytes: in memory, and in L2."""
    hit: float = 40
    """An element that a gather finds in L1 takes as long as this many bytes from L2."""
    intake: float = 1.1
    """The rate at which a multiprocessor's own loads and stores reach L2, against TMA's."""
    registers: float = 19
    """What a thread needs beside its tiles."""
    crowding: float = 0.004
    """The share of time that each warp of a block adds, as large blocks wait longer for their slowest."""


CONSTANTS = Constants()
Tiles = tuple[tuple[int, ...], ...]


class TileSizes(NamedTuple):
    sizes: tuple[int, ...]
    loops_over_either: bool
    whole: bool = False
    """Whether it counts on one tile to cover each `?` axis that a reduction runs over."""


def round_down(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


@lru_cache(maxsize=64)
def tiles_of(work: Workload) -> Tiles:
    """The sets of axes that some value spans, without those that lie within another."""
    sets = {frozenset(x.axes) for x in (*work.arithmetic, *work.accesses)}
    return tuple(sorted(tuple(sorted(x)) for x in sets if not any(x < other for other in sets)))


def _stretch(access: Access, counts: Sequence[int]) -> tuple[int, int]:
    """Of each stretch of memory in which so many elements skip no sector: the bytes in use, and all."""
    run = used = 1
    for axis, stride in zip(access.axes, access.strides):
        if (stride - run) * access.size >= SECTOR_BYTES:
            break
        if (count := counts[axis]) > 1:
            run += stride * (count - 1)
            used = min(used * count, run)
    return used * access.size, run * access.size


def refilled_bytes(work: Workload) -> float:
    """What memory moves for the sectors that a kernel writes only part of, under any tiling."""
    sectors = 0.0
    for store in (x for x in work.accesses if x.written and x.strides and not x.gathers):
        used, span = _stretch(store, [loop.extent for loop in work.loops])
        ends = 1 + (used > SECTOR_BYTES) / 2 if used % SECTOR_BYTES else 0
        sectors += store.footprint / used * (span / SECTOR_BYTES if used < span else ends)
    is_cached = work.footprint + sectors * SECTOR_BYTES <= cost.CACHED_BYTES
    return 0 if is_cached else sectors * _REFILL_BYTES


class _Tile(NamedTuple):
    """A block's tiles along some axes."""

    held: float
    """The elements that each thread has."""
    filled: float
    """The elements of an average one that are no padding."""
    trips: int
    is_looped: bool


class BlockWork:
    """One block of a tiling: what it loops over, and how its threads share a tile."""

    def __init__(self, work: Workload, choice: TileSizes, target: Architecture) -> None:
        self.work, self.sizes = work, list(choice.sizes)
        serial = [x.role == "serial" or (x.role == "either" and choice.loops_over_either) for x in work.loops]
        steps = [-(-loop.extent // size) for loop, size in zip(work.loops, self.sizes)]
        self.trips = [count if own else 1 for count, own in zip(steps, serial)]
        self.looped = frozenset(
            [
                k
                for k, x in enumerate(work.loops)
                if serial[k] and (steps[k] > 1 or not (x.fixed or choice.whole))
            ]
        )
        self.largest = max(tiles_of(work), key=self.elements)
        self.cluster = 1
        if self.elements(self.largest) > BLOCK_ELEMENTS:
            longest = max(self.largest, key=self.sizes.__getitem__)
            wanted = 1 << (-(-self.elements(self.largest) // BLOCK_ELEMENTS) - 1).bit_length()
            self.cluster = min(wanted, target.max_cluster)
            self.sizes[longest] = -(-self.sizes[longest] // self.cluster)
        self.count = self.cluster * prod(steps) // prod(self.trips)
        self.warps = plain_warps(self.elements(self.largest) // min(self.cluster, 2) or 1)
        self._deal()
        lanes, warps = self.lanes_along, self.warps_along
        self._held = [
            -(-size // (lanes[axis] * warps[axis])) if axis in lanes else int(size == 1)
            for axis, size in enumerate(self.sizes)
        ]
        """A thread's elements along each axis. It is 0 for a tiled axis that threads are not dealt along."""
        self._spanned = [min(x.extent, size) for x, size in zip(work.loops, self.sizes)]
        self._filled = [x.extent / -(-x.extent // size) for x, size in zip(work.loops, self.sizes)]
        self._tiles: dict[tuple[int, ...], _Tile] = {}

    def elements(self, axes: Sequence[int]) -> int:
        return prod(map(self.sizes.__getitem__, axes))

    def tile(self, axes: tuple[int, ...]) -> _Tile:
        if (found := self._tiles.get(axes)) is None:
            held = trips = filled = 1
            for axis in axes:
                held *= self._held[axis]
                trips *= self.trips[axis]
                filled *= self._filled[axis]
            held = held or max(1, self.elements(axes) / (self.warps * LANES))
            found = self._tiles[axes] = _Tile(held, filled, trips, not self.looped.isdisjoint(axes))
        return found

    def _deal(self) -> None:
        """Lanes lie along the contiguous axis first and warps last, as in `hardware.layout.blocked`."""
        axes = [axis for axis in self.largest if self.sizes[axis] > 1]
        self.lanes_along, self.warps_along = dict.fromkeys(axes, 1), dict.fromkeys(axes, 1)
        self.run = 1
        if not axes:
            return
        along_first = [x for x in self.work.accesses if x.axes[:1] == (axes[0],)]
        runs = [x.vector // x.size for x in [x for x in along_first if x.written] or along_first]
        share = self.elements(axes) // (self.warps * LANES)
        left = {axis: float(self.sizes[axis]) for axis in axes}
        self.run = min(max(runs, default=1), round_down(share))
        is_reduced = any(axes[0] in x.bound for x in self.work.reductions)
        is_stored = any(x.written for x in along_first)
        size = min((x.size for x in along_first), default=4)
        taken = is_reduced and not is_stored and is_short_row(self.sizes[axes[0]], self.run, share, size)
        left[axes[0]] /= self.sizes[axes[0]] if taken else self.run
        for along, count, order in (
            (self.lanes_along, LANES, axes),
            (self.warps_along, self.warps, [*axes[1:], axes[0]]),
        ):
            for axis in order:
                along[axis] = min(count, 1 << (ceil(left[axis]) - 1).bit_length())
                count, left[axis] = count // along[axis], left[axis] / along[axis]

    def stretch(self, access: Access) -> tuple[int, int]:
        return _stretch(access, self._spanned)

    def _in_one_store(self, store: Access) -> list[int]:
        """Along each axis, the neighbouring elements that a warp stores by one instruction."""
        minor, sizes = store.axes[0], self.sizes
        run = gcd(store.vector // store.size, sizes[minor])
        others = [x for x in self.work.accesses if x.axes and x.axes[0] != minor and sizes[x.axes[0]] > 1]
        crossing = next((x for x in others if x.strides[:1] == (1,) and {*x.axes} == {*store.axes}), None)
        lanes = [self.lanes_along.get(axis, 1) for axis in range(len(sizes))]
        if crossing:  # As in `hardware.layout.patched`, unless the tile changes threads first.
            other, lanes = crossing.axes[0], [1] * len(sizes)
            across = gcd(crossing.vector // crossing.size, sizes[other])
            is_whole = is_exchanged(store.vector, sizes[minor], sizes[other], self.elements(store.axes))
            lanes[minor] = LANES if is_whole else max(8, LANES // -(-sizes[other] // across))
            lanes[other] = (
                max(LANES // (1 << (sizes[minor] // run - 1).bit_length()), 1) if across == 1 else 1
            )
        lanes[minor] *= run
        return list(map(min, lanes, self._spanned))

    def store_waste(self, store: Access) -> float:
        """The bytes of the sectors that its instructions touch, over those that they write."""
        if not store.strides or store.gathers:
            return 1
        used, span = _stretch(store, self._in_one_store(store))
        return max(span + (SECTOR_BYTES - store.vector) * (store.vector < VECTOR_BYTES), SECTOR_BYTES) / used


class _AccessCost(NamedTuple):
    """What one access adds to a block's totals."""

    slots: float
    moved: float
    """The bytes that it moves to or from L2."""
    in_flight: float
    steps: int
    waste: float
    """The factor by which memory takes longer than its bytes need."""


def _cost_of(access: Access, block: BlockWork) -> _AccessCost:
    axes, strides, size, vector, gathers, indirect, passes, written, *_ = access
    held, filled, rounds, is_looped = block.tile(axes)
    rounds *= passes if is_looped else 1
    along, (length, span) = block.sizes[axes[0]] if axes else 1, block.stretch(access)
    run = min(vector // size, along & -along, held, block.run if axes[:1] == (0,) else held)
    narrow = _NARROW_BYTES / max(vector, 2) * (vector < VECTOR_BYTES and not gathers)
    gathers = gathers or (len(axes) > len(strides) and block.elements(axes[len(strides) :]) > 1)
    moved = filled * size * (max(span, SECTOR_BYTES) + CONSTANTS.line) / length
    if access.row:  # Each row comes from L2 once, and L1 then gives about one element in a cycle.
        rows = block.tile(axes[: len(strides)]).filled
        moved = min(moved, rows * (access.row + CONSTANTS.line) + filled * CONSTANTS.hit)
    waste = 1 + narrow + CONSTANTS.segment / max(length, SECTOR_BYTES)
    return _AccessCost(
        rounds * held * (CONSTANTS.access / run + CONSTANTS.gather * gathers),
        rounds * moved,
        held * max(size / 4, 1 / run) + held / run * 2 * gathers,
        rounds * (1 + indirect),
        max(waste, block.store_waste(access) / _SECTOR_WRITES) if written else waste,
    )


class _Totals:
    """What one block does."""

    def __init__(self, block: BlockWork) -> None:
        self.block, self.slots, self.waits, self.moved = block, CONSTANTS.setup, 0.0, 0.0
        self.steps: dict[frozenset[int], int] = {}
        """The loads that a block waits for one after another, in each of its loops."""
        self.registers, self.in_flight = CONSTANTS.registers, 0.0
        for axes, passes, slots, multiply_adds in block.work.arithmetic:
            held, _, trips, is_looped = block.tile(axes)
            self.slots += (slots + multiply_adds) * held * (trips * passes if is_looped else trips)
        self.costs = {x: _cost_of(x, block) for x in set(block.work.accesses)}
        for access in block.work.accesses:
            slots, moved, in_flight, steps, _ = self.costs[access]
            self.slots, self.moved = self.slots + slots, self.moved + moved
            if not access.written:
                loops = block.looped.intersection(access.axes)
                self.in_flight, self.steps[loops] = (
                    self.in_flight + in_flight,
                    max(self.steps.get(loops, 0), steps),
                )
        self._reductions()

    def _reductions(self) -> None:
        block, kept = self.block, 0.0
        for free, bound, every_step, _ in block.work.reductions:
            terms, results = block.tile(free + bound), block.tile(free)
            lanes = warps = 1
            for axis in bound:
                if axis not in block.lanes_along and block.sizes[axis] > 1:
                    lanes, warps = LANES, block.warps
                    break
                lanes, warps = lanes * block.lanes_along.get(axis, 1), warps * block.warps_along.get(axis, 1)
            rounds, exchanges = (
                (terms if every_step else results).trips,
                log2(lanes) + (warps > 1) * (2 + warps / 2),
            )
            self.slots += rounds * results.held * exchanges * CONSTANTS.shuffle
            self.waits += rounds * ((warps > 1) * CONSTANTS.barrier + (block.cluster > 1) * CONSTANTS.cluster)
            if every_step or block.looped.isdisjoint(bound):
                kept = max(kept, terms.held if any(x.passes > 1 for x in self.costs) else terms.held / 2)
            else:
                kept += terms.held
        self.registers += kept

    def memory_bytes(self, resident: int) -> float:
        """In all. What is read again comes from L2, if that holds all that was touched in between."""
        total, between, block = 0.0, 0.0, self.block
        tiles = [(x, block.tile(x.axes)) for x in block.work.accesses]
        for access, (_, filled, trips, is_looped) in tiles:
            if is_looped and not access.written and (access.passes > 1 or access.repeated):
                between += filled * trips * access.size
        evicted = between * min(block.count, resident) > cost.CACHED_BYTES
        for access, (_, filled, trips, is_looped) in tiles:
            if (moved := access.footprint) > cost.CACHED_BYTES:
                moved = max(block.count * filled * trips * access.size, moved)
            if evicted and is_looped and not access.written:
                moved = (moved + access.repeated) * access.passes
            total += moved * self.costs[access].waste
        return total


def latency_of(work: Workload) -> float:
    return CONSTANTS.latency if work.footprint > SMALL_BYTES else CONSTANTS.cached


def seconds(work: Workload, choice: TileSizes, target: Architecture) -> float:
    if choice.whole and any(
        not x.fixed and x.role == "serial" and x.extent > size for x, size in zip(work.loops, choice.sizes)
    ):
        return inf
    block = BlockWork(work, choice, target)
    totals, most = _Totals(block), target.registers_per_thread(block.warps)
    # ptxas hoists a tile's loads even if it must then spill them.
    spilled = max(totals.registers / most, 1) ** 4 * max((totals.registers + totals.in_flight) / most, 1)
    resident = occupancy(target, block.warps, min(totals.registers + totals.in_flight, most)).blocks
    # Loads that find no free registers wait for earlier ones.
    batches = max(totals.in_flight / max(most - totals.registers, 8), 1)
    waiting = sum(totals.steps.values()) * batches * latency_of(work) + totals.waits
    memory = totals.memory_bytes(resident * target.processors) / cost.rates_of(target).memory
    return total_seconds(
        target, block.count, block.warps, resident, totals.slots, totals.moved, waiting, memory, spilled
    )


def total_seconds(
    target: Architecture,
    blocks: int,
    warps: int,
    resident: float,
    slots: float,
    moved: float,
    waiting: float,
    memory: float,
    spilled: float = 1,
) -> float:
    """`slots` are one thread's, `moved` and `waiting` one block's, and `memory` is the kernel's time."""
    in_turn, moving = (
        -(-blocks // target.processors),
        moved / (cost.rates_of(target).intake * CONSTANTS.intake),
    )
    issuing = warps * slots * spilled * CONSTANTS.issue / (QUARTERS * CLOCK)
    alone = waiting + CONSTANTS.drain
    alone += slots * CONSTANTS.dependent / CLOCK + CONSTANTS.exposed * (moving + issuing)
    waves = max(in_turn / resident, 1)
    times = memory, in_turn * moving, in_turn * issuing, waves * alone, blocks * CONSTANTS.dispatch
    longest = cost.overlapped(times, CONSTANTS.overlap)
    return CONSTANTS.launch + CONSTANTS.tail * alone + longest * (1 + CONSTANTS.crowding * warps)
