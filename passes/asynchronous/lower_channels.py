"""Lower each channel to two arrays of mbarriers, and its copies to the fastest instructions that apply.

A copy uses the Tensor Memory Accelerator (TMA) if it can, or else `cp.async`, or else plain loads and stores.

The producer waits on `empty` and signals `full`, and the consumer does the reverse. Each side keeps a cursor,
which is a stage and a parity. The cursor is carried through every loop and branch around that side's
acquires, so the ring buffer continues from one work tile to the next, whatever the trip counts are. The
producer starts at parity 1, for which a wait on a new barrier returns at once. The arrival counts and byte
counts follow from the roles and the copies.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, channel, host, mbarrier, mma, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.location import refuse
from ...dialects.schedule import CopySchedule, LaunchSchedule
from ...hardware.architectures import LANES
from ...hardware.tcgen05 import PAIR
from ..analysis.flow import CONTROL, control_dependences, ops_of, result_of
from ..analysis.memory import accesses_of, piece_bytes
from ..rewriting import LaunchPass, add_carried_values, all_of, erase, guard, remove_dead_code, replace
from .boxes import load_boxes, multicast_share, same_across_cluster
from .pairs import leader, leads, pair_up
from .rings import goes_by_tma
from .streams import is_streamed, meets_a_vector

Cursor = Sequence[SSAValue]

# When every block streams, this much in flight for each keeps the memory busy. More would only wait in the
# multiprocessor's queue, where it holds up the block's signals by microseconds.
STREAMING_BYTES = 3 * 2**14


def _roles_of(creation: channel.CreateOp, handovers: list[channel.HandoverOp]) -> dict[str, warp.RoleOp]:
    """The role on each side of a channel."""
    roles: dict[str, warp.RoleOp] = {}
    for op in handovers:
        role, side = warp.role_of(op), op.side.data
        if not isinstance(role, warp.RoleOp) or roles.setdefault(side, role) is not role:
            raise refuse(op, f"a channel's {side} must be one role; move its acquires and releases into one")
    if len(set(roles.values())) < 2:
        raise refuse(creation, "a channel needs a producer and a consumer, in different roles")
    return roles


class _RingBuffer:
    """One channel, with the role on each side and the way in which each of its tiles is copied."""

    def __init__(self, creation: channel.CreateOp, launch: host.LaunchOp) -> None:
        self.op, self.launch = creation, launch
        handovers = [op for op in all_of(channel.HandoverOp, launch) if op.channel is creation.result]
        self.roles = _roles_of(creation, handovers)
        accesses = [op for buffer in self.op.buffers for op in accesses_of(buffer) if op is not self.op]
        self._classify_writers(accesses)
        self._classify_readers(accesses)
        self.multicast = self._multicast_copies(handovers)
        unshared = [] if self.pair else [op for op in self.by_tma if op not in self.multicast]
        self.streams = list(filter(is_streamed, unshared))
        self.throttled = Counter[SSAValue]()
        """The bytes of each stage whose loads start only once those of an earlier one have ended."""
        for copy in filter(meets_a_vector, self.streams if self.single else ()):
            if slot := result_of(copy.shared, tile.SlotOp):
                self.throttled[slot.index] += tile.SharedType.of(copy.shared).bytes

    def _classify_writers(self, accesses: list[Operation]) -> None:
        copies = [op for op in accesses if isinstance(op, tile.CopyToSharedOp)]
        self.by_tma = [op for op in copies if goes_by_tma(op)]
        self.by_cp_async = [op for op in copies if op not in self.by_tma and piece_bytes(op)]
        writers = [op for op in accesses if isinstance(op, tile.CopyToSharedOp | tile.WriteOp)]
        self.by_threads = [op for op in writers if op not in self.by_tma and op not in self.by_cp_async]

    def _classify_readers(self, accesses: list[Operation]) -> None:
        asynchronous = mma.WgmmaOp | tm.Tcgen05Op | tm.CopyOp | async_copy.StoreOp
        self.feeds_async_proxy = any(isinstance(op, asynchronous) for op in accesses)
        self.feeds_threads = any(isinstance(op, tile.ReadOp) for op in accesses)
        matmuls = [op for op in accesses if isinstance(op, tm.Tcgen05Op | tm.CopyOp)]
        self.pair = any(op.pair for op in matmuls)
        self.group = PAIR if self.pair else 1
        # A role that only issues MMAs does not wait for them. Their completion releases the stage instead.
        self.signals = {
            side for side, role in self.roles.items() if role.single and any(map(role.is_ancestor, matmuls))
        }

    def _multicast_copies(self, handovers: list[channel.HandoverOp]) -> list[tile.CopyToSharedOp]:
        """The TMA copies of tiles that several blocks of the cluster need, and can divide among them."""
        cluster = self.launch.cluster_size
        if cluster <= self.group or (self.launch.fallback and not self.pair):
            return []
        flow = [x for op in handovers for x in control_dependences(op, self.launch)]
        return [
            op
            for op in self.by_tma
            if not op.im2col
            and multicast_share(tile.SharedType.of(op.shared), cluster // self.group)
            and (CopySchedule.paired.is_set(op) or same_across_cluster([*flow, op.view, *op.at], cluster))
        ]

    @property
    def single(self) -> bool:
        return self.roles["producer"].single is not None

    @property
    def warps_arrive(self) -> bool:
        """Every thread that waits on `empty` must also arrive on `full`, or it could miss a whole phase."""
        return not self.single and (bool(self.by_threads) or not self.by_cp_async)

    def releasing_blocks(self, cluster: int) -> int:
        return cluster // self.group if self.multicast else 1

    def set_up(self, builder: Builder) -> None:
        label, stages = self.op.label.data, self.op.depth.data
        producers, consumer = self.roles["producer"].warps.data, self.roles["consumer"]
        consumers = 1 if consumer.single else consumer.warps.data
        filled = self.single + producers * (self.warps_arrive + LANES * bool(self.by_cp_async))
        self.full = builder.value(mbarrier.AllocOp(f"{label}_full", stages), "full")
        self.empty = builder.value(mbarrier.AllocOp(f"{label}_empty", stages), "empty")
        builder.insert(mbarrier.InitOp(self.full, filled))
        sizes = self.launch.cluster_size, self.launch.least_cluster_size
        builder.insert(mbarrier.InitOp(self.empty, *(consumers * self.releasing_blocks(x) for x in sizes)))

    def acquire(self, builder: Builder, side: str, cursor: Cursor) -> Cursor:
        """Wait for the stage at the cursor, and return the next cursor."""
        (slot, parity), stages = cursor, self.op.depth.data
        builder.insert(mbarrier.WaitOp(self.empty if side == "producer" else self.full, slot, parity))
        if side in self.signals:
            builder.insert(tm.OrderOp("after"))
        if side == "consumer" and self.by_cp_async and self.feeds_async_proxy:
            # The producer cannot fence, because it does not wait for its copies.
            builder.insert(async_copy.FenceOp())
        following = builder.add(slot, 1)
        wraps = builder.apply("eq", following, stages)
        flipped = builder.apply("xor", parity, 1)
        return [builder.apply("select", wraps, 0, following), builder.apply("select", wraps, flipped, parity)]

    def throttle(self, builder: Builder, size: int, cursor: Cursor) -> None:
        """Have the producer wait until few enough stages of this size are still in flight."""
        (slot, parity), stages, distance = cursor, self.op.depth.data, max(STREAMING_BYTES // size, 2)
        if distance < stages:
            wraps = builder.apply("lt", earlier := builder.sub(slot, distance), 0)
            earlier = builder.apply("select", wraps, builder.add(earlier, stages), earlier)
            parity = builder.apply("select", wraps, parity, builder.apply("xor", parity, 1))
            builder.insert(mbarrier.WaitOp(self.full, earlier, parity))

    def release(self, op: channel.ReleaseOp) -> None:
        builder = Builder.before(op)
        if op.side.data in self.signals:
            barriers = self.empty if op.side.data == "consumer" else self.full
            everywhere = bool(self.multicast)
            builder.insert(
                tm.SignalOp(barriers, op.slot, everywhere, self.pair, self.pair and not everywhere)
            )
        elif op.side.data == "consumer":
            if self.by_tma and self.feeds_threads:  # Without a fence, TMA could overtake reads in flight.
                builder.insert(async_copy.FenceOp())
            per = "role" if self.roles["consumer"].single else "warp"
            builder.insert(mbarrier.ArriveOp(self.empty, op.slot, per, everywhere=bool(self.multicast)))
        else:
            self._start_tma_loads(op)
            self._signal_full(builder, op.slot)

    def _start_tma_loads(self, op: channel.ReleaseOp) -> None:
        """Start the loads into the stage that `op` releases, and make `full` expect their bytes."""
        loads = [
            x for x in self.by_tma if (slot := result_of(x.shared, tile.SlotOp)) and slot.index is op.slot
        ]
        if any(x.parent is not op.parent for x in loads):
            raise refuse(
                op, "a stage's copies must be beside its release, not in a loop or branch of their own"
            )
        size = sum(tile.SharedType.of(x.shared).bytes for x in loads)
        # The expectation comes first, so that the phase cannot end between the arrival of two boxes.
        assert op.parent is not None
        first = Builder.before(next((x for x in op.parent.ops if x in loads), op))
        if self.pair:  # The first block's barrier counts the bytes of both blocks.
            leading = leads(first)
            guard([first.insert(mbarrier.ArriveOp(self.full, op.slot, "role", expect=2 * size))], leading)
        elif self.single:
            first.insert(mbarrier.ArriveOp(self.full, op.slot, "role", expect=size or None))
        elif size:
            first.insert(mbarrier.ExpectOp(self.full, op.slot, size))
        for copy in loads:
            self._load(copy, op.slot)

    def _signal_full(self, builder: Builder, slot: SSAValue) -> None:
        """Arrive on `full` for the data that does not come by TMA."""
        if self.by_cp_async:
            builder.insert(async_copy.ArriveOp(self.full, slot))
        if self.by_threads and self.feeds_async_proxy:
            builder.insert(async_copy.FenceOp())
        if self.warps_arrive:
            builder.insert(mbarrier.ArriveOp(self.full, slot, "warp"))

    def _load(self, copy: tile.CopyToSharedOp, slot: SSAValue) -> None:
        once = copy in self.streams

        def load(builder: Builder, multicast: bool) -> list[SSAValue]:
            load_boxes(builder, copy, self.launch, self.full, slot, multicast, self.pair, once)
            return []

        builder = Builder.before(copy)
        if copy in self.multicast and self.launch.fallback:
            alone = builder.apply("eq", builder.value(warp.RanksOp(), "ranks"), self.group)
            builder.branch(alone, lambda inner: load(inner, False), lambda inner: load(inner, True))
        else:
            load(builder, copy in self.multicast)

    def finish(self, builder: Builder, cursor: Cursor) -> None:
        """Insert the waits that the producer needs before it exits."""
        # Other blocks still arrive on this block's barriers.
        if self.multicast or (self.pair and self.by_tma):
            stages = builder.constant(self.op.depth.data, i32)
            builder.loop(
                0, stages, 1, cursor, lambda inner, _, cursor: self.acquire(inner, "producer", cursor)
            )
        if self.by_cp_async:
            builder.insert(async_copy.CommitOp("fetches"))
            builder.insert(async_copy.WaitOp("fetches", 0))


class _AccumulatorRing(_RingBuffer):
    """A channel in tensor memory, from the thread that issues MMAs to the warps that load the results."""

    def __init__(self, creation: channel.CreateOp, launch: host.LaunchOp) -> None:
        super().__init__(creation, launch)
        if self.signals != {"producer"} or not all(
            isinstance(x.type, tm.TensorType) for x in creation.buffers
        ):
            raise refuse(
                creation,
                "a channel of accumulators can guard no other buffer, and needs a `single` producer of MMAs",
            )

    def releasing_blocks(self, cluster: int) -> int:
        return self.group

    def acquire(self, builder: Builder, side: str, cursor: Cursor) -> Cursor:
        following = super().acquire(builder, side, cursor)
        if side == "consumer":
            builder.insert(tm.OrderOp("after"))
        return following

    def release(self, op: channel.ReleaseOp) -> None:
        if op.side.data == "producer":
            return super().release(op)
        builder = Builder.before(op)
        builder.insert(tm.CompleteOp("loads"))
        builder.insert(tm.OrderOp("before"))
        builder.insert(
            mbarrier.ArriveOp(self.empty, op.slot, "warp", peer=leader(builder) if self.pair else None)
        )


def _ring(creation: channel.CreateOp, launch: host.LaunchOp) -> _RingBuffer:
    holds_accumulators = any(isinstance(buffer.type, tm.TensorType) for buffer in creation.buffers)
    return (_AccumulatorRing if holds_accumulators else _RingBuffer)(creation, launch)


def _lower_acquires(block: Block, ring: _RingBuffer, side: str, cursor: Cursor) -> Cursor:
    def acquires(op: Operation) -> bool:
        return isinstance(op, channel.AcquireOp) and op.channel is ring.op.result

    for op in list(block.ops):
        if acquires(op):
            if size := ring.throttled[op.results[0]]:
                ring.throttle(Builder.before(op), size, cursor)
            slot, cursor = cursor[0], ring.acquire(Builder.before(op), side, cursor)
            replace(op, slot)
        elif isinstance(op, CONTROL) and any(map(acquires, ops_of(op))):
            cursor = add_carried_values(
                op, cursor, lambda inner, cursor: _lower_acquires(inner, ring, side, cursor)
            )
    return cursor


def _lower(ring: _RingBuffer) -> None:
    for op in all_of(channel.ReleaseOp, ring.launch):
        if op.channel is ring.op.result:
            ring.release(op)
            erase(op)
    for copy in ring.by_cp_async:
        pieces = piece_bytes(copy)
        assert pieces is not None
        Builder.before(copy).insert(
            async_copy.CpAsyncOp(copy.view, copy.at, copy.axes.data, copy.shared, pieces, copy.stack)
        )
    for copy in (*ring.by_tma, *ring.by_cp_async):
        erase(copy)
    for side, role in ring.roles.items():
        builder = Builder.before(ring.op).at_start(role.body.block)
        cursor = [builder.constant(0, i32), builder.constant(side == "producer", i32)]
        cursor[0].name_hint, cursor[1].name_hint = "slot", "parity"
        cursor = _lower_acquires(role.body.block, ring, side, cursor)
        if side == "producer":
            ring.finish(builder.at_end(role.body.block), cursor)
    erase(ring.op)


@dataclass(frozen=True)
class LowerChannels(LaunchPass):
    """Replace channels by mbarriers with stages and phases, and their copies by TMA or `cp.async`."""

    name = "async-lower-channels"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if LaunchSchedule.paired.pop(launch):
            pair_up(launch)
        if not (rings := [_ring(op, launch) for op in all_of(channel.CreateOp, launch)]):
            return
        builder = Builder.before(all_of(warp.RoleOp, launch)[0])
        for ring in rings:
            ring.set_up(builder)
        if any(ring.multicast or ring.pair for ring in rings):
            for op in (mbarrier.FenceOp(), warp.ClusterArriveOp(relaxed=True), warp.ClusterWaitOp()):
                builder.insert(op)
        else:
            builder.insert(warp.SyncOp())
        for ring in rings:
            _lower(ring)
        remove_dead_code(launch)
