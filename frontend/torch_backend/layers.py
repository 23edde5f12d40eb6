"""ATen's products, convolutions, pooling and attention. Each is written out plainly, and left to fusion."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue
from xdsl.ir.affine import AffineExpr

from ...dialects.builder import Builder
from ...interpreter.elements import is_float
from ..graph_builder.graph import Output
from ..graph_builder.scalars import cast, op
from ..graph_builder.tensor import Tensor, as_tensor
from .table import Result, Unsupported, translates, widened, working_dtype, xp

translates("mm", "bmm", "_int_mm")(lambda result, a, b: xp.matmul(a, b, dtype=result.dtype))


@translates("addmm")
def _addmm(result: Result, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    total = xp.matmul(a, b, dtype=working_dtype(result.dtype)) * alpha
    return (total + widened(bias) * beta if beta else total).astype(result.dtype)


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


def _windows(
    first_output: int, first_offset: int, strides: Sequence[int], dilations: Sequence[int]
) -> list[AffineExpr]:
    """Where a sliding window reads, given the first loops of its position and of its offset."""
    loop = AffineExpr.dimension
    pairs = enumerate(zip(strides, dilations))
    return [
        loop(first_output + k) * stride + loop(first_offset + k) * dilation for k, (stride, dilation) in pairs
    ]


def _padded(x: Tensor, padding: Sequence[int], value: float) -> Tensor:
    return xp.pad(x, [(0, 0)] * (x.ndim - len(padding)) + [(n, n) for n in padding], constant_values=value)


@translates("convolution")
def _convolution(
    result: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed or not is_float(x.dtype):
        raise Unsupported("it is transposed, or on integers")
    graph, rank, wide = result.graph, x.ndim - 2, working_dtype(x.dtype)
    x = _padded(x, _each(padding, rank), 0)
    x = x.reshape([x.shape[0], groups, weight.shape[1], *x.shape[2:]])
    weight = weight.reshape([groups, weight.shape[0] // groups, *weight.shape[1:]])
    # The loops: batch, group, filter, position; then channel and offset.
    sizes = [x.sizes[0], *weight.sizes[:2], *result.sizes[2:], *weight.sizes[2:]]
    channel = 3 + rank
    window = _windows(3, channel + 1, _each(strides, rank), _each(dilations, rank))

    def body(builder: Builder, a: SSAValue, b: SSAValue, old: SSAValue) -> list[SSAValue]:
        product = op("arith.mulf")(builder, cast(builder, a, old.type), cast(builder, b, old.type))
        return [op("arith.addf")(builder, old, product)]

    inputs = [(x.value, [0, 1, channel, *window]), (weight.value, [1, 2, *range(channel, len(sizes))])]
    (value,) = graph.nest(sizes, inputs, [Output(wide, 0)], body, range(channel))
    total = Tensor(graph, value, sizes[:channel], wide).reshape(result.shape)
    return (total if bias is None else total + widened(bias).reshape([-1] + [1] * rank)).astype(result.dtype)


def _pooled(
    result: Result,
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    combiner: str,
    start: float,
) -> Tensor:
    sizes = [*result.sizes, *_each(window, 2)]
    axes = [
        *range(x.ndim - 2),
        *_windows(x.ndim - 2, x.ndim, _each(strides or window, 2), _each(dilations, 2)),
    ]
    shape = result.graph.filled(sizes[-2:], Output(x.dtype))  # Only its extents are read.
    inputs, outputs = [(x.value, axes), (shape, [x.ndim, x.ndim + 1])], [Output(x.dtype, start)]
    (value,) = result.graph.nest(
        sizes, inputs, outputs, lambda b, new, _, old: [op(combiner)(b, old, new)], range(x.ndim)
    )
    return Tensor(result.graph, value, result.sizes, x.dtype)


@translates("max_pool2d_with_indices")
def _max_pool(
    result: Result,
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilations: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, None]:
    if ceil_mode or not is_float(x.dtype):
        raise Unsupported("it has ceil_mode, or is on integers")
    x = _padded(x, _each(padding, 2), -math.inf)
    return _pooled(result, x, window, strides, dilations, "arith.maximumf", -math.inf), None


@translates("avg_pool2d")
def _average_pool(
    result: Result,
    x: Tensor,
    window: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    if ceil_mode or not is_float(x.dtype) or (any(padding) and not count_include_pad):
        raise Unsupported("its windows differ in size, or it is on integers")
    total = _pooled(result, _padded(widened(x), _each(padding, 2), 0), window, strides, [1], "arith.addf", 0)
    return (total / (divisor or math.prod(_each(window, 2)))).astype(result.dtype)


@translates("native_group_norm")
def _group_norm(
    result: Result, x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any
) -> tuple[Tensor, ...]:
    batch, channels, positions, groups, eps = sizes_and_eps
    rows = widened(x).reshape([batch, groups, channels // groups * positions])
    centred = rows - rows.mean(-1, keepdims=True)
    y = (centred / xp.sqrt((centred * centred).mean(-1, keepdims=True) + eps)).reshape(result.shape)
    each_channel = [channels] + [1] * (x.ndim - 2)
    y = y if weight is None else y * widened(weight).reshape(each_channel)
    return ((y if bias is None else y + widened(bias).reshape(each_channel)).astype(result.dtype),)


@translates("_safe_softmax")
def _safe_softmax(result: Result, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row that is all -inf gives zeros."""
    x = x.astype(working_dtype(result.dtype))
    top = x.max(axis=dim, keepdims=True)
    weights = xp.exp(x - top)
    return xp.where(top == -math.inf, 0, weights / weights.sum(axis=dim, keepdims=True)).astype(result.dtype)


def _for_each_head(x: Tensor, heads: Any) -> Tensor:
    """Keys or values, repeated for the query heads that share them."""
    batch, own, *rest = x.shape
    if not isinstance(own, int) or not isinstance(heads, int) or own == heads:
        return x
    return xp.broadcast_to(x[:, :, None], [batch, own, heads // own, *rest]).reshape([batch, heads, *rest])


def _attention(
    result: Result,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor | None, ...]:
    if dropout:
        raise Unsupported("it has dropout")
    k, v, wide = _for_each_head(k, q.shape[1]), _for_each_head(v, q.shape[1]), working_dtype(q.dtype)
    if scale is None:
        depth = q.shape[-1]
        scale = depth**-0.5 if isinstance(depth, int) else as_tensor(q.graph, depth, wide) ** -0.5
    scores = xp.matmul(q, k.mT, dtype=wide) * scale
    if mask is not None:
        scores = scores + mask.astype(wide) if is_float(mask.dtype) else xp.where(mask, scores, -math.inf)
    if causal:
        scores = xp.where(xp.tril(xp.ones_like(scores, dtype=bool)), scores, -math.inf)
    return (xp.matmul(_safe_softmax(result, scores, -1), v),)


@translates("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention")
def _flash(
    result: Result,
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    result: Result,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    log_sums: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    *_: Any,
    scale: float | None = None,
) -> Any:
    return _attention(result, q, k, v, bias, dropout_p, is_causal, scale)
