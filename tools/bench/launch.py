"""The `launch` suite: the host's time for one call of a small kernel that is already compiled.

A batch of calls fits in the driver's queue, so the GPU's own time does not count.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import count, cycle
from typing import Any

import torch

from ... import Const, grid, kernel, program_id
from ..command import ToolError
from .contest import medians, normal
from .report import Row, with_progress

SIZE, BLOCK = 4096, 1024
BATCH = 200
ADDRESSES = 5001  # More than a kernel's launch cache holds.
TENSORS = 146
QUICK_ROUNDS, ROUNDS = 11, 41


@kernel
def saxpy(alpha: Any, x: Any, y: Any, out: Any, BLOCK: Const = BLOCK) -> None:
    for i in grid(x.shape[0], step=BLOCK):
        out.store((i,), alpha * x.load((i,), (BLOCK,)) + y.load((i,), (BLOCK,)))


@kernel
def by_program_id(alpha: Any, x: Any, y: Any, out: Any, BLOCK: Const = BLOCK) -> None:
    at = (program_id(0) * BLOCK,)
    out.store(at, alpha * x.load(at, (BLOCK,)) + y.load(at, (BLOCK,)))


def rows(quick: bool) -> Iterator[Row]:
    if find_spec("triton") is None:
        raise ToolError("the launch suite compares with Triton; install triton")
    from . import triton_peer

    peer: Any = triton_peer.saxpy
    x, y, out = (normal(SIZE, dtype=torch.float32) for _ in range(3))
    program, blocks, steps = saxpy.compile(2.0, x, y, out), (SIZE // BLOCK,), count(2.0)

    def triton() -> None:
        peer[blocks](2.0, x, y, out, SIZE, BLOCK=BLOCK)

    cases: dict[str, Callable[[], object]] = {
        "@wl.kernel": lambda: saxpy(2.0, x, y, out),
        "@wl.kernel, with a keyword": lambda: saxpy(2.0, x, y, out, BLOCK=BLOCK),
        "kernel[function]": lambda: by_program_id[lambda meta: (SIZE // meta["BLOCK"],)](2.0, x, y, out),
        "a program": lambda: program(2.0, x, y, out),
    }
    for case in with_progress("launch", list(cases)):
        calls = {"warploom": cases[case], "Triton": triton}
        if wrong := [name for name, call in calls.items() if not _is_right(call, x, y, out)]:
            yield {"case": case, "failure": f"{' and '.join(wrong)} gave a wrong result"}
        else:
            yield timed(case, calls, quick)
    changing = {
        "warploom": lambda: saxpy(next(steps), x, y, out),
        "Triton": lambda: peer[blocks](next(steps), x, y, out, SIZE, BLOCK=BLOCK),
    }
    yield timed("a new scalar at every call", changing, quick)
    pool = normal(SIZE + 4 * ADDRESSES, dtype=torch.float32)
    windows = cycle([pool[4 * n : 4 * n + SIZE] for n in range(ADDRESSES)])
    moving = {
        "warploom": lambda: saxpy(2.0, next(windows), y, out),
        "Triton": lambda: peer[blocks](2.0, next(windows), y, out, SIZE, BLOCK=BLOCK),
    }
    yield timed("a new address at every call", moving, quick)
    both = {
        "warploom": lambda: saxpy(next(steps), next(windows), y, out),
        "Triton": lambda: peer[blocks](next(steps), next(windows), y, out, SIZE, BLOCK=BLOCK),
    }
    yield timed("a new scalar and address", both, quick)
    # As in an optimiser, whose step changes after each pass over a model's tensors.
    groups = [[normal(768 << n % 4, dtype=torch.float32) for _ in range(3)] for n in range(TENSORS)]
    passes = ((step, *group) for step in steps for group in groups)

    def triton_each(step: float, x: torch.Tensor, *others: torch.Tensor) -> None:
        peer[(-(-len(x) // BLOCK),)](step, x, *others, len(x), BLOCK=BLOCK)

    each = {"warploom": lambda: saxpy(*next(passes)), "Triton": lambda: triton_each(*next(passes))}
    yield timed(f"{TENSORS} tensors in turn", each, quick)


def _is_right(call: Callable[[], object], x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> bool:
    out.fill_(float("nan"))
    call()
    return torch.equal(out, 2 * x + y)  # Doubling is exact, so a fused multiply-add changes nothing.


def timed(
    case: str, calls: Mapping[str, Callable[[], object]], quick: bool, contexts: Mapping[str, Any] = {}
) -> Row:
    """`contexts` may have a function that gives the context manager in which a call is to be made."""

    def seconds(name: str) -> float:
        call = calls[name]
        with contexts.get(name, nullcontext)():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BATCH):
                call()
            return (time.perf_counter() - start) / BATCH

    times = medians(list(calls), seconds, QUICK_ROUNDS if quick else ROUNDS)
    ours, theirs = times["warploom"] * 1e6, times["Triton"] * 1e6
    return {"case": case, "warploom us": ours, "Triton us": theirs, "share of Triton's time": ours / theirs}
