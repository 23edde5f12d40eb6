"""A program's IR at each level, made when it is asked for.

Compiling goes straight through and keeps only the source: the passes are deterministic, so a level that is
wanted later is lowered again. Most programs are never asked, and a module of PTX ops is large.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from ..dialects.levels import LEVELS, Level, entry_of, level_of
from ..dialects.reader import parse
from ..dialects.verify import verify
from ..dialects.writer import write
from ..errors import ArgumentError
from ..lowering.pipelines import lower
from ..passes.options import Options
from ..runtime.extract import extract
from ..runtime.plan import Plan


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building IR sets off Python's cycle collector again and again, which would take a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Levels:
    """The source is a verified module of our own, or the `text` of one, which is parsed only if needed."""

    def __init__(self, source: ModuleOp | str, options: Options) -> None:
        self._source, self.options = source, options
        self._modules: dict[Level, ModuleOp] = {}
        self._lock = threading.Lock()

    @cached_property
    def source(self) -> ModuleOp:
        return parse(self._source, "<saved>") if isinstance(self._source, str) else self._source

    @property
    def text(self) -> str:
        return self._source if isinstance(self._source, str) else write(self._source, locations=True)

    @cached_property
    def start(self) -> Level:
        return level_of(self.source)

    def at(self, level: str) -> ModuleOp:
        """The module at this level, which is shared and must not be changed."""
        available = LEVELS[LEVELS.index(self.start) :]
        if level not in available:
            why = f"this program starts at `{self.start}`, so it has no" if level in LEVELS else "there is no"
            raise ArgumentError(f"{why} level {level!r}; choose from {', '.join(available)}")
        with self._lock:
            if level not in self._modules:
                self._modules[level] = self.source if level == "graph" else self._lowered(level)
            return self._modules[level]

    @collector_paused()
    def plan(self) -> Plan:
        """Compile the source."""
        name = entry_of(self.source, self.options.entry).sym_name.data
        module = self._lowered("ptx")
        return extract(module, entry_of(module, name))

    @collector_paused()
    def _lowered(self, level: Level) -> ModuleOp:
        module = self.source.clone()
        lower(module, level, self.options)
        verify(module)
        return module
