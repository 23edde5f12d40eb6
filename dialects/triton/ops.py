"""The ops of the `tt` dialect for functions, the grid, and computing on tensors."""

from typing import Self

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    I32,
    DenseArrayBase,
    FlatSymbolRefAttrConstr,
    IntegerAttr,
    StringAttr,
    TensorType,
    UnitAttr,
)
from xdsl.irdl import (
    AttrSizedOperandSegments,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from ..definition import Word, require, require_choice
from .definition import FUNCTIONAL, Op, define, parse_defined
from .types import shape_of

AXES = ("x", "y", "z")
PRECISIONS = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")

_CAST = "attr-dict `:` type($source) `->` type($result)"


class FuncOp(func.FuncOp):  # pyright: ignore[reportGeneralTypeIssues]
    """A kernel if it is public, and otherwise a function that a kernel calls."""

    name = "tt.func"

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = func.FuncOp.parse(parser)
        return cls.create(properties=op.properties, attributes=op.attributes, regions=[op.detach_region(0)])

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        require(self.body.blocks, "needs a body")
        require(self.body.blocks[0].arg_types == self.function_type.inputs.data, "has other arguments' types")


class Terminator(Op):
    values = var_operand_def()
    traits = traits_def(IsTerminator())
    assembly_format = "attr-dict ($values^ `:` type($values))?"


@define
class ReturnOp(Terminator):
    name = "tt.return"


@define
class CallOp(Op):
    name = "tt.call"
    callee = prop_def(FlatSymbolRefAttrConstr)
    arguments = var_operand_def()
    values = var_result_def()
    assembly_format = f"$callee `(` $arguments `)` {FUNCTIONAL}"


class GridQuery(Op):
    axis = prop_def(Word)
    result = result_def()
    assembly_format = "$axis attr-dict `:` type($result)"

    def verify_(self) -> None:
        require_choice(self.axis, AXES)


@define
class ProgramIdOp(GridQuery):
    name = "tt.get_program_id"


@define
class NumProgramsOp(GridQuery):
    name = "tt.get_num_programs"


@define
class GridWaitOp(Op):
    name = "tt.grid_dependency_wait"
    assembly_format = "attr-dict"


@define
class LaunchDependentsOp(Op):
    name = "tt.grid_dependency_launch_dependents"
    assembly_format = "attr-dict"


@define
class MakeRangeOp(Op):
    name = "tt.make_range"
    start = prop_def(IntegerAttr)
    end = prop_def(IntegerAttr)
    result = result_def(TensorType)
    assembly_format = "attr-dict `:` type($result)"

    def verify_(self) -> None:
        count = self.end.value.data - self.start.value.data
        require(shape_of(self.result.type) == (count,), f"gives {count} elements")


class Cast(Op):
    source = operand_def()
    result = result_def()
    assembly_format = f"$source {_CAST}"


@define
class SplatOp(Cast):
    name = "tt.splat"


@define
class UnsplatOp(Cast):
    name = "tt.unsplat"
    assembly_format = "$source attr-dict `:` type($source) custom<Element>(type($result))"


@define
class BroadcastOp(Cast):
    name = "tt.broadcast"


@define
class ExpandDimsOp(Cast):
    name = "tt.expand_dims"
    axis = prop_def(IntegerAttr)


@define
class ReshapeOp(Cast):
    name = "tt.reshape"
    reorder = opt_prop_def(UnitAttr)
    efficient = opt_prop_def(UnitAttr)
    assembly_format = f"$source (`allow_reorder` $reorder^)? (`efficient_layout` $efficient^)? {_CAST}"


@define
class TransOp(Cast):
    name = "tt.trans"
    order = prop_def(DenseArrayBase[I32])


@define
class BitcastOp(Cast):
    name = "tt.bitcast"


@define
class IntToPtrOp(Cast):
    name = "tt.int_to_ptr"


@define
class PtrToIntOp(Cast):
    name = "tt.ptr_to_int"


@define
class FpToFpOp(Cast):
    name = "tt.fp_to_fp"
    rounding = opt_prop_def(Word)
    assembly_format = f"$source (`,` `rounding` `=` $rounding^)? {_CAST}"


class Pair(Op):
    left = operand_def(TensorType)
    right = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = "$left `,` $right attr-dict `:` type($left) `->` type($result)"


@define
class CatOp(Pair):
    name = "tt.cat"


@define
class JoinOp(Pair):
    name = "tt.join"


@define
class SplitOp(Op):
    name = "tt.split"
    source = operand_def(TensorType)
    halves = var_result_def(TensorType)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source, attributes = parse_defined(parser), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        parser.parse_type()
        parser.parse_punctuation("->")
        return cls.create(operands=[source], result_types=[parser.parse_type()] * 2, attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.source)
        printer.print_string(f" : {self.source.type} -> {self.halves[0].type}")


@define
class GatherOp(Op):
    name = "tt.gather"
    source = operand_def(TensorType)
    indices = operand_def(TensorType)
    axis = prop_def(IntegerAttr)
    result = result_def(TensorType)
    assembly_format = f"$source `[` $indices `]` {FUNCTIONAL}"


@define
class HistogramOp(Op):
    name = "tt.histogram"
    source = operand_def(TensorType)
    mask = opt_operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = f"$source (`,` $mask^)? {_CAST}"


@define
class ClampOp(Op):
    name = "tt.clampf"
    source = operand_def()
    low = operand_def()
    high = operand_def()
    nan = prop_def(Word)
    result = result_def()
    assembly_format = "$source `,` $low `,` $high `,` `propagateNan` `=` $nan attr-dict `:` type($result)"


@define
class ExternOp(Op):
    """A call of one of libdevice's functions on each element."""

    name = "tt.extern_elementwise"
    arguments = var_operand_def()
    symbol = prop_def(StringAttr)
    result = result_def()
    assembly_format = f"$arguments {FUNCTIONAL}"


@define
class InlineAsmOp(Op):
    name = "tt.elementwise_inline_asm"
    text = prop_def(StringAttr)
    arguments = var_operand_def()
    values = var_result_def()
    assembly_format = "$text attr-dict ($arguments^ `:` type($arguments))? `->` type($values)"


@define
class DotOp(Op):
    name = "tt.dot"
    left = operand_def(TensorType)
    right = operand_def(TensorType)
    accumulator = operand_def(TensorType)
    precision = opt_prop_def(Word)
    result = result_def(TensorType)
    assembly_format = (
        "$left `,` $right `,` $accumulator (`,` `inputPrecision` `=` $precision^)? attr-dict "
        "`:` type($left) `*` type($right) `->` type($result)"
    )

    def verify_(self) -> None:
        if self.precision:
            require_choice(self.precision, PRECISIONS)


@define
class DotScaledOp(Op):
    name = "tt.dot_scaled"
    left = operand_def(TensorType)
    right = operand_def(TensorType)
    accumulator = operand_def(TensorType)
    left_scale = opt_operand_def(TensorType)
    right_scale = opt_operand_def(TensorType)
    left_format = prop_def(Word)
    right_format = prop_def(Word)
    result = result_def(TensorType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        "$left (`scale` $left_scale^)? `,` $right (`scale` $right_scale^)? `,` $accumulator "
        "`lhs` `=` $left_format `rhs` `=` $right_format attr-dict `:` type($left) (`,` type($left_scale)^)? "
        "`*` type($right) (`,` type($right_scale)^)? `->` type($result)"
    )


class RegionOp(Op):
    """An op whose region is a function of scalars. Triton prints these in generic form."""

    sources = var_operand_def(TensorType)
    values = var_result_def()
    body = region_def()


@define
class ReduceOp(RegionOp):
    name = "tt.reduce"
    axis = prop_def(IntegerAttr)


@define
class ScanOp(RegionOp):
    name = "tt.scan"
    axis = prop_def(IntegerAttr)
    reverse = prop_def(IntegerAttr)


@define
class MapOp(RegionOp):
    name = "tt.map_elementwise"
    pack = prop_def(IntegerAttr)


@define
class ReduceReturnOp(Terminator):
    name = "tt.reduce.return"


@define
class ScanReturnOp(Terminator):
    name = "tt.scan.return"


@define
class MapReturnOp(Terminator):
    name = "tt.map_elementwise.return"


@define
class PrintOp(Op):
    name = "tt.print"
    prefix = prop_def(StringAttr)
    arguments = var_operand_def()
    isSigned = prop_def(DenseArrayBase[I32])
    assembly_format = "$prefix attr-dict (`:` $arguments^ `:` type($arguments))?"


@define
class AssertOp(Op):
    name = "tt.assert"
    condition = operand_def()
    message = prop_def(StringAttr)
    assembly_format = "$condition `,` $message attr-dict `:` type($condition)"
