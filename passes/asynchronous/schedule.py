"""Decide which copies run ahead, which matmuls are software-pipelined, and how many stages each buffer has.

This pass only records its decisions, in attributes of the `schedule` dialect. Later passes carry them out.

- A copy to shared memory runs ahead, in a producer role, if that role can compute its address and its control
  flow from scalars alone, or from the tiles of indices that `tile-stage-gathers` gave it.
- Copies that feed the same generation of matmuls share a channel. A matmul's generation is one more than that
  of any matmul whose result it multiplies, so Q·K is the first and P·V is the second. The two arms of a
  branch also share a channel if the tiles of one fit the stages of the other, and so do successive loops.
- A matmul that has computed operands and only adds to a loop-carried accumulator is software-pipelined. It
  runs one iteration late, so that it overlaps the computation of its next operands. With several generations,
  the warpgroups also ping-pong: each does its arithmetic while the others run MMAs. The addition may then
  be a separate op, as it is for fp8 and for a padded matmul, and it runs late too.
- Matmuls that only accumulate operands from shared memory stay in flight, so the next iteration's are issued
  before they complete.
- With tensor memory, matmuls that need nothing from registers get a role of their own. They run across pairs
  of blocks if those blocks share their right operands.
- With `mma.sync` there is only one role. The copies in its loops run ahead by whole iterations, and no matmul
  is software-pipelined.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import chain

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import Number, number_or
from ...dialects.levels import architecture_of
from ...dialects.location import refuse, where
from ...dialects.schedule import CopySchedule, LaunchSchedule, LoopSchedule, OverlapSchedule, add_remark
from ...hardware.architectures import WARPGROUP
from ...hardware.cost import MAX_STAGES
from ..analysis.flow import (
    accumulates_in_place,
    carried_position,
    control_dependences,
    is_tile,
    users,
)
from ..analysis.matmuls import (
    LOADER_REGISTERS,
    WORKING_REGISTERS,
    computing_registers,
    gathers_its_operand,
    pipelined_registers,
    tensor_core_matmuls,
    tile_registers,
    update_of,
)
from ..analysis.memory import accesses_of, buffer_of
from ..analysis.ordering import ordering_ops
from ..rewriting import LaunchPass, all_of, move
from .group_copies import obstacle_in_role, repeats_in_a_work_tile
from .guarded_loads import ordering_obstacle, waits_before
from .offload_mmas import offload_obstacle
from .pairs import copies_to_halve
from .rings import (
    MIN_OVERLAP_STAGES,
    POOL,
    address_obstacle,
    bytes_of,
    channels_of,
    generations_in,
    goes_by_tma,
    innermost,
    pooled,
    rings_of,
    room_for,
    slot_bytes,
    staged_copies,
)
from .split_roles import COPYING_REGISTERS

MAX_POOL_STAGES = 16
MAX_CP_ASYNC_STAGES = 4  # This replaces `MAX_STAGES` for `mma.sync`, whose K steps take longer.


def _obstacle(copy: tile.CopyToSharedOp, launch: host.LaunchOp) -> str | None:
    """The reason why a copy cannot run ahead of the computation, or None if it can."""
    if obstacle := ordering_obstacle(copy, launch):
        return obstacle
    inputs = [copy.view, *copy.at, *control_dependences(copy, launch)]
    inputs += [
        x for wait in waits_before(copy, launch) for x in (*wait.operands, *control_dependences(wait, launch))
    ]
    if obstacle := address_obstacle(inputs, launch, copy.is_indexed):
        return obstacle
    return obstacle_in_role(copy) if architecture_of(launch).multiplies_by_warp else None


def _feed_one_chain(copies: list[tile.CopyToSharedOp]) -> bool:
    """Whether these copies feed one chain of matmuls, so that each can load during another's matmul."""
    block, *others = {copy.parent_block() for copy in copies}
    chained = block is not None and max(generations_in(block).values()) > 1
    return chained and not others and len(channels_of(copies)) > 1


def _stage_counts(copies: list[tile.CopyToSharedOp], launch: host.LaunchOp) -> tuple[int, int]:
    """The number of stages for the innermost ring buffers, and the number for all the others."""
    inner = slot_bytes(innermost(copies, launch))
    outer, room = slot_bytes(copies) - inner, room_for(copies, launch)
    least = launch.stages.data if launch.stages else MIN_OVERLAP_STAGES
    has_room = least * inner + MIN_OVERLAP_STAGES * outer <= room
    outer_stages = MIN_OVERLAP_STAGES if has_room and not launch.resident else 1
    most = (room - outer_stages * outer) // inner
    if most < (least if launch.stages else 1):
        wanted, limit = least if launch.stages else 1, architecture_of(launch).shared_bytes
        raise refuse(
            copies[0],
            f"{wanted} stage{'s' * (wanted > 1)} of these tiles would take shared memory to "
            f"{limit - room + outer + wanted * inner} bytes, and a block has {limit}; "
            + (f"use at most {most} stages, or a smaller tile" if most > 0 else "use a smaller tile"),
        )
    if launch.stages:
        return least, outer_stages
    if (target := architecture_of(launch)).multiplies_by_warp:
        # A second block on the multiprocessor works while this one waits at barriers. That is worth more than
        # extra stages.
        beside = (room - outer_stages * outer - (target.shared_bytes - target.shared_bytes_for(2))) // inner
        if beside >= MIN_OVERLAP_STAGES and launch.warps.data <= WARPGROUP:
            most = beside
        elif _feed_one_chain(innermost(copies, launch)):
            most = 1  # More stages would only cost the registers that count them.
        most = min(most, MAX_CP_ASYNC_STAGES)
    # The pool's depth is how far weights can run ahead of a wait, so it takes all the room.
    return min(most, MAX_POOL_STAGES if pooled(copies) else MAX_STAGES), outer_stages


def _ring_stages(operand: SSAValue, loop: scf.ForOp) -> int:
    """For how many iterations a shared operand can be held at once. It is 0 if threads write it."""
    buffer = buffer_of(operand)
    if buffer is None or not loop.is_ancestor(buffer):
        return MAX_STAGES
    return next(filter(None, map(CopySchedule.stages.get, accesses_of(buffer.result))), 0)


def _can_pipeline(matmul: tile.MatmulOp, loop: scf.ForOp) -> bool:
    """Whether a matmul only updates a loop-carried value, and no other op needs that value, old or new."""
    update = update_of(matmul)
    if (position := carried_position(update[-1])) is None:
        return False
    value: SSAValue = loop.body.block.args[1 + position]
    while (use := value.get_unique_use()) and use.operation.parent is matmul.parent:
        if use.operation in update:
            return use.operation is not matmul or value is matmul.accumulator
        if not tile.function_of(use.operation):
            break
        value = use.operation.results[0]
    return False


def _can_wait(operand: SSAValue, loop: scf.ForOp, pipelined: list[tile.MatmulOp]) -> bool:
    """Whether an operand of a pipelined matmul can be kept until the next iteration."""
    if (buffer := buffer_of(operand)) is None:
        # A decompression must stay beside its matmul. An operand that another matmul takes at once would be
        # held twice.
        others = (op for op in users(operand) if op not in pipelined)
        is_shared = any(isinstance(op, tile.MatmulOp | tile.WriteOp) for op in others)
        return not (is_shared or isinstance(operand.owner, tile.DecompressOp))
    stages, others = (
        _ring_stages(operand, loop),
        [op for op in accesses_of(buffer.result) if op not in pipelined],
    )
    # Threads write it. Their writes can move after the pipelined matmul, if nothing else reads it.
    if stages == 0:
        return all(isinstance(op, tile.WriteOp) and op.parent is loop.body.block for op in others)
    return stages >= MIN_OVERLAP_STAGES or all(isinstance(op, tile.CopyToSharedOp) for op in others)


def _offload(launch: host.LaunchOp, ahead: list[tile.CopyToSharedOp]) -> None:
    if obstacle := offload_obstacle(launch, ahead):
        if scaled := all_of(tile.DequantizeOp, launch):
            raise refuse(
                scaled[0], f"block-scaled matmuls need a role of their own, but {obstacle}; change that"
            )
        return add_remark(launch, f"the matmuls have no role of their own: {obstacle}")
    LaunchSchedule.mma_role.set(launch)
    for copy in copies_to_halve(launch, ahead):
        LaunchSchedule.paired.set(launch)
        CopySchedule.paired.set(copy)


def _copies_that_run_ahead(launch: host.LaunchOp) -> list[tile.CopyToSharedOp]:
    """Choose the copies that run ahead, and leave a remark about each that cannot."""
    ahead: list[tile.CopyToSharedOp] = []
    if gathers_its_operand(launch) and not architecture_of(launch).multiplies_by_warp:
        return ahead  # A producer would take the registers of the blocks that hide the gather's latency.
    for copy in staged_copies(launch):
        if architecture_of(launch).multiplies_by_warp and not repeats_in_a_work_tile(copy):
            continue
        if obstacle := _obstacle(copy, launch):
            add_remark(launch, f"the load at {where(copy)} does not run ahead: {obstacle}")
        else:
            ahead.append(copy)
    return ahead


def _needs_a_pool(launch: host.LaunchOp, ahead: list[tile.CopyToSharedOp]) -> bool:
    """Whether not even one stage for each load fits, in a kernel whose loads could share a pool."""
    can_pool = "wgmma" in architecture_of(launch).features and launch.cluster_size == 1
    if not can_pool or pooled(ahead) or len(tensor_core_matmuls(launch)) < 2:
        return False
    return slot_bytes(ahead) > room_for(ahead, launch)


def _share_multiprocessor(launch: host.LaunchOp, ahead: list[tile.CopyToSharedOp]) -> None:
    """Fit two blocks on a multiprocessor, if each runs one work tile on one warpgroup and is small enough."""
    target, warps = architecture_of(launch), launch.warps.data
    persistent = any(map(LoopSchedule.work_tiles.is_set, all_of(scf.ForOp, launch)))
    if "wgmma" not in target.features or warps != WARPGROUP or persistent or ordering_ops(launch):
        return
    registers = computing_registers(target, warps, COPYING_REGISTERS, resident=2)
    more = (number_or(launch.stages, MIN_OVERLAP_STAGES) - 1) * slot_bytes(innermost(ahead, launch))
    spare = room_for(ahead, launch) - slot_bytes(ahead) - more
    fits = spare >= target.shared_bytes - target.shared_bytes_for(2)
    if fits and tile_registers(launch, warps) + 2 * WORKING_REGISTERS <= registers:
        launch.resident = Number(2)


def _assign_channels(launch: host.LaunchOp, ahead: list[tile.CopyToSharedOp]) -> None:
    (inner_stages, outer_stages), inner = _stage_counts(ahead, launch), innermost(ahead, launch)
    pool = pooled(ahead)
    at_once = Counter(channel[0].parent for channel in channels_of(pool)).values()
    if pool and not LaunchSchedule.pooled.is_set(launch) and inner_stages < max(at_once):
        raise refuse(
            pool[0], "too few stages fit for the tiles of one step; use smaller tiles or more stages"
        )
    for number, ring in enumerate(rings_of(ahead)):
        for copy in chain(*ring):
            CopySchedule.channel.set(copy, POOL if copy in pool else f"ring{number}")
            CopySchedule.stages.set(copy, inner_stages if copy in inner else outer_stages)


def _can_stay_in_flight(op: tile.MatmulOp, loop: scf.ForOp) -> bool:
    stages = (0 if is_tile(x) else _ring_stages(x, loop) for x in (op.left, op.right))
    return accumulates_in_place(op) and min(stages) >= MIN_OVERLAP_STAGES


def _matmuls_to_pipeline(
    candidates: list[tile.MatmulOp], loop: scf.ForOp, is_chained: bool
) -> list[tile.MatmulOp]:
    """The candidates that can run an iteration late, if they have computed operands that can all wait."""
    pipelined = [op for op in candidates if _can_pipeline(op, loop)]
    # A result that is added afterwards takes more registers. That pays only after another matmul, and only if
    # the right operand arrives without passing through registers.
    for op in pipelined:
        if not (op.accumulator or (is_chained and _ring_stages(op.right, loop))):
            return []
    operands = [x for op in pipelined for x in (op.left, op.right)]
    computed = any(is_tile(x) or _ring_stages(x, loop) == 0 for x in operands)
    return pipelined if computed and all(_can_wait(x, loop, pipelined) for x in operands) else []


def _has_registers_for(pipelined: list[tile.MatmulOp], loop: scf.ForOp, launch: host.LaunchOp) -> bool:
    """A result that is added afterwards leaves no registers for loads that TMA cannot do."""
    warps, target = launch.warps.data, architecture_of(launch)
    by_tma = all(map(goes_by_tma, staged_copies(launch)))
    in_place = all(op.accumulator for op in pipelined)
    loader = LOADER_REGISTERS if in_place or by_tma else COPYING_REGISTERS
    room = computing_registers(target, warps, loader, launch.resident_blocks) - WORKING_REGISTERS
    return pipelined_registers(loop, pipelined, warps) <= room


def _has_memory_for(pipelined: list[tile.MatmulOp], loop: scf.ForOp, launch: host.LaunchOp) -> bool:
    """Whether the ring buffers fit if the operands that threads write stay live throughout the loop."""
    operands = (x for op in pipelined for x in (op.left, op.right) if not is_tile(x))
    written = {buffer_of(x) for x in operands if _ring_stages(x, loop) == 0}
    places = {op: op.next_op for op in loop.body.ops if op in written and op.next_op}
    ahead = [op for op in staged_copies(launch) if CopySchedule.stages.is_set(op)]
    rings = sum(bytes_of(first) * (CopySchedule.stages.get(first[0]) or 0) for first, *_ in rings_of(ahead))
    move(places, Builder.before(loop))
    fits = not places or rings <= room_for(ahead, launch)
    for op, following in reversed(places.items()):
        move([op], Builder.before(following))
    return fits


@dataclass(frozen=True)
class AsyncSchedule(LaunchPass):
    """Mark the copies that run ahead, their stages, and the matmuls that overlap the next iteration.

    `overlap=false` keeps every matmul in its own iteration. `turns=false` turns off ping-pong within a loop.
    """

    name = "async-schedule"
    overlap: bool = True
    turns: bool = True

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not LaunchSchedule.managed.is_set(launch) or all_of(warp.RoleOp, launch):
            return
        target, ahead = architecture_of(launch), _copies_that_run_ahead(launch)
        if len(ahead) < len(staged_copies(launch)) or not ahead:
            LaunchSchedule.ping_pong.pop(launch)
        if "tcgen05" in target.features and tensor_core_matmuls(launch):
            _offload(launch, ahead)
        if ahead and _needs_a_pool(launch, ahead):
            LaunchSchedule.pooled.set(launch)
            LaunchSchedule.ping_pong.pop(launch)
        if ahead:
            _share_multiprocessor(launch, ahead)
            _assign_channels(launch, ahead)
        if not self.overlap or target.multiplies_by_warp or LaunchSchedule.mma_role.is_set(launch):
            return
        for loop in all_of(scf.ForOp, launch):
            matmuls = tensor_core_matmuls(loop)
            own = matmuls and all(op.parent is loop.body.block for op in matmuls) and not ordering_ops(loop)
            if own and not LoopSchedule.work_tiles.is_set(loop):
                self._overlap(loop, matmuls, launch)

    def _overlap(self, loop: scf.ForOp, matmuls: list[tile.MatmulOp], launch: host.LaunchOp) -> None:
        in_registers = "wgmma" in architecture_of(launch).features
        has_pool = LaunchSchedule.ordered.is_set(launch) or LaunchSchedule.pooled.is_set(launch)
        # The pool's stages must be released in order, so a step that takes several cannot keep one of them.
        if has_pool and len(channels_of(all_of(tile.CopyToSharedOp, loop))) > 1:
            return
        if in_registers and all(_can_stay_in_flight(op, loop) for op in matmuls):
            for op in matmuls:
                OverlapSchedule.in_flight.set(op)
            return
        if has_pool:
            return
        generations, warps = generations_in(loop.body.block), launch.warps.data
        last = max(generations[op] for op in matmuls)
        candidates = [op for op in matmuls if generations[op] == last]
        if not (pipelined := _matmuls_to_pipeline(candidates, loop, last > 1)):
            return
        for fits, reason in (
            (_has_registers_for(pipelined, loop, launch), "registers are short"),
            (_has_memory_for(pipelined, loop, launch), "shared memory is short"),
        ):
            if not fits:
                place = where(pipelined[0])
                return add_remark(launch, f"the matmul at {place} does not overlap the next step: {reason}")
        for op in pipelined:
            OverlapSchedule.pipelined.set(op)
        if self.turns and in_registers and warps > WARPGROUP and last > 1:
            LoopSchedule.ping_pong.set(loop)
