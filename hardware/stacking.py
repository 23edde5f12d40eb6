"""Flattening several axes into a matrix's rows: [2, 8, 8] pixels by 64 channels is a matrix of 128 rows.

The rows enumerate those axes in row-major order, which is also the order in which TMA writes a box.
"""

from collections.abc import Callable, Sequence
from typing import Any


def can_stack(extents: Sequence[int]) -> bool:
    """Whether the rows can be cut into boxes of any power-of-two size that divides their number."""
    return all(extent.bit_count() == 1 for extent in extents[1:])


def box_of(extents: Sequence[int], rows: int) -> tuple[int, ...] | None:
    """The box that `rows` consecutive rows fill, starting at a multiple of `rows`. None if they fill none."""
    box: list[int] = []
    for extent in reversed(extents):
        if rows % extent and extent % rows:
            return None
        box.insert(0, min(rows, extent))
        rows //= box[0]
    return tuple(box)


def place_of(row: Any, extents: Sequence[int], divide: Callable[[Any, int], Any] = divmod) -> list[Any]:
    """A row's coordinate along each axis. `divide` implements `divmod` for the type of `row`."""
    place: list[Any] = []
    for extent in reversed(extents[1:]):
        row, coordinate = divide(row, extent)
        place.insert(0, coordinate)
    return [row, *place]
