"""Attention in the tile language: the textbook online softmax.

The source names no warp role, barrier or pipeline stage. The compiler adds the multi-stage buffers,
software-pipelines the second matmul, and schedules the warpgroups in ping-pong. It also finds the key blocks
that need no mask, and those that can be skipped.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..frontend import language as wl
from ..frontend.language.views import View

# The initial running maximum. It is finite, so that a fully masked row gives 0 instead of NaN.
LOWEST = -1e38
PROCESSORS = 132  # Decoding splits the keys until each of this many SMs has about one work tile.
MAX_SPLITS = 32


class AttentionOptions(NamedTuple):
    """The arguments of `attention` other than the arrays."""

    scale: float
    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    score: Callable[..., Any] | None = None
    mask: Callable[..., Any] | None = None
    dropout: float = 0.0
    lse: bool = False
    interleaved: tuple[bool, ...] = (False, False, False)
    """For q, k and v, whether its results are laid out as `[batch, sequence, heads, dim]`."""
    seed: int = 0
    """The dropout seed of a compiled program, which takes only arrays and so holds it as a constant."""


class Extras(NamedTuple):
    """The optional run-time arguments that change the scores."""

    bias: Any
    """An array of the shape `[batch, heads, queries, keys]`, or None."""
    seed: Any
    """An integer, an array that holds one, or None."""


def extras_for(q: Any, k: Any, bias: Any, seed: Any) -> Extras:
    return Extras(None if bias is None else bias.broadcast_to((*q.shape[:3], k.shape[2])), seed)


def is_visible(options: AttentionOptions, indices: tuple[Any, ...], queries: Any, keys: Any) -> Any:
    _, _, query, key = indices
    diagonal = query + (keys - queries)
    visible = key < keys
    if options.causal:
        visible &= key <= diagonal
    if options.window[0] is not None:
        visible &= key >= diagonal - options.window[0]
    if options.window[1] is not None:
        visible &= key <= diagonal + options.window[1]
    return visible


def biased(s: Any, bias: Any, indices: tuple[Any, ...]) -> Any:
    if bias is None:
        return s
    _, head, query, key = indices
    part = bias.gather(indices, mask=(head < bias.shape[1]) & (query < bias.shape[2]) & (key < bias.shape[3]))
    return wl.where(part, s, -math.inf) if bias.dtype == wl.bool else s + part.astype(wl.f32)


def survives_dropout(options: AttentionOptions, seed: Any, indices: tuple[Any, ...]) -> Any:
    if isinstance(seed, View):
        seed = seed[(0,) * seed.ndim]
    return wl.rand(options.seed if seed is None else seed, *indices) >= options.dropout


def empty_like(x: Any, dim: int, interleaved: bool) -> Any:
    """Allocate a result of the shape of `x`. If `interleaved`, the heads of a token lie side by side."""
    batch, heads, length = x.shape[:3]
    if interleaved:
        return wl.empty((batch, length, heads, dim), x.dtype).swapaxes(1, 2)
    return wl.empty((batch, heads, length, dim), x.dtype)


def _attend(
    q: Any, k: Any, v: Any, span: Any, rows: Any, extras: Extras, options: AttentionOptions, step: int
) -> Any:
    """Attend a tile of queries to a range of one head's keys. Return the output and the log-sum-exp."""
    batch, head, query, queries = rows
    row_max, total = wl.full((q.shape[0], 1), LOWEST, wl.f32), wl.zeros((q.shape[0], 1), wl.f32)
    out = wl.zeros(q.shape, wl.f32)
    for j in range(span[0], span[1], step):
        indices = batch, head, query, j + wl.arange(step)[None, :]
        s = biased((q @ k.load((j, 0), (step, q.shape[1])).T) * options.scale, extras.bias, indices)
        if options.score is not None:
            s = options.score(s, *indices)
        if options.mask is not None:
            s = wl.where(options.mask(*indices), s, -math.inf)
        s = wl.where(is_visible(options, indices, queries, k.shape[0]), s, -math.inf)
        new_max = wl.maximum(row_max, s.max(axis=1, keepdims=True))
        p, decay = wl.exp(s - new_max), wl.exp(row_max - new_max)
        row_max, total = new_max, total * decay + p.sum(axis=1, keepdims=True)
        if options.dropout:
            p = wl.where(survives_dropout(options, extras.seed, indices), p * (1 / (1 - options.dropout)), 0)
        out = out * decay + p.astype(v.dtype) @ v.load((j, 0), (step, q.shape[1]))
    return out * wl.where(total == 0, 0, 1 / total), row_max + wl.log(total)


def check_shapes(q: Any, k: Any, v: Any, dim: int) -> None:
    assert q.shape[3] == dim and k.shape[3] == dim and v.shape[3] == dim, "the head dimensions must agree"
    assert k.shape[0] == q.shape[0] and v.shape[0] == q.shape[0], "the batches must agree"
    assert v.shape[1] == k.shape[1] and v.shape[2] == k.shape[2], "there must be a value for each key"
    assert k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads"


def _outputs(q: Any, k: Any, v: Any, dim: int, options: AttentionOptions) -> tuple[Any, Any]:
    check_shapes(q, k, v, dim)
    out = empty_like(q, dim, options.interleaved[0])
    return out, wl.empty(q.shape[:3], wl.f32) if options.lse else None


@wl.kernel
def prefill(
    q: Any, k: Any, v: Any, bias: Any, seed: Any, RULE: wl.Const, DIM: wl.Const, TILE: wl.Const
) -> Any:
    """Attention for many queries: each block runs a tile of one head's queries against all the keys."""
    (height, step, width), (out, lse) = TILE, _outputs(q, k, v, DIM, RULE)
    group, extras = q.shape[1] // max(k.shape[1], 1), extras_for(q, k, bias, seed)
    for b, h, i in wl.grid(q.shape[:3], step=(1, 1, height)):
        rows = b, h, i + wl.arange(height)[:, None], q.shape[2]
        tile = q[b, h].load((i, 0), (height, width))
        o, log_sum = _attend(
            tile, k[b, h // group], v[b, h // group], (0, k.shape[2]), rows, extras, RULE, step
        )
        out[b, h].store((i, 0), o)
        if RULE.lse:
            lse[b, h].store(i, log_sum[:, 0])
    return (out, lse) if RULE.lse else out


@wl.kernel
def decode(
    q: Any, k: Any, v: Any, bias: Any, seed: Any, RULE: wl.Const, DIM: wl.Const, TILE: wl.Const
) -> Any:
    """Attention for few queries: heads that share their keys go in one tile, and blocks split the keys."""
    (height, step, width), (out, lse) = TILE, _outputs(q, k, v, DIM, RULE)
    (batch, heads, keys), queries = k.shape[:3], max(q.shape[2], 1)
    group, extras = q.shape[1] // max(heads, 1), extras_for(q, k, bias, seed)
    count = group * q.shape[2]
    splits = max(min(PROCESSORS // max(batch * heads * wl.cdiv(count, height), 1), MAX_SPLITS), 1)
    length = max(wl.cdiv(keys, splits * step), 1) * step
    parts = wl.empty((batch, heads, max(wl.cdiv(keys, length), 1), count, DIM), wl.f32)
    weights = wl.empty(parts.shape[:4], wl.f32)

    for part, b, h, i in wl.grid((parts.shape[2], batch, heads, count), step=(1, 1, 1, height), cluster=1):
        row, column = i + wl.arange(height)[:, None], wl.arange(width)[None, :]
        head, query = h * group + row // queries, row % queries
        tile = q.gather((b, head, query, column), mask=(row < count) & (column < DIM))
        span = part * length, min((part + 1) * length, keys)
        o, log_sum = _attend(tile, k[b, h], v[b, h], span, (b, head, query, queries), extras, RULE, step)
        parts[b, h, part].store((i, 0), o)
        weights[b, h, part].store(i, log_sum[:, 0])

    for b, h, i in wl.grid((batch, heads, count)):
        log_sum = weights[b, h, :, i].load(0, MAX_SPLITS, fill=-math.inf)[:, None]
        row_max = wl.maximum(log_sum.max(axis=0, keepdims=True), LOWEST)
        shares = wl.exp(log_sum - row_max)
        total = shares.sum(axis=0, keepdims=True)
        o = (parts[b, h, :, i].load((0, 0), (MAX_SPLITS, width)) * shares).sum(axis=0, keepdims=True)
        head, query = h * group + i // queries, i % queries
        out[b, head].store((query, 0), o * wl.where(total == 0, 0, 1 / total))
        if RULE.lse:
            lse[b, head].store(query, (row_max + wl.log(total))[0])
    return (out, lse) if RULE.lse else out
