"""The ops of torch-mlir's `tm_tensor` dialect that its exporter leaves among linalg ops."""

from abc import ABC
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import I64, AnyFloat, BoolAttr, IntegerAttr, i1, i64
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Dialect, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from .linalg.structured import PureOnTensors, verify_destinations
from .shapes import element_of, may_be_equal, shape_of
from .syntax import (
    parse_ins_and_outs,
    parse_result_types,
    print_ins_and_outs,
    print_result_types,
    tensor_types,
)


class _DestinationOp(IRDLOperation, ABC):
    inputs = var_operand_def()
    outputs = var_operand_def()
    res = var_result_def()

    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(PureOnTensors())


@irdl_op_definition
class ScanOp(_DestinationOp):
    """Running values along one axis. The body takes the running value, then the next element.

    An inclusive scan starts from the first element, and an exclusive one from the second output.
    The second result is the last of the running values.

        %sums, %total = tm_tensor.scan dimension(0) inclusive(true) ins(%x : tensor<8xf32>)
            outs(%empty, %zero : tensor<8xf32>, tensor<f32>) {
        ^bb0(%running: f32, %element: f32):
          %next = arith.addf %running, %element : f32
          tm_tensor.yield %next : f32
        } -> tensor<8xf32>, tensor<f32>
    """

    name = "tm_tensor.scan"

    axis = prop_def(IntegerAttr[I64], prop_name="dimension")
    includes_element = prop_def(BoolAttr, prop_name="inclusive")
    body = region_def("single_block")

    def __init__(
        self,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
        body: Region,
        axis: int,
        inclusive: bool,
    ) -> None:
        super().__init__(
            operands=[inputs, outputs],
            result_types=[tensor_types(outputs)],
            properties={"dimension": IntegerAttr(axis, i64), "inclusive": BoolAttr.from_bool(inclusive)},
            regions=[body],
        )

    @property
    def dimension(self) -> int:
        return self.axis.value.data

    @property
    def inclusive(self) -> bool:
        return bool(self.includes_element.value.data)

    def verify_(self) -> None:
        verify_destinations(self, self.outputs)
        if (len(self.inputs), len(self.outputs)) != (1, 2):
            raise VerifyException("takes one input and two outputs: the running values and the last of them")
        shape, running, last = (shape_of(type) for type in self.operand_types)
        if not 0 <= self.dimension < len(shape):
            raise VerifyException(f"{self.inputs[0].type} has no axis {self.dimension}")
        others = shape[: self.dimension] + shape[self.dimension + 1 :]
        if not may_be_equal(shape, running) or not may_be_equal(others, last):
            raise VerifyException(
                "mismatched shapes: the first output must have the input's shape, "
                "and the second the same without the scanned axis"
            )
        block, element = self.body.block, element_of(self.inputs[0].type)
        if not isinstance(end := block.last_op, YieldOp):
            raise VerifyException("its body must end in tm_tensor.yield")
        types = [*map(element_of, self.outputs.types), *block.arg_types, *end.operand_types]
        if types != [element] * 5 or len(block.args) != 2:
            raise VerifyException(
                f"its outputs must hold {element}, and its body take two of them and yield one"
            )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = parser.parse_optional_attr_dict()
        parser.parse_keyword("dimension")
        with parser.in_parens():
            axis = parser.parse_integer()
        parser.parse_keyword("inclusive")
        with parser.in_parens():
            inclusive = parser.parse_boolean()
        attributes |= parser.parse_optional_attr_dict()
        inputs, outputs = parse_ins_and_outs(parser)
        op = cls(inputs, outputs, parser.parse_region(), axis, inclusive)
        if parse_result_types(parser) != list(op.result_types):
            parser.raise_error("the results must have the types of `outs`")
        op.attributes |= attributes
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(f" dimension({self.dimension}) inclusive({str(self.inclusive).lower()})")
        printer.print_op_attributes(self.attributes)
        print_ins_and_outs(printer, self.inputs, self.outputs)
        printer.print_string(" ")
        printer.print_region(self.body)
        print_result_types(printer, self.result_types, parentheses=False)


@irdl_op_definition
class AttentionOp(_DestinationOp):
    """`softmax(q @ transpose(k) / sqrt(d) + mask) @ v` on the last two axes.

    A mask of `i1` keeps the scores where it is true. A row with every score masked gives zeros.

        %o = tm_tensor.attention ins(%q, %k, %v : tensor<2x8x4xf16>, tensor<2x6x4xf16>, tensor<2x6x4xf16>)
            outs(%empty : tensor<2x8x4xf16>) -> tensor<2x8x4xf16>
    """

    name = "tm_tensor.attention"

    def verify_(self) -> None:
        verify_destinations(self, self.outputs)
        if len(self.inputs) not in (3, 4) or len(self.outputs) != 1:
            raise VerifyException("takes a query, a key, a value, perhaps a mask, and one output")
        if misfit := self.misfit([shape_of(type) for type in self.operand_types]):
            raise VerifyException(misfit)
        for number, type in enumerate(map(element_of, self.operand_types)):
            if not isinstance(type, AnyFloat) and not (number == 3 < len(self.inputs) and type == i1):
                raise VerifyException(f"operand {number} holds {type}, but must hold floats")

    @staticmethod
    def misfit(shapes: Sequence[tuple[int, ...]]) -> str | None:
        """Why operands of these shapes don't go together, if they don't."""
        q, k, v, *masks, out = shapes
        if len(q) < 2 or any(len(shape) != len(q) for shape in shapes):
            return "all its operands must have one rank, of at least 2"
        batch, (queries, depth), keys, width = q[:-2], q[-2:], k[-2], v[-1]
        wanted = [("key", k, (keys, depth)), ("value", v, (keys, width)), ("output", out, (queries, width))]
        for role, shape, last_two in wanted + [("mask", mask, (queries, keys)) for mask in masks]:
            if not may_be_equal(shape, batch + last_two):
                return f"mismatched shapes: the {role} does not fit the other operands"
        return None

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = parser.parse_optional_attr_dict()
        operands = parse_ins_and_outs(parser)
        return cls.build(operands=operands, result_types=[parse_result_types(parser)], attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_op_attributes(self.attributes)
        print_ins_and_outs(printer, self.inputs, self.outputs)
        print_result_types(printer, self.result_types, parentheses=False)


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Ends a scan's body with the next running value."""

    name = "tm_tensor.yield"

    traits = traits_def(IsTerminator(), Pure())


TMTensor = Dialect("tm_tensor", [ScanOp, AttentionOp, YieldOp])
