"""`warploom.expert`'s tiles in shared memory, and the asynchronous copies and MMAs that use them."""

import math
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from ...dialects import async_copy, host, tile
from ...dialects import mma as tensor_cores
from ...dialects.builder import Builder
from ...hardware.architectures import VECTOR_BYTES
from ...hardware.shared_layout import SWIZZLE_ROWS, widest_swizzle_atom
from ...passes.analysis.alignment import alignment_of
from ...passes.asynchronous.boxes import Boxes, load_boxes, multicast_share
from . import shapes
from .dtypes import KernelDType, ValueKind, as_dtype, kernel_dtype_of
from .launches import Barrier, count, current_launch, emit, slot_of, small
from .tiles import Tile, as_index, cast, kind_of
from .trace import UnlocatedError, builder, current
from .views import View


@dataclass(frozen=True, eq=False)
class Shared:
    """A tile in shared memory. If the buffer has several slots, this is slot 0, and `buffer[n]` is slot n."""

    value: SSAValue
    slots: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tile.shape_of(self.value.type)

    @property
    def dtype(self) -> KernelDType:
        return kernel_dtype_of(tile.element_of(self.value.type))

    @property
    def nbytes(self) -> int:
        """The size of one slot, which is the byte count that a barrier should expect for a copy into it."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def T(self) -> "Shared":
        """The same memory, with its two axes swapped."""
        return Shared(builder().value(tile.TransposeOp(_swizzled(self, "a transpose").value, (1, 0))))

    def __getitem__(self, slot: Any) -> "Shared":
        index = slot_of(slot, self.slots)
        return self if self.slots == 1 else Shared(builder().value(tile.SlotOp(self.value, index)))

    def _place(self, at: Any, peer: Any) -> tuple[list[SSAValue], SSAValue | None]:
        coordinates = (0,) * len(self.shape) if at is None else shapes.as_tuple(at)
        indices = [as_index(x, "a coordinate") for x in coordinates]
        return indices, None if peer is None else small(peer, "a peer")

    def load(self, at: Any = None, shape: Any = None, peer: Any = None) -> Tile:
        """Read the tile, or the part of it at `at`, into registers.

        `peer` selects another block of the cluster.
        """
        type = tile.RegType(self.shape if shape is None else shapes.tile_shape(shape), self.dtype.element)
        coordinates, source = self._place(at, peer)
        return Tile(builder().value(tile.ReadOp(self.value, coordinates, type, source)))

    def store(self, at: Any, value: Tile, peer: Any = None) -> None:
        """Write a register tile at `at`, converted to this tile's dtype."""
        emit(tile.WriteOp(cast(value, self.dtype).value, self.value, *self._place(at, peer)))


def shared(name: str, shape: Any, dtype: Any, slots: int = 1, minor: int = 1) -> Shared:
    """Allocate an uninitialised buffer of `slots` tiles in shared memory, contiguous along the axis `minor`.

    If its shape allows, it is swizzled in the way that TMA and the tensor cores need.
    """
    extents, element_type = shapes.tile_shape(shape), as_dtype(dtype)
    swizzle_atom = widest_swizzle_atom(extents, element_type.itemsize, minor) if len(extents) == 2 else None
    emit(
        op := tile.AllocOp(
            str(name), tile.SharedType(extents, element_type.element, swizzle_atom), count(slots, "slots")
        )
    )
    return Shared(op.result, slots)


def _swizzled(buffer: Any, user: str) -> Shared:
    if not isinstance(buffer, Shared):
        raise UnlocatedError(f"{user} needs a tile from expert.shared here, not {buffer!r}")
    if not tile.SharedType.of(buffer.value).swizzle_atom:
        raise UnlocatedError(
            f"{user} needs a shared tile of two axes, with a multiple of {SWIZZLE_ROWS} rows "
            f"of a multiple of {VECTOR_BYTES} bytes, unlike {buffer.shape}"
        )
    return buffer


def _window(array: View, at: Any, buffer: Shared) -> tile.CopyToSharedOp:
    """Build the synchronous copy op that describes an asynchronous copy, without inserting it."""
    if not (isinstance(array, View) and isinstance(buffer, Shared) and array.dtype is buffer.dtype):
        raise UnlocatedError("a copy needs an array and a shared tile of the same dtype; check their order")
    window = tile.CopyToSharedOp(array.base, *array.window(at, len(buffer.shape)), buffer.value)
    window.location = builder().location
    return window


def _tma_window(array: View, at: Any, buffer: Shared) -> tile.CopyToSharedOp:
    window, launch = _window(array, at, _swizzled(buffer, "TMA")), current_launch()
    blocks = current().blocks
    if any(block.is_ancestor(array.base.owner) for block in blocks[blocks.index(launch.body.block) :]):
        raise UnlocatedError(
            "TMA copies only views that the host knows; slice or reshape the array before the launch"
        )
    unit = window.axes.data[tile.SharedType.of(buffer.value).minor]
    if alignment_of(array.base) != (unit, VECTOR_BYTES):
        plan = Builder(Builder.before(launch).point, window.location)
        message = (
            "TMA needs an array that is not empty, and contiguous along the shared tile's minor axis "
            f"in rows whose starts and lengths are multiples of {VECTOR_BYTES} bytes"
        )
        plan.insert(host.AssertOp(plan.value(host.FitsOp(array.base, unit, VECTOR_BYTES)), message))
    return window


def load(array: View, at: Any, into: Shared, signal: Barrier, multicast: bool = False) -> None:
    """Start TMA loads that fill a shared tile from the window at `at`. They count their bytes on `signal`.

    With `multicast=True`, every block of the cluster must make the same call. Each block loads a part of the
    tile, and sends it to all of them.
    """
    window, launch = _tma_window(array, at, into), current_launch()
    if not isinstance(signal, Barrier):
        raise UnlocatedError("a load signals one barrier of an array; choose it, as in full[slot]")
    if multicast and not multicast_share(tile.SharedType.of(into.value), launch.cluster_size):
        raise UnlocatedError(
            f"{launch.cluster_size} blocks cannot share the loads of a tile of shape {into.shape}"
        )
    load_boxes(builder(), window, launch, signal.row, signal.slot, multicast and launch.cluster_size > 1)


def store(
    source: Shared, array: View, at: Any, rows_per_warp: int | None = None, combine: str | None = None
) -> None:
    """Start TMA stores of a shared tile to the window at `at`, which must not start before the array.

    One thread issues all the stores. With `rows_per_warp`, each warp issues the stores for its own rows.
    `combine` means the same as in an array's `store`.
    """
    window, type = _tma_window(array, at, source), tile.SharedType.of(source.value)
    assert type.swizzle_atom
    rows = type.shape[1 - type.minor]
    if rows_per_warp is not None and count(rows_per_warp, "rows_per_warp") % SWIZZLE_ROWS:
        raise UnlocatedError(f"rows_per_warp is {rows_per_warp}; give a multiple of {SWIZZLE_ROWS}")
    boxes = Boxes(builder(), window, current_launch(), type.swizzle_atom, rows_per_warp or rows)
    for column in range(0, type.shape[type.minor], boxes.width):
        for row in range(0, rows_per_warp or rows, boxes.height):
            origin = boxes.origin(row, column)
            at = boxes.coordinates(origin)
            emit(
                async_copy.StoreOp(
                    source.value, origin, boxes.map, at, rows_per_warp is not None, combine=combine
                )
            )


def fetch(array: View, at: Any, into: Shared, pieces: int = VECTOR_BYTES) -> None:
    """Make the role's threads start `cp.async` copies, of `pieces` bytes each, that fill a shared tile."""
    window = _window(array, at, into)
    emit(async_copy.CpAsyncOp(array.base, window.at, window.axes.data, into.value, count(pieces, "pieces")))


def mma(a: Shared | Tile, b: Shared, acc: Tile | None = None) -> Tile:
    """Start `a @ b + acc` on the tensor cores. Until a `wait`, the result may be used only as an `acc`."""
    current_launch()

    def described(operand: Shared) -> SSAValue:
        return builder().value(tensor_cores.DescriptorOp(_swizzled(operand, "an MMA").value))

    left, right = a.value if isinstance(a, Tile) else described(a), described(b)
    shape = (*a.shape[:1], b.shape[1])
    accumulators = kernel_dtype_of(tensor_cores.accumulator_element(b.value.type))
    if acc is not None and kind_of(acc)[:2] != (accumulators, shape):
        raise UnlocatedError(f"the accumulator must be {ValueKind(accumulators, shape)}, not {kind_of(acc)}")
    return Tile(builder().value(tensor_cores.WgmmaOp(left, right, None if acc is None else acc.value)))


_FENCES = {
    "proxy": async_copy.FenceOp,
    "mma": tensor_cores.FenceOp,
    "global": lambda: async_copy.FenceOp(global_memory=True),
}
_GROUPS = ("mma", *async_copy.GROUPS)


def _choice(word: str, choices: Any) -> str:
    if word not in choices:
        raise UnlocatedError(f"there is no kind {word!r}; choose from {', '.join(map(repr, choices))}")
    return word


def fence(kind: str) -> None:
    """Order this thread's earlier accesses before those of an asynchronous unit.

    "mma" orders register accesses before MMAs. "proxy" orders shared-memory accesses before TMA and MMAs.
    "global" orders global-memory accesses with those of TMA.
    """
    emit(_FENCES[_choice(kind, _FENCES)]())


def commit(kind: str) -> None:
    """Commit the operations of this kind that were started since the last commit, as one group.

    The kind is "mma", "stores" (TMA stores) or "fetches" (`cp.async` copies).
    """
    emit(tensor_cores.CommitOp() if _choice(kind, _GROUPS) == "mma" else async_copy.CommitOp(kind))


def wait(kind: str, pending: int = 0, complete: bool = False) -> None:
    """Wait until at most `pending` of the latest groups of this kind are still in flight.

    Stores that were waited for have read their shared memory. With `complete=True`, they have also written
    global memory.
    """
    left = count(pending, "pending", least=0)
    emit(
        tensor_cores.WaitOp(left)
        if _choice(kind, _GROUPS) == "mma"
        else async_copy.WaitOp(kind, left, complete)
    )
