"""Ops through which blocks communicate in global memory: atomics, and a wait on a counter.

A release makes the accesses before it visible to the whole GPU. An acquire that reads the released value
orders all accesses after it behind those. In a `tile.grid` this holds for the whole block. In a `host.launch`
it holds for the threads that perform the atomic, and a `warp.sync` extends it to the rest of their role.

A signal and a wait may have `system` scope, which extends their order to other GPUs and to the host.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import AttrSizedOperandSegments, operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect

from ..definition import Word, define, require, require_choice, word
from .functions import INTEGERS
from .memory import INDEXED, IndexedOp, require_atomic
from .types import RegType, ViewType, dtype_of, is_scalar

ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange")
ORDERS = ("relaxed", "acquire", "release", "acq_rel")

_ORDER = "(`order` $order^)? (`system` $system^)?"


class AtomicAccess(IndexedOp):
    """An atomic access to each indexed element. With no `order`, it has the strongest order that the op
    allows.

    Where a layout replicates an element, only the first replica performs the access and gets the old value.
    """

    order = opt_prop_def(Word)
    system = opt_prop_def(UnitAttr)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    # Even an atomic load has a write effect, so that no two loads are merged across it.
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    @property
    def writes(self) -> bool:
        return isinstance(self, AtomicOp | AtomicCasOp)

    @property
    def acquires(self) -> bool:
        return self.order is None or self.order.data in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.writes and (self.order is None or self.order.data in ("release", "acq_rel"))

    def verify_(self) -> None:
        if self.order:
            require_choice(self.order, ORDERS if self.writes else ORDERS[:2])
        if self.system:
            waits = isinstance(self, WaitOp) and self.acquires
            signals = isinstance(self, AtomicOp) and self.is_signal and self.order == Word("release")
            require(
                waits or signals, "can have `system` scope only as a wait, or as a release of one counter"
            )


@define
class AtomicOp(AtomicAccess):
    """Atomically combine each value with the indexed element, and return the old value (0 where masked off).

    The `order` is `relaxed`, `acquire`, `release` or, by default, `acq_rel`.

        %before = tile.atomic add %picked, %view[%j, %indices] order relaxed : !tile.reg<64xbf16>
    """

    name = "tile.atomic"
    value = operand_def()
    function = prop_def(Word)
    result = result_def()
    assembly_format = f"$function $value `,` {INDEXED} {_ORDER} `:` type($result)"

    def __init__(
        self,
        function: str,
        value: SSAValue,
        view: SSAValue,
        indices: Sequence[SSAValue],
        mask: SSAValue | None = None,
        order: str | None = None,
    ) -> None:
        properties = {"function": Word(function), "order": word(order)}
        super().__init__(
            operands=[view, indices, mask, value], result_types=[value.type], properties=properties
        )

    @property
    def is_signal(self) -> bool:
        """Whether it adds to one integer, and nothing uses the old value."""
        counts = is_scalar(self.value.type) and dtype_of(self.value.type).kind in INTEGERS
        return self.function.data == "add" and counts and not self.result.first_use

    def verify_(self) -> None:
        super().verify_()
        require_choice(self.function, ATOMICS)
        self.verify_indexed(self.value.type)
        require(self.result.type == self.value.type, f"gives the type of its value, {self.value.type}")
        require_atomic(self.function.data, self.view.type)


@define
class AtomicCasOp(AtomicAccess):
    """Compare and swap: write each value if the indexed element has the expected bits.

    The result is the old value, or 0 where the mask is false.

    %held = tile.atomic_cas %slot, %slot, %counters[%i] : i32
    """

    name = "tile.atomic_cas"
    expected = operand_def()
    value = operand_def()
    result = result_def()
    assembly_format = f"$expected `,` $value `,` {INDEXED} {_ORDER} `:` type($result)"

    def __init__(
        self,
        expected: SSAValue,
        value: SSAValue,
        view: SSAValue,
        indices: Sequence[SSAValue],
        mask: SSAValue | None = None,
        order: str | None = None,
    ) -> None:
        super().__init__(
            operands=[view, indices, mask, expected, value],
            result_types=[value.type],
            properties={"order": word(order)},
        )

    def verify_(self) -> None:
        super().verify_()
        self.verify_indexed(self.value.type)
        same = self.result.type == self.expected.type == self.value.type
        require(same, f"expects and gives the type of its value, {self.value.type}")
        require_atomic("cas", self.view.type)


@define
class AtomicLoadOp(AtomicAccess):
    """Atomically read the indexed elements (0 where masked off). The default order is `acquire`.

    %flag = tile.atomic_load %counters[%i] : i32
    """

    name = "tile.atomic_load"
    result = result_def()
    assembly_format = f"{INDEXED} {_ORDER} `:` type($result)"

    def __init__(
        self, view: SSAValue, indices: Sequence[SSAValue], shape: Sequence[int], mask: SSAValue | None = None
    ) -> None:
        element = ViewType.of(view).element
        type = RegType(shape, element) if shape else element
        super().__init__(operands=[view, indices, mask], result_types=[type])

    def verify_(self) -> None:
        super().verify_()
        self.verify_indexed(self.result.type)


@define
class WaitOp(AtomicAccess):
    """Wait until a counter is at least `count`, with acquire order. In a `host.launch` the whole role waits.

    tile.wait %counters[%i] until %slot
    """

    name = "tile.wait"
    count = operand_def()
    assembly_format = f"{INDEXED} `until` $count {_ORDER}"

    def __init__(self, view: SSAValue, indices: Sequence[SSAValue], count: SSAValue) -> None:
        super().__init__(operands=[view, indices, None, count])

    def verify_(self) -> None:
        super().verify_()
        require(is_scalar(self.count.type) and not self.mask, "takes one scalar count, and no mask")
        self.verify_indexed(self.count.type)
        dtype = dtype_of(self.view.type)
        require(dtype.kind in INTEGERS and dtype.bytes >= 4, "needs a counter of 32 or 64 integer bits")
