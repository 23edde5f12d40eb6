"""Compiles and loads many programs in parallel, since that takes longer than timing them."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from ...errors import CompileError, WarploomError
from ...frontend.compile import Job, compile_all
from ...frontend.program import Program
from .report import note

Name = TypeVar("Name")


def prepared(jobs: Mapping[Name, Job]) -> dict[Name, Callable[..., Any]]:
    """Compile each (source, options) to a contestant.

    One that fails to compile raises its error when called.
    """
    outcomes = compile_all(list(jobs.values()), lambda done, total: note(f"compiled {done}/{total}"))
    return {name: x if isinstance(x, Program) else _refusing(x) for name, x in zip(jobs, outcomes)}


def _refusing(refusal: CompileError) -> Callable[..., NoReturn]:
    def call(*_: object) -> NoReturn:
        raise refusal

    return call


def load_ahead(calls: list[tuple[Callable[..., Any], tuple[Any, ...]]]) -> None:
    """Make the driver compile, in parallel, the PTX that these (program, arguments) pairs would launch."""

    def load(program: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if isinstance(program, Program):
            with suppress(WarploomError):  # The contest hits the same error, and reports it.
                program.bind(*arguments)

    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda call: load(*call), calls))


def compile_ahead(calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]]) -> None:
    """Compile and load, in parallel, each (library function, arguments, keywords) call."""
    traces = []
    for function, arguments, keywords in calls:
        with suppress(WarploomError):
            traces.append(function.trace(*arguments, **keywords))
    programs = prepared({index: (module, options) for index, (module, options, _) in enumerate(traces)})
    load_ahead([(programs[index], tuple(arguments)) for index, (_, _, arguments) in enumerate(traces)])
