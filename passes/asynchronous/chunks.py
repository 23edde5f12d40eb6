"""Computing a stored tile a chunk at a time, each chunk from the same parts of what the tile is made from."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ..analysis.facts import access_bytes
from ..analysis.flow import definer, is_tile, loop_depth
from ..analysis.memory import GLOBAL_WRITES, roots, same_window, stacks_rows
from ..analysis.products import (
    REGISTER_BYTES,
    WORKING_REGISTERS,
    accumulator_registers,
    computing_registers,
    tensor_products,
)
from ..rewriting import cone, hoist, is_pure, needed_between, result_of, retype
from .boxes import shifted
from .rings import teams_of

Point = tuple[int, ...]


def stored_tile(store: tile.StoreOp) -> SSAValue:
    """What a store writes; or the matrix that this was reshaped from, if that can be stored as it is."""
    reshape = result_of(store.value, tile.ReshapeOp)
    return reshape.source if reshape and stacks_rows(store, reshape.source) else store.value


def _adds_leading_axis(op: Operation) -> bool:
    return isinstance(op, tile.ReshapeOp) and tile.shape_of(op.result.type) == (
        1,
        *tile.shape_of(op.source.type),
    )


def _registers(load: tile.LoadOp) -> int:
    """Narrow elements share a register only when they arrive together."""
    size = tile.format_of(load.result.type).bytes
    held = size if access_bytes(load)[1] >= REGISTER_BYTES else max(size, REGISTER_BYTES)
    return tile.layout_of(load.result).elements * held // REGISTER_BYTES


class Chunks:
    """The elementwise ops and loads behind a store are repeated for each chunk; the rest is sliced."""

    def __init__(
        self, store: tile.StoreOp, launch: host.LaunchOp, origins: Sequence[Point], shape: Point, eager: bool
    ) -> None:
        self.value, self.origins, self.shape = stored_tile(store), origins, shape
        self.made: dict[tuple[SSAValue, Point], SSAValue] = {}
        others = [op for op in launch.walk() if isinstance(op, GLOBAL_WRITES) and op is not store]

        def is_repeatable(op: Operation) -> bool:
            if (
                not op.results
                or not is_tile(op.results[0])
                or loop_depth(op, launch) != loop_depth(store, launch)
            ):
                return False
            if isinstance(op, tile.LoadOp):
                writers = others if same_window(op, store) else [store, *others]
                return not any(roots(op.view) & roots(writer.view) for writer in writers)
            return bool(tile.function_of(op)) or isinstance(op, tile.BroadcastOp) or _adds_leading_axis(op)

        ops = cone([self.value], is_repeatable)
        self.repeated, self.loads = set(ops), [op for op in ops if isinstance(op, tile.LoadOp)]
        # As many chunks' loads start early as the registers that the products leave can hold.
        warps = launch.warps.data
        spare = computing_registers(
            architecture_of(launch), warps * teams_of(launch)
        ) - accumulator_registers(launch, warps)
        each = sum(map(_registers, self.loads)) // len(origins)
        self.ahead = max(spare - 3 * WORKING_REGISTERS, 0) // max(each, 1) if eager else 0
        for load in self.loads:
            self._start_early(load)

    def _start_early(self, load: tile.LoadOp) -> None:
        """Load the first chunks' parts before the products, whose time then hides their latency."""
        products = load.prev_op
        while products is not None and not tensor_products(products):
            products = products.prev_op
        for at in self.origins[: self.ahead]:
            part = definer(self._part(Builder.before(load), load.result, at))
            if products is not None and all(map(is_pure, needed_between(part, products))):
                hoist(part, products)

    def chunk(self, builder: Builder, number: int) -> SSAValue:
        for at in self.origins[number : number + self.ahead + 1]:
            for load in self.loads:
                self._part(builder, load.result, at)
        return self._part(builder, self.value, self.origins[number])

    def _part(self, builder: Builder, value: SSAValue, origin: Point) -> SSAValue:
        whole = tile.shape_of(value.type)
        skipped = len(origin) - len(whole)  # A row that is about to gain its leading axis.
        at = tuple(x if extent > 1 else 0 for x, extent in zip(origin[skipped:], whole))
        shape = tuple(min(most, extent - x) for most, extent, x in zip(self.shape[skipped:], whole, at))
        if shape == whole:
            return value
        if (value, at) not in self.made:
            op = value.owner
            if op not in self.repeated:
                new = tile.SliceOp(value, at, shape)
            elif isinstance(op, tile.LoadOp):
                new = tile.LoadOp(op.view, shifted(builder, op, at), op.axes.data, shape, op.fill)
            else:
                assert isinstance(op, Operation)
                new = op.clone({x: self._part(builder, x, origin) for x in op.operands})
            type = tile.RegType(shape, tile.element_of(value.type), tile.layout_of(value).resized(shape))
            self.made[value, at] = retype(builder.value(new), type)
        return self.made[value, at]
