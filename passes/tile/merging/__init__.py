"""Merge all the kernels of a host plan into one, whose work tiles wait on counters for the tiles they read.

Each kernel becomes a *stage*. `stages` lists them and finds those that are equal, `footprints` bounds the
memory that each work tile accesses, `dependences` turns the overlaps into counters, `temporaries` reuses
memory where those counters already order its uses, and `emission` writes the one `tile.grid`.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ....dialects import host, ptx
from ....dialects.levels import MERGE, entry_of
from ....dialects.location import refuse
from ...analysis.flow import ops_of
from ...rewriting import remove_dead_code
from ..simplify import Simplify
from ..split_k import SplitK
from ..swap_operands import SwapOperands


@dataclass(frozen=True)
class Merge(ModulePass):
    """Merge the kernels of the host plan into one persistent kernel, or say why that cannot be done.

    With `if_chosen`, do so only if the scheduler of a graph has chosen to.
    """

    name = "tile-merge"
    entry: str | None = None
    if_chosen: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if op.attributes.pop(MERGE, None) is None and self.if_chosen:
            return
        # These need NumPy, which no other pass does, and which takes a while to import.
        from .dependences import order_work_tiles
        from .emission import emit
        from .stages import REMEDY, kernels_of, stages_of
        from .temporaries import reuse_temporaries

        for step in (
            Simplify(),
            SplitK(),
            SwapOperands(chained=False),
        ):  # These judge each kernel as a whole.
            step.apply(ctx, op)
        function = entry_of(op, self.entry)
        grids = kernels_of(function)
        launches = [x for x in ops_of(function) if isinstance(x, host.LaunchOp | ptx.LaunchOp)]
        if launches and len(launches) + len(grids) > 1:
            raise refuse(launches[0], f"only kernels at the `tile` level can be merged; {REMEDY}")
        if len(grids) < 2:
            return
        ops = ops_of(function)
        for read in (
            x for x in ops[ops.index(grids[0]) : ops.index(grids[-1])] if isinstance(x, host.ReadOp)
        ):
            raise refuse(read, f"the host reads an element here, between two kernels; {REMEDY}")
        stages = stages_of(grids)
        order = order_work_tiles(stages)
        reuse_temporaries(function, stages, order)
        emit(function.sym_name.data, grids, stages, order)
        remove_dead_code(function)
