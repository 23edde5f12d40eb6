"""The `compiler` suite: the time and memory from a source to PTX, cold and from the disk cache.

Import time is excluded. A Python kernel's time includes its translation to IR.
"""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ... import kernels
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


CASES = {
    "gemm": partial(_graph, 4096),
    "gemm with ? shapes": partial(_graph, None),
    "kernels.matmul": partial(_kernel, kernels.matmul, (4096, 4096), 2),
    "kernels.softmax": partial(_kernel, kernels.softmax, (1024, 4096), 1),
    "kernels.attention": partial(_kernel, kernels.attention, (1, 16, 4096, 128), 3, causal=True),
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
