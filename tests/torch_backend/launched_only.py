"""A program for one call. It lowers only the kernels that this call launches, and those as ever.

Most of the time that compiling takes goes to variants for other sizes and strides, which a sample never runs.
"""

from xdsl.dialects import scf

from warploom.dialects import host, tile
from warploom.dialects.builder import Builder
from warploom.dialects.levels import architecture_of, entry_of, level_of
from warploom.dialects.reader import read
from warploom.dialects.registry import context
from warploom.dialects.verify import verify
from warploom.frontend.compile import options_for
from warploom.frontend.levels import Levels, collector_paused
from warploom.frontend.program import Program
from warploom.lowering.pipelines import pipeline
from warploom.passes.tile.configure import Configure
from warploom.passes.tile.specialise import Specialise
from warploom.runtime import extract, schedule
from warploom.runtime.arguments import check
from warploom.runtime.plan import CompiledPlan, PlanStep


class HostCode(extract._Extractor):
    """The plan without its kernels, with a step in each one's place that notes that it was reached."""

    def step(self, op):
        is_kernel = isinstance(op, tile.GridOp)
        return PlanStep("reached", [], [], {"grid": op}, []) if is_kernel else super().step(op)


def prune(module, arguments):
    """Each kernel that the call does not reach gives way to a refusal, so a wrong guess is no silent one."""
    entry, target, reached = entry_of(module), architecture_of(module), set()
    grids = [
        op for op in entry.walk() if isinstance(op, tile.GridOp) and isinstance(op.parent_op(), scf.IfOp)
    ]
    if not grids:
        return
    parameters = [extract._parameter(entry, argument, False) for argument in entry.args]
    plan = CompiledPlan("host", target.name, parameters, HostCode().region(entry.body.block), [], [], "")
    schedule.OPS["reached"] = lambda _, step: reached.add(step.details["grid"]) or ()
    schedule.Scheduler(plan).schedule(check(plan, arguments), target.processors)
    for grid in set(grids) - reached:
        builder = Builder.before(grid)
        builder.insert(host.AssertOp(builder.constant(0, grid.parent_op().cond.type), "it was not lowered"))
        grid.parent.erase_op(grid)


@collector_paused()
def program_for(source, arguments):
    source = read(source)
    options, module, ctx = options_for(source, {}), source.clone(), context()
    for step in pipeline("ptx", options):
        step.apply(ctx, module)
        if isinstance(step, Configure | Specialise) and level_of(module) != "graph":
            prune(module, arguments)
    verify(module)
    return Program(extract.extract(module, entry_of(module)), Levels(source, options))
