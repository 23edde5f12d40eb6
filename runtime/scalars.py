"""Scalar arithmetic for the host plan. Integers and bools are Python ints, for speed; floats are NumPy's."""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import numpy as np

from ..dialects.builder import FOLDS
from ..hardware.dtypes import DTYPES, DType
from ..interpreter import elements

Scalar = int | np.generic

# A fast path for the common float dtypes: NumPy's type, and a magnitude that does not overflow it.
_USUAL = {"f64": (np.float64, math.inf), "f32": (np.float32, 3e38)}
_UNPACK: dict[type, Any] = {np.float64: struct.Struct("q").unpack, np.float32: struct.Struct("I").unpack}
_UNPACK[float] = lambda value: _UNPACK[np.float64](_PACK_DOUBLE(value))
_PACK_DOUBLE, _PACK_SINGLE, _UNPACK_SINGLE = (
    struct.Struct("d").pack,
    struct.Struct("<f").pack,
    _UNPACK[np.float32],
)
# On Python's floats these are C's.
_ON_FLOATS = {name: getattr(operator, name) for name in ("add", "sub", "mul")}
_ON_FLOATS |= {"div": operator.truediv, "pow": math.pow}


def scalar(number: float, dtype: DType) -> Scalar:
    """Round or wrap a number to the dtype."""
    usual = _USUAL.get(dtype.name)
    if usual and abs(number) <= usual[1]:  # This avoids `np.errstate`, which costs more than the conversion.
        return usual[0](number)
    if not dtype.is_float:
        return dtype.wrap(int(number))
    with np.errstate(all="ignore"):
        return as_numpy_scalar(number, dtype)


def as_numpy_scalar(value: Any, dtype: DType) -> np.generic:
    return elements.numpy_dtype(dtype).type(value)


def bits_of(value: Scalar) -> int:
    if isinstance(value, int):
        return value
    # NumPy's own floats support the buffer protocol, which avoids the microsecond that `tobytes` takes.
    return int.from_bytes(cast(bytes, value) if isinstance(value, np.floating) else value.tobytes(), "little")


def word_of(value: Scalar) -> int:
    """Return a scalar's bits as a signed 64-bit number."""
    if unpack := _UNPACK.get(type(value)):
        return unpack(value)[0]
    bits = value if type(value) is int else bits_of(value)
    return bits if bits < 1 << 63 else bits - (1 << 64)


def single_word(value: float) -> int:
    """Return the bits of a float, rounded to f32."""
    try:
        return _UNPACK_SINGLE(_PACK_SINGLE(value))[0]
    except OverflowError:
        return word_of(scalar(value, DTYPES["f32"]))


def apply(function: str, source: DType, result: DType, operands: Sequence[Any]) -> Scalar:
    """Evaluate a `tile.elementwise` function, a `convert` or a `bitcast` on scalars."""
    return evaluator(function, source.name, result.name)(*operands)


@cache
def evaluator(function: str, source_name: str, result_name: str) -> Callable[..., Scalar]:
    """Return `apply` for one function and pair of dtypes. The usual ones do without NumPy's arrays."""
    source, result = DTYPES[source_name], DTYPES[result_name]
    general = partial(_interpreted, function, source, result)
    if function == "convert" and (result.name == "f64" or (source.is_float and result.name in _USUAL)):
        return lambda x: scalar(float(x), result)  # Nearly every Python float argument takes this path.
    if source.name == result.name == "f64" and (on_floats := _ON_FLOATS.get(function)):
        return partial(_on_floats, on_floats, general)
    if source.is_float or result.is_float:
        return general
    if function == "convert":
        return result.wrap
    if (fold := FOLDS.get(function)) is None:
        return general
    wrap, end = result.wrap, 2 if result.kind == "bool" else 1 << 8 * result.bytes - 1

    def on_integers(a: int, b: int) -> Scalar:
        try:
            value = +fold(a, b)
        except ZeroDivisionError:  # The value is unspecified, and there is no fault. Use the interpreter's.
            return general(a, b)
        return value if 0 <= value < end else wrap(value)

    return on_integers


def _on_floats(
    fast: Callable[[float, float], float], general: Callable[..., Scalar], a: Any, b: Any
) -> Scalar:
    try:
        return np.float64(fast(float(a), float(b)))
    except (ArithmeticError, ValueError):  # Python refuses a division by zero, say, and a kernel does not.
        return general(a, b)


def _interpreted(function: str, source: DType, result: DType, *operands: Any) -> Scalar:
    inputs, dtype = [as_numpy_scalar(operand, source) for operand in operands], elements.numpy_dtype(result)
    with np.errstate(all="ignore"):
        if function == "convert":
            value = elements.convert(inputs[0], dtype)
        elif function == "bitcast":
            value = inputs[0].view(dtype)
        else:
            value = elements.function(function, inputs[0].dtype)(*inputs)
    return dtype.type(value) if result.is_float else int(value)
