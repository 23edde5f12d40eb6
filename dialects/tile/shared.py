"""Buffers in shared memory, and the ops that move elements between them, registers and global memory."""

from collections.abc import Sequence
from math import prod

from xdsl.dialects.builtin import IndexType, StringAttr, UnitAttr, i32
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

from ...hardware.architectures import VECTOR_BYTES
from ...hardware.stacking import can_stack
from ..definition import Integers, Number, Numbers, Op, Word, define, flag, number_or, require
from .memory import (
    COMBINE,
    WINDOW,
    WindowOp,
    require_combiner,
    require_elements,
    require_held,
    require_im2col,
)
from .types import RegType, SharedType, ViewType, dtype_of, shape_of

STACKED = "(`rows` $rows^)?"


@define
class AllocOp(Op):
    """Allocate a buffer of one or more slots (pipeline stages) in shared memory. The result is slot 0.

    The buffer is uninitialised, and `async-allocate-shared` assigns its byte offset. A `managed` buffer was
    created by the compiler, and may share memory with others. `async-insert-fences` orders the accesses to it
    and then removes the flag.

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

    With `offset`, the tile starts that many bytes into the slot.

        %shared = tile.slot %ring[%slot] : !tile.shared<64x64xbf16, panels 128 along 1>
    """

    name = "tile.slot"
    buffer = operand_def(SharedType)
    index = operand_def(i32)
    offset = opt_prop_def(Number)
    result = result_def(SharedType)
    traits = traits_def(Pure())
    assembly_format = "$buffer `[` $index `]` (`offset` $offset^)? `:` type($result)"

    def __init__(
        self, buffer: SSAValue, index: SSAValue, type: Attribute | None = None, offset: int = 0
    ) -> None:
        properties = {"offset": Number(offset) if offset else None}
        super().__init__(operands=[buffer, index], result_types=[type or buffer.type], properties=properties)

    def verify_(self) -> None:
        require(isinstance(self.buffer.owner, AllocOp), "needs the result of a tile.alloc")
        require(
            SharedType.of(self.result).fits_in(SharedType.of(self.buffer)),
            f"gives the type of its buffer, {self.buffer.type}, or one that is no larger and no more aligned",
        )
        if self.offset:
            own, offset = SharedType.of(self.result), self.offset.data
            fits = offset % own.alignment == 0 and offset + own.bytes <= SharedType.of(self.buffer).bytes
            require(fits, f"needs an offset that is a multiple of {own.alignment}, and keeps it in its slot")


class SharedAccessOp(Op):
    """An access to a shared tile starting at `at`, in this block or in the cluster's block `peer`."""

    shared = operand_def(SharedType)
    at = var_operand_def(IndexType)
    peer = opt_operand_def(i32)

    def extents(self, type: Attribute) -> tuple[int, ...]:
        """The extents of the part that a tile of `type` covers. A scalar covers one element."""
        return shape_of(type) or (1,) * len(self.at)

    def verify_access(self, type: Attribute) -> None:
        require_held(type)
        whole, shape = SharedType.of(self.shared), self.extents(type)
        require(
            len(self.at) == whole.rank == len(shape),
            f"needs {whole.rank} coordinates and a tile of that rank",
        )
        fits = all(part <= extent for part, extent in zip(shape, whole.shape))
        require(fits, f"has a tile of shape {shape}, larger than the shared {whole.shape}")
        require_elements(type, whole)


@define
class ReadOp(SharedAccessOp):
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
class WriteOp(SharedAccessOp):
    """Write a register tile or a scalar to shared memory. Only the first replica of an element writes it.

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
    """A copy between a window and a whole shared tile. How the role's threads share it is unspecified.

    With `rows`, the tile is a matrix whose rows enumerate a window of those extents in row-major order. That
    window lies along all the `axes` but the last.
    """

    at = var_operand_def()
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
    def is_indexed(self) -> bool:
        return any(isinstance(x.type, RegType) for x in self.at)

    @property
    def stack(self) -> tuple[int, ...]:
        return self.rows.data if self.rows else ()

    @property
    def extents(self) -> tuple[int, ...]:
        shape = shape_of(self.shared.type)
        return (*self.stack, shape[-1]) if self.rows else shape

    def _verify_indexed(self) -> None:
        type, rank = SharedType.of(self.shared), ViewType.of(self.view).rank
        require(not (self.axes.data or self.rows), "takes neither `axes` nor `rows` beside tiles of indices")
        require(len(self.at) == rank, f"has {len(self.at)} indices for a view with {rank} axes")
        fit = all(dtype_of(x.type).kind == "signed" and shape_of(x.type) in ((), type.shape) for x in self.at)
        require(fit, f"needs indices that are signed scalars, or tiles of shape {type.shape}")
        whole = type.shape[type.minor] * dtype_of(type).bytes % VECTOR_BYTES == 0
        require(whole, f"needs rows that are a multiple of {VECTOR_BYTES} bytes")
        require_elements(type, self.view.type)

    def verify_(self) -> None:
        if self.is_indexed:
            return self._verify_indexed()
        require(all(isinstance(x.type, IndexType) for x in self.at), "needs coordinates of type index")
        if self.rows:
            type, rows = SharedType.of(self.shared), self.rows.data
            require(
                type.shape[:-1] == (prod(rows),) and len(rows) > 1 and can_stack(rows),
                "needs `rows` that multiply to those of a matrix: two or more, "
                "all but the first a power of two",
            )
            require(
                type.minor == 1 or not isinstance(self, CopyToSharedOp), "with `rows` needs a row-major tile"
            )
        super().verify_()


@define
class CopyToSharedOp(CopyOp):
    """Copy a window to a shared tile with ordinary loads and stores. Out-of-bounds elements are zero.

    With `rows [2, 8, 8]`, the tile's rows enumerate those extents along the first three `axes`.

    If any coordinate is a tile, there are no `axes`, and each element has its own indices, as in a gather. A
    negative first index gives zero, and any other that is out of bounds is an error. Each 16 bytes along the
    tile's minor axis must be an aligned vector of the view.

    With `tf32`, each f32 is rounded to the nearest tf32.

    With `im2col`, the rows are pixels, as for `async_copy.tensor_map`. Such a copy must run ahead, by TMA.

        tile.fetch %view[%i, %j] axes [0, 1] into %shared
    """

    name = "tile.fetch"
    tf32 = opt_prop_def(UnitAttr)
    im2col = opt_prop_def(Integers)
    assembly_format = f"{WINDOW} {STACKED} `into` $shared (`tf32` $tf32^)? (`im2col` $im2col^)?"

    def verify_(self) -> None:
        if self.im2col:
            return require_im2col(self.im2col, ViewType.of(self.view).rank, self.at)
        super().verify_()
        is_plain = dtype_of(self.view.type).name == "f32" and not self.is_indexed
        require(is_plain or not self.tf32, "can round only a window of f32 to tf32")


@define
class CopyFromSharedOp(CopyOp):
    """Copy a shared tile to a window with ordinary loads and stores.

    `rows` means the same as on `tile.fetch`, and `combine` the same as on `tile.store`.

        tile.flush %shared into %view[%i, %j] axes [0, 1]
    """

    name = "tile.flush"
    combine = opt_prop_def(Word)
    assembly_format = f"$shared `into` {WINDOW} {STACKED} {COMBINE}"

    def verify_(self) -> None:
        super().verify_()
        require(not self.is_indexed, "takes no tiles of indices")
        require_combiner(self.combine, self.view.type)
