"""Store accumulators by way of shared memory, a chunk at a time.

A thread holds an accumulator in pairs scattered over many rows, which makes for slow stores. So each warp
writes its 16 rows of a chunk of columns to a buffer and, where TMA can, sends them off by itself, with no
barrier among warps; otherwise the role copies the chunk out row by row. The elementwise ops before the store
are repeated for each chunk, so that only one chunk of their results is ever in registers.

In a product that was computed transposed a warp holds columns. A chunk is then a few whole rows, which all
the warps write together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile, warp
from ...dialects.builder import Builder, integer_of
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...hardware import mma_sync, tcgen05, wgmma
from ...hardware.architectures import WARPGROUP
from ...hardware.shared_layout import Panels, widest_panels
from ...hardware.stacking import box_of
from ..analysis.facts import facts, never_negative
from ..analysis.flow import LOOPS, ancestors, in_different_arms, is_tile
from ..analysis.memory import accessed_view, roots, same_window, suits_tma
from ..analysis.products import split_of, tensor_products
from ..marks import INDEPENDENT, MANAGED, remark
from ..rewriting import LaunchPass, all_of, cone, erase, remove_dead_code
from .boxes import Boxes, shifted
from .chunks import Chunks, stored_tile
from .rings import OVERLAP_DEPTH, innermost, room_for, slot_bytes, staged_fetches, teams_of

BAND = wgmma.ROWS // WARPGROUP  # The neighbouring rows of an accumulator that one warp holds.
SLOTS = 2  # One chunk is written while TMA reads the one before.
AMPLE = 4  # A ring of this depth is worth more than a second slot.


def _split_by_rows(store: tile.StoreOp, order: Sequence[int] = (0, 1)) -> wgmma.Split | None:
    """How warps share the stored tile, if in this order of axes they hold an accumulator's whole rows."""
    shape = tile.shape_of(stored_tile(store).type)
    if len(shape) != 2:
        return None
    (rows, columns), layout = (shape[axis] for axis in order), tile.layout_of(stored_tile(store))
    split = split_of(architecture_of(store), rows, columns, layout.warps)
    return split if split and split.column_groups == 1 and split.layout.transposed(order) == layout else None


def _is_turned(store: tile.StoreOp) -> bool:
    """Whether the stored tile is a large `wgmma` accumulator transposed, and goes out along its rows."""
    shape = tile.shape_of(store.value.type)
    if "wgmma" not in architecture_of(store).features or len(shape) != 2 or shape[0] < wgmma.ROWS:
        return False
    along_rows = facts(store.view, likely=True).unit == store.axes.data[1]
    return along_rows and _split_by_rows(store, (1, 0)) is not None


def _lies_in_chunks(store: tile.StoreOp) -> bool:
    """Whether the stored tile is an accumulator of which every warp holds a like part of each chunk."""
    if not architecture_of(store).multiplies_by_warp:
        return _split_by_rows(store) is not None or _is_turned(store)
    type = tile.RegType.of(stored_tile(store)) if is_tile(store.value) else None
    if not (
        type and type.rank == 2 and type.layout and (split := mma_sync.split_with(type.layout, *type.shape))
    ):
        return False
    rows, size = BAND * type.layout.warps, tile.format_of(type).bytes
    panels = widest_panels((rows, type.shape[1]), size, 1)
    period = mma_sync.COLUMNS * split.column_groups * size
    return panels is not None and type.shape[0] % rows == 0 and panels.width % period == 0


def _are_alternatives(a: Operation, b: Operation, launch: host.LaunchOp) -> bool:
    """Whether a point of the grid runs at most one of two ops: they lie in the two arms of one branch."""
    around = (op for op in ancestors(a, launch) if op.is_ancestor(b))
    repeated = any(isinstance(op, LOOPS) and INDEPENDENT not in op.attributes for op in around)
    return in_different_arms(a, b, launch) and not repeated


def _nothing_follows(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether no later access of this block needs to see the store. Nothing would order one after TMA."""
    for loop in ancestors(store, launch):
        if isinstance(loop, LOOPS) and INDEPENDENT not in loop.attributes:
            if not isinstance(loop, scf.ForOp):
                return False
            counter, step = loop.body.block.args[0], integer_of(loop.step) or 0
            windows = zip(store.axes.data, tile.shape_of(store.value.type))
            if not any(store.at[axis] is counter and step >= extent for axis, extent in windows):
                return False
    others = [op for op in launch.walk() if (view := accessed_view(op)) and roots(view) & roots(store.view)]
    others = [op for op in others if not _are_alternatives(op, store, launch)]
    feeding = cone([store.value], lambda op: bool(tile.function_of(op)) or isinstance(op, tile.LoadOp))
    return all(op is store or (op in feeding and same_window(op, store)) for op in others)


def _slots_that_fit(launch: host.LaunchOp, size: int) -> int:
    """Beside rings that are deep enough, or failing that beside the least that they should have."""
    fetches = staged_fetches(launch)
    room, step = room_for(fetches, launch) - slot_bytes(fetches), slot_bytes(innermost(fetches, launch))
    ample, least = ((room - (number_or(launch.stages, x) - 1) * step) // size for x in (AMPLE, OVERLAP_DEPTH))
    return ample if ample > 0 else least


def _flush_through(
    buffer: SSAValue, type: tile.SharedType, store: tile.StoreOp, chunks: Chunks, stack: Sequence[int]
) -> None:
    """Copy out by threads through the buffer of another store's TMA, which could otherwise cost a stage."""
    builder = Builder.before(store)
    builder.insert(async_copy.WaitOp("stores", 0))
    builder.insert(warp.SyncOp("role"))
    for number, at in enumerate(chunks.origins):
        slot = builder.value(tile.SlotOp(buffer, builder.constant(number % SLOTS, i32), type))
        builder.insert(tile.WriteOp(chunks.chunk(builder, number), slot, builder.indices([0, 0])))
        builder.insert(warp.SyncOp("role"))
        builder.insert(tile.FlushOp(store.view, shifted(builder, store, at), store.axes.data, slot, stack))
    builder.insert(warp.SyncOp("role"))
    erase(store)


def _stage(store: tile.StoreOp, launch: host.LaunchOp, buffers: dict[tile.SharedType, SSAValue]) -> bool:
    """Rewrite one store. True if it now goes by TMA; `buffers` collects those of such stores, by type."""
    whole, size = tile.RegType.of(stored_tile(store)), tile.format_of(store.value.type).bytes
    turned = _is_turned(store)
    # Tensor memory deals its bands to warps out of order, so there one thread sends the chunk for all.
    banded = not turned and not isinstance(_split_by_rows(store), tcgen05.Split)
    rows = (
        gcd(whole.shape[0], BAND) if turned else max(BAND * launch.warps.data, 0 if banded else tcgen05.LANES)
    )
    scope = "warp" if banded else "role"
    stack, along_rows = box_of(store.extents[:-1], rows), widest_panels((rows, whole.shape[1]), size, 1)
    if stack is None or along_rows is None:
        return False
    shape = (rows, whole.shape[1] if turned else along_rows.width // size)
    transposed = facts(store.view, likely=True).unit == store.axes.data[0]
    panels: Panels | None = widest_panels(shape, size, 0) if transposed else along_rows
    type = tile.SharedType(shape, whole.element, panels)
    origins = list(product(*(range(0, extent, step) for extent, step in zip(whole.shape, shape))))
    by_tma = not architecture_of(store).multiplies_by_warp and suits_tma(store, len(stack))
    by_tma = by_tma and all(map(never_negative, store.at)) and _nothing_follows(store, launch)
    if not by_tma and (other := next((x for own, x in buffers.items() if type.fits_in(own)), None)):
        _flush_through(other, type, store, Chunks(store, launch, origins, shape, eager=False), stack)
        return False
    slots = min(SLOTS if by_tma else 1, len(origins), _slots_that_fit(launch, type.bytes * teams_of(launch)))
    if slots < 1:
        remark(
            launch, "an accumulator is stored straight from registers: no shared memory is left to stage it"
        )
        return False

    # A copy by threads needs the spare registers itself, so only with TMA do loads start early.
    builder, chunks = Builder.before(store), Chunks(store, launch, origins, shape, eager=by_tma)
    top = builder.at_start(launch.body.block) if by_tma else builder
    buffer = top.value(tile.AllocOp("staging", type, slots, managed=not by_tma), "staging")
    if slots == SLOTS:
        buffers[type] = buffer
    boxes = Boxes(store, launch, along_rows, BAND if banded else rows) if by_tma else None
    corner = builder.indices([0, 0])
    starts = {left: builder.indices([0, left]) for left in range(0, shape[1], along_rows.width // size)}
    for number, at in enumerate(origins):
        chunk = chunks.chunk(builder, number)
        if boxes is None:
            builder.insert(tile.WriteOp(chunk, buffer, corner))
            builder.insert(
                tile.FlushOp(store.view, shifted(builder, store, at), store.axes.data, buffer, stack)
            )
            continue
        slot = builder.value(tile.SlotOp(buffer, builder.constant(number % slots, i32)))
        same_as_last = (
            number == 0 and len(origins) % slots
        )  # The slot that the last chunk of a tile ended in.
        builder.insert(async_copy.WaitOp("stores", 0 if same_as_last else slots - 1))
        builder.insert(warp.SyncOp(scope))
        builder.insert(tile.WriteOp(chunk, slot, corner))
        builder.insert(async_copy.FenceOp())
        builder.insert(warp.SyncOp(scope))
        for left, origin in starts.items():
            place = boxes.coordinates(builder, (at[0], at[1] + left))
            builder.insert(
                async_copy.StoreOp(slot, origin, boxes.map, place, banded, stack if banded else ())
            )
        builder.insert(async_copy.CommitOp("stores"))
    erase(store)
    return by_tma


@dataclass(frozen=True)
class StageStores(LaunchPass):
    """Store accumulators in chunks of columns through shared memory, by TMA where it applies."""

    name = "async-stage-stores"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if MANAGED not in launch.attributes or not tensor_products(launch) or all_of(warp.RoleOp, launch):
            return
        stores = [op for op in all_of(tile.StoreOp, launch) if _lies_in_chunks(op)]
        buffers: dict[tile.SharedType, SSAValue] = {}
        if any([_stage(store, launch, buffers) for store in stores]):
            Builder.before(launch).at_end(launch.body.block).insert(async_copy.WaitOp("stores", 0))
        remove_dead_code(launch)
