"""The `async_copy` dialect: asynchronous copies, by `cp.async` or by TMA (the Tensor Memory Accelerator).

A copy continues after the op that starts it. `async_copy.tensor_map` belongs in the host plan, and the other
ops belong in a `host.launch`. The examples use these values:

    %view: !tile.view<?x?xbf16>, %i: index, %j: index, %slot: i32, %answer: !tile.shared<4xi32>,
    %shared: !tile.shared<64x64xbf16, panels 128 along 1>, %full: !mbarrier.row,
    %partial: !tile.reg<1xf32>, %partials: !tile.shared<8xf32>
"""

from collections.abc import Sequence
from math import prod

from xdsl.dialects.builtin import IndexType, UnitAttr, i32
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, NoMemoryEffect

from ..hardware.architectures import MAX_BOX_EXTENT, MAX_MAP_RANK
from ..hardware.shared_layout import SWIZZLE_WIDTHS
from ..hardware.stacking import box_of
from .definition import Integers, Number, Numbers, Op, Word, define, flag, require, require_choice, word
from .mbarrier import AllocOp, BarrierOp, BarriersType
from .tile import CopyOp, RegType, SharedType, ViewType, dtype_of
from .tile.memory import COMBINE, COMBINERS, WINDOW, require_im2col
from .tile.shared import STACKED, SharedAccessOp
from .tile.types import Shaped, define_shaped
from .warp import OrderingOp, launch_of, require_pair, role_of

GROUPS = ("stores", "fetches")
_EXTREMES = ("i32", "ui32", "i64", "ui64")
REDUCIBLE = {"add": ("f16", "bf16", "f32", "i32", "ui32", "ui64"), "min": _EXTREMES, "max": _EXTREMES}
"""The dtypes in which a TMA store can combine, for each function."""


@define_shaped
class MapType(Shaped[int, None]):
    """A TMA descriptor (tensor map), with the shape of the box that one copy moves.

    A row of the box is as wide as a swizzle atom of the shared tile.

    !async_copy.map<1x128x64xbf16>
    """

    name = "async_copy.map"

    @property
    def width(self) -> int:
        """The bytes in a row of the box, which is also the width of its swizzle (16 meaning none)."""
        return self.shape[-1] * dtype_of(self).bytes

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    def verify(self) -> None:
        self.verify_tile()
        require(self.rank <= MAX_MAP_RANK, f"a tensor map has at most {MAX_MAP_RANK} axes")
        require(max(self.shape) <= MAX_BOX_EXTENT, f"a box's extents are at most {MAX_BOX_EXTENT}")
        require(
            self.width in SWIZZLE_WIDTHS, f"a box's rows have one of {SWIZZLE_WIDTHS} bytes, not {self.width}"
        )


@define
class TensorMapOp(Op):
    """Create a TMA descriptor in the host plan. The view must satisfy `align 16`, with a contiguous last
    axis.

    With `cut`, one descriptor serves every prefix of the view along that axis. If the axis has extent n, the
    descriptor gains a leading axis whose coordinate `end`, from 0 to n, selects the prefix. Element i of the
    cut axis then has the coordinate `n - end + i`, so TMA treats the elements from `end` on as out of bounds.
    No box may begin at a negative i.

    With `tf32`, loads round each f32 to the nearest tf32.

    With `im2col`, the view is [images, *spatial axes, channels], and a box's rows are consecutive pixels.
    The numbers are the lower corner, the upper corner and the steps: along an axis of extent n, pixels go
    from the first to at most `n - 1` plus the second. After its coordinates, a load then has an offset for
    each spatial axis, which is added to every pixel's position.

        %map = async_copy.tensor_map %view : !async_copy.map<16x64xbf16>
        %prefixes = async_copy.tensor_map %view cut 0 : !async_copy.map<1x16x64xbf16>
    """

    name = "async_copy.tensor_map"
    view = operand_def(ViewType)
    cut = opt_prop_def(Number)
    tf32 = opt_prop_def(UnitAttr)
    im2col = opt_prop_def(Integers)
    result = result_def(MapType)
    traits = traits_def(NoMemoryEffect())
    assembly_format = "$view (`cut` $cut^)? (`tf32` $tf32^)? (`im2col` $im2col^)? `:` type($result)"

    def __init__(
        self, view: SSAValue, box: Sequence[int], cut: int | None = None, tf32: bool = False
    ) -> None:
        """`box` has an extent for each axis of the view."""
        type = MapType(box if cut is None else [1, *box], ViewType.of(view).element)
        properties = {"cut": None if cut is None else Number(cut), "tf32": flag(tf32)}
        super().__init__(operands=[view], result_types=[type], properties=properties)

    @property
    def box(self) -> tuple[int, ...]:
        """The box's extents along the view's own axes."""
        return MapType.of(self.result).shape[self.cut is not None :]

    def verify_(self) -> None:
        view, map = ViewType.of(self.view), MapType.of(self.result)
        require(not self.tf32 or dtype_of(view).name == "f32", "can round only f32 to tf32")
        if self.im2col:
            require_im2col(self.im2col, view.rank)
            is_plain = map.rows == map.shape[-2] and not (self.cut or self.tf32)
            require(is_plain, "with `im2col` needs a box of pixels by channels, and neither `cut` nor `tf32`")
        if self.cut:
            require(self.cut.data < view.rank - 1, "can be cut along any axis of its view but the last")
            require(map.rank == view.rank + 1 and map.shape[0] == 1, "is cut, so its box needs a 1 in front")
        require(
            (view.rank, view.element) == (len(self.box), map.element),
            "needs a box of its view's rank and dtype",
        )


class BoxOp(Op):
    """One TMA instruction. It copies between the box of `map` at `at` and the shared tile from `origin` on.

    The box fills consecutive rows of one panel (a column of swizzle atoms). The last coordinate must be a
    multiple of 16 bytes, and the rows must start at a multiple of 128 bytes. Coordinates are truncated to 32
    bits.
    """

    map = operand_def(MapType)
    at = var_operand_def(IndexType)
    shared = operand_def(SharedType)
    origin = var_operand_def(IndexType)
    traits = traits_def(MemoryWriteEffect())

    def verify_box(self, boxes: int = 1) -> None:
        map, tile = MapType.of(self.map), SharedType.of(self.shared)
        offsets = (map.rank - 2) * (isinstance(self, LoadOp) and self.has_offsets)
        require(
            len(self.at) == map.rank + offsets,
            f"has {len(self.at)} coordinates for a map with {map.rank} axes",
        )
        require(tile.element == map.element, f"needs a shared tile of {map.element}")
        require(
            tile.swizzle_atom and tile.swizzle_atom.width == map.width,
            f"needs a shared tile in panels of {map.width} bytes",
        )
        require(len(self.origin) == 2, "needs two coordinates in the shared tile")
        rows = tile.shape[1 - tile.minor]
        require(map.rows * boxes <= rows, f"moves {map.rows * boxes} rows, and a panel has {rows}")


@define
class LoadOp(BoxOp):
    """One thread starts a TMA load. Out-of-bounds elements are zero, and the barrier counts the whole box.

    With `multicast`, the box is written to the same address in every block of the cluster, and signals the
    barrier of each. With `pair`, it is written to this block and signals the barrier of the pair's even
    block. With both, it is written to this block's counterpart in every pair, and signals each pair's even
    block. `once` is a hint that this memory will not be read again soon, so that L2 evicts it first.

        async_copy.load %map[%i, %j] into %shared[%i, %j] signal %full[%slot]
    """

    name = "async_copy.load"
    barriers = operand_def(BarriersType)
    slot = operand_def(i32)
    multicast = opt_prop_def(UnitAttr)
    pair = opt_prop_def(UnitAttr)
    once = opt_prop_def(UnitAttr)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        "$map `[` $at `]` `into` $shared `[` $origin `]` `signal` $barriers `[` $slot `]` "
        "(`multicast` $multicast^)? (`pair` $pair^)? (`once` $once^)?"
    )

    def __init__(
        self,
        map: SSAValue,
        at: Sequence[SSAValue],
        shared: SSAValue,
        origin: Sequence[SSAValue],
        barriers: SSAValue,
        slot: SSAValue,
        multicast: bool = False,
        pair: bool = False,
        once: bool = False,
    ) -> None:
        properties = {"multicast": flag(multicast), "pair": flag(pair), "once": flag(once)}
        super().__init__(operands=[map, at, shared, origin, barriers, slot], properties=properties)

    @property
    def has_offsets(self) -> bool:
        return isinstance(self.map.owner, TensorMapOp) and self.map.owner.im2col is not None

    def verify_(self) -> None:
        self.verify_box()
        require(
            not (self.has_offsets and self.properties.keys() & {"multicast", "pair", "once"}),
            "in im2col mode loads only for its own block, with no hint",
        )
        clustered = launch_of(self).cluster_size > 1
        require(clustered or not self.multicast, "can multicast only in a launch with a cluster")
        require_pair(self, self.pair)
        require(not (self.once and (self.multicast or self.pair)), "can be `once` only for its own block")


@define
class StoreOp(BoxOp):
    """One thread starts a TMA store, which skips out-of-bounds elements. No coordinate may be negative.

    With `banded`, one thread of every warp starts a store of that warp's rows. Warp w stores the box that
    lies w boxes further along the rows, both in the shared tile and along the map's second-to-last axis. With
    `rows`, the rows instead enumerate a window of those extents over the axes before the last.

    With `across`, warp w stores the box that lies w panels (columns of swizzle atoms) further along, if the
    tile has that panel. With `combine`, the store is a TMA reduction: a relaxed atomic on each element.

        async_copy.store %shared[%i, %j] into %map[%i, %j]
    """

    name = "async_copy.store"
    banded = opt_prop_def(UnitAttr)
    rows = opt_prop_def(Numbers)
    across = opt_prop_def(UnitAttr)
    combine = opt_prop_def(Word)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        f"$shared `[` $origin `]` `into` $map `[` $at `]` (`banded` $banded^)? {STACKED} (`across` $across^)?"
        f" {COMBINE}"
    )

    def __init__(
        self,
        shared: SSAValue,
        origin: Sequence[SSAValue],
        map: SSAValue,
        at: Sequence[SSAValue],
        banded: bool = False,
        rows: Sequence[int] = (),
        across: bool = False,
        combine: str | None = None,
    ) -> None:
        stack = Numbers(tuple(rows)) if len(rows) > 1 else None
        properties = {"banded": flag(banded), "rows": stack, "across": flag(across), "combine": word(combine)}
        super().__init__(operands=[map, at, shared, origin], properties=properties)

    @property
    def warp_extents(self) -> tuple[int, ...]:
        """The window that the boxes of a `banded` store fill together, along all axes but the map's last."""
        return self.rows.data if self.rows else (MapType.of(self.map).rows * role_of(self).warps.data,)

    def verify_(self) -> None:
        self.verify_box(role_of(self).warps.data if self.banded else 1)
        box = MapType.of(self.map)
        require(self.banded or not self.rows, "takes `rows` only if it is banded")
        require(not (self.banded and self.across), "is either `banded` or `across`")
        if self.combine:
            require_choice(self.combine, COMBINERS)
            dtypes = REDUCIBLE[self.combine.data]
            require(dtype_of(box).name in dtypes, f"can `{self.combine.data}` only {', '.join(dtypes)}")
        if self.banded:
            extents = self.warp_extents
            require(
                0 not in extents and box_of(extents, box.rows) == box.shape[-1 - len(extents) : -1],
                "is banded, so its box's rows must lie along the second-to-last axis, or be consecutive in "
                "`rows`",
            )


@define
class CpAsyncOp(CopyOp):
    """Start an asynchronous `tile.fetch`, using `cp.async` instructions that copy `pieces` bytes each.

    The view must be aligned to that size and be contiguous along the shared tile's minor axis. The window
    must start at a multiple of that size.

        async_copy.fetch %view[%i, %j] axes [0, 1] into %shared pieces 8
    """

    name = "async_copy.fetch"
    pieces = prop_def(Number)
    assembly_format = f"{WINDOW} {STACKED} `into` $shared `pieces` $pieces"

    def __init__(
        self,
        view: SSAValue,
        at: Sequence[SSAValue],
        axes: Sequence[int],
        shared: SSAValue,
        pieces: int,
        rows: Sequence[int] = (),
    ) -> None:
        super().__init__(view, at, axes, shared, rows)
        self.pieces = Number(pieces)

    def verify_(self) -> None:
        super().verify_()
        tile, pieces = SharedType.of(self.shared), self.pieces.data
        size = dtype_of(tile).bytes
        whole = pieces in (4, 8, 16) and pieces >= size and tile.shape[tile.minor] * size % pieces == 0
        require(whole, "needs pieces of 4, 8 or 16 bytes that hold whole elements and divide the tile's rows")
        require(pieces == 16 or not self.is_indexed, "needs pieces of 16 bytes beside tiles of indices")


@define
class SendOp(SharedAccessOp):
    """Start an asynchronous `tile.write` to a block of the cluster, whose barrier counts the bytes.

    Unlike a write followed by a cluster barrier, it does not wait for the sender's earlier accesses.

        async_copy.send %partial into %partials[%i] to %slot signal %full[%slot]
    """

    name = "async_copy.send"
    value = operand_def(RegType)
    barriers = operand_def(BarriersType)
    slot = operand_def(i32)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$value `into` $shared `[` $at `]` (`to` $peer^)? `signal` $barriers `[` $slot `]`"

    def __init__(
        self,
        value: SSAValue,
        shared: SSAValue,
        at: Sequence[SSAValue],
        peer: SSAValue,
        barriers: SSAValue,
        slot: SSAValue,
    ) -> None:
        super().__init__(operands=[shared, at, peer, value, barriers, slot])

    def verify_(self) -> None:
        self.verify_access(RegType.of(self.value))
        require(self.peer and launch_of(self).cluster_size > 1, "needs a peer, in a launch with a cluster")
        require(isinstance(self.barriers.owner, AllocOp), "needs the result of an mbarrier.alloc")
        require(dtype_of(self.value.type).bytes >= 4, "sends elements of 32 or 64 bits; convert them")


@define
class ArriveOp(BarrierOp):
    """Every thread arrives at the barrier once its earlier `async_copy.fetch` copies have completed.

    async_copy.arrive %full[%slot]
    """

    name = "async_copy.arrive"
    slot = operand_def(i32)
    assembly_format = "$barriers `[` $slot `]`"

    def __init__(self, barriers: SSAValue, slot: SSAValue) -> None:
        super().__init__(operands=[barriers, slot])


ANSWER = SharedType((4,), i32)


@define
class TryCancelOp(BarrierOp):
    """One thread tries to cancel a cluster of this launch that has not started, to take over its work.

    This is `try_cancel` of Blackwell's cluster launch control. The 16-byte response is written to every block
    of the cluster, and is counted on the barrier of each. After a request has failed, do not make another.

        async_copy.claim into %answer signal %full[%slot]
    """

    name = "async_copy.claim"
    answer = operand_def(ANSWER)
    slot = operand_def(i32)
    assembly_format = "`into` $answer `signal` $barriers `[` $slot `]`"

    def __init__(self, answer: SSAValue, barriers: SSAValue, slot: SSAValue) -> None:
        super().__init__(operands=[barriers, answer, slot])


@define
class QueryCancelOp(Op):
    """Every thread reads the response to `async_copy.claim`: the cancelled cluster's first block, or -1.

    %claimed = async_copy.claimed %answer
    """

    name = "async_copy.claimed"
    answer = operand_def(ANSWER)
    result = result_def(i32)
    traits = traits_def(MemoryReadEffect())
    assembly_format = "$answer"

    def __init__(self, answer: SSAValue) -> None:
        super().__init__(operands=[answer], result_types=[i32])

    def verify_(self) -> None:
        launch_of(self)


class GroupOp(Op):
    kind = prop_def(Word)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        require_choice(self.kind, GROUPS)
        launch_of(self)


@define
class CommitOp(GroupOp):
    """Every thread commits the `stores` or `fetches` that it has started as a group, which may be empty.

    async_copy.commit stores
    """

    name = "async_copy.commit"
    assembly_format = "$kind"

    def __init__(self, kind: str) -> None:
        super().__init__(properties={"kind": Word(kind)})


@define
class WaitOp(GroupOp):
    """Every thread waits until at most `pending` of its latest groups are still in flight.

    The `fetches` of the other groups have then been written to shared memory. Their `stores` have finished
    reading shared memory, and reach global memory by the end of the kernel; with `complete`, they have
    reached it. Other threads can rely on this only after a `warp.sync`.

        async_copy.wait stores pending 1
    """

    name = "async_copy.wait"
    pending = prop_def(Number)
    complete = opt_prop_def(UnitAttr)
    assembly_format = "$kind `pending` $pending (`complete` $complete^)?"

    def __init__(self, kind: str, pending: int, complete: bool = False) -> None:
        properties = {"kind": Word(kind), "pending": Number(pending), "complete": flag(complete)}
        super().__init__(properties=properties)


@define
class FenceOp(OrderingOp):
    """The proxy fence, which must separate a thread's write to shared memory from a read by TMA or wgmma.

    With `global`, it instead orders the thread's accesses to global memory with TMA's, in both directions.

        async_copy.fence
    """

    name = "async_copy.fence"
    global_memory = opt_prop_def(UnitAttr)
    assembly_format = "(`global` $global_memory^)?"

    def __init__(self, global_memory: bool = False) -> None:
        super().__init__()
        self.global_memory = flag(global_memory)


AsyncCopy = Dialect(
    "async_copy",
    [
        TensorMapOp,
        LoadOp,
        StoreOp,
        CpAsyncOp,
        SendOp,
        ArriveOp,
        TryCancelOp,
        QueryCancelOp,
        CommitOp,
        WaitOp,
        FenceOp,
    ],
    [MapType],
)
