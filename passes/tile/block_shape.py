"""The rules that choose a kernel's warps and cluster, and say what its order of tiles should respect."""

from dataclasses import dataclass
from math import prod

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import integer_of
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...errors import CompileError
from ...hardware import mma_sync, wgmma
from ...hardware.architectures import LANES, MAX_WARPS, VECTOR_BYTES, WARPGROUP
from ..analysis.facts import access_bytes
from ..analysis.flow import (
    LOOPS,
    accumulates_in_place,
    ancestors,
    controls,
    dependencies,
    is_tile,
    loop_depth,
    steering,
)
from ..analysis.long_axis import long_axis
from ..analysis.memory import roots, written_roots
from ..analysis.products import (
    FRAGMENT_ROOM,
    WORKING_REGISTERS,
    accumulator_registers,
    computing_registers,
    registers_of,
    split_of,
    tensor_products,
)
from ..rewriting import all_of, result_of

ELEMENTS_PER_THREAD = 32  # Enough loads in flight to hide their latency, with room for several blocks.
USUAL_WARPS = 16  # More than this only for tiles that would not fit otherwise.
ROOMY_ELEMENTS = 64  # What a thread of a block of `USUAL_WARPS` can hold with registers to spare.
BLOCK_ELEMENTS = 16384  # A cluster shares a larger tile, so that a multiprocessor holds several blocks.
SHORTEST_SHARED_AXIS = 1024  # Any shorter, and a block's stretch of a row is too short to read efficiently.
PATCH_REGISTERS = 128  # The most that a plain product's sums take of a thread: 8 x 16 of f32.
UNALIGNED_ROOM = 136  # Unaligned loads pass through registers, and 8-bit sparse fragments are as costly.
CHAINED_ROOM = 56  # A small sum that feeds the last product is not held under all of that.
SMALL_SUMS = 64  # Half of a thread's registers, where two blocks share a multiprocessor.
SMALL_STAGING_BYTES = 2**14  # Through which such sums leave.

HEAVY_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "tanh", "erf", "pow")


@dataclass(frozen=True)
class BlockShape:
    warps: int
    persistent: bool
    """Whether a block takes one point after another, so that its loads can run ahead across them."""
    cluster: int = 1
    cluster_axis: int = -1
    """The grid's axis along which a cluster's blocks lie."""
    in_step: bool = False
    """Whether a cluster's blocks run the same steps, and so can share their loads."""
    banded: bool = False
    """Whether each of the last two axes has loads that are the same along it, which L2 can serve."""
    uneven: bool = False
    """Whether the work of a point changes along the last axis that has several, as under a causal mask."""
    unforeseen: bool = False
    """Whether the work of a point depends on what the kernel loads, as with groups of rows of any size."""
    resident: int = 1
    """How many persistent blocks a multiprocessor holds."""
    teams: bool = False
    """Whether two teams, of `warps` each, take the points in turn."""
    split: int | None = None
    """If a cluster's blocks all run one point, the extent of the tiles' axis that they share."""


def _tensor_core_warps(grid: tile.GridOp, products: list[tile.MatmulOp]) -> int:
    target = architecture_of(grid)
    shapes = [tile.shape_of(op.result.type) for op in products]

    def splits(warps: int) -> list[wgmma.Split | None]:
        return [split_of(target, m, n, warps) for m, n in shapes]

    def room(warps: int) -> int:
        return computing_registers(target, warps) - WORKING_REGISTERS

    # Two warpgroups keep the tensor cores busy while either waits. They should share rows, which lets one
    # product feed the next from registers.
    choices = [grid.warps.data] if grid.warps else [groups * WARPGROUP for groups in (2, 3, 1, 4)]
    choices = [warps for warps in choices if warps + WARPGROUP <= MAX_WARPS and all(splits(warps))]
    choices.sort(key=lambda warps: any(split and split.column_groups > 1 for split in splits(warps)))
    names = ", ".join(f"{m}x{n}" for m, n in dict.fromkeys(shapes))
    if not choices:
        raise refuse(
            products[0],
            f"products of {names} cannot be shared among {number_or(grid.warps, 0) or 'any'} warps: "
            f"each {WARPGROUP} take a multiple of {wgmma.ROWS} rows and at most {wgmma.MAX_COLUMNS} columns; "
            "change the tile or `warps`",
        )
    for warps in choices:
        if accumulator_registers(grid, warps) <= room(warps):
            return warps
    raise _too_large(grid, products, choices[0])


def _too_large(grid: tile.GridOp, products: list[tile.MatmulOp], warps: int) -> CompileError:
    names = ", ".join(f"{m}x{n}" for m, n in dict.fromkeys(tile.shape_of(op.result.type) for op in products))
    room = computing_registers(architecture_of(grid), warps) - WORKING_REGISTERS
    return refuse(
        products[0],
        f"accumulators of {names} need {accumulator_registers(grid, warps)} registers in each thread "
        f"of {warps} warps, and {room} are free; use a smaller tile",
    )


def _room_wanted(grid: tile.GridOp, products: list[tile.MatmulOp]) -> int:
    """The registers that a thread should have beside its sums for `mma.sync`."""
    matrices = (op for op in all_of(tile.LoadOp, grid) if len(tile.shape_of(op.result.type)) == 2)
    if any(access_bytes(op)[1] < VECTOR_BYTES and min(op.extents) > 1 for op in matrices):
        return UNALIGNED_ROOM
    last = products[-1]
    if result_of(last.left, tile.DecompressOp) and tile.format_of(last.left.type).bytes == 1:
        return UNALIGNED_ROOM
    feeding = [op.result for op in products[:-1] if op.result in dependencies([last.left])]
    lesser = sum(registers_of(x, WARPGROUP) for x in feeding) < registers_of(last.result, WARPGROUP)
    return CHAINED_ROOM if feeding and lesser else FRAGMENT_ROOM


def _warps_for_fragments(grid: tile.GridOp, products: list[tile.MatmulOp]) -> int:
    """The fewest warps whose sums leave ample room: the more a warp sums, the more it reuses fragments."""
    target, shapes = architecture_of(grid), dict.fromkeys(tile.shape_of(op.result.type) for op in products)
    names = ", ".join(f"{m}x{n}" for m, n in shapes)
    choices = [grid.warps.data] if grid.warps else [groups * WARPGROUP for groups in (1, 2, 3, 4)]
    if not (choices := [warps for warps in choices if all(mma_sync.split(m, n, warps) for m, n in shapes)]):
        raise refuse(
            products[0],
            f"products of {names} cannot be shared among {number_or(grid.warps, 0) or 'any'} warps: "
            f"each takes a multiple of {mma_sync.ROWS} rows and of {mma_sync.COLUMNS} columns; "
            "change the tile or `warps`",
        )

    def spare(warps: int) -> int:
        return computing_registers(target, warps) - accumulator_registers(grid, warps)

    warps = next(
        (warps for warps in choices if spare(warps) >= _room_wanted(grid, products)), max(choices, key=spare)
    )
    if spare(warps) < WORKING_REGISTERS:
        raise _too_large(grid, products, warps)
    return warps


def largest_tile(kernel: Operation) -> int:
    """The elements of the kernel's largest register tile."""
    return max(
        (prod(tile.shape_of(x.type)) for op in kernel.walk() for x in op.results if is_tile(x)), default=1
    )


def plain_warps(elements: int) -> int:
    """The warps for a kernel without tensor cores whose largest tile has so many elements."""
    if elements > USUAL_WARPS * LANES * ROOMY_ELEMENTS:
        return MAX_WARPS
    wanted = -(-elements // (LANES * ELEMENTS_PER_THREAD))
    least = min(WARPGROUP, -(-elements // LANES))
    return 1 << (min(max(wanted, least), USUAL_WARPS) - 1).bit_length()


def _axes_behind(grid: tile.GridOp, values: list[SSAValue], through_memory: bool = True) -> set[int]:
    found = dependencies(
        values, lambda x: not through_memory and isinstance(x.owner, tile.LoadOp | tile.GatherOp)
    )
    return {point.index for point in grid.body.block.args if point in found}


def _matrix_loads(grid: tile.GridOp) -> dict[tile.LoadOp, int]:
    """With their bytes."""
    loads = (op for op in all_of(tile.LoadOp, grid) if len(op.extents) >= 2)
    return {op: prod(op.extents) * tile.format_of(op.result.type).bytes for op in loads}


def _shared_bytes(grid: tile.GridOp) -> list[int]:
    """For each axis, the bytes of the innermost loads that are the same at all points along it."""
    loads, totals = _matrix_loads(grid), [0] * len(grid.extents)
    deepest = max((loop_depth(op, grid) for op in loads), default=0)
    for op, size in loads.items():
        if loop_depth(op, grid) == deepest:
            for axis in set(range(len(totals))) - _axes_behind(grid, [*op.operands, *steering(op, grid)]):
                totals[axis] += size
    return totals


def _resident(grid: tile.GridOp, warps: int) -> int:
    """Two small blocks with shallow rings fit a multiprocessor, and each works through the other's waits."""
    target = architecture_of(grid)
    if warps != WARPGROUP or not grid.stages or "wgmma" not in target.features:
        return 1
    needed = grid.stages.data * sum(_matrix_loads(grid).values()) + SMALL_STAGING_BYTES
    return 2 if 2 * needed <= target.shared_bytes and accumulator_registers(grid, warps) <= SMALL_SUMS else 1


def _can_repeat_a_point(grid: tile.GridOp) -> bool:
    """Whether a spare block can run a point again, unnoticed, if it only skips the stores."""
    written = written_roots(grid)
    reads = (op for op in grid.walk() if isinstance(op, tile.LoadOp | tile.GatherOp | tile.AtomicOp))
    return not any(roots(op.view) & written for op in reads)


def _points_along(grid: tile.GridOp, axis: int) -> int | None:
    extent, step = integer_of(grid.extents[axis]), integer_of(grid.steps[axis])
    return None if extent is None or not step else -(-extent // step)


def _wants_teams(grid: tile.GridOp, products: list[tile.MatmulOp]) -> bool:
    """Whether the products are one loop, which one warpgroup can run, with much arithmetic after it."""
    if "tcgen05" in architecture_of(grid).features:  # Its epilogue already runs beside the products.
        return False
    loop = products[0].parent_op()
    if grid.warps or loop is None or loop.parent_op() is not grid:
        return False
    if not all(op.parent_op() is loop and accumulates_in_place(op) for op in products):
        return False
    target, shapes = architecture_of(grid), {tile.shape_of(op.result.type) for op in products}
    room = computing_registers(target, 2 * WARPGROUP) - 2 * WORKING_REGISTERS
    if accumulator_registers(grid, WARPGROUP) > room or not all(
        wgmma.split(m, n, WARPGROUP) for m, n in shapes
    ):
        return False
    epilogue = [op for op in grid.body.ops if any(tile.shape_of(type) in shapes for type in op.result_types)]
    counts = [_points_along(grid, axis) for axis in range(len(grid.extents))]
    several = None in counts or prod(n or 0 for n in counts) > number_or(grid.blocks, target.processors)
    return several and any(tile.function_of(op) in HEAVY_FUNCTIONS for op in epilogue)


def _patch_warps(grid: tile.GridOp) -> int | None:
    """For one large product on multiply-adds. The larger a thread's patch, the fewer operands it reads."""
    products = all_of(tile.MatmulOp, grid)
    if len(products) != 1 or (elements := prod(tile.shape_of(products[0].result.type))) < largest_tile(grid):
        return None
    warps = min(plain_warps(-(-elements // 2)), 2 * WARPGROUP)
    large = elements > WARPGROUP * LANES * ELEMENTS_PER_THREAD
    return warps if large and registers_of(products[0].result, warps) <= PATCH_REGISTERS else None


def _plain_shape(grid: tile.GridOp) -> BlockShape:
    elements, length = largest_tile(grid), long_axis(grid)
    cluster = 1
    if length and length >= SHORTEST_SHARED_AXIS:
        most = min(architecture_of(grid).max_cluster, number_or(grid.blocks, elements))
        cluster = min(1 << (-(-elements // BLOCK_ELEMENTS) - 1).bit_length(), most)
    cluster = number_or(grid.cluster, cluster) if length else 1
    share = -(-elements // cluster)
    halved = cluster > 1 and share <= BLOCK_ELEMENTS  # Each thread then holds `ROOMY_ELEMENTS`.
    warps = number_or(grid.warps, _patch_warps(grid) or plain_warps(-(-share // 2) if halved else share))
    return BlockShape(warps, grid.blocks is not None, cluster, split=length if cluster > 1 else None)


def block_shape(grid: tile.GridOp) -> BlockShape:
    rank = len(grid.extents)
    if number_or(grid.cluster, 1) > 1 and (lack := architecture_of(grid).lacks("clusters")):
        raise refuse(grid, f"this grid asks for a cluster, but {lack}")
    if not (products := tensor_products(grid)):
        return _plain_shape(grid)

    shared = [size * (_points_along(grid, a) != 1) for a, size in enumerate(_shared_bytes(grid))]
    axis = max(range(rank), key=lambda axis: shared[axis], default=-1)
    in_step = rank > 0 and shared[axis] > 0 and _can_repeat_a_point(grid)
    # A pair of blocks halves their common traffic from L2. An odd count would leave a block with nothing
    # to do, which is a fair risk in one large matrix but not in each of a batch.
    points = _points_along(grid, axis) if in_step else 1
    pairs = (rank == 2 if points is None else points % 2 == 0) and number_or(grid.blocks, 2) >= 2
    loops = [op for op in grid.walk() if isinstance(op, LOOPS) and tensor_products(op)]
    bounds = [x for loop in loops if isinstance(loop, scf.ForOp) for x in controls(loop)]
    uneven = _axes_behind(grid, bounds, through_memory=False)
    tests = [op.cond for loop in loops for op in ancestors(loop, grid) if isinstance(op, scf.IfOp)]
    looked_up = [x for x in (*bounds, *tests) if not _axes_behind(grid, [x], through_memory=False)]
    unforeseen = not uneven and bool(_axes_behind(grid, looked_up))
    by_warp = architecture_of(grid).multiplies_by_warp  # Its loads neither cross points nor multicast.
    teams = not (uneven or unforeseen or by_warp) and _wants_teams(grid, products)
    warps = WARPGROUP if teams else (_warps_for_fragments if by_warp else _tensor_core_warps)(grid, products)
    return BlockShape(
        warps,
        resident=1 if teams else _resident(grid, warps),
        teams=teams,
        persistent=not by_warp or grid.blocks is not None,
        cluster=number_or(grid.cluster, 2 if pairs and not by_warp else 1) if rank else 1,
        cluster_axis=axis if in_step else rank - 1,
        in_step=in_step,
        banded=rank >= 2 and all(shared[-2:]),
        uneven=max((a for a in range(rank) if _points_along(grid, a) != 1), default=None) in uneven,
        unforeseen=unforeseen,
    )
