"""The kernels of a host plan as stages: their work tiles, and which of them can share their code."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from operator import mul

import numpy as np
from xdsl.dialects import arith, scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from ....dialects import host, tile
from ....dialects.builder import FOLDS, Builder, integer_of
from ....dialects.definition import number_or
from ....dialects.location import refuse
from ...analysis.alignment import alignment_of
from ...analysis.effects import is_pure
from ...analysis.flow import ancestors, ops_of, steps_of, terminator, work_tiles_along
from ...analysis.memory import accessed_view, roots, written_roots
from ...analysis.ordering import polling_loads, spins
from ...rewriting import all_of, body_of, guard, move, replace
from ..ordered import resident_blocks
from ..prefetching import read_bytes
from .footprints import StageFootprint, footprints_of

REMEDY = "compile with merge=False"
MAX_STAGES = 1024
MAX_WORK_TILES = 2**17
# Each work tile costs a ticket, a wait and a signal, so a level has about one for each block. A long level
# has several, so that little time is lost if the GPU runs fewer blocks than expected.
LONG_RUN, MAX_WAVES = 8, 4
TILE_BYTES = 2**15  # A block could load this much in the time that it waits for one of a stage's own tiles.


def _unroll(loop: scf.ForOp) -> None:
    if (counts := steps_of(loop)) is None:
        raise refuse(loop, f"a loop over kernels can be merged only if its bounds are constants; {REMEDY}")
    if len(counts) > MAX_STAGES:
        raise refuse(loop, f"this loop runs {len(counts)} times, and {MAX_STAGES} can be merged; {REMEDY}")
    builder, body, carried = Builder.before(loop), loop.body.block, list(loop.iter_args)
    for count in counts:
        values: dict[SSAValue, SSAValue] = dict(
            zip(body.args, [builder.constant(count, loop.lb.type), *carried])
        )
        for op in body_of(body):
            operands, function = [values.get(x, x) for x in op.operands], tile.function_of(op)
            if function in FOLDS and None not in map(integer_of, operands):  # Offsets must stay constants.
                values[op.results[0]] = builder.apply(function, *operands)
            else:
                builder.insert(op.clone(values))
        carried = [values.get(x, x) for x in terminator(body).operands]
    replace(loop, *carried)


def _predicate(branch: scf.IfOp) -> None:
    """Move a branch's kernels out of it. Their work tiles then test its condition, and may do nothing."""
    builder = Builder.before(branch)
    for region, condition in zip(branch.regions, (branch.cond, builder.apply("xor", branch.cond, 1))):
        ops = body_of(region.block) if region.blocks else []
        inner = [x for op in ops for x in ops_of(op)]
        if any(
            isinstance(x, host.AssertOp | host.ReadOp) or (isinstance(x, tile.AssumeOp) and not x.likely)
            for x in inner
        ):
            raise refuse(
                branch, f"the host checks or reads arrays under this branch, so it cannot be merged; {REMEDY}"
            )
        for grid in (x for x in inner if isinstance(x, tile.GridOp)):
            guard(list(grid.body.ops), condition)
        move(ops, builder)


def kernels_of(function: FuncOp) -> list[tile.GridOp]:
    """The kernels in the order in which they run. None is left in a loop or a branch of the host plan."""
    while True:
        grids = all_of(tile.GridOp, function)
        if len(grids) > MAX_STAGES:
            raise refuse(grids[MAX_STAGES], f"at most {MAX_STAGES} kernels can be merged; {REMEDY}")
        around = next((path for grid in grids if (path := list(ancestors(grid, function)))), None)
        if around is None or (len(grids) == 1 and all(isinstance(op, scf.IfOp) for op in around)):
            return grids
        if isinstance(outermost := around[-1], scf.ForOp):
            _unroll(outermost)
        elif isinstance(outermost, scf.IfOp):
            _predicate(outermost)
        else:
            raise refuse(outermost, f"a `while` loop over kernels cannot be merged; {REMEDY}")


def identity(value: SSAValue) -> Hashable:
    """A key that is equal for values which pure ops compute in the same way from the same inputs."""
    if isinstance(op := value.owner, Operation) and is_pure(op) and op.name != "host.constant":
        return op.name, value.type, *op.properties.items(), *map(identity, op.operands)
    return value


@dataclass(eq=False)
class Stage:
    """One kernel. Each work tile of the merged kernel is a run of `run` consecutive work tiles of `grid`."""

    grid: tile.GridOp
    counts: list[int]
    """The number of the grid's own work tiles along each of its axes."""
    run: int
    first: int
    """The number, in the merged kernel, of its first work tile."""
    level_end: int
    """The number of the first work tile after its *level*, the stages that can run side by side with it."""

    @property
    def starts(self) -> np.ndarray:
        """The number, in the grid, of the work tile that begins each run."""
        return np.arange(0, prod(self.counts), self.run)

    @property
    def work_tiles(self) -> range:
        return range(self.first, self.first - (-prod(self.counts) // self.run))

    @cached_property
    def footprints(self) -> list[StageFootprint]:
        return [x.over_runs(self.starts) for x in footprints_of(self.grid, self.counts)]

    @cached_property
    def ops(self) -> list[Operation]:
        """The body's ops without its constants, which may lie anywhere in the function."""
        return [op for op in ops_of(self.grid)[1:] if not isinstance(op, arith.ConstantOp)]

    def views(self) -> list[SSAValue]:
        """The views of the host plan that the body uses, in order."""
        made = {result for op in self.ops for result in op.results}
        made |= {x for op in self.ops for region in op.regions for block in region.blocks for x in block.args}
        used = (x for op in self.ops for x in op.operands if isinstance(x.type, tile.ViewType))
        return [x for x in dict.fromkeys(used) if x not in made]

    def fixed_coordinates(self) -> Iterator[tuple[Operation, int]]:
        """Each operand that is a window's constant position on an axis along which it does not extend."""
        for op in self.ops:
            if isinstance(op, tile.WindowOp):
                for axis, at in enumerate(op.at):
                    if axis not in op.axes.data and integer_of(at) is not None:
                        yield op, 1 + axis

    @cached_property
    def kind(self) -> Hashable:
        """Equal for stages that differ only in their views and in their fixed coordinates."""
        views, fixed = self.views(), set(self.fixed_coordinates())
        numbers = {x: number for number, x in enumerate((*self.grid.body.block.args, *views))}
        parts: list[Hashable] = [(*self.counts, *map(identity, self.grid.steps))]
        parts += [(x.type, alignment_of(x, likely=True)) for x in views]
        for op in self.ops:
            blocks = [block for region in op.regions for block in region.blocks]
            defined = [*op.results, *(x for block in blocks for x in block.args)]
            operands = (
                None if (op, i) in fixed else numbers[x] if x in numbers else identity(x)
                for i, x in enumerate(op.operands)
            )
            parts.append(
                (
                    op.name,
                    *operands,
                    *op.properties.items(),
                    *op.attributes.items(),
                    *(x.type for x in defined),
                    len(blocks),
                )
            )
            numbers.update({x: len(numbers) + offset for offset, x in enumerate(defined)})
        return tuple(parts)


def _counts(grid: tile.GridOp) -> list[int]:
    """The number of work tiles along each axis of a kernel, which must be fit to be a stage."""
    loops = all_of(scf.WhileOp, grid)
    if all_of(tile.WaitOp, grid) or polling_loads(grid) or any(map(spins, loops)):
        raise refuse(grid, f"this kernel's blocks wait for others already, so it cannot be merged; {REMEDY}")
    if number_or(grid.cluster, 1) > 1:
        raise refuse(grid, f"a merged kernel has no clusters; leave `cluster` out, or {REMEDY}")
    if len(counts := [count for count in work_tiles_along(grid) if count is not None]) < len(grid.extents):
        raise refuse(
            grid,
            "the size of this kernel is not known until it is called, so it cannot be merged; "
            f"give the program static shapes, or {REMEDY}",
        )
    return counts


def _levels(grids: Sequence[tile.GridOp]) -> list[list[tile.GridOp]]:
    """Groups of kernels that are independent of one another. A kernel may move up past one whole group."""
    levels: list[list[tile.GridOp]] = []
    written = {grid: written_roots(grid) for grid in grids}
    used = {
        grid: {root for op in ops_of(grid) if (view := accessed_view(op)) for root in roots(view)}
        for grid in grids
    }
    for grid in grids:
        place = len(levels)
        while place > max(len(levels) - 2, 0) and not any(
            written[x] & used[grid] or used[x] & written[grid] for x in levels[place - 1]
        ):
            place -= 1
        levels[place : place + 1] = [[*(levels[place] if place < len(levels) else ()), grid]]
    return levels


def _runs(level: Sequence[tile.GridOp], totals: Sequence[int]) -> list[int]:
    """The shortest runs, of about equal bytes, that divide a level's work tiles among the blocks."""
    blocks = min(map(resident_blocks, level))
    waves = min(max(sum(totals) // (blocks * LONG_RUN), 1), MAX_WAVES)
    sizes = [TILE_BYTES + sum(read_bytes(op, grid) for op in all_of(tile.LoadOp, grid)) for grid in level]

    def runs_within(size: int) -> list[int]:
        return [min(max(size // own, 1), total) for own, total in zip(sizes, totals)]

    def fits(size: int) -> bool:
        return sum(-(-total // run) for total, run in zip(totals, runs_within(size))) <= blocks * waves

    return runs_within(bisect_left(range(max(map(mul, sizes, totals))), True, key=fits))


def stages_of(grids: Sequence[tile.GridOp]) -> list[Stage]:
    """A stage for each kernel that has any work."""
    counts, stages, first = {grid: _counts(grid) for grid in grids}, list[Stage](), 0
    for level in _levels([grid for grid in grids if prod(counts[grid])]):
        totals = [prod(counts[grid]) for grid in level]
        runs = _runs(level, totals)
        end = first + sum(-(-total // run) for total, run in zip(totals, runs))
        if end > MAX_WORK_TILES:
            raise refuse(level[0], f"a merged kernel has at most {MAX_WORK_TILES} work tiles; {REMEDY}")
        for grid, run in zip(level, runs):
            stages.append(Stage(grid, counts[grid], run, first, end))
            first = stages[-1].work_tiles.stop
    return stages
