"""Give each copy that runs ahead a multi-stage buffer, and mark where its stages are acquired and released.

    %slot = channel.acquire %ring as producer;  the copies;  channel.release
    ...
    %slot = channel.acquire %ring as consumer;  the first reader ... the last reader;  channel.release

The program is still sequential after this pass, because the same body acts as producer and as consumer.
"""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.dialects.builtin import i8
from xdsl.ir import Operation

from ...dialects import channel, host, tile
from ...dialects.builder import Builder
from ...dialects.schedule import CopySchedule, LaunchSchedule, OverlapSchedule
from ...hardware.shared_layout import SWIZZLE_WIDTHS, SwizzleAtom
from ..analysis.flow import users
from ..analysis.memory import accesses_of, buffer_of
from ..rewriting import LaunchPass, all_of, erase, hoist
from .rings import POOL, Copies, bytes_of, channels_of, packed


def _buffers(copies: Copies) -> list[tile.AllocOp]:
    return [buffer for copy in copies if (buffer := buffer_of(copy.shared))]


def _create(copies: Copies, launch: host.LaunchOp) -> channel.CreateOp:
    name, stages = CopySchedule.channel.get(copies[0]), CopySchedule.stages.get(copies[0])
    assert stages is not None
    old, top = _buffers(copies), Builder.before(copies[0]).at_start(launch.body.block)
    rings = [
        top.value(tile.AllocOp(op.label.data, tile.SharedType.of(op.result), stages), op.result.name_hint)
        for op in old
    ]
    label = "_".join(dict.fromkeys(op.label.data for op in old))
    creation = top.insert(channel.CreateOp(label, stages, rings))
    creation.result.name_hint = name
    return creation


def _insert(copies: Copies, creation: channel.CreateOp) -> None:
    first, block, old = copies[0], copies[0].parent_block(), _buffers(copies)
    assert block is not None
    ring, rings, types = creation.result, creation.buffers, [op.result.type for op in old]
    is_pooled, offsets = CopySchedule.channel.get(first) == POOL, [0] * len(copies)
    if is_pooled:
        rings, offsets = [rings[0]] * len(copies), packed(copies)[0]

    # The producer's ops are made consecutive, at the position of the first copy.
    anchor = Builder.after(first).insert(channel.AcquireOp(ring, "producer"))
    for copy, buffer in zip(copies, rings):
        copy.operands = [copy.view, *copy.at, buffer]
        if copy is not first:
            hoist(copy, anchor)
    builder = Builder.after(anchor)
    anchor.result.name_hint = "slot"
    for copy, buffer, type, offset in zip(copies, rings, types, offsets):
        slot = builder.value(tile.SlotOp(buffer, anchor.result, type, offset))
        builder.insert(copy.clone({buffer: slot})).attributes.clear()
        erase(copy)
    builder.insert(channel.ReleaseOp(ring, anchor.result, "producer"))

    def in_order(ops: list[Operation]) -> list[Operation]:
        here = {block.find_ancestor_op_in_block(op) for op in ops}
        return [op for op in block.ops if op in here]

    readers = in_order([op for buffer in old for op in accesses_of(buffer.result)])
    if not is_pooled:  # The pool's stages are taken in the order in which they are filled.
        builder = Builder.before(in_order([op for buffer in old for op in users(buffer.result)])[0])
    taken = builder.value(channel.AcquireOp(ring, "consumer"), "slot")
    for buffer, slots, type, offset in zip(old, rings, types, offsets):
        buffer.result.replace_all_uses_with(builder.value(tile.SlotOp(slots, taken, type, offset)))
    for buffer in old:
        erase(buffer)
    release = Builder.after(readers[-1]).insert(channel.ReleaseOp(ring, taken, "consumer"))
    if any(OverlapSchedule.pipelined.is_set(op) or OverlapSchedule.in_flight.is_set(op) for op in readers):
        OverlapSchedule.pipelined.set(release)


def _insert_pool(copies: Copies, launch: host.LaunchOp) -> None:
    """Each stage of the pool is plain bytes, in which a channel lays its tiles side by side."""
    channels, stages = channels_of(copies), CopySchedule.stages.get(copies[0])
    assert stages is not None
    width, top = max(SWIZZLE_WIDTHS), Builder.before(copies[0]).at_start(launch.body.block)
    type = tile.SharedType((max(packed(x)[1] for x in channels) // width, width), i8, SwizzleAtom(width, 1))
    buffer = top.value(tile.AllocOp(POOL, type, stages), POOL)
    creation = top.insert(channel.CreateOp(POOL, stages, [buffer]))
    for own in channels:
        _insert(own, creation)


@dataclass(frozen=True)
class InsertChannels(LaunchPass):
    """Put a channel between the copies that run ahead and the ops that read their tiles."""

    name = "async-insert-channels"

    def rewrite(self, launch: host.LaunchOp) -> None:
        groups = defaultdict[str, dict[object, Copies]](dict)
        for copy in all_of(tile.CopyToSharedOp, launch):
            if (name := CopySchedule.channel.get(copy)) is not None:
                groups[name].setdefault(copy.parent, []).append(copy)
        if pool := groups.pop(POOL, None):
            _insert_pool([copy for copies in pool.values() for copy in copies], launch)
        LaunchSchedule.pooled.pop(launch)
        for arms in groups.values():
            creation = _create(max(arms.values(), key=bytes_of), launch)
            for copies in arms.values():
                _insert(copies, creation)
        for matmul in all_of(tile.MatmulOp, launch):
            OverlapSchedule.in_flight.pop(matmul)
