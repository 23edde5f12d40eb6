"""Splits a call into a constant template, and the tensors and symbolic numbers that a graph supplies.

A graph can hold only tensors and plain values, so it refers to the template by its key in `CALLS`.
"""

import re
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from ...runtime.memo import Ready, fingerprint

_EMPTY = object()  # The contents of a closure's cell that has no value yet.


@dataclass(frozen=True)
class GraphValueRef:
    """Stands for the graph's value with this number."""

    number: int


def closure(code: CodeType, scope: dict[str, Any], cells: Sequence[Any], defaults: Any, keywords: Any) -> Any:
    """Build a function with the globals `scope`, and these closure values and defaults."""
    filled = tuple(CellType() if value is _EMPTY else CellType(value) for value in cells)
    function = FunctionType(code, scope, None, defaults, filled)
    function.__kwdefaults__ = keywords
    return function


def _contents(cell: CellType) -> Any:
    return _EMPTY if cell == CellType() else cell.cell_contents


def substitute(value: Any, replace: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """Apply `replace` inside containers and closures. A part in which nothing changes keeps its identity."""
    if isinstance(value, tuple | list):
        parts, build = value, getattr(type(value), "_make", tuple if isinstance(value, tuple) else list)
    elif type(value) is dict:
        parts, build = list(value.values()), lambda items: dict(zip(value, items))
    elif type(value) is partial:
        parts, build = (value.func, value.args, value.keywords), lambda x: partial(x[0], *x[1], **x[2])
    elif type(value) is FunctionType:
        parts = [*map(_contents, value.__closure__ or ())], value.__defaults__, value.__kwdefaults__
        build = lambda items: closure(value.__code__, value.__globals__, *items)  # noqa: E731
    else:
        return replace(value)
    if id(value) in within:
        return value
    items = [substitute(part, replace, (*within, id(value))) for part in parts]
    return value if all(new is old for new, old in zip(items, parts)) else build(items)


def references_in(template: Any) -> set[int]:
    found: set[int] = set()

    def note(leaf: Any) -> Any:
        if type(leaf) is GraphValueRef:
            found.add(leaf.number)
        return leaf

    substitute(template, note)
    return found


def filled(template: Any, values: Sequence[Any]) -> Any:
    """Return the template with each `GraphValueRef` replaced by its value."""
    if type(template) is GraphValueRef:
        return values[template.number]
    return substitute(template, lambda leaf: values[leaf.number] if type(leaf) is GraphValueRef else leaf)


class RecordedCall(NamedTuple):
    """`target(*arguments, **keywords)`, or with a grid, the same call of `target[grid]`."""

    target: Any
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    grid: Any
    assigned: frozenset[Hashable] = frozenset()
    """The Python state that the traced code has assigned to.

    Dynamo applies those assignments after the graph runs.
    """

    def callee(self, values: Sequence[Any]) -> Any:
        return self.target if self.grid is None else self.target[filled(self.grid, values)]

    def inputs(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments."""
        keywords = {name: filled(value, values) for name, value in self.keywords.items()}
        return [filled(value, values) for value in self.arguments], keywords

    def known(self, values: Sequence[Any]) -> Ready | None:
        """The target's cached call for these values, with its `places` among them.

        There is none unless each value is exactly one of the arguments.
        """
        given = (*self.arguments, *self.keywords.values())
        numbers = [x.number if type(x) is GraphValueRef else None for x in given]
        is_plain = sorted(n for n in numbers if n is not None) == [*range(len(values))]
        if (
            not is_plain
            or self.grid is not None
            or references_in([x for x in given if type(x) is not GraphValueRef])
        ):
            return None
        ready = self.target._calls[fingerprint(*self.inputs(values))]
        return ready and ready._replace(places=[None if n is None else numbers[n] for n in ready.places])

    def runner(self) -> Callable[[Sequence[Any]], Any]:
        """Return a function that makes the call. It visits only the arguments that refer to the values."""
        positions = [(n, x) for n, x in enumerate(self.arguments) if references_in(x)]
        names = [(name, x) for name, x in self.keywords.items() if references_in(x)]

        def run(values: Sequence[Any]) -> Any:
            arguments, keywords = [*self.arguments], self.keywords.copy()
            for position, template in positions:
                arguments[position] = filled(template, values)
            for name, template in names:
                keywords[name] = filled(template, values)
            return self.callee(values)(*arguments, **keywords)

        return run


CALLS: dict[str, RecordedCall] = {}
_NUMBERS = count()


def register(call: RecordedCall) -> str:
    """Add the call to `CALLS`, and return its key. Keys repeat across runs, so PyTorch's caches still hit."""
    digest = zlib.crc32(re.sub(r"0x[0-9a-f]+", "", repr(call[:4])).encode())
    key = f"{next(_NUMBERS)}:{digest:08x}"
    CALLS[key] = call
    return key
