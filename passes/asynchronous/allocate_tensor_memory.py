"""Assign columns to every buffer in tensor memory, and make the block reserve and free those columns.

Buffers that one role both writes and reads share columns when their live ranges do not overlap. The role that
loads the last accumulators frees the memory, because by then it has seen every MMA complete.
"""

from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import host, mbarrier, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ...dialects.location import refuse
from ...dialects.schedule import LaunchSchedule
from ...hardware import tcgen05
from ..analysis.flow import ops_of, users
from ..analysis.memory import first_fit, overlap
from ..rewriting import LaunchPass, all_of, erase, move
from .issue_in_role import sync_tensor_memory


def _end_of(access: Operation) -> Operation | None:
    """The op after which an access is known to be complete, if there is one in the same block of ops."""
    signal = op = access.next_op
    if not isinstance(access, tm.Tcgen05Op):
        return op if isinstance(op, tm.CompleteOp) else None
    while op and isinstance(signal, tm.SignalOp):
        if isinstance(op, mbarrier.WaitOp) and op.barriers is signal.barriers:
            return op
        op = op.next_op
    return None


def _columns(buffers: list[tm.AllocOp], launch: host.LaunchOp) -> dict[tm.AllocOp, int]:
    """Place the buffers by first fit, widest first. In a hand-written launch, no buffers share columns."""
    position = {op: index for index, op in enumerate(ops_of(launch))}

    def lifetime(buffer: tm.AllocOp) -> range:
        accesses = users(buffer.result)
        ends = [position[end] for op in accesses if (end := _end_of(op))]
        if not LaunchSchedule.managed.is_set(launch) or not ends or len(ends) < len(accesses):
            return range(len(position))
        return range(min(position[op] for op in accesses), max(ends) + 1)

    lives, offsets = {buffer: lifetime(buffer) for buffer in buffers}, dict[tm.AllocOp, int]()
    for buffer in sorted(buffers, key=lambda buffer: -buffer.columns):
        taken = ((at, x.columns) for x, at in offsets.items() if overlap(lives[buffer], lives[x]))
        offsets[buffer] = first_fit(buffer.columns, taken)
    return offsets


def _start(launch: host.LaunchOp) -> Builder:
    """The place to reserve tensor memory, which must come before the next kernel is allowed to start.

    Otherwise that kernel could take the columns, and then wait for this one to end.
    """
    ops = list(launch.body.ops)
    set_up = (tile.AllocOp, mbarrier.AllocOp, mbarrier.InitOp, mbarrier.FenceOp, tm.AllocOp)
    first = next(op for op in ops if not isinstance(op, (*set_up, warp.ClusterArriveOp, warp.ClusterWaitOp)))
    if isinstance(first, warp.SyncOp) and isinstance(role := first.next_op, warp.RoleOp):
        erase(first)  # The barrier that publishes the base address replaces this one.
        return Builder.before(role)
    return Builder.before(first)


def _free(launch: host.LaunchOp, roles: list[warp.RoleOp], base: SSAValue, columns: int, pair: bool) -> None:
    builder = Builder.before(launch).at_end((roles[-1] if roles else launch).body.block)
    if others := roles[:-1]:
        top = Builder.before(launch).at_start(launch.body.block)
        drained = top.value(mbarrier.AllocOp("drained", 1), "drained")
        top.insert(mbarrier.InitOp(drained, sum(role.warps.data for role in others)))
        zero = top.constant(0, i32)
        for end in (builder.at_end(role.body.block) for role in others):
            end.insert(tm.OrderOp("before"))
            end.insert(mbarrier.ArriveOp(drained, zero, "warp"))
        builder.insert(mbarrier.WaitOp(drained, zero, zero))
    if pair:
        for op in (tm.OrderOp("before"), warp.ClusterArriveOp(), warp.ClusterWaitOp(), tm.OrderOp("after")):
            builder.insert(op)
    else:
        sync_tensor_memory(builder)
    builder.insert(tm.FreeOp(base, columns, pair))


@dataclass(frozen=True)
class AllocateTensorMemory(LaunchPass):
    """Assign columns of tensor memory by liveness, and add the ops that reserve and free them."""

    name = "async-allocate-tensor-memory"

    def rewrite(self, launch: host.LaunchOp) -> None:
        buffers = all_of(tm.AllocOp, launch)
        if all(buffer.offset for buffer in buffers):
            return
        if placed := [*all_of(tm.ReserveOp, launch), *(buffer for buffer in buffers if buffer.offset)]:
            raise refuse(
                placed[0], "only some buffers of tensor memory are placed by hand; place all of them, or none"
            )
        offsets = _columns(buffers, launch)
        if (needed := max(at + buffer.columns for buffer, at in offsets.items())) > tcgen05.COLUMNS:
            raise refuse(
                max(buffers, key=lambda buffer: buffer.columns),
                f"the kernel needs {needed} columns of tensor memory, and a block has {tcgen05.COLUMNS}; "
                "use smaller tiles, or tiles with a multiple of 128 rows",
            )
        columns = next(count for count in tcgen05.RESERVATIONS if count >= needed)
        roles = all_of(warp.RoleOp, launch)
        roles = [role for role in roles if all_of(tm.TransferOp, role)] or roles[-1:]
        pair = any(op.pair for op in all_of(tm.Tcgen05Op, launch))

        builder = _start(launch)
        mailbox = builder.value(tile.AllocOp("tensor_memory", tm.MAILBOX), "mailbox")
        builder.insert(tm.ReserveOp(mailbox, columns, roles[-1].first_warp if roles else 0, pair))
        sync_tensor_memory(builder)
        base = builder.insert(tm.BaseOp(mailbox))
        base.result.name_hint = "base"
        for buffer, offset in offsets.items():
            buffer.operands, buffer.offset = [base.result], Number(offset)
        move(buffers, Builder.after(base))
        _free(launch, roles, base.result, columns, pair)
