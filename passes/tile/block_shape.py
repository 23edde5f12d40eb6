"""The heuristics that choose a kernel's warps, its cluster size and the order of its work tiles."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...dialects.schedule import add_remark
from ...errors import CompileError
from ...hardware import mma_sync, wgmma
from ...hardware.architectures import LANES, MAX_WARPS, VECTOR_BYTES, WARPGROUP
from ..analysis.alignment import access_bytes
from ..analysis.flow import (
    LOOPS,
    accumulates_in_place,
    ancestors,
    control_dependences,
    controls,
    dependencies,
    is_inside,
    is_tile,
    loop_depth,
    ops_of,
    result_of,
    tile_bytes,
    work_tiles_along,
)
from ..analysis.long_axis import long_axis
from ..analysis.matmuls import (
    FRAGMENT_ROOM,
    WORKING_REGISTERS,
    accumulator_registers,
    computing_registers,
    gathers_its_operand,
    registers_of,
    split_of,
    tensor_core_matmuls,
    tile_registers,
)
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops, waiting_ops
from ..analysis.runs import reads_vectors
from ..rewriting import all_of, backward_slice

# This keeps enough loads in flight to hide their latency, and leaves room for several blocks.
ELEMENTS_PER_THREAD = 32
USUAL_WARPS = 16  # A block gets more warps than this only if its tiles would not fit otherwise.
MAX_ELEMENTS_PER_THREAD = 64  # What a thread in a block of `USUAL_WARPS` can hold with registers to spare.
BLOCK_ELEMENTS = 16384  # A cluster shares any larger tile, so that a multiprocessor can hold several blocks.
# Along a shorter axis, each block's part of a row would be too short to read efficiently.
SHORTEST_SHARED_AXIS = 1024
# The most registers for the accumulator of a matmul without tensor cores: 8 x 16 of f32.
PATCH_REGISTERS = 128
UNALIGNED_REGISTERS = 136  # Unaligned loads pass through registers, and 8-bit sparse fragments take as many.
ADDRESS_REGISTERS = 3  # For each element of a gather that reads no vectors: its address, and its indices.
CHAINED_REGISTERS = 56  # Chained MMAs need fewer registers, because the first accumulator dies early.
SMALL_ACCUMULATOR = 64  # This is half of a thread's registers when two blocks share a multiprocessor.
SMALL_STAGING_BYTES = 2**14  # The shared memory through which such an accumulator is stored.

_HEAVY = """
    exp exp2 exp2_ftz expm1 log log2 log10 log1p pow cbrt sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma
"""
HEAVY_FUNCTIONS = tuple(_HEAVY.split())


@dataclass(frozen=True)
class BlockShape:
    warps: int
    persistent: bool
    """Whether a block loops over work tiles, so that its loads can run ahead from one into the next."""
    cluster: int = 1
    cluster_axis: int = -1
    """The grid axis along which the blocks of a cluster lie."""
    in_lockstep: bool = False
    """Whether the blocks of a cluster run the same iterations, and so can share their loads."""
    grouped_raster: bool = False
    """Whether to use grouped rasterisation: along each of the last two axes, L2 can serve repeated loads."""
    uneven: bool = False
    """Whether the work per tile varies along the last axis that has several tiles, as with a causal mask."""
    data_dependent: bool = False
    """Whether the work per tile depends on data that the kernel loads, as with groups of rows of any size."""
    resident: int = 1
    """How many persistent blocks one multiprocessor holds."""
    ping_pong: bool = False
    """Whether two consumer warpgroups, of `warps` warps each, take alternate work tiles."""
    split: int | None = None
    """If all the blocks of a cluster run one work tile, the extent of the axis that they divide."""


def _tensor_core_warps(grid: tile.GridOp, matmuls: list[tile.MatmulOp]) -> int:
    target = architecture_of(grid)
    shapes = [tile.shape_of(op.result.type) for op in matmuls]

    def splits(warps: int) -> list[wgmma.WgmmaSplit | None]:
        return [split_of(target, m, n, warps) for m, n in shapes]

    def room(warps: int) -> int:
        return computing_registers(target, warps) - WORKING_REGISTERS

    # Two warpgroups keep the tensor cores busy while either one waits. They should divide the rows and not
    # the columns, because one matmul can then feed the next from registers.
    choices = [grid.warps.data] if grid.warps else [groups * WARPGROUP for groups in (2, 3, 1, 4)]
    choices = [warps for warps in choices if warps + WARPGROUP <= MAX_WARPS and all(splits(warps))]
    choices.sort(key=lambda warps: any(split and split.column_groups > 1 for split in splits(warps)))
    names = ", ".join(f"{m}x{n}" for m, n in dict.fromkeys(shapes))
    if not choices:
        raise refuse(
            matmuls[0],
            f"matmuls of {names} cannot be shared among {number_or(grid.warps, 0) or 'any'} warps: "
            f"each group of {WARPGROUP} warps takes a multiple of {wgmma.ROWS} rows "
            f"and at most {wgmma.MAX_COLUMNS} columns; "
            "change the tile or `warps`",
        )
    if not (fitting := [warps for warps in choices if accumulator_registers(grid, warps) <= room(warps)]):
        raise _too_large(grid, matmuls, choices[0])
    # Warpgroups that divide the columns cost less than spills do.
    spilled = partial(_spilled_registers, grid)
    return next((warps for warps in fitting if not spilled(warps)), None) or min(fitting, key=spilled)


def _spilled_registers(grid: tile.GridOp, warps: int) -> int:
    """How many registers of each thread the tiles alone would overflow, however little else it needs."""
    return max(tile_registers(grid, warps) - computing_registers(architecture_of(grid), warps), 0)


def _too_large(grid: tile.GridOp, matmuls: list[tile.MatmulOp], warps: int) -> CompileError:
    names = ", ".join(f"{m}x{n}" for m, n in dict.fromkeys(tile.shape_of(op.result.type) for op in matmuls))
    room = computing_registers(architecture_of(grid), warps) - WORKING_REGISTERS
    return refuse(
        matmuls[0],
        f"accumulators of {names} need {accumulator_registers(grid, warps)} registers in each thread "
        f"of {warps} warps, and {room} are free; use a smaller tile",
    )


def _spare_registers_wanted(grid: tile.GridOp, matmuls: list[tile.MatmulOp]) -> int:
    """The registers that a thread should have for `mma.sync`, besides its accumulators."""
    matrices = (op for op in all_of(tile.LoadOp, grid) if len(tile.shape_of(op.result.type)) == 2)
    if any(access_bytes(op)[1] < VECTOR_BYTES and min(op.extents) > 1 for op in matrices):
        return UNALIGNED_REGISTERS
    last = matmuls[-1]
    if result_of(last.left, tile.DecompressOp) and tile.dtype_of(last.left.type).bytes == 1:
        return UNALIGNED_REGISTERS
    feeding = [op.result for op in matmuls[:-1] if op.result in dependencies([last.left])]
    lesser = sum(registers_of(x, WARPGROUP) for x in feeding) < registers_of(last.result, WARPGROUP)
    return CHAINED_REGISTERS if feeding and lesser else FRAGMENT_ROOM


def _gathered_singly(matmuls: list[tile.MatmulOp]) -> int:
    """The elements of the first matmul's largest operand that is gathered with an address for each."""
    operands = [matmuls[0].left, matmuls[0].right]
    steps = backward_slice(operands, lambda op: tile.function_of(op) is not None)
    gathers = (result_of(x, tile.GatherOp) for x in (*operands, *(x for op in steps for x in op.operands)))
    matrices = (op for op in gathers if op and len(tile.shape_of(op.result.type)) == 2)
    singly = (op for op in matrices if not (reads_vectors(op, 0) or reads_vectors(op, 1)))
    return max((prod(tile.shape_of(op.result.type)) for op in singly), default=0)


def _warps_for_fragments(grid: tile.GridOp, matmuls: list[tile.MatmulOp]) -> int:
    """The fewest warps whose accumulators leave enough registers free.

    Fewer warps are better, because a warp with a larger accumulator reuses each fragment more often.
    """
    target, shapes = architecture_of(grid), dict.fromkeys(tile.shape_of(op.result.type) for op in matmuls)
    names = ", ".join(f"{m}x{n}" for m, n in shapes)
    choices = [grid.warps.data] if grid.warps else [groups * WARPGROUP for groups in (1, 2, 3, 4)]
    if not (choices := [warps for warps in choices if all(mma_sync.split(m, n, warps) for m, n in shapes)]):
        raise refuse(
            matmuls[0],
            f"matmuls of {names} cannot be shared among {number_or(grid.warps, 0) or 'any'} warps: "
            f"each warp takes a multiple of {mma_sync.ROWS} rows and of {mma_sync.COLUMNS} columns; "
            "change the tile or `warps`",
        )

    def spare(warps: int) -> int:
        return computing_registers(target, warps) - accumulator_registers(grid, warps)

    def is_enough(warps: int) -> bool:
        addresses = ADDRESS_REGISTERS * _gathered_singly(matmuls) // (warps * LANES)
        return spare(warps) >= _spare_registers_wanted(grid, matmuls) + addresses

    warps = next(filter(is_enough, choices), max(choices, key=spare))
    if spare(warps) < WORKING_REGISTERS:
        raise _too_large(grid, matmuls, warps)
    return warps


def largest_tile(kernel: Operation) -> int:
    """The number of elements in the kernel's largest register tile."""
    return max(
        (prod(tile.shape_of(x.type)) for op in ops_of(kernel) for x in op.results if is_tile(x)), default=1
    )


def plain_warps(elements: int) -> int:
    """The number of warps for a kernel without tensor cores, given the size of its largest tile."""
    if elements > USUAL_WARPS * LANES * MAX_ELEMENTS_PER_THREAD:
        return MAX_WARPS
    wanted = -(-elements // (LANES * ELEMENTS_PER_THREAD))
    least = min(WARPGROUP, -(-elements // LANES))
    return 1 << (min(max(wanted, least), USUAL_WARPS) - 1).bit_length()


def _grid_axes_used_by(grid: tile.GridOp, values: list[SSAValue], through_memory: bool = True) -> set[int]:
    """The grid axes whose coordinates these values depend on. Without `through_memory`, loads are opaque."""
    found = dependencies(
        values, lambda x: not through_memory and isinstance(x.owner, tile.LoadOp | tile.GatherOp)
    )
    return {coordinate.index for coordinate in grid.body.block.args if coordinate in found}


def _matrix_loads(grid: tile.GridOp) -> dict[tile.LoadOp, int]:
    """The loads of two or more axes, each with its size in bytes."""
    loads = (op for op in all_of(tile.LoadOp, grid) if len(op.extents) >= 2)
    return {op: tile_bytes(op.result) for op in loads}


def _reused_bytes(grid: tile.GridOp) -> list[int]:
    """For each grid axis, the bytes of the innermost loads that are the same for all work tiles along it."""
    loads, totals = _matrix_loads(grid), [0] * len(grid.extents)
    deepest = max((loop_depth(op, grid) for op in loads), default=0)
    for op, size in loads.items():
        if loop_depth(op, grid) == deepest:
            for axis in set(range(len(totals))) - _grid_axes_used_by(
                grid, [*op.operands, *control_dependences(op, grid)]
            ):
                totals[axis] += size
    return totals


def _resident_blocks(grid: tile.GridOp, warps: int) -> int:
    """Two small blocks with few stages fit one multiprocessor, where each works while the other waits."""
    target = architecture_of(grid)
    if warps != WARPGROUP or not grid.stages or "wgmma" not in target.features:
        return 1
    needed = grid.stages.data * sum(_matrix_loads(grid).values()) + SMALL_STAGING_BYTES
    return (
        2
        if 2 * needed <= target.shared_bytes and accumulator_registers(grid, warps) <= SMALL_ACCUMULATOR
        else 1
    )


def _can_repeat_a_work_tile(grid: tile.GridOp) -> bool:
    """Whether a spare block can repeat a work tile without any effect, provided that it skips the stores."""
    written = written_roots(grid)
    reads = (op for op in ops_of(grid) if isinstance(op, tile.LoadOp | tile.GatherOp | tile.AtomicAccess))
    return not ordering_ops(grid) and not any(roots(op.view) & written for op in reads)


def _wants_ping_pong(grid: tile.GridOp, matmuls: list[tile.MatmulOp]) -> bool:
    """Whether the matmuls form one loop that a single warpgroup can run, followed by a heavy epilogue."""
    if "tcgen05" in architecture_of(grid).features:  # There the epilogue already overlaps the MMAs.
        return False
    loop = matmuls[0].parent_op()
    if grid.warps or loop is None or loop.parent_op() is not grid:
        return False
    if not all(op.parent_op() is loop and accumulates_in_place(op) for op in matmuls):
        return False
    target, shapes = architecture_of(grid), {tile.shape_of(op.result.type) for op in matmuls}
    room = computing_registers(target, 2 * WARPGROUP) - 2 * WORKING_REGISTERS
    if accumulator_registers(grid, WARPGROUP) > room or not all(
        wgmma.split(m, n, WARPGROUP) for m, n in shapes
    ):
        return False
    epilogue = [op for op in grid.body.ops if any(tile.shape_of(type) in shapes for type in op.result_types)]
    # Several stores cannot each reload their inputs in chunks if they overwrite them, so those stay whole.
    loads = (op for op in epilogue if isinstance(op, tile.LoadOp))
    if len(all_of(tile.StoreOp, grid)) > 1 and any(roots(op.view) & written_roots(grid) for op in loads):
        return False
    counts = work_tiles_along(grid)
    several = None in counts or prod(n or 0 for n in counts) > number_or(grid.blocks, target.processors)
    return several and any(tile.function_of(op) in HEAVY_FUNCTIONS for op in epilogue)


def _patch_warps(grid: tile.GridOp) -> int | None:
    """The warps for one large matmul without tensor cores.

    Few warps are best, because a thread with a larger patch of the result reads fewer operands for each
    multiply-add.
    """
    matmuls = all_of(tile.MatmulOp, grid)
    if len(matmuls) != 1 or (elements := prod(tile.shape_of(matmuls[0].result.type))) < largest_tile(grid):
        return None
    warps = min(plain_warps(-(-elements // 2)), 2 * WARPGROUP)
    large = elements > WARPGROUP * LANES * ELEMENTS_PER_THREAD
    return warps if large and registers_of(matmuls[0].result, warps) <= PATCH_REGISTERS else None


def _plain_shape(grid: tile.GridOp) -> BlockShape:
    elements, cluster = largest_tile(grid), 1
    length = long_axis(grid) if elements > BLOCK_ELEMENTS or number_or(grid.cluster, 1) > 1 else None
    if length and length >= SHORTEST_SHARED_AXIS:
        most = min(architecture_of(grid).max_cluster, number_or(grid.blocks, elements))
        cluster = min(1 << (-(-elements // BLOCK_ELEMENTS) - 1).bit_length(), most)
    cluster = number_or(grid.cluster, cluster) if length else 1
    share = -(-elements // cluster)
    halved = cluster > 1 and share <= BLOCK_ELEMENTS  # Each thread then holds `MAX_ELEMENTS_PER_THREAD`.
    warps = number_or(grid.warps, _patch_warps(grid) or plain_warps(-(-share // 2) if halved else share))
    return BlockShape(warps, grid.blocks is not None, cluster, split=length if cluster > 1 else None)


def _pairs_up(grid: tile.GridOp, axis: int) -> bool:
    """Whether to form clusters of two along an axis, which halves the L2 traffic of their common loads.

    An odd number of work tiles leaves one block with nothing to do. When the number is unknown, that is a
    fair risk for one large matrix, but not for each matrix of a batch.
    """
    count = work_tiles_along(grid)[axis]
    even = len(grid.extents) == 2 if count is None else count % 2 == 0
    return even and number_or(grid.blocks, 2) >= 2


def _work_variation(grid: tile.GridOp) -> tuple[set[int], bool]:
    """The grid axes along which the matmul loops change length and, if none, whether loaded data does it."""
    loops = [op for op in ops_of(grid) if isinstance(op, LOOPS) and tensor_core_matmuls(op)]
    bounds = [x for loop in loops if isinstance(loop, scf.ForOp) for x in controls(loop)]
    uneven_axes = _grid_axes_used_by(grid, bounds, through_memory=False)
    tests = [op.cond for loop in loops for op in ancestors(loop, grid) if isinstance(op, scf.IfOp)]
    looked_up = [x for x in (*bounds, *tests) if not _grid_axes_used_by(grid, [x], through_memory=False)]
    return uneven_axes, not uneven_axes and bool(_grid_axes_used_by(grid, looked_up))


def _has_loaded_length(matmuls: list[tile.MatmulOp]) -> bool:
    loops = [loop for op in matmuls if isinstance(loop := op.parent_op(), scf.ForOp)]
    found = dependencies(x for loop in loops for x in controls(loop))
    return any(isinstance(x.owner, tile.LoadOp | tile.GatherOp) for x in found)


def _walks_a_list(grid: tile.GridOp, matmuls: list[tile.MatmulOp], warps: int) -> bool:
    """Whether one warpgroup runs dependent matmuls, in a loop whose length or whose addresses are loaded.

    That warpgroup mostly waits for latencies, so a second block should run beside it. Such a kernel gets one
    block for each work tile, and the GPU balances their lengths.
    """
    if warps != WARPGROUP or "wgmma" not in architecture_of(grid).features or grid.blocks:
        return False
    loop = matmuls[-1].parent_op()
    if not isinstance(loop, scf.ForOp):
        return False
    feeding = dependencies(matmuls[-1].operands[:2], lambda x: x.owner is loop.body.block)
    loads = (op for op in loop.body.ops if isinstance(op, tile.LoadOp | tile.GatherOp))
    places = [x for op in loads if op.result in feeding for x in op.operands]
    found = dependencies([*controls(loop), *places], lambda x: not is_inside(x, grid))
    is_loaded = any(isinstance(x.owner, tile.LoadOp | tile.GatherOp) for x in found)
    return is_loaded and any(op.result in feeding and op.parent_op() is loop for op in matmuls)


def _with_load_sharing(grid: tile.GridOp, shape: BlockShape) -> BlockShape:
    """Add to `shape` the cluster and the order of work tiles that let blocks share loads."""
    rank = len(grid.extents)
    reused = [size * (count != 1) for count, size in zip(work_tiles_along(grid), _reused_bytes(grid))]
    size = number_or(grid.cluster, 1)
    counts = [count or size for count in work_tiles_along(grid)]
    # Of axes that share as much, such as a batch and its rows, the best leaves the fewest blocks idle.
    axis = max(range(rank), key=lambda a: (reused[a], -(-counts[a] % size) / counts[a]), default=-1)
    in_lockstep = rank > 0 and reused[axis] > 0 and _can_repeat_a_work_tile(grid)
    multicasts = in_lockstep and _pairs_up(grid, axis) and not architecture_of(grid).multiplies_by_warp
    return replace(
        shape,
        cluster=number_or(grid.cluster, 2 if multicasts else 1) if rank else 1,
        cluster_axis=axis if in_lockstep else rank - 1,
        in_lockstep=in_lockstep,
        grouped_raster=rank >= 2 and all(reused[-2:]),
    )


def _tensor_core_shape(grid: tile.GridOp, matmuls: list[tile.MatmulOp]) -> BlockShape:
    uneven_axes, data_dependent = _work_variation(grid)
    # With `mma.sync`, loads do not run ahead into the next work tile, so a persistent block gains nothing.
    by_warp = architecture_of(grid).multiplies_by_warp
    regular = not (uneven_axes or data_dependent or by_warp or ordering_ops(grid))
    if ping_pong := regular and _wants_ping_pong(grid, matmuls):
        warps, resident = WARPGROUP, 1
    else:
        warps = (_warps_for_fragments if by_warp else _tensor_core_warps)(grid, matmuls)
        resident = number_or(grid.resident, _resident_blocks(grid, warps))
        if spilled := _spilled_registers(grid, warps):
            reason = f"the tiles that are live during a matmul need {spilled} more than a thread has"
            add_remark(grid, f"registers are likely to spill: {reason}; use smaller tiles, or more warps")
    if _walks_a_list(grid, matmuls, warps) or (gathers_its_operand(grid) and not grid.blocks):
        return BlockShape(warps, persistent=False)
    last_axis = max((axis for axis, count in enumerate(work_tiles_along(grid)) if count != 1), default=None)
    if by_warp and _has_loaded_length(matmuls):  # No order pairs long tiles with short ones.
        uneven_axes = set[int]()
    return BlockShape(
        warps,
        persistent=not by_warp or grid.blocks is not None,
        resident=resident,
        ping_pong=ping_pong,
        uneven=last_axis in uneven_axes,
        data_dependent=data_dependent,
    )


def block_shape(grid: tile.GridOp) -> BlockShape:
    if number_or(grid.cluster, 1) > 1 and (lack := architecture_of(grid).lacks("clusters")):
        raise refuse(grid, f"this grid asks for a cluster, but {lack}")
    if not (matmuls := tensor_core_matmuls(grid)):
        return _plain_shape(grid)
    shape = _with_load_sharing(grid, _tensor_core_shape(grid, matmuls))
    if not waiting_ops(grid):
        return shape
    # A kernel that waits for other blocks gets one block for each work tile, in the grid's own order. The GPU
    # starts blocks in order, so any earlier work tile that a block waits for has already started, however
    # few blocks are resident.
    return replace(
        shape,
        persistent=grid.blocks is not None,
        resident=1,
        grouped_raster=False,
        uneven=False,
        data_dependent=False,
    )
