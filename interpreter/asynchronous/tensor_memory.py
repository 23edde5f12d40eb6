"""Rules for tensor memory.

In a finished launch, buffers lie in the checker's tensor memory. In an unfinished one, each buffer has its
own array and accesses are not checked.
"""

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from ml_dtypes import float8_e4m3fn, float8_e5m2
from xdsl.ir import SSAValue

from ...dialects import tensor_memory as tm
from ...dialects import tile
from ...dialects.definition import number_or
from ...hardware import tcgen05
from ...hardware.architectures import WARPGROUP
from ...hardware.block_formats import ATOM_ROWS, ATOM_SHAPE
from .. import elements
from ..block_scales import dequantize
from ..checker import CheckedBlock, Event
from ..elements import numpy_dtype_of
from ..routine import Function, Rules, site_of
from ..tile.shared import SharedTileAccessor, slot_offset
from . import footprints
from .role import Role
from .synchronisation import barrier_address

_UNPLACED: WeakKeyDictionary[CheckedBlock, dict[tm.AllocOp, np.ndarray]] = WeakKeyDictionary()


class _TensorMemoryTile(NamedTuple):
    """One slot of a buffer, in one block."""

    type: tm.TensorType
    block: CheckedBlock
    data: np.ndarray
    column: int

    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        rows = self.type.shape[0]
        lanes, runs = np.array([tcgen05.place_of_row(row, rows) for row in range(rows)]).T[..., None]
        return lanes, self.column + runs * self.type.pitch + np.arange(self.type.cells)

    def read(self) -> np.ndarray:
        return self.data[self._cells()].view(numpy_dtype_of(self.type))

    def write(self, value: np.ndarray) -> None:
        self.data[self._cells()] = np.ascontiguousarray(value).view(np.uint32)

    def columns(self, unit: int, part: int = 0, parts: int = 1) -> range:
        """The columns of one unit of 64 rows, or of one of `parts` equal parts of it."""
        start, count = self.column + unit // 2 * self.type.pitch, self.type.cells // parts
        return range(start + part * count, start + (part + 1) * count)

    def write_atoms(self, tiles: list[np.ndarray]) -> None:
        """Write block scales, given a tile of scale atoms for each 128 rows. Padding columns become zeros."""
        atoms = np.stack(tiles).view(np.int32).reshape(len(tiles), -1, ATOM_SHAPE[0], tcgen05.ATOM_COLUMNS)
        lines = atoms.transpose(2, 1, 0, 3).reshape(ATOM_SHAPE[0], -1)
        self.write(np.pad(np.tile(lines, (WARPGROUP, 1)), [(0, 0), (0, self.type.cells - lines.shape[1])]))

    def read_atoms(self, tiles: int, atoms: int) -> list[np.ndarray]:
        lines = self.read()[: ATOM_SHAPE[0], : tiles * atoms * tcgen05.ATOM_COLUMNS]
        cells = lines.reshape(ATOM_SHAPE[0], atoms, tiles, -1).transpose(2, 1, 0, 3)
        return list(cells.copy().view(np.uint8).reshape(tiles, -1, ATOM_SHAPE[1]))

    def touch(self, role: Role, op: tm.TensorMemoryOp, event: Event, read: bool, write: bool) -> None:
        """Check an MMA's or a copy's access to the whole tile."""
        for unit in range(2 * self.type.shape[0] // tcgen05.LANES):
            lane_groups, columns = slice(unit % 2, None, 2), self.columns(unit)
            self.block.tensor_memory.access(
                role.leader, site_of(op), event, lane_groups, columns, read=read, write=write
            )


def _tile_in(
    block: CheckedBlock, op: tm.TensorMemoryOp, buffer: SSAValue, column: int, slot: int, checked: bool
) -> _TensorMemoryTile:
    type, alloc = tm.TensorType.of(buffer), tm.alloc_of(buffer)
    column += slot_offset(op, slot, number_or(alloc.slots, 1), type.columns)
    if checked:
        return _TensorMemoryTile(type, block, block.tensor_memory.data, column)
    if alloc not in (own := _UNPLACED.setdefault(block, {})):
        own[alloc] = np.zeros((tcgen05.LANES, alloc.columns), np.uint32)
    return _TensorMemoryTile(type, block, own[alloc], column)


def _reserve(op: tm.ReserveOp, checked: bool) -> Function:
    def reserve(role: Role, mailbox: int) -> None:
        memory, warp = role.block.tensor_memory, role.warps[op.warp.data]
        memory.reserve(warp, site_of(op), op.columns.data, 1 + bool(op.pair), mailbox)
        memory.relinquish()

    return reserve if checked else lambda *_: None


def _base(op: tm.BaseOp, checked: bool) -> Function:
    def base(role: Role, mailbox: int) -> np.int32:
        at = np.array([mailbox])
        words = [role.block.shared.read(x, at, tcgen05.CELL_BYTES, site_of(op)) for x in role.warps]
        return words[0].view(np.int32)[0, 0]

    return base if checked else lambda *_: np.int32(0)


def _free(op: tm.FreeOp, checked: bool) -> Function:
    def free(role: Role, base: int) -> None:
        role.block.tensor_memory.free(role.leader, site_of(op), int(base), op.columns.data, 1 + bool(op.pair))

    return free if checked else lambda *_: None


def _alloc(op: tm.AllocOp, checked: bool) -> Function:
    return lambda _, base: int(base or 0) + number_or(op.offset, 0) if checked else 0


def _order(op: tm.OrderOp | tm.CompleteOp, checked: bool) -> Function:
    def order(role: Role) -> None:
        for accessor in (role.block.tensor_memory.accessors[warp.index] for warp in role.warps):
            if isinstance(op, tm.OrderOp):
                accessor.fence(op.side.data)
            else:
                accessor.queues[op.kind.data].wait_all()

    return order if checked else lambda _: None


def _transfer(op: tm.TransferOp, checked: bool) -> Function:
    split, site = op.split, site_of(op)

    def transfer(role: Role, column: int, slot: int, *value: np.ndarray) -> Any:
        held = _tile_in(role.block, op, op.buffer, column, slot, checked)
        for number, warp in enumerate(role.warps if checked else ()):
            column_group, row_group = divmod(number // WARPGROUP, split.row_groups)
            for unit in range(row_group, split.slabs * split.row_groups, split.row_groups):
                lane_group = number % WARPGROUP * 2 + unit % 2
                columns = held.columns(unit, column_group, split.column_groups)
                role.block.tensor_memory.transfer(
                    warp, site, slice(lane_group, lane_group + 1), columns, bool(value)
                )
        return held.write(*value) if value else held.read()

    return transfer


def _reader(op: tm.TensorMemoryOp, value: SSAValue, checked: bool) -> Function:
    """A function that reads an operand of an MMA or a copy, as an array or a `_TensorMemoryTile`."""
    type, site = value.type, site_of(op)
    accessor = SharedTileAccessor(type) if isinstance(type, tile.SharedType) else None

    def read(role: Role, block: CheckedBlock, event: Event, at: int) -> np.ndarray | _TensorMemoryTile:
        if accessor is None:
            held = _tile_in(block, op, value, at, 0, checked)
            if checked:
                held.touch(role, op, event, read=True, write=False)
            return held
        if checked:
            offsets, width = footprints.of_whole_tile(type, 1, write=False)[0].footprint
            block.shared.note_read(role.leader, at + offsets, width, site, event)
        return accessor.read(block.shared.data, at)

    return read


def _copy(op: tm.CopyOp, checked: bool) -> Function:
    site, read = site_of(op), _reader(op, op.sources[0], checked)

    def copy(role: Role, column: int, sources: list[int]) -> None:
        event = role.leader.mma.issue()
        for block in role.block.pair(role.leader, site, 1 + bool(op.pair)):
            scales = _tile_in(block, op, op.buffer, column, 0, checked)
            if checked:
                scales.touch(role, op, event, read=False, write=True)
            scales.write_atoms([read(role, block, event, at) for at in sources])

    return copy


def _mma(op: tm.Tcgen05Op, checked: bool) -> Function:
    site, dtype = site_of(op), numpy_dtype_of(op.buffer.type)
    read_left, read_right, *read_scales = (_reader(op, x, checked) for x in (op.left, op.right, *op.scales))

    def scaled(side: int, codes: np.ndarray, scales: _TensorMemoryTile) -> np.ndarray:
        format = op.formats[side]
        atoms = scales.read_atoms(len(codes) // ATOM_ROWS, codes.shape[1] // format.atom_bytes)
        return dequantize(format, codes, atoms)

    def mma(
        role: Role,
        column: int,
        slot: int,
        left: int,
        right: int,
        adds: bool | None,
        scales: list[int],
        e5m2: list[bool],
    ) -> None:
        blocks, event = role.block.pair(role.leader, site, op.blocks), role.leader.mma.issue()
        columns = np.concatenate([read_right(role, block, event, right) for block in blocks], axis=1)
        for block in blocks:
            a, b = read_left(role, block, event, left), columns
            if isinstance(a, _TensorMemoryTile):
                a = a.read()
            elif scales:
                held = [read(role, block, event, at) for read, at in zip(read_scales, scales)]
                a, b = scaled(0, a, held[0]), scaled(1, b.T, held[1]).T
            elif e5m2:
                a, b = (x.view(float8_e5m2 if flag else float8_e4m3fn) for x, flag in zip((a, b), e5m2))
            elif a.dtype == np.float32:
                a, b = elements.as_tf32(a), elements.as_tf32(b)
            accumulators = _tile_in(block, op, op.buffer, column, slot, checked)
            total = elements.matmul(a, b, dtype)
            if checked:
                accumulators.touch(role, op, event, read=bool(adds), write=True)
            accumulators.write(total + accumulators.read() if adds else total)

    return mma


def _signal(op: tm.SignalOp, find_barrier: Function) -> Function:
    site = site_of(op)

    def signal(role: Role, row: int, slot: int) -> None:
        role.block.tensor_memory.use_group(role.leader, site, 1 + bool(op.pair))
        near = role.block.pair(role.leader, site, tcgen05.PAIR) if op.both else [role.block]
        for block in role.block.cluster.blocks if op.everywhere else near:
            barrier = find_barrier(block, role.leader, site, barrier_address(op, row, slot))
            barrier.arrive_after_mmas(role.leader, site)

    return signal


def tensor_memory_rules(find_barrier: Function, checked: bool) -> Rules:
    """`find_barrier` is a function like `CheckedBlock.mbarrier`. Only a finished launch is `checked`."""
    rules = Rules()
    for kind, rule in {
        tm.ReserveOp: _reserve,
        tm.BaseOp: _base,
        tm.FreeOp: _free,
        tm.AllocOp: _alloc,
        tm.OrderOp: _order,
        tm.CompleteOp: _order,
        tm.TransferOp: _transfer,
        tm.CopyOp: _copy,
        tm.Tcgen05Op: _mma,
    }.items():
        rules.of(kind)(partial(rule, checked=checked))
    rules.of(tm.SignalOp)(partial(_signal, find_barrier=find_barrier))
    return rules
