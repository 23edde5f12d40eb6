"""Shows how far a long run has come. A short one shows nothing."""

import sys
import time
from typing import Self

QUIET_SECONDS = 2.0
TERMINAL_SECONDS, LOG_SECONDS = 0.2, 10.0  # Between reports: a terminal's overwrite each other.


class Progress:
    """A context whose value is the interpreter's `progress` callback."""

    def __init__(self, label: str) -> None:
        self.label, self.on_terminal, self.shown = label, sys.stderr.isatty(), False
        self.start = time.monotonic()
        self.due = self.start + QUIET_SECONDS

    def __call__(self, done: int, total: int) -> None:
        if (now := time.monotonic()) < self.due:
            return
        self.due, self.shown = now + (TERMINAL_SECONDS if self.on_terminal else LOG_SECONDS), True
        line = f"{self.label}: {done} of {total} blocks of this kernel, {now - self.start:.0f} s"
        print(f"\r{line}\x1b[K" if self.on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.shown and self.on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
