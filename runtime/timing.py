"""Times rival programs on a caller's arguments, without changing them.

Every array that a program writes is replaced by a scratch copy, which is made afresh before each run. So a
kernel that updates in place, or counts with atomics, is timed on the data that it would really meet.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_float, c_size_t, c_uint64, c_void_p
from statistics import median
from typing import Any

from ..interpreter.views import ALLOCATION_ALIGNMENT
from . import driver, faults
from .arguments import Arguments
from .arrays import Array
from .device import device
from .launcher import Launcher
from .libraries import GpuLibrary, gpu_library, leader

ROUNDS = 9
# Zeroing this many times the L2 cache empties it, and keeps the GPU busy until the launch is issued.
FLUSH_MULTIPLE = 4


class _Scratch:
    """Copies of arrays, with their strides and their alignment."""

    def __init__(self, library: GpuLibrary) -> None:
        self.library, self.stream = library, c_void_p(library.stream())
        self.memory: list[Any] = []
        self.copies: dict[range, int] = {}

    def allocate(self, size: int) -> int:
        self.memory.append(self.library.allocator((size,), "ui8")())
        return self.library.address(self.memory[-1])

    def substitute(self, launcher: Launcher, arguments: Arguments) -> Arguments:
        values = [
            self._copy(value) if isinstance(value, Array) and parameter.written else value
            for parameter, value in zip(launcher.plan.parameters, arguments.values)
        ]
        return arguments._replace(values=values)

    def _copy(self, array: Array) -> Array:
        span = array.byte_range
        if span not in self.copies:
            start = self.allocate(len(span) + ALLOCATION_ALIGNMENT)
            self.copies[span] = start + (span.start - start) % ALLOCATION_ALIGNMENT
        return array._replace(address=self.copies[span] + array.address - span.start)

    def refresh(self) -> None:
        for span, copy in self.copies.items():
            if span:
                driver.call(
                    "cuMemcpyDtoDAsync_v2",
                    c_uint64(copy),
                    c_uint64(span.start),
                    c_size_t(len(span)),
                    self.stream,
                )


def is_capturing(first: Array) -> bool:
    """Whether the stream of a call with this leading array is being captured, when nothing can be timed."""
    assert first.device is not None
    with device(first.device).current():
        return driver.is_capturing(gpu_library(first).stream())


def time_each(rivals: Sequence[tuple[Launcher, Arguments]]) -> list[float]:
    """The median seconds of each. They take turns, so that a drifting clock favours none."""
    first = leader(rivals[0][1].arrays)
    assert first is not None and first.device is not None
    gpu = device(first.device)
    with gpu.current(), ExitStack() as cleanup:
        scratch, flushed = _Scratch(gpu_library(first)), FLUSH_MULTIPLE * gpu.cache_bytes
        flush = (c_uint64(scratch.allocate(flushed)), 0, c_size_t(flushed), scratch.stream)
        calls = [launcher.bind(scratch.substitute(launcher, arguments)) for launcher, arguments in rivals]
        start, end = (c_void_p(driver.query(c_void_p, "cuEventCreate", 0)) for _ in range(2))
        for event in (start, end):
            cleanup.callback(driver.library().cuEventDestroy_v2, event)
        times: list[list[float]] = [[] for _ in rivals]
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
