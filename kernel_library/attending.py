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
from .dropout_patches import survivors
from .packed_masks import PackedMask, PackedRows, packed

# The initial running maximum. It is finite, so that a fully masked row gives 0 instead of NaN, and it is the
# lowest f32, because models mask with that.
LOWEST = -3.4028234663852886e38
# The weight of a row's largest score. With a peak of 1, small weights would vanish in 8 bits.
FP8_PEAK = 256.0
FINE_SCORES = 2.0**16  # Larger scores are rounded so coarsely that such a peak could overflow.
FP8_GROUP = 16  # `ReorderedValues` reorders the keys within each group of this many.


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
    packs_mask: bool = False
    """Whether `bias` holds bools that are packed into bits first, so that hidden tiles are skipped."""
    loads_bias: bool = False
    """Whether `bias` has aligned rows. To load tiles of any other would cost q, k and v their TMA too."""
    fast_dropout: bool = False
    seed: int = 0
    """The dropout seed of a compiled program, which takes only arrays and so holds it as a constant."""

    @property
    def masks_products(self) -> bool:
        """Whether a packed mask can be applied before the scale, which then still folds into `exp`."""
        return self.score is None and self.scale > 0

    @property
    def is_banded(self) -> bool:
        """If not, `is_visible` hides only what lies past the last key, as a packed mask does anyway."""
        return self.causal or self.window != (None, None)


class Extras(NamedTuple):
    """The optional run-time arguments that change the scores."""

    bias: Any
    """An array of the shape `[batch, heads, queries, keys]`, or None. It may have one batch, or one head."""
    seed: Any
    """An integer, an array that holds one, or None."""
    kept: PackedRows | None = None
    """A packed mask, which takes the place of `bias`."""
    first_row: Any = None
    """Where the work tile starts, if its rows are consecutive ones of one head."""


def extras_for(q: Any, k: Any, bias: Any, seed: Any) -> Extras:
    """The bias is not repeated along its first two axes, since a stride of 0 would rule out wide loads."""
    if bias is None:
        return Extras(None, seed)
    whole = bias.broadcast_to((*q.shape[:3], k.shape[2]))
    batch, heads = (wl.where(whole.strides[n] == 0, wl.minimum(q.shape[n], 1), q.shape[n]) for n in range(2))
    own = bias[(None,) * (4 - bias.ndim)][:batch, :heads]
    return Extras(own.broadcast_to((batch, heads, *whole.shape[2:])), seed)


def within(
    extras: Extras, bits: PackedMask | None, corner: Any, columns: Any, step: int
) -> tuple[Extras, Any]:
    """Return the extras of the work tile at a batch, head and row, and the bounds of its loop."""
    if bits is None:
        return extras._replace(first_row=corner[2]), (0, columns)
    kept = bits.rows(*corner)
    return Extras(None, extras.seed, kept, corner[2]), (
        wl.maximum(kept.start, 0) // step * step,
        wl.minimum(kept.stop, columns),
    )


def is_visible(options: AttentionOptions, indices: tuple[Any, ...], queries: Any, keys: Any) -> Any:
    _, _, query, key = indices
    diagonal = query + (keys - queries)
    visible = key <= diagonal if options.causal else key < keys  # No query's diagonal is past the last key.
    if options.window[0] is not None:
        visible &= key >= diagonal - options.window[0]
    if options.window[1] is not None:
        visible &= key <= diagonal + options.window[1]
    return visible


def bias_at(bias: Any, indices: tuple[Any, ...]) -> Any:
    batch, head, query, key = indices
    at = wl.minimum(batch, bias.shape[0] - 1), wl.minimum(head, bias.shape[1] - 1), query, key
    return bias.gather(at, mask=(query < bias.shape[2]) & (key < bias.shape[3]))


def holds_bools(bias: Any) -> bool:
    return bias is not None and bias.dtype == wl.bool


def biased(s: Any, bias: Any, indices: tuple[Any, ...], corner: Any, options: AttentionOptions) -> Any:
    """`corner` has the tile's first query and key, or is None if its rows are not one head's."""
    if bias is None or holds_bools(bias):
        return s
    if corner is None or not options.loads_bias:
        return s + bias_at(bias, indices).astype(wl.f32)
    b, h = (wl.maximum(wl.minimum(x, n - 1), 0) for x, n in zip(indices[:2], bias.shape))
    is_transposed = indices[2].shape[0] == 1
    part = bias[b, h].load(corner, s.shape[::-1]).T if is_transposed else bias[b, h].load(corner, s.shape)
    return s + part.astype(wl.f32)


def survives_dropout(options: AttentionOptions, seed: Any, indices: tuple[Any, ...], corner: Any) -> Any:
    seed = options.seed if seed is None else seed[(0,) * seed.ndim] if isinstance(seed, View) else seed
    if options.fast_dropout:
        return survivors(seed, options.dropout, indices, corner)
    return wl.rand(seed, *indices) >= options.dropout


def empty_like(x: Any, dim: int, interleaved: bool, dtype: Any) -> Any:
    """Allocate a result of the shape of `x`. If `interleaved`, the heads of a token lie side by side."""
    batch, heads, length = x.shape[:3]
    if interleaved:
        return wl.empty((batch, length, heads, dim), dtype).swapaxes(1, 2)
    return wl.empty((batch, heads, length, dim), dtype)


def _is_fp8(x: Any) -> bool:
    return x.dtype.itemsize == 1


def _in_operand_order(x: Any) -> Any:
    """Reorder the columns, so that each thread's part of an accumulator is its part of an 8-bit operand.

    A thread holds pairs of columns of the one, and runs of four of the other.
    """
    rows, columns = x.shape
    return x.reshape(rows, columns // FP8_GROUP, 2, 4, 2).transpose(0, 1, 3, 2, 4).reshape(rows, columns)


class ReorderedValues(NamedTuple):
    """One head's 8-bit values as the tensor cores read them: `[dim, keys]`, with keys in operand order."""

    array: Any


def _reordered(v: Any, step: int, width: int) -> Any:
    result = wl.empty((*v.shape[:2], width, wl.cdiv(v.shape[2], step) * step), v.dtype)
    for b, h, j in wl.grid(v.shape[:3], step=(1, 1, step), warps=8 if width <= 128 else 16):
        result[b, h].store((0, j), _in_operand_order(v[b, h].load((j, 0), (step, width)).T))
    return result


def attend(
    q: Any, k: Any, v: Any, span: Any, rows: Any, extras: Extras, options: AttentionOptions, step: int
) -> Any:
    """Attend a tile of queries to a range of one head's keys.

    Return the output, each row's largest score, and its sum of exponentials relative to that score.
    """
    batch, head, query, queries = rows
    row_max, total = wl.full((q.shape[0], 1), LOWEST, wl.f32), wl.zeros((q.shape[0], 1), wl.f32)
    out = wl.zeros(q.shape, wl.f32)
    for j in range(span[0], span[1], step):
        indices = batch, head, query, j + wl.arange(step)[None, :]
        corner = None if extras.first_row is None else (extras.first_row, j)
        s = q @ k.load((j, 0), (step, q.shape[1])).T
        if extras.kept is not None and options.masks_products:
            s = extras.kept.applied(s, j, -math.inf)
        s = biased(s * options.scale, extras.bias, indices, corner, options)
        if options.score is not None:
            s = options.score(s, *indices)
        if extras.kept is not None and not options.masks_products:
            s = extras.kept.applied(s, j, -math.inf)
        if holds_bools(extras.bias):
            s = wl.where(bias_at(extras.bias, indices), s, -math.inf)
        if options.mask is not None:
            s = wl.where(options.mask(*indices), s, -math.inf)
        if extras.kept is None or options.is_banded:
            s = wl.where(is_visible(options, indices, queries, k.shape[0]), s, -math.inf)
        peak = s.max(axis=1, keepdims=True)
        if isinstance(v, ReorderedValues):
            peak = wl.where(abs(peak) < FINE_SCORES, peak - math.log(FP8_PEAK), peak)
        new_max = wl.maximum(row_max, peak)
        p, decay = wl.exp(s - new_max), wl.exp(row_max - new_max)
        row_max, total = new_max, total * decay + p.sum(axis=1, keepdims=True)
        if options.dropout:
            p = wl.where(survives_dropout(options, extras.seed, indices, corner), p, 0)
        if isinstance(v, ReorderedValues):  # 8-bit products are added imprecisely, so each step starts at 0.
            values = v.array.load((0, j), (q.shape[1], step)).T
            out = wl.fma(out, decay, _in_operand_order(p).astype(wl.f8e4m3) @ values)
        else:  # Widening 8-bit values costs less than transposing them.
            dtype = wl.f16 if _is_fp8(q) else v.dtype
            out = out * decay + p.astype(dtype) @ v.load((j, 0), (step, q.shape[1])).astype(dtype)
    return out * wl.where(total == 0, 0, 1 / (1 - options.dropout) / total), row_max, total


def check_shapes(q: Any, k: Any, v: Any, dim: int) -> None:
    assert q.shape[3] == dim and k.shape[3] == dim and v.shape[3] == dim, "the head dimensions must agree"
    assert k.shape[0] == q.shape[0] and v.shape[0] == q.shape[0], "the batches must agree"
    assert v.shape[1] == k.shape[1] and v.shape[2] == k.shape[2], "there must be a value for each key"
    assert k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads"


def outputs(q: Any, dim: int, options: AttentionOptions) -> tuple[Any, Any]:
    out = empty_like(q, dim, options.interleaved[0], wl.bf16 if _is_fp8(q) else q.dtype)
    return out, wl.empty(q.shape[:3], wl.f32) if options.lse else None


@wl.kernel
def prefill(
    q: Any, k: Any, v: Any, bias: Any, seed: Any, RULE: wl.Const, DIM: wl.Const, TILE: wl.Const
) -> Any:
    """Attention for many queries: each block runs a tile of one head's queries against all the keys."""
    check_shapes(q, k, v, DIM)
    (height, step, width), (out, lse) = TILE, outputs(q, DIM, RULE)
    group, extras = q.shape[1] // max(k.shape[1], 1), extras_for(q, k, bias, seed)
    reordered = _reordered(v, step, width) if _is_fp8(v) else None
    bits = packed(extras.bias, height, step) if RULE.packs_mask else None
    for b, h, i in wl.grid(q.shape[:3], step=(1, 1, height)):
        own, span = within(extras, bits, (b, h, i), k.shape[2], step)
        rows = b, h, i + wl.arange(height)[:, None], q.shape[2]
        tile = q[b, h].load((i, 0), (height, width))
        keys = k[b, h // group]
        values = v[b, h // group] if reordered is None else ReorderedValues(reordered[b, h // group])
        o, row_max, total = attend(tile, keys, values, span, rows, own, RULE, step)
        log_sum = row_max + wl.log(total)
        out[b, h].store((i, 0), o)
        if RULE.lse:
            lse[b, h].store(i, log_sum[:, 0])
    return (out, lse) if RULE.lse else out
