"""Bound the elements that each work tile of a kernel may access, by interval arithmetic on its coordinates.

All the work tiles are evaluated at once, as NumPy arrays. A bound is a box in the array that the view looks
into. Whatever is not understood, such as an index that is loaded from memory, may take any value, so a box
can be too large but never too small.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ....dialects import host, tile
from ....dialects.builder import integer_of
from ...analysis.flow import ancestors, ops_of
from ...analysis.memory import GLOBAL_WRITES, roots


class Interval(NamedTuple):
    """Inclusive bounds. Each is a float, or an array with a float for each work tile. True is 1."""

    low: Any
    high: Any


class StageFootprint(NamedTuple):
    """For each work tile and each axis of `root`, the bounds of one op's access. An empty one is infinite."""

    root: SSAValue
    writes: bool
    low: np.ndarray
    high: np.ndarray

    @property
    def touches(self) -> np.ndarray:
        return np.logical_and.reduce(self.low <= self.high, axis=1)

    def over_runs(self, starts: np.ndarray) -> "StageFootprint":
        """The bounds for runs of consecutive work tiles."""
        low, high = np.minimum.reduceat(self.low, starts), np.maximum.reduceat(self.high, starts)
        return self._replace(low=low, high=high)

    def overlaps(self, other: "StageFootprint") -> np.ndarray:
        """Whether each of these work tiles may access an element that each of the other's does."""
        meet = (self.low[:, None] <= other.high) & (other.low <= self.high[:, None])
        return np.logical_and.reduce(meet, axis=2)


ANY = Interval(-inf, inf)
_FAR = 2.0**62  # Past the end of any axis, but finite, so that it overlaps no empty footprint.
_SAME_VALUES = (tile.SplatOp, tile.BroadcastOp, tile.ReshapeOp, tile.TransposeOp, tile.SliceOp)


def _product(a: Interval, b: Interval) -> Interval:
    corners = np.nan_to_num(
        np.broadcast_arrays(*(np.multiply(x, y) for x in a for y in b)), True, 0, inf, -inf
    )
    return Interval(corners.min(axis=0), corners.max(axis=0))


def _quotient(a: Interval, b: Interval) -> Interval:
    """Division of a number that is not negative, for which all the ways to round agree."""
    known = (a.low >= 0) & (b.low == b.high) & (b.low > 0)
    low, high = (np.floor(np.divide(x, b.low)) for x in a)
    return Interval(np.where(known, low, -inf), np.where(known, high, inf))


def _remainder(a: Interval, b: Interval) -> Interval:
    low, high = _quotient(a, b)
    wraps = Interval(np.where(low >= 0, 0, -inf), np.where(low >= 0, b.low - 1, inf))
    return Interval(*(np.where(low == high, x - low * b.low, y) for x, y in zip(a, wraps)))


def _less(a: Interval, b: Interval, by: int) -> Interval:
    return Interval(1.0 * (a.high + by <= b.low), 1.0 * (a.low + by <= b.high))


def _each(function: Callable[..., Any]) -> Callable[[Interval, Interval], Interval]:
    return lambda a, b: Interval(function(a.low, b.low), function(a.high, b.high))


_FUNCTIONS: dict[str | None, Callable[..., Interval]] = {
    "convert": lambda a: a,
    "add": _each(np.add),
    "sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "mul": _product,
    "min": _each(np.minimum),
    "max": _each(np.maximum),
    **dict.fromkeys(("div", "floordiv"), _quotient),
    **dict.fromkeys(("rem", "mod"), _remainder),
}
_COMPARISONS: dict[str | None, Callable[..., Interval]] = {
    "lt": lambda a, b: _less(a, b, 1),
    "le": lambda a, b: _less(a, b, 0),
    "gt": lambda a, b: _less(b, a, 1),
    "ge": lambda a, b: _less(b, a, 0),
}


def _is_wide(value: SSAValue) -> bool:
    dtype = tile.dtype_of(value.type)
    return dtype.kind == "signed" and dtype.bytes >= 4


def _dense_strides(root: SSAValue) -> list[int] | None:
    """The strides of an allocation of a static shape. Those of an argument are not known."""
    shape = tile.ViewType.of(root).shape
    if not isinstance(root.owner, host.AllocOp) or not all(shape):
        return None
    return [prod(extent or 1 for extent in shape[axis + 1 :]) for axis in range(len(shape))]


class _Bounds:
    def __init__(self, grid: tile.GridOp, counts: Sequence[int]) -> None:
        self.grid, self.total = grid, prod(counts)
        positions = np.indices(counts).reshape(len(counts), self.total)
        self.coordinates = [x * float(integer_of(step) or 0) for x, step in zip(positions, grid.steps)]
        self.of = cache(self._of)

    def _of(self, value: SSAValue) -> Interval:
        op, is_bool = value.owner, tile.dtype_of(value.type).kind == "bool"
        unknown = Interval(0.0, 1.0) if is_bool else ANY
        if (known := integer_of(value)) is not None:
            return Interval(float(known), float(known))
        if isinstance(op, Block):
            return self._argument(value, op) or unknown
        if isinstance(op, tile.IotaOp) and _is_wide(value):
            return Interval(0.0, tile.shape_of(value.type)[op.axis.data] - 1.0)
        if isinstance(op, _SAME_VALUES):
            return self.of(op.operands[0])
        if isinstance(op, tile.StrideOp):
            return self._strides(op.view)[op.axis.data]
        if (function := tile.function_of(op)) == "select" and _is_wide(value):
            a, b = map(self.of, op.operands[1:])
            return Interval(np.minimum(a.low, b.low), np.maximum(a.high, b.high))
        rule = (
            _COMPARISONS.get(function) if is_bool else _FUNCTIONS.get(function) if _is_wide(value) else None
        )
        if not (rule and all(map(_is_wide, op.operands))):
            return unknown
        # A result that may overflow may be anything. A float holds integers exactly up to 2**53.
        (low, high), limit = (
            rule(*map(self.of, op.operands)),
            2.0 ** (53 if tile.dtype_of(value.type).bytes > 4 else 31),
        )
        fits = (low >= -limit) & (high < limit)
        return Interval(np.where(fits, low, -inf), np.where(fits, high, inf))

    def _argument(self, value: SSAValue, block: Block) -> Interval | None:
        if (parent := block.parent_op()) is self.grid:
            return Interval(*[self.coordinates[block.args.index(value)]] * 2)
        if not (isinstance(parent, scf.ForOp) and value is block.args[0]):
            return None
        start, last, step = self.of(parent.lb), self.of(parent.ub).high - 1, integer_of(parent.step) or 1
        exact = (start.low == start.high) & np.isfinite(last)
        return Interval(start.low, np.where(exact, last - np.mod(last - start.low, step), last))

    def _strides(self, view: SSAValue) -> list[Interval]:
        if isinstance(op := view.owner, tile.AssumeOp):
            return self._strides(op.view)
        if isinstance(op, tile.ViewOp):
            return list(map(self.of, op.strides))
        dense = _dense_strides(view)
        return [ANY] * tile.ViewType.of(view).rank if dense is None else [Interval(x, x) for x in dense]

    def _may_run(self, op: Operation) -> np.ndarray:
        runs = np.ones(self.total, bool)
        for branch in ancestors(op, self.grid):
            if isinstance(branch, scf.IfOp):
                low, high = self.of(branch.cond)
                runs &= high > 0 if branch.true_region.is_ancestor(op) else low < 1
        return runs

    def _in_view(self, op: tile.WindowOp | tile.IndexedOp) -> list[Interval]:
        """The coordinates that an op accesses in its own view."""
        if isinstance(op, tile.WindowOp):
            reach = dict(zip(op.axes.data, op.extents))
            box = [Interval(x.low, x.high + reach.get(a, 1) - 1) for a, x in enumerate(map(self.of, op.at))]
        else:
            box = list(map(self.of, op.indices))
        extents = (inf if extent is None else extent for extent in tile.ViewType.of(op.view).shape)
        return [Interval(np.maximum(x.low, 0), np.minimum(x.high, n - 1)) for x, n in zip(box, extents)]

    def _in_root(self, view: SSAValue, box: list[Interval], root: SSAValue) -> list[Interval] | None:
        """A box of a view, as a box of the array that it looks into. None stands for the whole array."""
        strides, offsets = self._strides(view), list[Interval]()
        while isinstance(op := view.owner, tile.ViewOp | tile.AssumeOp):
            offsets += [self.of(op.offset)] if isinstance(op, tile.ViewOp) else []
            view = op.operands[0]
        if view is root and not offsets:
            return box
        steps = [*zip(box, strides), *((x, Interval(1, 1)) for x in offsets)]
        regular = all(np.all((x.low == x.high) & (x.low >= 0)) for _, x in steps)
        if view is not root or not regular or (pitches := _dense_strides(root)) is None:
            return None
        # Write the first element's offset, and each stride, in the digits of the array's coordinates. A sum
        # of digits that carries covers its whole axis.
        start, found, carry = sum(x.low * stride.low for x, stride in steps), list[Interval](), 0
        for pitch, extent in reversed(list(zip(pitches, tile.ViewType.of(root).shape))):
            assert extent is not None
            low = np.mod(start // pitch, extent)
            high = low + carry + sum((x.high - x.low) * (step.low // pitch % extent) for x, step in steps)
            inside, carry = high < extent, high // extent  # NaN, which an unknown gives, is not inside.
            found.insert(0, Interval(np.where(inside, low, 0), np.where(inside, high, extent - 1)))
        return found

    def footprints(self, op: tile.WindowOp | tile.IndexedOp) -> Iterator[StageFootprint]:
        box, runs = self._in_view(op), self._may_run(op)
        for low, high in box:
            runs &= low <= high
        for root in roots(op.view):
            whole = [Interval(0, _FAR)] * max(tile.ViewType.of(root).rank, 1)
            own = self._in_root(op.view, box, root) or whole
            low = np.stack([np.where(runs, x.low, inf) for x in own], axis=1)
            high = np.stack([np.where(runs, np.minimum(x.high, _FAR), -inf) for x in own], axis=1)
            yield StageFootprint(root, isinstance(op, GLOBAL_WRITES), low, high)


def footprints_of(grid: tile.GridOp, counts: Sequence[int]) -> list[StageFootprint]:
    """The footprint of each access of a kernel that has `counts` work tiles along its axes."""
    bounds = _Bounds(grid, counts)
    accesses = (op for op in ops_of(grid) if isinstance(op, tile.WindowOp | tile.IndexedOp))
    with np.errstate(all="ignore"):
        return [footprint for op in accesses for footprint in bounds.footprints(op)]
