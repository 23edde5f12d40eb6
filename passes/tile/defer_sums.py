"""Let a running sum cross threads once, after its loop, instead of in every iteration.

    for ... { total = total * factor + sum(x) }

Each thread keeps the sum of its own elements. That is linear, so the factor applies to each part alike, and
the parts are added when the loop is over.
"""

from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder, constant_of
from ..analysis.flow import definer, is_tile, terminator
from ..marks import MANAGED
from ..rewriting import LaunchPass, all_of, remove_dead_code, replace_later_uses, result_of, retype
from .stage_exchanges import fold


def _defer(loop: scf.ForOp, position: int) -> bool:
    total, end = loop.body.block.args[1 + position], terminator(loop.body.block)
    update = result_of(end.operands[position], tile.ElementwiseOp)
    if not (update and update.function.data == "add" and update.result.has_one_use() and total.has_one_use()):
        return False
    old, term = sorted(update.operands, key=lambda x: isinstance(x.owner, tile.ReduceOp))
    reduction, scaling = result_of(term, tile.ReduceOp), result_of(old, tile.ElementwiseOp)
    scaled = scaling and scaling.function.data == "mul" and total in scaling.operands and old.has_one_use()
    summed = reduction and reduction.function.data == "add" and not reduction.groups and term.has_one_use()
    if not (reduction and summed and (scaled or old is total) and constant_of(loop.iter_args[position]) == 0):
        return False
    axis, layout = reduction.axis.data, tile.layout_of(reduction.source)
    digits = [digit for digit in (*layout.lane, *layout.warp) if digit.axis == axis]
    if len(digits) != 1:
        return False

    builder = Builder.before(update)
    parts = fold(builder, "add", reduction.source, axis, digits[0])
    type = tile.RegType.of(parts)
    running: SSAValue = retype(total, type)
    if scaling and scaled:
        factor = next(x for x in scaling.operands if x is not running)
        running = builder.mul(
            running, builder.value(tile.BroadcastOp(factor, type)) if is_tile(factor) else factor
        )
    end.operands[position] = builder.add(running, parts)
    loop.operands[3 + position] = Builder.before(loop).constant(0, type)
    result = retype(loop.results[position], type)
    whole = fold(Builder.after(loop), "add", result, axis)
    replace_later_uses(result, whole, [definer(whole)])
    return True


@dataclass(frozen=True)
class DeferSums(LaunchPass):
    """Carry each thread's part of a running sum through its loop, and add the parts up afterwards."""

    name = "tile-defer-sums"

    def rewrite(self, launch: host.LaunchOp) -> None:
        loops = all_of(scf.ForOp, launch) if MANAGED in launch.attributes else []
        if any([_defer(loop, position) for loop in loops for position in range(len(loop.results))]):
            remove_dead_code(launch)
