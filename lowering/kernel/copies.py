"""Rules for copies between global and shared memory: by TMA, by `cp.async`, and by plain loads and stores.

TMA is the Tensor Memory Accelerator, whose copies one thread issues.

A copy by the role's threads is a loop over pieces of the tile, in which consecutive lanes take consecutive
pieces. The loop is not unrolled, so its code stays small whatever the tile's size.
"""

from collections.abc import Callable
from math import gcd, prod
from typing import NamedTuple

from ...dialects import async_copy, tile, warp
from ...dialects.levels import checks_indices
from ...dialects.location import refuse
from ...hardware.architectures import LANES, MAX_BLOCKS, VECTOR_BYTES
from ...hardware.stacking import place_of
from ...passes.analysis.alignment import access_bytes
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.elements import as_int, pack, unpack
from ..numbers.integers import Int
from .access import Address, global_address, load_words, shared_address, store_words, within
from .atomics import combine
from .barriers import barrier_address
from .clusters import cluster_mask, half_mask, leader_of
from .shared import SharedTileAccess, element_offset
from .values import LoweredView
from .walk import KernelWalk, Rules
from .windows import GlobalWindow

_BATCH = 8  # How many pieces a thread copies in one iteration.
# Each iteration of plain loads waits for a whole memory latency, so it loads up to this many registers
# instead. It uses at most this fraction of the role's budget, because addresses and masks need the rest.
_REGISTERS_IN_FLIGHT, _SHARE_IN_FLIGHT = 16, 1 / 4


class _Piece(NamedTuple):
    in_view: Address
    inside: Word
    """Whether it lies inside the view."""
    in_tile: Address
    exists: Word
    """False in the threads that have no piece in the last iteration."""


def _indexed_pieces(walk: KernelWalk, op: tile.CopyOp) -> list[_Piece]:
    """The vectors whose indices this thread holds. Any that is out of bounds, and not masked, is reported."""
    emit, type, view = walk.emit, tile.SharedType.of(op.shared), walk.view(op.view)
    holding, dtype = walk.holding(next(x for x in op.at if tile.shape_of(x.type))), tile.dtype_of(type)
    runs, pieces, failed = holding.vectors(type.minor, VECTOR_BYTES // dtype.bytes), list[_Piece](), 0
    if len(runs[0]) * dtype.bytes < VECTOR_BYTES:
        raise refuse(op, f"{op.name} needs a layout that gives each thread the indices of whole vectors")
    table = [[as_int(walk.tile(x).at(first)) for x in op.at] for first, *_ in runs]
    # The axes on which the vectors differ least come first, so that they share the most arithmetic.
    order = sorted(range(len(op.at)), key=lambda axis: len({row[axis].register for row in table}))
    view = LoweredView(
        view.address, *(tuple(sizes[axis] for axis in order) for sizes in (view.extents, view.strides))
    )
    for (first, *_), indices in zip(runs, table):
        ordered = [indices[axis] for axis in order]
        point = [start.shifted(x) for start, x in zip(holding.origin, holding.points[first])]
        wanted, exists = indices[0].compare("ge", 0), emit.both(holding.owned(), holding.real(first))
        inside = within(emit, view, ordered) if checks_indices(op) else wanted
        if checks_indices(op):
            failed = emit.either(failed, emit.both(exists, wanted, emit.negate(inside)))
        in_tile = shared_address(walk.tile_address(op.shared) + element_offset(type, point))
        used = [x.knowing(0) if x.most > 0 else x for x in ordered]  # No other address is ever read.
        pieces.append(_Piece(global_address(emit, view, used, dtype), inside, in_tile, exists))
    walk.report(op, "an index of tile.gather is out of bounds", failed)
    return pieces


def _for_each_batch(
    walk: KernelWalk, op: tile.CopyOp, length: int, batch: int, body: Callable[[list[_Piece]], None]
) -> None:
    """Distribute pieces of `length` elements along the tile's minor axis, `batch` per thread at a time.

    The pieces form a table whose rows lie along the view's contiguous axis. The threads cover a rectangle of
    that table. Each iteration moves the rectangle by constants, so that a thread's pieces share address
    arithmetic.
    """
    if op.is_indexed:
        return body(_indexed_pieces(walk, op))
    emit, threads, type = walk.emit, walk.threads, tile.SharedType.of(op.shared)
    counts = [extent // length if axis == type.minor else extent for axis, extent in enumerate(type.shape)]
    unit = access_bytes(op)[0]
    inner, *outer = sorted(reversed(range(type.rank)), key=lambda axis: (axis != unit, axis != type.minor))
    columns, rows = counts[inner], prod(counts) // counts[inner]
    width = threads.count if rows == 1 else min(threads.count, LANES, 1 << (columns - 1).bit_length())
    height = threads.count // width
    column_iterations, across = _iterations_and_steps(columns, width, batch)
    row_iterations, down = _iterations_and_steps(rows, height, batch // across)

    def point_of(row: Int, column: Int) -> list[Int]:
        point = [column] * type.rank
        for axis in outer:
            row, point[axis] = (row, row) if axis == outer[-1] else divide(row, counts[axis])
        point[type.minor] *= length
        return point

    def pieces_down(top: Int, column: Int) -> list[_Piece]:
        own = [top + i * height for i in range(down)]
        points = [point_of(row, column) for row in own]
        if len(outer) == 1 and outer[0] != type.minor and not op.rows:
            places = GlobalWindow(walk, op, points[0]).walk_along(outer[0], height, down)
        else:
            in_view = ([*place_of(x[0], op.rows.data, divide), x[1]] if op.rows else x for x in points)
            places = [GlobalWindow(walk, op, point).locate([0] * len(point)) for point in in_view]
        return [
            _Piece(
                *place,
                shared_address(walk.tile_address(op.shared) + element_offset(type, point)),
                emit.both(row.compare("lt", rows), column.compare("lt", columns)),
            )
            for row, point, place in zip(own, points, places)
        ]

    def iteration(number: Int) -> None:
        (row, column), (row_iteration, column_iteration) = (
            divide(threads.thread, width),
            divide(number, column_iterations),
        )
        row, column = row + row_iteration * (down * height), column + column_iteration * (across * width)
        table = zip(*(pieces_down(row, column + j * width) for j in range(across)))
        body([piece for pieces in table for piece in pieces])

    if (iterations := row_iterations * column_iterations) == 1:
        iteration(walk.number(0))
    else:
        emit.loop(
            0,
            iterations,
            1,
            bits=32,
            body=lambda counter: iteration(Int.within(emit, counter, 0, iterations - 1)),
        )


def _iterations_and_steps(count: int, at_once: int, most: int) -> tuple[int, int]:
    """The iterations needed to cover `count`, and the steps of `at_once` in each, which is at most `most`."""
    steps = -(-count // at_once)
    iterations = -(-steps // most)
    return iterations, -(-steps // iterations)


def _vector_length(op: tile.CopyOp) -> int:
    """How many elements are contiguous and aligned, both in the view and in the tile."""
    type = tile.SharedType.of(op.shared)
    axis, size = (type.minor, VECTOR_BYTES) if op.is_indexed else access_bytes(op)
    return gcd(size // tile.dtype_of(type).bytes, type.shape[type.minor]) if axis == type.minor else 1


def lower_copy_to_shared(walk: KernelWalk, op: tile.CopyToSharedOp) -> None:
    emit, dtype, length = walk.emit, tile.dtype_of(op.view.type), _vector_length(op)
    size = length * dtype.bytes

    def copy(pieces: list[_Piece]) -> None:
        loaded = [load_words(emit, "global", x.in_view, emit.both(x.inside, x.exists), size) for x in pieces]
        for piece, words in zip(pieces, loaded):
            words = [emit("cvt.rna.tf32.f32", x) for x in words] if op.tf32 else words
            store_words(emit, "shared", piece.in_tile, piece.exists, size, words)

    registers = _REGISTERS_IN_FLIGHT
    if isinstance(role := warp.role_of(op), warp.RoleOp) and role.registers:
        registers = min(registers, int(role.registers.data * _SHARE_IN_FLIGHT))
    elif walk.target.multiplies_by_warp:  # The threads that copy also hold the accumulators.
        registers //= 2
    _for_each_batch(walk, op, length, registers // -(-size // 4), copy)


def lower_copy_from_shared(walk: KernelWalk, op: tile.CopyFromSharedOp) -> None:
    emit, dtype, length = walk.emit, tile.dtype_of(op.view.type), _vector_length(op)
    size = length * dtype.bytes

    def copy(pieces: list[_Piece]) -> None:
        guards = [emit.both(piece.inside, piece.exists) for piece in pieces]
        loaded = [load_words(emit, "shared", x.in_tile, guard, size) for x, guard in zip(pieces, guards)]
        for piece, guard, words in zip(pieces, guards, loaded):
            if op.combine:
                run = [unpack(emit, words, position, dtype) for position in range(length)]
                combine(emit, op.combine.data, piece.in_view, guard, run, dtype)
            else:
                store_words(emit, "global", piece.in_view, guard, size, words)

    _for_each_batch(walk, op, length, _BATCH, copy)


def lower_cp_async(walk: KernelWalk, op: async_copy.CpAsyncOp) -> None:
    emit, size = walk.emit, op.pieces.data
    # Only 16-byte copies can skip L1.
    opcode = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global"

    def copy(pieces: list[_Piece]) -> None:
        for source, inside, target, exists in pieces:
            emit.do(opcode, *target, *source, size, emit.select(inside, size, 0, 32), guard=exists)

    _for_each_batch(walk, op, size // tile.dtype_of(op.view.type).bytes, _BATCH, copy)


def _box(walk: KernelWalk, op: async_copy.BoxOp, rows: Int, columns: Int) -> tuple[Address, list[Word]]:
    """The shared address, tensor map and coordinates (innermost first) of the box at these offsets."""
    type = tile.SharedType.of(op.shared)
    origin = [walk.integer(x).knowing(0, extent - 1) for x, extent in zip(op.origin, type.shape)]
    at = [walk.integer(x) for x in op.at[: async_copy.MapType.of(op.map).rank]]
    origin[type.minor] += columns
    at[-1] += columns
    if rows.constant != 0:
        assert isinstance(op, async_copy.StoreOp)
        origin[1 - type.minor] += rows
        for axis, offset in enumerate(reversed(place_of(rows, op.warp_extents, divide))):
            at[-2 - axis] += offset
    address = shared_address(walk.tile_address(op.shared) + element_offset(type, origin, swizzled=False))
    return address, [walk.place(op.map).word(64), *(x.word(32) for x in reversed(at))]


def lower_tma_load(walk: KernelWalk, op: async_copy.LoadOp) -> None:
    target, box = _box(walk, op, walk.number(0), walk.number(0))
    rank, mode = async_copy.MapType.of(op.map).rank, ".im2col" * op.has_offsets
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    leader = leader_of(walk, op) if op.pair else None
    operands = [*target, *box, *shared_address(barrier_address(walk, op.barriers, op.slot, leader))]
    operands += (walk.integer(x).half() for x in reversed(op.at[rank:]))
    if op.multicast:
        opcode += ".multicast::cluster"
        operands.append((half_mask if op.pair else cluster_mask)(walk, op))
    if op.pair:
        opcode += ".cta_group::2"
    if op.once:
        opcode += ".L2::cache_hint"
        operands += walk.emit.many("createpolicy.fractional.L2::evict_first.b64", 1)
    walk.emit.do(opcode, *operands, guard=walk.threads.one())


def lower_tma_store(walk: KernelWalk, op: async_copy.StoreOp) -> None:
    threads, map, type = walk.threads, async_copy.MapType.of(op.map), tile.SharedType.of(op.shared)
    rows, columns = (
        threads.warp * (map.rows if op.banded else 0),
        threads.warp * (map.shape[-1] if op.across else 0),
    )
    source, box = _box(walk, op, rows, columns)
    guard = threads.one_per_warp() if op.banded or op.across else threads.one()
    if op.across:
        atom = walk.integer(op.origin[type.minor]) + columns
        guard = walk.emit.both(guard, atom.compare("lt", type.shape[type.minor]))
    opcode = f"cp.async.bulk.tensor.{len(op.at)}d.global.shared::cta.bulk_group"
    if op.combine:
        opcode = (
            f"cp.reduce.async.bulk.tensor.{len(op.at)}d.global.shared::cta.{op.combine.data}.tile.bulk_group"
        )
    walk.emit.do(opcode, *box, *source, guard=guard)


def lower_commit(walk: KernelWalk, op: async_copy.CommitOp) -> None:
    walk.emit.do("cp.async.bulk.commit_group" if op.kind.data == "stores" else "cp.async.commit_group")
    # Without this scheduling barrier, ptxas computes every later chunk first and runs out of registers.
    if op.kind.data == "stores":
        walk.emit.do("pmevent", 0)


def lower_wait(walk: KernelWalk, op: async_copy.WaitOp) -> None:
    stores = "cp.async.bulk.wait_group" if op.complete else "cp.async.bulk.wait_group.read"
    opcode = stores if op.kind.data == "stores" else "cp.async.wait_group"
    if op.kind.data == "fetches" and walk.target.multiplies_by_warp:
        # Without this scheduling barrier, ptxas interleaves the arithmetic before the wait with the MMAs
        # after it, and spills.
        walk.settle()
        walk.emit.do("pmevent", 0)
    walk.emit.do(opcode, op.pending.data)


def lower_fence(walk: KernelWalk, op: async_copy.FenceOp) -> None:
    walk.emit.do("fence.proxy.async.global" if op.global_memory else "fence.proxy.async.shared::cta")


def lower_arrive(walk: KernelWalk, op: async_copy.ArriveOp) -> None:
    address = shared_address(barrier_address(walk, op.barriers, op.slot))
    walk.emit.do("cp.async.mbarrier.arrive.noinc.shared::cta.b64", *address)


def lower_send(walk: KernelWalk, op: async_copy.SendOp) -> None:
    assert op.peer
    emit, access, value = walk.emit, SharedTileAccess(walk, op, op.value), walk.tile(op.value)
    barrier = shared_address(barrier_address(walk, op.barriers, op.slot, walk.integer(op.peer)))
    for indices, (base, offset), real in access.vectors():
        for number, word in enumerate(pack(emit, [value[i] for i in indices], access.dtype)):
            emit.do(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32",
                *(base, offset + 4 * number, word, *barrier),
                guard=emit.both(access.holding.owned(), real),
            )


def lower_try_cancel(walk: KernelWalk, op: async_copy.TryCancelOp) -> None:
    everywhere = ".multicast::cluster::all" if warp.launch_of(op).cluster_size > 1 else ""
    opcode = (
        f"clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes{everywhere}.b128"
    )
    response, barrier = walk.tile_address(op.answer), barrier_address(walk, op.barriers, op.slot)
    walk.emit.do(opcode, *shared_address(response), *shared_address(barrier), guard=walk.threads.one())


def lower_query_cancel(walk: KernelWalk, op: async_copy.QueryCancelOp) -> None:
    emit, query = walk.emit, "clusterlaunchcontrol.query_cancel"
    words = load_words(emit, "shared", shared_address(walk.tile_address(op.answer)), 1, VECTOR_BYTES)
    response = emit("mov.b128", emit("mov.b64", *words[:2]), emit("mov.b64", *words[2:]))
    granted = emit(f"{query}.is_canceled.pred.b128", response)
    (block,) = emit.many(f"{query}.get_first_ctaid::x.b32.b128", 1, response, guard=granted, into=[-1])
    walk.define(op.result, [Int.within(emit, block, -1, MAX_BLOCKS - 1)])


RULES: Rules = {
    async_copy.SendOp: lower_send,
    tile.CopyToSharedOp: lower_copy_to_shared,
    tile.CopyFromSharedOp: lower_copy_from_shared,
    async_copy.CpAsyncOp: lower_cp_async,
    async_copy.LoadOp: lower_tma_load,
    async_copy.StoreOp: lower_tma_store,
    async_copy.TryCancelOp: lower_try_cancel,
    async_copy.QueryCancelOp: lower_query_cancel,
    async_copy.CommitOp: lower_commit,
    async_copy.WaitOp: lower_wait,
    async_copy.ArriveOp: lower_arrive,
    async_copy.FenceOp: lower_fence,
}
