"""Turn the buffer of each fetch that runs ahead into a ring, and say when its slots change hands.

    %slot = channel.acquire %ring as producer;  the fetches;  channel.release
    ...
    %slot = channel.acquire %ring as consumer;  the first reader ... the last reader;  channel.release

The program is still sequential: one body plays both sides.
"""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Attribute, Operation

from ...dialects import channel, host, tile
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ..analysis.flow import users
from ..analysis.memory import accesses_of, buffer_of
from ..marks import CHANNEL, DEPTH, LATE, LINGERS
from ..rewriting import LaunchPass, all_of, erase, hoist
from .rings import Fetches, bytes_of


def _buffers(fetches: Fetches) -> list[tile.AllocOp]:
    return [buffer for fetch in fetches if (buffer := buffer_of(fetch.shared))]


def _create(fetches: Fetches, launch: host.LaunchOp) -> channel.CreateOp:
    name, depth = (fetches[0].attributes[mark] for mark in (CHANNEL, DEPTH))
    assert isinstance(name, StringAttr) and isinstance(depth, Number)
    old, top = _buffers(fetches), Builder.before(fetches[0]).at_start(launch.body.block)
    rings = [
        top.value(tile.AllocOp(op.label.data, tile.SharedType.of(op.result), depth.data), op.result.name_hint)
        for op in old
    ]
    label = "_".join(dict.fromkeys(op.label.data for op in old))
    creation = top.insert(channel.CreateOp(label, depth.data, rings))
    creation.result.name_hint = name.data
    return creation


def _insert(fetches: Fetches, creation: channel.CreateOp) -> None:
    first, block, old = fetches[0], fetches[0].parent_block(), _buffers(fetches)
    assert block is not None
    ring, rings, types = creation.result, creation.buffers, [op.result.type for op in old]

    # The producer's side is one run of ops, where the first fetch was.
    anchor = Builder.after(first).insert(channel.AcquireOp(ring, "producer"))
    for fetch, buffer in zip(fetches, rings):
        fetch.operands = [fetch.view, *fetch.at, buffer]
        if fetch is not first:
            hoist(fetch, anchor)
    builder = Builder.after(anchor)
    anchor.result.name_hint = "slot"
    for fetch, buffer, type in zip(fetches, rings, types):
        slot = builder.value(tile.SlotOp(buffer, anchor.result, type))
        builder.insert(fetch.clone({buffer: slot})).attributes.clear()
        erase(fetch)
    builder.insert(channel.ReleaseOp(ring, anchor.result, "producer"))

    def in_order(ops: list[Operation]) -> list[Operation]:
        here = {block.find_ancestor_op_in_block(op) for op in ops}
        return [op for op in block.ops if op in here]

    readers = in_order([op for buffer in old for op in accesses_of(buffer.result)])
    builder = Builder.before(in_order([op for buffer in old for op in users(buffer.result)])[0])
    taken = builder.value(channel.AcquireOp(ring, "consumer"), "slot")
    for buffer, slots in zip(old, rings):
        buffer.result.replace_all_uses_with(builder.value(tile.SlotOp(slots, taken, buffer.result.type)))
        erase(buffer)
    release = Builder.after(readers[-1]).insert(channel.ReleaseOp(ring, taken, "consumer"))
    if any(LATE in op.attributes or LINGERS in op.attributes for op in readers):
        release.attributes[LATE] = UnitAttr()


@dataclass(frozen=True)
class InsertChannels(LaunchPass):
    """Put a channel between the fetches that the schedule runs ahead and the ops that read their tiles."""

    name = "async-insert-channels"

    def rewrite(self, launch: host.LaunchOp) -> None:
        groups = defaultdict[Attribute, dict[object, Fetches]](dict)
        for fetch in all_of(tile.FetchOp, launch):
            if CHANNEL in fetch.attributes:
                groups[fetch.attributes[CHANNEL]].setdefault(fetch.parent, []).append(fetch)
        for arms in groups.values():
            creation = _create(max(arms.values(), key=bytes_of), launch)
            for fetches in arms.values():
                _insert(fetches, creation)
        for product in all_of(tile.MatmulOp, launch):
            product.attributes.pop(LINGERS, None)
