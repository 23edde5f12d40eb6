"""Joins a host plan and its separately compiled parts into one plan.

A `variant` step stands for a part, which is a plan of its own whose arguments are the step's operands. The
linker puts the part's steps after it, names the kernels, and drops the steps that nothing needs.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import count

from ..hardware.architectures import architecture
from ..lowering.printer import join_kernels, kernel_in, renamed
from ..lowering.to_ptx import KernelNames
from .plan import FAST, CompiledPlan, KernelCode, PlanRegion, PlanStep, Variant, steps_in

_PURE = {"number", "apply", "select", "dim", "stride", "view", "same", "fits", "processors"}


def pending_in(plan: CompiledPlan) -> list[PlanStep]:
    return [step for step in steps_in(plan.body) if step.op == "variant"]


class Linker:
    """A kernel keeps its name when the plan is linked again with more parts, so it is loaded only once."""

    def __init__(self, host: CompiledPlan, part: Callable[[Variant], CompiledPlan | None]) -> None:
        """`part` returns None for a part that has not been compiled."""
        self._host, self._part, self._sites = host, part, pending_in(host)
        self._names, self._reserved = KernelNames(), dict[Hashable, str]()
        self._distinct: dict[Hashable, int] = {}
        self._kernels: list[KernelCode] = []
        self._indices: dict[Variant, list[int]] = {}

    def link(self, marked: bool = True) -> CompiledPlan:
        """Without `marked`, the plan must be whole. It then has no `variant` steps."""
        # Name the kernels that occur once first, as lowering a whole module does.
        digests = [site.details["digest"] for site in self._sites]
        firsts = dict(reversed([(digest, number) for number, digest in enumerate(digests)]))
        repeated = {digest for number, digest in enumerate(digests) if firsts[digest] != number}
        for number, digest in sorted(enumerate(digests), key=lambda x: (x[1] in repeated, firsts[x[1]])):
            self._add_kernels((number,), (digest,), self._sites[number].details["stem"])
        body = _Inliner(self._part, self._indices, marked).region(self._host.body, (), {})
        plan = self._host._replace(body=_without_dead_steps(body, set()), kernels=list(self._kernels))
        if marked:
            return plan
        texts = [kernel_in(kernel.ptx) for kernel in plan.kernels]
        return plan._replace(ptx=join_kernels(texts, architecture(plan.arch)))

    def _add_kernels(self, variant: Variant, identity: tuple[Hashable, ...], stem: str) -> None:
        """A missing part reserves a name, so that names do not depend on the order of the calls."""
        if (part := self._part(variant)) is None:
            if (identity, stem) not in self._reserved:
                self._reserved[identity, stem] = self._names.unused(stem)
            return
        indices = self._indices.setdefault(variant, [])
        for step in steps_in(part.body):
            if step.op == "variant":
                number = step.details["number"]
                self._add_kernels((*variant, number), (*identity, number), step.details["stem"])
            elif step.op == "launch" and step.details["kernel"] == len(indices):
                indices.append(self._index(part.kernels[len(indices)], identity))

    def _index(self, kernel: KernelCode, identity: Hashable) -> int:
        sizes = kernel.shared_bytes, kernel.fallback, *kernel.parameter_bytes
        key = renamed(kernel.ptx, kernel.name, ""), sizes, *kernel.messages
        if key not in self._distinct:
            stem = KernelNames.stem(kernel.name)
            name = self._reserved.pop((identity, stem), None) or self._names.unused(stem)
            self._distinct[key] = len(self._kernels)
            self._kernels.append(kernel._replace(name=name, ptx=renamed(kernel.ptx, kernel.name, name)))
        return self._distinct[key]


class _Inliner:
    """Copies steps, and gives their values new numbers."""

    def __init__(
        self, part: Callable[[Variant], CompiledPlan | None], indices: dict[Variant, list[int]], marked: bool
    ) -> None:
        self.part, self.indices, self.marked, self.fresh = part, indices, marked, count()

    def defined(self, values: Sequence[int], numbers: dict[int, int]) -> list[int]:
        new = [next(self.fresh) for _ in values]
        numbers.update(zip(values, new))
        return new

    def region(self, region: PlanRegion, within: Variant, numbers: dict[int, int]) -> PlanRegion:
        arguments, steps = self.defined(region.arguments, numbers), self.steps(region, within, numbers)
        return PlanRegion(arguments, steps, [numbers[x] for x in region.results])

    def steps(self, region: PlanRegion, within: Variant, numbers: dict[int, int]) -> list[PlanStep]:
        steps: list[PlanStep] = []
        for op, results, operands, details, regions in region.steps:
            operands = [numbers[x] for x in operands]
            if op == "variant":
                part = self.part(variant := (*within, details["number"]))
                steps += self.marker(variant, part is not None)
                if part:
                    steps += self.steps(part.body, variant, dict(zip(part.body.arguments, operands)))
                continue
            if op == "launch":
                details = details | {"kernel": self.indices[within][details["kernel"]]}
            copies = [self.region(inner, within, numbers) for inner in regions]
            if within and op == "if" and any(x.op == "variant" for x in steps_in(regions[-1])):
                copies[0] = copies[0]._replace(steps=[*self.marker((*within, FAST), True), *copies[0].steps])
            steps.append(PlanStep(op, self.defined(results, numbers), operands, details, copies))
        return steps

    def marker(self, variant: Variant, compiled: bool) -> list[PlanStep]:
        return [PlanStep("variant", [], [], {"variant": variant, "compiled": compiled}, [])] * self.marked


def _without_dead_steps(region: PlanRegion, live: set[int]) -> PlanRegion:
    live.update(region.results)
    kept: list[PlanStep] = []
    for step in reversed(region.steps):
        if step.op not in _PURE or step.results[0] in live:
            live.update(step.operands)
            regions = [_without_dead_steps(inner, live) for inner in step.regions]
            kept.append(step._replace(regions=regions) if regions else step)
    return region._replace(steps=kept[::-1])
