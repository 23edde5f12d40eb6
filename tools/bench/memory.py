"""The `memory` suite: kernels that should run at the speed of a copy. Bytes read and written both count."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ... import kernels
from .contest import Contestant, Inputs, close_to, compared, contest, normal, rotating
from .preparing import compile_ahead
from .report import Row, with_progress

SHAPES = [(32768, 1024), (16384, 4096), (4096, 32768), (1024, 131072)]
ALPHA = 0.5


class Operation(NamedTuple):
    ours: Any
    eager: Contestant
    inputs: Callable[[int, int], Inputs]
    shapes: list[tuple[int, int]]
    scalars: tuple[float, ...] = ()
    """The arguments that our kernel takes before the arrays."""


def _labelled(rows: int, columns: int) -> Inputs:
    logits = normal(rows, columns)
    return logits, torch.randint(columns, (rows,), device=logits.device)


OPERATIONS = {
    "softmax": Operation(kernels.softmax, lambda x: x.softmax(-1), lambda m, n: (normal(m, n),), SHAPES),
    "rms_norm": Operation(
        kernels.rms_norm,
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        lambda m, n: (normal(m, n), normal(n)),
        SHAPES,
    ),
    "layer_norm": Operation(
        kernels.layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        lambda m, n: (normal(m, n), normal(n), normal(n)),
        SHAPES[1:2],
    ),
    "cross_entropy": Operation(
        kernels.cross_entropy,
        lambda logits, labels: functional.cross_entropy(logits, labels, reduction="none"),
        _labelled,
        SHAPES[2:3],
    ),
    "saxpy": Operation(
        kernels.saxpy,
        lambda x, y: torch.add(y, x, alpha=ALPHA),
        lambda m, n: (normal(m, n), normal(m, n)),
        SHAPES[1:2],
        (ALPHA,),
    ),
    "add of a transpose": Operation(
        kernels.add, torch.add, lambda m, n: (normal(m, n), normal(n, m).T), SHAPES[1:2]
    ),
    "transpose": Operation(
        kernels.transpose, lambda x: x.T.contiguous(), lambda m, n: (normal(m, n),), SHAPES[1:2]
    ),
}


class MemoryCase(NamedTuple):
    name: str
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.name} {self.rows}x{self.columns}"

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.name]

    def inputs(self) -> Inputs:
        return self.operation.inputs(self.rows, self.columns)

    def ours(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.operation.ours(*self.operation.scalars, *inputs)


def rows(quick: bool) -> Iterator[Row]:
    cases = [MemoryCase(name, *shape) for name, operation in OPERATIONS.items() for shape in operation.shapes]
    compile_ahead([(x.operation.ours, (*x.operation.scalars, *x.inputs()), {}) for x in cases])
    for case in with_progress("memory", cases):
        yield _row(case, quick)


def _row(case: MemoryCase, quick: bool) -> Row:
    eager, inputs = case.operation.eager, rotating(case.inputs)
    expected = eager(*(x.double() if x.is_floating_point() else x for x in inputs[0]))
    moved = sum(x.nbytes for x in inputs[0]) + expected.numel() * inputs[0][0].itemsize
    peers = {"eager": eager} | ({} if quick else {"compiled": _compiled(eager)})
    # PyTorch may round more than once, so its results are not checked.
    baselines = {"neg": lambda x, *_: torch.neg(x), **peers}
    scores = contest({"warploom": case.ours}, inputs, close_to(expected), quick, baselines)
    scores["neg"] = scores["neg"].scaled(moved / (2 * inputs[0][0].nbytes))  # As if it moved as many bytes.
    best = min(peers, key=lambda name: scores[name].burst or 0)
    ratios = {"neg ratio": ("warploom", "neg"), "torch ratio": ("warploom", best)}
    return compared(str(case), scores, moved / 1e12, "TB/s", ratios)


def _compiled(function: Contestant) -> Contestant:
    torch.compiler.reset()  # Otherwise a few shapes exhaust its limit on recompiling, and it runs eagerly.
    return torch.compile(function, dynamic=False)
