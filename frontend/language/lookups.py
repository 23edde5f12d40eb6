"""Functions that address the elements of a tile: flips, gathers within it, and histograms."""

from typing import Any

from ...dialects import tile
from . import rearranging, shapes
from .checks import check
from .dtypes import ValueKind, boolean, i32, i64
from .functions import where
from .tiles import Axes, Tile, as_tile, cast, kind_of, stretch
from .trace import UnlocatedError, builder


def flip(x: Tile, axis: Axes = None) -> Tile:
    """Reverse the order of the elements along some axes, or all of them."""
    value = as_tile(x).value
    for number in shapes.axis_numbers(axis, as_tile(x).ndim):
        value = rearranging.flip(value, number)
    return Tile(value)


def _integers(values: Any, what: str) -> Tile:
    """A tile of integers, in a dtype that keeps them all distinct and can hold -1."""
    kind = kind_of(values)
    if not (kind.dtype.is_integer and kind.shape):
        raise UnlocatedError(f"{what} must be a tile of integers, not {kind}; convert it with astype")
    if kind.dtype.kind == "unsigned" and kind.dtype.itemsize >= i32.itemsize:
        values = where(values < 2**31, values, 2**31 - 1)
    return cast(values, i64 if kind.dtype is i64 else i32)


def take_along_axis(x: Tile, indices: Tile, axis: int | None = -1) -> Tile:
    """Take from each line along an axis the elements that its indices name. The other axes are broadcast.

    A negative index counts from the end, and one outside the axis is an error.
    """
    source, indices = as_tile(x).flatten() if axis is None else as_tile(x), _integers(indices, "`indices`")
    if indices.ndim != source.ndim:
        raise UnlocatedError(
            f"the indices must have as many axes as the tile, but their shapes are {indices.shape} and "
            f"{source.shape}; add an axis with indices[:, None]"
        )
    number = shapes.axis_number(axis or 0, source.ndim)
    extent = source.shape[number]
    others = shapes.broadcast_shape(
        [(*t.shape[:number], 1, *t.shape[number + 1 :]) for t in (source, indices)]
    )
    check(
        (indices >= -extent) & (indices < extent),
        f"an index is outside the {extent} elements of the tile's axis",
    )
    held, places = [
        t.broadcast_to((*others[:number], t.shape[number], *others[number + 1 :])).value
        for t in (source, cast(where(indices < 0, indices + extent, indices), i32))
    ]
    return Tile(builder().value(tile.TakeOp(held, places, number)))


def histogram(x: Tile, bins: int, mask: Any = None) -> Tile:
    """Count, as i32, how often each integer below `bins` occurs where `mask` is true. Others are ignored."""
    values, (count,) = (
        _integers(x, "what wl.histogram counts"),
        shapes.tile_shape([shapes.fixed(bins, "`bins`")]),
    )
    if values.dtype is i64:
        values = cast(where((values >= 0) & (values < count), values, -1), i32)
    if mask is not None:
        values = where(Tile(stretch(mask, ValueKind(boolean, values.shape))), values, -1)
    return Tile(builder().value(tile.HistogramOp(values.value, count)))
