"""Route through shared memory every value that has to pass from one thread to another.

Reductions and scans exchange only a partial result for each warp (see `stage_folds`). A slice of one position
along an axis is first selected within each warp, so that little of the tile moves. A gather within a tile
reads a shared copy of it, and a histogram is counted by shared atomics.

The new buffers are `managed`, which means that later passes give them their addresses and their barriers.
"""

from dataclasses import dataclass

from xdsl.ir import Operation

from ...dialects import host, tile, warp
from ...dialects.builder import Builder
from ...dialects.tile.moves import butterfly_masks, is_padding, picked_axis
from ...hardware.layout import Layout, replicated
from ..analysis.flow import is_tile, ops_of, users
from ..rewriting import LaunchPass, replace, replace_later_uses
from .exchanges import (
    in_segments,
    in_shared,
    iota,
    pick,
    reshape,
    scratch,
    slice_in,
    through_shared,
    with_extents,
)
from .stage_folds import stage_reduction, stage_reduction_with, stage_scan


def _transposes(op: tile.RelayoutOp) -> bool:
    """Whether neighbouring lanes lie along one axis before it, and along another after it."""
    return len({tile.layout_of(x).lane[0].axis for x in (op.source, op.result)}) > 1


def _with_odd_pitches(type: tile.RegType) -> tile.SharedType:
    """A shared tile with room for this one, in which steps along any axis change the bank."""
    first, *others = type.shape
    return tile.SharedType([first, *(extent | 1 for extent in others)], type.element)


def _rearrange(op: Operation) -> None:
    builder, (result,) = Builder.before(op), op.results
    source, type = op.operands[0], tile.RegType.of(result)
    if isinstance(op, tile.ConcatOp):
        shared = scratch(builder, result, minor=None)
        for part, origin in zip(op.parts, op.origins()):
            builder.insert(tile.WriteOp(part, shared, builder.indices(origin)))
    elif isinstance(op, tile.RelayoutOp) and isinstance(source.owner, tile.LoadOp) and _transposes(op):
        shared = builder.value(tile.AllocOp("exchange", _with_odd_pitches(type), managed=True), "exchange")
        builder.insert(tile.WriteOp(source, shared, builder.indices([0] * type.rank)))
    else:
        shared = in_shared(builder, source, minor=1 if isinstance(op, tile.RelayoutOp) else None)
    if isinstance(op, tile.ReshapeOp):
        shared = builder.value(tile.ReshapeOp(shared, tile.SharedType(type.shape, type.element)))
    at = op.at.data if isinstance(op, tile.SliceOp) else [0] * type.rank
    replace(op, builder.value(tile.ReadOp(shared, builder.indices(at), type)))


def _narrowed(op: tile.SliceOp) -> tile.SliceOp:
    """Rewrite a slice so that each warp first selects what it can, and less of the source has to move."""
    builder, value, at = Builder.before(op), op.source, list(op.at.data)
    type = tile.RegType.of(op.result)
    for axis in (axis for axis, extent in enumerate(type.shape) if extent == 1):
        shape, layout = tile.shape_of(value.type), tile.layout_of(value)
        if shape[axis] == 1:
            continue
        if not (length := layout.warp_stride(axis)):
            value, at[axis] = pick(builder, value, axis, at[axis]), 0
            continue
        if (top := layout.along(axis)[-1]) in layout.reg:
            start, at[axis] = at[axis] // top.stride * top.stride, at[axis] % top.stride
            shape = with_extents(shape, axis, min(top.stride, shape[axis] - start))
            kept = Layout([digit for digit in layout.reg if digit != top], layout.lane, layout.warp)
            value = slice_in(builder, value, with_extents([0] * type.rank, axis, start), shape, kept)
        picked = pick(builder, in_segments(builder, value, axis, length), axis + 1, at[axis] % length)
        value = reshape(builder, picked, with_extents(tile.shape_of(picked.type), axis + 1))
        at[axis] //= length
    result = slice_in(builder, value, at, type.shape, tile.layout_of(op.result))
    replace(op, result)
    assert isinstance(result.owner, tile.SliceOp)
    return result.owner


def _needs_shared(op: Operation) -> bool:
    if not (isinstance(op, tile.REARRANGEMENTS) and is_tile(op.operands[0])):
        return False
    return not (tile.register_sources(op) or is_padding(op) or picked_axis(op) is not None)


def _share_old_values(op: tile.AtomicAccess) -> None:
    """Broadcast an atomic's result to all threads that hold the element, since only the first ran it."""
    builder, old = Builder.after(op), op.results[0]
    readers = set(users(old))
    if is_tile(old):
        layout = tile.layout_of(old)
        if all(digit.axis is not None for digit in (*layout.lane, *layout.warp)):
            return
        (shared,) = through_shared(builder, [old], layout)
    else:
        layout = replicated((1,), warp.role_of(op).warps.data)
        single = builder.value(tile.SplatOp(old, tile.RegType((1,), old.type, layout)))
        shared = builder.value(tile.ExtractOp(through_shared(builder, [single], layout)[0], old.type))
    replace_later_uses(old, shared, set(users(old)) - readers)


def _take(op: tile.TakeOp | tile.ButterflyOp) -> None:
    builder, axis = Builder.before(op), op.axis.data
    if isinstance(op, tile.TakeOp):
        indices = op.indices
    else:
        indices = builder.apply("xor", iota(builder, tile.RegType.of(op.result), axis), op.mask.data)
    replace(op, builder.value(tile.TakeOp(in_shared(builder, op.source, minor=None), indices, axis)))


def _count(op: tile.HistogramOp) -> None:
    builder = Builder.before(op)
    counts = in_shared(builder, builder.constant(0, op.result.type))
    builder.insert(tile.CountOp(op.values, counts))
    replace(op, builder.value(tile.ReadOp(counts, builder.indices([0]), op.result.type)))


@dataclass(frozen=True)
class StageExchanges(LaunchPass):
    """Expand the ops that move elements between warps, or between lanes irregularly, into shared accesses."""

    name = "tile-stage-exchanges"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for op in ops_of(launch):
            match op:
                case tile.ReduceOp():
                    stage_reduction(op)
                case tile.ReduceWithOp():
                    stage_reduction_with(op)
                case tile.ScanOp() | tile.ScanWithOp():
                    stage_scan(op)
                case tile.HistogramOp():
                    _count(op)
                case tile.TakeOp() if is_tile(op.source):
                    _take(op)
                case tile.ButterflyOp() if butterfly_masks(op) is None:
                    _take(op)
                case tile.AtomicAccess() if any(x.first_use for x in op.results) and not launch.shared:
                    role = warp.role_of(op)
                    if not (isinstance(role, warp.RoleOp) and role.single):
                        _share_old_values(op)
        for op in filter(_needs_shared, ops_of(launch)):
            rest = _narrowed(op) if isinstance(op, tile.SliceOp) else op
            if _needs_shared(rest):
                _rearrange(rest)
