"""Rules for a finished launch. Each reports every warp's accesses to the checker, then moves the values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from ...dialects import async_copy, mma, tile
from .. import checker, views
from ..checker import READ, Event, LaneOrder, Site, Units, WarpClock, Warps, tma_load, tma_store
from ..routine import Function, Rules, failure, site_of
from ..tensor_map import CHUNK_BYTES, TensorMap
from ..tile import SharedPlan
from ..tile.shared import part_of
from ..tile.shared import write as write_shared
from . import footprints
from .boxes import boxes, ranks_of
from .footprints import Share
from .role import Role
from .synchronisation import barrier_address, barrier_rules
from .tensor_memory import tensor_memory_rules
from .unfinished import UNFINISHED, stored
from .wgmma_registers import WgmmaRegisters

CHECKED = Rules(
    UNFINISHED,
    barrier_rules(checker.CheckedBlock.init_mbarrier, checker.CheckedBlock.mbarrier),
    tensor_memory_rules(checker.CheckedBlock.mbarrier, checked=True),
)


class TmaBox(NamedTuple):
    """The shared memory of one TMA copy."""

    warp: WarpClock
    site: Site
    chunks: np.ndarray
    tick: int = 0
    """For a store, its position in its warp's queue."""


class CheckedRole(Role):
    def __init__(
        self,
        plan: SharedPlan,
        blocks: int,
        block: checker.CheckedBlock,
        warps: Sequence[WarpClock],
        single: bool = False,
    ) -> None:
        super().__init__(plan, blocks, block, warps, single)
        self.wgmma_registers = WgmmaRegisters(self)
        self.stores: list[TmaBox] = []
        """The TMA stores that may still be reading."""
        self._lane_order = LaneOrder(len(self.block.warps), block.shared)

    def gather(self, warps: Sequence[WarpClock]) -> None:
        for warp in warps:
            self._lane_order.gather(warp)

    def touch(
        self, block: checker.CheckedBlock, address: int, shares: list[Share], site: Site, write: bool
    ) -> None:
        """Check and record an ordinary access to the shared tile at `address` in `block`."""
        note = block.shared.note_write if write else block.shared.note_read
        for warp, (footprint, pieces, lanes) in zip(self.warps, shares):
            note(warp, address + footprint.offsets, footprint.width, site)
            if block is self.block and self.lanes > 1 and lanes.size:
                self._lane_order.access(warp, lanes, address + pieces.offsets, pieces.width, site, write)

    def touch_by_tma(self, box: TmaBox, write: bool) -> None:
        """Record a TMA copy for the check between lanes, as an access by the one lane that issues it."""
        if self.lanes > 1:
            lanes = np.zeros_like(box.chunks)
            self._lane_order.access(box.warp, lanes, box.chunks, CHUNK_BYTES, box.site, write)

    def actor(self, op: Operation) -> Warps:
        reads = isinstance(op, tile.LoadOp | tile.GatherOp)
        held = (op.tile if isinstance(op, tile.WindowOp) else (op.results or op.operands)[-1]).type
        acting = footprints.holders(held, len(self.warps), replicas=reads)
        return self.block.cluster.actor(*[self.warps[index] for index in acting], as_one=True)

    def read(self, op: Operation, site: Site, place: np.ndarray | Units) -> None:
        queues = [warp.cp_async for warp in self.warps] if isinstance(op, async_copy.CpAsyncOp) else []
        self.memory.note(self.actor(op), READ, site, place, [Event(x.timeline, x.issued) for x in queues])


def watching_registers(op: Operation) -> Function:
    """Wrap the rule of any op, to check that it does not use the registers of a wgmma in flight."""
    function = CHECKED(op)
    operands = [value for value in op.operands if isinstance(value.type, tile.RegType)]
    writes = any(isinstance(type, tile.RegType) for type in op.result_types)
    if isinstance(op, mma.WgmmaOp) or not (operands or writes):
        return function

    def watched(role: CheckedRole, *arguments: Any) -> Any:
        for operand in operands:
            role.wgmma_registers.read(op, operand)
        result = function(role, *arguments)
        if isinstance(op, tile.FoldWithOp):
            result = [x.view() for x in result]
            for x in result:
                role.wgmma_registers.wrote(x)
        elif writes:
            result = result.view()  # A new array object, even if the op changed nothing.
            role.wgmma_registers.wrote(result)
        return result

    return watched


@CHECKED.of(tile.ReadOp, tile.WriteOp)
def _access(op: tile.ReadOp | tile.WriteOp) -> Function:
    move, site, type = UNFINISHED(op), site_of(op), tile.SharedType.of(op.shared)
    write = isinstance(op, tile.WriteOp)
    held = (op.value if isinstance(op, tile.WriteOp) else op.result).type

    def access(role: CheckedRole, address: int, at: list[int], peer: int | None, *value: np.ndarray) -> Any:
        start = tuple(part.start for part in part_of(op, at, held))
        shares = footprints.of_access(type, start, held, len(role.warps), write)
        role.touch(role.block_of(op, peer), address, shares, site, write)
        return move(role, address, at, peer, *value)

    return access


@CHECKED.of(tile.CopyToSharedOp, tile.CopyFromSharedOp, tile.MatmulOp, tile.TakeOp)
def _whole_tiles(op: Operation) -> Function:
    move, site, write = UNFINISHED(op), site_of(op), isinstance(op, tile.CopyToSharedOp)
    tiles = {x: x.type for x in op.operands if isinstance(x.type, tile.SharedType)}

    def access(role: CheckedRole, *arguments: Any) -> Any:
        for shared, type in tiles.items():
            shares = footprints.of_whole_tile(type, len(role.warps), write)
            role.touch(role.block, role[shared], shares, site, write)
        return move(role, *arguments)

    return access


@CHECKED.of(tile.CountOp)
def _count(op: tile.CountOp) -> Function:
    """Any warp may update any bin."""
    move, site, type = UNFINISHED(op), site_of(op), tile.SharedType.of(op.shared)

    def count(role: CheckedRole, values: np.ndarray, address: int) -> None:
        for warp, share in zip(role.warps, footprints.of_whole_tile(type, len(role.warps), write=False)):
            role.block.shared.note_update(
                warp, address + share.footprint.offsets, share.footprint.width, site
            )
        move(role, values, address)

    return count


@CHECKED.of(async_copy.CpAsyncOp)
def _cp_async(op: async_copy.CpAsyncOp) -> Function:
    move, site, type = UNFINISHED(op), site_of(op), tile.SharedType.of(op.shared)

    def copy(role: Role, view: np.ndarray, at: list[int], address: int) -> None:
        if not op.is_indexed:
            _require_aligned_pieces(op, view, at)
        for warp, share in zip(role.warps, footprints.of_whole_tile(type, len(role.warps), write=True)):
            offsets, width = share.footprint
            role.block.shared.note_write(warp, address + offsets, width, site, warp.cp_async.issue())
        move(role, view, at, address)

    return copy


def _require_aligned_pieces(op: async_copy.CpAsyncOp, view: np.ndarray, at: list[int]) -> None:
    unit, pieces = op.axes.data[-1 if op.rows else tile.SharedType.of(op.shared).minor], op.pieces.data
    if view.size and (not views.array_fits(view, unit, pieces) or at[unit] * view.itemsize % pieces):
        raise failure(
            op,
            f"is misaligned: it moves pieces of {pieces} bytes from {[int(x) for x in at]} in a view "
            f"of shape {list(view.shape)} and strides {views.strides_of(view)}; use smaller pieces",
        )


@CHECKED.of(async_copy.SendOp)
def _send(op: async_copy.SendOp) -> Function:
    move, site = write_shared(op), site_of(op)
    type, held = tile.SharedType.of(op.shared), tile.RegType.of(op.value)

    def send(
        role: Role, address: int, at: list[int], peer: int, value: np.ndarray, row: int, slot: int
    ) -> None:
        block, start = role.block_of(op, peer), tuple(part.start for part in part_of(op, at, held))
        for warp, share in zip(role.warps, footprints.of_access(type, start, held, len(role.warps), True)):
            offsets, width = share.footprint
            if offsets.size:
                barrier = block.mbarrier(warp, site, barrier_address(op, row, slot))
                block.shared.note_write(warp, address + offsets, width, site, barrier.completion())
                barrier.complete_bytes(warp, site, offsets.size * width)
        move(role, address, at, peer, value)

    return send


@CHECKED.of(async_copy.LoadOp)
def _load(op: async_copy.LoadOp) -> Function:
    site = site_of(op)

    def load(
        role: CheckedRole, map: TensorMap, at: list[int], shared: int, origin: list[int], row: int, slot: int
    ) -> None:
        ((warp, coordinates, address),) = boxes(op, role, at, shared, origin)
        barrier, half = barrier_address(op, row, slot), 0 if op.pair else None
        tma_load(role.block, warp, site, map, coordinates, address, barrier, ranks_of(op, role), half)
        role.touch_by_tma(TmaBox(warp, site, map.shared_chunks(address)), write=True)

    return load


@CHECKED.of(async_copy.StoreOp)
def _store(op: async_copy.StoreOp) -> Function:
    site = site_of(op)

    def store(role: CheckedRole, map: TensorMap, at: list[int], shared: int, origin: list[int]) -> None:
        for warp, coordinates, address in boxes(op, role, at, shared, origin):
            tma_store(role.block, warp, site, map, coordinates, address, op.combine and op.combine.data)
            role.stores.append(TmaBox(warp, site, map.shared_chunks(address), warp.bulk.issued))
            role.touch_by_tma(role.stores[-1], write=False)

    return store


@CHECKED.of(async_copy.TryCancelOp)
def _try_cancel(op: async_copy.TryCancelOp) -> Function:
    site = site_of(op)
    return lambda role, row, address, slot: role.block.try_cancel_cluster(
        role.leader, site, address, barrier_address(op, row, slot), everywhere=True
    )


@CHECKED.of(async_copy.QueryCancelOp)
def _query_cancel(op: async_copy.QueryCancelOp) -> Function:
    read, site = UNFINISHED(op), site_of(op)

    def query_cancel(role: CheckedRole, address: int) -> np.int32:
        for warp in role.warps:
            role.block.shared.note_read(warp, np.array([address]), async_copy.ANSWER.bytes, site)
        return read(role, address)

    return query_cancel


@CHECKED.of(async_copy.WaitOp)
def _wait_for_copies(op: async_copy.WaitOp) -> Function:
    wait_for_groups = UNFINISHED(op)

    def wait(role: CheckedRole) -> None:
        wait_for_groups(role)
        earlier, role.stores = role.stores, []
        for box in earlier:
            if box.warp.knows(Event(box.warp.bulk.timeline, box.tick)):
                role.touch_by_tma(box, write=False)  # It may have been reading until now.
            else:
                role.stores.append(box)

    return wait


@CHECKED.of(mma.WgmmaOp)
def _wgmma(op: mma.WgmmaOp) -> Function:
    multiply, site = UNFINISHED(op), site_of(op)
    tiles = [
        (operand, footprints.of_operand(op.split, type, left))
        for operand, left in [(op.left, True), (op.right, False)]
        if isinstance(type := stored(operand).type, tile.SharedType)
    ]

    def wgmma(role: CheckedRole, *operands: Any) -> np.ndarray:
        events = [warp.mma.issue() for warp in role.warps]
        for operand, touched in tiles:
            for warp, event, (offsets, width) in zip(role.warps, events, touched):
                role.block.shared.note_read(warp, role[operand] + offsets, width, site, event)
        result = multiply(role, *operands)
        role.wgmma_registers.issue(op, events[0], result)
        return result

    return wgmma


@CHECKED.of(mma.FenceOp)
def _fence(_: mma.FenceOp) -> Function:
    return lambda role: role.wgmma_registers.fence()


@CHECKED.of(mma.WaitOp)
def _wait_for_mmas(op: mma.WaitOp) -> Function:
    wait_for_groups = UNFINISHED(op)

    def wait(role: CheckedRole) -> None:
        wait_for_groups(role)
        role.wgmma_registers.retire()

    return wait
