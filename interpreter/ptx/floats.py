"""Floating-point arithmetic, rounded as the hardware rounds it.

The `.approx` instructions give the correctly rounded result, which is within their stated error but does not
always match the hardware's bits. A multiply and an add are never fused unless the instruction is `fma`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..elements import convert
from ..fused import add_to_odd, fma
from .decoding import F32, PRED, TYPES, U32, Operands, compute, semantics, unsigned
from .integers import COMPARISONS
from .state import Action

F64 = TYPES["f64"]
_SMALLEST_NORMAL = np.array(np.finfo(F32).smallest_normal)


def canonical(values: np.ndarray) -> np.ndarray:
    """Give every NaN the bits that the hardware does: all ones but the sign. f64 keeps its payloads."""
    if values.dtype == F64 or not np.count_nonzero(nan := np.isnan(values)):
        return values
    bits = unsigned(values.dtype)
    return np.where(nan, bits.type(np.iinfo(bits).max >> 1), values.view(bits)).view(values.dtype)


def flush(values: np.ndarray) -> np.ndarray:
    """`.ftz`: subnormal f32 values become zeros of their sign."""
    return values * (np.abs(values) >= _SMALLEST_NORMAL)


def _extremum(name: str, keep_nan: bool) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    choose = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[name][keep_nan]
    merge = np.bitwise_or if name == "min" else np.bitwise_and  # This makes -0 less than +0.

    def extremum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        chosen = choose(a, b)
        if np.count_nonzero(chosen) == len(chosen):
            return chosen
        bits = unsigned(a.dtype)
        return np.where(a == b, merge(a.view(bits), b.view(bits)).view(a.dtype), chosen)

    return extremum


def _in_double(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: function(x.astype(F64)).astype(x.dtype)


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": _extremum("min", keep_nan=False),
    "max": _extremum("max", keep_nan=False),
    "min.NaN": _extremum("min", keep_nan=True),
    "max.NaN": _extremum("max", keep_nan=True),
    "neg": lambda x: np.where(np.isnan(x), x, -x),
    "abs": np.abs,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": _in_double(lambda x: 1 / np.sqrt(x)),
    "ex2": _in_double(np.exp2),
    "lg2": _in_double(np.log2),
    "sin": _in_double(np.sin),
    "cos": _in_double(np.cos),
    "tanh": _in_double(np.tanh),
}
_BINARY = ("add", "sub", "mul", "div", "min", "max", "min.NaN", "max.NaN")


@semantics(r"(add|sub|mul)(?:\.rn)?(\.ftz)?\.(f32|f64)")
@semantics(r"(div|rcp|sqrt)\.rn(\.ftz)?\.(f32|f64)")
@semantics(r"(div)\.full(\.ftz)?\.(f32)")
@semantics(r"(rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh)\.approx(\.ftz)?\.(f32)")
@semantics(r"(neg|abs|(?:min|max)(?:\.NaN)?)(\.ftz)?\.(f32|f64)")
def _arithmetic(operands: Operands, name: str, ftz: str, kind: str) -> Action:
    function, dtype = _FUNCTIONS[name], TYPES[kind]
    sources = [dtype] * (2 if name in _BINARY else 1)
    if ftz:
        return compute(
            operands, lambda *values: canonical(flush(function(*map(flush, values)))), dtype, sources
        )
    return compute(operands, lambda *values: canonical(function(*values)), dtype, sources)


@semantics(r"(add|sub|mul)(?:\.rn)?\.(f16|bf16)(x2)?")
@semantics(r"((?:min|max)(?:\.NaN)?)\.(f16|bf16)(x2)?")
def _narrow_arithmetic(operands: Operands, name: str, kind: str, paired: str) -> Action:
    """f32 has over twice the digits of either type, so rounding through it is the same as rounding once."""
    function, dtype = _FUNCTIONS[name], TYPES[kind]
    register = U32 if paired else dtype

    def evaluate(*values: np.ndarray) -> np.ndarray:
        return canonical(function(*[x.view(dtype).astype(F32) for x in values]).astype(dtype)).view(register)

    return compute(operands, evaluate, register, [register] * 2)


@semantics(r"fma\.rn\.(f32|f64)")
def _fused_multiply_add(operands: Operands, kind: str) -> Action:
    return compute(operands, lambda *values: canonical(fma(*values)), TYPES[kind], [TYPES[kind]] * 3)


@semantics(r"fma\.rn\.(f16|bf16)x2")
def _fused_in_pairs(operands: Operands, kind: str) -> Action:
    dtype = TYPES[kind]

    def evaluate(*values: np.ndarray) -> np.ndarray:
        a, b, c = (x.view(dtype).astype(F64) for x in values)
        return canonical(convert(add_to_odd(a * b, c), dtype)).view(U32)

    return compute(operands, evaluate, U32, [U32] * 3)


@semantics(r"copysign\.(f32|f64)")
def _copy_sign(operands: Operands, kind: str) -> Action:
    return compute(operands, lambda sign, x: np.copysign(x, sign), TYPES[kind], [TYPES[kind]] * 2)


@semantics(r"setp\.(eq|ne|lt|le|gt|ge)(u)?\.(f32|f64)")
@semantics(r"setp\.(num|nan)()\.(f32|f64)")
def _compare(operands: Operands, name: str, unordered: str, kind: str) -> Action:
    """With a NaN, an ordered comparison is false and an unordered one true."""

    def compare(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        nan = np.isnan(a) | np.isnan(b)
        if name in ("num", "nan"):
            return nan if name == "nan" else ~nan
        return COMPARISONS[name](a, b) | nan if unordered else COMPARISONS[name](a, b) & ~nan

    return compute(operands, compare, PRED, [TYPES[kind]] * 2)
