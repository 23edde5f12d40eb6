"""Rules for reductions and scans within a warp."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from ...dialects import tile
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...dialects.tile.functions import identity
from ...hardware.dtypes import DTYPES
from ...hardware.layout import Digit, Point, offsets, renaming
from ..emitter import Word
from ..numbers.conversions import convert
from ..numbers.elements import Element, constant, is_narrow
from ..numbers.functions import FunctionEmitter
from .compute import shuffle
from .walk import KernelWalk, Rules

_CHAINS = 4  # Independent partial reductions per thread: enough to hide the latency of an addition.

Item: TypeAlias = Sequence[Element]
"""The elements at one position of the tiles that are combined together."""
_Fold: TypeAlias = tile.ReduceOp | tile.ScanOp | tile.ReduceWithOp | tile.ScanWithOp


class _Combiner:
    """Emits the instructions that combine the items of one reduction or scan.

    A named function has an identity, `neutral`, and combines narrow floats in f32.
    """

    def __init__(self, walk: KernelWalk, op: _Fold) -> None:
        self.walk, self.op, self.axis = walk, op, op.axis.data
        self.sources, self.holding = [walk.tile(x) for x in op.sources], walk.holding(op.sources[0])
        self.dtypes, self.neutral = [source.dtype for source in self.sources], None
        self.reverse = isinstance(op, tile.ScanWithOp) and op.reverse is not None
        if not isinstance(op, tile.FoldWithOp):
            (dtype,) = self.dtypes = [DTYPES["f32"] if is_narrow(x) else x for x in self.dtypes]
            self.neutral = [constant(walk.emit, identity(op.function.data, dtype), dtype)]

    def combine(self, first: Item, second: Item) -> Item:
        walk, op = self.walk, self.op
        if not isinstance(op, tile.FoldWithOp):
            return [FunctionEmitter(walk.emit, op.function.data, self.dtypes[0])(*first, *second)]
        *ops, terminator = op.body.block.ops
        for argument, x in zip(
            op.body.block.args, (*first, *second, *(walk.tile(x)[0] for x in op.parameters))
        ):
            walk.define(argument, [x])
        walk.lower(ops)
        walk.emit.location = op.location
        return [walk.tile(x)[0] for x in terminator.operands]

    def select(self, condition: Word, first: Item, second: Item) -> Item:
        selects = (FunctionEmitter(self.walk.emit, "select", dtype) for dtype in self.dtypes)
        return [select(condition, a, b) for select, a, b in zip(selects, first, second)]

    def shuffle(self, item: Item, distance: int) -> Item:
        return [shuffle(self.walk, x, dtype, distance) for x, dtype in zip(item, self.dtypes)]

    def comes_later(self, distance: int) -> Word:
        """Whether this lane's items follow those of the lane at `distance`."""
        return (self.walk.threads.lane & distance).compare("eq" if self.reverse else "ne", 0)

    def with_other_lane(self, own: Item, other: Item, distance: int) -> Item:
        """Combine two lanes' items in their order. Both lanes get the same bits."""
        if self.neutral is not None:
            return self.combine(own, other)
        later = self.comes_later(distance)
        return self.combine(self.select(later, other, own), self.select(later, own, other))

    def item(self, index: int) -> Item:
        """The sources' elements, in the dtypes in which they are combined."""
        return [convert(self.walk.emit, x[index], x.dtype, to) for x, to in zip(self.sources, self.dtypes)]

    def narrowed(self, item: Item, position: int = 0) -> Element:
        return convert(self.walk.emit, item[position], self.dtypes[position], self.sources[position].dtype)

    def lines(self) -> dict[Point, list[int]]:
        """This thread's elements, grouped by their other coordinates, in the order in which they combine."""
        lines, axis = dict[Point, list[int]](), self.axis
        for index, point in sorted(enumerate(self.holding.points), key=lambda pair: pair[1][axis]):
            lines.setdefault((*point[:axis], 0, *point[axis + 1 :]), []).append(index)
        return {point: line[::-1] for point, line in lines.items()} if self.reverse else lines

    def digits(self) -> list[Digit]:
        """The register digits and the lane bits along the axis, finest first."""
        layout = self.holding.layout
        digits = (digit for digit in (*layout.reg, *layout.lane_bits()) if digit.axis == self.axis)
        return sorted(digits, key=lambda digit: digit.stride)

    def lane_distance(self, digit: Digit) -> int | None:
        bits = self.holding.layout.lane_bits()
        return 1 << bits.index(digit) if digit in bits else None

    def require_within_warps(self, unpadded: bool) -> None:
        layout, axis = self.holding.layout, self.axis
        wanted = layout if isinstance(self.op, tile.SCANS) else layout.reduced(axis)
        padding = unpadded and axis in self.holding.padded
        if layout.warp_stride(axis) or padding or any(tile.layout_of(x) != wanted for x in self.op.results):
            complaint = "runs across warps or over padding, or changes layout; run tile-stage-exchanges first"
            raise refuse(self.op, f"{self.op.name} {complaint}")


class _AnyOrder(_Combiner):
    """A reduction with a named function. `kept` is the digit of the axis that stays unreduced."""

    neutral: Item

    def within_thread(self, kept: Digit, points: Sequence[Point]) -> list[Item]:
        """Reduce this thread's elements to one for each of the result's `points`."""
        holding, axis = self.holding, self.axis
        chains: dict[Point, list[Item]] = {point: [] for point in points}
        width = max(1, _CHAINS // len(chains))
        for index, point in enumerate(holding.points):
            if (real := holding.real(index)) == 0:
                continue
            element = self.select(real, self.item(index), self.neutral)
            group = point[axis] // kept.stride % kept.extent if kept in holding.layout.reg else 0
            chain = chains[(*point[:axis], group, *point[axis + 1 :])]
            chain.append(self.combine(chain.pop(0), element) if len(chain) == width else element)
        for chain in chains.values():
            while len(chain) > 1:
                chain.append(self.combine(chain.pop(0), chain.pop(0)))
        return [chain[0] if chain else self.neutral for chain in chains.values()]

    def across_lanes(self, kept: Digit, totals: list[Item]) -> list[Item]:
        """Combine the threads' totals with a butterfly shuffle for each lane bit along the axis."""
        for i, bit in enumerate(self.holding.layout.lane_bits()):
            if bit.axis == self.axis and not kept.stride <= bit.stride < kept.stride * kept.extent:
                totals = [self.combine(x, self.shuffle(x, 1 << i)) for x in totals]
        return totals


def lower_reduce(walk: KernelWalk, op: tile.ReduceOp) -> None:
    reduction, axis, shape = _AnyOrder(walk, op), op.axis.data, tile.shape_of(op.result.type)
    kept, layout = Digit(number_or(op.groups, 1), axis, number_or(op.every, 1)), reduction.holding.layout
    reduced = layout.reduced(axis, kept)
    order = renaming(reduced, tile.layout_of(op.result), shape, shape)
    crosses_warps = any(digit.axis == axis and digit != kept for digit in layout.warp)
    if order is None or reduced.covers(axis) != kept.extent or crosses_warps:
        raise refuse(
            op, "tile.reduce runs across warps or changes layout; keep the warps' digit with `groups`"
        )

    totals = reduction.across_lanes(kept, reduction.within_thread(kept, offsets(reduced.reg, len(shape))))
    results = [reduction.neutral if place is None else totals[place] for place in order]
    walk.define(op.result, [reduction.narrowed(total) for total in results])


def lower_reduce_with(walk: KernelWalk, op: tile.ReduceWithOp) -> None:
    """Combine neighbours, one digit of the axis after another."""
    combiner = _Combiner(walk, op)
    combiner.require_within_warps(unpadded=True)
    totals: dict[Point, Item] = {}
    for point, line in combiner.lines().items():
        items = list(map(combiner.item, line))
        for digit in combiner.digits():
            if distance := combiner.lane_distance(digit):
                items = [combiner.with_other_lane(x, combiner.shuffle(x, distance), distance) for x in items]
            else:
                items = [reduce(combiner.combine, run) for run in _runs_of(items, digit.extent)]
        (totals[point],) = items
    points = walk.holding(op.results[0]).points
    for position, result in enumerate(op.results):
        walk.define(result, [totals[point][position] for point in points])


def _runs_of(items: list[Item], length: int) -> list[list[Item]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


class _Prefix(NamedTuple):
    """All that precedes a segment, combined. In the lanes where it is not `present`, nothing does."""

    item: Item = ()
    present: Word = 0


class _Scan(_Combiner):
    """A scan as an up-sweep of totals through the axis's digits, and a down-sweep of prefixes.

    Padding follows the real elements, so it never affects them.
    """

    def after(self, prefix: _Prefix, item: Item) -> Item:
        return (
            item
            if prefix.present == 0
            else self.select(prefix.present, self.combine(prefix.item, item), item)
        )

    def runs(
        self, items: list[Item], length: int, coarser: Sequence[Digit]
    ) -> list[tuple[_Prefix, list[Item]]]:
        """For each run of `length` items, its exclusive prefix and the inclusive scan within it."""
        runs = [list(accumulate(run, self.combine)) for run in _runs_of(items, length)]
        return list(zip(self._prefixes([run[-1] for run in runs], coarser), runs))

    def _prefixes(self, totals: list[Item], digits: Sequence[Digit]) -> list[_Prefix]:
        """The exclusive prefix of each of this thread's segments of the axis, given their totals."""
        if not digits:
            return [_Prefix()]
        digit, *coarser = digits
        if distance := self.lane_distance(digit):
            return self._across_lanes(totals, distance, coarser)
        found: list[_Prefix] = []
        for prefix, run in self.runs(totals, digit.extent, coarser):
            found += [prefix, *(_Prefix(self.after(prefix, x), 1) for x in run[:-1])]
        return found

    def _across_lanes(self, totals: list[Item], distance: int, coarser: Sequence[Digit]) -> list[_Prefix]:
        """The prefixes where the next digit is a lane bit. The later lane adds the earlier lane's total."""
        later, others = self.comes_later(distance), [self.shuffle(total, distance) for total in totals]
        both = [self.with_other_lane(total, other, distance) for total, other in zip(totals, others)]
        found: list[_Prefix] = []
        for prefix, other in zip(self._prefixes(both, coarser), others):
            if prefix.present == 0 and self.neutral is None:
                found.append(_Prefix(other, later))
                continue
            item = self.select(later, self.after(prefix, other), prefix.item or self.neutral or ())
            found.append(_Prefix(item, 1 if self.neutral else self.walk.emit.either(later, prefix.present)))
        return found


def lower_scan(walk: KernelWalk, op: tile.ScanOp | tile.ScanWithOp) -> None:
    scan = _Scan(walk, op)
    scan.require_within_warps(unpadded=scan.reverse)
    length = scan.holding.layout.run(scan.axis)
    coarser = [digit for digit in scan.digits() if digit.stride >= length]
    parts: dict[int, tuple[_Prefix, Item]] = {}
    for line in scan.lines().values():
        runs = scan.runs(list(map(scan.item, line)), length, coarser)
        parts.update(zip(line, ((prefix, x) for prefix, run in runs for x in run)))
    finished: Callable[[int], Item] = cache(lambda index: scan.after(*parts[index]))
    for position, result in enumerate(op.results):
        walk.defer(
            result, partial(lambda position, index: scan.narrowed(finished(index), position), position)
        )


RULES: Rules = {
    tile.ReduceOp: lower_reduce,
    tile.ReduceWithOp: lower_reduce_with,
    **dict.fromkeys(tile.SCANS, lower_scan),
}
