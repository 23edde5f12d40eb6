"""`cvt`, between integers, floats and packed pairs of narrow floats."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ...hardware.mma_dtypes import TF32_MASK
from .decoding import F32, TYPES, U16, U32, Operands, bits_of, compute, semantics, unsigned
from .floats import F64, canonical
from .state import Action

_INTEGER = r"([su](?:8|16|32|64))"
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _narrow(x: np.ndarray, dtype: np.dtype, rounding: str, modifiers: str) -> np.ndarray:
    if "relu" in modifiers:
        x = np.where(x <= 0, x.dtype.type(0), x)
    if "satfinite" in modifiers:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = x.clip(-largest, largest)
    rounded = x.astype(dtype)
    if rounding == "rz":
        too_far = np.abs(rounded.astype(x.dtype)) > np.abs(x)
        rounded = (rounded.view(unsigned(dtype)) - too_far).view(dtype)
    return rounded if (x.dtype, dtype) == (F64, F32) else canonical(rounded)  # f64 to f32 keeps NaN payloads.


@semantics(rf"cvt\.{_INTEGER}\.{_INTEGER}")
def _integer_to_integer(operands: Operands, to: str, source: str) -> Action:
    """Either register may be wider than its type: the source is cut first and the result extended."""
    result, held = operands.width(0, TYPES[to]), operands.width(1, TYPES[source])
    return compute(
        operands, lambda x: x.astype(TYPES[source]).astype(TYPES[to]).astype(result), result, [held]
    )


@semantics(rf"cvt\.rn\.(f32|f64)\.{_INTEGER}")
def _integer_to_float(operands: Operands, to: str, source: str) -> Action:
    held = operands.width(1, TYPES[source])
    return compute(operands, lambda x: x.astype(TYPES[source]).astype(TYPES[to]), TYPES[to], [held])


@semantics(rf"cvt\.(r[nzmp]i)\.{_INTEGER}\.(f32|f64)")
def _float_to_integer(operands: Operands, rounding: str, to: str, source: str) -> Action:
    """Saturates. A NaN gives 0, or only the top bit if either type has 64 bits."""
    dtype, result = TYPES[to], operands.width(0, TYPES[to])
    limits = np.iinfo(dtype)
    top_bit = np.array(1 << bits_of(dtype) - 1, unsigned(dtype)).view(dtype)
    for_nan = top_bit if "64" in to + source else dtype.type(0)

    def convert(x: np.ndarray) -> np.ndarray:
        whole = np.maximum(_TO_INTEGRAL[rounding](x.astype(F64)), float(limits.min))
        saturated = np.where(whole >= float(limits.max), dtype.type(limits.max), whole.astype(dtype))
        return np.where(np.isnan(x), for_nan, saturated).astype(result)

    return compute(operands, convert, result, [TYPES[source]])


@semantics(r"cvt\.(r[nzmp]i)\.(f32|f64)\.\2")
def _round_to_integral(operands: Operands, rounding: str, kind: str) -> Action:
    return compute(operands, lambda x: canonical(_TO_INTEGRAL[rounding](x)), TYPES[kind], [TYPES[kind]])


@semantics(r"cvt\.(f32)\.(f16|bf16)")
@semantics(r"cvt\.(f64)\.(f16|f32)")
def _widen(operands: Operands, to: str, source: str) -> Action:
    return compute(operands, lambda x: canonical(x.astype(TYPES[to])), TYPES[to], [TYPES[source]])


@semantics(r"cvt\.(rn|rz)((?:\.relu|\.satfinite)*)\.(f16|bf16)\.(f32)")
@semantics(r"cvt\.(rn|rz)()\.(f16|f32)\.(f64)")
def _narrow_one(operands: Operands, rounding: str, modifiers: str, to: str, source: str) -> Action:
    return compute(operands, lambda x: _narrow(x, TYPES[to], rounding, modifiers), TYPES[to], [TYPES[source]])


@semantics(r"cvt\.(rn|rz)((?:\.relu|\.satfinite)*)\.(f16|bf16)x2\.f32")
@semantics(r"cvt\.(rn)(\.satfinite(?:\.relu)?)\.(e4m3|e5m2)x2\.f32")
def _narrow_pair(operands: Operands, rounding: str, modifiers: str, to: str) -> Action:
    """The first source goes to the high half."""
    dtype = TYPES[to]
    pair = U32 if dtype.itemsize == 2 else U16

    def convert(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        both = np.empty(2 * len(low), F32)
        both[0::2], both[1::2] = low, high
        return _narrow(both, dtype, rounding, modifiers).view(pair)

    return compute(operands, convert, pair, [F32, F32])


@semantics(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2")
def _widen_pair(operands: Operands, source: str) -> Action:
    def convert(pair: np.ndarray) -> np.ndarray:
        return canonical(pair.view(TYPES[source]).astype(F32).astype(TYPES["f16"])).view(U32)

    return compute(operands, convert, U32, [U16])


@semantics(r"cvt\.rna\.tf32\.f32")
def _round_to_tf32(operands: Operands) -> Action:
    """To nearest, ties away from zero. A NaN is only truncated."""

    def convert(x: np.ndarray) -> np.ndarray:
        half = np.where(np.isnan(x), U32.type(0), U32.type(0x1000))
        return x.view(U32) + half & U32.type(TF32_MASK)

    return compute(operands, convert, U32, [F32])
