"""The `channel` dialect: a ring buffer whose stages pass between a producer role and a consumer role.

The IR calls each pipeline stage a slot. A channel says only which role owns a slot; `async-lower-channels`
derives the barriers and their phases. The ops belong in a `host.launch`. The examples use this value:

    %ring: !tile.shared<64x64xbf16, panels 128 along 1>
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr, i32
from xdsl.ir import Dialect, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition, operand_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import MemoryAllocEffect, MemoryWriteEffect

from .definition import Number, Op, Word, define, require, require_choice
from .host import LaunchOp
from .tensor_memory import TensorType
from .tile import SharedType

SIDES = ("producer", "consumer")


@irdl_attr_definition
class RingType(ParametrizedAttribute, TypeAttribute):
    """The type of a channel."""

    name = "channel.ring"


@define
class CreateOp(Op):
    """Create a channel of `depth` stages over buffers in shared or tensor memory.

    At first the producer owns every slot.

    %tiles = channel.create "tiles" depth 4 over (%ring)
    """

    name = "channel.create"
    label = prop_def(StringAttr)
    depth = prop_def(Number)
    buffers = var_operand_def(SharedType | TensorType)
    result = result_def(RingType)
    traits = traits_def(MemoryAllocEffect())
    assembly_format = "$label `depth` $depth `over` ` ` `(` $buffers `)`"

    def __init__(self, label: str, depth: int, buffers: Sequence[SSAValue]) -> None:
        properties = {"label": StringAttr(label), "depth": Number(depth)}
        super().__init__(operands=[buffers], result_types=[RingType()], properties=properties)

    def verify_(self) -> None:
        require(isinstance(self.parent_op(), LaunchOp), "must be directly in a host.launch")
        require(self.depth.data > 0, "needs a depth of at least 1")


class HandoverOp(Op):
    channel = operand_def(RingType)
    side = prop_def(Word)
    traits = traits_def(MemoryWriteEffect())

    @property
    def creation(self) -> CreateOp:
        owner = self.channel.owner
        require(isinstance(owner, CreateOp), "needs the result of a channel.create")
        assert isinstance(owner, CreateOp)
        return owner

    def verify_(self) -> None:
        require_choice(self.side, SIDES)
        _ = self.creation


@define
class AcquireOp(HandoverOp):
    """Wait until the other side has released this side's next slot, and return the slot's index.

    %slot = channel.acquire %tiles as producer
    """

    name = "channel.acquire"
    result = result_def(i32)
    assembly_format = "$channel `as` $side"

    def __init__(self, channel: SSAValue, side: str) -> None:
        super().__init__(operands=[channel], result_types=[i32], properties={"side": Word(side)})


@define
class ReleaseOp(HandoverOp):
    """Pass a slot to the other side, and order this role's accesses to it before that side's.

    Slots must be released in the order in which they were acquired.

    channel.release %tiles[%slot] as producer
    """

    name = "channel.release"
    slot = operand_def(i32)
    assembly_format = "$channel `[` $slot `]` `as` $side"

    def __init__(self, channel: SSAValue, slot: SSAValue, side: str) -> None:
        super().__init__(operands=[channel, slot], properties={"side": Word(side)})


Channel = Dialect("channel", [CreateOp, AcquireOp, ReleaseOp], [RingType])
