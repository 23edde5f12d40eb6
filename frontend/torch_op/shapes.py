"""Computes the shapes and strides of a call's results, by evaluating its host plan on symbolic integers.

Only the steps that the results depend on are evaluated. Arithmetic stays symbolic, and each comparison
becomes a guard, so PyTorch traces again when one comes out the other way.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ...dialects.builder import FOLDS
from ...dialects.tile.functions import COMPARISONS
from ...hardware.dtypes import DTYPES
from ...runtime.plan import CompiledPlan, PlanRegion, PlanStep
from ...runtime.schedule import DeviceBuffer, Evaluation

_ARITHMETIC = {
    **{name: FOLDS[name] for name in ("add", "sub", "mul", "floordiv", "mod", "div", "rem")},
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def results_of(plan: CompiledPlan, arguments: Sequence[Any], processors: int) -> list[Any]:
    """Return each result as a `BufferView` or a scalar, given arguments of the same kinds."""
    return _SymbolicEvaluation(plan, processors).region(plan.body, arguments)


def _fixed_extents(body: PlanRegion) -> Iterator[int]:
    """Yield the comparisons with which the plan asserts that an extent equals a constant.

    A function of the kernel library may turn an extent into a constant of its kernel, and use it in a
    result's shape. The kernel then asserts that the two agree, and the graph needs the same condition as a
    guard.
    """
    steps = {result: step for step in body.steps for result in step.results}
    pending = [step.operands[0] for step in body.steps if step.op == "assert"]
    while pending:
        if (step := steps.get(pending.pop())) is None:
            continue
        function, sources = step.details.get("function"), {steps[x].op for x in step.operands if x in steps}
        if function == "and":
            pending += step.operands
        elif function == "eq" and sources == {"dim", "number"}:
            yield step.results[0]


def _backward_slice(region: PlanRegion, needed: set[int]) -> set[int]:
    """Add to `needed` the backward slice of the region's results and of the values already in `needed`."""
    needed.update(region.results)
    for step in reversed(region.steps):
        if not needed.isdisjoint(step.results):
            needed.update(step.operands)
            for inner in step.regions:
                _backward_slice(inner, needed)
    return needed


class _SymbolicEvaluation(Evaluation):
    def __init__(self, plan: CompiledPlan, processors: int) -> None:
        super().__init__(plan, processors)
        self.needed = _backward_slice(plan.body, set(_fixed_extents(plan.body)))

    def region(self, region: PlanRegion, arguments: Sequence[Any] = ()) -> list[Any]:
        values = self.values
        values.update(zip(region.arguments, arguments))
        for step in region.steps:
            if not self.needed.isdisjoint(step.results):
                operands = [values[operand] for operand in step.operands]
                values.update(zip(step.results, getattr(self, f"do_{step.op}")(step, *operands)))
        return [values[result] for result in region.results]

    def do_apply(self, step: PlanStep, *operands: Any) -> Sequence[Any]:
        function, result = step.details["function"], DTYPES[step.details["format"]]
        if any(isinstance(operand, torch.SymInt) for operand in operands):
            if function in COMPARISONS:
                return (int(guard_or_false(getattr(operator, function)(*operands))),)
            if result.kind in ("signed", "unsigned") and (function == "convert" or function in _ARITHMETIC):
                value = operands[0] if function == "convert" else _ARITHMETIC[function](*operands)
                # No shape comes near the limits of 64 signed bits. A narrower integer must not have wrapped.
                is_wide = result.kind == "signed" and result.bytes == 8
                if is_wide or 0 <= value < 2 ** (8 * result.bytes - 1):
                    return (value,)
        return super().do_apply(step, *(int(x) if isinstance(x, torch.SymInt) else x for x in operands))

    def do_assume(self, step: PlanStep, view: Any) -> Sequence[Any]:
        return (view,)

    def do_alloc(self, step: PlanStep, *sizes: Any) -> Sequence[Any]:
        given = iter(sizes)
        shape = tuple(next(given) if extent is None else extent for extent in step.details["shape"])
        return (DeviceBuffer(step.details["format"], shape, make_contiguous_strides_for(shape)).whole(),)
