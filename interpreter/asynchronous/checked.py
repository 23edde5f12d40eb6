"""Rules for a finished launch. Each tells the checker what every warp touches, and then moves the values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from ...dialects import async_copy, mma, tile
from .. import checker, views
from ..checker import Event, LaneOrder, Site, Warp, address_of, tma_load, tma_store
from ..routine import Function, Rules, failure
from ..tensor_map import CHUNK_BYTES, TensorMap
from ..tile import SharedPlan
from ..tile.shared import part_of
from ..tile.shared import write as write_shared
from . import footprints
from .boxes import boxes, ranks_of
from .footprints import Share
from .products import Products
from .role import Role, site_of
from .synchronisation import barrier_address, barrier_rules
from .tensor_memory import tensor_memory_rules
from .unfinished import UNFINISHED, stored

CHECKED = Rules(
    UNFINISHED,
    barrier_rules(checker.Block.init_mbarrier, checker.Block.mbarrier),
    tensor_memory_rules(checker.Block.mbarrier, checked=True),
)


class Box(NamedTuple):
    """The shared memory of one TMA copy."""

    warp: Warp
    site: Site
    chunks: np.ndarray
    tick: int = 0
    """A store's place in its warp's queue."""


class CheckedRole(Role):
    def __init__(self, plan: SharedPlan, blocks: int, warps: Sequence[Warp], single: bool = False) -> None:
        super().__init__(plan, blocks, warps, single)
        self.products = Products(self)
        self.stores: list[Box] = []
        """The TMA stores that may still be reading."""
        self._lane_order = LaneOrder(len(self.block.warps), plan.size)

    def gather(self, warps: Sequence[Warp]) -> None:
        for warp in warps:
            self._lane_order.gather(warp)

    def touch(self, block: checker.Block, address: int, shares: list[Share], site: Site, write: bool) -> None:
        """Check and record an ordinary access to the shared tile at `address` in `block`."""
        note = block.shared.note_write if write else block.shared.note_read
        for warp, (footprint, pieces, lanes) in zip(self.warps, shares):
            note(warp, address + footprint.offsets, footprint.width, site)
            if block is self.block and self.lanes > 1 and lanes.size:
                self._lane_order.access(warp, lanes, address + pieces.offsets, pieces.width, site, write)

    def touch_by_tma(self, box: Box, write: bool) -> None:
        """To the rest of its warp, a copy is an access by the one lane that starts it and waits for it."""
        if self.lanes > 1:
            lanes = np.zeros_like(box.chunks)
            self._lane_order.access(box.warp, lanes, box.chunks, CHUNK_BYTES, box.site, write)

    def storing(self, op: Operation, view: np.ndarray, index: tuple[np.ndarray, ...] | None = None) -> None:
        super().storing(op, view, index)
        if not isinstance(op, tile.AtomicOp):
            addresses = address_of(view) + views.byte_offsets(view, index)
            memory, site = self.block.cluster.launch.memory, site_of(op)
            # The bytes are written back as they are, for the checker to see which block writes them.
            memory.write(
                self.leader, addresses, memory.read(self.leader, addresses, view.itemsize, site), site
            )


def watching_registers(op: Operation) -> Function:
    """The rule for any op of a role that has products: it must leave their registers alone."""
    function = CHECKED(op)
    operands = [value for value in op.operands if isinstance(value.type, tile.RegType)]
    writes = any(isinstance(type, tile.RegType) for type in op.result_types)
    if isinstance(op, mma.WgmmaOp) or not (operands or writes):
        return function

    def watched(role: CheckedRole, *arguments: Any) -> Any:
        for operand in operands:
            role.products.read(op, operand)
        result = function(role, *arguments)
        if writes:
            result = result.view()  # Its own identity, even if the op changed nothing.
            role.products.wrote(result)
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


@CHECKED.of(tile.FetchOp, tile.FlushOp, tile.MatmulOp)
def _whole_tiles(op: tile.FetchOp | tile.FlushOp | tile.MatmulOp) -> Function:
    move, site, write = UNFINISHED(op), site_of(op), isinstance(op, tile.FetchOp)
    tiles = {x: x.type for x in op.operands if isinstance(x.type, tile.SharedType)}

    def access(role: CheckedRole, *arguments: Any) -> Any:
        for shared, type in tiles.items():
            shares = footprints.of_whole_tile(type, len(role.warps), write)
            role.touch(role.block, role[shared], shares, site, write)
        return move(role, *arguments)

    return access


@CHECKED.of(async_copy.FetchOp)
def _fetch(op: async_copy.FetchOp) -> Function:
    move, site, type = UNFINISHED(op), site_of(op), tile.SharedType.of(op.shared)

    def fetch(role: Role, view: np.ndarray, at: list[int], address: int) -> None:
        _require_aligned_pieces(op, view, at)
        for warp, share in zip(role.warps, footprints.of_whole_tile(type, len(role.warps), write=True)):
            offsets, width = share.footprint
            role.block.shared.note_write(warp, address + offsets, width, site, warp.cp_async.issue())
        move(role, view, at, address)

    return fetch


def _require_aligned_pieces(op: async_copy.FetchOp, view: np.ndarray, at: list[int]) -> None:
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
        tma_load(warp, site, map, coordinates, address, barrier, ranks_of(op, role), half)
        role.touch_by_tma(Box(warp, site, map.shared_chunks(address)), write=True)

    return load


@CHECKED.of(async_copy.StoreOp)
def _store(op: async_copy.StoreOp) -> Function:
    site = site_of(op)

    def store(role: CheckedRole, map: TensorMap, at: list[int], shared: int, origin: list[int]) -> None:
        for warp, coordinates, address in boxes(op, role, at, shared, origin):
            tma_store(warp, site, map, coordinates, address)
            role.stores.append(Box(warp, site, map.shared_chunks(address), warp.bulk.issued))
            role.touch_by_tma(role.stores[-1], write=False)

    return store


@CHECKED.of(async_copy.ClaimOp)
def _claim(op: async_copy.ClaimOp) -> Function:
    site = site_of(op)
    return lambda role, row, address, slot: checker.claim_cluster(
        role.leader, site, address, barrier_address(op, row, slot), everywhere=True
    )


@CHECKED.of(async_copy.ClaimedOp)
def _claimed(op: async_copy.ClaimedOp) -> Function:
    read, site = UNFINISHED(op), site_of(op)

    def claimed(role: CheckedRole, address: int) -> np.int32:
        for warp in role.warps:
            role.block.shared.note_read(warp, np.array([address]), async_copy.ANSWER.bytes, site)
        return read(role, address)

    return claimed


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
        role.products.issue(op, events[0], result)
        return result

    return wgmma


@CHECKED.of(mma.FenceOp)
def _fence(_: mma.FenceOp) -> Function:
    return lambda role: role.products.fence()


@CHECKED.of(mma.WaitOp)
def _wait_for_products(op: mma.WaitOp) -> Function:
    wait_for_groups = UNFINISHED(op)

    def wait(role: CheckedRole) -> None:
        wait_for_groups(role)
        role.products.retire()

    return wait
