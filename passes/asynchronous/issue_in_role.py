"""Lower the remaining matmuls to MMAs on tensor memory, issued by the role that computes their operands.

    mma.store the left operand and the accumulator;  mma.complete stores
    mma.order before;  warp.sync role;  mma.order after
    mma.tcgen05;  mma.signal %done
    ... ops that need neither the result nor the operands' stages ...
    mbarrier.wait %done;  mma.order after;  mma.load;  mma.complete loads

This is the general form, for matmuls that got no role of their own. An accumulator that a loop only adds to
is stored before the loop and loaded after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i1, i32
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...hardware.architectures import WARPGROUP
from ..analysis.accumulators import Accumulator, accumulators_of, tensor_type
from ..analysis.flow import is_tile
from ..analysis.matmuls import split_of, tensor_core_matmuls
from ..analysis.memory import buffer_of
from ..rewriting import LaunchPass, add_carried_values, remove_dead_code
from .issue_mmas import held_by, touched_by
from .offload_mmas import erase_matmuls


def sync_tensor_memory(builder: Builder) -> None:
    """Order the role's completed accesses to tensor memory before the accesses that it will start next."""
    for op in (tm.OrderOp("before"), warp.SyncOp(), tm.OrderOp("after")):
        builder.insert(op)


def _place_wait(op: tile.MatmulOp) -> tm.OrderOp:
    """Insert the fence that will follow the wait for a matmul, as late in its block of ops as possible."""
    last: Operation = op
    if (resources := held_by(op)) is not None:
        held = {resource: 0 for resource in resources if resource is op.result or not is_tile(resource)}
        while (following := last.next_op) and not following.has_trait(IsTerminator):
            if isinstance(following, warp.RoleOp) or any(x in held for x in touched_by(following, held)):
                break
            last = following
    return Builder(Builder.after(last).point, op.location).insert(tm.OrderOp("after"))


def _owns_its_lanes(role: warp.RoleOp | host.LaunchOp) -> bool:
    """Whether each warp has the same lanes of every buffer to itself, and so needs no barrier for them."""
    target, warps = architecture_of(role), role.warps.data
    shapes = (tile.shape_of(op.result.type) for op in tensor_core_matmuls(role))
    splits = (split_of(target, m, n, warps) for m, n in shapes)
    return warps <= 2 * WARPGROUP and all(split and split.column_groups == 1 for split in splits)


def _store(builder: Builder, value: SSAValue, buffer: SSAValue, private: bool) -> None:
    if not private:
        sync_tensor_memory(builder)
    builder.insert(tm.StoreOp(value, buffer, builder.constant(0, i32)))
    builder.insert(tm.CompleteOp("stores"))


def _issue(
    total: Accumulator, fences: dict[tile.MatmulOp, tm.OrderOp], private: bool
) -> list[mbarrier.WaitOp]:
    """Lower the matmuls of one accumulator, and return their waits. Their parities are set later."""
    first, waits = total.matmuls[0], list[mbarrier.WaitOp]()
    top = Builder.before(first).at_start(warp.role_of(first).body.block)
    zero, buffer = top.constant(0, i32), top.value(tm.AllocOp("sum", total.type), "sum")
    stored = total.loop is not None or not total.starts_at_zero
    if stored and total.start:
        _store(Builder.before(total.loop or first), total.start, buffer, private)
    for op in total.matmuls:
        builder, left = Builder.before(op), op.left
        done = top.value(mbarrier.AllocOp("product", 1), "product")
        top.insert(mbarrier.InitOp(done, 1))
        if is_tile(left):
            left = top.value(tm.AllocOp("left", tensor_type(left)), "left")
            _store(builder, op.left, left, private)
        if any(shared.managed for x in (op.left, op.right) if (shared := buffer_of(x))):
            builder.insert(async_copy.FenceOp())
        sync_tensor_memory(builder)
        adds = builder.constant(1, i1) if stored or op is not first else None
        builder.insert(tm.Tcgen05Op(left, op.right, buffer, zero, adds))
        builder.insert(tm.SignalOp(done, zero))
        waits.append(Builder.before(fences[op]).insert(mbarrier.WaitOp(done, zero, zero)))
    builder = Builder.after(total.loop or fences[total.matmuls[-1]])
    loaded = builder.value(tm.LoadOp(buffer, zero, tile.RegType.of(total.total)), total.total.name_hint)
    builder.insert(tm.CompleteOp("loads"))
    total.total.replace_all_uses_with(loaded)
    erase_matmuls(total)
    return waits


def _flip_parity(block: Block, wait: mbarrier.WaitOp, state: Sequence[SSAValue]) -> Sequence[SSAValue]:
    """Carry the parity of a wait through the loops and branches around it, and flip it after each wait."""
    around = block.find_ancestor_op_in_block(wait)
    if around is wait:
        wait.operands = [wait.barriers, wait.slot, *state]
        return [Builder.after(wait).apply("xor", state[0], 1)]
    return (
        add_carried_values(around, state, lambda inner, state: _flip_parity(inner, wait, state))
        if around
        else state
    )


@dataclass(frozen=True)
class IssueInRole(LaunchPass):
    """On a target with tensor memory, make one thread of the role issue each remaining `tile.matmul`."""

    name = "async-issue-in-role"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if "tcgen05" not in architecture_of(launch).features or not (matmuls := tensor_core_matmuls(launch)):
            return
        private = all(map(_owns_its_lanes, {warp.role_of(op) for op in matmuls}))
        fences = {op: _place_wait(op) for op in matmuls}
        waits = [wait for total in accumulators_of(launch) for wait in _issue(total, fences, private)]
        for wait in waits:
            _flip_parity(warp.role_of(wait).body.block, wait, [wait.parity])
        remove_dead_code(launch)
