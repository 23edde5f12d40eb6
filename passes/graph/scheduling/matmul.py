"""Tilings of a kernel that has matmuls, and the time that each takes.

`hardware.cost` prices a loop that feeds the tensor cores by TMA, and chooses its tile. What the kernel does
besides, such as computing an operand or loading it element by element, is added from its workload.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, prod
from typing import NamedTuple

from ....hardware import cost, tile_selection
from ....hardware.architectures import VECTOR_BYTES, Architecture
from ....hardware.cost import MatmulConfig, MatmulProblem, TileShape
from ....hardware.latencies import CLOCK, FLOAT_LANES
from ....hardware.mma_dtypes import multiplies
from ...analysis.memory import MIN_PIECE
from ...options import Options
from ...tile.block_shape import HEAVY_FUNCTIONS
from ..algebra.convolutions import as_convolution
from ..algebra.integers import estimate, points
from ..algebra.matmuls import matmuls_in, rounds
from ..algebra.memo import remembered
from ..algebra.nodes import ONE, TRUE, ZERO, Apply, Axis, Node, Read, Reduce, Times, known
from ..algebra.rewrite import find, has_loop, walk
from ..algebra.windows import innermost_first, window
from ..fusion.arithmetic import is_half
from ..fusion.rules import MAX_COLUMNS, MatmulNest, k_axis, matmul_nest_of, slots_of
from ..plan import Kernel, Launch, Part, Store, Tiling, Variants, launches_in
from .matmul_tiles import K_STEP, Extents, computed_tiles, scalar_tile, variants
from .staging import crossed_reads
from .steps import Timed
from .workload import Access, Sample, traffic

_FEW_QUERIES = 8  # So few become the columns of the MMAs (`tile-swap-operands`), and need no padding.
_MMA_STEP = 16  # Tensor cores take K in sixteens, and swizzled rows need as many columns.
_LIGHT_EPILOGUE = 6  # Loads and operations: a bias, a scale and a rounding, say.
_ELEMENTWISE_LOAD = 0.15e-9  # The seconds that a block takes for each element that it loads by itself.
_CROSSED_LOAD = 1.3e-9  # The same in an epilogue, for a tile that lies across the accumulator.
_SCATTERED_STORE = 0.25e-9  # The same for each that it stores, if the result is no window.
_EXPOSED = 1.4  # The cycles for each issue slot of a block's arithmetic, where no other block hides it.
_UNHIDDEN = 0.2  # Of the shorter of the tensor cores' time and that of the other arithmetic.
_SCATTERED = 3  # An element that lies apart from its neighbours in the tile takes a whole sector.
_WIDE = 128
_ROOMY = 128 * 64  # The largest accumulator that leaves registers for a second tile.
_NARROW_SLOWDOWN = 1.15  # Each of several narrow MMAs reads the common operand from shared memory again.
_UNSHARED_SLOWDOWN = 1.1  # Matmuls with no operand in common leave one another fewer stages.
_PING_PONG = TileShape(128, 128, K_STEP)  # The largest of which a block can hold two.
# One warpgroup alone issues an instruction only every five cycles or so. With more slots than this for each
# element, that costs more than ping-pong hides.
_PING_PONG_SLOTS = 44
_SHORT_K = 1024
_RESIDENT = 4  # Blocks on multiply-adds that share a multiprocessor, and wait for their loads together.
_STREAMING = 0.6  # The share of its intake from L2 that one multiprocessor can draw from memory.
_SHARED_READS = 60  # Over a tile's side, the issue slots that reading the operands adds to a multiply-add.


def tilings(kernel: Kernel, target: Architecture, options: Options) -> Iterator[Timed]:
    """Nothing, if the kernel's sums of products cannot all run as `tile.matmul`."""
    nest = matmul_nest_of(kernel)
    if not nest or not all(isinstance(x.node.body, Times) for x in nest.outer + nest.inner):
        return
    if options.tile:
        tiling = _tiling_for(kernel, nest, TileShape(*options.tile), trim=False)
        if options.split and not kernel.splits and splits_itself(kernel, target, options):
            tiling.overrides = {"split": options.split}
    elif nest.inner or nest.others or kernel.splits or not _on_tensor_cores(nest, target, options):
        tiling = _tiling_for(kernel, nest, _tile_by_rule(kernel, nest, target, options))
    else:
        yield from _side_by_side(kernel, nest, target, options)
        yield _by_cost(kernel, nest, [kernel], target, options)
        return
    for axis, _, length in kernel.splits:
        tiling.sizes |= (
            {axis: min(tiling.size(axis), length)} if axis in tiling.sizes and length >= _MMA_STEP else {}
        )
    if all(split.length % tiling.size(split.axis) == 0 for split in kernel.splits):
        rate = cost.rates_of(target).operations / 2 if _on_tensor_cores(nest, target, options) else None
        yield Timed(Launch((Part(kernel, tiling),)), _seconds_by_rule(kernel, tiling, target, rate))


def splits_itself(kernel: Kernel, target: Architecture, options: Options) -> bool:
    """Whether the kernel is one loop of matmuls on tensor cores, whose tiling includes a split of K."""
    nest = matmul_nest_of(kernel)
    if not nest or nest.inner or nest.others or len(nest.outer[0].node.bound) > 1:
        return False
    return all(isinstance(x.node.body, Times) for x in nest.outer) and _on_tensor_cores(nest, target, options)


def other_tiles(part: Part, target: Architecture, options: Options) -> Iterator[Timed]:
    """A matmul of known extents that TMA feeds, under each tile that the cost model considers for it."""
    kernel, nest = part.kernel, matmul_nest_of(part.kernel)
    if options.tile or not nest or not part.tiling.overrides or not loads_its_operands(nest):
        return
    if any(x.slides for x in map(as_convolution, nest.outer) if x) or len(part.tiling.positions) > 2:
        return  # The search has already given a convolution's other tiles.
    problem, ((chosen, _), *_) = _choices(kernel, nest, [kernel], target, options)
    beside = _by_cost(kernel, nest, [kernel], target, options).seconds - cost.seconds(problem, chosen, target)
    light = _ends_lightly(kernel, nest)
    for tile in tile_selection.tiles(problem, target, options.warps, options.stages, light):
        choice, tiling = (
            tile_selection.best(problem, target, [tile]),
            _tiling_for(kernel, nest, tile, trim=False),
        )
        tiling.overrides = tile_selection.overrides(choice, target, options.blocks)
        tiling.overrides["split"] = options.split or choice.split
        yield Timed(Launch((Part(kernel, tiling),)), cost.seconds(problem, choice, target) + beside)


class _BlockTotals(NamedTuple):
    """What one block does."""

    multiply_adds: float
    slots: float
    loaded: float
    """In bytes."""
    unaligned: float
    """The loads of operands that TMA cannot make."""
    blocks_on_loads: bool
    """Whether some are of single elements, which `cp.async` cannot start ahead of their step."""
    steps: int
    blocks: int
    footprint: int
    """Of the whole kernel."""


def _awkwardness(access: Access, sizes: Sequence[int]) -> float:
    """How many loads each of an operand's elements costs, if TMA cannot make them."""
    if not access.axes or sizes[access.axes[0]] == 1 or access.strides[:1] != (1,):
        return _SCATTERED
    if access.gathers or access.vector < MIN_PIECE:
        return 1
    return (access.vector < VECTOR_BYTES) * access.size / access.vector  # `cp.async` moves several at once.


def _work(kernel: Kernel, tiling: Tiling) -> _BlockTotals:
    axes, work = Sample().workload(kernel)
    sizes = list(map(tiling.size, axes))
    counts = [ceil(loop.extent / size) for loop, size in zip(work.loops, sizes)]
    trips = [1 if axis in tiling.grid else count for axis, count in zip(axes, counts)]

    def elements(some: Sequence[int]) -> int:
        return prod(sizes[x] * trips[x] for x in some)

    sides = (x for node in find(Times, kernel.values) for x in node.sides)
    reads = set(walk(sides, lambda node: not has_loop(node)))
    operands = [x for x, access in zip(work.accesses, kernel.accesses) if access in reads]
    return _BlockTotals(
        sum(x.multiply_adds * elements(x.axes) for x in work.arithmetic),
        sum(x.slots * elements(x.axes) for x in work.arithmetic),
        sum(x.size * elements(x.axes) for x in work.accesses),
        sum(elements(x.axes) * _awkwardness(x, sizes) for x in operands),
        any(_awkwardness(x, sizes) >= 1 for x in operands),
        max((prod(trips[axis] for axis in x.axes) for x in operands), default=1),
        prod(counts) // prod(trips),
        work.footprint,
    )


def _beside_the_matmuls(work: _BlockTotals) -> float:
    return work.slots * _EXPOSED / (FLOAT_LANES * CLOCK) + work.unaligned * _ELEMENTWISE_LOAD


def column_seconds(kernel: Kernel, columns: Axis, tile: TileShape) -> float:
    """The time that a tile's epilogue spends on slow functions of its column alone, as a batch norm has.

    A thread holds two rows of an accumulator, so each such value is computed again for every two rows.
    """
    return _column_slots(kernel, columns) * _EXPOSED * tile.rows / 2 * tile.columns / (FLOAT_LANES * CLOCK)


@remembered
def _column_slots(kernel: Kernel, columns: Axis) -> float:
    return sum(x for node in kernel.epilogue if node.axes == {columns} and (x := slots_of(node)) > 1)


def _seconds_by_rule(kernel: Kernel, tiling: Tiling, target: Architecture, rate: float | None) -> float:
    """`rate` is that of the tensor cores, in multiply-adds. With None the kernel uses none."""
    work, rates = _work(kernel, tiling), cost.rates_of(target)
    slots = 1 + _SHARED_READS / tiling.elements(tiling.grid) ** 0.5
    multiplying = work.multiply_adds / (rate or FLOAT_LANES * CLOCK / slots)
    in_turn = ceil(work.blocks / target.processors)
    waiting = work.steps * rates.latency / (1 if rate else min(in_turn, _RESIDENT))
    beside = _beside_the_matmuls(work)
    working = max(multiplying, beside) + min(multiplying, beside) * (_UNHIDDEN if rate else 1)
    block = max(working, work.loaded / (rates.intake * _STREAMING), waiting)
    busy = in_turn * (block + rates.latency / 2)
    return rates.launch + rates.latency + cost.overlapped([busy, work.footprint / rates.memory])


def _covering(axis: Axis, size: int) -> int:
    """`size`, or less if that still covers a short axis."""
    return min(size, -(-(known(axis.extent) or size) // _MMA_STEP) * _MMA_STEP)


def loads_its_operands(nest: MatmulNest) -> bool:
    """Whether each is a window. The axes of a matmul's scale only choose among windows."""
    choosing = {axis for x in nest.outer if x.term.scale for axis in x.term.scale.axes}
    return all(isinstance(x, Read) and window(x, x.axes - choosing) is not None for x in _operands(nest))


def _operands(nest: MatmulNest) -> list[Node]:
    return [x for matmul in nest.outer + nest.inner for x in matmul.term.sides]


def _on_tensor_cores(nest: MatmulNest, target: Architecture, options: Options) -> bool:
    terms = (matmul.term for matmul in nest.outer + nest.inner)
    return all(multiplies(target, x.sides[0].dtype, x.dtype, options.tf32 or rounds(x)) for x in terms)


def _batch(kernel: Kernel, nest: MatmulNest) -> list[Axis]:
    return [axis for axis in kernel.axes if axis not in (nest.rows, nest.columns)]


def _separate_parts(kernel: Kernel, columns: Axis) -> list[Kernel]:
    """The kernels that have no matmul in common, if there are several."""
    groups: list[list[Store]] = []
    for store in kernel.stores:
        own = set(find(Reduce, [store.value]))
        linked = [x for x in groups if not own.isdisjoint(find(Reduce, [other.value for other in x]))]
        groups = [x for x in groups if x not in linked] + [[*(y for x in linked for y in x), store]]
    widths = [{x for store in group for x in store.place.axes if x.name == columns.name} for group in groups]
    if any(len(width) != 1 for width in widths) or len(groups) == 1:
        return []
    return [
        replace(kernel, axes=tuple(own if x is columns else x for x in kernel.axes), stores=tuple(group))
        for group, (own,) in zip(groups, widths)
    ]


def _side_by_side(
    kernel: Kernel, nest: MatmulNest, target: Architecture, options: Options
) -> Iterator[Timed]:
    """Matmuls that share an operand as one wide matmul, if that fills the card with no split.

    Only with `wgmma` can the arms of a branch share one multi-stage buffer.
    """
    if "wgmma" in target.features and not nest.whole and (parts := _separate_parts(kernel, nest.columns)):
        found = _by_cost(kernel, nest, parts, target, options)
        if all(x.parts[0].tiling.overrides["split"] == 1 for x in launches_in([found.step])):
            yield found


def _by_cost(
    kernel: Kernel, nest: MatmulNest, parts: list[Kernel], target: Architecture, options: Options
) -> Timed:
    problem, choices = _choices(kernel, nest, parts, target, options)
    cases: list[tuple[Node, tuple[Launch]]] = []
    for choice, condition in choices:
        tiling = _tiling_for(kernel, nest, choice.tile, trim=not loads_its_operands(nest))
        tiling.overrides = tile_selection.overrides(choice, target, options.blocks)
        tiling.overrides["split"] = options.split or choice.split
        cases.append((condition, (Launch(tuple(Part(part, tiling) for part in parts)),)))
    (likely, _), (_, (launch,)) = choices[-1], cases[-1]
    widest = next((part for part in launch.parts if nest.columns in part.kernel.axes), launch.parts[0])
    work, rates = _work(*widest), cost.rates_of(target)
    # A guarded window is a part of a concatenation, and TMA is slow to fill what lies outside it.
    waits = work.blocks_on_loads or any(x.guard is not TRUE for x in find(Read, _operands(nest)))
    beside = _beside_the_matmuls(work) + waits * work.steps * rates.latency
    beside += column_seconds(kernel, nest.columns, likely.tile)
    scatters = sum(window(x.place, {nest.rows, nest.columns}) is None for x in widest.kernel.stores)
    beside += scatters * likely.tile.rows * likely.tile.columns * _SCATTERED_STORE
    beside += len(crossed_reads(kernel)) * likely.tile.rows * likely.tile.columns * _CROSSED_LOAD
    waves = ceil(cost.blocks_of(problem, likely) / target.processors)
    busy = cost.seconds(problem, likely, target) + waves * beside / likely.split
    if len(nest.outer) > len(parts) and likely.tile.columns < _WIDE <= likely.tile.rows:
        busy *= _NARROW_SLOWDOWN
    if not set.intersection(*({*x.term.sides} for x in nest.outer)):
        busy *= _UNSHARED_SLOWDOWN
    seconds = max(busy, rates.launch + traffic(kernel, Sample()) / rates.memory)
    return Timed(Variants(tuple(cases)) if len(cases) > 1 else launch, seconds)


def _choices(
    kernel: Kernel, nest: MatmulNest, parts: list[Kernel], target: Architecture, options: Options
) -> tuple[MatmulProblem, list[tuple[MatmulConfig, Node]]]:
    k = k_axis((first := max(nest.outer, key=lambda x: points(x.node.bound))).node)
    left, right = sorted(first.term.sides, key=lambda operand: nest.rows not in operand.axes)
    extents = Extents(
        nest.rows.extent,
        sum((x.extent for part in parts for x in part.axes if x.name == nest.columns.name), ZERO),
        prod((axis.extent for axis in first.node.bound), start=ONE),
        prod((axis.extent for axis in _batch(kernel, nest)), start=ONE),
    )
    left_k_major, right_k_major = (
        all(innermost_first(x)[:1] == [k] for x in find(Read, [side])) for side in (left, right)
    )
    rows, columns, summed, batch = map(estimate, extents)
    if any(x.tensor.zero_padded for x in find(Read, [left, right])):
        line = cost.LINE_BYTES // left.dtype.bytes
        rows, columns, summed = (x + -x % line if x > 8 * line else x for x in (rows, columns, summed))
    problem = MatmulProblem(
        rows,
        columns,
        summed,
        batch,
        left.dtype.bytes,
        right.dtype.bytes,
        max(sum(store.value.dtype.bytes for store in part.stores) for part in parts),
        max(len(matmuls_in(part.values)) for part in parts),
        left_k_major,
        right_k_major,
        promoted=first.term.scale is not None,
    )
    if not loads_its_operands(nest):
        tiles = tile_selection.tiles(problem, target, options.warps, options.stages)
        return problem, [(tile_selection.best(problem, target, computed_tiles(problem, tiles)), TRUE)]
    if None not in map(known, extents) and crossed_reads(kernel):
        tiles = tile_selection.tiles(problem, target, options.warps, options.stages, tailored=False)
        roomy = [x for x in tiles if x.rows * x.columns * problem.matmuls <= _ROOMY]
        return problem, [(tile_selection.best(problem, target, roomy or tiles), TRUE)]
    if _suits_ping_pong(kernel, problem, target) and None not in map(known, extents) and not options.warps:
        return problem, [(tile_selection.best(problem, target, [_PING_PONG]), TRUE)]
    light = len(parts) == 1 and _ends_lightly(kernel, nest)
    return problem, variants(problem, extents, target, options, light, may_split=len(parts) == 1)


def _suits_ping_pong(kernel: Kernel, problem: MatmulProblem, target: Architecture) -> bool:
    """With a short K, ping-pong hides one warpgroup's long epilogue behind the other's MMAs."""
    heavy = any(not value.kinds.isdisjoint(HEAVY_FUNCTIONS) for value in kernel.values)
    epilogue = [x for x in kernel.epilogue if x.axes == set(kernel.axes)]
    # One warpgroup has no registers in which to load a tile ahead.
    if sum(map(slots_of, epilogue)) > _PING_PONG_SLOTS or any(isinstance(x, Read) for x in epilogue):
        return False
    waves = cost.blocks_of(problem, MatmulConfig(_PING_PONG)) / target.processors
    one = len(find(Reduce, kernel.values)) == 1 and problem.rate == 1
    return heavy and one and "wgmma" in target.features and problem.k <= _SHORT_K and waves >= 6


def _ends_lightly(kernel: Kernel, nest: MatmulNest) -> bool:
    """Whether little follows the matmuls, and nothing is loaded for it but rows and columns."""
    after = [x for x in kernel.epilogue if isinstance(x, Apply | Read)]
    whole = any(isinstance(x, Read) and x.axes >= {nest.rows, nest.columns} for x in after)
    return len(after) <= _LIGHT_EPILOGUE and not whole


def _tile_by_rule(kernel: Kernel, nest: MatmulNest, target: Architecture, options: Options) -> TileShape:
    """For matmuls that the cost model does not cover: chained ones, and those on plain multiply-adds."""
    rows, columns = estimate(nest.rows.extent), estimate(nest.columns.extent)
    if not all(is_half(operand.dtype) for operand in _operands(nest)):
        chained = bool(nest.inner or nest.others)
        held = sum(matmul.node.dtype.bytes for matmul in nest.outer + nest.inner) * (1 + chained)
        guessed = None in (known(nest.rows.extent), known(nest.columns.extent))
        tile = scalar_tile(rows, columns, points(_batch(kernel, nest)), held, target.processors, guessed)
        return TileShape(_covering(nest.rows, tile.rows), tile.columns, tile.k * (1 + bool(nest.inner)))
    # Scores, weights and the accumulator are all live at once, so wide results take fewer keys at a time.
    half = MAX_COLUMNS // 2
    wide = (nest.whole and columns > half) or len(nest.inner) > 1 or not nest.inner
    wide = wide or any(points(matmul.node.bound) > half for matmul in nest.inner)
    if not wide and "wgmma" in target.features and 0 < (known(nest.rows.extent) or 0) <= _FEW_QUERIES:
        # A merged kernel's largest tile sets the size of all the stages of its ring buffer.
        return TileShape(_FEW_QUERIES, half, K_STEP if options.merge and columns > K_STEP else 2 * K_STEP)
    return TileShape(128 if rows > 64 else 64, half, K_STEP if wide else 2 * K_STEP)


def _tiling_for(kernel: Kernel, nest: MatmulNest, tile: TileShape, trim: bool = True) -> Tiling:
    """`trim` shrinks the tile along axes that are known to be short."""
    rows, columns = nest.rows, nest.columns
    sizes = {rows: tile.rows}
    for matmul in nest.inner:
        k = k_axis(matmul.node)
        sizes[k] = _covering(k, MAX_COLUMNS if estimate(k.extent) <= MAX_COLUMNS else K_STEP)
    for matmul in nest.outer:
        k = k_axis(matmul.node)
        sizes[k] = _covering(k, tile.k) if trim else tile.k
    if nest.whole:
        sizes[columns] = _covering(columns, MAX_COLUMNS)
    else:
        sizes[columns] = _covering(columns, tile.columns) if trim else tile.columns
    grid = [*_batch(kernel, nest), rows, *([columns] if columns in kernel.axes else [])]
    return Tiling(2, grid, [], sizes, {rows.name: 0, columns.name: 1}, matmuls=True)
