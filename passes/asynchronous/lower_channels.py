"""Lower each channel to two rows of mbarriers, and its fetches to the fastest copies that apply.

The producer waits on `empty` and signals `full`; the consumer does the reverse. Each side keeps a cursor
(slot, parity) that is carried through every loop and branch around its acquires, so a ring runs on from one
point of the grid to the next whatever the trip counts. The producer starts at parity 1, which new barriers
let through. Arrival and byte counts follow from the roles and the copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import arith
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, channel, host, mbarrier, mma, tile, warp
from ...dialects.builder import Builder, integer_of
from ...dialects.location import refuse
from ...hardware.architectures import LANES
from ..analysis.facts import access_bytes
from ..analysis.flow import CONTROL, dependencies, steering
from ..analysis.memory import accesses_of
from ..rewriting import LaunchPass, all_of, erase, remove_dead_code, replace, result_of, thread
from .boxes import load_boxes, shares
from .split_roles import goes_by_tma

MIN_PIECE = 4  # The fewest bytes that cp.async moves.
Cursor = Sequence[SSAValue]


def _piece_bytes(fetch: tile.FetchOp) -> int | None:
    """The size of the pieces in which cp.async can make a fetch, if it can."""
    (axis, size), type = access_bytes(fetch), tile.SharedType.of(fetch.shared)
    row = type.shape[type.minor] * tile.format_of(type).bytes
    return size if axis == type.minor and size >= MIN_PIECE and row % size == 0 else None


def _same_across_cluster(values: list[SSAValue], cluster: int) -> bool:
    def is_cluster_number(value: SSAValue) -> bool:
        op = result_of(value, arith.DivSIOp)
        return op is not None and isinstance(op.lhs.owner, warp.BlockOp) and integer_of(op.rhs) == cluster

    sources = (x.owner for x in dependencies(values, is_cluster_number))
    return not any(isinstance(op, warp.BlockOp | warp.RankOp | tile.AtomicOp | tile.ReadOp) for op in sources)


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
        self.by_pieces = [op for op in fetches if op not in self.by_tma and _piece_bytes(op)]
        writers = [op for op in accesses if isinstance(op, tile.FetchOp | tile.WriteOp)]
        self.by_threads = [op for op in writers if op not in self.by_tma and op not in self.by_pieces]
        self.feeds_products = any(isinstance(op, mma.WgmmaOp) for op in accesses)
        cluster = self.launch.cluster_size
        flow = [x for op in handovers for x in steering(op, self.launch)]
        self.multicast = [
            op
            for op in self.by_tma
            if cluster > 1
            and shares(tile.SharedType.of(op.shared), cluster)
            and _same_across_cluster([*flow, *op.at], cluster)
        ]

    @property
    def single(self) -> bool:
        return self.roles["producer"].single is not None

    @property
    def warps_arrive(self) -> bool:
        """Every thread that waits on `empty` must hold `full` back, or it could miss a whole phase."""
        return not self.single and (bool(self.by_threads) or not self.by_pieces)

    def set_up(self, builder: Builder) -> None:
        label, depth = self.op.label.data, self.op.depth.data
        producers, consumer = self.roles["producer"].warps.data, self.roles["consumer"]
        consumers = 1 if consumer.single else consumer.warps.data
        filled = self.single + producers * (self.warps_arrive + LANES * bool(self.by_pieces))
        self.full = builder.value(mbarrier.AllocOp(f"{label}_full", depth), "full")
        self.empty = builder.value(mbarrier.AllocOp(f"{label}_empty", depth), "empty")
        builder.insert(mbarrier.InitOp(self.full, filled))
        builder.insert(
            mbarrier.InitOp(self.empty, consumers * (self.launch.cluster_size if self.multicast else 1))
        )

    def acquire(self, builder: Builder, side: str, cursor: Cursor) -> Cursor:
        """Wait for the slot at the cursor, and give the cursor after it."""
        (slot, parity), depth = cursor, self.op.depth.data
        builder.insert(mbarrier.WaitOp(self.empty if side == "producer" else self.full, slot, parity))
        if side == "consumer" and self.by_pieces and self.feeds_products:
            builder.insert(async_copy.FenceOp())  # The producer cannot: it does not wait for its pieces.
        following = builder.add(slot, 1)
        wraps = builder.apply("eq", following, depth)
        flipped = builder.apply("xor", parity, 1)
        return [builder.apply("select", wraps, 0, following), builder.apply("select", wraps, flipped, parity)]

    def release(self, op: channel.ReleaseOp) -> None:
        builder = Builder.before(op)
        if op.side.data == "consumer":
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
        if self.single:
            first.insert(mbarrier.ArriveOp(self.full, op.slot, "role", expect=size or None))
        elif size:
            first.insert(mbarrier.ExpectOp(self.full, op.slot, size))
        for fetch in loads:
            load_boxes(Builder.before(fetch), fetch, self.launch, self.full, op.slot, fetch in self.multicast)
        if self.by_pieces:
            builder.insert(async_copy.ArriveOp(self.full, op.slot))
        if self.by_threads and self.feeds_products:
            builder.insert(async_copy.FenceOp())
        if self.warps_arrive:
            builder.insert(mbarrier.ArriveOp(self.full, op.slot, "warp"))

    def finish(self, builder: Builder, cursor: Cursor) -> None:
        """What the producer must see through before it ends."""
        if self.multicast:  # Peers are still arriving on this block's barriers.
            depth = builder.constant(self.op.depth.data, i32)
            builder.loop(
                0, depth, 1, cursor, lambda inner, _, cursor: self.acquire(inner, "producer", cursor)
            )
        if self.by_pieces:
            builder.insert(async_copy.CommitOp("fetches"))
            builder.insert(async_copy.WaitOp("fetches", 0))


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
        pieces = _piece_bytes(fetch)
        assert pieces is not None
        Builder.before(fetch).insert(
            async_copy.FetchOp(fetch.view, fetch.at, fetch.axes.data, fetch.shared, pieces)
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
        if not (rings := [_Ring(op, launch) for op in all_of(channel.CreateOp, launch)]):
            return
        builder = Builder.before(all_of(warp.RoleOp, launch)[0])
        for ring in rings:
            ring.set_up(builder)
        if any(ring.multicast for ring in rings):
            for op in (mbarrier.FenceOp(), warp.ClusterArriveOp(relaxed=True), warp.ClusterWaitOp()):
                builder.insert(op)
        else:
            builder.insert(warp.SyncOp())
        for ring in rings:
            _lower(ring)
        remove_dead_code(launch)
