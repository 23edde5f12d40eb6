"""The `startup` suite: what a model costs the host under `torch.compile`, against the default back end.

Each figure comes from a new process: one with empty caches, a second that finds them filled, and a third with
`dynamic=True`. A ratio above 1 is in warploom's favour. A training step is never replayed.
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

from ...frontend.parallel import python_running
from ...frontend.torch_backend import backend
from . import networks
from .contest import CudaGraph, seconds_of
from .isolated import failed
from .report import Row, with_progress
from .workloads import Case, built

QUICK = ("vit_b16", "vit_b16_batch_1", "swin_tiny")
CACHES = ("WARPLOOM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
REPEATS = 10


def cases() -> dict[str, Case]:
    return networks.cases(0) | {"vit_b16_batch_1": partial(networks.vision, "vit_base_patch16_224", 1)}


def time_case(name: str, ours: bool, dynamic: bool) -> None:
    """Print a case's figures. The processor time includes that of the worker processes that have ended."""
    workload = built(cases()[name], "cuda")
    function = torch.compile(workload.function, dynamic=dynamic, backend=backend if ours else "inductor")
    model = workload.trained

    @torch.set_grad_enabled(model is not None)
    def step() -> Any:
        result = function(*workload.inputs)
        return torch.autograd.grad(result, [*model.parameters()], allow_unused=True) if model else result

    start, used = time.perf_counter(), sum(os.times()[:4])
    step()
    figures = {"first": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - used}
    figures["plain"] = seconds_of(step, REPEATS)
    figures["replayed"] = figures["plain"] if model else CudaGraph(step, [()], 1).seconds(REPEATS)
    print(f"\n{json.dumps(figures)}")


def _figures(name: str, ours: bool, dynamic: bool, folder: str) -> dict[str, float]:
    command, environment = python_running(f"from {__name__} import time_case; time_case{name, ours, dynamic}")
    environment |= {cache: os.path.join(folder, cache) for cache in CACHES}
    environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # Its pool of workers outlives the call.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def measure(name: str) -> Row:
    try:
        with tempfile.TemporaryDirectory() as folder:
            cold, warm, dynamic = (
                [_figures(name, ours, is_dynamic, os.path.join(folder, str(ours))) for ours in (True, False)]
                for is_dynamic in (False, False, True)
            )
    except subprocess.CalledProcessError as error:
        return failed(name, error)
    return {
        "case": name,
        "cold CPU s": cold[0]["cpu"],
        "cold ratio": cold[1]["cpu"] / cold[0]["cpu"],
        "warm s": warm[0]["first"],
        "warm CPU ratio": warm[1]["cpu"] / warm[0]["cpu"],
        "warm ratio": warm[1]["first"] / warm[0]["first"],
        "plain over replayed": warm[0]["plain"] / warm[0]["replayed"],
        "plain ratio": warm[1]["plain"] / warm[0]["plain"],
        "dynamic compile s": dynamic[0]["first"],
        "dynamic ratio": dynamic[1]["replayed"] / dynamic[0]["replayed"],
    }


def rows(quick: bool) -> Iterator[Row]:
    return map(measure, with_progress("startup", QUICK if quick else list(cases())))
