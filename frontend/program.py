"""A compiled program: call it, interpret it at any level, or look at what the compiler made."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import interpreter
from ..dialects.levels import entry_of
from ..dialects.writer import write
from ..errors import ArgumentError
from ..hardware.architectures import MAX_EXTENT
from ..hardware.dtypes import DTYPES
from ..passes.options import Options
from ..runtime import archive
from ..runtime.arguments import CheckedArguments, check, check_tensor
from ..runtime.arrays import Array, as_numpy
from ..runtime.device import device
from ..runtime.extract import extract
from ..runtime.files import replace_file
from ..runtime.launcher import Launcher, as_returned
from ..runtime.libraries import leader, like
from ..runtime.memo import Call, Memo, Ready, fingerprint
from ..runtime.plan import CompiledPlan, Parameter
from ..runtime.scalars import as_numpy_scalar
from ..runtime.schedule import KernelLaunch, capacity_for
from ..runtime.shortcuts import MISSED, Shortcuts
from ..runtime.stepwise import run_stepwise
from ..runtime.tensors import version_bumper
from .capture import Outline, call_captured, is_captured, never_captured
from .levels import Levels, collector_paused
from .variants import needs_of, plan_of

if TYPE_CHECKING:  # Most programs are never explained, and so need not wait for these.
    from ..explain.report import Report
    from ..explain.subject import ReportSubject

Progress = Callable[[int, int], None]


class Program:
    """A compiled program, as returned by `wl.compile`. Any number of threads may call it at once."""

    def __init__(self, plan: CompiledPlan, levels: Levels, any_arch: bool = False) -> None:
        """With `any_arch`, the source is compiled again for arrays on another kind of GPU."""
        self._plan, self._levels = plan, levels
        self._launcher = Launcher(plan)
        capacity = capacity_for(plan)
        self._calls, self._shortcuts, self._tuner = Memo(capacity), Shortcuts(capacity), None
        if levels.options.autotune and levels.start == "graph":
            from .tuning import Tuner  # Most programs are never tuned, so it is imported only here.

            self._tuner = Tuner(levels)
        self._any_arch, self._by_arch, self._compiling = (
            any_arch,
            {plan.arch: self._launcher},
            threading.Lock(),
        )

    def __repr__(self) -> str:
        return f"<warploom program {self._plan.name} for {self._plan.arch}>"

    def __call__(self, *arguments: Any) -> Any:
        """Launch on the GPU that holds the arrays, without waiting. CPU arrays are interpreted at `tile`."""
        if is_captured():
            return call_captured(self, arguments, {})
        if (result := self._shortcuts.run(arguments, None)) is not MISSED:
            return result
        key = fingerprint(arguments)
        if (ready := self._calls[key]) is None:
            places = range(len(arguments))
            call, is_final = self._bound(arguments)
            ready = Ready(call, names=places, specialise=None if self._tuner else lambda *_: None)
            ready = self._calls.remember(key if is_final else None, ready, places)
            self._shortcuts.add(ready, arguments, is_new=True)
        else:
            self._shortcuts.add(ready, arguments)
        return ready.call(arguments)

    def bind(self, *arguments: Any) -> Call:
        """Check the arguments now, and return a function that runs the call and keeps its arrays alive."""
        return self._bound(arguments)[0]

    def _bound(self, arguments: Sequence[Any]) -> tuple[Call, bool]:
        """Return the call, and whether it is final. It is provisional while tuning is not possible."""
        checked = check(self._plan, arguments)
        if checked.device is None:
            self._check_tensors(checked, arguments)
            return DeferredCall(lambda: self.interpret(*arguments)), True
        launcher = self._launcher_for(checked)
        if launcher.schedule(checked).reads:
            self._check_tensors(checked, arguments)
            return DeferredCall(lambda: run_stepwise(launcher, checked)), True
        call = launcher.bind(checked)  # This refuses bad arguments before anything is timed.
        if self._tuner is None or (tuned := self._tuner.launcher(launcher, checked, arguments)) is launcher:
            return call, True
        return (tuned.bind(checked), True) if tuned else (call, False)

    def _launcher_for(self, checked: CheckedArguments) -> Launcher:
        if not self._any_arch or checked.device is None or not (arch := device(checked.device).arch):
            return self._launcher
        with self._compiling:
            if arch not in self._by_arch:
                levels = Levels(self._levels.source.clone(), replace(self._levels.options, arch=arch))
                self._by_arch[arch] = Launcher(plan_of(levels))
            return self._by_arch[arch]

    def _check_tensors(self, checked: CheckedArguments, arguments: Sequence[Any]) -> None:
        for position, reach in checked.tensors().items():
            check_tensor(self._plan, position, arguments[position], reach)

    @never_captured
    def interpret(
        self,
        *arguments: Any,
        level: str | None = None,
        only_blocks: Sequence[int] | None = None,
        progress: Progress | None = None,
    ) -> Any:
        """Run on the CPU at the level `graph`, `tile`, `async` or `ptx`.

        The last two always run the checker.

        The level defaults to `tile`, or to the source's if that is lower. `only_blocks` runs just those
        blocks of each launch, and `progress(done, total)` is called as blocks finish.
        """
        checked = check(self._plan, arguments)
        if checked.device is not None:
            raise ArgumentError(
                "the interpreter runs on the CPU, and these arrays are on a GPU; copy them to the CPU"
            )
        self._check_tensors(checked, arguments)
        levels = self._levels
        level = ("tile" if levels.start == "graph" else levels.start) if level is None else level
        schedule = self._launcher.schedule(checked)  # The host plan's checks come before any kernel runs.
        is_known = self._plan.variants and not schedule.reads
        module = levels.pruned(level, needs_of(schedule.reached) if is_known else None)
        values = [
            as_numpy(value) if isinstance(value, Array) else as_numpy_scalar(value, DTYPES[parameter.format])
            for parameter, value in zip(self._plan.parameters, checked.values)
        ]
        if written := [arguments[n] for n in checked.tensors() if self.parameters[n].written]:
            version_bumper()(written)
        results = interpreter.run(
            module, values, entry=self._plan.name, only_blocks=only_blocks, progress=progress
        )
        first = leader(checked.arrays)
        return as_returned([like(result, first) for result in results])

    def _outline(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Outline:
        check(self._plan, arguments)
        return Outline(self._plan, dict(enumerate(arguments)), range(len(arguments)))

    def ir(self, level: str) -> str:
        """Return the program's IR at a level, as text that `wl.compile` accepts."""
        return write(self._levels.at(level))

    @property
    def parameters(self) -> Sequence[Parameter]:
        """The parameters. Each has a `name`, a `format` (its dtype), a `shape`, and a `written` flag."""
        return self._plan.parameters

    @property
    def ptx(self) -> str:
        """One PTX module with all the program's kernels and their variants."""
        return self._plan.whole().ptx

    def launches(self, *arguments: Any) -> list[KernelLaunch]:
        """Return the launches that this call would make, in order. Nothing runs, and no GPU is needed."""
        checked = check(self._plan, arguments)
        return self._launcher_for(checked).launches(checked)

    def explain(
        self, *arguments: Any, size: int | None = None, card: str | None = None, machine: str | None = None
    ) -> "Report":
        """Report what limits the program's speed, and what to change. Nothing runs, and no GPU is needed.

        Only the shapes, strides and scalar values of `arguments` matter, so meta tensors, fake tensors and
        `TensorSpec`s work too. Without arguments, every dynamic (`?`) extent is `size`.

        Times are predicted for the `card` "H100" or "H200". The default is the installed GPU, or else the
        H100. `machine`, such as "systolic,rows=64" or "dataflow", selects a model of another kind of
        accelerator.
        """
        from ..explain.machines import machine_from

        with collector_paused():
            return machine_from(machine)(subject_of(self, arguments, size, {}, card))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program atomically to one file, which `wl.load` reads."""
        replace_file(path, archive.pack(self._plan.whole(), self._notes()))

    def _notes(self) -> dict[str, Any]:
        # Only the options that were chosen, since an earlier release refuses one that it does not know.
        chosen = asdict(self._levels.options).items() - asdict(Options()).items()
        return {"source": self._levels.text, "options": dict(sorted(chosen))}


def launcher_of(program: Program) -> Launcher:
    """Return the program's launcher. This is internal to warploom."""
    return program._launcher


def known_call(program: Program, arguments: Sequence[Any]) -> Ready | None:
    """Return the call for these arguments, if the program has made one of the same form. Internal."""
    return program._calls[fingerprint(arguments)]


def subject_of(
    program: Program,
    arguments: Sequence[Any],
    size: int | None,
    shapes: Mapping[int, Sequence[int]],
    card: str | None = None,
) -> "ReportSubject":
    """Build the subject of a report, from a call's arguments or else from `size` and `shapes`. Internal."""
    from ..explain.subject import ReportSubject, assumed, card_for, placeholders

    plan, levels, notes = program._plan, program._levels, []
    if size is not None and (arguments or type(size) is not int or not 0 <= size <= MAX_EXTENT):
        raise ArgumentError(f"`size` must be a whole number up to {MAX_EXTENT}, given in place of arguments")
    if not arguments:
        arguments, notes = assumed(plan.parameters, size, shapes)
    arguments = placeholders(plan, arguments)
    needs = None
    with suppress(ArgumentError):  # A report can describe some calls that could not run.
        schedule = program._launcher.schedule(check(plan, arguments))
        if plan.variants and not schedule.reads:
            needs = needs_of(schedule.reached)._replace(fast=True, general=True)
    if merged := levels.merges():  # A sampled simulation cannot follow tickets and a table of work tiles.
        levels, needs = Levels(levels.source, replace(levels.options, merge=False)), None
    at = partial(levels.pruned, needs=needs)
    return ReportSubject(
        plan.name, at, levels.decisions, levels.start, arguments, card_for(card), notes, merged
    )


def profile(program: Program, arguments: Sequence[Any]) -> dict[str, Any]:
    """Return a Perfetto trace of one call on CuPy arrays. This is internal to warploom."""
    from ..explain.profiling import record

    module = program._levels.at("ptx")
    return record(extract(module, entry_of(module, program._plan.name)), module, arguments)


@dataclass(frozen=True)
class DeferredCall:
    """A call that does all its work each time that it is run."""

    run: Callable[[], Any]

    def __call__(self, given: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None) -> Any:
        return self.run()

    def bound(self, given: Sequence[Any]) -> Call:
        return self

    def remembered(self, places: Sequence[int | None], first: Sequence[Any]) -> None:
        return None
