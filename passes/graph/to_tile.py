"""From a function on whole tensors to a host plan with kernels: trace it, fuse, schedule and emit.

Each step is a pass, and between them the function is in the `loops` dialect. A pass first takes any earlier
step that the function has not had, and hands its `Plan` straight on, so `graph-to-tile` prints nothing.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ...dialects.levels import MERGE, allows_tf32, architecture_of, entry_of, is_exact, level_of, uses_loops
from ...hardware.architectures import Architecture, architecture
from ..cse import cse
from ..options import Options
from ..rewriting import remove_dead_code
from .algebra.memo import forget
from .emission import emit
from .fusion import fuse
from .plan import Plan
from .read_loops import STAGES, read_loops, stage_of
from .scheduling import schedule
from .scheduling.chains import pays_to_merge
from .scheduling.stages import STAGE_WARPS
from .tracing import trace
from .tracing.tracer import MAX_DEPTH
from .write_loops import write_loops

_FRAMES_PER_LEVEL = 16  # Of a formula, with room for the formulas that fusion puts around it.
_TURN = threading.RLock()


@contextmanager
def deep_stack() -> Iterator[None]:
    """Room to work on formulas. Threads take turns, since they share this limit and the table of nodes."""
    with _TURN:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + MAX_DEPTH * _FRAMES_PER_LEVEL)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            forget()


def staged_plan(function: FuncOp) -> tuple[Plan, str]:
    """The plan of a function with no calls, and the stage that it has reached."""
    return (read_loops(function), stage_of(function)) if uses_loops(function) else (trace(function), "traced")


def fused_plan(function: FuncOp, exact: bool, target: Architecture) -> Plan:
    """The kernels of a function with no calls, before they are scheduled."""
    with deep_stack():
        plan, stage = staged_plan(function)
        if stage == "traced":
            fuse(plan, exact, target)
    return plan


@dataclass(frozen=True)
class GraphToTile(ModulePass):
    """Fuse the ops of a function with no calls into kernels, and tile those.

    `tile` is a block's (M, N, K) in every matmul, and `exact` forbids the fast-math rewrites.
    The other options only inform the choice of tiles: `tile-configure` records them. This is the pipeline
    `graph-to-loops,loops-fuse,loops-schedule,loops-to-tile`, whose passes all take these options.
    """

    name = "graph-to-tile"
    stage: ClassVar[str | None] = None
    """Of the `loops` dialect, at which the pass stops. With none it goes on to tiles."""
    tile: tuple[int, ...] | None = None
    exact: bool = False
    arch: str | None = None
    tf32: bool = False
    warps: int | None = None
    stages: int | None = None
    blocks: int | None = None
    split: int | None = None
    candidate: int | None = None
    merge: bool | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if level_of(op) != "graph":
            return
        function, exact = entry_of(op), self.exact or is_exact(op)
        options = replace(Options(**asdict(self)), exact=exact, tf32=self.tf32 or allows_tf32(op))
        target = architecture(self.arch) if self.arch else architecture_of(op)
        with deep_stack():
            plan, stage = staged_plan(function)
            left = STAGES[STAGES.index(stage) + 1 : STAGES.index(self.stage or STAGES[-1]) + 1]
            if "fused" in left:
                fuse(plan, exact, target)
            if "scheduled" in left:
                if self.merge is None and pays_to_merge(plan, target):
                    op.attributes[MERGE] = UnitAttr()
                if self.merge or MERGE in op.attributes:
                    options = replace(options, merge=True, warps=self.warps or STAGE_WARPS)
                schedule(plan, target, options)
            if self.stage:
                lowered = write_loops(plan, function, left[-1] if left else stage)
            else:
                lowered = emit(plan, function, target)
        for old in list(op.ops):
            Rewriter.erase_op(old)
        op.body.block.add_op(lowered)
        if not self.stage:
            cse(lowered.body)
            remove_dead_code(lowered)

    def steps(self) -> list[ModulePass]:
        """The passes that do the same one after another, with IR between them."""
        return [kind(**asdict(self)) for kind in STEPS]


@dataclass(frozen=True)
class GraphToLoops(GraphToTile):
    """Write each tensor as a formula for one element, and each update in place as a kernel."""

    name = "graph-to-loops"
    stage = "traced"


@dataclass(frozen=True)
class LoopsFuse(GraphToTile):
    """Choose the tensors that kernels store, and compute the others where they are read."""

    name = "loops-fuse"
    stage = "fused"


@dataclass(frozen=True)
class LoopsSchedule(GraphToTile):
    """Give each kernel its quickest schedule, after splitting it or storing its operands if that pays."""

    name = "loops-schedule"
    stage = "scheduled"


@dataclass(frozen=True)
class LoopsToTile(GraphToTile):
    """Emit each launch as a `tile.grid`, as its schedule says."""

    name = "loops-to-tile"


STEPS = (GraphToLoops, LoopsFuse, LoopsSchedule, LoopsToTile)
