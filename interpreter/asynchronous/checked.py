"""Rules for a finished launch. Each tells the checker what every warp touches, and then moves the values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from ...dialects import async_copy, mma, tile
from .. import checker, views
from ..checker import Warp, address_of, tma_load, tma_store
from ..routine import Function, Rules, failure
from ..tensor_map import TensorMap
from ..tile import SharedPlan
from ..tile.shared import part_of
from . import footprints
from .boxes import boxes, ranks_of
from .products import Products
from .role import Role, site_of
from .synchronisation import barrier_address, barrier_rules
from .unfinished import UNFINISHED, stored

CHECKED = Rules(UNFINISHED, barrier_rules(checker.Block.init_mbarrier, checker.Block.mbarrier))


class CheckedRole(Role):
    def __init__(self, plan: SharedPlan, blocks: int, warps: Sequence[Warp], single: bool = False) -> None:
        super().__init__(plan, blocks, warps, single)
        self.products = Products(self)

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
    held = tile.RegType.of(op.value if isinstance(op, tile.WriteOp) else op.result)

    def access(role: Role, address: int, at: list[int], peer: int | None, *value: np.ndarray) -> Any:
        shared = role.block_of(op, peer).shared
        note = shared.note_write if write else shared.note_read
        start = tuple(part.start for part in part_of(op, at, held))
        touched = footprints.of_access(type, start, held, len(role.warps), write)
        for warp, (offsets, width) in zip(role.warps, touched):
            note(warp, address + offsets, width, site)
        return move(role, address, at, peer, *value)

    return access


def _reading_whole_tiles(op: tile.FlushOp | tile.MatmulOp) -> Function:
    """For ops of which any warp may read any element."""
    move, site = UNFINISHED(op), site_of(op)
    tiles = {x: footprints.whole(x.type) for x in op.operands if isinstance(x.type, tile.SharedType)}

    def read(role: Role, *arguments: Any) -> Any:
        for shared, (offsets, width) in tiles.items():
            for warp in role.warps:
                role.block.shared.note_read(warp, role[shared] + offsets, width, site)
        return move(role, *arguments)

    return read


CHECKED.of(tile.FlushOp, tile.MatmulOp)(_reading_whole_tiles)


@CHECKED.of(tile.FetchOp, async_copy.FetchOp)
def _fetch(op: tile.FetchOp | async_copy.FetchOp) -> Function:
    move, site, type = UNFINISHED(op), site_of(op), tile.SharedType.of(op.shared)

    def fetch(role: Role, view: np.ndarray, at: list[int], address: int) -> None:
        if isinstance(op, async_copy.FetchOp):
            _require_aligned_pieces(op, view, at)
        for warp, (offsets, width) in zip(role.warps, footprints.of_fetch(type, len(role.warps))):
            event = warp.cp_async.issue() if isinstance(op, async_copy.FetchOp) else None
            role.block.shared.note_write(warp, address + offsets, width, site, event)
        move(role, view, at, address)

    return fetch


def _require_aligned_pieces(op: async_copy.FetchOp, view: np.ndarray, at: list[int]) -> None:
    unit, pieces = op.axes.data[tile.SharedType.of(op.shared).minor], op.pieces.data
    if view.size and (not views.array_fits(view, unit, pieces) or at[unit] * view.itemsize % pieces):
        raise failure(
            op,
            f"is misaligned: it moves pieces of {pieces} bytes from {[int(x) for x in at]} in a view "
            f"of shape {list(view.shape)} and strides {views.strides_of(view)}; use smaller pieces",
        )


@CHECKED.of(async_copy.LoadOp)
def _load(op: async_copy.LoadOp) -> Function:
    site = site_of(op)

    def load(
        role: Role, map: TensorMap, at: list[int], shared: int, origin: list[int], row: int, slot: int
    ) -> None:
        ((warp, coordinates, address),) = boxes(op, role, at, shared, origin)
        tma_load(warp, site, map, coordinates, address, barrier_address(op, row, slot), ranks_of(op, role))

    return load


@CHECKED.of(async_copy.StoreOp)
def _store(op: async_copy.StoreOp) -> Function:
    site = site_of(op)

    def store(role: Role, map: TensorMap, at: list[int], shared: int, origin: list[int]) -> None:
        for warp, coordinates, address in boxes(op, role, at, shared, origin):
            tma_store(warp, site, map, coordinates, address)

    return store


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
def _wait(op: mma.WaitOp) -> Function:
    wait_for_groups = UNFINISHED(op)

    def wait(role: CheckedRole) -> None:
        wait_for_groups(role)
        role.products.retire()

    return wait
