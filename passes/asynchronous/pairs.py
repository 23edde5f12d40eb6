"""Products across a pair of blocks: each loads half of the right operand, and the first multiplies for both.

It applies where the two blocks of a cluster would multicast their right operands to each other. Sharing them
through the tensor cores instead halves what those cost in shared memory, and in reads from it.

The pairs of a larger cluster multicast each half among themselves. Such clusters do not fill every group of
multiprocessors, so they are only preferred: the card runs single pairs where no more fit.
"""

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from ...dialects import host, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import INDEX, Builder
from ...dialects.definition import Number
from ...hardware import tcgen05, wgmma
from ...hardware.shared_layout import widest_panels
from ..analysis.flow import steering, users
from ..analysis.memory import accesses_of, aliases_of, buffer_of
from ..analysis.products import scaled_sides, stored_operands, tensor_products
from ..marks import PAIRED
from ..rewriting import all_of, body_of, guard, replace, retype
from .boxes import same_across_cluster
from .rings import goes_by_tma


def _column_axis(right: SSAValue) -> int:
    """Which axis of its buffer the columns of a right operand lie along."""
    flips = sum(isinstance(alias.owner, tile.TransposeOp) for alias in aliases_of(right))
    return (1 + flips) % 2


def _halved(type: tile.SharedType, axis: int) -> tile.SharedType:
    shape = [extent // tcgen05.PAIR if i == axis else extent for i, extent in enumerate(type.shape)]
    return tile.SharedType(shape, type.element, widest_panels(shape, tile.format_of(type).bytes, type.minor))


def fetches_to_halve(launch: host.LaunchOp, ahead: list[tile.FetchOp]) -> list[tile.FetchOp]:
    """The fetches of the right operands, if offloaded products can run in pairs; else none."""
    products = tensor_products(launch)

    def right_side(op: tile.MatmulOp) -> tuple[tile.AllocOp | None, int]:
        """Block-scaled codes have their columns as rows. Their scales stay whole."""
        right = stored_operands(op)[1]
        return buffer_of(right), 0 if scaled_sides(op) else _column_axis(right)

    axes = dict(map(right_side, products))
    rights = [fetch for fetch in ahead if buffer_of(fetch.shared) in axes]

    def fits(op: tile.MatmulOp) -> bool:
        m, n = tile.shape_of(op.result.type)
        one_way = buffer_of(stored_operands(op)[0]) not in axes and right_side(op) in axes.items()
        return one_way and m % tcgen05.LANES == n % tcgen05.PAIR_COLUMN_STEP == 0 and n <= wgmma.MAX_COLUMNS

    if launch.cluster_size % tcgen05.PAIR or not (all(map(fits, products)) and all(map(goes_by_tma, ahead))):
        return []
    if any(op.rows for op in rights):
        return []
    common = [
        *(x for op in ahead for x in steering(op, launch)),
        *(x for op in rights for x in (op.view, *op.at)),
    ]
    return rights if same_across_cluster(common, launch.cluster_size) else []


def _transposed(type: tile.SharedType) -> tile.SharedType:
    panels = type.panels and type.panels._replace(minor=1 - type.minor)
    return tile.SharedType(type.shape[::-1], type.element, panels)


def _retype_aliases(shared: SSAValue, type: tile.SharedType) -> None:
    for op in users(retype(shared, type)):
        if isinstance(op, tile.SlotOp):
            _retype_aliases(op.result, type)
        elif isinstance(op, tile.TransposeOp):
            _retype_aliases(op.result, _transposed(type))


def _fall_back_to_pairs(launch: host.LaunchOp) -> None:
    """A block's share of a point is then its place in the preferred cluster, whichever it runs in."""
    launch.fallback = Number(tcgen05.PAIR)
    for rank in all_of(warp.RankOp, launch):
        builder = Builder.before(rank)
        replace(rank, builder.apply("rem", builder.value(warp.BlockOp(), "block"), launch.cluster_size))


def pair_up(launch: host.LaunchOp) -> None:
    """Halve the right operands, and leave the products to the first block. The channels must follow suit."""
    if launch.cluster_size > tcgen05.PAIR:
        _fall_back_to_pairs(launch)
    products = all_of(tm.Tcgen05Op, launch)
    for buffer, axis in {buffer_of(op.right): _column_axis(op.right) for op in products}.items():
        assert buffer is not None
        half = _halved(tile.SharedType.of(buffer.result), axis)
        for fetch in accesses_of(buffer.result):
            if isinstance(fetch, tile.FetchOp):
                builder, along = Builder.before(fetch), fetch.axes.data[axis]
                start = builder.mul(builder.convert(_half(builder), INDEX), half.shape[axis])
                fetch.operands[1 + along] = builder.add(fetch.at[along], start)
                fetch.attributes[PAIRED] = UnitAttr()
        _retype_aliases(buffer.result, half)
    for op in (*products, *all_of(tm.CopyOp, launch)):
        op.pair = UnitAttr()
    ops = body_of(warp.role_of(products[0]).body.block)
    guard(ops, leads(Builder.before(ops[0])))


def _half(builder: Builder) -> SSAValue:
    """Which block of its pair this is."""
    return builder.apply("rem", builder.value(warp.RankOp(), "rank"), tcgen05.PAIR)


def leader(builder: Builder) -> SSAValue:
    """The rank of the first block of this pair."""
    return builder.mul(builder.apply("div", builder.value(warp.RankOp(), "rank"), tcgen05.PAIR), tcgen05.PAIR)


def leads(builder: Builder) -> SSAValue:
    """Whether this block is the first of its pair."""
    return builder.apply("eq", _half(builder), 0)
