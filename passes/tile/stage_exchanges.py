"""Send through shared memory whatever has to pass from one thread to another.

A reduction folds its register and lane digits in place, and exchanges only one partial result per warp.
The buffers are `managed`: they get their addresses and their barriers later.
"""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...hardware.layout import Digit, Layout, blocked, replicated
from ...hardware.shared_layout import PANEL_WIDTHS, widest_panels
from ..analysis.flow import is_tile, users
from ..rewriting import LaunchPass, replace, replace_later_uses, retype
from .assign_layouts import with_layout


def _scratch(builder: Builder, like: SSAValue, swizzled: bool = True) -> SSAValue:
    type = tile.RegType.of(like)
    panels = widest_panels(type.shape, tile.format_of(type).bytes, 1) if swizzled and type.rank == 2 else None
    shared = tile.SharedType(
        type.shape, type.element, panels if panels and panels.width == PANEL_WIDTHS[0] else None
    )
    return builder.value(tile.AllocOp("exchange", shared, managed=True), "exchange")


def _through_shared(builder: Builder, value: SSAValue, layout: Layout) -> SSAValue:
    shared, origin = _scratch(builder, value), builder.indices([0] * tile.RegType.of(value).rank)
    builder.insert(tile.WriteOp(value, shared, origin))
    return builder.value(tile.ReadOp(shared, origin, with_layout(value, layout)))


def _rearrange(op: Operation) -> None:
    builder, (result,) = Builder.before(op), op.results
    source, type = op.operands[0], tile.RegType.of(result)
    if isinstance(op, tile.ConcatOp):
        shared = _scratch(builder, result, swizzled=False)
        for part, origin in zip(op.parts, op.origins()):
            builder.insert(tile.WriteOp(part, shared, builder.indices(origin)))
    else:
        shared = _scratch(builder, source, swizzled=isinstance(op, tile.RelayoutOp))
        builder.insert(tile.WriteOp(source, shared, builder.indices([0] * tile.RegType.of(source).rank)))
    if isinstance(op, tile.ReshapeOp):
        shared = builder.value(tile.ReshapeOp(shared, tile.SharedType(type.shape, type.element)))
    at = op.at.data if isinstance(op, tile.SliceOp) else [0] * type.rank
    replace(op, builder.value(tile.ReadOp(shared, builder.indices(at), type)))


def fold(builder: Builder, function: str, source: SSAValue, axis: int, keep: Digit | None = None) -> SSAValue:
    """A reduction with its layout: of the whole axis, or of all but one digit."""
    op = builder.insert(tile.ReduceOp(function, source, axis, *((keep.extent, keep.stride) if keep else ())))
    return retype(op.result, with_layout(op.result, tile.layout_of(source).reduced(axis, keep)))


def _reduce_across_warps(op: tile.ReduceOp) -> None:
    axis, function, source = op.axis.data, op.function.data, op.source
    layout, shape = tile.layout_of(source), tile.shape_of(source.type)
    kept = Digit(number_or(op.groups, 1), axis, number_or(op.every, 1))
    if op.groups and kept not in layout.along(axis):
        raise refuse(op, f"`groups` must name a digit of the layout <{layout}>; leave them to the compiler")
    digits = [digit for digit in layout.warp if digit.axis == axis and digit != kept]
    if not digits:
        return
    if op.groups:
        raise refuse(
            op, "a reduction in `groups` cannot fold across warps too; leave the groups to the compiler"
        )
    builder = Builder.before(op)
    if len(digits) > 1:
        source = _through_shared(builder, source, blocked(shape, layout.warps, axis, 1))
        digits = [digit for digit in tile.layout_of(source).warp if digit.axis == axis]
    partial = fold(builder, function, source, axis, digits[0] if digits else None)
    final = tile.layout_of(op.result)
    every = Digit(tile.shape_of(partial.type)[axis], axis, 1)
    gathered = _through_shared(builder, partial, Layout([every, *final.reg], final.lane, final.warp))
    replace(op, fold(builder, function, gathered, axis))


def _share_old_values(op: tile.AtomicOp) -> None:
    """Of the threads that hold an element only the first has acted, and the others need what it found."""
    builder, old = Builder.after(op), op.result
    readers = set(users(old))
    if is_tile(old):
        layout = tile.layout_of(old)
        if all(digit.axis is not None for digit in (*layout.lane, *layout.warp)):
            return
        shared = _through_shared(builder, old, layout)
    else:
        layout = replicated((1,), warp.role_of(op).warps.data)
        single = builder.value(tile.SplatOp(old, tile.RegType((1,), old.type, layout)))
        shared = builder.value(tile.ExtractOp(_through_shared(builder, single, layout), old.type))
    replace_later_uses(old, shared, set(users(old)) - readers)


@dataclass(frozen=True)
class StageExchanges(LaunchPass):
    """Expand layout conversions, and reductions across warps, into writes and reads of shared memory."""

    name = "tile-stage-exchanges"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for op in list(launch.walk()):
            if isinstance(op, tile.ReduceOp):
                _reduce_across_warps(op)
            elif isinstance(op, tile.AtomicOp) and op.result.first_use and not launch.shared:
                role = warp.role_of(op)
                if not (isinstance(role, warp.RoleOp) and role.single):
                    _share_old_values(op)
            elif (
                isinstance(op, tile.REARRANGEMENTS)
                and is_tile(op.operands[0])
                and not tile.register_sources(op)
            ):
                _rearrange(op)
