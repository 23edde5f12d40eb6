"""Divide reductions and scans into steps that each stay within a warp, with exchanges between them.

A reduction first combines the elements within each thread and each warp, and then exchanges only one partial
result for each warp. A scan works likewise: each warp scans its own segments, and then adds the totals of the
segments before them.
"""

from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...hardware.layout import Digit, Layout, blocked
from ..rewriting import replace
from .combiners import Associative, Combiner, Tiles, combiner_of, fold
from .exchanges import in_segments, iota, padded, pick, reshape, slice_in, through_shared, with_extents

# Each segment of a scan combines the totals of all the segments. With more than this many totals for each of
# its elements, it is less work to change the tile's layout first.
_TOTALS_PER_ELEMENT = 8
_PARTIALS_PER_THREAD = 4  # With more, it is less work to divide them among lanes and shuffle.
_WORTH_AN_EXCHANGE = 32  # The shared loads of each thread that another barrier has to save.


def stage_reduction(op: tile.ReduceOp) -> None:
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
        (source,) = through_shared(builder, [source], blocked(shape, layout.warps, axis, 1))
        digits = [digit for digit in tile.layout_of(source).warp if digit.axis == axis]
    partial = fold(builder, function, source, axis, digits[0] if digits else None)
    final, every = tile.layout_of(op.result), Digit(tile.shape_of(partial.type)[axis], axis, 1)
    minor = next((digit.axis for digit in final.lane if digit.axis is not None), len(shape) - 1)
    # If threads would repeat much of one another's work, they divide the results and then exchange those.
    divided = blocked(tile.shape_of(op.result.type), final.warps, minor, 1)
    saved = (final.elements - divided.elements) * every.extent - final.elements
    own = divided if saved >= _WORTH_AN_EXCHANGE else final
    gathered = through_shared(builder, [partial], Layout([every, *own.reg], own.lane, own.warp), minor)
    total = fold(builder, function, gathered[0], axis)
    replace(op, total if own is final else through_shared(builder, [total], final)[0])


def _without_padding(builder: Builder, combiner: Combiner, tiles: Tiles, axis: int) -> tuple[Combiner, Tiles]:
    """Grow tiles to what their layout covers. The elements that this adds along `axis` count for nothing."""
    extent, grown = tile.shape_of(tiles[0].type)[axis], [padded(builder, x) for x in tiles]
    type = tile.RegType.of(grown[0])
    if type.shape[axis] == extent:
        return combiner, grown
    return combiner.masked(builder, grown, builder.apply("lt", iota(builder, type, axis), extent))


def _reduce_part(
    builder: Builder, combiner: Combiner, tiles: Tiles, axis: int, length: int, part: int
) -> Tiles:
    """Split an axis into segments of `length`, and reduce across them (`part` 0) or within each (1)."""
    segments = [in_segments(builder, x, axis, length) for x in tiles]
    reduced = combiner.reduce(builder, segments, axis + part)
    return [reshape(builder, x, with_extents(tile.shape_of(x.type), axis + part)) for x in reduced]


def _in_each_warp(layout: Layout, axis: int) -> Layout:
    """A layout like this one, in which every warp holds the whole of an axis."""
    count, rest = layout.covers(axis), layout.reduced(axis)
    own, lanes = count, rest.lane_bits()
    for number, bit in enumerate(lanes):
        if bit.axis is None and own > _PARTIALS_PER_THREAD and own % 2 == 0:
            own //= 2
            lanes[number] = Digit(2, axis, own)
    return Layout([Digit(own, axis, 1), *rest.reg], lanes, rest.warp)


def stage_reduction_with(op: tile.ReduceWithOp) -> None:
    """Without commutativity, only neighbouring parts of the axis can be combined."""
    builder, axis, layout = Builder.before(op), op.axis.data, tile.layout_of(op.sources[0])
    wanted, whole = (
        tile.RegType.of(op.results[0]),
        layout.covers(axis) == tile.shape_of(op.sources[0].type)[axis],
    )
    if whole and not (layout.warp_stride(axis) or op.commutative) and wanted.layout == layout.reduced(axis):
        return
    combiner, tiles = _without_padding(builder, combiner_of(op), op.sources, axis)
    for digit in reversed(layout.along(axis)[1:]) if op.commutative else ():
        if digit not in layout.reg:
            break
        tiles = _reduce_part(builder, combiner, tiles, axis, digit.stride, 0)
    if length := layout.warp_stride(axis):
        partials = _reduce_part(builder, combiner, tiles, axis, length, 1)
        tiles = through_shared(builder, partials, _in_each_warp(tile.layout_of(partials[0]), axis))
    totals, final = combiner.reduce(builder, tiles, axis)[: len(op.results)], tile.layout_of(op.results[0])
    replace(op, *(slice_in(builder, x, [0] * wanted.rank, wanted.shape, final) for x in totals))


def _after_earlier_segments(
    builder: Builder, combiner: Combiner, running: Tiles, axis: int, reverse: bool
) -> Tiles:
    """Combine the scan of each segment along `axis` with the totals of all the earlier segments.

    The lanes that share a segment divide those totals among them, along the next axis.
    """
    segments, inner = tile.RegType.of(running[0]), axis + 1
    totals = [pick(builder, x, inner, 0 if reverse else segments.shape[inner] - 1) for x in running]
    shape, own = tile.shape_of(totals[0].type), tile.layout_of(totals[0])
    count, lanes, covered = shape[axis], [], 1
    for bit in tile.layout_of(running[0]).lane_bits():
        spare = bit.axis == inner and covered < count
        lanes.append(Digit(2, inner, covered) if spare else Digit(2) if bit.axis == inner else bit)
        covered *= 2 if spare else 1
    pairs = Layout([Digit(-(-count // covered), inner, covered), *own.reg], lanes, own.warp)
    rows = [reshape(builder, x, (*shape[:axis], 1, count, *shape[inner + 1 :])) for x in totals]
    rows = through_shared(
        builder, rows, pairs.renumbered([None if i == axis else i for i in range(len(shape))])
    )
    square = tile.RegType(with_extents(shape, inner, count), segments.element, pairs)
    earlier = builder.apply("gt" if reverse else "lt", *(iota(builder, square, i) for i in (inner, axis)))
    terms = [_broadcast(builder, x, square) for x in rows]
    if isinstance(combiner, Associative) and pairs.covers(inner) > count:
        terms, earlier = [padded(builder, x) for x in terms], padded(builder, earlier)
    masked, terms = combiner.masked(builder, terms, earlier)
    before = [_broadcast(builder, x, segments) for x in masked.reduce(builder, terms, inner, reverse)]
    return masked.apply(builder, before, running)[: len(running)]


def _broadcast(builder: Builder, value: SSAValue, like: tile.RegType) -> SSAValue:
    return builder.value(tile.BroadcastOp(value, tile.with_element(like, tile.element_of(value.type))))


def stage_scan(op: tile.ScanOp | tile.ScanWithOp) -> None:
    builder, axis, combiner, tiles = Builder.before(op), op.axis.data, combiner_of(op), op.sources
    shape, layout, wanted = (
        tile.shape_of(tiles[0].type),
        tile.layout_of(tiles[0]),
        tile.layout_of(op.results[0]),
    )
    reverse = isinstance(op, tile.ScanWithOp) and op.reverse is not None
    length = layout.warp_stride(axis)
    if not length and layout == wanted and not (reverse and layout.covers(axis) > shape[axis]):
        return
    if length and layout.covers(axis) // length > _TOTALS_PER_ELEMENT * length:
        layout = blocked(shape, layout.warps, axis, 1).warps_outermost(axis)
        tiles, length = through_shared(builder, tiles, layout), layout.warp_stride(axis)
    if reverse:  # The padding would come first.
        combiner, tiles = _without_padding(builder, combiner, tiles, axis)
    if length:
        dtype = tile.dtype_of(tiles[0].type)
        if isinstance(op, tile.ScanOp) and dtype.is_float and dtype.bytes < 4:
            tiles = [builder.convert(tiles[0], f32)]
        running = combiner.scan(
            builder, [in_segments(builder, x, axis, length) for x in tiles], axis + 1, reverse
        )
        whole = _after_earlier_segments(builder, combiner, running, axis, reverse)
        tiles = [reshape(builder, x, [layout.covers(i) for i in range(len(shape))]) for x in whole]
    else:
        tiles = combiner.scan(builder, tiles, axis, reverse)
    results = [
        builder.convert(slice_in(builder, x, [0] * len(shape), shape, layout), tile.element_of(old.type))
        for x, old in zip(tiles, op.results)
    ]
    replace(op, *(results if wanted == layout else through_shared(builder, results, wanted)))
