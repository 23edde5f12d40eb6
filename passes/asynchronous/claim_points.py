"""Cluster launch control: launch a cluster for each point, and let running ones claim others.

A cluster that finishes early, or that starts while another kernel still runs, then takes more points.
Each role's loop over the points becomes:

    while (first >= 0) {
      wait until all have read this slot's last answer;  claim into it     (first role of the first block)
      the work of block `first + rank`
      wait for the answer;  first = the first block claimed, or -1;  say that it has been read
    }

The answers form a ring, so that the first role can run ahead of the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Region, SSAValue

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects.builder import INDEX, Builder
from ...hardware.tcgen05 import PAIR
from ..analysis.flow import ancestors, terminator
from ..marks import CLAIMS, INDEPENDENT
from ..rewriting import LaunchPass, all_of, erase, guard, remove_dead_code, replace

DEPTH = 3  # The loads, the products and the epilogue can each be at a different point.


def _is_first(builder: Builder) -> SSAValue:
    return builder.apply("eq", builder.value(warp.RankOp(), "rank"), 0)


class _Answers:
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

    def ask(self, builder: Builder, count: SSAValue) -> None:
        slot, first = self._place(builder, count)[0], _is_first(builder)
        answer = builder.value(tile.SlotOp(self.buffer, slot))
        guard([self._wait_for_readers(builder, count)], first)
        builder.insert(mbarrier.ArriveOp(self.answered, slot, "role", expect=async_copy.ANSWER.bytes))
        guard([builder.insert(async_copy.ClaimOp(answer, self.answered, slot))], first)

    def take(self, builder: Builder, count: SSAValue, role: warp.RoleOp) -> SSAValue:
        """The first block of the next cluster, or -1."""
        slot, parity = self._place(builder, count)
        builder.insert(mbarrier.WaitOp(self.answered, slot, parity))
        block = builder.value(async_copy.ClaimedOp(builder.value(tile.SlotOp(self.buffer, slot))), "claimed")
        builder.insert(async_copy.FenceOp())
        first = builder.constant(0, i32) if self.cluster > 1 else None
        builder.insert(mbarrier.ArriveOp(self.read, slot, "role" if role.single else "warp", peer=first))
        return block

    def drain(self, builder: Builder, count: SSAValue) -> None:
        """The first block must not exit while its peers still arrive on its barriers."""
        if self.cluster > 1:
            first = _is_first(builder)
            guard([self._wait_for_readers(builder, builder.add(count, DEPTH - 1))], first)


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
        answers.ask(builder.at_start(body), count)
    last = Builder.before(end)
    end.operands = [answers.take(last, count, role), *end.operands, last.add(count, 1)]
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
    """Have the roles of a launch that is marked for it claim their points from the hardware, one by one."""

    name = "async-claim-points"

    def rewrite(self, launch: host.LaunchOp) -> None:
        roles, cluster = all_of(warp.RoleOp, launch), launch.cluster_size
        loops = [next((x for x in all_of(scf.ForOp, r) if INDEPENDENT in x.attributes), None) for r in roles]
        found = {role: loop for role, loop in zip(roles, loops) if loop}
        if launch.attributes.pop(CLAIMS, None) is None or not roles or len(found) < len(roles):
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
        answers, plan = _Answers(launch, readers), Builder.before(launch)
        launch.operands = [plan.mul(plan.convert(found[roles[0]].ub, INDEX), cluster)]
        if cluster > 1:
            _publish_to_the_cluster(roles[0])
        for role, loop in found.items():
            _rewrite(loop, role, answers, asks=role is roles[0])
        remove_dead_code(launch)
