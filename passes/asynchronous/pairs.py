"""Run each MMA across a pair of blocks. Each loads half of the right operand, and the first issues for both.

This applies where the two blocks of a cluster would otherwise multicast their right operands to each other.
Sharing the operand through the tensor cores instead halves the shared memory that it takes, and the reads
from it.

In a larger cluster, the pairs multicast each half among themselves. Such clusters cannot fill every group of
multiprocessors, so their size is only preferred, and the GPU runs single pairs where no more fit.
"""

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from ...dialects import host, tile, warp
from ...dialects import tensor_memory as tm
from ...dialects.builder import INDEX, Builder
from ...dialects.definition import Number
from ...dialects.schedule import CopySchedule
from ...hardware import tcgen05, wgmma
from ...hardware.shared_layout import widest_swizzle_atom
from ..analysis.flow import control_dependences, users
from ..analysis.matmuls import scaled_sides, stored_operands, tensor_core_matmuls
from ..analysis.memory import accesses_of, aliases_of, buffer_of
from ..rewriting import all_of, body_of, guard, replace, retype
from .boxes import same_across_cluster
from .rings import goes_by_tma


def _column_axis(right: SSAValue) -> int:
    """The axis of its buffer along which the columns of a right operand lie."""
    transposes = sum(isinstance(alias.owner, tile.TransposeOp) for alias in aliases_of(right))
    return (1 + transposes) % 2


def _halved(type: tile.SharedType, axis: int) -> tile.SharedType:
    shape = [extent // tcgen05.PAIR if i == axis else extent for i, extent in enumerate(type.shape)]
    return tile.SharedType(
        shape, type.element, widest_swizzle_atom(shape, tile.dtype_of(type).bytes, type.minor)
    )


def copies_to_halve(launch: host.LaunchOp, ahead: list[tile.CopyToSharedOp]) -> list[tile.CopyToSharedOp]:
    """The copies of the right operands, if the offloaded matmuls can run in pairs. Otherwise it is empty."""
    matmuls = tensor_core_matmuls(launch)

    def right_side(op: tile.MatmulOp) -> tuple[tile.AllocOp | None, int]:
        """The buffer and its column axis. Block-scaled codes are transposed, and their scales stay whole."""
        right = stored_operands(op)[1]
        return buffer_of(right), 0 if scaled_sides(op) else _column_axis(right)

    axes = dict(map(right_side, matmuls))
    rights = [copy for copy in ahead if buffer_of(copy.shared) in axes]

    def fits(op: tile.MatmulOp) -> bool:
        m, n = tile.shape_of(op.result.type)
        one_way = buffer_of(stored_operands(op)[0]) not in axes and right_side(op) in axes.items()
        return one_way and m % tcgen05.LANES == n % tcgen05.PAIR_COLUMN_STEP == 0 and n <= wgmma.MAX_COLUMNS

    if launch.cluster_size % tcgen05.PAIR or not (all(map(fits, matmuls)) and all(map(goes_by_tma, ahead))):
        return []
    if any(op.rows for op in rights):
        return []
    common = [
        *(x for op in ahead for x in control_dependences(op, launch)),
        *(x for op in rights for x in (op.view, *op.at)),
    ]
    return rights if same_across_cluster(common, launch.cluster_size) else []


def _transposed(type: tile.SharedType) -> tile.SharedType:
    swizzle_atom = type.swizzle_atom and type.swizzle_atom._replace(minor=1 - type.minor)
    return tile.SharedType(type.shape[::-1], type.element, swizzle_atom)


def _retype_aliases(shared: SSAValue, type: tile.SharedType) -> None:
    for op in users(retype(shared, type)):
        if isinstance(op, tile.SlotOp):
            _retype_aliases(op.result, type)
        elif isinstance(op, tile.TransposeOp):
            _retype_aliases(op.result, _transposed(type))


def _fall_back_to_pairs(launch: host.LaunchOp) -> None:
    """Allow clusters of two. A block then takes its rank from the preferred size, whatever the real one."""
    launch.fallback = Number(tcgen05.PAIR)
    for rank in all_of(warp.RankOp, launch):
        builder = Builder.before(rank)
        replace(rank, builder.apply("rem", builder.value(warp.BlockOp(), "block"), launch.cluster_size))


def pair_up(launch: host.LaunchOp) -> None:
    """Halve the right operands, and let only the first block issue MMAs. The caller adapts the channels."""
    if launch.cluster_size > tcgen05.PAIR:
        _fall_back_to_pairs(launch)
    matmuls = all_of(tm.Tcgen05Op, launch)
    for buffer, axis in {buffer_of(op.right): _column_axis(op.right) for op in matmuls}.items():
        assert buffer is not None
        half = _halved(tile.SharedType.of(buffer.result), axis)
        for copy in accesses_of(buffer.result):
            if isinstance(copy, tile.CopyToSharedOp):
                builder, along = Builder.before(copy), copy.axes.data[axis]
                start = builder.mul(builder.convert(_half(builder), INDEX), half.shape[axis])
                copy.operands[1 + along] = builder.add(copy.at[along], start)
                CopySchedule.paired.set(copy)
        _retype_aliases(buffer.result, half)
    for op in (*matmuls, *all_of(tm.CopyOp, launch)):
        op.pair = UnitAttr()
    ops = body_of(warp.role_of(matmuls[0]).body.block)
    guard(ops, leads(Builder.before(ops[0])))


def _half(builder: Builder) -> SSAValue:
    """This block's position in its pair, which is 0 or 1."""
    return builder.apply("rem", builder.value(warp.RankOp(), "rank"), tcgen05.PAIR)


def leader(builder: Builder) -> SSAValue:
    """The rank of the first block of this pair."""
    return builder.mul(builder.apply("div", builder.value(warp.RankOp(), "rank"), tcgen05.PAIR), tcgen05.PAIR)


def leads(builder: Builder) -> SSAValue:
    """Whether this block is the first of its pair."""
    return builder.apply("eq", _half(builder), 0)
