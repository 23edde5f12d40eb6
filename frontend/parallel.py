"""Compiling many programs at once, in other processes, since the compiler is Python and holds the GIL.

`multiprocessing` would either run the user's script again in each worker, or fork a process that has CUDA and
threads. So a worker is a fresh interpreter that answers each line of JSON with another.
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
from typing import Any

from ..dialects.reader import Source, read
from ..errors import CompileError
from ..passes.options import Options
from ..runtime import archive
from ..runtime.plan import Plan
from .cached import Entry
from .compile import options_for
from .levels import Levels
from .program import Program

Job = tuple[Source, dict[str, Any]]
"""What `wl.compile` takes: a source and its options."""

MAX_WORKERS = 16  # Each takes up to 300 MB.
MIN_JOBS = 3  # A worker takes as long to start as one or two programs take to compile.


def compile_all(
    jobs: Sequence[Job], progress: Callable[[int, int], None] | None = None
) -> list[Program | CompileError]:
    """Each job's program, or its refusal. `progress` is told how many are compiled, and out of how many."""
    outcomes: dict[int, Program | CompileError] = {}
    missing: dict[int, tuple[Levels, Entry]] = {}
    for index, (source, options) in enumerate(jobs):
        try:
            module = read(source)
            levels = Levels(module, options_for(module, options))
        except CompileError as refusal:
            outcomes[index] = refusal
            continue
        entry = Entry(levels.source, levels.options)
        if plan := entry.fetch():
            outcomes[index] = Program(plan, levels)
        else:
            missing[index] = (levels, entry)
    with _Workers(len(missing)) as workers:
        pending = {workers.threads.submit(workers.plan, levels): i for i, (levels, _) in missing.items()}
        for done, future in enumerate(as_completed(pending), 1):
            levels, entry = missing[pending[future]]
            try:
                entry.store(future.result())
                outcomes[pending[future]] = Program(future.result(), levels)
            except CompileError as refusal:
                outcomes[pending[future]] = refusal
            if progress:
                progress(done, len(pending))
    return [outcomes[index] for index in range(len(jobs))]


def python_running(code: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment of an interpreter that imports what this one does."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return [sys.executable, "-P", "-c", code], environment


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Workers(ExitStack):
    """Some processes, and as many threads to wait on them. With none, one thread does the work itself."""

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

    def plan(self, levels: Levels) -> Plan:
        worker = self.idle.get()
        try:
            # Whatever ended a worker is met again here, with a traceback in the caller's process.
            return (worker and _ask(worker, levels)) or levels.plan()
        finally:
            self.idle.put(worker)


def _ask(worker: Popen[bytes], levels: Levels) -> Plan | None:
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
    """A worker's life."""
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
