"""Apply a mask only in the loop iterations where it hides something.

    %clear = start <= counter and counter < stop
    %masked = scf.if %clear { yield %x } else { the mask's arithmetic; yield select(mask, %x, fill) }

This is legal because the mask keeps the whole tile between `start` and `stop`. `async-split-loops` later
splits the loop at those two points, which removes the branch. That pass runs after software pipelining, so
the pipeline continues from one part of the loop into the next.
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
from ..analysis.matmuls import tensor_core_matmuls
from ..rewriting import all_of, backward_slice, clone, remove_dead_code, replace


def _guard(loop: scf.ForOp, mask: Mask) -> None:
    span, counter, builder = (
        span_where(mask, loop, everywhere=True),
        loop.body.block.args[0],
        Builder.before(mask.op),
    )
    if span.stop is loop.lb:  # It masks something in every iteration.
        return
    tests = [
        builder.apply(test, counter, limit) for test, limit in zip(("ge", "lt"), span) if limit is not None
    ]
    clear = reduce(lambda a, b: builder.apply("and", a, b), tests, builder.constant(1, i1))

    def masked(builder: Builder) -> list[SSAValue]:
        copies: dict[SSAValue, SSAValue] = {}
        clone(
            [*backward_slice(mask.op.operands[:1], lambda op: is_tile(op.results[0])), mask.op],
            builder,
            copies,
        )
        return [copies[mask.op.result]]

    replace(mask.op, *builder.branch(clear, lambda _: [mask.op.operands[mask.side]], masked))


@dataclass(frozen=True)
class GuardMasks(ModulePass):
    """In loops with matmuls, put each mask of linear conditions under a test of the loop's counter."""

    name = "tile-guard-masks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in [] if is_exact(op) else all_of(tile.GridOp, op):
            loops = [
                loop
                for loop in all_of(scf.ForOp, grid)
                if loop.lb.type == INDEX and tensor_core_matmuls(loop)
            ]
            masks = [(loop, mask) for loop in loops for mask in masks_in(loop) if None not in mask.conditions]
            for loop, mask in masks:
                _guard(loop, mask)
            if masks:
                remove_dead_code(grid)
