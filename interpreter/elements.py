"""The numerics of each function, conversion, reduction and matmul, on NumPy arrays and scalars.

This is the reference for `docs/numbers.md`. Floats narrower than f32 are computed in f32 and rounded once.
Call everything under `np.errstate(all="ignore")`: overflow, NaN and division by zero are results here.
"""

import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.ir import Attribute, Operation

from ..dialects import tile
from ..dialects.tile.functions import COMPARISONS, can_overflow_fp8
from ..errors import CheckError
from ..hardware.dtypes import DTYPES, DType
from ..hardware.mma_dtypes import TF32_HALF_ULP, TF32_MASK
from ..hardware.sparsity import GROUP, KEPT, ORDER_RULE, POSITION_BITS, WORD_VALUES
from .fused import fma

Values = Any
"""A NumPy array or a NumPy scalar."""


@cache
def numpy_dtype(dtype: DType) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, dtype.numpy, dtype.numpy))


def numpy_dtype_of(type: Attribute) -> np.dtype:
    """The dtype of a scalar, or of the elements of a tile or a view."""
    return numpy_dtype(tile.dtype_of(type))


_FLOATS = {numpy_dtype(dtype) for dtype in DTYPES.values() if dtype.is_float}
_NARROW = {dtype for dtype in _FLOATS if dtype.itemsize < 4}
_SATURATING = {dtype: float(ml_dtypes.finfo(dtype).max) for dtype in _FLOATS if dtype.itemsize == 1}


def is_float(dtype: np.dtype) -> bool:
    return dtype in _FLOATS


def widened(x: Values) -> Values:
    """A float of under 32 bits as an f32, in which it is computed."""
    return x.astype(np.float32) if x.dtype in _NARROW else x


def _divide(a: Values, b: Values) -> Values:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _multiply_high(a: Values, b: Values) -> Values:
    bits = 8 * a.dtype.itemsize
    wide = object if bits == 64 else f"{a.dtype.kind}8"
    product = np.asarray(a).astype(wide) * np.asarray(b).astype(wide)
    return np.asarray(product >> bits).astype(a.dtype)[()]


def _power(x: Values, y: Values) -> Values:
    """C's `pow`. NumPy takes a square root for an exponent of 0.5, which differs at -0 and at -inf."""
    return np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), x), y)[()]


def _fused(*operands: Values) -> Values:
    arrays = np.broadcast_arrays(*operands)
    return fma(*(x.ravel() for x in arrays)).reshape(arrays[0].shape)[()]


def _in_python(function: Callable[[float], float]) -> Callable[[Values], Values]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), np.float64).astype(x.dtype)[()]


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _erfinv(x: float) -> float:
    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else math.nan
    root = -NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2)
    # A step of Newton's restores the bits that the subtraction takes from a small argument.
    excess = math.erf(root) - abs(x) if abs(x) < 0.5 else 1 - abs(x) - math.erfc(root)
    return math.copysign(root - excess * math.sqrt(math.pi) / 2 * math.exp(root * root), x)


def _popcount(x: Values) -> Values:
    return np.bitwise_count(x.view(f"u{x.itemsize}")).astype(x.dtype)


def _leading_zeros(x: Values) -> Values:
    for step in range((8 * x.itemsize).bit_length() - 1):
        x = x | x >> 2**step
    return _popcount(~x)


FUNCTIONS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "minnum": np.fmin,
    "maxnum": np.fmax,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "mulhi": _multiply_high,
    "pow": _power,
    "exp": np.exp,
    "exp2": np.exp2,
    "exp2_ftz": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "erf": _in_python(math.erf),
    "erfc": _in_python(math.erfc),
    "erfinv": _in_python(_erfinv),
    "lgamma": _in_python(_lgamma),
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **{name: getattr(np, name) for name in ("sinh", "cosh", "cbrt", "log10", "hypot", "copysign")},
    "popcount": _popcount,
    "clz": _leading_zeros,
    "ctz": lambda x: _popcount(~x & (x - 1)),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "fma": _fused,
    "select": lambda condition, a, b: np.where(condition, a, b)[()],
}


def function(name: str, dtype: np.dtype) -> Callable[..., Values]:
    """The function of `tile.elementwise` called `name`, for operands of `dtype`."""
    compute = FUNCTIONS[name]
    if dtype not in _NARROW or name == "select":
        return compute
    if name in COMPARISONS:
        return lambda *operands: compute(*map(widened, operands))
    return lambda *operands: convert(compute(*map(widened, operands)), dtype, saturate=name != "copysign")


def convert(x: Values, dtype: np.dtype, saturate: bool = True) -> Values:
    """`tile.convert`. Upstream ops do not `saturate` an 8-bit float."""
    if x.dtype == dtype:
        return x
    x = widened(x)
    if dtype.kind in "iu" and is_float(x.dtype):
        return _truncated(x, dtype)
    if dtype in _NARROW and x.dtype != np.float32:
        x = _rounded_to_odd(x.astype(np.float64))
    if saturate and (largest := _SATURATING.get(dtype)):
        x = np.clip(x, -largest, largest)
    return x.astype(dtype)


def _truncated(x: Values, dtype: np.dtype) -> Values:
    limits, x = np.iinfo(dtype), x.astype(np.float64)
    beyond = x >= float(limits.max + 1)  # This power of two is exact in f64, though the limit is not.
    inside = np.where(beyond | np.isnan(x), 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(beyond, dtype.type(limits.max), inside)[()]


def _rounded_to_odd(x: Values) -> Values:
    """Round f64 to f32 by round-to-odd, so that a second rounding gives the correctly rounded value."""
    nearest = x.astype(np.float32)
    towards_zero = np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, np.float32(0)), nearest)
    return (towards_zero.view(np.uint32) | (nearest != x)).view(np.float32)


def evaluator(op: Operation) -> Callable[..., Values] | None:
    """What an elementwise op of `tile`, `arith` or `math` computes, if `tile.function_of` knows the op."""
    if (name := tile.function_of(op)) is None:
        return None
    result = numpy_dtype_of(op.results[0].type)
    if name == "convert":
        return lambda x: convert(x, result, saturate=not can_overflow_fp8(op))
    if can_overflow_fp8(op):
        return lambda *operands: convert(FUNCTIONS[name](*map(widened, operands)), result, saturate=False)
    if name == "bitcast":
        return lambda x: x.view(result)
    return function(name, numpy_dtype_of(op.operands[-1].type))


def reduce(name: str, x: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Reduce with one of the combiners. The reduced axes stay, with extent 1."""
    wide = widened(x)
    return convert(FUNCTIONS[name].reduce(wide, axis, wide.dtype, keepdims=True), x.dtype)


def scan(name: str, x: np.ndarray, axis: int) -> np.ndarray:
    wide = widened(x)
    return convert(FUNCTIONS[name].accumulate(wide, axis, wide.dtype), x.dtype)


def histogram(values: np.ndarray, bins: int) -> np.ndarray:
    return np.bincount(values[(values >= 0) & (values < bins)], minlength=bins).astype(np.int32)


def rounds_of(addresses: np.ndarray) -> list[np.ndarray]:
    """Split positions into rounds: each address's first use, then each second use, and so on."""
    if len(addresses) <= 1:
        return [np.arange(len(addresses))]
    order = np.argsort(addresses, kind="stable")
    ordered = addresses[order]
    repeats = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(repeats, kind="stable")], np.cumsum(np.bincount(repeats))[:-1])


def decompress(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`tile.decompress`. The caller adds the location to an error."""
    kept = np.arange(values.shape[1])
    places = positions[:, kept // WORD_VALUES] >> kept % WORD_VALUES * POSITION_BITS & GROUP - 1
    first, second = places[:, ::KEPT], places[:, 1::KEPT]
    if (wrong := (first >= second) & ((values[:, ::KEPT] != 0) | (values[:, 1::KEPT] != 0))).any():
        raise CheckError(f"{ORDER_RULE}, but a group has {first[wrong][0]} and then {second[wrong][0]}")
    dense = np.zeros((len(values), len(kept) * GROUP // KEPT), values.dtype)
    np.put_along_axis(dense, kept // KEPT * GROUP + places, values, 1)
    return dense


def as_tf32(x: np.ndarray) -> np.ndarray:
    """What the tensor cores see of an f32 array."""
    return (x.view(np.uint32) & np.uint32(TF32_MASK)).view(np.float32)


def rounded_to_tf32(x: np.ndarray) -> np.ndarray:
    """To nearest, with ties to even, as TMA rounds."""
    bits = x.view(np.uint32)
    is_even = bits & np.uint32(2 * TF32_HALF_ULP) == 0
    raised = (bits + np.uint32(TF32_HALF_ULP) - is_even).view(np.float32)
    return as_tf32(np.where(np.isnan(x), np.float32(np.nan), raised))


def as_int4(x: np.ndarray, axis: int) -> np.ndarray:
    """The two 4-bit integers in each int8 or uint8, side by side along an axis, the low one first."""
    halves = np.stack([x << 4 >> 4, x >> 4], axis + 1)
    return halves.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def matmul(left: np.ndarray, right: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`left @ right`, multiplied and accumulated in `dtype`."""
    if not is_float(dtype) and left.itemsize == 1:
        # NumPy multiplies only floats quickly, and f64 holds these sums exactly.
        return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64).astype(dtype)
    return left.astype(dtype, copy=False) @ right.astype(dtype, copy=False)
