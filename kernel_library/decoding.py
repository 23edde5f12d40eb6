"""Attention for few queries in the tile language, over dense arrays or over the pages of a cache.

The heads that share their keys go in one tile, and blocks split the keys.
A second kernel merges the results.
"""

from typing import Any, NamedTuple

from ..frontend import language as wl
from .attending import LOWEST, Extras, attend, check_shapes, extras_for, outputs

PROCESSORS = 132  # The keys are split until each of this many SMs has about one work tile.
MAX_SPLITS = 32
CHECKED_PAGES = 256  # The entries of a page table that are checked at once.


def _splits(work_tiles: Any, resident: int = 1) -> Any:
    return max(min(PROCESSORS * resident // max(work_tiles, 1), MAX_SPLITS), 1)


class Stacking(NamedTuple):
    """How the queries of the heads that share a key head form the rows of one matrix."""

    group: Any
    queries: Any
    """The queries of one head, or 1 if there are none."""
    count: Any


def _stacking(q: Any, heads: Any) -> Stacking:
    queries, group = max(q.shape[2], 1), q.shape[1] // max(heads, 1)
    return Stacking(group, queries, group * q.shape[2])


def _stacked_queries(q: Any, at: Any, stacking: Stacking, dim: int, tile: Any) -> tuple[Any, Any]:
    """Load a tile of those rows. Also return the rows' indices, for `attend`."""
    (b, h, first), (group, queries, count) = at, stacking
    row, column = first + wl.arange(tile[0])[:, None], wl.arange(tile[2])[None, :]
    head, query = h * group + row // queries, row % queries
    return q.gather((b, head, query, column), mask=(row < count) & (column < dim)), (b, head, query, queries)


class Parts(NamedTuple):
    """What `attend` gave for each split of the keys, by batch, key head, split and row.

    A log-sum-exp could not stand for the last two, since a huge maximum would absorb the sum.
    """

    outputs: Any
    maxima: Any
    totals: Any

    def store(self, at: tuple[Any, ...], row: Any, results: tuple[Any, ...]) -> None:
        self.outputs[at].store((row, 0), results[0])
        self.maxima[at].store(row, results[1][:, 0])
        self.totals[at].store(row, results[2][:, 0])


def _empty_parts(shape: tuple[Any, ...], dim: int) -> Parts:
    return Parts(wl.empty((*shape, dim), wl.f32), wl.empty(shape, wl.f32), wl.empty(shape, wl.f32))


def _merge(parts: Parts, out: Any, lse: Any, at: Any, stacking: Stacking, width: int) -> None:
    """Combine one row's partial results, each weighted by its sum of exponentials."""
    (b, h, i), (group, queries, _) = at, stacking
    maxima = parts.maxima[b, h, :, i].load(0, MAX_SPLITS, fill=LOWEST)[:, None]
    row_max = maxima.max(axis=0, keepdims=True)
    shares = parts.totals[b, h, :, i].load(0, MAX_SPLITS)[:, None] * wl.exp(maxima - row_max)
    total = shares.sum(axis=0, keepdims=True)
    o = (parts.outputs[b, h, :, i].load((0, 0), (MAX_SPLITS, width)) * shares).sum(axis=0, keepdims=True)
    head, query = h * group + i // queries, i % queries
    out[b, head].store((query, 0), o * wl.where(total == 0, 0, 1 / total))
    if lse is not None:
        lse[b, head].store(query, (row_max + wl.log(total))[0])


@wl.kernel
def decode(
    q: Any, k: Any, v: Any, bias: Any, seed: Any, RULE: wl.Const, DIM: wl.Const, TILE: wl.Const
) -> Any:
    check_shapes(q, k, v, DIM)
    (height, step, width), (out, lse), (batch, heads, keys) = TILE, outputs(q, DIM, RULE), k.shape[:3]
    stacking, extras = _stacking(q, heads), extras_for(q, k, bias, seed)
    count = stacking.count
    length = max(wl.cdiv(keys, _splits(batch * heads * wl.cdiv(count, height)) * step), 1) * step
    splits = max(wl.cdiv(keys, length), 1)
    parts = _empty_parts((batch, heads, splits, count), DIM)

    for part, b, h, i in wl.grid((splits, batch, heads, count), step=(1, 1, 1, height), cluster=1):
        tile, rows = _stacked_queries(q, (b, h, i), stacking, DIM, TILE)
        span = part * length, min((part + 1) * length, keys)
        parts.store((b, h, part), i, attend(tile, k[b, h], v[b, h], span, rows, extras, RULE, step))

    for b, h, i in wl.grid((batch, heads, count)):
        _merge(parts, out, lse, (b, h, i), stacking, width)
    return (out, lse) if RULE.lse else out


class Pages(NamedTuple):
    """One head of one sequence in a paged cache. `attend` loads from it as from a `[keys, dim]` array."""

    cache: Any
    table: Any
    head: Any
    page_size: int
    shape: tuple[Any, int]
    dtype: Any

    def load(self, at: tuple[Any, int], shape: tuple[int, int]) -> Any:
        token, column = at[0] + wl.arange(shape[0])[:, None], wl.arange(shape[1])[None, :]
        page = self.table.gather(token // self.page_size, mask=token < self.shape[0], fill=-1)
        present = (page >= 0) & (page < self.cache.shape[0]) & (column < self.shape[1])
        return self.cache.gather((page, token % self.page_size, self.head, column), mask=present)


def _check_pages(table: Any, length: Any, pages: Any, page_size: int) -> None:
    assert 0 <= length <= table.shape[0] * page_size, (
        "a sequence's length is negative, or more than its row of the page table holds; widen the table"
    )
    for first in range(0, wl.cdiv(length, page_size), CHECKED_PAGES):
        page, used = table.load(first, CHECKED_PAGES), (first + wl.arange(CHECKED_PAGES)) * page_size < length
        assert (~used | (page >= 0) & (page < pages)).all(), (
            "the page table names a page outside the cache; use numbers from 0 to one less than its pages"
        )


@wl.kernel
def paged_decode(
    q: Any,
    k: Any,
    v: Any,
    table: Any,
    lengths: Any,
    RULE: wl.Const,
    DIM: wl.Const,
    PAGE: wl.Const,
    TILE: wl.Const,
) -> Any:
    """The first kernel reads nothing for a wrong page or length. The second reports it, off the fast path."""
    assert q.shape[3] == DIM and k.shape[3] == DIM and v.shape[3] == DIM, "the head dimensions must agree"
    assert k.shape[1] == PAGE and v.shape[1] == PAGE, "the pages must have the size that was compiled for"
    assert k.shape[0] == v.shape[0] and k.shape[2] == v.shape[2], "there must be a value for each key"
    assert k.shape[2] > 0 and q.shape[1] % k.shape[2] == 0, "the key heads must divide the query heads"
    assert table.shape[0] == q.shape[0] and lengths.shape[0] == q.shape[0], "the batches must agree"
    (height, step, width), (out, lse), batch, heads = TILE, outputs(q, DIM, RULE), q.shape[0], k.shape[2]
    stacking = _stacking(q, heads)
    count = stacking.count
    splits = _splits(batch * heads * wl.cdiv(count, height), resident=2)  # Two such blocks share an SM.
    parts = _empty_parts((batch, heads, splits, count), DIM)

    for part, b, h, i in wl.grid((splits, batch, heads, count), step=(1, 1, 1, height), cluster=1):
        keys = max(min(int(lengths[b]), table.shape[1] * PAGE), 0)
        length = wl.cdiv(keys, splits * step) * step
        tile, rows = _stacked_queries(q, (b, h, i), stacking, DIM, TILE)
        span = part * length, min((part + 1) * length, keys)
        pages = [Pages(x, table[b], h, PAGE, (keys, DIM), x.dtype) for x in (k, v)]
        results = attend(tile, pages[0], pages[1], span, rows, Extras(None, None), RULE, step)
        parts.store((b, h, part), i, results)

    for b, h, i in wl.grid((batch, heads, count)):
        if h == 0 and i == 0:
            _check_pages(table[b], int(lengths[b]), k.shape[0], PAGE)
        _merge(parts, out, lse, (b, h, i), stacking, width)
    return (out, lse) if RULE.lse else out
