"""Ping-pong: two roles take a block's points in turn, so one's epilogue runs under the other's products.

Each role is a copy of the same loop over all the points. At the other's points it does only the scalar
arithmetic, which moves its cursors past the slots that the other uses. A barrier with no data passes the turn
once a point's last slot has been taken: without it a role could look for a phase that is a whole lap ahead.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr, i32
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, mbarrier, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ..analysis.flow import terminator
from ..analysis.memory import accesses_of
from ..marks import INDEPENDENT, TEAMS
from ..rewriting import LaunchPass, all_of, body_of, clone, has_effects, move, remove_dead_code, thread


def _take_every_second_point(role: warp.RoleOp, team: int, turns: SSAValue) -> None:
    loop = next(op for op in role.body.ops if isinstance(op, scf.ForOp) and INDEPENDENT in op.attributes)
    skipped = set[Operation]()

    def rewrite(block: Block, state: Sequence[SSAValue]) -> list[SSAValue]:
        ops, end, (count,) = body_of(block), terminator(block), state
        builder = Builder.before(end)

        def theirs(builder: Builder) -> list[SSAValue]:
            copies: dict[SSAValue, SSAValue] = {}
            clone(ops, builder, copies)
            skipped.update(builder.point.block.walk())
            return [copies.get(x, x) for x in end.operands]

        def ours(builder: Builder) -> list[SSAValue]:
            # The first team's first turn is the parity that a new barrier lets through.
            parity = builder.apply("and", builder.add(builder.apply("div", count, 2), 1 - team), 1)
            builder.insert(mbarrier.WaitOp(turns, builder.constant(team, i32), parity))
            move(ops, builder)
            last = Builder.after(next(op for op in reversed(ops) if all_of(mbarrier.WaitOp, op)))
            last.insert(mbarrier.ArriveOp(turns, last.constant(1 - team, i32), "warp"))
            return list(end.operands)

        end.operands = builder.branch(builder.apply("ne", builder.apply("and", count, 1), team), theirs, ours)
        return [builder.add(count, 1)]

    thread(loop, [Builder.before(loop).constant(0, i32)], rewrite)
    remove_dead_code(role, lambda op: has_effects(op) and op not in skipped)


@dataclass(frozen=True)
class Alternate(LaunchPass):
    """Double the computing role of a launch that is marked for it. Each team takes every second point."""

    name = "async-alternate"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if launch.attributes.pop(TEAMS, None) is None or not (roles := all_of(warp.RoleOp, launch)):
            return
        first = roles[-1]
        builder = Builder.before(all_of(mbarrier.InitOp, launch)[0])
        turns = builder.value(mbarrier.AllocOp("turn", 2), "turn")
        builder.insert(mbarrier.InitOp(turns, first.warps.data))
        copies: dict[SSAValue, SSAValue] = {}
        buffers = [op for op in launch.body.ops if isinstance(op, tile.AllocOp)]
        clone([op for op in buffers if all(map(first.is_ancestor, accesses_of(op.result)))], builder, copies)
        second = Builder.after(first).insert(first.clone(copies))
        launch.warps = Number(launch.warps.data + first.warps.data)
        for team, role in enumerate((first, second)):
            role.label = StringAttr(f"{role.label.data}{team}")
            _take_every_second_point(role, team, turns)
