"""Rules for pointer arithmetic, and for the loads, stores and atomics that go through pointers."""

from collections.abc import Callable

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import tile
from ...dialects.builder import INDEX, Builder
from ...dialects.definition import require
from ...dialects.triton import memory, ops
from ...dialects.triton.types import element_of, is_pointer, shape_of
from ..analysis.flow import is_tile
from .conversion import Conversion, Pointer, Value, bitcast, converts, unsigned

_ATOMICS = {"fadd": "add", "umax": "max", "umin": "min", "exch": "exchange"}


@converts(memory.AddPtrOp)
def _add(conversion: Conversion, op: memory.AddPtrOp) -> Pointer:
    builder, pointer = conversion.builder, conversion.pointer(op.pointer)
    offset = builder.convert(conversion[op.offset], INDEX)
    if not is_tile(offset):
        return pointer._replace(start=builder.add(pointer.start, offset))
    return pointer._replace(offsets=builder.add(pointer.offsets, offset) if pointer.offsets else offset)


def _indices(builder: Builder, pointer: Pointer) -> SSAValue:
    return builder.add(pointer.offsets, pointer.start) if pointer.offsets else pointer.start


@converts(ops.BitcastOp)
def _bitcast(conversion: Conversion, op: ops.BitcastOp) -> Value:
    builder = conversion.builder
    if not is_pointer(op.source.type):
        return bitcast(builder, conversion[op.source], element_of(op.result.type))
    pointer = conversion.pointer(op.source)
    old, new = (tile.dtype_of(element_of(x.type).pointee).bytes for x in (op.source, op.result))
    if old >= new:
        offsets = pointer.offsets and builder.mul(pointer.offsets, old // new)
        return (
            pointer._replace(start=builder.mul(pointer.start, old // new), offsets=offsets)
            if old > new
            else pointer
        )
    whole = builder.apply("eq", builder.apply("rem", _indices(builder, pointer), new // old), 0)
    builder.insert(tile.AssertOp(whole, f"a pointer to elements of {new} bytes must be a multiple of {new}"))
    indices = builder.apply("div", _indices(builder, pointer), new // old)
    return (
        pointer._replace(start=builder.constant(0), offsets=indices)
        if pointer.offsets
        else pointer._replace(start=indices)
    )


@converts(ops.IntToPtrOp, ops.PtrToIntOp)
def _address(conversion: Conversion, op: Operation) -> None:
    raise VerifyException(
        "treats an address as a number, but here a pointer is a place in one of the kernel's tensors; "
        "pass the tensor, and add an offset to it"
    )


def _access(
    conversion: Conversion,
    pointers: SSAValue,
    mask: SSAValue | None,
    access: Callable[[SSAValue, list[SSAValue], SSAValue | None], Operation],
    element: Attribute | None = None,
) -> SSAValue | None:
    """Access each storage that the pointers may point into, where they do. Return what that reads."""
    builder, pointer, mask = conversion.builder, conversion.pointer(pointers), conversion.optional(mask)
    require(pointer.storages, "uses a pointer that has no value")
    indices, result = [_indices(builder, pointer)], None
    for storage in pointer.storages:
        here = builder.apply("eq", pointer.which, storage.number) if len(pointer.storages) > 1 else None
        wanted = builder.apply("and", mask, here) if mask and here else mask or here
        op = builder.insert(
            access(storage.view(element or element_of(pointers.type).pointee), indices, wanted)
        )
        for value in op.results:
            result = builder.apply("select", here, value, result) if result and here else value
    return result


@converts(memory.LoadOp)
def _load(conversion: Conversion, op: memory.LoadOp) -> SSAValue | None:
    shape, fill = shape_of(op.result.type), conversion.optional(op.other)
    return _access(
        conversion, op.pointer, op.mask, lambda view, at, mask: tile.GatherOp(view, at, shape, mask, fill)
    )


@converts(memory.StoreOp)
def _store(conversion: Conversion, op: memory.StoreOp) -> None:
    value = conversion.tile(op.value)
    _access(conversion, op.pointer, op.mask, lambda view, at, mask: tile.ScatterOp(value, view, at, mask))


def _order(conversion: Conversion, op: memory.Atomic) -> str | None:
    """Every atomic has the GPU's scope, which covers a block's. A later pass may relax the default order."""
    require(
        op.scope.data != "sys" or conversion.one_device,
        'has the scope "sys", but atomics order memory only within one GPU; use the scope "gpu"',
    )
    return None if op.order.data == "acq_rel" else op.order.data


@converts(memory.AtomicRmwOp)
def _atomic(conversion: Conversion, op: memory.AtomicRmwOp) -> SSAValue:
    builder, order, value = conversion.builder, _order(conversion, op), conversion.tile(op.value)
    function = _ATOMICS.get(op.function.data, op.function.data)
    if op.function.data in ("umax", "umin"):
        value = unsigned(builder, value)
    old = _access(
        conversion,
        op.pointer,
        op.mask,
        lambda view, at, mask: tile.AtomicOp(function, value, view, at, mask, order),
        tile.element_of(value.type),
    )
    assert old is not None
    return builder.convert(old, element_of(op.result.type))


@converts(memory.AtomicCasOp)
def _compare_and_swap(conversion: Conversion, op: memory.AtomicCasOp) -> SSAValue | None:
    order, expected, value = _order(conversion, op), conversion.tile(op.expected), conversion.tile(op.value)
    return _access(
        conversion,
        op.pointer,
        None,
        lambda view, at, mask: tile.AtomicCasOp(expected, value, view, at, mask, order),
    )


@converts(memory.AtomicLoadOp)
def _atomic_load(conversion: Conversion, op: memory.AtomicLoadOp) -> SSAValue | None:
    _order(conversion, op)
    shape = shape_of(op.result.type)
    return _access(
        conversion, op.pointer, op.mask, lambda view, at, mask: tile.AtomicLoadOp(view, at, shape, mask)
    )


@converts(memory.AtomicStoreOp)
def _atomic_store(conversion: Conversion, op: memory.AtomicStoreOp) -> None:
    order, value = _order(conversion, op), conversion.tile(op.value)
    _access(
        conversion,
        op.pointer,
        op.mask,
        lambda view, at, mask: tile.AtomicOp("exchange", value, view, at, mask, order),
    )
