"""Evaluates blocks of graph-level ops.

A tensor is an array that nothing writes to, and a memref is one that ops may write to. A scalar is an array
with no axes. Inside a linalg body, however, a scalar holds the values of many iterations at once, with an
axis for each loop. So one function implements an op in both places.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Attribute, Block, Operation, SSAValue

from ...dialects.location import refuse, where
from ...dialects.upstream.shapes import element_of
from ...errors import CheckError
from ...hardware.dtypes import DTYPES
from ..elements import numpy_dtype

# Takes the machine, the op and its operands' values. Returns one array, or a list of any number.
Meaning = Callable[..., Any]
MEANINGS: dict[str, Meaning] = {}


def means(*names: str) -> Callable[[Meaning], Meaning]:
    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(names, meaning))
        return meaning

    return register


def numpy_dtype_of(type: Attribute, op: Operation) -> np.dtype:
    """The NumPy type of a scalar, or of the elements of a tensor or memref, that `op` works on."""
    if (name := str(element_of(type))) not in DTYPES:
        raise refuse(op, f"{op.name}: the type {name} is not supported; use one of {', '.join(DTYPES)}")
    return numpy_dtype(DTYPES[name])


def failure(op: Operation, text: str) -> CheckError:
    return CheckError(f"{where(op)}: {text}")


class Machine:
    def __init__(self) -> None:
        self.values: dict[SSAValue, Any] = {}
        self.positions: Sequence[np.ndarray] = ()  # The index along each loop of the innermost linalg op.
        self.active: Any = True  # The mask of its iterations that have taken the branches that lead here.
        self._last_uses: dict[Block, dict[Operation, list[SSAValue]]] = {}
        self._dtypes: dict[SSAValue, np.dtype] = {}

    def dtype(self, op: Operation, result: int = 0) -> np.dtype:
        value = op.results[result]
        if value not in self._dtypes:
            self._dtypes[value] = numpy_dtype_of(value.type, op)
        return self._dtypes[value]

    def run(self, block: Block, arguments: Iterable[Any] = ()) -> list[Any]:
        """Run a block, and return its terminator's operands."""
        if block not in self._last_uses:
            self._last_uses[block] = _last_uses(block)
        self.values.update(zip(block.args, arguments, strict=True))
        *steps, (end, _) = self._last_uses[block].items()
        for op, finished in steps:
            self.execute(op)
            for value in finished:
                del self.values[value]
        return [self.values[operand] for operand in end.operands]

    def execute(self, op: Operation) -> None:
        if (meaning := MEANINGS.get(op.name)) is None:
            raise refuse(op, f"{op.name} is not supported at the graph level")
        results = meaning(self, op, *(self.values[operand] for operand in op.operands))
        self.values.update(zip(op.results, results if isinstance(results, list) else [results]))


def _last_uses(block: Block) -> dict[Operation, list[SSAValue]]:
    """For each op in order, the block's values that are dead once it has run."""
    last: dict[SSAValue, Operation] = {result: op for op in block.ops for result in op.results}
    for op in block.ops:
        for nested in op.walk():
            last.update((operand, op) for operand in nested.operands if operand in last)
    finished: dict[Operation, list[SSAValue]] = {op: [] for op in block.ops}
    for value, op in last.items():
        finished[op].append(value)
    return finished
