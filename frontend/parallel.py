"""Compiles many programs or kernels in parallel, in processes, since the compiler holds the GIL.

`multiprocessing` would either run the user's script again in each worker, or fork a process that has CUDA and
threads. Each worker is therefore a fresh interpreter, which answers each line of JSON with another.
"""

import base64
import json
import os
import queue
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from importlib import import_module
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple

from ..errors import CompileError
from ..runtime import archive
from ..runtime.plan import CompiledPlan

MAX_WORKERS = 16  # Each takes up to 300 MB.


class Job(NamedTuple):
    """Two ways to make the same plan."""

    here: Callable[[], CompiledPlan]
    function: Callable[..., CompiledPlan]
    """The function that a worker calls. It must be defined at the top level of its module."""
    arguments: Callable[[], Sequence[Any]]
    """Gives that function's arguments, which JSON must be able to hold."""


def outcomes_of(
    jobs: Sequence[Job], workers: int, progress: Callable[[int, int], None] | None = None
) -> list[CompiledPlan | CompileError]:
    """Return each job's plan or its `CompileError`, using at most this many processes, counting this one.

    `progress` receives the counts (done, total).
    """
    outcomes: list[CompiledPlan | CompileError] = []
    progress, count = progress or (lambda done, total: None), min(workers, _processors(), MAX_WORKERS)
    if count < 2:
        for job in jobs:
            outcomes.append(_outcome(job, None))
            progress(len(outcomes), len(jobs))
        return outcomes
    with _Workers(count) as pool:
        futures = [pool.threads.submit(pool.outcome, job) for job in jobs]
        for done, _ in enumerate(as_completed(futures), 1):
            progress(done, len(jobs))
    return [future.result() for future in futures]


def python_running(code: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run `code` in a new interpreter with this one's import path."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return [sys.executable, "-P", "-c", code], environment


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Workers(ExitStack):
    """Worker processes, with one thread to wait on each, and one more thread that compiles here."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.threads = ThreadPoolExecutor(count)
        self.callback(self.threads.shutdown, cancel_futures=True)
        self.idle = queue.SimpleQueue[Popen[bytes] | None]()
        for _ in range(count - 1):
            self.idle.put(self._start())
        self.idle.put(None)

    def _start(self) -> Popen[bytes] | None:
        command, environment = python_running(f"from {__name__} import serve; serve()")
        try:
            worker = Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        except OSError:
            return None
        self.callback(worker.communicate)
        self.callback(worker.kill)
        return worker

    def outcome(self, job: Job) -> CompiledPlan | CompileError:
        worker = self.idle.get()
        try:
            return _outcome(job, worker)
        finally:
            self.idle.put(worker)


def _outcome(job: Job, worker: Popen[bytes] | None) -> CompiledPlan | CompileError:
    try:
        # If a worker died, compile here, so that the same failure gives a traceback in this process.
        return (worker and _ask(worker, job)) or job.here()
    except CompileError as refusal:
        return refusal


def _ask(worker: Popen[bytes], job: Job) -> CompiledPlan | None:
    assert worker.stdin is not None and worker.stdout is not None
    request = [job.function.__module__, job.function.__name__, job.arguments()]
    with suppress(OSError, ValueError):
        worker.stdin.write(json.dumps(request).encode() + b"\n")
        worker.stdin.flush()
        compiled, text = json.loads(worker.stdout.readline())
        if not compiled:
            raise CompileError(text)
        return archive.unpack(base64.b64decode(text))[0]
    worker.kill()  # Its later answers might be out of step with the questions.
    return None


def serve() -> None:
    """Run a worker: compile each request from standard input, and print the answer."""
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        module, name, arguments = json.loads(line)
        try:
            plan = getattr(import_module(module), name)(*arguments)
            answer = [True, base64.b64encode(archive.pack(plan, {})).decode()]
        except CompileError as refusal:
            answer = [False, str(refusal)]
        print(json.dumps(answer), file=answers, flush=True)
