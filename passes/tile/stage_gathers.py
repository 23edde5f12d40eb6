"""Copy the gathered operands of matmuls straight to shared memory, so that they can run ahead like windows.

The copy takes tiles of indices. It gets a private copy of all the ops that compute them, whose layouts then
follow the copy's own. One warpgroup holds each such tile whole, so a producer role can compute them too.

An operand that is converted first, as from a quantised cache, is copied likewise and read back from there.

A narrow accumulator that is scattered passes through shared memory too, and is written in whole vectors.
"""

from dataclasses import dataclass
from math import prod

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import architecture_of, checks_indices
from ...dialects.schedule import LoopSchedule
from ...hardware.architectures import MAX_EXTENT, VECTOR_BYTES, WARPGROUP
from ...hardware.cost import LINE_BYTES
from ...hardware.layout import Digit, Layout, blocked
from ...hardware.shared_layout import widest_swizzle_atom
from ..analysis.flow import definer, dependencies, is_tile, ops_of, result_of, users
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..analysis.runs import reads_vectors
from ..rewriting import (
    LaunchPass,
    all_of,
    backward_slice,
    erase,
    remove_dead_code,
    replace_later_uses,
    retype,
)
from .stage_operands import PREFETCHED_BYTES

Access = tile.GatherOp | tile.ScatterOp
_ADDRESSING = (tile.SplatOp, tile.IotaOp, tile.BroadcastOp, tile.ReshapeOp, tile.LoadOp, tile.GatherOp)


def _is_addressing(op: Operation) -> bool:
    return isinstance(op, _ADDRESSING) or tile.function_of(op) is not None


def _index_ops(access: Access) -> list[Operation]:
    inputs = [*access.indices, *filter(None, [access.mask])]
    return backward_slice(inputs, lambda op: any(map(is_tile, op.results)))


def _has_plain_indices(access: Access) -> bool:
    """Whether the ops that compute its indices and its mask can be repeated in another layout."""
    inputs = [
        *access.indices,
        *filter(None, [access.mask]),
        *(x for op in _index_ops(access) for x in op.operands),
    ]
    return all(_is_addressing(definer(x)) for x in inputs if is_tile(x))


def _own_indices(access: Access) -> dict[SSAValue, SSAValue]:
    own: dict[SSAValue, SSAValue] = {}
    for op in _index_ops(access):
        Builder.after(op).insert(op.clone(own))
    return own


def _can_copy(value: SSAValue, minor: int) -> bool:
    gather = result_of(value, tile.GatherOp)
    if gather is None or gather.padded or not reads_vectors(gather, minor):
        return False
    if gather.fill is not None and repr(constant_of(gather.fill)) not in ("0", "0.0"):
        return False
    signed = all(tile.dtype_of(x.type).kind == "signed" for x in gather.indices)
    return signed and _has_plain_indices(gather)


def _copy_by_im2col(gather: tile.GatherOp, shared: SSAValue, builder: Builder) -> bool:
    """Let TMA unfold the image, if the gather says how, and nothing can keep the copy from running ahead."""
    launch, type = warp.launch_of(gather), tile.SharedType.of(shared)
    if not (gather.image and type.swizzle_atom and "wgmma" in architecture_of(launch).features):
        return False
    if type.minor != 1 or ordering_ops(launch) or roots(gather.view) & written_roots(launch):
        return False
    shape = gather.image.data
    view = Builder.before(launch).view(
        gather.view, 0, shape, [prod(shape[k + 1 :]) for k in range(len(shape))]
    )
    copy = tile.CopyToSharedOp(view, gather.origin, (len(shape) - 2, len(shape) - 1), shared)
    builder.insert(copy).im2col = gather.im2col
    return True


def _copy(gather: tile.GatherOp, shared: SSAValue, builder: Builder) -> None:
    """The mask becomes a negative first index, and one that is negative by mistake becomes too large."""
    if _copy_by_im2col(gather, shared, builder):
        return
    own = _own_indices(gather)
    first, *others = (own.get(x, x) for x in gather.indices)
    if tile.dtype_of(first.type).bytes < 4 or not checks_indices(gather):
        first = builder.convert(first, i32)
    if checks_indices(gather):
        first = builder.apply("select", builder.apply("lt", first, 0), MAX_EXTENT, first)
    if gather.mask:
        first = builder.apply("select", own.get(gather.mask, gather.mask), first, -1)
    builder.insert(tile.CopyToSharedOp(gather.view, [first, *others], (), shared))


def index_layout(copy: tile.CopyOp) -> Layout:
    """The layout of a copy's indices: a vector for each lane, within one warpgroup if there can be roles."""
    type, warps = tile.SharedType.of(copy.shared), warp.role_of(copy).warps.data
    group = warps if architecture_of(copy).multiplies_by_warp or warps % WARPGROUP else WARPGROUP
    size, line = tile.dtype_of(type).bytes, list(type.shape)
    # Lanes cover one cache line of a row at a time. Each thread then has the fewest rows to find.
    line[type.minor] = min(line[type.minor], LINE_BYTES // size)
    layout = blocked(line, group, type.minor, VECTOR_BYTES // size)
    if (lines := -(-type.shape[type.minor] // line[type.minor])) > 1:
        across = Digit(lines, type.minor, line[type.minor])
        layout = Layout([layout.reg[0], across, *layout.reg[1:]], layout.lane, layout.warp)
    return Layout(layout.reg, layout.lane, [*layout.warp, Digit(warps // group)])


def producer_can_compute(value: SSAValue) -> bool:
    """Whether the warps that will start an indexed copy can compute a tile that it depends on."""
    in_one_role = architecture_of(op := definer(value)).multiplies_by_warp
    return _is_addressing(op) and (in_one_role or tile.layout_of(value).within(WARPGROUP) is not None)


def fit_to_role(role: warp.RoleOp) -> None:
    """Drop from the layouts of a producer's tiles the replicas in the warps that it does not have."""
    for value in [x for op in ops_of(role) for x in op.results if is_tile(x)]:
        type, layout = tile.RegType.of(value), tile.layout_of(value).within(role.warps.data)
        retype(value, tile.RegType(type.shape, type.element, layout))


def _fill_buffer(value: SSAValue) -> SSAValue:
    """Write a gathered matrix to shared memory, in rows."""
    type, builder = tile.RegType.of(value), Builder.after(definer(value))
    swizzle_atom = widest_swizzle_atom(type.shape, tile.dtype_of(type).bytes, 1)
    shared = tile.SharedType(type.shape, type.element, swizzle_atom)
    buffer = builder.value(tile.AllocOp("gathered", shared, managed=True), "gathered")
    builder.insert(tile.WriteOp(value, buffer, builder.indices([0, 0])))
    return buffer


def _replace_writes(launch: host.LaunchOp) -> None:
    for write in all_of(tile.WriteOp, launch):
        type, buffer = tile.SharedType.of(write.shared), result_of(write.shared, tile.AllocOp)
        fills = buffer and buffer.managed and type.shape == tile.shape_of(write.value.type)
        if fills and (gather := result_of(write.value, tile.GatherOp)) and _can_copy(write.value, type.minor):
            _copy(gather, write.shared, Builder(Builder.before(write).point, gather.location))
            erase(write)
    remove_dead_code(launch)


def _converted_gathers(launch: host.LaunchOp) -> list[SSAValue]:
    """The matrices that a loop gathers and then converts, scales or transposes into a matmul's operands."""
    operands = [op.left for op in tensor_core_matmuls(launch) if is_tile(op.left)]
    found: dict[SSAValue, None] = {}
    for value in (*operands, *(op.value for op in all_of(tile.WriteOp, launch))):
        loop = definer(value).parent_op()
        if not isinstance(loop, scf.ForOp) or LoopSchedule.work_tiles.is_set(loop):
            continue
        steps = backward_slice([value], lambda op: tile.function_of(op) is not None)
        inputs = [value, *(x for op in steps for x in op.operands)]
        if not any(isinstance(x.owner, tile.MatmulOp | scf.IfOp) for x in inputs):
            matrices = (x for x in inputs if tile.shape_of(x.type) == tile.shape_of(value.type))
            found |= dict.fromkeys(x for x in matrices if definer(x).parent_op() is loop)
    return [x for x in found if len(tile.shape_of(x.type)) == 2 and _suits_a_buffer(x) and _can_copy(x, 1)]


def _suits_a_buffer(value: SSAValue) -> bool:
    shape, size = tile.shape_of(value.type), tile.dtype_of(value.type).bytes
    return prod(shape) * size in PREFETCHED_BYTES and widest_swizzle_atom(shape, size, 1) is not None


def _through_buffer(value: SSAValue) -> None:
    buffer = _fill_buffer(value)
    (write,) = users(buffer)
    builder = Builder.after(write)
    read = builder.value(tile.ReadOp(buffer, builder.indices([0, 0]), value.type))
    replace_later_uses(value, read, [write])


def _scatters_an_accumulator(op: tile.ScatterOp, matmuls: list[tile.MatmulOp]) -> bool:
    """Straight from its registers, such a tile would fill only half of each memory sector at a time."""
    shape, size = tile.shape_of(op.value.type), tile.dtype_of(op.value.type).bytes
    if size > 2 or not op.value.has_one_use() or not result_of(op.value, tile.ConvertOp):
        return False
    results = {x.result for x in matmuls if tile.shape_of(x.result.type) == shape}
    is_accumulator = not results.isdisjoint(dependencies([op.value]))
    return is_accumulator and _suits_a_buffer(op.value) and reads_vectors(op, 1) and _has_plain_indices(op)


@dataclass(frozen=True)
class StageGathers(LaunchPass):
    """Turn a gather of whole vectors that feeds the tensor cores into a copy to shared memory."""

    name = "tile-stage-gathers"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not (all_of(tile.IndexedOp, launch) and (matmuls := tensor_core_matmuls(launch))):
            return
        for op in matmuls:
            if _can_copy(op.left, 1):
                op.operands[0] = _fill_buffer(op.left)
        _replace_writes(launch)
        for value in _converted_gathers(launch):
            _through_buffer(value)
        _replace_writes(launch)
        for op in all_of(tile.ScatterOp, launch):
            if _scatters_an_accumulator(op, matmuls):
                _through_buffer(op.value)
                own = _own_indices(op)
                op.operands = [own.get(x, x) for x in op.operands]
        remove_dead_code(launch)
