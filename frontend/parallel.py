"""Compiles many programs in parallel. It uses processes, since the compiler is Python and holds the GIL.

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
from dataclasses import asdict
from subprocess import DEVNULL, PIPE, Popen

from ..errors import CompileError
from ..passes.options import Options
from ..runtime import archive
from ..runtime.plan import CompiledPlan
from .cached import Entry
from .levels import Levels

MAX_WORKERS = 16  # Each takes up to 300 MB.
MIN_JOBS = 3  # A worker takes as long to start as one or two programs take to compile.


def plan_all(
    programs: Sequence[Levels], progress: Callable[[int, int], None] | None = None
) -> list[CompiledPlan | CompileError]:
    """Return each program's plan or its `CompileError`. `progress` receives the counts (done, total)."""
    entries = [Entry(levels.source, levels.options) for levels in programs]
    outcomes: dict[int, CompiledPlan | CompileError] = {
        index: plan for index, entry in enumerate(entries) if (plan := entry.fetch())
    }
    missing = [index for index in range(len(programs)) if index not in outcomes]
    with _Workers(len(missing)) as workers:
        pending = {workers.threads.submit(workers.plan, programs[index]): index for index in missing}
        for done, future in enumerate(as_completed(pending), 1):
            index = pending[future]
            try:
                entries[index].store(future.result())
                outcomes[index] = future.result()
            except CompileError as refusal:
                outcomes[index] = refusal
            if progress:
                progress(done, len(pending))
    return [outcomes[index] for index in range(len(programs))]


def python_running(code: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run `code` in a new interpreter with this one's import path."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return [sys.executable, "-P", "-c", code], environment


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Workers(ExitStack):
    """Worker processes, with one thread to wait on each. If there are none, a single thread compiles."""

    def __init__(self, jobs: int) -> None:
        super().__init__()
        count = min(jobs, _processors(), MAX_WORKERS)
        self.threads = ThreadPoolExecutor(max(count, 1))
        self.callback(self.threads.shutdown, cancel_futures=True)
        self.idle = queue.SimpleQueue[Popen[bytes] | None]()
        if jobs < MIN_JOBS or count == 1:
            self.idle.put(None)
            return
        for _ in range(count):
            self.idle.put(self._start())

    def _start(self) -> Popen[bytes] | None:
        command, environment = python_running(f"from {__name__} import serve; serve()")
        try:
            worker = Popen(command, env=environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        except OSError:
            return None
        self.callback(worker.communicate)
        self.callback(worker.kill)
        return worker

    def plan(self, levels: Levels) -> CompiledPlan:
        worker = self.idle.get()
        try:
            # If a worker died, compile here, so that the same failure gives a traceback in this process.
            return (worker and _ask(worker, levels)) or levels.plan()
        finally:
            self.idle.put(worker)


def _ask(worker: Popen[bytes], levels: Levels) -> CompiledPlan | None:
    assert worker.stdin is not None and worker.stdout is not None
    with suppress(OSError, ValueError):
        worker.stdin.write(json.dumps([levels.text, asdict(levels.options)]).encode() + b"\n")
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
        text, options = json.loads(line)
        try:
            answer = [
                True,
                base64.b64encode(archive.pack(Levels(text, Options(**options)).plan(), {})).decode(),
            ]
        except CompileError as refusal:
            answer = [False, str(refusal)]
        print(json.dumps(answer), file=answers, flush=True)
