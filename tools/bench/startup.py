"""The `startup` suite: what a model costs the host under `torch.compile`, against the default back end.

Each side runs in two new processes: one with empty caches, and a second that finds them filled. The CPU
seconds of a first call include those of its threads and child processes. A ratio above 1 is in our favour.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...frontend.parallel import python_running
from ...frontend.torch_backend import backend
from . import networks
from .contest import CudaGraph, seconds_of
from .isolated import failed
from .measuring import SPREAD, ULPS, distance
from .report import Row, with_progress
from .workloads import BenchWorkload, Case, built

QUICK = ("vit_b16", "vit_b16_batch_1", "train_resnet18")
CACHES = ("WARPLOOM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
REPEATS = 10

Figures = dict[str, float]


def cases() -> dict[str, Case]:
    return networks.cases(0) | {"vit_b16_batch_1": partial(networks.vision, "vit_base_patch16_224", 1)}


def _step(workload: BenchWorkload, function: Any) -> list[Tensor]:
    """Return the function's result, or for a training step the gradients."""
    results = workload.step(function)
    return [results] if workload.trained is None else [x for x in results if x is not None]


def first_call(workload: BenchWorkload, function: Any) -> Figures:
    """Return the first call's seconds, and how far its results are from eager PyTorch's."""
    expected = torch.cat([x.flatten() for x in _step(workload, workload.function)])
    start, used = time.perf_counter(), sum(os.times()[:4])
    results = _step(workload, function)
    figures = {"wall": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - used}
    return figures | {"error": distance(torch.cat([x.flatten() for x in results]), expected)}


def time_case(name: str, ours: bool, later_calls: bool) -> None:
    """Print a case's figures. A training step is never replayed."""
    workload = built(cases()[name], "cuda")
    function = torch.compile(workload.function, dynamic=False, backend=backend if ours else "inductor")
    figures = first_call(workload, function)
    if later_calls:
        figures["plain"] = figures["replayed"] = seconds_of(
            step := partial(_step, workload, function), REPEATS
        )
        if not workload.trained:
            figures["replayed"] = CudaGraph(lambda: step()[0], [()], 1).seconds(REPEATS)
    print(f"\n{json.dumps(figures)}")


def cold_and_warm(name: str, ours: bool, later_calls: bool = True) -> list[Figures]:
    def figures(folder: str, later_calls: bool) -> Figures:
        code = f"from {__name__} import time_case; time_case{name, ours, later_calls}"
        command, environment = python_running(code)
        environment |= {cache: os.path.join(folder, cache) for cache in CACHES}
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # A pool's time would not be counted.
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    with tempfile.TemporaryDirectory() as folder:
        return [figures(folder, False), figures(folder, later_calls)]


def row_of(name: str, ours: list[Figures], peers: list[Figures]) -> Row:
    (cold, warm), (peer_cold, peer_warm) = ours, peers
    allowed = max(ULPS * torch.finfo(torch.bfloat16).eps, SPREAD * peer_cold["error"])
    if (error := max(cold["error"], warm["error"])) > allowed:
        return {
            "case": name,
            "failure": f"it is off by {error:.3g} of its size, and {allowed:.3g} is allowed",
        }
    row: Row = {
        "case": name,
        "cold CPU s": cold["cpu"],
        "cold CPU ratio": peer_cold["cpu"] / cold["cpu"],
        "warm CPU s": warm["cpu"],
        "warm CPU ratio": peer_warm["cpu"] / warm["cpu"],
        "warm wall ratio": peer_warm["wall"] / warm["wall"],
    }
    if "plain" in warm:
        row["plain over replayed"] = warm["plain"] / warm["replayed"]
        row["plain ratio"] = peer_warm["plain"] / warm["plain"]
    return row


def measure(name: str) -> Row:
    try:
        return row_of(name, cold_and_warm(name, ours=True), cold_and_warm(name, ours=False))
    except subprocess.CalledProcessError as error:
        return failed(name, error)


def rows(quick: bool) -> Iterator[Row]:
    return map(measure, with_progress("startup", QUICK if quick else list(cases())))
