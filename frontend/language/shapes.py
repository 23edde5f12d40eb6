"""Shapes, axes and subscripts: the part of NumPy's rules that needs no IR."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

from ...dialects.tile.types import MAX_TILE_ELEMENTS
from .trace import RankError, UnlocatedError

Shape = tuple[int, ...]


class PerAxis(tuple[Any, ...]):
    """An array's extents or strides."""

    def __getitem__(self, axis: Any) -> Any:
        try:
            return super().__getitem__(axis)
        except IndexError:
            raise RankError(f"this array has {len(self)} axes, and so no axis {axis}") from None


def as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def spread(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Return the items of a call written either as `f(a, b)` or as `f((a, b))`."""
    return as_tuple(arguments[0]) if len(arguments) == 1 else tuple(arguments)


def fixed(value: Any, what: str) -> int:
    """An integer that must be known when compiling."""
    try:
        return operator.index(value)
    except UnlocatedError:
        raise UnlocatedError(
            f"{what} must be known when compiling, but this one is known only at run time; "
            "pass it as a wl.Const parameter"
        ) from None
    except TypeError:
        raise UnlocatedError(f"{what} must be an integer, not {value!r}") from None


def tile_shape(extents: Any) -> Shape:
    shape = tuple(fixed(extent, "a tile's extent") for extent in as_tuple(extents))
    if min(shape, default=1) < 1:
        raise UnlocatedError(f"a tile cannot have the shape {shape}; every extent must be at least 1")
    if prod(shape) > MAX_TILE_ELEMENTS:
        raise UnlocatedError(
            f"a tile of shape {shape} has over {MAX_TILE_ELEMENTS} elements; loop over smaller ones"
        )
    return shape


def axis_number(axis: Any, rank: int) -> int:
    number = fixed(axis, "an axis")
    if not -rank <= number < rank:
        raise UnlocatedError(f"there is no axis {number} among {rank}; use one from {-rank} to {rank - 1}")
    return number % rank


def axis_numbers(axes: Any, rank: int) -> list[int]:
    """Normalise one axis, a sequence of axes, or None for all axes, to a list of non-negative numbers."""
    numbers = [axis_number(axis, rank) for axis in (range(rank) if axes is None else as_tuple(axes))]
    if len(set(numbers)) < len(numbers):
        raise UnlocatedError(f"the axes {axes} name one axis twice")
    return numbers


def permutation(axes: Sequence[Any], rank: int) -> list[int]:
    """The order of a transpose. With no axes given, they are reversed."""
    order = axis_numbers(axes, rank) if axes else list(reversed(range(rank)))
    if len(order) != rank:
        raise UnlocatedError(f"an order of axes must name each of the {rank} once, unlike {tuple(axes)}")
    return order


def swapped(first: Any, second: Any, rank: int) -> list[int]:
    order, a, b = list(range(rank)), axis_number(first, rank), axis_number(second, rank)
    order[a], order[b] = b, a
    return order


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = [set(extents) for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))]
    if any(len(extents - {1}) > 1 for extents in columns):
        listed = " and ".join(str(shape) for shape in shapes if shape)
        raise UnlocatedError(
            f"the shapes {listed} do not broadcast: counted from the last axis, extents must be equal or 1; "
            "add an axis with x[:, None], or reduce with keepdims=True"
        )
    return tile_shape([max(extents) for extents in columns])


def subscripts(key: Any, rank: int) -> list[Any]:
    """Expand the `...` of a subscript. The result has an item for each axis, and None for each new axis."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    named = sum(item is not None for item in items) - len(dots)
    if named > rank or len(dots) > 1:
        raise RankError(f"this subscript names {named} axes, but there are {rank}; `...` may appear once")
    position = dots[0] if dots else len(items)
    items[position : position + 1] = [slice(None)] * (rank - named)
    return items
