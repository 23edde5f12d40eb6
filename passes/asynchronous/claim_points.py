"""Let clusters claim their points one by one, so that those that finish early take more.

Points then start in their order, and neighbours still meet in L2 when some take longer than others.
Each role's loop over the points becomes:

    while (first >= 0) {
      wait until all have read this slot's last answer;  claim into it     (first role of the first block)
      the work of block `first + rank`
      wait for the answer;  first = the first block claimed, or -1;  say that it has been read
    }

The answers form a ring, so that the first role can run ahead of the last. With cluster launch control there
is a cluster for each point, and running ones claim those that have not started. Without it, a block's loading
thread draws a number from a counter, as late as it can: when it has started a point's last load.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Region, SSAValue

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects.builder import INDEX, Builder
from ...dialects.levels import architecture_of
from ...hardware.tcgen05 import PAIR
from ..analysis.flow import ancestors, terminator
from ..marks import CLAIMS, INDEPENDENT
from ..rewriting import LaunchPass, all_of, erase, guard, remove_dead_code, replace
from .rings import CLAIM_DEPTH as DEPTH


def _is_first(builder: Builder) -> SSAValue:
    return builder.apply("eq", builder.value(warp.RankOp(), "rank"), 0)


class _Answers(ABC):
    """The ring. A role's place in it follows from how many points it has done."""

    def __init__(self, launch: host.LaunchOp, readers: Sequence[int]) -> None:
        """`readers` are those of a cluster of the preferred size, and of the fallback's."""
        self.cluster = launch.cluster_size
        builder = Builder.before(next(op for op in launch.body.ops if isinstance(op, mbarrier.InitOp)))
        self.buffer = builder.value(tile.AllocOp("claims", async_copy.ANSWER, DEPTH), "claims")
        self.answered = builder.value(mbarrier.AllocOp("claims_full", DEPTH), "answered")
        self.read = builder.value(mbarrier.AllocOp("claims_empty", DEPTH), "read")
        builder.insert(mbarrier.InitOp(self.answered, 1))
        builder.insert(mbarrier.InitOp(self.read, *readers))

    @staticmethod
    def _place(builder: Builder, count: SSAValue) -> tuple[SSAValue, SSAValue]:
        return builder.apply("rem", count, DEPTH), builder.apply("and", builder.apply("div", count, DEPTH), 1)

    def _wait_for_readers(self, builder: Builder, count: SSAValue) -> mbarrier.WaitOp:
        slot, parity = self._place(builder, count)
        return builder.insert(mbarrier.WaitOp(self.read, slot, builder.apply("xor", parity, 1)))

    @abstractmethod
    def ask(self, body: Block, count: SSAValue) -> None:
        """Claim a point, somewhere in the body of the first role's loop."""

    @abstractmethod
    def _next(self, builder: Builder, answer: SSAValue, current: SSAValue) -> SSAValue:
        """What `take` gives, by an answer that has arrived."""

    def take(self, builder: Builder, current: SSAValue, count: SSAValue, role: warp.RoleOp) -> SSAValue:
        """The first block of the cluster whose work follows that of block `current`, or -1."""
        slot, parity = self._place(builder, count)
        builder.insert(mbarrier.WaitOp(self.answered, slot, parity))
        block = self._next(builder, builder.value(tile.SlotOp(self.buffer, slot)), current)
        first = builder.constant(0, i32) if self.cluster > 1 else None
        builder.insert(mbarrier.ArriveOp(self.read, slot, "role" if role.single else "warp", peer=first))
        return block

    def drain(self, builder: Builder, count: SSAValue) -> None:
        """The first block must not exit while its peers still arrive on its barriers."""
        if self.cluster > 1:
            first = _is_first(builder)
            guard([self._wait_for_readers(builder, builder.add(count, DEPTH - 1))], first)


class _FromHardware(_Answers):
    def __init__(self, launch: host.LaunchOp, readers: Sequence[int], loop: scf.ForOp) -> None:
        super().__init__(launch, readers)
        plan = Builder.before(launch)
        launch.operands = [plan.mul(plan.convert(loop.ub, INDEX), self.cluster)]

    def ask(self, body: Block, count: SSAValue) -> None:
        builder = Builder.before(terminator(body)).at_start(body)
        slot, first = self._place(builder, count)[0], _is_first(builder)
        answer = builder.value(tile.SlotOp(self.buffer, slot))
        guard([self._wait_for_readers(builder, count)], first)
        builder.insert(mbarrier.ArriveOp(self.answered, slot, "role", expect=async_copy.ANSWER.bytes))
        guard([builder.insert(async_copy.ClaimOp(answer, self.answered, slot))], first)

    def _next(self, builder: Builder, answer: SSAValue, current: SSAValue) -> SSAValue:
        block = builder.value(async_copy.ClaimedOp(answer), "claimed")
        builder.insert(async_copy.FenceOp())
        return block


class _FromCounter(_Answers):
    """For lone blocks. The counter is a temporary of the call, and counts the points after their first.

    An answer is the distance from the point that would be next in turn, so a report that takes all that is
    loaded as zero sees the blocks share the points evenly.
    """

    def __init__(self, launch: host.LaunchOp, readers: Sequence[int], loop: scf.ForOp) -> None:
        super().__init__(launch, readers)
        self.blocks, self.points = loop.step, loop.ub
        counter = host.AllocOp(tile.ViewType([1], i32), zeroed=True)
        self.counter = Builder.before(launch).value(counter, "claimed")

    def ask(self, body: Block, count: SSAValue) -> None:
        builder = Builder.before(terminator(body))
        slot, origin = self._place(builder, count)[0], builder.indices([0])
        earlier = builder.value(tile.AtomicOp("add", builder.constant(1, i32), self.counter, origin))
        distance = builder.sub(earlier, body.args[0])
        self._wait_for_readers(builder, count)
        builder.insert(tile.WriteOp(distance, builder.value(tile.SlotOp(self.buffer, slot)), origin))
        builder.insert(mbarrier.ArriveOp(self.answered, slot, "role"))

    def _next(self, builder: Builder, answer: SSAValue, current: SSAValue) -> SSAValue:
        distance = builder.value(tile.ReadOp(answer, builder.indices([0]), i32), "distance")
        claimed = builder.add(builder.add(current, distance), self.blocks)
        return builder.apply("select", builder.apply("lt", claimed, self.points), claimed, -1)


def _stand_in(builder: Builder, body: Block, cluster: int) -> None:
    """Make a loop's counter, which was a point, the first block of the cluster whose work this one does."""
    first, uses = body.args[0], list(body.args[0].uses)
    point = builder.apply("div", first, cluster)
    point.name_hint, first.name_hint = first.name_hint, "first"
    for use in uses:
        use.operation.operands[use.index] = point
    for block in [op for op in body.walk() if isinstance(op, warp.BlockOp)]:
        replace(block, builder.add(first, builder.value(warp.RankOp(), "rank")))


def _rewrite(loop: scf.ForOp, role: warp.RoleOp, answers: _Answers, asks: bool) -> None:
    builder, body = Builder.before(loop), loop.body.detach_block(0)
    count, end = body.insert_arg(i32, len(body.args)), terminator(body)
    count.name_hint = "done"
    _stand_in(builder.at_start(body), body, answers.cluster)
    if asks:
        answers.ask(body, count)
    last = Builder.before(end)
    end.operands = [answers.take(last, body.args[0], count, role), *end.operands, last.add(count, 1)]
    test = Block(arg_types=body.arg_types)
    inner = builder.at_end(test)
    inner.insert(scf.ConditionOp(inner.apply("ge", test.args[0], 0), *test.args))
    own = builder.sub(builder.value(warp.BlockOp(), "block"), builder.value(warp.RankOp(), "rank"))
    starts: Sequence[SSAValue] = [own, *loop.iter_args, builder.constant(0, i32)]
    new = builder.insert(scf.WhileOp(starts, body.arg_types, Region(test), Region(body)))
    new.attributes = dict(loop.attributes)
    if asks:
        answers.drain(builder, new.results[-1])
    replace(loop, *new.results[1:-1])


def _publish_to_the_cluster(first: warp.RoleOp) -> None:
    if isinstance(sync := first.prev_op, warp.SyncOp):
        for op in (mbarrier.FenceOp(), warp.ClusterArriveOp(relaxed=True), warp.ClusterWaitOp()):
            Builder.before(first).insert(op)
        erase(sync)


@dataclass(frozen=True)
class ClaimPoints(LaunchPass):
    """Have the roles of a launch that is marked for it claim their points from the hardware or a counter."""

    name = "async-claim-points"

    def rewrite(self, launch: host.LaunchOp) -> None:
        roles, cluster = all_of(warp.RoleOp, launch), launch.cluster_size
        loops = [next((x for x in all_of(scf.ForOp, r) if INDEPENDENT in x.attributes), None) for r in roles]
        found = {role: loop for role, loop in zip(roles, loops) if loop}
        if launch.attributes.pop(CLAIMS, None) is None or not roles or len(found) < len(roles):
            return
        by_hardware = "launch control" in architecture_of(launch).features
        if not (by_hardware or roles[0].single):  # Only one thread learns what an atomic gives.
            return
        # The only loop under a branch is that of a pair's products, which its first block alone runs.
        readers = [
            sum(
                (1 if role.single else role.warps.data)
                * (size // PAIR if any(ancestors(loop, role)) else size)
                for role, loop in found.items()
            )
            for size in (cluster, launch.least_cluster_size)
        ]
        answers = (_FromHardware if by_hardware else _FromCounter)(launch, readers, found[roles[0]])
        if cluster > 1:
            _publish_to_the_cluster(roles[0])
        for role, loop in found.items():
            _rewrite(loop, role, answers, asks=role is roles[0])
        remove_dead_code(launch)
