"""Rules for the ops that rearrange, reduce and scan tensors."""

from collections.abc import Callable

from xdsl.dialects.builtin import i1, i32
from xdsl.ir import Block, SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.definition import require
from ...dialects.tile.functions import COMBINERS
from ...dialects.triton import ops
from ...dialects.triton.types import shape_of
from ..analysis.flow import is_tile, terminator
from ..rewriting import all_of, body_of, erase
from .arithmetic import SIGNED
from .conversion import Conversion, Pointer, Value, converts


@converts(ops.MakeRangeOp)
def _range(conversion: Conversion, op: ops.MakeRangeOp) -> SSAValue:
    steps, start = conversion.builder.value(tile.IotaOp(shape_of(op.result.type), 0)), op.start.value.data
    return conversion.builder.add(steps, start) if start else steps


def _rearranged(conversion: Conversion, source: SSAValue, change: Callable[[SSAValue], SSAValue]) -> Value:
    """Apply a change to the tiles that stand for a tensor. A scalar stands for a tensor of any shape."""

    def changed(part: SSAValue) -> SSAValue:
        return change(part) if is_tile(part) else part

    if isinstance(value := conversion.values[source], Pointer):
        return value._replace(which=changed(value.which), offsets=value.offsets and changed(value.offsets))
    return changed(conversion[source])


@converts(ops.SplatOp)
def _splat(conversion: Conversion, op: ops.SplatOp) -> Value:
    return conversion.values[op.source]


@converts(ops.BroadcastOp)
def _broadcast(conversion: Conversion, op: ops.BroadcastOp) -> Value:
    return _rearranged(
        conversion, op.source, lambda x: conversion.builder.broadcast(x, shape_of(op.result.type))
    )


@converts(ops.ExpandDimsOp, ops.ReshapeOp)
def _reshape(conversion: Conversion, op: ops.Cast) -> Value:
    return _rearranged(
        conversion, op.source, lambda x: conversion.builder.reshape(x, shape_of(op.result.type))
    )


@converts(ops.TransOp)
def _transpose(conversion: Conversion, op: ops.TransOp) -> Value:
    order = [int(axis) for axis in op.order.get_values()]
    require(sorted(order) == list(range(len(shape_of(op.source.type)))), "needs each axis once in its order")
    return _rearranged(conversion, op.source, lambda x: conversion.builder.value(tile.TransposeOp(x, order)))


def _only_element(builder: Builder, value: SSAValue) -> SSAValue:
    return builder.value(tile.ExtractOp(value, tile.element_of(value.type)))


def _dropping_an_axis(builder: Builder, value: SSAValue, result: SSAValue) -> SSAValue:
    shape = shape_of(result.type)
    return builder.reshape(value, shape) if shape else _only_element(builder, value)


@converts(ops.UnsplatOp)
def _unsplat(conversion: Conversion, op: ops.UnsplatOp) -> Value:
    builder = conversion.builder
    value = _rearranged(conversion, op.source, lambda x: _only_element(builder, x))
    if isinstance(value, Pointer) and value.offsets:
        return value._replace(start=builder.add(value.start, value.offsets), offsets=None)
    return value


@converts(ops.CatOp)
def _concatenate(conversion: Conversion, op: ops.CatOp) -> SSAValue:
    return conversion.builder.value(tile.ConcatOp([conversion.tile(x) for x in op.operands], 0))


@converts(ops.JoinOp)
def _join(conversion: Conversion, op: ops.JoinOp) -> SSAValue:
    builder, shape = conversion.builder, shape_of(op.left.type)
    halves = [builder.reshape(conversion.tile(x), (*shape, 1)) for x in op.operands]
    return builder.value(tile.ConcatOp(halves, len(shape)))


@converts(ops.SplitOp)
def _split(conversion: Conversion, op: ops.SplitOp) -> list[Value]:
    builder, source, shape = conversion.builder, conversion.tile(op.source), shape_of(op.source.type)[:-1]
    halves = [builder.value(tile.SliceOp(source, [0] * len(shape) + [side], (*shape, 1))) for side in (0, 1)]
    return [_dropping_an_axis(builder, half, result) for half, result in zip(halves, op.halves)]


@converts(ops.GatherOp)
def _gather(conversion: Conversion, op: ops.GatherOp) -> SSAValue:
    indices = conversion.builder.convert(conversion.tile(op.indices), i32)
    return conversion.builder.value(tile.TakeOp(conversion.tile(op.source), indices, op.axis.value.data))


@converts(ops.HistogramOp)
def _histogram(conversion: Conversion, op: ops.HistogramOp) -> SSAValue:
    builder = conversion.builder
    values = builder.convert(conversion.tile(op.source), i32)
    if op.mask:
        values = builder.apply("select", conversion[op.mask], values, -1)
    return builder.value(tile.HistogramOp(values, shape_of(op.result.type)[0]))


def _drop_assertions(op: ops.RegionOp) -> None:
    """With `debug=True`, Triton tests each addition for overflow. A partial sum may overflow harmlessly."""
    for check in all_of(ops.AssertOp, op):
        erase(check)
    for inner in reversed(body_of(op.body.block)):
        if not (inner.regions or any(x.first_use for x in inner.results)) and inner.results:
            erase(inner)


def _combiner(op: ops.RegionOp) -> str | None:
    """The function that a region applies, if that is all that it does and `tile.reduce` has it."""
    block = op.body.block
    match body_of(block):
        case [only] if (
            set(only.operands) == set(block.args) and terminator(block).operands[:] == only.results[:]
        ):
            function = SIGNED.get(only.name)
            on_bools = block.args[0].type == i1 and function not in ("and", "or", "xor")
            return function if function in COMBINERS and not on_bools else None
    return None


def _combining_block(conversion: Conversion, op: ops.RegionOp) -> Block:
    block = Block(arg_types=op.body.block.arg_types)
    with conversion.inside(block) as builder:
        results = conversion.block(op.body.block, block.args)
        builder.insert(tile.YieldOp(*(conversion[x] for x in results)))
    return block


def _axis(op: ops.ReduceOp | ops.ScanOp) -> int:
    require(0 <= (axis := op.axis.value.data) < len(shape_of(op.sources[0].type)), f"has no axis {axis}")
    return axis


@converts(ops.ReduceOp)
def _reduce(conversion: Conversion, op: ops.ReduceOp) -> list[Value]:
    _drop_assertions(op)
    builder, sources = conversion.builder, [conversion.tile(x) for x in op.sources]
    if function := _combiner(op):
        fold = tile.ReduceOp(function, sources[0], _axis(op))
    else:
        fold = tile.ReduceWithOp(sources, _axis(op), _combining_block(conversion, op), commutative=True)
    return [
        _dropping_an_axis(builder, x, result) for x, result in zip(builder.insert(fold).results, op.values)
    ]


@converts(ops.ScanOp)
def _scan(conversion: Conversion, op: ops.ScanOp) -> list[Value]:
    _drop_assertions(op)
    sources, reverse = [conversion.tile(x) for x in op.sources], bool(op.reverse.value.data)
    if (function := _combiner(op)) and not reverse:
        fold = tile.ScanOp(function, sources[0], _axis(op))
    else:
        fold = tile.ScanWithOp(sources, _axis(op), _combining_block(conversion, op), reverse)
    return list(conversion.builder.insert(fold).results)
