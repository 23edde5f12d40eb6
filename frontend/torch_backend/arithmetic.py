"""ATen's elementwise ops, reductions and new tensors."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from ...dialects.builder import Builder
from ...dialects.upstream import linalg
from ...interpreter.elements import is_float
from ..graph_builder.arithmetic import pointwise
from ..graph_builder.graph import Output, element
from ..graph_builder.scalars import UFUNCS, Scalar, cast, op, select
from ..graph_builder.tensor import Extent, Tensor, as_tensor
from ..language.dtypes import as_dtype
from .table import FLOAT32, RULES, Result, Unsupported, translates, widened, working_dtype, xp

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_SAME_NAME = "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh erf reciprocal maximum minimum fmax fmin"
_MATH = "rsqrt log10 erfc sinh cosh asin acos atan atan2 asinh acosh atanh"
_UFUNCS = {
    **{name: name for name in _SAME_NAME.split()},
    **{
        f"bitwise_{name}.{form}": f"bitwise_{name}"
        for name in ("and", "or", "xor")
        for form in ("Tensor", "Scalar")
    },
    **dict.fromkeys(("mul.Tensor", "mul.Scalar"), "multiply"),
    **dict.fromkeys(("div.Tensor", "div.Scalar", "true_divide.Tensor"), "divide"),
    **dict.fromkeys(("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"), "power"),
    **dict.fromkeys(("remainder.Tensor", "remainder.Scalar"), "remainder"),
    **dict.fromkeys(("fmod.Tensor", "fmod.Scalar"), "fmod"),
    **{"abs": "absolute", "neg": "negative", "bitwise_not": "invert", "round": "rint"},
    **{
        name: name
        for name in ("floor", "ceil", "trunc", "logical_and", "logical_or", "logical_xor", "logical_not")
    },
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


def _mapped(result: Result, function: Scalar, operands: tuple[Any, ...], dtype: np.dtype) -> Tensor:
    """A function of operands converted to `dtype`, converted to the result's."""

    def body(builder: Builder, *elements: SSAValue) -> SSAValue:
        return cast(builder, function(builder, *elements), element(result.dtype))

    return pointwise(result.graph, operands, [dtype] * len(operands) + [result.dtype], body)


def _ufunc(name: str, result: Result, *operands: Any) -> Tensor:
    dtype = working_dtype(result.dtype)
    return _mapped(result, _scalar(name, dtype), operands, dtype)


def _compared_dtype(a: Tensor, b: Any) -> np.dtype:
    if isinstance(b, Tensor) and a.dtype != b.dtype and (is_float(a.dtype) or is_float(b.dtype)):
        raise Unsupported(f"it compares {a.dtype} with {b.dtype}")
    if is_float(a.dtype):
        return a.dtype
    return FLOAT32 if isinstance(b, float) else a.dtype if getattr(b, "dtype", None) == a.dtype else INT64


def _compare(name: str, result: Result, a: Tensor, b: Any) -> Tensor:
    dtype = _compared_dtype(a, b)
    return _mapped(result, _scalar(name, dtype), (a, b), dtype)


for _aten, _name in _UFUNCS.items():
    translates(_aten)(partial(_ufunc, _name))
for _aten, _name in _COMPARISONS.items():
    translates(f"{_aten}.Tensor", f"{_aten}.Scalar")(partial(_compare, _name))


def _add(name: str, result: Result, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    dtype = working_dtype(result.dtype)
    if isinstance(alpha, Extent) or alpha != 1:
        b = _ufunc("multiply", result._replace(dtype=dtype), b, alpha)
    return _ufunc(name, result, a, b)


translates("add.Tensor", "add.Scalar")(partial(_add, "add"))
translates("sub.Tensor", "sub.Scalar")(partial(_add, "subtract"))
translates("isnan")(lambda result, x: _compare("not_equal", result, x, x))
translates("sign")(lambda result, x: _ufunc("sign", result, xp.where(x == x, x, 0)))  # PyTorch's of NaN is 0.
translates("relu")(lambda result, x: _ufunc("maximum", result, x, 0))
translates("isinf")(lambda result, x: _compare("equal", result, abs(widened(x)), math.inf))


def _math(name: str, result: Result, *operands: Any) -> Tensor:
    return _mapped(result, op(f"math.{name}"), operands, working_dtype(result.dtype))


for _name in _MATH.split():
    translates(_name)(partial(_math, _name))


@translates("sigmoid")
def _sigmoid(result: Result, x: Tensor) -> Tensor:
    return (1 / (1 + np.exp(-x.astype(working_dtype(result.dtype))))).astype(result.dtype)


@translates("div.Tensor_mode", "div.Scalar_mode")
def _divide(result: Result, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        if is_float(result.dtype):
            raise Unsupported("it rounds floats towards zero")
        return _mapped(result, op("arith.divsi"), (a, b), result.dtype)
    return _ufunc("floor_divide" if rounding_mode else "divide", result, a, b)


@translates("clamp", "clamp.Tensor")
def _clamp(result: Result, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else _ufunc("maximum", result, x, min)
    return x if max is None else _ufunc("minimum", result, x, max)


@translates("where.self")
def _where(result: Result, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return pointwise(result.graph, [condition, a, b], [BOOL, *[result.dtype] * 3], select)


@translates("_to_copy", "clone", "lift_fresh_copy")
def _copy(result: Result, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.astype(result.dtype)


translates("copy")(lambda result, _, x, *__: xp.broadcast_to(x.astype(result.dtype), result.shape))
RULES[torch.ops.prims.convert_element_type.default] = _copy


def _filled(result: Result, value: Any) -> Tensor:
    with np.errstate(over="ignore"):
        return xp.broadcast_to(as_tensor(result.graph, value, result.dtype), result.shape)


translates("full", "full_like")(lambda result, _, value, **__: _filled(result, value))
translates("scalar_tensor")(lambda result, value, **_: _filled(result, value))


@translates("arange.start_step")
def _arange(result: Result, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    def body(builder: Builder, _: SSAValue) -> list[SSAValue]:
        return [cast(builder, builder.value(linalg.IndexOp(0)), i64)]

    (value,) = result.graph.nest(result.sizes, [], [Output(INT64)], body)
    counts = Tensor(result.graph, value, result.sizes, INT64)
    return (counts * step + start).astype(result.dtype)


def _axes(x: Tensor, dim: Any) -> Any:
    """PyTorch spells "every axis" as no axes."""
    return None if dim in (None, []) or not x.ndim else dim if isinstance(dim, int) else tuple(dim)


def _sum(
    name: str, result: Result, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return getattr(x.astype(result.dtype), name)(_axes(x, dim), result.dtype, keepdims=keepdim)


def _reduce(name: str, result: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return getattr(x, name)(_axes(x, dim), keepdims=keepdim)


def _with_position(name: str, result: Result, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _reduce(name, result, *arguments), _reduce(f"arg{name}", result, *arguments)


translates("sum", "sum.dim_IntList")(partial(_sum, "sum"))
translates("mean", "mean.dim")(partial(_sum, "mean"))
translates("prod", "prod.dim_int")(partial(_sum, "prod"))
translates("any", "any.dim", "any.dims")(partial(_reduce, "any"))
for _name in ("max", "min"):
    translates(_name, f"a{_name}")(partial(_reduce, _name))
    translates(f"arg{_name}")(partial(_reduce, f"arg{_name}"))
    translates(f"{_name}.dim")(partial(_with_position, _name))
translates("cumsum")(lambda result, x, dim, dtype=None: x.astype(result.dtype).cumsum(dim, result.dtype))


@translates("var.correction")
def _variance(
    result: Result, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Tensor:
    return x.var(_axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


@translates("var_mean.correction")
def _moments(
    result: Result, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    return _variance(result, x, dim, correction, keepdim), _sum("mean", result, x, dim, keepdim)
