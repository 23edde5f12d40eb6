"""Let temporaries of a merged kernel share memory, where its counters already order their uses.

No barrier lies between stages, so an array is not free merely because a later stage has started. It is free
for another array only if every work tile that accesses the first has finished before any that accesses the
second can start. The pass adds no wait to make that so.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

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


def _share(users: dict[SSAValue, int], order: Order, key: Callable[[SSAValue], Hashable]) -> None:
    """Replace each array by the first earlier one with the same key that is free, and update `users`."""
    kept = defaultdict[Hashable, list[SSAValue]](list)
    for array in list(users):
        others, finished = kept[key(array)], order.before_all(users[array])
        if free := next((x for x in others if not users[x] & ~finished), None):
            array.replace_all_uses_with(free)
            users[free] |= users.pop(array)
        else:
            others.append(array)


def reuse_temporaries(function: FuncOp, stages: Sequence[Stage], order: Order) -> None:
    """Equal stages share first, so that each layer of a model uses the same temporaries as the one before."""
    body = function.body.block
    kept = (x for op in (terminator(body), *all_of(host.ReadOp, function)) for x in op.operands)
    returned = {root for x in kept if isinstance(x.type, tile.ViewType) for root in roots(x)}
    users, origins = dict[SSAValue, int](), dict[SSAValue, Hashable]()
    for stage in stages:
        for position, footprint in enumerate(stage.footprints):
            op, tiles = footprint.root.owner, as_set(stage.first + np.flatnonzero(footprint.touches))
            plain = isinstance(op, host.AllocOp) and op.parent is body and not (op.sizes or op.zeroed)
            if plain and tiles and footprint.root not in returned:
                users[footprint.root] = users.get(footprint.root, 0) | tiles
                origins.setdefault(footprint.root, (stage.kind, position))
    assert body.first_op is not None
    allocations = [op for op in body.ops if isinstance(op, host.AllocOp) and op.result in users]
    for op in reversed(allocations):  # Any of them may replace any other, so they all come first.
        if op is not body.first_op:
            move([op], Builder.before(body.first_op))
    _share(users, order, lambda array: (array.type, origins[array]))
    _share(users, order, lambda array: array.type)
