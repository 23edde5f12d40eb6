"""Keep weights flowing while a kernel waits for the work before it.

Between separate kernels, the earlier one lets the later one start early, and that one loads its first weights
before it waits for the earlier to end. Work that was queued before the program's call may write any argument.
So the first kernel of such a chain lets the next start only after its own wait, when all that work has ended.

A stage of a merged kernel that has no producer role prefetches its weights into L2 instead.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder, integer_of
from ...dialects.levels import architecture_of
from ..analysis.alignment import alignment_of
from ..analysis.effects import is_pure
from ..analysis.flow import (
    ancestors,
    control_dependences,
    controls,
    definer,
    dependencies,
    is_inside,
    steps_of,
    tile_bytes,
    work_tiles_along,
)
from ..analysis.masks import masks_in
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..rewriting import all_of, backward_slice, body_of, clone, copy_iteration, move, replace
from .block_shape import BLOCK_ELEMENTS, largest_tile

LEAST_TILE_BYTES = 2**11  # A smaller tile is a vector that many blocks share.
BLOCK_BYTES = 2**14  # What a block loads before it waits: 32 registers for each thread of four warps.
LEAST_WEIGHT_BYTES = 2**21  # A smaller kernel ends before an early start could matter.
# With fewer blocks for each multiprocessor, those that start early would crowd onto the idle ones.
LEAST_BLOCKS = 3
THIN = 64  # A matmul with so few rows waits for its weights, and not for the tensor cores.
SMALL_BLOCKS = 4  # For each multiprocessor, in a kernel that counts as small.
MOST_PASSED = 4  # The small kernels in a row that start early for the sake of one that follows them.


def _weight_loads(grid: tile.GridOp) -> list[tile.LoadOp]:
    """The large loads of arguments whose windows differ among work tiles, and are known from the start."""
    written, coordinates = written_roots(grid), set[SSAValue](grid.body.block.args)

    def is_weight(load: tile.LoadOp) -> bool:
        arrays, around = roots(load.view), list(ancestors(load, grid))
        if (
            tile_bytes(load.result) < LEAST_TILE_BYTES
            or alignment_of(load.view, likely=True).unit not in load.axes.data
        ):
            return False
        if arrays & written or not all(isinstance(x, BlockArgument) for x in arrays):
            return False
        # A mask may hide most of a loop's tiles, and those must not be read.
        loops = [op for op in around if not isinstance(op, scf.IfOp)]
        if len(loops) > 1 or not all(isinstance(op, scf.ForOp) and not masks_in(op) for op in loops):
            return False
        inputs = [load.view, *load.at, *control_dependences(load, grid)]
        needed = {x for x in dependencies(inputs, lambda x: not is_inside(x, grid)) if is_inside(x, grid)}
        counters = {op.regions[0].block.args[0] for op in loops}
        computed = all(is_pure(definer(x)) for x in needed - coordinates - counters)
        return computed and not needed.isdisjoint(coordinates)

    return list(filter(is_weight, all_of(tile.LoadOp, grid)))


def prefetch_weights(
    builder: Builder, grid: tile.GridOp, values: dict[SSAValue, SSAValue], budget: int
) -> None:
    """Prefetch about the first `budget` bytes of a work tile's weights. `values` replaces some of its own."""

    def emit(builder: Builder, path: Sequence[Operation], values: dict[SSAValue, SSAValue]) -> list[SSAValue]:
        """`path` leads from the grid's body to one load."""
        op, *rest = path
        inputs = op.operands[:3] if isinstance(op, scf.ForOp) else op.operands
        values = dict(values)
        clone(
            backward_slice(inputs, lambda x: grid.is_ancestor(x) and x.results[0] not in values),
            builder,
            values,
        )
        first, *others = (values.get(x, x) for x in inputs)
        if isinstance(op, tile.LoadOp):
            builder.insert(tile.PrefetchOp(first, others[: len(op.at)], op.axes.data, op.extents))
        elif isinstance(op, scf.ForOp):
            (stop, step), counter = others, op.body.block.args[0]
            trips = max(budget // sum(tile_bytes(x.result) for x in loads if op.is_ancestor(x)), 1)
            stop = builder.apply("min", stop, builder.add(first, builder.mul(step, trips)))
            builder.loop(first, stop, step, [], lambda inner, k, _: emit(inner, rest, values | {counter: k}))
        else:
            sides = [lambda inner: emit(inner, rest, values), lambda _: []]
            builder.branch(first, *(sides if op.regions[0].is_ancestor(rest[0]) else sides[::-1]))
        return []

    loads = _weight_loads(grid)
    for load in loads:
        emit(builder, [*reversed(list(ancestors(load, grid))), load], values)


def work_tiles_of(grid: tile.GridOp) -> int:
    """The number of a grid's work tiles, or 0 if that is not known."""
    return prod(count or 0 for count in work_tiles_along(grid))


def _is_simple(grid: tile.GridOp) -> bool:
    """Whether a kernel has work, no hints yet, and blocks that neither wait for others nor share a tile."""
    has_hints = grid.launches_next or any(all_of(x, grid) for x in (tile.LaunchNextOp, tile.AwaitPreviousOp))
    if has_hints or grid.blocks or ordering_ops(grid) or not work_tiles_of(grid):
        return False
    if tensor_core_matmuls(grid):
        return "wgmma" in architecture_of(grid).features
    return largest_tile(grid) <= BLOCK_ELEMENTS and not (grid.cluster or all_of(tile.MatmulOp, grid))


def read_bytes(load: tile.LoadOp, grid: tile.GridOp) -> int:
    """What a load reads in one work tile. A loop of unknown length counts as one step."""
    loops = [map(integer_of, controls(op)) for op in ancestors(load, grid) if isinstance(op, scf.ForOp)]
    return tile_bytes(load.result) * prod(len(range(a or 0, b or 1, step or 1)) for a, b, step in loops)


def _streams_weights(grid: tile.GridOp) -> bool:
    """Whether a kernel reduces large arguments to little, as a matrix-vector product does."""
    if matmuls := tensor_core_matmuls(grid):
        reduces = all(min(tile.shape_of(op.result.type)) <= THIN for op in matmuls) and _long_axes(grid) < 2
    else:
        stores = (prod(op.extents) * 4 for op in all_of(tile.StoreOp, grid))
        fills = work_tiles_of(grid) >= LEAST_BLOCKS * architecture_of(grid).processors
        reduces = fills and max(stores, default=0) < LEAST_TILE_BYTES
    loads = _weight_loads(grid) if reduces else []
    return work_tiles_of(grid) * sum(read_bytes(load, grid) for load in loads) >= LEAST_WEIGHT_BYTES


def _long_axes(grid: tile.GridOp) -> int:
    """The number of axes along which a grid may have several work tiles."""
    return sum(count is None or count > 1 for count in work_tiles_along(grid))


def _peel(loop: scf.ForOp) -> bool:
    """Move a loop's first iteration out in front of it, if it is sure to have one."""
    if not (steps := steps_of(loop)):
        return False
    builder = Builder.before(loop)
    carried = copy_iteration(builder, loop, loop.lb, loop.iter_args)
    if len(steps) > 1:
        loop.operands = [builder.constant(steps[1], loop.lb.type), loop.ub, loop.step, *carried]
    else:
        replace(loop, *carried)
    return True


def _load_early(block: Block, grid: tile.GridOp, written: Set[SSAValue]) -> None:
    """Begin a block of ops with its first loads of weights, and then wait for the previous kernel."""
    others = [op for op in body_of(block) if not is_pure(op)]
    if len(others) == 1 and isinstance(others[0], scf.IfOp) and others[0].false_region.blocks:
        for region in others[0].regions:  # The launch is shared among several kernels.
            _load_early(region.block, grid, written)
        return

    def weights() -> list[tile.LoadOp]:
        return [x for x in _weight_loads(grid) if block.is_ancestor(x) and written.isdisjoint(roots(x.view))]

    while loop := next((op for x in weights() if isinstance(op := x.parent_op(), scf.ForOp)), None):
        size = sum(tile_bytes(x.result) for x in weights() if x.parent is block or x.parent_op() is loop)
        if size > BLOCK_BYTES or loop.parent is not block or not _peel(loop):
            break
    wait = Builder.before(grid).at_start(block).insert(tile.AwaitPreviousOp())
    for load in (x for x in weights() if x.parent is block):
        address = backward_slice(load.operands, lambda op: op.parent is block and wait.is_before_in_block(op))
        move([*address, load], Builder.before(wait))


def _reads_only_settled_arguments(grid: tile.GridOp, written: Set[SSAValue]) -> bool:
    """Whether each view that a kernel loads is plainly of a temporary, or of an argument that none writes."""
    views = [op.view for op in all_of(tile.LoadOp, grid)]
    inputs = (x for op in backward_slice(views, lambda op: not op.regions) for x in op.operands)
    for view in (x for x in (*views, *inputs) if isinstance(x.type, tile.ViewType)):
        is_outside = isinstance(view.owner, Block) or view.owner.regions
        if is_outside and (roots(view) != {view} or view in written):
            return False
    return True


def _would_compete(earlier: tile.GridOp, later: tile.GridOp) -> bool:
    """Whether a kernel keeps the memory busy to its end, so that the next one's loads would only delay it."""
    return bool(tensor_core_matmuls(earlier)) and _streams_weights(earlier) and _streams_weights(later)


def _let_next_start(grid: tile.GridOp) -> None:
    """A kernel that started early does so at once. Any other first waits for the work before it."""
    if all_of(tile.AwaitPreviousOp, grid):
        Builder.before(grid).at_start(grid.body.block).insert(tile.LaunchNextOp())
    else:
        grid.launches_next = UnitAttr()


@dataclass(frozen=True)
class LaunchEarly(ModulePass):
    """Start a kernel that streams weights before the previous one ends, and have it load its first weights.

    The few small kernels just before it start early too, so that the weights flow while those run.
    """

    name = "tile-launch-early"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target, passed, grids = architecture_of(op), MOST_PASSED, all_of(tile.GridOp, op)
        if "dependent launch" not in target.features:
            return
        before: dict[tile.GridOp, tile.GridOp] = {}
        for later, earlier in pairwise(reversed(grids)):
            if earlier.parent is not later.parent or not (_is_simple(later) and _is_simple(earlier)):
                passed = MOST_PASSED
            elif _streams_weights(later):
                before[later], passed = earlier, 0
            elif passed < MOST_PASSED and work_tiles_of(later) <= SMALL_BLOCKS * target.processors:
                before[later], passed = earlier, passed + 1
            else:
                passed = MOST_PASSED
        triggering = [earlier for later, earlier in before.items() if not _would_compete(earlier, later)]
        written = {root for grid in (grids if before else ()) for root in written_roots(grid)}
        for grid in before:
            if not tensor_core_matmuls(grid):
                _load_early(grid.body.block, grid, written)
            elif _streams_weights(grid) and _reads_only_settled_arguments(grid, written):
                grid.loads_early = UnitAttr()
        for grid in triggering:
            _let_next_start(grid)
