"""Lower each channel to two rows of mbarriers, and its fetches to the fastest copies that apply.

The producer waits on `empty` and signals `full`; the consumer does the reverse. Each side keeps a cursor
(slot, parity) that is carried through every loop and branch around its acquires, so a ring runs on from one
point of the grid to the next whatever the trip counts. The producer starts at parity 1, which new barriers
let through. Arrival and byte counts follow from the roles and the copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, channel, host, mbarrier, mma, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.location import refuse
from ...hardware.architectures import LANES
from ...hardware.tcgen05 import PAIR
from ..analysis.flow import CONTROL, steering
from ..analysis.memory import accesses_of, piece_bytes
from ..marks import PAIRED
from ..rewriting import LaunchPass, all_of, erase, guard, remove_dead_code, replace, result_of, thread
from .boxes import load_boxes, same_across_cluster, shares
from .pairs import leader, leads, pair_up
from .rings import goes_by_tma
from .streams import is_streamed

Cursor = Sequence[SSAValue]


class _Ring:
    """One channel: who stands on each side, and how its tiles travel."""

    def __init__(self, creation: channel.CreateOp, launch: host.LaunchOp) -> None:
        self.op, self.launch = creation, launch
        self.roles: dict[str, warp.RoleOp] = {}
        handovers = [op for op in all_of(channel.HandoverOp, launch) if op.channel is creation.result]
        for op in handovers:
            role = warp.role_of(op)
            if not isinstance(role, warp.RoleOp) or self.roles.setdefault(op.side.data, role) is not role:
                raise refuse(op, f"a channel's {op.side.data} must be one role; move its handovers into one")
        if len(set(self.roles.values())) < 2:
            raise refuse(self.op, "a channel needs a producer and a consumer, in different roles")
        accesses = [op for buffer in self.op.buffers for op in accesses_of(buffer) if op is not self.op]
        fetches = [op for op in accesses if isinstance(op, tile.FetchOp)]
        self.by_tma = [op for op in fetches if goes_by_tma(op)]
        self.by_pieces = [op for op in fetches if op not in self.by_tma and piece_bytes(op)]
        writers = [op for op in accesses if isinstance(op, tile.FetchOp | tile.WriteOp)]
        self.by_threads = [op for op in writers if op not in self.by_tma and op not in self.by_pieces]
        self.feeds_products = any(isinstance(op, mma.WgmmaOp | tm.Tcgen05Op | tm.CopyOp) for op in accesses)
        self.feeds_threads = any(isinstance(op, tile.ReadOp) for op in accesses)
        products = [op for op in accesses if isinstance(op, tm.Tcgen05Op | tm.CopyOp)]
        self.pair = any(op.pair for op in products)
        # A role that only starts products does not wait for them: their end is what releases a slot.
        self.signals = {
            side for side, role in self.roles.items() if role.single and any(map(role.is_ancestor, products))
        }
        cluster, self.group = launch.cluster_size, PAIR if self.pair else 1
        flow = [x for op in handovers for x in steering(op, self.launch)]
        self.multicast = [
            op
            for op in self.by_tma
            if cluster > self.group
            and (self.pair or not launch.fallback)
            and shares(tile.SharedType.of(op.shared), cluster // self.group)
            and (PAIRED in op.attributes or same_across_cluster([*flow, op.view, *op.at], cluster))
        ]
        alone = [] if self.pair else [op for op in self.by_tma if op not in self.multicast]
        self.streams = list(filter(is_streamed, alone))

    @property
    def single(self) -> bool:
        return self.roles["producer"].single is not None

    @property
    def warps_arrive(self) -> bool:
        """Every thread that waits on `empty` must hold `full` back, or it could miss a whole phase."""
        return not self.single and (bool(self.by_threads) or not self.by_pieces)

    def releasing_blocks(self, cluster: int) -> int:
        return cluster // self.group if self.multicast else 1

    def set_up(self, builder: Builder) -> None:
        label, depth = self.op.label.data, self.op.depth.data
        producers, consumer = self.roles["producer"].warps.data, self.roles["consumer"]
        consumers = 1 if consumer.single else consumer.warps.data
        filled = self.single + producers * (self.warps_arrive + LANES * bool(self.by_pieces))
        self.full = builder.value(mbarrier.AllocOp(f"{label}_full", depth), "full")
        self.empty = builder.value(mbarrier.AllocOp(f"{label}_empty", depth), "empty")
        builder.insert(mbarrier.InitOp(self.full, filled))
        sizes = self.launch.cluster_size, self.launch.least_cluster_size
        builder.insert(mbarrier.InitOp(self.empty, *(consumers * self.releasing_blocks(x) for x in sizes)))

    def acquire(self, builder: Builder, side: str, cursor: Cursor) -> Cursor:
        """Wait for the slot at the cursor, and give the cursor after it."""
        (slot, parity), depth = cursor, self.op.depth.data
        builder.insert(mbarrier.WaitOp(self.empty if side == "producer" else self.full, slot, parity))
        if side in self.signals:
            builder.insert(tm.OrderOp("after"))
        if side == "consumer" and self.by_pieces and self.feeds_products:
            builder.insert(async_copy.FenceOp())  # The producer cannot: it does not wait for its pieces.
        following = builder.add(slot, 1)
        wraps = builder.apply("eq", following, depth)
        flipped = builder.apply("xor", parity, 1)
        return [builder.apply("select", wraps, 0, following), builder.apply("select", wraps, flipped, parity)]

    def release(self, op: channel.ReleaseOp) -> None:
        builder = Builder.before(op)
        if op.side.data in self.signals:
            barriers = self.empty if op.side.data == "consumer" else self.full
            everywhere = bool(self.multicast)
            builder.insert(
                tm.SignalOp(barriers, op.slot, everywhere, self.pair, self.pair and not everywhere)
            )
            return
        if op.side.data == "consumer":
            if self.by_tma and self.feeds_threads:  # An arrival alone lets TMA overtake loads on their way.
                builder.insert(async_copy.FenceOp())
            per = "role" if self.roles["consumer"].single else "warp"
            builder.insert(mbarrier.ArriveOp(self.empty, op.slot, per, everywhere=bool(self.multicast)))
            return
        loads = [
            x for x in self.by_tma if (slot := result_of(x.shared, tile.SlotOp)) and slot.index is op.slot
        ]
        if any(x.parent is not op.parent for x in loads):
            raise refuse(
                op, "a slot's fetches must stand beside its release, not in a loop or branch of their own"
            )
        size = sum(tile.SharedType.of(x.shared).bytes for x in loads)
        # The bytes are expected first: a phase must not end between the landing of one box and the next.
        assert op.parent is not None
        first = Builder.before(next((x for x in op.parent.ops if x in loads), op))
        if self.pair:  # The first block's barrier counts the bytes of both.
            leading = leads(first)
            guard([first.insert(mbarrier.ArriveOp(self.full, op.slot, "role", expect=2 * size))], leading)
        elif self.single:
            first.insert(mbarrier.ArriveOp(self.full, op.slot, "role", expect=size or None))
        elif size:
            first.insert(mbarrier.ExpectOp(self.full, op.slot, size))
        for fetch in loads:
            self._load(fetch, op.slot)
        if self.by_pieces:
            builder.insert(async_copy.ArriveOp(self.full, op.slot))
        if self.by_threads and self.feeds_products:
            builder.insert(async_copy.FenceOp())
        if self.warps_arrive:
            builder.insert(mbarrier.ArriveOp(self.full, op.slot, "warp"))

    def _load(self, fetch: tile.FetchOp, slot: SSAValue) -> None:
        once = fetch in self.streams

        def load(builder: Builder, multicast: bool) -> list[SSAValue]:
            load_boxes(builder, fetch, self.launch, self.full, slot, multicast, self.pair, once)
            return []

        builder = Builder.before(fetch)
        if fetch in self.multicast and self.launch.fallback:
            alone = builder.apply("eq", builder.value(warp.RanksOp(), "ranks"), self.group)
            builder.branch(alone, lambda inner: load(inner, False), lambda inner: load(inner, True))
        else:
            load(builder, fetch in self.multicast)

    def finish(self, builder: Builder, cursor: Cursor) -> None:
        """What the producer must see through before it ends."""
        if self.multicast or (self.pair and self.by_tma):  # Peers still arrive on this block's barriers.
            depth = builder.constant(self.op.depth.data, i32)
            builder.loop(
                0, depth, 1, cursor, lambda inner, _, cursor: self.acquire(inner, "producer", cursor)
            )
        if self.by_pieces:
            builder.insert(async_copy.CommitOp("fetches"))
            builder.insert(async_copy.WaitOp("fetches", 0))


class _SumRing(_Ring):
    """A channel over tensor memory, from the thread that starts products to the warps that load sums."""

    def __init__(self, creation: channel.CreateOp, launch: host.LaunchOp) -> None:
        super().__init__(creation, launch)
        if self.signals != {"producer"} or not all(
            isinstance(x.type, tm.TensorType) for x in creation.buffers
        ):
            raise refuse(
                creation,
                "a channel of sums guards nothing else, and needs a `single` producer of products",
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


def _ring(creation: channel.CreateOp, launch: host.LaunchOp) -> _Ring:
    holds_sums = any(isinstance(buffer.type, tm.TensorType) for buffer in creation.buffers)
    return (_SumRing if holds_sums else _Ring)(creation, launch)


def _lower_acquires(block: Block, ring: _Ring, side: str, cursor: Cursor) -> Cursor:
    def acquires(op: Operation) -> bool:
        return isinstance(op, channel.AcquireOp) and op.channel is ring.op.result

    for op in list(block.ops):
        if acquires(op):
            slot, cursor = cursor[0], ring.acquire(Builder.before(op), side, cursor)
            replace(op, slot)
        elif isinstance(op, CONTROL) and any(map(acquires, op.walk())):
            cursor = thread(op, cursor, lambda inner, cursor: _lower_acquires(inner, ring, side, cursor))
    return cursor


def _lower(ring: _Ring) -> None:
    for op in all_of(channel.ReleaseOp, ring.launch):
        if op.channel is ring.op.result:
            ring.release(op)
            erase(op)
    for fetch in ring.by_pieces:
        pieces = piece_bytes(fetch)
        assert pieces is not None
        Builder.before(fetch).insert(
            async_copy.FetchOp(
                fetch.view,
                fetch.at,
                fetch.axes.data,
                fetch.shared,
                pieces,
                fetch.stack,
            )
        )
    for fetch in (*ring.by_tma, *ring.by_pieces):
        erase(fetch)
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
    """Replace channels by mbarriers with slots and phases, and their fetches by TMA or `cp.async`."""

    name = "async-lower-channels"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if launch.attributes.pop(PAIRED, None) is not None:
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
