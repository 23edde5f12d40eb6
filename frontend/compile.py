"""The two ways to get a program from a file: compiling IR, and `wl.load`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..dialects.levels import ARCH, level_of
from ..dialects.reader import Source, read
from ..dialects.upstream.normalise import normalise
from ..errors import CompileError, DeviceError
from ..passes.options import Options
from ..passes.triton import lower_triton
from ..runtime import archive
from ..runtime.arrays import gpu_of
from ..runtime.device import card_architecture, device
from .cached import Entry
from .capture import never_captured
from .levels import Levels, collector_paused
from .model import ModelProgram, Signature, saved_weights
from .program import Program
from .variants import plan_all, plan_of

Job = tuple[Source, dict[str, Any]]
"""What `wl.compile` takes: a source and its options."""


@never_captured
def compile(source: Source, **options: Any) -> Program:
    """Compile a path, IR text or a ModuleOp. This is `wl.compile` for sources that are IR."""
    with collector_paused():
        return compile_own(read(source), options)


@never_captured
def compile_built(module: ModuleOp, **options: Any) -> Program:
    """Compile a module that a front end has just built, and gives up."""
    with collector_paused():
        normalise(module, {})
        return compile_own(module, options, verified=False)


def compile_own(module: ModuleOp, options: dict[str, Any], verified: bool = True) -> Program:
    """Compile a module that nothing else uses, and so need not be copied first."""
    levels = Levels(lower_triton(module), options_for(module, options))
    return Program(plan_of(levels, verified=verified), levels, any_arch=_leaves_arch_open(module, options))


def described(program: Program) -> dict[str, Any]:
    """What `restored` needs, as data that JSON can hold."""
    return program._notes() | {"entry": program._levels.entry, "any_arch": program._any_arch}


def restored(notes: dict[str, Any]) -> Program:
    """A program that this compiler has described. Its source is parsed only if the cache lacks some part."""
    levels = Levels(notes["source"], Options(**notes["options"]), Entry(*notes["entry"]))
    return Program(plan_of(levels), levels, notes["any_arch"])


@never_captured
def load(path: str | os.PathLike[str]) -> Program:
    """Load a program that `Program.save` wrote, in this release or an earlier one. Nothing is compiled."""
    try:
        plan, notes = archive.unpack(Path(path).read_bytes())
    except (OSError, archive.UnreadableError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"{path}: cannot load the program: {reason}") from None
    if not {"source", "options"} <= notes.keys():
        raise CompileError(f"{path}: this is an entry of the cache; make a file to load with Program.save")
    levels = Levels(notes["source"], options_from(notes["options"]))
    if archive.MODEL not in notes:
        return Program(plan, levels)
    signature = Signature(**notes[archive.MODEL])
    plan, weights = saved_weights(plan, signature)
    return ModelProgram(Program(plan, levels), signature, weights)


def levels_for(source: Source, options: dict[str, Any]) -> Levels:
    module = lower_triton(read(source))
    return Levels(module, options_for(module, options))


def compile_all(
    jobs: Sequence[Job], progress: Callable[[int, int], None] | None = None
) -> list[Program | CompileError]:
    """Compile jobs in parallel, and return each one's program or its `CompileError`."""
    outcomes: dict[int, Program | CompileError] = {}
    readable: dict[int, Levels] = {}
    for index, job in enumerate(jobs):
        try:
            readable[index] = levels_for(*job)
        except CompileError as refusal:
            outcomes[index] = refusal
    for (index, levels), plan in zip(readable.items(), plan_all([*readable.values()], progress)):
        outcomes[index] = plan if isinstance(plan, CompileError) else Program(plan, levels)
    return [outcomes[index] for index in range(len(jobs))]


def options_for(module: ModuleOp, keywords: dict[str, Any]) -> Options:
    """Return the options for a module. If neither names a target, the installed GPU's is used."""
    if _leaves_arch_open(module, keywords):
        keywords = keywords | {"arch": card_architecture()}
    return options_from(keywords)


def _leaves_arch_open(module: ModuleOp, keywords: dict[str, Any]) -> bool:
    return keywords.get("arch") is None and ARCH not in module.attributes and level_of(module) != "ptx"


def for_arrays(keywords: dict[str, Any], values: Iterable[Any]) -> dict[str, Any]:
    """If the keywords name no `arch`, add that of the GPU which holds the arrays among `values`."""
    number = next((number for number in map(gpu_of, values) if number is not None), None)
    if number is None or keywords.get("arch") is not None:
        return keywords
    try:
        return keywords | {"arch": device(number).arch}
    except DeviceError:  # A fake tensor may claim a GPU that is not there.
        return keywords


def options_from(keywords: dict[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    for name in keywords:
        if name not in known:
            raise CompileError(f"there is no option `{name}`; the options are {', '.join(known)}")
    return Options(**keywords)
