"""The `compiler` suite: what compiling and interpreting cost on the host, with imports left out.

Each figure comes from a process of its own, so that no cache in memory helps and the peak memory is its own.
"""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...dialects.registry import DIALECTS
from ...frontend.compile import compile
from ...frontend.parallel import python_running
from ...hardware.formats import FORMATS
from ...interpreter.elements import dtype_for
from . import sources
from .report import Row, with_progress

INTERPRETED_SIZE = 512


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, dtype_for(FORMATS["bf16"]))


def _gemm(size: int | None) -> Callable[[], object]:
    text = sources.gemm(size, size, size)
    return lambda: compile(text)


def _interpretation() -> Callable[[], object]:
    size = INTERPRETED_SIZE
    program, x = compile(sources.gemm(size, size, size)), _zeros(size, size)
    return lambda: program.interpret(x, x, level="async")


# Each does its imports and its set-up, and gives what is to be timed.
CASES: dict[str, Callable[[], Callable[[], object]]] = {
    "gemm": lambda: _gemm(4096),
    "gemm with ? shapes": lambda: _gemm(None),
}
INTERPRETING = f"interpreting {INTERPRETED_SIZE}^3 at async"


def rows(quick: bool) -> Iterator[Row]:
    yield from map(measure, with_progress("compiler", [*CASES, INTERPRETING]))


def measure(case: str) -> Row:
    with tempfile.TemporaryDirectory() as cache:
        try:
            seconds, megabytes = _in_a_process(case, cache)
            if case == INTERPRETING:
                return {"case": case, "seconds": seconds, "peak MB": megabytes}
            warm, _ = _in_a_process(case, cache)
        except subprocess.CalledProcessError as error:
            return {"case": case, "failure": "".join(error.stderr.splitlines()[-1:]) or str(error)}
    return {"case": case, "compile s": seconds, "peak MB": megabytes, "from the disk cache ms": warm * 1e3}


def _in_a_process(case: str, cache: str) -> tuple[float, float]:
    command, environment = python_running(f"from {__name__} import time_case; time_case({case!r})")
    environment |= {"WARPLOOM_CACHE_DIR": cache, "WARPLOOM_CACHE_MB": ""}
    return json.loads(
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    )


def time_case(case: str) -> None:
    for load in DIALECTS.values():
        load()
    timed = _interpretation() if case == INTERPRETING else CASES[case]()
    start = time.perf_counter()
    timed()
    print(json.dumps([time.perf_counter() - start, _peak_megabytes()]))


def _peak_megabytes() -> float:
    # Linux starts a child's `ru_maxrss` at its parent's, and that has PyTorch in it.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
