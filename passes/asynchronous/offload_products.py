"""Give the products a thread of their own, and make their sums in tensor memory a channel.

    %slot = channel.acquire %sums as producer
    for k { mma.tcgen05 ... into %buffer[%slot] plus (k > first) }
    channel.release as producer
    %slot = channel.acquire %sums as consumer;  mma.load %buffer[%slot];  channel.release as consumer

With two slots, the next tile's products run under this tile's epilogue. It applies when the products need
nothing from registers: all their operands run ahead through channels, and all their sums start at zero.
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
from ...hardware import tcgen05
from ..analysis.chains import Sum, sums_of
from ..analysis.flow import controls, users
from ..analysis.memory import accesses_of, buffer_of
from ..analysis.products import (
    WORKING_REGISTERS,
    accumulator_registers,
    scaled_sides,
    stored_operands,
    tensor_products,
)
from ..marks import OFFLOADED
from ..rewriting import LaunchPass, cone, erase, move, remove_dead_code, result_of
from .rings import OVERLAP_DEPTH
from .split_roles import epilogue_registers


def _scales_type(side: tile.DequantizeOp) -> tm.TensorType:
    return tm.scales_type(len(side.scales) * tile.shape_of(side.codes.type)[1] // side.format.atom_bytes)


def _slots(launch: host.LaunchOp) -> int:
    """How many of each sum fit in tensor memory, beside any scales."""
    scales = sum(_scales_type(side).columns for op in tensor_products(launch) for side in scaled_sides(op))
    return (tcgen05.COLUMNS - scales) // sum(total.type.columns for total in sums_of(launch))


def offload_obstacle(launch: host.LaunchOp, ahead: list[tile.FetchOp]) -> str | None:
    """Why the products cannot have a role of their own, if they cannot."""
    products, sums, warps = tensor_products(launch), sums_of(launch), launch.warps.data
    fetches = {buffer_of(fetch.shared): fetch for fetch in ahead}
    for op in products:
        sources = [fetches.get(buffer_of(x)) for x in stored_operands(op)]
        if not all(sources):
            return "an operand is computed, or does not run ahead"
        if not any(fetch and fetch.parent is op.parent for fetch in sources):
            return "both operands of a product are loaded outside its loop or branch"
    readers = {*products, *(side for op in products for side in scaled_sides(op))}
    if any(op is not fetch and op not in readers for fetch in ahead for op in accesses_of(fetch.shared)):
        return "a tile that runs ahead is also read into registers"
    if not all(total.starts_at_zero for total in sums):
        return "a sum does not start at zero"
    if not _slots(launch):
        return "the sums do not fit tensor memory together"
    needed = accumulator_registers(launch, warps) + WORKING_REGISTERS
    return "registers are short" if needed > epilogue_registers(architecture_of(launch), warps) else None


def _offload(sums: list[Sum], depth: int, launch: host.LaunchOp) -> None:
    """One channel, for a sum or for all the sums of one loop."""
    loop = sums[0].loop
    first, last = (loop, loop) if loop else (sums[0].links[0], sums[0].links[-1])
    before, after = Builder.before(first), Builder.after(last)
    bounds = [x for total in sums for inner in total.loops for x in controls(inner)]
    move(cone(bounds, first.is_ancestor), before)
    top = before.at_start(launch.body.block)
    buffers = [top.value(tm.AllocOp("sum", total.type, depth), "sum") for total in sums]
    ring = top.value(channel.CreateOp("sums", depth, buffers), "sums")
    slot = before.value(channel.AcquireOp(ring, "producer"), "slot")
    after.insert(channel.ReleaseOp(ring, slot, "producer"))
    taken = after.value(channel.AcquireOp(ring, "consumer"), "slot")
    for total, buffer in zip(sums, buffers):
        total.total.replace_all_uses_with(_loaded(after, total, buffer, taken))
    after.insert(channel.ReleaseOp(ring, taken, "consumer"))
    for total, buffer in zip(sums, buffers):
        for op in total.links:
            builder = Builder.before(op)
            if op is not total.links[0]:
                adds = builder.constant(1, i1)
            else:
                later = [builder.apply("ne", x.body.block.args[0], x.lb) for x in total.loops]
                adds = reduce(partial(builder.apply, "or"), later) if later else None
            _start(op, buffer, slot, adds, top)
        drop_links(total)


def _start(op: tile.MatmulOp, buffer: SSAValue, slot: SSAValue, adds: SSAValue | None, top: Builder) -> None:
    builder, sides = Builder.before(op), scaled_sides(op)
    (left, right, *_), scales = stored_operands(op), list[SSAValue]()
    for side in sides:
        scales.append(top.value(tm.AllocOp("scales", _scales_type(side)), "scales"))
        builder.insert(tm.CopyOp(side.scales, scales[-1]))
    if sides:
        right = builder.value(tile.TransposeOp(right, (1, 0)))
    builder.insert(tm.Tcgen05Op(left, right, buffer, slot, adds, scales, [side.word for side in sides]))
    # Codes were released once they had been dequantised, but it is now the product that reads them.
    taken = dict.fromkeys(part.index for x in stored_operands(op) if (part := result_of(x, tile.SlotOp)))
    releases = [x for index in taken for x in users(index) if isinstance(x, channel.ReleaseOp)]
    move([x for x in releases if x.parent is op.parent and x.is_before_in_block(op)], builder)


def _loaded(builder: Builder, total: Sum, buffer: SSAValue, slot: SSAValue) -> SSAValue:
    """A loop that runs no step leaves its slot unwritten."""
    type, steps = tile.RegType.of(total.total), (builder.apply("lt", x.lb, x.ub) for x in total.loops)

    def load(builder: Builder) -> list[SSAValue]:
        return [builder.value(tm.LoadOp(buffer, slot, type), total.total.name_hint)]

    if integer_of(runs := reduce(partial(builder.apply, "and"), steps, builder.constant(1, i1))):
        return load(builder)[0]
    return builder.branch(runs, load, lambda builder: [builder.constant(0, type)])[0]


def drop_links(total: Sum) -> None:
    """Erase the products of a sum whose total is no longer used. Its loop's variable is left dead."""
    if total.loop and (variable := total.links[0].accumulator):
        total.links[-1].result.replace_all_uses_with(variable)
    for op in reversed(total.links):
        erase(op)


@dataclass(frozen=True)
class OffloadProducts(LaunchPass):
    """Put a channel in tensor memory between the products that the schedule offloads and their epilogue."""

    name = "async-offload-products"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if launch.attributes.pop(OFFLOADED, None) is None:
            return
        sums, groups = sums_of(launch), defaultdict[Operation, list[Sum]](list)
        depth = min(OVERLAP_DEPTH, _slots(launch))
        for total in sums:
            groups[total.loop or total.links[0]].append(total)
        for group in groups.values():
            _offload(group, depth, launch)
        remove_dead_code(launch)
