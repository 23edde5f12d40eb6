"""The host plan's numbers. Integers and bools are Python ints, for speed; floats are NumPy scalars."""

from collections.abc import Sequence
from math import inf
from typing import Any, cast

import numpy as np

from ..dialects.builder import FOLDS
from ..hardware.formats import Format
from ..interpreter import elements

Scalar = int | np.generic

# The usual formats of scalars: NumPy's type, and a size that does not overflow it.
_USUAL = {"f64": (np.float64, inf), "f32": (np.float32, 3e38)}


def scalar(number: float, format: Format) -> Scalar:
    """The nearest value of the format."""
    usual = _USUAL.get(format.name)
    if usual and abs(number) <= usual[1]:  # Silencing NumPy takes longer than all the rest.
        return usual[0](number)
    if not format.is_float:
        return format.wrap(int(number))
    with np.errstate(all="ignore"):
        return as_numpy_scalar(number, format)


def as_numpy_scalar(value: Any, format: Format) -> np.generic:
    return elements.dtype_for(format).type(value)


def bits_of(value: Scalar) -> int:
    if isinstance(value, int):
        return value
    # NumPy's own floats are buffers, and `tobytes` takes a microsecond.
    return int.from_bytes(cast(bytes, value) if isinstance(value, np.floating) else value.tobytes(), "little")


def apply(function: str, source: Format, result: Format, operands: Sequence[Any]) -> Scalar:
    """A function of `tile.elementwise`, a `convert` or a `bitcast`."""
    if function == "convert" and source.is_float and result.name in _USUAL:
        return scalar(float(operands[0]), result)  # What nearly every Python float argument goes through.
    if not source.is_float and not result.is_float:
        if function == "convert":
            return result.wrap(operands[0])
        if function in FOLDS:
            try:
                return result.wrap(FOLDS[function](*operands))
            except ZeroDivisionError:
                pass  # It gives some value, and no fault: let it be the interpreter's.
    inputs, dtype = [as_numpy_scalar(operand, source) for operand in operands], elements.dtype_for(result)
    with np.errstate(all="ignore"):
        if function == "convert":
            value = elements.convert(inputs[0], dtype)
        elif function == "bitcast":
            value = inputs[0].view(dtype)
        else:
            value = elements.function(function, inputs[0].dtype)(*inputs)
    return dtype.type(value) if result.is_float else int(value)
