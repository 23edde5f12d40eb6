"""Prepare matmuls for a thread of their own, and pass their accumulators through a channel in tensor memory.

    %slot = channel.acquire %sums as producer
    for k { mma.tcgen05 ... into %buffer[%slot] plus (k > first) }
    channel.release as producer
    %slot = channel.acquire %sums as consumer;  mma.load %buffer[%slot];  channel.release as consumer

With two stages, the next work tile's MMAs overlap this one's epilogue. This is legal when the matmuls need
nothing from registers: all their operands run ahead through channels, and all their accumulators start at
zero.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial, reduce

from xdsl.dialects.builtin import i1
from xdsl.ir import Operation, SSAValue

from ...dialects import channel, host, tile
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder, integer_of
from ...dialects.levels import architecture_of
from ...dialects.schedule import LaunchSchedule
from ...hardware import tcgen05
from ..analysis.accumulators import Accumulator, accumulators_of
from ..analysis.flow import controls, result_of, users
from ..analysis.matmuls import (
    WORKING_REGISTERS,
    accumulator_registers,
    scaled_sides,
    stored_operands,
    tensor_core_matmuls,
)
from ..analysis.memory import accesses_of, buffer_of
from ..analysis.ordering import may_precede, ordering_ops
from ..rewriting import LaunchPass, backward_slice, erase, move, remove_dead_code
from .rings import MIN_OVERLAP_STAGES
from .split_roles import epilogue_registers


def _scales_type(side: tile.DequantizeOp) -> tm.TensorType:
    return tm.scales_type(len(side.scales) * tile.shape_of(side.codes.type)[1] // side.format.atom_bytes)


def _stages_that_fit(launch: host.LaunchOp) -> int:
    """How many stages of every accumulator fit in tensor memory, beside any scales."""
    scales = sum(
        _scales_type(side).columns for op in tensor_core_matmuls(launch) for side in scaled_sides(op)
    )
    return (tcgen05.COLUMNS - scales) // sum(total.type.columns for total in accumulators_of(launch))


def _operand_obstacle(matmuls: list[tile.MatmulOp], ahead: list[tile.CopyToSharedOp]) -> str | None:
    copies = {buffer_of(copy.shared): copy for copy in ahead}
    for op in matmuls:
        sources = [copies.get(buffer_of(x)) for x in stored_operands(op)]
        if not all(sources):
            return "an operand is computed, or does not run ahead"
        if not any(copy and copy.parent is op.parent for copy in sources):
            return "both operands of a matmul are loaded outside its loop or branch"
    readers = {*matmuls, *(side for op in matmuls for side in scaled_sides(op))}
    if any(op is not copy and op not in readers for copy in ahead for op in accesses_of(copy.shared)):
        return "a tile that runs ahead is also read into registers"
    return None


def offload_obstacle(launch: host.LaunchOp, ahead: list[tile.CopyToSharedOp]) -> str | None:
    """The reason why the matmuls cannot have a role of their own, or None if they can."""
    matmuls, accumulators, warps = tensor_core_matmuls(launch), accumulators_of(launch), launch.warps.data
    if obstacle := _operand_obstacle(matmuls, ahead):
        return obstacle
    if any(x.releases and may_precede(x, op) for x in ordering_ops(launch) for op in matmuls):
        return "an atomic or a signal comes before a matmul, and must follow the loads of earlier matmuls"
    if not all(total.starts_at_zero for total in accumulators):
        return "an accumulator does not start at zero"
    if not _stages_that_fit(launch):
        return "the accumulators do not all fit in tensor memory"
    needed = accumulator_registers(launch, warps) + WORKING_REGISTERS
    return "registers are short" if needed > epilogue_registers(architecture_of(launch), warps) else None


def _offload(accumulators: list[Accumulator], stages: int, launch: host.LaunchOp) -> None:
    """Make one channel, either for a single accumulator or for all the accumulators of one loop."""
    loop = accumulators[0].loop
    first, last = (loop, loop) if loop else (accumulators[0].matmuls[0], accumulators[0].matmuls[-1])
    before, after = Builder.before(first), Builder.after(last)
    bounds = [x for total in accumulators for inner in total.loops for x in controls(inner)]
    move(backward_slice(bounds, first.is_ancestor), before)
    top = before.at_start(launch.body.block)
    buffers = [top.value(tm.AllocOp("sum", total.type, stages), "sum") for total in accumulators]
    ring = top.value(channel.CreateOp("sums", stages, buffers), "sums")
    slot = before.value(channel.AcquireOp(ring, "producer"), "slot")
    after.insert(channel.ReleaseOp(ring, slot, "producer"))
    taken = after.value(channel.AcquireOp(ring, "consumer"), "slot")
    for total, buffer in zip(accumulators, buffers):
        total.total.replace_all_uses_with(_loaded(after, total, buffer, taken))
    after.insert(channel.ReleaseOp(ring, taken, "consumer"))
    for total, buffer in zip(accumulators, buffers):
        for op in total.matmuls:
            builder = Builder.before(op)
            if op is not total.matmuls[0]:
                adds = builder.constant(1, i1)
            else:
                later = [builder.apply("ne", x.body.block.args[0], x.lb) for x in total.loops]
                adds = reduce(partial(builder.apply, "or"), later) if later else None
            _start(op, buffer, slot, adds, top)
        erase_matmuls(total)


def _start(op: tile.MatmulOp, buffer: SSAValue, slot: SSAValue, adds: SSAValue | None, top: Builder) -> None:
    builder, sides = Builder.before(op), scaled_sides(op)
    (left, right, *_), scales = stored_operands(op), list[SSAValue]()
    for side in sides:
        scales.append(top.value(tm.AllocOp("scales", _scales_type(side)), "scales"))
        builder.insert(tm.CopyOp(side.scales, scales[-1]))
    if sides:
        right = builder.value(tile.TransposeOp(right, (1, 0)))
    builder.insert(tm.Tcgen05Op(left, right, buffer, slot, adds, scales, [side.word for side in sides]))
    # Block-scaled codes were released after they were dequantised. The MMA reads them itself, so their
    # release must move after it.
    taken = dict.fromkeys(part.index for x in stored_operands(op) if (part := result_of(x, tile.SlotOp)))
    releases = [x for index in taken for x in users(index) if isinstance(x, channel.ReleaseOp)]
    move([x for x in releases if x.parent is op.parent and x.is_before_in_block(op)], builder)


def _loaded(builder: Builder, total: Accumulator, buffer: SSAValue, slot: SSAValue) -> SSAValue:
    """Load an accumulator. A loop with no iterations leaves its stage unwritten, so that case gives zeros."""
    type, steps = tile.RegType.of(total.total), (builder.apply("lt", x.lb, x.ub) for x in total.loops)

    def load(builder: Builder) -> list[SSAValue]:
        return [builder.value(tm.LoadOp(buffer, slot, type), total.total.name_hint)]

    if integer_of(runs := reduce(partial(builder.apply, "and"), steps, builder.constant(1, i1))):
        return load(builder)[0]
    return builder.branch(runs, load, lambda builder: [builder.constant(0, type)])[0]


def erase_matmuls(total: Accumulator) -> None:
    """Erase the matmuls of an accumulator whose total is unused. Its loop-carried value is left dead."""
    if total.loop and (variable := total.matmuls[0].accumulator):
        total.matmuls[-1].result.replace_all_uses_with(variable)
    for op in reversed(total.matmuls):
        erase(op)


@dataclass(frozen=True)
class OffloadMmas(LaunchPass):
    """In a launch with `mma_role`, put a channel in tensor memory between the MMAs and their epilogue."""

    name = "async-offload-products"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not LaunchSchedule.mma_role.pop(launch):
            return
        accumulators, groups = accumulators_of(launch), defaultdict[Operation, list[Accumulator]](list)
        stages = min(MIN_OVERLAP_STAGES, _stages_that_fit(launch))
        for total in accumulators:
            groups[total.loop or total.matmuls[0]].append(total)
        for group in groups.values():
            _offload(group, stages, launch)
        remove_dead_code(launch)
