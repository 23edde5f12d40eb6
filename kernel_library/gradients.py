"""The backward functions that make the library differentiable on torch tensors.

`frontend/autograd.py` describes their parameters. They may also name `options`, the compile options of the
forward call that apply to any kernel. Gradients that are plain formulas are traced as graphs.
"""

import sys
from collections.abc import Callable
from functools import lru_cache, partial, update_wrapper
from math import prod
from typing import Any

import numpy as np

from ..frontend import language as wl
from ..frontend.capture import never_captured
from ..frontend.compile import compile
from ..frontend.graph_builder import TensorSpec, trace
from ..frontend.graph_builder.convolutions import Geometry, input_gradient, weight_gradient
from ..frontend.graph_builder.shaping import positions
from ..frontend.graph_builder.tensor import dtype_named
from ..frontend.program import Program
from .attention import attention
from .attention_backward import attention_backward
from .convolution import conv2d
from .dense_matmul import matmul
from .grouped import grouped_matmul, grouped_outer_products
from .rows import cross_entropy, layer_norm, rms_norm, softmax

xp: Any = np  # NumPy's functions give the builder's tensors back, which their annotations do not say.


@lru_cache(maxsize=256)
def _program(formula: Callable[..., Any], specs: Any, constants: Any, options: Any) -> Program:
    return compile(
        trace(update_wrapper(partial(formula, **dict(constants)), formula), *specs), **dict(options)
    )


def _run(
    formula: Callable[..., Any], tensors: list[Any], options: dict[str, Any], rows: int = 0, **constants: Any
) -> Any:
    """Compile a formula for these shapes, but for any number of rows in the first `rows` tensors."""
    shapes = [(None, *x.shape[1:]) if k < rows else x.shape for k, x in enumerate(tensors)]
    specs = (
        TensorSpec(tuple(n if n is None else int(n) for n in shape), x.dtype)
        for shape, x in zip(shapes, tensors)
    )
    keys = tuple(specs), tuple(constants.items()), tuple(options.items())
    return never_captured(_program)(formula, *keys)(*tensors)


def _dtypes(tensors: dict[str, Any], wanted: set[str]) -> tuple[tuple[str, np.dtype], ...]:
    return tuple((name, dtype_named(x.dtype)) for name, x in tensors.items() if name in wanted)


def _wide(x: Any) -> Any:
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32)


def _rows(x: Any) -> Any:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _operand(gradient: Any, like: Any) -> Any:
    """In the forward operands' dtype. The gradient of a sum is a broadcast, which TMA cannot load."""
    gradient = gradient.to(like.dtype)
    return gradient.contiguous() if 0 in gradient.stride() else gradient


@matmul.differentiable("a", "b")
def _matmul(gradient: Any, a: Any, b: Any, tf32: bool, wanted: set[str], options: dict[str, Any]) -> Any:
    gradient = _operand(gradient, a)

    def summed(left: Any, right: Any, like: Any) -> Any:
        """Over the batch axes that `like` was broadcast along."""
        if left.shape[:-2] in ((), like.shape[:-2]) and right.shape[:-2] in ((), like.shape[:-2]):
            return matmul(left, right, tf32=tf32, **options)
        if like.ndim == 2 and left.shape[:-2] == right.shape[:-2]:
            return matmul(_rows(left.mT).mT, _rows(right), tf32=tf32, **options)
        parts = matmul(left, right, wl.f64 if like.itemsize == 8 else wl.f32, tf32, **options)
        return parts.sum_to_size(like.shape).to(like.dtype)

    return (
        summed(gradient, b.mT, a) if "a" in wanted else None,
        summed(a.mT, gradient, b) if "b" in wanted else None,
    )


@grouped_matmul.differentiable("a", "b")
def _grouped_matmul(
    gradient: Any, a: Any, b: Any, offsets: Any, tf32: bool, wanted: set[str], options: dict[str, Any]
) -> Any:
    gradient = _operand(gradient, a)
    return (
        grouped_matmul(gradient, b.mT, offsets, tf32=tf32, **options) if "a" in wanted else None,
        grouped_outer_products(a, gradient, offsets, tf32=tf32, **options) if "b" in wanted else None,
    )


@attention.differentiable("q", "k", "v", "bias", extra="lse")
def _attention(
    gradient: Any,
    result: Any,
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    scale: Any,
    window: Any,
    score: Any,
    mask: Any,
    bias: Any,
    dropout: float,
    seed: Any,
    fast_dropout: bool,
    wanted: set[str],
    options: dict[str, Any],
) -> Any:
    (grad, grad_lse), (out, lse) = gradient, result
    dq, dk, dv, *ds = attention_backward(
        *(out.new_zeros(out.shape) if grad is None else _operand(grad, q), q, k, v, out, lse, causal, scale),
        **{"window": window, "score": score, "mask": mask, "bias": bias, "dropout": dropout, "seed": seed},
        fast_dropout=fast_dropout,
        grad_lse=grad_lse,
        bias_gradient="bias" in wanted,
        deterministic=sys.modules["torch"].are_deterministic_algorithms_enabled(),
        **options,
    )
    return dq, dk, dv, ds[0].sum_to_size(bias.shape).to(bias.dtype) if ds else None


def conv2d_gradients(gradient: Any, x: Any, weight: Any, geometries: Any, groups: int, wanted: Any) -> Any:
    """All the arrays are channels-last. `wanted` has names and dtypes."""
    gradient, x, weight = (each.transpose(0, 3, 1, 2) for each in (gradient, x, weight))

    def by(name: str) -> Any:
        if name == "bias":
            return _wide(gradient).sum((0, 2, 3))
        if name == "x":
            return input_gradient(gradient, weight, x.shape[2:], geometries, groups, x.dtype).transpose(
                0, 2, 3, 1
            )
        return weight_gradient(gradient, x, weight.shape[2:], geometries, groups).transpose(0, 2, 3, 1)

    return [by(name).astype(dtype) for name, dtype in wanted]


@conv2d.differentiable("x", "weight", "bias")
def _conv2d(
    gradient: Any,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    tf32: bool,
    wanted: set[str],
    options: dict[str, Any],
) -> Any:
    geometries = tuple(map(Geometry, *(np.broadcast_to(n, 2).tolist() for n in (stride, padding, dilation))))
    tensors = [each.permute(0, 2, 3, 1) for each in (gradient.to(x.dtype), x, weight)]
    given = {"x": x, "weight": weight, "bias": bias}
    constants = {"geometries": geometries, "groups": int(groups), "wanted": _dtypes(given, wanted)}
    found = _run(conv2d_gradients, tensors, options | {"tf32": tf32}, **constants)
    found = (
        each.permute(0, 3, 1, 2) if each.ndim > 1 else each
        for each in (found if len(wanted) > 1 else [found])
    )
    return [next(found) if name in wanted else None for name in given]


def softmax_gradient(gradient: Any, y: Any) -> Any:
    terms = _wide(gradient) * _wide(y)
    return (terms - _wide(y) * terms.sum(1, keepdims=True)).astype(y.dtype)


@softmax.differentiable("x")
def _softmax(gradient: Any, result: Any, options: dict[str, Any]) -> Any:
    return _run(softmax_gradient, [_rows(gradient), _rows(result)], options, rows=2).view(result.shape)


def norm_gradients(gradient: Any, x: Any, weight: Any = None, *, eps: float, centred: bool, sums: Any) -> Any:
    """The gradient by `x`, and then the column sums that `sums` names. The statistics are computed again."""
    gradient, y = _wide(gradient), _wide(x)
    y = y - y.mean(1, keepdims=True) if centred else y
    scale = 1 / xp.sqrt((y * y).mean(1, keepdims=True) + eps)
    y, terms = y * scale, gradient if weight is None else gradient * weight.astype(y.dtype)
    rest = terms - y * (terms * y).mean(1, keepdims=True)
    rest = rest - terms.mean(1, keepdims=True) if centred else rest
    columns = ((gradient * y if name == "weight" else gradient).sum(0).astype(dtype) for name, dtype in sums)
    return (rest * scale).astype(x.dtype), *columns


def _norm(
    gradient: Any, x: Any, vectors: dict[str, Any], wanted: set[str], options: Any, **constants: Any
) -> Any:
    tensors = [_rows(gradient), _rows(x), *([] if vectors["weight"] is None else [vectors["weight"]])]
    sums = _dtypes(vectors, wanted)
    found = _run(norm_gradients, tensors, options, rows=2, sums=sums, **constants)
    found = iter(found if sums else [found])
    return next(found).view(x.shape), *(next(found) if name in wanted else None for name in vectors)


@rms_norm.differentiable("x", "weight")
def _rms_norm(
    gradient: Any, x: Any, weight: Any, eps: float, wanted: set[str], options: dict[str, Any]
) -> Any:
    return _norm(gradient, x, {"weight": weight}, wanted, options, eps=float(eps), centred=False)


@layer_norm.differentiable("x", "weight", "bias")
def _layer_norm(
    gradient: Any, x: Any, weight: Any, bias: Any, eps: float, wanted: set[str], options: dict[str, Any]
) -> Any:
    return _norm(gradient, x, {"weight": weight, "bias": bias}, wanted, options, eps=float(eps), centred=True)


def cross_entropy_gradient(gradient: Any, logits: Any, labels: Any, ignored: int) -> Any:
    weights = xp.exp(_wide(logits) - _wide(logits).max(1, keepdims=True))
    shares = weights / weights.sum(1, keepdims=True)
    terms = xp.where(positions(logits.graph, logits.sizes[1]) == labels[:, None], shares - 1, shares)
    return xp.where(labels[:, None] == ignored, 0, terms * gradient[:, None]).astype(logits.dtype)


@cross_entropy.differentiable("logits")
def _cross_entropy(
    gradient: Any, logits: Any, labels: Any, ignore_index: int, options: dict[str, Any]
) -> Any:
    tensors = [gradient.reshape(-1), _rows(logits), labels.reshape(-1).long()]
    return _run(cross_entropy_gradient, tensors, options, rows=3, ignored=int(ignore_index)).view(
        logits.shape
    )
