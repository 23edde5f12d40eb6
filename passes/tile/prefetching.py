"""Keep weights flowing while a kernel waits for the work before it, by prefetching them into L2.

Between separate kernels, the earlier one lets the later one start early, and that one prefetches before it
waits for the earlier to end. A load there would race with any work that was queued before the program's call,
which may write any argument. A prefetch gives the block no value, so it is safe whoever writes the array.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf, prod

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder, integer_of
from ...dialects.levels import architecture_of
from ..analysis.alignment import alignment_of
from ..analysis.effects import is_pure
from ..analysis.flow import ancestors, control_dependences, controls, definer, dependencies, is_inside
from ..analysis.masks import masks_in
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..rewriting import all_of, backward_slice, clone
from .block_shape import BLOCK_ELEMENTS, largest_tile

LEAST_TILE_BYTES = 2**11  # A smaller tile is a vector that many blocks share.
BLOCK_BYTES = 2**14  # What one block of a separate kernel prefetches. A whole wave then fits in L2.
LEAST_WEIGHT_BYTES = 2**21  # A smaller kernel ends before the prefetch could matter.
# With fewer blocks for each multiprocessor, those that start early would crowd onto the idle ones.
LEAST_BLOCKS = 3
KERNEL_BYTES = 2**24  # What all the blocks of a kernel with tensor cores prefetch.
THIN = 64  # A matmul with so few rows waits for its weights, and not for the tensor cores.
MOST_PASSED = 4  # The small kernels in a row that start early for the sake of one that follows them.


def _bytes(load: tile.LoadOp) -> int:
    return prod(load.extents) * tile.dtype_of(load.result.type).bytes


def _weight_loads(grid: tile.GridOp) -> list[tile.LoadOp]:
    """The large loads of arguments whose windows differ among work tiles, and are known from the start."""
    written, coordinates = written_roots(grid), set[SSAValue](grid.body.block.args)

    def is_weight(load: tile.LoadOp) -> bool:
        arrays, around = roots(load.view), list(ancestors(load, grid))
        if _bytes(load) < LEAST_TILE_BYTES or alignment_of(load.view, likely=True).unit not in load.axes.data:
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
            trips = max(budget // sum(_bytes(x) for x in loads if op.is_ancestor(x)), 1)
            stop = builder.apply("min", stop, builder.add(first, builder.mul(step, trips)))
            builder.loop(first, stop, step, [], lambda inner, k, _: emit(inner, rest, values | {counter: k}))
        else:
            sides = [lambda inner: emit(inner, rest, values), lambda _: []]
            builder.branch(first, *(sides if op.regions[0].is_ancestor(rest[0]) else sides[::-1]))
        return []

    loads = _weight_loads(grid)
    for load in loads:
        emit(builder, [*reversed(list(ancestors(load, grid))), load], values)


def prefetch_first_weights(builder: Builder, grid: tile.GridOp, positions: Sequence[SSAValue]) -> None:
    """Prefetch for the work tile at these positions, with which a block of a separate kernel starts."""
    coordinates = dict[SSAValue, SSAValue](zip(grid.body.block.args, map(builder.mul, positions, grid.steps)))
    blocks = min(work_tiles_of(grid), architecture_of(grid).processors)
    budget = KERNEL_BYTES // max(blocks, 1) if tensor_core_matmuls(grid) else BLOCK_BYTES
    prefetch_weights(builder, grid, coordinates, budget)


def work_tiles_of(grid: tile.GridOp) -> int:
    """The number of a grid's work tiles, or 0 if that is not known."""
    sizes = zip(map(integer_of, grid.extents), map(integer_of, grid.steps))
    return prod(-(-extent // step) if extent and step else 0 for extent, step in sizes)


def _is_simple(grid: tile.GridOp) -> bool:
    """Whether a kernel's blocks neither wait for one another nor share a tile, and it has no hints yet."""
    if grid.blocks or ordering_ops(grid) or all_of(tile.LaunchNextOp, grid) or all_of(tile.PrefetchOp, grid):
        return False
    if tensor_core_matmuls(grid):
        return "wgmma" in architecture_of(grid).features
    return largest_tile(grid) <= BLOCK_ELEMENTS and not (grid.cluster or all_of(tile.MatmulOp, grid))


def _read_bytes(load: tile.LoadOp, grid: tile.GridOp) -> int:
    """What a load reads in one work tile. A loop of unknown length counts as one step."""
    loops = [map(integer_of, controls(op)) for op in ancestors(load, grid) if isinstance(op, scf.ForOp)]
    return _bytes(load) * prod(len(range(a or 0, b or 1, step or 1)) for a, b, step in loops)


def _streams_weights(grid: tile.GridOp) -> bool:
    """Whether a kernel reduces large arguments to little, as a matrix-vector product does."""
    if matmuls := tensor_core_matmuls(grid):
        reduces = (
            all(min(tile.shape_of(op.result.type)) <= THIN for op in matmuls) and len(_long_axes(grid)) < 2
        )
    else:
        stores = (prod(op.extents) * 4 for op in all_of(tile.StoreOp, grid))
        fills = work_tiles_of(grid) >= LEAST_BLOCKS * architecture_of(grid).processors
        reduces = fills and max(stores, default=0) < LEAST_TILE_BYTES
    loads = _weight_loads(grid) if reduces else []
    return work_tiles_of(grid) * sum(_read_bytes(load, grid) for load in loads) >= LEAST_WEIGHT_BYTES


def _long_axes(grid: tile.GridOp) -> list[SSAValue]:
    """The extents along which a grid has several work tiles."""
    return [
        x for x, step in zip(grid.extents, grid.steps) if (integer_of(x) or inf) > (integer_of(step) or 0)
    ]


@dataclass(frozen=True)
class LaunchEarly(ModulePass):
    """Start a kernel that streams weights before the previous one ends, and have it prefetch them into L2.

    The few small kernels just before it start early too, so that the weights flow while those run.
    """

    name = "tile-launch-early"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target, passed = architecture_of(op), MOST_PASSED
        if "dependent launch" not in target.features:
            return
        for later, earlier in pairwise(reversed(all_of(tile.GridOp, op))):
            if earlier.parent is not later.parent or not (_is_simple(later) and _is_simple(earlier)):
                passed = MOST_PASSED
            elif _streams_weights(later):
                later.prefetches = earlier.launches_next = UnitAttr()
                passed = 0
            elif passed < MOST_PASSED and 0 < work_tiles_of(later) <= LEAST_BLOCKS * target.processors:
                earlier.launches_next = UnitAttr()
                passed += 1
            else:
                passed = MOST_PASSED
