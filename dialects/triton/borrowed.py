"""The ops that Triton takes from other dialects.

xDSL's comparisons, conversions and `select` take only scalars, and Triton applies them to whole tensors. So
Triton IR has elementwise ops of its own under the same names, which share one syntax.
"""

from typing import Self

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, i1, i64
from xdsl.irdl import operand_def, opt_prop_def, result_def, traits_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from ..definition import Word, require
from ..verify import SelfVerifying
from .definition import Op, define, parse_defined
from .types import shape_of, with_element

COMPARISONS = {"arith.cmpi": arith.CMPI_COMPARISON_OPERATIONS, "arith.cmpf": arith.CMPF_COMPARISON_OPERATIONS}
_CASTS = "extf truncf extsi extui trunci sitofp uitofp fptosi fptoui bitcast"
CASTS = [f"arith.{name}" for name in _CASTS.split()]
_OTHERS = {
    "arith": "addi subi muli divsi divui remsi remui minsi minui maxsi maxui andi ori xori shli shrsi shrui "
    "addf subf mulf divf remf negf minnumf maxnumf minimumf maximumf select",
    "math": "absf absi ceil floor cos sin erf exp exp2 log log2 sqrt rsqrt fma",
    "tt": "precise_sqrt precise_divf approx_divf mulhiui",
}
_PERMISSIONS = ("fastmath", "overflow", "exact", "nneg")


class Elementwise(Op):
    """`%less = arith.cmpi slt, %x, %y : tensor<64xi32>`, or the like without a predicate."""

    predicate = opt_prop_def(IntegerAttr)
    arguments = var_operand_def()
    result = result_def()
    traits = traits_def(SelfVerifying())

    @property
    def test(self) -> str:
        """The name of a comparison's predicate."""
        assert self.predicate is not None
        return COMPARISONS[self.name][self.predicate.value.data]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties = {}
        if cls.name in COMPARISONS:
            tests = COMPARISONS[cls.name]
            properties["predicate"] = IntegerAttr(tests.index(parser.parse_keyword_in(tests)), i64)
            parser.parse_punctuation(",")
        operands = parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: parse_defined(parser))
        while parser.parse_optional_keyword_in(_PERMISSIONS):
            parser.parse_optional_comma_separated_list(parser.Delimiter.ANGLE, parser.parse_identifier)
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        type = parser.parse_type()
        if parser.parse_optional_keyword("to") or parser.parse_optional_punctuation(","):
            type = parser.parse_type()
        type = with_element(type, i1) if properties else type
        return cls.create(
            operands=operands, result_types=[type], properties=properties, attributes=attributes
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.test}, " if self.name in COMPARISONS else " ")
        printer.print_list(self.arguments, printer.print_ssa_value)
        printer.print_op_attributes(self.attributes)
        first, result = self.arguments[0].type, self.result.type
        if self.name in CASTS:
            printer.print_string(f" : {first} to {result}")
        elif self.name == "arith.select":
            printer.print_string(f" : {first}, {result}" if shape_of(first) else f" : {result}")
        else:
            printer.print_string(f" : {first}")

    def verify_(self) -> None:
        types = self.operand_types[self.name == "arith.select" :]
        require(len(set(types)) == 1, "needs operands of one type")
        require(shape_of(types[0]) == shape_of(self.result.type), "cannot change the shape")
        require(self.name in (*CASTS, *COMPARISONS) or types[0] == self.result.type, f"gives {types[0]}")


for _name in (*COMPARISONS, *CASTS, *(f"{key}.{x}" for key, names in _OTHERS.items() for x in names.split())):
    define(type(_name, (Elementwise,), {"name": _name}))


@define
class PoisonOp(Op):
    """A value that the program does not use, such as that of a loop's variable before the loop."""

    name = "ub.poison"
    result = result_def()
    assembly_format = "attr-dict `:` type($result)"


@define
class AssumeOp(Op):
    name = "llvm.intr.assume"
    condition = operand_def(i1)
    assembly_format = "$condition attr-dict `:` type($condition)"


@define
class GpuBarrierOp(Op):
    """`tl.debug_barrier` in Triton 3.6."""

    name = "gpu.barrier"
    assembly_format = "attr-dict"


@define
class BarrierOp(Op):
    name = "ttg.barrier"
    memory = opt_prop_def(Word)
    assembly_format = "$memory attr-dict"
