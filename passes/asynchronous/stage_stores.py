"""Store accumulators through shared memory, one chunk at a time.

Each thread holds pairs of an accumulator's elements that are scattered over many rows, so direct stores are
slow. Instead, each warp writes its 16 rows of a chunk of columns to a staging buffer. If the Tensor Memory
Accelerator (TMA) can do the store, each warp then issues its own, with no barrier among the warps. Otherwise
the role's threads copy the chunk out row by row. TMA stores are asynchronous, so they are used only if no
later access of the block needs to see them.

The elementwise ops before the store are repeated for each chunk, so that only one chunk of their results is
in registers at a time.

If the matmul was computed transposed, each warp holds columns. A chunk is then a group of whole rows. All the
warps write it together, and each stores one swizzle atom's width of it.
"""

from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations
from math import gcd

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile, warp
from ...dialects.builder import Builder, integer_of
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...dialects.location import where
from ...dialects.schedule import LaunchSchedule, add_remark
from ...hardware import tcgen05
from ..analysis.alignment import never_negative
from ..analysis.coordinates import Residue, residues
from ..analysis.flow import LOOPS, ancestors, in_different_arms, is_inside, is_own_loop, ops_of, tile_bytes
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import accessed_view, roots, same_window, suits_tma
from ..analysis.ordering import comes_before, commute, may_precede, ordering_ops
from ..rewriting import LaunchPass, all_of, backward_slice, erase, remove_dead_code
from ..stacked import shifted
from .boxes import Boxes
from .chunks import Chunks
from .staging import (
    SLOTS,
    WARP_ROWS,
    Chunking,
    chunking_of,
    is_transposed,
    lies_in_chunks,
    slots_that_fit,
    spare_bytes,
    split_by_rows,
    transposed_chunking,
)
from .store_role import holds_accumulator, send_to_store_role


def _are_alternatives(a: Operation, b: Operation, launch: host.LaunchOp) -> bool:
    """Whether a work tile runs at most one of two ops, because they are in opposite arms of a branch."""
    around = (op for op in ancestors(a, launch) if op.is_ancestor(b))
    repeated = any(map(is_own_loop, around))
    return in_different_arms(a, b, launch) and not repeated


def _never_overwrites_itself(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether each iteration of the kernel's own loops around a store writes a different window."""
    for loop in filter(is_own_loop, ancestors(store, launch)):
        if not isinstance(loop, scf.ForOp) or is_inside(store.view, loop):
            return False
        counter, step = loop.body.block.args[0], integer_of(loop.step) or 0
        windows = zip(store.axes.data, tile.shape_of(store.value.type))
        if not any(store.at[axis] is counter and step >= extent for axis, extent in windows):
            return False
    return True


def _has_time_to_complete(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether a loop of matmuls runs between a store's repeats. Waiting for the previous one is then free."""
    if any(op.combine for op in all_of(tile.StoreOp, launch)):  # A store role would not wait.
        return False
    loop = next(op for op in ancestors(store, launch) if isinstance(op, LOOPS))
    return any(isinstance(op, LOOPS) and tensor_core_matmuls(op) for op in ops_of(loop)[1:])


def _follows_a_release(op: Operation, store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether `op` runs only after a release that follows the store. A release waits for TMA stores."""
    releases = (x for x in ordering_ops(launch) if x.releases and x.parent is store.parent)
    between = any(comes_before(store, x) and comes_before(x, op) for x in releases)
    return between and not may_precede(op, store)


def _nothing_follows(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether no later access of this block needs to see the store before a release has waited for it."""
    others = [op for op in ops_of(launch) if (view := accessed_view(op)) and roots(view) & roots(store.view)]
    others = [op for op in others if not (_are_alternatives(op, store, launch) or commute(op, store))]
    if not others:  # Only combining stores access the array, and their order does not matter.
        return True
    if not _never_overwrites_itself(store, launch):
        return others == [store] and _has_time_to_complete(store, launch)
    others = [op for op in others if not _follows_a_release(op, store, launch)]
    feeding = backward_slice(
        [store.value], lambda op: bool(tile.function_of(op)) or isinstance(op, tile.LoadOp)
    )
    return all(op is store or (op in feeding and same_window(op, store)) for op in others)


def _can_use_tma(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether TMA can do this store."""
    if LaunchSchedule.ordered.is_set(launch):  # Each of its many stores would need a buffer of its own.
        return False
    suits = not architecture_of(store).multiplies_by_warp and suits_tma(store, len(store.extents) - 1)
    if store.combine:
        suits &= tile.dtype_of(store.value.type).name in async_copy.REDUCIBLE[store.combine.data]
    if not (suits and _nothing_follows(store, launch)):
        return False
    if not all(never_negative(x) or start == Residue() for x, start in zip(store.at, residues(store))):
        reason = "it may start before the array; give its coordinates as max(x, 0)"
        add_remark(launch, f"the store at {where(store)} does not use TMA: {reason}")
        return False
    return True


def _move_past_the_end(store: tile.StoreOp) -> None:
    """TMA stores take no negative coordinate, so put a tile that lies wholly before the array after it."""
    builder = Builder.before(store)
    for axis, x in enumerate(store.at):
        if not never_negative(x):
            beyond = builder.apply("select", builder.apply("lt", x, 0), builder.dim(store.view, axis), 0)
            store.operands[1 + axis] = builder.add(builder.apply("max", x, 0), beyond)


def _can_share_buffer(a: tile.StoreOp, b: tile.StoreOp, launch: host.LaunchOp) -> bool:
    """Whether at most one of two stores runs, and the same chunks of whole rows suit both."""
    rows = [(op.extents[1:], tile.dtype_of(op.value.type)) for op in (a, b)]
    return is_transposed(a) and is_transposed(b) and rows[0] == rows[1] and _are_alternatives(a, b, launch)


def _slot_for(builder: Builder, chunk: SSAValue, buffer: SSAValue, slot: int, chunking: Chunking) -> SSAValue:
    """One stage of the staging buffer, as a tile of the chunk's shape."""
    type = tile.SharedType(tile.shape_of(chunk.type), chunking.type.element, chunking.type.swizzle_atom)
    if not slot and type == buffer.type:
        return buffer
    return builder.value(tile.SlotOp(buffer, builder.constant(slot, i32), type))


def _copy_out(builder: Builder, store: tile.StoreOp, slot: SSAValue, number: int, chunking: Chunking) -> None:
    place = shifted(builder, store, chunking.origins[number])
    builder.insert(
        tile.CopyFromSharedOp(store.view, place, store.axes.data, slot, chunking.stack)
    ).combine = store.combine


class _Stager:
    """Rewrites the stores of one launch, and lets them share staging buffers where they can."""

    def __init__(self, launch: host.LaunchOp, stores: list[tile.StoreOp], by_tma: list[tile.StoreOp]) -> None:
        self.launch = launch
        self.buffers: list[tile.AllocOp] = []
        """The staging buffers from which TMA stores."""
        self.by_tma = by_tma
        self.offers: list[tuple[Chunking, tile.AllocOp]] = []
        """The chunks and the buffer of each earlier store by TMA that was not transposed."""
        self.one_buffer = stores == self.by_tma and all(
            _can_share_buffer(*x, launch) for x in combinations(stores, 2)
        )
        """Whether the first store's buffer will serve all the stores, and so may take all spare memory."""

    def stage(self, store: tile.StoreOp) -> bool:
        """Rewrite one store, and return whether it uses TMA."""
        launch, transposed, by_tma = self.launch, is_transposed(store), store in self.by_tma
        # Tensor memory assigns rows to warps out of order, so there one thread stores the chunk for all.
        per_warp = not transposed and not isinstance(split_by_rows(store), tcgen05.Tcgen05Split)
        rows = max(WARP_ROWS * launch.warps.data, 0 if per_warp else tcgen05.LANES)
        rows = gcd(store.extents[0], WARP_ROWS) if transposed else rows
        if (chunking := chunking_of(store, rows, transposed)) is None:
            return False
        if self.one_buffer and self.buffers:
            (buffer,) = self.buffers
            self._store_by_tma(
                store,
                transposed_chunking(store, tile.SharedType.of(buffer.result).bytes) or chunking,
                buffer,
                per_warp,
            )
        elif by_tma and not transposed and (buffer := self._shared_buffer(chunking)):
            self._store_by_tma(store, chunking, buffer, per_warp)
        elif not by_tma and (buffer := self._reusable_buffer(chunking)):
            self._copy_out_through(store, chunking, buffer)
        elif (slots := min(SLOTS, len(chunking.origins), slots_that_fit(launch, chunking.type.bytes))) < 1:
            reason = "no shared memory is left to stage it"
            add_remark(launch, f"an accumulator is stored straight from registers: {reason}")
            return False
        elif by_tma:
            chunking, buffer = self._allocate(store, chunking, slots)
            self.offers += [] if transposed else [(chunking, buffer)]
            self._store_by_tma(store, chunking, buffer, per_warp)
        else:
            self._copy_from_shared(store, chunking)
        erase(store)
        return by_tma

    def _shared_buffer(self, chunking: Chunking) -> tile.AllocOp | None:
        """Stores take turns at a buffer, as successive work tiles do. One for each would cost load stages."""
        return next((buffer for theirs, buffer in self.offers if theirs == chunking), None)

    def _reusable_buffer(self, chunking: Chunking) -> tile.AllocOp | None:
        """Find an earlier store's buffer through which threads can copy out these chunks."""
        deep = (x for x in self.buffers if number_or(x.slots, 1) >= SLOTS)
        return next((x for x in deep if chunking.type.fits_in(tile.SharedType.of(x.result))), None)

    def _allocate(self, store: tile.StoreOp, chunking: Chunking, slots: int) -> tuple[Chunking, tile.AllocOp]:
        room = slots * chunking.type.bytes
        room += spare_bytes(self.launch, room) if self.one_buffer else 0
        # Each chunk costs barriers among all the warps, so two large chunks are better than two stages.
        if is_transposed(store):
            halves = 2 * room >= tile_bytes(store.value)
            chunking = (
                transposed_chunking(store, room if halves else max(room // SLOTS, chunking.type.bytes))
                or chunking
            )
        slots = min(room // chunking.type.bytes, len(chunking.origins))
        buffer = tile.AllocOp("staging", chunking.type, slots)
        Builder.before(store).at_start(self.launch.body.block).value(buffer, "staging")
        self.buffers.append(buffer)
        return chunking, buffer

    def _chunks(self, store: tile.StoreOp, chunking: Chunking, by_tma: bool) -> Chunks:
        """Loads start early only with TMA, because a copy by threads needs the spare registers itself."""
        return Chunks(store, self.launch, chunking.origins, chunking.type.shape, eager=by_tma)

    def _copy_from_shared(self, store: tile.StoreOp, chunking: Chunking) -> None:
        builder, chunks = Builder.before(store), self._chunks(store, chunking, by_tma=False)
        buffer = builder.value(tile.AllocOp("staging", chunking.type, managed=True), "staging")
        corner = builder.indices([0, 0])
        for number in range(len(chunking.origins)):
            builder.insert(tile.WriteOp(chunks.chunk(builder, number), buffer, corner))
            _copy_out(builder, store, buffer, number, chunking)

    def _copy_out_through(self, store: tile.StoreOp, chunking: Chunking, buffer: tile.AllocOp) -> None:
        """Copy out with threads through another store's TMA buffer. A new buffer could cost a load stage."""
        builder, chunks = Builder.before(store), self._chunks(store, chunking, by_tma=False)
        builder.insert(async_copy.WaitOp("stores", 0))
        builder.insert(warp.SyncOp("role"))
        for number in range(len(chunking.origins)):
            chunk = chunks.chunk(builder, number)
            slot = _slot_for(builder, chunk, buffer.result, number % SLOTS, chunking)
            builder.insert(tile.WriteOp(chunk, slot, builder.indices([0, 0])))
            builder.insert(warp.SyncOp("role"))
            _copy_out(builder, store, slot, number, chunking)
        builder.insert(warp.SyncOp("role"))

    def _store_by_tma(
        self, store: tile.StoreOp, chunking: Chunking, buffer: tile.AllocOp, per_warp: bool
    ) -> None:
        repeats = not (store.combine or _never_overwrites_itself(store, self.launch))
        _move_past_the_end(store)
        builder, chunks = Builder.before(store), self._chunks(store, chunking, by_tma=True)
        if repeats:
            builder.insert(async_copy.WaitOp("stores", 0, complete=True))
            builder.insert(warp.SyncOp("role"))
        slots, scope = number_or(buffer.slots, 1), "warp" if per_warp else "role"
        assert chunking.type.swizzle_atom is not None
        boxes_of = cache(partial(Boxes, builder, store, self.launch, chunking.type.swizzle_atom))
        combine = store.combine and store.combine.data
        corner, stack = builder.indices([0, 0]), chunking.stack if per_warp else ()
        # If the previous tile's chunks did not go evenly round the stages, the first chunk waits for them
        # all.
        drains = is_transposed(store) or len(chunking.origins) % slots != 0
        for number, at in enumerate(chunking.origins):
            chunk = chunks.chunk(builder, number)
            rows, columns = tile.shape_of(chunk.type)
            boxes = boxes_of(WARP_ROWS if per_warp else rows)
            slot = _slot_for(builder, chunk, buffer.result, number % slots, chunking)
            if not (drains and 0 < number < slots):
                builder.insert(async_copy.WaitOp("stores", 0 if drains and number == 0 else slots - 1))
                builder.insert(warp.SyncOp(scope))
            builder.insert(tile.WriteOp(chunk, slot, corner))
            builder.insert(async_copy.FenceOp())
            builder.insert(warp.SyncOp(scope))
            # Each warp then issues one box, since one thread would be slow to issue them all.
            across = columns > boxes.width
            for left in range(0, columns, boxes.width * (self.launch.warps.data if across else 1)):
                origin = builder.indices([0, left]) if left else corner
                place = boxes.coordinates((at[0], at[1] + left))
                builder.insert(
                    async_copy.StoreOp(slot, origin, boxes.map, place, per_warp, stack, across, combine)
                )
            builder.insert(async_copy.CommitOp("stores"))


@dataclass(frozen=True)
class StageStores(LaunchPass):
    """Store accumulators through shared memory in chunks of columns, by TMA where possible.

    If a loop of matmuls has a combining store, the stores go through a channel to a role of their own.
    """

    name = "async-stage-stores"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if (
            not LaunchSchedule.managed.is_set(launch)
            or not tensor_core_matmuls(launch)
            or all_of(warp.RoleOp, launch)
        ):
            return
        stores = [op for op in all_of(tile.StoreOp, launch) if lies_in_chunks(op) or holds_accumulator(op)]
        by_tma = [op for op in stores if _can_use_tma(op, launch)]
        if send_to_store_role(launch, by_tma):
            stores = [op for op in stores if op not in by_tma]
        stores = list(filter(lies_in_chunks, stores))
        stager = _Stager(launch, stores, [op for op in stores if op in by_tma])
        if any([stager.stage(store) for store in stores]):
            Builder.before(launch).at_end(launch.body.block).insert(async_copy.WaitOp("stores", 0))
        remove_dead_code(launch)
