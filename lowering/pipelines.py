"""The named pipelines: from any level down to `tile`, `async` or `ptx`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.levels import LEVELS, Level, level_of
from ..dialects.registry import context
from ..passes.graph import graph_passes
from ..passes.options import Options
from ..passes.registry import TILE_TO_ASYNC
from ..passes.tile.configure import Configure
from ..passes.tile.merging import Merge
from ..passes.tile.prefetching import LaunchEarly
from ..passes.tile.specialise import Specialise
from ..passes.triton import lower_triton
from .deduplicate import deduplicated_kernels
from .frames import with_room_for_frames
from .to_ptx import AsyncToPtx


def pipeline(level: Level, options: Options, start: Level = "graph") -> list[ModulePass]:
    """The passes that take a module at `start` to `level`. At `async`, they complete what its author left."""
    if level == "graph" or start == "ptx":
        return []
    passes = graph_passes(options) if start == "graph" else []
    if passes and options.arch:  # Tiles are sized for the target.
        passes.insert(0, Configure(arch=options.arch))
    chosen: dict[str, Any] = {field.name: getattr(options, field.name) for field in fields(Configure)}
    if start == "graph":  # Its scheduler applies this one.
        del chosen["split"]
    passes.append(Configure(**chosen))
    if options.merge is not False:
        passes.append(Merge(options.entry, if_chosen=options.merge is None))
    if start == "graph" and not options.merge:
        passes.append(LaunchEarly())
    if LEVELS.index(level) >= LEVELS.index("async"):
        passes += [kind() for kind in TILE_TO_ASYNC]
    if level == "ptx":
        passes.append(AsyncToPtx(watchdog=options.watchdog, trap=options.trap))
    return passes


@with_room_for_frames
def lower(
    module: ModuleOp,
    level: Level,
    options: Options,
    ctx: Context | None = None,
    specialised: Callable[[ModuleOp], None] | None = None,
) -> None:
    """Lower a module in place. `specialised` is called with it once each kernel has its variants."""
    ctx = ctx or context()
    start = level_of(lower_triton(module))
    passes, first = pipeline(level, options, start), len(pipeline("tile", options, start))
    for step in passes[:first]:
        step.apply(ctx, module)
    # A watchdog's messages say where each kernel stands, so that no two are equal.
    with deduplicated_kernels(module, ctx) if passes[first:] and not options.watchdog else nullcontext():
        for step in passes[first:]:
            step.apply(ctx, module)
            if specialised and isinstance(step, Specialise):
                specialised(module)


@dataclass(frozen=True)
class _Lowering(Options, ModulePass):
    level: ClassVar[Level]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower(op, self.level, Options(**asdict(self)), ctx)


@dataclass(frozen=True)
class LowerToTile(_Lowering):
    """Fuse and tile a graph into kernels and a host plan. The overrides are recorded for the levels below."""

    name = "lower-to-tile"
    level = "tile"


@dataclass(frozen=True)
class LowerToAsync(_Lowering):
    """Lower from any earlier level to roles, barriers and asynchronous copies and products."""

    name = "lower-to-async"
    level = "async"


@dataclass(frozen=True)
class LowerToPtx(_Lowering):
    """Lower from any earlier level to one op per instruction."""

    name = "lower-to-ptx"
    level = "ptx"


PIPELINES = (LowerToTile, LowerToAsync, LowerToPtx)
