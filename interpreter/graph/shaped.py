"""The `tensor` and `memref` ops. Every index and every slice is checked against its bounds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects import memref, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, I64, DenseArrayBase, DenseIntOrFPElementsAttr, MemRefType
from xdsl.ir import Operation, SSAValue
from xdsl.traits import SymbolTable

from ...dialects.location import refuse
from ...dialects.upstream.checks import kept_axes
from ...dialects.upstream.extras import MemRefTransposeOp
from ...dialects.upstream.shapes import may_be_equal, shape_of
from ..views import strided
from .machine import Machine, failure, means
from .scalars import elements

Slicing = tensor.ExtractSliceOp | tensor.InsertSliceOp | memref.SubviewOp


def _merged(static: Sequence[Any], dynamic: Sequence[Any]) -> list[int]:
    """A list of numbers, each `?` replaced by the next of some values."""
    rest = iter(dynamic)
    return [int(next(rest) if number == DYNAMIC_INDEX else number) for number in static]


def _mixed(machine: Machine, static: DenseArrayBase[I64], dynamic: Sequence[SSAValue]) -> list[int]:
    return _merged(static.get_values(), [machine.values[value] for value in dynamic])


def _checked_shape(op: Operation, shape: Sequence[int]) -> Sequence[int]:
    """The shape, if it is one that the op's result may have."""
    if min(shape, default=0) < 0 or not may_be_equal(shape, shape_of(op.results[0].type)):
        raise failure(
            op, f"{op.name} gives the shape {tuple(shape)}, which does not fit {op.results[0].type}"
        )
    return shape


def _allocated_shape(op: Operation, sizes: Sequence[Any]) -> Sequence[int]:
    return _checked_shape(op, _merged(shape_of(op.results[0].type), sizes))


@means("tensor.empty")
def _empty(machine: Machine, op: Operation, *sizes: Any) -> Any:
    return np.broadcast_to(np.zeros((), machine.dtype(op)), _allocated_shape(op, sizes))


@means("memref.alloc", "memref.alloca")
def _allocate(machine: Machine, op: Operation, *sizes: Any) -> Any:
    return np.zeros(_allocated_shape(op, sizes), machine.dtype(op))


@means("memref.dealloc")
def _deallocate(machine: Machine, op: Operation, buffer: Any) -> list[Any]:
    return []


@means("memref.get_global")
def _get_global(machine: Machine, op: memref.GetGlobalOp) -> Any:
    found = SymbolTable.lookup_symbol(op, op.name_)
    value = found.initial_value if isinstance(found, memref.GlobalOp) and found.constant else None
    if not isinstance(value, DenseIntOrFPElementsAttr):
        raise refuse(op, f"{op.name}: only constant globals are supported; pass {op.name_} as an argument")
    return elements(value, machine.dtype(op))


@means("tensor.splat")
def _splat(machine: Machine, op: Operation, value: Any, *sizes: Any) -> Any:
    return np.broadcast_to(value, _allocated_shape(op, sizes))


@means("tensor.from_elements")
def _from_elements(machine: Machine, op: tensor.FromElementsOp, *values: Any) -> Any:
    return np.array(values, machine.dtype(op)).reshape(shape_of(op.result.type))


@means("tensor.cast", "memref.cast", "memref.assume_alignment")
def _cast(machine: Machine, op: Operation, array: Any) -> Any:
    _checked_shape(op, array.shape)
    return array


@means("tensor.dim", "memref.dim")
def _dim(machine: Machine, op: Operation, array: Any, axis: Any) -> Any:
    shape = np.array(array.shape, np.int64)
    return shape[checked_indices(machine, op, shape.shape, [axis])]


def checked_indices(
    machine: Machine, op: Operation, shape: Sequence[int], indices: Sequence[Any]
) -> tuple[Any, ...]:
    """Check indices against their bounds. Those out of range only in inactive iterations become zero."""
    safe = []
    for axis, (index, extent) in enumerate(zip(indices, shape, strict=True)):
        outside = (index < 0) | (index >= extent)
        if (faults := outside & machine.active).any():
            first = np.broadcast_to(index, faults.shape)[faults][0]
            raise failure(op, f"{op.name}: index {first} is out of range for axis {axis}, of extent {extent}")
        safe.append(np.where(outside, 0, index))
    return tuple(safe)


@means("tensor.extract", "memref.load")
def _extract(machine: Machine, op: Operation, array: Any, *indices: Any) -> Any:
    position = checked_indices(machine, op, array.shape, indices)
    return array[position] if array.size else np.zeros((), array.dtype)


@means("tensor.insert", "memref.store")
def _insert(machine: Machine, op: Operation, value: Any, array: Any, *indices: Any) -> list[Any]:
    target = writable(op, op.operands[1], array)
    target[checked_indices(machine, op, array.shape, indices)] = value
    return [target] * len(op.results)


def writable(op: Operation, destination: SSAValue, array: np.ndarray) -> np.ndarray:
    """Where `op` should write: into a memref itself, or into a copy of a tensor."""
    if not isinstance(destination.type, MemRefType):
        return np.array(array, order="C")
    if not array.flags.writeable:
        raise failure(op, f"{op.name} writes to a constant or read-only buffer")
    return array


@means("memref.copy")
def _copy(machine: Machine, op: memref.CopyOp, source: Any, target: Any) -> list[Any]:
    _assign(op, writable(op, op.destination, target), source)
    return []


@means("bufferization.to_tensor")
def _to_tensor(machine: Machine, op: Operation, source: Any) -> Any:
    return np.array(source)


@means("bufferization.materialize_in_destination")
def _materialize(machine: Machine, op: Operation, source: Any, target: Any) -> list[Any]:
    _assign(op, target := writable(op, op.operands[1], target), source)
    return [target] * len(op.results)


def _assign(op: Operation, target: np.ndarray, source: np.ndarray) -> None:
    if target.shape != source.shape:
        raise failure(op, f"{op.name}: mismatched shapes: {source.shape} does not fit {target.shape}")
    target[...] = source


def _slice(machine: Machine, op: Slicing, array: np.ndarray, part: SSAValue) -> np.ndarray:
    """A view of the slice that `op` names, without the unit axes that `part` leaves out."""
    offsets = _mixed(machine, op.static_offsets, op.offsets)
    sizes = _mixed(machine, op.static_sizes, op.sizes)
    strides = _mixed(machine, op.static_strides, op.strides)
    steps = []
    for axis, (extent, first, size, stride) in enumerate(zip(array.shape, offsets, sizes, strides)):
        last = first + (size - 1) * stride
        if size < 0 or (size and not (0 <= first < extent and 0 <= last < extent)):
            raise failure(
                op, f"{op.name}: {first} to {last} is out of range for axis {axis}, of extent {extent}"
            )
        steps.append(stride * array.strides[axis])
    start = array[(*(slice(first if size else 0, None) for first, size in zip(offsets, sizes)), ...)]
    kept = kept_axes(op.static_sizes.get_values(), shape_of(part.type)) or []
    return strided(start, 0, [sizes[axis] for axis in kept], [steps[axis] // start.itemsize for axis in kept])


@means("tensor.extract_slice", "memref.subview")
def _extract_slice(machine: Machine, op: Slicing, array: Any, *_: Any) -> Any:
    return _slice(machine, op, array, op.result)


@means("tensor.insert_slice")
def _insert_slice(machine: Machine, op: tensor.InsertSliceOp, part: Any, whole: Any, *_: Any) -> Any:
    result = writable(op, op.dest, whole)
    _assign(op, _slice(machine, op, result, op.source), part)
    return result


def _reshaped(op: Operation, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if math.prod(_checked_shape(op, shape)) != array.size:
        raise failure(op, f"{op.name}: mismatched shapes: {array.shape} and {tuple(shape)} differ in size")
    result = array.reshape(shape)
    if isinstance(op.results[0].type, MemRefType) and array.size and not np.may_share_memory(result, array):
        raise failure(op, f"{op.name}: the buffer's strides do not allow this shape; pass a contiguous array")
    return result


@means("tensor.reshape", "memref.reshape")
def _reshape(machine: Machine, op: Operation, array: Any, shape: Any) -> Any:
    return _reshaped(op, array, shape.tolist())


@means("tensor.collapse_shape", "memref.collapse_shape")
def _collapse(machine: Machine, op: tensor.CollapseShapeOp | memref.CollapseShapeOp, array: Any) -> Any:
    groups = [[array.shape[axis.value.data] for axis in group] for group in op.reassociation]
    return _reshaped(op, array, [math.prod(group) for group in groups])


@means("tensor.expand_shape", "memref.expand_shape")
def _expand(
    machine: Machine, op: tensor.ExpandShapeOp | memref.ExpandShapeOp, array: Any, *sizes: Any
) -> Any:
    return _reshaped(op, array, _merged(op.static_output_shape.get_values(), sizes))


@means("memref.transpose")
def _transpose(machine: Machine, op: MemRefTransposeOp, array: Any) -> Any:
    return array.transpose(op.order)


@means("memref.view")
def _view(machine: Machine, op: memref.ViewOp, array: Any, offset: Any, *sizes: Any) -> Any:
    shape, dtype = _allocated_shape(op, sizes), machine.dtype(op)
    end = offset + math.prod(shape) * dtype.itemsize
    if offset < 0 or end > array.size:
        raise failure(op, f"{op.name}: bytes {offset} to {end} are out of range for {array.size}")
    if not array.flags.c_contiguous:
        raise failure(op, f"{op.name}: the buffer's bytes are not adjacent; pass a contiguous array")
    return array[offset:end].view(dtype).reshape(shape)


@means("tensor.concat")
def _concat(machine: Machine, op: tensor.ConcatOp, *arrays: Any) -> Any:
    axis = op.dim.value.data
    if len({array.shape[:axis] + array.shape[axis + 1 :] for array in arrays}) > 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise failure(op, f"{op.name}: mismatched shapes: {shapes} may differ only on axis {axis}")
    return _cast(machine, op, np.concatenate(arrays, axis))


@means("tensor.pad")
def _pad(machine: Machine, op: tensor.PadOp, array: Any, *_: Any) -> Any:
    low, high = _mixed(machine, op.static_low, op.low), _mixed(machine, op.static_high, op.high)
    shape = _checked_shape(op, [sum(parts) for parts in zip(low, array.shape, high)])
    positions = np.indices(shape, sparse=True)
    # A negative padding crops.
    kept = [range(max(-a, 0), max(extent + min(b, 0), 0)) for a, extent, b in zip(low, array.shape, high)]
    inside = tuple(slice(part.start + a, part.start + a + len(part)) for part, a in zip(kept, low))
    outer, machine.active = machine.active, np.ones(shape, bool)
    machine.active[inside] = False
    (padding,) = machine.run(op.region.block, positions)
    machine.active = outer
    result = np.array(np.broadcast_to(padding, shape))
    result[inside] = array[tuple(slice(part.start, part.stop) for part in kept)]
    return result
