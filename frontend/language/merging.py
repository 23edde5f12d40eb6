"""Merging the values of variables where control flow joins: after a branch, and at the head of a loop.

The two values are compared recursively through tuples, lists, dicts, dataclasses and views. The result is a
*pattern*: the same structure, with `Varying` at each leaf that differs and so must become an SSA value.
Values that cannot be merged become `Undefined`, which is an error only if the variable is read again.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any, NamedTuple

from xdsl.ir import Attribute, Block, SSAValue

from ...dialects import tile
from .dtypes import ValueKind, promote
from .iterators import Guarded
from .shapes import PerAxis
from .snapshots import MUTABLE, Path, Slot, Undefined, as_changed, note_sources
from .tiles import Tile, is_number, kind_of, promoted, stretch
from .views import View
from .watch import ABSENT, frozen, is_library


@dataclass(frozen=True)
class Varying:
    kind: ValueKind | tile.ViewType

    @property
    def type(self) -> Attribute:
        if not isinstance(self.kind, ValueKind):
            return self.kind
        return tile.RegType(self.kind.shape, self.kind.element) if self.kind.shape else self.kind.element


@dataclass(frozen=True, eq=False)
class Chosen:
    """The pattern of a list or a dict that is a different object on each path. It becomes a new one."""

    container: Any
    sources: dict[int, Any]
    """The containers, by identity, that Python might have chosen and that can still be reached otherwise."""


class _Decomposition(NamedTuple):
    outline: object
    """Two values are merged part by part only if their outlines are equal."""
    items: Sequence[Any]
    build: Callable[[list[Any]], Any]


def _parts(value: Any) -> _Decomposition | None:
    if isinstance(value, Chosen):
        inner = _parts(value.container)
        return inner and inner._replace(build=lambda items: Chosen(inner.build(items), value.sources))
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
    if isinstance(value, Chosen):
        return _describe(value.container)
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


def _join(a: Any, b: Any, first: Path, second: Path) -> Any:
    if a is b or (isinstance(a, Tile) and isinstance(b, Tile) and a.value is b.value and a.weak == b.weak):
        return a
    left, right = _parts(as_changed(a, first.values)), _parts(as_changed(b, second.values))
    if left and right and left.outline == right.outline:
        items = [_join(x, y, first, second) for x, y in zip(left.items, right.items)]
        is_same = all(x is y for x, y in zip(items, left.items))
        if isinstance(a, Chosen):  # The head of a loop, whose body must be checked again once it has sources.
            sources = second.sources_of(b)
            is_same &= bool(a.sources) or not sources
            a.sources.update(sources)
        elif isinstance(a, list | dict):
            return Chosen(left.build(items), first.sources_of(a) | second.sources_of(b))
        return a if is_same else left.build(items)
    run_time = any(isinstance(x, Tile | View | Varying | SSAValue) or _parts(x) for x in (a, b))
    if not (run_time or isinstance(a, MUTABLE)) and frozen(a) == frozen(b):
        return a
    joined = _common_pattern(a, b)
    return a if isinstance(a, Varying) and a == joined else joined


def join(a: Any, b: Any, place: str, first: Path, second: Path) -> Any:
    """Return the pattern that fits the values at the ends of two paths. It is `a` if that already fits."""
    if undefined := [x for x in (a, b) if isinstance(x, Undefined)]:
        return undefined[0]
    if (a is ABSENT) != (b is ABSENT):
        return Undefined(f"is not assigned on every path through {place}; give it a value beforehand")
    try:
        return _join(a, b, first, second)
    except _Mismatch as mismatch:
        return Undefined(f"{mismatch} through {place}; give it the same shape and structure on all")


def exported(value: Any, block: Block, place: str, path: Path) -> Any:
    """Return the pattern of a value that is read later only if the path through `block` was taken."""

    def visit(item: Any) -> Any:
        if parts := _parts(item):
            items = [visit(part) for part in parts.items]
            if all(x is y for x, y in zip(items, parts.items)):
                return item
            new = parts.build(items)
            return Chosen(new, path.sources_of(item)) if isinstance(item, list | dict) else new
        if isinstance(item, Guarded) and block in item.blocks:
            raise _Mismatch("an iterator")
        source = item.value if isinstance(item, Tile) else item
        if not (isinstance(source, SSAValue) and block.is_ancestor(source.owner)):
            return item
        if source is item:
            raise _Mismatch("a view")
        return Varying(kind_of(item))

    try:
        return visit(value)
    except _Mismatch as what:
        return Undefined(f"is {what} made on only some paths through {place}; make it beforehand")


def _pairs(pattern: Any, value: Any, changes: dict[Slot, Any]) -> Iterator[tuple[Varying, Any]]:
    if isinstance(pattern, Varying):
        yield pattern, value
    elif parts := _parts(pattern):
        own = _parts(as_changed(value, changes))
        for position, item in enumerate(parts.items):
            yield from _pairs(item, own.items[position] if own else ABSENT, changes)


def types_of(patterns: dict[Slot, Any]) -> list[Attribute]:
    return [leaf.type for pattern in patterns.values() for leaf, _ in _pairs(pattern, ABSENT, {})]


def flatten(patterns: dict[Slot, Any], values: dict[Slot, Any]) -> list[SSAValue]:
    """The varying leaves of the values, converted to their patterns' types. An absent value gives zeros."""
    return [
        stretch(0 if leaf is ABSENT else promoted(leaf, varying.kind), varying.kind)
        if isinstance(varying.kind, ValueKind)
        else leaf
        for slot, pattern in patterns.items()
        for varying, leaf in _pairs(pattern, values.get(slot, ABSENT), values)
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
        if not (parts := _parts(pattern)):
            return pattern
        items = [visit(item) for item in parts.items]
        if isinstance(pattern, Chosen):
            return note_sources(parts.build(items).container, pattern.sources)
        return pattern if all(x is y for x, y in zip(items, parts.items)) else parts.build(items)

    return {slot: visit(pattern) for slot, pattern in patterns.items()}
