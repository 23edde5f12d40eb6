"""Rules for views, and for loading and storing a window of one.

A thread's consecutive elements along the view's contiguous axis move as vectors, as wide as the view's
alignment allows. Each vector is masked at the view's edges, unless its coordinates are known to be in bounds.
"""

from collections.abc import Iterator, Sequence
from math import prod

from xdsl.ir import SSAValue

from ...dialects import tile
from ...hardware.architectures import MAX_EXTENT
from ...hardware.cost import LINE_BYTES
from ...passes.analysis.alignment import access_bytes, alignment_of
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.elements import constant, unpack
from ..numbers.integers import Int
from .access import Address, global_address, load, store, within
from .atomics import combine
from .values import LoweredView
from .walk import KernelWalk, Rules

_FAR = 2**62  # A window that starts here is outside any view, and its coordinates cannot overflow.


def define_view(walk: KernelWalk, value: SSAValue, view: LoweredView) -> None:
    """Define a view, refined by its type's static extents and by alignment analysis."""
    type, (unit, align) = tile.ViewType.of(value), alignment_of(value)
    extents = [
        x.knowing(0, MAX_EXTENT) if fixed is None else walk.number(fixed)
        for x, fixed in zip(view.extents, type.shape)
    ]
    strides = list(view.strides)
    if unit is not None:
        extents[unit] = extents[unit].knowing(multiple=align // tile.dtype_of(type).bytes)
        strides[unit] = walk.number(1)
    walk.values[value] = LoweredView(view.address, tuple(extents), tuple(strides))


def lower_view(walk: KernelWalk, op: tile.ViewOp) -> None:
    offset = walk.integer(op.offset) * tile.dtype_of(op.result.type).bytes
    address = walk.view(op.base).address
    if offset.constant != 0:
        address = walk.emit("add.s64", address, offset.word(64))
    extents, strides = (tuple(map(walk.integer, values)) for values in (op.sizes, op.strides))
    define_view(walk, op.result, LoweredView(address, extents, strides))


def lower_assume(walk: KernelWalk, op: tile.AssumeOp) -> None:
    define_view(walk, op.result, walk.view(op.view))


def lower_axis_query(walk: KernelWalk, op: tile.DimOp | tile.StrideOp) -> None:
    view = walk.view(op.view)
    walk.define(op.result, [(view.extents if isinstance(op, tile.DimOp) else view.strides)[op.axis.data]])


class GlobalWindow:
    """The elements of a view that an op's tile covers."""

    def __init__(self, walk: KernelWalk, op: tile.WindowOp, origin: Sequence[Int]) -> None:
        """`origin` is the element of the tile from which `locate` counts."""
        self.emit, self.view, self.axes = walk.emit, walk.view(op.view), op.axes.data
        self.dtype = tile.dtype_of(op.view.type)
        self.start = [walk.integer(x).extreme("min", _FAR).extreme("max", -_FAR) for x in op.at]
        for axis, x in zip(self.axes, origin):
            self.start[axis] += x

    def locate(self, point: Sequence[int]) -> tuple[Address, Word]:
        """An element's address, and whether it is inside the view."""
        coordinates = list(self.start)
        for axis, x in zip(self.axes, point):
            coordinates[axis] = coordinates[axis].shifted(x)
        inside = within(self.emit, self.view, coordinates)
        return global_address(self.emit, self.view, coordinates, self.dtype), inside

    def walk_along(self, axis: int, step: int, count: int) -> list[tuple[Address, Word]]:
        """Like `locate`, for `count` elements that are `step` apart along an axis, starting at the origin.

        Each address is computed from the previous one, and every mask from one register. If they were
        computed independently, ptxas would keep a multiple of the stride live for each of them throughout a
        loop.
        """
        emit, along, origin = self.emit, self.axes[axis], [0] * len(self.axes)
        start, pitch = self.start[along], self.view.strides[along] * (step * self.dtype.bytes)
        if count == 1 or pitch.constant is not None:
            return [self.locate([*origin[:axis], i * step, *origin[axis + 1 :]]) for i in range(count)]
        base, offset = global_address(emit, self.view, self.start, self.dtype)
        extents, others = ([*xs[:along], *xs[along + 1 :]] for xs in (self.view.extents, self.start))
        left = (self.view.extents[along] - start).extreme("min", count * step).extreme("max", 0)
        left = left.select(within(emit, self.view._replace(extents=tuple(extents)), others), 0)
        places: list[tuple[Address, Word]] = []
        for distance in range(0, count * step, step):
            inside = emit.both(left.compare("gt", distance), start.shifted(distance).compare("ge", 0))
            places.append((Address(base, offset), inside))
            base = emit("add.s64", base, pitch.word(64))
        return places


def _vectors(walk: KernelWalk, op: tile.WindowOp) -> Iterator[tuple[list[int], Address, Word]]:
    """Each vector's elements, its address, and a predicate that is false for padding or out of bounds."""
    holding, (axis, size) = walk.holding(op.tile), access_bytes(op)
    window = GlobalWindow(walk, op, holding.origin)
    for indices in holding.vectors(axis, size // window.dtype.bytes):
        address, inside = window.locate(holding.points[indices[0]])
        yield indices, address, walk.emit.both(inside, holding.real(indices[0]))


def lower_load(walk: KernelWalk, op: tile.LoadOp) -> None:
    emit, dtype = walk.emit, tile.dtype_of(op.result.type)
    fill = walk.tile(op.fill)[0] if op.fill else constant(emit, 0, dtype)
    loaded: dict[int, tuple[Sequence[Word], int]] = {}
    for indices, address, guard in _vectors(walk, op):
        words = load(emit, "global", address, guard, [fill] * len(indices), dtype)
        loaded |= {index: (words, position) for position, index in enumerate(indices)}
    walk.defer(op.result, lambda index: unpack(emit, *loaded[index], dtype))


def lower_store(walk: KernelWalk, op: tile.StoreOp) -> None:
    emit, value, owned = walk.emit, walk.tile(op.value), walk.holding(op.value).owned()
    for indices, address, inside in _vectors(walk, op):
        guard, run = emit.both(owned, inside), [value[i] for i in indices]
        if op.combine:
            combine(emit, op.combine.data, address, guard, run, value.dtype)
        else:
            store(emit, "global", address, guard, run, value.dtype)


def lower_prefetch(walk: KernelWalk, op: tile.PrefetchOp) -> None:
    """The threads take the window's cache lines in turn. A view with no contiguous axis is left alone."""
    emit, view, dtype = walk.emit, walk.view(op.view), tile.dtype_of(op.view.type)
    extents, unit = dict(zip(op.axes.data, op.extents.data)), alignment_of(op.view).unit
    if unit not in extents:
        return
    line = LINE_BYTES // dtype.bytes
    digits = [(unit, -(-extents.pop(unit) // line), line), *((axis, n, 1) for axis, n in extents.items())]
    lines = prod(count for _, count, _ in digits)
    for first in range(0, lines, walk.threads.count):
        number, coordinates = walk.threads.thread + first, list(map(walk.integer, op.at))
        exists = number.compare("lt", lines)
        for axis, count, step in digits:
            number, digit = divide(number, count)
            coordinates[axis] += digit * step
        address = global_address(emit, view, coordinates, dtype)
        emit.do("prefetch.global.L2", *address, guard=emit.both(exists, within(emit, view, coordinates)))


def lower_launch_next(walk: KernelWalk, op: tile.LaunchNextOp) -> None:
    if "dependent launch" in walk.target.features:
        walk.emit.do("griddepcontrol.launch_dependents")


def lower_await_previous(walk: KernelWalk, op: tile.AwaitPreviousOp) -> None:
    if "dependent launch" in walk.target.features:
        walk.emit.do("griddepcontrol.wait")


RULES: Rules = {
    tile.AwaitPreviousOp: lower_await_previous,
    tile.PrefetchOp: lower_prefetch,
    tile.LaunchNextOp: lower_launch_next,
    tile.ViewOp: lower_view,
    tile.AssumeOp: lower_assume,
    tile.DimOp: lower_axis_query,
    tile.StrideOp: lower_axis_query,
    tile.LoadOp: lower_load,
    tile.StoreOp: lower_store,
}
