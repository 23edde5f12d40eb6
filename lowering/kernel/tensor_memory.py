"""Rules for Blackwell's tensor cores: one `tcgen05.mma` for each 128 (or 64) rows and 32 bytes of K.

A buffer of tensor memory is lowered to its address, `lane << 16 | column`.
"""

from collections.abc import Iterator
from itertools import product

from xdsl.ir import SSAValue

from ...dialects import tensor_memory as tm
from ...dialects import tile, warp
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...hardware import tcgen05, wgmma
from ...hardware.architectures import VECTOR_BYTES, WARPGROUP
from ...hardware.block_formats import ATOM_BLOCKS, ATOM_ROWS, ATOM_SHAPE
from ...hardware.shared_layout import byte_offset
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.elements import from_registers, to_registers
from ..numbers.integers import Int
from ..statements import Register
from .access import shared_address
from .barriers import barrier_address
from .clusters import cluster_mask, pair_mask
from .tensor_cores import ADDRESS_MASK
from .walk import KernelWalk, Rules

_MOST_REPEATS = 16  # The largest `.x` count of a load or store. It takes 64 consecutive registers.


def _group(op: tm.ReservationOp | tm.Tcgen05Op | tm.CopyOp | tm.SignalOp) -> str:
    return f"cta_group::{tcgen05.PAIR if op.pair else 1}"


def lower_reserve(walk: KernelWalk, op: tm.ReserveOp) -> None:
    def reserve() -> None:
        mailbox = shared_address(walk.tile_address(op.mailbox))
        walk.emit.do(f"tcgen05.alloc.{_group(op)}.sync.aligned.shared::cta.b32", *mailbox, op.columns.data)
        walk.emit.do(f"tcgen05.relinquish_alloc_permit.{_group(op)}.sync.aligned")

    walk.emit.branch(walk.threads.warp.compare("eq", op.warp.data), reserve)


def lower_base(walk: KernelWalk, op: tm.BaseOp) -> None:
    address = walk.emit("ld.shared.b32", *shared_address(walk.tile_address(op.mailbox)))
    walk.define(op.result, [Int.within(walk.emit, address, 0, tcgen05.COLUMNS - 1)])


def lower_free(walk: KernelWalk, op: tm.FreeOp) -> None:
    opcode, base = f"tcgen05.dealloc.{_group(op)}.sync.aligned.b32", walk.integer(op.base).word(32)
    walk.emit.branch(walk.threads.warp.compare("eq", 0), lambda: walk.emit.do(opcode, base, op.columns.data))


def lower_alloc(walk: KernelWalk, op: tm.AllocOp) -> None:
    if op.base is None or op.offset is None:
        raise refuse(op, f"{op.label.data!r} has no columns yet; run async-allocate-tensor-memory first")
    walk.values[op.result] = walk.integer(op.base) + op.offset.data


def _slot_address(walk: KernelWalk, op: tm.SlotAccess) -> Int:
    slot = walk.integer(op.slot).knowing(0, number_or(tm.alloc_of(op.buffer).slots, 1) - 1)
    return walk.place(op.buffer) + slot * tm.TensorType.of(op.buffer).columns


def _transfers(walk: KernelWalk, op: tm.TransferOp) -> Iterator[tuple[str, int, Word]]:
    """Each instruction's shape, register count and address, in the order of the layout's registers."""
    split, type = op.split, tm.TensorType.of(op.buffer)
    # Eight elements of a row take eight cells (two registers in each of four lanes), or four if 16-bit.
    cells = wgmma.COLUMN_STEP * tile.dtype_of(type).bytes // tcgen05.CELL_BYTES
    group, quarter = divide(walk.threads.warp, WARPGROUP)
    column_group, row_group = divide(group, split.row_groups)
    steps = split.columns // wgmma.COLUMN_STEP
    for slab in range(split.slabs):
        run, half = divide(row_group + slab * split.row_groups, 2)
        lane = quarter * tcgen05.QUARTER + half * tcgen05.LANE_GROUP
        start = _slot_address(walk, op) + lane * (1 << tcgen05.LANE_SHIFT)
        start += run * type.pitch + column_group * (steps * cells)
        done = 0
        while done < steps:
            repeats = min(1 << (steps - done).bit_length() - 1, _MOST_REPEATS)
            yield f"16x{32 * cells}b.x{repeats}", repeats * cells // 2, (start + done * cells).word(32)
            done += repeats


def lower_load(walk: KernelWalk, op: tm.LoadOp) -> None:
    registers: list[Register] = []
    for shape, count, address in _transfers(walk, op):
        registers += walk.emit.many(f"tcgen05.ld.sync.aligned.{shape}.b32", count, address)
    dtype = tile.dtype_of(op.result.type)
    walk.define(op.result, from_registers(walk.emit, registers, len(registers), dtype))


def lower_store(walk: KernelWalk, op: tm.StoreOp) -> None:
    value, first = walk.tile(op.value), 0
    for shape, count, address in _transfers(walk, op):
        last = first + count * tcgen05.CELL_BYTES // value.dtype.bytes
        registers = to_registers(walk.emit, [value[i] for i in range(first, last)], value.dtype)
        walk.emit.do(f"tcgen05.st.sync.aligned.{shape}.b32", address, *registers)
        first = last


def _descriptor(walk: KernelWalk, shared: SSAValue, point: tuple[int, int], k_axis: int) -> Register:
    """The matrix descriptor for the part of a shared tile that starts at `point`."""
    type, size = tile.SharedType.of(shared), tile.dtype_of(shared.type).bytes
    assert type.swizzle_atom is not None
    high, low = divmod(tcgen05.shared_descriptor(type.shape, size, type.swizzle_atom, k_axis), 1 << 32)
    chunks = byte_offset(point, type.shape, size, type.swizzle_atom) // VECTOR_BYTES
    start = ((walk.shared & ADDRESS_MASK) >> 4) + walk.place(shared) + (low + chunks)
    return walk.emit("mov.b64", start.word(32), high)


def lower_copy(walk: KernelWalk, op: tm.CopyOp) -> None:
    def issue() -> None:
        for atom, (number, source) in product(range(op.atoms), enumerate(op.sources)):
            target = walk.place(op.buffer) + tcgen05.scale_column(atom, number, len(op.sources))
            descriptor = _descriptor(walk, source, (atom * ATOM_SHAPE[0], 0), 1)
            walk.emit.do(f"tcgen05.cp.{_group(op)}.32x128b.warpx4", target.word(32), descriptor)

    walk.emit.branch(walk.threads.one(), issue)


def _issue_scaled(walk: KernelWalk, op: tm.Tcgen05Op) -> None:
    (left, right), (m, n) = op.formats, tm.TensorType.of(op.buffer).shape
    opcode = f"tcgen05.mma.{_group(op)}.kind::{left.kind}.block_scale.block{left.block}"
    accumulators, adds = _slot_address(walk, op).word(32), walk.predicate(op.adds) if op.adds else 0
    for k in range(0, tile.shape_of(op.left.type)[1], wgmma.K_BYTES):
        atom, first = divmod(k * left.per_byte // left.block, ATOM_BLOCKS)
        scales = (
            (walk.place(buffer) + tcgen05.scale_column(atom, 0, rows // ATOM_ROWS)).word(32)
            for buffer, rows in zip(op.scales, (m, n))
        )
        operands = _descriptor(walk, op.left, (0, k), 1), _descriptor(walk, op.right, (k, 0), 0)
        instruction = tcgen05.scaled_descriptor(left, right, m * op.blocks, n, first)
        walk.emit.do(opcode, accumulators, *operands, instruction, *scales, 1 if k else adds)


def _instruction(walk: KernelWalk, op: tm.Tcgen05Op, dtypes: tuple[str, str, str], m: int) -> Word:
    """The instruction descriptor. It takes the formats of 8-bit floats at run time, if the op does."""

    def descriptor(left: str, right: str) -> int:
        return tcgen05.instruction_descriptor((left, right, dtypes[2]), m, op.width, op.transposed)

    if not op.e5m2:
        return descriptor(*dtypes[:2])
    select, (left, right), formats = walk.emit.select, map(walk.predicate, op.e5m2), tcgen05.FP8_FORMATS[::-1]
    e5m2, e4m3 = (select(right, descriptor(x, formats[0]), descriptor(x, formats[1]), 32) for x in formats)
    return select(left, e5m2, e4m3, 32)


def lower_mma(walk: KernelWalk, op: tm.Tcgen05Op) -> None:
    walk.settle()
    if op.scales:
        walk.emit.branch(walk.threads.one(), lambda: _issue_scaled(walk, op))
        return
    accumulator_type, dtype = tm.TensorType.of(op.buffer), tile.dtype_of(op.right.type)
    (m, n), k_size = accumulator_type.shape, tile.shape_of(op.right.type)[0]
    height, step = tcgen05.instruction_rows(m), wgmma.K_BYTES // dtype.bytes
    dtypes = tile.dtype_of(op.left.type).name, dtype.name, tile.dtype_of(accumulator_type).name
    instruction = _instruction(walk, op, dtypes, height * op.blocks)
    opcode = f"tcgen05.mma.{_group(op)}.kind::{tcgen05.OPERANDS[dtype.name][0]}"
    adds = walk.predicate(op.adds) if op.adds else 0

    def at_row(address: Int, type: tm.TensorType, row: int, cell: int) -> Word:
        lane, run = tcgen05.place_of_row(row, m)
        return (address + ((lane << tcgen05.LANE_SHIFT) + run * type.pitch + cell)).word(32)

    def issue() -> None:
        for row in range(0, m, height):
            for column in range(0, n, op.width):
                accumulators = at_row(_slot_address(walk, op), accumulator_type, row, column)
                for k in range(0, k_size, step):
                    if isinstance(left := op.left.type, tm.TensorType):
                        a = at_row(walk.place(op.left), left, row, k * dtype.bytes // tcgen05.CELL_BYTES), 0
                    else:
                        a = (_descriptor(walk, op.left, (row, k), 1),)
                    b = _descriptor(walk, op.right, (k, column), 0)
                    walk.emit.do(opcode, accumulators, *a, b, instruction, 1 if k else adds)

    walk.emit.branch(walk.threads.one(), issue)


def lower_signal(walk: KernelWalk, op: tm.SignalOp) -> None:
    opcode = f"tcgen05.commit.{_group(op)}.mbarrier::arrive::one.shared::cluster"
    operands: list[Word] = [*shared_address(barrier_address(walk, op.barriers, op.slot))]
    if op.both or (op.everywhere and warp.launch_of(op).cluster_size > 1):
        opcode += ".multicast::cluster"
        operands.append((pair_mask if op.both else cluster_mask)(walk, op))
    walk.emit.branch(walk.threads.one(), lambda: walk.emit.do(f"{opcode}.b64", *operands))


def lower_complete(walk: KernelWalk, op: tm.CompleteOp) -> None:
    walk.emit.do(f"tcgen05.wait::{'ld' if op.kind.data == 'loads' else 'st'}.sync.aligned")


RULES: Rules = {
    tm.ReserveOp: lower_reserve,
    tm.BaseOp: lower_base,
    tm.FreeOp: lower_free,
    tm.AllocOp: lower_alloc,
    tm.LoadOp: lower_load,
    tm.StoreOp: lower_store,
    tm.Tcgen05Op: lower_mma,
    tm.CopyOp: lower_copy,
    tm.SignalOp: lower_signal,
    tm.CompleteOp: lower_complete,
    tm.OrderOp: lambda walk, op: walk.emit.do(f"tcgen05.fence::{op.side.data}_thread_sync"),
}
