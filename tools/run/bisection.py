"""Finds the pass at fault, by running the program after each one."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.registry import context
from ...dialects.verify import verify
from ...dialects.writer import write
from ...errors import CompileError, WarploomError
from ...passes.graph import GraphToTile
from ..command import ToolError
from .job import Job, Outcome


def bisect(job: Job, passes: Sequence[ModulePass]) -> None:
    """Print a line for each pass, and raise at the first after which the program is wrong."""
    passes = [x for step in passes for x in (step.steps() if type(step) is GraphToTile else [step])]
    reference = job.interpret(job.source)
    module, dialects = job.source.clone(), context()
    text = write(module)
    for number, step in enumerate(passes, 1):
        place = f"{step.name} (pass {number} of {len(passes)})"
        try:
            step.apply(dialects, module)
        except CompileError as error:
            raise ToolError(f"{place} refuses the program: {error}") from error
        before, text = text, write(module)
        if text != before and (fault := _fault(job, module, reference)):
            raise ToolError(f"the first pass at fault is {place}. After it, {fault}")
        print(f"{step.name}: {'changed nothing' if text == before else 'the results agree'}", flush=True)
    print(f"no pass is at fault: the results agree after all {len(passes)}")


def _fault(job: Job, module: ModuleOp, reference: Outcome) -> str | None:
    try:
        verify(module)
        outcome = job.interpret(module)
    except WarploomError as error:
        return f"the program fails: {error}"
    if len(outcome.results) != len(reference.results):
        return f"the program has {len(outcome.results)} results, not {len(reference.results)}"
    verdicts = {f"result {n}": job.judge_result(outcome, reference, n) for n in range(len(outcome.results))}
    verdicts |= {
        f"argument {n}": job.judge_argument(outcome, reference, n) for n in range(len(job.arguments))
    }
    return next((f"{name} differs: {x.text}" for name, x in verdicts.items() if not x.agrees), None)
