"""Rules for the values of ops on shared tiles. The `async` level adds the race checks."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects import async_copy, tile
from ...dialects.definition import number_or
from ...dialects.levels import allows_tf32
from ...hardware.architectures import VECTOR_BYTES
from ...hardware.im2col import Im2col
from ...hardware.shared_layout import byte_offset, swizzle
from .. import elements
from ..block_scales import dequantize
from ..elements import Values, numpy_dtype_of
from ..routine import Function, Rules, failure, site_of
from ..tensor_map import Im2colMap
from .block import BlockFrame
from .memory import named, units_of, window_loader, window_storer

SHARED = Rules()
CACHED_TABLES = 64  # This is more than the number of shared tile types in a kernel.


@lru_cache(CACHED_TABLES)
def element_offsets(type: tile.SharedType) -> np.ndarray:
    """Each element's byte offset in its tile. The tile must be aligned to the swizzle's period."""
    points = np.indices(type.shape, sparse=True)
    offsets = byte_offset(points, type.shape, tile.dtype_of(type).bytes, type.swizzle_atom)
    return swizzle(offsets, type.swizzle_atom.width) if type.swizzle_atom else offsets


class SharedTileAccessor:
    """Reads and writes the shared tiles of one type."""

    def __init__(self, type: tile.SharedType) -> None:
        self._dtype, self._bytes = numpy_dtype_of(type), type.bytes
        self._positions = element_offsets(type) // self._dtype.itemsize

    def read(self, memory: np.ndarray, address: int, part: tuple[slice, ...] = ()) -> np.ndarray:
        return self._elements(memory, address).take(self._positions[part])

    def write(
        self, memory: np.ndarray, address: int, value: np.ndarray, part: tuple[slice, ...] = ()
    ) -> None:
        self._elements(memory, address)[self._positions[part]] = value

    def _elements(self, memory: np.ndarray, address: int) -> np.ndarray:
        return memory[address : address + self._bytes].view(self._dtype)


def part_of(op: tile.SharedAccessOp, at: Sequence[int], type: Attribute) -> tuple[slice, ...]:
    """The slices of the shared tile that `op` reads into, or writes from, a tile of `type`."""
    whole, shape = tile.shape_of(op.shared.type), op.extents(type)
    if not all(0 <= x <= limit - extent for x, extent, limit in zip(at, shape, whole)):
        start = [int(x) for x in at]
        raise failure(
            op, f"is out of bounds: {list(shape)} at {start} in a shared {list(whole)}; keep it inside"
        )
    return tuple(slice(int(x), int(x) + extent) for x, extent in zip(at, shape))


def slot_offset(op: Operation, slot: int, slots: int, size: int) -> int:
    if not 0 <= slot < slots:
        raise failure(op, f"is out of bounds: there is no slot {slot} among {slots}; wrap the index")
    return int(slot) * size


@SHARED.of(tile.AllocOp)
def _alloc(op: tile.AllocOp) -> Function:
    return lambda block: block.plan.offsets[op]


@SHARED.of(tile.SlotOp)
def _slot(op: tile.SlotOp) -> Function:
    assert isinstance(op.buffer.owner, tile.AllocOp)
    slots, size = number_or(op.buffer.owner.slots, 1), tile.SharedType.of(op.buffer).bytes
    offset = number_or(op.offset, 0)
    return lambda _, address, slot: address + slot_offset(op, slot, slots, size) + offset


@SHARED.of(tile.ReadOp)
def _read(op: tile.ReadOp) -> Function:
    accessor, shape = SharedTileAccessor(tile.SharedType.of(op.shared)), tile.shape_of(op.result.type)

    def read(block: BlockFrame, address: int, at: list[int], peer: int | None) -> Values:
        part = part_of(op, at, op.result.type)
        return accessor.read(block.shared_of(op, peer), address, part).reshape(shape)[()]

    return read


@SHARED.of(tile.WriteOp)
def write(op: tile.WriteOp | async_copy.SendOp) -> Function:
    accessor = SharedTileAccessor(tile.SharedType.of(op.shared))

    def run(block: BlockFrame, address: int, at: list[int], peer: int | None, value: np.ndarray) -> None:
        accessor.write(block.shared_of(op, peer), address, value, part_of(op, at, op.value.type))

    return run


def _indexed_loader(op: tile.CopyOp) -> Function:
    site, type = site_of(op), tile.SharedType.of(op.shared)

    def load(block: BlockFrame, view: np.ndarray, at: list[Values]) -> np.ndarray:
        view, index, mask = named(op, type.shape, view, at, at[0] >= 0)
        units, addresses = units_of(view, index), np.full(type.shape, -1)
        if block.memory.follows(view):
            block.read(op, site, units)
        addresses[mask] = units[0]
        vectors = np.moveaxis(addresses, type.minor, -1).reshape(-1, VECTOR_BYTES // view.itemsize)
        whole = vectors == vectors[:, :1] // VECTOR_BYTES * VECTOR_BYTES + np.arange(
            0, VECTOR_BYTES, view.itemsize
        )
        if not (whole.all(1) | (vectors < 0).all(1)).all():
            raise failure(op, "has indices that are not aligned vectors of its view; use tile.gather")
        result = np.zeros(type.shape, view.dtype)
        result[mask] = view[index]
        return result

    return load


def _pixel_loader(op: tile.CopyOp) -> Function:
    assert isinstance(op, tile.CopyToSharedOp) and op.im2col
    geometry = Im2col.of(op.im2col.data)
    box = *[1] * len(geometry.steps), *op.extents
    return lambda _, view, at: Im2colMap(view, box, 0, geometry).load(list(map(int, at))).view(view.dtype)


@SHARED.of(tile.CopyToSharedOp)
def copy_to_shared(op: tile.CopyOp) -> Function:
    accessor, shape = SharedTileAccessor(tile.SharedType.of(op.shared)), tile.shape_of(op.shared.type)
    load = (
        _pixel_loader if "im2col" in op.properties else _indexed_loader if op.is_indexed else window_loader
    )(op)
    finish = elements.rounded_to_tf32 if "tf32" in op.properties else np.asarray
    return lambda block, view, at, address: accessor.write(
        block.shared, address, finish(load(block, view, at)).reshape(shape)
    )


@SHARED.of(tile.CopyFromSharedOp)
def _copy_from_shared(op: tile.CopyFromSharedOp) -> Function:
    accessor, store = SharedTileAccessor(tile.SharedType.of(op.shared)), window_storer(op)
    return lambda block, view, at, address: store(block, view, at, accessor.read(block.shared, address))


def _reader(operand: SSAValue) -> Function:
    """A function that returns the elements of a register or shared tile."""
    if isinstance(operand.type, tile.SharedType):
        return SharedTileAccessor(operand.type).read
    return lambda _, value: value


@SHARED.of(tile.TakeOp)
def _take(op: tile.TakeOp) -> Function:
    read, axis = _reader(op.source), op.axis.data
    last = tile.shape_of(op.source.type)[axis] - 1
    return lambda block, source, indices: np.take_along_axis(
        read(block.shared, source), indices.clip(0, last), axis
    )


@SHARED.of(tile.CountOp)
def _count(op: tile.CountOp) -> Function:
    accessor = SharedTileAccessor(tile.SharedType.of(op.shared))

    def count(block: BlockFrame, values: np.ndarray, address: int) -> None:
        counts = accessor.read(block.shared, address)
        accessor.write(block.shared, address, counts + elements.histogram(values, len(counts)))

    return count


@SHARED.of(tile.DequantizeOp)
def _dequantize(op: tile.DequantizeOp) -> Function:
    readers, dtype = [_reader(x) for x in op.operands], numpy_dtype_of(op.result.type)

    def values(block: BlockFrame, codes: Values, scales: list[Values]) -> np.ndarray:
        first, *atoms = (read(block.shared, x) for read, x in zip(readers, (codes, *scales)))
        return dequantize(op.format, first, atoms).astype(dtype)

    return values


def matmul_function(
    left: SSAValue,
    right: SSAValue,
    result: SSAValue,
    tf32: bool = True,
    int4: bool = False,
    rounds: bool = False,
) -> Function:
    """The function for any op that multiplies two register or shared tiles, and may add an accumulator.

    With `tf32`, operands of f32 are read as the tensor cores read them. With `int4`, each byte holds two
    elements.
    """

    read_left, read_right, dtype = _reader(left), _reader(right), numpy_dtype_of(result.type)
    narrowed = elements.rounded_to_tf32 if rounds else elements.as_tf32

    def multiply(block: BlockFrame, a: Values, b: Values, accumulator: np.ndarray | None) -> np.ndarray:
        sides = read_left(block.shared, a), read_right(block.shared, b)
        if tf32 and sides[0].dtype == dtype == np.float32:
            sides = narrowed(sides[0]), narrowed(sides[1])
        if int4:
            sides = elements.as_int4(sides[0], 1), elements.as_int4(sides[1], 0)
        total = elements.matmul(*sides, dtype)
        if accumulator is not None:
            total += accumulator
        return total

    return multiply


@SHARED.of(tile.MatmulOp)
def _matmul(op: tile.MatmulOp) -> Function:
    return matmul_function(
        op.left, op.right, op.result, allows_tf32(op), op.int4 is not None, op.rounds is not None
    )
