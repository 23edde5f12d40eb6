"""The tilings that use no tensor cores, and the choice among them. `plain_cost` prices each."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, log2, prod

from ....hardware.architectures import Architecture
from ...tile.block_shape import BLOCK_ELEMENTS, SHORTEST_SHARED_AXIS
from ..algebra.nodes import Axis, Fold, Reduce, Scan
from ..algebra.rewrite import find
from ..fusion.rules import missing, outermost_reductions
from ..plan import Kernel, Tiling
from .plain_bound import LowerBound
from .plain_cost import Tiles, TileSizes, round_down, seconds, tiles_of
from .workload import AxisInfo, Sample, Workload, axes_by_contiguity

MAX_RANK = 4  # Of a tile.
SHORT_AXIS = 8  # A tile may take all of such an axis before any of a longer one.
TIE_SECONDS = 0.06e-6  # What each doubling of the number of tiles counts against a tiling.
LOOK_BACK_BYTES = 2**14  # Of a tile.
LOOK_BACK_SLOWDOWN = 1.25  # Blocks hold their tiles while they wait. Measured on an H200.
LOOK_BACK_SECONDS = 4e-6  # The table of totals is cleared first, and the first blocks wait twice.
TILE_ELEMENTS = (256, 512, 1024, 2048, 4096, 8192, BLOCK_ELEMENTS)
FIRST_AXIS_ELEMENTS = (8, 32, 64, 128, 256, 1024, BLOCK_ELEMENTS)


def _grown(
    loops: Sequence[AxisInfo],
    tiles: Tiles,
    start: Sequence[int],
    order: Sequence[int],
    budget: int,
    first: int,
) -> tuple[int, ...]:
    """Give each axis in turn all that the largest tile has room for. Axis 0 gets at most `first`."""
    sizes, names = list(start), {x.name for x, size in zip(loops, start) if size > 1}
    for axis in order:
        extent, _, name, fixed, tiled, _ = loops[axis]
        if sizes[axis] > 1 or not tiled or (len(names) + (name not in names) > MAX_RANK):
            continue
        taken = 1
        for tile in tiles:
            if axis in tile and (elements := prod(map(sizes.__getitem__, tile))) > taken:
                taken = elements
        room = budget // taken if axis else min(budget // taken, first)
        if room > 1:
            covering = extent if fixed else 1 << (extent - 1).bit_length()
            sizes[axis] = covering if covering <= room else round_down(room)
            if sizes[axis] > 1:
                names.add(name)
    return tuple(sizes)


@lru_cache(maxsize=1024)
def _all_grown(
    loops: tuple[AxisInfo, ...], tiles: Tiles, start: tuple[int, ...], widest: int, *orders: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """The sizes for each budget. Many of the kernels that a search compares have the same."""
    extent = loops[0].extent
    covering = extent if loops[0].fixed else 1 << (extent - 1).bit_length()
    found = (
        _grown(loops, tiles, start, order, budget * 4 // widest, first)
        for budget in TILE_ELEMENTS
        for first in sorted({min(x, budget, covering) for x in FIRST_AXIS_ELEMENTS})
        for order in orders
    )
    return list(dict.fromkeys(found))


def _whole_rows(work: Workload, target: Architecture) -> list[int] | None:
    """Sizes with which one tile covers every serial axis, so that several passes share one read."""
    sizes = [x.extent if x.role == "serial" and x.tiled else 1 for x in work.loops]
    largest = max(prod([sizes[x] for x in tile]) for tile in tiles_of(work))
    widest = max(4, *(access.size for access in work.accesses))
    one_row = largest == sizes[0] >= SHORTEST_SHARED_AXIS and work.loops[0].fixed
    scans = any(x.is_scan for x in work.reductions)
    room = BLOCK_ELEMENTS * (target.max_cluster if one_row and not scans else 1)
    rank = len({x.name for x, size in zip(work.loops, sizes) if size > 1})
    return sizes if largest > 1 and largest * widest <= 4 * room and rank <= MAX_RANK else None


def choices(work: Workload, target: Architecture) -> list[TileSizes]:
    """The tilings worth considering."""
    if not work.loops:
        return [TileSizes((), True)]
    axes, least = range(len(work.loops)), [x.extent if x.whole else 1 for x in work.loops]
    irregular = {axis for access in work.accesses for axis in access.axes[len(access.strides) :]}
    others = list(axes[1:])
    orders = dict.fromkeys(
        (*axes[:1], *order)
        for order in (
            others,
            sorted(others, key=lambda axis: work.loops[axis].role == "serial"),
            sorted(others, key=lambda axis: work.loops[axis].role != "serial"),
            sorted(others, key=lambda axis: work.loops[axis].extent > SHORT_AXIS),
            [axis for axis in others if axis not in irregular],
        )
    )
    starts = [(least, False)]
    if rows := _whole_rows(work, target):
        guessed = any(not x.fixed and x.role == "serial" for x in work.loops)
        starts += [(rows, guessed)] * (not guessed or any(x.passes > 1 for x in work.accesses))

    found, widest = list[TileSizes](), max(4, *(access.size for access in work.accesses))
    either = [(axis, x) for axis, x in enumerate(work.loops) if x.role == "either"]
    for start, whole in starts:
        for sizes in _all_grown(work.loops, tiles_of(work), tuple(start), widest, *orders):
            found.append(TileSizes(sizes, True, whole))
            if either and any(x.extent > sizes[axis] or not x.fixed for axis, x in either):
                found.append(TileSizes(sizes, False, whole))
    return list(dict.fromkeys(found))


@lru_cache(maxsize=4096)
def best(work: Workload, target: Architecture, guesses: bool = True) -> tuple[TileSizes, float]:
    """A tiling and its time. Without `guesses`, the tiling is right for any `?` extents.

    The model cannot tell apart the tilings of a tiny kernel, so there it takes few blocks and few steps.
    """

    bound, extents, ranked = LowerBound(work, target), [x.extent for x in work.loops], []
    for number, choice in enumerate(x for x in choices(work, target) if guesses or not x.whole):
        steps = [-(-extent // size) for extent, size in zip(extents, choice.sizes)]
        tie = TIE_SECONDS * log2(prod(steps))
        ranked.append((bound.seconds(choice, steps) + tie, number, tie, choice))
    found = inf, inf, ranked[0][-1], inf
    for least, number, tie, choice in sorted(ranked):
        if least > found[0]:
            break
        found = min(found, ((time := seconds(work, choice, target)) + tie, number, choice, time))
    return found[2:]


def tiling_of(kernel: Kernel, axes: list[Axis], work: Workload, choice: TileSizes) -> Tiling:
    roles = {axis: loop.role for axis, loop in zip(axes, work.loops)}
    looping = ("serial", "either") if choice.loops_over_either else ("serial",)
    serial = [axis for axis in kernel.axes if roles[axis] in looping]
    # A reduction is computed ahead of the loops along which it stays the same, so those go inside.
    lacking = [axis for node in outermost_reductions(kernel) for axis in missing(kernel, node)]
    serial.sort(key=lacking.count)
    sizes = {axis: size for axis, size in zip(axes, choice.sizes) if size > 1}
    names = list(dict.fromkeys(axis.name for axis in sizes))
    whole = {split.axis for split in kernel.splits if sizes.get(split.axis, 1) == split.length}
    whole |= {axis for axis, loop in zip(axes, work.loops) if loop.whole}
    if choice.whole:
        whole |= {
            x
            for node in find(Reduce, kernel.values)
            for x in node.bound
            if not work.loops[axes.index(x)].fixed
        }
    positions = {name: position for position, name in enumerate(reversed(names))}
    return Tiling(len(names), [x for x in kernel.axes if x not in serial], serial, sizes, positions, whole)


def seconds_of(kernel: Kernel, tiling: Tiling, sample: Sample, target: Architecture) -> float:
    """The time of a tiling that is given."""
    axes, work = sample.workload(kernel)
    loops = list(zip(axes, work.loops))
    choice = TileSizes(
        tuple(map(tiling.size, axes)),
        not any(loop.role == "either" and axis in tiling.grid for axis, loop in loops),
        any(not loop.fixed and axis in tiling.whole for axis, loop in loops),
    )
    if not tiling.looks_back:
        return seconds(work, choice, target)
    parallel = work._replace(loops=tuple(loop._replace(role="parallel") for loop in work.loops))
    return seconds(parallel, choice, target) * LOOK_BACK_SLOWDOWN + LOOK_BACK_SECONDS


def looking_back(kernel: Kernel, sample: Sample) -> Tiling | None:
    """For one scan along the contiguous axis: a tile to a block, in a single pass."""
    scans = find(Scan, kernel.values)
    if len(scans) != 1 or kernel.splits or any(find(kind, kernel.values) for kind in (Reduce, Fold)):
        return None
    (scan,), axis = scans, axes_by_contiguity(kernel, sample)[0]
    length = LOOK_BACK_BYTES // scan.dtype.bytes
    if not scan.detail or scan.axis is not axis or scan.dtype.bytes < 4 or sample(axis.extent) <= length:
        return None
    grid = [*(x for x in kernel.axes if x is not axis), axis]
    return Tiling(1, grid, [], {axis: length}, {axis.name: 0}, looks_back=True)
