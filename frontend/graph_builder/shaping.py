"""NumPy's functions that move elements without computing: views, joins, padding and indexing."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from xdsl.dialects import tensor
from xdsl.dialects.builtin import IndexType, i64
from xdsl.ir import Block, Region, SSAValue
from xdsl.ir.affine import AffineExpr

from ...dialects.builder import Builder
from ...dialects.upstream import extras, linalg
from ..language.shapes import as_tuple, subscripts
from .arithmetic import astype, common_dtype, common_size, stretched
from .graph import Axes, GraphBuilder, Output, Size, element, tensor_type
from .scalars import cast, compare, select
from .tensor import SymbolicTensor, as_tensor, dtype_named, product, records, size_of


def _copy(x: SymbolicTensor, sizes: Sequence[Size], axes: Axes) -> SymbolicTensor:
    if tuple(sizes) == x.sizes and list(axes) == list(range(x.ndim)):
        return x
    (value,) = x.graph.nest(sizes, [(x.value, axes)], [Output(x.dtype)], lambda _, new, old: [new])
    return SymbolicTensor(x.graph, value, sizes, x.dtype)


def positions(graph: GraphBuilder, size: Size) -> SymbolicTensor:
    """0, 1, 2 and so on."""
    dtype = np.dtype(np.int64)
    (value,) = graph.nest(
        [size], [], [Output(dtype)], lambda b, _: [cast(b, b.value(linalg.IndexOp(0)), i64)]
    )
    return SymbolicTensor(graph, value, [size], dtype)


@records("transpose", "permute_dims")
def _transpose(graph: GraphBuilder, x: SymbolicTensor, axes: Any = None) -> SymbolicTensor:
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"{axes} must name each axis of {x}")
    return _copy(x, [x.sizes[axis] for axis in order], [order.index(axis) for axis in range(x.ndim)])


@records("swapaxes", "matrix_transpose")
def _swap(graph: GraphBuilder, x: SymbolicTensor, axis1: int = -2, axis2: int = -1) -> SymbolicTensor:
    order = list(range(x.ndim))
    first, second = (normalize_axis_index(axis, x.ndim) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return _transpose(graph, x, order)


@records("broadcast_to")
def _broadcast(graph: GraphBuilder, x: SymbolicTensor, shape: Any) -> SymbolicTensor:
    sizes = [size_of(extent) for extent in as_tuple(shape)]
    loops = range(len(sizes) - x.ndim, len(sizes))
    pairs = [(size, sizes[loop]) for size, loop in zip(x.sizes, loops) if loops.start >= 0]
    if loops.start < 0 or any(
        isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs
    ):
        raise ValueError(f"mismatched shapes: {x} does not broadcast to {shape}")
    return _copy(x, sizes, stretched(x, loops, sizes)[1])


@records("reshape")
def _reshape(graph: GraphBuilder, x: SymbolicTensor, shape: Any) -> SymbolicTensor:
    sizes, total = [size_of(extent) for extent in as_tuple(shape)], product(graph, x.sizes)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = _quotient(graph, x.sizes, [size for size in sizes if size != -1])
    wanted = product(graph, sizes)
    if any(isinstance(n, int) and n < 0 for n in sizes) or (
        type(total) is type(wanted) is int and total != wanted
    ):
        raise ValueError(f"mismatched shapes: {x} does not have the size of {shape}")
    reshaped = extras.ReshapeOp(x.value, graph.shape(sizes), tensor_type(sizes, x.dtype))
    return SymbolicTensor(graph, graph.value(reshaped), sizes, x.dtype)


def _quotient(graph: GraphBuilder, dividends: Sequence[Size], divisors: Sequence[Size]) -> Size:
    """Cancels what it can first, so that a fixed extent stays fixed."""
    above, below = list(dividends), []
    for size in divisors:
        if size in above:
            above.remove(size)
        else:
            below.append(size)
    return graph.size("floordiv", product(graph, above), product(graph, below))


@records("ravel")
def _ravel(graph: GraphBuilder, x: SymbolicTensor) -> SymbolicTensor:
    return _reshape(graph, x, -1)


@records("expand_dims")
def _expand_dims(graph: GraphBuilder, x: SymbolicTensor, axis: Any) -> SymbolicTensor:
    rank = x.ndim + len(as_tuple(axis))
    added, rest = normalize_axis_tuple(axis, rank), iter(x.sizes)
    sizes = [1 if loop in added else next(rest) for loop in range(rank)]
    return _copy(x, sizes, [loop for loop in range(rank) if loop not in added])


@records("squeeze")
def _squeeze(graph: GraphBuilder, x: SymbolicTensor, axis: Any = None) -> SymbolicTensor:
    ones = [number for number, size in enumerate(x.sizes) if size == 1]
    dropped = ones if axis is None else normalize_axis_tuple(axis, x.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError(f"axis {axis} of {x} does not have the fixed extent 1")
    kept = [number for number in range(x.ndim) if number not in dropped]
    axes = [kept.index(number) if number in kept else AffineExpr.constant(0) for number in range(x.ndim)]
    return _copy(x, [x.sizes[number] for number in kept], axes)


@records("concatenate", "concat")
def _concatenate(graph: GraphBuilder, parts: Sequence[Any], axis: int = 0) -> SymbolicTensor:
    dtype = common_dtype(parts)
    tensors = [astype(graph, as_tensor(graph, part), dtype) for part in parts]
    axis = normalize_axis_index(axis, tensors[0].ndim)
    columns = list(zip(*(x.sizes for x in tensors)))
    differ = any(
        len({n for n in column if isinstance(n, int)}) > 1 for column in columns[:axis] + columns[axis + 1 :]
    )
    if differ or len({x.ndim for x in tensors}) > 1:
        raise ValueError(
            f"mismatched shapes: {' and '.join(map(repr, tensors))} may differ only on axis {axis}"
        )
    joined = reduce(partial(graph.size, "add"), columns[axis])
    sizes = [
        joined if number == axis else common_size(column, tensors) for number, column in enumerate(columns)
    ]
    value = graph.value(tensor.ConcatOp([x.value for x in tensors], axis, tensor_type(sizes, dtype)))
    return SymbolicTensor(graph, value, sizes, dtype)


@records("stack")
def _stack(graph: GraphBuilder, parts: Sequence[Any], axis: int = 0) -> SymbolicTensor:
    return _concatenate(graph, [_expand_dims(graph, as_tensor(graph, part), axis) for part in parts], axis)


@records("pad")
def _pad(
    graph: GraphBuilder, x: SymbolicTensor, pad_width: Any, *, constant_values: float = 0
) -> SymbolicTensor:
    low, high = np.broadcast_to(pad_width, (x.ndim, 2)).T.tolist()
    if not all(isinstance(width, int) and width >= 0 for width in low + high):
        raise ValueError(f"the widths {pad_width} must be whole numbers")
    sizes = [graph.size("add", size, before + after) for size, before, after in zip(x.sizes, low, high)]
    block = Block(arg_types=[IndexType()] * x.ndim)
    block.add_op(tensor.YieldOp(graph.constant(constant_values, element(x.dtype))))
    padded = extras.PadOp(x.value, [], [], Region(block), low, high, tensor_type(sizes, x.dtype))
    return SymbolicTensor(graph, graph.value(padded), sizes, x.dtype)


@records("full_like")
def _full_like(
    graph: GraphBuilder, x: SymbolicTensor, fill_value: float, dtype: Any = None, *, shape: Any = None
) -> SymbolicTensor:
    sizes = x.sizes if shape is None else [size_of(extent) for extent in as_tuple(shape)]
    dtype = x.dtype if dtype is None else dtype_named(dtype)
    return SymbolicTensor(
        graph, graph.filled(sizes, Output(dtype, np.array(fill_value, dtype).item())), sizes, dtype
    )


@records("zeros_like")
def _zeros_like(
    graph: GraphBuilder, x: SymbolicTensor, dtype: Any = None, *, shape: Any = None
) -> SymbolicTensor:
    return _full_like(graph, x, 0, dtype, shape=shape)


@records("ones_like")
def _ones_like(
    graph: GraphBuilder, x: SymbolicTensor, dtype: Any = None, *, shape: Any = None
) -> SymbolicTensor:
    return _full_like(graph, x, 1, dtype, shape=shape)


def _triangle(predicate: str, graph: GraphBuilder, x: SymbolicTensor, k: int = 0) -> SymbolicTensor:
    row, column = (normalize_axis_index(axis, x.ndim) for axis in (-2, -1))

    def body(builder: Builder, new: SSAValue, _: SSAValue) -> list[SSAValue]:
        i, j = (builder.value(linalg.IndexOp(loop)) for loop in (row, column))
        keep = compare(builder, predicate, j, builder.add(i, builder.operand(size_of(k))))
        return [select(builder, keep, new, builder.constant(0, new.type))]

    (value,) = graph.nest(x.sizes, [(x.value, range(x.ndim))], [Output(x.dtype)], body)
    return SymbolicTensor(graph, value, x.sizes, x.dtype)


records("tril")(partial(_triangle, "le"))
records("triu")(partial(_triangle, "ge"))


@records("take")
def _take(graph: GraphBuilder, x: SymbolicTensor, indices: Any, axis: int | None = None) -> SymbolicTensor:
    """A negative index counts from the end, and one out of range is an error at run time."""
    x, indices = _ravel(graph, x) if axis is None else x, as_tensor(graph, indices)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if indices.dtype.kind != "i":
        raise IndexError(f"indices must be integers, not {indices}; for a mask, use np.where")
    sizes = [*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]]
    chosen = range(axis, axis + indices.ndim)

    def body(builder: Builder, index: SSAValue, _: SSAValue) -> list[SSAValue]:
        at = [builder.value(linalg.IndexOp(loop)) for loop in range(len(sizes)) if loop not in chosen]
        index = cast(builder, index, IndexType())
        at.insert(
            axis, select(builder, compare(builder, "lt", index, 0), builder.add(index, x.sizes[axis]), index)
        )
        return [builder.value(tensor.ExtractOp(x.value, at, element(x.dtype)))]

    (value,) = graph.nest(sizes, [(indices.value, chosen)], [Output(x.dtype)], body)
    return SymbolicTensor(graph, value, sizes, x.dtype)


def _counted(graph: GraphBuilder, at: Size, from_the_end: Callable[[], Size]) -> Size:
    """A position; or, if it is negative, the one that it stands for."""
    if isinstance(at, int):
        return from_the_end() if at < 0 else at
    return select(graph, compare(graph, "lt", at, 0), graph.operand(from_the_end()), at)


def slice_bound(graph: GraphBuilder, given: Any, size: Size) -> Size:
    """A negative position counts from the axis's end, and stops at its start."""
    at = size_of(given)
    return _counted(graph, at, lambda: graph.size("max", graph.size("add", size, at), 0))


def _range(graph: GraphBuilder, item: Any, size: Size) -> tuple[Size, Size, int]:
    """The first position, the count and the step that an integer or a slice takes from an axis."""
    if not isinstance(item, slice):
        index = size_of(item)
        if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
            raise IndexError(f"index {index} is out of range for an axis of extent {size}")
        return _counted(graph, index, lambda: graph.size("add", size, index)), 1, 1
    if (step := 1 if item.step is None else operator.index(item.step)) <= 0:
        raise ValueError("a slice's step must be positive")
    start, stop = (
        default if given is None else graph.size("min", slice_bound(graph, given, size), size)
        for given, default in ((item.start, 0), (item.stop, size))
    )
    length = stop if start == 0 else graph.size("max", graph.size("sub", stop, start), 0)
    return (
        start,
        length if step == 1 else graph.size("floordiv", graph.size("add", length, step - 1), step),
        step,
    )


@records("indexing")
def _index(graph: GraphBuilder, x: SymbolicTensor, key: Any) -> SymbolicTensor:
    items = subscripts(key, x.ndim)
    arrays = [
        number for number, item in enumerate(items) if isinstance(item, SymbolicTensor | np.ndarray | list)
    ]
    if arrays:
        (number, *others), rest = arrays, items[: arrays[0]] + items[arrays[0] + 1 :]
        if others or not all(isinstance(item, slice) for item in rest):
            raise IndexError("an array may index one axis, with slices on the others; index in two steps")
        return _take(
            graph, _index(graph, x, (*rest[:number], slice(None), *rest[number:])), items[number], number
        )
    used = [item for item in items if item is not None]
    starts, sizes, steps = (
        zip(*(_range(graph, *pair) for pair in zip(used, x.sizes))) if used else ((), (), ())
    )
    if tuple(sizes) != x.sizes or any(start != 0 for start in starts):
        part = tensor.ExtractSliceOp(x.value, starts, sizes, steps, tensor_type(sizes, x.dtype))
        x = SymbolicTensor(graph, graph.value(part), sizes, x.dtype)
    if dropped := [axis for axis, item in enumerate(used) if not isinstance(item, slice)]:
        x = _squeeze(graph, x, dropped)
    remaining = [item for item in items if item is None or isinstance(item, slice)]
    added = [axis for axis, item in enumerate(remaining) if item is None]
    return _expand_dims(graph, x, added) if added else x
