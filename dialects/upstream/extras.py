"""Ops that xDSL's arith, math, affine, tensor and memref lack, and a few whose verifiers are too strict."""

import math
from abc import ABC
from typing import ClassVar, Self

from xdsl.dialects import affine, arith, tensor
from xdsl.dialects.arith import floatingPointLike
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    AnyFloatConstr,
    IndexType,
    IntegerType,
    MemRefType,
    TensorType,
    i1,
)
from xdsl.dialects.math import FloatingPointLikeUnaryMathOperation
from xdsl.ir import Attribute
from xdsl.irdl import (
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure, SameOperandsAndResultType
from xdsl.utils.exceptions import VerifyException

from .shapes import element_of, may_be_equal, shape_of


@irdl_op_definition
class RemfOp(arith.FloatingPointLikeBinaryOperation):
    """The remainder of a division that rounds towards zero, as C's `fmod`."""

    name = "arith.remf"

    traits = traits_def(Pure())


@irdl_op_definition
class IndexCastUIOp(IRDLOperation):
    """Converts between `index` and an integer that is read as unsigned."""

    name = "arith.index_castui"

    input = operand_def(IntegerType | IndexType)
    result = result_def(IntegerType | IndexType)

    traits = traits_def(Pure())
    assembly_format = "$input attr-dict `:` type($input) `to` type($result)"


@irdl_op_definition
class ErfcOp(FloatingPointLikeUnaryMathOperation):
    """`1 - erf(x)`, without the cancellation."""

    name = "math.erfc"

    traits = traits_def(Pure(), SameOperandsAndResultType())


@irdl_op_definition
class ClampfOp(IRDLOperation):
    """`maximumf(minimumf(value, high), low)`."""

    name = "math.clampf"

    T: ClassVar = VarConstraint("T", floatingPointLike)

    value = operand_def(T)
    low = operand_def(T)
    high = operand_def(T)
    result = result_def(T)
    fastmath = opt_prop_def(arith.FastMathFlagsAttr)

    traits = traits_def(Pure())
    assembly_format = (
        "$value `to` ` ` `[` $low `,` $high `]` (`fastmath` `` $fastmath^)? attr-dict `:` type($result)"
    )


@irdl_op_definition
class SincosOp(IRDLOperation):
    """The sine and the cosine."""

    name = "math.sincos"

    T: ClassVar = VarConstraint("T", floatingPointLike)

    operand = operand_def(T)
    sin = result_def(T)
    cos = result_def(T)
    fastmath = opt_prop_def(arith.FastMathFlagsAttr)

    traits = traits_def(Pure())
    assembly_format = "$operand (`fastmath` `` $fastmath^)? attr-dict `:` type($operand)"


class Classification(IRDLOperation, ABC):
    """Says what kind of number a float is."""

    operand = operand_def(AnyFloatConstr)
    result = result_def(i1)

    traits = traits_def(Pure())
    assembly_format = "$operand attr-dict `:` type($operand)"


@irdl_op_definition
class IsNanOp(Classification):
    name = "math.isnan"


@irdl_op_definition
class IsInfOp(Classification):
    name = "math.isinf"


@irdl_op_definition
class IsFiniteOp(Classification):
    name = "math.isfinite"


@irdl_op_definition
class AffineMaxOp(IRDLOperation):
    """The greatest of a map's results."""

    name = "affine.max"

    arguments = var_operand_def(IndexType)
    map = prop_def(AffineMapAttr)
    result = result_def(IndexType)

    traits = traits_def(Pure())

    def verify_(self) -> None:
        if len(self.arguments) != (count := self.map.data.num_dims + self.map.data.num_symbols):
            raise VerifyException(f"has {len(self.arguments)} operands, but its map takes {count}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        minimum = affine.MinOp.parse(parser)
        operands, minimum.operands = tuple(minimum.operands), ()
        return cls.create(operands=operands, result_types=[IndexType()], properties={"map": minimum.map})

    def print(self, printer: Printer) -> None:
        affine.MinOp.print(self, printer)  # pyright: ignore[reportArgumentType]


class ReshapeOp(tensor.ReshapeOp):  # pyright: ignore[reportGeneralTypeIssues]
    """xDSL's verifier multiplies `?` extents as if they were numbers."""

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        _verify_reshape(self.source.type, self.shape.type, self.result.type)


class ExpandShapeOp(tensor.ExpandShapeOp):  # pyright: ignore[reportGeneralTypeIssues]
    """xDSL's verifier refuses a source with no axes. `checks` has the rules."""

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)


@irdl_op_definition
class MemRefReshapeOp(IRDLOperation):
    """The same memory, with the extents that another memref holds."""

    name = "memref.reshape"

    source = operand_def(MemRefType)
    shape = operand_def(MemRefType)
    result = result_def(MemRefType)

    assembly_format = "$source `(` $shape `)` attr-dict `:` functional-type(operands, results)"

    def verify_(self) -> None:
        _verify_reshape(self.source.type, self.shape.type, self.result.type)


@irdl_op_definition
class MemRefTransposeOp(IRDLOperation):
    """The same memory, with its axes in another order."""

    name = "memref.transpose"

    source = operand_def(MemRefType)
    permutation = prop_def(AffineMapAttr)
    result = result_def(MemRefType)

    traits = traits_def(Pure())

    @property
    def order(self) -> list[int]:
        """For each axis of the result, the source's axis."""
        return [getattr(result, "position", -1) for result in self.permutation.data.results]

    def verify_(self) -> None:
        source, shape = self.source.type, shape_of(self.source.type)
        if sorted(self.order) != list(range(len(shape))):
            raise VerifyException(f"its map must list each axis of {source} once")
        wanted = [shape[axis] for axis in self.order]
        if list(shape_of(self.result.type)) != wanted or element_of(self.result.type) != element_of(source):
            raise VerifyException(f"mismatched shapes: it gives {MemRefType(element_of(source), wanted)}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name, permutation = parser.parse_unresolved_operand(), AffineMapAttr(parser.parse_affine_map())
        parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        source = parser.resolve_operand(name, parser.parse_type())
        parser.parse_keyword("to")
        return cls.create(
            operands=[source], result_types=[parser.parse_type()], properties={"permutation": permutation}
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.source)
        printer.print_string(f" {self.permutation.data} : {self.source.type} to {self.result.type}")


def _verify_reshape(source: Attribute, extents: Attribute, result: Attribute) -> None:
    if element_of(source) != element_of(result):
        raise VerifyException(f"cannot change the element type, from {source} to {result}")
    if shape_of(extents) != (len(shape_of(result)),):
        raise VerifyException(f"its shape is {extents}, but must hold one extent for each axis of {result}")
    before, after = shape_of(source), shape_of(result)
    if DYNAMIC_INDEX not in before + after and math.prod(before) != math.prod(after):
        raise VerifyException(f"mismatched shapes: {source} and {result} differ in size")


class PadOp(tensor.PadOp):  # pyright: ignore[reportGeneralTypeIssues]
    """xDSL's verifier refuses a static result from a padding that is a value, and checks no extent."""

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        source, result = self.source.type, self.result.type
        shape, low, high = shape_of(source), self.static_low.get_values(), self.static_high.get_values()
        if not len(shape) == len(low) == len(high):
            raise VerifyException(f"`low` and `high` must each have one entry for each axis of {source}")
        if (low.count(DYNAMIC_INDEX), high.count(DYNAMIC_INDEX)) != (len(self.low), len(self.high)):
            raise VerifyException("needs one operand for each padding that is not a number")
        padded = [DYNAMIC_INDEX if DYNAMIC_INDEX in parts else sum(parts) for parts in zip(shape, low, high)]
        if not may_be_equal(padded, shape_of(result)) or element_of(source) != element_of(result):
            expected = TensorType(element_of(source), padded)
            raise VerifyException(f"mismatched shapes: the padding gives {expected}, not {result}")
        block = self.region.block
        yielded = block.last_op.operand_types if block.last_op else ()
        if list(block.arg_types) != [IndexType()] * len(shape) or list(yielded) != [element_of(source)]:
            raise VerifyException(
                f"its body must take {len(shape)} indices and yield one {element_of(source)}"
            )


OPS = [
    RemfOp,
    IndexCastUIOp,
    ErfcOp,
    ClampfOp,
    SincosOp,
    IsNanOp,
    IsInfOp,
    IsFiniteOp,
    AffineMaxOp,
    ReshapeOp,
    ExpandShapeOp,
    MemRefReshapeOp,
    MemRefTransposeOp,
    PadOp,
]
