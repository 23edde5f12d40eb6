"""The `async_copy` dialect: copies that go on after the op that starts them, by TMA or by `cp.async`.

The tensor map is made in the host plan; the other examples stand in a `host.launch`. They use these values:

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
from ..hardware.shared_layout import PANEL_WIDTHS
from ..hardware.stacking import box_of
from .definition import Number, Numbers, Op, Word, define, flag, require, require_choice
from .mbarrier import AllocOp, BarrierOp, BarriersType
from .tile import CopyOp, RegType, SharedType, ViewType, format_of
from .tile.memory import WINDOW
from .tile.shared import STACKED, SharedAccess
from .tile.types import Shaped, define_shaped
from .warp import OrderingOp, launch_of, require_pair, role_of

GROUPS = ("stores", "fetches")


@define_shaped
class MapType(Shaped[int, None]):
    """A tensor map, with the shape of the box that one copy moves. A row of the box fills one panel.

    !async_copy.map<1x128x64xbf16>
    """

    name = "async_copy.map"

    @property
    def width(self) -> int:
        """The bytes in a row of the box, which is also the width of its swizzle (16 meaning none)."""
        return self.shape[-1] * format_of(self).bytes

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    def verify(self) -> None:
        self.verify_tile()
        require(self.rank <= MAX_MAP_RANK, f"a tensor map has at most {MAX_MAP_RANK} axes")
        require(max(self.shape) <= MAX_BOX_EXTENT, f"a box's extents are at most {MAX_BOX_EXTENT}")
        require(
            self.width in PANEL_WIDTHS, f"a box's rows have one of {PANEL_WIDTHS} bytes, not {self.width}"
        )


@define
class TensorMapOp(Op):
    """Describe a view to TMA, in the host plan. The view must fit `align 16` with its last axis as the unit.

    A map that is `cut` along an axis of extent n serves every view that ends early along it. It has one more
    axis, in front, whose coordinate `end` is from 0 to n. Along the cut axis `n - end + i` then stands for i,
    so that TMA takes all from `end` on as outside. No box may begin at a negative i.

        %map = async_copy.tensor_map %view : !async_copy.map<16x64xbf16>
        %prefixes = async_copy.tensor_map %view cut 0 : !async_copy.map<1x16x64xbf16>
    """

    name = "async_copy.tensor_map"
    view = operand_def(ViewType)
    cut = opt_prop_def(Number)
    result = result_def(MapType)
    traits = traits_def(NoMemoryEffect())
    assembly_format = "$view (`cut` $cut^)? `:` type($result)"

    def __init__(self, view: SSAValue, box: Sequence[int], cut: int | None = None) -> None:
        """`box` has an extent for each axis of the view."""
        type = MapType(box if cut is None else [1, *box], ViewType.of(view).element)
        properties = {"cut": None if cut is None else Number(cut)}
        super().__init__(operands=[view], result_types=[type], properties=properties)

    @property
    def box(self) -> tuple[int, ...]:
        """Along the view's own axes."""
        return MapType.of(self.result).shape[self.cut is not None :]

    def verify_(self) -> None:
        view, map = ViewType.of(self.view), MapType.of(self.result)
        if self.cut:
            require(self.cut.data < view.rank - 1, "can be cut along any axis of its view but the last")
            require(map.rank == view.rank + 1 and map.shape[0] == 1, "is cut, so its box needs a 1 in front")
        require(
            (view.rank, view.element) == (len(self.box), map.element),
            "needs a box of its view's rank and format",
        )


class BoxOp(Op):
    """One TMA instruction: the box of `map` at `at`, and the rows of one panel from the element `origin`.

    The last coordinate is a multiple of 16 bytes, and the rows start at a multiple of 128 bytes.
    Coordinates are cut to 32 bits.
    """

    map = operand_def(MapType)
    at = var_operand_def(IndexType)
    shared = operand_def(SharedType)
    origin = var_operand_def(IndexType)
    traits = traits_def(MemoryWriteEffect())

    def verify_box(self, boxes: int = 1) -> None:
        map, tile = MapType.of(self.map), SharedType.of(self.shared)
        require(len(self.at) == map.rank, f"has {len(self.at)} coordinates for a map with {map.rank} axes")
        require(tile.element == map.element, f"needs a shared tile of {map.element}")
        require(
            tile.panels and tile.panels.width == map.width,
            f"needs a shared tile in panels of {map.width} bytes",
        )
        require(len(self.origin) == 2, "needs two coordinates in the shared tile")
        rows = tile.shape[1 - tile.minor]
        require(map.rows * boxes <= rows, f"moves {map.rows * boxes} rows, and a panel has {rows}")


@define
class LoadOp(BoxOp):
    """One thread starts a TMA load. What is outside the view lands as zeros; the barrier gets the whole box.

    A `multicast` lands at the same place in every block of the cluster, and signals the barrier of each.
    A load for a `pair` lands in this block, and signals the barrier of the pair's even block. With both,
    it lands in the same half of every pair, and signals the even block of each.
    `once` is a hint that nothing will read this memory again soon, so L2 should drop it first.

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

    def verify_(self) -> None:
        self.verify_box()
        clustered = launch_of(self).cluster_size > 1
        require(clustered or not self.multicast, "can multicast only in a launch with a cluster")
        require_pair(self, self.pair)
        require(not (self.once and (self.multicast or self.pair)), "can be `once` only for its own block")


@define
class StoreOp(BoxOp):
    """One thread starts a TMA store, which skips what is past the view. No coordinate may be negative.

    With `banded`, one thread of every warp starts one: warp w moves the box that lies w boxes further along
    the rows, both in the panel and along the map's last axis but one. With `rows`, they count instead through
    a window of those extents along the axes before the last. With `across`, warp w moves the box that lies
    w panels further, if the tile has that panel.

        async_copy.store %shared[%i, %j] into %map[%i, %j]
    """

    name = "async_copy.store"
    banded = opt_prop_def(UnitAttr)
    rows = opt_prop_def(Numbers)
    across = opt_prop_def(UnitAttr)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        f"$shared `[` $origin `]` `into` $map `[` $at `]` (`banded` $banded^)? {STACKED} (`across` $across^)?"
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
    ) -> None:
        stack = Numbers(tuple(rows)) if len(rows) > 1 else None
        properties = {"banded": flag(banded), "rows": stack, "across": flag(across)}
        super().__init__(operands=[map, at, shared, origin], properties=properties)

    @property
    def band_extents(self) -> tuple[int, ...]:
        """The window that the boxes of a banded store fill, along the axes before the map's last."""
        return self.rows.data if self.rows else (MapType.of(self.map).rows * role_of(self).warps.data,)

    def verify_(self) -> None:
        self.verify_box(role_of(self).warps.data if self.banded else 1)
        box = MapType.of(self.map)
        require(self.banded or not self.rows, "takes `rows` only if it is banded")
        require(not (self.banded and self.across), "is either `banded` or `across`")
        if self.banded:
            extents = self.band_extents
            require(
                0 not in extents and box_of(extents, box.rows) == box.shape[-1 - len(extents) : -1],
                "is banded, so its box's rows must lie along the last axis but one, or run on in `rows`",
            )


@define
class FetchOp(CopyOp):
    """Start `tile.fetch` with `cp.async`, in pieces of so many bytes.

    The view must fit that alignment, with its unit axis along the shared tile's minor axis, and the window
    must start at a multiple of it.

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
        size = format_of(tile).bytes
        whole = pieces in (4, 8, 16) and pieces >= size and tile.shape[tile.minor] * size % pieces == 0
        require(whole, "needs pieces of 4, 8 or 16 bytes that hold whole elements and divide the tile's rows")


@define
class SendOp(SharedAccess):
    """Start `tile.write` to a block of the cluster, whose barrier gets the bytes as they land.

    Unlike a write and a cluster barrier, it waits for none of the sender's earlier accesses.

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
        require(format_of(self.value.type).bytes >= 4, "sends elements of 32 or 64 bits; convert them")


@define
class ArriveOp(BarrierOp):
    """Every thread arrives at the barrier once its earlier `async_copy.fetch` pieces have landed.

    async_copy.arrive %full[%slot]
    """

    name = "async_copy.arrive"
    slot = operand_def(i32)
    assembly_format = "$barriers `[` $slot `]`"

    def __init__(self, barriers: SSAValue, slot: SSAValue) -> None:
        super().__init__(operands=[barriers, slot])


ANSWER = SharedType((4,), i32)


@define
class ClaimOp(BarrierOp):
    """One thread asks to take over a cluster of this launch that has not started. Ask no more once refused.

    The answer lands in every block of the cluster, and gives its 16 bytes to the barrier of each.

        async_copy.claim into %answer signal %full[%slot]
    """

    name = "async_copy.claim"
    answer = operand_def(ANSWER)
    slot = operand_def(i32)
    assembly_format = "`into` $answer `signal` $barriers `[` $slot `]`"

    def __init__(self, answer: SSAValue, barriers: SSAValue, slot: SSAValue) -> None:
        super().__init__(operands=[barriers, answer, slot])


@define
class ClaimedOp(Op):
    """Every thread reads an answer: the first block of the cluster that was taken over, or -1 if none was.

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
    """Every thread closes a group of the `stores` or `fetches` that it has started. It may be empty.

    async_copy.commit stores
    """

    name = "async_copy.commit"
    assembly_format = "$kind"

    def __init__(self, kind: str) -> None:
        super().__init__(properties={"kind": Word(kind)})


@define
class WaitOp(GroupOp):
    """Every thread waits for all its groups but the latest `pending`. It takes a `warp.sync` to tell others.

    Fetches have then landed. Stores have read their shared memory, and reach global memory by the end
    of the kernel.

        async_copy.wait stores pending 1
    """

    name = "async_copy.wait"
    pending = prop_def(Number)
    assembly_format = "$kind `pending` $pending"

    def __init__(self, kind: str, pending: int) -> None:
        super().__init__(properties={"kind": Word(kind), "pending": Number(pending)})


@define
class FenceOp(OrderingOp):
    """The proxy fence. It must lie between a thread's write to shared memory and a read by TMA or wgmma.

    async_copy.fence
    """

    name = "async_copy.fence"


AsyncCopy = Dialect(
    "async_copy",
    [
        TensorMapOp,
        LoadOp,
        StoreOp,
        FetchOp,
        SendOp,
        ArriveOp,
        ClaimOp,
        ClaimedOp,
        CommitOp,
        WaitOp,
        FenceOp,
    ],
    [MapType],
)
