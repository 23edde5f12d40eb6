"""Turn each grid into a launch: number its work tiles, and assign them to blocks.

A kernel that uses the tensor cores becomes persistent. It gets as many blocks as the GPU holds at once, and
each block runs an ordinary loop over its work tiles. Later passes can then load the next work tile's operands
during this one's epilogue. Any order is legal, because the work tiles of a grid are independent.

Any other kernel gets one block for each work tile, and so does a kernel that waits for other blocks. If those
blocks might not all be resident at once, a watchdog bounds the waits. An `ordered` grid is the exception:
it is persistent, and `async-claim-points` hands out its work tiles in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, i32
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, tile, warp
from ...dialects.builder import INDEX, Builder, integer_of
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...dialects.schedule import REMARKS, LaunchSchedule, LoopSchedule, add_remark
from ...hardware.architectures import MAX_BLOCKS, usable_share
from ..analysis.flow import ops_of
from ..analysis.memory import GLOBAL_WRITES, roots
from ..analysis.ordering import waiting_ops
from ..rewriting import all_of, erase, guard, move
from .block_shape import BlockShape, block_shape
from .ordered import blocks_per_processor
from .prefetching import work_tiles_of

# The rows of tiles in one group of the grouped rasterisation. A wave of blocks then covers a nearly square
# region, and rereads little from memory.
RASTER_GROUP = 16
# A block's 32-bit counter can then step past the last work tile without overflowing.
MAX_WORK_TILES = MAX_BLOCKS // 2


def row_major(builder: Builder, number: SSAValue, counts: Sequence[SSAValue]) -> list[SSAValue]:
    positions: list[SSAValue] = []
    for count in reversed(counts[1:]):
        positions.insert(0, builder.apply("rem", number, count))
        number = builder.apply("div", number, count)
    return [number, *positions][: len(counts)]


def _grouped_raster(
    builder: Builder, number: SSAValue, counts: Sequence[SSAValue], height: int
) -> list[SSAValue]:
    """Grouped rasterisation: go down each column of a group of rows, then across, then to the next group."""
    apply, (*outer, rows, columns) = builder.apply, counts
    *positions, number = row_major(builder, number, [*outer, builder.mul(rows, columns)])
    size = builder.mul(columns, height)
    first, within = builder.mul(apply("div", number, size), height), apply("rem", number, size)
    even = (integer_of(rows) or 1) % height == 0
    group_rows = height if even else apply("max", apply("min", builder.sub(rows, first), height), 1)
    return [
        *positions,
        builder.add(first, apply("rem", within, group_rows)),
        apply("div", within, group_rows),
    ]


def _from_both_ends(builder: Builder, number: SSAValue, counts: Sequence[SSAValue]) -> list[SSAValue]:
    """Visit the last tile, the first, the last but one, the second, and so on.

    When work grows along the axis, each such pair adds up to the same amount, and the longer tile runs first.
    """
    if len(counts) > 1 and integer_of(counts[-1]) == 1:
        return [*_from_both_ends(builder, number, counts[:-1]), builder.constant(0, i32)]
    apply = builder.apply
    *positions, round_number = row_major(builder, number, counts)
    half = apply("div", round_number, 2)
    mirrored = apply("max", builder.sub(builder.sub(counts[-1], 1), half), 0)
    return [*positions, apply("select", apply("eq", apply("rem", round_number, 2), 0), mirrored, half)]


def _positions(
    builder: Builder, number: SSAValue, counts: Sequence[SSAValue], shape: BlockShape
) -> list[SSAValue]:
    """The position, along each grid axis, of the cluster's work tile with this number."""
    if shape.uneven:
        return _from_both_ends(builder, number, counts)
    if shape.grouped_raster:
        stacked = shape.cluster if shape.cluster_axis == len(counts) - 2 else 1
        return _grouped_raster(builder, number, counts, RASTER_GROUP // stacked)
    if not shape.persistent:  # A block exists only if no count is 0. Its divisions then need no signs.
        counts = [builder.apply("max", count, 1) for count in counts]
    return row_major(builder, number, counts)


def _resident_clusters(plan: Builder, grid: tile.GridOp, shape: BlockShape) -> SSAValue:
    cluster, (usable, among) = shape.cluster, usable_share(shape.cluster)
    processors = plan.apply("div", plan.mul(plan.value(host.ProcessorsOp()), usable * shape.resident), among)
    if grid.blocks:
        if grid.blocks.data < cluster:
            raise refuse(grid, f"blocks is {grid.blocks.data}, less than one cluster of {cluster}; raise it")
        processors = plan.apply("min", processors, grid.blocks.data)
    return plan.apply("max", plan.apply("div", processors, cluster), 1)


def _each_work_tile(
    builder: Builder, start: SSAValue, stop: SSAValue, step: SSAValue
) -> tuple[Builder, SSAValue]:
    """Insert a loop over work tile numbers, and return a builder for its body and its counter."""
    body = Block([scf.YieldOp()], arg_types=[i32])
    LoopSchedule.work_tiles.set(builder.insert(scf.ForOp(start, stop, step, [], body)))
    body.args[0].name_hint = "point"
    return builder.at_start(body), body.args[0]


def _move_body(
    builder: Builder,
    grid: tile.GridOp,
    positions: list[SSAValue],
    tile_counts: Sequence[SSAValue],
    shape: BlockShape,
) -> None:
    """Move the grid's body into the launch, at this block's position within its cluster's work."""
    axis, in_range = shape.cluster_axis, None
    if shape.cluster > 1 and not shape.split:
        rank = builder.convert(builder.value(warp.RankOp(), "rank"), INDEX)
        positions[axis] = builder.add(builder.mul(positions[axis], shape.cluster), rank)
        tiles = integer_of(tile_counts[axis]) or 1
        if tiles % shape.cluster:  # The last cluster along the axis may have spare blocks.
            in_range = builder.apply("lt", positions[axis], tile_counts[axis])
            positions[axis] = builder.apply("select", in_range, positions[axis], 0)
    for coordinate, position, step in zip(grid.body.block.args, positions, grid.steps):
        start = builder.mul(position, step)
        start.name_hint = coordinate.name_hint
        coordinate.replace_all_uses_with(start)
    ops = list(grid.body.ops)
    outputs = [op for op in ops_of(grid) if isinstance(op, tile.StoreOp | tile.ScatterOp | tile.PrintOp)]
    move(ops, builder)
    # A spare block that shares loads must stay in lockstep, so it skips only its outputs.
    if in_range is not None:
        for guarded in [[op] for op in outputs] if shape.in_lockstep else [ops]:
            guard(guarded, in_range)


def _can_schedule_dynamically(grid: tile.GridOp, shape: BlockShape) -> bool:
    """Cluster launch control costs nothing. An atomic counter must be cleared, and cannot serve clusters."""
    if "launch control" in architecture_of(grid).features:
        return not grid.blocks
    return shape.data_dependent and shape.cluster == 1


def _waits_for_itself(grid: tile.GridOp) -> bool:
    """Whether the kernel's blocks wait for one another, rather than only for another kernel or the host."""
    polls = [op for wait in waiting_ops(grid) for op in all_of(tile.AtomicAccess, wait)]
    if not polls:
        return False
    watched = {root for op in polls for root in roots(op.view)}
    writes = (op for op in ops_of(grid) if isinstance(op, GLOBAL_WRITES) and op not in polls)
    return any(roots(op.view) & watched for op in writes)


def _record_schedule(launch: host.LaunchOp, grid: tile.GridOp, shape: BlockShape) -> None:
    LaunchSchedule.managed.set(launch)
    for op in ops_of(grid):  # Earlier passes leave their remarks on the ops that they are about.
        if isinstance(remark := op.attributes.pop(REMARKS, None), StringAttr):
            add_remark(launch, remark.data)
    if grid.ordered:
        LaunchSchedule.ordered.set(launch)
    elif shape.persistent and _can_schedule_dynamically(grid, shape):
        LaunchSchedule.dynamic_tiles.set(launch)
    if grid.loads_early:
        LaunchSchedule.loads_early.set(launch)
    if shape.ping_pong:
        LaunchSchedule.ping_pong.set(launch)
    if shape.split:
        LaunchSchedule.split_axis.set(launch, shape.split)


def _persist(grid: tile.GridOp, shape: BlockShape) -> None:
    plan = Builder.before(grid)
    cluster = shape.cluster
    tile_counts = [
        plan.ceil_div(plan.apply("max", extent, 0), step) for extent, step in zip(grid.extents, grid.steps)
    ]
    counts = [
        plan.ceil_div(n, cluster) if axis == shape.cluster_axis else n for axis, n in enumerate(tile_counts)
    ]
    total = reduce(plan.mul, counts, plan.constant(1))
    if integer_of(few := plan.apply("le", total, MAX_WORK_TILES // cluster)) != 1:
        plan.insert(host.AssertOp(few, f"a grid has at most {MAX_WORK_TILES} work tiles; use larger tiles"))

    clusters = rounds = together = total
    if shape.uneven:  # Pairing the work tiles of a single wave would leave half of the GPU idle.
        together = plan.apply("select", plan.apply("gt", total, _resident_clusters(plan, grid, shape)), 2, 1)
        clusters = rounds = plan.ceil_div(total, together)
        together = plan.convert(together, i32)
    if shape.persistent and shape.data_dependent:
        clusters = plan.apply("min", rounds, _resident_clusters(plan, grid, shape))
    elif shape.persistent:  # Use the fewest blocks that need no extra wave. More would only draw power.
        waves = plan.apply("max", plan.ceil_div(rounds, _resident_clusters(plan, grid, shape)), 1)
        clusters = plan.ceil_div(rounds, waves)
    may_hang = _waits_for_itself(grid) and not grid.ordered
    oversubscribed = plan.apply("gt", total, _resident_clusters(plan, grid, shape)) if may_hang else None
    counts = [plan.convert(count, i32) for count in counts]
    total, rounds, stride = (plan.convert(value, i32) for value in (total, rounds, clusters))
    stages = grid.stages and grid.stages.data
    launch = plan.insert(
        host.LaunchOp(grid.label.data, plan.mul(clusters, cluster), shape.warps, cluster, stages)
    )
    launch.resident = grid.resident
    _record_schedule(launch, grid, shape)

    builder = plan.at_end(launch.body.block)
    if oversubscribed:
        builder.insert(warp.WatchdogOp(oversubscribed))
    number = builder.apply("div", builder.value(warp.BlockOp(), "block"), cluster)
    if grid.launches_next:
        builder.insert(tile.LaunchNextOp())
    if shape.persistent:
        builder, number = _each_work_tile(builder, number, rounds, stride)
    if shape.uneven:
        first = builder.mul(number, together)
        last = builder.apply("min", builder.add(first, together), total)
        builder, number = _each_work_tile(builder, first, last, builder.constant(1, i32))
    positions = [builder.convert(position, INDEX) for position in _positions(builder, number, counts, shape)]
    _move_body(builder, grid, positions, tile_counts, shape)
    erase(grid)


@dataclass(frozen=True)
class Persist(ModulePass):
    """Choose each kernel's warps, cluster and blocks, and order its work tiles for L2 reuse and even load.

    `balance=false` keeps the grid's own order even where the work per tile grows along an axis.
    """

    name = "tile-persist"
    balance: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            shape = block_shape(grid)
            if grid.ordered:
                shape = BlockShape(
                    shape.warps, True, data_dependent=True, resident=blocks_per_processor(grid)
                )
            one_wave = 0 < work_tiles_of(grid) <= architecture_of(grid).processors and not grid.blocks
            _persist(grid, replace(shape, uneven=shape.uneven and self.balance and not one_wave))
