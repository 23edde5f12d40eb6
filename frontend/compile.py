"""`wl.compile` and `wl.load`: the two ways to get a program from a file."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..dialects.levels import ARCH, level_of
from ..dialects.reader import Source, read
from ..errors import CompileError
from ..passes.options import Options
from ..runtime import archive
from ..runtime.device import card_architecture
from .cached import Entry
from .levels import Levels, collector_paused
from .program import Program


def compile(source: Source, **options: Any) -> Program:
    """Compile a path, IR text or a ModuleOp, at any level, to PTX. No GPU is needed.

    The options are `arch`, `entry`, the overrides `tile`, `stages`, `cluster`, `blocks`, `warps` and `split`,
    and the switches `tf32`, `exact` and `watchdog`. Whatever is refused raises `CompileError` here,
    not at a call.
    """
    with collector_paused():
        return compile_own(read(source), options)


def compile_own(module: ModuleOp, options: dict[str, Any]) -> Program:
    """`compile` without its copy, for a verified module that nothing else will touch."""
    levels = Levels(module, options_for(module, options))
    entry = Entry(module, levels.options)
    plan = entry.fetch()
    if plan is None:
        plan = levels.plan()
        entry.store(plan)
    return Program(plan, levels)


def load(path: str | os.PathLike[str]) -> Program:
    """The program that `Program.save` wrote, in this release or an earlier one. Nothing is compiled."""
    try:
        plan, notes = archive.unpack(Path(path).read_bytes())
    except (OSError, archive.UnreadableError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CompileError(f"{path}: cannot load the program: {reason}") from None
    if not {"source", "options"} <= notes.keys():
        raise CompileError(f"{path}: this is an entry of the cache; make a file to load with Program.save")
    return Program(plan, Levels(notes["source"], options_from(notes["options"])))


def options_for(module: ModuleOp, keywords: dict[str, Any]) -> Options:
    """The options for compiling a module. Where neither names a target, it is the card's."""
    if keywords.get("arch") is None and ARCH not in module.attributes and level_of(module) != "ptx":
        keywords = keywords | {"arch": card_architecture()}
    return options_from(keywords)


def options_from(keywords: dict[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    for name in keywords:
        if name not in known:
            raise CompileError(f"there is no option `{name}`; the options are {', '.join(known)}")
    return Options(**keywords)
