"""ATen's sorts, selections and histograms, as reductions along a row.

Each element has an integer key, whose order is PyTorch's: NaN is the greatest, and both zeros are equal. Ties
go to the earlier element, so every result is stable. A few of the greatest are found by one row maximum each.
One element, such as a median, is found from ranks: how many elements of its row come before an element.
Anything else takes the sort that StableHLO takes too.
"""

from functools import partial
from typing import Any

import numpy as np
from torch.fx.experimental.symbolic_shapes import guard_or_false
from xdsl.ir import SSAValue

from ...dialects.upstream.expansion import Expansion, Values
from ...dialects.upstream.sorting import sort
from ...interpreter.elements import is_float
from ..graph_builder.arithmetic import pointwise
from ..graph_builder.graph import element
from ..graph_builder.scalars import op
from ..graph_builder.tensor import SymbolicTensor, product, size_of
from .arithmetic import filled
from .shaping import INT64, positions, positions_along
from .symbols import example
from .table import ResultMetadata, Unsupported, translates, widened, xp

INT32 = np.dtype(np.int32)

# Row maxima in one kernel; fewer if the row's length is a `?`, since the kernel then has several variants.
MAX_ROUNDS, MAX_DYNAMIC_ROUNDS = 32, 8
MAX_HELD, MAX_VISITS = 16384, 1 << 16  # The longest row that registers hold, and its length times the rounds.
# Ranks take a comparison for each pair in a row. PyTorch's sort is quicker on longer rows, unless all the
# comparisons together take no longer than its launches.
MAX_RANKED, FEW_COMPARISONS = 256, 1 << 25
MAX_SELECTED = 16  # PyTorch selects one element of a row, such as its median, quicker than it sorts.
MAX_BINS = 256  # A histogram compares each element with each bin.


def _reinterpreted(x: SymbolicTensor, dtype: np.dtype) -> SymbolicTensor:
    return pointwise(x.graph, [x], [x.dtype, dtype], op("arith.bitcast", element(dtype)))


def _bits(x: SymbolicTensor) -> SymbolicTensor:
    return _reinterpreted(x, np.dtype(f"i{x.dtype.itemsize}"))


def _keys(x: SymbolicTensor, descending: bool) -> SymbolicTensor:
    """Integers as wide as the elements, the greatest of which comes first."""
    if is_float(x.dtype):
        bits = _bits(x)
        top = np.iinfo(bits.dtype).max
        x = xp.where(x != x, top, xp.where(bits < 0, -(bits & top), bits))
    x = x.astype(np.int8) if x.dtype == bool else x
    return x if descending else ~x


def _packed(x: SymbolicTensor, descending: bool) -> tuple[SymbolicTensor, int]:
    """Keys that all differ within a row, for elements of up to 32 bits; and how many low bits were added.

    Those hold the position, counted down, and then the sign, which tells the two zeros apart.
    """
    length, spare = x.sizes[-1], 32 - 8 * x.dtype.itemsize
    dtype, spare = (INT32, spare) if isinstance(length, int) and 2 * length < 2**spare else (INT64, 32)
    here = positions(x.graph, length).astype(dtype)
    packed = _keys(x, descending).astype(dtype) << spare | (2 ** (spare - 1) - 1 - here) << 1
    return packed | (_bits(x) < 0).astype(dtype) if is_float(x.dtype) else packed, spare


def _by_maxima(x: SymbolicTensor, count: int, descending: bool) -> tuple[SymbolicTensor, SymbolicTensor]:
    packed, spare = _packed(x, descending)
    dtype, narrow, last = packed.dtype, np.dtype(f"i{x.dtype.itemsize}"), 2 ** (spare - 1) - 1
    places = positions(x.graph, count)
    best = packed.max(-1, keepdims=True)
    found = xp.broadcast_to(best, [*x.shape[:-1], count])
    for place in range(1, count):
        best = xp.where(packed < best, packed, np.iinfo(dtype).min).max(-1, keepdims=True)
        found = xp.where(places == place, best, found)
    values = (found >> spare).astype(narrow)
    values = values if descending else ~values
    if is_float(x.dtype):
        signs = (found & 1).astype(narrow) << (8 * x.dtype.itemsize - 1)
        values = _reinterpreted(abs(values) | signs, x.dtype)
    return values, last - (found >> 1 & last)


def _ranks(x: SymbolicTensor, descending: bool) -> SymbolicTensor:
    if x.dtype.itemsize <= INT32.itemsize:
        keys = _packed(x, descending)[0]
        return (keys[..., None, :] > keys[..., None]).sum(-1, INT32)
    keys, here = _keys(x, descending), positions(x.graph, x.sizes[-1]).astype(INT32)
    own, others = keys[..., None], keys[..., None, :]
    return xp.where(here < here[:, None], others >= own, others > own).sum(-1, INT32)


def _taken(x: SymbolicTensor, indices: SymbolicTensor) -> tuple[SymbolicTensor, SymbolicTensor]:
    """The elements at these positions of each row, and the positions."""
    starts = positions(x.graph, product(x.graph, x.sizes[:-1])).reshape([*x.shape[:-1], 1]) * x.shape[-1]
    return x.ravel()[starts + indices], indices


def _sorted(x: SymbolicTensor, count: Any, descending: bool) -> tuple[SymbolicTensor, SymbolicTensor]:
    """The first `count` of each sorted row, and their positions."""
    graph, here = x.graph, xp.broadcast_to(positions_along(x, -1).astype(INT32), x.shape)
    has_ties, builder = x.dtype.itemsize > INT32.itemsize, Expansion(graph.point, graph.location)
    keys = _keys(x, descending) if has_ties else _packed(x, descending)[0]

    def precedes(builder: Expansion, first: Values, second: Values) -> SSAValue:
        return builder.apply("gt", first[0], second[0])

    known = count if isinstance(count, int) else None
    _, order = sort(builder, [keys.value, here.value], x.ndim - 1, precedes, known, has_ties)
    sizes = [*x.sizes[:-1], x.sizes[-1] if count is None else size_of(count)]
    firsts = builder.generate(sizes, lambda b, at: b.extract(order, at))
    return _taken(x, SymbolicTensor(graph, firsts, sizes, INT32).astype(INT64))


def _rows(
    result: ResultMetadata, x: SymbolicTensor, dim: int | None, longest: int = MAX_RANKED
) -> SymbolicTensor:
    """With `dim` last, or flat if that is None; unless PyTorch would be quicker."""
    traced = example(result.node.all_input_nodes[0])
    length = traced.numel() if dim is None or not x.ndim else traced.shape[dim]
    if 0 in x.sizes:
        raise Unsupported("it has no elements")
    if not (
        result.must_compile
        or guard_or_false(length <= longest)
        or guard_or_false(length * traced.numel() <= FEW_COMPARISONS)
    ):
        raise Unsupported("PyTorch is quicker on rows of this length")
    return x.ravel() if dim is None or not x.ndim else x.swapaxes(dim, -1)


@translates("topk")
def _first(
    result: ResultMetadata, x: SymbolicTensor, k: Any, dim: int = -1, largest: bool = True, _: bool = True
) -> list[SymbolicTensor]:
    if 0 in result.sizes:
        return [filled(result, 0)] * 2
    rounds = MAX_ROUNDS if not x.ndim or isinstance(x.sizes[dim], int) else MAX_DYNAMIC_ROUNDS
    if isinstance(k, int) and 0 < k <= rounds and x.dtype.itemsize <= INT32.itemsize:
        found = _by_maxima(_rows(result, x, dim, min(MAX_HELD, MAX_VISITS // k)), k, largest)
    else:
        found = _sorted(_rows(result, x, dim), k, largest)
    return [each.swapaxes(dim, -1) for each in found]


@translates("sort", "sort.stable")
def _sort(
    result: ResultMetadata, x: SymbolicTensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[SymbolicTensor]:
    if 0 in result.sizes:
        return [filled(result, 0)] * 2
    return [each.swapaxes(dim, -1) for each in _sorted(_rows(result, x, dim), None, descending)]


def _one_of_each(rows: SymbolicTensor, place: SymbolicTensor, dim: int | None) -> list[SymbolicTensor]:
    """The caller drops the axis of extent 1, if it should."""
    is_there, here = _ranks(rows, descending=False) == place, positions_along(rows, -1).astype(INT32)
    found = _taken(rows, xp.where(is_there, here, 0).sum(-1, INT32, keepdims=True))
    return [each.swapaxes(dim or 0, -1) for each in found]


@translates("kthvalue")
def _kth(
    result: ResultMetadata, x: SymbolicTensor, k: Any, dim: int = -1, keepdim: bool = False
) -> list[SymbolicTensor]:
    return _one_of_each(_rows(result, x, dim, MAX_SELECTED), positions(x.graph, 1) + (k - 1), dim)


def _median(
    skips_nan: bool, result: ResultMetadata, x: SymbolicTensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    """The lower of the middle two. Unless NaNs are skipped, the first of them is the median."""
    rows = _rows(result, x, dim, MAX_SELECTED)
    numbers = (rows == rows).sum(-1, keepdims=True)
    middle = xp.maximum(numbers - 1, 0) >> 1
    place = middle if skips_nan else xp.where(numbers < rows.shape[-1], numbers, middle)
    found = _one_of_each(rows, place, dim)
    return found[0] if dim is None else found


translates("median", "median.dim")(partial(_median, False))
translates("nanmedian", "nanmedian.dim")(partial(_median, True))


@translates("histc")
def _histogram(
    result: ResultMetadata, x: SymbolicTensor, bins: int = 100, min: Any = 0, max: Any = 0
) -> SymbolicTensor:
    """Each bin counts its elements, as when a mixture of experts counts the tokens that it has sorted."""
    if not all(isinstance(n, int | float) for n in (bins, min, max)) or not -np.inf < min < max < np.inf:
        raise Unsupported("its range is not fixed and finite")
    if bins > MAX_BINS and not result.must_compile:
        raise Unsupported("PyTorch is quicker with this many bins")
    x = widened(x).ravel() if is_float(x.dtype) else x.ravel().astype(np.float64)
    inside = (x >= min) & (x <= max)
    found = xp.minimum((xp.where(inside, x - min, 0) * bins / (max - min)).astype(INT32), bins - 1)
    return (xp.where(inside, found, -1) == positions(x.graph, bins).astype(INT32)[:, None]).sum(1)
