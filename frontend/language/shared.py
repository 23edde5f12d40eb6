"""The expert's tiles in shared memory, and the two engines that work on them: copies and tensor cores."""

import math
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from ...dialects import async_copy, host, tile
from ...dialects import mma as tensor_cores
from ...dialects.builder import Builder
from ...hardware.architectures import VECTOR_BYTES
from ...hardware.shared_layout import SWIZZLE_ROWS, widest_panels
from ...passes.analysis.facts import facts
from ...passes.asynchronous.boxes import Boxes, load_boxes, shares
from . import shapes
from .dtypes import DType, Kind, as_dtype, dtype_of
from .launches import Barrier, count, current_launch, emit, slot_of, small
from .tiles import Tile, as_index, cast, kind_of
from .trace import Mistake, builder, current
from .views import View


@dataclass(frozen=True, eq=False)
class Shared:
    """A tile in shared memory. A buffer of several slots is its own slot 0, and `buffer[n]` is another."""

    value: SSAValue
    slots: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tile.shape_of(self.value.type)

    @property
    def dtype(self) -> DType:
        return dtype_of(tile.element_of(self.value.type))

    @property
    def nbytes(self) -> int:
        """Of one slot: what a barrier should expect of a copy into it."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def T(self) -> "Shared":
        """The same memory, with its two axes swapped."""
        return Shared(builder().value(tile.TransposeOp(_in_panels(self, "a transpose").value, (1, 0))))

    def __getitem__(self, slot: Any) -> "Shared":
        index = slot_of(slot, self.slots)
        return self if self.slots == 1 else Shared(builder().value(tile.SlotOp(self.value, index)))

    def _place(self, at: Any, peer: Any) -> tuple[list[SSAValue], SSAValue | None]:
        coordinates = (0,) * len(self.shape) if at is None else shapes.as_tuple(at)
        return [as_index(x, "a coordinate") for x in coordinates], None if peer is None else small(
            peer, "a peer"
        )

    def load(self, at: Any = None, shape: Any = None, peer: Any = None) -> Tile:
        """Read all of it, or a part, into registers: from this block, or from the cluster's block `peer`."""
        type = tile.RegType(self.shape if shape is None else shapes.tile_shape(shape), self.dtype.element)
        coordinates, source = self._place(at, peer)
        return Tile(builder().value(tile.ReadOp(self.value, coordinates, type, source)))

    def store(self, at: Any, value: Tile, peer: Any = None) -> None:
        """Write a tile at `at`, converted to this one's format."""
        emit(tile.WriteOp(cast(value, self.dtype).value, self.value, *self._place(at, peer)))


def shared(name: str, shape: Any, dtype: Any, slots: int = 1, minor: int = 1) -> Shared:
    """A buffer, not yet written. Neighbours along axis `minor` are adjacent in memory.

    Where its shape allows, it is swizzled as TMA and the tensor cores need.
    """
    extents, format = shapes.tile_shape(shape), as_dtype(dtype)
    panels = widest_panels(extents, format.itemsize, minor) if len(extents) == 2 else None
    emit(
        op := tile.AllocOp(str(name), tile.SharedType(extents, format.element, panels), count(slots, "slots"))
    )
    return Shared(op.result, slots)


def _in_panels(buffer: Any, user: str) -> Shared:
    if not isinstance(buffer, Shared):
        raise Mistake(f"{user} needs a tile from expert.shared here, not {buffer!r}")
    if not tile.SharedType.of(buffer.value).panels:
        raise Mistake(
            f"{user} needs a shared tile of two axes, with a multiple of {SWIZZLE_ROWS} rows "
            f"of a multiple of {VECTOR_BYTES} bytes, unlike {buffer.shape}"
        )
    return buffer


def _window(array: View, at: Any, buffer: Shared) -> tile.FetchOp:
    """The plain copy that an asynchronous one stands for. It is not inserted."""
    if not (isinstance(array, View) and isinstance(buffer, Shared) and array.dtype is buffer.dtype):
        raise Mistake("a copy is between an array and a shared tile of one format; check their order")
    window = tile.FetchOp(array.base, *array.window(at, len(buffer.shape)), buffer.value)
    window.location = builder().location
    return window


def _tma_window(array: View, at: Any, buffer: Shared) -> tile.FetchOp:
    window, launch = _window(array, at, _in_panels(buffer, "TMA")), current_launch()
    blocks = current().blocks
    if any(block.is_ancestor(array.base.owner) for block in blocks[blocks.index(launch.body.block) :]):
        raise Mistake(
            "TMA copies only views that the host knows; slice or reshape the array before the launch"
        )
    unit = window.axes.data[tile.SharedType.of(buffer.value).minor]
    if facts(array.base) != (unit, VECTOR_BYTES):
        plan = Builder(Builder.before(launch).point, window.location)
        message = (
            "TMA needs an array that is not empty, and contiguous along the shared tile's minor axis "
            f"in rows whose starts and lengths are multiples of {VECTOR_BYTES} bytes"
        )
        plan.insert(host.AssertOp(plan.value(host.FitsOp(array.base, unit, VECTOR_BYTES)), message))
    return window


def load(array: View, at: Any, into: Shared, signal: Barrier, multicast: bool = False) -> None:
    """Start TMA loads that fill a shared tile from the window at `at`, and count their bytes on a barrier.

    With `multicast`, every block of the cluster makes the same call, and each loads a share for them all.
    """
    window, launch = _tma_window(array, at, into), current_launch()
    if not isinstance(signal, Barrier):
        raise Mistake("a load signals one barrier of a row; choose it, as in full[slot]")
    if multicast and not shares(tile.SharedType.of(into.value), launch.cluster_size):
        raise Mistake(f"{launch.cluster_size} blocks cannot share the loads of a tile of shape {into.shape}")
    load_boxes(builder(), window, launch, signal.row, signal.slot, multicast and launch.cluster_size > 1)


def store(source: Shared, array: View, at: Any, rows_per_warp: int | None = None) -> None:
    """Start TMA stores of a shared tile to the window at `at`, which must not start before the array.

    One thread starts them all. With `rows_per_warp`, each warp starts those of its own rows.
    """
    window, type = _tma_window(array, at, source), tile.SharedType.of(source.value)
    assert type.panels
    rows = type.shape[1 - type.minor]
    if rows_per_warp is not None and count(rows_per_warp, "rows_per_warp") % SWIZZLE_ROWS:
        raise Mistake(f"rows_per_warp is {rows_per_warp}; give a multiple of {SWIZZLE_ROWS}")
    boxes = Boxes(builder(), window, current_launch(), type.panels, rows_per_warp or rows)
    for column in range(0, type.shape[type.minor], boxes.width):
        for row in range(0, rows_per_warp or rows, boxes.height):
            origin = boxes.origin(row, column)
            at = boxes.coordinates(origin)
            emit(async_copy.StoreOp(source.value, origin, boxes.map, at, banded=rows_per_warp is not None))


def fetch(array: View, at: Any, into: Shared, pieces: int = VECTOR_BYTES) -> None:
    """The role's threads start `cp.async` copies, of so many bytes each, that fill a shared tile."""
    window = _window(array, at, into)
    emit(async_copy.FetchOp(array.base, window.at, window.axes.data, into.value, count(pieces, "pieces")))


def mma(a: Shared | Tile, b: Shared, acc: Tile | None = None) -> Tile:
    """Start `a @ b + acc` on the tensor cores. Until a `wait`, the result can only be an `acc`."""
    current_launch()

    def described(operand: Shared) -> SSAValue:
        return builder().value(tensor_cores.DescriptorOp(_in_panels(operand, "a product").value))

    left, right = a.value if isinstance(a, Tile) else described(a), described(b)
    shape = (*a.shape[:1], b.shape[1])
    sums = dtype_of(tensor_cores.sum_element(b.value.type))
    if acc is not None and kind_of(acc)[:2] != (sums, shape):
        raise Mistake(f"the accumulator must be {Kind(sums, shape)}, not {kind_of(acc)}")
    return Tile(builder().value(tensor_cores.WgmmaOp(left, right, None if acc is None else acc.value)))


_FENCES = {"proxy": async_copy.FenceOp, "mma": tensor_cores.FenceOp}
_GROUPS = ("mma", *async_copy.GROUPS)


def _choice(word: str, choices: Any) -> str:
    if word not in choices:
        raise Mistake(f"there is no kind {word!r}; choose from {', '.join(map(repr, choices))}")
    return word


def fence(kind: str) -> None:
    """Order earlier accesses before an engine's: "mma" for registers, "proxy" for shared memory."""
    emit(_FENCES[_choice(kind, _FENCES)]())


def commit(kind: str) -> None:
    """Close a group of the "mma" products, the "stores" or the "fetches" started since the last."""
    emit(tensor_cores.CommitOp() if _choice(kind, _GROUPS) == "mma" else async_copy.CommitOp(kind))


def wait(kind: str, pending: int = 0) -> None:
    """Wait for all the groups of this kind but the latest `pending`."""
    left = count(pending, "pending", least=0)
    emit(tensor_cores.WaitOp(left) if _choice(kind, _GROUPS) == "mma" else async_copy.WaitOp(kind, left))
