"""Orders a launch with other array libraries' streams, and keeps memory alive for CUDA graphs."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import PYFUNCTYPE, byref, c_int, c_uint64, c_void_p, pythonapi
from typing import Any

from . import dlpack, driver, faults


@contextmanager
def shared(own: int, other: int, producers: Sequence[Any]) -> Iterator[int]:
    """Yield the stream to launch on, synchronised with the `other` library's stream and with DLPack
    producers.

    A CUDA graph cannot wait for work outside it. So if only one of the streams is capturing, only that stream
    is used, and the code that replays the graph is responsible for the ordering.
    """
    capturing = [stream for stream in {own, other} if driver.is_capturing(stream)]
    if len(capturing) == 1:
        own = other = capturing[0]
    producers = () if capturing else producers
    with faults.explained():
        _follow(own, other)
        for producer in producers:
            dlpack.borrow(producer, own or dlpack.LEGACY_STREAM)
        try:
            yield own
        finally:
            _follow(other, own)
            if producers:  # DLPack has no way to make the producer wait, before it reads or frees the array.
                driver.call("cuStreamSynchronize", c_void_p(own))


def new_event() -> c_void_p:
    return c_void_p(driver.query(c_void_p, "cuEventCreate", driver.EVENT_UNTIMED))


def _follow(later: int, earlier: int) -> None:
    """Make the stream `later` wait for all the work queued so far on `earlier`."""
    if later != earlier:
        event = new_event()
        try:
            driver.call("cuEventRecord", event, c_void_p(earlier))
            driver.call("cuStreamWaitEvent", c_void_p(later), event, 0)
        finally:
            driver.library().cuEventDestroy_v2(event)


# The driver reports a graph's destruction on its own thread, which must not wait for the GIL. The callback is
# therefore the C function that releases a Python lock.
_new_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))
_acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))
_free_lock = PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", pythonapi))
_RELEASE = ctypes.cast(pythonapi.PyThread_release_lock, c_void_p)

_graphs: dict[int, tuple[int, list[object]]] = {}
"""For each capture ID: a lock that is held while the graph exists, and the objects that the graph needs."""
_lock = threading.RLock()


def keep_for_graph(stream: int, memory: object) -> None:
    """Keep `memory` alive as long as the graph that `stream` is capturing, and any instance of it."""
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    answers = byref(status), byref(capture), byref(graph), None, None
    driver.call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *answers)
    with _lock:
        if capture.value not in _graphs:
            release_ended_graphs()
            _acquire(alive := _new_lock(), 0)
            token = driver.query(
                c_void_p, "cuUserObjectCreate", c_void_p(alive), _RELEASE, 1, driver.USER_OBJECT_NO_SYNC
            )
            driver.call("cuGraphRetainUserObject", graph, c_void_p(token), 1, driver.USER_OBJECT_MOVE)
            _graphs[capture.value] = alive, []
        _graphs[capture.value][1].append(memory)


def release_ended_graphs() -> None:
    with _lock:
        for capture in [capture for capture, (alive, _) in _graphs.items() if _acquire(alive, 0)]:
            _free_lock(_graphs.pop(capture)[0])
