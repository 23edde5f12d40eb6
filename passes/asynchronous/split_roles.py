"""Warp specialisation: give the producer and the consumer of the channels their own warps.

Each role gets a copy of the whole loop nest, and keeps only the ops that its side needs. Scalar arithmetic is
thus repeated rather than communicated, and any nesting of loops and branches works. The roles exchange data
only through the channels.
"""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import Operation

from ...dialects import async_copy, channel, host, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ...dialects.levels import architecture_of
from ...dialects.schedule import LoopSchedule, OverlapSchedule
from ...hardware.architectures import WARPGROUP, Architecture
from ..analysis.effects import has_effects
from ..analysis.flow import ops_of, users
from ..analysis.matmuls import (
    LOADER_REGISTERS,
    WORKING_REGISTERS,
    computing_registers,
    pipelined_registers,
    tensor_core_matmuls,
)
from ..analysis.memory import accesses_of, buffer_of
from ..rewriting import LaunchPass, all_of, clone, move, remove_dead_code
from ..tile.stage_gathers import fit_to_role
from .guarded_loads import waits_before
from .rings import consumer_groups_of, goes_by_tma

# The registers that the producer role prefers when one thread issues TMA loads, and when all threads copy.
ISSUING_REGISTERS, COPYING_REGISTERS = 40, 72


def _carries_accumulators(op: channel.HandoverOp) -> bool:
    return any(isinstance(buffer.type, tm.TensorType) for buffer in op.creation.buffers)


def _is_mma_role_op(op: Operation) -> bool:
    """Whether an op belongs to the MMA role, which consumes operand tiles and produces accumulators."""
    if isinstance(op, channel.HandoverOp):
        return _carries_accumulators(op) == (op.side.data == "producer")
    return isinstance(op, tm.Tcgen05Op | tm.CopyOp)


def _carries_stores(creation: channel.CreateOp) -> bool:
    return any(
        isinstance(op, async_copy.StoreOp) for buffer in creation.buffers for op in accesses_of(buffer)
    )


def _is_store_role_op(op: Operation) -> bool:
    """Whether an op belongs to the store role, in a kernel that has one. That role does every TMA store."""
    if isinstance(op, channel.HandoverOp):
        return op.side.data == "consumer" and _carries_stores(op.creation)
    return isinstance(op, async_copy.StoreOp | async_copy.CommitOp | async_copy.WaitOp)


def is_producing(op: Operation) -> bool:
    if isinstance(op, channel.HandoverOp):
        return op.side.data == "producer" and not (_carries_accumulators(op) or _carries_stores(op.creation))
    buffer = buffer_of(op.shared) if isinstance(op, tile.CopyToSharedOp) else None
    return buffer is not None and any(isinstance(user, channel.CreateOp) for user in users(buffer.result))


def _is_load_role_op(op: Operation) -> bool:
    """The producer also takes the tickets."""
    return is_producing(op) or isinstance(op, tile.PaceOp)


def _keep(role: warp.RoleOp, is_own: Callable[[Operation], bool]) -> None:
    """Reduce a copy of the kernel to one role's own ops, and the waits for other blocks that guard them."""
    own = [op for op in ops_of(role) if isinstance(op, tile.CopyToSharedOp | tm.Tcgen05Op) and is_own(op)]
    waits = {wait for op in own for wait in waits_before(op, role)}
    remove_dead_code(role, lambda op: is_own(op) or op in waits)


def epilogue_registers(target: Architecture, warps: int, loader: int = ISSUING_REGISTERS) -> int:
    """The registers for each thread of `warps` consumer warps, beside a producer and an MMA warpgroup."""
    total = warps + 2 * WARPGROUP
    pool = target.registers_per_thread(total) * total - (loader + LOADER_REGISTERS) * WARPGROUP
    return min(pool // warps, target.thread_registers) // 8 * 8


def _budgets(launch: host.LaunchOp, single: bool) -> tuple[int, int] | tuple[None, None]:
    """The registers for each producer and each consumer thread. The producer yields some to large tiles."""
    target, group_warps = architecture_of(launch), launch.warps.data
    warps, resident = group_warps * consumer_groups_of(launch), launch.resident_blocks
    start = target.registers_per_thread((warps + WARPGROUP) * resident)
    if start == target.thread_registers:
        return None, None
    pipelined = list(filter(OverlapSchedule.pipelined.is_set, tensor_core_matmuls(launch)))
    needed = pipelined_registers(launch, pipelined, group_warps)
    loader = ISSUING_REGISTERS if single else COPYING_REGISTERS
    while (
        loader > LOADER_REGISTERS
        and computing_registers(target, warps, loader, resident) < needed + 2 * WORKING_REGISTERS
    ):
        loader -= 8
    computing = computing_registers(target, warps, loader, resident)
    return (start * (warps + WARPGROUP) - computing * warps) // WARPGROUP // 8 * 8, computing


@dataclass(frozen=True)
class SplitRoles(LaunchPass):
    """Split a block into a producer role, which loads into the channels, and a consumer role, which computes.

    Offloaded matmuls get a third role between those two, in which one thread issues the MMAs. If the stores
    go through a channel, one warp of the producer's warpgroup becomes the store role, which issues them.
    """

    name = "async-split-roles"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not all_of(channel.CreateOp, launch) or all_of(warp.RoleOp, launch):
            return
        single = all(goes_by_tma(op) for op in all_of(tile.CopyToSharedOp, launch) if is_producing(op))
        offloaded = bool(all_of(tm.Tcgen05Op, launch))
        loader_registers, computing = _budgets(launch, single)
        if offloaded:
            loader_registers = ISSUING_REGISTERS if single else COPYING_REGISTERS
            computing = epilogue_registers(architecture_of(launch), launch.warps.data, loader_registers)
        shared = (op for op in launch.body.ops if isinstance(op, tile.AllocOp) and not op.managed)
        common = {*shared, *all_of(tm.AllocOp, launch), *all_of(channel.CreateOp, launch)}
        ops = [op for op in launch.body.ops if op not in common]

        builder = Builder.before(launch).at_end(launch.body.block)
        stores = any(map(_carries_stores, all_of(channel.CreateOp, launch)))
        load = builder.insert(warp.RoleOp("load", WARPGROUP - stores, loader_registers, single))
        if stores:
            store = builder.insert(warp.RoleOp("store", 1, loader_registers, single=True))
            clone(ops, builder.at_end(store.body.block), {})
            _keep(store, _is_store_role_op)
        if offloaded:
            multiply = builder.insert(warp.RoleOp("multiply", WARPGROUP, LOADER_REGISTERS, single=True))
            clone(ops, builder.at_end(multiply.body.block), {})
            _keep(multiply, _is_mma_role_op)
        compute = builder.insert(warp.RoleOp("compute", launch.warps.data, computing))
        launch.warps = Number(compute.first_warp + compute.warps.data)
        clone(ops, builder.at_end(load.body.block), {})
        move(ops, builder.at_end(compute.body.block))
        _keep(load, _is_load_role_op)
        fit_to_role(load)
        others = [_is_load_role_op, *[_is_mma_role_op] * offloaded, *[_is_store_role_op] * stores]
        remove_dead_code(compute, lambda op: has_effects(op) and not any(owns(op) for owns in others))
        for op in (op for role in all_of(warp.RoleOp, launch)[:-1] for op in ops_of(role)):
            LoopSchedule.ping_pong.pop(op)
