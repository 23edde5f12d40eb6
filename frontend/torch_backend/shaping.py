"""ATen's ops that move elements without computing."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Block, Region, SSAValue

from ...dialects.builder import Builder
from ...dialects.upstream import extras, linalg
from ..graph_builder.arithmetic import stretched
from ..graph_builder.graph import Output, Size, element, tensor_type
from ..graph_builder.scalars import cast, compare, select
from ..graph_builder.tensor import Extent, Tensor, size_of
from .table import Result, Unsupported, translates, xp

translates("alias", "detach")(lambda result, x: x)
translates("permute")(lambda result, x, order: x.transpose(order))
translates("expand")(lambda result, x, *_, **__: xp.broadcast_to(x, result.shape))


@translates("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def _view(result: Result, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(result.shape)


def _part(x: Tensor, axis: int, start: Size, size: Size, step: int = 1) -> Tensor:
    starts, sizes, steps = [0] * x.ndim, list(x.sizes), [1] * x.ndim
    starts[axis], sizes[axis], steps[axis] = start, size, step  # pyright: ignore
    value = x.graph.value(tensor.ExtractSliceOp(x.value, starts, sizes, steps, tensor_type(sizes, x.dtype)))
    return Tensor(x.graph, value, sizes, x.dtype)


def _position(x: Tensor, axis: int, given: int | Extent) -> Size:
    """A negative position counts from the end."""
    graph, at = x.graph, size_of(given)
    if isinstance(at, int):
        return graph.size("max", graph.size("add", x.sizes[axis], at), 0) if at < 0 else at
    return select(graph, compare(graph, "lt", at, 0), graph.add(at, x.sizes[axis]), at)


@translates("slice.Tensor")
def _slice(
    result: Result, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    if not isinstance(step, int):
        raise Unsupported("its step is symbolic")
    first = 0 if start is None or result.sizes[dim] == 0 else _position(x, dim, start)
    return _part(x, dim, first, result.sizes[dim], step)


@translates("slice_scatter")
def _slice_scatter(
    result: Result, x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    if not isinstance(step, int):
        raise Unsupported("its step is symbolic")
    if 0 in part.sizes:
        return x
    starts, steps = [0] * x.ndim, [1] * x.ndim
    starts[dim], steps[dim] = 0 if start is None else _position(x, dim, start), step  # pyright: ignore
    at, offsets = split_dynamic_index_list(starts, DYNAMIC_INDEX)
    extents, sizes = split_dynamic_index_list(part.sizes, DYNAMIC_INDEX)
    patched = tensor.InsertSliceOp.get(
        part.astype(x.dtype).value, x.value, extents, at, steps, offsets, sizes
    )
    return Tensor(x.graph, x.graph.value(patched), x.sizes, x.dtype)


@translates("select.int")
def _select(result: Result, x: Tensor, dim: int, index: Any) -> Tensor:
    return _view(result, _part(x, dim, _position(x, dim, index), 1))


@translates("split_with_sizes")
def _split(result: Result, x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    parts, start = [], 0
    for size in map(size_of, sizes):
        parts.append(_part(x, dim, start, size))
        start = x.graph.size("add", start, size)
    return parts


@translates("cat")
def _concatenate(result: Result, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    fitting = [
        x.astype(result.dtype) for x in parts if x.ndim == len(result.sizes)
    ]  # Shape (0,) joins anything.
    return _view(result, xp.concatenate(fitting, dim))


@translates("constant_pad_nd")
def _pad(result: Result, x: Tensor, pad: Sequence[Any], value: float = 0) -> Tensor:
    """A negative width crops."""
    widths = [*map(size_of, pad), *[0] * (2 * x.ndim - len(pad))]
    before, low = split_dynamic_index_list(widths[-2::-2], DYNAMIC_INDEX)
    after, high = split_dynamic_index_list(widths[::-2], DYNAMIC_INDEX)
    block = Block(arg_types=[IndexType()] * x.ndim)
    block.add_op(tensor.YieldOp(x.graph.constant(value, element(x.dtype))))
    padded = extras.PadOp(
        x.value, low, high, Region(block), before, after, tensor_type(result.sizes, x.dtype)
    )
    return Tensor(x.graph, x.graph.value(padded), result.sizes, x.dtype)


@translates("repeat")
def _repeat(result: Result, x: Tensor, repeats: Sequence[Any]) -> Tensor:
    shape = [1] * (len(repeats) - x.ndim) + list(x.shape)
    spaced = x.reshape([n for size in shape for n in (1, size)])
    return _view(result, xp.broadcast_to(spaced, [n for pair in zip(repeats, shape) for n in pair]))


def _gathered(
    result: Result,
    x: Tensor,
    indices: Sequence[tuple[Tensor, Sequence[int]]],
    locate: Callable[[Builder, list[SSAValue], list[SSAValue]], Sequence[SSAValue]],
) -> Tensor:
    """Each element is `x[locate(its own position, the indices' elements)]`. Indices come with loops."""

    def body(builder: Builder, *elements: SSAValue) -> list[SSAValue]:
        own = [builder.value(linalg.IndexOp(loop)) for loop in range(len(result.sizes))]
        at = locate(builder, own, [cast(builder, value, IndexType()) for value in elements[:-1]])
        return [builder.value(tensor.ExtractOp(x.value, at, element(x.dtype)))]

    inputs = [stretched(index, loops, result.sizes) for index, loops in indices]
    (value,) = result.graph.nest(result.sizes, inputs, [Output(x.dtype)], body)
    return Tensor(result.graph, value, result.sizes, x.dtype)


@translates("embedding")
def _embedding(result: Result, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return _gathered(result, table, [(indices, range(indices.ndim))], lambda _, own, found: [*found, own[-1]])


def _along(result: Result, x: Tensor, dim: int, index: Tensor, loops: Sequence[int]) -> Tensor:
    if index.ndim != len(loops) or not x.ndim:
        raise Unsupported("an operand has no axes")
    dim %= x.ndim
    return _gathered(result, x, [(index, loops)], lambda _, own, found: [*own[:dim], *found, *own[dim + 1 :]])


translates("gather")(lambda result, x, dim, index, **_: _along(result, x, dim, index, range(x.ndim)))
translates("index_select")(
    lambda result, x, dim, index: _along(result, x, dim, index, [dim % max(x.ndim, 1)])
)


@translates("index.Tensor")
def _index(result: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if axes != list(range(axes[0], axes[-1] + 1)) or any(index.dtype.kind != "i" for index in given):
        raise Unsupported("its indices are masks, or are not on neighbouring axes")
    end = axes[0] + max(index.ndim for index in given)

    def locate(builder: Builder, own: list[SSAValue], found: list[SSAValue]) -> list[SSAValue]:
        wrapped = [
            select(builder, compare(builder, "lt", at, 0), builder.add(at, x.sizes[axis]), at)
            for axis, at in zip(axes, found)
        ]
        return [*own[: axes[0]], *wrapped, *own[end:]]

    return _gathered(result, x, [(index, range(end - index.ndim, end)) for index in given], locate)


@translates("flip")
def _flip(result: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    def locate(builder: Builder, own: list[SSAValue], _: list[SSAValue]) -> list[SSAValue]:
        for axis in dims:
            own[axis] = builder.sub(builder.sub(x.sizes[axis], 1), own[axis])
        return own

    return _gathered(result, x, [], locate)
