"""Rules for views, and for loading and storing a window of one.

Neighbours that a thread holds along the view's unit axis move together, as wide as the view's alignment
allows. Each such vector is masked at the edges, unless its coordinates are known to be inside.
"""

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from ...dialects import tile
from ...hardware.architectures import MAX_EXTENT
from ...passes.analysis.facts import access_bytes, facts
from ..emitter import Word
from ..numbers.elements import constant, unpack
from ..numbers.integers import Int
from .access import Address, global_address, load, store, within
from .values import View
from .walk import Rules, Walk

_FAR = 2**62  # A window that starts here is outside any view, and can be walked without wrapping.


def define_view(walk: Walk, value: SSAValue, view: View) -> None:
    """Define a view, taking in what its type and the assumptions about it say."""
    type, (unit, align) = tile.ViewType.of(value), facts(value)
    extents = [
        x.knowing(0, MAX_EXTENT) if fixed is None else walk.number(fixed)
        for x, fixed in zip(view.extents, type.shape)
    ]
    strides = list(view.strides)
    if unit is not None:
        extents[unit] = extents[unit].knowing(multiple=align // tile.format_of(type).bytes)
        strides[unit] = walk.number(1)
    walk.values[value] = View(view.address, tuple(extents), tuple(strides))


def lower_view(walk: Walk, op: tile.ViewOp) -> None:
    offset = walk.integer(op.offset) * tile.format_of(op.result.type).bytes
    address = walk.view(op.base).address
    if offset.constant != 0:
        address = walk.emit("add.s64", address, offset.word(64))
    extents, strides = (tuple(map(walk.integer, values)) for values in (op.sizes, op.strides))
    define_view(walk, op.result, View(address, extents, strides))


def lower_assume(walk: Walk, op: tile.AssumeOp) -> None:
    define_view(walk, op.result, walk.view(op.view))


def lower_axis_query(walk: Walk, op: tile.DimOp | tile.StrideOp) -> None:
    view = walk.view(op.view)
    walk.define(op.result, [(view.extents if isinstance(op, tile.DimOp) else view.strides)[op.axis.data]])


class Window:
    """The elements of a view that an op's tile lies over."""

    def __init__(self, walk: Walk, op: tile.WindowOp, origin: Sequence[Int]) -> None:
        """`origin` is a point of the tile, from which `locate` counts."""
        self.emit, self.view, self.axes = walk.emit, walk.view(op.view), op.axes.data
        self.format = tile.format_of(op.view.type)
        self.start = [walk.integer(x).extreme("min", _FAR).extreme("max", -_FAR) for x in op.at]
        for axis, x in zip(self.axes, origin):
            self.start[axis] += x

    def locate(self, point: Sequence[int]) -> tuple[Address, Word]:
        """An element's address, and whether it is inside the view."""
        coordinates = list(self.start)
        for axis, x in zip(self.axes, point):
            coordinates[axis] = coordinates[axis].shifted(x)
        inside = within(self.emit, self.view, coordinates)
        return global_address(self.emit, self.view, coordinates, self.format), inside

    def walk_along(self, axis: int, step: int, count: int) -> list[tuple[Address, Word]]:
        """As `locate`, for elements `step` apart along an axis of the tile, from the origin on.

        Each address is made from the one before it, and each mask from one register. Were they made apart,
        ptxas would keep a multiple of the stride for each throughout a loop.
        """
        emit, along, origin = self.emit, self.axes[axis], [0] * len(self.axes)
        start, pitch = self.start[along], self.view.strides[along] * (step * self.format.bytes)
        if count == 1 or pitch.constant is not None:
            return [self.locate([*origin[:axis], i * step, *origin[axis + 1 :]]) for i in range(count)]
        base, offset = global_address(emit, self.view, self.start, self.format)
        extents, others = ([*xs[:along], *xs[along + 1 :]] for xs in (self.view.extents, self.start))
        left = (self.view.extents[along] - start).extreme("min", count * step).extreme("max", 0)
        left = left.select(within(emit, self.view._replace(extents=tuple(extents)), others), 0)
        places: list[tuple[Address, Word]] = []
        for distance in range(0, count * step, step):
            inside = emit.both(left.compare("gt", distance), start.shifted(distance).compare("ge", 0))
            places.append((Address(base, offset), inside))
            base = emit("add.s64", base, pitch.word(64))
        return places


def _vectors(walk: Walk, op: tile.WindowOp) -> Iterator[tuple[list[int], Address, Word]]:
    """Each vector's elements, its address, and whether it is real and inside the view."""
    holding, (axis, size) = walk.holding(op.tile), access_bytes(op)
    window = Window(walk, op, holding.origin)
    for indices in holding.vectors(axis, size // window.format.bytes):
        address, inside = window.locate(holding.points[indices[0]])
        yield indices, address, walk.emit.both(inside, holding.real(indices[0]))


def lower_load(walk: Walk, op: tile.LoadOp) -> None:
    emit, format = walk.emit, tile.format_of(op.result.type)
    fill = walk.tile(op.fill)[0] if op.fill else constant(emit, 0, format)
    loaded: dict[int, tuple[Sequence[Word], int]] = {}
    for indices, address, guard in _vectors(walk, op):
        words = load(emit, "global", address, guard, [fill] * len(indices), format)
        loaded |= {index: (words, position) for position, index in enumerate(indices)}
    walk.defer(op.result, lambda index: unpack(emit, *loaded[index], format))


def lower_store(walk: Walk, op: tile.StoreOp) -> None:
    emit, value, owned = walk.emit, walk.tile(op.value), walk.holding(op.value).owned()
    for indices, address, guard in _vectors(walk, op):
        store(emit, "global", address, emit.both(owned, guard), [value[i] for i in indices], value.format)


RULES: Rules = {
    tile.ViewOp: lower_view,
    tile.AssumeOp: lower_assume,
    tile.DimOp: lower_axis_query,
    tile.StrideOp: lower_axis_query,
    tile.LoadOp: lower_load,
    tile.StoreOp: lower_store,
}
