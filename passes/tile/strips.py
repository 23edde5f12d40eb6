"""Compute a strip of rows of a stored tile, from the same rows of the tiles that it depends on."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ...hardware.stacking import box_of
from ..analysis.alignment import axis_before_reshape
from ..analysis.effects import has_effects
from ..analysis.flow import definer, is_tile, ops_of
from ..analysis.memory import roots, same_window
from ..rewriting import all_of, backward_slice, erase
from ..stacked import load_part, shifted, stacked_load, stored_tile
from .parts import Parts


def _keeps_rows_apart(op: Operation) -> bool:
    if isinstance(op, tile.ReshapeOp) and not stacked_load(op):
        long = (axis for axis, extent in enumerate(tile.shape_of(op.result.type)) if extent > 1)
        return all(axis_before_reshape(op, axis) is not None for axis in long)
    simple = tile.SplatOp | tile.IotaOp | tile.BroadcastOp | tile.ReshapeOp | tile.LoadOp | tile.GatherOp
    return isinstance(op, simple) or bool(tile.function_of(op))


def in_strips(grid: tile.GridOp, loop: scf.ForOp) -> bool:
    """Whether the kernel only stores tiles shaped like the loop's accumulators, computed elementwise."""
    stores = [op for op in ops_of(grid)[1:] if has_effects(op)]
    shapes = {tile.shape_of(type) for type in loop.result_types}
    if not all(isinstance(op, tile.StoreOp) and op.parent_op() is grid for op in stores):
        return False
    stores = all_of(tile.StoreOp, grid)
    if len(shapes | {tile.shape_of(stored_tile(op).type) for op in stores}) > 1:
        return False
    needed = [*loop.iter_args, *(x for op in stores for x in (stored_tile(op), *op.operands[:-1]))]
    ops = backward_slice(needed, lambda op: op is not loop and op.parent_op() is grid)
    if not all(_keeps_rows_apart(op) and is_tile(op.results[0]) for op in ops if _touches_tiles(op)):
        return False
    return _reads_only_own_elements(ops, stores)


def _reads_only_own_elements(ops: list[Operation], stores: list[tile.StoreOp]) -> bool:
    """Strips run concurrently, so each may read only those stored elements that it will overwrite itself."""
    accesses = [op for op in (*ops, *stores) if isinstance(op, tile.WindowOp | tile.IndexedOp)]
    return all(
        op is store or (same_window(op, store) and op.is_before_in_block(store))
        for store in stores
        for op in accesses
        if roots(op.view) & roots(store.view)
    )


def _touches_tiles(op: Operation) -> bool:
    return bool(op.regions) or any(map(is_tile, (*op.operands, *op.results)))


class Strips(Parts):
    """Builds some rows of tiles whose ops treat each row independently. Loads are repeated too."""

    def placeholder(self, type: Attribute, strip: SSAValue) -> SSAValue:
        """Make a placeholder for a whole tile, of which only this strip is ever computed."""
        whole = self.builder.constant(0, type)
        self.made[whole, 0] = strip
        return whole

    def cut(self, stores: Sequence[tile.StoreOp]) -> None:
        """Replace each store by a store of its strip, at the builder's insertion point."""
        builder, values = self.builder, [self.of(stored_tile(op), 0) for op in stores]
        for op, value in zip(stores, values):
            box = box_of(op.extents[:-1], self.length)
            assert box is not None
            value, at = builder.reshape(value, (*box, op.extents[-1])), shifted(builder, op, (self.first, 0))
            builder.insert(tile.StoreOp(value, op.view, at, op.axes.data)).combine = op.combine
            erase(op)

    def make(self, value: SSAValue, axis: int, shape: Sequence[int]) -> SSAValue:
        if not (load := op if isinstance(op := definer(value), tile.LoadOp) else stacked_load(op)):
            return super().make(value, axis, shape)
        builder = Builder(self.builder.point, op.location)
        part = load_part(builder, load, self.origin(axis, len(shape)), shape)
        return builder.reshape(builder.value(part), shape)
