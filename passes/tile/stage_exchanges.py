"""Route through shared memory every value that has to pass from one thread to another.

A reduction first combines the elements within each thread and each warp, and then exchanges only one partial
result for each warp. A scan works likewise: each warp scans its own segments, and then adds the totals of the
segments before them. A slice of one position along an axis is first selected within each warp, so that little
of the tile moves.

The new buffers are `managed`, which means that later passes give them their addresses and their barriers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...dialects.tile.functions import identity
from ...dialects.tile.moves import is_padding, picked_axis
from ...hardware.layout import Digit, Layout, blocked, replicated
from ...hardware.shared_layout import SWIZZLE_WIDTHS, widest_swizzle_atom
from ..analysis.flow import is_tile, users
from ..rewriting import LaunchPass, replace, replace_later_uses, retype
from .assign_layouts import with_layout

# Each segment of a scan combines the totals of all the segments. With more than this many totals for each of
# its elements, it is less work to change the tile's layout first.
_TOTALS_PER_ELEMENT = 8


def _scratch(builder: Builder, like: SSAValue, swizzled: bool = True) -> SSAValue:
    type = tile.RegType.of(like)
    swizzle_atom = (
        widest_swizzle_atom(type.shape, tile.dtype_of(type).bytes, 1) if swizzled and type.rank == 2 else None
    )
    shared = tile.SharedType(
        type.shape,
        type.element,
        swizzle_atom if swizzle_atom and swizzle_atom.width == SWIZZLE_WIDTHS[0] else None,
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
    """Reduce along an axis, except for the layout digit `keep` if given, and set the result's layout."""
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
            op, "a reduction in `groups` cannot also reduce across warps; leave the groups to the compiler"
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


def _with(shape: Sequence[int], axis: int, *extents: int) -> tuple[int, ...]:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _slice(
    builder: Builder, value: SSAValue, at: Sequence[int], shape: Sequence[int], layout: Layout
) -> SSAValue:
    part = builder.value(tile.SliceOp(value, at, shape))
    return retype(part, with_layout(part, layout))


def _pick(builder: Builder, value: SSAValue, axis: int, position: int) -> SSAValue:
    """Select one position along an axis that lies within each warp."""
    shape, layout = tile.shape_of(value.type), tile.layout_of(value).reduced(axis)
    return _slice(builder, value, _with([0] * len(shape), axis, position), _with(shape, axis, 1), layout)


def _reshape(builder: Builder, value: SSAValue, shape: Sequence[int]) -> SSAValue:
    type = tile.RegType.of(value)
    layout = tile.layout_of(value).reshaped(type.shape, shape)
    assert layout is not None
    return builder.value(tile.ReshapeOp(value, tile.RegType(shape, type.element, layout)))


def _in_segments(builder: Builder, value: SSAValue, axis: int, length: int) -> SSAValue:
    """Pad a tile to what its layout covers, and split an axis into segments and positions within them."""
    layout, element = tile.layout_of(value), tile.element_of(value.type)
    for padded, extent in enumerate(tile.shape_of(value.type)):
        if missing := layout.covers(padded) - extent:
            rest = tile.RegType(_with(tile.shape_of(value.type), padded, missing), element, layout)
            value = builder.value(tile.ConcatOp([value, builder.constant(0, rest)], padded))
            value = retype(value, with_layout(value, layout))
    shape = tile.shape_of(value.type)
    return _reshape(builder, value, _with(shape, axis, shape[axis] // length, length))


def _totals_before(
    builder: Builder, function: str, totals: SSAValue, axis: int, segments: Layout
) -> SSAValue:
    """For each segment along `axis`, combine the totals of all the earlier segments.

    The lanes that share a segment divide those totals among them, along the next axis.
    """
    type, inner = tile.RegType.of(totals), axis + 1
    count, dtype = type.shape[axis], tile.dtype_of(type)
    lanes, covered = [], 1
    for bit in segments.lane_bits():
        spare = bit.axis == inner and covered < count
        lanes.append(Digit(2, inner, covered) if spare else Digit(2) if bit.axis == inner else bit)
        covered *= 2 if spare else 1
    own = tile.layout_of(totals)
    pairs = Layout([Digit(-(-count // covered), inner, covered), *own.reg], lanes, own.warp)
    row = _reshape(builder, totals, (*type.shape[:axis], 1, count, *type.shape[inner + 1 :]))
    gathered = _through_shared(
        builder, row, pairs.renumbered([None if i == axis else i for i in range(type.rank)])
    )
    square = tile.RegType(_with(type.shape, inner, count), type.element, pairs)
    other, mine = (builder.value(tile.IotaOp(square.shape, i)) for i in (inner, axis))
    earlier = builder.apply("lt", *(retype(x, with_layout(x, pairs)) for x in (other, mine)))
    neutral = builder.constant(identity(function, dtype.kind, dtype.bytes), type.element)
    terms = builder.apply("select", earlier, builder.value(tile.BroadcastOp(gathered, square)), neutral)
    return fold(builder, function, terms, inner)


def _scan_across_warps(op: tile.ScanOp) -> None:
    builder, axis, function, source = Builder.before(op), op.axis.data, op.function.data, op.source
    type, layout, wanted = tile.RegType.of(source), tile.layout_of(source), tile.layout_of(op.result)
    if not (length := layout.warp_stride(axis)) and layout == wanted:
        return
    if length and layout.covers(axis) // length > _TOTALS_PER_ELEMENT * length:
        layout = blocked(type.shape, layout.warps, axis, 1).warps_outermost(axis)
        source, length = _through_shared(builder, source, layout), layout.warp_stride(axis)
    if length:
        dtype = tile.dtype_of(type)
        wide = builder.convert(source, f32) if dtype.is_float and dtype.bytes < 4 else source
        segments = _in_segments(builder, wide, axis, length)
        running = builder.value(tile.ScanOp(function, segments, axis + 1))
        totals = _pick(builder, running, axis + 1, length - 1)
        before = _totals_before(builder, function, totals, axis, tile.layout_of(segments))
        whole = builder.apply(function, builder.value(tile.BroadcastOp(before, running.type)), running)
        padded = _reshape(builder, whole, [layout.covers(i) for i in range(type.rank)])
        result = builder.convert(_slice(builder, padded, [0] * type.rank, type.shape, layout), type.element)
    else:
        result = builder.value(tile.ScanOp(function, source, axis))
    replace(op, result if wanted == layout else _through_shared(builder, result, wanted))


def _narrowed(op: tile.SliceOp) -> tile.SliceOp:
    """Rewrite a slice so that each warp first selects what it can, and less of the source has to move."""
    builder, value, at = Builder.before(op), op.source, list(op.at.data)
    type = tile.RegType.of(op.result)
    for axis in (axis for axis, extent in enumerate(type.shape) if extent == 1):
        shape, layout = tile.shape_of(value.type), tile.layout_of(value)
        if shape[axis] == 1:
            continue
        if not (length := layout.warp_stride(axis)):
            value, at[axis] = _pick(builder, value, axis, at[axis]), 0
            continue
        if (top := layout.along(axis)[-1]) in layout.reg:
            start, at[axis] = at[axis] // top.stride * top.stride, at[axis] % top.stride
            shape = _with(shape, axis, min(top.stride, shape[axis] - start))
            kept = Layout([digit for digit in layout.reg if digit != top], layout.lane, layout.warp)
            value = _slice(builder, value, _with([0] * type.rank, axis, start), shape, kept)
        picked = _pick(builder, _in_segments(builder, value, axis, length), axis + 1, at[axis] % length)
        value = _reshape(builder, picked, _with(tile.shape_of(picked.type), axis + 1))
        at[axis] //= length
    result = _slice(builder, value, at, type.shape, tile.layout_of(op.result))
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
        shared = _through_shared(builder, old, layout)
    else:
        layout = replicated((1,), warp.role_of(op).warps.data)
        single = builder.value(tile.SplatOp(old, tile.RegType((1,), old.type, layout)))
        shared = builder.value(tile.ExtractOp(_through_shared(builder, single, layout), old.type))
    replace_later_uses(old, shared, set(users(old)) - readers)


@dataclass(frozen=True)
class StageExchanges(LaunchPass):
    """Expand layout conversions, and reductions and scans across warps, into shared memory accesses."""

    name = "tile-stage-exchanges"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for op in list(launch.walk()):
            if isinstance(op, tile.ReduceOp):
                _reduce_across_warps(op)
            elif (
                isinstance(op, tile.AtomicAccess)
                and any(x.first_use for x in op.results)
                and not launch.shared
            ):
                role = warp.role_of(op)
                if not (isinstance(role, warp.RoleOp) and role.single):
                    _share_old_values(op)
            elif isinstance(op, tile.ScanOp):
                _scan_across_warps(op)
            elif _needs_shared(op):
                rest = _narrowed(op) if isinstance(op, tile.SliceOp) else op
                if _needs_shared(rest):
                    _rearrange(rest)
