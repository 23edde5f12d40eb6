"""The ops of torch-mlir's `tm_tensor` dialect that its exporter leaves among linalg ops."""

from abc import ABC
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    AnyFloat,
    BoolAttr,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    IntegerType,
    UnitAttr,
    i1,
    i64,
)
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, Dialect, Region, SSAValue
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

SKIP_OUTSIDE = "warploom.skip_outside"


class _DestinationOp(IRDLOperation, ABC):
    inputs = var_operand_def()
    outputs = var_operand_def()
    res = var_result_def()

    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(PureOnTensors())


@irdl_op_definition
class ScanOp(_DestinationOp):
    """A prefix scan along one axis. The body takes the running value, then the next element.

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
        _verify_body(self.body, element_of(self.inputs[0].type), self.outputs, "outputs")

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
class ScatterOp(_DestinationOp):
    """Combine updates, one after another, into the parts of a tensor that rows of indices select.

    Update n is the window `updates[n]`, whose axes are the last axes of the original. It starts at
    `indices[n, k]` along axis `dimension_map[k]`, and at 0 along the others. The body takes an element of
    the update, then the original's. `unique_indices(true)` promises that no two windows overlap.
    A window that does not fit is an error, but with the attribute `warploom.skip_outside` it is skipped.

        %new = tm_tensor.scatter {dimension_map = array<i64: 0>} unique_indices(false)
            ins(%rows, %at : tensor<3x4xf32>, tensor<3x1xi32>) outs(%table : tensor<8x4xf32>) {
        ^bb0(%update: f32, %original: f32):
          %sum = arith.addf %original, %update : f32
          tm_tensor.yield %sum : f32
        } -> tensor<8x4xf32>
    """

    name = "tm_tensor.scatter"

    axes = prop_def(DenseArrayBase[I64], prop_name="dimension_map")
    unique = prop_def(BoolAttr, prop_name="unique_indices")
    body = region_def("single_block")

    def __init__(
        self,
        updates: SSAValue,
        indices: SSAValue,
        original: SSAValue,
        dimension_map: Sequence[int],
        unique_indices: bool,
        body: Region | None = None,
        skips_outside: bool = False,
    ) -> None:
        """With no body, an update replaces the original's element."""
        if body is None:
            body = Region(Block(arg_types=[element_of(original.type)] * 2))
            body.block.add_op(YieldOp(body.block.args[0]))
        super().__init__(
            operands=[[updates, indices], [original]],
            result_types=[tensor_types([original])],
            properties={
                "dimension_map": DenseArrayBase.from_list(i64, dimension_map),
                "unique_indices": BoolAttr.from_bool(unique_indices),
            },
            attributes={SKIP_OUTSIDE: UnitAttr()} if skips_outside else {},
            regions=[body],
        )

    @property
    def skips_outside(self) -> bool:
        return SKIP_OUTSIDE in self.attributes

    @property
    def updates(self) -> SSAValue:
        return self.inputs[0]

    @property
    def indices(self) -> SSAValue:
        return self.inputs[1]

    @property
    def original(self) -> SSAValue:
        return self.outputs[0]

    @property
    def dimension_map(self) -> tuple[int, ...]:
        return tuple(self.axes.get_values())

    @property
    def unique_indices(self) -> bool:
        return bool(self.unique.value.data)

    def verify_(self) -> None:
        verify_destinations(self, self.outputs)
        if (len(self.inputs), len(self.outputs)) != (2, 1):
            raise VerifyException("takes two inputs, the updates and their indices, and one output")
        if not isinstance(type := element_of(self.indices.type), IntegerType | IndexType) or type == i1:
            raise VerifyException(f"its indices hold {type}, but must hold integers")
        if misfit := self.misfit(*map(shape_of, self.operand_types)):
            raise VerifyException(misfit)
        _verify_body(self.body, element_of(self.original.type), [self.updates], "updates")

    def misfit(self, updates: Sequence[int], indices: Sequence[int], original: Sequence[int]) -> str | None:
        """The reason why operands of these shapes are incompatible, or None if they are compatible."""
        axes, rank = self.dimension_map, len(original)
        if len(indices) != 2 or indices[1] != len(axes):
            return (
                "its indices must have a row for each update, "
                f"and a column for each of the {len(axes)} axes in `dimension_map`"
            )
        if len(set(axes) & set(range(rank))) != len(axes):
            return f"`dimension_map` must list different axes of the output, each below {rank}"
        if not may_be_equal(updates[:1], indices[:1]):
            return "mismatched shapes: the updates and the indices must have the same first extent"
        if (first := rank - len(updates[1:])) < 0:
            return f"an update has {len(updates) - 1} axes, but the output has only {rank}"
        if missing := [axis for axis in range(first) if axis not in axes]:
            return f"neither indices nor updates cover axis {missing[0]}; add it to `dimension_map`"
        for axis, extent in enumerate(updates[1:], first):
            if extent > original[axis] != DYNAMIC_INDEX and updates[0] != 0:
                return f"mismatched shapes: an update spans {extent} of {original[axis]} along axis {axis}"
        return None

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = parser.parse_optional_attr_dict()
        parser.parse_keyword("unique_indices")
        with parser.in_parens():
            unique = BoolAttr.from_bool(parser.parse_boolean())
        if (axes := attributes.pop("dimension_map", None)) is None:
            parser.raise_error("expected `{dimension_map = array<i64: ...>}` before `unique_indices`")
        operands, body = parse_ins_and_outs(parser), parser.parse_region()
        return cls.build(
            operands=operands,
            result_types=[parse_result_types(parser)],
            properties={"dimension_map": axes, "unique_indices": unique},
            attributes=attributes,
            regions=[body],
        )

    def print(self, printer: Printer) -> None:
        printer.print_op_attributes({"dimension_map": self.axes, **self.attributes})
        printer.print_string(f" unique_indices({str(self.unique_indices).lower()})")
        print_ins_and_outs(printer, self.inputs, self.outputs)
        printer.print_string(" ")
        printer.print_region(self.body)
        print_result_types(printer, self.result_types, parentheses=False)


def _verify_body(body: Region, element: Attribute, others: Sequence[SSAValue], role: str) -> None:
    if not isinstance(end := body.block.last_op, YieldOp):
        raise VerifyException("its body must end in tm_tensor.yield")
    types = {*(element_of(other.type) for other in others), *body.block.arg_types, *end.operand_types}
    if types != {element} or (len(body.block.args), len(end.operands)) != (2, 1):
        raise VerifyException(f"its {role} must hold {element}, and its body take two of them and yield one")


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
        """The reason why operands of these shapes are incompatible, or None if they are compatible."""
        q, k, v, *masks, out = shapes
        if len(q) < 2 or any(len(shape) != len(q) for shape in shapes):
            return "all its operands must have one rank, of at least 2"
        batch, (queries, head_dim), keys, width = q[:-2], q[-2:], k[-2], v[-1]
        wanted = [
            ("key", k, (keys, head_dim)),
            ("value", v, (keys, width)),
            ("output", out, (queries, width)),
        ]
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
    """Ends the body of a scan or a scatter with the combined value."""

    name = "tm_tensor.yield"

    traits = traits_def(IsTerminator(), Pure())


TMTensor = Dialect("tm_tensor", [ScanOp, ScatterOp, AttentionOp, YieldOp])
