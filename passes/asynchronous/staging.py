"""How an accumulator is divided into chunks for storing, and how much shared memory the chunks get.

The tensor cores are idle while a tile passes through the staging buffer, so that buffer gets all the memory
that the ring buffers cannot use.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from ...dialects import host, tile
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...hardware import mma_sync, wgmma
from ...hardware.architectures import WARPGROUP
from ...hardware.shared_layout import SWIZZLE_ROWS, widest_swizzle_atom
from ...hardware.stacking import box_of
from ..analysis.alignment import alignment_of
from ..analysis.flow import is_tile
from ..analysis.matmuls import split_of, tensor_core_matmuls
from ..rewriting import backward_slice
from ..stacked import stored_tile
from .rings import MIN_OVERLAP_STAGES, consumer_groups_of, innermost, room_for, slot_bytes, staged_copies

WARP_ROWS = wgmma.ROWS // WARPGROUP  # The consecutive rows of an accumulator that one warp holds.
SLOTS = 2  # One chunk is written while TMA reads the previous one.
AMPLE_STAGES = 4  # This many stages for the loads are worth more than a second stage for the stores.


def split_by_rows(store: tile.StoreOp, order: Sequence[int] = (0, 1)) -> wgmma.WgmmaSplit | None:
    """How warps share the stored tile, if they hold whole rows of an accumulator with this order of axes."""
    shape = tile.shape_of(stored_tile(store).type)
    if len(shape) != 2:
        return None
    (rows, columns), layout = (shape[axis] for axis in order), tile.layout_of(stored_tile(store))
    split = split_of(architecture_of(store), rows, columns, layout.warps)
    return split if split and split.column_groups == 1 and split.layout.transposed(order) == layout else None


def is_transposed(store: tile.StoreOp) -> bool:
    """Whether the stored tile is a large `wgmma` accumulator transposed, and is stored along its rows."""
    shape = tile.shape_of(store.value.type)
    if "wgmma" not in architecture_of(store).features or len(shape) != 2 or shape[0] < wgmma.ROWS:
        return False
    along_rows = alignment_of(store.view, likely=True).unit == store.axes.data[1]
    return along_rows and split_by_rows(store, (1, 0)) is not None


def lies_in_chunks(store: tile.StoreOp) -> bool:
    """Whether the stored tile is an accumulator of which every warp holds an equal part of each chunk."""
    if not architecture_of(store).multiplies_by_warp:
        return split_by_rows(store) is not None or is_transposed(store)
    type = tile.RegType.of(stored_tile(store)) if is_tile(store.value) else None
    if not (
        type and type.rank == 2 and type.layout and (split := mma_sync.split_with(type.layout, *type.shape))
    ):
        return False
    rows, size = WARP_ROWS * type.layout.warps, tile.dtype_of(type).bytes
    swizzle_atom = widest_swizzle_atom((rows, type.shape[1]), size, 1)
    period = mma_sync.COLUMNS * split.column_groups * size
    return swizzle_atom is not None and type.shape[0] % rows == 0 and swizzle_atom.width % period == 0


class Chunking(NamedTuple):
    """The division of a stored tile into chunks. The last chunk of a transposed tile may have fewer rows."""

    type: tile.SharedType
    origins: list[tuple[int, ...]]
    stack: tuple[int, ...]
    """The extents that a chunk's rows cover along all the window's axes but the last."""


def chunking_of(store: tile.StoreOp, rows: int, whole_rows: bool) -> Chunking | None:
    whole, size = tile.RegType.of(stored_tile(store)), tile.dtype_of(store.value.type).bytes
    stack = (rows,) if whole_rows else box_of(store.extents[:-1], rows)
    if stack is None or (swizzle_atom := widest_swizzle_atom((rows, whole.shape[1]), size, 1)) is None:
        return None
    shape = (rows, whole.shape[1] if whole_rows else swizzle_atom.width // size)
    if alignment_of(store.view, likely=True).unit == store.axes.data[-2]:
        swizzle_atom = widest_swizzle_atom(shape, size, 0)
    origins = list(product(*(range(0, extent, step) for extent, step in zip(whole.shape, shape))))
    return Chunking(tile.SharedType(shape, whole.element, swizzle_atom), origins, tuple(stack))


def transposed_chunking(store: tile.StoreOp, room: int) -> Chunking | None:
    """Make chunks of as many whole rows as fit in `room` bytes, or of few if their loads need registers."""
    rows, columns = tile.shape_of(store.value.type)
    epilogue = backward_slice(
        [store.value], lambda op: any(map(is_tile, op.results)) and not tensor_core_matmuls(op)
    )
    if any(isinstance(op, tile.LoadOp) for op in epilogue):
        rows = WARP_ROWS
    most = room // (columns * tile.dtype_of(store.value.type).bytes) // SWIZZLE_ROWS * SWIZZLE_ROWS
    return chunking_of(store, min(rows, most), whole_rows=True) if most else None


def slots_that_fit(launch: host.LaunchOp, size: int) -> int:
    """How many staging slots of `size` bytes fit for each consumer role.

    The ring buffers first get `AMPLE_STAGES` stages. If no slot fits then, they get only the least they need.
    """
    copies, size = staged_copies(launch), size * consumer_groups_of(launch)
    room, step = room_for(copies, launch) - slot_bytes(copies), slot_bytes(innermost(copies, launch))
    ample, least = (
        (room - (number_or(launch.stages, x) - 1) * step) // size for x in (AMPLE_STAGES, MIN_OVERLAP_STAGES)
    )
    return ample if ample > 0 else least


def spare_bytes(launch: host.LaunchOp, taken: int) -> int:
    """The bytes beyond `taken` that each consumer role can have without costing a stage or a second block."""
    copies, consumer_groups = staged_copies(launch), consumer_groups_of(launch)
    # With tensor memory, pairing may still halve the tiles.
    if "wgmma" not in architecture_of(launch).features:
        return 0
    if not copies or innermost(copies, launch) != copies:
        return 0
    room, step = room_for(copies, launch) - consumer_groups * taken, slot_bytes(copies)
    spare = room - number_or(launch.stages, room // step) * step
    return max(spare, 0) // consumer_groups if 2 * spare < architecture_of(launch).shared_bytes else 0
