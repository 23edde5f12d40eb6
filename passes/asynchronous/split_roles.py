"""Give the two sides of the channels their own warps.

Each role gets a copy of the whole loop nest and keeps what its own side needs, so scalar arithmetic is
repeated rather than passed along, and any nesting of loops and branches works.
"""

from dataclasses import dataclass

from xdsl.ir import Operation

from ...dialects import channel, host, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ...dialects.levels import architecture_of
from ...hardware.architectures import WARPGROUP, Architecture
from ..analysis.flow import is_tile, users
from ..analysis.memory import buffer_of
from ..analysis.products import (
    LOADER_REGISTERS,
    WORKING_REGISTERS,
    accumulator_registers,
    computing_registers,
    registers_of,
    tensor_products,
)
from ..marks import LATE, TURNS
from ..rewriting import LaunchPass, all_of, clone, has_effects, move, remove_dead_code
from .rings import goes_by_tma, teams_of

# What the loading role would like to keep when one thread issues TMA loads, and when all its threads copy.
ISSUING_REGISTERS, COPYING_REGISTERS = 40, 72


def _carries_sums(op: channel.HandoverOp) -> bool:
    return any(isinstance(buffer.type, tm.TensorType) for buffer in op.creation.buffers)


def _is_multiplying(op: Operation) -> bool:
    """Whether an op is for the role of offloaded products, which takes tiles and gives sums."""
    if isinstance(op, channel.HandoverOp):
        return _carries_sums(op) == (op.side.data == "producer")
    return isinstance(op, tm.Tcgen05Op | tm.CopyOp)


def is_producing(op: Operation) -> bool:
    if isinstance(op, channel.HandoverOp):
        return op.side.data == "producer" and not _carries_sums(op)
    buffer = buffer_of(op.shared) if isinstance(op, tile.FetchOp) else None
    return buffer is not None and any(isinstance(user, channel.CreateOp) for user in users(buffer.result))


def epilogue_registers(target: Architecture, warps: int, loader: int = ISSUING_REGISTERS) -> int:
    """What each of `warps` computing warps can have beside a loading and a multiplying warpgroup."""
    total = warps + 2 * WARPGROUP
    pool = target.registers_per_thread(total) * total - (loader + LOADER_REGISTERS) * WARPGROUP
    return min(pool // warps, target.thread_registers) // 8 * 8


def _budgets(launch: host.LaunchOp, single: bool) -> tuple[int, int] | tuple[None, None]:
    """Registers for each loading and each computing thread. The loader gives way when tiles need them."""
    target, team = architecture_of(launch), launch.warps.data
    warps = team * teams_of(launch)
    start = target.registers_per_thread(warps + WARPGROUP)
    if start == target.thread_registers:
        return None, None
    operands = {op.left for op in tensor_products(launch) if is_tile(op.left) and LATE in op.attributes}
    needed = accumulator_registers(launch, team) + sum(registers_of(x, team) for x in operands)
    loader = ISSUING_REGISTERS if single else COPYING_REGISTERS
    while (
        loader > LOADER_REGISTERS
        and computing_registers(target, warps, loader) < needed + 2 * WORKING_REGISTERS
    ):
        loader -= 8
    computing = computing_registers(target, warps, loader)
    return (start * (warps + WARPGROUP) - computing * warps) // WARPGROUP // 8 * 8, computing


@dataclass(frozen=True)
class SplitRoles(LaunchPass):
    """Split a block into a loading role, which produces for the channels, and a computing role.

    Offloaded products get a third between them, of one thread.
    """

    name = "async-split-roles"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not all_of(channel.CreateOp, launch) or all_of(warp.RoleOp, launch):
            return
        single = all(goes_by_tma(op) for op in all_of(tile.FetchOp, launch) if is_producing(op))
        offloaded = bool(all_of(tm.Tcgen05Op, launch))
        loader_registers, computing = _budgets(launch, single)
        if offloaded:
            loader_registers = ISSUING_REGISTERS if single else COPYING_REGISTERS
            computing = epilogue_registers(architecture_of(launch), launch.warps.data, loader_registers)
        shared = (op for op in launch.body.ops if isinstance(op, tile.AllocOp) and not op.managed)
        common = {*shared, *all_of(tm.AllocOp, launch), *all_of(channel.CreateOp, launch)}
        ops = [op for op in launch.body.ops if op not in common]

        builder = Builder.before(launch).at_end(launch.body.block)
        load = builder.insert(warp.RoleOp("load", WARPGROUP, loader_registers, single))
        if offloaded:
            multiply = builder.insert(warp.RoleOp("multiply", WARPGROUP, LOADER_REGISTERS, single=True))
            clone(ops, builder.at_end(multiply.body.block), {})
            remove_dead_code(multiply, _is_multiplying)
        compute = builder.insert(warp.RoleOp("compute", launch.warps.data, computing))
        launch.warps = Number(compute.first_warp + compute.warps.data)
        clone(ops, builder.at_end(load.body.block), {})
        move(ops, builder.at_end(compute.body.block))
        remove_dead_code(load, is_producing)
        remove_dead_code(
            compute,
            lambda op: has_effects(op) and not (is_producing(op) or (offloaded and _is_multiplying(op))),
        )
        for op in load.walk():
            op.attributes.pop(TURNS, None)
