"""Split a loop at the points where a test of its counter changes, so that no part needs the branch.

    for i in lo..hi { A; if (start <= i and i < stop) { B } else { C } }

becomes

    for i in lo..start { A; C };  for i in start..stop { A; B };  for i in stop..hi { A; C }

The same iterations run in the same order, because `start` and `stop` are loop-invariant.
"""

from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ..analysis.flow import is_inside, is_tile
from ..analysis.masks import CounterRange, first_step_from
from ..analysis.matmuls import tensor_core_matmuls
from ..rewriting import LaunchPass, all_of, remove_dead_code, replace, take_arm


def _span(condition: SSAValue, loop: scf.ForOp) -> CounterRange | None:
    """The range in which a condition holds, if it is `counter >= start`, `counter < stop` or both."""
    both = isinstance(op := condition.owner, Operation) and tile.function_of(op) == "and"
    limits: dict[str | None, SSAValue] = {}
    for test in (x.owner for x in (op.operands if isinstance(op, Operation) and both else [condition])):
        function = tile.function_of(test) if isinstance(test, Operation) else None
        if not isinstance(test, Operation) or function not in ("ge", "lt") or function in limits:
            return None
        if test.operands[0] is not loop.body.block.args[0] or is_inside(test.operands[1], loop):
            return None
        limits[function] = test.operands[1]
    return CounterRange(limits.get("ge"), limits.get("lt"))


def _split(loop: scf.ForOp, branch: scf.IfOp, span: CounterRange) -> None:
    builder, carried, start = Builder.before(loop), list(loop.iter_args), loop.lb
    parts = [(limit, side) for limit, side in zip(span, (1, 0)) if limit is not None]
    position = loop.body.block.get_operation_index(branch)
    for limit, side in [*parts, (None, 0 if span.stop is None else 1)]:
        part = builder.insert(loop.clone())
        stop = loop.ub if limit is None else Builder.before(part).apply("min", limit, loop.ub)
        part.operands = [start, stop, loop.step, *carried]
        copy = list(part.body.ops)[position]
        assert isinstance(copy, scf.IfOp)
        take_arm(copy, side)
        carried, start = list(part.results), first_step_from(builder, part, stop)
    replace(loop, *carried)


@dataclass(frozen=True)
class SplitLoops(LaunchPass):
    """Split each matmul loop at a branch that selects a tile by the counter, such as a guarded mask."""

    name = "async-split-loops"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not LaunchSchedule.managed.is_set(launch):
            return
        for loop in reversed(all_of(scf.ForOp, launch)):
            if LoopSchedule.work_tiles.is_set(loop) or not tensor_core_matmuls(loop):
                continue
            for op in loop.body.ops:
                if (
                    isinstance(op, scf.IfOp)
                    and any(map(is_tile, op.results))
                    and (span := _span(op.cond, loop))
                ):
                    _split(loop, op, span)
                    remove_dead_code(launch)
                    break
