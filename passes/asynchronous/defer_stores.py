"""Store each point's results under the next point's first products, so that the tensor cores wait less.

    for point { products;  round the sums;  store them }

    for point { first products;  store the last point's, if any;  other products;  round the sums }
    store the last point's, if any

The rounded tiles and their coordinates travel through the loop, so this needs registers for them beside the
accumulators. It applies to the stores that `async-stage-stores` gave to TMA, which nothing later has to see.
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
from ..analysis.flow import CONTROL, is_inside, is_tile, terminator
from ..analysis.products import (
    REGISTER_BYTES,
    WORKING_REGISTERS,
    accumulator_registers,
    registers_of,
    tensor_products,
)
from ..analysis.sums import trips
from ..marks import INDEPENDENT, TEAMS
from ..rewriting import (
    LaunchPass,
    all_of,
    body_of,
    clone,
    cone,
    has_effects,
    is_pure,
    move,
    remove_dead_code,
    thread,
)

LEAST_ELEMENTS = 128 * 128  # Smaller tiles are for kernels of about one wave.
LEAST_STEPS = 3

_STORING = (
    async_copy.WaitOp,
    warp.SyncOp,
    tile.WriteOp,
    async_copy.FenceOp,
    async_copy.StoreOp,
    async_copy.CommitOp,
)


def _after_first_products(block: Block) -> list[Operation] | None:
    """The ops before which to store, one for each path through a point; None if no step is peeled."""
    ops = list(block.ops)
    first = next((op for op in ops if tensor_products(op)), None)
    if first is None:
        return ops[-1:]
    if isinstance(first, scf.IfOp) and all(region.blocks for region in first.regions):
        then, otherwise = (_after_first_products(region.block) for region in first.regions)
        return then and otherwise and then + otherwise
    rest = next((op for op in ops if isinstance(op, scf.ForOp) and tensor_products(op)), None)
    return [rest] if rest and isinstance(first, tile.MatmulOp) else None


def _only_stores(ops: Sequence[Operation]) -> bool:
    """Whether all that these ops do is to compute tiles and send them off by TMA."""
    staged = {op.shared for op in ops if isinstance(op, async_copy.StoreOp)}
    written = {op.shared for op in ops if isinstance(op, tile.WriteOp)}
    allowed = (*_STORING, tile.LoadOp)
    return staged == written != set() and all(is_pure(op) or isinstance(op, allowed) for op in ops)


def _can_travel(value: SSAValue) -> bool:
    """A tile must be rounded: one as wide as the sums may be the registers that the next products write."""
    return tile.format_of(value.type).bytes < REGISTER_BYTES if is_tile(value) else tile.is_scalar(value.type)


def _has_room(products: Sequence[Operation], carried: Sequence[SSAValue], role: warp.RoleOp) -> bool:
    """Whether the products hold nothing but their sums, and the carried tiles fit beside those."""
    during = [inner for op in products for inner in op.walk() if any(map(is_tile, inner.results))]
    if not all(isinstance(op, (tile.MatmulOp, tile.SplatOp, *CONTROL)) for op in during):
        return False
    warps = role.warps.data
    held = accumulator_registers(role, warps) + sum(registers_of(x, warps) for x in carried if is_tile(x))
    budget = architecture_of(role).registers_per_thread(warp.launch_of(role).warps.data)
    return held + WORKING_REGISTERS <= number_or(role.registers, budget)


def _is_worthwhile(loop: scf.ForOp, launch: host.LaunchOp) -> bool:
    """Not if a block is known to have one point, or a point so few steps that storing is most of its work."""
    points, products = integer_of(loop.ub), tensor_products(loop)
    if points is not None and points * launch.cluster_size <= architecture_of(launch).processors:
        return False
    steps = [trips(integer_of(x.lb), x.ub, x.step) for x in all_of(scf.ForOp, loop) if x is not loop]
    large = any(prod(tile.shape_of(op.result.type)) >= LEAST_ELEMENTS for op in products)
    return large and all(count is None or count >= LEAST_STEPS for count in steps)


def _defer(loop: scf.ForOp, role: warp.RoleOp) -> None:
    body = body_of(loop.body.block)
    count = 1 + max(
        at for at, op in enumerate(body) if tensor_products(op) or isinstance(op, channel.ReleaseOp)
    )
    products, epilogue, guard = body[:count], body[count:], None
    if isinstance(last := body[-1], scf.IfOp) and epilogue and not last.false_region.blocks:
        guard, epilogue = last, [*epilogue[:-1], *body_of(last.true_region.block)]
        if any(isinstance(op, _STORING) for op in body):
            return
    if not (_only_stores(epilogue) and (places := _after_first_products(loop.body.block))):
        return
    storing = [op for op in epilogue if isinstance(op, _STORING)]
    # Scalars are worked out again from the point's number, since carrying them would cost more registers.
    scalars = cone(
        [x for op in storing for x in op.operands],
        lambda op: (
            loop.is_ancestor(op) and is_pure(op) and not any(map(is_tile, (*op.operands, *op.results)))
        ),
    )
    ops = [*scalars, *storing]
    inputs = dict.fromkeys(x for op in ops for x in op.operands)
    carried = [x for x in inputs if is_inside(x, loop) and x.owner not in ops]
    if not (all(map(_can_travel, carried)) and _has_room(products, carried, role)):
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
    ends = thread(loop, [builder.constant(0, type) for type in (i1, *(x.type for x in carried))], rewrite)
    assert isinstance(ends[0].owner, Operation)
    store(Builder.after(ends[0].owner), ends)
    remove_dead_code(role, lambda op: has_effects(op) and op not in storing)


@dataclass(frozen=True)
class DeferStores(LaunchPass):
    """Move the TMA stores of a block's point to just after the first products of its next point."""

    name = "async-defer-stores"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for role in () if TEAMS in launch.attributes else all_of(warp.RoleOp, launch):
            for loop in [op for op in role.body.ops if isinstance(op, scf.ForOp)]:
                if INDEPENDENT in loop.attributes and _is_worthwhile(loop, launch):
                    _defer(loop, role)
