"""PyTorch's own definitions of ops that have no rule, in terms of ops that have one."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._refs.linalg import vector_norm
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_flatten, tree_leaves

from .gradients import DEFINITIONS
from .report import reason_for
from .symbols import fills_storage, inverse, memory_order
from .table import RULES

# Beyond PyTorch's core set.
_DECOMPOSED = """
    _log_softmax _native_batch_norm_legit _softmax
    elu gelu hardtanh leaky_relu native_layer_norm addmv hypot
    _native_batch_norm_legit_functional _batch_norm_with_update_functional _batch_norm_no_update
    native_batch_norm upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d dist
    upsample_nearest2d permute_copy view_copy narrow_copy as_strided_copy unbind_copy bucketize
    tril_indices triu_indices batch_norm_backward
"""
_ON_LISTS = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor
    frac lerp log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign
    sin sinh sqrt sub tan tanh trunc zero
"""
_FOR_EACH: dict[str, Callable[..., torch.Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}


def laid_out(found: Any, wanted: Any) -> Any:
    """A decomposition's result, laid out in memory as the op's own is: in that order, and with no gaps."""
    if not isinstance(found, torch.Tensor) or not isinstance(wanted, torch.Tensor):
        return found
    order = memory_order(wanted)
    if found.ndim != wanted.ndim:
        return found
    if memory_order(found) == order and (fills_storage(found) or not fills_storage(wanted)):
        return found
    return found.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))


def _decompose(op: Any, definition: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """`NotImplemented` keeps the op in the graph, for PyTorch to run."""
    try:
        results = definition(*arguments, **keywords)
        if results is NotImplemented or op.is_view or op._schema.is_mutable:
            return results
        with disable_proxy_modes_tracing():
            wanted = tree_leaves(op(*arguments, **keywords))
        found, structure = tree_flatten(results)
        return structure.unflatten(map(laid_out, found, wanted))
    except Exception as error:
        reason_for(error)
        return NotImplemented


def _distances(a: torch.Tensor, b: torch.Tensor, p: float, mode: int | None) -> torch.Tensor:
    return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, [-1])


def _norm(x: torch.Tensor, order: Any = 2, dim: Any = None, *rest: Any, **keywords: Any) -> torch.Tensor:
    """PyTorch 2.11's definition keeps a reduced axis of extent 1, if that is counted from the end."""
    return vector_norm(x, order, dim and [axis % max(x.ndim, 1) for axis in dim], *rest, **keywords)


def _eye(rows: Any, columns: Any = None, *, dtype: Any = None, device: Any = None, **keywords: Any) -> Any:
    """PyTorch's definition counts the rows in uint16, for which it has no `arange` of its own."""
    if keywords.get("pin_memory") or keywords.get("layout") not in (None, torch.strided):
        return NotImplemented
    row, column = (torch.arange(n, device=device) for n in (rows, rows if columns is None else columns))
    return (row[:, None] == column).to(dtype or torch.get_default_dtype())


def _new_empty_strided(
    x: torch.Tensor, shape: Any, strides: Any, dtype: Any = None, device: Any = None, **keywords: Any
) -> torch.Tensor:
    """It needs nothing of `x` but the defaults. The gradient of every write to a view begins with one."""
    return torch.empty_strided(shape, strides, dtype=dtype or x.dtype, device=device or x.device, **keywords)


def _weight_norm_gradients(
    grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norm: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight is `v * g / norm`, where `norm` is that of `v` over every axis but `dim`."""
    shape = [size if axis == dim % v.ndim else 1 for axis, size in enumerate(v.shape)]
    grad, wide, norm = grad.to(norm.dtype), v.to(norm.dtype), norm.reshape(shape)
    along = (grad * wide).sum_to_size(shape) / norm
    across = g.reshape(shape) / norm * (grad - wide * (along / norm))
    return across.to(v.dtype), along.reshape(g.shape).to(g.dtype)


def _for_each(name: str, *arguments: Any, **keywords: Any) -> Any:
    """An op on lists of tensors, as the plain op on each."""
    if name in ("addcmul", "addcdiv") and isinstance(arguments[-1], torch.Tensor):
        return NotImplemented  # Its factors are the elements of a tensor on the CPU.
    function = _FOR_EACH.get(name) or getattr(torch, name)
    count = len(next(x for x in arguments if isinstance(x, list | tuple)))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in arguments]
    return [function(*row, **keywords) for row in zip(*columns)]


def guarded(definitions: dict[Any, Callable[..., Any]]) -> dict[Any, partial[Any]]:
    return {op: partial(_decompose, op, rule) for op, rule in definitions.items()}


@cache
def decompositions() -> dict[Any, partial[Any]]:
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
    definitions = {
        **core_aten_decompositions(),
        **extra,
        torch.ops.aten._cdist_forward.default: _distances,
        torch.ops.aten.eye.default: _eye,
        torch.ops.aten.eye.m: _eye,
        torch.ops.aten.linalg_vector_norm.default: _norm,
        torch.ops.aten.new_empty_strided.default: _new_empty_strided,
        torch.ops.aten._weight_norm_interface_backward.default: _weight_norm_gradients,
    }
    for name in _ON_LISTS.split():
        packet = getattr(torch.ops.aten, f"_foreach_{name}")
        overloads = (getattr(packet, overload) for overload in packet.overloads())
        definitions |= {op: partial(_for_each, name) for op in overloads if not op._schema.is_mutable}
    return guarded({op: rule for op, rule in definitions.items() if op not in RULES} | DEFINITIONS)
