"""Store accumulators by way of shared memory, a chunk at a time.

A thread holds an accumulator in pairs scattered over many rows, which makes for slow stores. So each warp
writes its 16 rows of a chunk of columns to a buffer and, where TMA can, sends them off by itself, with no
barrier among warps; otherwise the role copies the chunk out row by row. The elementwise ops before the store
are repeated for each chunk, so that only one chunk of their results is ever in registers.
"""

from dataclasses import dataclass
from itertools import product

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile, warp
from ...dialects.builder import Builder, integer_of
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...hardware import wgmma
from ...hardware.architectures import WARPGROUP
from ...hardware.shared_layout import Panels, widest_panels
from ..analysis.facts import facts, never_negative
from ..analysis.flow import LOOPS, ancestors, is_tile, loop_depth
from ..analysis.memory import accessed_view, roots, suits_tma
from ..analysis.products import WORKING_REGISTERS, computing_registers, registers_of, tensor_products
from ..marks import INDEPENDENT, MANAGED, remark
from ..rewriting import LaunchPass, all_of, cone, erase, remove_dead_code, retype
from .boxes import Boxes
from .rings import OVERLAP_DEPTH, innermost, room_for, slot_bytes, staged_fetches

BAND = wgmma.ROWS // WARPGROUP  # The neighbouring rows of an accumulator that one warp holds.
SLOTS = 2  # One chunk is written while TMA reads the one before.
Point = tuple[int, ...]


def _lies_in_bands(value: SSAValue) -> bool:
    shape = tile.shape_of(value.type)
    if len(shape) != 2:
        return False
    layout = tile.layout_of(value)
    split = wgmma.split(*shape, layout.warps)
    return split is not None and split.column_groups == 1 and split.layout == layout


def _same_window(a: Operation, b: tile.StoreOp) -> bool:
    window = (b.view, tuple(b.at), b.axes, tile.shape_of(b.value.type))
    return (
        isinstance(a, tile.LoadOp) and (a.view, tuple(a.at), a.axes, tile.shape_of(a.result.type)) == window
    )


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
    feeding = cone([store.value], lambda op: bool(tile.function_of(op)) or isinstance(op, tile.LoadOp))
    return all(op is store or (op in feeding and _same_window(op, store)) for op in others)


class _Chunks:
    """Computes the parts of a stored tile, each from the same parts of what the tile is computed from."""

    def __init__(self, store: tile.StoreOp, launch: host.LaunchOp) -> None:
        def is_repeatable(op: Operation) -> bool:
            kind = tile.function_of(op) or isinstance(op, tile.BroadcastOp)
            return (
                bool(kind) and is_tile(op.results[0]) and loop_depth(op, launch) == loop_depth(store, launch)
            )

        self.repeated = set(cone([store.value], is_repeatable))
        loads = {x.owner for op in self.repeated for x in op.operands if isinstance(x.owner, tile.LoadOp)}
        # Loads are best left whole, with all their latencies overlapping, unless registers run out.
        warps = launch.warps.data
        needed = registers_of(store.value, warps) * 4 // tile.format_of(store.value.type).bytes
        needed += sum(registers_of(op.result, warps) for op in loads)
        if needed > computing_registers(architecture_of(launch), warps) - 2 * WORKING_REGISTERS:
            writers = [
                op
                for op in launch.walk()
                if op is not store and not isinstance(op, tile.LoadOp | tile.FetchOp)
            ]
            written = {root for op in writers if (view := accessed_view(op)) for root in roots(view)}
            safe = (op for op in loads if _same_window(op, store) or not roots(op.view) & roots(store.view))
            self.repeated |= {op for op in safe if is_tile(op.result) and not roots(op.view) & written}

    def part(
        self, builder: Builder, value: SSAValue, at: Point, shape: Point, made: dict[SSAValue, SSAValue]
    ) -> SSAValue:
        if not is_tile(value):
            return value
        if value not in made:
            whole = tile.RegType.of(value)
            at = tuple(x if extent > 1 else 0 for x, extent in zip(at, whole.shape))
            shape = tuple(map(min, shape, whole.shape))
            type = tile.RegType(shape, whole.element, tile.layout_of(value).resized(shape))
            op = value.owner
            if shape == whole.shape:
                return value
            if op not in self.repeated:
                new = tile.SliceOp(value, at, shape)
            elif isinstance(op, tile.LoadOp):
                new = tile.LoadOp(op.view, _shifted(builder, op, at), op.axes.data, shape, op.fill)
            else:
                assert isinstance(op, Operation)
                new = op.clone({x: self.part(builder, x, at, shape, made) for x in op.operands})
            made[value] = retype(builder.value(new), type)
        return made[value]


def _shifted(builder: Builder, op: tile.WindowOp, offsets: Point) -> list[SSAValue]:
    shifts = dict(zip(op.axes.data, offsets))
    return [builder.add(x, shifts.get(axis, 0)) for axis, x in enumerate(op.at)]


def _room(launch: host.LaunchOp) -> int:
    """The shared memory that is left when the rings have the least that they should."""
    fetches = staged_fetches(launch)
    deeper = number_or(launch.stages, OVERLAP_DEPTH) - 1
    return room_for(fetches, launch) - slot_bytes(fetches) - deeper * slot_bytes(innermost(fetches, launch))


def _stage(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Rewrite one store. True if it now goes by TMA."""
    whole, size = tile.RegType.of(store.value), tile.format_of(store.value.type).bytes
    rows = BAND * launch.warps.data
    if (along_rows := widest_panels((rows, whole.shape[1]), size, 1)) is None:
        return False
    shape = (rows, along_rows.width // size)
    transposed = facts(store.view, likely=True).unit == store.axes.data[0]
    panels: Panels | None = widest_panels(shape, size, 0) if transposed else along_rows
    type = tile.SharedType(shape, whole.element, panels)
    origins = list(product(*(range(0, extent, step) for extent, step in zip(whole.shape, shape))))
    by_tma = suits_tma(store, 1) and all(map(never_negative, store.at)) and _nothing_follows(store, launch)
    slots = min(SLOTS if by_tma else 1, len(origins), _room(launch) // type.bytes)
    if slots < 1:
        remark(
            launch, "an accumulator is stored straight from registers: no shared memory is left to stage it"
        )
        return False

    builder, chunks = Builder.before(store), _Chunks(store, launch)
    top = builder.at_start(launch.body.block) if by_tma else builder
    buffer = top.value(tile.AllocOp("staging", type, slots, managed=not by_tma), "staging")
    boxes = Boxes(store, along_rows, BAND) if by_tma else None
    corner = builder.indices([0, 0])
    for number, at in enumerate(origins):
        chunk = chunks.part(builder, store.value, at, shape, {})
        if boxes is None:
            builder.insert(tile.WriteOp(chunk, buffer, corner))
            builder.insert(tile.FlushOp(store.view, _shifted(builder, store, at), store.axes.data, buffer))
            continue
        slot = builder.value(tile.SlotOp(buffer, builder.constant(number % slots, i32)))
        same_as_last = (
            number == 0 and len(origins) % slots
        )  # The slot that the last chunk of a tile ended in.
        builder.insert(async_copy.WaitOp("stores", 0 if same_as_last else slots - 1))
        builder.insert(warp.SyncOp("warp"))
        builder.insert(tile.WriteOp(chunk, slot, corner))
        builder.insert(async_copy.FenceOp())
        builder.insert(warp.SyncOp("warp"))
        builder.insert(
            async_copy.StoreOp(slot, corner, boxes.map, boxes.coordinates(builder, at), banded=True)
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
        stores = [op for op in all_of(tile.StoreOp, launch) if _lies_in_bands(op.value)]
        if any([_stage(store, launch) for store in stores]):
            Builder.before(launch).at_end(launch.body.block).insert(async_copy.WaitOp("stores", 0))
        remove_dead_code(launch)
