"""Which ops access which memory, and where a kernel's buffers go in shared memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, mbarrier, mma, tile, warp
from ...dialects.levels import architecture_of
from ...hardware.architectures import MAX_MAP_RANK, VECTOR_BYTES
from .alignment import access_bytes, root_of
from .flow import CONTROL, LOOPS, ancestors, definer, flows, is_inside, ops_of, users
from .slices import slice_of

GLOBAL_WRITES = (tile.StoreOp, tile.CopyFromSharedOp, tile.ScatterOp, tile.AtomicOp, tile.AtomicCasOp)
GLOBAL_WRITES_AND_TMA_STORES = (*GLOBAL_WRITES, async_copy.StoreOp)
MIN_PIECE = 4  # The smallest copy that `cp.async` can make, in bytes.
SMALL_BUFFER = 1024  # Reusing the memory of a smaller buffer would cost a barrier and save very little.


def roots(view: SSAValue) -> frozenset[SSAValue]:
    """The arguments and allocations that a view may look into. A root that is written aliases no other."""
    seen, pending = set[SSAValue](), [view]
    while pending:
        if isinstance((root := root_of(pending.pop())).owner, host.ReinterpretOp):
            pending += root.owner.operands
        elif root not in seen:
            seen.add(root)
            op = definer(root)
            pending.extend(x for flow in flows(op) if root in flow.targets for x in flow.sources)
            pending.extend(op.choices if isinstance(op, tile.PickOp) else ())
            pending.extend(op.operands if isinstance(op, async_copy.TensorMapOp) else ())
    indirect = (*CONTROL, tile.PickOp, async_copy.TensorMapOp)
    return frozenset(root for root in seen if not isinstance(definer(root), indirect))


def may_alias(a: SSAValue, b: SSAValue) -> bool:
    """Whether two views may look into one array at the same time. Picks by one index go together."""
    x, y = a.owner, b.owner
    if isinstance(x, tile.PickOp) and isinstance(y, tile.PickOp) and x.index is y.index:
        return any(map(may_alias, x.choices, y.choices))
    return not roots(a).isdisjoint(roots(b))


def accessed_view(op: Operation) -> SSAValue | None:
    if isinstance(op, tile.WindowOp | tile.IndexedOp):
        return op.view
    if isinstance(op, async_copy.BoxOp) and isinstance(op.map.owner, async_copy.TensorMapOp):
        return op.map.owner.view
    if isinstance(op, async_copy.BoxOp) and isinstance(op.map.owner, tile.PickOp):
        return op.map
    return None


def written_views(kernel: Operation) -> dict[Operation, SSAValue]:
    """Each op that writes global memory, with the view that it writes."""
    writes = (op for op in ops_of(kernel) if isinstance(op, GLOBAL_WRITES_AND_TMA_STORES))
    return {op: view for op in writes if (view := accessed_view(op))}


def written_roots(kernel: Operation) -> frozenset[SSAValue]:
    return frozenset(root for view in written_views(kernel).values() for root in roots(view))


def same_window(a: Operation, b: tile.StoreOp) -> bool:
    window = (b.view, tuple(b.at), b.axes, tile.shape_of(b.value.type))
    return (
        isinstance(a, tile.LoadOp) and (a.view, tuple(a.at), a.axes, tile.shape_of(a.result.type)) == window
    )


def suits_tma(op: tile.WindowOp, minor: int) -> bool:
    """Whether TMA can copy this window to or from swizzle atoms that run along the tile's axis `minor`."""
    if "TMA" not in architecture_of(op).features or access_bytes(op) != (minor, VECTOR_BYTES):
        return False
    if is_inside(op.view, launch := warp.launch_of(op)) and not isinstance(op.view.owner, tile.PickOp):
        return len(op.at) < MAX_MAP_RANK and slice_of(op, launch) is not None
    return tile.ViewType.of(op.view).rank <= MAX_MAP_RANK


def piece_bytes(copy: tile.CopyToSharedOp) -> int | None:
    """The bytes that each `cp.async` of this copy can move, or None if `cp.async` cannot do the copy."""
    if copy.is_indexed or copy.tf32:
        return None if copy.tf32 else VECTOR_BYTES
    (axis, size), type = access_bytes(copy), tile.SharedType.of(copy.shared)
    row = type.shape[type.minor] * tile.dtype_of(type).bytes
    return size if axis == type.minor and size >= MIN_PIECE and row % size == 0 else None


_ALIASES = (tile.SlotOp, tile.TransposeOp, tile.ReshapeOp, mma.DescriptorOp)


def aliases_of(value: SSAValue) -> Iterator[SSAValue]:
    """A shared tile or a descriptor, followed by each value that it was derived from, back to the buffer."""
    yield value
    while isinstance(op := value.owner, _ALIASES):
        yield (value := op.operands[0])


def buffer_of(value: SSAValue) -> tile.AllocOp | None:
    *_, last = aliases_of(value)
    return last.owner if isinstance(last.owner, tile.AllocOp) else None


def accesses_of(shared: SSAValue) -> list[Operation]:
    """The ops that use a shared tile, directly or through an alias."""
    return [
        access
        for op in users(shared)
        for access in (accesses_of(op.results[0]) if isinstance(op, _ALIASES) else [op])
    ]


Buffer = tile.AllocOp | mbarrier.AllocOp


class Placement(NamedTuple):
    offsets: dict[Buffer, int]
    bytes: int


def _live_range(buffer: Buffer, position: dict[Operation, int]) -> range:
    """The positions of the ops during which no other buffer may use this buffer's memory."""
    if not (isinstance(buffer, tile.AllocOp) and buffer.managed and buffer.bytes >= SMALL_BUFFER):
        return range(len(position))
    end, home = position[buffer], buffer.parent_op()
    assert home is not None
    for access in accesses_of(buffer.result):
        # A buffer that is filled before a loop and used inside it stays live until that loop ends.
        last = [access, *(op for op in ancestors(access, home) if isinstance(op, LOOPS))][-1]
        end = max(end, *(position[op] for op in last.walk()))
    return range(position[buffer], end + 1)


def _alignment(buffer: Buffer) -> int:
    if isinstance(buffer, mbarrier.AllocOp):
        return mbarrier.BARRIER_BYTES
    return tile.SharedType.of(buffer.result).alignment


def first_fit(size: int, taken: Iterable[tuple[int, int]], alignment: int = 1) -> int:
    """The lowest aligned offset at which `size` units overlap none of these pairs of a start and a size."""
    offset = 0
    for start, length in sorted(taken):
        if offset + size > start:
            offset = max(offset, -(-(start + length) // alignment) * alignment)
    return offset


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def place_buffers(launch: host.LaunchOp, without: frozenset[Buffer] = frozenset()) -> Placement:
    """Place the buffers by first fit, around those that already have an offset.

    Managed buffers of the same role share memory if their live ranges do not overlap.
    """
    position = {op: index for index, op in enumerate(ops_of(launch))}
    buffers = [op for op in position if isinstance(op, Buffer) and op not in without]
    lives = {buffer: _live_range(buffer, position) for buffer in buffers}

    def coexist(a: Buffer, b: Buffer) -> bool:
        return overlap(lives[a], lives[b]) or warp.role_of(a) is not warp.role_of(b)

    offsets = {buffer: buffer.offset.data for buffer in buffers if buffer.offset}
    for buffer in sorted(buffers, key=lambda buffer: -_alignment(buffer)):
        if buffer not in offsets:
            taken = ((at, other.bytes) for other, at in offsets.items() if coexist(buffer, other))
            offsets[buffer] = first_fit(buffer.bytes, taken, _alignment(buffer))
    return Placement(offsets, max((at + buffer.bytes for buffer, at in offsets.items()), default=0))
