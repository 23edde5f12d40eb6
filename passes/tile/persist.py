"""Turn each grid into a launch: number its points, and deal them out to blocks.

A kernel with tensor cores gets the blocks that the card holds at once, and an ordinary loop over its points:
later passes can then load the next point's tiles under this one's epilogue. Any other gets a block per point.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr, i32
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, tile, warp
from ...dialects.builder import INDEX, Builder, integer_of
from ...dialects.definition import Number
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...hardware.architectures import MAX_BLOCKS, usable_share
from ..marks import CLAIMS, INDEPENDENT, MANAGED, SPLIT, TEAMS
from ..rewriting import all_of, erase, guard, move
from .block_shape import BlockShape, block_shape

BAND = 16  # Rows of tiles walked together: a wave then covers a near square, and rereads little from memory.
MAX_POINTS = MAX_BLOCKS // 2  # A block's 32-bit counter steps past the last point without wrapping.


def _row_major(builder: Builder, number: SSAValue, counts: Sequence[SSAValue]) -> list[SSAValue]:
    positions: list[SSAValue] = []
    for count in reversed(counts[1:]):
        positions.insert(0, builder.apply("rem", number, count))
        number = builder.apply("div", number, count)
    return [number, *positions][: len(counts)]


def _in_bands(builder: Builder, number: SSAValue, counts: Sequence[SSAValue], height: int) -> list[SSAValue]:
    """Down each column of a band of rows, then along the band, then the next band."""
    apply, (*outer, rows, columns) = builder.apply, counts
    *positions, number = _row_major(builder, number, [*outer, builder.mul(rows, columns)])
    size = builder.mul(columns, height)
    first, within = builder.mul(apply("div", number, size), height), apply("rem", number, size)
    even = (integer_of(rows) or 1) % height == 0
    band = height if even else apply("max", apply("min", builder.sub(rows, first), height), 1)
    return [*positions, builder.add(first, apply("rem", within, band)), apply("div", within, band)]


def _from_both_ends(builder: Builder, number: SSAValue, counts: Sequence[SSAValue]) -> list[SSAValue]:
    """Last, first, last but one, second: each two neighbours add up to the same work, the longer first."""
    if len(counts) > 1 and integer_of(counts[-1]) == 1:
        return [*_from_both_ends(builder, number, counts[:-1]), builder.constant(0, i32)]
    apply = builder.apply
    *positions, turn = _row_major(builder, number, counts)
    half = apply("div", turn, 2)
    mirrored = apply("max", builder.sub(builder.sub(counts[-1], 1), half), 0)
    return [*positions, apply("select", apply("eq", apply("rem", turn, 2), 0), mirrored, half)]


def _positions(
    builder: Builder, number: SSAValue, counts: Sequence[SSAValue], shape: BlockShape
) -> list[SSAValue]:
    """Where the cluster's point with this number lies along each axis."""
    if shape.uneven:
        return _from_both_ends(builder, number, counts)
    if shape.banded:
        stacked = shape.cluster if shape.cluster_axis == len(counts) - 2 else 1
        return _in_bands(builder, number, counts, BAND // stacked)
    return _row_major(builder, number, counts)


def _resident_clusters(plan: Builder, grid: tile.GridOp, shape: BlockShape) -> SSAValue:
    cluster, (usable, among) = shape.cluster, usable_share(shape.cluster)
    processors = plan.apply("div", plan.mul(plan.value(host.ProcessorsOp()), usable * shape.resident), among)
    if grid.blocks:
        if grid.blocks.data < cluster:
            raise refuse(grid, f"blocks is {grid.blocks.data}, less than one cluster of {cluster}; raise it")
        processors = plan.apply("min", processors, grid.blocks.data)
    return plan.apply("max", plan.apply("div", processors, cluster), 1)


def _each_point(
    builder: Builder, start: SSAValue, stop: SSAValue, step: SSAValue
) -> tuple[Builder, SSAValue]:
    """Open a loop over the numbers of points."""
    body = Block([scf.YieldOp()], arg_types=[i32])
    builder.insert(scf.ForOp(start, stop, step, [], body)).attributes[INDEPENDENT] = UnitAttr()
    body.args[0].name_hint = "point"
    return builder.at_start(body), body.args[0]


def _move_body(
    builder: Builder,
    grid: tile.GridOp,
    positions: list[SSAValue],
    points: Sequence[SSAValue],
    shape: BlockShape,
) -> None:
    """Run the grid's body at this block's share of its cluster's position."""
    axis, real = shape.cluster_axis, None
    if shape.cluster > 1 and not shape.split:
        rank = builder.convert(builder.value(warp.RankOp(), "rank"), INDEX)
        positions[axis] = builder.add(builder.mul(positions[axis], shape.cluster), rank)
        if (
            integer_of(points[axis]) or 1
        ) % shape.cluster:  # The last cluster along the axis has spare blocks.
            real = builder.apply("lt", positions[axis], points[axis])
            positions[axis] = builder.apply("select", real, positions[axis], 0)
    for point, position, step in zip(grid.body.block.args, positions, grid.steps):
        start = builder.mul(position, step)
        start.name_hint = point.name_hint
        point.replace_all_uses_with(start)
    ops = list(grid.body.ops)
    outputs = [op for op in grid.walk() if isinstance(op, tile.StoreOp | tile.ScatterOp | tile.PrintOp)]
    move(ops, builder)
    if real is not None:  # A spare block that shares loads must keep step, so it skips only its outputs.
        for guarded in [[op] for op in outputs] if shape.in_step else [ops]:
            guard(guarded, real)


def _can_claim(grid: tile.GridOp, shape: BlockShape) -> bool:
    """Claims from the hardware are free. A counter must be cleared, and serves only lone blocks."""
    if "launch control" in architecture_of(grid).features:
        return not grid.blocks
    return shape.unforeseen and shape.cluster == 1


def _persist(grid: tile.GridOp, shape: BlockShape) -> None:
    plan = Builder.before(grid)
    cluster = shape.cluster
    points = [
        plan.ceil_div(plan.apply("max", extent, 0), step) for extent, step in zip(grid.extents, grid.steps)
    ]
    counts = [plan.ceil_div(n, cluster) if axis == shape.cluster_axis else n for axis, n in enumerate(points)]
    total = reduce(plan.mul, counts, plan.constant(1))
    if integer_of(few := plan.apply("le", total, MAX_POINTS // cluster)) != 1:
        plan.insert(host.AssertOp(few, f"a grid has at most {MAX_POINTS} points; use larger tiles"))

    clusters = turns = plan.ceil_div(total, 2) if shape.uneven else total
    if shape.persistent and shape.unforeseen:
        clusters = plan.apply("min", turns, _resident_clusters(plan, grid, shape))
    elif shape.persistent:  # The fewest blocks that need no more waves: the others would only draw power.
        waves = plan.apply("max", plan.ceil_div(turns, _resident_clusters(plan, grid, shape)), 1)
        clusters = plan.ceil_div(turns, waves)
    counts = [plan.convert(count, i32) for count in counts]
    total, turns, stride = (plan.convert(value, i32) for value in (total, turns, clusters))
    stages = grid.stages and grid.stages.data
    launch = plan.insert(
        host.LaunchOp(grid.label.data, plan.mul(clusters, cluster), shape.warps, cluster, stages)
    )
    launch.attributes[MANAGED] = UnitAttr()
    if shape.persistent and _can_claim(grid, shape):
        launch.attributes[CLAIMS] = UnitAttr()
    if shape.teams:
        launch.attributes[TEAMS] = UnitAttr()
    if shape.split:
        launch.attributes[SPLIT] = Number(shape.split)

    builder = plan.at_end(launch.body.block)
    number = builder.apply("div", builder.value(warp.BlockOp(), "block"), cluster)
    if shape.persistent:
        builder, number = _each_point(builder, number, turns, stride)
    if shape.uneven:
        first = builder.mul(number, 2)
        last = builder.apply("min", builder.add(first, 2), total)
        builder, number = _each_point(builder, first, last, builder.constant(1, i32))
    positions = [builder.convert(position, INDEX) for position in _positions(builder, number, counts, shape)]
    _move_body(builder, grid, positions, points, shape)
    erase(grid)


@dataclass(frozen=True)
class Persist(ModulePass):
    """Choose each kernel's warps, cluster and blocks, and order its points for L2 and for even work.

    `balance=false` keeps the grid's own order where the work of a point grows along it.
    """

    name = "tile-persist"
    balance: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            shape = block_shape(grid)
            _persist(grid, replace(shape, uneven=shape.uneven and self.balance))
