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
from .checks import require
from .dtypes import ValueKind, as_dtype, f32, i8, i32, promote, u8, u16
from .tiles import Axes, Number, Tile, apply, as_tile, convert, iota, kind_of, matmul, promoted, stretch
from .trace import UnlocatedError, builder
from .views import View

# Making tiles.


def full(shape: Any, value: Number, dtype: Any = None) -> Tile:
    """Return a tile filled with `value`. Without `dtype`, a Python number gives f32, i32 or bool."""
    extents = shapes.tile_shape(shape)
    kind = promote([kind_of(value)], extents) if dtype is None else ValueKind(as_dtype(dtype), extents)
    return Tile(stretch(promoted(value, kind) if dtype is None else value, kind))


def zeros(shape: Any, dtype: Any = f32) -> Tile:
    """Return a tile of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = f32) -> Tile:
    """Return a tile of ones."""
    return full(shape, 1, dtype)


def full_like(x: Tile, value: Number, dtype: Any = None) -> Tile:
    """Return a tile filled with `value`, with the shape of `x` and by default its dtype."""
    return full(kind_of(x).shape, value, dtype or kind_of(x).dtype)


def zeros_like(x: Tile, dtype: Any = None) -> Tile:
    """Return a tile of zeros, with the shape of `x` and by default its dtype."""
    return full_like(x, 0, dtype)


def ones_like(x: Tile, dtype: Any = None) -> Tile:
    """Return a tile of ones, with the shape of `x` and by default its dtype."""
    return full_like(x, 1, dtype)


def arange(start: int, stop: int | None = None, step: int = 1, dtype: Any = None) -> Tile:
    """Return `range(start, stop, step)` as a tile, i32 by default. The bounds must be constants."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if builtins.any(isinstance(bound, Tile) for bound in bounds):
        raise UnlocatedError(
            "wl.arange needs bounds known when compiling; write start + wl.arange(N), where N is a wl.Const"
        )
    numbers = range(*(shapes.fixed(bound, "a bound of wl.arange") for bound in bounds))
    result = iota(shapes.tile_shape(len(numbers)), 0)
    result = result.astype(promote([kind_of(x) for x in (result, numbers[0], numbers[-1])], (1,)).dtype)
    result = result if numbers.step == 1 else result * numbers.step
    result = result if numbers.start == 0 else result + numbers.start
    return result if dtype is None else result.astype(dtype)


# Integers, in kernels and outside them.


def cdiv(dividend: Any, divisor: Any) -> Any:
    """Divide and round up, for operands of any sign."""
    if isinstance(divisor, int) and divisor > 0 and kind_of(dividend).weak:
        return (dividend + (divisor - 1)) // divisor
    return dividend // divisor + (dividend % divisor != 0)


def next_power_of_2(number: int) -> int:
    """Return the smallest power of two that is at least `number`, which must be a constant."""
    return 1 << builtins.max(shapes.fixed(number, "this number") - 1, 0).bit_length()


def multiple_of(x: Any, factor: int) -> Any:
    """Return an integer, or a tile of them, that the compiler knows to be a multiple of `factor`.

    It is checked. A window that starts at such a coordinate can move whole vectors.
    """
    if (step := shapes.fixed(factor, "the factor")) < 1 or not kind_of(x).dtype.is_integer:
        raise UnlocatedError(
            "wl.multiple_of takes an integer and a positive constant, as in wl.multiple_of(n, 8)"
        )
    require(x % step == 0, f"this is not a multiple of {step}, as wl.multiple_of says it is")
    return x // step * step


# Elementwise functions.


def _unary(name: str) -> Callable[[Number], Tile]:
    def function(x: Number) -> Tile:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str) -> Callable[[Number, Number], Tile]:
    def function(a: Number, b: Number) -> Tile:
        return apply(name, a, b)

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
asin, acos, atan, sinh, cosh = map(_unary, ("asin", "acos", "atan", "sinh", "cosh"))
asinh, acosh, atanh, cbrt, log10 = map(_unary, ("asinh", "acosh", "atanh", "cbrt", "log10"))
erfc, erfinv, lgamma = map(_unary, ("erfc", "erfinv", "lgamma"))
popcount, clz, ctz = map(_unary, ("popcount", "clz", "ctz"))
atan2, hypot, copysign, mulhi = map(_binary, ("atan2", "hypot", "copysign", "mulhi"))
floor, ceil, trunc, round = map(_rounding, ("floor", "ceil", "trunc", "round"))


def sigmoid(x: Number) -> Tile:
    """Return `1 / (1 + exp(-x))`."""
    return 1 / (1 + exp(-x if kind_of(x).dtype.is_float else -1.0 * x))


def where(condition: Any, a: Number, b: Number) -> Tile:
    """Select `a` where the condition is true, and `b` elsewhere. Both are always computed."""
    return apply("select", condition, a, b)


def maximum(a: Number, b: Number) -> Tile:
    """Return the elementwise maximum, which is NaN if either operand is."""
    return apply("max", a, b)


def minimum(a: Number, b: Number) -> Tile:
    """Return the elementwise minimum, which is NaN if either operand is."""
    return apply("min", a, b)


def fmax(a: Number, b: Number) -> Tile:
    """Return the elementwise maximum. If one operand is NaN, the result is the other."""
    return apply("maxnum", a, b)


def fmin(a: Number, b: Number) -> Tile:
    """Return the elementwise minimum. If one operand is NaN, the result is the other."""
    return apply("minnum", a, b)


def clip(x: Number, low: Number | None, high: Number | None) -> Tile:
    """Limit each element to the range from `low` to `high`. A bound of None is ignored."""
    x = x if low is None else maximum(x, low)
    return as_tile(x) if high is None else minimum(x, high)


def fma(a: Number, b: Number, c: Number) -> Tile:
    """Return `a * b + c` with a single rounding."""
    return apply("fma", a, b, c)


def isnan(x: Number) -> Tile:
    return apply("ne", x, x)


def isinf(x: Number) -> Tile:
    return apply("eq", abs(x), math.inf)


def isfinite(x: Number) -> Tile:
    return abs(x) < math.inf


def signbit(x: Number) -> Tile:
    """Return whether the sign is negative, as it is for -0.0."""
    return copysign(1.0, x) < 0


def sign(x: Number) -> Tile:
    """Return -1, 0 or 1 in the dtype of `x`, or NaN for a NaN."""
    value = as_tile(x)
    if value.dtype.kind == "unsigned":
        return minimum(value, 1)
    large = value * math.inf if value.dtype.is_float else value
    return where(value == 0, 0, clip(large, -1, 1)).astype(value.dtype)


# Reductions and scans. Tiles also have these as methods.


def sum(x: Number, axis: Axes | None = None, keepdims: bool = False, dtype: Any = None) -> Tile:
    """Sum along some axes, or all of them, in at least 32 bits unless `dtype` is given."""
    return as_tile(x).sum(axis, keepdims, dtype)


def _reduction(name: str) -> Callable[..., Tile]:
    def function(x: Number, axis: Axes | None = None, keepdims: bool = False) -> Tile:
        if isinstance(axis, Tile | float):
            raise UnlocatedError(
                f"wl.{name} reduces along an axis; wl.maximum and wl.minimum compare two values"
            )
        return getattr(as_tile(x), name)(axis, keepdims)

    function.__name__ = function.__qualname__ = name
    return function


prod, mean, max, min = map(_reduction, ("prod", "mean", "max", "min"))
argmax, argmin, any, all = map(_reduction, ("argmax", "argmin", "any", "all"))


def cumsum(x: Tile, axis: int | None = None) -> Tile:
    return as_tile(x).cumsum(axis)


def cumprod(x: Tile, axis: int | None = None) -> Tile:
    return as_tile(x).cumprod(axis)


def dot(a: Tile, b: Tile, acc: Tile | None = None, *, int4: bool = False, tf32: bool = False) -> Tile:
    """Return the matmul `a @ b`, plus the accumulator `acc` if it is given.

    With `int4=True`, each byte of `a` and `b` holds two 4-bit integers that are adjacent along K. `tf32=True`
    lets this matmul take f32 operands on the tensor cores, with less precision.
    """
    if not (isinstance(int4, bool) and isinstance(tf32, bool)):
        name = "tf32" if isinstance(int4, bool) else "int4"
        raise UnlocatedError(f"`{name}` must be True or False, and known when the kernel is compiled")
    result = _int4_matmul(as_tile(a), as_tile(b)) if int4 else matmul(as_tile(a), b, tf32)
    return result if acc is None else acc + result


def _int4_matmul(a: Tile, b: Tile) -> Tile:
    if a.dtype is not b.dtype or a.dtype not in (i8, u8):
        raise UnlocatedError(
            f"these tiles hold {a.dtype} and {b.dtype}; pack 4-bit integers in pairs, "
            "as wl.i8 in both or wl.u8 in both"
        )
    return Tile(rearranging.matmul(a.value, b.value, i32.element, int4=True))


# Shape functions, which work on both tiles and arrays.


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
    """Decode a tile of block-scaled codes to bf16.

    `scales` has one tile for each 128 rows, in the layout that `warploom.kernels.lay_out_scales` produces.
    """
    parts = [codes, *scales] if isinstance(scales, tuple | list) else [codes, scales]
    if format not in list(BLOCK_FORMATS) or builtins.any(len(kind_of(x).shape) != 2 for x in parts):
        raise UnlocatedError(f"this takes tiles with two axes, and a format among {', '.join(BLOCK_FORMATS)}")
    values = [part.value for part in parts]
    try:
        (op := tile.DequantizeOp(format, values[0], values[1:])).verify_()
    except VerifyException as complaint:
        raise UnlocatedError(f"wl.dequantize {complaint}") from None
    return Tile(builder().value(op))


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Join tiles along an existing axis."""
    if not isinstance(tiles, tuple | list) or not tiles:
        raise UnlocatedError("this takes a list of tiles, as in wl.concatenate([a, b], axis=1)")
    kinds = [kind_of(part) for part in tiles]
    number = shapes.axis_number(axis, len(kinds[0].shape))
    if len({(kind.shape[:number], len(kind.shape), kind.shape[number + 1 :]) for kind in kinds}) > 1:
        listed = " and ".join(str(kind.shape) for kind in kinds)
        raise UnlocatedError(
            f"cannot join the shapes {listed} along axis {number}; all other extents must agree"
        )
    parts = [convert(part, promote(kinds, kinds[0].shape)) for part in tiles]
    return Tile(parts[0] if len(parts) == 1 else builder().value(tile.ConcatOp(parts, number)))


def decompress(values: Tile, positions: Tile) -> Tile:
    """Expand the values and positions of a 2:4 sparse tile into a dense tile.

    When the result is the left operand of `@`, the matmul runs on the sparse tensor cores.
    """
    shape, places = kind_of(values).shape, kind_of(positions)
    if len(shape) != 2 or shape[1] % WORD_VALUES:
        raise UnlocatedError(
            f"the values must have two axes and a multiple of {WORD_VALUES} columns, not {shape}"
        )
    if places[:2] != (wanted := ValueKind(u16, (shape[0], shape[1] // WORD_VALUES)))[:2]:
        raise UnlocatedError(f"the positions of these values must be {wanted}, not {places}")
    return Tile(builder().value(tile.DecompressOp(values.value, positions.value)))


def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Join tiles of the same shape along a new axis."""
    return concatenate([expand_dims(part, axis) for part in tiles], axis)
