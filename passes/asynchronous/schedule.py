"""Decide what runs ahead, what runs late, and how deep each ring is. The passes after this only carry it out.

- A fetch runs ahead, in a loading role, if that role can work out where and when from scalars alone.
- Fetches that feed the same generation of products share a channel. A product's generation is one more than
  that of any product whose result it multiplies: Q·K is the first, and P·V the second. The arms of a
  branch share a channel too, if the tiles of one fit the slots of the other.
- A product of computed operands that only adds to a loop's variable runs one iteration late, so that the next
  operands are computed under it. With several generations, warpgroups also take turns: each computes while
  the others multiply.
- Products that only accumulate from shared memory linger: the next iteration's are issued before they end.
- With tensor memory, products that need nothing from registers get a role of their own, in pairs of blocks if
  those share their right operands.
- With `mma.sync` there is one role. Its loops' fetches run ahead by whole iterations, and nothing runs late.
"""

from dataclasses import dataclass
from itertools import chain

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import SSAValue

from ...dialects import host, tile, warp
from ...dialects.definition import Number
from ...dialects.levels import architecture_of
from ...dialects.location import refuse, where
from ...hardware.architectures import SYSTEM_SHARED_BYTES, WARPGROUP
from ...hardware.cost import MAX_STAGES
from ..analysis.flow import (
    accumulates_in_place,
    carried_position,
    dependencies,
    is_inside,
    is_tile,
    steering,
)
from ..analysis.memory import accesses_of, buffer_of, roots, written_roots
from ..analysis.products import (
    WORKING_REGISTERS,
    accumulator_registers,
    computing_registers,
    registers_of,
    tensor_products,
)
from ..marks import (
    CHANNEL,
    DEPTH,
    INDEPENDENT,
    LATE,
    LINGERS,
    MANAGED,
    OFFLOADED,
    PAIRED,
    TEAMS,
    TURNS,
    remark,
)
from ..rewriting import LaunchPass, all_of
from .group_copies import obstacle_in_role, repeats_in_a_point
from .offload_products import offload_obstacle
from .pairs import fetches_to_halve
from .rings import (
    OVERLAP_DEPTH,
    channels_of,
    generations_in,
    innermost,
    rings_of,
    room_for,
    slot_bytes,
    staged_fetches,
)

MAX_GROUP_DEPTH = 4  # In place of `MAX_STAGES` for `mma.sync`, whose steps take longer.


def _obstacle(fetch: tile.FetchOp, launch: host.LaunchOp) -> str | None:
    """Why a fetch cannot run ahead of the computation, if it cannot."""
    written = written_roots(launch)
    if roots(fetch.view) & written:
        return "the kernel also writes that array"
    needed = dependencies(
        [fetch.view, *fetch.at, *steering(fetch, launch)], lambda x: not is_inside(x, launch)
    )
    if any(map(is_tile, needed)):
        return "its place or its control flow depends on a computed tile"
    if any(
        isinstance(op := x.owner, tile.LoadOp | tile.IndexedOp) and roots(op.view) & written for x in needed
    ):
        return "its place or its control flow depends on memory that the kernel writes"
    return obstacle_in_role(fetch) if architecture_of(launch).multiplies_by_warp else None


def _take_turns(fetches: list[tile.FetchOp]) -> bool:
    """Whether these feed one chain of products, so that each channel can load under another's product."""
    block, *others = {fetch.parent_block() for fetch in fetches}
    chained = block is not None and max(generations_in(block).values()) > 1
    return chained and not others and len(channels_of(fetches)) > 1


def _depths(fetches: list[tile.FetchOp], launch: host.LaunchOp) -> tuple[int, int]:
    """The depths of the innermost rings and of the others."""
    inner = slot_bytes(innermost(fetches, launch))
    outer, room = slot_bytes(fetches) - inner, room_for(fetches, launch)
    least = launch.stages.data if launch.stages else OVERLAP_DEPTH
    outer_depth = OVERLAP_DEPTH if least * inner + OVERLAP_DEPTH * outer <= room else 1
    most = (room - outer_depth * outer) // inner
    if most < (least if launch.stages else 1):
        wanted, limit = least if launch.stages else 1, architecture_of(launch).shared_bytes
        raise refuse(
            fetches[0],
            f"{wanted} stage{'s' * (wanted > 1)} of these tiles would take shared memory to "
            f"{limit - room + outer + wanted * inner} bytes, and a block has {limit}; "
            + (f"use at most {most} stages, or a smaller tile" if most > 0 else "use a smaller tile"),
        )
    if launch.stages:
        return least, outer_depth
    if (target := architecture_of(launch)).multiplies_by_warp:
        # A second block on the multiprocessor works through this one's barriers: worth more than depth.
        beside = (room - outer_depth * outer - (target.shared_bytes + SYSTEM_SHARED_BYTES) // 2) // inner
        if beside >= OVERLAP_DEPTH and launch.warps.data <= WARPGROUP:
            most = beside
        elif _take_turns(innermost(fetches, launch)):
            most = 1  # More slots would only take registers to count.
        most = min(most, MAX_GROUP_DEPTH)
    return min(most, MAX_STAGES), outer_depth


def _ring_depth(operand: SSAValue, loop: scf.ForOp) -> int:
    """How many iterations' worth of a shared operand can exist at once; 0 for one that threads write."""
    buffer = buffer_of(operand)
    if buffer is None or not loop.is_ancestor(buffer):
        return MAX_STAGES
    depths = (op.attributes.get(DEPTH) for op in accesses_of(buffer.result))
    return next((depth.data for depth in depths if isinstance(depth, Number)), 0)


def _can_run_late(product: tile.MatmulOp, loop: scf.ForOp) -> bool:
    """Whether the product, and what leads to it from its own variable, is needed by nothing else."""
    if (position := carried_position(product)) is None:
        return False
    value: SSAValue = loop.body.block.args[1 + position]
    while (
        (use := value.get_unique_use())
        and tile.function_of(use.operation)
        and use.operation.parent is product.parent
    ):
        value = use.operation.results[0]
    return value is product.accumulator and value.has_one_use()


def _can_wait(operand: SSAValue, loop: scf.ForOp, late: list[tile.MatmulOp]) -> bool:
    """Whether an operand of a late product can be kept until the next iteration."""
    if (buffer := buffer_of(operand)) is None:
        return not isinstance(operand.owner, tile.DecompressOp)  # That one must stay beside its product.
    depth, others = _ring_depth(operand, loop), [op for op in accesses_of(buffer.result) if op not in late]
    if depth == 0:  # Threads write it: that can follow the late product, if nothing else reads it.
        return all(isinstance(op, tile.WriteOp) and op.parent is loop.body.block for op in others)
    return depth >= OVERLAP_DEPTH or all(isinstance(op, tile.FetchOp) for op in others)


def _offload(launch: host.LaunchOp, ahead: list[tile.FetchOp]) -> None:
    if obstacle := offload_obstacle(launch, ahead):
        if scaled := all_of(tile.DequantizeOp, launch):
            raise refuse(
                scaled[0], f"block-scaled products need a role of their own, but {obstacle}; change that"
            )
        return remark(launch, f"the products have no role of their own: {obstacle}")
    launch.attributes[OFFLOADED] = UnitAttr()
    for fetch in fetches_to_halve(launch, ahead):
        launch.attributes[PAIRED] = fetch.attributes[PAIRED] = UnitAttr()


@dataclass(frozen=True)
class Schedule(LaunchPass):
    """Mark the fetches that run ahead, the depths of their rings, and the products that run late or linger.

    `overlap=false` keeps every product in its own iteration, and `turns=false` lets warpgroups run free.
    """

    name = "async-schedule"
    overlap: bool = True
    turns: bool = True

    def rewrite(self, launch: host.LaunchOp) -> None:
        if MANAGED not in launch.attributes or all_of(warp.RoleOp, launch):
            return
        ahead: list[tile.FetchOp] = []
        by_warp = architecture_of(launch).multiplies_by_warp
        for fetch in staged_fetches(launch):
            if by_warp and not repeats_in_a_point(fetch):
                continue
            if obstacle := _obstacle(fetch, launch):
                remark(launch, f"the load at {where(fetch)} does not run ahead: {obstacle}")
            else:
                ahead.append(fetch)
        if len(ahead) < len(staged_fetches(launch)) or not ahead:
            launch.attributes.pop(TEAMS, None)
        if "tcgen05" in architecture_of(launch).features and tensor_products(launch):
            _offload(launch, ahead)
        if ahead:
            (inner_depth, outer_depth), inner = _depths(ahead, launch), innermost(ahead, launch)
            for number, ring in enumerate(rings_of(ahead)):
                for fetch in chain(*ring):
                    fetch.attributes[CHANNEL] = StringAttr(f"ring{number}")
                    fetch.attributes[DEPTH] = Number(inner_depth if fetch in inner else outer_depth)
        for loop in all_of(scf.ForOp, launch) if OFFLOADED not in launch.attributes else ():
            products = tensor_products(loop)
            own = products and all(op.parent is loop.body.block for op in products)
            if own and self.overlap and not by_warp and INDEPENDENT not in loop.attributes:
                self._overlap(loop, products, launch)

    def _overlap(self, loop: scf.ForOp, products: list[tile.MatmulOp], launch: host.LaunchOp) -> None:
        def can_linger(op: tile.MatmulOp) -> bool:
            rings = (0 if is_tile(x) else _ring_depth(x, loop) for x in (op.left, op.right))
            return accumulates_in_place(op) and min(rings) >= OVERLAP_DEPTH

        in_registers = "wgmma" in architecture_of(launch).features
        if in_registers and all(map(can_linger, products)):
            for op in products:
                op.attributes[LINGERS] = UnitAttr()
            return
        generations, warps = generations_in(loop.body.block), launch.warps.data
        last = max(generations[op] for op in products)
        late = [op for op in products if generations[op] == last and _can_run_late(op, loop)]
        operands = [x for op in late for x in (op.left, op.right)]
        computed = any(is_tile(x) or _ring_depth(x, loop) == 0 for x in operands)
        if not (computed and all(_can_wait(x, loop, late) for x in operands)):
            return
        needed = accumulator_registers(loop, warps) + WORKING_REGISTERS
        needed += sum(registers_of(x, warps) for x in {op.left for op in late if is_tile(op.left)})
        if needed > computing_registers(architecture_of(launch), warps):
            remark(
                launch, f"the product at {where(late[0])} does not overlap the next step: registers are short"
            )
            return
        for op in late:
            op.attributes[LATE] = UnitAttr()
        if self.turns and in_registers and warps > WARPGROUP and last > 1:
            loop.attributes[TURNS] = UnitAttr()
