"""ATen's pooling, over the last two or three axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir.affine import AffineExpr

from ...interpreter.elements import is_float
from ..graph_builder.graph import Output
from ..graph_builder.scalars import Scalar, op
from ..graph_builder.tensor import SymbolicTensor, product, size_of
from .shaping import positions
from .table import ResultMetadata, Unsupported, translates, widened, xp

_NOWHERE = np.iinfo(np.int64).min


def each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


def windows(
    first_output: int, first_offset: int, strides: Sequence[int], dilations: Sequence[int]
) -> list[AffineExpr]:
    """Where a sliding window reads, given the first loops of its position and of its offset."""
    loop = AffineExpr.dimension
    pairs = enumerate(zip(strides, dilations))
    return [
        loop(first_output + k) * stride + loop(first_offset + k) * dilation for k, (stride, dilation) in pairs
    ]


def padded(x: SymbolicTensor, padding: Sequence[int], value: float, before: bool = True) -> SymbolicTensor:
    widths = [(0, 0)] * (x.ndim - len(padding)) + [(n * before, n) for n in padding]
    return xp.pad(x, widths, constant_values=value)


class _PoolingWindow:
    def __init__(self, result: ResultMetadata, rank: int, ceil_mode: bool, *geometry: Sequence[int]) -> None:
        if not is_float(result.dtype):
            raise Unsupported("it is on integers")
        shape, strides, padding, dilations = geometry
        self.result, self.rank, self.shape, self.padding = (
            result,
            rank,
            each(shape, rank),
            each(padding, rank),
        )
        self.strides, self.dilations = each(strides or shape, rank), each(dilations, rank)
        self.overhang = [(stride - 1) * ceil_mode for stride in self.strides]

    def slide(self, x: SymbolicTensor, inner: float, outer: float) -> tuple[SymbolicTensor, list[Any]]:
        """The tensor with its padding and the overhang of the last window, and where the loops read it."""
        x, count = padded(x, self.padding, inner), len(self.result.sizes)
        x = padded(x, self.overhang, outer, before=False) if any(self.overhang) else x
        first = count - self.rank
        return x, [*range(count - x.ndim, first), *windows(first, count, self.strides, self.dilations)]

    def fold(
        self, inputs: Sequence[tuple[SymbolicTensor, Any]], output: Output, body: Scalar
    ) -> SymbolicTensor:
        graph, sizes, count = self.result.graph, self.result.sizes, len(self.result.sizes)
        extents = graph.filled(self.shape, Output(output.dtype)), range(count, count + self.rank)
        operands = [
            extents,
            *((x.value, axes) for x, axes in inputs),
        ]  # Only the first one's extents are read.
        (value,) = graph.nest(
            [*sizes, *self.shape], operands, [output], lambda b, _, *rest: [body(b, *rest)], range(count)
        )
        return SymbolicTensor(graph, value, sizes, output.dtype)

    def each_window(self, x: SymbolicTensor, outside: float) -> SymbolicTensor:
        """The elements of each window, along new last axes."""
        graph, sizes = x.graph, [*self.result.sizes, *self.shape]
        x, axes = self.slide(x, outside, outside)
        (value,) = graph.nest(sizes, [(x.value, axes)], [Output(x.dtype)], lambda _, new, old: [new])
        return SymbolicTensor(graph, value, sizes, x.dtype)

    def total(self, x: SymbolicTensor, inner: float) -> SymbolicTensor:
        return self.fold([self.slide(x, inner, 0)], Output(x.dtype, 0), op("arith.addf"))


def _flat_positions(x: SymbolicTensor, rank: int) -> SymbolicTensor:
    return positions(x.graph, product(x.graph, x.sizes[-rank:])).reshape(x.shape[-rank:])


def _winner(values: SymbolicTensor, places: SymbolicTensor, axes: tuple[int, ...]) -> SymbolicTensor:
    """The place of the last NaN along the axes, or else of the first maximum. Padding has place -1."""
    is_best = (values == values.max(axes, keepdims=True)) & (places >= 0)
    best = xp.where(values != values, places, xp.where(is_best, -1 - places, _NOWHERE)).max(axes)
    return xp.where(best < 0, -1 - best, best)


def _max_pool(
    rank: int,
    result: ResultMetadata,
    x: SymbolicTensor,
    shape: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilations: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[SymbolicTensor, Any]:
    window = _PoolingWindow(result, rank, ceil_mode, shape, strides, padding, dilations)

    def indices() -> SymbolicTensor:
        places = window.each_window(_flat_positions(x, rank), -1)
        return _winner(window.each_window(x, -math.inf), places, tuple(range(-rank, 0)))

    lowest = -math.inf
    return window.fold(
        [window.slide(x, lowest, lowest)], Output(x.dtype, lowest), op("arith.maximumf")
    ), indices


def _average_pool(
    rank: int,
    result: ResultMetadata,
    x: SymbolicTensor,
    shape: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> SymbolicTensor:
    window, x = _PoolingWindow(result, rank, ceil_mode, shape, strides, padding, [1]), widened(x)
    if divisor or not (any(window.overhang) or (any(padding) and not count_include_pad)):
        return window.total(x, 0) / (divisor or math.prod(window.shape))
    return window.total(x, 0) / window.total(xp.ones_like(x, shape=x.shape[-rank:]), count_include_pad)


def _adaptive(result: ResultMetadata, x: SymbolicTensor, rank: int) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Each pooled axis as two, the window and the place in it; and which places are not repeats."""
    graph, fresh = x.graph, xp.ones_like(x, dtype=bool, shape=[])
    for back in range(rank, 0, -1):
        size, count = x.shape[-back], result.shape[-back]
        window = positions(graph, result.sizes[-back])[:, None]
        start, end = window * size // count, ((window + 1) * size + count - 1) // count
        is_even = isinstance(size, int) and isinstance(count, int) and size % count == 0
        places = start + positions(graph, size_of(size // count + (0 if is_even else 2)))
        x, fresh = xp.take(x, xp.minimum(places, end - 1), -back), fresh[..., None, None] & (places < end)
    return x, fresh


def _adaptive_max_pool(
    rank: int, result: ResultMetadata, x: SymbolicTensor, _: Any
) -> tuple[SymbolicTensor, Any]:
    values, axes = _adaptive(result, x, rank)[0], tuple(range(1 - 2 * rank, 0, 2))
    return values.max(axes), lambda: _winner(
        values, _adaptive(result, _flat_positions(x, rank), rank)[0], axes
    )


def _adaptive_average_pool(rank: int, result: ResultMetadata, x: SymbolicTensor, _: Any) -> SymbolicTensor:
    (values, fresh), axes = _adaptive(result, widened(x), rank), tuple(range(1 - 2 * rank, 0, 2))
    return xp.where(fresh, values, 0).sum(axes) / fresh.sum(axes, values.dtype)


for _rank in (2, 3):
    translates(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    translates(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    translates(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    translates(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
