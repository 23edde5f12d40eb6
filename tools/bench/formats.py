"""The `formats` suite: fp8, int8, tf32, f32 and 2:4 sparse matmuls against PyTorch's. B is [N,K]."""

# PyTorch has these matmuls only under private names.
# pyright: reportPrivateImportUsage=false

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ... import kernels
from ...kernel_library.scaled import BLOCK
from .contest import Check, Contestant, Inputs, close_to, compared, contest, normal, rotating
from .preparing import compile_ahead
from .report import Row, with_progress

INT8_SPREAD = 20  # The deviation of the random integers.
# The errors allowed, relative to the typical result. fp8 fails if it is never promoted to an f32 accumulator.
FP8_FLOOR, TF32_FLOOR = 3e-3, 5e-3


class DTypeCase(NamedTuple):
    name: str
    size: int
    make: Callable[[int], Inputs]
    peer: Contestant
    ours: Any
    floor: float = 1e-3
    tf32: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.size}x{self.size}x{self.size}"

    @property
    def keywords(self) -> dict[str, Any]:
        return {"tf32": True} if self.tf32 else {}


def _pair(size: int, dtype: torch.dtype, spread: float = 1) -> Inputs:
    a, b = ((normal(size, size, dtype=torch.float32) * spread).to(dtype) for _ in range(2))
    return a, b.T


def _scaled(size: int, a_shape: tuple[int, ...] = (), b_shape: tuple[int, ...] = ()) -> Inputs:
    scales = (torch.ones(shape, device="cuda") for shape in (a_shape, b_shape))
    return (*_pair(size, torch.float8_e4m3fn), *scales)


def _blocks(size: int) -> Inputs:
    """Make 1 x 128 block scales for A and 128 x 128 block scales for B, in PyTorch's layout."""
    a, b, a_scale, b_scale = _scaled(size, (size // BLOCK, size), (size // BLOCK, size // BLOCK))
    return a, b, a_scale.T, b_scale.T


def _cases(size: int) -> list[DTypeCase]:
    scaled_mm, floats = (
        partial(torch._scaled_mm, out_dtype=torch.bfloat16),
        partial(_pair, dtype=torch.float32),
    )
    fp8 = {
        "fp8": _scaled,
        "fp8 by row": lambda size: _scaled(size, (size, 1), (1, size)),
        "fp8 by block": _blocks,
    }
    return [
        *(
            DTypeCase(name, size, make, scaled_mm, kernels.scaled_matmul, FP8_FLOOR)
            for name, make in fp8.items()
        ),
        DTypeCase(
            "int8", size, partial(_pair, dtype=torch.int8, spread=INT8_SPREAD), torch._int_mm, kernels.matmul
        ),
        DTypeCase("tf32", size, floats, torch.matmul, kernels.matmul, TF32_FLOOR, tf32=True),
        DTypeCase("f32", size, floats, torch.matmul, kernels.matmul),
    ]


def _check(expected: torch.Tensor, floor: float) -> Check:
    close = close_to(expected, floor)

    def check(output: torch.Tensor) -> str | None:
        if output.is_floating_point():
            return close(output)
        return None if (output == expected).all() else "some elements are wrong"

    return check


def _row(
    name: str, size: int, contestants: dict[str, Contestant], inputs: list[Inputs], check: Check, quick: bool
) -> Row:
    scores = contest(contestants, inputs, check, quick)
    return compared(name, scores, 2 * size**3 / 1e12, "TFLOP/s", {"ratio": ("warploom", "peer")})


def _dense(case: DTypeCase, quick: bool) -> Row:
    inputs = rotating(partial(case.make, case.size))
    check = _check(inputs[0][0].double() @ inputs[0][1].double(), case.floor)
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, case.tf32
    try:
        contestants: dict[str, Contestant] = {"warploom": partial(case.ours, **case.keywords)}
        with suppress(RuntimeError):  # Older libraries have no scales by block. The row then has no ratio.
            case.peer(*inputs[0])
            contestants["peer"] = case.peer
        return _row(str(case), case.size, contestants, inputs, check, quick)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _sparse(size: int, quick: bool) -> Row:
    """One set of inputs is already larger than the cache."""
    a, b = _pair(size, torch.bfloat16)
    a = kernels.prune(a)
    packed = torch._cslt_compress(a)
    contestants = {
        "peer": lambda _, __, b: torch._cslt_sparse_mm(packed, b),
        "warploom": kernels.sparse_matmul,
    }
    inputs, check = [(*kernels.compress(a), b)], close_to(a.double() @ b.double())
    return _row(f"2:4 bf16 {size}x{size}x{size}", size, contestants, inputs, check, quick)


def rows(quick: bool) -> Iterator[Row]:
    large = [case for case in _cases(8192) if not quick or case.name in ("fp8", "int8", "tf32")]
    cases = [*_cases(4096), *large]
    compile_ahead([(case.ours, case.make(case.size), case.keywords) for case in cases])
    for case in with_progress("formats", cases):
        yield _dense(case, quick)
    yield _sparse(8192, quick)
