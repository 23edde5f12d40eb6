"""The `mbarrier` dialect: barriers in shared memory that count arrivals and transferred bytes.

A barrier goes through a sequence of phases. A phase completes when all its arrivals have happened and all the
bytes that it expects have been written. The ops belong in a `host.launch`. The examples use these values:

    %slot: i32, %parity: i32
"""

from xdsl.dialects.builtin import StringAttr, UnitAttr, i32
from xdsl.ir import Dialect, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import MemoryAllocEffect, MemoryWriteEffect

from .definition import Number, Op, Word, define, flag, number, number_or, require, require_choice
from .warp import OrderingOp, launch_of

BARRIER_BYTES = 8
MAX_COUNT = 2**20 - 1  # The most arrivals, and the most bytes, that a phase can wait for.
ARRIVERS = ("role", "warp", "thread")


@irdl_attr_definition
class BarriersType(ParametrizedAttribute, TypeAttribute):
    """An array of barriers in shared memory."""

    name = "mbarrier.row"


@define
class AllocOp(Op):
    """Allocate an array of barriers, one for each slot. `async-allocate-shared` assigns its byte offset.

    %full = mbarrier.alloc "full" slots 4
    """

    name = "mbarrier.alloc"
    label = prop_def(StringAttr)
    slots = prop_def(Number)
    offset = opt_prop_def(Number)
    result = result_def(BarriersType)
    traits = traits_def(MemoryAllocEffect())
    assembly_format = "$label `slots` $slots (`offset` $offset^)?"

    def __init__(self, label: str, slots: int) -> None:
        properties = {"label": StringAttr(label), "slots": Number(slots)}
        super().__init__(result_types=[BarriersType()], properties=properties)

    @property
    def bytes(self) -> int:
        return self.slots.data * BARRIER_BYTES

    def verify_(self) -> None:
        launch_of(self)
        require(self.slots.data > 0, "needs at least one slot")
        require(
            number_or(self.offset, 0) % BARRIER_BYTES == 0, f"needs an offset divisible by {BARRIER_BYTES}"
        )


class BarrierOp(Op):
    barriers = operand_def(BarriersType)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        require(isinstance(self.barriers.owner, AllocOp), "needs the result of an mbarrier.alloc")


def _require_count(count: int, what: str) -> None:
    require(0 < count <= MAX_COUNT, f"has {count} {what}, but a phase tracks 1 to {MAX_COUNT}")


@define
class InitOp(BarrierOp):
    """One thread initialises each barrier of the array to phase 0. Synchronise before other threads use them.

    If `fallback` is given, it replaces `arrivals` in a cluster that runs at the launch's fallback size.

        mbarrier.init %full arrivals 1
    """

    name = "mbarrier.init"
    arrivals = prop_def(Number)
    fallback = opt_prop_def(Number)
    assembly_format = "$barriers `arrivals` $arrivals (`fallback` $fallback^)?"

    def __init__(self, barriers: SSAValue, arrivals: int, fallback: int | None = None) -> None:
        properties = {
            "arrivals": Number(arrivals),
            "fallback": None if fallback == arrivals else number(fallback),
        }
        super().__init__(operands=[barriers], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        _require_count(self.arrivals.data, "arrivals")
        if self.fallback:
            _require_count(self.fallback.data, "arrivals")
            require(launch_of(self).fallback, "can have a fallback only in a launch that has one")


@define
class FenceOp(OrderingOp):
    """Make earlier `mbarrier.init` ops visible to the cluster at the next cluster barrier, even a relaxed
    one.

    mbarrier.fence
    """

    name = "mbarrier.fence"


@define
class ExpectOp(BarrierOp):
    """One thread keeps the current phase open until `bytes` more bytes are written. This is not an arrival.

    mbarrier.expect %full[%slot] bytes 16384
    """

    name = "mbarrier.expect"
    slot = operand_def(i32)
    bytes = prop_def(Number)
    assembly_format = "$barriers `[` $slot `]` `bytes` $bytes"

    def __init__(self, barriers: SSAValue, slot: SSAValue, bytes: int) -> None:
        super().__init__(operands=[barriers, slot], properties={"bytes": Number(bytes)})

    def verify_(self) -> None:
        super().verify_()
        _require_count(self.bytes.data, "bytes")


@define
class ArriveOp(BarrierOp):
    """Arrive once per `role` (its first warp does), per `warp` or per `thread`.

    An arrival releases the earlier accesses of the whole warp that makes it. With `expect`, each arrival
    first adds that many bytes to those that the phase expects. By default it arrives at this block's barrier.
    With `to`, it arrives at the barrier of that block of the cluster, and with `everywhere` at those of all
    blocks.

        mbarrier.arrive %full[%slot] per role expect 32768
    """

    name = "mbarrier.arrive"
    slot = operand_def(i32)
    peer = opt_operand_def(i32)
    per = prop_def(Word)
    expect = opt_prop_def(Number)
    everywhere = opt_prop_def(UnitAttr)
    assembly_format = (
        "$barriers `[` $slot `]` `per` $per (`expect` $expect^)? (`to` $peer^)? (`everywhere` $everywhere^)?"
    )

    def __init__(
        self,
        barriers: SSAValue,
        slot: SSAValue,
        per: str,
        expect: int | None = None,
        peer: SSAValue | None = None,
        everywhere: bool = False,
    ) -> None:
        properties = {"per": Word(per), "expect": number(expect), "everywhere": flag(everywhere)}
        super().__init__(operands=[barriers, slot, peer], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        require_choice(self.per, ARRIVERS)
        _require_count(number_or(self.expect, 1), "bytes")
        choices = sum(x is not None for x in (self.expect, self.peer, self.everywhere))
        require(choices <= 1, "takes at most one of `expect`, `to` and `everywhere`")
        require(
            not (self.everywhere and launch_of(self).fallback),
            "cannot go `everywhere` in a launch with a fallback; arrive at each of `warp.ranks` blocks",
        )


@define
class WaitOp(BarrierOp):
    """Every thread waits until the latest phase of this parity has completed.

    On a newly initialised barrier, a wait for parity 1 returns at once.

    mbarrier.wait %full[%slot] parity %parity
    """

    name = "mbarrier.wait"
    slot = operand_def(i32)
    parity = operand_def(i32)
    assembly_format = "$barriers `[` $slot `]` `parity` $parity"

    def __init__(self, barriers: SSAValue, slot: SSAValue, parity: SSAValue) -> None:
        super().__init__(operands=[barriers, slot, parity])


MBarrier = Dialect("mbarrier", [AllocOp, InitOp, FenceOp, ExpectOp, ArriveOp, WaitOp], [BarriersType])
