"""Dynamic tile scheduling: clusters claim work tiles at run time, so that those which finish early take more.

Work tiles then start in order, and neighbouring tiles still share data in L2 when some take longer than
others. Any assignment is legal, because work tiles are independent. Each role's loop over the work tiles
becomes:

    while (first >= 0) {
      wait until all have read this stage;  request a work tile into it     (first role of the first block)
      the work of block `first + rank`
      wait for the response;  first = the first block claimed, or -1;  signal that it has been read
    }

The responses go through a ring buffer, so that the first role can run ahead of the last. With cluster launch
control, the launch has one cluster for each work tile, and running clusters cancel and take over those that
have not started. Without it, a block's producer thread takes a number from an atomic counter. It does so as
late as possible, once it has started the last load of its current work tile.

In an `ordered` launch a block claims even its first work tile from the counter. Every work tile below a
claimed one then belongs to a running block, and a block does its own in order. So the earliest unfinished
work tile is always running, and waits for earlier work tiles end however few blocks are resident.
Such a launch clears its own counters.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Region, SSAValue

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects.builder import INDEX, Builder
from ...dialects.definition import Word
from ...dialects.levels import architecture_of
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ...hardware.tcgen05 import PAIR
from ..analysis.flow import ancestors, ops_of, terminator
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..rewriting import LaunchPass, all_of, erase, guard, remove_dead_code, replace
from .clear_counters import clear_at_start, spin, wipe
from .rings import SCHEDULER_STAGES


def _is_first(builder: Builder) -> SSAValue:
    return builder.apply("eq", builder.value(warp.RankOp(), "rank"), 0)


class _Tickets:
    """The atomic counter from which blocks claim the work tiles of a loop."""

    def __init__(self, launch: host.LaunchOp, loop: scf.ForOp) -> None:
        self.ordered, self.work_tiles, self.blocks = LaunchSchedule.ordered.is_set(launch), loop.ub, loop.step
        allocation = host.AllocOp(tile.ViewType([1], i32), zeroed=not self.ordered)
        self.counter = Builder.before(launch).value(allocation, "claimed")
        if self.ordered:
            paces, first = all_of(tile.PaceOp, launch), [*all_of(warp.RoleOp, launch), loop][0]
            arrays = [self.counter, *dict.fromkeys(op.view for op in paces)]
            self.gate = clear_at_start(Builder.before(first), launch, arrays)
            for op in paces:
                self._pace(op)

    def _pace(self, op: tile.PaceOp) -> None:
        """Only a producer role runs ahead, and so needs to be held back."""
        builder, role = Builder.before(op), warp.role_of(op)
        at = builder.indices([op.row, *[0] * (tile.ViewType.of(op.view).rank - 1)])
        if isinstance(role, warp.RoleOp) and role.single:
            inner = builder.at_end(test := Block())
            loads = (
                tile.AtomicLoadOp(op.view, at, ()),
                tile.AtomicLoadOp(self.counter, inner.indices([0]), ()),
            )
            for load in loads:
                load.order = Word("relaxed")
            short = [
                inner.apply("lt", *pair) for pair in zip([*map(inner.value, loads)], (op.count, op.taken))
            ]
            spin(builder, test, inner.apply("and", *short))
        elif isinstance(role, warp.RoleOp):
            builder.insert(tile.WaitOp(op.view, at, op.count))
        erase(op)

    def take(self, builder: Builder) -> SSAValue:
        """Only the role's first thread gets the result."""
        one, origin = builder.constant(1, i32), builder.indices([0])
        return builder.value(tile.AtomicOp("add", one, self.counter, origin, order="relaxed"))

    def finish(self, builder: Builder, ticket: SSAValue) -> None:
        """Each block takes one ticket too many, and the last of those shows that all have started."""
        if self.ordered:
            last = builder.sub(builder.add(self.work_tiles, self.blocks), 1)
            wipe(builder, self.gate, builder.apply("eq", ticket, last))


class _SchedulerResponses(ABC):
    """The ring buffer of responses. A role's stage in it follows from its count of finished work tiles."""

    def __init__(self, launch: host.LaunchOp, readers: Sequence[int]) -> None:
        """`readers` counts the arrivals in a cluster of the preferred size and of the fallback size."""
        self.cluster = launch.cluster_size
        builder = Builder.before(next(op for op in launch.body.ops if isinstance(op, mbarrier.InitOp)))
        self.buffer = builder.value(tile.AllocOp("claims", async_copy.ANSWER, SCHEDULER_STAGES), "claims")
        self.answered = builder.value(mbarrier.AllocOp("claims_full", SCHEDULER_STAGES), "answered")
        self.read = builder.value(mbarrier.AllocOp("claims_empty", SCHEDULER_STAGES), "read")
        builder.insert(mbarrier.InitOp(self.answered, 1))
        builder.insert(mbarrier.InitOp(self.read, *readers))

    @staticmethod
    def _stage_and_parity(builder: Builder, count: SSAValue) -> tuple[SSAValue, SSAValue]:
        return builder.apply("rem", count, SCHEDULER_STAGES), builder.apply(
            "and", builder.apply("div", count, SCHEDULER_STAGES), 1
        )

    def _wait_for_readers(self, builder: Builder, count: SSAValue) -> mbarrier.WaitOp:
        slot, parity = self._stage_and_parity(builder, count)
        return builder.insert(mbarrier.WaitOp(self.read, slot, builder.apply("xor", parity, 1)))

    @abstractmethod
    def request(self, body: Block, count: SSAValue) -> None:
        """Insert the request for the next work tile into the body of the first role's loop."""

    @abstractmethod
    def _next(self, builder: Builder, response: SSAValue, current: SSAValue) -> SSAValue:
        """Compute the result of `take` from a response that has arrived."""

    def wait_for_response(self, builder: Builder, count: SSAValue) -> SSAValue:
        slot, parity = self._stage_and_parity(builder, count)
        builder.insert(mbarrier.WaitOp(self.answered, slot, parity))
        return slot

    def take(self, builder: Builder, current: SSAValue, count: SSAValue, role: warp.RoleOp) -> SSAValue:
        """Wait for the response, and return the first block of the cluster whose work comes next, or -1."""
        slot = self.wait_for_response(builder, count)
        block = self._next(builder, builder.value(tile.SlotOp(self.buffer, slot)), current)
        first = builder.constant(0, i32) if self.cluster > 1 else None
        builder.insert(mbarrier.ArriveOp(self.read, slot, "role" if role.single else "warp", peer=first))
        return block

    def drain(self, builder: Builder, count: SSAValue) -> None:
        """Keep the first block from exiting while the other blocks can still arrive on its barriers."""
        if self.cluster > 1:
            first = _is_first(builder)
            guard([self._wait_for_readers(builder, builder.add(count, SCHEDULER_STAGES - 1))], first)


class _HardwareScheduler(_SchedulerResponses):
    def __init__(self, launch: host.LaunchOp, readers: Sequence[int], loop: scf.ForOp) -> None:
        super().__init__(launch, readers)
        plan = Builder.before(launch)
        launch.operands = [plan.mul(plan.convert(loop.ub, INDEX), self.cluster)]

    def request(self, body: Block, count: SSAValue) -> None:
        builder = Builder.before(terminator(body)).at_start(body)
        slot, first = self._stage_and_parity(builder, count)[0], _is_first(builder)
        response = builder.value(tile.SlotOp(self.buffer, slot))
        guard([self._wait_for_readers(builder, count)], first)
        builder.insert(mbarrier.ArriveOp(self.answered, slot, "role", expect=async_copy.ANSWER.bytes))
        guard([builder.insert(async_copy.TryCancelOp(response, self.answered, slot))], first)

    def _next(self, builder: Builder, response: SSAValue, current: SSAValue) -> SSAValue:
        block = builder.value(async_copy.QueryCancelOp(response), "claimed")
        builder.insert(async_copy.FenceOp())
        return block


class _CounterScheduler(_SchedulerResponses):
    """Schedules blocks without clusters by an atomic counter, which is a temporary of the call.

    The counter counts the work tiles after each block's first. A response is the distance from the work tile
    that round-robin order would give next. The sampled simulation treats all loaded data as zero, and
    therefore sees the blocks share the work tiles evenly.
    """

    def __init__(self, launch: host.LaunchOp, readers: Sequence[int], loop: scf.ForOp) -> None:
        super().__init__(launch, readers)
        self.blocks, self.work_tiles, self.tickets = loop.step, loop.ub, _Tickets(launch, loop)
        self.claims_first = self.tickets.ordered

    def request(self, body: Block, count: SSAValue) -> None:
        self.request_after(Builder.before(terminator(body)), body.args[0], count)

    def request_after(self, builder: Builder, current: SSAValue, count: SSAValue) -> None:
        slot, origin = self._stage_and_parity(builder, count)[0], builder.indices([0])
        earlier = self.tickets.take(builder)
        distance = builder.sub(earlier, builder.add(current, self.blocks) if self.claims_first else current)
        self._wait_for_readers(builder, count)
        builder.insert(tile.WriteOp(distance, builder.value(tile.SlotOp(self.buffer, slot)), origin))
        builder.insert(mbarrier.ArriveOp(self.answered, slot, "role"))
        self.tickets.finish(builder, earlier)

    def _next(self, builder: Builder, response: SSAValue, current: SSAValue) -> SSAValue:
        distance = builder.value(tile.ReadOp(response, builder.indices([0]), i32), "distance")
        next_tile = builder.add(builder.add(current, distance), self.blocks)
        return builder.apply("select", builder.apply("lt", next_tile, self.work_tiles), next_tile, -1)


def _count_in_blocks(builder: Builder, body: Block, cluster: int) -> None:
    """Make the loop's counter the first block of the claimed cluster, instead of a work tile number."""
    first, uses = body.args[0], list(body.args[0].uses)
    work_tile = builder.apply("div", first, cluster)
    work_tile.name_hint, first.name_hint = first.name_hint, "first"
    for use in uses:
        use.operation.operands[use.index] = work_tile
    for block in [op for op in body.walk() if isinstance(op, warp.BlockOp)]:
        replace(block, builder.add(first, builder.value(warp.RankOp(), "rank")))


def _reads_what_others_write(launch: host.LaunchOp) -> bool:
    """Whether the producer role of an `ordered` launch loads from an array that the kernel writes."""
    if not LaunchSchedule.ordered.is_set(launch):
        return False
    producer, written = all_of(warp.RoleOp, launch)[0], written_roots(launch)
    loads = (op for op in ops_of(producer) if isinstance(op, tile.LoadOp | tile.GatherOp))
    return any(roots(op.view) & written for op in loads)


def _rewrite(loop: scf.ForOp, role: warp.RoleOp, responses: _SchedulerResponses, requests: bool) -> None:
    producer_reads = _reads_what_others_write(warp.launch_of(role))
    builder, body = Builder.before(loop), loop.body.detach_block(0)
    count, end = body.insert_arg(i32, len(body.args)), terminator(body)
    count.name_hint = "done"
    _count_in_blocks(builder.at_start(body), body, responses.cluster)
    if requests:
        if producer_reads and not role.single:  # Only the first warp sends the response.
            Builder.before(end).insert(warp.SyncOp())
        responses.request(body, count)
    elif producer_reads:  # The response shows that the producer has made its reads.
        for signal in (x for op in body.ops for x in ordering_ops(op) if x.releases):
            responses.wait_for_response(Builder.before(signal), count)
    last = Builder.before(end)
    end.operands = [responses.take(last, body.args[0], count, role), *end.operands, last.add(count, 1)]
    test = Block(arg_types=body.arg_types)
    inner = builder.at_end(test)
    inner.insert(scf.ConditionOp(inner.apply("ge", test.args[0], 0), *test.args))
    own = builder.sub(builder.value(warp.BlockOp(), "block"), builder.value(warp.RankOp(), "rank"))
    done = builder.constant(0, i32)
    if isinstance(responses, _CounterScheduler) and responses.claims_first:
        before = builder.sub(own, responses.blocks)
        if requests:
            responses.request_after(builder, before, done)
        own, done = responses.take(builder, before, done, role), builder.constant(1, i32)
    starts: Sequence[SSAValue] = [own, *loop.iter_args, done]
    new = builder.insert(scf.WhileOp(starts, body.arg_types, Region(test), Region(body)))
    new.attributes = dict(loop.attributes)
    if requests:
        responses.drain(builder, new.results[-1])
    replace(loop, *new.results[1:-1])


def _claim_without_roles(launch: host.LaunchOp) -> None:
    """All the warps run one loop, so a word of shared memory is enough to pass them each ticket."""
    loop = next((x for x in all_of(scf.ForOp, launch) if LoopSchedule.work_tiles.is_set(x)), None)
    if loop is None:
        return
    tickets = _Tickets(launch, loop)
    builder, body, test = Builder.before(loop), loop.body.detach_block(0), Block()
    word = builder.value(tile.AllocOp("claim", tile.SharedType([1], i32), managed=True), "claim")
    inner, origin = builder.at_end(test), builder.indices([0])
    inner.insert(tile.WriteOp(tickets.take(inner), word, origin))
    ticket = inner.value(tile.ReadOp(word, origin, i32), "ticket")
    tickets.finish(inner, ticket)
    inner.insert(scf.ConditionOp(inner.apply("lt", ticket, loop.ub), ticket))
    builder.insert(scf.WhileOp([], [i32], Region(test), Region(body))).attributes = dict(loop.attributes)
    erase(loop)


def _publish_to_the_cluster(first: warp.RoleOp) -> None:
    if isinstance(sync := first.prev_op, warp.SyncOp):
        for op in (mbarrier.FenceOp(), warp.ClusterArriveOp(relaxed=True), warp.ClusterWaitOp()):
            Builder.before(first).insert(op)
        erase(sync)


@dataclass(frozen=True)
class DynamicTileScheduling(LaunchPass):
    """Make a launch with `dynamic_tiles` claim its work tiles from the hardware or from an atomic counter."""

    name = "async-claim-points"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if LaunchSchedule.ordered.is_set(launch) and not all_of(warp.RoleOp, launch):
            _claim_without_roles(launch)
        else:
            self._claim_by_roles(launch, LaunchSchedule.ordered.is_set(launch))
        LaunchSchedule.ordered.pop(launch)

    def _claim_by_roles(self, launch: host.LaunchOp, ordered: bool) -> None:
        roles, cluster = all_of(warp.RoleOp, launch), launch.cluster_size
        loops = [
            next((x for x in all_of(scf.ForOp, r) if LoopSchedule.work_tiles.is_set(x)), None) for r in roles
        ]
        found = {role: loop for role, loop in zip(roles, loops) if loop}
        if not (LaunchSchedule.dynamic_tiles.pop(launch) or ordered) or not roles or len(found) < len(roles):
            return
        by_hardware = "launch control" in architecture_of(launch).features and not ordered
        if not (by_hardware or roles[0].single or ordered):  # Threads that copy gain too little.
            return
        # The only loop under a branch is the MMA loop of a pair, which runs in the pair's first block alone.
        readers = [
            sum(
                (1 if role.single else role.warps.data)
                * (size // PAIR if any(ancestors(loop, role)) else size)
                for role, loop in found.items()
            )
            for size in (cluster, launch.least_cluster_size)
        ]
        responses = (_HardwareScheduler if by_hardware else _CounterScheduler)(
            launch, readers, found[roles[0]]
        )
        if cluster > 1:
            _publish_to_the_cluster(roles[0])
        for role, loop in found.items():
            _rewrite(loop, role, responses, requests=role is roles[0])
        remove_dead_code(launch)
