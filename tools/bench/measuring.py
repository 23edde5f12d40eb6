"""Checks and times one PyTorch graph: eager, through `torch.compile`, and with warploom as its back end.

Each variant is captured in a CUDA graph, and the output of a replay is checked. A training step is called
directly instead. Only one worker times at once, but the others use the GPU meanwhile to compile and check.
Each figure is therefore the minimum over its rounds.
"""

import fcntl
import gc
import json
import os
import random
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from ...frontend.torch_backend import backend, leftovers, programs
from .contest import BURST_SECONDS, MAX_CALLS, QUICK_ROUNDS, CudaGraph, seconds_of
from .racing import module_of
from .report import Row
from .workloads import BenchWorkload, Case, built

EAGER, DEFAULT, OURS, OTHER = "eager", "torch.compile", "warploom", "other merge"
CONTESTANT_SECONDS = 0.1  # A slow contestant gets only the rounds that fit in this time, and at least one.
ULPS, LEAST_TOLERANCE = 4, 1e-4  # How far a result may be from a peer's, relative to its size,
SPREAD = 3  # or else how many times as far as the peers are from each other.


def distance(got: Tensor, expected: Tensor) -> float:
    """Return the error relative to `expected`, in the 2-norm or the max-norm, whichever is larger."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return inf
    if not expected.is_floating_point() or not expected.numel():
        return 0 if torch.equal(got, expected) else inf
    same = (got == expected) | (got.isnan() & expected.isnan())
    error, size = got.float().sub(expected).masked_fill_(same, 0), expected.float().nan_to_num(0, 0, 0)
    norms = [[float(torch.linalg.vector_norm(x, order)) for x in (error, size)] for order in (2, inf)]
    return max(wrong / max(whole, 1e-30) if wrong < inf else inf for wrong, whole in norms)


def fault(ours: Sequence[Tensor], peers: Sequence[Sequence[Tensor]], precision: torch.dtype) -> str | None:
    """Return what is wrong with our results, or None.

    `peers` are eager PyTorch's and maybe `torch.compile`'s.
    """
    if len(ours) != len(peers[0]):
        return f"there are {len(ours)} results, not {len(peers[0])}"
    for number, (got, *others) in enumerate(zip(ours, *peers)):
        spread = distance(others[-1], others[0])
        allowed = max(
            ULPS * torch.finfo(precision).eps, LEAST_TOLERANCE, SPREAD * spread if spread < inf else 0
        )
        if (error := min(distance(got, other) for other in others)) > allowed:
            return f"result {number} is off by {error:.3g} of its size, and {allowed:.3g} is allowed"
    return None


class _Entrant:
    """One way to run a workload. The constructor compiles the function and measures its memory."""

    def __init__(self, workload: BenchWorkload, function: Callable[..., Any]) -> None:
        self.workload, self.function = workload, function
        held, start = torch.cuda.memory_allocated(), time.perf_counter()
        self.step()
        self.first_seconds = time.perf_counter() - start
        torch.cuda.reset_peak_memory_stats()
        self.step()
        self.peak_bytes = torch.cuda.max_memory_allocated() - held
        self.graph = None if workload.trained else CudaGraph(self.step, [()], 1)
        self.run = self.graph.graph.replay if self.graph else self.step

    @property
    def is_one_launch(self) -> bool:
        return self.graph is not None and self.graph.launches() == 1

    def step(self) -> Any:
        return self.workload.step(self.function)

    def results(self, first_values: Mapping[int, Tensor]) -> list[Tensor]:
        """Run from the inputs' initial values, and return the outputs followed by the inputs that it
        modifies.
        """
        changed = [self.workload.inputs[position].copy_(value) for position, value in first_values.items()]
        if not self.graph:  # Gradients count as one result, since some are nothing but rounding errors.
            return [torch.cat([x.flatten() for x in self.step() if x is not None])]
        self.run()
        outputs = [x for x in tree_leaves(self.graph.outputs[-1]) if isinstance(x, Tensor)]
        return [x.clone() if changed else x for x in (*outputs, *changed)]


def _least_seconds(entrants: Mapping[str, _Entrant]) -> dict[str, float]:
    least = {name: seconds_of(entrant.run, 1) for name, entrant in entrants.items()}
    for done in range(1, QUICK_ROUNDS + 1):
        for name in random.sample(list(least), len(least)):
            if done * least[name] < CONTESTANT_SECONDS:
                repeats = max(1, min(round(BURST_SECONDS / least[name]), MAX_CALLS))
                least[name] = min(least[name], seconds_of(entrants[name].run, repeats))
    return least


def predicted_seconds(step: Callable[[], object]) -> float:
    """The sum of what `explain` predicts for each program that a step calls."""
    programs(clear=True)
    step()
    return sum(each.calls * each.explain().data["seconds"] for each in programs(clear=True))


def _compilers(workload: BenchWorkload, quick: bool) -> dict[str, dict[str, Any]]:
    """The keywords of `torch.compile` for each entrant. Ours comes last."""
    peer = {"mode": "max-autotune-no-cudagraphs"} if workload.merged else {}
    compilers: dict[str, dict[str, Any]] = {} if quick else {DEFAULT: peer}
    return compilers | {OURS: {"backend": backend}}


def _merging(entrants: Mapping[str, _Entrant], seconds: Mapping[str, float], resident: int) -> Row:
    merged, separate = (OURS, OTHER) if entrants[OURS].is_one_launch else (OTHER, OURS)
    return {
        "merged by default": "yes" if merged == OURS else "no",
        "merged over unmerged": seconds[separate] / seconds[merged],
        "TB/s of all tensors": resident / seconds[OURS] / 1e12,
        "workspace and results, % of tensors": 100 * entrants[merged].peak_bytes / resident,
    }


def measure(case: Case, quick: bool, lock: str) -> Iterator[Row]:
    """Yield the case's row a few figures at a time. `stage` names the work that comes next."""
    held, workload = torch.cuda.memory_allocated(), built(case, "cuda")
    resident = torch.cuda.memory_allocated() - held
    yield {"stage": "running eagerly"}
    before = [(x._version, x.clone()) for x in workload.inputs]
    entrants = {EAGER: _Entrant(workload, workload.function)}
    first = {i: value for i, (version, value) in enumerate(before) if workload.inputs[i]._version != version}
    del before
    for name, settings in _compilers(workload, quick).items():
        yield {"stage": f"compiling with {name}"}
        torch.cuda.empty_cache()
        function = torch.compile(workload.function, dynamic=workload.dynamic, **settings)
        entrants[name] = _Entrant(workload, function)
    if workload.merged:
        yield {"stage": "compiling with the other choice of `merge`"}
        options: dict[str, Any] = {"merge": not entrants[OURS].is_one_launch}
        other = torch.compile(workload.function, dynamic=False, backend=backend, options=options)
        entrants[OTHER] = _Entrant(workload, other)
    yield {"stage": "checking"}
    peers = [entrants[name].results(first) for name in (EAGER, DEFAULT) if name in entrants]
    if workload.merged and quick:  # Only a second peer shows how far rounding alone takes a deep model.
        with sdpa_kernel(SDPBackend.MATH):
            peers.append(_Entrant(workload, workload.function).results(first))
    for name in (x for x in (OURS, OTHER) if x in entrants):
        if failure := fault(entrants[name].results(first), peers, workload.precision):
            yield {"failure": failure if name == OURS else f"with the other choice of `merge`, {failure}"}
            return
    del peers
    torch.cuda.empty_cache()
    yield {"stage": "timing"}
    with open(lock) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        seconds = _least_seconds(entrants)
    compiled, left = {name: x for name, x in entrants.items() if name != EAGER}, leftovers()
    yield {
        "ratio": min(value for name, value in seconds.items() if name in (EAGER, DEFAULT)) / seconds[OURS],
        **(_merging(entrants, seconds, resident) if workload.merged else {}),
        **{f"{name} us": value * 1e6 for name, value in seconds.items()},
        "predicted us": "",
        **{f"{name} launches": str(x.graph.launches() if x.graph else "") for name, x in compiled.items()},
        **{f"{name} MB": (resident + x.peak_bytes) / 2**20 for name, x in compiled.items()},
        **{f"{name} compile s": x.first_seconds for name, x in compiled.items()},
        "left to PyTorch": ", ".join(dict.fromkeys(x.op.removeprefix("aten.") for x in left)),
        "stage": "predicting",
    }
    yield {"predicted us": predicted_seconds(entrants[OURS].step) * 1e6}


def serve() -> None:
    """For each request on standard input, print its row as it grows. The final version has no `stage`."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print too.
    send = partial(print, file=answers, flush=True)
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark = True
    for question in map(json.loads, sys.stdin):
        row: Row = {"case": question["name"], "stage": "building"}
        send(json.dumps(row))
        try:
            case = module_of(question["suite"]).cases(question["seed"])[question["name"]]
            for figures in measure(case, question["quick"], question["lock"]):
                send(json.dumps(row := row | figures))
        except Exception as error:
            reason = " ".join(traceback.format_exception_only(error)[0].split())
            row["failure"] = f"while {row['stage']}: {reason:.300}"
        del row["stage"]
        send(json.dumps(row))
        torch.compiler.reset()
        leftovers(clear=True)
        gc.collect()
        torch.cuda.empty_cache()
