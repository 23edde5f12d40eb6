"""Caches prepared calls, and recognises a call that differs from an earlier one only in addresses and
scalars.

Choosing a program and checking its arguments take far longer than a launch, and they depend only on the
call's *fingerprint*. The cache usually hits because programs run in loops, where shapes stay the same and
caching allocators hand out the same addresses repeatedly.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ..hardware.architectures import VECTOR_BYTES
from .arrays import library_of
from .tensors import drops_gradient, may_lack_memory

# Enough for each layer of a large model to have addresses of its own. An entry takes a few kilobytes.
CAPACITY = 1024

Value = TypeVar("Value")

Fingerprint = tuple[Hashable, tuple[Any, ...]]
"""A call's *form* (its types, shapes, strides and alignments), and each argument's address or scalar value.
"""

Variation = Callable[[Sequence[Any]], "Call | None"]
"""Builds a call from a fingerprint's addresses and scalars. It returns None if they need the full checks."""


class Remembered(NamedTuple):
    """A cached call, which holds no array.

    `variation` builds other calls of the same form. `free` has the indices of the values that may differ in
    them.
    """

    call: "Call"
    variation: Variation
    free: set[int]


class Call(Protocol):
    """A program with checked arguments."""

    def __call__(self, given: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None) -> Any:
        """Run the program. A cached call must be given the values whose fingerprint found it."""
        ...

    def bound(self, given: Sequence[Any]) -> "Call":
        """Return the call bound to these values, which it keeps alive."""
        ...

    def remembered(self, places: Sequence[int | None], first: Sequence[Any]) -> Remembered | None:
        """Return a call that later arguments with the same fingerprint can reuse, or None if there is none.

        `places` gives the index in the fingerprint of each of the program's arguments. `first` holds this
        call's addresses and scalars.
        """
        ...


class Ready(NamedTuple):
    """A call with checked arguments.

    `holds()` says whether the Python state that the kernel read is unchanged.
    """

    call: Call
    holds: Callable[[], bool] = lambda: True
    same_grid: Callable[..., bool] | None = None
    """For a grid given as a function: tests whether (function, arguments, keywords) gives the same grid."""
    names: Sequence[Hashable] = ()
    """The caller's name for each program argument, or None where a different value may need different code.
    """

    def bound(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> "Ready":
        """Bind a cached call to the values whose fingerprint found it."""
        return self._replace(call=self.call.bound((*arguments, *keywords.values())))


class Recent(dict[Hashable, Value], Generic[Value]):
    """A bounded dictionary. It is cleared when full, so a lookup needs no bookkeeping and no lock."""

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= CAPACITY:
            self.clear()
        self[key] = value
        return value


class Memo(Recent[Ready]):
    """Maps fingerprints to calls. On a miss, it tries to derive the call from another of the same form."""

    def __init__(self) -> None:
        # The keys are the form, then the indices of the values that chose the program (such as constants),
        # and then those values.
        self._forms = Recent[dict[tuple[int, ...], Recent[tuple[Variation, Sequence[Any]]]]]()
        # A variation is cached only the second time that it is seen. Otherwise an argument such as a step
        # counter would evict the calls that do repeat, and keep the garbage collector busy.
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
        """Cache a call. `given` names each argument in the fingerprint, with the names of `ready.names`."""
        if key is None:
            return ready
        form, values = key
        places = {name: n for n, name in enumerate(given) if name is not None and values[n] is not None}
        remembered = ready.call.remembered([places.get(name) for name in ready.names], values)
        if remembered is None:
            return ready
        call, variation, free = remembered
        if free:
            fixed = tuple(place for place, x in enumerate(values) if x is not None and place not in free)
            # Build a new dictionary, since another thread may be iterating over the old one.
            by_fixed = self._forms.keep(form, {fixed: Recent(), **self._forms.get(form, {})})
            by_fixed[fixed].keep(tuple(map(values.__getitem__, fixed)), (variation, ready[1:]))
        self.keep(key, Ready(call, *ready[1:]))
        return ready


def fingerprint(
    arguments: Sequence[Any], keywords: Mapping[str, Any] | None = None, grid: Hashable = None
) -> Fingerprint | None:
    """Return everything about these values that a launch depends on, or None if that is not cheap to find."""
    form: list[Hashable] = [grid]
    values: list[Any] = []
    if keywords:
        form += keywords
        arguments = (*arguments, *keywords.values())
    try:
        for x in arguments:
            marker = _MARKERS[type(x)]
            # A torch tensor. Handling it inline, with no nested tuple, saves a third of the time.
            if marker is None:
                if x.requires_grad and drops_gradient(x):
                    return None
                value = x.data_ptr()
                form += x.dtype, x.shape, x.stride(), x.get_device(), x.is_neg(), value % VECTOR_BYTES
            else:
                mark, value = marker(x)
                form.append(mark)
            values.append(value)
    # An unhashable value or a tensor without memory. The slow path reports it.
    except (TypeError, RuntimeError):
        return None
    return tuple(form), tuple(values)


Marked = tuple[Hashable, Any]
"""An argument's contribution to the form, and its address or scalar value, if it has one."""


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
        if (library := library_of(kind)) == "torch" and may_lack_memory(kind):
            marker = _refuse
        elif library:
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
