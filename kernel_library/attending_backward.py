"""Attention's backward pass in the tile language. It recomputes the probabilities from the log-sum-exp.

With `delta` for each row's dot product of the output and its gradient `dO`:

    dV = P' dO        dS = P * (dO V' - delta)        dK = dS' Q * scale        dQ = dS K * scale

A work tile holds some keys and values while the queries stream past. It computes the scores transposed, so
that P' and dS' feed their matmuls from registers. Every work tile adds its part of dQ to an f32 array, in
whatever order they run. In deterministic mode a second kernel computes dQ instead, at the cost of two more
matmuls.
"""

import math
from typing import Any

from ..frontend import language as wl
from ..frontend.language.derivatives import with_derivative
from .attending import (
    AttentionOptions,
    Extras,
    bias_at,
    biased,
    check_shapes,
    empty_like,
    extras_for,
    holds_bools,
    is_visible,
    survives_dropout,
    within,
)
from .packed_masks import packed

LOG2_E = math.log2(math.e)
ROWS = 32  # The rows of a work tile in the kernels that have no matmul.


def _in_base_two(options: AttentionOptions, extras: Extras) -> bool:
    """Whether the scale and log2(e) can be one factor. A bias or a `score` could then overflow."""
    return options.score is None and (extras.bias is None or holds_bools(extras.bias))


def _statistics(arrays: tuple[Any, ...], sums: Any, width: int, unit: float, share: float) -> tuple[Any, Any]:
    """Return the log-sum-exp times `unit`, and `delta`, in rows that suit TMA. Also clear `sums`.

    The probabilities will come out divided by `share`, and `delta` is multiplied by it.
    """
    grad, out, lse, grad_lse = arrays
    shape = (*out.shape[:2], wl.cdiv(out.shape[2], ROWS) * ROWS)
    shifts, deltas = wl.empty(shape, wl.f32), wl.empty(shape, wl.f32)
    for b, h, i in wl.grid(shape, step=(1, 1, ROWS)):
        o, do = (x[b, h].load((i, 0), (ROWS, width)).astype(wl.f32) for x in (out, grad))
        rows = (b, h, i + wl.arange(ROWS)), i + wl.arange(ROWS) < out.shape[2]
        delta, log_sum = (o * do).sum(axis=1), lse.gather(*rows, fill=-math.inf)
        deltas[b, h].store(i, (delta if grad_lse is None else delta - grad_lse.gather(*rows, fill=0)) * share)
        # A row with no visible key then has probabilities of 0.
        shifts[b, h].store(i, wl.where(log_sum == -math.inf, math.inf, log_sum + math.log(share)) * unit)
        if sums is not None:
            sums[b, h].store((i, 0), wl.zeros((ROWS, width)))
    return shifts, deltas


def _times_slope(x: Any, slope: Any) -> Any:
    """Apply the derivative of the `score` function, if there is one. It may be NaN for a hidden score."""
    return x if slope is None else wl.where(x == 0, 0, x * slope)


def _score_gradients(
    products: Any,
    dp: Any,
    row: Any,
    indices: Any,
    at: Any,
    lengths: Any,
    extras: Extras,
    options: AttentionOptions,
    dtype: Any,
) -> tuple[Any, Any]:
    """Return a tile's probabilities in `dtype`, and the gradient of its scaled scores.

    With dropout, it returns half of those that are kept. `at` is the counter of the loop.
    """
    (shift, delta), slope = row, None
    corner = (at, extras.first_row) if indices[2].shape[0] == 1 else (extras.first_row, at)
    visible = is_visible(options, indices, *lengths)
    if options.mask is not None:
        visible &= options.mask(*indices)
    if holds_bools(extras.bias):
        visible &= bias_at(extras.bias, indices)
    if extras.kept is not None and options.masks_products:
        products = extras.kept.applied(products, at, -math.inf)
    if _in_base_two(options, extras):
        p = wl.exp2(wl.fma(products, options.scale * LOG2_E, shift))
    else:
        s = biased(products * options.scale, extras.bias, indices, corner, options)
        if options.score is not None:
            s, slope = with_derivative(options.score(s, *indices), s)
            visible &= indices[2] < lengths[0]  # The function may give anything for a padding row.
        p = wl.exp(s - shift)
    if extras.kept is not None and not options.masks_products:
        p = extras.kept.applied(p, at, 0)
    if extras.kept is None or options.is_banded or options.mask is not None:
        p = wl.where(visible, p, 0)
    if not options.dropout:
        return p.astype(dtype), _times_slope(p, slope) * (dp - delta)
    # The sign says which are dropped, so that the mask needs no registers of its own. Then `p + abs(p)` is
    # the weight after dropout, since the statistics have divided `p` by twice the share that is kept.
    p = wl.where(survives_dropout(options, extras.seed, indices, corner), p, -p)
    return wl.maximum(p.astype(dtype), 0), _times_slope(wl.fma(p, dp, abs(p) * (dp - delta)), slope)


def _add_heads(parts: Any, total: Any, scale: float) -> None:
    """Store the scaled sum of each group of heads of the f32 array `parts`."""
    group, width = parts.shape[1] // max(total.shape[1], 1), parts.shape[3]
    for b, h, i in wl.grid(total.shape[:3], step=(1, 1, ROWS)):
        rows = wl.zeros((ROWS, width))
        for head in range(h * group, (h + 1) * group):
            rows += parts[b, head].load((i, 0), (ROWS, width))
        total[b, h].store((i, 0), rows * scale)


def _bias_gradient(q: Any, k: Any, bias: Any, kind: str) -> Any:
    """Allocate it transposed, as the scores are here, with rows that suit TMA."""
    rows = k.shape[2], wl.cdiv(q.shape[2], 8) * 8
    if kind == "keys":
        return wl.empty(q.shape[:2] + k.shape[2:3], wl.f32)[:, :, :, None]
    if kind == "summed":
        return wl.empty((*((1,) * (4 - bias.ndim) + bias.shape)[:2], *rows), wl.f32, zeroed=True)
    return wl.empty((*q.shape[:2], *rows), bias.dtype)


@wl.kernel
def backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    bias: Any,
    seed: Any,
    grad_lse: Any,
    RULE: wl.Const,
    DIM: wl.Const,
    TILE: wl.Const,
    QUERY_TILE: wl.Const,
    SPLIT_HEADS: wl.Const,
    BY_BIAS: wl.Const,
    TRANSPOSED: wl.Const,
    CLUSTER: wl.Const,
) -> Any:
    """Return dQ, dK and dV. Each tile is (queries, keys, padded head dimension).

    With a `QUERY_TILE`, dQ has a kernel of its own. With `SPLIT_HEADS`, the heads that share keys get work
    tiles of their own, and their gradients are added afterwards. `BY_BIAS` adds dS as a fourth result: "each"
    keeps that of every batch and head, "summed" adds up those that share their bias, and "keys" adds up the
    queries instead. `TRANSPOSED` computes the transpose of dQ, which threads can write to shared memory with
    no bank conflicts.
    """
    check_shapes(q, k, v, DIM)
    for axis in wl.static_range(4):
        assert grad.shape[axis] == q.shape[axis] == out.shape[axis], "grad and out must have q's shape"
    (height, step, width), extras, lengths = TILE, extras_for(q, k, bias, seed), (q.shape[2], k.shape[2])
    dq, dk, dv = (empty_like(x, DIM, order, x.dtype) for x, order in zip((q, k, v), RULE.interleaved))
    sums = None if QUERY_TILE else wl.empty((*q.shape[:3], width), wl.f32)
    unit = -LOG2_E if _in_base_two(RULE, extras) else 1.0
    share = 2 * (1 - RULE.dropout) if RULE.dropout else 1.0
    statistics = _statistics((grad, out, lse, grad_lse), sums, width, unit, share)
    dbias = _bias_gradient(q, k, bias, BY_BIAS) if BY_BIAS else None
    results = (dq, dk, dv) if dbias is None else (dq, dk, dv, dbias[:, :, :, : q.shape[2]].swapaxes(2, 3))

    group = q.shape[1] // max(k.shape[1], 1)
    heads, parts = group, (dk, dv)
    if SPLIT_HEADS:
        heads, parts = 1, [wl.empty((*q.shape[:2], k.shape[2], width), wl.f32) for _ in parts]
    bits = packed(extras.bias, step, height, transposed=True) if RULE.packs_mask else None
    for b, h, j in wl.grid(parts[0].shape[:3], step=(1, 1, step), cluster=CLUSTER):
        keys, values = (x[b, h * heads // group].load((j, 0), (step, width)) for x in (k, v))
        dkeys, dvalues = wl.zeros((step, width)), wl.zeros((step, width))
        for member in range(heads):
            head = h * heads + member
            own, span = within(extras, bits, (b, head, j), q.shape[2], height)
            by_keys = wl.zeros(step)
            for i in range(span[0], span[1], height):
                queries, do = (x[b, head].load((i, 0), (height, width)) for x in (q, grad))
                row = [x[b, head].load(i, height)[None, :] for x in statistics]
                indices = b, head, i + wl.arange(height)[None, :], j + wl.arange(step)[:, None]
                s, dp = keys @ queries.T, values @ do.T
                p, ds = _score_gradients(s, dp, row, indices, i, lengths, own, RULE, q.dtype)
                dvalues += p @ do
                if BY_BIAS == "keys":
                    by_keys += ds.sum(axis=1)
                elif dbias is not None and BY_BIAS == "summed":
                    place = [wl.maximum(wl.minimum(x, n - 1), 0) for x, n in zip((b, head), dbias.shape)]
                    dbias[place[0], place[1]].store((j, i), ds, combine="add")
                elif dbias is not None:
                    dbias[b, head].store((j, i), ds)
                ds = ds.astype(q.dtype)
                dkeys += ds @ queries
                if sums is not None:
                    sums[b, head].store((i, 0), (keys.T @ ds).T if TRANSPOSED else ds.T @ keys, combine="add")
            if dbias is not None and BY_BIAS == "keys":
                dbias[b, head, :, 0].store(j, by_keys)
        parts[0][b, h].store((j, 0), dkeys * RULE.scale)
        parts[1][b, h].store((j, 0), dvalues * 2 if RULE.dropout else dvalues)
    if SPLIT_HEADS:
        _add_heads(parts[0], dk, 1.0)
        _add_heads(parts[1], dv, 1.0)

    if sums is not None:
        _add_heads(sums, dq, RULE.scale)
        return results
    height, step, _ = QUERY_TILE
    bits = packed(extras.bias, height, step) if RULE.packs_mask else None
    for b, h, i in wl.grid(q.shape[:3], step=(1, 1, height)):
        queries, do = (x[b, h].load((i, 0), (height, width)) for x in (q, grad))
        row = [x[b, h].load(i, height)[:, None] for x in statistics]
        dqueries = wl.zeros((height, width))
        own, span = within(extras, bits, (b, h, i), k.shape[2], step)
        for j in range(span[0], span[1], step):
            keys, values = (x[b, h // group].load((j, 0), (step, width)) for x in (k, v))
            indices = b, h, i + wl.arange(height)[:, None], j + wl.arange(step)[None, :]
            _, ds = _score_gradients(
                queries @ keys.T, do @ values.T, row, indices, j, lengths, own, RULE, q.dtype
            )
            dqueries += ds.astype(q.dtype) @ keys
        dq[b, h].store((i, 0), dqueries * RULE.scale)
    return results
