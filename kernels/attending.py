"""Attention in the tile language: the textbook online softmax.

Nothing here names a role, a barrier or a stage. The compiler finds the rings, the late second product, the
turns, the blocks that need no mask and those that can be skipped.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..frontend import language as wl

LOWEST = -1e38  # Where the running maximum starts. Being finite, it makes a wholly masked row 0 and not NaN.
PROCESSORS = 132  # Decoding splits the keys until there is about one piece of work for each.
MAX_SPLITS = 32


class Rule(NamedTuple):
    """What the caller asked for, apart from the arrays."""

    scale: float
    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    score: Callable[..., Any] | None = None
    mask: Callable[..., Any] | None = None
    dropout: float = 0.0
    lse: bool = False
    seed: int = 0
    """For a compiled program, which takes only arrays."""


def _visible(rule: Rule, place: tuple[Any, ...], queries: Any, keys: Any) -> Any:
    _, _, query, key = place
    diagonal = query + (keys - queries)
    visible = key < keys
    if rule.causal:
        visible &= key <= diagonal
    if rule.window[0] is not None:
        visible &= key >= diagonal - rule.window[0]
    if rule.window[1] is not None:
        visible &= key <= diagonal + rule.window[1]
    return visible


def _attend(
    q: Any, k: Any, v: Any, span: tuple[Any, Any], rows: Any, seed: Any, rule: Rule, step: int
) -> Any:
    """A tile of queries against a span of one head's keys: the result, and the log-sum-exp of the scores."""
    batch, head, query, queries = rows
    top, total = wl.full((q.shape[0], 1), LOWEST, wl.f32), wl.zeros((q.shape[0], 1), wl.f32)
    out = wl.zeros(q.shape, wl.f32)
    for j in range(span[0], span[1], step):
        place = batch, head, query, j + wl.arange(step)[None, :]
        s = (q @ k.load((j, 0), (step, q.shape[1])).T) * rule.scale
        if rule.score is not None:
            s = rule.score(s, *place)
        if rule.mask is not None:
            s = wl.where(rule.mask(*place), s, -math.inf)
        s = wl.where(_visible(rule, place, queries, k.shape[0]), s, -math.inf)
        new_top = wl.maximum(top, s.max(axis=1, keepdims=True))
        p, decay = wl.exp(s - new_top), wl.exp(top - new_top)
        top, total = new_top, total * decay + p.sum(axis=1, keepdims=True)
        if rule.dropout:
            p = wl.where(
                wl.rand(rule.seed if seed is None else seed, *place) >= rule.dropout,
                p / (1 - rule.dropout),
                0,
            )
        out = out * decay + p.astype(v.dtype) @ v.load((j, 0), (step, q.shape[1]))
    return out * wl.where(total == 0, 0, 1 / total), top + wl.log(total)


def _outputs(q: Any, k: Any, v: Any, dim: int, rule: Rule) -> tuple[Any, Any]:
    assert q.shape[3] == dim and k.shape[3] == dim and v.shape[3] == dim, "the head dimensions must agree"
    assert k.shape[0] == q.shape[0] and v.shape[0] == q.shape[0], "the batches must agree"
    assert v.shape[1] == k.shape[1] and v.shape[2] == k.shape[2], "there must be a value for each key"
    assert k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads"
    return wl.empty((*q.shape[:3], dim), q.dtype), wl.empty(q.shape[:3], wl.f32) if rule.lse else None


@wl.kernel
def prefill(q: Any, k: Any, v: Any, seed: Any, RULE: wl.Const, DIM: wl.Const, TILE: wl.Const) -> Any:
    """A block takes a tile of one head's queries through all the keys."""
    (height, step, width), (out, lse) = TILE, _outputs(q, k, v, DIM, RULE)
    group = q.shape[1] // max(k.shape[1], 1)
    for b, h, i in wl.grid(q.shape[:3], step=(1, 1, height)):
        rows = b, h, i + wl.arange(height)[:, None], q.shape[2]
        tile = q[b, h].load((i, 0), (height, width))
        o, sums = _attend(tile, k[b, h // group], v[b, h // group], (0, k.shape[2]), rows, seed, RULE, step)
        out[b, h].store((i, 0), o)
        if RULE.lse:
            lse[b, h].store(i, sums[:, 0])
    return (out, lse) if RULE.lse else out


@wl.kernel
def decode(q: Any, k: Any, v: Any, seed: Any, RULE: wl.Const, DIM: wl.Const, TILE: wl.Const) -> Any:
    """For few queries: the heads that share keys share a tile, and blocks share out the keys."""
    (height, step, width), (out, lse) = TILE, _outputs(q, k, v, DIM, RULE)
    (batch, heads, keys), queries = k.shape[:3], max(q.shape[2], 1)
    group = q.shape[1] // max(heads, 1)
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
        o, sums = _attend(tile, k[b, h], v[b, h], span, (b, head, query, queries), seed, RULE, step)
        parts[b, h, part].store((i, 0), o)
        weights[b, h, part].store(i, sums[:, 0])

    for b, h, i in wl.grid((batch, heads, count)):
        sums = weights[b, h, :, i].load(0, MAX_SPLITS, fill=-math.inf)[:, None]
        top = wl.maximum(sums.max(axis=0, keepdims=True), LOWEST)
        shares = wl.exp(sums - top)
        total = shares.sum(axis=0, keepdims=True)
        o = (parts[b, h, :, i].load((0, 0), (MAX_SPLITS, width)) * shares).sum(axis=0, keepdims=True)
        head, query = h * group + i // queries, i % queries
        out[b, head].store((query, 0), o * wl.where(total == 0, 0, 1 / total))
        if RULE.lse:
            lse[b, head].store(query, (top + wl.log(total))[0])
    return (out, lse) if RULE.lse else out
