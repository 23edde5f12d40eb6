"""Scalar arithmetic for the host plan. Integers and bools are Python ints, for speed; floats are NumPy's."""

from collections.abc import Sequence
from math import inf
from typing import Any, cast

import numpy as np

from ..dialects.builder import FOLDS
from ..hardware.dtypes import DType
from ..interpreter import elements

Scalar = int | np.generic

# A fast path for the common float dtypes: NumPy's type, and a magnitude that does not overflow it.
_USUAL = {"f64": (np.float64, inf), "f32": (np.float32, 3e38)}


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


def apply(function: str, source: DType, result: DType, operands: Sequence[Any]) -> Scalar:
    """Evaluate a `tile.elementwise` function, a `convert` or a `bitcast` on scalars."""
    if function == "convert" and source.is_float and result.name in _USUAL:
        return scalar(float(operands[0]), result)  # Nearly every Python float argument takes this path.
    if not source.is_float and not result.is_float:
        if function == "convert":
            return result.wrap(operands[0])
        if function in FOLDS:
            try:
                return result.wrap(FOLDS[function](*operands))
            except ZeroDivisionError:
                pass  # Division by zero gives an unspecified value and no fault. Use the interpreter's value.
    inputs, dtype = [as_numpy_scalar(operand, source) for operand in operands], elements.numpy_dtype(result)
    with np.errstate(all="ignore"):
        if function == "convert":
            value = elements.convert(inputs[0], dtype)
        elif function == "bitcast":
            value = inputs[0].view(dtype)
        else:
            value = elements.function(function, inputs[0].dtype)(*inputs)
    return dtype.type(value) if result.is_float else int(value)
