"""Schedules for `?` extents: a few that between them suit every size, and the test that picks each.

The kernel is scheduled for a spread of sizes. The schedule that does best overall runs by default. Another
is put before it, for the sizes at which it is much quicker, and so on while that still saves enough.
If the extents have likely values, the best schedule for those is the default, and only larger ones are tried.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import inf, isqrt, log
from typing import NamedTuple

from ....hardware.architectures import Architecture
from ..algebra import nodes
from ..algebra.build import all_of, negation
from ..algebra.integers import at_least_zero
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import TRUE, Axis, Node, Reduce, Scan, Symbol, known
from ..algebra.rewrite import find
from ..plan import Kernel, Part, Tiling, Variants, launches_in
from . import patches, plain
from .search import Search
from .steps import Schedule, Timed
from .workload import Sample, traffic

LENGTHS = (16, 256, 2048, 16384, 2**20)
"""Of rows: the axes that are reduced, or else the contiguous one."""
COUNTS = (1, 64, 4096, 2**18)
"""Of those rows."""
MAX_SAMPLE_BYTES = 2**31
GROWTHS = ((1, 1), (1, 32), (16, 1))
"""The lengths and counts to try, as multiples of the likely ones. Smaller kernels are quick in any case."""
MAX_GROWN_BYTES = 2**28
MAX_VARIANTS = 5  # Each adds to the time that compiling takes.
CLEAR_WIN = 1.2  # The speed-up at one sample that counts as a win.
LEAST_GAIN = log(2.5)  # Of a variant, as the logarithm of its speed-ups multiplied over all the samples.


class Point(NamedTuple):
    sample: Sample
    measures: tuple[int, int]
    """The length of a row and the number of rows."""


def _sides(kernel: Kernel) -> tuple[list[Axis], list[Axis]]:
    reductions = find(Reduce, kernel.values)
    along = [*(reductions[-1].bound if reductions else ()), *(x.axis for x in find(Scan, kernel.values))]
    others = [x for x in kernel.axes if x not in along and (not reductions or x in reductions[-1].axes)]
    return (along, others) if along else (others[-1:], others[:-1])


def _are_likely(sides: tuple[list[Axis], list[Axis]]) -> bool:
    return all(x.detail.likely for x in find(Symbol, [axis.extent for side in sides for axis in side]))


def _points(kernel: Kernel, sides: tuple[list[Axis], list[Axis]]) -> list[Point]:
    """The `?` extents of each side share its size, or its growth, evenly."""
    first, second = (find(Symbol, [axis.extent for axis in side]) for side in sides)
    groups, are_likely = (first, [symbol for symbol in second if symbol not in first]), _are_likely(sides)
    points: dict[tuple[int, int], Point] = {}
    for sizes in GROWTHS if are_likely else product(LENGTHS, COUNTS):
        shares = {x: size ** (1 / len(own)) for own, size in zip(groups, sizes) for x in own}
        sample = Sample(
            {x: round(share * (x.detail.likely if are_likely else 1)) for x, share in shares.items()}
        )
        measures = sample.points(sides[0]), sample.points(sides[1])
        if traffic(kernel, sample) <= (MAX_GROWN_BYTES if are_likely and points else MAX_SAMPLE_BYTES):
            points.setdefault(measures, Point(sample, measures))
    return list(points.values())


def _parts(schedule: Schedule) -> list[Part]:
    return [part for launch in launches_in(x.step for x in schedule.steps) for part in launch.parts]


def _seconds(schedule: Schedule, sample: Sample, target: Architecture) -> float:
    def seconds(kernel: Kernel, tiling: Tiling) -> float:
        price = patches.seconds if tiling.patch else plain.seconds_of
        return inf if tiling.matmuls else price(kernel, tiling, sample, target)

    return sum(seconds(*part) for part in _parts(schedule))


def _fits(schedule: Schedule) -> Node:
    """The condition that one tile covers each `?` axis that the schedule takes to be whole."""
    return all_of(
        at_least_zero(axis.extent * -1 + tiling.size(axis))
        for kernel, tiling in _parts(schedule)
        for axis in nodes.in_order(tiling.whole - {split.axis for split in kernel.splits})
    )


def _box(points: Sequence[Point], wins: Sequence[Point]) -> list[tuple[float, float]]:
    """The least range of each measure that has the wins in it, widened halfway to the next sample."""
    ranges: list[tuple[float, float]] = []
    for side in range(2):
        low, high = (pick(x.measures[side] for x in wins) for pick in (min, max))
        below = max((x.measures[side] for x in points if x.measures[side] < low), default=None)
        above = min((x.measures[side] for x in points if x.measures[side] > high), default=None)
        ranges.append((0 if below is None else below + 1, inf if above is None else isqrt(high * above)))
    return ranges


def for_any_size(kernel: Kernel, search: Search, searcher: Callable[[Sample], Search]) -> Schedule:
    """`search` is for typical extents, and `searcher` makes one for others."""
    unknown = any(known(axis.extent) is None for side in _sides(kernel) for axis in side)
    if not unknown or matmuls_in(kernel.values):
        return _unconditional(kernel, search)
    return search.for_all_sizes.schedule(kernel, lambda: _with_variants(kernel, search, searcher))


def _with_variants(kernel: Kernel, search: Search, searcher: Callable[[Sample], Search]) -> Schedule:
    points = _points(kernel, sides := _sides(kernel))
    schedules, are_likely = [_unconditional(kernel, search)], _are_likely(sides)
    if len(points) < 2 and (not points or not are_likely or search.best(kernel) is schedules[0]):
        return schedules[0]
    for point in points:
        found = (search if are_likely and point is points[0] else searcher(point.sample)).best(kernel)
        if all(_parts(found) != _parts(other) for other in schedules):
            schedules.append(found)
    times = [[_seconds(x, point.sample, search.target) for point in points] for x in schedules]
    general = (k for k, schedule in enumerate(schedules) if _fits(schedule) is TRUE)
    default = 0 if are_likely else min(general, key=lambda k: sum(map(log, times[k])))
    cases, current = [(TRUE, schedules[default])], times[default]
    if are_likely and (best := search.best(kernel)) is not schedules[0]:
        cases = [(negation(_fits(best)), schedules[0]), (TRUE, best)]
        current = [own if own < inf else other for own, other in zip(times[1], current)]
    while len(cases) < MAX_VARIANTS:
        rules = [rule for own in times if (rule := _rule(points, current, own))]
        gain, box, own, new = max(rules, key=lambda rule: rule[0], default=(0, [], [], []))
        if gain < LEAST_GAIN:
            break
        measures = [nodes.product(axis.extent for axis in side) for side in sides]
        tests = [at_least_zero(x - int(low)) for x, (low, _) in zip(measures, box)]
        tests += [at_least_zero(x * -1 + int(high)) for x, (_, high) in zip(measures, box) if high < inf]
        schedule = schedules[times.index(own)]
        cases, current = [(all_of([_fits(schedule), *tests]), schedule), *cases], new
    if len(cases) == 1:
        return schedules[default]
    variants = Variants(tuple((test, tuple(x.step for x in own.steps)) for test, own in cases))
    return Schedule((Timed(variants, schedules[0].seconds),))


def _rule(
    points: Sequence[Point], current: list[float], own: list[float]
) -> tuple[float, list[tuple[float, float]], list[float], list[float]] | None:
    """The gain from running a schedule where it is clearly quicker, that box, its times and the new ones."""
    if not (wins := [point for point, old, new in zip(points, current, own) if new * CLEAR_WIN < old]):
        return None
    box = _box(points, wins)
    inside = [all(low <= x <= high for x, (low, high) in zip(point.measures, box)) for point in points]
    new = [b if chosen and b < inf else a for a, b, chosen in zip(current, own, inside)]
    return sum(log(a / b) for a, b in zip(current, new)), box, own, new


def _unconditional(kernel: Kernel, search: Search) -> Schedule:
    best = search.best(kernel)
    return best if _fits(best) is TRUE else search.cautious().best(kernel)
