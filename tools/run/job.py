"""A program with its arguments, which can be interpreted and compared with a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ... import interpreter
from ...dialects.levels import level_of
from ...frontend.progress import Progress
from ...hardware.dtypes import DTYPES
from ...interpreter.views import allocate
from ...passes.options import Options
from .comparison import Verdict, compare
from .tolerance import default_tolerance


@dataclass(frozen=True)
class Outcome:
    results: list[np.ndarray]
    arguments: list[np.ndarray]
    """The arguments' contents after the run."""


@dataclass(frozen=True)
class Job:
    source: ModuleOp
    options: Options
    arguments: Sequence[Any]
    tolerance: float | None
    """If this is None, each result gets its own default tolerance."""
    only_blocks: Sequence[int] | None

    def fresh_arguments(self) -> list[Any]:
        return [argument.copy() for argument in self.arguments]

    def interpret(self, module: ModuleOp) -> Outcome:
        arguments = self.fresh_arguments()
        with Progress(f"{level_of(module)} level", logs=True) as progress:
            blocks = None if module is self.source else self.only_blocks  # The reference runs all blocks.
            entry = self.options.entry
            results = interpreter.run(
                module, arguments, entry=entry, only_blocks=blocks, progress=progress.blocks
            )
        return Outcome([np.asarray(x) for x in results], [np.asarray(x) for x in arguments])

    def judge_result(self, outcome: Outcome, reference: Outcome, number: int) -> Verdict:
        result = outcome.results[number]
        return self._judge(result, reference.results[number], allocate((1,), result.dtype)[0], number)

    def judge_argument(self, outcome: Outcome, reference: Outcome, number: int) -> Verdict:
        return self._judge(outcome.arguments[number], reference.arguments[number], self.arguments[number])

    def _judge(
        self, array: np.ndarray, reference: np.ndarray, untouched: Any, result: int | None = None
    ) -> Verdict:
        """Compare an array. If only some blocks ran, skip the elements that still hold `untouched`."""
        if (tolerance := self.tolerance) is None:
            dtype = next(x for x in DTYPES.values() if x.numpy == reference.dtype.name)
            tolerance = default_tolerance(self.source, self.options, dtype, result)
        if self.only_blocks is None:
            return compare(array, reference, tolerance)
        bits = f"u{array.itemsize}"
        written = np.asarray(array.view(bits) != np.asarray(untouched).view(bits))
        agrees, text, _ = compare(array, reference, tolerance, written)
        count = int(np.count_nonzero(written))
        return Verdict(agrees, f"{text}, in the {count:,} elements written", count)
