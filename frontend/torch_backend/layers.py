"""ATen's matmuls, convolutions and attention. Each is written out plainly, and left to fusion."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from ...dialects.builder import Builder
from ...interpreter.elements import is_float
from ..graph_builder.arithmetic import stretched
from ..graph_builder.convolutions import convolution, input_gradient
from ..graph_builder.graph import Output, element
from ..graph_builder.scalars import UFUNCS, cast
from ..graph_builder.tensor import SymbolicTensor, as_tensor, size_of
from .gradients import geometries_of, require_fixed_taps, rounds
from .table import ResultMetadata, Unsupported, translates, widened, working_dtype, xp

translates("mm", "bmm", "_int_mm")(lambda result, a, b: xp.matmul(a, b, dtype=result.dtype))


@translates("addmm", "addbmm")
def _addmm(
    result: ResultMetadata,
    bias: SymbolicTensor,
    a: SymbolicTensor,
    b: SymbolicTensor,
    beta: float = 1,
    alpha: float = 1,
) -> SymbolicTensor:
    batch = "b" * (a.ndim - 2)
    total = xp.einsum(f"{batch}mk,{batch}kn->mn", a, b, dtype=working_dtype(result.dtype)) * alpha
    ignored = isinstance(beta, int | float) and beta == 0  # Even if it holds NaNs.
    return (total if ignored else total + widened(bias) * beta).astype(result.dtype)


@translates("convolution")
def _convolution(
    result: ResultMetadata,
    x: SymbolicTensor,
    weight: SymbolicTensor,
    bias: SymbolicTensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> SymbolicTensor:
    if not is_float(x.dtype):
        raise Unsupported("it is on integers")
    rank = x.ndim - 2
    geometries = geometries_of(rank, strides, padding, dilations)
    if transposed:
        require_fixed_taps(weight)
        total = input_gradient(x, weight, result.shape[2:], geometries, groups, result.dtype, rounds(result))
    else:
        total = convolution(x, weight, result.sizes[2:], geometries, groups, rounds(result))
    if bias is not None:
        total = widened(total) + widened(bias).reshape([-1] + [1] * rank)
    return total.astype(result.dtype)


@translates("native_group_norm")
def _group_norm(
    result: ResultMetadata,
    x: SymbolicTensor,
    weight: SymbolicTensor | None,
    bias: SymbolicTensor | None,
    *sizes_and_eps: Any,
) -> tuple[SymbolicTensor, ...]:
    batch, channels, _, groups, eps = sizes_and_eps
    rows = widened(x).reshape([batch, groups, channels // groups, *x.shape[2:]])
    within = tuple(range(2, rows.ndim))
    mean = rows.mean(within, keepdims=True)
    centred = rows - mean
    deviation = xp.sqrt((centred * centred).mean(within, keepdims=True) + eps)
    y = (centred / deviation).reshape(result.shape)
    each_channel = [channels] + [1] * (x.ndim - 2)
    y = y if weight is None else y * widened(weight).reshape(each_channel)
    return (y if bias is None else y + widened(bias).reshape(each_channel)), mean, 1 / deviation


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(
    result: ResultMetadata,
    x: SymbolicTensor,
    weight: SymbolicTensor | None,
    bias: SymbolicTensor | None,
    mean: SymbolicTensor,
    variance: SymbolicTensor,
    _: float,
    eps: float,
) -> tuple[Any, ...]:
    """PyTorch's own definition takes twenty ops, which would be most of a convolutional network's graph."""
    wide = working_dtype(x.dtype)
    scale = 1 / xp.sqrt(variance.astype(wide) + eps)
    given = (("subtract", mean), ("multiply", scale), ("multiply", weight), ("add", bias))
    steps = [(name, own if own.ndim == 1 else own.reshape([-1])) for name, own in given if own is not None]

    def body(builder: Builder, first: SSAValue, *others: SSAValue) -> list[SSAValue]:
        value = cast(builder, first, element(wide))
        for (name, _), other in zip(steps, others):
            value = UFUNCS["float"][name](builder, value, cast(builder, other, element(wide)))
        return [cast(builder, value, element(x.dtype))]

    inputs = [(x.value, range(x.ndim)), *(stretched(own, [1], x.sizes) for _, own in steps)]
    (value,) = result.graph.nest(x.sizes, inputs, [Output(x.dtype)], body)
    saved = slice(0 if result.traced.is_cpu else None)  # On a CPU, PyTorch returns no statistics.
    return SymbolicTensor(x.graph, value, x.sizes, x.dtype), lambda: mean[saved], lambda: scale[saved]


@translates("_safe_softmax")
def _safe_softmax(result: ResultMetadata, x: SymbolicTensor, dim: int, dtype: Any = None) -> SymbolicTensor:
    """A row that is all -inf gives zeros."""
    x = widened(x.astype(result.dtype))
    x = x if x.ndim else x[None]
    top = x.max(axis=dim, keepdims=True)
    weights = xp.exp(x - top)
    return xp.where(top == -math.inf, 0, weights / weights.sum(axis=dim, keepdims=True)).astype(result.dtype)


def _for_each_head(x: SymbolicTensor, heads: Any) -> SymbolicTensor:
    """Keys or values, repeated for the query heads that share them."""
    batch, own, *rest = x.shape
    if size_of(own) == size_of(heads):
        return x
    return xp.broadcast_to(x[:, :, None], [batch, own, heads // own, *rest]).reshape([batch, heads, *rest])


def _attention(
    result: ResultMetadata,
    q: SymbolicTensor,
    k: SymbolicTensor,
    v: SymbolicTensor,
    mask: SymbolicTensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[SymbolicTensor | None, ...]:
    if dropout:
        raise Unsupported("it has dropout")
    k, v, wide = _for_each_head(k, q.shape[1]), _for_each_head(v, q.shape[1]), working_dtype(q.dtype)
    if scale is None:
        head_dim = q.shape[-1]
        scale = head_dim**-0.5 if isinstance(head_dim, int) else as_tensor(q.graph, head_dim, wide) ** -0.5
    scores = xp.matmul(q, k.mT, dtype=wide) * scale
    if mask is not None:
        scores = scores + mask.astype(wide) if is_float(mask.dtype) else xp.where(mask, scores, -math.inf)
    if causal:
        scores = xp.where(xp.tril(xp.ones_like(scores, dtype=bool)), scores, -math.inf)
    return (xp.matmul(_safe_softmax(result, scores, -1), v),)


@translates("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def _flash(
    result: ResultMetadata,
    q: SymbolicTensor,
    k: SymbolicTensor,
    v: SymbolicTensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *_: Any,
    **keywords: Any,
) -> Any:
    if is_causal and "attn_mask" not in keywords and q.sizes[2] != k.sizes[2]:
        raise Unsupported("it is causal, with more keys than queries or fewer")  # Its forms differ there.
    return _attention(result, q, k, v, keywords.get("attn_mask"), dropout_p, is_causal, keywords.get("scale"))


@translates("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased(
    result: ResultMetadata,
    q: SymbolicTensor,
    k: SymbolicTensor,
    v: SymbolicTensor,
    bias: SymbolicTensor | None,
    log_sums: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    *_: Any,
    scale: float | None = None,
) -> Any:
    return _attention(result, q, k, v, bias, dropout_p, is_causal, scale)
