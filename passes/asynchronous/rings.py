"""Which fetches share a ring, and what rings cost. Whoever spends shared memory asks here what is left."""

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects.levels import architecture_of
from ..analysis.flow import in_different_arms, loop_depth
from ..analysis.memory import accesses_of, buffer_of, place_buffers, suits_tma
from ..marks import CLAIMS, PAIRED, TEAMS
from ..rewriting import all_of, cone, is_pure

Fetches = list[tile.FetchOp]

SLOT_BARRIERS = 2 * mbarrier.BARRIER_BYTES  # One says that the slot is full, the other that it is empty.
CLAIM_DEPTH = 3  # The loads, the products and the epilogue can each be at a different point.
TENSOR_MEMORY_BYTES = 512  # For its address, and for the barriers that say when products have ended.
OVERLAP_DEPTH = 2  # The least depth at which a load runs under the work on the tile before it.


def teams_of(launch: host.LaunchOp) -> int:
    """How many copies of the computing role, with its buffers and registers, there will be."""
    return 2 if TEAMS in launch.attributes else 1


def staged_fetches(launch: host.LaunchOp) -> Fetches:
    """The fetches into the compiler's own buffers."""
    return [op for op in all_of(tile.FetchOp, launch) if (buffer := buffer_of(op.shared)) and buffer.managed]


def innermost(fetches: Fetches, launch: host.LaunchOp) -> Fetches:
    """The fetches in the deepest loops, whose rings matter most."""
    deepest = max((loop_depth(op, launch) for op in fetches), default=0)
    return [op for op in fetches if loop_depth(op, launch) == deepest]


def goes_by_tma(fetch: tile.FetchOp) -> bool:
    panels = tile.SharedType.of(fetch.shared).panels
    return panels is not None and suits_tma(fetch, panels.minor)


def generations_in(block: Block) -> dict[Operation, int]:
    """For each op of a block, the most products that feed one another on a path to its results."""
    of_op: dict[Operation, int] = {}
    of_value: dict[SSAValue, int] = {}
    for op in block.ops:
        inputs = [of_value.get(x, 0) for inner in op.walk() for x in inner.operands]
        if isinstance(op, tile.MatmulOp):
            inputs += [1 + max(inputs[:2])]
        of_op[op] = max(inputs, default=0)
        of_value |= dict.fromkeys([op.shared] if isinstance(op, tile.WriteOp) else op.results, of_op[op])
    return of_op


def channels_of(fetches: Fetches) -> list[Fetches]:
    """The fetches that feed the same generation of products in one block."""
    channels: dict[object, Fetches] = {}
    for fetch in fetches:
        block = fetch.parent_block()
        assert block is not None
        generations = generations_in(block)
        readers = (block.find_ancestor_op_in_block(op) for op in accesses_of(fetch.shared) if op is not fetch)
        key = (block, min((generations[op] for op in readers if op), default=0))
        # To join a channel, a fetch moves up to the first one with all that computes its place.
        movable = all(map(is_pure, cone([fetch.view, *fetch.at], lambda op, block=block: op.parent is block)))
        channels.setdefault(key if movable else fetch, []).append(fetch)
    return list(channels.values())


def _are_alternatives(first: Fetches, second: Fetches) -> bool:
    """Whether two channels lie as deep in the two arms of a branch."""
    (a, *_), (b, *_), launch = first, second, warp.launch_of(first[0])
    return in_different_arms(a, b, launch) and loop_depth(a, launch) == loop_depth(b, launch)


def bytes_of(fetches: Fetches) -> int:
    """What one slot for each of these takes."""
    return sum(
        tile.SharedType.of(op.shared).bytes // (1 + (PAIRED in op.attributes)) + SLOT_BARRIERS
        for op in fetches
    )


def _fits(guest: Fetches, owner: Fetches) -> bool:
    """Whether one channel's tiles can use the slots of another's."""

    def fits(a: tile.FetchOp, b: tile.FetchOp) -> bool:
        small = tile.SharedType.of(a.shared).fits_in(tile.SharedType.of(b.shared))
        return small and goes_by_tma(a) == goes_by_tma(b)

    return len(guest) == len(owner) and all(map(fits, guest, owner))


def _can_join(channel: Fetches, ring: list[Fetches]) -> bool:
    """Whether it never runs with those of a ring, and the smaller tiles fit the slots of the largest."""
    if "wgmma" not in architecture_of(channel[0]).features:
        return False
    small, large = sorted((channel, ring[0]), key=bytes_of)
    return all(_are_alternatives(channel, other) for other in ring) and _fits(small, large)


def rings_of(fetches: Fetches) -> list[list[Fetches]]:
    """The channels that take turns with the slots of each ring. The first has the largest tiles."""
    rings: list[list[Fetches]] = []
    for channel in channels_of(fetches):
        if ring := next((ring for ring in rings if _can_join(channel, ring)), None):
            ring[:] = sorted([*ring, channel], key=bytes_of, reverse=True)
        else:
            rings.append([channel])
    return rings


def slot_bytes(fetches: Fetches) -> int:
    return sum(bytes_of(ring[0]) for ring in rings_of(fetches))


def room_for(fetches: Fetches, launch: host.LaunchOp) -> int:
    """The bytes that all other buffers leave for the rings of these fetches."""
    spare = SLOT_BARRIERS * (teams_of(launch) - 1)
    if "tcgen05" in architecture_of(launch).features:
        spare += TENSOR_MEMORY_BYTES
    elif CLAIMS in launch.attributes:
        spare += CLAIM_DEPTH * (async_copy.ANSWER.bytes + SLOT_BARRIERS)
    own = frozenset(buffer for op in fetches if (buffer := buffer_of(op.shared)))
    return (
        architecture_of(launch).shared_bytes
        - teams_of(launch) * place_buffers(launch, without=own).bytes
        - spare
    )
