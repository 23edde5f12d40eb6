"""Let a producer load the indices of its next copies before it starts this iteration's.

    for i { p = load(i); copy(p) }    becomes    p = load(0); for i { q = load(i + 1); copy(p); p = q }

Otherwise every iteration waits for a whole memory latency before it can start its copies, and the ring buffer
never fills. A gather reports an index that is out of bounds, so only the loop's own iterations are loaded:
the last one loads its indices again.
"""

from dataclasses import dataclass

from xdsl.dialects import scf

from ...dialects import host, tile, warp
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ..analysis.flow import dependencies, is_inside
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..rewriting import LaunchPass, all_of, remove_dead_code
from ..tile.load_ahead import address_slice, rotate
from .split_roles import is_producing


def _rotate_indices(loop: scf.ForOp, launch: host.LaunchOp) -> bool:
    copies = [op for op in loop.body.ops if isinstance(op, tile.CopyToSharedOp) and is_producing(op)]
    if not copies or LoopSchedule.work_tiles.is_set(loop) or ordering_ops(loop):
        return False
    block, written = loop.body.block, written_roots(launch)
    needed = dependencies(
        (x for op in copies for x in (op.view, *op.at)), lambda x: x.owner is block or not is_inside(x, loop)
    )
    loads = (op for op in block.ops if isinstance(op, tile.LoadOp | tile.GatherOp) and op.result in needed)
    slices = [own for op in loads if not roots(op.view) & written and (own := address_slice(op, loop))]
    if slices and block.first_op:
        rotate(loop, slices, block.first_op, in_range=True)
    return bool(slices)


@dataclass(frozen=True)
class LoadIndicesAhead(LaunchPass):
    """In a producer's loop, load one iteration early the indices that say where its copies read."""

    name = "async-load-indices-ahead"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for role in all_of(warp.RoleOp, launch)[:1] if LaunchSchedule.managed.is_set(launch) else ():
            if [loop for loop in all_of(scf.ForOp, role) if _rotate_indices(loop, launch)]:
                remove_dead_code(role)
