"""ATen's elementwise ops and new tensors."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from xdsl.ir import SSAValue

from ...dialects.builder import Builder
from ...interpreter.elements import is_float
from ..graph_builder.arithmetic import pointwise
from ..graph_builder.graph import element
from ..graph_builder.scalars import UFUNCS, Scalar, cast, op, select
from ..graph_builder.tensor import Extent, SymbolicTensor, as_tensor
from ..language.dtypes import as_dtype
from .shaping import positions
from .symbols import example
from .table import (
    RULES,
    TORCH_DTYPES,
    ResultMetadata,
    Unsupported,
    converted,
    translates,
    widened,
    working_dtype,
    xp,
)

BOOL = np.dtype(bool)
_SAME_NAME = "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh erf reciprocal maximum minimum fmax fmin"
_MATH = "rsqrt log10 erfc sinh cosh asin acos atan atan2 asinh acosh atanh copysign.Tensor copysign.Scalar"
_UFUNCS = {
    **{name: name for name in _SAME_NAME.split()},
    **{
        f"bitwise_{name}.{form}": f"bitwise_{name}"
        for name in ("and", "or", "xor")
        for form in ("Tensor", "Scalar")
    },
    **dict.fromkeys(("mul.Tensor", "mul.Scalar"), "multiply"),
    **dict.fromkeys(("div.Tensor", "div.Scalar", "true_divide.Tensor"), "divide"),
    **dict.fromkeys(("fmod.Tensor", "fmod.Scalar"), "fmod"),
    **{"abs": "absolute", "neg": "negative", "bitwise_not": "invert"},
    "logical_not": "logical_not",
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _scalar(name: str, dtype: np.dtype) -> Scalar:
    if (function := UFUNCS[as_dtype(dtype).kind].get(name)) is None:
        raise Unsupported(f"there is no {name} on {dtype}")
    return function


def operand_of(result: ResultMetadata, x: Any, dtype: torch.dtype) -> Any:
    """PyTorch wraps an integer that lies outside the type that an op computes in."""
    if dtype.is_floating_point or dtype == torch.bool:
        return x
    if isinstance(x, int):
        limits = torch.iinfo(dtype)
        return (x - limits.min) % 2**limits.bits + limits.min
    return converted(as_tensor(result.graph, x), dtype) if dtype == torch.uint8 else x


def _mapped(
    result: ResultMetadata, function: Scalar, operands: tuple[Any, ...], dtype: np.dtype | None = None
) -> SymbolicTensor:
    """A function of operands converted to `dtype`, converted to the result's. By default that is the result's
    working type."""

    def body(builder: Builder, *elements: SSAValue) -> SSAValue:
        return cast(builder, function(builder, *elements), element(result.dtype))

    if dtype is None:
        dtype = working_dtype(result.dtype)
        operands = tuple(operand_of(result, x, result.traced.dtype) for x in operands)
    return pointwise(result.graph, operands, [dtype] * len(operands) + [result.dtype], body)


def _ufunc(name: str, result: ResultMetadata, *operands: Any) -> SymbolicTensor:
    return _mapped(result, _scalar(name, working_dtype(result.dtype)), operands)


def _compare(name: str, result: ResultMetadata, *operands: Any) -> SymbolicTensor:
    """In the type that PyTorch promotes the operands to."""
    traced = (example(x) if isinstance(x, torch.fx.Node) else x for x in result.node.args)
    a, b = ({torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(x), x) for x in traced)
    common = torch.result_type(a, b)  # pyright: ignore[reportCallIssue, reportArgumentType]
    operands = tuple(operand_of(result, x, common) for x in operands)
    return _mapped(result, _scalar(name, TORCH_DTYPES[common]), operands, TORCH_DTYPES[common])


def _rounded(name: str, result: ResultMetadata, x: SymbolicTensor) -> SymbolicTensor:
    return _ufunc(name, result, x) if is_float(x.dtype) else x


for _aten, _name in _UFUNCS.items():
    translates(_aten)(partial(_ufunc, _name))
for _aten, _name in _COMPARISONS.items():
    translates(f"{_aten}.Tensor", f"{_aten}.Scalar")(partial(_compare, _name))
for _name in ("logical_and", "logical_or", "logical_xor"):
    translates(_name)(partial(_compare, _name))
for _aten, _name in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items():
    translates(_aten)(partial(_rounded, _name))


def _add(name: str, result: ResultMetadata, a: Any, b: Any, alpha: Any = 1) -> SymbolicTensor:
    dtype = working_dtype(result.dtype)
    if isinstance(alpha, Extent | SymbolicTensor) or alpha != 1:
        b = _ufunc("multiply", result._replace(dtype=dtype), b, alpha)
    return _ufunc(name, result, a, b)


translates("add.Tensor", "add.Scalar")(partial(_add, "add"))
translates("sub.Tensor", "sub.Scalar")(partial(_add, "subtract"))
translates("isnan")(lambda result, x: x != x)
translates("sign")(lambda result, x: (x > 0).astype(np.int8) - (x < 0).astype(np.int8))  # 0 for a NaN.
translates("relu")(lambda result, x: _ufunc("maximum", result, x, 0))
translates("isinf")(lambda result, x: abs(widened(x)) == math.inf if is_float(x.dtype) else filled(result, 0))


def _math(name: str, result: ResultMetadata, *operands: Any) -> SymbolicTensor:
    return _mapped(result, op(f"math.{name}"), operands)


for _aten in _MATH.split():
    translates(_aten)(partial(_math, _aten.partition(".")[0]))


@translates("signbit")
def _signbit(result: ResultMetadata, x: SymbolicTensor) -> SymbolicTensor:
    if not is_float(x.dtype):
        return x < 0
    return pointwise(result.graph, [1, x], [working_dtype(x.dtype)] * 3, op("math.copysign")) < 0


@translates("angle")
def _angle(result: ResultMetadata, x: SymbolicTensor) -> SymbolicTensor:
    x = x.astype(result.dtype)
    return xp.where(x < 0, math.pi, xp.where(x != x, x, 0))


@translates("round.decimals")
def _round(result: ResultMetadata, x: SymbolicTensor, decimals: int) -> SymbolicTensor:
    if not is_float(x.dtype):
        raise Unsupported("it is on integers")
    x, scale = widened(x), 10.0 ** abs(decimals)
    return xp.rint(x * scale) / scale if decimals >= 0 else xp.rint(x / scale) * scale


@translates("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(result: ResultMetadata, x: Any, exponent: Any) -> SymbolicTensor:
    """PyTorch takes a root for a constant ±0.5, which differs at -inf and -0; but not for f16 on a CPU."""
    if not is_float(result.dtype):
        return _math("ipowi", result, x, exponent)
    if not isinstance(exponent, float) or abs(exponent) != 0.5:
        return _ufunc("power", result, x, exponent)
    if result.dtype == np.float16 and not result.traced.is_cuda:
        x = xp.where((x == 0) | (x == -math.inf), abs(x), x)
    return _math("sqrt" if exponent > 0 else "rsqrt", result, x)


def _shift(left: bool, result: ResultMetadata, x: Any, count: Any) -> SymbolicTensor:
    """A count that is negative, or past the width, shifts everything out."""
    last = 8 * result.dtype.itemsize - 1
    count = as_tensor(result.graph, operand_of(result, count, result.traced.dtype), result.dtype)
    count = count.astype(result.dtype)
    fits = (count >= 0) & (count <= last)
    shifted = _ufunc("left_shift" if left else "right_shift", result, x, xp.where(fits, count, last))
    return xp.where(fits, shifted, 0) if left else shifted


for _aten in ("bitwise_left_shift", "bitwise_right_shift"):
    translates(f"{_aten}.Tensor", f"{_aten}.Tensor_Scalar")(partial(_shift, "left" in _aten))
for _aten in ("__lshift__", "__rshift__"):
    translates(f"{_aten}.Tensor", f"{_aten}.Scalar")(partial(_shift, "lshift" in _aten))


@translates("sigmoid")
def _sigmoid(result: ResultMetadata, x: SymbolicTensor) -> SymbolicTensor:
    return (1 / (1 + np.exp(-x.astype(working_dtype(result.dtype))))).astype(result.dtype)


def _truncated(
    result: ResultMetadata, a: Any, b: Any
) -> tuple[SymbolicTensor, SymbolicTensor, SymbolicTensor, SymbolicTensor]:
    """Two floats in the working type, their `fmod`, and where its sign is not the divisor's."""
    wide = result._replace(dtype=working_dtype(result.dtype))
    a, b = (as_tensor(result.graph, x, wide.dtype).astype(wide.dtype) for x in (a, b))
    rest = _ufunc("fmod", wide, a, b)
    return a, b, rest, (rest != 0) & ((rest < 0) != (b < 0))


@translates("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def _remainder(result: ResultMetadata, a: Any, b: Any) -> SymbolicTensor:
    if not is_float(result.dtype):
        return _ufunc("remainder", result, a, b)
    _, b, rest, differs = _truncated(result, a, b)
    return xp.where(differs, rest + b, rest)


@translates("div.Tensor_mode", "div.Scalar_mode")
def _divide(result: ResultMetadata, a: Any, b: Any, rounding_mode: str | None = None) -> SymbolicTensor:
    if rounding_mode is None:
        return _ufunc("divide", result, a, b)
    if not is_float(result.dtype):
        return _mapped(result, op("arith.divsi" if rounding_mode == "trunc" else "arith.floordivsi"), (a, b))
    if rounding_mode == "trunc":
        return xp.trunc(_ufunc("divide", result, a, b))
    a, b, rest, differs = _truncated(result, a, b)  # As Python does it, so that it agrees with the remainder.
    whole = xp.rint((a - rest) / b) - differs.astype(a.dtype)
    return xp.where(b == 0, a / b, xp.where(whole == 0, a / b * 0, whole))


translates("floor_divide")(partial(_divide, rounding_mode="floor"))


@translates("clamp", "clamp.Tensor")
def _clamp(result: ResultMetadata, x: SymbolicTensor, min: Any = None, max: Any = None) -> SymbolicTensor:
    for bound in (min, max):
        if isinstance(bound, int) and operand_of(result, bound, result.traced.dtype) != bound:
            raise Unsupported(f"its bound {bound} does not fit {result.traced.dtype}")
    x = x if min is None else _ufunc("maximum", result, x, min)
    return x if max is None else _ufunc("minimum", result, x, max)


@translates("where.self")
def _where(
    result: ResultMetadata, condition: SymbolicTensor, a: SymbolicTensor, b: SymbolicTensor
) -> SymbolicTensor:
    return pointwise(result.graph, [condition, a, b], [BOOL, *[result.dtype] * 3], select)


translates("_to_copy", "clone", "lift_fresh_copy")(lambda result, x, *_, **__: x)
translates("copy", "copy_")(lambda result, _, x, *__: xp.broadcast_to(x, result.shape))
RULES[torch.ops.prims.convert_element_type.default] = RULES[torch.ops.aten.clone.default]


def filled(result: ResultMetadata, value: Any) -> SymbolicTensor:
    return xp.broadcast_to(as_tensor(result.graph, value, result.dtype), result.shape)


translates("full", "full_like")(lambda result, _, value, **__: filled(result, value))
translates("scalar_tensor")(lambda result, value, **_: filled(result, value))
translates("empty.memory_format", "empty_strided", "empty_permuted")(
    lambda result, *_, **__: filled(result, 0)
)


@translates("arange.start_step")
def _arange(result: ResultMetadata, start: Any, end: Any, step: Any = 1, **_: Any) -> SymbolicTensor:
    counts = positions(result.graph, result.sizes[0])
    if not is_float(result.dtype):  # The bounds are truncated first.
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    return counts * step + start
