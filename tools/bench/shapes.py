"""The `shapes` suite: bf16 matmuls with shapes from real models, untuned, against cuBLAS."""

from collections.abc import Iterator, Sequence

import torch

from ... import kernels
from . import sources
from .contest import close_to, compared, contest, normal, rotating
from .gemm import GemmCase
from .preparing import compile_ahead, load_ahead, prepared
from .report import Row, with_progress

SHAPES = [
    *((size,) * 3 for size in (1024, 2048, 4096, 8192)),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (4096, 6144, 4096),
    (512, 4096, 4096),
    (128, 14336, 4096),
    (16, 4096, 4096),
    (1, 14336, 4096),
    (3000, 5000, 1000),
    (256, 256, 32768),
]
BATCHES = [(64, 512, 512, 512), (256, 128, 128, 64), (32, 16, 4096, 128)]
RATIOS = {"ratio": ("fixed", "cuBLAS"), "? ratio": ("?", "cuBLAS"), "matmul ratio": ("matmul", "cuBLAS")}


def against_cublas(
    suite: str, shapes: Sequence[tuple[int, ...]], quick: bool, with_library: bool = True
) -> Iterator[Row]:
    """Time `linalg` matmuls with fixed and with `?` shapes, and maybe `kernels.matmul`, against cuBLAS."""
    cases = [GemmCase(m, n, k, "kn") for m, n, k in shapes]
    texts: dict[GemmCase | str, str] = {"?": sources.gemm(None, None, None)}
    programs = prepared(
        {name: (text, {}) for name, text in (texts | {x: sources.gemm(*x) for x in cases}).items()}
    )
    load_ahead([(programs[name], case.inputs()) for case in cases for name in (case, "?")])
    library = {"matmul": kernels.matmul} if with_library else {}
    compile_ahead([(function, case.inputs(), {}) for function in library.values() for case in cases])
    for case in with_progress(suite, cases):
        inputs = rotating(case.inputs)
        check = close_to(case.cublas(*(x.double() for x in inputs[0])))
        ours = {"fixed": programs[case], "?": programs["?"], **library}
        # cuBLAS may round split-K partial results to bf16, which would fail the check.
        scores = contest(ours, inputs, check, quick, yardsticks={"cuBLAS": case.cublas})
        yield compared(f"{case.m}x{case.n}x{case.k}", scores, case.teraflop, "TFLOP/s", RATIOS)


def _batched(batch: int, m: int, n: int, k: int) -> Row:
    inputs = rotating(lambda: (normal(batch, m, k), normal(batch, k, n)))
    check = close_to(torch.bmm(*(x.double() for x in inputs[0])))
    scores = contest({"matmul": kernels.matmul}, inputs, check, False, yardsticks={"cuBLAS": torch.bmm})
    return compared(f"{batch} of {m}x{n}x{k}", scores, 2 * batch * m * n * k / 1e12, "TFLOP/s", RATIOS)


def rows(quick: bool) -> Iterator[Row]:
    yield from against_cublas("shapes", SHAPES, quick)
    if not quick:
        yield from (_batched(*shape) for shape in with_progress("batches", BATCHES))
