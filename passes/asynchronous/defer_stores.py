"""Store each work tile's results during the first MMAs of the next one, so that the tensor cores idle less.

    for work tile { MMAs;  round the accumulators;  store them }

becomes

    for work tile { first MMAs;  store the previous results, if any;  other MMAs;  round the accumulators }
    store the last results, if any

The loop carries the rounded tiles and their coordinates, so these need registers besides the accumulators.
The pass applies to the stores that `async-stage-stores` gave to the Tensor Memory Accelerator (TMA). Those
can be delayed because no later access of the block needs to see them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, channel, host, tile, warp
from ...dialects.builder import Builder, integer_of
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ..analysis.effects import has_effects, is_pure
from ..analysis.flow import CONTROL, is_inside, is_tile, steps_of, terminator
from ..analysis.matmuls import (
    REGISTER_BYTES,
    WORKING_REGISTERS,
    accumulator_registers,
    registers_of,
    tensor_core_matmuls,
)
from ..rewriting import (
    LaunchPass,
    add_carried_values,
    all_of,
    backward_slice,
    body_of,
    clone,
    move,
    remove_dead_code,
)

MIN_ELEMENTS = 128 * 128  # Smaller tiles are chosen for kernels that run about one wave.
MIN_STEPS = 3

_STORING = (
    async_copy.WaitOp,
    warp.SyncOp,
    tile.WriteOp,
    async_copy.FenceOp,
    async_copy.StoreOp,
    async_copy.CommitOp,
)


def _after_first_mmas(block: Block) -> list[Operation] | None:
    """The ops before which to store, one for each path through a work tile, or None without a peeled MMA."""
    ops = list(block.ops)
    first = next((op for op in ops if tensor_core_matmuls(op)), None)
    if first is None:
        return ops[-1:]
    if isinstance(first, scf.IfOp) and all(region.blocks for region in first.regions):
        then, otherwise = (_after_first_mmas(region.block) for region in first.regions)
        return then and otherwise and then + otherwise
    rest = next((op for op in ops if isinstance(op, scf.ForOp) and tensor_core_matmuls(op)), None)
    return [rest] if rest and isinstance(first, tile.MatmulOp) else None


def _only_stores(ops: Sequence[Operation]) -> bool:
    """Whether these ops only compute tiles and store them by TMA."""
    staged = {op.shared for op in ops if isinstance(op, async_copy.StoreOp)}
    written = {op.shared for op in ops if isinstance(op, tile.WriteOp)}
    allowed = (*_STORING, tile.LoadOp)
    return staged == written != set() and all(is_pure(op) or isinstance(op, allowed) for op in ops)


def _can_be_carried(value: SSAValue) -> bool:
    """A tile must be rounded first. One as wide as an accumulator may be in registers that the MMAs write."""
    return tile.dtype_of(value.type).bytes < REGISTER_BYTES if is_tile(value) else tile.is_scalar(value.type)


def _has_room(
    matmuls: Sequence[Operation],
    epilogue: Sequence[Operation],
    carried: Sequence[SSAValue],
    role: warp.RoleOp,
) -> bool:
    """Whether the matmuls keep only accumulators in registers, and the carried tiles fit beside those.

    So must all that the epilogue loads. With no stores between its chunks, ptxas starts every load at once.
    """
    during = [inner for op in matmuls for inner in op.walk() if any(map(is_tile, inner.results))]
    if not all(isinstance(op, (tile.MatmulOp, tile.SplatOp, *CONTROL)) for op in during):
        return False
    warps = role.warps.data
    held = accumulator_registers(role, warps) + sum(registers_of(x, warps) for x in carried if is_tile(x))
    budget = architecture_of(role).registers_per_thread(warp.launch_of(role).warps.data)
    loaded = [op.result for op in epilogue if isinstance(op, tile.LoadOp) and is_tile(op.result)]
    loading = sum(tile.layout_of(x).elements * tile.dtype_of(x.type).bytes for x in loaded) // REGISTER_BYTES
    needed = max(held + WORKING_REGISTERS, accumulator_registers(role, warps) + loading)
    return needed <= number_or(role.registers, budget)


def _is_worthwhile(loop: scf.ForOp, launch: host.LaunchOp) -> bool:
    """Deferring does not pay if a block has one work tile, or if a short K loop lets storing dominate."""
    work_tiles, matmuls = integer_of(loop.ub), tensor_core_matmuls(loop)
    if work_tiles is not None and work_tiles * launch.cluster_size <= architecture_of(launch).processors:
        return False
    steps = [steps_of(x) for x in all_of(scf.ForOp, loop) if x is not loop]
    large = any(prod(tile.shape_of(op.result.type)) >= MIN_ELEMENTS for op in matmuls)
    return large and all(own is None or len(own) >= MIN_STEPS for own in steps)


def _split_off_epilogue(loop: scf.ForOp) -> tuple[list[Operation], list[Operation], scf.IfOp | None] | None:
    """The ops up to the last matmul, those after it, and the branch that guards the stores, if any.

    The result is None unless the epilogue only stores, and either all its stores are guarded or none is.
    """
    body = body_of(loop.body.block)
    count = 1 + max(
        at for at, op in enumerate(body) if tensor_core_matmuls(op) or isinstance(op, channel.ReleaseOp)
    )
    matmuls, epilogue, guard = body[:count], body[count:], None
    if isinstance(last := body[-1], scf.IfOp) and epilogue and not last.false_region.blocks:
        guard, epilogue = last, [*epilogue[:-1], *body_of(last.true_region.block)]
        if any(isinstance(op, _STORING) for op in body):
            return None
    return (matmuls, epilogue, guard) if _only_stores(epilogue) else None


def _ops_to_defer(storing: Sequence[Operation], loop: scf.ForOp) -> tuple[list[Operation], list[SSAValue]]:
    """The ops that move to the next iteration, and the values that the loop must carry for them.

    Scalars are recomputed from the work tile's number, because carrying them would take more registers.
    """
    scalars = backward_slice(
        [x for op in storing for x in op.operands],
        lambda op: (
            loop.is_ancestor(op) and is_pure(op) and not any(map(is_tile, (*op.operands, *op.results)))
        ),
    )
    ops = [*scalars, *storing]
    inputs = dict.fromkeys(x for op in ops for x in op.operands)
    return ops, [x for x in inputs if is_inside(x, loop) and x.owner not in ops]


def _defer(loop: scf.ForOp, role: warp.RoleOp) -> None:
    if not ((parts := _split_off_epilogue(loop)) and (places := _after_first_mmas(loop.body.block))):
        return
    matmuls, epilogue, guard = parts
    storing = [op for op in epilogue if isinstance(op, _STORING)]
    ops, carried = _ops_to_defer(storing, loop)
    if not (all(map(_can_be_carried, carried)) and _has_room(matmuls, epilogue, carried, role)):
        return
    if guard:
        move(body_of(guard.true_region.block), Builder.before(guard))

    def store(builder: Builder, state: Sequence[SSAValue]) -> None:
        pending, *values = state
        builder.branch(pending, lambda inner: clone(ops, inner, dict(zip(carried, values))) or ())

    def rewrite(block: Block, state: Sequence[SSAValue]) -> list[SSAValue]:
        for place in places:
            store(Builder.before(place), state)
        return [guard.cond if guard else Builder.before(terminator(block)).constant(1, i1), *carried]

    builder = Builder.before(loop)
    ends = add_carried_values(
        loop, [builder.constant(0, type) for type in (i1, *(x.type for x in carried))], rewrite
    )
    assert isinstance(ends[0].owner, Operation)
    store(Builder.after(ends[0].owner), ends)
    remove_dead_code(role, lambda op: has_effects(op) and op not in storing)


@dataclass(frozen=True)
class DeferStores(LaunchPass):
    """Move the TMA stores of each work tile to just after the first MMAs of the block's next work tile."""

    name = "async-defer-stores"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for role in () if LaunchSchedule.ping_pong.is_set(launch) else all_of(warp.RoleOp, launch):
            for loop in [op for op in role.body.ops if isinstance(op, scf.ForOp)]:
                if LoopSchedule.work_tiles.is_set(loop) and _is_worthwhile(loop, launch):
                    _defer(loop, role)
