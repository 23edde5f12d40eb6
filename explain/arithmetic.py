"""Counts a program's arithmetic as its `tile` level states it, without doing any.

Only scalars are evaluated, and for every point of a grid at once: a *crowd* is a set of instances of a block
of IR, with one NumPy array for each value. A loop multiplies the crowd by its trips, and a branch thins it.
A tile's value is how much of each axis lies inside the arrays that it came from, so that the padding of
ragged edges is not counted. A product counts 2mnk, and other arithmetic on floats one for each element.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ..dialects import tile
from ..dialects.builder import constant_of
from ..interpreter.routine import Frame, captured_by
from .subject import Subject

MAX_CROWD = 1 << 20  # A larger one is sampled.

_INTEGER_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "select": np.where,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "convert": np.asarray, "div": np.floor_divide, "rem": np.fmod,
    "floordiv": np.floor_divide, "mod": np.mod,
}  # fmt: skip
_NOT_ARITHMETIC = ("select", "convert")


@dataclass
class Count:
    """What one op does in a whole call. An op with regions includes their arithmetic."""

    runs: float = 0
    elements: float = 0
    """Those that it gives or stores, inside their arrays."""
    flops: float = 0


Counts = defaultdict[Operation, Count]


class _Crowd:
    """`values` lacks a scalar that depends on data, and a tile that is not known to be clipped."""

    def __init__(self, weights: np.ndarray, values: dict[SSAValue, Any], counts: Counts) -> None:
        self.weights, self.values, self.counts = weights, values, counts

    def taken(self, members: np.ndarray, block: Block, scale: float = 1) -> "_Crowd":
        """Those members, with the values that `block` uses."""

        def take(value: Any) -> Any:
            return (
                [take(x) for x in value]
                if isinstance(value, list)
                else value[members]
                if np.ndim(value)
                else value
            )

        known = [x for x in captured_by(block) if x in self.values]
        values = {
            x: self.values[x] if isinstance(x.type, tile.ViewType) else take(self.values[x]) for x in known
        }
        return _Crowd(self.weights[members] * scale, values, self.counts)

    def extents(self, value: SSAValue) -> list[Any]:
        shape = tile.shape_of(value.type)
        return self.values.get(value, list(shape)) if shape else []

    def total(self, extents: Sequence[Any]) -> float:
        return float(np.sum(prod(extents, start=self.weights)))


def executions(subject: Subject) -> dict[Operation, Count]:
    """The count of each grid that runs, and of each op in it that does."""
    counts = Counts(Count)

    def visit(op: tile.GridOp, *arguments: Any) -> None:
        counts[op].runs += 1
        counts[op].flops += _grid(op, counts, *arguments)

    subject.visit("tile", tile.GridOp, visit)
    return dict(counts)


def program_flops(subject: Subject) -> int:
    return round(sum(count.flops for op, count in executions(subject).items() if isinstance(op, tile.GridOp)))


def _sample(count: int) -> np.ndarray:
    if count <= MAX_CROWD:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).integers(count, size=MAX_CROWD))


def _grid(op: tile.GridOp, tally: Counts, frame: Frame, extents: list[int], steps: list[int]) -> float:
    counts = [len(range(0, extent, max(step, 1))) for extent, step in zip(extents, steps)]
    if not prod(counts):
        return 0
    block, points = op.body.block, _sample(prod(counts))
    values = {x: frame[x] for x in captured_by(block)}
    values.update(zip(block.args, map(np.multiply, np.unravel_index(points, counts or [1]), steps)))
    return _block(block, _Crowd(np.full(len(points), prod(counts) / len(points)), values, tally))


def _block(block: Block, crowd: _Crowd) -> float:
    total = 0.0
    for op in block.ops if len(crowd.weights) else ():
        flops, count = _op(op, crowd), crowd.counts[op]
        tiles = [x for x in (*op.results, *reversed(op.operands)) if tile.shape_of(x.type)]
        count.runs += crowd.total(())
        count.elements += crowd.total(crowd.extents(tiles[0])) if tiles else 0
        count.flops += flops
        total += flops
    return total


def _op(op: Operation, crowd: _Crowd) -> float:
    values, function = crowd.values, tile.function_of(op)
    if isinstance(op, scf.ForOp):
        return _loop(op, crowd)
    if op.regions:  # Where the data decide, a branch is taken and a `while` runs once.
        chosen = np.broadcast_to(
            values.get(op.cond, True) if isinstance(op, scf.IfOp) else True, len(crowd.weights)
        )
        sides = (chosen, np.logical_not(chosen) if isinstance(op, scf.IfOp) else chosen)
        blocks = ((block, side) for region, side in zip(op.regions, sides) for block in region.blocks)
        return sum(_block(block, crowd.taken(np.flatnonzero(side), block)) for block, side in blocks)
    if len(op.results) != 1:
        return 0
    result = op.results[0]
    if tile.is_scalar(result.type) and not tile.format_of(result.type).is_float:
        _integer(op, values)
    elif isinstance(op, tile.LoadOp):
        _clip(op, crowd)
    elif isinstance(op, tile.MatmulOp):
        (rows, depth), (other_depth, columns) = crowd.extents(op.left), crowd.extents(op.right)
        values[result] = [rows, columns]
        return (4 if op.int4 else 2) * crowd.total([rows, columns, np.minimum(depth, other_depth)])
    elif isinstance(op, tile.TransposeOp):
        values[result] = [crowd.extents(op.operands[0])[axis] for axis in op.order.data]
    elif isinstance(op, tile.ReduceOp | tile.ScanOp):
        return crowd.total(crowd.extents(op.operands[0])) * tile.format_of(op.operands[0].type).is_float
    elif (function or isinstance(op, tile.ConvertOp)) and tile.shape_of(result.type):
        tiles = [extents for x in op.operands if (extents := crowd.extents(x))]
        values[result] = [np.minimum.reduce(np.broadcast_arrays(*axis)) for axis in zip(*tiles)]
        if function and function not in _NOT_ARITHMETIC and tile.format_of(result.type).is_float:
            return crowd.total(values[result]) * (2 if function == "fma" else 1)
    return 0


def _integer(op: Operation, values: dict[SSAValue, Any]) -> None:
    result, name = op.results[0], "convert" if isinstance(op, tile.ConvertOp) else tile.function_of(op)
    if (constant := constant_of(result)) is not None:
        values[result] = constant
    elif all(x in values for x in op.operands):
        operands = [values[x] for x in op.operands]
        if isinstance(op, tile.DimOp):
            values[result] = operands[0].shape[op.axis.data]
        elif name in _INTEGER_FUNCTIONS:
            values[result] = _INTEGER_FUNCTIONS[name](*(np.asarray(x).astype(np.int64) for x in operands))


def _clip(op: tile.LoadOp, crowd: _Crowd) -> None:
    values, extents = crowd.values, list[Any](tile.shape_of(op.results[0].type))
    for position, axis in enumerate(op.axes.data):
        if op.view in values and (start := values.get(op.at[axis])) is not None:
            stop = np.minimum(start + np.int64(extents[position]), values[op.view].shape[axis])
            extents[position] = np.maximum(stop - np.maximum(start, 0), 0)
    values[op.results[0]] = extents


def _loop(op: scf.ForOp, crowd: _Crowd) -> float:
    """A loop whose bounds depend on data runs once."""
    block, bounds = op.body.block, [crowd.values.get(x) for x in (op.lb, op.ub, op.step)]
    known = all(x is not None for x in bounds)
    start, stop, step = (
        np.broadcast_to(np.asarray(x, np.int64), crowd.weights.shape)
        for x in (bounds if known else (0, 1, 1))
    )
    trips = np.maximum(-((start - stop) // np.maximum(step, 1)), 0)
    ends = np.cumsum(trips)
    if not ends[-1]:
        return 0
    chosen = _sample(int(ends[-1]))
    parents = np.searchsorted(ends, chosen, side="right")
    inner = crowd.taken(parents, block, ends[-1] / len(chosen))
    if known:
        inner.values[block.args[0]] = start[parents] + (chosen - (ends - trips)[parents]) * step[parents]
    count = _block(block, inner)
    # A result is as clipped as on its loop's first trip.
    firsts = np.minimum(np.searchsorted(parents, np.arange(len(trips))), len(parents) - 1)
    assert block.last_op is not None
    for result, yielded in zip(op.results, block.last_op.operands):
        if extents := inner.extents(yielded):
            crowd.values[result] = [x[firsts] if np.ndim(x) else x for x in extents]
    return count
