"""The language's functions, with NumPy's names and meanings, on tiles, scalars and Python's numbers."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.utils.exceptions import VerifyException

from ...dialects import tile
from ...hardware.block_formats import BLOCK_FORMATS
from ...hardware.sparsity import WORD_VALUES
from . import rearranging, shapes
from .dtypes import Kind, as_dtype, f32, i8, i32, promote, u8, u16
from .tiles import Axes, Number, Tile, apply, as_tile, convert, iota, kind_of, stretch
from .trace import Mistake, builder
from .views import View

# Making tiles.


def full(shape: Any, value: Number, dtype: Any = None) -> Tile:
    """A tile whose every element is `value`. A Python number gives f32, i32 or bool."""
    extents = shapes.tile_shape(shape)
    kind = promote([kind_of(value)], extents) if dtype is None else Kind(as_dtype(dtype), extents)
    return Tile(stretch(value, kind))


def zeros(shape: Any, dtype: Any = f32) -> Tile:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = f32) -> Tile:
    return full(shape, 1, dtype)


def full_like(x: Tile, value: Number, dtype: Any = None) -> Tile:
    return full(kind_of(x).shape, value, dtype or kind_of(x).dtype)


def zeros_like(x: Tile, dtype: Any = None) -> Tile:
    return full_like(x, 0, dtype)


def ones_like(x: Tile, dtype: Any = None) -> Tile:
    return full_like(x, 1, dtype)


def arange(start: int, stop: int | None = None, step: int = 1, dtype: Any = None) -> Tile:
    """The i32 tile of `range(start, stop, step)`, whose bounds are known when compiling."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if builtins.any(isinstance(bound, Tile) for bound in bounds):
        raise Mistake("wl.arange needs bounds known when compiling; write start + wl.arange(N), N a wl.Const")
    numbers = range(*(shapes.fixed(bound, "a bound of wl.arange") for bound in bounds))
    result = iota(shapes.tile_shape(len(numbers)), 0)
    result = result.astype(promote([kind_of(x) for x in (result, numbers[0], numbers[-1])], (1,)).dtype)
    result = result if numbers.step == 1 else result * numbers.step
    result = result if numbers.start == 0 else result + numbers.start
    return result if dtype is None else result.astype(dtype)


# Integers, in kernels and outside them.


def cdiv(dividend: Any, divisor: Any) -> Any:
    """The quotient rounded up, whatever the signs."""
    if isinstance(divisor, int) and divisor > 0 and kind_of(dividend).weak:
        return (dividend + (divisor - 1)) // divisor
    return dividend // divisor + (dividend % divisor != 0)


def next_power_of_2(number: int) -> int:
    return 1 << builtins.max(shapes.fixed(number, "this number") - 1, 0).bit_length()


# Element by element.


def _unary(name: str) -> Callable[[Number], Tile]:
    def function(x: Number) -> Tile:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    return function


def _rounding(name: str) -> Callable[[Number], Tile]:
    def function(x: Number) -> Tile:
        return apply(name, x) if kind_of(x).dtype.is_float else as_tile(x)

    function.__name__ = function.__qualname__ = name
    return function


exp, exp2, expm1, log, log2, log1p = map(_unary, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, erf, abs = map(_unary, ("sqrt", "rsqrt", "erf", "abs"))
sin, cos, tan, tanh = map(_unary, ("sin", "cos", "tan", "tanh"))
floor, ceil, trunc, round = map(_rounding, ("floor", "ceil", "trunc", "round"))


def sigmoid(x: Number) -> Tile:
    return 1 / (1 + exp(-x))


def where(condition: Any, a: Number, b: Number) -> Tile:
    """`a` where the condition is true, and `b` elsewhere. Both are computed."""
    return apply("select", condition, a, b)


def maximum(a: Number, b: Number) -> Tile:
    """The larger of the two; NaN if either is."""
    return apply("max", a, b)


def minimum(a: Number, b: Number) -> Tile:
    return apply("min", a, b)


def fmax(a: Number, b: Number) -> Tile:
    """The larger of the two, ignoring a NaN."""
    return apply("maxnum", a, b)


def fmin(a: Number, b: Number) -> Tile:
    return apply("minnum", a, b)


def clip(x: Number, low: Number | None, high: Number | None) -> Tile:
    x = x if low is None else maximum(x, low)
    return as_tile(x) if high is None else minimum(x, high)


def fma(a: Number, b: Number, c: Number) -> Tile:
    """`a * b + c`, rounded once."""
    return apply("fma", a, b, c)


def isnan(x: Number) -> Tile:
    return apply("ne", x, x)


def isinf(x: Number) -> Tile:
    return apply("eq", abs(x), math.inf)


def isfinite(x: Number) -> Tile:
    return abs(x) < math.inf


# Along axes. Tiles have the same as methods.


def sum(x: Number, axis: Axes = None, keepdims: bool = False, dtype: Any = None) -> Tile:
    return as_tile(x).sum(axis, keepdims, dtype)


def _reduction(name: str) -> Callable[..., Tile]:
    def function(x: Number, axis: Axes = None, keepdims: bool = False) -> Tile:
        if isinstance(axis, Tile | float):
            raise Mistake(f"wl.{name} reduces along an axis; wl.maximum and wl.minimum compare two values")
        return getattr(as_tile(x), name)(axis, keepdims)

    function.__name__ = function.__qualname__ = name
    return function


prod, mean, max, min = map(_reduction, ("prod", "mean", "max", "min"))
argmax, argmin, any, all = map(_reduction, ("argmax", "argmin", "any", "all"))


def cumsum(x: Tile, axis: int | None = None) -> Tile:
    return as_tile(x).cumsum(axis)


def cumprod(x: Tile, axis: int | None = None) -> Tile:
    return as_tile(x).cumprod(axis)


def dot(a: Tile, b: Tile, acc: Tile | None = None, *, int4: bool = False) -> Tile:
    """`a @ b`, plus `acc` if given. With `int4`, each byte of both holds two 4-bit integers along K."""
    if not isinstance(int4, bool):
        raise Mistake("`int4` must be True or False, and known when the kernel is compiled")
    result = _int4_product(as_tile(a), as_tile(b)) if int4 else as_tile(a) @ b
    return result if acc is None else acc + result


def _int4_product(a: Tile, b: Tile) -> Tile:
    if a.dtype is not b.dtype or a.dtype not in (i8, u8):
        raise Mistake(
            f"these tiles hold {a.dtype} and {b.dtype}; pack 4-bit integers in pairs, "
            "as wl.i8 in both or wl.u8 in both"
        )
    return Tile(rearranging.product(a.value, b.value, i32.element, int4=True))


# Shapes, of tiles and of arrays alike.


def _shaped(x: Any) -> Any:
    return x if isinstance(x, View) else as_tile(x)


def reshape(x: Any, shape: Any) -> Any:
    return _shaped(x).reshape(shape)


def transpose(x: Any, axes: Sequence[int] = ()) -> Any:
    return _shaped(x).transpose(axes)


def broadcast_to(x: Any, shape: Any) -> Any:
    return _shaped(x).broadcast_to(shape)


def expand_dims(x: Any, axis: int) -> Any:
    return _shaped(x)[(slice(None),) * shapes.axis_number(axis, _shaped(x).ndim + 1) + (None,)]


def dequantize(codes: Tile, scales: Sequence[Tile], format: str) -> Tile:
    """The bf16 values of block-scaled codes, given a tile of laid-out scales for each 128 rows."""
    parts = [codes, *scales] if isinstance(scales, tuple | list) else [codes, scales]
    if format not in list(BLOCK_FORMATS) or builtins.any(len(kind_of(x).shape) != 2 for x in parts):
        raise Mistake(f"this takes tiles with two axes, and a format among {', '.join(BLOCK_FORMATS)}")
    values = [part.value for part in parts]
    try:
        (op := tile.DequantizeOp(format, values[0], values[1:])).verify_()
    except VerifyException as complaint:
        raise Mistake(f"wl.dequantize {complaint}") from None
    return Tile(builder().value(op))


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Tiles laid end to end along one axis."""
    if not isinstance(tiles, tuple | list) or not tiles:
        raise Mistake("this takes a list of tiles, as in wl.concatenate([a, b], axis=1)")
    kinds = [kind_of(part) for part in tiles]
    number = shapes.axis_number(axis, len(kinds[0].shape))
    if len({(kind.shape[:number], len(kind.shape), kind.shape[number + 1 :]) for kind in kinds}) > 1:
        listed = " and ".join(str(kind.shape) for kind in kinds)
        raise Mistake(f"cannot join the shapes {listed} along axis {number}; all other extents must agree")
    parts = [convert(part, promote(kinds, kinds[0].shape)) for part in tiles]
    return Tile(parts[0] if len(parts) == 1 else builder().value(tile.ConcatOp(parts, number)))


def decompress(values: Tile, positions: Tile) -> Tile:
    """The 2:4 sparse tile with these parts. On the left of `@` it runs on the sparse tensor cores."""
    shape, places = kind_of(values).shape, kind_of(positions)
    if len(shape) != 2 or shape[1] % WORD_VALUES:
        raise Mistake(f"the values must have two axes and a multiple of {WORD_VALUES} columns, not {shape}")
    if places[:2] != (wanted := Kind(u16, (shape[0], shape[1] // WORD_VALUES)))[:2]:
        raise Mistake(f"the positions of these values must be {wanted}, not {places}")
    return Tile(builder().value(tile.DecompressOp(values.value, positions.value)))


def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Tiles of one shape, side by side along a new axis."""
    return concatenate([expand_dims(part, axis) for part in tiles], axis)
