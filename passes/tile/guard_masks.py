"""Apply a mask only in the iterations where it hides something.

    %clear = start <= counter and counter < stop
    %masked = scf.if %clear { yield %x } else { the mask's arithmetic; yield select(mask, %x, fill) }

`async-split-loops` later cuts the loop at `start` and `stop`, and the branch goes away. It comes after
software pipelining, so that the pipeline runs on from one part into the next.
"""

from dataclasses import dataclass
from functools import reduce

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, i1
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import INDEX, Builder
from ...dialects.levels import is_exact
from ..analysis.flow import is_tile
from ..analysis.masks import Mask, masks_in, span_where
from ..analysis.products import tensor_products
from ..rewriting import all_of, clone, cone, remove_dead_code, replace


def _guard(loop: scf.ForOp, mask: Mask) -> None:
    span, counter, builder = (
        span_where(mask, loop, everywhere=True),
        loop.body.block.args[0],
        Builder.before(mask.op),
    )
    tests = [
        builder.apply(test, counter, limit) for test, limit in zip(("ge", "lt"), span) if limit is not None
    ]
    clear = reduce(lambda a, b: builder.apply("and", a, b), tests, builder.constant(1, i1))

    def masked(builder: Builder) -> list[SSAValue]:
        copies: dict[SSAValue, SSAValue] = {}
        clone([*cone(mask.op.operands[:1], lambda op: is_tile(op.results[0])), mask.op], builder, copies)
        return [copies[mask.op.result]]

    replace(mask.op, *builder.branch(clear, lambda _: [mask.op.operands[mask.side]], masked))


@dataclass(frozen=True)
class GuardMasks(ModulePass):
    """In loops of products, put each mask made of linear conditions under a test on the loop's counter."""

    name = "tile-guard-masks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in [] if is_exact(op) else all_of(tile.GridOp, op):
            loops = [
                loop for loop in all_of(scf.ForOp, grid) if loop.lb.type == INDEX and tensor_products(loop)
            ]
            masks = [(loop, mask) for loop in loops for mask in masks_in(loop) if None not in mask.conditions]
            for loop, mask in masks:
                _guard(loop, mask)
            if masks:
                remove_dead_code(grid)
