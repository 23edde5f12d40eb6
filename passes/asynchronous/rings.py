"""What the rings of a kernel cost in shared memory. Whoever spends that memory asks here what is left."""

from ...dialects import host, mbarrier, tile
from ...dialects.levels import architecture_of
from ..analysis.flow import loop_depth
from ..analysis.memory import buffer_of, place_buffers
from ..marks import PAIRED, TEAMS
from ..rewriting import all_of

SLOT_BARRIERS = 2 * mbarrier.BARRIER_BYTES  # One says that the slot is full, the other that it is empty.
TENSOR_MEMORY_BYTES = 512  # For its address, and for the barriers that say when products have ended.
OVERLAP_DEPTH = 2  # The least depth at which a load runs under the work on the tile before it.


def teams_of(launch: host.LaunchOp) -> int:
    """How many copies of the computing role, with its buffers and registers, there will be."""
    return 2 if TEAMS in launch.attributes else 1


def staged_fetches(launch: host.LaunchOp) -> list[tile.FetchOp]:
    """The fetches into the compiler's own buffers."""
    return [op for op in all_of(tile.FetchOp, launch) if (buffer := buffer_of(op.shared)) and buffer.managed]


def innermost(fetches: list[tile.FetchOp], launch: host.LaunchOp) -> list[tile.FetchOp]:
    """The fetches in the deepest loops, whose rings matter most."""
    deepest = max((loop_depth(op, launch) for op in fetches), default=0)
    return [op for op in fetches if loop_depth(op, launch) == deepest]


def slot_bytes(fetches: list[tile.FetchOp]) -> int:
    return sum(
        tile.SharedType.of(op.shared).bytes // (1 + (PAIRED in op.attributes)) + SLOT_BARRIERS
        for op in fetches
    )


def room_for(fetches: list[tile.FetchOp], launch: host.LaunchOp) -> int:
    """The bytes that all other buffers leave for the rings of these fetches."""
    spare = SLOT_BARRIERS * (teams_of(launch) - 1)
    spare += TENSOR_MEMORY_BYTES * ("tcgen05" in architecture_of(launch).features)
    own = frozenset(buffer for op in fetches if (buffer := buffer_of(op.shared)))
    return (
        architecture_of(launch).shared_bytes
        - teams_of(launch) * place_buffers(launch, without=own).bytes
        - spare
    )
