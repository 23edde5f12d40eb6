"""The `schedule` suite: what each step of the schedule is worth, by leaving it out."""

from collections.abc import Iterator
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.registry import context
from ...frontend import language as wl
from ...kernel_library.attending import AttentionOptions, prefill
from ...kernel_library.attention import TILES
from ...lowering.pipelines import pipeline
from ...passes.asynchronous.schedule import AsyncSchedule
from ...passes.options import Options
from ...passes.tile.persist import Persist
from .attention import CASES, as_good_as_cudnn
from .contest import Score, close_to, contest, normal, rotating
from .preparing import load_ahead, prepared
from .report import Row

WHOLE = "the whole schedule"
CHANGES: dict[str, dict[str, ModulePass | None]] = {
    WHOLE: {},
    "no ping-pong": {AsyncSchedule.name: AsyncSchedule(turns=False)},
    "no pipelined matmul, no ping-pong": {AsyncSchedule.name: AsyncSchedule(overlap=False)},
    "no masked blocks skipped": {"tile-narrow-loops": None},
    "every block masked": {"tile-guard-masks": None},
    "a branch for the mask, one loop": {"async-split-loops": None},
    "scale not folded into exp2": {"tile-fold-exponentials": None},
    "row sums reduced across threads each step": {"tile-defer-sums": None},
    "tiles in plain order": {Persist.name: Persist(balance=False)},
}
"""For each variant, the passes that it replaces or drops."""

EPILOGUE_SHAPES = [(8192, 8192, 512), (8192, 4096, 1024), (4096, 4096, 4096)]
EPILOGUE_SCHEDULES = {
    "ping-pong, 128x128": {"BN": 128},
    "cooperative, 128x128": {"BN": 128, "warps": 8},
    "cooperative, 128x256": {"BN": 256},
}


@wl.kernel
def _linear_gelu(a: Any, b: Any, BN: wl.Const) -> Any:
    c = wl.empty((a.shape[0], b.shape[1]), a.dtype)
    for i, j in wl.grid(c.shape, step=(128, BN)):
        x = wl.zeros((128, BN), wl.f32)
        for k in range(0, a.shape[1], 64):
            x += a.load((i, k), (128, 64)) @ b.load((k, j), (64, BN))
        c.store((i, j), 0.5 * x * (1 + wl.erf(x * 0.5**0.5)))
    return c


def _lowered(source: ModuleOp, changes: dict[str, ModulePass | None]) -> ModuleOp:
    module = source.clone()
    for step in pipeline("async", Options(), "tile"):
        if chosen := changes.get(step.name, step):
            chosen.apply(context(), module)
    return module


def _rows(case: str, scores: dict[str, Score], teraflop: float) -> Iterator[Row]:
    first = next(iter(scores.values())).burst
    for name, score in scores.items():
        row: Row = {"case": f"{case}: {name}"}
        if score.burst and first:
            yield row | {"TFLOP/s": teraflop / score.burst, "share": first / score.burst}
        else:
            yield row | {"failure": score.failure or "the first variant failed"}


def rows(quick: bool) -> Iterator[Row]:
    for case in (case for case in CASES if case.causal and case.keys == 4096 and case.dimension <= 128):
        inputs, dim = rotating(case.inputs), case.dimension
        source = prefill.trace(
            *inputs[0], None, None, AttentionOptions(dim**-0.5, causal=True), dim, (*TILES[dim], dim)
        )[0]
        programs = prepared({name: (_lowered(source, changes), {}) for name, changes in CHANGES.items()})
        load_ahead([(program, inputs[0]) for program in programs.values()])
        yield from _rows(
            str(case), contest(programs, inputs, as_good_as_cudnn(case, inputs[0])), case.teraflop
        )
    sample = normal(128, 128), normal(128, 128)
    programs = prepared(
        {name: _linear_gelu.trace(*sample, **how)[:2] for name, how in EPILOGUE_SCHEDULES.items()}
    )
    load_ahead([(program, sample) for program in programs.values()])
    for m, n, k in EPILOGUE_SHAPES:
        inputs = rotating(lambda m=m, n=n, k=k: (normal(m, k), normal(k, n)))
        check = close_to(torch.nn.functional.gelu(inputs[0][0].double() @ inputs[0][1].double()))
        yield from _rows(f"GELU of {m}x{n}x{k}", contest(programs, inputs, check), 2 * m * n * k / 1e12)
