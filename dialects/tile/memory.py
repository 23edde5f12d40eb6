"""Ops that move elements between global memory and registers.

A window is the rectangular part of a view that a tile covers. It starts at the coordinates `at`, one per axis
of the view. Axis i of the tile runs along the view's axis `axes[i]`, and the other coordinates stay fixed.
Any part of a window may be out of bounds, on either side. Reads there return the fill value, and writes are
dropped.
"""

from collections.abc import Sequence
from math import prod

from xdsl.dialects.builtin import IndexType, UnitAttr, i1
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
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect

from ...hardware.dtypes import DType
from ...hardware.im2col import Im2col
from ..definition import Integers, Numbers, Op, Word, define, flag, require, require_choice, word
from .functions import BITS, INTEGERS
from .types import RegType, ViewType, dtype_of, element_of, is_scalar, shape_of

WINDOW = "$view `[` $at `]` `axes` $axes"
COMBINE = "(`combine` $combine^)?"
COMBINERS = ("add", "min", "max")


def require_elements(tile: Attribute, memory: Attribute) -> None:
    same = element_of(tile) == element_of(memory)
    require(
        same,
        lambda: f"has {element_of(tile)} on one side and {element_of(memory)} on the other; use tile.convert",
    )


def require_held(type: Attribute) -> None:
    require(
        isinstance(type, RegType) or is_scalar(type), lambda: f"needs a register tile or a scalar, not {type}"
    )


def has_atomic(function: str, dtype: DType) -> bool:
    wide = dtype.bytes >= 4 and (dtype.kind in BITS or function not in ("and", "or", "xor"))
    return wide or (function == "add" and dtype.name in ("f16", "bf16"))


def require_atomic(function: str, memory: Attribute) -> None:
    dtype = dtype_of(memory)
    require(
        has_atomic(function, dtype),
        f"has no `{function}` on {dtype.name}; atomics take 32 and 64 bits, and `add` takes f16 and bf16 too",
    )


def require_combiner(combine: Word | None, memory: Attribute) -> None:
    if combine:
        require_choice(combine, COMBINERS)
        require_atomic(combine.data, memory)


def require_im2col(attribute: Integers, rank: int, at: Sequence[SSAValue] | None = None) -> None:
    is_valid = len(attribute.data) == 3 * (rank - 2) and Im2col.of(attribute.data).allows()
    require(is_valid, "needs in `im2col` the two corners and the step of each of one to three spatial axes")
    require(at is None or len(at) == 2 * rank - 2, "needs a coordinate for each axis, and then the offsets")


class WindowOp(Op):
    """An access to a window of a view."""

    view = operand_def(ViewType)
    at = var_operand_def(IndexType)
    axes = prop_def(Numbers)

    @property
    def tile(self) -> SSAValue:
        """The tile that the window is read into or written from."""
        raise NotImplementedError

    @property
    def extents(self) -> tuple[int, ...]:
        """The window's extent along each of `axes`."""
        return shape_of(self.tile.type)

    def verify_(self) -> None:
        rank, axes = ViewType.of(self.view).rank, self.axes.data
        require(len(self.at) == rank, f"has {len(self.at)} coordinates for a view with {rank} axes")
        distinct = len(set(axes)) == len(axes) == len(self.extents) and all(a < rank for a in axes)
        require(distinct, f"needs a different axis of the view, below {rank}, for each axis of the tile")
        require_elements(self.tile.type, self.view.type)


@define
class LoadOp(WindowOp):
    """Read a window into registers, or one element into a scalar.

    Out-of-bounds elements are `fill`, which is zero by default.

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
        require(not self.fill or self.fill.type == element, lambda: f"needs a scalar {element} as its fill")


@define
class StoreOp(WindowOp):
    """Write a register tile to a window, or a scalar to one element.

    With `combine add`, `min` or `max`, each element is updated by a relaxed atomic with that function.

        tile.store %x, %view[%i, %j] axes [0, 1]
    """

    name = "tile.store"
    value = operand_def()
    combine = opt_prop_def(Word)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = f"$value `,` {WINDOW} {COMBINE}"

    def __init__(
        self,
        value: SSAValue,
        view: SSAValue,
        at: Sequence[SSAValue],
        axes: Sequence[int],
        combine: str | None = None,
    ) -> None:
        properties = {"axes": Numbers(tuple(axes)), "combine": word(combine)}
        super().__init__(operands=[view, at, value], properties=properties)

    @property
    def tile(self) -> SSAValue:
        return self.value

    def verify_(self) -> None:
        super().verify_()
        require_held(self.value.type)
        require_combiner(self.combine, self.view.type)


class IndexedOp(Op):
    """An access to individually indexed elements. Each axis of the view has an integer tile or scalar index.

    Where the mask is false, memory is not accessed. Elsewhere an out-of-bounds index is an error: the access
    is skipped, and the run reports it.
    """

    view = operand_def(ViewType)
    indices = var_operand_def()
    mask = opt_operand_def()

    def verify_indexed(self, type: Attribute) -> None:
        rank = ViewType.of(self.view).rank
        require(len(self.indices) == rank, f"has {len(self.indices)} indices for a view with {rank} axes")
        require(all(dtype_of(x.type).kind in INTEGERS for x in self.indices), "needs integers as indices")
        require(not self.mask or element_of(self.mask.type) == i1, "needs a mask of i1")
        for operand in self.operands[1:]:
            require_held(operand.type)
            if shape_of(operand.type) not in ((), shape := shape_of(type)):
                require(False, f"needs scalars or tiles of shape {shape}, not {operand.type}; broadcast it")
        require_held(type)
        require_elements(type, self.view.type)


INDEXED = "$view `[` $indices `]` (`mask` $mask^)?"


@define
class GatherOp(IndexedOp):
    """Read the indexed elements. Where the mask is false the result is `fill` (a tile or a scalar), or zero.

    With `padded`, so is the result of an index that is out of bounds, which is then no error. Such a gather
    may also read the other elements in the same 16 bytes, so the kernel must not write the view.

    `im2col` promises that `tile.fetch` with that attribute and these coordinates gives the same matrix, but
    for rows that are not used. The view is then all the elements of an array of the extents `of`.

    %picked = tile.gather %view[%i, %indices] : !tile.reg<64xbf16>
    """

    name = "tile.gather"
    fill = opt_operand_def()
    origin = var_operand_def(IndexType)
    padded = opt_prop_def(UnitAttr)
    im2col = opt_prop_def(Integers)
    image = opt_prop_def(Numbers)
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(MemoryReadEffect())
    assembly_format = (
        f"{INDEXED} (`fill` $fill^)? (`padded` $padded^)? "
        "(`im2col` $im2col^ `of` $image `at` `[` $origin `]`)? `:` type($result)"
    )

    def __init__(
        self,
        view: SSAValue,
        indices: Sequence[SSAValue],
        shape: Sequence[int],
        mask: SSAValue | None = None,
        fill: SSAValue | None = None,
        padded: bool = False,
        origin: Sequence[SSAValue] = (),
    ) -> None:
        element = ViewType.of(view).element
        type = RegType(shape, element) if shape else element
        super().__init__(
            operands=[view, indices, mask, fill, origin],
            result_types=[type],
            properties={"padded": flag(padded)},
        )

    def verify_(self) -> None:
        self.verify_indexed(self.result.type)
        if self.fill:
            require_elements(self.fill.type, self.view.type)
        if self.im2col:
            image = self.image.data if self.image else ()
            require(ViewType.of(self.view).shape == (prod(image),), "needs a flat view of its whole image")
            require_im2col(self.im2col, len(image), self.origin)


@define
class ScatterOp(IndexedOp):
    """Write the indexed elements. If two writes go to one element, either may win.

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
