"""Rules of upstream MLIR that xDSL's verifiers leave out, and that the passes rely on."""

import math
from collections.abc import Callable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from xdsl.dialects import arith, func, memref, scf, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, AnyFloat, IntegerType, ModuleOp, TensorType
from xdsl.ir import Attribute, Operation
from xdsl.utils.exceptions import VerifyException

from ..internals import walk
from .shapes import element_of, listed, may_be_equal, shape_of
from .sugar import InParallelOp, ParallelInsertSliceOp


def kept_axes(sizes: Sequence[int], shape: Sequence[int]) -> list[int] | None:
    """The axes that a rank-reducing slice keeps, to turn `sizes` into `shape`. None if it cannot."""
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        if len(kept) < len(shape) and size == shape[len(kept)]:
            kept.append(axis)
        elif size != 1:
            return None
    return kept if len(kept) == len(shape) else None


def _same_elements(first: Attribute, second: Attribute) -> None:
    if element_of(first) != element_of(second):
        raise VerifyException(f"cannot change the element type, from {first} to {second}")


def _check_slice(op: tensor.ExtractSliceOp | tensor.InsertSliceOp | memref.SubviewOp) -> None:
    whole, part = op.source.type, op.result.type
    if isinstance(op, tensor.InsertSliceOp):
        whole, part = part, whole
    _same_elements(whole, part)
    offsets, sizes, strides = (
        a.get_values() for a in (op.static_offsets, op.static_sizes, op.static_strides)
    )
    if not len(offsets) == len(sizes) == len(strides) == len(shape_of(whole)):
        raise VerifyException(f"needs an offset, a size and a stride for each axis of {whole}")
    if kept_axes(sizes, shape_of(part)) is None:
        raise VerifyException(f"mismatched shapes: its sizes do not give {part}")
    for axis, (extent, offset, size, stride) in enumerate(zip(shape_of(whole), offsets, sizes, strides)):
        if DYNAMIC_INDEX not in (extent, offset, size, stride) and size != 0:
            ends = offset, offset + (size - 1) * stride
            if size < 0 or min(ends) < 0 or max(ends) >= extent:
                raise VerifyException(f"the slice runs from {ends[0]} to {ends[1]} on axis {axis} of {whole}")


def _check_regrouping(op: tensor.CollapseShapeOp | tensor.ExpandShapeOp) -> None:
    flat, grouped = op.src.type, op.result.type
    if isinstance(op, tensor.CollapseShapeOp):
        flat, grouped = grouped, flat
    else:
        written = op.static_output_shape.get_values()
        if (
            not may_be_equal(written, shape_of(grouped))
            or written.count(DYNAMIC_INDEX) != len(op.operands) - 1
        ):
            raise VerifyException(f"its output_shape does not give {grouped}")
    _same_elements(flat, grouped)
    shape = shape_of(grouped)
    groups = [[axis.value.data for axis in group] for group in op.reassociation]
    if groups and [axis for group in groups for axis in group] != list(range(len(shape))):
        raise VerifyException(f"its groups must list each axis of {grouped} once, in order")
    extents = [[shape[axis] for axis in group] for group in groups]
    products = [DYNAMIC_INDEX if DYNAMIC_INDEX in group else math.prod(group) for group in extents]
    if not may_be_equal(products, shape_of(flat)) or not (groups or set(shape) <= {1, DYNAMIC_INDEX}):
        raise VerifyException(f"mismatched shapes: its groups do not turn {grouped} into {flat}")


def _check_empty(op: tensor.EmptyOp) -> None:
    if len(op.operands) != (count := shape_of(op.tensor.type).count(DYNAMIC_INDEX)):
        raise VerifyException(
            f"has {len(op.operands)} sizes, but {op.tensor.type} needs {count}: one for each `?`"
        )


def _check_indices(op: tensor.ExtractOp | tensor.InsertOp) -> None:
    indexed = op.tensor.type if isinstance(op, tensor.ExtractOp) else op.dest.type
    if len(op.indices) != len(shape_of(indexed)):
        raise VerifyException(f"has {len(op.indices)} indices, but needs one for each axis of {indexed}")


def _check_from_elements(op: tensor.FromElementsOp) -> None:
    if DYNAMIC_INDEX in (shape := shape_of(op.result.type)) or math.prod(shape) != len(op.elements):
        raise VerifyException(f"{len(op.elements)} elements do not fill {op.result.type}")


def _check_cast(op: tensor.CastOp) -> None:
    if not isinstance(op.source.type, TensorType) or not isinstance(op.dest.type, TensorType):
        raise VerifyException(
            "tensors of unknown rank are not supported; give each a shape, with `?` extents"
        )
    _same_elements(op.source.type, op.dest.type)


def _check_float_width(op: arith.ExtFOp | arith.TruncFOp) -> None:
    source, target = op.input.type, op.result.type
    if isinstance(source, AnyFloat | IntegerType) and isinstance(target, AnyFloat | IntegerType):
        wider = isinstance(op, arith.ExtFOp)
        if source.bitwidth == target.bitwidth or (source.bitwidth < target.bitwidth) != wider:
            raise VerifyException(f"{target} is not {'wider' if wider else 'narrower'} than {source}")


def _check_comparison(op: arith.CmpiOp | arith.CmpfOp) -> None:
    floats = isinstance(op, arith.CmpfOp)
    predicates = arith.CMPF_COMPARISON_OPERATIONS if floats else arith.CMPI_COMPARISON_OPERATIONS
    if not 0 <= op.predicate.value.data < len(predicates):
        raise VerifyException(f"has no predicate number {op.predicate.value.data}")
    if op.lhs.type != op.rhs.type:
        raise VerifyException(f"cannot compare {op.lhs.type} with {op.rhs.type}")


def _check_if(op: scf.IfOp) -> None:
    for region in op.regions:
        end = region.block.last_op if region.blocks else None
        if (yielded := tuple(end.operand_types) if end else ()) != tuple(op.result_types):
            raise VerifyException(
                f"each branch must yield {listed(op.result_types)}, but one yields {listed(yielded)}"
            )


def _check_for(op: scf.ForOp) -> None:
    if tuple(op.iter_args.types) != tuple(op.result_types):
        raise VerifyException(
            f"carries {listed(op.iter_args.types)}, but its results are {listed(op.result_types)}"
        )


def _check_calls(module: ModuleOp) -> None:
    functions = [op for op in module.ops if isinstance(op, func.FuncOp)]
    callees = {
        function.sym_name.data: [op.callee.string_value() for op in walk(function) if type(op) is func.CallOp]
        for function in functions
    }
    try:
        TopologicalSorter(callees).prepare()
    except CycleError as error:
        cycle = " calls ".join(f"@{name}" for name in reversed(error.args[1]))
        raise VerifyException(f"{cycle}, but recursion is not supported; use scf.for") from None


def _check_stray(op: Operation) -> None:
    raise VerifyException("belongs at the end of an scf.forall")


CHECKS: dict[str, Callable[[Any], None]] = {
    "arith.cmpf": _check_comparison,
    "arith.cmpi": _check_comparison,
    "arith.extf": _check_float_width,
    "arith.truncf": _check_float_width,
    "builtin.module": _check_calls,
    "memref.subview": _check_slice,
    "scf.for": _check_for,
    "scf.if": _check_if,
    "tensor.cast": _check_cast,
    "tensor.collapse_shape": _check_regrouping,
    "tensor.empty": _check_empty,
    "tensor.expand_shape": _check_regrouping,
    "tensor.extract": _check_indices,
    "tensor.extract_slice": _check_slice,
    "tensor.from_elements": _check_from_elements,
    "tensor.insert": _check_indices,
    "tensor.insert_slice": _check_slice,
    InParallelOp.name: _check_stray,
    ParallelInsertSliceOp.name: _check_stray,
}
