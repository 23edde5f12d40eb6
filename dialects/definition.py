"""Helpers for defining ops: properties that hold plain values, short assembly formats and verifier checks.

An op's docstring ends with an indented example. The examples of one dialect, in the order of their
definitions, may use each other's results and the values that the dialect's own docstring declares.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Data, Region, SpacedOpaqueSyntaxAttribute
from xdsl.irdl import IRDLOperation, irdl_attr_definition, irdl_op_definition
from xdsl.irdl.declarative_assembly_format import (
    CustomDirective,
    ParsingState,
    PrintingState,
    RegionVariable,
    TypeDirective,
    irdl_custom_directive,
)
from xdsl.irdl.operations import _OperandFieldDef
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from .internals import Concrete as Concrete
from .internals import Interned, QuickOp, speed_up


@irdl_attr_definition
class Number(Data[int], SpacedOpaqueSyntaxAttribute, metaclass=Interned):
    """A non-negative integer, such as a count, a size or an axis."""

    name = "tile.number"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> int:
        return parser.parse_integer(allow_boolean=False, allow_negative=False)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_int(self.data)


@irdl_attr_definition
class Numbers(Data[tuple[int, ...]], SpacedOpaqueSyntaxAttribute, metaclass=Interned):
    """A list of non-negative integers."""

    name = "tile.numbers"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[int, ...]:
        items = parser.parse_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: Number.parse_parameter(parser)
        )
        return tuple(items)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(str(list(self.data)))


@irdl_attr_definition
class Integers(Data[tuple[int, ...]], SpacedOpaqueSyntaxAttribute):
    """A list of integers of either sign."""

    name = "tile.integers"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[int, ...]:
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(str(list(self.data)))


@irdl_attr_definition
class Word(Data[str], SpacedOpaqueSyntaxAttribute, metaclass=Interned):
    """A keyword from a small set, which the op's verifier lists."""

    name = "tile.word"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        return parser.parse_identifier()

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(self.data)


def number(value: int | None) -> Number | None:
    return None if value is None else Number(value)


def number_or(attribute: Number | None, default: int) -> int:
    return default if attribute is None else attribute.data


def word(text: str | None) -> Word | None:
    return None if text is None else Word(text)


def flag(present: bool) -> UnitAttr | None:
    return UnitAttr() if present else None


def require(condition: object, complaint: str | Callable[[], str]) -> None:
    """Fail verification unless the condition holds. The op's name is put in front of the complaint.

    Printing a type is slow, so a common op gives a function that makes any complaint that quotes one.
    """
    if not condition:
        raise VerifyException(complaint if isinstance(complaint, str) else complaint())


def require_choice(word: Word, choices: Iterable[str]) -> None:
    if word.data not in choices:
        raise VerifyException(f"does not know `{word.data}`; choose from {', '.join(choices)}")


@irdl_custom_directive
class KnownType(CustomDirective):
    """Prints nothing, and takes an operand's type from its definition when parsing."""

    types: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        index: int = self.types.inner.index  # pyright: ignore[reportAttributeAccessIssue]
        types = []
        for use in state.operands[index] or ():
            values = parser.ssa_values.get(use.operand_name, ())
            if use.index >= len(values):
                parser.raise_error(f"%{use.operand_name} is used before it is defined", use.span)
            types.append(values[use.index].type)
        state.operand_types[index] = types

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        pass


@irdl_custom_directive
class Body(CustomDirective):
    """A region of one block, which it has even when it is written `{}`."""

    region: RegionVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        region = parser.parse_region()
        state.regions[self.region.index] = (region if region.blocks else Region(Block()),)

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        printer.print_string(" ")
        printer.print_region(op.regions[self.region.index], print_empty_block=False)


class Op(QuickOp):
    """An op whose assembly format leaves out the types of its operands: with layouts, they are long."""


OpT = TypeVar("OpT", bound=Op)


def define(cls: type[OpT]) -> type[OpT]:
    """`irdl_op_definition` for an `Op`: it completes the assembly format."""
    fields = {name: field for base in reversed(cls.__mro__) for name, field in vars(base).items()}
    operands = [name for name, field in fields.items() if isinstance(field, _OperandFieldDef)]
    for name in operands:  # xDSL would number a class's own operands before its inherited ones.
        if name in vars(cls):
            delattr(cls, name)
        setattr(cls, name, fields[name])
    text = fields["assembly_format"]
    text = text if "attr-dict" in text else f"{text} attr-dict"
    cls.assembly_format = " ".join([text, *(f"custom<KnownType>(type(${name}))" for name in operands)])
    cls.custom_directives = (KnownType, Body)
    return speed_up(irdl_op_definition(cls))
