"""Reads and writes an operand through its indexing map, for a box of iterations at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation
from xdsl.ir.affine import AffineDimExpr, AffineMap

from ...dialects.upstream.linalg.structured import is_linear
from ..views import strided
from .machine import Machine
from .scalars import evaluate
from .shaped import checked_indices

Box = Sequence[range]


def positions(box: Box) -> tuple[np.ndarray, ...]:
    """For each loop, its positions in the box, along that loop's own axis."""
    return np.ix_(*(np.arange(part.start, part.stop) for part in box))


class OperandAccess:
    """A view of an operand with one axis for each loop, of extent 1 where the map does not use the loop."""

    def __init__(
        self, machine: Machine, op: Operation, array: Any, map: AffineMap, extents: Sequence[int]
    ) -> None:
        self.machine, self.op, self.array, self.map = machine, op, np.asarray(array), map
        self.loops = map.used_dims()
        # A linear map, whose bounds have been checked, is only a choice of strides.
        self._view = self._strided(extents) if all(is_linear(result) for result in map.results) else None

    def _strided(self, extents: Sequence[int]) -> np.ndarray:
        loops = range(len(extents))
        origin = np.array(self.map.eval([0] * len(extents), []), np.int64)
        steps = [np.array(self.map.eval([int(a == b) for a in loops], []), np.int64) - origin for b in loops]
        start = self.array[(*(slice(index, None) for index in origin), ...)]
        shape = [extents[loop] if loop in self.loops else 1 for loop in loops]
        return strided(start, 0, shape, [int(step @ self.array.strides) // start.itemsize for step in steps])

    def _locate(self, box: Box) -> tuple[np.ndarray, tuple[Any, ...]]:
        if self._view is None:
            indices = [evaluate(result, positions(box)) for result in self.map.results]
            return self.array, checked_indices(self.machine, self.op, self.array.shape, indices)
        slices = (
            slice(part.start, part.stop) if d in self.loops else slice(None) for d, part in enumerate(box)
        )
        return self._view, (*slices, ...)

    def read(self, box: Box) -> np.ndarray:
        array, index = self._locate(box)
        return array[index]

    def write(self, box: Box, values: Any) -> None:
        array, index = self._locate(box)
        array[index] = values

    def separates(self, loops: set[int], extents: Sequence[int]) -> bool:
        """Whether iterations that differ only along `loops` always touch different elements."""
        plain = {result.position for result in self.map.results if isinstance(result, AffineDimExpr)}
        if loops <= plain:
            return True
        if not loops <= self.loops or (self._view is None and self.loops != loops):
            return False
        box = [range(extent if loop in loops else 1) for loop, extent in enumerate(extents)]
        indices = [evaluate(result, positions(box)) for result in self.map.results]
        flat = np.ravel_multi_index(indices, self.array.shape, mode="clip")
        return np.unique(flat).size == np.prod([len(part) for part in box])
