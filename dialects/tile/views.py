"""Ops that describe arrays in global memory, without accessing their elements."""

from collections.abc import Sequence

from xdsl.dialects.builtin import IndexType, UnitAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from ...hardware.architectures import VECTOR_BYTES
from ...hardware.mma_dtypes import is_fp8
from ..definition import Number, Op, define, flag, number, require
from .types import ViewType, dtype_of


class AxisQuery(Op):
    view = operand_def(ViewType)
    axis = prop_def(Number)
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = "$view `,` $axis"

    def __init__(self, view: SSAValue, axis: int) -> None:
        super().__init__(operands=[view], result_types=[IndexType()], properties={"axis": Number(axis)})

    def verify_(self) -> None:
        rank = ViewType.of(self.view).rank
        require(self.axis.data < rank, f"asks for axis {self.axis.data} of a view with {rank} axes")


@define
class DimOp(AxisQuery):
    """The extent of one axis of a view.

    %rows = tile.dim %view, 0
    """

    name = "tile.dim"


@define
class StrideOp(AxisQuery):
    """The distance in elements between neighbours along one axis of a view.

    %pitch = tile.stride %view, 0
    """

    name = "tile.stride"


@define
class ViewOp(Op):
    """A view of the memory of `base` with other extents and strides, starting `offset` elements into it.

    Slices, transposes, reshapes and broadcasts are all this op. It must address only elements of `base`. If
    those are bytes, it may read them as 8-bit floats.

        %row = tile.view %view offset %i sizes [%rows] strides [%pitch] : !tile.view<?xbf16>
    """

    name = "tile.view"
    base = operand_def(ViewType)
    offset = operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    strides = var_operand_def(IndexType)
    result = result_def(ViewType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(Pure())
    assembly_format = (
        "$base `offset` $offset `sizes` ` ` `[` $sizes `]` `strides` ` ` `[` $strides `]` `:` type($result)"
    )

    def __init__(
        self,
        base: SSAValue,
        offset: SSAValue,
        sizes: Sequence[SSAValue],
        strides: Sequence[SSAValue],
        shape: Sequence[int | None],
        element: Attribute | None = None,
    ) -> None:
        type = ViewType(shape, element or ViewType.of(base).element)
        super().__init__(operands=[base, offset, sizes, strides], result_types=[type])

    def verify_(self) -> None:
        type = ViewType.of(self.result)
        require(
            len(self.sizes) == len(self.strides) == type.rank, f"needs {type.rank} sizes and as many strides"
        )
        as_fp8 = is_fp8(dtype_of(type)) and dtype_of(self.base.type).bytes == 1
        require(as_fp8 or type.element == ViewType.of(self.base).element, "cannot change the element type")


@define
class PickOp(Op):
    """In a kernel, the view or tensor map at position `index` in a list of those of the host plan.

    The list is passed as a table among the kernel's parameters, so its length does not affect the code.

        %layer = tile.pick %i of (%view, %view) : !tile.view<?x?xbf16>
    """

    name = "tile.pick"
    index = operand_def(IndexType)
    choices = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$index `of` ` ` `(` $choices `)` `:` type($result)"

    def __init__(self, index: SSAValue, choices: Sequence[SSAValue]) -> None:
        super().__init__(operands=[index, choices], result_types=[choices[0].type])

    def verify_(self) -> None:
        type, kernel = self.result.type, self.parent_op()
        require(type.name in (ViewType.name, "async_copy.map"), "picks among views or tensor maps")
        require(self.choices and all(x.type == type for x in self.choices), f"needs choices that are {type}")
        while kernel and kernel.name not in ("tile.grid", "host.launch"):
            kernel = kernel.parent_op()
        outside = kernel and not any(kernel.is_ancestor(x.owner) for x in self.choices)
        require(outside, "belongs in a kernel, and takes its choices from the host plan")


class ViewAssertion(Op):
    """A statement about a view's strides and alignment.

    `unit A` says that axis A has stride 1. `align N` says that the address, every other stride and the length
    of axis A are multiples of N bytes. When N exceeds the element's size, it also says that the view is not
    empty and that those strides are positive and under 2^40 bytes. Strides of axes of extent 1 are ignored.
    """

    view = operand_def(ViewType)
    unit = opt_prop_def(Number)
    align = prop_def(Number)

    def verify_(self) -> None:
        type, align = ViewType.of(self.view), self.align.data
        size = dtype_of(type).bytes
        require(not self.unit or self.unit.data < type.rank, f"needs a unit axis below {type.rank}")
        valid = size <= align <= VECTOR_BYTES and align.bit_count() == 1
        require(valid, f"has align {align}; use a power of two from {size} to {VECTOR_BYTES}")
        require(
            self.unit or align == size, "can claim more than its elements' alignment only with a unit axis"
        )


@define
class AssumeOp(ViewAssertion):
    """The same view, with an alignment that the compiler may rely on. The host plan checks it on each call.

    `unit A` says that axis A has stride 1. `align N` says that the address, the other strides and the length
    of axis A are multiples of N bytes.

    A `likely` assumption is only a hint: each kernel gets a fast variant for it beside the general one. An
    argument with no assumption is treated as likely to be dense and row-major.

        %dense = tile.assume %view unit 1 align 16 : !tile.view<?x?xbf16>
    """

    name = "tile.assume"
    likely = opt_prop_def(UnitAttr)
    result = result_def(ViewType)
    traits = traits_def(Pure())
    assembly_format = "$view (`likely` $likely^)? (`unit` $unit^)? `align` $align `:` type($result)"

    def __init__(self, view: SSAValue, unit: int | None, align: int, likely: bool = False) -> None:
        properties = {"unit": number(unit), "align": Number(align), "likely": flag(likely)}
        super().__init__(operands=[view], result_types=[view.type], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        require(self.result.type == self.view.type, lambda: f"must keep the view's type, {self.view.type}")
