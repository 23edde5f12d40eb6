"""Compiles a program kernel by kernel, and each variant only when a call first needs it.

`wl.compile` lowers the host plan and each kernel's likeliest variant, so it reports what cannot be compiled.
Variants for other strides and sizes wait. Each distinct kernel has its own entry in the disk cache, which any
program that holds the same kernel finds.
"""

import gc
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..dialects.levels import entry_of
from ..dialects.reader import parse
from ..dialects.verify import verify
from ..dialects.writer import write
from ..errors import CompileError
from ..lowering import separate
from ..lowering.deduplicate import KernelSlice
from ..lowering.frames import with_room_for_frames
from ..passes.options import Options
from ..runtime import cache
from ..runtime.extract import extract, extract_part, parameters_of
from ..runtime.linker import Linker, pending_in
from ..runtime.plan import FAST, CompiledPlan, Variant
from .cached import Entry, relocated
from .levels import Levels, collector_paused
from .parallel import Job, outcomes_of
from .progress import Progress

# A worker process takes about as long to start as two programs, or 40 kernels, take to compile. Sending it a
# kernel as text adds half to that kernel's time.
MIN_PROGRAMS, KERNELS_PER_WORKER = 3, 100


@with_room_for_frames
@collector_paused()
def plan_of(levels: Levels, parallel: bool = True, verified: bool = True) -> CompiledPlan:
    """Return the source's plan. Whatever is not in the cache is compiled, and stored there.

    A source that is in the cache is valid, so one that is not yet `verified` is checked only on a miss.
    """
    try:
        return _plan_of(levels, parallel, verified)
    except Exception:
        if not levels.stop_merging():
            raise
    return _plan_of(levels, parallel, verified)


def _plan_of(levels: Levels, parallel: bool, verified: bool) -> CompiledPlan:
    host, kernels = levels.entry.fetch(), None
    name = host.name if host else entry_of(levels.source, levels.options.entry).sym_name.data
    with Progress(f"warploom: compiling {name}"):
        if host is None:
            if not verified:
                verify(levels.source)
            if levels.start in ("graph", "tile"):
                kernels = separate.kernels_of(levels.at("tile"), levels.options)
            levels.entry.store(host := _host_plan(levels, kernels) if kernels else levels.plan())
        return _Variants(host, levels, kernels, parallel).likeliest() if pending_in(host) else host


def _host_plan(levels: Levels, kernels: Sequence[KernelSlice]) -> CompiledPlan:
    """Return a plan in which a `variant` step stands for each kernel, and identifies it in the cache."""
    module, options = levels.at("tile"), levels.options
    host, digests = separate.lowered_host(module, kernels, options), separate.Digests(module, options)
    plan = extract(host, entry_of(host, options.entry))
    for step, kernel in zip(pending_in(plan), kernels, strict=True):
        digest, places = digests.of(kernel)
        is_likely = levels.start != "graph" or separate.is_default(kernel.grid, module)
        step.details.update(digest=digest, places=places, likely=is_likely)
    return plan._replace(parameters=parameters_of(entry_of(module, options.entry)))


class _Variants:
    """The parts of one program that have been compiled, and the means to compile the rest."""

    def __init__(
        self, host: CompiledPlan, levels: Levels, kernels: list[KernelSlice] | None, parallel: bool
    ) -> None:
        self._host, self._levels, self._parallel = host, levels, parallel
        self._sites = [step.details for step in pending_in(host)]
        if kernels:
            self._kernels = kernels
        self._compiled: dict[str, tuple[CompiledPlan | CompileError, Sequence[str]]] = {}
        """For each key in the cache: the outcome, and the source locations that it quotes."""
        self._parts: dict[Variant, CompiledPlan] = {}
        self._linker, self._lock = Linker(host, self._parts.get), threading.RLock()
        self._whole: CompiledPlan | None = None

    @cached_property
    def _kernels(self) -> list[KernelSlice]:
        """The host plan came from the cache, so these must be the kernels that it was made for."""
        module, options = self._levels.at("tile"), self._levels.options
        kernels, digests = separate.kernels_of(module, options) or [], separate.Digests(module, options)
        if [digests.of(kernel)[0] for kernel in kernels] != [site["digest"] for site in self._sites]:
            raise CompileError(
                f"{self._host.name} differs from its entry in the disk cache; delete the cache"
            )
        return kernels

    def likeliest(self) -> CompiledPlan:
        return self.including([(number,) for number, site in enumerate(self._sites) if site["likely"]])

    def including(self, wanted: Collection[Variant]) -> CompiledPlan:
        with self._lock:
            self._add(variant for variant in wanted if variant[-1] != FAST)
            return self._linker.link()._replace(variants=self)

    def whole(self) -> CompiledPlan:
        with self._lock:
            if self._whole is None:
                self._add(sites := [(number,) for number in range(len(self._sites))])
                self._add((*x, step.details["number"]) for x in sites for step in pending_in(self._parts[x]))
                self._whole = Linker(self._host, self._parts.get).link(marked=False)
            return self._whole

    @with_room_for_frames
    @collector_paused()
    def _add(self, wanted: Iterable[Variant]) -> None:
        entries = {variant: self._entry(variant) for variant in wanted if variant not in self._parts}
        missing: dict[str, Variant] = {}
        for variant, entry in entries.items():
            if entry.key not in self._compiled and entry.key not in missing:
                if part := entry.fetch():
                    self._compiled[entry.key] = part, entry.places
                else:
                    missing[entry.key] = variant
        for variant, outcome in zip(missing.values(), self._outcomes([*missing.values()]) if missing else ()):
            self._compiled[entries[variant].key] = outcome, entries[variant].places
            if not isinstance(outcome, CompileError):
                entries[variant].store(outcome)
        for variant, entry in entries.items():
            outcome, places = self._compiled[entry.key]
            if isinstance(outcome, CompileError):
                raise CompileError(str(outcome))
            self._parts[variant] = relocated(outcome, places, entry.places)

    def _entry(self, variant: Variant) -> Entry:
        site = self._sites[variant[0]]
        return Entry(cache.key("kernel", site["digest"], str(variant[1:])), site["places"])

    def _outcomes(self, variants: Sequence[Variant]) -> list[CompiledPlan | CompileError]:
        options = self._levels.options

        def job(number: int, general: int | None = None) -> Job:
            kernel = self._kernels[number]
            return Job(
                lambda: _part(separate.module_of(kernel), options, general),
                part_from_text,
                lambda: [write(separate.module_of(kernel), locations=True), asdict(options), general],
            )

        jobs, workers = [job(*x) for x in variants], len(variants) // KERNELS_PER_WORKER * self._parallel
        with Progress(f"warploom: compiling {self._host.name}") as progress:
            outcomes = outcomes_of(jobs, workers, lambda n, total: progress.say(f"{n} of {total} kernels"))
        if workers > 1:  # A worker knows none of the ops and passes that the user has added.
            refused = [n for n, outcome in enumerate(outcomes) if isinstance(outcome, CompileError)]
            for n, outcome in zip(refused, outcomes_of([jobs[n] for n in refused], 0)):
                outcomes[n] = outcome
        return outcomes


def _part(module: ModuleOp, options: Options, general: int | None) -> CompiledPlan:
    part = extract_part(*separate.lower_kernel(module, options, general))
    del module
    gc.collect(0)  # The collector is paused, and a kernel's IR takes megabytes.
    return part


@collector_paused()
def part_from_text(text: str, options: dict[str, Any], general: int | None) -> CompiledPlan:
    return _part(parse(text, "<kernel>"), Options(**options), general)


def plan_from_text(text: str, options: dict[str, Any]) -> CompiledPlan:
    return plan_of(Levels(text, Options(**options)), parallel=False).whole()


def plan_all(
    programs: Sequence[Levels], progress: Callable[[int, int], None] | None = None
) -> list[CompiledPlan | CompileError]:
    """Return each program's plan or its `CompileError`. `progress` receives the counts (done, total)."""

    def job(levels: Levels) -> Job:
        return Job(lambda: plan_of(levels), plan_from_text, lambda: [levels.text, asdict(levels.options)])

    new = sum(levels.entry.fetch() is None for levels in programs)
    return outcomes_of(list(map(job, programs)), new if new >= MIN_PROGRAMS else 0, progress)


def needs_of(reached: Collection[Variant]) -> separate.Needs:
    """What the interpreter must lower for a call that reaches these variants."""
    arms = {variant[1] == FAST for variant in reached if len(variant) > 1}
    return separate.Needs(frozenset(variant[0] for variant in reached), True in arms, False in arms)
