"""ATen's ops that move elements without computing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg
from xdsl.dialects import cf, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType, i64
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Block, Region, SSAValue

from ...dialects.builder import Builder
from ...dialects.upstream import extras, linalg
from ..graph_builder.arithmetic import stretched
from ..graph_builder.graph import Output, Size, element, tensor_type
from ..graph_builder.scalars import cast, compare, select
from ..graph_builder.shaping import positions, slice_bound
from ..graph_builder.tensor import SymbolicTensor, size_of
from .symbols import dense_origin, example, fills_storage, inverse, memory_order
from .table import ResultMetadata, Unsupported, translates, xp

INT64 = np.dtype(np.int64)


def positions_along(x: SymbolicTensor, axis: int) -> SymbolicTensor:
    """Each element's position along an axis, in a shape that broadcasts with the tensor."""
    return positions(x.graph, x.sizes[axis])[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]


translates("alias", "detach")(lambda result, x: x)
translates("permute")(lambda result, x, order: x.transpose(order) if x.ndim else x)
translates("expand")(lambda result, x, *_, **__: xp.broadcast_to(x, result.shape))


@translates("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def _view(result: ResultMetadata, x: SymbolicTensor, *_: Any) -> SymbolicTensor:
    return x.reshape(result.shape)


def _starts_at(result: ResultMetadata, offset: Any = None) -> bool:
    """Whether an op's first operand is sure to start at this offset in its storage. An input may not."""
    origin = dense_origin(result.node.all_input_nodes[0])
    return offset is None or (
        isinstance(offset, int) and offset == 0 and origin is not None and origin.op != "placeholder"
    )


@translates("as_strided")
def _as_strided(
    result: ResultMetadata, x: SymbolicTensor, size: Any, stride: Any, offset: Any = None
) -> SymbolicTensor:
    """Only as a reshape of all the memory, which is how a global pooling's result becomes channels-last."""
    source = example(result.node.all_input_nodes[0])
    if not _starts_at(result, offset) or not fills_storage(source) or not fills_storage(result.traced):
        raise Unsupported("it is no reshape")
    order = memory_order(result.traced)
    stored = x.transpose(memory_order(source)).reshape([result.shape[axis] for axis in order])
    return stored.transpose(inverse(order))


@translates("as_strided_scatter")
def _as_strided_scatter(
    result: ResultMetadata, x: SymbolicTensor, part: SymbolicTensor, *layout: Any
) -> SymbolicTensor:
    """Only where it replaces all the memory, as in the gradient of the reshape above."""
    base, *_ = traced = map_arg(result.node.args, example)
    place = base.as_strided(*traced[2:])  # pyright: ignore
    if not (_starts_at(result, *layout[2:]) and fills_storage(result.traced) and fills_storage(place)):
        raise Unsupported("it is no reshape")
    order = memory_order(result.traced)
    stored = part.transpose(memory_order(place)).reshape([result.shape[axis] for axis in order])
    return stored.transpose(inverse(order))


def _part(x: SymbolicTensor, axis: int, start: Size, size: Size, step: Size = 1) -> SymbolicTensor:
    starts, sizes, steps = [0] * x.ndim, list(x.sizes), [1] * x.ndim
    starts[axis], sizes[axis], steps[axis] = start, size, step  # pyright: ignore
    value = x.graph.value(tensor.ExtractSliceOp(x.value, starts, sizes, steps, tensor_type(sizes, x.dtype)))
    return SymbolicTensor(x.graph, value, sizes, x.dtype)


@translates("slice.Tensor")
def _slice(
    result: ResultMetadata, x: SymbolicTensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> SymbolicTensor:
    return _part(
        x,
        dim,
        0 if start is None else slice_bound(x.graph, start, x.sizes[dim]),
        result.sizes[dim],
        size_of(step),
    )


@translates("slice_scatter")
def _slice_scatter(
    result: ResultMetadata,
    x: SymbolicTensor,
    part: SymbolicTensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> SymbolicTensor:
    if 0 in part.sizes:
        return x
    starts, steps = [0] * x.ndim, [1] * x.ndim
    starts[dim], steps[dim] = 0 if start is None else slice_bound(x.graph, start, x.sizes[dim]), size_of(step)  # pyright: ignore
    (at, offsets), (extents, sizes), (apart, strides) = (
        split_dynamic_index_list(values, DYNAMIC_INDEX) for values in (starts, part.sizes, steps)
    )
    patched = tensor.InsertSliceOp.get(
        part.astype(x.dtype).value, x.value, extents, at, apart, offsets, sizes, strides
    )
    return SymbolicTensor(x.graph, x.graph.value(patched), x.sizes, x.dtype)


@translates("select_scatter")
def _select_scatter(
    result: ResultMetadata, x: SymbolicTensor, part: SymbolicTensor, dim: int, index: Any
) -> SymbolicTensor:
    return _slice_scatter(result, x, xp.expand_dims(part, dim), dim, index)


@translates("select.int")
def _select(result: ResultMetadata, x: SymbolicTensor, dim: int, index: Any) -> SymbolicTensor:
    return _view(result, _part(x, dim, slice_bound(x.graph, index, x.sizes[dim]), 1))


@translates("split_with_sizes")
def _split(
    result: ResultMetadata, x: SymbolicTensor, sizes: Sequence[Any], dim: int = 0
) -> list[SymbolicTensor]:
    parts, start = [], 0
    for size in map(size_of, sizes):
        parts.append(_part(x, dim, start, size))
        start = x.graph.size("add", start, size)
    return parts


@translates("cat")
def _concatenate(result: ResultMetadata, parts: Sequence[SymbolicTensor], dim: int = 0) -> SymbolicTensor:
    fitting = [
        x.astype(result.dtype) for x in parts if x.ndim == len(result.sizes) and 0 not in x.sizes
    ]  # Shape (0,) joins anything.
    return _view(result, xp.concatenate(fitting, dim))


@translates("constant_pad_nd")
def _pad(result: ResultMetadata, x: SymbolicTensor, pad: Sequence[Any], value: float = 0) -> SymbolicTensor:
    """A negative width crops."""
    widths = [*map(size_of, pad), *[0] * (2 * x.ndim - len(pad))]
    if not x.ndim:
        return x
    before, low = split_dynamic_index_list(widths[-2::-2], DYNAMIC_INDEX)
    after, high = split_dynamic_index_list(widths[::-2], DYNAMIC_INDEX)
    block = Block(arg_types=[IndexType()] * x.ndim)
    block.add_op(tensor.YieldOp(x.graph.constant(np.array(value, x.dtype).item(), element(x.dtype))))
    padded = extras.PadOp(
        x.value, low, high, Region(block), before, after, tensor_type(result.sizes, x.dtype)
    )
    return SymbolicTensor(x.graph, x.graph.value(padded), result.sizes, x.dtype)


@translates("repeat")
def _repeat(result: ResultMetadata, x: SymbolicTensor, repeats: Sequence[Any]) -> SymbolicTensor:
    shape = [1] * (len(repeats) - x.ndim) + list(x.shape)
    spaced = x.reshape([n for size in shape for n in (1, size)])
    return _view(result, xp.broadcast_to(spaced, [n for pair in zip(repeats, shape) for n in pair]))


def _gathered(
    result: ResultMetadata,
    x: SymbolicTensor,
    indices: Sequence[tuple[SymbolicTensor, Sequence[int]]],
    locate: Callable[[Builder, list[SSAValue], list[SSAValue]], Sequence[SSAValue]],
) -> SymbolicTensor:
    """Each element is `x[locate(its own position, the indices' elements)]`. Indices come with loops."""

    def body(builder: Builder, *elements: SSAValue) -> list[SSAValue]:
        own = [builder.value(linalg.IndexOp(loop)) for loop in range(len(result.sizes))]
        at = locate(builder, own, [cast(builder, value, IndexType()) for value in elements[:-1]])
        return [builder.value(tensor.ExtractOp(x.value, at, element(x.dtype)))]

    inputs = [stretched(index, loops, result.sizes) for index, loops in indices]
    (value,) = result.graph.nest(result.sizes, inputs, [Output(x.dtype)], body)
    return SymbolicTensor(result.graph, value, result.sizes, x.dtype)


def checked(result: ResultMetadata, index: SymbolicTensor, size: Size, wraps: bool = False) -> SymbolicTensor:
    """The indices, failing in the op's name unless they lie in an axis. If it `wraps`, -1 is the last."""

    def body(builder: Builder, given: SSAValue, _: SSAValue) -> list[SSAValue]:
        at = cast(builder, given, IndexType())
        if wraps:
            at = select(builder, compare(builder, "lt", at, 0), builder.add(at, size), at)
        inside = builder.apply("and", compare(builder, "ge", at, 0), compare(builder, "lt", at, size))
        limit = f" for an axis of {size} elements" if isinstance(size, int) else ""
        builder.insert(cf.AssertOp(inside, f"an index of {result.name} is out of range{limit}"))
        return [cast(builder, at, i64)]

    (value,) = result.graph.nest(index.sizes, [(index.value, range(index.ndim))], [Output(INT64)], body)
    return SymbolicTensor(result.graph, value, index.sizes, INT64)


@translates("embedding")
def _embedding(
    result: ResultMetadata, table: SymbolicTensor, indices: SymbolicTensor, *_: Any
) -> SymbolicTensor:
    rows = checked(result, indices, table.sizes[0])
    return _gathered(result, table, [(rows, range(rows.ndim))], lambda _, own, found: [*found, own[-1]])


def _along(
    whole: bool,
    result: ResultMetadata,
    x: SymbolicTensor,
    dim: int,
    index: SymbolicTensor,
    *_: Any,
    **__: Any,
) -> SymbolicTensor:
    """The indices have all the result's axes if `whole`, and else only `dim`. No axes count as one."""
    x, index = (each if each.ndim else each[None] for each in (x, index))
    result, dim = result._replace(sizes=result.sizes or [1]), dim % x.ndim
    indices = [(checked(result, index, x.sizes[dim]), range(x.ndim) if whole else [dim])]
    return _gathered(result, x, indices, lambda _, own, found: [*own[:dim], *found, *own[dim + 1 :]])


translates("gather")(partial(_along, True))
translates("index_select")(partial(_along, False))


@translates("take")
def _take(result: ResultMetadata, x: SymbolicTensor, index: SymbolicTensor) -> SymbolicTensor:
    places = checked(result, index, size_of(x.size), wraps=True)
    return _gathered(result, x.ravel(), [(places, range(places.ndim))], lambda _, own, found: found)


@translates("masked_scatter")
def _masked_scatter(
    result: ResultMetadata, x: SymbolicTensor, mask: SymbolicTensor, source: SymbolicTensor
) -> SymbolicTensor:
    if 0 in source.sizes:
        raise Unsupported("its source is empty")
    mask = xp.broadcast_to(mask, result.shape)
    places = xp.maximum(mask.ravel().astype(INT64).cumsum(0) - 1, 0).reshape(result.shape)
    return xp.where(mask, _take(result, source, places), x)


@translates("index.Tensor")
def _index(
    result: ResultMetadata, x: SymbolicTensor, indices: Sequence[SymbolicTensor | None]
) -> SymbolicTensor:
    """The indices' axes take the place of the indexed ones if those are neighbours, and else come first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    traced: Any = result.node.args[1]
    if any(example(node).dtype in (torch.bool, torch.uint8) for node in traced if node is not None):
        raise Unsupported("its indices are masks")
    start = min(given) if max(given) - min(given) < len(given) else 0
    end = start + max(index.ndim for index in given.values())

    def locate(_: Builder, own: list[SSAValue], found: list[SSAValue]) -> list[SSAValue]:
        chosen, rest = iter(found), iter(own[:start] + own[end:])
        return [next(chosen if axis in given else rest) for axis in range(x.ndim)]

    places = [checked(result, index, x.sizes[axis], wraps=True) for axis, index in given.items()]
    return _gathered(result, x, [(index, range(end - index.ndim, end)) for index in places], locate)


@translates("flip")
def _flip(result: ResultMetadata, x: SymbolicTensor, dims: Sequence[int]) -> SymbolicTensor:
    def locate(builder: Builder, own: list[SSAValue], _: list[SSAValue]) -> list[SSAValue]:
        for axis in dims:
            own[axis] = builder.sub(builder.sub(x.sizes[axis], 1), own[axis])
        return own

    return _gathered(result, x, [], locate) if x.ndim else x


@translates("diagonal")
def _diagonal(
    result: ResultMetadata, x: SymbolicTensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> SymbolicTensor:
    starts = {dim1 % x.ndim: max(-offset, 0), dim2 % x.ndim: max(offset, 0)}

    def locate(builder: Builder, own: list[SSAValue], _: list[SSAValue]) -> list[SSAValue]:
        rest = iter(own)
        return [
            builder.add(own[-1], starts[axis]) if axis in starts else next(rest) for axis in range(x.ndim)
        ]

    return _gathered(result, x, [], locate)


@translates("diagonal_scatter")
def _diagonal_scatter(
    result: ResultMetadata,
    x: SymbolicTensor,
    part: SymbolicTensor,
    offset: int = 0,
    dim1: int = 0,
    dim2: int = 1,
) -> SymbolicTensor:
    pair = dim1 % x.ndim, dim2 % x.ndim

    def locate(builder: Builder, own: list[SSAValue], _: list[SSAValue]) -> list[SSAValue]:
        along = builder.apply("min", own[pair[offset < 0]], builder.sub(part.sizes[-1], 1))
        return [*(at for axis, at in enumerate(own) if axis not in pair), along]

    rows, columns = (positions_along(x, axis) for axis in pair)
    if 0 in part.sizes:
        return x
    return xp.where(columns - rows == offset, _gathered(result, part.astype(x.dtype), [], locate), x)


@translates("unfold")
def _unfold(result: ResultMetadata, x: SymbolicTensor, dim: int, size: int, step: int) -> SymbolicTensor:
    def locate(builder: Builder, own: list[SSAValue], _: list[SSAValue]) -> list[SSAValue]:
        *at, inside = own
        at[dim] = builder.add(builder.mul(at[dim], step), inside)
        return at

    return _gathered(result, x, [], locate) if x.ndim else x
