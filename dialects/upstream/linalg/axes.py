"""The linalg ops that take a list of axes in place of maps: map, reduce, transpose, broadcast and softmax."""

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar, Self, cast

from xdsl.dialects.builtin import I64, AnyFloat, DenseArrayBase, IntegerAttr, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.irdl import (
    IRDLOperation,
    SameVariadicOperandSize,
    irdl_op_definition,
    operand_def,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..shapes import element_of, may_be_equal, shape_of
from ..syntax import parse_ins_and_outs, parse_integers, print_ins_and_outs, tensor_types
from .structured import PureOnTensors, StructuredOp, YieldOp, verify_destinations

Payload = tuple[type[Operation], dict[str, Attribute]]


def _parse_payload(parser: Parser) -> Payload | None:
    """The short form of a body that is one op: `{ arith.addf }`, or `{ arith.cmpf {predicate = 1} }`."""
    if parser.parse_optional_punctuation("{") is None:
        return None
    start = parser.pos
    name = parser.parse_identifier()
    if (op := parser.ctx.get_optional_op(name)) is None:
        parser.raise_error(f"unknown op {name}", start)
    properties = parser.parse_optional_attr_dict()
    parser.parse_punctuation("}")
    return op, properties


def _payload_body(payload: Payload, operands: Sequence[SSAValue], order: Sequence[int]) -> Region:
    block = Block(arg_types=[element_of(operand.type) for operand in operands])
    op, properties = payload
    arguments = [block.args[position] for position in order]
    result = op.create(operands=arguments, result_types=[block.args[-1].type], properties=properties)
    block.add_ops([result, YieldOp(*result.results)])
    return Region(block)


def _parse_body(parser: Parser) -> Region:
    """`(%a: f32, %b: f32) { ... }`"""

    def parse_argument() -> Parser.Argument:
        argument = parser.parse_argument()
        parser.parse_optional_location()
        return argument

    return parser.parse_region(parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument))


def _print_body(printer: Printer, body: Region) -> None:
    printer.print_string(" ")
    with printer.in_parens():
        printer.print_list(body.block.args, printer.print_block_argument)
    printer.print_string(" ")
    printer.print_region(body, print_entry_block_args=False)


def _parse_axes(parser: Parser, keyword: str) -> DenseArrayBase[I64]:
    parser.parse_keyword(keyword)
    parser.parse_punctuation("=")
    return parse_integers(parser)


def _without(rank: int, axes: Sequence[int]) -> AffineMap:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise VerifyException(f"dimensions {list(axes)} must be different axes, each from 0 to {rank - 1}")
    return AffineMap(rank, 0, tuple(AffineExpr.dimension(axis) for axis in range(rank) if axis not in axes))


@irdl_op_definition
class MapOp(StructuredOp):
    """Applies its body to the elements of inputs that all have the output's shape.

    %z = linalg.map { arith.addf } ins(%x, %y : tensor<8xf32>, tensor<8xf32>) outs(%empty : tensor<8xf32>)
    """

    name = "linalg.map"

    ins = var_operand_def()
    init = operand_def()

    def maps(self) -> tuple[AffineMap, ...]:
        return (AffineMap.identity(len(shape_of(self.init.type))),) * len(self.operands)

    def add_output_argument(self) -> None:
        """Before MLIR 22 the body had no argument for the output."""
        if self.operands and len(self.body.blocks) == 1 and len(self.body.block.args) == len(self.ins):
            self.body.block.insert_arg(element_of(self.init.type), len(self.ins))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        payload = _parse_payload(parser)
        inputs, outputs = parse_ins_and_outs(parser)
        if len(outputs) != 1:
            parser.raise_error("linalg.map takes one output")
        attributes = parser.parse_optional_attr_dict()
        body = (
            _payload_body(payload, [*inputs, *outputs], range(len(inputs)))
            if payload
            else _parse_body(parser)
        )
        return cls.build(
            operands=[inputs, outputs[0]],
            result_types=[tensor_types(outputs)],
            attributes=attributes,
            regions=[body],
        )

    def print(self, printer: Printer) -> None:
        print_ins_and_outs(printer, self.inputs, self.outputs)
        printer.print_op_attributes(self.attributes)
        _print_body(printer, self.body)


@irdl_op_definition
class ReduceOp(StructuredOp):
    """Reduces some axes of its inputs into its outputs.

    %sums = linalg.reduce { arith.addf } ins(%x : tensor<4x8xf32>) outs(%y : tensor<4xf32>) dimensions = [1]
    """

    name = "linalg.reduce"

    ins = var_operand_def()
    inits = var_operand_def()
    dimensions = prop_def(DenseArrayBase.constr(i64))

    irdl_options = (SameVariadicOperandSize(),)

    def output_count(self) -> int:
        return len(self.operands) // 2

    def maps(self) -> tuple[AffineMap, ...]:
        rank, count = len(shape_of(self.operands[0].type)), self.output_count()
        return (AffineMap.identity(rank),) * count + (_without(rank, self.dimensions.get_values()),) * count

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        payload = _parse_payload(parser)
        inputs, outputs = parse_ins_and_outs(parser)
        if len(inputs) != len(outputs):
            parser.raise_error("linalg.reduce takes one output for each input")
        properties = {"dimensions": _parse_axes(parser, "dimensions")}
        attributes = parser.parse_optional_attr_dict()
        body = _payload_body(payload, [*inputs, *outputs], [-1, 0]) if payload else _parse_body(parser)
        return cls.build(
            operands=[inputs, outputs],
            result_types=[tensor_types(outputs)],
            properties=properties,
            attributes=attributes,
            regions=[body],
        )

    def print(self, printer: Printer) -> None:
        print_ins_and_outs(printer, self.inputs, self.outputs)
        printer.print_string(f" dimensions = {list(self.dimensions.get_values())}")
        printer.print_op_attributes(self.attributes)
        _print_body(printer, self.body)


class Rearrangement(StructuredOp, ABC):
    """Copies its input through a map that a list of axes gives."""

    KEYWORD: ClassVar[str]

    input = operand_def()
    init = operand_def()

    def __init__(self, input: SSAValue, output: SSAValue, axes: Sequence[int]) -> None:
        block = Block(arg_types=[element_of(input.type), element_of(output.type)])
        block.add_op(YieldOp(block.args[0]))
        super().__init__(
            operands=[input, output],
            result_types=[tensor_types([output])],
            properties={self.KEYWORD: DenseArrayBase.from_list(i64, axes)},
            regions=[Region(block)],
        )

    @property
    def axes(self) -> tuple[int, ...]:
        return cast(DenseArrayBase[I64], self.properties[self.KEYWORD]).get_values()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        inputs, outputs = parse_ins_and_outs(parser)
        if len(inputs) != 1 or len(outputs) != 1:
            parser.raise_error(f"{cls.name} takes one input and one output")
        op = cls(inputs[0], outputs[0], _parse_axes(parser, cls.KEYWORD).get_values())
        op.attributes |= parser.parse_optional_attr_dict()
        return op

    def print(self, printer: Printer) -> None:
        print_ins_and_outs(printer, self.inputs, self.outputs)
        printer.print_string(f" {self.KEYWORD} = {list(self.axes)}")
        printer.print_op_attributes(self.attributes)


@irdl_op_definition
class TransposeOp(Rearrangement):
    """Axis `i` of the output is axis `permutation[i]` of the input.

    %y = linalg.transpose ins(%x : tensor<4x8xf32>) outs(%empty : tensor<8x4xf32>) permutation = [1, 0]
    """

    name = "linalg.transpose"
    KEYWORD: ClassVar[str] = "permutation"

    permutation = prop_def(DenseArrayBase.constr(i64))

    def maps(self) -> tuple[AffineMap, ...]:
        axes, rank = self.axes, len(self.axes)
        if sorted(axes) != list(range(rank)):
            raise VerifyException(f"{list(axes)} is not a permutation; name each axis once")
        read = tuple(AffineExpr.dimension(axes.index(axis)) for axis in range(rank))
        return AffineMap(rank, 0, read), AffineMap.identity(rank)


@irdl_op_definition
class BroadcastOp(Rearrangement):
    """Repeats its input along the output's axes named in `dimensions`.

    %y = linalg.broadcast ins(%x : tensor<8xf32>) outs(%empty : tensor<4x8xf32>) dimensions = [0]
    """

    name = "linalg.broadcast"
    KEYWORD: ClassVar[str] = "dimensions"

    dimensions = prop_def(DenseArrayBase.constr(i64))

    def maps(self) -> tuple[AffineMap, ...]:
        rank = len(shape_of(self.init.type))
        return _without(rank, self.axes), AffineMap.identity(rank)


@irdl_op_definition
class SoftmaxOp(IRDLOperation):
    """`exp(x - max(x)) / sum(exp(x - max(x)))` along one axis. It is three loop nests, so not structured.

    %y = linalg.softmax dimension(1) ins(%x : tensor<4x8xf32>) outs(%e : tensor<4x8xf32>) -> tensor<4x8xf32>
    """

    name = "linalg.softmax"

    input = operand_def()
    output = operand_def()
    res = var_result_def()
    axis = prop_def(IntegerAttr[I64], prop_name="dimension")

    traits = traits_def(PureOnTensors())
    assembly_format = (
        "attr-dict `dimension` `(` $dimension `)` `ins` `(` $input `:` type($input) `)` "
        "`outs` `(` $output `:` type($output) `)` (`->` type($res)^)?"
    )

    @property
    def dimension(self) -> int:
        return self.axis.value.data

    def verify_(self) -> None:
        verify_destinations(self, [self.output])
        source, target = self.operand_types
        if not may_be_equal(shape_of(source), shape_of(target)) or element_of(source) != element_of(target):
            raise VerifyException(f"mismatched shapes: the input is {source}, but the output is {target}")
        if not isinstance(element_of(source), AnyFloat):
            raise VerifyException(f"needs floats, not {element_of(source)}")
        if not 0 <= self.dimension < len(shape_of(source)):
            raise VerifyException(f"{source} has no axis {self.dimension}")
