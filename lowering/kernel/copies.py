"""Rules for copies between global and shared memory: by TMA, by `cp.async`, and by plain loads and stores.

A copy by the role's threads is a rolled loop over pieces of the tile, with neighbouring lanes on
neighbouring pieces, so its code stays small whatever the tile's size.
"""

from collections.abc import Callable, Sequence
from math import gcd, prod

from xdsl.ir import SSAValue

from ...dialects import async_copy, tile, warp
from ...hardware.architectures import VECTOR_BYTES
from ...passes.analysis.facts import access_bytes
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.elements import Element, constant, unpack
from ..numbers.integers import Int
from .access import Address, load, shared_address, store
from .barriers import barrier_address
from .shared import element_offset
from .walk import Rules, Walk
from .windows import Window


def _for_each_piece(
    walk: Walk, op: tile.CopyOp, length: int, body: Callable[[Window, Address, Word], None]
) -> None:
    """Share out the runs of `length` elements along the tile's minor axis.

    `body` gets the window from a piece's start, its place in shared memory, and whether there is a piece.
    """
    emit, threads, type = walk.emit, walk.threads, tile.SharedType.of(op.shared)
    counts = [extent // length if axis == type.minor else extent for axis, extent in enumerate(type.shape)]
    unit = access_bytes(op)[0]
    order = sorted(reversed(range(type.rank)), key=lambda axis: (axis != unit, axis != type.minor))
    total = prod(counts)

    def step(first: SSAValue | None = None) -> None:
        last = (total - 1) // threads.count * threads.count
        number = threads.thread + (Int.within(emit, first, 0, last, threads.count) if first else 0)
        exists, point = number.compare("lt", total), [walk.number(0)] * type.rank
        for axis in order:
            number, point[axis] = divide(number, counts[axis])
        point[type.minor] *= length
        address = shared_address(walk.tile_address(op.shared) + element_offset(type, point))
        body(Window(walk, op, point), address, exists)

    if total <= threads.count:
        step()
    else:
        emit.loop(0, total, threads.count, bits=32, body=step)


def _lengths(op: tile.CopyOp) -> tuple[int, int]:
    """How many elements along the tile's minor axis can move as one: in shared memory, and in both."""
    type, (axis, size) = tile.SharedType.of(op.shared), access_bytes(op)
    element = tile.format_of(type).bytes
    chunk = gcd(VECTOR_BYTES // element, type.shape[type.minor])
    return chunk, min(chunk, size // element) if axis == type.minor else 1


def _along_minor(op: tile.CopyOp, distance: int) -> list[int]:
    type = tile.SharedType.of(op.shared)
    return [distance * (axis == type.minor) for axis in range(type.rank)]


def lower_fetch(walk: Walk, op: tile.FetchOp) -> None:
    """Each thread fills a whole chunk, so that it has several narrow loads in flight at once."""
    emit, format, (chunk, vector) = walk.emit, tile.format_of(op.view.type), _lengths(op)
    zeros = [constant(emit, 0, format)] * vector

    def copy(window: Window, target: Address, exists: Word) -> None:
        loaded: list[Sequence[Word]] = []
        for start in range(0, chunk, vector):
            source, inside = window.locate(_along_minor(op, start))
            loaded.append(load(emit, "global", source, emit.both(inside, exists), zeros, format))
        elements: list[Element] = [unpack(emit, words, i, format) for words in loaded for i in range(vector)]
        store(emit, "shared", target, exists, elements, format)

    _for_each_piece(walk, op, chunk, copy)


def lower_flush(walk: Walk, op: tile.FlushOp) -> None:
    emit, format, (_, vector) = walk.emit, tile.format_of(op.view.type), _lengths(op)

    def copy(window: Window, source: Address, exists: Word) -> None:
        target, inside = window.locate(_along_minor(op, 0))
        guard = emit.both(inside, exists)
        words = load(emit, "shared", source, guard, [constant(emit, 0, format)] * vector, format)
        store(emit, "global", target, guard, [unpack(emit, words, i, format) for i in range(vector)], format)

    _for_each_piece(walk, op, vector, copy)


def lower_async_fetch(walk: Walk, op: async_copy.FetchOp) -> None:
    size = op.pieces.data
    opcode = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global"  # Only whole chunks skip L1.

    def copy(window: Window, target: Address, exists: Word) -> None:
        source, inside = window.locate(_along_minor(op, 0))
        walk.emit.do(opcode, *target, *source, size, walk.emit.select(inside, size, 0, 32), guard=exists)

    _for_each_piece(walk, op, size // tile.format_of(op.view.type).bytes, copy)


def _box(walk: Walk, op: async_copy.BoxOp, rows: Int) -> tuple[Address, list[Word]]:
    """The shared address of the box `rows` further on, and its map and coordinates, innermost first."""
    type = tile.SharedType.of(op.shared)
    origin = [walk.integer(x).knowing(0, extent - 1) for x, extent in zip(op.origin, type.shape)]
    at = [walk.integer(x) for x in op.at]
    if rows.constant != 0:
        origin[1 - type.minor] += rows
        at[-2] += rows
    address = shared_address(walk.tile_address(op.shared) + element_offset(type, origin, swizzled=False))
    return address, [walk.place(op.map).word(64), *(x.word(32) for x in reversed(at))]


def lower_tma_load(walk: Walk, op: async_copy.LoadOp) -> None:
    target, box = _box(walk, op, walk.number(0))
    opcode = f"cp.async.bulk.tensor.{len(op.at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = [*target, *box, *shared_address(barrier_address(walk, op.barriers, op.slot))]
    if op.multicast:
        opcode += ".multicast::cluster"
        operands.append(2 ** warp.launch_of(op).cluster_size - 1)
    walk.emit.do(opcode, *operands, guard=walk.threads.one())


def lower_tma_store(walk: Walk, op: async_copy.StoreOp) -> None:
    threads = walk.threads
    source, box = _box(walk, op, threads.warp * (async_copy.MapType.of(op.map).rows if op.banded else 0))
    opcode = f"cp.async.bulk.tensor.{len(op.at)}d.global.shared::cta.bulk_group"
    walk.emit.do(opcode, *box, *source, guard=threads.one_per_warp() if op.banded else threads.one())


def lower_commit(walk: Walk, op: async_copy.CommitOp) -> None:
    walk.emit.do("cp.async.bulk.commit_group" if op.kind.data == "stores" else "cp.async.commit_group")


def lower_wait(walk: Walk, op: async_copy.WaitOp) -> None:
    opcode = "cp.async.bulk.wait_group.read" if op.kind.data == "stores" else "cp.async.wait_group"
    walk.emit.do(opcode, op.pending.data)


def lower_arrive(walk: Walk, op: async_copy.ArriveOp) -> None:
    address = shared_address(barrier_address(walk, op.barriers, op.slot))
    walk.emit.do("cp.async.mbarrier.arrive.noinc.shared::cta.b64", *address)


RULES: Rules = {
    tile.FetchOp: lower_fetch,
    tile.FlushOp: lower_flush,
    async_copy.FetchOp: lower_async_fetch,
    async_copy.LoadOp: lower_tma_load,
    async_copy.StoreOp: lower_tma_store,
    async_copy.CommitOp: lower_commit,
    async_copy.WaitOp: lower_wait,
    async_copy.ArriveOp: lower_arrive,
    async_copy.FenceOp: lambda walk, _: walk.emit.do("fence.proxy.async.shared::cta"),
}
