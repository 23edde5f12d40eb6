"""Times a case in a new process, so that no in-memory cache helps it and its peak memory can be measured."""

import json
import re
import resource
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

from ...dialects.registry import DIALECTS
from ...frontend.parallel import python_running
from .report import Row


def in_a_process(suite: str, case: str, cache: str) -> tuple[float, float]:
    """Return the seconds and peak megabytes of one of a suite's `CASES`, with the disk cache in `cache`.

    A case does its imports and its set-up, and returns the function to time.
    """
    command, environment = python_running(f"from {__name__} import time_case; time_case({suite!r}, {case!r})")
    environment |= {"WARPLOOM_CACHE_DIR": cache, "WARPLOOM_CACHE_MB": ""}
    return json.loads(
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    )


def failed(case: str, error: subprocess.CalledProcessError) -> Row:
    return {"case": case, "failure": "".join(error.stderr.splitlines()[-1:]) or str(error)}


def time_case(suite: str, case: str) -> None:
    for load in DIALECTS.values():
        load()
    timed = import_module(suite).CASES[case]()
    start = time.perf_counter()
    timed()
    print(json.dumps([time.perf_counter() - start, megabytes("VmHWM")]))


def megabytes(field: str) -> float:
    """This process's memory: "VmRSS" now, or "VmHWM" at its peak. Other systems than Linux give the peak."""
    # Linux starts a child's `ru_maxrss` at its parent's, and that has PyTorch in it.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(rf"{field}:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
