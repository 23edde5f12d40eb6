"""From a function on whole tensors to a host plan with kernels: trace it, fuse it, and emit it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.transforms.common_subexpression_elimination import cse
from xdsl.transforms.dead_code_elimination import region_dce

from ...dialects.levels import allows_tf32, entry_of, is_exact, level_of
from ..options import Options
from .emission import emit
from .fusion import fuse
from .plan import Plan
from .tracing import trace
from .tracing.tracer import MAX_DEPTH

_FRAMES_PER_LEVEL = 16  # Of a formula, with room for the formulas that fusion puts around it.


@contextmanager
def _deep_stack() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + MAX_DEPTH * _FRAMES_PER_LEVEL)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def fused_plan(function: FuncOp, exact: bool) -> Plan:
    """The kernels of a function with no calls, before they are tiled."""
    with _deep_stack():
        plan = trace(function)
        fuse(plan, exact)
    return plan


@dataclass(frozen=True)
class GraphToTile(ModulePass):
    """Fuse the ops of a function with no calls into kernels, and tile those.

    `tile` is a block's (M, N, K) in every matmul, and `exact` forbids the liberties taken with rounding.
    The other options only inform the choice of tiles: `tile-configure` records them.
    """

    name = "graph-to-tile"
    tile: tuple[int, ...] | None = None
    exact: bool = False
    arch: str | None = None
    tf32: bool = False
    warps: int | None = None
    stages: int | None = None
    blocks: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if level_of(op) != "graph":
            return
        function, options = entry_of(op), replace(Options(**asdict(self)), tf32=self.tf32 or allows_tf32(op))
        plan = fused_plan(function, self.exact or is_exact(op))
        with _deep_stack():
            lowered = emit(plan, function, options)
        for old in list(op.ops):
            Rewriter.erase_op(old)
        op.body.block.add_op(lowered)
        cse(lowered)
        region_dce(lowered.body)
