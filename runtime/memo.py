"""Caches prepared calls by their *form*: all that they depend on except addresses and most scalars.

Choosing a program and checking its arguments take far longer than a launch. A call of a known form skips that
work, and repeats only the checks that depend on its addresses and scalars.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ..hardware.architectures import VECTOR_BYTES
from .arrays import library_of
from .tensors import drops_gradient, may_lack_memory

# The most entries in a cache. One that holds a small kernel's call takes a few kilobytes.
CAPACITY = 1024

Value = TypeVar("Value")

Fingerprint = tuple[Hashable, tuple[Any, ...]]
"""A call's *form* (its types, shapes, strides and alignments), and each argument's address or scalar value.
"""

Variation = Callable[[Sequence[Any]], "Call | None"]
"""Builds a call from a fingerprint's addresses and scalars. It returns None if they need the full checks."""


class Remembered(NamedTuple):
    """`variation` builds calls of one form, and holds no array. `free` has the indices of the values that may
    differ between them.
    """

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
        """Return a way to make the call again for arguments of the same form, or None if there is none.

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
    specialise: Callable[[str, Sequence[Any], Sequence[Any], int], object] | None = None
    """Makes every test of an array's dtype, shape, strides and misalignment that chose the program. It is
    None if other sizes may need another program in any case.
    """
    reads: Sequence[tuple[partial[Any], Any]] = ()
    """If there are any, and each function still returns that very object, `holds` need not be asked."""
    places: Sequence[int | None] = ()
    """The index of each program argument among the caller's values. `Memo.remember` finds these."""

    def bound(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> "Ready":
        """Bind a cached call to the values whose fingerprint found it."""
        return self._replace(call=self.call.bound((*arguments, *keywords.values())))


class Recent(dict[Hashable, Value], Generic[Value]):
    """A bounded dictionary. It is cleared when full, so a lookup needs no bookkeeping and no lock."""

    capacity = CAPACITY

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity = min(self.capacity, capacity)

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value


Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def picker(indices: Sequence[int]) -> Picker:
    """Return a function that takes the items at these indices from a tuple."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1 or None) if indices else slice(0))


class _Table(Recent[tuple[Variation, Sequence[Any]]]):
    """Maps the values that chose a program, such as constants, to a variation and the rest of a `Ready`."""

    def __init__(self, fixed: Sequence[int]) -> None:
        self.fixed, self.pick = fixed, picker(fixed)


class Memo(Recent[tuple[object, Sequence[_Table]]]):
    """Finds the call for a fingerprint. For each form it holds a token that stands for it, and its tables."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        super().__init__(capacity)
        # A whole call is kept only the second time that it is seen. Otherwise an argument such as a step
        # counter would evict the calls that do repeat, and keep the garbage collector busy.
        self._repeated, self._seen = Recent[Ready](), Recent[None]()

    def __getitem__(self, key: Any) -> Any:
        if key is None or (entry := self.get(key[0])) is None:
            return None
        (token, tables), values = entry, key[1]
        if ready := self._repeated.get(exact := (token, values)):
            return ready
        for table in tables:
            if (known := table.get(table.pick(values))) and (call := known[0](values)):
                ready = tuple.__new__(Ready, (call, *known[1]))  # This is half the cost of `Ready(...)`.
                if (digest := hash(exact)) in self._seen:
                    return self._repeated.keep(exact, ready)
                self._seen.keep(digest, None)
                return ready
        return None

    def remember(self, key: Fingerprint | None, ready: Ready, given: Sequence[Hashable]) -> Ready:
        """Cache a call. `given` names each argument in the fingerprint, with the names of `ready.names`."""
        if key is None:
            return ready
        values = key[1]
        places = {name: n for n, name in enumerate(given) if name is not None and values[n] is not None}
        ready = ready._replace(places=[places.get(name) for name in ready.names])
        if remembered := ready.call.remembered(ready.places, values):
            variation, free = remembered
            fixed = [place for place, x in enumerate(values) if x is not None and place not in free]
            # An entry that this replaces could not serve this call, and the two may alternate.
            if self._put(key, fixed, (variation, ready[1:])):
                self._put(key, range(len(values)), (variation, ready[1:]))
        return ready

    def _put(self, key: Fingerprint, fixed: Sequence[int], entry: tuple[Variation, Sequence[Any]]) -> bool:
        """Enter a call in the table for these indices, and return whether it replaces another."""
        (form, values), (_, tables) = key, self.get(key[0], (None, ()))
        if (table := next((x for x in tables if x.fixed == fixed), None)) is None:
            tables = (table := _Table(fixed), *tables)  # Another thread may be iterating over the old tuple.
        replaces = (chosen := table.pick(values)) in table
        table.keep(chosen, entry)
        if len(self) >= self.capacity:
            self._repeated.clear()
        self.keep(form, (object(), tables))  # The new token retires the whole calls of this form.
        return replaces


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
