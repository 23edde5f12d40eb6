"""Split-K: divide a long K loop among several blocks, when a kernel has too few work tiles to fill the GPU.

    tile.grid (work tiles) { before; accumulators = the K loop; after }

becomes two kernels and a workspace:

    tile.grid (parts, work tiles)  { before; one part of the K loop, from zero; store its accumulators }
    tile.grid (work tiles, strips) { before; accumulators = the start + all the parts; after }

This is legal because the loop only adds to its accumulators. The parts are added in a fixed order and without
atomics, so equal calls give equal bits. The workspace is an ordinary temporary of the host plan.

If `after` is elementwise, the second kernel divides each tile into strips of rows, so that it has many blocks
too. The workspace is then no larger along its rows and columns than the stored arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, tile
from ...dialects.builder import Builder, constant_of, integer_of
from ...dialects.definition import Number, number_or
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...hardware import tile_selection
from ...hardware.architectures import VECTOR_BYTES
from ...hardware.stacking import box_of
from ..analysis.flow import is_inside
from ..analysis.k_loop import k_loop_of, problem_of
from ..rewriting import all_of, clone, erase, remove_dead_code
from .strips import Strips, in_strips

# A strip's elements, counted over all its parts. This is 32 for each thread of 4 warps.
STRIP_ELEMENTS = 4096


def _tiles_the_array(grid: tile.GridOp, axis: int, store: tile.StoreOp, count: SSAValue) -> bool:
    """Whether the tiles stored along a grid axis lie side by side, from the start of the array."""
    if axis == -2 and len(store.extents) > 2:  # Its rows are a box of several axes.
        return False
    at, extent = store.at[store.axes.data[axis]], tile.shape_of(store.value.type)[axis]
    side_by_side = at is grid.body.block.args[axis] and integer_of(grid.steps[axis]) == extent
    alone = (integer_of(at), integer_of(count)) == (0, 1)
    return (side_by_side or alone) and not is_inside(store.view, grid)


class _Workspace:
    """The partial results of one accumulator, as [part, *the grid's leading axes, rows, columns]."""

    def __init__(
        self, grid: tile.GridOp, total: SSAValue, parts: int, stores: Sequence[tile.StoreOp]
    ) -> None:
        plan, self.steps, self.shape = Builder.before(grid), list(grid.steps), tile.shape_of(total.type)
        counts = [plan.ceil_div(plan.apply("max", x, 0), step) for x, step in zip(grid.extents, grid.steps)]
        sizes = [plan.constant(parts), *self._scaled(plan, counts, 1)]
        for axis in range(-min(len(counts), 2), 0):
            if stores and all(_tiles_the_array(grid, axis, op, counts[axis]) for op in stores):
                ends = (plan.dim(op.view, op.axes.data[axis]) for op in stores)
                sizes[axis] = plan.apply("min", sizes[axis], reduce(partial(plan.apply, "max"), ends))
        # The workspace is never empty and its rows are whole vectors, so its kernels need no general variant.
        run = VECTOR_BYTES // tile.dtype_of(total.type).bytes
        *sizes, width = (plan.apply("max", size, 1) for size in sizes)
        sizes.append(plan.mul(plan.ceil_div(width, run), run))
        type = tile.ViewType([integer_of(size) for size in sizes], tile.element_of(total.type))
        memory = plan.value(host.AllocOp(type, [x for x in sizes if integer_of(x) is None]))
        self.view = plan.value(tile.AssumeOp(memory, len(sizes) - 1, VECTOR_BYTES), "parts")
        self.parts, self.axes = parts, [len(sizes) - 2, len(sizes) - 1]

    def _scaled(self, builder: Builder, counts: Sequence[SSAValue], missing: int) -> list[SSAValue]:
        *outer, down, across = builder.indices([*[missing] * (2 - len(counts)), *counts])
        return [*outer, builder.mul(down, self.shape[0]), builder.mul(across, self.shape[1])]

    def _corner(self, builder: Builder, coordinates: Sequence[SSAValue]) -> list[SSAValue]:
        return self._scaled(
            builder, [builder.apply("div", x, step) for x, step in zip(coordinates, self.steps)], 0
        )

    def store(
        self, builder: Builder, value: SSAValue, part: SSAValue, coordinates: Sequence[SSAValue]
    ) -> None:
        builder.insert(tile.StoreOp(value, self.view, [part, *self._corner(builder, coordinates)], self.axes))

    def strip(
        self, builder: Builder, coordinates: Sequence[SSAValue], first: SSAValue, rows: int
    ) -> SSAValue:
        """Add up `rows` rows of a work tile's partial results, which are all loaded at once."""
        *outer, top, left = self._corner(builder, coordinates)
        at, shape = [builder.constant(0), *outer, builder.add(top, first), left], (rows, self.shape[1])
        loaded = builder.value(tile.LoadOp(self.view, at, [0, *self.axes], (self.parts, *shape)))
        return builder.reshape(builder.value(tile.ReduceOp("add", loaded, 0)), shape)

    def whole(self, builder: Builder, coordinates: Sequence[SSAValue], start: SSAValue) -> SSAValue:
        """Add a work tile's partial results to `start`, one after another."""
        corner = self._corner(builder, coordinates)

        def add(builder: Builder, part: SSAValue, accumulators: Sequence[SSAValue]) -> list[SSAValue]:
            loaded = builder.value(tile.LoadOp(self.view, [part, *corner], self.axes, self.shape))
            return [builder.add(accumulators[0], loaded)]

        return builder.loop(0, self.parts, 1, [start], add)[0]


def _before(loop: scf.ForOp) -> list[Operation]:
    assert loop.parent is not None
    return [op for op in loop.parent.ops if op.is_before_in_block(loop)]


def _compute_parts(grid: tile.GridOp, loop: scf.ForOp, spaces: Sequence[_Workspace], parts: int) -> None:
    plan = Builder.before(grid)
    extents, steps = [plan.constant(parts), *grid.extents], [plan.constant(1), *grid.steps]
    new = plan.insert(tile.GridOp(grid.label.data, extents, steps))
    new.properties |= grid.properties
    builder, (part, *coordinates) = plan.at_end(new.body.block), new.body.block.args
    part.name_hint = "part"
    values: dict[SSAValue, SSAValue] = dict(zip(grid.body.block.args, coordinates))
    clone(_before(loop), builder, values)

    start, stop, step = (values.get(x, x) for x in (loop.lb, loop.ub, loop.step))
    count = builder.ceil_div(builder.apply("max", builder.sub(stop, start), 0), step)
    count = builder.convert(count, part.type)

    def border(part: SSAValue) -> SSAValue:
        earlier = builder.apply("div", builder.mul(part, count), parts)
        return builder.add(start, builder.mul(builder.convert(earlier, start.type), step))

    limits = border(part), builder.apply("min", border(builder.add(part, 1)), stop), step
    zeros = [builder.constant(0, type) for type in loop.result_types]
    own = builder.insert(loop.clone(values))
    own.operands = [*limits, *zeros]
    for space, result in zip(spaces, own.results):
        space.store(builder, result, part, coordinates)
    remove_dead_code(new)


def _add_parts(grid: tile.GridOp, loop: scf.ForOp, spaces: Sequence[_Workspace], height: int | None) -> None:
    """Build the kernel that adds the parts, in strips of `height` rows, or in whole tiles for None."""
    plan, rows = Builder.before(grid), spaces[0].shape[0]
    extents = [*grid.extents, plan.constant(rows if height else 1)]
    new = plan.insert(
        tile.GridOp(f"sum_{grid.label.data}", extents, [*grid.steps, plan.constant(height or 1)])
    )
    new.blocks, new.split, new.launches_next = grid.blocks, grid.split, grid.launches_next
    builder, (*coordinates, first) = plan.at_end(new.body.block), new.body.block.args
    values: dict[SSAValue, SSAValue] = dict(zip(grid.body.block.args, coordinates))
    clone(_before(loop), builder, values)
    strips = Strips(builder, first, height) if height else None
    for space, start, result in zip(spaces, loop.iter_args, loop.results):
        start = values.get(start, start)
        if strips:
            total = strips.placeholder(result.type, space.strip(builder, coordinates, first, strips.length))
            values[result] = total if constant_of(start) == 0 else builder.add(start, total)
        else:
            values[result] = space.whole(builder, coordinates, start)
    clone([op for op in grid.body.ops if loop.is_before_in_block(op)], builder, values)
    if strips:
        strips.cut(all_of(tile.StoreOp, new))
    remove_dead_code(new)


def _wanted_parts(grid: tile.GridOp, loop: scf.ForOp) -> int:
    if grid.blocks or not in_strips(grid, loop) or (found := problem_of(grid, loop)) is None:
        return 1
    problem, block = found
    return tile_selection.best(problem, architecture_of(grid), [block]).split


def _split(grid: tile.GridOp, loop: scf.ForOp, parts: int) -> None:
    stores, height = [], None
    if parts <= tile_selection.MAX_SPLIT and in_strips(grid, loop):
        stores, (rows, columns) = all_of(tile.StoreOp, grid), tile.shape_of(loop.result_types[0])
        most = max(STRIP_ELEMENTS // (parts * columns * len(loop.results)), 1)
        stacks = [op.extents[:-1] for op in all_of(tile.WindowOp, grid) if prod(op.extents[:-1]) == rows]
        heights = (height for height in range(most, 0, -1) if rows % height == 0)
        height = next(height for height in heights if all(box_of(stack, height) for stack in stacks))
    spaces = [_Workspace(grid, total, parts, stores) for total in loop.results]
    _compute_parts(grid, loop, spaces, parts)
    _add_parts(grid, loop, spaces, height)
    erase(grid)


@dataclass(frozen=True)
class SplitK(ModulePass):
    """Divide a kernel's K loop among `split` blocks, or among as many as the cost model finds best."""

    name = "tile-split-sums"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        asked = [grid for grid in all_of(tile.GridOp, op) if number_or(grid.split, 1) > 1]
        if asked and not any(map(k_loop_of, asked)):
            raise refuse(
                asked[0],
                f"split is {number_or(asked[0].split, 1)}, but no kernel begins with a loop that only "
                "adds to its variables, which must be matrices; leave `split` out",
            )
        for grid in all_of(tile.GridOp, op):
            if loop := k_loop_of(grid):
                parts = grid.split.data if grid.split else _wanted_parts(grid, loop)
                if parts > 1:
                    grid.split = Number(1)  # The new kernels must not be split again.
                    _split(grid, loop, parts)
