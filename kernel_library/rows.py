"""Kernels that reduce along the last axis: softmax, the two norms and cross-entropy.

Each kernel is written as several passes over its rows. If the rows fit in one tile, each pass is a single
step, and the compiler merges the passes' loads so that memory is read once. The compiler also splits a wide
tile across a cluster. A pass becomes a loop only when the rows are too long for a whole cluster.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware.dtypes import DTYPES
from ..runtime.arrays import Array
from .dispatch import KernelChoice, LibraryFunction, array, number, target

TILE_ELEMENTS = 4096  # Short rows are stacked until a block has this much to read.
BLOCK_TILE = 2**15  # The elements that each block of a cluster holds in registers.
LOOP_SHARE = 4  # A row that exceeds the widest tile is read in steps of that width divided by this.


class RowTiling(NamedTuple):
    height: int
    width: int
    loops: bool


def _tiling(x: Array) -> RowTiling:
    """Choose a width of 2^n or 3 * 2^n, so that a few programs serve all row lengths."""
    length = x.shape[-1]
    widest = BLOCK_TILE * target().max_cluster
    if length > widest:
        return RowTiling(1, widest // LOOP_SHARE, loops=True)
    whole = wl.next_power_of_2(length)
    width = whole * 3 // 4 if 32 <= length <= whole * 3 // 4 else whole
    return RowTiling(max(TILE_ELEMENTS // whole, 1), width, loops=False)


class Rows(NamedTuple):
    """One block's rows of `x`. They start at row `first` of the matrix at the index `batch`."""

    x: Any
    batch: tuple[Any, ...]
    first: Any
    tiling: RowTiling

    def starts(self) -> Any:
        return range(0, self.x.shape[-1], self.tiling.width) if self.tiling.loops else [0]

    def load(self, start: Any, fill: float = 0) -> Any:
        shape = self.tiling.height, self.tiling.width
        tile = _matrix(self.x, self.batch).load((self.first, start), shape, fill=fill)
        return tile.astype(wl.f64 if tile.dtype == wl.f64 else wl.f32)

    def logits(self, start: Any) -> Any:
        if self.x.dtype == wl.f8e4m3:  # This dtype has no infinity to use as the fill value.
            return wl.where(self.columns(start) < self.x.shape[-1], self.load(start), -math.inf)
        return self.load(start, -math.inf)

    def columns(self, start: Any) -> Any:
        return start + wl.arange(self.tiling.width)[None, :]

    def max(self) -> Any:
        row_max = -math.inf
        for start in self.starts():
            row_max = wl.maximum(row_max, self.logits(start).max(axis=1, keepdims=True))
        return row_max

    def sum(self, term: Callable[[Any], Any]) -> Any:
        total = 0.0
        for start in self.starts():
            total += term(start).sum(axis=1, keepdims=True)
        return total

    def store(self, out: Any, result: Callable[[Any], Any]) -> None:
        for start in self.starts():
            _matrix(out, self.batch).store((self.first, start), result(start))


def _matrix(x: Any, batch: tuple[Any, ...]) -> Any:
    return x[batch] if x.ndim > 1 else x[None]


def _for_each_block(x: Any, tiling: RowTiling, body: Callable[[Rows], None]) -> None:
    if not tiling.loops:
        assert x.shape[-1] <= tiling.width, f"this program is for rows of up to {tiling.width} elements"
    extents = x.shape[:-1] or (1,)
    for *batch, first in wl.grid(extents, step=[1] * (len(extents) - 1) + [tiling.height]):
        body(Rows(x, tuple(batch), first, tiling))


def _per_column(vector: Any, rows: Rows, start: Any) -> Any:
    return vector[None].load((0, start), (1, rows.tiling.width))


@wl.kernel
def softmax_rows(x: Any, TILING: wl.Const) -> Any:
    out = wl.empty(x.shape, x.dtype)

    def normalise(rows: Rows) -> None:
        row_max = rows.max()
        total = rows.sum(lambda start: wl.exp(rows.logits(start) - row_max))
        share = 1 / total  # The total is at least 1, so its reciprocal is in range.
        rows.store(out, lambda start: wl.exp(rows.logits(start) - row_max) * share)

    _for_each_block(x, TILING, normalise)
    return out


@wl.kernel
def norm_rows(x: Any, weight: Any, bias: Any, EPS: wl.Const, CENTRED: wl.Const, TILING: wl.Const) -> Any:
    out, length = wl.empty(x.shape, x.dtype), x.shape[-1]
    for vector in (weight, bias):
        assert vector is None or vector.shape[0] == length, "a weight or a bias must be as long as a row"

    def normalise(rows: Rows) -> None:
        mean = rows.sum(rows.load) * (1 / length) if CENTRED else None

        def deviation(start: Any) -> Any:
            tile = rows.load(start)
            return wl.where(rows.columns(start) < length, tile - mean, 0) if CENTRED else tile

        def result(start: Any) -> Any:
            y = deviation(start) * scale
            y = y if weight is None else y * _per_column(weight, rows, start)
            return y if bias is None else y + _per_column(bias, rows, start)

        scale = wl.rsqrt(rows.sum(lambda start: deviation(start) ** 2) * (1 / length) + EPS)
        rows.store(out, result)

    _for_each_block(x, TILING, normalise)
    return out


@wl.kernel
def cross_entropy_rows(logits: Any, labels: Any, IGNORED: wl.Const, TILING: wl.Const) -> Any:
    assert labels.shape == logits.shape[:-1], "there must be one label for each row of logits"
    out = wl.empty(labels.shape, wl.f64 if logits.dtype == wl.f64 else wl.f32)

    def loss(rows: Rows) -> None:
        label = labels[rows.batch].load(rows.first, TILING.height)[:, None]
        row = rows.first + wl.arange(TILING.height)[:, None]
        counts = (row < logits.shape[-2]) & (label != IGNORED)
        chosen = logits[rows.batch].gather((row, label), mask=counts)
        row_max = rows.max()
        total = rows.sum(lambda start: wl.exp(rows.logits(start) - row_max))
        out[rows.batch].store(rows.first, wl.where(counts, row_max - chosen + wl.log(total), 0))

    _for_each_block(logits, TILING, loss)
    return out


@LibraryFunction
def softmax(x: Any) -> KernelChoice:
    """Compute the softmax along the last axis, in at least f32."""
    return KernelChoice(softmax_rows, {"x": x, "TILING": _tiling(array(x, "x", 1, floats=True))})


def _norm(x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> KernelChoice:
    rows = array(x, "x", 1, floats=True)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and (shape := array(vector, name).shape) != rows.shape[-1:]:
            raise ArgumentError(f"`{name}` has the shape {shape}, but must be {rows.shape[-1:]}, like a row")
    constants = {"EPS": number(eps, "eps"), "CENTRED": centred, "TILING": _tiling(rows)}
    return KernelChoice(norm_rows, {"x": x, "weight": weight, "bias": bias, **constants})


@LibraryFunction
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> KernelChoice:
    """Compute `x / sqrt(mean(x ** 2) + eps) * weight` along the last axis."""
    return _norm(x, weight, None, eps, centred=False)


@LibraryFunction
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> KernelChoice:
    """Compute `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis."""
    return _norm(x, weight, bias, eps, centred=True)


@LibraryFunction
def cross_entropy(logits: Any, labels: Any, ignore_index: int = -100) -> KernelChoice:
    """Compute each row's loss, `-log(softmax(logits)[label])`, in at least f32.

    A row whose label equals `ignore_index` has a loss of 0.
    """
    rows, given = array(logits, "logits", 2, floats=True), array(labels, "labels")
    if DTYPES[given.format].kind not in ("signed", "unsigned") or given.shape != rows.shape[:-1]:
        raise ArgumentError(f"`labels` must hold an integer for each row, in the shape {rows.shape[:-1]}")
    constants = {"IGNORED": int(number(ignore_index, "ignore_index")), "TILING": _tiling(rows)}
    return KernelChoice(cross_entropy_rows, {"logits": logits, "labels": labels, **constants})
