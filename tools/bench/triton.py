"""The `triton` suite: the same Triton source on warploom and on Triton's own back end.

Each side autotunes the kernels for itself. A case fails if any of its kernels falls back to Triton.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from statistics import median
from typing import Any

import torch

from ...errors import WarploomError
from ...frontend import triton_backend
from ..command import ToolError
from . import launch
from .contest import QUICK_ROUNDS, Check, Inputs, close_to, compared, contest, normal, rotating, seconds_of
from .measuring import fault
from .report import Row, with_progress
from .triton_libraries import LIGER, LINEAR_ATTENTION, Sizes, built

MATMULS = (*((n, n, n) for n in (1024, 2048, 4096, 8192)), (4096, 14336, 4096), (4096, 4096, 14336))
ATTENTION = 4, 32, 4096, 128
STEPS = 3  # In each timed round of a library's op.


def _ours(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with triton_backend.enabled():
            return function(*arguments)

    return run


def _own_kernel(
    case: str, function: Callable[..., Any], inputs: list[Inputs], check: Check, work: float, quick: bool
) -> Row:
    def output(*arguments: torch.Tensor) -> torch.Tensor:
        return function(*arguments)[0]

    scores = contest({"Triton": output, "ours": _ours(output)}, inputs, check, quick)
    return compared(case, scores, work / 1e12, "TFLOP/s", {"ratio": ("ours", "Triton")})


def _matmul(m: int, n: int, k: int, quick: bool) -> Row:
    from .triton_peer import matmul

    inputs = rotating(lambda: (normal(m, k), normal(k, n)))
    check = close_to(inputs[0][0].double() @ inputs[0][1].double())
    return _own_kernel(f"pointer matmul, {m}x{n}x{k}", matmul, inputs, check, 2 * m * n * k, quick)


def _attention(causal: bool, quick: bool) -> Row:
    from .triton_peer import attention

    inputs, (batch, heads, length, features) = (
        rotating(lambda: tuple(normal(*ATTENTION) for _ in range(3))),
        ATTENTION,
    )
    q, k, v = (x.float() for x in inputs[0])
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    case, work = (
        f"pointer attention{', causal' * causal}",
        4 * batch * heads * length**2 * features / (1 + causal),
    )
    return _own_kernel(case, partial(attention, causal=causal), inputs, close_to(expected, 0.1), work, quick)


def _library(name: str, heading: str, quick: bool) -> Row:
    """Time a forward and a backward pass. Some ops wait for the GPU, so they are called and not replayed.

    Small ops are bound by the host, and waking autograd's thread would vary their time by a third.
    """
    sides, results, cotangents = {"Triton": nullcontext, "ours": triton_backend.enabled}, {}, []
    for side, context in sides.items():
        with context():
            built(name, Sizes(), "cuda").step(cotangents)  # Autotuning may run a kernel in place many times.
            torch.manual_seed(1)
            results[side] = built(name, Sizes(), "cuda").step([torch.randn_like(x) for x in cotangents])
    if failure := fault(results.pop("ours"), [results.pop("Triton")], Sizes().dtype):
        return {"case": name, "failure": failure}
    step, times = partial(built(name, Sizes(), "cuda").step, cotangents), {side: [] for side in sides}
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(3 if quick else QUICK_ROUNDS):
            for side, context in sides.items():
                with context():
                    times[side].append(seconds_of(step, STEPS))
    theirs, ours = map(median, times.values())
    return {"case": name, "Triton us": theirs * 1e6, "ours us": ours * 1e6, f"{heading} ratio": theirs / ours}


def _launch(case: str, sizes: range, quick: bool) -> Row:
    from .triton_peer import saxpy

    kernel: Any = saxpy
    groups = cycle([(size, *(normal(size, dtype=torch.float32) for _ in range(3))) for size in sizes])

    def run() -> None:
        size, x, y, out = next(groups)
        kernel[(-(-size // launch.BLOCK),)](2.0, x, y, out, size, BLOCK=launch.BLOCK)

    return launch.timed(case, {"warploom": run, "Triton": run}, quick, {"warploom": triton_backend.enabled})


CASES: dict[str, Callable[[bool], Row]] = {
    "attention": partial(_attention, False),
    "attention, causal": partial(_attention, True),
    **{f"matmul {'x'.join(map(str, sizes))}": partial(_matmul, *sizes) for sizes in MATMULS},
    "launch": partial(_launch, "a launch", range(launch.SIZE, launch.SIZE + 1)),
    "launch, new sizes": partial(_launch, "a launch with new sizes", range(1024, 9000, 8)),
    **{name: partial(_library, name, "linear attention") for name in LINEAR_ATTENTION},
    **{name: partial(_library, name, "Liger") for name in LIGER},
}


def rows(quick: bool) -> Iterator[Row]:
    if missing := [name for name in ("triton", "liger_kernel", "fla") if find_spec(name) is None]:
        raise ToolError(
            f"the triton suite cannot import {missing[0]}; install triton, liger-kernel and fla-core"
        )
    for name in with_progress("triton", list(CASES)):
        try:
            row = CASES[name](quick)
        except (WarploomError, torch.OutOfMemoryError) as error:
            row = Row(case=name, failure=str(error))
        if left := triton_backend.fallbacks(clear=True):
            row = Row(case=name, failure=f"it fell back to Triton: {left[0]}")
        yield row
        torch.cuda.empty_cache()
