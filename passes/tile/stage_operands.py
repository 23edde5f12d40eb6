"""Put the operands of tensor-core matmuls in swizzled shared memory, where the tensor cores read them.

A loaded operand is copied there directly by a `tile.fetch`, which `async-schedule` can later run ahead. So is
any other matrix that a loop with matmuls loads, and its users then read it from shared memory. A vector
goes the same way if the accumulators leave no registers to load it into.

A computed operand is written to shared memory where it is computed. The exception is a left operand that is
computed in the same block of ops as its matmul, which stays in registers.

The tensor cores read some dtypes only in K-major order. If memory has such an operand the other way round, it
is transposed in registers.

An operand that is to be rounded to tf32 is rounded by its copy, which TMA does for nothing.

An `ordered` launch also copies the matrices that it never writes, so that they load while it waits.
"""

from dataclasses import dataclass
from math import copysign

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr, i32
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...dialects.schedule import LaunchSchedule
from ...hardware.architectures import MAX_MAP_RANK
from ...hardware.block_formats import ATOM_ROWS
from ...hardware.mma_dtypes import TF32_HALF_ULP, is_transposable
from ...hardware.shared_layout import SWIZZLE_ROWS, SwizzleAtom, widest_swizzle_atom
from ..analysis.alignment import alignment_of
from ..analysis.flow import (
    definer,
    dependencies,
    is_inside,
    is_own_loop,
    is_tile,
    result_of,
    tile_bytes,
    users,
)
from ..analysis.matmuls import (
    WORKING_REGISTERS,
    accumulator_registers,
    computing_registers,
    scaled_sides,
    split_of,
    takes_left_from_registers,
    tensor_core_matmuls,
)
from ..analysis.memory import aliases_of, roots, suits_tma, written_roots
from ..analysis.runs import reads_vectors
from ..rewriting import LaunchPass, all_of, backward_slice, move, remove_dead_code, replace
from ..stacked import stacked_load
from .ordered import with_room_for_maps

# A smaller tile would waste a stage of the ring buffer, and a larger one would leave it too few.
PREFETCHED_BYTES = range(2**11, 2**15 + 1)


def _fills_with_zero(load: tile.LoadOp) -> bool:
    fill = 0 if load.fill is None else constant_of(load.fill)
    return fill == 0 and copysign(1, fill) > 0


def _stacked_load(value: SSAValue) -> tile.LoadOp | None:
    """The load of more than two axes that a matrix was reshaped from, if one copy can do both steps."""
    if not ((load := stacked_load(definer(value))) and _fills_with_zero(load)):
        return None
    return None if alignment_of(load.view, likely=True).unit in load.axes.data[:-1] else load


def _swizzle_atom(value: SSAValue, minor: int, run: int | None = None) -> SwizzleAtom | None:
    """Choose the swizzle atom for an operand. For a loaded one, it runs along the axis contiguous in memory.

    If `run` is given, each group of that many columns consists of whole atoms.
    """
    shape = list(tile.shape_of(value.type))
    if (load := result_of(value, tile.LoadOp)) and (
        unit := alignment_of(load.view, likely=True).unit
    ) in load.axes.data:
        minor = load.axes.data.index(unit)
    if gather := result_of(value, tile.GatherOp):
        minor = next((axis for axis in (minor, 1 - minor) if reads_vectors(gather, axis)), minor)
    if run and shape[minor] % run == 0:
        shape[minor] = run
    return widest_swizzle_atom(shape, tile.dtype_of(value.type).bytes, minor)


def _stage(
    value: SSAValue, swizzle_atom: SwizzleAtom | None, label: str, transposed: bool = False
) -> SSAValue:
    """Make a shared tile that holds `value`, and fill it where `value` is defined.

    A `transposed` value always passes through registers, and is never copied directly from global memory.
    """
    stacked = None if transposed else _stacked_load(value)
    type, op = tile.RegType.of(value), stacked or definer(value)
    builder = (
        Builder.after(op) if isinstance(value.owner, Operation) else Builder.before(op).at_start(value.owner)
    )
    load = stacked or result_of(value, tile.LoadOp)
    label = (load and load.view.name_hint) or value.name_hint or label
    shared = builder.value(
        tile.AllocOp(label, tile.SharedType(type.shape, type.element, swizzle_atom), managed=True), label
    )
    if load and _fills_with_zero(load) and not transposed:
        builder.insert(
            tile.CopyToSharedOp(
                load.view, load.at, load.axes.data, shared, load.extents[:-1] if stacked else ()
            )
        )
    else:
        builder.insert(tile.WriteOp(value, shared, builder.indices([0, 0])))
    return shared


def _follows_a_scan_of_columns(value: SSAValue) -> bool:
    """In an operand's layout each row is in other lanes, so such a scan would shuffle every element."""
    inputs = (x for op in backward_slice([value], lambda op: bool(tile.function_of(op))) for x in op.operands)
    return any(isinstance(x.owner, tile.SCANS) and x.owner.axis.data == 0 for x in inputs)


def _stays_in_registers(op: tile.MatmulOp) -> bool:
    """Whether the left operand is computed beside its matmul, which can take it from registers."""
    value, load = op.left, result_of(op.left, tile.LoadOp)
    beside = definer(value).parent is op.parent or value.owner is op.parent
    if not (beside and takes_left_from_registers(op, warp.role_of(op).warps.data)):
        return False
    copied = (load and _fills_with_zero(load)) or _stacked_load(value)
    return not (copied or result_of(value, tile.TransposeOp) or _follows_a_scan_of_columns(value))


def _columns_per_warpgroup(op: tile.MatmulOp) -> int | None:
    """The columns of the right operand that one descriptor covers, if warpgroups divide the columns."""
    target, (m, n) = architecture_of(op), tile.shape_of(op.result.type)
    split = split_of(target, m, n, warp.role_of(op).warps.data)
    return split.columns if not target.multiplies_by_warp and split and split.column_groups > 1 else None


def _stage_operand(op: tile.MatmulOp, position: int, staged: dict[SSAValue, SSAValue]) -> None:
    value, label = op.operands[position], ("left", "right")[position]
    if not is_tile(value) or (position == 0 and _stays_in_registers(op)):
        return
    transpose = result_of(value, tile.TransposeOp)
    source = transpose.source if transpose else value
    k_axis, dtype = (1 - position) ^ bool(transpose), tile.dtype_of(value.type)
    # Threads hold a computed tile along its rows, so it is written that way whichever axis is K.
    minor = k_axis if result_of(source, tile.LoadOp) else 1
    swizzle_atom = _swizzle_atom(source, minor, _columns_per_warpgroup(op) if position == 1 else None)
    if not is_transposable(dtype) and not (swizzle_atom and swizzle_atom.minor == k_axis):
        swizzle_atom = widest_swizzle_atom(tile.shape_of(source.type), dtype.bytes, k_axis)
        shared = _stage(source, swizzle_atom, label, transposed=True)
        op.operands[position] = (
            Builder.before(op).value(tile.TransposeOp(shared, (1, 0))) if transpose else shared
        )
        return
    if source not in staged or tile.SharedType.of(staged[source]).swizzle_atom != swizzle_atom:
        staged[source] = _stage(source, swizzle_atom, label)
    shared = staged[source]
    op.operands[position] = (
        Builder.before(op).value(tile.TransposeOp(shared, transpose.order.data)) if transpose else shared
    )


def rounded_to_tf32(builder: Builder, value: SSAValue) -> SSAValue:
    """Add half the last place of a tf32, since the tensor cores truncate. A NaN is left alone."""
    bits = builder.value(tile.BitcastOp(value, tile.with_element(value.type, i32)))
    raised = builder.value(tile.BitcastOp(builder.add(bits, TF32_HALF_ULP), value.type))
    return builder.apply("select", builder.apply("eq", value, value), raised, value)


def _stage_rounded(op: tile.MatmulOp, position: int) -> None:
    """Stage an operand in a buffer of its own, since other users must not see it rounded."""
    value = op.operands[position]
    _stage_operand(op, position, {})
    *_, shared = aliases_of(op.operands[position])
    writers = [x for x in users(shared) if isinstance(x, tile.CopyToSharedOp | tile.WriteOp)]
    if is_tile(shared):
        op.operands[position] = rounded_to_tf32(Builder.before(op), value)
    for writer in writers if is_tile(value) and not is_tile(shared) else ():
        if isinstance(writer, tile.WriteOp):
            builder = Builder.before(writer)
            builder.insert(tile.WriteOp(rounded_to_tf32(builder, writer.value), shared, writer.at))
            replace(writer)
        else:
            writer.tf32 = UnitAttr()


def _stage_scaled(op: tile.DequantizeOp) -> None:
    """Stage the codes and the scales of one operand of a block-scaled matmul."""
    if lack := architecture_of(op).lacks("block-scaled MMA"):
        raise refuse(op, f"cannot multiply {op.word.data}: {lack}")
    readers = [
        y for x in users(op.result) for y in (users(x.result) if isinstance(x, tile.TransposeOp) else [x])
    ]
    for reader in readers:
        sides = scaled_sides(reader) if isinstance(reader, tile.MatmulOp) else []
        if op not in sides or sides[0].format.kind != sides[1].format.kind:
            raise refuse(
                op, "block-scaled values can only be multiplied, as `a @ b.T`, by others of their kind"
            )
        if tile.shape_of(reader.results[0].type) not in ((ATOM_ROWS, ATOM_ROWS), (ATOM_ROWS, 2 * ATOM_ROWS)):
            raise refuse(
                reader, "a block-scaled matmul has 128 rows, and 128 or 256 columns; change the tile"
            )
    for position, value in enumerate(op.operands):
        if is_tile(value):
            op.operands[position] = _stage(
                value, widest_swizzle_atom(tile.shape_of(value.type), 1, 1), "codes"
            )


def _is_streamed(load: tile.LoadOp) -> bool:
    """Whether a load brings in a new matrix for each iteration of a loop with tensor-core matmuls."""
    loop = load.parent_op()
    in_loop = loop is not None and is_own_loop(loop) and bool(tensor_core_matmuls(loop))
    return (
        in_loop
        and len(load.axes.data) == 2
        and _fills_with_zero(load)
        and _swizzle_atom(load.result, 1) is not None
    )


def _can_run_ahead(load: tile.LoadOp, launch: host.LaunchOp) -> bool:
    """Whether a load of an `ordered` launch is a large tile that can be fetched before any wait."""
    if not (LaunchSchedule.ordered.is_set(launch) and len(load.extents) == 2 and _fills_with_zero(load)):
        return False
    large = tile_bytes(load.result) in PREFETCHED_BYTES
    swizzle_atom = _swizzle_atom(load.result, 1) if large else None
    unwritten = swizzle_atom and written_roots(launch).isdisjoint(roots(load.view))
    return bool(swizzle_atom and unwritten and suits_tma(load, swizzle_atom.minor))


def _rows_that_crowd_registers(loop: scf.ForOp, launch: host.LaunchOp) -> list[tile.ReshapeOp]:
    """The vectors that a loop of dependent matmuls loads as rows, if the registers cannot hold them early.

    A thread needs a quarter of a row that is broadcast over an accumulator.
    """
    target, warps, matmuls = architecture_of(launch), launch.warps.data, tensor_core_matmuls(loop)
    results = {op.result for op in matmuls}
    if "wgmma" not in target.features or results.isdisjoint(dependencies(op.left for op in matmuls)):
        return []
    rows: list[tile.ReshapeOp] = []
    for op in loop.body.ops:
        if isinstance(op, tile.ReshapeOp) and (load := result_of(op.source, tile.LoadOp)):
            is_row = tile.shape_of(op.result.type) == (1, *load.extents) and load.parent is op.parent
            is_plain = len(load.at) < MAX_MAP_RANK and not is_inside(load.view, launch)
            if (
                is_row
                and is_plain
                and len(load.extents) == 1
                and _fills_with_zero(load)
                and suits_tma(load, 0)
            ):
                rows.append(op)
    needed = accumulator_registers(loop, warps) + sum(tile.shape_of(op.result.type)[1] // 4 for op in rows)
    return rows if needed + 2 * WORKING_REGISTERS >= computing_registers(target, warps) else []


def _load_as_matrix(row: tile.ReshapeOp, launch: host.LaunchOp) -> None:
    """Load a vector as the first row of a swizzle atom, so that it streams like any matrix.

    Its view gains an axis of extent 1. The other rows lie past the edge, and read no memory.
    """
    load, plan = result_of(row.source, tile.LoadOp), Builder.before(launch)
    assert load is not None
    axes, (unit, align) = range(len(load.at)), alignment_of(load.view)
    sizes, strides = ([query(load.view, axis) for axis in axes] for query in (plan.dim, plan.stride))
    view = plan.view(load.view, 0, [*sizes, 1], [*strides, align])
    view = plan.value(tile.AssumeOp(view, unit, align), load.view.name_hint)
    builder, shape = Builder.before(load), tile.shape_of(row.result.type)
    at, order = builder.indices([*load.at, 0]), (len(axes), *load.axes.data)
    matrix = builder.value(tile.LoadOp(view, at, order, (SWIZZLE_ROWS, shape[1])))
    replace(row, builder.value(tile.SliceOp(matrix, (0, 0), shape)))


@dataclass(frozen=True)
class StageOperands(LaunchPass):
    """Stage the operands of the tensor cores in shared memory, and copy the loaded ones straight into it."""

    name = "tile-stage-operands"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for scaled in all_of(tile.DequantizeOp, launch):
            _stage_scaled(scaled)
        if not (matmuls := tensor_core_matmuls(launch)) and not LaunchSchedule.ordered.is_set(launch):
            return
        loops = all_of(scf.ForOp, launch) if LaunchSchedule.managed.is_set(launch) else ()
        for loop in filter(is_own_loop, loops):
            for row in _rows_that_crowd_registers(loop, launch):
                _load_as_matrix(row, launch)
        staged: dict[SSAValue, SSAValue] = {}
        for op in matmuls:
            if op.int4 and (lack := architecture_of(op).lacks("int4 MMA")):
                raise refuse(op, f"cannot multiply 4-bit integers: {lack}")
            for position in () if scaled_sides(op) else (0, 1):
                if op.rounds and not architecture_of(op).multiplies_by_warp:
                    _stage_rounded(op, position)
                else:
                    _stage_operand(op, position, staged)
            op.rounds = op.rounds if architecture_of(op).multiplies_by_warp else None
        remove_dead_code(launch)
        loads = all_of(tile.LoadOp, launch)
        early = with_room_for_maps([load for load in loads if _can_run_ahead(load, launch)], launch)
        for load in loads:
            value = load.result
            if value not in staged and (_is_streamed(load) or load in early):
                staged[value] = _stage(value, _swizzle_atom(value, 1), "streamed")
            if value in staged and _fills_with_zero(load):
                copy = next(op for op in users(staged[value]) if isinstance(op, tile.CopyToSharedOp))
                move([definer(staged[value]), copy], Builder.before(load))  # Another staging may read it.
                whole = Builder.after(copy)
                read = whole.insert(tile.ReadOp(staged[value], whole.indices([0, 0]), tile.RegType.of(value)))
                builder = Builder.before(read)
                for part in users(value):  # Each slice can then take the layout that its own users prefer.
                    if isinstance(part, tile.SliceOp):
                        at, type = builder.indices(part.at.data), tile.RegType.of(part.result)
                        replace(part, builder.value(tile.ReadOp(staged[value], at, type)))
                value.replace_all_uses_with(read.result)
        remove_dead_code(launch)
