"""A program's IR at each level, lowered on demand.

Compiling keeps no level below `tile`. The passes are deterministic, so a level that is requested later is
lowered again. Few programs are ever inspected, and a module of PTX ops is large.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from ..dialects import tile
from ..dialects.internals import clone
from ..dialects.levels import LEVELS, Level, entry_of, level_of
from ..dialects.reader import parse
from ..dialects.verify import verify
from ..dialects.writer import write
from ..errors import ArgumentError
from ..lowering.pipelines import lower
from ..lowering.separate import Needs
from ..passes.graph.scheduling.decisions import Decision, recorded
from ..passes.options import Options
from ..passes.rewriting import all_of
from ..runtime.extract import extract
from ..runtime.plan import CompiledPlan
from .cached import Entry
from .progress import Progress

MAX_PRUNED = 8  # How many partly lowered modules a program keeps for the interpreter.
_MANY_BLOCKS = 200_000  # Of Python's memory. A model's IR takes several times as many.
_FEW_FROZEN = 1000  # Python 3.12 starts with some frozen objects. More are the application's, and must stay.


@contextmanager
def collector_paused(lasting: bool = False) -> Iterator[None]:
    """Pause Python's cycle collector, which building IR would set off for a third of the time.

    If the many objects that remain are `lasting`, they go straight to the oldest generation. To get there
    by surviving, they would be searched twice more, and would set off a search of the whole process.
    """
    enabled, blocks = gc.isenabled(), sys.getallocatedblocks() if lasting else 0
    gc.disable()
    try:
        yield
    finally:
        if enabled and lasting:
            gc.collect(0)
            if sys.getallocatedblocks() - blocks > _MANY_BLOCKS and gc.get_freeze_count() < _FEW_FROZEN:
                gc.freeze()
                gc.unfreeze()
        if enabled:
            gc.enable()


class Levels:
    """The source is a verified module that this object owns, or its text, which is parsed only if needed."""

    def __init__(self, source: ModuleOp | str, options: Options, entry: Entry | None = None) -> None:
        self._source, self.options, self._entry = source, options, entry
        self._modules: dict[Level, ModuleOp] = {}
        self._pruned: dict[tuple[str, Needs], ModuleOp] = {}
        self._decisions: list[Decision] = []
        self._lock = threading.RLock()

    @cached_property
    def source(self) -> ModuleOp:
        return parse(self._source, "<saved>") if isinstance(self._source, str) else self._source

    @property
    def text(self) -> str:
        return self._source if isinstance(self._source, str) else write(self._source, locations=True)

    @cached_property
    def entry(self) -> Entry:
        """The program's place in the disk cache."""
        return self._entry or Entry.of(self.source, self.options)

    @cached_property
    def start(self) -> Level:
        return level_of(self.source)

    def at(self, level: str) -> ModuleOp:
        """Return the module at this level. It is shared, and must not be modified."""
        available = LEVELS[LEVELS.index(self.start) :]
        if level not in available:
            why = f"this program starts at `{self.start}`, so it has no" if level in LEVELS else "there is no"
            raise ArgumentError(f"{why} level {level!r}; choose from {', '.join(available)}")
        with self._lock:
            if level not in self._modules:
                self._modules[level] = self._made(level)
            return self._modules[level]

    def pruned(self, level: str, needs: Needs | None) -> ModuleOp:
        """Return the module at this level. It may lack the kernels that a call does not need."""
        with self._lock:
            if needs is None or level not in ("async", "ptx") or level in self._modules:
                return self.at(level)
            if (level, needs) not in self._pruned:
                if len(self._pruned) == MAX_PRUNED:
                    del self._pruned[next(iter(self._pruned))]
                self._pruned[level, needs] = self._lowered(self.at("tile"), level, needs)
            return self._pruned[level, needs]

    def decisions(self) -> list[Decision]:
        """What the scheduler chose for each kernel of a graph."""
        if self.start == "graph":
            self.at("tile")
        return self._decisions

    def merges(self) -> bool:
        """Whether the kernels become one, on request or by the scheduler's choice."""
        return bool(self.options.merge) or any(x.search.options.merge for x in self.decisions())

    def stop_merging(self) -> bool:
        """Undo the scheduler's choice to merge, which has not compiled. Return whether it had made one."""
        with self._lock:
            if self.options.merge or not any(x.search.options.merge for x in self._decisions):
                return False
            self.options, self._modules, self._decisions = replace(self.options, merge=False), {}, []
            self.entry = Entry.of(self.source, self.options)
            return True

    def _made(self, level: Level) -> ModuleOp:
        """Lower to a level. A graph is fused and scheduled only once, for all the levels below it."""
        if self.start != "graph":
            return self._lowered(self.source, level)
        if level != "tile":
            return self.source if level == "graph" else self._lowered(self.at("tile"), level)
        with recorded() as self._decisions:
            return self._lowered(self.source, level)

    @collector_paused()
    def plan(self) -> CompiledPlan:
        """Compile the source as one module, with all its variants."""
        name = entry_of(self.source, self.options.entry).sym_name.data
        module = self._lowered(self._modules.get("tile", self.source), "ptx")
        return extract(module, entry_of(module, name))

    @collector_paused()
    def _lowered(self, above: ModuleOp, level: Level, needs: Needs | None = None) -> ModuleOp:
        module = clone(above)
        drop_variants = needs.prune(module) if needs else None
        with Progress(
            f"warploom: compiling {entry_of(module, self.options.entry).sym_name.data}"
        ) as progress:
            if is_graph := above is self.source and self.start == "graph":
                progress.say("fusing and scheduling")
                lower(module, "tile", self.options)
            if level != "tile" or not is_graph:
                grids = len(all_of(tile.GridOp, module))
                progress.say(f"lowering {grids} kernels" if grids > 1 else "lowering")
                # Lowering to tiles has used up `split` and `merge`.
                is_tiled = is_graph or above is not self.source
                options = replace(self.options, split=None, merge=False) if is_tiled else self.options
                lower(module, level, options, specialised=drop_variants)
            if level != "tile":  # There, each distinct kernel is verified when it is lowered.
                verify(module)
        return module
