"""Reduce a running sum across threads once, after its loop, instead of in every iteration.

    for ... { total = total * factor + sum(x) }

Each thread keeps a partial sum of its own elements, and the partial sums are added when the loop ends. This
is legal because the update is linear, so the factor can be applied to each partial sum separately.
`exact` forbids that for floats, since an infinite factor would make NaN of a part that is zero. Narrow floats
are left alone, because a reduction adds them in f32.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import is_exact
from ...dialects.schedule import LaunchSchedule
from ..analysis.flow import definer, is_tile, result_of, terminator
from ..rewriting import LaunchPass, all_of, remove_dead_code, replace_later_uses, retype
from .combiners import fold

OpT = TypeVar("OpT", tile.ElementwiseOp, tile.ReduceOp)


class _RunningSum(NamedTuple):
    """The ops of the update `total * factor + sum(x)`. The scaling is optional."""

    update: tile.ElementwiseOp
    reduction: tile.ReduceOp
    scaling: tile.ElementwiseOp | None


def _single_use_op(value: SSAValue, kind: type[OpT], function: str) -> OpT | None:
    """The op of this kind that computes `value` with `function`, if the value has exactly one use."""
    op = result_of(value, kind)
    return op if op and op.function.data == function and value.has_one_use() else None


def _running_sum(loop: scf.ForOp, position: int) -> _RunningSum | None:
    """Match a loop-carried value that starts at zero, and that only its own update reads."""
    total, end = loop.body.block.args[1 + position], terminator(loop.body.block)
    update = _single_use_op(end.operands[position], tile.ElementwiseOp, "add")
    if not (update and total.has_one_use() and constant_of(loop.iter_args[position]) == 0):
        return None
    old, term = sorted(update.operands, key=lambda x: isinstance(x.owner, tile.ReduceOp))
    reduction, scaling = (
        _single_use_op(term, tile.ReduceOp, "add"),
        _single_use_op(old, tile.ElementwiseOp, "mul"),
    )
    if reduction and not reduction.groups and (old is total or (scaling and total in scaling.operands)):
        return _RunningSum(update, reduction, scaling)
    return None


def _defer(loop: scf.ForOp, position: int) -> bool:
    if (found := _running_sum(loop, position)) is None:
        return False
    update, reduction, scaling = found
    dtype = tile.dtype_of(update.result.type)
    if dtype.is_float and (dtype.bytes < 4 or (scaling and is_exact(loop))):
        return False
    total, end = loop.body.block.args[1 + position], terminator(loop.body.block)
    axis, layout = reduction.axis.data, tile.layout_of(reduction.source)
    digits = [digit for digit in (*layout.lane, *layout.warp) if digit.axis == axis]
    if len(digits) != 1:
        return False

    builder = Builder.before(update)
    parts = fold(builder, "add", reduction.source, axis, digits[0])
    type = tile.RegType.of(parts)
    running: SSAValue = retype(total, type)
    if scaling:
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
class DeferReductions(LaunchPass):
    """Carry each thread's partial sum through the loop, and add the partial sums afterwards."""

    name = "tile-defer-sums"

    def rewrite(self, launch: host.LaunchOp) -> None:
        loops = all_of(scf.ForOp, launch) if LaunchSchedule.managed.is_set(launch) else []
        if any([_defer(loop, position) for loop in loops for position in range(len(loop.results))]):
            remove_dead_code(launch)
