"""Put the operands of the tensor cores where those read them: in swizzled shared memory.

A loaded operand goes there directly, as a `tile.fetch` that the schedule can later run ahead. So does any
other matrix that a loop of products loads, and its users read it from there. A computed operand is written
where it is computed, except that a left operand computed beside its product stays in registers.
A format that is read only along K is turned in registers, if memory has it the other way.
"""

from dataclasses import dataclass
from math import copysign

from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...hardware.block_formats import ATOM_ROWS
from ...hardware.multiplicands import is_transposable
from ...hardware.shared_layout import Panels, widest_panels
from ..analysis.facts import facts
from ..analysis.flow import LOOPS, definer, is_tile, users
from ..analysis.memory import stacks_rows
from ..analysis.products import scaled_sides, split_of, takes_held_left, tensor_products
from ..marks import INDEPENDENT
from ..rewriting import LaunchPass, all_of, remove_dead_code, replace, result_of


def _fills_with_zero(load: tile.LoadOp) -> bool:
    fill = 0 if load.fill is None else constant_of(load.fill)
    return fill == 0 and copysign(1, fill) > 0


def _stacked_load(value: SSAValue) -> tile.LoadOp | None:
    """The load of several axes that a matrix was reshaped from, if one fetch can do the work of both."""
    reshape = result_of(value, tile.ReshapeOp)
    load = reshape and result_of(reshape.source, tile.LoadOp)
    return load if load and _fills_with_zero(load) and stacks_rows(load, value) else None


def _panels(value: SSAValue, minor: int, run: int | None = None) -> Panels | None:
    """Along the axis that memory has contiguous, if `value` is loaded; each `run` columns in whole panels."""
    shape = list(tile.shape_of(value.type))
    if (load := result_of(value, tile.LoadOp)) and (
        unit := facts(load.view, likely=True).unit
    ) in load.axes.data:
        minor = load.axes.data.index(unit)
    if run and shape[minor] % run == 0:
        shape[minor] = run
    return widest_panels(shape, tile.format_of(value.type).bytes, minor)


def _stage(value: SSAValue, panels: Panels | None, label: str, turned: bool = False) -> SSAValue:
    """A new shared tile that holds `value`, from where that is defined. A `turned` one is never fetched."""
    stacked = None if turned else _stacked_load(value)
    type, op = tile.RegType.of(value), stacked or definer(value)
    builder = (
        Builder.after(op) if isinstance(value.owner, Operation) else Builder.before(op).at_start(value.owner)
    )
    load = stacked or result_of(value, tile.LoadOp)
    label = (load and load.view.name_hint) or value.name_hint or label
    shared = builder.value(
        tile.AllocOp(label, tile.SharedType(type.shape, type.element, panels), managed=True), label
    )
    if load and _fills_with_zero(load) and not turned:
        builder.insert(
            tile.FetchOp(load.view, load.at, load.axes.data, shared, load.extents[:-1] if stacked else ())
        )
    else:
        builder.insert(tile.WriteOp(value, shared, builder.indices([0, 0])))
    return shared


def _stage_operand(op: tile.MatmulOp, position: int, staged: dict[SSAValue, SSAValue]) -> None:
    value, depth_axis = op.operands[position], 1 - position
    if not is_tile(value):
        return
    flip = result_of(value, tile.TransposeOp)
    source = flip.source if flip else value
    load = result_of(source, tile.LoadOp)
    beside = definer(value).parent is op.parent or value.owner is op.parent
    warps = warp.role_of(op).warps.data
    if (
        position == 0
        and beside
        and takes_held_left(op, warps)
        and not flip
        and not (load and _fills_with_zero(load))
        and not _stacked_load(value)
    ):
        return
    m, n = tile.shape_of(op.result.type)
    split = split_of(architecture_of(op), m, n, warps)
    described = position == 1 and not architecture_of(op).multiplies_by_warp
    run = split.columns if described and split and split.column_groups > 1 else None
    # A computed tile is held along its rows, so it is written that way whichever axis is the depth.
    panels = _panels(source, depth_axis ^ bool(flip) if load else 1, run)
    along_depth, format = depth_axis ^ bool(flip), tile.format_of(value.type)
    if not is_transposable(format) and not (panels and panels.minor == along_depth):
        panels = widest_panels(tile.shape_of(source.type), format.bytes, along_depth)
        shared = _stage(source, panels, ("left", "right")[position], turned=True)
        op.operands[position] = Builder.before(op).value(tile.TransposeOp(shared, (1, 0))) if flip else shared
        return
    if source not in staged or tile.SharedType.of(staged[source]).panels != panels:
        staged[source] = _stage(source, panels, ("left", "right")[position])
    shared = staged[source]
    op.operands[position] = (
        Builder.before(op).value(tile.TransposeOp(shared, flip.order.data)) if flip else shared
    )


def _stage_scaled(op: tile.DequantizeOp) -> None:
    """Fetch the codes and the scales of one side of a block-scaled product."""
    if lack := architecture_of(op).lacks("block-scaled products"):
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
                reader, "a block-scaled product has 128 rows, and 128 or 256 columns; change the tile"
            )
    for position, value in enumerate(op.operands):
        if is_tile(value):
            op.operands[position] = _stage(value, widest_panels(tile.shape_of(value.type), 1, 1), "codes")


def _is_streamed(load: tile.LoadOp) -> bool:
    """Whether a load brings a new matrix to each step of a loop of products."""
    loop = load.parent_op()
    in_loop = isinstance(loop, LOOPS) and INDEPENDENT not in loop.attributes and bool(tensor_products(loop))
    return (
        in_loop
        and len(load.axes.data) == 2
        and _fills_with_zero(load)
        and _panels(load.result, 1) is not None
    )


@dataclass(frozen=True)
class StageOperands(LaunchPass):
    """Give the tensor cores their operands in shared memory, fetching the loaded ones straight into it."""

    name = "tile-stage-operands"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for scaled in all_of(tile.DequantizeOp, launch):
            _stage_scaled(scaled)
        if not (products := tensor_products(launch)):
            return
        staged: dict[SSAValue, SSAValue] = {}
        for op in products:
            if op.int4 and (lack := architecture_of(op).lacks("int4 products")):
                raise refuse(op, f"cannot multiply 4-bit integers: {lack}")
            for position in () if scaled_sides(op) else (0, 1):
                _stage_operand(op, position, staged)
        remove_dead_code(launch)
        for load in all_of(tile.LoadOp, launch):
            value = load.result
            if value not in staged and _is_streamed(load):
                staged[value] = _stage(value, _panels(value, 1), "streamed")
            if value in staged and _fills_with_zero(load):
                fetch = next(op for op in users(staged[value]) if isinstance(op, tile.FetchOp))
                whole = Builder.after(fetch)
                read = whole.insert(tile.ReadOp(staged[value], whole.indices([0, 0]), tile.RegType.of(value)))
                builder = Builder.before(read)
                for part in users(value):  # Each slice can then take the layout that its users want.
                    if isinstance(part, tile.SliceOp):
                        at, type = builder.indices(part.at.data), tile.RegType.of(part.result)
                        replace(part, builder.value(tile.ReadOp(staged[value], at, type)))
                value.replace_all_uses_with(read.result)
        remove_dead_code(launch)
