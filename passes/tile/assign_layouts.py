"""Decide, once, which thread holds which element of every register tile.

1. Cheap tiles (those made from coordinates and scalars) are recomputed for each user, so that they never
   tie two users to one layout.
2. Tiles that must agree form a family: the operands and result of an elementwise op, a loop's variable.
3. Families that the hardware constrains (accumulators) get their layout first. Layouts then spread through
   transposes, reshapes, slices, reductions and broadcasts. Of the families left, the largest takes the
   layout that suits its memory accesses, which spreads in turn.
4. Where two neighbours ended up disagreeing, a `tile.relayout` goes between them, on the smaller side.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

from xdsl.ir import Operation, SSAValue
from xdsl.transforms.common_subexpression_elimination import cse

from ...dialects import host, mma, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ...dialects.tensor_memory import TransferOp
from ...hardware import mma_sync, wgmma
from ...hardware.architectures import LANES, VECTOR_BYTES
from ...hardware.layout import Digit, Layout, blocked, patched
from ..analysis.facts import access_bytes, facts, run_axis
from ..analysis.flow import definer, flows, is_tile, users
from ..analysis.products import split_of, warp_split
from ..rewriting import (
    LaunchPass,
    all_of,
    clone,
    cone,
    remove_dead_code,
    replace_later_uses,
    result_of,
    retype,
)

PRODUCTS = (tile.MatmulOp, mma.WgmmaOp)
LINKS = (tile.BroadcastOp, tile.ReduceOp, tile.TransposeOp, tile.ReshapeOp, tile.SliceOp, tile.ConcatOp)
OUTER_PRODUCT_RUN = 4  # Each operand of a patch is then one 16-byte read of f32.
CROSSING_RUN = 8  # A square patch of bytes with this side takes 16 registers.


def _recompute_cheap_tiles(launch: host.LaunchOp) -> None:
    cheap = set[Operation]()

    def recompute(user: Operation) -> None:
        """Give an op its own copies. Each link starts afresh, since its source is in another family."""
        copies: dict[SSAValue, SSAValue] = {}
        builder, ops = (
            Builder.before(user),
            cone(user.operands, lambda op: op in cheap and not isinstance(op, LINKS)),
        )
        for link in dict.fromkeys(definer(x) for op in (*ops, user) for x in op.operands):
            if isinstance(link, tile.BroadcastOp) or (link in cheap and isinstance(link, LINKS)):
                copy = builder.insert(link.clone())
                recompute(copy)
                copies[link.results[0]] = copy.results[0]
        clone(ops, builder, copies)
        user.operands = [copies.get(operand, operand) for operand in user.operands]

    for op in list(launch.walk()):
        tiles = [x for x in op.operands if is_tile(x)]
        free = isinstance(
            op, tile.SplatOp | tile.IotaOp | tile.BroadcastOp | tile.ReshapeOp | tile.TransposeOp
        )
        gives_tile = len(op.results) == 1 and is_tile(op.results[0])
        if gives_tile and (free or tile.function_of(op)) and all(x.owner in cheap for x in tiles):
            cheap.add(op)
        elif tiles and not isinstance(op, tile.BroadcastOp):
            recompute(op)
    remove_dead_code(launch)


@dataclass(eq=False)
class Family:
    members: list[SSAValue] = field(default_factory=list)
    layout: Layout | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tile.shape_of(self.members[0].type)

    @property
    def warps(self) -> int:
        return _role(self.members[0]).warps.data

    def ops(self) -> Iterator[Operation]:
        for member in self.members:
            yield definer(member)
            yield from users(member)


def _role(value: SSAValue) -> warp.RoleOp | host.LaunchOp:
    return warp.role_of(definer(value))


def _families(launch: host.LaunchOp) -> dict[SSAValue, Family]:
    families: dict[SSAValue, Family] = {}

    def join(*values: SSAValue | None) -> None:
        found = [families.setdefault(x, Family([x])) for x in values if x is not None and is_tile(x)]
        for other in found[1:]:
            if other is not (family := families[found[0].members[0]]) and families[other.members[0]] is other:
                family.members += other.members
                families.update(dict.fromkeys(other.members, family))

    for op in launch.walk():
        for operand in filter(is_tile, op.operands):
            if _role(operand) is not warp.role_of(op):
                raise refuse(op, "a tile in registers cannot enter a role; pass it through shared memory")
        for result in op.results:
            join(result)
        for flow in flows(op):
            join(*flow.sources, *flow.targets)
        if isinstance(op, (*PRODUCTS, mma.SyncOp)):
            join(op.result, op.accumulator)
        elif tile.function_of(op) or isinstance(op, tile.IndexedOp):
            join(*op.operands, *op.results)
    return families


def _split(op: tile.MatmulOp | mma.WgmmaOp) -> wgmma.Split | mma_sync.Split:
    (m, n), warps, target = tile.shape_of(op.result.type), warp.role_of(op).warps.data, architecture_of(op)
    if isinstance(op, tile.MatmulOp) and target.multiplies_by_warp:
        split = warp_split(op)
    else:
        split = split_of(target, m, n, warps)
    if split is None:
        raise refuse(op, f"a {m}x{n} product cannot be shared among {warps} warps; use 4 for each 64 rows")
    return split


def _left_layout(op: tile.MatmulOp | mma.WgmmaOp) -> Layout:
    return _split(op).left_operand(tile.shape_of(op.left.type)[1], tile.format_of(op.left.type).bytes)


def _sparse_layouts(op: tile.DecompressOp) -> tuple[Layout, Layout]:
    product = next(user for user in users(op.result) if isinstance(user, (*PRODUCTS, mma.SyncOp)))
    return (product.split if isinstance(product, mma.SyncOp) else _split(product)).sparse_parts(
        tile.shape_of(op.result.type)[1], tile.format_of(op.result.type).bytes
    )


def _result_layout(op: Operation, source: Layout) -> Layout | None:
    """The layout in which the result of a link costs least, if its source's layout says."""
    old, new = tile.shape_of(op.operands[0].type), tile.shape_of(op.results[0].type)
    match op:
        case tile.ReduceOp():
            kept = Digit(number_or(op.groups, 1), op.axis.data, number_or(op.every, 1))
            return source.reduced(op.axis.data, kept).resized(new)
        case tile.TransposeOp():
            return source.transposed(op.order.data)
        case tile.ReshapeOp():
            return source.reshaped(old, new)
        case tile.SliceOp() | tile.ConcatOp() if all(a > 1 or b == 1 for a, b in zip(old, new)):
            return source.resized(new)
    return None


def _source_layout(op: Operation, source: SSAValue, result: Layout) -> Layout | None:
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


def _spread(families: dict[SSAValue, Family], seeds: list[Family]) -> None:
    for family in seeds:  # The list grows as layouts spread.
        assert family.layout is not None
        for op in family.ops():
            if not (isinstance(op, LINKS) and is_tile(op.results[0])):
                continue
            result = families[op.results[0]]
            for source in op.operands:
                if families[source] is family and result.layout is None:
                    neighbour, layout = result, _result_layout(op, family.layout)
                elif result is family and families[source].layout is None:
                    neighbour, layout = families[source], _source_layout(op, source, family.layout)
                else:
                    continue
                if layout and not layout.flaw(neighbour.shape):
                    neighbour.layout = layout
                    seeds.append(neighbour)


def _wishes(families: dict[SSAValue, Family], start: Family) -> dict[int, int]:
    """The runs that a family's accesses want along each axis, seen through transposes. Stores come first."""
    stores, loads = defaultdict[int, int](int), defaultdict[int, int](int)
    axes_of = {start: list(range(len(start.shape)))}
    pending = [start]
    for family in pending:
        axes = axes_of[family]
        for op in family.ops():
            if isinstance(op, tile.TransposeOp):
                order, forward = op.order.data, families[op.source] is family
                neighbour = families[op.result if forward else op.source]
                if neighbour not in axes_of:
                    axes_of[neighbour] = [
                        axes[order[i] if forward else order.index(i)] for i in range(len(axes))
                    ]
                    pending.append(neighbour)
            elif isinstance(op, tile.LoadOp | tile.StoreOp):
                unit = facts(op.view, likely=True).unit
                if unit in op.axes.data and family.shape[axis := op.axes.data.index(unit)] > 1:
                    wishes = stores if isinstance(op, tile.StoreOp) else loads
                    run = access_bytes(op)[1] // tile.format_of(op.view.type).bytes
                    wishes[axes[axis]] = max(wishes[axes[axis]], run)
            elif isinstance(op, tile.GatherOp | tile.ScatterOp) and (axis := run_axis(op)) is not None:
                run = facts(op.view).align // tile.format_of(op.view.type).bytes
                loads[axes[axis]] = max(loads[axes[axis]], run)
    return {axis: max(stores[axis], loads[axis]) for axis in [*stores, *loads]}


def _is_outer_product(op: Operation) -> bool:
    factors = [result_of(x, tile.BroadcastOp) for x in op.operands[:2]]
    shapes = {tile.shape_of(factor.source.type) for factor in factors if factor}
    return tile.function_of(op) in ("mul", "fma") and len(shapes) == 2 and all(len(s) == 2 for s in shapes)


def _crossing_runs(family: Family) -> dict[int, int]:
    """The runs of a tile that is read along one axis of shared memory and written along the other."""
    accesses = [op for op in family.ops() if isinstance(op, tile.SharedAccess)]
    types = {type.minor: type for op in accesses if (type := tile.SharedType.of(op.shared)).panels}
    if len(types) < 2:
        return {}
    return {
        axis: min(VECTOR_BYTES // tile.format_of(type).bytes, CROSSING_RUN) for axis, type in types.items()
    }


def _own_layout(families: dict[SSAValue, Family], family: Family) -> Layout:
    shape, warps = family.shape, family.warps
    share = max(prod(shape) // (warps * LANES), 1)
    wishes = _crossing_runs(family) or _wishes(families, family)
    if any(map(_is_outer_product, family.ops())):
        wishes = {1: OUTER_PRODUCT_RUN, 0: OUTER_PRODUCT_RUN}
    if not wishes:
        longest = max((axis for axis, extent in enumerate(shape) if extent > 1), default=0)
        indexed = any(isinstance(op, tile.IndexedOp) for op in family.ops())
        wishes = {longest: 1 if indexed else VECTOR_BYTES // 4}
    runs = dict(list(wishes.items())[:2])
    for axis in runs:
        while shape[axis] % runs[axis]:
            runs[axis] //= 2
    while prod(runs.values()) > share:  # Rather shorter runs than idle threads.
        runs[max(reversed(runs), key=lambda axis: runs[axis])] //= 2
    return patched(shape, warps, runs) if len(runs) == 2 else blocked(shape, warps, *runs.popitem())


def _choose(launch: host.LaunchOp, families: dict[SSAValue, Family]) -> None:
    distinct = list(dict.fromkeys(families.values()))
    products = [op for op in launch.walk() if isinstance(op, PRODUCTS)]
    for family in distinct:
        family.layout = next(filter(None, (tile.RegType.of(x).layout for x in family.members)), None)
    for op in products:
        families[op.result].layout = _split(op).layout
    for op in all_of(mma.SyncOp, launch):
        for value, layout in zip((op.result, op.left, op.right), (op.split.layout, *op.operand_layouts)):
            families[value].layout = families[value].layout or layout
    for op in all_of(TransferOp, launch):
        families[op.held].layout = op.split.layout
    for op in products:
        if is_tile(op.left):
            families[op.left].layout = families[op.left].layout or _left_layout(op)
        if sparse := result_of(op.left, tile.DecompressOp):
            for part, layout in zip(sparse.operands, _sparse_layouts(sparse)):
                families[part].layout = families[part].layout or layout
    _spread(families, [family for family in distinct if family.layout])

    def priority(family: Family) -> tuple[bool, int, bool]:
        ops = list(family.ops())
        return (
            any(map(_is_outer_product, ops)),
            prod(family.shape),
            any(isinstance(op, tile.WindowOp) for op in ops),
        )

    for family in sorted(distinct, key=priority, reverse=True):
        if family.layout is None:
            family.layout = _own_layout(families, family)
            _spread(families, [family])


def with_layout(value: SSAValue, layout: Layout) -> tile.RegType:
    type = tile.RegType.of(value)
    return tile.RegType(type.shape, type.element, layout)


def _reconcile(op: Operation) -> None:
    """Convert where an op's own rule disagrees with the layouts that its neighbours got."""

    def convert_source(layout: Layout, position: int = 0) -> None:
        if tile.layout_of(source := op.operands[position]) != layout:
            op.operands[position] = Builder.before(op).value(
                tile.RelayoutOp(source, with_layout(source, layout))
            )

    if isinstance(op, PRODUCTS) and is_tile(op.left):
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
    elif isinstance(op, tile.ReduceOp | tile.TransposeOp) and is_tile(op.result):
        natural, wanted = _result_layout(op, tile.layout_of(op.source)), op.result.type
        assert natural is not None
        if natural != tile.layout_of(op.result):
            result = retype(op.result, with_layout(op.result, natural))
            conversion = Builder.after(op).insert(tile.RelayoutOp(result, wanted))
            replace_later_uses(result, conversion.result, [conversion])


@dataclass(frozen=True)
class AssignLayouts(LaunchPass):
    """Give every register tile a layout, outward from the tensor cores and from memory."""

    name = "tile-assign-layouts"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if all(tile.RegType.of(x).layout for op in launch.walk() for x in op.results if is_tile(x)):
            return
        _recompute_cheap_tiles(launch)
        families = _families(launch)
        _choose(launch, families)
        for value, family in families.items():
            assert family.layout is not None
            retype(value, with_layout(value, family.layout))
        for op in list(launch.walk()):
            _reconcile(op)
        cse(launch.body)
