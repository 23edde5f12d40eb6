"""Recognising a call that has been seen before, in about a microsecond.

Checking arguments and packing launches take far longer than the launch itself, and depend only on what a
fingerprint holds. Programs run in loops, and caching allocators hand out the same addresses again and again.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from .arrays import library_of

# Enough for each layer of a large model to have addresses of its own. An entry takes a few kilobytes.
CAPACITY = 1024

Value = TypeVar("Value")


class Call(Protocol):
    """A program with checked arguments, ready to run."""

    reusable: bool
    """Whether it also serves later arguments with the same fingerprint. If so, it keeps no array alive."""

    def __call__(self) -> Any: ...


class Recent(dict[Hashable, Value], Generic[Value]):
    """A bounded dictionary. It empties when full, so a look-up records nothing and needs no lock."""

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= CAPACITY:
            self.clear()
        self[key] = value
        return value


class Memo(Recent[Callable[[], Any]]):
    """Functions that repeat a call, by the call's fingerprint."""

    def remember(self, key: Hashable | None, call: Call) -> Callable[[], Any]:
        run = call.__call__  # A bound method is called 0.1 us sooner than its object.
        return self.keep(key, run) if key is not None and call.reusable else run


def fingerprint(arguments: Sequence[Any], keywords: Mapping[str, Any] | None = None) -> Hashable | None:
    """Everything that a launch depends on in these values; None if that can't be told cheaply."""
    marks: list[Hashable] = []
    if keywords:
        marks += keywords
        arguments = (*arguments, *keywords.values())
    try:
        for value in arguments:
            marker = _MARKERS[type(value)]
            if marker is None:  # A torch tensor. In line and flat, it takes a third less time.
                marks += value.dtype, value.data_ptr(), value.shape, value.stride(), value.get_device()
            else:
                marks.append(value if marker is int else marker(value))
    except (TypeError, RuntimeError):  # Unhashable, or a tensor without memory: the slow path explains.
        return None
    return tuple(marks)


def _mark_cupy(array: Any) -> Hashable:
    data = array.data
    return data.ptr, array.dtype, array.shape, array.strides, data.device_id


def _mark_float(number: float) -> Hashable:
    return float, number or repr(number)  # 0.0 equals -0.0.


def _mark_numpy_scalar(number: np.generic) -> Hashable:
    return type(number), number.tobytes()


def _mark_tuple(items: tuple[Any, ...]) -> Hashable:
    return type(items), _refuse(items) if (marks := fingerprint(items)) is None else marks


def _mark_other(value: Any) -> Hashable:
    hash(value)
    return type(value), value


def _refuse(value: object) -> Hashable:
    raise TypeError


class _Markers(dict[type, Callable[[Any], Hashable] | None]):
    def __missing__(self, kind: type) -> Callable[[Any], Hashable] | None:
        if library := library_of(kind):
            marker = {"torch": None, "cupy": _mark_cupy}.get(library, _refuse)
        elif issubclass(kind, np.generic):
            marker = _mark_numpy_scalar
        elif issubclass(kind, tuple):
            marker = _mark_tuple
        else:
            marker = _mark_other
        self[kind] = marker
        return marker


# An int is its own mark, and other numbers' marks are tuples, so 1, 1.0 and True stay apart.
_MARKERS = _Markers({int: int, float: _mark_float})
