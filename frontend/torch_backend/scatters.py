"""ATen's ops that update the elements that indices name. Each is one `tm_tensor.scatter`, or nearly."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from xdsl.ir import Block, Region

from ...dialects.tile.functions import identity
from ...dialects.upstream import tm_tensor
from ...interpreter.elements import is_float
from ..graph_builder.graph import element
from ..graph_builder.scalars import UFUNCS
from ..graph_builder.tensor import SymbolicTensor, as_tensor, extent, product
from ..language.dtypes import as_dtype
from .arithmetic import operand_of
from .shaping import checked, positions_along
from .symbols import example, expression, hint
from .table import FLOAT32, ResultMetadata, Unsupported, translates, widened, xp

_COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}
_MAX_PAIRS = 2**26  # Of an element and an update. No atomic multiplies, so a product tries every pair.
_SMALL = 2**20  # Elements. Converting an array of so few takes about as long as a launch.
_NARROW_ROW = 32  # Elements. PyTorch's `index_put` adds up shorter rows in f32.

Indices = dict[int, SymbolicTensor]
"""For some axes of an array, the checked positions along them, in shapes that broadcast together."""


def _traced_size(result: ResultMetadata, argument: int) -> int:
    node: Any = result.node.args[argument]
    return hint(example(node).numel())


def _accumulator_dtype(result: ResultMetadata, combiner: str | None, updates: int) -> np.dtype:
    """Atomics take 32 and 64 bits. They add in 16 too, as PyTorch's do, which spares a large array a copy."""
    dtype, size = result.dtype, _traced_size(result, 0)
    if combiner == "multiply" and size * updates > _MAX_PAIRS:
        raise Unsupported("it multiplies into a large array")
    if combiner == "add" and is_float(dtype) and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("its sums must be deterministic")
    if combiner is None or dtype.itemsize >= FLOAT32.itemsize:
        return dtype
    if not is_float(dtype):
        return np.dtype(np.int32)
    return dtype if combiner == "add" and size > _SMALL + 4 * updates else FLOAT32


def scattered(
    x: SymbolicTensor, indices: Indices, values: SymbolicTensor, combiner: str | None, unique: bool = False
) -> SymbolicTensor:
    """`values` has the indices' axes, then the other axes of `x`. Of equal indices, the last wins."""
    graph, rank = x.graph, values.ndim - x.ndim + len(indices)
    batch, window = values.shape[:rank], iter(values.shape[rank:])
    count = extent(graph, product(graph, values.sizes[:rank]))
    updates = values.astype(x.dtype).reshape(
        [count, *(1 if axis in indices else next(window) for axis in range(x.ndim))]
    )
    columns = xp.concatenate([xp.broadcast_to(at, batch).reshape([count, 1]) for at in indices.values()], 1)
    block = Block(arg_types=[element(x.dtype)] * 2)
    (new, old), inside = block.args, graph.inside(block)
    combine = combiner and UFUNCS[as_dtype(x.dtype).kind][combiner]
    inside.insert(tm_tensor.YieldOp(combine(inside, old, new) if combine else new))
    op = tm_tensor.ScatterOp(updates.value, columns.value, x.value, list(indices), unique, Region(block))
    return SymbolicTensor(graph, graph.value(op), x.sizes, x.dtype)


def _reduced(
    result: ResultMetadata,
    x: SymbolicTensor,
    indices: Indices,
    values: SymbolicTensor,
    updates: int,
    reduction: str | None,
    include_self: bool = True,
) -> SymbolicTensor:
    """`updates` is how many elements `values` had when it was traced."""
    if 0 in values.sizes:
        return x
    combiner = reduction and _COMBINERS[reduction]
    dtype = _accumulator_dtype(result, combiner, updates)
    x = x.astype(dtype)
    if not include_self:
        neutral = identity(str(combiner)[:3], as_dtype(dtype).ir_dtype)
        x = scattered(x, indices, xp.full_like(values, neutral, dtype=dtype), None)
    total = scattered(x, indices, values, combiner)
    if reduction != "mean":
        return total
    counts = xp.full_like(x, int(include_self), dtype=np.int32)
    counts = xp.maximum(scattered(counts, indices, xp.ones_like(values, dtype=np.int32), "add"), 1)
    return widened(total) / counts.astype(widened(total).dtype) if is_float(dtype) else total // counts


def _as_values(result: ResultMetadata, value: Any) -> SymbolicTensor:
    if isinstance(value, float) and not is_float(result.dtype) and result.dtype != bool:
        value = int(value)
    value = operand_of(result, value, result.traced.dtype)
    return as_tensor(result.graph, value, result.dtype).astype(result.dtype)


def _with_an_axis(x: SymbolicTensor) -> SymbolicTensor:
    return x if x.ndim else x[None]


def _index_update(
    reduction: str | None,
    result: ResultMetadata,
    x: SymbolicTensor,
    dim: int,
    index: SymbolicTensor,
    source: Any,
    *named: str,
    alpha: Any = 1,
    include_self: bool = True,
    wraps: bool = False,
) -> SymbolicTensor:
    """Whole slices along one axis."""
    x, index, source = map(_with_an_axis, (x, index, _as_values(result, source)))
    dim, size = dim % x.ndim, _traced_size(result, 0)
    if not isinstance(alpha, int | float) or alpha != 1:
        source = widened(source) * widened(_as_values(result, alpha))
    others = [axis for axis in range(x.ndim) if axis != dim]
    values = xp.broadcast_to(source, [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])
    indices = {dim: checked(result, index, x.sizes[dim], wraps)}
    updates = _traced_size(result, 2) * size // max(hint((result.traced.shape or [1])[dim]), 1)
    values = values.transpose([dim, *others])
    return _reduced(result, x, indices, values, updates, named[0] if named else reduction, include_self)


translates("index_copy", "index_reduce")(partial(_index_update, None))
translates("index_add")(partial(_index_update, "sum"))
translates("index_fill.int_Scalar", "index_fill.int_Tensor")(partial(_index_update, None, wraps=True))


def _scatter(
    reduction: str | None,
    result: ResultMetadata,
    x: SymbolicTensor,
    dim: int,
    index: SymbolicTensor,
    source: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> SymbolicTensor:
    """Single elements, or whole slices along the axes that the index is broadcast over."""
    if 0 in index.sizes:
        return x
    traced: Any = result.node.args[2]
    x, index, source = _with_an_axis(x), _with_an_axis(index), _as_values(result, source)
    dim, strides = dim % x.ndim, map(expression, example(traced).stride())
    whole = [axis for axis, stride in enumerate(strides) if axis != dim and stride == 0]
    single = [axis for axis in range(x.ndim) if axis not in whole]
    if source.ndim and source.sizes != index.sizes:
        source = source[tuple(slice(0, size) for size in index.shape)]
    values = xp.broadcast_to(source, index.shape).transpose([*single, *whole])
    index = index[tuple(0 if axis in whole else slice(None) for axis in range(x.ndim))] if whole else index
    indices = {
        axis: checked(result, index, x.sizes[dim]) if axis == dim else positions_along(index, position)
        for position, axis in enumerate(single)
    }
    reduction = {"add": "sum", "multiply": "prod"}.get(str(reduce), reduce) or reduction
    return _reduced(result, x, indices, values, _traced_size(result, 2), reduction, include_self)


translates("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")(
    partial(_scatter, None)
)
translates("scatter_add")(partial(_scatter, "sum"))


def _masked(
    x: SymbolicTensor, axis: int, mask: SymbolicTensor, values: SymbolicTensor, accumulate: bool
) -> SymbolicTensor:
    """A mask's one axis stands for as many elements as it selects, so the values must not vary along it."""
    after = x.ndim - axis - mask.ndim
    if values.ndim > after:
        at = values.ndim - after - 1
        if values.sizes[at] != 1:
            raise Unsupported("it has a value for each element that a mask selects")
        first = values.shape[:at][max(at - axis, 0) :]
        values = values.reshape([*first, *[1] * mask.ndim, *values.shape[at + 1 :]])
    return xp.where((mask != 0)[(..., *[None] * after)], x + values if accumulate else values, x)


@translates("index_put", "_unsafe_index_put")
def _index_put(
    result: ResultMetadata,
    x: SymbolicTensor,
    indices: Sequence[SymbolicTensor | None],
    values: SymbolicTensor,
    accumulate: bool = False,
) -> SymbolicTensor:
    """The indices' axes take the place of the indexed ones if those are neighbours, and else come first."""
    nodes: Any = result.node.args[1]
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    traced, values = [example(nodes[axis]) for axis in given], values.astype(x.dtype)
    if any(index.dtype in (torch.bool, torch.uint8) for index in traced):
        if len(given) > 1:
            raise Unsupported("it has a mask beside other indices")
        return _masked(x, *given.popitem(), values, accumulate)
    batch = sum(given.values()).shape  # pyright: ignore[reportAttributeAccessIssue]
    others = [axis for axis in range(x.ndim) if axis not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    shape = [x.shape[axis] for axis in others]
    shape[start:start] = batch
    values = (
        values.reshape(values.shape[-len(shape) :] if shape else []) if values.ndim > len(shape) else values
    )
    own = range(start, start + len(batch))
    values = xp.broadcast_to(values, shape).transpose([*own, *(k for k in range(len(shape)) if k not in own)])
    row = math.prod(hint(result.traced.shape[axis]) for axis in others)
    updates = row * math.prod(map(hint, torch.broadcast_shapes(*(index.shape for index in traced))))
    if accumulate and row <= _NARROW_ROW and is_float(x.dtype):
        updates = max(updates, _traced_size(result, 0))  # So that the whole array is widened.
    places = {axis: checked(result, index, x.sizes[axis], wraps=True) for axis, index in given.items()}
    return _reduced(result, x, places, values, updates, "sum" if accumulate else None)


@translates("put")
def _put(
    result: ResultMetadata,
    x: SymbolicTensor,
    index: SymbolicTensor,
    source: SymbolicTensor,
    add: bool = False,
) -> SymbolicTensor:
    x = x.ravel()
    places = {0: checked(result, index.ravel(), x.sizes[0], wraps=True)}
    total = _reduced(result, x, places, source.ravel(), _traced_size(result, 1), "sum" if add else None)
    return total.reshape(result.shape)
