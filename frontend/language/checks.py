"""Assertions and printing."""

from typing import Any, NamedTuple

from xdsl.dialects.builtin import UnitAttr

from ...dialects import tile
from .dtypes import boolean
from .tiles import Tile, cast
from .trace import UnlocatedError, builder, current

EARLY = "early"  # Marks an assertion that placement may hoist to the host plan.


class Text(NamedTuple):
    """An f-string with run-time values in it."""

    parts: tuple[str | Tile, ...]


def check(condition: Any, message: Any) -> tile.AssertOp | None:
    """Emit a run-time assertion, or refuse the kernel if the condition is false for all arguments."""
    if not isinstance(condition, Tile) and condition:
        return None
    parts = message.parts if isinstance(message, Text) else [message]
    text = "".join("?" if isinstance(part, Tile) else str(part) for part in parts)
    if not isinstance(condition, Tile):
        if not current().conditional:
            raise UnlocatedError(text)
        condition = False
    return builder().insert(tile.AssertOp(cast(condition, boolean).value, text))


def require(condition: Any, message: str) -> Any:
    """Emit a built-in check, which is hoisted to the host if possible. Return the condition."""
    if op := check(condition, message):
        op.attributes[EARLY] = UnitAttr()
    return condition


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Text):
        return list(value.parts)
    if isinstance(value, tuple | list) and any(isinstance(item, Tile) for item in value):
        return ["(", *[part for item in value for part in (", ", *_parts(item))][1:], ")"]
    return [value]


def print(*values: Any, sep: str = " ") -> None:
    """Print one line from each block, or one line for each element of a tile.

    If the first value is a string, each `{}` in it is replaced by the next value.
    """
    parts: list[Any] = []
    if values and isinstance(values[0], str) and 0 < (holes := values[0].count("{}")) < len(values):
        first, *pieces = values[0].split("{}")
        parts = [
            first,
            *(part for value, piece in zip(values[1:], pieces) for part in (*_parts(value), piece)),
        ]
        values = values[1 + holes :]
    for value in values:
        parts += [sep, *_parts(value)] if parts else _parts(value)

    text, operands = "", []
    for part in parts:
        if not isinstance(part, Tile):
            text += str(part).replace("{}", "{ }")
            continue
        if operands and tile.shape_of(operands[-1].type):  # One op prints one tile, as its last value.
            builder().insert(tile.PrintOp(text.rpartition("{}")[0] + "{}", operands))
            text, operands = text.rpartition("{}")[2].lstrip(), []
        text += "{}"
        operands.append(part.value)
    builder().insert(tile.PrintOp(text, operands))
