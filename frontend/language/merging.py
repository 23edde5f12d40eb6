"""Merging the values of variables where control flow joins: after a branch, and at the head of a loop.

The two values are compared recursively through tuples, lists, dicts, dataclasses and views. The result is a
*pattern*: the same structure, with `Varying` at each leaf that differs and so must become an SSA value.
Values that cannot be merged become `Undefined`, which is an error only if the variable is read again.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Attribute, Block, SSAValue

from ...dialects import tile
from .dtypes import ValueKind, promote
from .shapes import PerAxis
from .tiles import Tile, is_number, kind_of, stretch
from .trace import UnlocatedError, current
from .views import View
from .watch import ABSENT, frozen, is_library

Slot = tuple[int, Any]
"""A variable, or an item of a list or dict: its container's identity, and its key there."""

_LEAVES = {Tile, View, bool, int, float, str, type(None)}


@dataclass(frozen=True)
class Undefined:
    reason: str
    """The rest of an error message that begins with the variable's name."""


@dataclass(frozen=True)
class Varying:
    kind: ValueKind | tile.ViewType

    @property
    def type(self) -> Attribute:
        if not isinstance(self.kind, ValueKind):
            return self.kind
        return tile.RegType(self.kind.shape, self.kind.element) if self.kind.shape else self.kind.element


def _children(value: Any) -> Iterable[Any]:
    """The values that translated code can reach through this one, and might change."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, tuple | list | deque):
        return value
    if type(value) is partial:
        return value.args, value.keywords
    attributes = None if is_library(type(value).__module__) else getattr(value, "__dict__", None)
    return (attributes,) if type(attributes) is dict else ()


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
            if isinstance(value, dict | list | deque):
                self._containers[id(value)] = value
            elif isinstance(value, set | np.ndarray):
                self._whole.append((value, value.copy()))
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
                value[...] = old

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


class _Decomposition(NamedTuple):
    outline: object
    """Two values are merged part by part only if their outlines are equal."""
    items: Sequence[Any]
    build: Callable[[list[Any]], Any]


def _parts(value: Any) -> _Decomposition | None:
    kind = tuple if isinstance(value, PerAxis) else type(value)
    if isinstance(value, View):
        outline = View, value.axes, len(value.fixed)
        return _Decomposition(
            outline, [value.base, *value.fixed], lambda x: View(x[0], tuple(x[1:]), value.axes)
        )
    if isinstance(value, tuple | list):
        return _Decomposition((kind, len(value)), value, getattr(kind, "_make", kind))
    if kind is dict:
        return _Decomposition(
            (kind, tuple(value)), list(value.values()), lambda items: dict(zip(value, items))
        )
    if is_dataclass(kind) and not is_library(kind.__module__):
        names = [field.name for field in fields(value)]
        return _Decomposition(
            kind, [getattr(value, name) for name in names], partial(_copy_with, value, names)
        )
    return None


def _copy_with(instance: Any, names: Sequence[str], items: Sequence[Any]) -> Any:
    """Unlike `dataclasses.replace`, this runs none of the user's code on what may be only a pattern."""
    new = copy(instance)
    for name, item in zip(names, items):
        object.__setattr__(new, name, item)
    return new


class _Mismatch(Exception):
    pass


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Varying):
        return leaf.kind
    return leaf.type if isinstance(leaf, SSAValue) else kind_of(leaf) if is_number(leaf) else None


def _describe(value: Any) -> str:
    if isinstance(value, View | SSAValue) or isinstance(_kind(value), tile.ViewType):
        return "an array"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return str(_kind(value) or repr(value))


def _common_pattern(a: Any, b: Any) -> Varying:
    """Return the leaf pattern that can hold either of two different values."""
    first, second = _kind(a), _kind(b)
    if (
        isinstance(first, ValueKind)
        and isinstance(second, ValueKind)
        and len({first.shape, second.shape} - {()}) < 2
    ):
        return Varying(promote([first, second], first.shape or second.shape))
    if isinstance(first, tile.ViewType) and first == second:
        return Varying(first)
    raise _Mismatch(f"is {_describe(a)} on one path and {_describe(b)} on another")


def _join(a: Any, b: Any) -> Any:
    if a is b or (isinstance(a, Tile) and isinstance(b, Tile) and a.value is b.value and a.weak == b.weak):
        return a
    if (left := _parts(a)) and (right := _parts(b)) and left.outline == right.outline:
        items = [_join(x, y) for x, y in zip(left.items, right.items)]
        return a if all(x is y for x, y in zip(items, left.items)) else left.build(items)
    run_time = any(isinstance(x, Tile | View | Varying | SSAValue) or _parts(x) for x in (a, b))
    if not run_time and frozen(a) == frozen(b):
        return a
    joined = _common_pattern(a, b)
    return a if isinstance(a, Varying) and a == joined else joined


def join(a: Any, b: Any, place: str) -> Any:
    """Return the pattern that fits both values. It is `a` itself if that already fits `b`."""
    if undefined := [x for x in (a, b) if isinstance(x, Undefined)]:
        return undefined[0]
    if (a is ABSENT) != (b is ABSENT):
        return Undefined(f"is not assigned on every path through {place}; give it a value beforehand")
    try:
        return _join(a, b)
    except _Mismatch as mismatch:
        return Undefined(f"{mismatch} through {place}; give it the same shape and structure on all")


def exported(value: Any, block: Block, place: str) -> Any:
    """Return the pattern of a value that is read later only if the path through `block` was taken."""

    def visit(item: Any) -> Any:
        if parts := _parts(item):
            return parts.build([visit(part) for part in parts.items])
        source = item.value if isinstance(item, Tile) else item
        if not (isinstance(source, SSAValue) and block.is_ancestor(source.owner)):
            return item
        if source is item:
            raise _Mismatch
        return Varying(kind_of(item))

    try:
        return visit(value)
    except _Mismatch:
        return Undefined(f"is a view made on only some paths through {place}; make it beforehand")


def _pairs(pattern: Any, value: Any) -> Iterator[tuple[Varying, Any]]:
    if isinstance(pattern, Varying):
        yield pattern, value
    elif parts := _parts(pattern):
        own = _parts(value)
        for position, item in enumerate(parts.items):
            yield from _pairs(item, own.items[position] if own else ABSENT)


def types_of(patterns: dict[Slot, Any]) -> list[Attribute]:
    return [leaf.type for pattern in patterns.values() for leaf, _ in _pairs(pattern, ABSENT)]


def flatten(patterns: dict[Slot, Any], values: dict[Slot, Any]) -> list[SSAValue]:
    """The varying leaves of the values, converted to their patterns' types. An absent value gives zeros."""
    return [
        stretch(0 if leaf is ABSENT else leaf, varying.kind) if isinstance(varying.kind, ValueKind) else leaf
        for slot, pattern in patterns.items()
        for varying, leaf in _pairs(pattern, values.get(slot, ABSENT))
    ]


def unflatten(patterns: dict[Slot, Any], values: Sequence[SSAValue]) -> dict[Slot, Any]:
    """The patterns with these values in their varying leaves."""
    remaining, tiles = iter(values), {}

    def visit(pattern: Any) -> Any:
        if isinstance(pattern, Varying):
            value = next(remaining)
            if not isinstance(pattern.kind, ValueKind):
                return value
            return tiles.setdefault((value, pattern.kind.weak), Tile(value, pattern.kind.weak))
        if (parts := _parts(pattern)) and next(_pairs(pattern, ABSENT), None):
            return parts.build([visit(item) for item in parts.items])
        return pattern

    return {slot: visit(pattern) for slot, pattern in patterns.items()}
