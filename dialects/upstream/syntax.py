"""Pieces of custom syntax that several upstream ops share."""

from collections.abc import Sequence

from xdsl.dialects.builtin import I64, DenseArrayBase, TensorType, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer


def parse_operand_group(parser: Parser, keyword: str) -> Sequence[SSAValue]:
    """Parse an optional `keyword(%a, %b : type, type)`."""
    position = parser.pos
    if parser.parse_optional_keyword(keyword) is None:
        return ()
    parser.parse_punctuation("(")
    if parser.parse_optional_punctuation(")"):
        return ()
    names = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
    parser.parse_punctuation(":")
    types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    parser.parse_punctuation(")")
    return parser.resolve_operands(names, types, position)


def parse_ins_and_outs(
    parser: Parser, needs_outs: bool = True
) -> tuple[Sequence[SSAValue], Sequence[SSAValue]]:
    inputs = parse_operand_group(parser, "ins")
    outputs = parse_operand_group(parser, "outs")
    if needs_outs and not outputs:
        parser.raise_error("expected the destination, as `outs(%value : type)`")
    return inputs, outputs


def print_ins_and_outs(printer: Printer, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
    for keyword, values in (("ins", inputs), ("outs", outputs)):
        if values:
            printer.print_string(f" {keyword}")
            with printer.in_parens():
                printer.print_list(values, printer.print_ssa_value)
                printer.print_string(" : ")
                printer.print_list([value.type for value in values], printer.print_attribute)


def parse_integers(parser: Parser) -> DenseArrayBase[I64]:
    """Parse `[1, 2]`."""
    return DenseArrayBase.from_list(
        i64, parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
    )


def parse_result_types(parser: Parser) -> list[Attribute]:
    """Parse an optional `-> a`, `-> a, b` or `-> (a, b)`."""
    if parser.parse_optional_punctuation("->") is None:
        return []
    types = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    if types is None:
        types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    return list(types)


def print_result_types(printer: Printer, types: Sequence[Attribute], parentheses: bool = True) -> None:
    if types:
        opening, closing = ("(", ")") if parentheses and len(types) > 1 else ("", "")
        printer.print_string(f" -> {opening}")
        printer.print_list(types, printer.print_attribute)
        printer.print_string(closing)


def tensor_types(outputs: Sequence[SSAValue]) -> list[Attribute]:
    """The result types of an op with these destinations. Tensors are returned; memrefs change in place."""
    return [output.type for output in outputs if isinstance(output.type, TensorType)]
