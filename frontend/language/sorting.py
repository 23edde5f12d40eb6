"""Sorting and selection, as a bitonic network of `tile.butterfly` steps on integer keys.

The network sorts runs of a power of two that is at least the number of elements wanted. While more than one
run is left, it keeps the smaller half of each pair of runs. A sort is the case with a single run. Where
positions are wanted they are part of the key, so ties go to the earlier element.
"""

from collections.abc import Sequence
from typing import Any

from ...dialects import tile
from . import shapes
from .dtypes import SIGNED, KernelDType, boolean, i8, i32, i64
from .functions import concatenate, full, maximum, minimum, next_power_of_2, where
from .tiles import Tile, as_tile, iota
from .trace import UnlocatedError, builder

Key = Sequence[Tile]
"""One tile of integers, or two that are compared in lexicographic order."""


def _signed(dtype: KernelDType) -> KernelDType:
    return next(signed for signed in SIGNED if signed.itemsize == dtype.itemsize)


def _largest(dtype: KernelDType) -> int:
    return 2 ** (8 * dtype.itemsize - 1) - 1


def _mirrored(bits: Tile) -> Tile:
    """Between a float's sign and magnitude and two's complement, in either direction."""
    return bits ^ (bits >> (8 * bits.dtype.itemsize - 1) & _largest(bits.dtype))


def _encode(x: Tile) -> Tile:
    """Signed integers of the same size and in the same order. NaN is the largest."""
    if x.dtype is boolean:
        return x.astype(i8)
    bits = x.bitcast(signed := _signed(x.dtype))
    if x.dtype.is_float:
        return where(x != x, _largest(signed), _mirrored(bits))
    return bits if x.dtype is signed else bits ^ ~_largest(signed)


def _decode(key: Tile, dtype: KernelDType) -> Tile:
    if dtype is boolean or dtype is key.dtype:
        return key.astype(dtype)
    return (_mirrored(key) if dtype.is_float else key ^ ~_largest(key.dtype)).bitcast(dtype)


def _first(x: Tile, axis: int, count: int) -> Tile:
    return x[(slice(None),) * axis + (slice(count),)]


def _exchange(key: Key, axis: int, mask: int) -> Key:
    """Order each pair of elements j and `j ^ mask`."""
    other = [Tile(builder().value(tile.ButterflyOp(x.value, axis, mask))) for x in key]
    is_upper = iota(key[0].shape, axis) & 1 << mask.bit_length() - 1 != 0
    if len(key) == 1 and key[0].dtype is i32:
        return [where(is_upper, maximum(*key, *other), minimum(*key, *other))]
    is_less = (
        key[0] < other[0]
        if len(key) == 1
        else (key[0] < other[0]) | (key[0] == other[0]) & (key[1] < other[1])
    )
    return [where(is_less ^ is_upper, own, theirs) for own, theirs in zip(key, other)]


def _merge(key: Key, axis: int, run: int) -> Key:
    """Sort runs that are bitonic."""
    for step in reversed(range(run.bit_length() - 1)):
        key = _exchange(key, axis, 1 << step)
    return key


def _smallest(key: Key, axis: int, count: int) -> Key:
    """The `count` smallest keys along an axis, in order."""
    shape, run = key[0].shape, next_power_of_2(count)
    length = next_power_of_2(shape[axis])
    if length > shape[axis]:
        rest = (*shape[:axis], length - shape[axis], *shape[axis + 1 :])
        key = [concatenate([x, full(rest, _largest(x.dtype), x.dtype)], axis) for x in key]
    for level in range(run.bit_length() - 1):
        key = _merge(_exchange(key, axis, (2 << level) - 1), axis, 1 << level)
    while length > run:
        length //= 2
        key = _merge([_first(x, axis, length) for x in _exchange(key, axis, length | run - 1)], axis, run)
    return [_first(x, axis, count) for x in key]


def _positions(x: Tile, axis: int, count: int, descending: bool) -> Tile:
    """Where the first `count` elements of the sorted order are. Both zeros are equal."""
    key = where(x == 0, 0, _encode(x)) if x.dtype.is_float else _encode(x)
    key, here = ~key if descending else key, iota(x.shape, axis)
    if key.dtype is i64:
        return _smallest([key, here], axis, count)[1]
    bits = (x.shape[axis] - 1).bit_length()
    wide = i32 if 8 * key.dtype.itemsize + bits <= 32 else i64
    bits = bits if wide is i32 else 32
    (packed,) = _smallest([key.astype(wide) << bits | here], axis, count)
    return (packed & 2**bits - 1).astype(i32)


def _along(x: Any, axis: int | None) -> tuple[Tile, int]:
    source = as_tile(x).flatten() if axis is None else as_tile(x)
    if not source.shape:
        raise UnlocatedError("a scalar has no axis to sort along; pass a tile")
    return source, shapes.axis_number(axis or 0, source.ndim)


def sort(x: Tile, axis: int | None = -1, descending: bool = False) -> Tile:
    """Return the elements in order along an axis. NaN counts as largest."""
    source, number = _along(x, axis)
    key = _encode(source)
    wide = key if key.dtype is i64 else key.astype(i32)
    (ordered,) = _smallest([~wide if descending else wide], number, source.shape[number])
    return _decode((~ordered if descending else ordered).astype(key.dtype), source.dtype)


def argsort(x: Tile, axis: int | None = -1, descending: bool = False) -> Tile:
    """Return the i32 indices that sort along an axis. Equal elements keep their order."""
    source, number = _along(x, axis)
    return _positions(source, number, source.shape[number], bool(descending))


def topk(x: Tile, k: int, axis: int | None = -1) -> tuple[Tile, Tile]:
    """Return the `k` largest elements along an axis, largest first, and their i32 indices."""
    (source, number), count = _along(x, axis), shapes.fixed(k, "`k`")
    if not 1 <= count <= source.shape[number]:
        raise UnlocatedError(
            f"`k` is {count}, but axis {number} of this tile has {source.shape[number]} elements; "
            f"choose it from 1 to {source.shape[number]}"
        )
    indices = _positions(source, number, count, descending=True)
    return Tile(builder().value(tile.TakeOp(source.value, indices.value, number))), indices
