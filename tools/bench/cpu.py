"""The `cpu` suite: how fast the interpreter runs a matmul, with the checker on. Every result is checked.

Each checked level also runs at ten times the K: its time should grow at most tenfold, and its memory only by
that of the arrays.
"""

import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ...frontend.compile import compile
from ...hardware.dtypes import DTYPES
from ...interpreter.elements import numpy_dtype
from . import sources
from .isolated import failed, in_a_process
from .report import Row, with_progress

CHECKED_SIZES = {"ptx": 256, "async": 512}
K_FACTOR = 10
GRAPH_SIZE = 2048


def _operands(size: int, k_size: int, dtype: str) -> list[np.ndarray]:
    """Small integers, whose sums are exact in any order."""
    random = np.random.default_rng(0)
    integers = (random.integers(-2, 3, shape, np.int8) for shape in [(size, k_size), (k_size, size)])
    return [x.astype(numpy_dtype(DTYPES[dtype])) for x in integers]


def _is_matmul(result: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """Check a result. The reference is computed in slices of K, so its peak memory does not grow with K."""
    slabs = [slice(start, start + len(a)) for start in range(0, len(b), len(a))]
    product = sum(a[:, slab].astype(np.float32) @ b[slab].astype(np.float32) for slab in slabs)
    return np.array_equal(result, np.asarray(product).astype(result.dtype))


def _checked(level: str, size: int, k_size: int) -> Callable[[], None]:
    program, operands = compile(sources.gemm(size, size, k_size)), _operands(size, k_size, "bf16")
    program.ir(level)  # Lowering is not the interpreter's time.

    def interpret() -> None:
        if not _is_matmul(program.interpret(*operands, level=level), *operands):
            raise SystemExit("the result is wrong")

    return interpret


CASES = {
    f"{level} {size}x{size}x{k_size}": partial(_checked, level, size, k_size)
    for level, size in CHECKED_SIZES.items()
    for k_size in (size, K_FACTOR * size)
}


def _graph_row(dtype: str, repeats: int) -> Row:
    size, case = GRAPH_SIZE, f"graph {GRAPH_SIZE}^3 {dtype}"
    operand, sums = (f"tensor<{size}x{size}x{element}>" for element in (dtype, "f32"))
    program = compile(f"""
      func.func @matmul(%a: {operand}, %b: {operand}) -> {sums} {{
        %zero = arith.constant 0.0 : f32
        %zeros = tensor.splat %zero : {sums}
        %c = linalg.matmul ins(%a, %b : {operand}, {operand}) outs(%zeros : {sums}) -> {sums}
        func.return %c : {sums}
      }}""")
    operands = _operands(size, size, dtype)
    interpret = partial(program.interpret, *operands, level="graph")
    if not _is_matmul(interpret(), *operands):
        return {"case": case, "failure": "the result is wrong"}
    reference = partial(np.matmul, *(x.astype(np.float32) for x in operands))
    ours, numpy = (min(timeit.repeat(call, number=1, repeat=repeats)) for call in (interpret, reference))
    return {"case": case, "seconds": ours, "NumPy f32 seconds": numpy, "times NumPy's": ours / numpy}


def rows(quick: bool) -> Iterator[Row]:
    for case in with_progress("cpu", list(CASES)):
        with tempfile.TemporaryDirectory() as cache:
            try:
                seconds, megabytes = in_a_process(__name__, case, cache)
                yield {"case": case, "seconds": seconds, "peak MB": megabytes}
            except subprocess.CalledProcessError as error:
                yield failed(case, error)
    for dtype in with_progress("cpu, graph level", ["f32", "f16", "bf16"]):
        yield _graph_row(dtype, repeats=1 if quick else 5)
