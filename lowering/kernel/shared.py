"""Rules for shared tiles: their addresses, and moving them to and from registers.

A 16-bit tile in an MMA fragment layout moves through `ldmatrix` and `stmatrix`, transposed if necessary.
`ldmatrix` also reads 8-bit and 32-bit fragments, but cannot transpose them. Any other tile moves in vectors
along the shared tile's minor axis.
"""

from collections.abc import Iterator, Sequence
from math import prod

from xdsl.ir import SSAValue

from ...dialects import mbarrier, tile
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...hardware.architectures import LANES, VECTOR_BYTES
from ...hardware.dtypes import DTYPES, DType
from ...hardware.layout import Digit, Layout
from ...hardware.mma_dtypes import is_transposable
from ...hardware.shared_layout import swizzle
from ...hardware.wgmma import REGISTER_BYTES
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.elements import as_int, pack, unpack
from ..numbers.integers import U32, Int
from .access import Address, load_words, shared_address, store
from .threads import ThreadElements
from .walk import SHARED_ADDRESSES, KernelWalk, Rules

_MATRIX = 8  # `ldmatrix` moves matrices of 8 x 8 elements, each row from the address that one lane gives.


def lower_alloc(walk: KernelWalk, op: tile.AllocOp | mbarrier.AllocOp) -> None:
    if op.offset is None:
        raise refuse(op, f"{op.label.data!r} has no place in shared memory; run async-allocate-shared first")
    if isinstance(op, tile.AllocOp) and op.managed:
        raise refuse(op, f"accesses to {op.label.data!r} are not ordered yet; run async-insert-fences first")
    walk.values[op.result] = walk.number(
        op.offset.data // (VECTOR_BYTES if isinstance(op, tile.AllocOp) else 1)
    )


def lower_slot(walk: KernelWalk, op: tile.SlotOp) -> None:
    alloc = op.buffer.owner
    assert isinstance(alloc, tile.AllocOp)
    index = walk.integer(op.index).knowing(0, number_or(alloc.slots, 1) - 1)
    chunks = tile.SharedType.of(op.buffer).bytes // VECTOR_BYTES
    walk.values[op.result] = walk.place(op.buffer) + index * chunks + number_or(op.offset, 0) // VECTOR_BYTES


def element_offset(type: tile.SharedType, point: Sequence[Int], *, swizzled: bool = True) -> Int:
    """An element's byte offset in its tile. The tile must be aligned to the swizzle's period."""
    size = tile.dtype_of(type).bytes
    if type.swizzle_atom is None:
        terms = (x * (size * prod(type.shape[axis + 1 :])) for axis, x in enumerate(point))
        return sum(terms, point[0].like(0))
    width, minor = type.swizzle_atom
    atom, column = divide(point[minor] * size, width)
    row = point[1 - minor] * width
    start = atom * (width * type.shape[1 - minor])
    if not swizzled:
        return start + row + column
    # If the column's constant shares no bits with its register, XOR it in last. Each further column then
    # costs one instruction.
    apart = column.low >= 0 and column.offset > 0 and column.high < column.offset & -column.offset
    last = column.offset if apart else 0
    return start + (swizzle(row, width) ^ column.shifted(-last) ^ last)


def _moved_as(value: SSAValue) -> DType:
    """The dtype in which to move a value. Bytes that only pass between shared tiles stay packed, like fp8."""
    dtype = tile.dtype_of(value.type)
    passing = isinstance(value.owner, tile.ReadOp) and all(
        isinstance(use.operation, tile.WriteOp) for use in value.uses
    )
    return DTYPES["f8E5M2"] if passing and dtype.bytes == 1 else dtype


class SharedTileAccess:
    """One access between registers and a shared tile."""

    def __init__(self, walk: KernelWalk, op: tile.SharedAccessOp, value: SSAValue) -> None:
        self.walk, self.type = walk, tile.SharedType.of(op.shared)
        self.holding, self.dtype = walk.holding(value), _moved_as(value)
        self.at = [walk.integer(x).knowing(0, extent - 1) for x, extent in zip(op.at, self.type.shape)]
        self.base, self.space = walk.tile_address(op.shared), "shared"
        if op.peer:
            self.base, self.space = peer_address(self.base, walk.integer(op.peer)), "shared::cluster"
        minor, size = self.type.minor, self.dtype.bytes
        row_bytes = self.type.shape[minor] * size if self.type.rank > 1 else VECTOR_BYTES
        self.vector_bytes = min(VECTOR_BYTES, self.at[minor].alignment * size, row_bytes & -row_bytes)

    def _address(self, origin: Sequence[Int], point: Sequence[int]) -> Address:
        """A scalar has no `origin` and no `point`."""
        coordinates = [(at + start).shifted(x) for at, start, x in zip(self.at, origin, point)]
        return shared_address(self.base + element_offset(self.type, coordinates or self.at))

    def vectors(self) -> Iterator[tuple[list[int], Address, Word]]:
        """Each vector's elements, its address, and a predicate that is false for padding."""
        holding = self.holding
        for indices in holding.vectors(self.type.minor, self.vector_bytes // self.dtype.bytes):
            yield indices, self._address(holding.origin, holding.points[indices[0]]), holding.real(indices[0])

    def fragment_axis(self) -> int | None:
        """The axis along which each register's elements lie, or None if `ldmatrix` and `stmatrix` do not
        apply.
        """
        layout, minor = self.holding.layout, self.type.minor
        run = REGISTER_BYTES // self.dtype.bytes
        if not run or (self.vector_bytes, self.space) != (VECTOR_BYTES, "shared") or self.holding.padded:
            return None
        if (
            len(layout.lane) != 2
            or None in (axes := [digit.axis for digit in layout.lane])
            or minor not in axes
        ):
            return None
        fragment = (Digit(4, axes[0], run), Digit(_MATRIX, axes[1], 1))
        readable = axes[0] == minor or is_transposable(self.dtype)
        return axes[0] if layout.lane == fragment and axes[0] != axes[1] and readable else None

    def matrices(self, axis: int) -> Iterator[tuple[str, list[list[int]], Address]]:
        """Each instruction's modifiers, the elements of each register, and this lane's address."""
        holding, minor = self.holding, self.type.minor
        across = next(digit.axis for digit in holding.layout.lane if digit.axis != minor)
        matrix, row = divide(holding.threads.lane, _MATRIX)
        warps = holding.threads.origin(Layout([], [Digit(LANES)], holding.layout.warp), self.type.rank)
        pairs = holding.vectors(axis, REGISTER_BYTES // self.dtype.bytes)
        while pairs:
            steps = _steps(holding, pairs)
            group, pairs = pairs[: 1 << len(steps)], pairs[1 << len(steps) :]
            origin = [start + row * (i == across) for i, start in enumerate(warps)]
            for bit, step in enumerate(steps):
                origin = [start + (matrix >> bit & 1) * x for start, x in zip(origin, step)]
            modifiers = f"sync.aligned.m8n8.x{len(group)}{'' if axis == minor else '.trans'}.shared.b16"
            yield modifiers, group, self._address(origin, holding.points[group[0][0]])


def _steps(holding: ThreadElements, pairs: Sequence[list[int]]) -> list[list[int]]:
    """Group the next 4, 2 or 1 matrices. For each bit of a matrix's index, return the offset that it adds."""
    first, *others = (holding.points[pair[0]] for pair in pairs[:4])
    steps = [[x - start for x, start in zip(point, first)] for point in others]
    if len(steps) == 3 and steps[2] == [a + b for a, b in zip(*steps[:2])]:
        return steps[:2]
    return steps[:1]


def peer_address(address: Int, peer: Int) -> Int:
    """The same shared address in another block of the cluster."""
    mapped = address.emit("mapa.shared::cluster.u32", address.bare(32), peer.word(32))
    return Int.within(address.emit, mapped, 0, SHARED_ADDRESSES).shifted(address.offset)


def lower_read(walk: KernelWalk, op: tile.ReadOp) -> None:
    emit, access = walk.emit, SharedTileAccess(walk, op, op.result)
    loaded: dict[int, tuple[Sequence[Word], int]] = {}
    if (axis := access.fragment_axis()) is not None:
        for modifiers, pairs, address in access.matrices(axis):
            words = emit.many(f"ldmatrix.{modifiers}", len(pairs), *address)
            loaded |= {
                index: ([word], half) for word, pair in zip(words, pairs) for half, index in enumerate(pair)
            }
    else:
        for indices, address, real in access.vectors():
            words = load_words(emit, access.space, address, real, len(indices) * access.dtype.bytes)
            loaded |= {index: (words, position) for position, index in enumerate(indices)}
    walk.defer(op.result, lambda index: unpack(emit, *loaded[index], access.dtype))


def lower_write(walk: KernelWalk, op: tile.WriteOp) -> None:
    emit, access, value = walk.emit, SharedTileAccess(walk, op, op.value), walk.tile(op.value)
    owned = access.holding.owned()
    if (
        "stmatrix" in emit.features
        and access.dtype.bytes == 2
        and (axis := access.fragment_axis()) is not None
    ):
        for modifiers, pairs, address in access.matrices(axis):
            words = pack(emit, [value[index] for pair in pairs for index in pair], access.dtype)
            emit.do(f"stmatrix.{modifiers}", *address, *words, guard=owned)
    else:
        for indices, address, real in access.vectors():
            store(
                emit,
                access.space,
                address,
                emit.both(owned, real),
                [value[i] for i in indices],
                access.dtype,
            )


def lower_take(walk: KernelWalk, op: tile.TakeOp) -> None:
    if not isinstance(type := op.source.type, tile.SharedType):
        raise refuse(op, "tile.take reads registers of other threads; run tile-stage-exchanges first")
    holding, indices, axis = walk.holding(op.result), walk.tile(op.indices), op.axis.data
    base, dtype, elements = walk.tile_address(op.source), tile.dtype_of(type), []
    for index, point in enumerate(holding.points):
        at = [start.shifted(x) for start, x in zip(holding.origin, point)]
        at[axis] = as_int(indices[index]).extreme("max", 0).extreme("min", type.shape[axis] - 1)
        address = shared_address(base + element_offset(type, at))
        words = load_words(walk.emit, "shared", address, holding.real(index), dtype.bytes)
        elements.append(unpack(walk.emit, words, 0, dtype))
    walk.define(op.result, elements)


def lower_count(walk: KernelWalk, op: tile.CountOp) -> None:
    emit, holding, type = walk.emit, walk.holding(op.values), tile.SharedType.of(op.shared)
    base, (bins,) = walk.tile_address(op.shared), type.shape
    for index, value in enumerate(map(as_int, walk.tile(op.values).elements())):
        counted = emit.both(holding.owned(), holding.real(index), value.cast(U32).compare("lt", bins))
        address = shared_address(base + element_offset(type, [value.knowing(0, bins - 1)]))
        emit.do("red.shared.add.u32", *address, 1, guard=counted)


RULES: Rules = {
    tile.AllocOp: lower_alloc,
    mbarrier.AllocOp: lower_alloc,
    tile.SlotOp: lower_slot,
    tile.ReadOp: lower_read,
    tile.WriteOp: lower_write,
    tile.TakeOp: lower_take,
    tile.CountOp: lower_count,
}
