"""Split-K: share a long accumulating loop among blocks, when a kernel has too few points to fill the card.

    tile.grid (points) { before; sums = the loop; after }

becomes two kernels and a workspace:

    tile.grid (parts, points)  { before; one part of the loop, from zero; store its sums }
    tile.grid (points, strips) { before; sums = the start + all the parts; after }

The parts are added in a fixed order and with no atomics, so equal calls give equal bits. The workspace is an
ordinary temporary of the plan. If `after` works element by element, the second kernel cuts each tile into
strips of rows, so that it has many blocks too, and the workspace ends where the stored arrays do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, tile
from ...dialects.builder import Builder, constant_of, integer_of
from ...dialects.definition import Number
from ...dialects.levels import architecture_of
from ...hardware import choosing
from ...hardware.architectures import VECTOR_BYTES
from ..analysis.flow import is_inside
from ..analysis.sums import problem_of, summing_loop
from ..rewriting import all_of, clone, erase, remove_dead_code
from .strips import Strips, in_strips

STRIP_ELEMENTS = 4096  # Of all its parts together: 32 for each thread of 4 warps.


def _follows(grid: tile.GridOp, axis: int, store: tile.StoreOp, count: SSAValue) -> bool:
    """Whether the tiles that the points along an axis store lie side by side, from the start of the array."""
    at, extent = store.at[store.axes.data[axis]], tile.shape_of(store.value.type)[axis]
    side_by_side = at is grid.body.block.args[axis] and integer_of(grid.steps[axis]) == extent
    alone = (integer_of(at), integer_of(count)) == (0, 1)
    return (side_by_side or alone) and not is_inside(store.view, grid)


class _Workspace:
    """Every part of one sum at every point, as [part, *the grid's leading axes, rows, columns]."""

    def __init__(
        self, grid: tile.GridOp, total: SSAValue, parts: int, stores: Sequence[tile.StoreOp]
    ) -> None:
        plan, self.steps, self.shape = Builder.before(grid), list(grid.steps), tile.shape_of(total.type)
        counts = [plan.ceil_div(plan.apply("max", x, 0), step) for x, step in zip(grid.extents, grid.steps)]
        sizes = [plan.constant(parts), *self._scaled(plan, counts, 1)]
        for axis in range(-min(len(counts), 2), 0):
            if stores and all(_follows(grid, axis, op, counts[axis]) for op in stores):
                ends = (plan.dim(op.view, op.axes.data[axis]) for op in stores)
                sizes[axis] = plan.apply("min", sizes[axis], reduce(partial(plan.apply, "max"), ends))
        # Never empty, and with rows of whole vectors: then the kernels need no variant for other workspaces.
        run = VECTOR_BYTES // tile.format_of(total.type).bytes
        *sizes, width = (plan.apply("max", size, 1) for size in sizes)
        sizes.append(plan.mul(plan.ceil_div(width, run), run))
        type = tile.ViewType([integer_of(size) for size in sizes], tile.element_of(total.type))
        memory = plan.value(host.AllocOp(type, [x for x in sizes if integer_of(x) is None]))
        self.view = plan.value(tile.AssumeOp(memory, len(sizes) - 1, VECTOR_BYTES), "parts")
        self.parts, self.axes = parts, [len(sizes) - 2, len(sizes) - 1]

    def _scaled(self, builder: Builder, counts: Sequence[SSAValue], missing: int) -> list[SSAValue]:
        *outer, down, across = builder.indices([*[missing] * (2 - len(counts)), *counts])
        return [*outer, builder.mul(down, self.shape[0]), builder.mul(across, self.shape[1])]

    def _corner(self, builder: Builder, points: Sequence[SSAValue]) -> list[SSAValue]:
        return self._scaled(
            builder, [builder.apply("div", x, step) for x, step in zip(points, self.steps)], 0
        )

    def store(self, builder: Builder, value: SSAValue, part: SSAValue, points: Sequence[SSAValue]) -> None:
        builder.insert(tile.StoreOp(value, self.view, [part, *self._corner(builder, points)], self.axes))

    def strip(self, builder: Builder, points: Sequence[SSAValue], first: SSAValue, rows: int) -> SSAValue:
        """So many rows of a point's sum. All their parts are loaded at once."""
        *outer, top, left = self._corner(builder, points)
        at, shape = [builder.constant(0), *outer, builder.add(top, first), left], (rows, self.shape[1])
        loaded = builder.value(tile.LoadOp(self.view, at, [0, *self.axes], (self.parts, *shape)))
        return builder.reshape(builder.value(tile.ReduceOp("add", loaded, 0)), shape)

    def whole(self, builder: Builder, points: Sequence[SSAValue], start: SSAValue) -> SSAValue:
        """A point's sum, added to `start` one part after another."""
        corner = self._corner(builder, points)

        def add(builder: Builder, part: SSAValue, sums: Sequence[SSAValue]) -> list[SSAValue]:
            loaded = builder.value(tile.LoadOp(self.view, [part, *corner], self.axes, self.shape))
            return [builder.add(sums[0], loaded)]

        return builder.loop(0, self.parts, 1, [start], add)[0]


def _before(loop: scf.ForOp) -> list[Operation]:
    assert loop.parent is not None
    return [op for op in loop.parent.ops if op.is_before_in_block(loop)]


def _compute_parts(grid: tile.GridOp, loop: scf.ForOp, spaces: Sequence[_Workspace], parts: int) -> None:
    plan = Builder.before(grid)
    extents, steps = [plan.constant(parts), *grid.extents], [plan.constant(1), *grid.steps]
    new = plan.insert(tile.GridOp(grid.label.data, extents, steps))
    new.properties |= grid.properties
    builder, (part, *points) = plan.at_end(new.body.block), new.body.block.args
    part.name_hint = "part"
    values: dict[SSAValue, SSAValue] = dict(zip(grid.body.block.args, points))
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
        space.store(builder, result, part, points)
    remove_dead_code(new)


def _add_parts(grid: tile.GridOp, loop: scf.ForOp, spaces: Sequence[_Workspace], height: int | None) -> None:
    """`height` is that of a strip, or None to keep the tiles whole."""
    plan, rows = Builder.before(grid), spaces[0].shape[0]
    extents = [*grid.extents, plan.constant(rows if height else 1)]
    new = plan.insert(
        tile.GridOp(f"sum_{grid.label.data}", extents, [*grid.steps, plan.constant(height or 1)])
    )
    new.blocks, new.split = grid.blocks, grid.split
    builder, (*points, first) = plan.at_end(new.body.block), new.body.block.args
    values: dict[SSAValue, SSAValue] = dict(zip(grid.body.block.args, points))
    clone(_before(loop), builder, values)
    strips = Strips(builder, first, height) if height else None
    for space, start, result in zip(spaces, loop.iter_args, loop.results):
        start = values.get(start, start)
        if strips:
            total = strips.standing_for(result.type, space.strip(builder, points, first, strips.height))
            values[result] = total if constant_of(start) == 0 else builder.add(start, total)
        else:
            values[result] = space.whole(builder, points, start)
    clone([op for op in grid.body.ops if loop.is_before_in_block(op)], builder, values)
    if strips:
        strips.cut(all_of(tile.StoreOp, new))
    remove_dead_code(new)


def _wanted_parts(grid: tile.GridOp, loop: scf.ForOp) -> int:
    if grid.blocks or not in_strips(grid, loop) or (found := problem_of(grid, loop)) is None:
        return 1
    problem, block = found
    return choosing.best(problem, architecture_of(grid), [block]).split


def _split(grid: tile.GridOp, loop: scf.ForOp, parts: int) -> None:
    stores, height = [], None
    if parts <= choosing.MAX_SPLIT and in_strips(grid, loop):
        stores, (rows, columns) = all_of(tile.StoreOp, grid), tile.shape_of(loop.result_types[0])
        most = max(STRIP_ELEMENTS // (parts * columns * len(loop.results)), 1)
        height = next(height for height in range(most, 0, -1) if rows % height == 0)
    spaces = [_Workspace(grid, total, parts, stores) for total in loop.results]
    _compute_parts(grid, loop, spaces, parts)
    _add_parts(grid, loop, spaces, height)
    erase(grid)


@dataclass(frozen=True)
class SplitSums(ModulePass):
    """Share a kernel's accumulating loop among `split` blocks, or as many as the cost model finds best."""

    name = "tile-split-sums"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            if loop := summing_loop(grid):
                parts = grid.split.data if grid.split else _wanted_parts(grid, loop)
                if parts > 1:
                    grid.split = Number(1)  # The parts are not to be split again.
                    _split(grid, loop, parts)
