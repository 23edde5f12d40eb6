"""Attention's mask of bools, packed into bits, with the steps that each work tile can skip or leave unmasked.

A model passes even a causal or a padding mask as an array. Read element by element in every step, it would
cost more than the matmuls do. Two small kernels prepare it instead. Here a *row* is what a work tile holds,
and a *column* what streams past: queries and keys, or the reverse in the backward pass.
"""

import math
from typing import Any, NamedTuple

from ..frontend import language as wl

WORD = 64  # The columns in one word.
ROWS = 128  # The rows that a block packs.
IN_FLIGHT = 16  # The loads that a thread starts together.
WORDS = 32  # The words of each row that a block summarises at once.


def _words_in(step: int) -> int:
    """The most words that a step of so many columns touches."""
    return -(-(step + WORD - math.gcd(step, WORD)) // WORD)


class PackedRows(NamedTuple):
    """One work tile's part of a `PackedMask`."""

    words: Any
    row: Any
    start: Any
    stop: Any
    """All the columns before `start` and from `stop` on are hidden."""
    clear_start: Any
    clear_stop: Any
    """The steps that begin in this range hide nothing."""

    def applied(self, x: Any, column: Any, fill: float) -> Any:
        """Return the tile of one step, with `fill` in place of its hidden elements."""
        if (column >= self.clear_start) & (column < self.clear_stop):
            masked = x
        else:
            height, step = x.shape
            bit = wl.arange(step)[None, :] + (column % WORD if step % WORD else 0)
            word = self.words[column // WORD].load(self.row, height)[:, None]
            for n in wl.static_range(1, _words_in(step)):
                following = self.words[column // WORD + n].load(self.row, height)[:, None]
                word = wl.where(bit < n * WORD, word, following)
            masked = wl.where((word >> (bit % WORD)) & 1 == 1, x, fill)
        return masked


class PackedMask(NamedTuple):
    words: Any
    """`[batch, heads, words, rows]`, with one batch or one head if all have the same mask."""
    spans: Any
    """`[batch, heads, work tiles, 4]`: the four bounds of `PackedRows`."""
    height: int

    def rows(self, batch: Any, head: Any, row: Any) -> PackedRows:
        b, h = (wl.maximum(wl.minimum(x, n - 1), 0) for x, n in zip((batch, head), self.words.shape))
        return PackedRows(self.words[b, h], row, *(self.spans[b, h, row // self.height, n] for n in range(4)))


def _pack(mask: Any, words: Any, transposed: bool) -> None:
    for b, h, i, w in wl.grid((*words.shape[:2], words.shape[3], words.shape[2]), step=(1, 1, ROWS, 1)):
        if transposed:  # Each thread builds its own word. A sum down a tile would pass through shared memory.
            word = wl.zeros((1, ROWS), wl.i64)
            for first in range(0, WORD, IN_FLIGHT):
                part = wl.zeros((1, ROWS), wl.i32)
                for n in wl.static_range(IN_FLIGHT):
                    part |= mask[b, h].load((w * WORD + first + n, i), (1, ROWS)).astype(wl.i32) << n
                word |= part.astype(wl.i64) << first
            word = word[0]
        else:
            bit = wl.arange(WORD).astype(wl.i64)
            word = (mask[b, h].load((i, w * WORD), (ROWS, WORD)).astype(wl.i64) << bit[None, :]).sum(axis=1)
        words[b, h, w].store(i, word)


def _summarise(words: Any, spans: Any, height: int, step: int) -> None:
    """Only the first run of words that hide nothing is left unmasked."""
    count = words.shape[2]
    for b, h, t in wl.grid(spans.shape[:3]):
        start, stop, clear_start, clear_stop = count, 0, count, count
        for first in range(0, count, WORDS):
            w, part = first + wl.arange(WORDS), words[b, h].load((first, t * height), (WORDS, height))
            some, every = (part != 0).any(axis=1), (part == -1).all(axis=1)
            start = wl.minimum(start, wl.where(some, w, count).min())
            stop = wl.maximum(stop, wl.where(some, w + 1, 0).max())
            clear_start = wl.minimum(clear_start, wl.where(every, w, count).min())
            clear_stop = wl.minimum(clear_stop, wl.where(~every & (w > clear_start), w, count).min())
        spans[b, h, t, 0], spans[b, h, t, 1] = start * WORD, stop * WORD
        spans[b, h, t, 2], spans[b, h, t, 3] = clear_start * WORD, clear_stop * WORD - (step - 1)


def packed(mask: Any, height: int, step: int, transposed: bool = False) -> PackedMask:
    """Prepare a `[batch, heads, queries, keys]` mask for work tiles of `height` rows and steps of `step`."""
    rows, columns = mask.shape[:1:-1] if transposed else mask.shape[2:]
    count = wl.cdiv(columns, WORD) + _words_in(step) - 1
    words = wl.empty((*mask.shape[:2], count, wl.cdiv(rows, ROWS) * ROWS), wl.i64)
    spans = wl.empty((*mask.shape[:2], wl.cdiv(rows, height), 4), wl.i32)
    _pack(mask, words, transposed)
    _summarise(words, spans, height, step)
    return PackedMask(words, spans, height)
