"""Give each kernel a fast variant for the arrays that it is likely to meet, beside one for any strides.

    scf.if (host.fits %a unit 1 align 16, and so on for each view) { the kernel, on assumed views }
    else { the kernel as it was }

Later passes read only certain facts, so the first gets TMA and wide accesses, and the second plain loads.
"""

from dataclasses import dataclass
from functools import reduce

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, i1
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, tile
from ...dialects.builder import Builder
from ..analysis.facts import Facts, facts, run_axis
from ..analysis.flow import is_inside, is_tile
from ..rewriting import all_of, move

GENERAL = "_strided"  # Ends the name of the variant that assumes nothing.


def _hopes(grid: tile.GridOp) -> dict[SSAValue, Facts]:
    """The plan's views that are likely to be better than is certain, where that would speed up an access."""
    views: dict[SSAValue, None] = {}
    for op in grid.body.walk():
        if (isinstance(op, tile.WindowOp) and is_tile(op.tile)) or (
            isinstance(op, tile.GatherOp | tile.ScatterOp) and run_axis(op) is not None
        ):
            view = op.view
            while is_inside(view, grid) and isinstance(view.owner, tile.ViewOp):
                view = view.owner.base
            if not is_inside(view, grid):
                views[view] = None
    likely = {view: facts(view, likely=True) for view in views}
    return {view: hope for view, hope in likely.items() if hope.unit is not None and hope != facts(view)}


def fork(grid: tile.GridOp) -> tuple[Builder, dict[SSAValue, SSAValue]]:
    """Keep a kernel for unlikely arrays only. Gives the place for what else runs, and the views there."""
    builder, hopes = Builder.before(grid), _hopes(grid)
    tests = [builder.value(host.FitsOp(view, *hope)) for view, hope in hopes.items()]
    fits = reduce(lambda a, b: builder.apply("and", a, b), tests) if tests else builder.constant(1, i1)
    choice = builder.insert(scf.IfOp(fits, [], [scf.YieldOp()], [scf.YieldOp()]))
    fast, general = (builder.at_start(region.block) for region in choice.regions)
    assumed = {view: fast.value(tile.AssumeOp(view, *hope), view.name_hint) for view, hope in hopes.items()}
    grid.label = StringAttr(grid.label.data + GENERAL)
    move([grid], general)
    return fast, assumed


def _specialise(grid: tile.GridOp) -> None:
    if not (label := grid.label).data.endswith(GENERAL) and _hopes(grid):
        fast, assumed = fork(grid)
        fast.insert(grid.clone(assumed)).label = label


@dataclass(frozen=True)
class Specialise(ModulePass):
    """Make a variant of each kernel for aligned, dense arrays, and pick between the two in the host plan."""

    name = "tile-specialise"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            _specialise(grid)
