"""Let a producer load the indices of its next copies before it starts this iteration's.

    for i { p = load(i); copy(p) }    becomes    p = load(0); for i { q = load(i + 1); copy(p); p = q }

Otherwise every iteration waits for a whole memory latency before it can start its copies, and the ring buffer
never fills. A gather reports an index that is out of bounds, so only the loop's own iterations are loaded:
the last one loads its indices again.

The consumer does the same with the scalars that it loads and checks, such as a page's number.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ..analysis.flow import dependencies, is_inside, is_tile
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..rewriting import LaunchPass, all_of, remove_dead_code
from ..tile.load_ahead import address_slice, rotate
from .split_roles import is_producing


def _indices_of(op: Operation) -> Sequence[SSAValue]:
    """The values for which a copy, or the check of a scalar, waits."""
    if isinstance(op, tile.CopyToSharedOp) and is_producing(op):
        return op.view, *op.at
    return op.operands if isinstance(op, tile.AssertOp) and not any(map(is_tile, op.operands)) else ()


def _rotate_indices(loop: scf.ForOp, launch: host.LaunchOp) -> bool:
    indices = [x for op in loop.body.ops for x in _indices_of(op)]
    if not indices or LoopSchedule.work_tiles.is_set(loop) or ordering_ops(loop):
        return False
    block, written = loop.body.block, written_roots(launch)
    is_checked = any(isinstance(op, tile.AssertOp) for op in block.ops)

    def ends(value: SSAValue) -> bool:
        return value.owner is block or not is_inside(value, loop)

    needed = {x for x in dependencies(indices, ends) if not (is_checked and is_tile(x))}
    loads = (op for op in block.ops if isinstance(op, tile.LoadOp | tile.GatherOp) and op.result in needed)
    slices = [own for op in loads if not roots(op.view) & written and (own := address_slice(op, loop))]
    if slices and block.first_op:
        rotate(loop, slices, block.first_op, in_range=True)
    return bool(slices)


@dataclass(frozen=True)
class LoadIndicesAhead(LaunchPass):
    """In a role's loop, load one iteration early the indices that its copies and its checks wait for."""

    name = "async-load-indices-ahead"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for role in all_of(warp.RoleOp, launch) if LaunchSchedule.managed.is_set(launch) else ():
            if [loop for loop in all_of(scf.ForOp, role) if _rotate_indices(loop, launch)]:
                remove_dead_code(role)
