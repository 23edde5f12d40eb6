"""Rules for a launch that the passes have not finished lowering.

Copies and MMAs complete at once, and races are not checked. Barriers and channels only keep counts, which is
enough to interleave the roles and to find a deadlock.
"""

from collections import Counter
from collections.abc import Generator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import async_copy, channel, mma
from .. import views
from ..checker import CheckedBlock, Site, Task, Wait, WarpClock
from ..routine import Function, Rules, failure, site_of
from ..tensor_map import CHUNK_BYTES, TensorMap
from ..tile import COMPUTE, GLOBAL, SHARED
from ..tile.memory import part_storer
from ..tile.shared import copy_to_shared, matmul_function, write
from .boxes import boxes, ranks_of
from .role import Role
from .synchronisation import SYNCHRONISATION, barrier_address, barrier_rules
from .tensor_memory import tensor_memory_rules


class CountingBarrier:
    """A stand-in for the checker's `MBarrier` that only counts. Arrivals may precede its initialisation."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._count = self._arrivals = self._bytes = self._phase = 0

    def initialise(self, count: int) -> None:
        if self._count:
            self._arrivals = self._bytes = self._phase = 0
        self._count = count
        self._settle()

    def arrive(self, warp: WarpClock, site: Site, count: int = 1, expect_bytes: int = 0) -> None:
        self._arrivals += count
        self.expect(warp, site, expect_bytes)

    arrive_after_cp_async = arrive_after_mmas = arrive

    def expect(self, warp: WarpClock, site: Site, size: int) -> None:
        self._bytes += size
        self._settle()

    def wait(self, warps: Sequence[WarpClock], site: Site, parity: int) -> Task:
        yield Wait(
            warps,
            site,
            lambda: self._phase % 2 != parity,
            lambda: (
                f"waits on parity {parity} of the mbarrier at {self._name}, whose phase {self._phase} has "
                f"{self._arrivals} of {self._count} arrivals and lacks {self._bytes} bytes"
            ),
            "check that barrier's arrival count, its expected bytes and the parity",
        )

    def _settle(self) -> None:
        if 0 < self._count <= self._arrivals and not self._bytes:
            self._arrivals -= self._count
            self._phase += 1


_BARRIERS: WeakKeyDictionary[CheckedBlock, dict[int, CountingBarrier]] = WeakKeyDictionary()


def _barrier(block: CheckedBlock, warp: WarpClock, site: Site, address: int) -> CountingBarrier:
    barriers = _BARRIERS.setdefault(block, {})
    if address not in barriers:
        barriers[address] = CountingBarrier(block.shared.name(address))
    return barriers[address]


def _initialise(block: CheckedBlock, warp: WarpClock, site: Site, address: int, count: int) -> None:
    _barrier(block, warp, site, address).initialise(count)


UNFINISHED = Rules(
    COMPUTE,
    GLOBAL,
    SHARED,
    SYNCHRONISATION,
    barrier_rules(_initialise, _barrier),
    tensor_memory_rules(_barrier, checked=False),
)
UNFINISHED.of(async_copy.CpAsyncOp)(copy_to_shared)


@UNFINISHED.of(async_copy.SendOp)
def _send(op: async_copy.SendOp) -> Function:
    move, site = write(op), site_of(op)

    def send(
        role: Role, address: int, at: list[int], peer: int, value: np.ndarray, row: int, slot: int
    ) -> None:
        move(role, address, at, peer, value)
        barrier = _barrier(role.block_of(op, peer), role.leader, site, barrier_address(op, row, slot))
        barrier.expect(role.leader, site, -value.nbytes)

    return send


@UNFINISHED.of(async_copy.LoadOp)
def _load(op: async_copy.LoadOp) -> Function:
    site = site_of(op)

    def load(
        role: Role, map: TensorMap, at: list[int], shared: int, origin: list[int], row: int, slot: int
    ) -> None:
        ((warp, coordinates, address),) = boxes(op, role, at, shared, origin)
        for rank in ranks_of(op, role):
            block = role.block_of(op, rank)
            chunks = block.shared.data.reshape(-1, CHUNK_BYTES)
            chunks[map.shared_chunks(address) // CHUNK_BYTES] = map.load(coordinates)
            owner = role.block_of(op, rank & ~1) if op.pair else block
            _barrier(owner, warp, site, barrier_address(op, row, slot)).expect(warp, site, -map.box_bytes)

    return load


@UNFINISHED.of(async_copy.StoreOp)
def _store(op: async_copy.StoreOp) -> Function:
    store_part = part_storer(op)

    def store(role: Role, map: TensorMap, at: list[int], shared: int, origin: list[int]) -> None:
        for _, coordinates, address in boxes(op, role, at, shared, origin):
            chunks = role.shared.reshape(-1, CHUNK_BYTES)[map.shared_chunks(address) // CHUNK_BYTES]
            starts, array = map.window(coordinates)
            if found := views.window(array, starts, range(array.ndim), map.box):
                part, inside = found
                store_part(role, part, chunks.view(part.dtype).reshape(map.box)[inside])

    return store


@UNFINISHED.of(async_copy.TryCancelOp)
def _try_cancel(op: async_copy.TryCancelOp) -> Function:
    site = site_of(op)

    def try_cancel(role: Role, row: int, address: int, slot: int) -> None:
        (response,) = role.block.cluster.unstarted.try_cancel(role.leader, site)
        for block in role.block.cluster.blocks:
            block.shared.data[address:][: len(response)] = response
            _barrier(block, role.leader, site, barrier_address(op, row, slot)).expect(
                role.leader, site, -len(response)
            )

    return try_cancel


@UNFINISHED.of(async_copy.QueryCancelOp)
def _query_cancel(_: async_copy.QueryCancelOp) -> Function:
    def query_cancel(role: Role, address: int) -> np.int32:
        response = role.shared[address:][: async_copy.ANSWER.bytes].tobytes()
        block = role.block.cluster.unstarted.query_cancel(role.block.number, response)
        return np.int32(-1 if block is None else block)

    return query_cancel


@UNFINISHED.of(mma.DescriptorOp)
def _descriptor(_: mma.DescriptorOp) -> Function:
    return lambda _, address: address


@UNFINISHED.of(mma.FenceOp)
def _fence(_: mma.FenceOp) -> Function:
    return lambda _: None


def stored(operand: SSAValue) -> SSAValue:
    """The shared tile behind a descriptor, or else the operand itself."""
    return operand.owner.shared if isinstance(operand.owner, mma.DescriptorOp) else operand


@UNFINISHED.of(mma.WgmmaOp, mma.SyncOp)
def _mma(op: mma.WgmmaOp | mma.SyncOp) -> Function:
    int4 = isinstance(op, mma.SyncOp) and op.int4 is not None
    return matmul_function(stored(op.left), stored(op.right), op.result, int4=int4)


class ChannelState:
    """A channel: how many slots each side has acquired and released."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.acquired: Counter[str] = Counter()
        self.released: Counter[str] = Counter()

    def available(self, side: str) -> bool:
        handed = self.released["producer"] if side == "consumer" else self.released["consumer"] + self.stages
        return self.acquired[side] < handed


@UNFINISHED.of(channel.CreateOp)
def _create(op: channel.CreateOp) -> Function:
    return lambda _, buffers: ChannelState(op.depth.data)


@UNFINISHED.of(channel.AcquireOp)
def _acquire(op: channel.AcquireOp) -> Function:
    site, side = site_of(op), op.side.data

    def acquire(role: Role, ring: ChannelState) -> Generator[Wait, None, np.int32]:
        slot = ring.acquired[side] % ring.stages
        yield Wait(
            role.warps,
            site,
            lambda: ring.available(side),
            lambda: f"waits as the {side} for slot {slot} of the channel {op.creation.label.data}",
            "release each slot that is acquired, and hold fewer at once than the channel's depth",
        )
        ring.acquired[side] += 1
        return np.int32(slot)

    return acquire


@UNFINISHED.of(channel.ReleaseOp)
def _release(op: channel.ReleaseOp) -> Function:
    side = op.side.data

    def release(_: Role, ring: ChannelState, slot: int) -> None:
        if ring.released[side] == ring.acquired[side] or slot != ring.released[side] % ring.stages:
            raise failure(op, f"hands back slot {slot}, which is not the oldest that the {side} holds")
        ring.released[side] += 1

    return release
