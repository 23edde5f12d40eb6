"""The `memory` suite: kernels that should run at the speed of a copy. Bytes read and written both count."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch.nn import functional

from ... import kernels
from .contest import Contestant, Inputs, close_to, compared, contest, normal, rotating
from .report import Row, with_progress

SHAPES = [(32768, 1024), (16384, 4096), (4096, 32768), (1024, 131072)]
EPSILON = 1e-6


class Operation(NamedTuple):
    ours: Contestant
    eager: Contestant
    weights: int
    """How many vectors, each as long as a row, it takes after the matrix."""


OPERATIONS = {
    "softmax": Operation(kernels.softmax, lambda x: torch.softmax(x, -1), 0),
    "rms_norm": Operation(kernels.rms_norm, lambda x, w: functional.rms_norm(x, w.shape, w, EPSILON), 1),
}


class Case(NamedTuple):
    name: str
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.name} {self.rows}x{self.columns}"

    def inputs(self) -> Inputs:
        weights = (normal(self.columns) for _ in range(OPERATIONS[self.name].weights))
        return normal(self.rows, self.columns), *weights


def rows(quick: bool) -> Iterator[Row]:
    for case in with_progress("memory", [Case(name, *shape) for name, shape in product(OPERATIONS, SHAPES)]):
        operation, inputs = OPERATIONS[case.name], rotating(case.inputs)
        peers = {"eager": operation.eager} | ({} if quick else {"compiled": _compiled(operation.eager)})
        check = close_to(operation.eager(*(x.double() for x in inputs[0])))
        # PyTorch may round more often than once, so it is not held to the check.
        yardsticks = {"neg": lambda x, *_: torch.neg(x), **peers}
        scores = contest({"warploom": operation.ours}, inputs, check, quick, yardsticks)
        best = min(peers, key=lambda name: scores[name].burst or 0)
        ratios = {"neg ratio": ("warploom", "neg"), "torch ratio": ("warploom", best)}
        yield compared(str(case), scores, 2 * inputs[0][0].nbytes / 1e12, "TB/s", ratios)


def _compiled(function: Contestant) -> Callable[..., torch.Tensor]:
    torch.compiler.reset()  # Otherwise a few shapes exhaust its limit on recompiling, and it runs eagerly.
    return torch.compile(function, dynamic=False)
