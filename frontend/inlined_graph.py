"""Run a tensor program from a kernel's host plan, so that the kernel library can use the graph compiler."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from ..dialects import tile
from ..dialects.levels import entry_of
from ..hardware.mma_dtypes import is_fp8
from ..interpreter.elements import is_float, numpy_dtype_of
from ..passes.graph import GraphToTile
from ..passes.options import Options
from ..passes.rewriting import all_of
from .graph_builder import GraphBuilder, SymbolicTensor
from .graph_builder.arithmetic import with_signedness
from .language.tiles import as_index
from .language.trace import builder, current
from .language.views import View


def _typed(view: View, type: tile.ViewType, is_dense: bool = False) -> SSAValue:
    """The same view, with the extents that a type knows."""
    shape = [own if known is None else known for own, known in zip(view.shape, type.shape)]
    strides = [prod(shape[k + 1 :]) for k in range(len(shape))] if is_dense else view.strides
    sizes, steps = ([as_index(x, "an extent") for x in part] for part in (shape, strides))
    return builder().value(tile.ViewOp(view.base, builder().constant(0), sizes, steps, type.shape))


def _parameter(graph: GraphBuilder, array: View, shape: Sequence[int | None]) -> SymbolicTensor:
    """Graphs compute with signed integers, so unsigned ones are widened."""
    dtype, size = numpy_dtype_of(array.base.type), array.dtype.itemsize
    x = SymbolicTensor(graph, *graph.parameter(shape, dtype), dtype)
    if array.dtype.kind != "unsigned":
        return x
    x = with_signedness(x, np.dtype(f"i{size}"))
    return x.astype(np.int32) & (256**size - 1) if size < 4 else x


def _converted(value: Any, array: View) -> SymbolicTensor:
    """As a store converts, so that floats saturate in a narrow or an unsigned dtype."""
    dtype = numpy_dtype_of(array.base.type)
    if is_fp8(array.dtype.ir_dtype):
        value = np.clip(value, -(most := float(ml_dtypes.finfo(dtype).max)), most)
    if array.dtype.kind != "unsigned":
        return value.astype(dtype)
    if is_float(value.dtype):
        value = np.clip(value.astype(np.float64), 0, float(np.iinfo(dtype).max)).astype(np.int64)
    return with_signedness(value.astype(np.dtype(f"i{dtype.itemsize}")), dtype)


def run_graph(
    formula: Callable[..., Any],
    arrays: Sequence[View],
    shapes: Sequence[Sequence[int | None]],
    result: View,
    options: Options,
) -> None:
    """Compute a NumPy function of whole or transposed arrays, into a new array that has the result's shape.

    The function is compiled for these `shapes`, which the arrays must have. An extent of None takes any size.
    """
    graph = GraphBuilder()
    value = formula(*(_parameter(graph, x, shape) for x, shape in zip(arrays, shapes)))
    module = graph.finish(current().name, [_converted(value, result).value])
    GraphToTile(**{x.name: getattr(options, x.name) for x in fields(GraphToTile)}).apply(Context(), module)
    for grid in all_of(tile.GridOp, module):
        grid.label = StringAttr(current().name)
    block = entry_of(module).body.block
    *ops, end = block.ops
    values: dict[SSAValue, SSAValue] = {
        x: _typed(array, tile.ViewType.of(x)) for x, array in zip(block.args, arrays)
    }
    values[end.operands[0]] = _typed(result, tile.ViewType.of(end.operands[0]), is_dense=True)
    for op in ops:
        if op is not end.operands[0].owner:
            builder().insert(op.clone(values))
