"""Helpers for defining the ops of Triton IR, in the syntax that Triton prints.

Triton defines what they mean: https://triton-lang.org/main/dialects/TritonOps.html. It has verified what it
prints, so the verifiers here check only what a rule of `passes/triton/` would otherwise misread.
"""

import re
from typing import TypeVar

from xdsl.ir import SSAValue
from xdsl.irdl import IRDLOperation, ParsePropInAttrDict, irdl_op_definition
from xdsl.irdl.declarative_assembly_format import (
    CustomDirective,
    ParsingState,
    PrintingState,
    TypeDirective,
    irdl_custom_directive,
)
from xdsl.irdl.operations import _OperandFieldDef
from xdsl.parser import Parser
from xdsl.printer import Printer

from ..definition import KnownType
from .types import element_of, is_pointer, loaded_by

FUNCTIONAL = "attr-dict `:` functional-type(operands, results)"

OpT = TypeVar("OpT", bound=IRDLOperation)
OPS: list[type[IRDLOperation]] = []
"""Every op that `define` has made."""


@irdl_custom_directive
class Loaded(CustomDirective):
    """Prints nothing. The result has the type that the first operand points to."""

    result: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        state.result_types[0] = [loaded_by(x) if is_pointer(x) else x for x in state.operand_types[0] or ()]

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        pass


@irdl_custom_directive
class Element(Loaded):
    """Prints nothing. The result has the type of the first operand's elements."""

    result: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        state.result_types[0] = [element_of(source) for source in state.operand_types[0] or ()]


def parse_defined(parser: Parser) -> SSAValue:
    """An operand whose type the syntax does not give."""
    use = parser.parse_unresolved_operand()
    if use.index >= len(values := parser.ssa_values.get(use.operand_name, ())):
        parser.raise_error(f"%{use.operand_name} is used before it is defined", use.span)
    return values[use.index]


class Op(IRDLOperation):
    irdl_options = (ParsePropInAttrDict(),)


def define(cls: type[OpT]) -> type[OpT]:
    """`irdl_op_definition`, for a format that leaves out the types of some operands."""
    fields = {name: field for base in reversed(cls.__mro__) for name, field in vars(base).items()}
    if text := fields.get("assembly_format"):
        operands = [name for name, field in fields.items() if isinstance(field, _OperandFieldDef)]
        untyped = [name for name in operands if not re.search(rf"type\((\${name}\)|operands)", text)]
        cls.assembly_format = " ".join([text, *(f"custom<KnownType>(type(${name}))" for name in untyped)])
        cls.custom_directives = (KnownType, Loaded, Element)
    OPS.append(defined := irdl_op_definition(cls))
    return defined
