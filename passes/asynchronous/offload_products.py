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

from xdsl.dialects.builtin import i1
from xdsl.ir import Operation, SSAValue

from ...dialects import channel, host, tile
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder, integer_of
from ...dialects.levels import architecture_of
from ...hardware import tcgen05
from ..analysis.chains import Sum, sums_of
from ..analysis.memory import accesses_of, buffer_of
from ..analysis.products import WORKING_REGISTERS, accumulator_registers, tensor_products
from ..marks import OFFLOADED
from ..rewriting import LaunchPass, erase, remove_dead_code
from .rings import OVERLAP_DEPTH
from .split_roles import epilogue_registers


def offload_obstacle(launch: host.LaunchOp, ahead: list[tile.FetchOp]) -> str | None:
    """Why the products cannot have a role of their own, if they cannot."""
    products, sums, warps = tensor_products(launch), sums_of(launch), launch.warps.data
    fetches = {buffer_of(fetch.shared): fetch for fetch in ahead}
    for op in products:
        sources = [fetches.get(buffer_of(x)) for x in (op.left, op.right)]
        if not all(sources):
            return "an operand is computed, or does not run ahead"
        if not any(fetch and fetch.parent is op.parent for fetch in sources):
            return "both operands of a product are loaded outside its loop or branch"
    if any(op is not fetch and op not in products for fetch in ahead for op in accesses_of(fetch.shared)):
        return "a tile that runs ahead is also read into registers"
    if not all(total.starts_at_zero for total in sums):
        return "a sum does not start at zero"
    if sum(total.type.columns for total in sums) > tcgen05.COLUMNS:
        return "the sums do not fit tensor memory together"
    needed = accumulator_registers(launch, warps) + WORKING_REGISTERS
    return "registers are short" if needed > epilogue_registers(architecture_of(launch), warps) else None


def _offload(sums: list[Sum], depth: int, launch: host.LaunchOp) -> None:
    """One channel, for a sum or for all the sums of one loop."""
    loop = sums[0].loop
    first, last = (loop, loop) if loop else (sums[0].links[0], sums[0].links[-1])
    before, after = Builder.before(first), Builder.after(last)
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
                adds = loop and builder.apply("ne", loop.body.block.args[0], loop.lb)
            builder.insert(tm.Tcgen05Op(op.left, op.right, buffer, slot, adds))
        drop_links(total)


def _loaded(builder: Builder, total: Sum, buffer: SSAValue, slot: SSAValue) -> SSAValue:
    """A loop that runs no step leaves its slot unwritten."""
    type, loop = tile.RegType.of(total.total), total.loop

    def load(builder: Builder) -> list[SSAValue]:
        return [builder.value(tm.LoadOp(buffer, slot, type), total.total.name_hint)]

    if loop is None or integer_of(runs := builder.apply("lt", loop.lb, loop.ub)):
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
        depth = min(OVERLAP_DEPTH, tcgen05.COLUMNS // sum(total.type.columns for total in sums))
        for total in sums:
            groups[total.loop or total.links[0]].append(total)
        for group in groups.values():
            _offload(group, depth, launch)
        remove_dead_code(launch)
