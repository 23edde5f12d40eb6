"""Register layouts, which say which thread holds which element of a tile.

Each hardware index (register, lane, warp) is read as a mixed-radix number, least significant digit first. A
digit either steps along one axis of the tile, written `extent:axis*stride`, or is replicated, written
`extent:all`. This is the layout of a 128x176 wgmma accumulator:

    reg = [2:d1*1, 2:d0*8, 22:d1*8], lane = [4:d1*2, 8:d0*1], warp = [8:d0*16]

Lane 6 has the digits (2, 1), so it starts at column 2*2 of row 1. Its register 3 has the digits (1, 1, 0),
which add one column and eight rows, so it holds element (9, 5). Extents need not be powers of two. A layout
may cover more than its tile. The excess is padding, whose registers hold undefined values.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, wraps
from math import prod
from typing import Any, NamedTuple, TypeVar, cast

from .architectures import LANES, VECTOR_BYTES

Point = tuple[int, ...]

_SHORT_ROW_BYTES = 30
_LEAST_EXCHANGED, _MOST_EXCHANGED = 12, 2**13  # Elements: along each side of a tile, and in all of it.


FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def _remembered(function: FunctionT) -> FunctionT:
    """Cache a function whose arguments may be lists. A model's kernels use the same few layouts."""
    cached = lru_cache(4096)(function)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return cached(*[tuple(x) if type(x) is list else x for x in arguments])

    return cast(FunctionT, call)


class Digit(NamedTuple):
    extent: int
    axis: int | None = None
    """None for a replicated digit, all of whose values hold the same elements."""
    stride: int = 0

    def __str__(self) -> str:
        return f"{self.extent}:all" if self.axis is None else f"{self.extent}:d{self.axis}*{self.stride}"


Digits = tuple[Digit, ...]


def _merged(digits: Iterable[Digit]) -> Digits:
    """The canonical form, in which digits of extent 1 are dropped and contiguous neighbours are merged."""
    result: list[Digit] = []
    for digit in digits:
        if digit.extent == 1:
            continue
        last = result[-1] if result else None
        if last and last.axis == digit.axis and last.stride * last.extent == digit.stride:
            result[-1] = last._replace(extent=last.extent * digit.extent)
        else:
            result.append(digit)
    return tuple(result)


@_remembered
def offsets(digits: Digits, rank: int) -> tuple[Point, ...]:
    """For each value of one hardware index, the offset that it adds to an element's coordinates."""
    points: list[Point] = [(0,) * rank]
    for extent, axis, stride in digits:
        points = [
            tuple(x + value * stride * (i == axis) for i, x in enumerate(point))
            for value in range(extent)
            for point in points
        ]
    return tuple(points)


@dataclass(frozen=True, init=False)
class Layout:
    """Register r of lane l of warp w holds the element `offsets(reg)[r] + offsets(lane)[l] +
    offsets(warp)[w]`.

    Warps are numbered within their role, the group of warps that runs one branch of a specialised kernel.
    """

    reg: Digits
    lane: Digits
    warp: Digits

    def __init__(self, reg: Iterable[Digit], lane: Iterable[Digit], warp: Iterable[Digit]) -> None:
        # A thread gains nothing from holding an element twice.
        object.__setattr__(self, "reg", _merged(digit for digit in reg if digit.axis is not None))
        object.__setattr__(self, "lane", _merged(lane))
        object.__setattr__(self, "warp", _merged(warp))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.dimensions)

    def __str__(self) -> str:
        parts = zip(("reg", "lane", "warp"), self.dimensions)
        return ", ".join(f"{name} = [{', '.join(map(str, digits))}]" for name, digits in parts)

    @property
    def dimensions(self) -> tuple[Digits, Digits, Digits]:
        return self.reg, self.lane, self.warp

    @cached_property
    def elements(self) -> int:
        """How many elements each thread holds."""
        return prod(digit.extent for digit in self.reg)

    @cached_property
    def warps(self) -> int:
        return prod(digit.extent for digit in self.warp)

    def along(self, axis: int) -> list[Digit]:
        """The digits that step along `axis`, in order of increasing stride."""
        digits = (digit for digits in self.dimensions for digit in digits if digit.axis == axis)
        return sorted(digits, key=lambda digit: digit.stride)

    @_remembered
    def covers(self, axis: int) -> int:
        return prod(digit.extent for digit in self.along(axis))

    def run(self, axis: int) -> int:
        """How many consecutive elements along `axis` one thread holds."""
        return next((d.extent for d in self.reg if d.axis == axis and d.stride == 1), 1)

    def warp_stride(self, axis: int) -> int | None:
        """How many consecutive elements along `axis` lie in one warp, or None if all of them do."""
        return min((digit.stride for digit in self.warp if digit.axis == axis), default=None)

    def lane_bits(self) -> list[Digit]:
        """The lane digits split into one digit per bit, starting with the lowest bit of the lane number."""
        return [
            Digit(2, axis, stride << bit)
            for extent, axis, stride in self.lane
            for bit in range(extent.bit_length() - 1)
        ]

    @_remembered
    def flaw(self, shape: Sequence[int]) -> str | None:
        """The reason why this layout cannot hold a tile of `shape`, or None if it can."""
        for digit in (*self.reg, *self.lane, *self.warp):
            if digit.extent < 1 or not (digit.axis is None or 0 <= digit.axis < len(shape)):
                return f"digit {digit} needs a positive extent and an axis below {len(shape)}"
        if (lanes := prod(digit.extent for digit in self.lane)) != LANES:
            return f"its lane digits count {lanes} lanes, and a warp has {LANES}"
        for axis, extent in enumerate(shape):
            covered = 1
            for digit in self.along(axis):
                if digit.stride != covered:
                    return f"digit {digit} leaves a gap or overlaps another; its stride should be {covered}"
                covered *= digit.extent
            if covered < extent:
                return f"it covers {covered} of the {extent} elements along axis {axis}"
        return None

    @_remembered
    def renumbered(self, axes: Sequence[int | None]) -> "Layout":
        """Rename axis i to `axes[i]`. The digits of an axis that maps to None become replicated."""

        def renumber(digit: Digit) -> Digit:
            axis = None if digit.axis is None else axes[digit.axis]
            return Digit(digit.extent) if axis is None else digit._replace(axis=axis)

        return Layout(*(map(renumber, digits) for digits in self.dimensions))

    def transposed(self, order: Sequence[int]) -> "Layout":
        """The layout of the tile whose axis i is this one's axis `order[i]`."""
        return self.renumbered([order.index(axis) for axis in range(len(order))])

    @_remembered
    def reduced(self, axis: int, keep: Digit | None = None) -> "Layout":
        """The layout after a reduction over `axis`. If given, the digit `keep` is left unreduced."""

        def fold(digit: Digit) -> Digit:
            if digit.axis != axis:
                return digit
            return digit._replace(stride=1) if digit == keep else Digit(digit.extent)

        return Layout(*(map(fold, digits) for digits in self.dimensions))

    def within(self, warps: int) -> "Layout | None":
        """The layout of the first `warps` warps, or None unless the others only repeat what those hold."""
        if self.warps == warps:
            return self
        *rest, last = self.warp or [Digit(1)]
        if last.axis is not None or last.extent * warps % self.warps:
            return None
        return Layout(self.reg, self.lane, [*rest, Digit(last.extent * warps // self.warps)])

    def warps_outermost(self, axis: int) -> "Layout":
        """The same digits, with new strides that give each warp one contiguous range of `axis`."""
        moved: dict[Digit, Digit] = {}
        for digit in sorted(self.along(axis), key=lambda digit: digit in self.warp):
            moved[digit] = digit._replace(stride=prod(finer.extent for finer in moved))
        return Layout(*([moved.get(digit, digit) for digit in digits] for digits in self.dimensions))

    @_remembered
    def resized(self, shape: Sequence[int]) -> "Layout":
        """This layout with only as many registers as `shape` needs. Axes of extent 1 are replicated."""
        layout = self.renumbered([None if extent == 1 else axis for axis, extent in enumerate(shape)])
        reg = list(layout.reg)
        for axis, extent in enumerate(shape):
            covered = layout.covers(axis)
            for digit in reversed(layout.along(axis)):
                if digit not in reg:
                    break
                needed = -(-extent // digit.stride)
                reg[reg.index(digit)] = digit._replace(extent=needed)
                covered = needed * digit.stride
                if needed > 1:
                    break
            reg.append(Digit(-(-extent // covered), axis, covered))
        return Layout(reg, layout.lane, layout.warp)

    @_remembered
    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Layout | None":
        """The layout in which a row-major reshape leaves each element in its register, if there is one."""
        old_axes, new_axes = ([i for i, extent in enumerate(shape) if extent > 1] for shape in (old, new))
        if [old[i] for i in old_axes] == [new[i] for i in new_axes]:
            if any(self.covers(axis) > 1 for axis in range(len(old)) if axis not in old_axes):
                return None
            renamed = dict(zip(old_axes, new_axes))
            return self.renumbered([renamed.get(axis) for axis in range(len(old))])
        if any(self.covers(axis) != extent for axis, extent in enumerate(old)):
            return None
        dimensions: list[list[Digit]] = [[], [], []]
        for pieces, digits in zip(dimensions, self.dimensions):
            for digit in digits:
                if digit.axis is None:
                    pieces.append(digit)
                elif split := _split(digit.extent, digit.stride * prod(old[digit.axis + 1 :]), new):
                    pieces.extend(split)
                else:
                    return None
        layout = Layout(*dimensions)
        return None if layout.flaw(new) else layout


def _split(extent: int, flat_stride: int, shape: Sequence[int]) -> list[Digit] | None:
    """Split a digit of the flattened tile at the boundaries between the axes of `shape`."""
    pieces: list[Digit] = []
    for axis in reversed(range(len(shape))):
        unit = prod(shape[axis + 1 :])
        border = unit * shape[axis]
        if extent == 1 or flat_stride >= border:
            continue
        taken = min(extent, border // flat_stride)
        if flat_stride % unit or border % flat_stride or extent % taken:
            return None
        pieces.append(Digit(taken, axis, flat_stride // unit))
        extent, flat_stride = extent // taken, flat_stride * taken
    return pieces


@_remembered
def renaming(
    source: Layout, result: Layout, source_shape: Point, result_shape: Point, at: Point | None = None
) -> tuple[int | None, ...] | None:
    """For each register of `result`, the register of `source` that holds its element in every thread.

    Element x of the result is element `x + at` of the source. A source axis of extent 1 is broadcast, unless
    `at` is given. A register maps to None when its element lies outside the source or the result. The
    function returns None when some element would have to come from another thread.
    """
    rank = len(source_shape)
    kept = [axis if extent > 1 or at else None for axis, extent in enumerate(source_shape)]
    seen = result.renumbered(kept)
    if (source.lane, source.warp) != (seen.lane, seen.warp):
        return None
    held = {point: register for register, point in enumerate(offsets(source.reg, rank))}
    reach = [
        sum((d.extent - 1) * d.stride for d in (*seen.lane, *seen.warp) if d.axis == i) for i in range(rank)
    ]
    registers: list[int | None] = []
    for point in offsets(result.reg, rank):
        wanted = tuple(0 if k is None else x + shift for k, x, shift in zip(kept, point, at or (0,) * rank))
        padding = any(x >= extent for x, extent in zip(point, result_shape))
        outside = any(x + far < 0 or x >= extent for x, far, extent in zip(wanted, reach, source_shape))
        if not (padding or outside or wanted in held):
            return None
        registers.append(None if padding or outside else held[wanted])
    return tuple(registers)


@_remembered
def replicated(shape: Sequence[int], warps: int) -> Layout:
    """The layout in which every thread holds the whole tile."""
    reg = [Digit(shape[axis], axis, 1) for axis in reversed(range(len(shape)))]
    return Layout(reg, [Digit(LANES)], [Digit(warps)])


def blocked(shape: Sequence[int], warps: int, minor: int, run: int, folded: Collection[int] = ()) -> Layout:
    """A layout for coalesced access: consecutive lanes hold consecutive runs of `run` elements along `minor`.

    Warps are spread over the other axes first, so that a reduction along `minor` stays within a warp when it
    can. They are spread last over the `folded` axes, which are scanned or reduced.
    """
    others = [axis for axis in reversed(range(len(shape))) if axis != minor]
    covered = [run if axis == minor else 1 for axis in range(len(shape))]

    def distribute(factors: Iterable[int], axes: Sequence[int]) -> list[Digit]:
        digits: list[Digit] = []
        for factor in factors:
            axis = next((axis for axis in axes if covered[axis] < shape[axis]), None)
            digits.append(Digit(factor) if axis is None else Digit(factor, axis, covered[axis]))
            if axis is not None:
                covered[axis] *= factor
        return digits

    lane = distribute(_prime_factors(LANES), [minor, *others])
    warp = distribute(_prime_factors(warps), sorted([*others, minor], key=lambda axis: axis in folded))
    repeats = [Digit(-(-shape[axis] // covered[axis]), axis, covered[axis]) for axis in (minor, *others)]
    return Layout([Digit(run, minor, 1), *repeats], lane, warp)


def is_short_row(length: int, run: int, share: int, size: int) -> bool:
    """Whether one thread should load all of a row that it reduces, if it holds `share` elements of the tile.

    Its loads of `run` elements of `size` bytes are then far from its neighbours', which costs L1 more, but
    threads need exchange nothing.
    """
    return length <= min(share, _SHORT_ROW_BYTES // max(size, 2) * run) and length % run == 0 and run < 4


def is_exchanged(vector: int, stored: int, loaded: int, elements: int) -> bool:
    """Whether a transposition should pass through shared memory, if its stores move `vector` bytes each.

    `stored` and `loaded` are the tile's extents along the axes that are contiguous in the two arrays.
    """
    return vector < VECTOR_BYTES and min(stored, loaded) >= _LEAST_EXCHANGED and elements <= _MOST_EXCHANGED


def patched(shape: Sequence[int], warps: int, runs: dict[int, int]) -> Layout:
    """A layout in which each thread holds a 2-D patch, with `runs[axis]` consecutive elements on each axis.

    A thread can transpose its patch without communication, and needs few operands for an outer product.
    """
    coarse = [-(-extent // runs.get(axis, 1)) for axis, extent in enumerate(shape)]
    first, second = runs
    covered = [1] * len(shape)

    def distribute(factors: Iterable[int]) -> list[Digit]:
        digits: list[Digit] = []
        for factor in factors:
            free = [axis for axis in (first, second, *range(len(shape))) if covered[axis] < coarse[axis]]
            axis = min(free, key=lambda axis: (axis not in runs, covered[axis]), default=None)
            digits.append(
                Digit(factor) if axis is None else Digit(factor, axis, covered[axis] * runs.get(axis, 1))
            )
            if axis is not None:
                covered[axis] *= factor
        return sorted(digits, key=lambda digit: digit.axis != first)

    lane, warp = distribute(_prime_factors(LANES)), distribute(_prime_factors(warps))
    repeats = [Digit(-(-coarse[a] // covered[a]), a, covered[a] * runs.get(a, 1)) for a in range(len(shape))]
    return Layout([*(Digit(run, axis, 1) for axis, run in runs.items()), *repeats], lane, warp)


def _prime_factors(number: int) -> list[int]:
    factor = next((k for k in range(2, number + 1) if number % k == 0), None)
    return [] if factor is None else [factor, *_prime_factors(number // factor)]
