"""The state of a kernel's variables: saving it, undoing a path's changes, and following aliases.

Where a run-time branch chooses between two lists, Python has one object under two names, and the translator
has a merged copy. The copy is right until either it or a source changes, and the others are then undefined.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, MemberDescriptorType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .tiles import Tile
from .trace import UnlocatedError, current
from .views import View
from .watch import ABSENT, frozen, is_library

Slot = tuple[int, Any]
"""A variable, or an item of a list or dict: its container's identity, and its key there."""

_LEAVES = {Tile, View, bool, int, float, str, type(None)}
_WITH_SLOTS, _WITHOUT_SLOTS = (dict, list, deque), (set, np.ndarray, bytearray, array)
MUTABLE = (*_WITH_SLOTS, *_WITHOUT_SLOTS)


@dataclass(frozen=True)
class Undefined:
    reason: str
    """The rest of an error message that begins with the variable's name."""


def defined(value: Any, name: str) -> Any:
    if isinstance(value, Undefined):
        raise UnlocatedError(f"{name} {value.reason}")
    return value


def _whole(value: Any) -> Any:
    """Return a value, unless it is a dict whose keys may depend on the path taken."""
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, Undefined):
            defined(item, f"the item {key!r} of this dict")
    return value


def require_defined(callee: Any, arguments: Sequence[Any]) -> None:
    """Refuse a call that is not inlined, if it may look at an undefined item of a dict."""
    owner = getattr(callee, "__self__", None)
    if type(owner) is dict and callee.__name__ in ("get", "pop", "setdefault"):
        owner = {key: owner.get(key) for key in arguments[:1]}
    for value in (owner, *arguments):
        _whole(value)


def used(value: Any) -> Any:
    """Return an operand of an operator, a test or a loop. Python may look at any part of it."""
    return current().watch.entire(_whole(value))


def _children(value: Any) -> Iterable[Any]:
    """The values that translated code can reach through this one, and might change."""
    kind = type(value)
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, tuple | list | deque):
        return value
    if kind is partial:
        return value.func, value.args, value.keywords
    if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
        return (value.__self__,)
    if is_library(kind.__module__) and kind is not SimpleNamespace:
        return ()
    slots = [
        name for base in kind.__mro__ for name, x in vars(base).items() if type(x) is MemberDescriptorType
    ]
    return [getattr(value, name, None) for name in (*slots, "__dict__")]


class VariableSnapshot:
    """A snapshot of the variables, so that one path can be translated, examined and undone."""

    def __init__(self) -> None:
        trace = current()
        self._containers: dict[int, Any] = {}
        # These have no slots that a branch or a loop could carry, so a change to one is refused.
        self._whole: list[tuple[Any, Any]] = []
        pending: list[Any] = [*trace.scopes, *trace.captured]
        seen: set[int] = set()
        while pending:
            value = pending.pop()
            if type(value) in _LEAVES or id(value) in seen or trace.watch.is_outside(value):
                continue
            seen.add(id(value))
            if isinstance(value, _WITH_SLOTS):
                self._containers[id(value)] = value
            elif isinstance(value, _WITHOUT_SLOTS):
                self._whole.append((value, copy(value)))
            pending += _children(value)
        self._copies = {key: container.copy() for key, container in self._containers.items()}
        self.values = self._read()

    def _read(self) -> dict[Slot, Any]:
        return {
            (identity, key): value
            for identity, container in self._containers.items()
            for key, value in (container.items() if isinstance(container, dict) else enumerate(container))
        }

    def changes(self) -> dict[Slot, Any]:
        """The slots whose values differ from the snapshot's. The snapshot is then restored."""
        now = self._read()
        resized = any(
            not isinstance(old, dict) and len(old) != len(self._containers[key])
            for key, old in self._copies.items()
        )
        altered = any(not _is_equal(value, old) for value, old in self._whole)
        self.restore()
        if resized:
            raise UnlocatedError(
                "a list cannot grow or shrink in a run-time loop or branch; "
                "loop over wl.static_range, or give the list all its items beforehand"
            )
        if altered:
            raise UnlocatedError(
                "a set or a NumPy array cannot change in a run-time loop or branch; use a list"
            )
        slots = self.values | now
        return {slot: now.get(slot, ABSENT) for slot in slots if now.get(slot, ABSENT) is not self[slot]}

    def restore(self) -> None:
        for key, container in self._containers.items():
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(self._copies[key])
        for value, old in self._whole:
            if isinstance(value, set):
                value.clear()
                value.update(old)
            elif not _is_equal(value, old):
                value[... if isinstance(value, np.ndarray) else slice(None)] = old

    def __contains__(self, container: object) -> bool:
        return id(container) in self._containers

    def __getitem__(self, slot: Slot) -> Any:
        return self.values.get(slot, ABSENT)

    def write(self, values: dict[Slot, Any]) -> None:
        for (identity, key), value in values.items():
            if value is ABSENT:
                self._containers[identity].pop(key, None)
            else:
                self._containers[identity][key] = value


def _is_equal(value: Any, old: Any) -> bool:
    return value == old if isinstance(value, set) else frozen(value) == frozen(old)


def as_changed(value: Any, changes: dict[Slot, Any]) -> Any:
    """A list or a dict as it was at the end of a path, whose changes have since been undone."""
    if not isinstance(value, list | dict):
        return value
    result: Any = value.copy() if any(identity == id(value) for identity, _ in changes) else value
    for (identity, key), item in changes.items():
        if identity == id(value) and item is not ABSENT:
            result[key] = item
        elif identity == id(value):
            result.pop(key, None)
    return result


class Path(NamedTuple):
    """One way to a point where control flow joins: the state that it starts from, and what it changes."""

    start: VariableSnapshot
    values: dict[Slot, Any]

    def sources_of(self, container: Any) -> dict[int, Any]:
        """The containers that this one may be, leaving out itself if nothing else refers to it."""

        def references(value: Any) -> int:
            if value is container:
                return 1
            is_new = isinstance(value, tuple | list | dict) and value not in self.start
            return sum(map(references, _children(value))) if is_new else 0

        aliases = current().aliases
        sources = aliases.get(id(container), {}) | {id(container): container}
        is_source = any(id(container) in family for own, family in aliases.items() if own != id(container))
        if not is_source and sum(map(references, (self.start.values | self.values).values())) < 2:
            del sources[id(container)]
        return sources


def note_sources(merged: Any, sources: dict[int, Any]) -> Any:
    """Record the containers that a merged one stands for, and return it."""
    aliases = current().aliases
    for identity, source in sources.items():
        aliases.setdefault(identity, {identity: source})
        aliases.setdefault(id(merged), {id(merged): merged})[identity] = source
    return merged


@contextmanager
def following_aliases() -> Iterator[None]:
    """Run code that may change a list or a dict, and then make undefined what may be the same object."""
    aliases = current().aliases
    before = {identity: list(_children(family[identity])) for identity, family in aliases.items()}
    yield
    for identity, items in before.items():
        family = aliases[identity]
        if [*map(id, items)] == [*map(id, _children(family[identity]))]:
            continue
        stale = {other for other, theirs in aliases.items() if theirs.keys() & family.keys()} - {identity}
        lost = Undefined(
            "may be the same object as a list or a dict that has changed, since a run-time branch or loop "
            "chose between them; change each in its own branch, or copy the chosen one with list() or dict()"
        )
        state = VariableSnapshot()
        state.write({slot: lost for slot, value in state.values.items() if _holds(value, stale)})


def _holds(value: Any, identities: set[int]) -> bool:
    return id(value) in identities or (isinstance(value, tuple) and any(_holds(x, identities) for x in value))
