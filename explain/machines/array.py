"""A systolic array: multiply-accumulate cells in a grid, each passing values only to its neighbours.

One of the three matrices stays in the cells while the other two stream through, skewed by a cycle for each
row or column. A matmul larger than the array is cut into *folds*, which run one after another.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

STATIONARY = ("weight", "output", "input")
"""Which matrix stays: the right operand, the result, or the left operand."""


class SystolicCost(NamedTuple):
    """The cost of a matmul. Traffic counts the elements moved between the array and its buffers."""

    cycles: int
    folds: int
    left_reads: int
    right_reads: int
    result_writes: int


def _blocks(matrix: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Pad a matrix with zeros and cut it along an axis. The result's first axis numbers the pieces."""
    padding = [(0, -extent % size * (i == axis)) for i, extent in enumerate(matrix.shape)]
    padded = np.pad(matrix, padding)
    return np.stack(np.split(padded, padded.shape[axis] // size, axis))


def _skewed(streams: np.ndarray, cycle: int) -> np.ndarray:
    """Return what enters each lane of an edge in this cycle. Lane i of [..., lane, time] lags by i cycles."""
    *_, lanes, length = streams.shape
    times = cycle - np.arange(lanes)
    return np.where(
        (times >= 0) & (times < length), streams[..., np.arange(lanes), times.clip(0, length - 1)], 0
    )


def _advance(registers: np.ndarray, entering: np.ndarray | int, axis: int) -> np.ndarray:
    """Every value moves one cell along an axis, -1 to the right or -2 down, and new ones enter the edge."""
    moved = np.roll(registers, 1, axis)
    np.moveaxis(moved, axis, -1)[..., 0] = entering
    return moved


@dataclass(frozen=True)
class SystolicArray:
    rows: int
    columns: int
    stationary: str

    def cost(self, m: int, n: int, k: int) -> SystolicCost:
        """Return the cost of `multiply`, in closed form."""
        down, across, length = {"weight": (k, n, m), "input": (k, m, n), "output": (m, n, k)}[self.stationary]
        tall, wide = -(-down // self.rows), -(-across // self.columns)
        # A cycle for each row to fill or to drain the cells, then the stream, then the skew of both edges.
        cycles = tall * wide * (self.rows + length + self.rows + self.columns - 2)
        traffic = {
            "weight": (m * k * wide, k * n, m * n * tall),
            "input": (m * k, k * n * wide, m * n * tall),
            "output": (m * k * wide, k * n * tall, m * n),
        }[self.stationary]
        return SystolicCost(cycles, tall * wide, *traffic)

    def multiply(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, int]:
        """Compute `left @ right` cycle by cycle, and also return the cycle count.

        Folds are stepped together.
        """
        if self.stationary == "output":
            return self._hold_accumulators(left, right)
        if self.stationary == "weight":
            return self._hold_operand(left, right)
        result, cycles = self._hold_operand(right.T, left.T)
        return result.T, cycles

    def _hold_operand(self, moving: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, int]:
        """`moving` enters from the left, and partial sums flow down and out."""
        rows, columns, length = self.rows, self.columns, len(moving)
        wanted = _blocks(_blocks(held, 0, rows), 2, columns)  # Fold across, fold down, row, column.
        streams = _blocks(moving.T, 0, rows)
        cells, inputs, accumulators = (np.zeros_like(wanted) for _ in range(3))
        for row in reversed(range(rows)):
            cells = _advance(cells, wanted[..., row, :], -2)
        out = np.zeros((len(wanted), columns, length), wanted.dtype)
        cycle = 0
        while cycle < length + rows + columns - 2:
            inputs = _advance(inputs, _skewed(streams, cycle), -1)
            accumulators = _advance(accumulators, 0, -2) + inputs * cells
            times = cycle - (rows - 1) - np.arange(columns)
            (ready,) = np.nonzero((times >= 0) & (times < length))
            out[:, ready, times[ready]] += accumulators[:, :, -1, ready].sum(axis=1, dtype=out.dtype)
            cycle += 1
        folds = wanted.shape[0] * wanted.shape[1]
        return out.reshape(-1, length).T[:, : held.shape[1]], folds * (rows + cycle)

    def _hold_accumulators(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, int]:
        """`left` enters from the left and `right` from the top. The results leave at the bottom."""
        rows, columns = self.rows, self.columns
        lefts, tops = _blocks(left, 0, rows)[:, None], _blocks(right.T, 0, columns)[None, :]
        shape = (len(lefts), tops.shape[1], rows, columns)
        across, down, accumulators, out = (np.zeros(shape, left.dtype) for _ in range(4))
        cycle = 0
        while cycle < left.shape[1] + rows + columns - 2:
            across, down = (
                _advance(across, _skewed(lefts, cycle), -1),
                _advance(down, _skewed(tops, cycle), -2),
            )
            accumulators += across * down
            cycle += 1
        for row in reversed(range(rows)):
            out[..., row, :], accumulators = accumulators[..., -1, :], _advance(accumulators, 0, -2)
        result = out.swapaxes(1, 2).reshape(shape[0] * rows, -1)
        return result[: len(left), : right.shape[1]], shape[0] * shape[1] * (cycle + rows)
