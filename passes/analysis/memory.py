"""Who touches which memory, and how much shared memory a kernel needs."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, mbarrier, mma, tile, warp
from ...dialects.levels import architecture_of
from ...hardware.architectures import MAX_MAP_RANK, VECTOR_BYTES
from ...hardware.stacking import can_stack
from .facts import access_bytes, facts, root_of
from .flow import CONTROL, LOOPS, ancestors, definer, flows, is_inside, users
from .slices import slice_of

GLOBAL_WRITES = (tile.StoreOp, tile.FlushOp, tile.ScatterOp, tile.AtomicOp)
MIN_PIECE = 4  # The fewest bytes that cp.async moves.
SMALL_BUFFER = 1024  # Reusing the memory of a smaller buffer would cost a barrier and save next to nothing.


def roots(view: SSAValue) -> frozenset[SSAValue]:
    """The arguments and allocations whose memory a view may show. A written root overlaps no other."""
    seen, pending = set[SSAValue](), [view]
    while pending:
        if (root := root_of(pending.pop())) not in seen:
            seen.add(root)
            pending.extend(x for flow in flows(definer(root)) if root in flow.targets for x in flow.sources)
    return frozenset(root for root in seen if not isinstance(definer(root), CONTROL))


def accessed_view(op: Operation) -> SSAValue | None:
    if isinstance(op, tile.WindowOp | tile.IndexedOp):
        return op.view
    if isinstance(op, async_copy.BoxOp) and isinstance(op.map.owner, async_copy.TensorMapOp):
        return op.map.owner.view
    return None


def written_roots(kernel: Operation) -> frozenset[SSAValue]:
    writes = (op for op in kernel.walk() if isinstance(op, (*GLOBAL_WRITES, async_copy.StoreOp)))
    return frozenset(root for op in writes if (view := accessed_view(op)) for root in roots(view))


def same_window(a: Operation, b: tile.StoreOp) -> bool:
    window = (b.view, tuple(b.at), b.axes, tile.shape_of(b.value.type))
    return (
        isinstance(a, tile.LoadOp) and (a.view, tuple(a.at), a.axes, tile.shape_of(a.result.type)) == window
    )


def suits_tma(op: tile.WindowOp, minor: int) -> bool:
    """Whether TMA can move this window, to or from panels along the tile's axis `minor`."""
    if "TMA" not in architecture_of(op).features or access_bytes(op) != (minor, VECTOR_BYTES):
        return False
    if is_inside(op.view, launch := warp.launch_of(op)):
        return len(op.at) < MAX_MAP_RANK and slice_of(op, launch) is not None
    return len(op.at) <= MAX_MAP_RANK


def piece_bytes(fetch: tile.FetchOp) -> int | None:
    """The size of the pieces in which cp.async can make a fetch, if it can."""
    (axis, size), type = access_bytes(fetch), tile.SharedType.of(fetch.shared)
    row = type.shape[type.minor] * tile.format_of(type).bytes
    return size if axis == type.minor and size >= MIN_PIECE and row % size == 0 else None


def stacks_rows(op: tile.WindowOp, matrix: SSAValue) -> bool:
    """Whether a window of more than two axes can move as `matrix`, which it is reshaped to or from."""
    *rows, columns = op.extents or (0,)
    across = facts(op.view, likely=True).unit in op.axes.data[:-1]
    return len(rows) > 1 and tile.shape_of(matrix.type)[1:] == (columns,) and can_stack(rows) and not across


_ALIASES = (tile.SlotOp, tile.TransposeOp, tile.ReshapeOp, mma.DescriptorOp)


def aliases_of(value: SSAValue) -> Iterator[SSAValue]:
    """A shared tile or a descriptor, then each value that it was derived from, back to the buffer."""
    yield value
    while isinstance(op := value.owner, _ALIASES):
        yield (value := op.operands[0])


def buffer_of(value: SSAValue) -> tile.AllocOp | None:
    *_, last = aliases_of(value)
    return last.owner if isinstance(last.owner, tile.AllocOp) else None


def accesses_of(shared: SSAValue) -> list[Operation]:
    """The ops that use a shared tile, under any of its names."""
    return [
        access
        for op in users(shared)
        for access in (accesses_of(op.results[0]) if isinstance(op, _ALIASES) else [op])
    ]


Buffer = tile.AllocOp | mbarrier.AllocOp


class Placement(NamedTuple):
    offsets: dict[Buffer, int]
    bytes: int


def place_buffers(launch: host.LaunchOp, without: frozenset[Buffer] = frozenset()) -> Placement:
    """First fit, around the buffers that have an offset. Managed buffers of one role share when they can."""
    position = {op: index for index, op in enumerate(launch.walk())}

    def lifetime(buffer: Buffer) -> range:
        if not (isinstance(buffer, tile.AllocOp) and buffer.managed and buffer.bytes >= SMALL_BUFFER):
            return range(len(position))
        end, home = position[buffer], buffer.parent_op()
        assert home is not None
        for access in accesses_of(buffer.result):
            # A use in a loop that the buffer was filled before lasts until that loop is over.
            last = [access, *(op for op in ancestors(access, home) if isinstance(op, LOOPS))][-1]
            end = max(end, *(position[op] for op in last.walk()))
        return range(position[buffer], end + 1)

    def alignment(buffer: Buffer) -> int:
        if isinstance(buffer, mbarrier.AllocOp):
            return mbarrier.BARRIER_BYTES
        return tile.SharedType.of(buffer.result).alignment

    buffers = [op for op in position if isinstance(op, Buffer) and op not in without]
    lives = {buffer: lifetime(buffer) for buffer in buffers}

    def coexist(a: Buffer, b: Buffer) -> bool:
        overlap = lives[a].start < lives[b].stop and lives[b].start < lives[a].stop
        return overlap or warp.role_of(a) is not warp.role_of(b)

    offsets = {buffer: buffer.offset.data for buffer in buffers if buffer.offset}
    for buffer in sorted(buffers, key=lambda buffer: -alignment(buffer)):
        if buffer not in offsets:
            offset, step = 0, alignment(buffer)
            for start, size in sorted(
                (at, other.bytes) for other, at in offsets.items() if coexist(buffer, other)
            ):
                if offset + buffer.bytes > start:
                    offset = max(offset, -(-(start + size) // step) * step)
            offsets[buffer] = offset
    return Placement(offsets, max((at + buffer.bytes for buffer, at in offsets.items()), default=0))
