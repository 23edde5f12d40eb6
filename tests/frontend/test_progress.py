"""A long compile shows its progress on a terminal, and nothing elsewhere."""

import io
import sys
import threading

import numpy as np
import pytest

import warploom as wl
from warploom.frontend import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def flush(self):
        self.written.set()


@pytest.mark.parametrize(("is_terminal", "patience"), [(True, 0), (True, 1000), (False, 0)])
def test_a_compile(is_terminal, patience, monkeypatch, tmp_path):
    def twice(x):
        return x * 2

    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(progress, "QUIET_SECONDS", patience)
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
    wl.compile(wl.trace(twice, np.zeros(8, "f4")))
    text = stream.getvalue()
    if is_terminal and not patience:
        assert text.startswith("\rwarploom: compiling twice: fusing and scheduling, ")
        assert text.endswith("\r\x1b[K") and "\n" not in text
    else:
        assert text == ""


def test_the_clock_runs_on_and_inner_jobs_share_the_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(True))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.1)
    with progress.Progress("outer") as outer, progress.Progress("inner") as inner:
        outer.say("first")
        inner.say("second")
        for _ in range(2):
            stream.written.clear()
            assert stream.written.wait(60)
    assert "\router: first, second, " in stream.getvalue() and "inner" not in stream.getvalue()
