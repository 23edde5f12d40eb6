"""`warploom-bench`: checks warploom's kernels, then times them against their peers in the same run."""

import json
import time
from collections.abc import Sequence
from importlib.util import find_spec

from ... import __version__
from ..command import ArgumentParser, ToolError, exit_status, write_whole
from . import racing
from .report import Row, line, note, table

TOOL = "warploom-bench"

# Each suite is a module here. They import torch, and so are loaded only when they run.
# These suites define `cases(seed)`, and `racing` runs them.
RACES = {
    "graphs": "small PyTorch graphs against the better of eager PyTorch and torch.compile",
    "random-graphs": "100 seeded random PyTorch graphs against the same",
    "convolutions": "40 seeded random convolutions and a block of a diffusion U-Net, against the same",
    "training": "forward and backward passes against the same, with their peak memory",
    "networks": "whole models against the same (needs transformers and timm)",
    "dynamic-networks": "the same models, with dynamic=True on both sides",
    "decoders": "decoders and a recurrence as one merged kernel, against unmerged ones and torch.compile",
}
# The others have `rows(quick)`.
SUITES = {
    "gemm": "bf16 matmuls against cuBLAS",
    "shapes": "bf16 matmuls with shapes from real models, against cuBLAS",
    "random": "bf16 matmuls of seeded random shapes, against cuBLAS",
    "formats": "fp8, int8, tf32, f32 and 2:4 sparse matmuls against PyTorch's",
    "memory": "memory-bound kernels against torch.neg, eager PyTorch and torch.compile",
    "launch": "the host's time for a cached call, against Triton",
    "serving": "matmuls of ever new heights against cuBLAS, and the memory that 100,000 new shapes take",
    "startup": "the compile time and host time of whole models, against torch.compile's default back end",
    "attention": "attention against PyTorch's cuDNN back end",
    "attention-backward": "the gradients of attention against the same",
    "operators": "grouped and quantized matmuls against cuBLAS, and convolution against cuDNN",
    "language": "plainly written kernels of the tile language against Triton and PyTorch",
    "ampere": "sm_80 code against cuBLAS and PyTorch's FlashAttention-2 back end, on any card",
    "schedule": "what each scheduling step is worth, by leaving it out",
    "models": "a Llama 3 layer and its parts against torch.compile's default back end",
    "triton": "Triton kernels against the same source on Triton (needs liger-kernel and fla-core)",
    **RACES,
    "xla": "a transformer block in JAX and its gradient, against XLA (needs JAX and the extra stablehlo)",
    "model": "the times that warploom-explain predicts, against measured ones",
    "compiler": "the time and memory that compiling takes (needs no GPU)",
    "cpu": "the interpreter's time and memory on matmuls (needs no GPU)",
}


def main(arguments: Sequence[str] | None = None) -> int:
    suites = "; ".join(f"{name}: {text}" for name, text in SUITES.items())
    parser = ArgumentParser(prog=TOOL, description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"all by default. {suites}")
    parser.add_argument("--json", metavar="FILE", help="also write the figures here")
    parser.add_argument(
        "--quick", action="store_true", help="bursts only, fewer rounds, and no torch.compile"
    )
    parser.add_argument(
        "--deadline",
        type=float,
        metavar="SECONDS",
        help="stop after this long, and report what has been timed",
    )
    races = parser.add_argument_group(f"for {', '.join(RACES)}")
    races.add_argument(
        "--cases", nargs="+", metavar="NAME", default=["*"], help="only these; * and ? are wildcards"
    )
    races.add_argument("--skip", nargs="+", metavar="NAME", default=[], help="all but these")
    races.add_argument("--seed", type=int, default=0, help="the seed of the random graphs")
    races.add_argument("--jobs", type=int, metavar="N", help="how many cases compile in parallel")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    for name in ("jobs", "deadline"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be above 0")
    suites = list(dict.fromkeys(options.suites or (SUITES if options.cases == ["*"] else RACES)))
    deadline = time.monotonic() + (options.deadline or float("inf"))
    race = racing.Race(options.quick, options.seed, options.cases, options.skip, options.jobs, deadline)
    return exit_status(TOOL, lambda: _run(suites, race, options.json))


def _check_patterns(suites: Sequence[str], race: racing.Race) -> None:
    if find_spec("torch") is None:  # `inspect_card` reports that.
        return
    for pattern in (x for x in (*race.cases, *race.skip) if x != "*"):
        if not any(racing.Race(cases=[pattern]).names(suite) for suite in suites if suite in RACES):
            names = " ".join(
                name for suite in suites if suite in RACES for name in racing.Race().names(suite)
            )
            choices = f"choose from {names}" if names else f"only {', '.join(RACES)} have named cases"
            raise ToolError(f"there is no case {pattern!r}; {choices}")


def _run(suites: Sequence[str], race: racing.Race, path: str | None) -> int:
    _check_patterns(suites, race)
    card = None
    if set(suites) - {"compiler", "cpu"}:
        from .card import inspect_card

        card = inspect_card()
        print(card.summary(), flush=True)
    results: dict[str, list[Row]] = {}
    report = {
        "warploom": __version__,
        "quick": race.quick,
        "seed": race.seed,
        "card": card and card._asdict(),
    }
    for name in suites:
        if time.monotonic() >= race.deadline:
            note(f"{name}: the deadline came before this suite")
            continue
        rows = results[name] = []
        for row in racing.rows(name, race) if name in RACES else racing.module_of(name).rows(race.quick):
            rows.append(row)
            if path:  # After every row, so that an interrupted run keeps what it has.
                write_whole(path, json.dumps({**report, "suites": results}, indent=1).encode() + b"\n")
            if name in RACES:
                note(line(row))
            elif time.monotonic() >= race.deadline:
                note(f"{name}: the deadline came after {row['case']}")
                break
        if name in RACES:
            order = race.names(name)
            rows.sort(key=lambda row: order.index(str(row["case"])))
        print(f"\n{name}: {SUITES[name]}\n{table(rows)}", flush=True)
    if failures := sum("failure" in row for rows in results.values() for row in rows):
        raise ToolError(f"{failures} of the cases above failed, and have no figure")
    return 0
