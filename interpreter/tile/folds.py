"""Reductions and scans whose function is a region. The region is evaluated on whole arrays."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ...dialects import tile
from ...dialects.builder import constant_of
from .. import elements
from ..elements import Values, numpy_dtype_of
from ..routine import Frame, Function

Arrays: TypeAlias = Sequence[np.ndarray]


def _combiner(op: tile.FoldWithOp) -> Callable[[Arrays, Arrays, Sequence[Values]], Arrays]:
    *ops, terminator = op.body.block.ops
    steps = [(inner, compute) for inner in ops if (compute := elements.evaluator(inner))]
    results = (inner.results[0] for inner in ops if not inner.operands)
    constants = {x: numpy_dtype_of(x.type).type(constant_of(x)) for x in results}

    def combine(first: Arrays, second: Arrays, parameters: Sequence[Values]) -> Arrays:
        values = {**constants, **dict(zip(op.body.block.args, (*first, *second, *parameters)))}
        for inner, compute in steps:
            values[inner.results[0]] = compute(*(values[x] for x in inner.operands))
        return [np.broadcast_to(values[x], first[0].shape) for x in terminator.operands]

    return combine


def reduce_with(op: tile.ReduceWithOp) -> Function:
    """Combine neighbours in pairs until one element is left."""
    combine, axis = _combiner(op), op.axis.data

    def reduce(_: Frame, sources: Arrays, parameters: Sequence[Values]) -> Arrays:
        lines = [x.swapaxes(axis, 0) for x in sources]
        while even := len(lines[0]) // 2 * 2:
            pairs = combine([x[:even:2] for x in lines], [x[1::2] for x in lines], parameters)
            lines = [np.concatenate([pair, x[even:]]) for pair, x in zip(pairs, lines)]
        return [x.swapaxes(axis, 0) for x in lines]

    return reduce


def scan_with(op: tile.ScanWithOp) -> Function:
    """Each step doubles the number of elements that a position has combined."""
    combine, axis, direction = _combiner(op), op.axis.data, -1 if op.reverse else 1

    def scan(_: Frame, sources: Arrays, parameters: Sequence[Values]) -> Arrays:
        lines = [x.swapaxes(axis, 0)[::direction] for x in sources]
        for step in range((len(lines[0]) - 1).bit_length()):
            done = 1 << step
            rest = combine([x[:-done] for x in lines], [x[done:] for x in lines], parameters)
            lines = [np.concatenate([x[:done], tail]) for x, tail in zip(lines, rest)]
        return [x[::direction].swapaxes(axis, 0) for x in lines]

    return scan
