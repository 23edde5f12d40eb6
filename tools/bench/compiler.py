"""The `compiler` suite: the time and memory from a source to PTX, cold and from the disk cache.

Import time is excluded. A Python kernel's time includes its translation to IR.
"""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ... import Const, grid, kernel, kernels, static_range
from ...frontend.compile import compile
from ...hardware.dtypes import DTYPES
from ...interpreter.elements import numpy_dtype
from . import sources
from .isolated import failed, in_a_process
from .report import Row, with_progress


def _graph(size: int | None) -> Callable[[], object]:
    return partial(compile, sources.gemm(size, size, size))


def _llama(layers: int) -> Callable[[], object]:
    return partial(compile, sources.llama(layers))


def _kernel(function: Any, shape: tuple[int, ...], arrays: int, **keywords: Any) -> Callable[[], object]:
    x = np.zeros(shape, numpy_dtype(DTYPES["bf16"]))
    return partial(function.compile, *[x] * arrays, **keywords)


def _recurrent(steps: int) -> Callable[[], object]:
    return partial(compile, sources.recurrent(steps))


def _grouped() -> Callable[[], object]:
    a, b = (np.zeros(x, numpy_dtype(DTYPES["bf16"])) for x in [(16384, 4096), (8, 4096, 4096)])
    return partial(kernels.grouped_matmul.compile, a, b, np.zeros(9, np.int32))


@kernel
def unrolled(a: Any, b: Any, COUNT: Const) -> None:
    for i in grid(a.shape[0], step=64):
        x = a.load((i, 0), (64, 64))
        for n in static_range(COUNT):
            x = (x @ b[n].load((0, 0), (64, 64))).astype(a.dtype)
        a.store((i, 0), x)


def _unrolled(count: int) -> Callable[[], object]:
    return partial(unrolled.compile, np.zeros((256, 64), "f2"), np.zeros((count, 64, 64), "f2"), count)


CASES = {
    "gemm": partial(_graph, 4096),
    "gemm with ? shapes": partial(_graph, None),
    "kernels.matmul": partial(_kernel, kernels.matmul, (4096, 4096), 2),
    "kernels.softmax": partial(_kernel, kernels.softmax, (1024, 4096), 1),
    "kernels.attention": partial(_kernel, kernels.attention, (1, 16, 4096, 128), 3, causal=True),
    "kernels.grouped_matmul": _grouped,
    **{f"{steps} recurrent steps": partial(_recurrent, steps) for steps in (20, 200)},
    **{f"{count} unrolled matmuls": partial(_unrolled, count) for count in (10, 100)},
    "Llama layer": partial(_llama, 1),
    "10 Llama layers": partial(_llama, 10),
}


def rows(quick: bool) -> Iterator[Row]:
    yield from map(measure, with_progress("compiler", list(CASES)))


def measure(case: str) -> Row:
    with tempfile.TemporaryDirectory() as cache:
        try:
            (seconds, megabytes), (warm, _) = (in_a_process(__name__, case, cache) for _ in range(2))
        except subprocess.CalledProcessError as error:
            return failed(case, error)
    return {"case": case, "compile s": seconds, "peak MB": megabytes, "from the disk cache ms": warm * 1e3}
