"""Rules for reductions and scans within a warp. Narrow floats are combined in f32."""

from collections.abc import Sequence
from itertools import accumulate

from ...dialects import tile
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...dialects.tile.functions import identity
from ...hardware.dtypes import DTYPES
from ...hardware.layout import Digit, Point, offsets, renaming
from ..numbers.conversions import convert
from ..numbers.elements import Element, constant, is_narrow
from ..numbers.functions import FunctionEmitter
from .compute import shuffle
from .walk import KernelWalk, Rules

_CHAINS = 4  # Independent partial reductions per thread: enough to hide the latency of an addition.


class _Combiner:
    """Emits the instructions that combine the elements of one reduction or scan."""

    def __init__(self, walk: KernelWalk, op: tile.ReduceOp | tile.ScanOp) -> None:
        self.walk, self.source, self.axis = walk, walk.tile(op.source), op.axis.data
        self.holding = walk.holding(op.source)
        self.dtype = dtype = DTYPES["f32"] if is_narrow(self.source.dtype) else self.source.dtype
        self.combine = FunctionEmitter(walk.emit, op.function.data, dtype)
        self.select = FunctionEmitter(walk.emit, "select", dtype)
        self.neutral = constant(walk.emit, identity(op.function.data, dtype.kind, dtype.bytes), dtype)

    def widened(self, index: int) -> Element:
        """An element of the source, in the dtype in which elements are combined."""
        return convert(self.walk.emit, self.source[index], self.source.dtype, self.dtype)

    def narrowed(self, element: Element) -> Element:
        return convert(self.walk.emit, element, self.dtype, self.source.dtype)


class _ReductionLowering(_Combiner):
    """In both steps, `kept` is the digit of the axis that stays unreduced."""

    def within_thread(self, kept: Digit, points: Sequence[Point]) -> list[Element]:
        """Reduce this thread's elements to one for each of the result's `points`."""
        holding, axis = self.holding, self.axis
        chains: dict[Point, list[Element]] = {point: [] for point in points}
        width = max(1, _CHAINS // len(chains))
        for index, point in enumerate(holding.points):
            if (real := holding.real(index)) == 0:
                continue
            element = self.select(real, self.widened(index), self.neutral)
            group = point[axis] // kept.stride % kept.extent if kept in holding.layout.reg else 0
            chain = chains[(*point[:axis], group, *point[axis + 1 :])]
            chain.append(self.combine(chain.pop(0), element) if len(chain) == width else element)
        for chain in chains.values():
            while len(chain) > 1:
                chain.append(self.combine(chain.pop(0), chain.pop(0)))
        return [chain[0] if chain else self.neutral for chain in chains.values()]

    def across_lanes(self, kept: Digit, totals: list[Element]) -> list[Element]:
        """Combine the threads' totals with a butterfly shuffle for each lane bit along the axis."""
        for i, bit in enumerate(self.holding.layout.lane_bits()):
            if bit.axis == self.axis and not kept.stride <= bit.stride < kept.stride * kept.extent:
                totals = [self.combine(x, shuffle(self.walk, x, self.dtype, 1 << i)) for x in totals]
        return totals


def lower_reduce(walk: KernelWalk, op: tile.ReduceOp) -> None:
    reduction, axis, shape = _ReductionLowering(walk, op), op.axis.data, tile.shape_of(op.result.type)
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


class _ScanLowering(_Combiner):
    """A scan as an up-sweep of totals through the axis's digits, and a down-sweep of prefixes.

    A prefix is None when nothing precedes it. Padding follows the real elements, so it never affects them.
    """

    def after(self, prefix: Element | None, element: Element) -> Element:
        return element if prefix is None else self.combine(prefix, element)

    def runs(
        self, elements: list[Element], length: int, coarser: Sequence[Digit]
    ) -> list[tuple[Element | None, list[Element]]]:
        """For each run of `length` elements, its exclusive prefix and the inclusive scan within it."""
        starts = range(0, len(elements), length)
        runs = [list(accumulate(elements[i : i + length], self.combine)) for i in starts]
        return list(zip(self._prefixes([run[-1] for run in runs], coarser), runs))

    def _prefixes(self, totals: list[Element], digits: Sequence[Digit]) -> list[Element | None]:
        """The exclusive prefix of each of this thread's segments of the axis, given their totals."""
        if not digits:
            return [None]
        digit, *coarser = digits
        if digit in (lane_bits := self.holding.layout.lane_bits()):
            return self._across_lanes(totals, 1 << lane_bits.index(digit), coarser)
        found: list[Element | None] = []
        for prefix, run in self.runs(totals, digit.extent, coarser):
            found += [prefix, *(self.after(prefix, x) for x in run[:-1])]
        return found

    def _across_lanes(
        self, totals: list[Element], distance: int, coarser: Sequence[Digit]
    ) -> list[Element | None]:
        """The prefixes where the next digit is a lane bit. The upper lane adds the lower lane's total."""
        upper = (self.walk.threads.lane & distance).compare("ne", 0)
        others = [shuffle(self.walk, total, self.dtype, distance) for total in totals]
        prefixes = self._prefixes(list(map(self.combine, totals, others)), coarser)
        return [
            self.select(upper, self.after(prefix, other), self.neutral if prefix is None else prefix)
            for prefix, other in zip(prefixes, others)
        ]


def lower_scan(walk: KernelWalk, op: tile.ScanOp) -> None:
    scan, axis = _ScanLowering(walk, op), op.axis.data
    layout = scan.holding.layout
    if layout.warp_stride(axis) or op.result.type != op.source.type:
        raise refuse(op, "tile.scan runs across warps or changes layout; run tile-stage-exchanges first")

    length = layout.run(axis)
    digits = [d for d in (*layout.reg, *layout.lane_bits()) if d.axis == axis and d.stride >= length]
    digits.sort(key=lambda digit: digit.stride)
    lines: dict[Point, list[int]] = {}
    for index, point in sorted(enumerate(scan.holding.points), key=lambda pair: pair[1][axis]):
        lines.setdefault((*point[:axis], *point[axis + 1 :]), []).append(index)
    parts: dict[int, tuple[Element | None, Element]] = {}
    for line in lines.values():
        runs = scan.runs([scan.widened(index) for index in line], length, digits)
        parts.update(zip(line, ((prefix, x) for prefix, run in runs for x in run)))
    walk.defer(op.result, lambda index: scan.narrowed(scan.after(*parts[index])))


RULES: Rules = {tile.ReduceOp: lower_reduce, tile.ScanOp: lower_scan}
