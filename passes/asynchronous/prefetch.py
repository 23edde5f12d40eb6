"""Ask L2 for a kernel's first tiles while the kernel before it is still running.

A kernel that starts early may not read memory until the earlier one has ended, so memory would stand idle for
the time of a launch and of a first load. But it may prefetch: L2 is coherent, so a later load still sees
whatever the earlier kernel writes meanwhile. So the first steps of the loop of TMA loads are copied to the
kernel's set-up, as prefetches, with every loop around it at its first iteration.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, warp
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ..analysis.flow import ancestors, controls, definer, dependencies, is_inside
from ..marks import MANAGED
from ..rewriting import LaunchPass, all_of, clone, cone, is_pure

Values = dict[SSAValue, SSAValue]


def _needs_only_counters(values: Sequence[SSAValue], loops: Sequence[scf.ForOp], role: warp.RoleOp) -> bool:
    counters = {loop.body.block.args[0] for loop in loops}
    needed = dependencies(values, lambda x: not is_inside(x, role))
    return all(x in counters or not is_inside(x, role) or is_pure(definer(x)) for x in needed)


def _recompute(
    builder: Builder, values: Sequence[SSAValue], known: Values, role: Operation
) -> list[SSAValue]:
    clone(cone(values, lambda op: role.is_ancestor(op) and op.results[0] not in known), builder, known)
    return [known.get(x, x) for x in values]


def _prefetch(
    builder: Builder,
    loops: Sequence[scf.ForOp],
    loads: Sequence[async_copy.LoadOp],
    steps: int,
    known: Values,
) -> None:
    """`loops` are those around the loads, outermost first."""
    loop, *inner = loops
    role = warp.role_of(loop)
    start, stop, step = _recompute(builder, controls(loop), known, role)

    def body(builder: Builder, counter: SSAValue, _: Sequence[SSAValue]) -> Sequence[SSAValue]:
        values = known | {loop.body.block.args[0]: counter}
        if inner:
            ats = [x for load in loads for x in load.at]
            inputs = [*ats, *(x for op in cone(ats, inner[0].is_ancestor) for x in op.operands)]
            _recompute(builder, [x for x in inputs if not is_inside(x, inner[0])], values, role)
            _prefetch(builder, inner, loads, steps, values)
        for load in () if inner else loads:
            builder.insert(async_copy.PrefetchOp(load.map, _recompute(builder, load.at, values, role)))
        return ()

    end = builder.add(start, 1 if inner else builder.mul(step, steps))
    builder.loop(start, builder.apply("min", stop, end), step, (), body)


@dataclass(frozen=True)
class Prefetch(LaunchPass):
    """Prefetch into L2, before the roles start, about so many `kilobytes` of what a block loads first."""

    name = "async-prefetch"
    kilobytes: int = 128

    def rewrite(self, launch: host.LaunchOp) -> None:
        starts_early = "dependent launch" in architecture_of(launch).features
        if MANAGED not in launch.attributes or not starts_early or all_of(async_copy.PrefetchOp, launch):
            return
        if not (loads := all_of(async_copy.LoadOp, launch)):
            return
        role, loads = warp.role_of(loads[0]), [op for op in loads if op.parent is loads[0].parent]
        around = list(ancestors(loads[0], role))[::-1]
        loops = [op for op in around if isinstance(op, scf.ForOp)]
        needed = [*(x for loop in loops for x in controls(loop)), *(x for load in loads for x in load.at)]
        if not (isinstance(role, warp.RoleOp) and loops and loops == around):
            return
        boxes = (async_copy.MapType.of(load.map) for load in loads)
        steps = self.kilobytes * 1024 // sum(box.rows * box.width for box in boxes)
        if steps and _needs_only_counters(needed, loops, role):
            _prefetch(Builder.before(all_of(warp.RoleOp, launch)[0]), loops, loads, steps, {})
