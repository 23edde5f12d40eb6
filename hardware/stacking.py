"""Rows that stand for several axes: a window of [2, 8, 8] pixels by 64 channels is a matrix of 128 rows.

The rows count through those axes in row-major order, which is also the order in which TMA lands a box.
"""

from collections.abc import Callable, Sequence
from typing import Any


def can_stack(extents: Sequence[int]) -> bool:
    """Whether every power of two that divides the rows cuts them into boxes."""
    return all(extent.bit_count() == 1 for extent in extents[1:])


def box_of(extents: Sequence[int], rows: int) -> tuple[int, ...] | None:
    """The extents that so many rows fill, from any multiple of that number. None if they fill no box."""
    box: list[int] = []
    for extent in reversed(extents):
        if rows % extent and extent % rows:
            return None
        box.insert(0, min(rows, extent))
        rows //= box[0]
    return tuple(box)


def place_of(row: Any, extents: Sequence[int], divide: Callable[[Any, int], Any] = divmod) -> list[Any]:
    """A row's coordinate along each axis. `divide` is `divmod` for its kind of number."""
    place: list[Any] = []
    for extent in reversed(extents[1:]):
        row, coordinate = divide(row, extent)
        place.insert(0, coordinate)
    return [row, *place]
