"""`warploom-bench`: checks warploom's kernels, then times them against their peers in the same run."""

import json
from collections.abc import Sequence
from importlib import import_module

from ... import __version__
from ..command import ArgumentParser, ToolError, exit_status, write_whole
from .report import Row, table

TOOL = "warploom-bench"

# Each is a module here, with `rows(quick)`. They import torch, and so are loaded only when they run.
SUITES = {
    "gemm": "bf16 matrix products against cuBLAS",
    "shapes": "bf16 products of the shapes that models have, against cuBLAS",
    "random": "bf16 products of seeded random shapes, against cuBLAS",
    "formats": "fp8, int8, tf32, f32 and 2:4 sparse products against PyTorch's",
    "memory": "memory-bound kernels against torch.neg, eager PyTorch and torch.compile",
    "launch": "the host's time for a cached call, against Triton",
    "attention": "attention against PyTorch's cuDNN back end",
    "operators": "grouped and quantized products against cuBLAS, and convolution against cuDNN",
    "ampere": "sm_80 code against cuBLAS and PyTorch's FlashAttention-2 back end, on any card",
    "schedule": "what each scheduling step is worth, by leaving it out",
    "models": "a Llama 3 layer and its parts against torch.compile's default back end",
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
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    return exit_status(
        TOOL, lambda: _run(list(dict.fromkeys(options.suites or SUITES)), options.quick, options.json)
    )


def _run(suites: Sequence[str], quick: bool, path: str | None) -> int:
    card = None
    if set(suites) - {"compiler", "cpu"}:
        from .card import inspect_card

        card = inspect_card()
        print(card.summary(), flush=True)
    results: dict[str, list[Row]] = {}
    report = {"warploom": __version__, "quick": quick, "card": card and card._asdict(), "suites": results}
    for name in suites:
        results[name] = list(import_module(f".{name}", __name__).rows(quick))
        print(f"\n{name}: {SUITES[name]}\n{table(results[name])}", flush=True)
        if path:  # After every suite, so that an interrupted run keeps what it has.
            write_whole(path, json.dumps(report, indent=1).encode() + b"\n")
    if failures := sum("failure" in row for rows in results.values() for row in rows):
        raise ToolError(f"{failures} of the cases above failed, and have no figure")
    return 0
