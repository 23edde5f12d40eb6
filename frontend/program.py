"""A compiled program: call it, interpret it at any level, or look at what the compiler made."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from .. import interpreter
from ..dialects.writer import write
from ..errors import ArgumentError
from ..hardware.architectures import MAX_EXTENT
from ..hardware.formats import FORMATS
from ..runtime import archive
from ..runtime.arguments import Arguments, check
from ..runtime.arrays import Array, as_numpy
from ..runtime.files import replace_file
from ..runtime.launcher import Launcher, as_returned
from ..runtime.libraries import leader, like
from ..runtime.memo import Call, Memo, Ready, Variation, fingerprint
from ..runtime.plan import Parameter, Plan
from ..runtime.scalars import as_numpy_scalar
from ..runtime.schedule import Launch
from .levels import Levels, collector_paused

if TYPE_CHECKING:  # Most programs are never explained, and so need not wait for these.
    from ..explain.report import Report
    from ..explain.subject import Subject

Progress = Callable[[int, int], None]


class Program:
    """What `wl.compile` gives. Any number of threads may call it at once."""

    def __init__(self, plan: Plan, levels: Levels) -> None:
        self._plan, self._levels = plan, levels
        self._launcher = Launcher(plan)
        self._calls = Memo()

    def __repr__(self) -> str:
        return f"<warploom program {self._plan.name} for {self._plan.arch}>"

    def __call__(self, *arguments: Any) -> Any:
        """Run on the GPU that holds the arrays, without waiting for it; or interpret CPU arrays at `tile`."""
        key = fingerprint(arguments)
        if (ready := self._calls[key]) is None:
            places = range(len(arguments))
            ready = self._calls.remember(key, Ready(self.bind(*arguments), names=places), places)
        return ready.call()

    def bind(self, *arguments: Any) -> Call:
        """Check the arguments now, and give a function that runs the call. Keep the arrays alive for it."""
        checked = check(self._plan, arguments)
        if checked.device is None:
            return _CpuCall(lambda: self._interpret(checked, None, None, None))
        return self._launcher.bind(checked)

    def interpret(
        self,
        *arguments: Any,
        level: str | None = None,
        only_blocks: Sequence[int] | None = None,
        progress: Progress | None = None,
    ) -> Any:
        """Run on the CPU at `graph`, `tile`, `async` or `ptx`. The last two are always checked.

        The level defaults to `tile`, or to the source's if that is lower. `only_blocks` runs just those
        blocks of each launch, and `progress(done, total)` is called as blocks finish.
        """
        checked = check(self._plan, arguments)
        if checked.device is not None:
            raise ArgumentError(
                "the interpreter runs on the CPU, and these arrays are on a GPU; copy them over"
            )
        return self._interpret(checked, level, only_blocks, progress)

    def _interpret(
        self,
        checked: Arguments,
        level: str | None,
        only_blocks: Sequence[int] | None,
        progress: Progress | None,
    ) -> Any:
        levels = self._levels
        module = levels.at(("tile" if levels.start == "graph" else levels.start) if level is None else level)
        self._launcher.schedule(checked)  # So that the plan refuses what it must before any kernel runs.
        values = [
            as_numpy(value) if isinstance(value, Array) else as_numpy_scalar(value, FORMATS[parameter.format])
            for parameter, value in zip(self._plan.parameters, checked.values)
        ]
        results = interpreter.run(
            module, values, entry=self._plan.name, only_blocks=only_blocks, progress=progress
        )
        first = leader(checked.arrays)
        return as_returned([like(result, first) for result in results])

    def ir(self, level: str) -> str:
        """The program's text at a level, which `wl.compile` takes back."""
        return write(self._levels.at(level))

    @property
    def parameters(self) -> Sequence[Parameter]:
        """For each argument: its `name`, `format`, `shape`, and whether it is `written`."""
        return self._plan.parameters

    @property
    def ptx(self) -> str:
        """One PTX module with all the program's kernels and their variants."""
        return self._plan.ptx

    def launches(self, *arguments: Any) -> list[Launch]:
        """The launches that this call would make on a GPU, in order. Nothing runs, and no GPU is needed."""
        return self._launcher.launches(check(self._plan, arguments))

    def explain(
        self, *arguments: Any, size: int | None = None, card: str | None = None, machine: str | None = None
    ) -> "Report":
        """Why the program is as fast as it is, and what to change. Nothing runs, and no GPU is needed.

        Only the shapes, strides and scalars of `arguments` matter. Without them, each `?` is `size`.
        Times are for the `card` "H100" or "H200": by default the machine's own, or else the first.
        A `machine`, such as "systolic,rows=64" or "dataflow", is a model of another kind of accelerator.
        """
        from ..explain.machines import machine_from

        with collector_paused():
            return machine_from(machine)(subject_of(self, arguments, size, {}, card))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program to one file, whole or not at all, for `wl.load`."""
        notes = {"source": self._levels.text, "options": asdict(self._levels.options)}
        replace_file(path, archive.pack(self._plan, notes))


def launcher_of(program: Program) -> Launcher:
    """For warploom's own use: it is no part of a program's public face."""
    return program._launcher


def subject_of(
    program: Program,
    arguments: Sequence[Any],
    size: int | None,
    shapes: Mapping[int, Sequence[int]],
    card: str | None = None,
) -> "Subject":
    """For warploom's own use: the program with a call's arguments or, if there are none, with such shapes."""
    from ..explain.subject import Subject, assumed, card_for, stand_ins

    plan, levels, notes = program._plan, program._levels, []
    if size is not None and (arguments or type(size) is not int or not 0 <= size <= MAX_EXTENT):
        raise ArgumentError(f"`size` must be a whole number up to {MAX_EXTENT}, given in place of arguments")
    if not arguments:
        arguments, notes = assumed(plan.parameters, size, shapes)
    return Subject(plan.name, levels.at, levels.start, stand_ins(plan, arguments), card_for(card), notes)


def profile(program: Program, arguments: Sequence[Any]) -> dict[str, Any]:
    """For warploom's own use: a Perfetto trace of one call on CuPy arrays."""
    from ..explain.profiling import record

    return record(program._plan, program._levels.at("ptx"), arguments)


@dataclass(frozen=True)
class _CpuCall:
    run: Callable[[], Any]
    reusable = False

    def __call__(self) -> Any:
        return self.run()

    def varying(self, places: Sequence[int | None], first: Sequence[Any]) -> tuple[Variation, set[int]]:
        return lambda _: None, set()
