"""Decide, once, which thread holds which element of every register tile.

1. Cheap tiles, which are made from coordinates and scalars, are rematerialised for each user, so that they
   never force two users into one layout.
2. Tiles that must have the same layout form a layout class. Examples are the operands and result of an
   elementwise op, and the values of one loop-carried variable.
3. The classes that the hardware constrains, such as accumulators, get their layouts first. Layouts then
   propagate through transposes, reshapes, slices, reductions and broadcasts. The largest class that is left
   takes the layout that suits its memory accesses, and that layout propagates in turn.
4. Where two neighbouring classes disagree, a `tile.relayout` is inserted on the side of the smaller tile.

A layout never changes a tile's values, so any assignment is legal once the conversions are in place.
"""

from dataclasses import dataclass
from math import prod

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import host, internals, mma, tile, warp
from ...dialects.builder import Builder, constant_of
from ...dialects.definition import number_or
from ...dialects.internals import operands_of, walk
from ...dialects.levels import architecture_of
from ...dialects.location import refuse, where
from ...dialects.schedule import LoopSchedule, add_remark
from ...dialects.tensor_memory import TransferOp
from ...hardware import mma_sync, wgmma
from ...hardware.layout import Digit, Layout
from ..analysis.alignment import access_bytes
from ..analysis.coordinates import lacks_a_hint
from ..analysis.effects import is_pure
from ..analysis.flow import definer, flows, is_inside, is_tile, result_of, users
from ..analysis.matmuls import split_of, warp_split
from ..cse import cse
from ..rewriting import (
    LaunchPass,
    all_of,
    backward_slice,
    clone,
    move,
    remove_dead_code,
    replace_later_uses,
    retype,
)
from .layout_classes import (
    LayoutClass,
    is_outer_product,
    loads_to_exchange,
    preferred_layout,
    role_holding,
    run_before_reordering,
)
from .stage_gathers import index_layout

MATMULS = (tile.MatmulOp, mma.WgmmaOp)
SHAPE_OPS = (
    tile.BroadcastOp,
    *tile.REDUCTIONS,
    tile.TransposeOp,
    tile.ReshapeOp,
    tile.SliceOp,
    tile.ConcatOp,
)


def _recompute_cheap_tiles(launch: host.LaunchOp) -> None:
    cheap = set[Operation]()

    def recompute(user: Operation) -> None:
        """Give an op private copies of its cheap operands, and likewise each shape op among those.

        The source of a shape op is in another layout class, so it must not share the user's copies.
        """
        copies, builder, operands = dict[SSAValue, SSAValue](), Builder.before(user), operands_of(user)
        ops = backward_slice(operands, lambda op: op in cheap and not isinstance(op, SHAPE_OPS))
        for source in dict.fromkeys(x.owner for op in (*ops, user) for x in operands_of(op)):
            if isinstance(source, tile.BroadcastOp) or (isinstance(source, SHAPE_OPS) and source in cheap):
                recompute(copy := builder.insert(internals.clone(source)))
                copies[source.results[0]] = copy.results[0]
        clone(ops, builder, copies)
        if copies:
            user.operands = [copies.get(operand) or operand for operand in operands]

    for op in walk(launch):
        tiles = [x for x in operands_of(op) if is_tile(x)]
        free = isinstance(
            op, tile.SplatOp | tile.IotaOp | tile.BroadcastOp | tile.ReshapeOp | tile.TransposeOp
        )
        gives_tile = len(op.results) == 1 and is_tile(op.results[0])
        if gives_tile and (free or tile.function_of(op)) and all(x.owner in cheap for x in tiles):
            cheap.add(op)
        elif tiles and not isinstance(op, tile.BroadcastOp):
            recompute(op)
    remove_dead_code(launch)


def _hoist_divisions(loop: scf.ForOp) -> None:
    """Move out the divisions of integer tiles by variables. They are slow, and ptxas leaves them in place."""
    for op in [x for x in loop.body.ops if tile.function_of(x) in ("div", "rem", "floordiv", "mod")]:
        is_slow = is_tile(op.results[0]) and constant_of(op.operands[1]) is None
        if is_slow and not tile.dtype_of(op.results[0].type).is_float:
            ops = backward_slice(op.results, lambda x: is_pure(x) and x.parent is loop.body.block)
            made = {result for x in ops for result in x.results}
            if all(x in made or not is_inside(x, loop) for each in ops for x in each.operands):
                move(ops, Builder.before(loop))


def _layout_classes(launch: host.LaunchOp) -> dict[SSAValue, LayoutClass]:
    layout_classes: dict[SSAValue, LayoutClass] = {}

    def join(*values: SSAValue | None) -> None:
        first = None
        for value in values:
            if value is None or not is_tile(value):
                continue
            own = layout_classes.get(value) or layout_classes.setdefault(value, LayoutClass([value]))
            if first is None:
                first = own
            elif own is not first:
                first.members += own.members
                layout_classes.update(dict.fromkeys(own.members, first))

    has_roles = any(isinstance(op, warp.RoleOp) for op in launch.body.ops)
    for op in walk(launch):
        for operand in filter(is_tile, op.operands if has_roles else ()):
            if role_holding(operand) is not warp.role_of(op):
                raise refuse(op, "a tile in registers cannot enter a role; pass it through shared memory")
        for result in op.results:
            join(result)
        for flow in flows(op):
            join(*flow.sources, *flow.targets)
        if isinstance(op, (*MATMULS, mma.SyncOp)):
            join(op.result, op.accumulator)
        elif tile.function_of(op) or isinstance(op, (tile.IndexedOp, tile.ButterflyOp, *tile.SCANS)):
            join(*operands_of(op), *op.results)
        elif isinstance(op, tile.ReduceWithOp):
            join(*op.sources)
            join(*op.results)
        elif isinstance(op, tile.CopyOp):
            join(*op.at)
        elif isinstance(op, tile.TakeOp):
            join(op.indices, op.result)
    return layout_classes


def _split(op: tile.MatmulOp | mma.WgmmaOp) -> wgmma.WgmmaSplit | mma_sync.MmaSyncSplit:
    (m, n), warps, target = tile.shape_of(op.result.type), warp.role_of(op).warps.data, architecture_of(op)
    if isinstance(op, tile.MatmulOp) and target.multiplies_by_warp:
        split = warp_split(op)
    else:
        split = split_of(target, m, n, warps)
    if split is None:
        raise refuse(
            op, f"a {m}x{n} matmul cannot be shared among {warps} warps; use 4 warps for each 64 rows"
        )
    return split


def _left_layout(op: tile.MatmulOp | mma.WgmmaOp) -> Layout:
    return _split(op).left_operand(tile.shape_of(op.left.type)[1], tile.dtype_of(op.left.type).bytes)


def _sparse_layouts(op: tile.DecompressOp) -> tuple[Layout, Layout]:
    matmul = next(user for user in users(op.result) if isinstance(user, (*MATMULS, mma.SyncOp)))
    return (matmul.split if isinstance(matmul, mma.SyncOp) else _split(matmul)).sparse_parts(
        tile.shape_of(op.result.type)[1], tile.dtype_of(op.result.type).bytes
    )


def _result_layout(op: Operation, source: Layout) -> Layout | None:
    """The cheapest layout for the result of a shape op, if the layout of its source determines one."""
    old, new = tile.shape_of(op.operands[0].type), tile.shape_of(op.results[0].type)
    match op:
        case tile.ReduceOp():
            kept = Digit(number_or(op.groups, 1), op.axis.data, number_or(op.every, 1))
            return source.reduced(op.axis.data, kept).resized(new)
        case tile.ReduceWithOp():
            return source.reduced(op.axis.data).resized(new)
        case tile.TransposeOp():
            return source.transposed(op.order.data)
        case tile.ReshapeOp():
            return source.reshaped(old, new)
        case tile.SliceOp() | tile.ConcatOp() if all(a > 1 or b == 1 for a, b in zip(old, new)):
            return source.resized(new)
    return None


def _source_layout(op: Operation, source: SSAValue, result: Layout) -> Layout | None:
    """The layout that a shape op's source should have, if the layout of its result determines one."""
    old, new = tile.shape_of(source.type), tile.shape_of(op.results[0].type)
    match op:
        case tile.TransposeOp():
            return result.renumbered(op.order.data)
        case tile.ReshapeOp():
            return result.reshaped(new, old)
        case tile.BroadcastOp():
            return result.renumbered([axis if a == b else None for axis, (a, b) in enumerate(zip(old, new))])
        case tile.SliceOp() | tile.ConcatOp() if all(b > 1 or a == 1 for a, b in zip(old, new)):
            return result.resized(old)
    return None


def _propagate(layout_classes: dict[SSAValue, LayoutClass], seeds: list[LayoutClass]) -> None:
    for layout_class in seeds:  # The list grows as layouts propagate.
        assert layout_class.layout is not None
        for op in layout_class.ops:
            if not (isinstance(op, SHAPE_OPS) and is_tile(op.results[0])):
                continue
            result = layout_classes[op.results[0]]
            for source in filter(is_tile, operands_of(op)):
                if layout_classes[source] is layout_class and result.layout is None:
                    neighbour, layout = result, _result_layout(op, layout_class.layout)
                elif result is layout_class and layout_classes[source].layout is None:
                    neighbour, layout = (
                        layout_classes[source],
                        _source_layout(op, source, layout_class.layout),
                    )
                else:
                    continue
                if layout and not layout.flaw(neighbour.shape):
                    neighbour.layout = layout
                    seeds.append(neighbour)


def _apply_hardware_layouts(launch: host.LaunchOp, layout_classes: dict[SSAValue, LayoutClass]) -> None:
    """Set the layouts that the tensor cores and tensor memory require. Accumulators take precedence."""
    matmuls = [op for op in walk(launch) if isinstance(op, MATMULS)]
    for op in matmuls:
        layout_classes[op.result].layout = _split(op).layout
    for op in all_of(mma.SyncOp, launch):
        for value, layout in zip((op.result, op.left, op.right), (op.split.layout, *op.operand_layouts)):
            layout_classes[value].layout = layout_classes[value].layout or layout
    for op in all_of(tile.CopyOp, launch):
        for indices in filter(is_tile, op.at):
            layout_classes[indices].layout = index_layout(op)
    for op in all_of(TransferOp, launch):
        layout_classes[op.held].layout = op.split.layout
    for op in matmuls:
        if is_tile(op.left):
            layout_classes[op.left].layout = layout_classes[op.left].layout or _left_layout(op)
        if sparse := result_of(op.left, tile.DecompressOp):
            for part, layout in zip(sparse.operands, _sparse_layouts(sparse)):
                layout_classes[part].layout = layout_classes[part].layout or layout


def _choose_layouts(launch: host.LaunchOp, layout_classes: dict[SSAValue, LayoutClass]) -> None:
    distinct = list(dict.fromkeys(layout_classes.values()))
    for layout_class in distinct:
        given = (tile.RegType.of(x).layout for x in layout_class.members)
        layout_class.layout = next(filter(None, given), None)
    _apply_hardware_layouts(launch, layout_classes)
    _propagate(layout_classes, [layout_class for layout_class in distinct if layout_class.layout])

    def priority(layout_class: LayoutClass) -> tuple[int, ...]:
        ops = layout_class.ops
        return (
            any(map(is_outer_product, ops)),
            prod(layout_class.shape),
            any(isinstance(op, tile.SCANS) for op in ops),
            any(isinstance(op, tile.WindowOp) for op in ops),
            bool(run_before_reordering(layout_classes, layout_class)),
        )

    for layout_class in sorted((x for x in distinct if x.layout is None), key=priority, reverse=True):
        if layout_class.layout is None:
            layout_class.layout = preferred_layout(layout_classes, layout_class)
            _propagate(layout_classes, [layout_class])


def with_layout(value: SSAValue, layout: Layout) -> tile.RegType:
    type = tile.RegType.of(value)
    return tile.RegType(type.shape, type.element, layout)


def _exchange_transposed_loads(launch: host.LaunchOp, layout_classes: dict[SSAValue, LayoutClass]) -> bool:
    """Put some loads in classes of their own, and say whether there were any."""
    classes = dict.fromkeys(layout_classes.values())
    is_fixed = any(tile.RegType.of(x).layout for x in layout_classes)
    if is_fixed or launch.shared or any(isinstance(op, (*MATMULS, mma.SyncOp)) for op in walk(launch)):
        return False
    loads = {x: layout for own in classes for x, layout in loads_to_exchange(layout_classes, own).items()}
    for old, layout in loads.items():
        wanted, load = old.type, retype(old, with_layout(old, layout))
        conversion = Builder.after(definer(load)).insert(tile.RelayoutOp(load, wanted))
        replace_later_uses(load, conversion.result, [conversion])
    return bool(loads)


def _reconcile(op: Operation) -> None:
    """Insert a layout conversion where an op needs another layout than its operand or result was given."""

    def convert_source(layout: Layout, position: int = 0) -> None:
        if tile.layout_of(source := op.operands[position]) != layout:
            op.operands[position] = Builder.before(op).value(
                tile.RelayoutOp(source, with_layout(source, layout))
            )

    if isinstance(op, MATMULS) and is_tile(op.left):
        convert_source(_left_layout(op))
    elif isinstance(op, mma.SyncOp):
        for position, layout in enumerate(op.operand_layouts):
            convert_source(layout, position)
    elif isinstance(op, tile.DecompressOp):
        for position, layout in enumerate(_sparse_layouts(op)):
            convert_source(layout, position)
    elif isinstance(op, tile.BroadcastOp):
        layout = _source_layout(op, op.source, tile.layout_of(op.result))
        assert layout is not None
        convert_source(layout)
    elif isinstance(op, tile.ExtractOp):
        convert_source(tile.layout_of(op.source).resized(tile.shape_of(op.source.type)))
    elif isinstance(op, (*tile.REDUCTIONS, tile.TransposeOp)) and is_tile(op.results[0]):
        natural = _result_layout(op, tile.layout_of(op.operands[0]))
        assert natural is not None
        for old in [x for x in op.results if tile.layout_of(x) != natural]:
            wanted, result = old.type, retype(old, with_layout(old, natural))
            conversion = Builder.after(op).insert(tile.RelayoutOp(result, wanted))
            replace_later_uses(result, conversion.result, [conversion])


@dataclass(frozen=True)
class AssignLayouts(LaunchPass):
    """Give every register tile a layout, starting from the tensor cores and from memory accesses."""

    name = "tile-assign-layouts"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if all(tile.RegType.of(x).layout for op in walk(launch) for x in op.results if is_tile(x)):
            return
        for op in filter(lacks_a_hint, all_of(tile.WindowOp, launch)):
            reason = "its start may be unaligned; if it never is, say so with wl.multiple_of"
            add_remark(
                launch, f"the access at {where(op)} moves {access_bytes(op)[1]} bytes at a time: {reason}"
            )
        _recompute_cheap_tiles(launch)
        for loop in all_of(scf.ForOp, launch):
            if not LoopSchedule.work_tiles.is_set(loop):
                _hoist_divisions(loop)
        layout_classes = _layout_classes(launch)
        if _exchange_transposed_loads(launch, layout_classes):
            layout_classes = _layout_classes(launch)
        _choose_layouts(launch, layout_classes)
        for value, layout_class in layout_classes.items():
            assert layout_class.layout is not None
            retype(value, with_layout(value, layout_class.layout))
        for op in walk(launch):
            if not tile.function_of(op):
                _reconcile(op)
        cse(launch.body)
