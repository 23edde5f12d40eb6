"""Which copies share a ring buffer, and how much shared memory the ring buffers take or leave free.

The branches of an `ordered` launch are whole kernels, too many for each to have buffers of its own. Their
loads all go through one ring buffer, the *pool*, so those of the next work tile can start during this one.
The matmuls of a long unrolled loop share a pool for the same reason.
"""

from functools import cache

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects.channel import CreateOp
from ...dialects.internals import operands_of, ops_in, walk
from ...dialects.levels import architecture_of
from ...dialects.ptx.instructions import SHARED_ALIGNMENT
from ...dialects.schedule import CopySchedule, LaunchSchedule
from ..analysis.effects import is_pure
from ..analysis.flow import dependencies, in_different_arms, is_inside, is_tile, loop_depth, ops_of
from ..analysis.memory import accesses_of, buffer_of, place_buffers, roots, suits_tma, written_roots
from ..rewriting import all_of, backward_slice
from ..tile.stage_gathers import producer_can_compute
from .clear_counters import WORD_BYTES
from .guarded_loads import is_settled

Copies = list[tile.CopyToSharedOp]

# One barrier signals that a stage is full, and the other that it is empty.
SLOT_BARRIERS = 2 * mbarrier.BARRIER_BYTES
SCHEDULER_STAGES = 3  # The loads, the MMAs and the epilogue can each be at a different work tile.
# Shared memory for the tensor memory address, and for the barriers that signal completed MMAs.
TENSOR_MEMORY_BYTES = 512
POOL = "pool"  # The name of the channel that all the branches of an `ordered` launch share.
MIN_OVERLAP_STAGES = 2  # The fewest stages with which a load overlaps the work on the previous tile.


def consumer_groups_of(launch: host.LaunchOp) -> int:
    """How many copies of the consumer role there will be. Each has its own buffers and registers."""
    return 2 if LaunchSchedule.ping_pong.is_set(launch) else 1


def staged_copies(launch: host.LaunchOp) -> Copies:
    """The copies into the shared memory buffers that the compiler manages."""
    return [
        op
        for op in all_of(tile.CopyToSharedOp, launch)
        if (buffer := buffer_of(op.shared)) and buffer.managed
    ]


def pooled(copies: Copies) -> Copies:
    """The copies that use the pool. A tile that is kept while an inner loop loads others would block it."""
    launch = warp.launch_of(copies[0]) if copies else None
    if launch and LaunchSchedule.pooled.is_set(launch):
        return _used_in_turn(copies, launch)
    if not (launch and LaunchSchedule.ordered.is_set(launch)) or architecture_of(launch).multiplies_by_warp:
        return []

    def is_kept(copy: tile.CopyToSharedOp) -> bool:
        block = copy.parent_block()
        assert block is not None
        return any(x.parent is not block and block.is_ancestor(x) for x in copies)

    return [copy for copy in copies if not is_kept(copy)]


def _used_in_turn(copies: Copies, launch: host.LaunchOp) -> Copies:
    """The most channels of which each is read for the last time before the next is loaded."""
    position = {op: index for index, op in enumerate(ops_of(launch))}

    def end_of(channel: Copies) -> int:
        return max(position[ops_of(op)[-1]] for copy in channel for op in _readers(copy))

    chosen, end = set[Operation](), -1
    for channel in sorted(channels_of(copies), key=end_of):
        if position[channel[0]] > end:
            chosen.update(channel)
            end = end_of(channel)
    return [copy for copy in copies if copy in chosen]


def _readers(copy: tile.CopyToSharedOp) -> frozenset[Operation]:
    """The ops in a copy's block that read its tile or hold an op that does. If there are none, the copy."""
    block = copy.parent_block()
    assert block is not None
    readers = (block.find_ancestor_op_in_block(op) for op in accesses_of(copy.shared) if op is not copy)
    return frozenset(filter(None, readers)) or frozenset([copy])


def innermost(copies: Copies, launch: host.LaunchOp) -> Copies:
    """The copies in the most deeply nested loops, whose ring buffers matter most."""
    if pool := pooled(copies):
        return pool
    deepest = max((loop_depth(op, launch) for op in copies), default=0)
    return [op for op in copies if loop_depth(op, launch) == deepest]


def goes_by_tma(copy: tile.CopyToSharedOp) -> bool:
    swizzle_atom = tile.SharedType.of(copy.shared).swizzle_atom
    return swizzle_atom is not None and suits_tma(copy, swizzle_atom.minor)


def address_obstacle(inputs: list[SSAValue], launch: host.LaunchOp, is_indexed: bool = False) -> str | None:
    """Why a role that only copies could not compute a copy's address and control flow, or None if it can."""
    needed, written = dependencies(inputs, lambda x: not is_inside(x, launch)), written_roots(launch)
    if any(is_tile(x) and not (is_indexed and producer_can_compute(x)) for x in needed):
        return "its address or its control flow depends on a computed tile"
    loads = (op for x in needed if isinstance(op := x.owner, tile.LoadOp | tile.IndexedOp))
    if any(roots(op.view) & written and not is_settled(op, launch) for op in loads):
        return "its address or its control flow depends on memory that the kernel writes"
    return None


def generations_in(block: Block) -> dict[Operation, int]:
    """For each op of a block, its generation: the longest chain of dependent matmuls that leads to it."""
    of_op: dict[Operation, int] = {}
    of_value: dict[SSAValue, int] = {}
    for op in ops_in(block):
        inputs = [of_value.get(x, 0) for inner in walk(op) for x in operands_of(inner)]
        if isinstance(op, tile.MatmulOp):
            inputs += [1 + max(inputs[:2])]
        of_op[op] = max(inputs, default=0)
        of_value |= dict.fromkeys([op.shared] if isinstance(op, tile.WriteOp) else op.results, of_op[op])
    return of_op


def _can_move_up(op: Operation) -> bool:
    """Whether an op is pure, or looks up a scalar in an array that the kernel never writes."""
    if isinstance(op, tile.GatherOp) and not is_tile(op.result):
        return written_roots(warp.launch_of(op)).isdisjoint(roots(op.view))
    return is_pure(op)


def channels_of(copies: Copies) -> list[Copies]:
    """Group into channels the copies that feed the same generation of matmuls in one block of ops.

    In a `pooled` launch they must feed the very same ops.
    """
    channels, generations = dict[object, Copies](), cache(generations_in)
    in_turn = bool(copies) and LaunchSchedule.pooled.is_set(warp.launch_of(copies[0]))
    for copy in copies:
        block, readers = copy.parent_block(), _readers(copy)
        assert block is not None
        generation = min((generations(block)[op] for op in readers - {copy}), default=0)
        key = readers if in_turn else (block, generation)
        # To join a channel, a copy must move up to the first one, with all the ops that compute its address.
        address = backward_slice([copy.view, *copy.at], lambda op, block=block: op.parent is block)
        movable = all(map(_can_move_up, address))
        channels.setdefault(key if movable else copy, []).append(copy)
    return list(channels.values())


def _are_alternatives(first: Copies, second: Copies) -> bool:
    """Whether two channels at the same loop depth are in opposite arms of a branch, or in two loops."""
    (a, *_), (b, *_), launch = first, second, warp.launch_of(first[0])
    in_two_loops = a.parent is not b.parent and all(isinstance(x.parent_op(), scf.ForOp) for x in (a, b))
    return (in_two_loops or in_different_arms(a, b, launch)) and loop_depth(a, launch) == loop_depth(
        b, launch
    )


def bytes_of(copies: Copies) -> int:
    """The shared memory that one stage of each of these copies takes, with its barriers."""
    return sum(
        tile.SharedType.of(op.shared).bytes // (1 + (CopySchedule.paired.is_set(op))) + SLOT_BARRIERS
        for op in copies
    )


def _fits(guest: Copies, owner: Copies) -> bool:
    """Whether the tiles of one channel can use the stages of another."""

    def fits(a: tile.CopyToSharedOp, b: tile.CopyToSharedOp) -> bool:
        small = tile.SharedType.of(a.shared).fits_in(tile.SharedType.of(b.shared))
        return small and goes_by_tma(a) == goes_by_tma(b)

    return len(guest) == len(owner) and all(map(fits, guest, owner))


def _can_join(channel: Copies, ring: list[Copies]) -> bool:
    """Whether a channel never runs with those of a ring buffer, and all their tiles fit one stage."""
    if "wgmma" not in architecture_of(channel[0]).features:
        return False
    small, large = sorted((channel, ring[0]), key=bytes_of)
    return all(_are_alternatives(channel, other) for other in ring) and _fits(small, large)


def rings_of(copies: Copies) -> list[list[Copies]]:
    """Group the channels that can share a ring buffer. The first of each group has the largest tiles."""
    rings, pool = list[list[Copies]](), pooled(copies)
    for channel in channels_of([copy for copy in copies if copy not in pool]):
        if ring := next((ring for ring in rings if _can_join(channel, ring)), None):
            ring[:] = sorted([*ring, channel], key=bytes_of, reverse=True)
        else:
            rings.append([channel])
    return [sorted(channels_of(pool), key=bytes_of, reverse=True), *rings] if pool else rings


def packed(channel: Copies) -> tuple[list[int], int]:
    """The offsets of a channel's tiles within one stage of the pool, and the bytes that they span."""
    offsets, size = list[int](), 0
    for copy in channel:
        offsets.append(size)
        size += -(-tile.SharedType.of(copy.shared).bytes // SHARED_ALIGNMENT) * SHARED_ALIGNMENT
    return offsets, size


def slot_bytes(copies: Copies) -> int:
    rings = rings_of(copies)
    pool = max(packed(channel)[1] for channel in rings.pop(0)) + SLOT_BARRIERS if pooled(copies) else 0
    return pool + sum(bytes_of(ring[0]) for ring in rings)


def room_for(copies: Copies, launch: host.LaunchOp) -> int:
    """The bytes of shared memory that all other buffers leave for the ring buffers of these copies."""
    spare = SLOT_BARRIERS * (consumer_groups_of(launch) - 1)
    if "tcgen05" in architecture_of(launch).features:
        spare += TENSOR_MEMORY_BYTES
    elif LaunchSchedule.dynamic_tiles.is_set(launch) or LaunchSchedule.ordered.is_set(launch):
        spare += SCHEDULER_STAGES * (async_copy.ANSWER.bytes + SLOT_BARRIERS)
    spare += WORD_BYTES * LaunchSchedule.ordered.is_set(launch)
    spare += SLOT_BARRIERS * sum(op.depth.data for op in all_of(CreateOp, launch))
    own = frozenset(buffer for op in copies if (buffer := buffer_of(op.shared)))
    return (
        architecture_of(launch).shared_bytes_for(launch.resident_blocks)
        - consumer_groups_of(launch) * place_buffers(launch, without=own).bytes
        - spare
    )
