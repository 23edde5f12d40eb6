"""Matmuls in which several axes make up one side of a tile, as a convolution's pixels make up its rows.

Such axes form a stack. A box of [2, 8, 8] pixels by 64 channels is loaded with four axes, and reshaped to a
matrix of 128 rows. All arithmetic is on matrices.
"""

from collections.abc import Iterable, Sequence, Set
from functools import partial, reduce

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from ....dialects import tile
from ....dialects.builder import INDEX, Builder
from ....dialects.definition import Integers, Numbers
from ..algebra.boxes import as_pixels, as_unfolded, box, ends_with, has_whole_vectors, zero_padded_read
from ..algebra.build import conjuncts
from ..algebra.integers import flatten, floordiv
from ..algebra.nodes import (
    ONE,
    TRUE,
    ZERO,
    Axis,
    Node,
    Read,
    Reduce,
    Tensor,
    Times,
    index,
    known,
    polynomial,
    product,
)
from ..algebra.rewrite import find
from ..algebra.windows import Dimension, Window
from ..plan import Part, Store, Tiling
from .loops import Body, Loops
from .memory import Surroundings
from .values import Binding, Bindings, Scope, combine


def tile_count(axes: Iterable[Axis], tiling: Tiling) -> Node:
    """How many tiles cover some axes."""
    return product(floordiv(x.extent + (tiling.size(x) - 1), index(tiling.size(x))) for x in axes)


def row_axes(tiling: Tiling) -> list[Axis]:
    """The axes of the grid that make up a matmul's rows, outermost first."""
    return [axis for axis in tiling.grid if tiling.matmuls and tiling.positions.get(axis.name) == 0]


class Stacks(Loops):
    def __init__(self, host: Surroundings, root: Scope, part: Part) -> None:
        super().__init__(host, root, tiling := part.tiling)
        sums = find(Reduce, part.kernel.values) if tiling.matmuls else []
        groups = [row_axes(tiling), *([x for x in tiling.sizes if x in node.bound] for node in sums)]
        self.stacks = {axis: tuple(group) for group in groups if len(group) > 1 for axis in group}
        """For each axis that shares a side of its tiles with others, all of those, outermost first."""
        self.has_boxes = bool(self.stacks) or any(len(node.bound) > 1 for node in sums)
        sides = (side for node in sums if isinstance(node.body, Times) for side in node.body.sides)
        self.unfolded = {x: found for x in sides if not self.stacks and (found := as_unfolded(x))}

    def binding(self, axis: Axis, origin: SSAValue | None, scope: Scope) -> Binding:
        found = super().binding(axis, origin, scope)
        return found._replace(position=None) if axis in self.stacks and found.size == 1 else found

    def origins(self, axes: Sequence[Axis], number: SSAValue, builder: Builder) -> list[SSAValue]:
        """Where the tile with this number starts along each axis. The last axis changes fastest."""
        places: list[SSAValue] = []
        for axis in reversed(axes[1:]):
            count = builder.apply("max", self.scalar(tile_count([axis], self.tiling)), 1)
            places.insert(0, builder.apply("rem", number, count))
            number = builder.apply("div", number, count)
        return [builder.mul(at, self.tiling.size(axis)) for axis, at in zip(axes, [number, *places])]

    def in_one_loop(
        self, axes: Sequence[Axis], bindings: Bindings, scope: Scope, carried: Sequence[SSAValue], body: Body
    ) -> Sequence[SSAValue]:
        """Like `nest`, but as a single loop, in which MMAs stay in flight and which split-K can divide."""
        looping = [axis for axis in axes if not self.tiling.is_whole(axis)]
        if len(looping) < 2 or not self.pieces.keys().isdisjoint(axes):
            return self.nest(axes, bindings, scope, carried, body)
        block = Block(arg_types=[INDEX, *(value.type for value in carried)])
        inner = Scope(scope.builder.at_end(block), scope.depth + 1)
        starts = dict(zip(looping, self.origins(looping, block.args[0], inner.builder)))
        inside = {**bindings, **{axis.name: self.binding(axis, starts.get(axis), inner) for axis in axes}}
        inner.builder.insert(scf.YieldOp(*body(inside, inner, block.args[1:])))
        start, stop, step = map(self.scalar, (ZERO, tile_count(looping, self.tiling), ONE))
        return scope.builder.insert(scf.ForOp(start, stop, step, carried, block)).results

    def _spanned(self, axes: Iterable[Axis], bindings: Bindings) -> list[Axis]:
        """The axes of the box behind a matrix that varies along some axes."""
        tiled = [axis for axis in axes if bindings[axis.name].position is not None]
        tiled.sort(key=lambda axis: bindings[axis.name].position or 0)
        whole = (x for axis in tiled for x in self.stacks.get(axis, [axis]))
        return [axis for axis in dict.fromkeys(whole) if axis in tiled or self.tiling.size(axis) > 1]

    def shape(self, axes: Iterable[Axis], bindings: Bindings) -> tuple[int, ...]:
        shape = list(super().shape(axes := list(axes), bindings))
        for axis in axes:
            if axis in self.stacks and (position := bindings[axis.name].position) is not None:
                shape[position] = self.tiling.elements(self.stacks[axis])
        return tuple(shape)

    def _lanes(self, axis: Axis, bindings: Bindings, builder: Builder) -> SSAValue:
        lanes = super()._lanes(axis, bindings, builder)
        if not (stack := self.stacks.get(axis)):
            return lanes
        inner = self.tiling.elements(stack[stack.index(axis) + 1 :])
        return builder.apply("rem", builder.apply("div", lanes, inner), self.tiling.size(axis))

    def _is_stacked(self, node: Node, bindings: Bindings) -> bool:
        return any(axis in self.stacks and bindings[axis.name].position is not None for axis in node.axes)

    def _window(self, access: Read, bindings: Bindings) -> Window | None:
        return None if self._is_stacked(access, bindings) else super()._window(access, bindings)

    def _box(self, node: Node, bindings: Bindings) -> tuple[Tensor, Window] | None:
        if not (self.has_boxes and (found := zero_padded_read(node))):
            return None
        tiled = {axis for axis in node.axes if bindings[axis.name].position is not None}
        window = box(node, tiled) if tiled else None
        return window and (found[0].tensor, window)

    def _place(
        self, tensor: Tensor, window: Window, axes: Sequence[Axis], bindings: Bindings
    ) -> tuple[SSAValue, list[SSAValue], list[int]]:
        """The view, the box's corner, and the view's axis for each of `axes`."""
        used = frozenset().union(*(dimension.at.axes for dimension in window.dimensions))
        repeats = [Dimension(axis.extent, ZERO, axis) for axis in axes if axis not in used]
        dimensions = (*repeats, *window.dimensions)
        corner = {name: binding._replace(position=None) for name, binding in bindings.items()}
        at = [self.typed(dimension.at, corner, INDEX) for dimension in dimensions]
        numbers = [next(k for k, x in enumerate(dimensions) if axis in x.at.axes) for axis in axes]
        own = (x._replace(dimensions=(*repeats, *x.dimensions), dense=window.dense) for x in window.views)
        views = self.host.views(tensor, list(own))
        if window.others:
            pick = tile.PickOp(self.typed(window.choice, corner, INDEX), views)
            return self.home(window.choice, corner).builder.value(pick), at, numbers
        return views[0], at, numbers

    def _gather_unfolded(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        """An image's windows as a matrix. An element's position is its row's plus its column's."""
        (access, conditions), shape = self.unfolded[node], self.shape(node.axes, bindings)
        terms = flatten(access.indices, (tensor := access.tensor).shape).terms.items()
        by_row = {x for x in node.axes if bindings[x.name].position == 0}
        row = polynomial(x for x in terms if any(atom.axes & by_row for atom in x[0]))
        type = self._index_type([row, column := polynomial(terms) - row, row + column], tiled=True)
        at = combine(builder, "add", *(self.typed(x, bindings, type) for x in (row, column)))
        # Conditions on one side alone come first, since they are combined before they are broadcast.
        tests = sorted([*conditions, *conjuncts(self.inside(node.axes, bindings))], key=lambda x: len(x.axes))
        masks = [self.spread(x, bindings, shape, builder) for x in dict.fromkeys(tests) if x is not TRUE]
        mask = reduce(partial(builder.apply, "and"), masks) if masks else None
        line = Window((Dimension(tensor.size, ONE, ZERO),), ZERO, dense=tensor.strides is not None)
        view, at = self.host.view(tensor, line), builder.broadcast(at, shape)
        # The mask keeps every position in range. A padded gather checks none, but cannot become a copy.
        # TMA does not mask the rows past the end, so they must not be summed over.
        pixels = as_pixels(node, *by_row) if len(by_row) == 1 and by_row <= set(self.tiling.grid) else None
        if not pixels or pixels.channels % shape[1]:
            return builder.value(tile.GatherOp(view, [at], shape, mask, None, not has_whole_vectors(node)))
        corner = {name: binding._replace(position=None) for name, binding in bindings.items()}
        gather = tile.GatherOp(
            view, [at], shape, mask, origin=[self.typed(x, corner, INDEX) for x in pixels.at]
        )
        gather.im2col, gather.image = (
            Integers(pixels.geometry.numbers),
            Numbers(tuple(map(known, tensor.shape))),
        )
        return builder.value(gather)

    def make(self, node: Node, bindings: Bindings, builder: Builder) -> SSAValue:
        if not (found := self._box(node, bindings)):
            make = self._gather_unfolded if node in self.unfolded else super().make
            return make(node, bindings, builder)
        axes = self._spanned(node.axes, bindings)
        shape = self.shape(node.axes, bindings)
        # Only the rows of a matrix can be copied as a box, so stacked columns are loaded transposed.
        is_transposed = axes[-1] in self.stacks and axes[0] not in self.stacks
        axes = [*axes[1:], axes[0]] if is_transposed else axes
        loaded = builder.value(
            tile.LoadOp(*self._place(*found, axes, bindings), list(map(self.tiling.size, axes)))
        )
        if is_transposed:
            return builder.value(tile.TransposeOp(builder.reshape(loaded, shape[::-1]), (1, 0)))
        return builder.reshape(loaded, shape)

    def is_zero_past(self, node: Node, axis: Axis, bindings: Bindings) -> bool:
        if found := self._box(node, bindings):
            return ends_with(found[1], axis, found[0].zero_padded)
        return axis in node.axes if node in self.unfolded else super().is_zero_past(node, axis, bindings)

    def store(self, store: Store, axes: Set[Axis], bindings: Bindings, builder: Builder) -> None:
        place = store.place
        is_plain = self._is_stacked(place, bindings) and place.guard is TRUE and axes == place.axes
        found = self._box(place, bindings) if is_plain else None
        spanned = self._spanned(axes, bindings)
        if not found or found[1].dense or not axes >= set(spanned):
            return super().store(store, axes, bindings, builder)
        value = self.typed(store.value, bindings, place.tensor.element)
        value = builder.broadcast(value, self.shape(axes, bindings))
        value = builder.reshape(value, list(map(self.tiling.size, spanned)))
        builder.insert(tile.StoreOp(value, *self._place(*found, spanned, bindings), store.combiner))
