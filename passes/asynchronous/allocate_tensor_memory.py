"""Give every buffer of tensor memory its columns, and have the block reserve them at its start and free them.

Buffers that one role fills and drains share columns when their lives do not overlap. The role that loads the
last sums frees the memory, since it has then seen every product end.
"""

from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import host, mbarrier, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ...dialects.location import refuse
from ...hardware import tcgen05
from ..analysis.flow import users
from ..marks import MANAGED
from ..rewriting import LaunchPass, all_of, erase, move
from .issue_in_role import hand_over


def _end_of(access: Operation) -> Operation | None:
    """The op by which an access has ended, if its own block shows one."""
    signal = op = access.next_op
    if not isinstance(access, tm.Tcgen05Op):
        return op if isinstance(op, tm.CompleteOp) else None
    while op and isinstance(signal, tm.SignalOp):
        if isinstance(op, mbarrier.WaitOp) and op.barriers is signal.barriers:
            return op
        op = op.next_op
    return None


def _columns(buffers: list[tm.AllocOp], launch: host.LaunchOp) -> dict[tm.AllocOp, int]:
    """First fit, the widest first. In a kernel written by hand, no buffer shares its columns."""
    position = {op: index for index, op in enumerate(launch.walk())}

    def lifetime(buffer: tm.AllocOp) -> range:
        accesses = users(buffer.result)
        ends = [position[end] for op in accesses if (end := _end_of(op))]
        if MANAGED not in launch.attributes or not ends or len(ends) < len(accesses):
            return range(len(position))
        return range(min(position[op] for op in accesses), max(ends) + 1)

    lives, offsets = {buffer: lifetime(buffer) for buffer in buffers}, dict[tm.AllocOp, int]()
    for buffer in sorted(buffers, key=lambda buffer: -buffer.columns):
        offset, life = 0, lives[buffer]
        for other, start in sorted(offsets.items(), key=lambda item: item[1]):
            coexist = life.start < lives[other].stop and lives[other].start < life.stop
            if coexist and offset + buffer.columns > start:
                offset = max(offset, start + other.columns)
        offsets[buffer] = offset
    return offsets


def _start(launch: host.LaunchOp) -> Builder:
    """Before the next kernel may start: it could take the columns, and then wait for this one to end."""
    ops = list(launch.body.ops)
    set_up = (tile.AllocOp, mbarrier.AllocOp, mbarrier.InitOp, mbarrier.FenceOp, tm.AllocOp)
    first = next(op for op in ops if not isinstance(op, (*set_up, warp.ClusterArriveOp, warp.ClusterWaitOp)))
    if isinstance(first, warp.SyncOp) and isinstance(role := first.next_op, warp.RoleOp):
        erase(first)  # The one that publishes the address serves.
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
        hand_over(builder)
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
                placed[0], "tensor memory is placed by hand only in part; place all its buffers, or none"
            )
        offsets = _columns(buffers, launch)
        if (needed := max(at + buffer.columns for buffer, at in offsets.items())) > tcgen05.COLUMNS:
            raise refuse(
                max(buffers, key=lambda buffer: buffer.columns),
                f"the kernel needs {needed} columns of tensor memory, and a block has {tcgen05.COLUMNS}; "
                "use smaller tiles, or ones of a multiple of 128 rows",
            )
        columns = next(count for count in tcgen05.RESERVATIONS if count >= needed)
        roles = all_of(warp.RoleOp, launch)
        roles = [role for role in roles if all_of(tm.TransferOp, role)] or roles[-1:]
        pair = any(op.pair for op in all_of(tm.Tcgen05Op, launch))

        builder = _start(launch)
        mailbox = builder.value(tile.AllocOp("tensor_memory", tm.MAILBOX), "mailbox")
        builder.insert(tm.ReserveOp(mailbox, columns, roles[-1].first_warp if roles else 0, pair))
        hand_over(builder)
        base = builder.insert(tm.BaseOp(mailbox))
        base.result.name_hint = "base"
        for buffer, offset in offsets.items():
            buffer.operands, buffer.offset = [base.result], Number(offset)
        move(buffers, Builder.after(base))
        _free(launch, roles, base.result, columns, pair)
