"""Ops that move elements between global memory and registers.

A window of a view starts at the coordinates `at`, one per axis of the view. Axis i of the tile runs along
the view's axis `axes[i]`; the other coordinates stay fixed. Any part of a window may lie outside the view,
on either side: reads give the fill there, and writes are dropped.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import IndexType, i1
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    operand_def,
    opt_operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect

from ..definition import Numbers, Op, Word, define, require, require_choice
from .functions import BITS, INTEGERS
from .types import RegType, ViewType, element_of, format_of, is_scalar, shape_of

WINDOW = "$view `[` $at `]` `axes` $axes"
ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange")


def require_elements(tile: Attribute, memory: Attribute) -> None:
    same = element_of(tile) == element_of(memory)
    require(
        same, f"has {element_of(tile)} on one side and {element_of(memory)} on the other; use tile.convert"
    )


def require_held(type: Attribute) -> None:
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
        require_elements(self.tile.type, self.view.type)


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
        require_held(self.result.type)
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
        require_held(self.value.type)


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
            require_held(operand.type)
            fits = shape_of(operand.type) in ((), shape_of(type))
            require(
                fits, f"needs scalars or tiles of shape {shape_of(type)}, not {operand.type}; broadcast it"
            )
        require_held(type)
        require_elements(type, self.view.type)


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
            require_elements(self.fill.type, self.view.type)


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
