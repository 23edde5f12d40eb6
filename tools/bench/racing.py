"""Runs a suite of PyTorch graphs in several processes, and yields each case's row as it finishes.

A worker runs one case after another, since importing and warming up PyTorch costs more than most cases do. It
sends the partial row after each stage, so that a crash or a deadline loses little.
"""

import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from importlib import import_module
from queue import SimpleQueue
from tempfile import NamedTemporaryFile
from threading import Timer
from types import ModuleType
from typing import NamedTuple

from ...frontend.parallel import MAX_WORKERS, python_running
from .report import Row, note

CASE_SECONDS = 600  # A case that takes longer is assumed to hang.
WORKER = f"from {__package__}.measuring import serve; serve()"


class Race(NamedTuple):
    quick: bool = False
    seed: int = 0
    cases: Sequence[str] = ("*",)
    skip: Sequence[str] = ()
    """This and `cases` are shell patterns of names."""
    jobs: int | None = None
    deadline: float = float("inf")
    """A time from `time.monotonic`."""

    def names(self, suite: str) -> list[str]:
        def matches(name: str, patterns: Sequence[str]) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        names = module_of(suite).cases(self.seed)
        return [name for name in names if matches(name, self.cases) and not matches(name, self.skip)]


def module_of(suite: str) -> ModuleType:
    return import_module(f".{suite.replace('-', '_')}", __package__)


class _Worker:
    """A process that is started when it is first needed, and again after a case has ended it."""

    def __init__(self, suite: str, race: Race, lock: str) -> None:
        self.race, self.question = (
            race,
            {"suite": suite, "seed": race.seed, "quick": race.quick, "lock": lock},
        )
        self.process: subprocess.Popen[str] | None = None

    def row(self, name: str) -> Row | None:
        """Run one case. Return None if the deadline passed before it was timed."""
        if (seconds := min(self.race.deadline - time.monotonic(), CASE_SECONDS)) <= 0:
            return None
        process = self.process = self.process or self._start()
        assert process.stdin and process.stdout
        row: Row = {"case": name, "stage": "starting"}
        (timer := Timer(seconds, process.kill)).start()
        with suppress(BrokenPipeError):
            print(json.dumps({**self.question, "name": name}), file=process.stdin, flush=True)
        while "stage" in row and (line := process.stdout.readline()).endswith("\n"):
            row = json.loads(line)
        timer.cancel()
        if "stage" in row or "failure" in row:  # A CUDA error would fail every later case too.
            self.stop()
        if (stage := row.pop("stage", None)) and "ratio" not in row:
            if time.monotonic() >= self.race.deadline:
                note(f"{name}: the deadline came while {stage}")
                return None
            row["failure"] = f"its process crashed, or took over {CASE_SECONDS} s, while {stage}"
        return row

    def _start(self) -> "subprocess.Popen[str]":
        command, environment = python_running(WORKER)
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _jobs(suite: str) -> int:
    import torch

    fitting = torch.cuda.mem_get_info()[0] // (module_of(suite).GIGABYTES * 2**30)
    return max(1, min(fitting, os.cpu_count() or 1, MAX_WORKERS))


def rows(suite: str, race: Race) -> Iterator[Row]:
    names, idle = race.names(suite), SimpleQueue[_Worker]()

    def row(name: str) -> Row | None:
        worker = idle.get()
        try:
            return worker.row(name)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        lock, jobs = stack.enter_context(NamedTemporaryFile()).name, race.jobs or _jobs(suite)
        threads = stack.enter_context(ThreadPoolExecutor(jobs))
        for worker in (_Worker(suite, race, lock) for _ in range(jobs)):
            idle.put(worker)
            stack.callback(worker.stop)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        pending = {threads.submit(row, name): name for name in names}
        yield from filter(None, (future.result() for future in as_completed(pending)))
    if late := [name for future, name in pending.items() if future.result() is None]:
        note(f"{suite}: the deadline came before these cases: {' '.join(late)}")
