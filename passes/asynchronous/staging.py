"""How an accumulator is cut into chunks on its way out, and how much shared memory those get.

The tensor cores wait while a tile goes through the staging slots, so these get what the rings cannot use.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from ...dialects import host, tile
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...hardware import mma_sync, wgmma
from ...hardware.architectures import WARPGROUP
from ...hardware.shared_layout import SWIZZLE_ROWS, widest_panels
from ...hardware.stacking import box_of
from ..analysis.facts import facts
from ..analysis.flow import is_tile
from ..analysis.products import split_of, tensor_products
from ..rewriting import cone
from .chunks import stored_tile
from .rings import OVERLAP_DEPTH, innermost, room_for, slot_bytes, staged_fetches, teams_of

BAND = wgmma.ROWS // WARPGROUP  # The neighbouring rows of an accumulator that one warp holds.
SLOTS = 2  # One chunk is written while TMA reads the one before.
AMPLE = 4  # A ring of this depth is worth more than a second slot.


def split_by_rows(store: tile.StoreOp, order: Sequence[int] = (0, 1)) -> wgmma.Split | None:
    """How warps share the stored tile, if in this order of axes they hold an accumulator's whole rows."""
    shape = tile.shape_of(stored_tile(store).type)
    if len(shape) != 2:
        return None
    (rows, columns), layout = (shape[axis] for axis in order), tile.layout_of(stored_tile(store))
    split = split_of(architecture_of(store), rows, columns, layout.warps)
    return split if split and split.column_groups == 1 and split.layout.transposed(order) == layout else None


def is_turned(store: tile.StoreOp) -> bool:
    """Whether the stored tile is a large `wgmma` accumulator transposed, and goes out along its rows."""
    shape = tile.shape_of(store.value.type)
    if "wgmma" not in architecture_of(store).features or len(shape) != 2 or shape[0] < wgmma.ROWS:
        return False
    along_rows = facts(store.view, likely=True).unit == store.axes.data[1]
    return along_rows and split_by_rows(store, (1, 0)) is not None


def lies_in_chunks(store: tile.StoreOp) -> bool:
    """Whether the stored tile is an accumulator of which every warp holds a like part of each chunk."""
    if not architecture_of(store).multiplies_by_warp:
        return split_by_rows(store) is not None or is_turned(store)
    type = tile.RegType.of(stored_tile(store)) if is_tile(store.value) else None
    if not (
        type and type.rank == 2 and type.layout and (split := mma_sync.split_with(type.layout, *type.shape))
    ):
        return False
    rows, size = BAND * type.layout.warps, tile.format_of(type).bytes
    panels = widest_panels((rows, type.shape[1]), size, 1)
    period = mma_sync.COLUMNS * split.column_groups * size
    return panels is not None and type.shape[0] % rows == 0 and panels.width % period == 0


class Cut(NamedTuple):
    """A stored tile in chunks. The last of a turned tile may have fewer rows."""

    type: tile.SharedType
    origins: list[tuple[int, ...]]
    stack: tuple[int, ...]
    """The extents, along the window's axes but the last, of a chunk's rows."""


def cut_of(store: tile.StoreOp, rows: int, whole_rows: bool) -> Cut | None:
    whole, size = tile.RegType.of(stored_tile(store)), tile.format_of(store.value.type).bytes
    stack = (rows,) if whole_rows else box_of(store.extents[:-1], rows)
    if stack is None or (panels := widest_panels((rows, whole.shape[1]), size, 1)) is None:
        return None
    shape = (rows, whole.shape[1] if whole_rows else panels.width // size)
    if facts(store.view, likely=True).unit == store.axes.data[0]:
        panels = widest_panels(shape, size, 0)
    origins = list(product(*(range(0, extent, step) for extent, step in zip(whole.shape, shape))))
    return Cut(tile.SharedType(shape, whole.element, panels), origins, tuple(stack))


def turned_cut(store: tile.StoreOp, room: int) -> Cut | None:
    """In chunks of as many whole rows as so many bytes hold; or few, if what they load takes registers."""
    rows, columns = tile.shape_of(store.value.type)
    epilogue = cone([store.value], lambda op: any(map(is_tile, op.results)) and not tensor_products(op))
    if any(isinstance(op, tile.LoadOp) for op in epilogue):
        rows = BAND
    most = room // (columns * tile.format_of(store.value.type).bytes) // SWIZZLE_ROWS * SWIZZLE_ROWS
    return cut_of(store, min(rows, most), whole_rows=True) if most else None


def slots_that_fit(launch: host.LaunchOp, size: int) -> int:
    """For each team, beside rings that are deep enough, or failing that beside the least that they need."""
    fetches, size = staged_fetches(launch), size * teams_of(launch)
    room, step = room_for(fetches, launch) - slot_bytes(fetches), slot_bytes(innermost(fetches, launch))
    ample, least = ((room - (number_or(launch.stages, x) - 1) * step) // size for x in (AMPLE, OVERLAP_DEPTH))
    return ample if ample > 0 else least


def spare_bytes(launch: host.LaunchOp, taken: int) -> int:
    """What each team can have beyond `taken` at no cost: too little for a stage, or for a second block."""
    fetches, teams = staged_fetches(launch), teams_of(launch)
    if "wgmma" not in architecture_of(launch).features:  # Pairs may yet halve their tiles.
        return 0
    if not fetches or innermost(fetches, launch) != fetches:
        return 0
    room, step = room_for(fetches, launch) - teams * taken, slot_bytes(fetches)
    spare = room - number_or(launch.stages, room // step) * step
    return max(spare, 0) // teams if 2 * spare < architecture_of(launch).shared_bytes else 0
