"""Counts the arithmetic that a program's `tile` level specifies, without performing it.

Only scalars are evaluated, and for all work tiles of a grid at once. A *batch* is a set of executions of one
block of IR, with a NumPy array for each value. A loop replaces each member of the batch with its iterations,
and a branch keeps the members that take it.

The value of a tile is its in-bounds extent along each axis, so the padding of partial tiles is not counted. A
matmul counts as 2mnk operations, and other float arithmetic as one per element.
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
from .subject import ReportSubject

MAX_BATCH = 1 << 20  # A larger batch is sampled.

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
    """The work of one op in a whole call. An op with regions includes their arithmetic."""

    runs: float = 0
    elements: float = 0
    """The in-bounds elements that it produces or stores."""
    flops: float = 0


Counts = defaultdict[Operation, Count]


class _Batch:
    """`values` omits scalars that depend on data, and tiles that are not known to be partial."""

    def __init__(self, weights: np.ndarray, values: dict[SSAValue, Any], counts: Counts) -> None:
        self.weights, self.values, self.counts = weights, values, counts

    def taken(self, members: np.ndarray, block: Block, scale: float = 1) -> "_Batch":
        """Return a batch of the chosen members, with the values that `block` uses."""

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
        return _Batch(self.weights[members] * scale, values, self.counts)

    def extents(self, value: SSAValue) -> list[Any]:
        shape = tile.shape_of(value.type)
        return self.values.get(value, list(shape)) if shape else []

    def total(self, extents: Sequence[Any]) -> float:
        return float(np.sum(prod(extents, start=self.weights)))


def executions(subject: ReportSubject) -> dict[Operation, Count]:
    """Return the counts of each grid that runs, and of each op that runs in it."""
    counts = Counts(Count)

    def visit(op: tile.GridOp, *arguments: Any) -> None:
        counts[op].runs += 1
        counts[op].flops += _grid(op, counts, *arguments)

    subject.visit("tile", tile.GridOp, visit)
    return dict(counts)


def program_flops(subject: ReportSubject) -> int:
    return round(sum(count.flops for op, count in executions(subject).items() if isinstance(op, tile.GridOp)))


def _sample(count: int) -> np.ndarray:
    if count <= MAX_BATCH:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).integers(count, size=MAX_BATCH))


def _grid(op: tile.GridOp, tally: Counts, frame: Frame, extents: list[int], steps: list[int]) -> float:
    counts = [len(range(0, extent, max(step, 1))) for extent, step in zip(extents, steps)]
    if not prod(counts):
        return 0
    block, work_tiles = op.body.block, _sample(prod(counts))
    values = {x: frame[x] for x in captured_by(block)}
    values.update(zip(block.args, map(np.multiply, np.unravel_index(work_tiles, counts or [1]), steps)))
    return _block(block, _Batch(np.full(len(work_tiles), prod(counts) / len(work_tiles)), values, tally))


def _block(block: Block, batch: _Batch) -> float:
    total = 0.0
    for op in block.ops if len(batch.weights) else ():
        flops, count = _op(op, batch), batch.counts[op]
        tiles = [x for x in (*op.results, *reversed(op.operands)) if tile.shape_of(x.type)]
        count.runs += batch.total(())
        count.elements += batch.total(batch.extents(tiles[0])) if tiles else 0
        count.flops += flops
        total += flops
    return total


def _regions(op: Operation, batch: _Batch) -> float:
    """Count a branch or a `while` loop. If the condition depends on data, assume that the body runs once."""
    is_branch = isinstance(op, scf.IfOp)
    chosen = np.broadcast_to(batch.values.get(op.cond, True) if is_branch else True, len(batch.weights))
    sides = (chosen, np.logical_not(chosen) if is_branch else chosen)
    blocks = ((block, side) for region, side in zip(op.regions, sides) for block in region.blocks)
    return sum(_block(block, batch.taken(np.flatnonzero(side), block)) for block, side in blocks)


def _op(op: Operation, batch: _Batch) -> float:
    values, function = batch.values, tile.function_of(op)
    if isinstance(op, scf.ForOp):
        return _loop(op, batch)
    if op.regions:
        return _regions(op, batch)
    if len(op.results) != 1:
        return 0
    result = op.results[0]
    if tile.is_scalar(result.type) and not tile.dtype_of(result.type).is_float:
        _integer(op, values)
    elif isinstance(op, tile.LoadOp):
        _clip(op, batch)
    elif isinstance(op, tile.MatmulOp):
        (rows, k_size), (other_k, columns) = batch.extents(op.left), batch.extents(op.right)
        values[result] = [rows, columns]
        return (4 if op.int4 else 2) * batch.total([rows, columns, np.minimum(k_size, other_k)])
    elif isinstance(op, tile.TransposeOp):
        values[result] = [batch.extents(op.operands[0])[axis] for axis in op.order.data]
    elif isinstance(op, tile.ReduceOp | tile.ScanOp):
        return batch.total(batch.extents(op.operands[0])) * tile.dtype_of(op.operands[0].type).is_float
    elif (function or isinstance(op, tile.ConvertOp)) and tile.shape_of(result.type):
        return _elementwise(op, function, batch)
    return 0


def _elementwise(op: Operation, function: str | None, batch: _Batch) -> float:
    """Count an elementwise op or a conversion. Its result is in bounds where all its operands are."""
    result, tiles = op.results[0], [extents for x in op.operands if (extents := batch.extents(x))]
    batch.values[result] = [np.minimum.reduce(np.broadcast_arrays(*axis)) for axis in zip(*tiles)]
    if function and function not in _NOT_ARITHMETIC and tile.dtype_of(result.type).is_float:
        return batch.total(batch.values[result]) * (2 if function == "fma" else 1)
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


def _clip(op: tile.LoadOp, batch: _Batch) -> None:
    values, extents = batch.values, list[Any](tile.shape_of(op.results[0].type))
    for position, axis in enumerate(op.axes.data):
        if op.view in values and (start := values.get(op.at[axis])) is not None:
            stop = np.minimum(start + np.int64(extents[position]), values[op.view].shape[axis])
            extents[position] = np.maximum(stop - np.maximum(start, 0), 0)
    values[op.results[0]] = extents


def _loop(op: scf.ForOp, batch: _Batch) -> float:
    """Count a `for` loop. If its bounds depend on data, assume that it runs once."""
    block, bounds = op.body.block, [batch.values.get(x) for x in (op.lb, op.ub, op.step)]
    known = all(x is not None for x in bounds)
    start, stop, step = (
        np.broadcast_to(np.asarray(x, np.int64), batch.weights.shape)
        for x in (bounds if known else (0, 1, 1))
    )
    trips = np.maximum(-((start - stop) // np.maximum(step, 1)), 0)
    ends = np.cumsum(trips)
    if not ends[-1]:
        return 0
    chosen = _sample(int(ends[-1]))
    parents = np.searchsorted(ends, chosen, side="right")
    inner = batch.taken(parents, block, ends[-1] / len(chosen))
    if known:
        inner.values[block.args[0]] = start[parents] + (chosen - (ends - trips)[parents]) * step[parents]
    count = _block(block, inner)
    # A result has the in-bounds extents of the loop's first iteration.
    firsts = np.minimum(np.searchsorted(parents, np.arange(len(trips))), len(parents) - 1)
    assert block.last_op is not None
    for result, yielded in zip(op.results, block.last_op.operands):
        if extents := inner.extents(yielded):
            batch.values[result] = [x[firsts] if np.ndim(x) else x for x in extents]
    return count
