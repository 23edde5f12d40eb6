"""Building blocks for rearranging tiles that already have layouts."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ...hardware.layout import Layout
from ...hardware.shared_layout import SWIZZLE_WIDTHS, widest_swizzle_atom
from ..rewriting import retype
from .assign_layouts import with_layout


def scratch(builder: Builder, like: SSAValue, minor: int | None = 1) -> SSAValue:
    """A shared tile like this one. If it can be, it is swizzled along the axis `minor`."""
    type = tile.RegType.of(like)
    can_swizzle, size = type.rank == 2 and minor is not None, tile.dtype_of(type).bytes
    swizzle_atom = widest_swizzle_atom(type.shape, size, minor or 0) if can_swizzle else None
    shared = tile.SharedType(
        type.shape,
        type.element,
        swizzle_atom if swizzle_atom and swizzle_atom.width == SWIZZLE_WIDTHS[0] else None,
    )
    return builder.value(tile.AllocOp("exchange", shared, managed=True), "exchange")


def in_shared(builder: Builder, value: SSAValue, minor: int | None = 1) -> SSAValue:
    shared = scratch(builder, value, minor)
    builder.insert(tile.WriteOp(value, shared, builder.indices([0] * tile.RegType.of(value).rank)))
    return shared


def through_shared(
    builder: Builder, values: Sequence[SSAValue], layout: Layout, minor: int = 1
) -> list[SSAValue]:
    """Give tiles of one shape another layout. All are written before any is read, so one barrier serves."""
    origin = builder.indices([0] * tile.RegType.of(values[0]).rank)
    buffers = [in_shared(builder, value, minor) for value in values]
    return [
        builder.value(tile.ReadOp(x, origin, with_layout(old, layout))) for x, old in zip(buffers, values)
    ]


def iota(builder: Builder, like: tile.RegType, axis: int) -> SSAValue:
    """The coordinates along an axis, in the shape and layout of `like`."""
    coordinates = builder.value(tile.IotaOp(like.shape, axis))
    return retype(coordinates, tile.with_element(like, tile.element_of(coordinates.type)))


def with_extents(shape: Sequence[int], axis: int, *extents: int) -> tuple[int, ...]:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def slice_in(
    builder: Builder, value: SSAValue, at: Sequence[int], shape: Sequence[int], layout: Layout
) -> SSAValue:
    part = builder.value(tile.SliceOp(value, at, shape))
    return retype(part, with_layout(part, layout))


def pick(builder: Builder, value: SSAValue, axis: int, position: int) -> SSAValue:
    """Select one position along an axis that lies within each warp."""
    shape, layout = tile.shape_of(value.type), tile.layout_of(value).reduced(axis)
    return slice_in(
        builder, value, with_extents([0] * len(shape), axis, position), with_extents(shape, axis, 1), layout
    )


def reshape(builder: Builder, value: SSAValue, shape: Sequence[int]) -> SSAValue:
    type = tile.RegType.of(value)
    layout = tile.layout_of(value).reshaped(type.shape, shape)
    assert layout is not None
    return builder.value(tile.ReshapeOp(value, tile.RegType(shape, type.element, layout)))


def padded(builder: Builder, value: SSAValue) -> SSAValue:
    """Grow a tile to what its layout covers."""
    layout, element = tile.layout_of(value), tile.element_of(value.type)
    for axis, extent in enumerate(tile.shape_of(value.type)):
        if missing := layout.covers(axis) - extent:
            rest = tile.RegType(with_extents(tile.shape_of(value.type), axis, missing), element, layout)
            value = builder.value(tile.ConcatOp([value, builder.constant(0, rest)], axis))
            value = retype(value, with_layout(value, layout))
    return value


def in_segments(builder: Builder, value: SSAValue, axis: int, length: int) -> SSAValue:
    """Pad a tile, and split an axis into segments and positions within them."""
    value = padded(builder, value)
    shape = tile.shape_of(value.type)
    return reshape(builder, value, with_extents(shape, axis, shape[axis] // length, length))
