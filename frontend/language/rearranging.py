"""NumPy's subscripts, reshapes and matmuls, in terms of the stricter ops of the `tile` dialect."""

from collections.abc import Sequence
from math import prod
from typing import Any

from xdsl.ir import Attribute, SSAValue

from ...dialects import tile
from . import shapes
from .shapes import Shape
from .trace import UnlocatedError, builder


def reshape(value: SSAValue, shape: Shape) -> SSAValue:
    """Any reshape, to and from scalars too. A chain of reshapes folds to one op."""
    if tile.shape_of(value.type) == shape:
        return value
    if isinstance(op := value.owner, tile.ReshapeOp | tile.ExtractOp):
        return reshape(op.source, shape)
    if not shape:
        return builder().value(tile.ExtractOp(value, tile.element_of(value.type)))
    return builder().reshape(value, shape) if tile.shape_of(value.type) else builder().broadcast(value, shape)


def _part(value: SSAValue, axis: int, start: int, extent: int) -> SSAValue:
    shape = tile.shape_of(value.type)
    if extent == shape[axis]:
        return value
    at = [start * (number == axis) for number in range(len(shape))]
    return builder().value(tile.SliceOp(value, at, (*shape[:axis], extent, *shape[axis + 1 :])))


def flip(value: SSAValue, axis: int) -> SSAValue:
    shape = tile.shape_of(value.type)
    if (last := shape[axis] - 1) & shape[axis] == 0:
        return builder().value(tile.ButterflyOp(value, axis, last)) if last else value
    indices = builder().apply("sub", last, builder().value(tile.IotaOp(shape, axis)))
    return builder().value(tile.TakeOp(value, indices, axis))


def _take(value: SSAValue, axis: int, positions: range) -> SSAValue:
    """The elements at evenly spaced positions along one axis."""
    shape, count, step = tile.shape_of(value.type), len(positions), positions.step
    if step == 1 or count == 1:
        return _part(value, axis, positions[0], count)
    if step < 0:
        return flip(_take(value, axis, positions[::-1]), axis)
    start = min(positions[0], shape[axis] - count * step)
    if start < 0:  # There is no room for `count` whole steps, so the last element comes by itself.
        parts = [_take(value, axis, positions[:-1]), _part(value, axis, positions[-1], 1)]
        return builder().value(tile.ConcatOp(parts, axis))
    before, after = shape[:axis], shape[axis + 1 :]
    steps = reshape(_part(value, axis, start, count * step), (*before, count, step, *after))
    return reshape(_part(steps, axis + 1, positions[0] - start, 1), (*before, count, *after))


def _fixed_position(value: Any) -> int:
    try:
        return shapes.fixed(value, "a position")
    except UnlocatedError:
        raise UnlocatedError(
            f"a tile's subscripts must be integers known when compiling, unlike {value!r}; "
            "select with wl.where and reduce, or index the array itself"
        ) from None


def subscript(value: SSAValue, items: Sequence[Any]) -> SSAValue:
    extents, shape, axis = tile.shape_of(value.type), [], 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            bounds = [x if x is None else _fixed_position(x) for x in (item.start, item.stop, item.step)]
            positions = range(extents[axis])[slice(*bounds)]
            shape.append(len(positions))
        else:
            position = _fixed_position(item)
            positions = range(extents[axis])[position : position + 1 or None]
        if not positions:
            raise UnlocatedError(
                f"this subscript takes nothing from axis {axis} of a tile of shape {extents}"
            )
        value = _take(value, axis, positions)
        axis += 1
    return reshape(value, tuple(shape))


def matmul(left: SSAValue, right: SSAValue, element: Attribute, **flags: bool) -> SSAValue:
    """`left @ right`. A vector is a row on the left and a column on the right; leading axes are a batch."""
    first, second = tile.shape_of(left.type), tile.shape_of(right.type)
    if not first or not second or first[-1] != second[-2:][0]:
        raise UnlocatedError(
            f"cannot multiply the shapes {first} and {second}: the left tile must have as many columns as "
            "the right one has rows; check their order, or transpose one with .T"
        )
    k_size, rows, columns = first[-1], first[-2:-1], second[-1:] if len(second) > 1 else ()
    batch = shapes.broadcast_shape([first[:-2], second[:-2]])
    m, n, count = prod(rows), prod(columns), prod(batch)

    def matrices(value: SSAValue, leading: Shape, shape: Shape) -> list[SSAValue]:
        if prod(leading) == 1:
            return [reshape(value, shape)] * count
        padded = reshape(value, (1,) * (len(batch) - len(leading)) + leading + shape)
        stacked = reshape(builder().broadcast(padded, batch + shape), (count * shape[0], shape[1]))
        return [_part(stacked, 0, number * shape[0], shape[0]) for number in range(count)]

    pairs = zip(matrices(left, first[:-2], (m, k_size)), matrices(right, second[:-2], (k_size, n)))
    results = [builder().value(tile.MatmulOp(a, b, element, None, **flags)) for a, b in pairs]
    whole = results[0] if count == 1 else builder().value(tile.ConcatOp(results, 0))
    return reshape(whole, batch + rows + columns)
