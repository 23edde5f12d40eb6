"""Times candidate programs on a caller's arguments, without modifying the arguments.

Every array that a program writes is replaced by a scratch copy, which is restored before each run. A kernel
that updates in place, or counts with atomics, is therefore timed on the data that it would really see.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_float, c_size_t, c_uint64, c_void_p
from statistics import median
from typing import Any

from ..interpreter.views import ALLOCATION_ALIGNMENT
from . import driver, faults
from .arguments import CheckedArguments
from .arrays import Array
from .device import device
from .launcher import Launcher
from .libraries import gpu_library, leader

ROUNDS = 9
# Zeroing a buffer of this many times the L2 size flushes the cache, and keeps the GPU busy until the launch
# is issued.
FLUSH_MULTIPLE = 4


class _Scratch:
    """Scratch copies of arrays, which keep the originals' strides and alignment."""

    def __init__(self, first: Array) -> None:
        self.first, self.library = first, gpu_library(first)
        self.stream = c_void_p(self.library.stream())
        self.memory: list[Any] = []
        self.copies: dict[range, tuple[int, Any]] = {}

    def allocate(self, size: int) -> int:
        self.memory.append(self.library.allocator((size,), "ui8")())
        return self.library.address(self.memory[-1])

    def substitute(self, launcher: Launcher, arguments: CheckedArguments) -> CheckedArguments:
        values = [
            self._copy(value) if isinstance(value, Array) and parameter.written else value
            for parameter, value in zip(launcher.plan.parameters, arguments.values)
        ]
        return arguments._replace(values=values)

    def _copy(self, array: Array) -> Array:
        span = array.byte_range
        if span not in self.copies:
            start = self.allocate(len(span) + ALLOCATION_ALIGNMENT)
            self.copies[span] = start + (span.start - start) % ALLOCATION_ALIGNMENT, self.memory[-1]
        copy, memory = self.copies[span]
        return array._replace(
            library=self.first.library, address=copy + array.address - span.start, value=memory
        )

    def refresh(self) -> None:
        for span, (copy, _) in self.copies.items():
            if span:
                driver.call(
                    "cuMemcpyDtoDAsync_v2",
                    c_uint64(copy),
                    c_uint64(span.start),
                    c_size_t(len(span)),
                    self.stream,
                )


def is_capturing(first: Array) -> bool:
    """Whether the current stream of this array's library is capturing a graph, which prevents timing."""
    assert first.device is not None
    with device(first.device).current():
        return driver.is_capturing(gpu_library(first).stream())


def time_each(candidates: Sequence[tuple[Launcher, CheckedArguments]]) -> list[float]:
    """Return each candidate's median time in seconds. Runs are interleaved, so clock drift favours none."""
    first = leader(candidates[0][1].arrays)
    assert first is not None and first.device is not None
    gpu = device(first.device)
    with faults.explained(), gpu.current(), ExitStack() as cleanup:
        scratch, flushed = _Scratch(first), FLUSH_MULTIPLE * gpu.cache_bytes
        flush = (c_uint64(scratch.allocate(flushed)), 0, c_size_t(flushed), scratch.stream)
        calls = [launcher.bind(scratch.substitute(launcher, arguments)) for launcher, arguments in candidates]
        start, end = (c_void_p(driver.query(c_void_p, "cuEventCreate", 0)) for _ in range(2))
        for event in (start, end):
            cleanup.callback(driver.library().cuEventDestroy_v2, event)
        times: list[list[float]] = [[] for _ in candidates]
        for _ in range(ROUNDS):
            for call, samples in zip(calls, times):
                scratch.refresh()
                driver.call("cuMemsetD8Async", *flush)
                driver.call("cuEventRecord", start, scratch.stream)
                call()
                driver.call("cuEventRecord", end, scratch.stream)
                driver.call("cuEventSynchronize", end)
                samples.append(driver.query(c_float, "cuEventElapsedTime", start, end) / 1e3)
    faults.raise_pending()
    return [median(samples) for samples in times]
