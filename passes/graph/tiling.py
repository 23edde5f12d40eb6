"""How much of each axis a block takes at a time. Any answer is correct; this is about speed and registers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import isqrt, prod

from ...hardware import choosing
from ...hardware.architectures import Architecture
from ...hardware.cost import Choice, Problem, Tile
from ...hardware.multiplicands import multiplies
from ..options import Options
from .algebra.integers import at_least_zero, estimate, points
from .algebra.nodes import ONE, TRUE, ZERO, Apply, Axis, Node, Read, Reduce, Scan, Times, known
from .algebra.products import products_in
from .algebra.rewrite import find, has_loop, walk
from .algebra.windows import innermost_first, window
from .fusion.arithmetic import is_half
from .fusion.rules import MAX_COLUMNS, Matrix, depth_axis, matrix_of, swept_axes
from .fusion.siblings import uneven_parts
from .matmul_tiles import DEPTH, Extents, computed_tiles, scalar_tile, variants
from .plan import Kernel

_MMA_STEP = 16  # Tensor cores take depth in sixteens, and swizzled rows need as many columns.
_TILE_ELEMENTS = 4096  # 32 for each thread of 4 warps: enough loads in flight, and room for several blocks.
_MIN_TILE_ELEMENTS = 512
_MAX_ROW_BYTES = 2**16  # Of rows that one block keeps: a quarter of a multiprocessor's registers.
_MAX_SHARED_ROW_BYTES = 2**19  # Of one contiguous row, which the blocks of a cluster can share out.
_COALESCED = 32  # Elements side by side that make a whole memory transaction.
_UNKNOWN_STEP = 256  # Along a `?` axis, so that a short one wastes little, if other axes can fill the tile.
_ROW_LIMITS = (256, 2048, 16384)  # A row of unknown length is read once by the first variant that holds it.
_SMALL_WINDOW = 16  # A pooling window shorter than this is a plain loop.
_MAX_RANK = 4
_LIGHT_EPILOGUE = 6  # Loads and operations: a bias, a scale and a rounding, say.


@dataclass
class Tiling:
    rank: int
    """Of every tile. A value has extent 1 where it does not depend on an axis."""
    grid: list[Axis]
    swept: list[Axis]
    """The kernel's other axes, which each block runs through itself, outermost first."""
    sizes: dict[Axis, int] = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)
    """Where an axis lies in a tile, unless a product wants it elsewhere."""
    whole: set[Axis] = field(default_factory=set)
    """`?` axes that are known to fit in one tile."""
    products: bool = False
    condition: Node = TRUE
    """When this tiling is the one to use."""
    overrides: dict[str, int] = field(default_factory=dict)
    """What the choice of tile counted on, in the words of `tile.grid`."""
    parts: list[Kernel] = field(default_factory=list)
    """Pieces of the kernel that lie side by side along the last axis of the grid. A point runs only one."""

    def size(self, axis: Axis) -> int:
        return self.sizes.get(axis, 1)

    def is_whole(self, axis: Axis) -> bool:
        extent = known(axis.extent)
        return axis in self.whole or (extent is not None and extent <= self.size(axis))


def tilings(kernel: Kernel, target: Architecture, options: Options) -> list[Tiling]:
    """The kernel's variants. The first whose condition holds runs, and the last has none."""
    matrix = matrix_of(kernel)
    if matrix and all(isinstance(x.node.body, Times) for x in matrix.outer + matrix.inner):
        if options.tile:
            return [_for_products(kernel, matrix, Tile(*options.tile), trim=False)]
        if matrix.inner or matrix.others or not _on_tensor_cores(matrix, target, options):
            return [_for_products(kernel, matrix, _tile_by_rule(kernel, matrix, target))]
        return _side_by_side(kernel, matrix, target, options) or _by_cost(kernel, matrix, [], target, options)
    plain = _Plain(kernel, target.processors)
    unknown = [axis for axis in plain.bound if known(axis.extent) is None]
    if plain.rereads and unknown == plain.bound == plain.order[:1]:
        limits = [limit for limit in _ROW_LIMITS if limit * plain.bytes <= _MAX_ROW_BYTES]
        return [*(plain.tiling(limit) for limit in limits), plain.tiling()]
    return [plain.tiling()]


def _covering(axis: Axis, size: int) -> int:
    """`size`, or less if that still covers a short axis."""
    return min(size, -(-(known(axis.extent) or size) // _MMA_STEP) * _MMA_STEP)


def _all_fetched(matrix: Matrix) -> bool:
    return all(isinstance(x, Read) and window(x, x.axes) is not None for x in _operands(matrix))


def _operands(matrix: Matrix) -> list[Node]:
    return [x for product in matrix.outer + matrix.inner for x in product.node.body.operands]


def _on_tensor_cores(matrix: Matrix, target: Architecture, options: Options) -> bool:
    products = (product.node for product in matrix.outer + matrix.inner)
    return all(
        multiplies(target, x.format, node.format, options.tf32)
        for node in products
        for x in node.body.operands
    )


def _batch(kernel: Kernel, matrix: Matrix) -> list[Axis]:
    return [axis for axis in kernel.axes if axis not in (matrix.rows, matrix.columns)]


def _side_by_side(kernel: Kernel, matrix: Matrix, target: Architecture, options: Options) -> list[Tiling]:
    """Products of uneven widths as one wide product, if that fills the card with no split.

    Only with `wgmma` do the arms of a branch take turns with one ring.
    """
    parts = uneven_parts(kernel, matrix.columns) if "wgmma" in target.features and not matrix.whole else []
    found = _by_cost(kernel, matrix, parts, target, options) if parts else []
    return found if all(x.overrides["split"] == 1 for x in found) else []


def _by_cost(
    kernel: Kernel, matrix: Matrix, parts: list[Kernel], target: Architecture, options: Options
) -> list[Tiling]:
    return [
        replace(
            _for_products(kernel, matrix, choice.tile, trim=not _all_fetched(matrix)),
            condition=condition,
            overrides=choosing.overrides(choice, target, options.blocks),
            parts=parts,
        )
        for choice, condition in _choices(kernel, matrix, parts or [kernel], target, options)
    ]


def _choices(
    kernel: Kernel, matrix: Matrix, parts: list[Kernel], target: Architecture, options: Options
) -> list[tuple[Choice, Node]]:
    first, depth = matrix.outer[0].node, depth_axis(matrix.outer[0].node)
    left, right = sorted(first.body.operands, key=lambda operand: matrix.rows not in operand.axes)
    extents = Extents(
        matrix.rows.extent,
        sum((x.extent for part in parts for x in part.axes if x.name == matrix.columns.name), ZERO),
        prod((axis.extent for axis in first.bound), start=ONE),
        prod((axis.extent for axis in _batch(kernel, matrix)), start=ONE),
    )
    left_by_depth, right_by_depth = (
        all(innermost_first(x)[:1] == [depth] for x in find(Read, [side])) for side in (left, right)
    )
    rows, columns, summed, batch = map(estimate, extents)
    problem = Problem(
        rows,
        columns,
        summed,
        batch,
        left.format.bytes,
        right.format.bytes,
        max(sum(store.value.format.bytes for store in part.stores) for part in parts),
        max(len(products_in(part.values)) for part in parts),
        left_by_depth,
        right_by_depth,
    )
    if not _all_fetched(matrix):
        tiles = choosing.tiles(problem, target, options.warps, options.stages)
        return [(choosing.best(problem, target, computed_tiles(problem, tiles)), TRUE)]
    return variants(problem, extents, target, options, len(parts) == 1 and _ends_lightly(kernel, matrix))


def _ends_lightly(kernel: Kernel, matrix: Matrix) -> bool:
    """Whether little follows the products, and nothing is loaded for it but rows and columns."""
    after = [
        x for x in walk(kernel.values, lambda x: not isinstance(x, Reduce)) if isinstance(x, Apply | Read)
    ]
    whole = any(isinstance(x, Read) and x.axes >= {matrix.rows, matrix.columns} for x in after)
    return len(after) <= _LIGHT_EPILOGUE and not whole


def _tile_by_rule(kernel: Kernel, matrix: Matrix, target: Architecture) -> Tile:
    """For products that the cost model does not cover: chained ones, and those on plain multiply-adds."""
    rows, columns = estimate(matrix.rows.extent), estimate(matrix.columns.extent)
    if not all(is_half(operand.format) for operand in _operands(matrix)):
        chained = bool(matrix.inner or matrix.others)
        held = sum(product.node.format.bytes for product in matrix.outer + matrix.inner) * (1 + chained)
        guessed = None in (known(matrix.rows.extent), known(matrix.columns.extent))
        tile = scalar_tile(rows, columns, points(_batch(kernel, matrix)), held, target.processors, guessed)
        return Tile(_covering(matrix.rows, tile.rows), tile.columns, tile.depth * (1 + bool(matrix.inner)))
    # Scores, weights and the accumulator are all live at once, so wide results take fewer keys at a time.
    half = MAX_COLUMNS // 2
    wide = (matrix.whole and columns > half) or len(matrix.inner) > 1 or not matrix.inner
    wide = wide or any(points(product.node.bound) > half for product in matrix.inner)
    return Tile(128 if rows > 64 else 64, half, DEPTH if wide else 2 * DEPTH)


def _for_products(kernel: Kernel, matrix: Matrix, tile: Tile, trim: bool = True) -> Tiling:
    """`trim` shrinks the tile along axes that are known to be short."""
    rows, columns = matrix.rows, matrix.columns
    sizes = {rows: tile.rows}
    for product in matrix.inner:
        depth = depth_axis(product.node)
        sizes[depth] = _covering(depth, MAX_COLUMNS if estimate(depth.extent) <= MAX_COLUMNS else DEPTH)
    for product in matrix.outer:
        depth = depth_axis(product.node)
        sizes[depth] = _covering(depth, tile.depth) if trim else tile.depth
    if matrix.whole:
        sizes[columns] = _covering(columns, MAX_COLUMNS)
    else:
        sizes[columns] = _covering(columns, tile.columns) if trim else tile.columns
    grid = [*_batch(kernel, matrix), rows, *([columns] if columns in kernel.axes else [])]
    return Tiling(2, grid, [], sizes, {rows.name: 0, columns.name: 1}, products=True)


def _power_of_two(limit: int) -> int:
    return 1 << (max(1, limit).bit_length() - 1)


class _Plain:
    """Tiles for a kernel with no products: along what is contiguous in memory, then outwards."""

    def __init__(self, kernel: Kernel, processors: int) -> None:
        self.kernel, self.processors = kernel, processors
        reductions, scans = find(Reduce, kernel.values), find(Scan, kernel.values)
        accesses = sorted(kernel.accesses, key=lambda access: -points(access.axes))
        self.swept = list(dict.fromkeys([*swept_axes(kernel), *(scan.axis for scan in scans)]))
        self.rereads = bool(reductions) and (bool(self.swept) or any(has_loop(x.body) for x in reductions))
        self.bytes = max(4, *(x.format.bytes for x in walk(kernel.values) if x.tensors), 4)
        indices = [at for access in accesses for at in access.indices]
        sliding = {axis for at in indices if not at.axes.isdisjoint(kernel.axes) for axis in at.axes}
        bound = dict.fromkeys(axis for node in reductions for axis in node.bound)
        self.bound = [
            x for x in bound if x in kernel.axes or x not in sliding or points([x]) >= _SMALL_WINDOW
        ]
        reduced = {axis for node in reductions for axis in (*node.axes, *node.bound)}
        self.apart = [axis for axis in self.swept if axis not in reduced]
        """The swept axes that are never in one tile with a reduction's."""
        usable = {*kernel.axes, *self.bound} - {scan.axis for scan in scans if not scan.detail}
        for access in accesses:  # A long row that an index picks is a plain load, if each block takes one.
            picking = {axis for at in access.indices if at.tensors for axis in at.axes}
            if points(access.axes - picking) >= _MIN_TILE_ELEMENTS:
                usable -= picking - set(self.bound)
        orders = [[axis for axis in innermost_first(access) if axis in usable] for access in accesses]
        largest = [
            x for x, access in zip(orders, accesses) if x and points(access.axes) == points(accesses[0].axes)
        ]
        self.contiguous = list(dict.fromkeys(order[0] for order in largest))[:2]
        everything = [*self.contiguous, *(axis for order in orders for axis in order), *self.bound]
        self.order = list(dict.fromkeys(everything))
        gathers = any(window(access, usable) is None for access in accesses)
        self.budget = _TILE_ELEMENTS * 4 // self.bytes // (4 if gathers or len(largest) > 6 else 1)
        summed_across = set(self.contiguous[:1]) & (reduced - set(self.bound))
        self.in_strips = (
            len(self.bound) == 1 and not scans and bool(summed_across) and set(self.swept) == summed_across
        )
        """Whether statistics of a row weigh a sum of vectors, as in attention with one query. The vectors are
        most of the traffic, so each block takes a strip of them and works out the statistics for itself."""
        if self.in_strips:
            self.swept, self.rereads = [], False

    def _taken(self, sizes: dict[Axis, int], beside: Axis) -> int:
        """The elements of a tile along the axes that one may share a value with."""
        unrelated = self.bound if beside in self.apart else self.apart if beside in self.bound else []
        by_name: dict[str, int] = {}
        for axis, size in sizes.items():
            if axis.name != beside.name and axis not in unrelated:
                by_name[axis.name] = max(size, by_name.get(axis.name, 1))
        return prod(by_name.values())

    def _grow(
        self, sizes: dict[Axis, int], axes: Iterable[Axis], budget: int, most: int | None = None
    ) -> None:
        for axis in axes:
            if axis.name not in {x.name for x in sizes} and len({x.name for x in sizes}) >= _MAX_RANK:
                continue
            room = min(budget // self._taken(sizes, axis), most or budget)
            extent = known(axis.extent)
            if extent is None and axis is not self.order[-1]:
                room = min(room, _UNKNOWN_STEP * (4 if axis in self.bound else 1))
            size = extent if extent is not None and extent <= room else _power_of_two(room)
            if size > sizes.get(axis, 1):
                sizes[axis] = size

    def tiling(self, row_limit: int | None = None) -> Tiling:
        kernel, budget = self.kernel, self.budget
        grid = [axis for axis in kernel.axes if axis not in self.swept]
        serial = [axis for axis in self.order if axis not in grid]
        sizes: dict[Axis, int] = {}
        across = [axis for axis in self.contiguous if axis in grid]
        if serial:
            share = 0 if self.in_strips else points(grid) // (2 * self.processors)
            self._grow(sizes, across[:1], budget, max(_COALESCED, share))
        elif len(across) > 1:
            self._grow(sizes, across, budget, isqrt(budget))
        if self.rereads:
            rows = {axis: known(axis.extent) or row_limit or 0 for axis in self.bound}
            narrow = {axis: min(size, _COALESCED) for axis, size in sizes.items()}
            limit = _MAX_SHARED_ROW_BYTES if len(rows) == 1 and not narrow else _MAX_ROW_BYTES
            fits = prod(rows.values()) * prod(narrow.values()) * self.bytes <= limit
            if all(rows.values()) and fits and len(rows) < _MAX_RANK:
                sizes = narrow | rows
        if not row_limit:
            self._grow(sizes, serial, budget)
        # Smaller tiles, while that gives idle multiprocessors something to do.
        work = points(grid) * prod(size for axis, size in sizes.items() if axis not in grid)
        budget = min(budget, max(_MIN_TILE_ELEMENTS, _power_of_two(work // self.processors)))
        self._grow(sizes, [axis for axis in self.order if axis in grid], budget)
        names = list(dict.fromkeys(axis.name for axis in self.order if axis in sizes))
        positions = {name: position for position, name in enumerate(reversed(names))}
        tiling = Tiling(len(names), grid, self.swept, sizes, positions)
        if row_limit:
            tiling.whole, tiling.condition = (
                set(self.bound),
                at_least_zero(self.bound[0].extent * -1 + row_limit),
            )
        return tiling
