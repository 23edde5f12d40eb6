"""Let temporaries of a merged kernel share memory, where its counters already order their uses.

No barrier lies between stages, so an array is not free merely because a later stage has started. It is free
for another array only if every work tile that accesses the first has finished before any that accesses the
second can start. The pass adds no wait to make that so.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ....dialects import host, tile
from ....dialects.builder import Builder
from ...analysis.flow import terminator
from ...analysis.memory import roots
from ...rewriting import all_of, move
from .dependences import Order, as_set
from .stages import Stage


def _share(arrays: Iterable[SSAValue], users: dict[SSAValue, int], order: Order) -> dict[SSAValue, SSAValue]:
    """Replace each array by the first earlier one of its type that is free. Return the replacements."""
    kept, replaced = list[SSAValue](), dict[SSAValue, SSAValue]()
    for array in sorted(dict.fromkeys(arrays), key=lambda x: users[x].bit_length()):
        finished = order.before_all(users[array])
        if free := next((x for x in kept if x.type == array.type and not users[x] & ~finished), None):
            array.replace_all_uses_with(replaced.setdefault(array, free))
            users[free] |= users.pop(array)
        else:
            kept.append(array)
    return replaced


def reuse_temporaries(function: FuncOp, stages: Sequence[Stage], order: Order) -> None:
    """The inputs of equal stages share first, since their branch then needs no table of tensor maps."""
    body = function.body.block
    kept = (x for op in (terminator(body), *all_of(host.ReadOp, function)) for x in op.operands)
    returned = {root for x in kept if isinstance(x.type, tile.ViewType) for root in roots(x)}
    users, inputs = dict[SSAValue, int](), defaultdict[Hashable, list[SSAValue]](list)
    for stage in stages:
        for position, footprint in enumerate(stage.footprints):
            op, tiles = footprint.root.owner, as_set(stage.first + np.flatnonzero(footprint.touches))
            plain = isinstance(op, host.AllocOp) and op.parent is body and not (op.sizes or op.zeroed)
            if plain and tiles and footprint.root not in returned:
                users[footprint.root] = users.get(footprint.root, 0) | tiles
                if not footprint.writes:
                    inputs[stage.kind, position].append(footprint.root)
    assert body.first_op is not None
    allocations = [op for op in body.ops if isinstance(op, host.AllocOp) and op.result in users]
    for op in reversed(allocations):  # Any of them may replace any other, so they all come first.
        if op is not body.first_op:
            move([op], Builder.before(body.first_op))
    homes = {array: array for array in users}
    for arrays in (*inputs.values(), homes):
        replaced = _share((homes[x] for x in arrays), users, order)
        homes |= {array: replaced[home] for array, home in homes.items() if home in replaced}
