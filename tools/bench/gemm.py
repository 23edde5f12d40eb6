"""The `gemm` suite: bf16 matmuls from `linalg`, with fixed and with `?` shapes, against cuBLAS."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from . import compiler, sources
from .contest import Inputs, close_to, compared, contest, normal, rotating
from .preparing import load_ahead, prepared
from .report import Row, with_progress

SHAPES = [(2048,) * 3, (4096,) * 3, (8192,) * 3, (4096, 14336, 4096), (4096, 4096, 14336)]
RATIOS = {"ratio": ("fixed", "cuBLAS"), "? ratio": ("?", "cuBLAS")}


class GemmCase(NamedTuple):
    m: int
    n: int
    k: int
    layout: str

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} B[{','.join(self.layout.upper())}]"

    def inputs(self) -> Inputs:
        return normal(self.m, self.k), normal(*(getattr(self, axis) for axis in self.layout))

    def cublas(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ (b if self.layout == "kn" else b.T)

    @property
    def teraflop(self) -> float:
        return 2 * self.m * self.n * self.k / 1e12


def rows(quick: bool) -> Iterator[Row]:
    cases = [GemmCase(m, n, k, layout) for (m, n, k), layout in product(SHAPES, ("kn", "nk"))]
    texts: dict[GemmCase | str, str] = {case: sources.gemm(*case) for case in cases}
    texts |= {layout: sources.gemm(None, None, None, layout) for layout in ("kn", "nk")}
    programs = prepared({name: (text, {}) for name, text in texts.items()})
    load_ahead([(programs[name], case.inputs()) for case in cases for name in (case, case.layout)])
    for case in with_progress("gemm", cases):
        inputs = rotating(case.inputs)
        check = close_to(case.cublas(*(x.double() for x in inputs[0])))
        contestants = {"cuBLAS": case.cublas, "fixed": programs[case], "?": programs[case.layout]}
        yield compared(
            str(case), contest(contestants, inputs, check, quick), case.teraflop, "TFLOP/s", RATIOS
        )
    if not quick:
        yield compiler.measure("gemm")
