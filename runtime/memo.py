"""Recognising a call that has been seen before, or one that differs from it only in addresses and numbers.

Choosing a program and checking its arguments take far longer than a launch, and depend only on what a
fingerprint holds. Programs run in loops, where shapes stay the same and caching allocators hand out the same
addresses again and again.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ..hardware.architectures import VECTOR_BYTES
from .arrays import library_of

# Enough for each layer of a large model to have addresses of its own. An entry takes a few kilobytes.
CAPACITY = 1024

Value = TypeVar("Value")

Fingerprint = tuple[Hashable, tuple[Any, ...]]
"""A call's *form* (its types, shapes, strides and alignment), and each argument's address or number."""

Variation = Callable[[Sequence[Any]], "Call | None"]
"""From a fingerprint's addresses and numbers to the call; or to None, if they need the full checks."""


class Call(Protocol):
    """A program with checked arguments, ready to run."""

    reusable: bool
    """Whether it also serves later arguments with the same fingerprint. If so, it keeps no array alive."""

    def __call__(self) -> Any: ...

    def varying(self, places: Sequence[int | None], first: Sequence[Any]) -> tuple[Variation, set[int]]:
        """How to make calls of the same form, and which places of their fingerprints are then free to differ.

        `places` says where in a fingerprint each of the program's arguments is, and `first` has this call's
        addresses and numbers. Only if `reusable`.
        """
        ...


class Ready(NamedTuple):
    """A call with checked arguments, and a test of whether it is still what the kernel's source says."""

    call: Call
    holds: Callable[[], bool] = lambda: True
    same_grid: Callable[..., bool] | None = None
    """For a grid that is a function: whether (function, arguments, keywords) gives this call's grid again."""
    names: Sequence[Hashable] = ()
    """What the caller calls each of the program's arguments; None if another value may need other code."""


class Recent(dict[Hashable, Value], Generic[Value]):
    """A bounded dictionary. It empties when full, so a look-up records nothing and needs no lock."""

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= CAPACITY:
            self.clear()
        self[key] = value
        return value


class Memo(Recent[Ready]):
    """Calls by their fingerprints. A miss is first looked for among the calls of the same form."""

    def __init__(self) -> None:
        # By form, by the places whose values chose a program, as a constant's does, and by those values.
        self._forms = Recent[dict[tuple[int, ...], Recent[tuple[Variation, Sequence[Any]]]]]()
        # A variation is kept only when it comes again. A step counter's would push out the calls that do,
        # and keep the garbage collector busy.
        self._seen = Recent[None]()

    def __missing__(self, key: Fingerprint | None) -> Any:
        if key is None:
            return None
        form, values = key
        for fixed, variations in self._forms.get(form, {}).items():
            known = variations.get(fixed and tuple(map(values.__getitem__, fixed)))
            if known and (call := known[0](values)):
                ready, digest = Ready(call, *known[1]), hash(values)
                if digest in self._seen:
                    return self.keep(key, ready)
                self._seen.keep(digest, None)
                return ready
        return None

    def remember(self, key: Fingerprint | None, ready: Ready, given: Sequence[Hashable]) -> Ready:
        """`given` has the name, among `ready.names`, of each argument in the fingerprint."""
        if key is None or not ready.call.reusable:
            return ready
        form, values = key
        places = {name: n for n, name in enumerate(given) if name is not None and values[n] is not None}
        variation, free = ready.call.varying([places.get(name) for name in ready.names], values)
        if free:
            fixed = tuple(place for place, x in enumerate(values) if x is not None and place not in free)
            # A new dictionary, since another thread may be going through the old one.
            by_fixed = self._forms.keep(form, {fixed: Recent(), **self._forms.get(form, {})})
            by_fixed[fixed].keep(tuple(map(values.__getitem__, fixed)), (variation, ready[1:]))
        return self.keep(key, ready)


def fingerprint(
    arguments: Sequence[Any], keywords: Mapping[str, Any] | None = None, grid: Hashable = None
) -> Fingerprint | None:
    """Everything that a launch depends on in these values; None if that can't be told cheaply."""
    form: list[Hashable] = [grid]
    values: list[Any] = []
    if keywords:
        form += keywords
        arguments = (*arguments, *keywords.values())
    try:
        for x in arguments:
            marker = _MARKERS[type(x)]
            if marker is None:  # A torch tensor. In line and flat, it takes a third less time.
                value = x.data_ptr()
                form += x.dtype, x.shape, x.stride(), x.get_device(), x.is_neg(), value % VECTOR_BYTES
            else:
                mark, value = marker(x)
                form.append(mark)
            values.append(value)
    except (TypeError, RuntimeError):  # Unhashable, or a tensor without memory: the slow path explains.
        return None
    return tuple(form), tuple(values)


Marked = tuple[Hashable, Any]
"""An argument's part of the form, and its address or number, if it has one."""


def _mark_cupy(array: Any) -> Marked:
    data = array.data
    address = data.ptr
    return (array.dtype, array.shape, array.strides, data.device_id, address % VECTOR_BYTES), address


def _mark_number(number: Any) -> Marked:
    return type(number) if number else (type(number), repr(number)), number  # 0.0 equals -0.0.


def _mark_numpy_scalar(number: np.generic) -> Marked:
    return (type(number), number.tobytes()), None


def _mark_tuple(items: tuple[Any, ...]) -> Marked:
    return (type(items), fingerprint(items) or _refuse(items)), None


def _mark_other(value: Any) -> Marked:
    hash(value)
    return (type(value), value), None


def _refuse(value: object) -> Marked:
    raise TypeError


class _Markers(dict[type, Callable[[Any], Marked] | None]):
    def __missing__(self, kind: type) -> Callable[[Any], Marked] | None:
        if library := library_of(kind):
            marker = {"torch": None, "cupy": _mark_cupy}.get(library, _refuse)
        elif kind in (int, float) or issubclass(kind, np.integer | np.floating):
            marker = _mark_number
        elif issubclass(kind, np.generic):
            marker = _mark_numpy_scalar
        elif issubclass(kind, tuple):
            marker = _mark_tuple
        else:
            marker = _mark_other
        self[kind] = marker
        return marker


_MARKERS = _Markers()
