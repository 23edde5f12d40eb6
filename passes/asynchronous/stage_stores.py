"""Store accumulators by way of shared memory, a chunk at a time.

A thread holds an accumulator in pairs scattered over many rows, which makes for slow stores. So each warp
writes its 16 rows of a chunk of columns to a buffer and, where TMA can, sends them off by itself, with no
barrier among warps; otherwise the role copies the chunk out row by row. The elementwise ops before the store
are repeated for each chunk, so that only one chunk of their results is ever in registers.

In a product that was computed transposed a warp holds columns. A chunk is then some whole rows, which all
the warps write together, and of which each sends off a panel.
"""

from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations
from math import gcd, prod

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile, warp
from ...dialects.builder import Builder, integer_of
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...hardware import tcgen05
from ..analysis.facts import never_negative
from ..analysis.flow import LOOPS, ancestors, in_different_arms, is_inside
from ..analysis.memory import accessed_view, roots, same_window, suits_tma
from ..analysis.products import tensor_products
from ..marks import INDEPENDENT, MANAGED, remark
from ..rewriting import LaunchPass, all_of, cone, erase, remove_dead_code
from .boxes import Boxes, shifted
from .chunks import Chunks
from .staging import (
    BAND,
    SLOTS,
    Cut,
    cut_of,
    is_turned,
    lies_in_chunks,
    slots_that_fit,
    spare_bytes,
    split_by_rows,
    turned_cut,
)


def _are_alternatives(a: Operation, b: Operation, launch: host.LaunchOp) -> bool:
    """Whether a point of the grid runs at most one of two ops: they lie in the two arms of one branch."""
    around = (op for op in ancestors(a, launch) if op.is_ancestor(b))
    repeated = any(isinstance(op, LOOPS) and INDEPENDENT not in op.attributes for op in around)
    return in_different_arms(a, b, launch) and not repeated


def _nothing_follows(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether no later access of this block needs to see the store. Nothing would order one after TMA."""
    for loop in ancestors(store, launch):
        if isinstance(loop, LOOPS) and INDEPENDENT not in loop.attributes:
            if not isinstance(loop, scf.ForOp) or is_inside(store.view, loop):
                return False
            counter, step = loop.body.block.args[0], integer_of(loop.step) or 0
            windows = zip(store.axes.data, tile.shape_of(store.value.type))
            if not any(store.at[axis] is counter and step >= extent for axis, extent in windows):
                return False
    others = [op for op in launch.walk() if (view := accessed_view(op)) and roots(view) & roots(store.view)]
    others = [op for op in others if not _are_alternatives(op, store, launch)]
    feeding = cone([store.value], lambda op: bool(tile.function_of(op)) or isinstance(op, tile.LoadOp))
    return all(op is store or (op in feeding and same_window(op, store)) for op in others)


def _can_send(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether TMA can do this store."""
    suits = not architecture_of(store).multiplies_by_warp and suits_tma(store, len(store.extents) - 1)
    return suits and all(map(never_negative, store.at)) and _nothing_follows(store, launch)


def _are_alike(a: tile.StoreOp, b: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether either of two stores runs, and chunks of whole rows suit both."""
    rows = [(op.extents[1:], tile.format_of(op.value.type)) for op in (a, b)]
    return is_turned(a) and is_turned(b) and rows[0] == rows[1] and _are_alternatives(a, b, launch)


def _slot_for(builder: Builder, chunk: SSAValue, buffer: SSAValue, slot: int, cut: Cut) -> SSAValue:
    """A slot as a tile of the chunk's shape."""
    type = tile.SharedType(tile.shape_of(chunk.type), cut.type.element, cut.type.panels)
    if not slot and type == buffer.type:
        return buffer
    return builder.value(tile.SlotOp(buffer, builder.constant(slot, i32), type))


def _copy_out(builder: Builder, store: tile.StoreOp, slot: SSAValue, number: int, cut: Cut) -> None:
    place = shifted(builder, store, cut.origins[number])
    builder.insert(tile.FlushOp(store.view, place, store.axes.data, slot, cut.stack))


class _Stager:
    """Rewrites the stores of one launch, which share buffers where they can."""

    def __init__(self, launch: host.LaunchOp, stores: list[tile.StoreOp]) -> None:
        self.launch = launch
        self.buffers: list[tile.AllocOp] = []
        """Those from which TMA stores."""
        self.by_tma = [store for store in stores if _can_send(store, launch)]
        self.one_buffer = stores == self.by_tma and all(
            _are_alike(*x, launch) for x in combinations(stores, 2)
        )
        """Whether the first store's buffer will serve them all, and so may take what memory is spare."""

    def stage(self, store: tile.StoreOp) -> bool:
        """Rewrite one store. True if it now goes by TMA."""
        launch, turned, by_tma = self.launch, is_turned(store), store in self.by_tma
        # Tensor memory deals its bands to warps out of order, so there one thread sends the chunk for all.
        banded = not turned and not isinstance(split_by_rows(store), tcgen05.Split)
        rows = max(BAND * launch.warps.data, 0 if banded else tcgen05.LANES)
        if (cut := cut_of(store, gcd(store.extents[0], BAND) if turned else rows, turned)) is None:
            return False
        if self.one_buffer and self.buffers:
            (buffer,) = self.buffers
            self._send(
                store, turned_cut(store, tile.SharedType.of(buffer.result).bytes) or cut, buffer, banded
            )
        elif not by_tma and (buffer := self._lender(cut)):
            self._flush_through(store, cut, buffer)
        elif (slots := min(SLOTS, len(cut.origins), slots_that_fit(launch, cut.type.bytes))) < 1:
            reason = "no shared memory is left to stage it"
            remark(launch, f"an accumulator is stored straight from registers: {reason}")
            return False
        elif by_tma:
            self._send(store, *self._allocate(store, cut, slots), banded)
        else:
            self._flush(store, cut)
        erase(store)
        return by_tma

    def _lender(self, cut: Cut) -> tile.AllocOp | None:
        """An earlier store's buffer through which threads can copy these chunks out."""
        deep = (x for x in self.buffers if number_or(x.slots, 1) >= SLOTS)
        return next((x for x in deep if cut.type.fits_in(tile.SharedType.of(x.result))), None)

    def _allocate(self, store: tile.StoreOp, cut: Cut, slots: int) -> tuple[Cut, tile.AllocOp]:
        room = slots * cut.type.bytes
        room += spare_bytes(self.launch, room) if self.one_buffer else 0
        if is_turned(store):  # Each chunk costs barriers among all warps: halves are better than two slots.
            halves = 2 * room >= prod(store.extents) * tile.format_of(cut.type).bytes
            cut = turned_cut(store, room if halves else max(room // SLOTS, cut.type.bytes)) or cut
        slots = min(room // cut.type.bytes, len(cut.origins))
        buffer = tile.AllocOp("staging", cut.type, slots)
        Builder.before(store).at_start(self.launch.body.block).value(buffer, "staging")
        self.buffers.append(buffer)
        return cut, buffer

    def _chunks(self, store: tile.StoreOp, cut: Cut, by_tma: bool) -> Chunks:
        """A copy by threads needs the spare registers itself, so only with TMA do loads start early."""
        return Chunks(store, self.launch, cut.origins, cut.type.shape, eager=by_tma)

    def _flush(self, store: tile.StoreOp, cut: Cut) -> None:
        builder, chunks = Builder.before(store), self._chunks(store, cut, by_tma=False)
        buffer = builder.value(tile.AllocOp("staging", cut.type, managed=True), "staging")
        corner = builder.indices([0, 0])
        for number in range(len(cut.origins)):
            builder.insert(tile.WriteOp(chunks.chunk(builder, number), buffer, corner))
            _copy_out(builder, store, buffer, number, cut)

    def _flush_through(self, store: tile.StoreOp, cut: Cut, buffer: tile.AllocOp) -> None:
        """Copy out by threads through the buffer of another store's TMA, which could else cost a stage."""
        builder, chunks = Builder.before(store), self._chunks(store, cut, by_tma=False)
        builder.insert(async_copy.WaitOp("stores", 0))
        builder.insert(warp.SyncOp("role"))
        for number in range(len(cut.origins)):
            chunk = chunks.chunk(builder, number)
            slot = _slot_for(builder, chunk, buffer.result, number % SLOTS, cut)
            builder.insert(tile.WriteOp(chunk, slot, builder.indices([0, 0])))
            builder.insert(warp.SyncOp("role"))
            _copy_out(builder, store, slot, number, cut)
        builder.insert(warp.SyncOp("role"))

    def _send(self, store: tile.StoreOp, cut: Cut, buffer: tile.AllocOp, banded: bool) -> None:
        builder, chunks = Builder.before(store), self._chunks(store, cut, by_tma=True)
        slots, scope = number_or(buffer.slots, 1), "warp" if banded else "role"
        assert cut.type.panels is not None
        boxes_of = cache(partial(Boxes, builder, store, self.launch, cut.type.panels))
        corner, stack = builder.indices([0, 0]), cut.stack if banded else ()
        # Unless the last tile's chunks went evenly round the slots, the first here waits for all of them.
        drains = is_turned(store) or len(cut.origins) % slots != 0
        for number, at in enumerate(cut.origins):
            chunk = chunks.chunk(builder, number)
            rows, columns = tile.shape_of(chunk.type)
            boxes = boxes_of(BAND if banded else rows)
            slot = _slot_for(builder, chunk, buffer.result, number % slots, cut)
            if not (drains and 0 < number < slots):
                builder.insert(async_copy.WaitOp("stores", 0 if drains and number == 0 else slots - 1))
                builder.insert(warp.SyncOp(scope))
            builder.insert(tile.WriteOp(chunk, slot, corner))
            builder.insert(async_copy.FenceOp())
            builder.insert(warp.SyncOp(scope))
            across = columns > boxes.width  # One thread would take long to start them all.
            for left in range(0, columns, boxes.width * (self.launch.warps.data if across else 1)):
                origin = builder.indices([0, left]) if left else corner
                place = boxes.coordinates((at[0], at[1] + left))
                builder.insert(async_copy.StoreOp(slot, origin, boxes.map, place, banded, stack, across))
            builder.insert(async_copy.CommitOp("stores"))


@dataclass(frozen=True)
class StageStores(LaunchPass):
    """Store accumulators in chunks of columns through shared memory, by TMA where it applies."""

    name = "async-stage-stores"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if MANAGED not in launch.attributes or not tensor_products(launch) or all_of(warp.RoleOp, launch):
            return
        stores = [op for op in all_of(tile.StoreOp, launch) if lies_in_chunks(op)]
        stager = _Stager(launch, stores)
        if any([stager.stage(store) for store in stores]):
            Builder.before(launch).at_end(launch.body.block).insert(async_copy.WaitOp("stores", 0))
        remove_dead_code(launch)
