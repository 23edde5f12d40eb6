"""Ping-pong: two roles take alternate work tiles, so that one's epilogue overlaps the other's MMAs.

Each role is a copy of the same loop over all the work tiles. For the other role's work tiles it runs only the
scalar arithmetic, which moves its cursors past the stages that the other role uses.

A role signals the other's turn on a barrier once it has acquired the last stage of a work tile. Without that
barrier, a role could wait for a phase that is a whole lap of the ring buffer ahead, and the parity could not
tell the two apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr, i32
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, internals, mbarrier, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ..analysis.effects import has_effects
from ..analysis.flow import terminator
from ..analysis.memory import accesses_of
from ..rewriting import LaunchPass, add_carried_values, all_of, body_of, clone, move, remove_dead_code


def _take_every_second_work_tile(role: warp.RoleOp, group: int, order_barriers: SSAValue) -> None:
    loop = next(
        op for op in role.body.ops if isinstance(op, scf.ForOp) and LoopSchedule.work_tiles.is_set(op)
    )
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
            # The first role's first turn waits for parity 1, which returns at once on a new barrier.
            # Neither addend is 0, so both roles get the same ops, and can share their code.
            parity = builder.apply("and", builder.add(builder.apply("div", count, 2), 3 - group), 1)
            builder.insert(mbarrier.WaitOp(order_barriers, builder.constant(group, i32), parity))
            move(ops, builder)
            last = Builder.after(next(op for op in reversed(ops) if all_of(mbarrier.WaitOp, op)))
            last.insert(mbarrier.ArriveOp(order_barriers, last.constant(1 - group, i32), "warp"))
            return list(end.operands)

        end.operands = builder.branch(
            builder.apply("ne", builder.apply("and", count, 1), group), theirs, ours
        )
        return [builder.add(count, 1)]

    add_carried_values(loop, [Builder.before(loop).constant(0, i32)], rewrite)
    remove_dead_code(role, lambda op: has_effects(op) and op not in skipped)


@dataclass(frozen=True)
class PingPong(LaunchPass):
    """Double the consumer role of a launch with `ping_pong`. Each copy takes every second work tile."""

    name = "async-alternate"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not LaunchSchedule.ping_pong.pop(launch) or not (roles := all_of(warp.RoleOp, launch)):
            return
        first = roles[-1]
        builder = Builder.before(all_of(mbarrier.InitOp, launch)[0])
        order_barriers = builder.value(mbarrier.AllocOp("turn", 2), "turn")
        builder.insert(mbarrier.InitOp(order_barriers, first.warps.data))
        copies: dict[SSAValue, SSAValue] = {}
        buffers = [op for op in launch.body.ops if isinstance(op, tile.AllocOp)]
        clone([op for op in buffers if all(map(first.is_ancestor, accesses_of(op.result)))], builder, copies)
        second = Builder.after(first).insert(internals.clone(first, copies))
        launch.warps = Number(launch.warps.data + first.warps.data)
        for group, role in enumerate((first, second)):
            role.label = StringAttr(f"{role.label.data}{group}")
            _take_every_second_work_tile(role, group, order_barriers)
