"""Fill a ring buffer with weights while the previous kernel is still running.

The producer role becomes two, which wait for the same empty stages and signal the same full ones. The first
announces each stage's bytes and loads the weights, and never waits for the previous kernel. The second does
wait, and then loads the other operands. A stage is full only once both have loaded, so neither can get more
than one round of the ring buffer ahead of the other.
"""

from dataclasses import dataclass

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import BlockArgument, Operation

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import Number
from ...dialects.schedule import LaunchSchedule
from ...hardware.architectures import WARPGROUP
from ..analysis.effects import has_effects
from ..analysis.flow import ops_of
from ..analysis.memory import accessed_view, roots
from ..rewriting import LaunchPass, all_of, remove_dead_code
from ..tile.specialise import GENERAL

_GLOBAL_ACCESSES = (tile.WindowOp, tile.IndexedOp, tile.AssertOp)


def _loads_weights(op: Operation) -> bool:
    view = accessed_view(op) if isinstance(op, async_copy.LoadOp) and op.once else None
    return view is not None and all(isinstance(root, BlockArgument) for root in roots(view))


def _is_early(op: Operation) -> bool:
    return _loads_weights(op) or isinstance(op, mbarrier.WaitOp | mbarrier.ArriveOp)


def _is_late(op: Operation) -> bool:
    return isinstance(op, mbarrier.WaitOp | async_copy.LoadOp) and not _loads_weights(op)


def _can_divide(producer: warp.RoleOp, launch: host.LaunchOp) -> bool:
    """Whether the role only fills one ring buffer by TMA, each stage of which has weights and other tiles."""
    before = (x for op in launch.body.ops if not isinstance(op, warp.RoleOp) for x in ops_of(op))
    if any(isinstance(op, _GLOBAL_ACCESSES) for op in (*before, *ops_of(producer))):
        return False
    effects = list(filter(has_effects, ops_of(producer)[1:]))
    loads = [op for op in effects if isinstance(op, async_copy.LoadOp)]
    others = [type(op) for op in effects if op not in loads]
    one_stage = others == [mbarrier.WaitOp, mbarrier.ArriveOp] and len({op.parent for op in effects}) == 1
    alone = bool(producer.single) and producer.warps.data == WARPGROUP and launch.cluster_size == 1
    return one_stage and alone and set(map(_loads_weights, loads)) == {False, True}


@dataclass(frozen=True)
class LoadEarly(LaunchPass):
    """Give the weights of a launch that `loads_early` a role that does not wait for the previous kernel."""

    name = "async-load-early"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not LaunchSchedule.loads_early.pop(launch) or launch.label.data.endswith(GENERAL):
            return
        roles = all_of(warp.RoleOp, launch)
        if not roles or not _can_divide(producer := roles[0], launch):
            return
        early = Builder.before(producer).insert(producer.clone())
        early.label, early.warps, producer.warps = StringAttr("weights"), Number(1), Number(WARPGROUP - 1)
        remove_dead_code(early, _is_early)
        remove_dead_code(producer, _is_late)
        for role in roles:
            Builder.before(role).at_start(role.body.block).insert(tile.AwaitPreviousOp())
