"""Shows the progress of a long job on one line of a terminal. A short job shows nothing."""

import shutil
import sys
import threading
import time
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Self

QUIET_SECONDS = 2.0
# The time between reports. On a terminal, each overwrites the last.
TERMINAL_SECONDS, LOG_SECONDS = 0.2, 10.0

_LINE = threading.Lock()  # If several threads run jobs at once, only the first one reports.
_OUTERMOST = ContextVar["Progress | None"]("progress", default=None)


class Progress(ExitStack):
    """A context manager for a job. On a terminal, a nested job adds its status to the outer job's line.

    With `logs`, an occasional line is printed even if stderr is not a terminal. With `quiet`, nothing is
    printed.
    """

    def __init__(self, label: str, logs: bool = False, quiet: bool = False) -> None:
        super().__init__()
        self._label, self._statuses, self._outermost = label, dict[Progress, str](), _OUTERMOST.get() or self
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._reports, self._shown = (self._on_terminal or logs) and not quiet, False
        self._start, self._ended = time.monotonic(), threading.Event()
        self._due = self._start + QUIET_SECONDS

    def __enter__(self) -> Self:
        self.callback(self._outermost._statuses.pop, self, None)
        self.callback(_OUTERMOST.reset, _OUTERMOST.set(self._outermost))
        self._reports = self._reports and self._outermost is self and _LINE.acquire(blocking=False)
        if self._reports:
            self.callback(_LINE.release)
        # Keep the elapsed time ticking during a step that reports nothing.
        if self._reports and self._on_terminal:
            (clock := threading.Thread(target=self._tick, daemon=True)).start()
            for ending in (self._erase, clock.join, self._ended.set):
                self.callback(ending)
        return self

    def say(self, status: str) -> None:
        if self._outermost is self or self._on_terminal:
            self._outermost._statuses[self] = status
            self._outermost._show()

    def blocks(self, done: int, total: int) -> None:
        """The interpreter's `progress` callback."""
        self.say(f"{done} of {total} blocks of this kernel")

    def _tick(self) -> None:
        while not self._ended.wait(TERMINAL_SECONDS):
            self._show()

    def _show(self) -> None:
        if not self._reports or (now := time.monotonic()) < self._due:
            return
        self._due, self._shown = now + (TERMINAL_SECONDS if self._on_terminal else LOG_SECONDS), True
        status = ", ".join([*self._statuses.values(), f"{now - self._start:.0f} s"])
        line = "".join(filter(str.isprintable, f"{self._label}: {status}"))
        fitting = line[: shutil.get_terminal_size().columns - 1]
        print(f"\r{fitting}\x1b[K" if self._on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def _erase(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
