"""ATen's reductions and scans."""

from functools import partial
from typing import Any

import numpy as np
import torch
from xdsl.ir import SSAValue

from ...dialects.builder import Builder
from ..graph_builder.arithmetic import scanned
from ..graph_builder.scalars import Scalar, compare, op, select
from ..graph_builder.tensor import SymbolicTensor, as_tensor, extent, product
from .shaping import positions_along
from .table import RULES, ResultMetadata, converted, translates, widened, working_dtype, xp


def _axes(x: SymbolicTensor, dim: Any) -> Any:
    """PyTorch spells "every axis" as no axes, and lets a tensor with no axes be reduced along axis 0."""
    return None if dim in (None, []) or not x.ndim else dim if isinstance(dim, int) else tuple(dim)


def _sum(
    name: str,
    result: ResultMetadata,
    x: SymbolicTensor,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> SymbolicTensor:
    return getattr(converted(x, result.traced.dtype), name)(_axes(x, dim), result.dtype, keepdims=keepdim)


def _reduce(
    name: str, result: ResultMetadata, x: SymbolicTensor, dim: Any = None, keepdim: bool = False
) -> SymbolicTensor:
    return getattr(x, name)(_axes(x, dim), keepdims=keepdim)


def _with_position(
    name: str, result: ResultMetadata, *arguments: Any
) -> tuple[SymbolicTensor, SymbolicTensor]:
    return _reduce(name, result, *arguments), _reduce(f"arg{name}", result, *arguments)


translates("sum", "sum.dim_IntList")(partial(_sum, "sum"))
translates("mean", "mean.dim")(partial(_sum, "mean"))
translates("prod", "prod.dim_int")(partial(_sum, "prod"))
for _name in ("max", "min"):
    translates(_name, f"a{_name}")(partial(_reduce, _name))
    translates(f"arg{_name}")(partial(_reduce, f"arg{_name}"))
    translates(f"{_name}.dim")(partial(_with_position, _name))


def _truth(
    name: str, result: ResultMetadata, x: SymbolicTensor, dim: Any = None, keepdim: bool = False
) -> SymbolicTensor:
    """For these two alone, an empty list means no axes."""
    return x != 0 if dim == [] else _reduce(name, result, x, dim, keepdim)


for _name in ("any", "all"):
    translates(_name, f"{_name}.dim", f"{_name}.dims")(partial(_truth, _name))


def _moments(
    root: bool,
    result: ResultMetadata,
    x: SymbolicTensor,
    dim: Any = None,
    correction: Any = None,
    keepdim: bool = False,
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """The variance or its root, and the mean."""
    x, axes, graph = widened(x), _axes(x, dim), x.graph
    mean = x.mean(axes, keepdims=True)
    squares = ((x - mean) ** 2).sum(axes, keepdims=keepdim)
    count = extent(graph, product(graph, x.sizes if axes is None else [x.sizes[axis] for axis in axes]))
    freedom = as_tensor(graph, count, np.dtype(np.float64)) - (1 if correction is None else correction)
    variance = squares / xp.maximum(freedom, 0).astype(x.dtype)
    return xp.sqrt(variance) if root else variance, mean.reshape(result.shape)


for _name in ("var", "std"):
    _rule = translates(f"{_name}_mean.correction")(partial(_moments, _name == "std"))
    translates(f"{_name}.correction")(
        lambda *arguments, rule=_rule, **keywords: rule(*arguments, **keywords)[0]
    )
RULES[torch.ops.prims.var.default] = RULES[torch.ops.aten.var.correction]


def _running(
    name: str | Scalar, result: ResultMetadata, x: SymbolicTensor, dim: int, dtype: Any = None
) -> SymbolicTensor:
    x = converted(x, result.traced.dtype).astype(working_dtype(result.dtype))
    return scanned(x, dim, name) if x.ndim else x


translates("cumsum")(partial(_running, "add"))
translates("cumprod")(partial(_running, "multiply"))


def _log_add_exp(builder: Builder, a: SSAValue, b: SSAValue) -> SSAValue:
    high, low = (op(f"arith.{name}imumf")(builder, a, b) for name in ("max", "min"))
    gap = select(
        builder,
        compare(builder, "eq", a, b),
        builder.constant(0, a.type),
        op("arith.subf")(builder, low, high),
    )
    return op("arith.addf")(builder, high, op("math.log1p")(builder, op("math.exp")(builder, gap)))


translates("logcumsumexp")(partial(_running, _log_add_exp))


def _running_bound(
    name: str, result: ResultMetadata, x: SymbolicTensor, dim: int
) -> tuple[SymbolicTensor, Any]:
    """The last of equals wins, and so does the last NaN."""
    if not x.ndim:
        return x, xp.zeros_like(x, dtype=np.int64)
    bound = scanned(x, dim, name)
    here = positions_along(x, dim)
    return bound, lambda: scanned(xp.where((x == bound) | (x != x), here, 0), dim, "maximum")


translates("cummax")(partial(_running_bound, "maximum"))
translates("cummin")(partial(_running_bound, "minimum"))
