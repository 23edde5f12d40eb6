"""Computing only some rows of what a kernel stores, each from the same rows of what it is made from."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ..analysis.flow import definer, is_tile
from ..analysis.memory import roots, same_window
from ..rewriting import all_of, cone, erase, has_effects, retype


def _source_axis(op: tile.ReshapeOp, axis: int) -> int | None:
    """Where an axis was before a reshape that only adds or drops axes of extent 1."""
    old, new = (
        {i: extent for i, extent in enumerate(tile.shape_of(x.type)) if extent > 1}
        for x in (op.source, op.result)
    )
    return dict(zip(new, old)).get(axis) if list(old.values()) == list(new.values()) else None


def _keeps_rows_apart(op: Operation) -> bool:
    if isinstance(op, tile.ReshapeOp):
        long = (axis for axis, extent in enumerate(tile.shape_of(op.result.type)) if extent > 1)
        return all(_source_axis(op, axis) is not None for axis in long)
    simple = tile.SplatOp | tile.IotaOp | tile.BroadcastOp | tile.LoadOp | tile.GatherOp
    return isinstance(op, simple) or bool(tile.function_of(op))


def in_strips(grid: tile.GridOp, loop: scf.ForOp) -> bool:
    """Whether the kernel only stores tiles shaped like the loop's sums, made from them element by element."""
    stores = [op for op in grid.body.walk() if has_effects(op)]
    shapes = {tile.shape_of(type) for type in loop.result_types}
    if not all(isinstance(op, tile.StoreOp) and op.parent_op() is grid for op in stores):
        return False
    stores = all_of(tile.StoreOp, grid)
    if len(shapes | {tile.shape_of(op.value.type) for op in stores}) > 1:
        return False
    needed = [*loop.iter_args, *(x for op in stores for x in op.operands)]
    ops = cone(needed, lambda op: op is not loop and op.parent_op() is grid)
    if not all(_keeps_rows_apart(op) and is_tile(op.results[0]) for op in ops if _touches_tiles(op)):
        return False
    # Strips run side by side, so each may read only the elements that it will itself overwrite.
    accesses = [op for op in (*ops, *stores) if isinstance(op, tile.WindowOp | tile.IndexedOp)]
    return all(
        op is store or (same_window(op, store) and op.is_before_in_block(store))
        for store in stores
        for op in accesses
        if roots(op.view) & roots(store.view)
    )


def _touches_tiles(op: Operation) -> bool:
    return bool(op.regions) or any(map(is_tile, (*op.operands, *op.results)))


class Strips:
    """Makes the `height` rows from `first` of tiles whose ops keep rows apart."""

    def __init__(self, builder: Builder, first: SSAValue, height: int) -> None:
        self.builder, self.first, self.height = builder, first, height
        self.made: dict[tuple[SSAValue, int], SSAValue] = {}

    def standing_for(self, type: Attribute, strip: SSAValue) -> SSAValue:
        """A stand-in for a whole tile, of which only this strip is ever computed."""
        whole = self.builder.constant(0, type)
        self.made[whole, 0] = strip
        return whole

    def cut(self, stores: Sequence[tile.StoreOp]) -> None:
        """Replace stores by those of their strips, at the builder's place."""
        values = [self._strip(op.value, 0) for op in stores]
        for op, value in zip(stores, values):
            self.builder.insert(tile.StoreOp(value, op.view, self._lower(op, 0), op.axes.data))
            erase(op)

    def _lower(self, op: tile.WindowOp, axis: int) -> list[SSAValue]:
        at = list(op.at)
        at[op.axes.data[axis]] = self.builder.add(at[op.axes.data[axis]], self.first)
        return at

    def _strip(self, value: SSAValue, axis: int) -> SSAValue:
        """`axis` is the one of this tile that the rows run along."""
        shape = list(tile.shape_of(value.type))
        if (value, axis) not in self.made:
            if not shape or shape[axis] == 1:
                return value
            shape[axis] = self.height
            self.made[value, axis] = self._make(definer(value), axis, shape)
        return self.made[value, axis]

    def _make(self, op: Operation, axis: int, shape: Sequence[int]) -> SSAValue:
        builder = Builder(self.builder.point, op.location)
        if isinstance(op, tile.LoadOp):
            return builder.value(tile.LoadOp(op.view, self._lower(op, axis), op.axes.data, shape, op.fill))
        source_axis = _source_axis(op, axis) if isinstance(op, tile.ReshapeOp) else axis
        assert source_axis is not None
        copy = op.clone({x: self._strip(x, source_axis) for x in op.operands if is_tile(x)})
        element = tile.element_of(op.results[0].type)
        strip = retype(builder.value(copy), tile.RegType(shape, element))
        if isinstance(op, tile.IotaOp) and op.axis.data == axis:
            return builder.add(strip, builder.convert(self.first, element))
        return strip
