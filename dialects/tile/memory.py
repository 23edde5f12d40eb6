"""Ops that move elements between global memory, shared memory and registers.

A window of a view starts at the coordinates `at`, one per axis of the view. Axis i of the tile runs along
the view's axis `axes[i]`; the other coordinates stay fixed. Any part of a window may lie outside the view,
on either side: reads give the fill there, and writes are dropped.
"""

from collections.abc import Sequence
from math import prod

from xdsl.dialects.builtin import IndexType, StringAttr, UnitAttr, i1, i32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryAllocEffect, MemoryReadEffect, MemoryWriteEffect, Pure

from ...hardware.stacking import can_stack
from ..definition import Number, Numbers, Op, Word, define, flag, number_or, require, require_choice
from .functions import BITS, INTEGERS
from .types import RegType, SharedType, ViewType, element_of, format_of, is_scalar, shape_of

WINDOW = "$view `[` $at `]` `axes` $axes"
STACKED = "(`rows` $rows^)?"
ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange")


def _require_elements(tile: Attribute, memory: Attribute) -> None:
    same = element_of(tile) == element_of(memory)
    require(
        same, f"has {element_of(tile)} on one side and {element_of(memory)} on the other; use tile.convert"
    )


def _require_held(type: Attribute) -> None:
    require(isinstance(type, RegType) or is_scalar(type), f"needs a register tile or a scalar, not {type}")


class WindowOp(Op):
    """An access to a window of a view."""

    view = operand_def(ViewType)
    at = var_operand_def(IndexType)
    axes = prop_def(Numbers)

    @property
    def tile(self) -> SSAValue:
        """What the window is read into or written from."""
        raise NotImplementedError

    @property
    def extents(self) -> tuple[int, ...]:
        """The window's, along each of `axes`."""
        return shape_of(self.tile.type)

    def verify_(self) -> None:
        rank, axes = ViewType.of(self.view).rank, self.axes.data
        require(len(self.at) == rank, f"has {len(self.at)} coordinates for a view with {rank} axes")
        distinct = len(set(axes)) == len(axes) == len(self.extents) and all(a < rank for a in axes)
        require(distinct, f"needs a different axis of the view, below {rank}, for each axis of the tile")
        _require_elements(self.tile.type, self.view.type)


@define
class LoadOp(WindowOp):
    """Read a window into registers, or one element into a scalar. The fill is zero unless given.

    %x = tile.load %view[%i, %j] axes [0, 1] : !tile.reg<64x64xbf16>
    """

    name = "tile.load"
    fill = opt_operand_def()
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryReadEffect())
    assembly_format = f"{WINDOW} (`fill` $fill^)? `:` type($result)"

    def __init__(
        self,
        view: SSAValue,
        at: Sequence[SSAValue],
        axes: Sequence[int],
        shape: Sequence[int],
        fill: SSAValue | None = None,
    ) -> None:
        element = ViewType.of(view).element
        type = RegType(shape, element) if shape else element
        super().__init__(
            operands=[view, at, fill], result_types=[type], properties={"axes": Numbers(tuple(axes))}
        )

    @property
    def tile(self) -> SSAValue:
        return self.result

    def verify_(self) -> None:
        super().verify_()
        _require_held(self.result.type)
        element = element_of(self.result.type)
        require(not self.fill or self.fill.type == element, f"needs a scalar {element} as its fill")


@define
class StoreOp(WindowOp):
    """Write a register tile to a window, or a scalar to one element.

    tile.store %x, %view[%i, %j] axes [0, 1]
    """

    name = "tile.store"
    value = operand_def()
    traits = traits_def(MemoryWriteEffect())
    assembly_format = f"$value `,` {WINDOW}"

    def __init__(self, value: SSAValue, view: SSAValue, at: Sequence[SSAValue], axes: Sequence[int]) -> None:
        super().__init__(operands=[view, at, value], properties={"axes": Numbers(tuple(axes))})

    @property
    def tile(self) -> SSAValue:
        return self.value

    def verify_(self) -> None:
        super().verify_()
        _require_held(self.value.type)


class IndexedOp(Op):
    """An access to elements named one by one: per axis of the view, an integer tile or scalar.

    Where the mask is false nothing is touched. Elsewhere an index outside the view is an error: the access
    is skipped, and the run reports it.
    """

    view = operand_def(ViewType)
    indices = var_operand_def()
    mask = opt_operand_def()

    def verify_indexed(self, type: Attribute) -> None:
        rank = ViewType.of(self.view).rank
        require(len(self.indices) == rank, f"has {len(self.indices)} indices for a view with {rank} axes")
        require(all(format_of(x.type).kind in INTEGERS for x in self.indices), "needs integers as indices")
        require(not self.mask or element_of(self.mask.type) == i1, "needs a mask of i1")
        for operand in self.operands[1:]:
            _require_held(operand.type)
            fits = shape_of(operand.type) in ((), shape_of(type))
            require(
                fits, f"needs scalars or tiles of shape {shape_of(type)}, not {operand.type}; broadcast it"
            )
        _require_held(type)
        _require_elements(type, self.view.type)


INDEXED = "$view `[` $indices `]` (`mask` $mask^)?"


@define
class GatherOp(IndexedOp):
    """Read the named elements. Masked ones are the fill, a tile or a scalar, or zero.

    %picked = tile.gather %view[%i, %indices] : !tile.reg<64xbf16>
    """

    name = "tile.gather"
    fill = opt_operand_def()
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryReadEffect())
    assembly_format = f"{INDEXED} (`fill` $fill^)? `:` type($result)"

    def __init__(
        self,
        view: SSAValue,
        indices: Sequence[SSAValue],
        shape: Sequence[int],
        mask: SSAValue | None = None,
        fill: SSAValue | None = None,
    ) -> None:
        element = ViewType.of(view).element
        type = RegType(shape, element) if shape else element
        super().__init__(operands=[view, indices, mask, fill], result_types=[type])

    def verify_(self) -> None:
        self.verify_indexed(self.result.type)
        if self.fill:
            _require_elements(self.fill.type, self.view.type)


@define
class ScatterOp(IndexedOp):
    """Write the named elements. Of two writes to one element, either may stay.

    tile.scatter %picked, %view[%j, %indices]
    """

    name = "tile.scatter"
    value = operand_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = f"$value `,` {INDEXED}"

    def __init__(
        self, value: SSAValue, view: SSAValue, indices: Sequence[SSAValue], mask: SSAValue | None = None
    ) -> None:
        super().__init__(operands=[view, indices, mask, value])

    def verify_(self) -> None:
        self.verify_indexed(self.value.type)


@define
class AtomicOp(IndexedOp):
    """Combine each value with the named element, once and indivisibly, and give what was there (masked: 0).

    It orders no other access. Where a layout replicates an element, only the first replica acts and
    gets the old value.

        %before = tile.atomic add %picked, %view[%j, %indices] : !tile.reg<64xbf16>
    """

    name = "tile.atomic"
    value = operand_def()
    function = prop_def(Word)
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    assembly_format = f"$function $value `,` {INDEXED} `:` type($result)"

    def __init__(
        self,
        function: str,
        value: SSAValue,
        view: SSAValue,
        indices: Sequence[SSAValue],
        mask: SSAValue | None = None,
    ) -> None:
        properties = {"function": Word(function)}
        super().__init__(
            operands=[view, indices, mask, value], result_types=[value.type], properties=properties
        )

    def verify_(self) -> None:
        require_choice(self.function, ATOMICS)
        self.verify_indexed(self.value.type)
        require(self.result.type == self.value.type, f"gives the type of its value, {self.value.type}")
        function, format = self.function.data, format_of(self.view.type)
        wide = format.bytes >= 4 and (format.kind in BITS or function not in ("and", "or", "xor"))
        require(
            wide or (function == "add" and format.name in ("f16", "bf16")),
            f"has no `{function}` on {format.name}; "
            "atomics take 32 and 64 bits, and `add` takes f16 and bf16 too",
        )


@define
class AllocOp(Op):
    """A buffer in the block's shared memory, of one or more slots. The result is slot 0, not yet written.

    `async-allocate-shared` gives it a byte offset. A `managed` buffer is the compiler's own: it may share
    memory with others, and `async-insert-fences` orders the accesses to it and then drops the word.

        %ring = tile.alloc "a" slots 2 : !tile.shared<64x64xbf16, panels 128 along 1>
    """

    name = "tile.alloc"
    label = prop_def(StringAttr)
    slots = opt_prop_def(Number)
    offset = opt_prop_def(Number)
    managed = opt_prop_def(UnitAttr)
    result = result_def(SharedType)
    traits = traits_def(MemoryAllocEffect())
    assembly_format = (
        "$label (`slots` $slots^)? (`offset` $offset^)? (`managed` $managed^)? `:` type($result)"
    )

    def __init__(self, label: str, type: SharedType, slots: int = 1, managed: bool = False) -> None:
        properties = {
            "label": StringAttr(label),
            "slots": Number(slots) if slots != 1 else None,
            "managed": flag(managed),
        }
        super().__init__(result_types=[type], properties=properties)

    @property
    def bytes(self) -> int:
        return number_or(self.slots, 1) * SharedType.of(self.result).bytes

    def verify_(self) -> None:
        alignment = SharedType.of(self.result).alignment
        require(number_or(self.slots, 1) > 0, "needs at least one slot")
        require(
            number_or(self.offset, 0) % alignment == 0, f"needs an offset that is a multiple of {alignment}"
        )


@define
class SlotOp(Op):
    """One slot of a buffer, as a tile of the buffer's type or of any other that fits in it.

    %shared = tile.slot %ring[%slot] : !tile.shared<64x64xbf16, panels 128 along 1>
    """

    name = "tile.slot"
    buffer = operand_def(SharedType)
    index = operand_def(i32)
    result = result_def(SharedType)
    traits = traits_def(Pure())
    assembly_format = "$buffer `[` $index `]` `:` type($result)"

    def __init__(self, buffer: SSAValue, index: SSAValue, type: Attribute | None = None) -> None:
        super().__init__(operands=[buffer, index], result_types=[type or buffer.type])

    def verify_(self) -> None:
        require(isinstance(self.buffer.owner, AllocOp), "needs the result of a tile.alloc")
        require(
            SharedType.of(self.result).fits_in(SharedType.of(self.buffer)),
            f"gives the type of its buffer, {self.buffer.type}, or one that is no larger and no more aligned",
        )


class SharedAccess(Op):
    """An access to the part of a shared tile from `at`: in this block, or in the cluster's block `peer`."""

    shared = operand_def(SharedType)
    at = var_operand_def(IndexType)
    peer = opt_operand_def(i32)

    def extents(self, type: Attribute) -> tuple[int, ...]:
        """Those of the part that a tile of `type` covers. A scalar covers one element."""
        return shape_of(type) or (1,) * len(self.at)

    def verify_access(self, type: Attribute) -> None:
        _require_held(type)
        whole, shape = SharedType.of(self.shared), self.extents(type)
        require(
            len(self.at) == whole.rank == len(shape),
            f"needs {whole.rank} coordinates and a tile of that rank",
        )
        fits = all(part <= extent for part, extent in zip(shape, whole.shape))
        require(fits, f"has a tile of shape {shape}, larger than the shared {whole.shape}")
        _require_elements(type, whole)


@define
class ReadOp(SharedAccess):
    """Read shared memory into a register tile, or one element into a scalar.

    %again = tile.read %shared[%i, %j] : !tile.reg<64x16xbf16>
    """

    name = "tile.read"
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryReadEffect())
    assembly_format = "$shared `[` $at `]` (`from` $peer^)? `:` type($result)"

    def __init__(
        self, shared: SSAValue, at: Sequence[SSAValue], type: Attribute, peer: SSAValue | None = None
    ) -> None:
        super().__init__(operands=[shared, at, peer], result_types=[type])

    def verify_(self) -> None:
        self.verify_access(self.result.type)


@define
class WriteOp(SharedAccess):
    """Write a register tile or a scalar to shared memory. Of an element's holders, only the first writes it.

    tile.write %again, %shared[%i, %j]
    """

    name = "tile.write"
    value = operand_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$value `,` $shared `[` $at `]` (`to` $peer^)?"

    def __init__(
        self, value: SSAValue, shared: SSAValue, at: Sequence[SSAValue], peer: SSAValue | None = None
    ) -> None:
        super().__init__(operands=[shared, at, peer, value])

    def verify_(self) -> None:
        self.verify_access(self.value.type)


class CopyOp(WindowOp):
    """A copy between a window and a whole shared tile. The role's threads share the work, in no set way.

    With `rows`, the tile is a matrix whose rows count through a window of those extents, in row-major order,
    along all the `axes` but the last.
    """

    shared = operand_def(SharedType)
    rows = opt_prop_def(Numbers)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(
        self,
        view: SSAValue,
        at: Sequence[SSAValue],
        axes: Sequence[int],
        shared: SSAValue,
        rows: Sequence[int] = (),
    ) -> None:
        properties = {"axes": Numbers(tuple(axes)), "rows": Numbers(tuple(rows)) if len(rows) > 1 else None}
        super().__init__(operands=[view, at, shared], properties=properties)

    @property
    def tile(self) -> SSAValue:
        return self.shared

    @property
    def stack(self) -> tuple[int, ...]:
        return self.rows.data if self.rows else ()

    @property
    def extents(self) -> tuple[int, ...]:
        shape = shape_of(self.shared.type)
        return (*self.stack, shape[-1]) if self.rows else shape

    def verify_(self) -> None:
        if self.rows:
            type, rows = SharedType.of(self.shared), self.rows.data
            require(
                type.shape[:-1] == (prod(rows),) and type.minor == 1 and len(rows) > 1 and can_stack(rows),
                "needs `rows` that multiply to those of a row-major matrix: two or more, "
                "all but the first a power of two",
            )
        super().verify_()


@define
class FetchOp(CopyOp):
    """Copy a window into a shared tile with plain loads and stores, filling with zeros.

    With `rows [2, 8, 8]` the tile's rows count through those extents along the first three `axes`.

        tile.fetch %view[%i, %j] axes [0, 1] into %shared
    """

    name = "tile.fetch"
    assembly_format = f"{WINDOW} {STACKED} `into` $shared"


@define
class FlushOp(CopyOp):
    """Copy a shared tile into a window with plain loads and stores. It takes `rows` as `tile.fetch` does.

    tile.flush %shared into %view[%i, %j] axes [0, 1]
    """

    name = "tile.flush"
    assembly_format = f"$shared `into` {WINDOW} {STACKED}"
