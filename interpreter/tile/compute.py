"""Rules for the ops that touch no memory: scalar arithmetic, and all that happens in registers."""

from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.ir import Operation

from ...dialects import tile
from ...dialects.builder import constant_of
from ...dialects.definition import number_or
from ...dialects.location import where
from ...dialects.tile.functions import identity
from ...errors import CheckError
from ...hardware.sparsity import ORDER_FIX
from .. import elements
from ..elements import Values, numpy_dtype_of
from ..routine import Frame, Function, Rules, misplaced
from .folds import reduce_with, scan_with

SCALARS = Rules()


@SCALARS.of(arith.ConstantOp)
def _constant(op: arith.ConstantOp) -> Function:
    if not tile.is_scalar(op.result.type):
        raise misplaced(op)
    value = numpy_dtype_of(op.result.type).type(constant_of(op.result))
    return lambda _: value


@SCALARS.of(Operation)
def _elementwise(op: Operation) -> Function:
    if (compute := elements.evaluator(op)) is None:
        raise misplaced(op)
    if isinstance(op, tile.ElementwiseOp):
        return lambda _, operands: compute(*operands)
    return lambda _, *operands: compute(*operands)


COMPUTE = Rules(SCALARS)


@COMPUTE.of(tile.SplatOp, tile.BroadcastOp)
def _broadcast(op: tile.SplatOp | tile.BroadcastOp) -> Function:
    shape = tile.shape_of(op.result.type)
    return lambda _, source: np.broadcast_to(source, shape)


@COMPUTE.of(tile.IotaOp)
def _iota(op: tile.IotaOp) -> Function:
    shape = tile.shape_of(op.result.type)
    coordinates = np.indices(shape, np.int32, sparse=True)[op.axis.data]
    return lambda _: np.broadcast_to(coordinates, shape)


@COMPUTE.of(tile.ReshapeOp, tile.RelayoutOp)
def _reshape(op: tile.ReshapeOp | tile.RelayoutOp) -> Function:
    if isinstance(op.source.type, tile.SharedType):
        return lambda _, address: address
    shape = tile.shape_of(op.result.type)
    return lambda _, source: source.reshape(shape)


@COMPUTE.of(tile.ExtractOp)
def _extract(_: tile.ExtractOp) -> Function:
    return lambda _, source: source.flat[0]


@COMPUTE.of(tile.TransposeOp)
def _transpose(op: tile.TransposeOp) -> Function:
    if isinstance(op.source.type, tile.SharedType):
        return lambda _, address: address
    return lambda _, source: source.transpose(op.order.data)


@COMPUTE.of(tile.SliceOp)
def _slice(op: tile.SliceOp) -> Function:
    part = tuple(slice(x, x + extent) for x, extent in zip(op.at.data, tile.shape_of(op.result.type)))
    return lambda _, source: source[part]


@COMPUTE.of(tile.ConcatOp)
def _concat(op: tile.ConcatOp) -> Function:
    return lambda _, parts: np.concatenate(parts, op.axis.data)


@COMPUTE.of(tile.ReduceOp)
def _reduce(op: tile.ReduceOp) -> Function:
    name, axis, groups = op.function.data, op.axis.data, number_or(op.groups, 1)
    if groups == 1:
        return lambda _, source: elements.reduce(name, source, axis)
    joins = np.arange(tile.shape_of(op.source.type)[axis]) // number_or(op.every, 1) % groups
    members = [np.flatnonzero(joins == group) for group in range(groups)]
    dtype = tile.dtype_of(op.result.type)
    neutral = identity(name, dtype)

    def fold(source: np.ndarray, indices: np.ndarray) -> np.ndarray:
        if indices.size:
            return elements.reduce(name, source.take(indices, axis), axis)
        return elements.convert(np.full(source.take([0], axis).shape, neutral), source.dtype)

    return lambda _, source: np.concatenate([fold(source, indices) for indices in members], axis)


@COMPUTE.of(tile.DecompressOp)
def _decompress(op: tile.DecompressOp) -> Function:
    def decompress(_: Frame, values: Values, positions: Values) -> Values:
        try:
            return elements.decompress(values, positions)
        except CheckError as error:
            raise CheckError(f"{where(op)}: {error}; {ORDER_FIX}") from None

    return decompress


@COMPUTE.of(tile.ScanOp)
def _scan(op: tile.ScanOp) -> Function:
    return lambda _, source: elements.scan(op.function.data, source, op.axis.data)


COMPUTE.of(tile.ReduceWithOp)(reduce_with)
COMPUTE.of(tile.ScanWithOp)(scan_with)


@COMPUTE.of(tile.ButterflyOp)
def _butterfly(op: tile.ButterflyOp) -> Function:
    partners = np.arange(tile.shape_of(op.source.type)[op.axis.data]) ^ op.mask.data
    return lambda _, source: source.take(partners, op.axis.data)


@COMPUTE.of(tile.HistogramOp)
def _histogram(op: tile.HistogramOp) -> Function:
    (bins,) = tile.shape_of(op.result.type)
    return lambda _, values: elements.histogram(values, bins)


@COMPUTE.of(tile.AssertOp)
def _assert(op: tile.AssertOp) -> Function:
    def check(_: Frame, condition: Values) -> None:
        if not condition.all():
            raise CheckError(f"{where(op)}: assertion failed: {op.message.data}")

    return check


@COMPUTE.of(tile.PrintOp)
def _print(op: tile.PrintOp) -> Function:
    first, *rest = op.text.data.split("{}")

    def print_lines(_: Frame, values: list[Values]) -> None:
        lines = [[*values[:-1], last] for last in np.ravel(values[-1])] if values else [[]]
        for line in lines:
            print(first + "".join(_spelled(value) + text for value, text in zip(line, rest)))

    return print_lines


def _spelled(value: Any) -> str:
    return f"{float(value):g}" if elements.is_float(value.dtype) else str(int(value))
