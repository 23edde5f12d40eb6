"""Extends xDSL's parser with the rest of upstream's syntax, and records the location of each op."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from itertools import chain
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    FileLineColLoc,
    IndexType,
    IntAttr,
    LocationAttr,
    ModuleOp,
    NameLoc,
    NoneAttr,
    StringAttr,
    TensorType,
    UnknownLoc,
    UnregisteredAttr,
)
from xdsl.ir import Attribute, AttributeInvT, Operation, Region, SSAValue
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineExpr,
    AffineMap,
    AffineSet,
)
from xdsl.parser import Parser, ParserState, UnresolvedOperand
from xdsl.parser.affine_parser import AffineParser
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.lexer import Input, Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

from . import constants
from .spellings import SPELLINGS

# xDSL evaluates and prints affine expressions by recursion, so one must fit Python's stack.
MAX_AFFINE_TERMS = 200


class _Lexer(MLIRLexer):
    # Names may use any alphabet. The repeats are possessive, because xDSL's patterns take exponential time on
    # an unterminated string.
    bare_identifier_suffix_regex = re.compile(r"[\w$.]*")
    _suffix_id = re.compile(r"[0-9]+|[\w$.-]+")
    _whitespace_regex = re.compile(r"(?://[^\n]*+|\s++)*+")
    _string = re.compile(r'"(?:[^"\\\n]++|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"')

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        """xDSL prints a non-ASCII string with escapes, and would read that back as bytes."""
        if (match := self._string.match(self.input.content, start_pos)) is None:
            span = Span(start_pos, self.pos, self.input)
            raise ParseError(span, "this string has an unknown escape, or does not end on its line")
        self.pos = match.end()
        return Token(MLIRTokenKind.STRING_LIT, StringLiteral(start_pos, self.pos, self.input))


class _AffineParser(AffineParser):
    """Also reads semi-affine expressions, which multiply or divide by a symbol, and `symbol(%n)`."""

    _KINDS = {kind.get_token(): kind for kind in AffineBinaryOpKind}

    def _create_binop_expr(self, lhs: AffineExpr, rhs: AffineExpr, binop: MLIRToken) -> AffineExpr:
        sides = (lhs, rhs) if binop.text == "*" else (rhs,)
        if binop.text in ("+", "-") or any(isinstance(side, AffineConstantExpr) for side in sides):
            return super()._create_binop_expr(lhs, rhs, binop)
        if all(side.used_dims() for side in sides):
            raise ParseError(binop.span, f"`{binop.text}` by a dimension is not affine; pass it as a symbol")
        return AffineBinaryOpExpr(self._KINDS[binop.text], lhs, rhs)

    def _parse_primary(self, parse_optional_bare_id: Callable[[], AffineExpr | None]) -> AffineExpr:
        self.parse_optional_keyword("symbol")
        return super()._parse_primary(parse_optional_bare_id)


class UpstreamParser(Parser):
    """Locates each op at its position in the text, and records any written `loc(...)` separately."""

    def __init__(self, context: Context, text: str, name: str, first_line: int = 1) -> None:
        super().__init__(context, "", name)
        self._parser_state = ParserState(_Lexer(Input(text, name)))
        self.resources: dict[str, bytes] = {}
        self._file = StringAttr(name)
        self._first_line = first_line
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._first_uses: dict[str, Span] = {}
        self._written_locations: dict[LocationAttr, LocationAttr] = {}

    def place(self, position: int) -> FileLineColLoc:
        line = bisect_right(self._line_starts, position) - 1
        column = position - self._line_starts[line] + 1
        return FileLineColLoc(self._file, IntAttr(line + self._first_line), IntAttr(column))

    def written_location(self, op: Operation) -> LocationAttr:
        """The file and line that the op's `loc(...)` gives, or else its place in the text."""
        if not self._written_locations:
            return op.location
        location = self._written_locations.get(op.location)
        for _ in range(len(self.attribute_aliases)):  # Enough for any chain of aliases, and ends a cycle.
            if not isinstance(location, NameLoc):
                break
            location = self.attribute_aliases.get(location.desc.data)
        return location if isinstance(location, FileLineColLoc) else op.location

    def parse_operation(self) -> Operation:
        start = self._current_token.span
        try:
            op = super().parse_operation()
        except VerifyException as error:
            raise ParseError(start, str(error)) from None
        place = self.place(start.start)
        if not isinstance(op.location, UnknownLoc):
            self._written_locations[place] = op.location
        op.location = place
        for region in op.regions:  # Locate the implicit ops too, such as a named op's body or a bare yield.
            for nested in region.ops if len(region.blocks) == 1 else ():
                if isinstance(nested.location, UnknownLoc):
                    nested.location = place
        return op

    def resolve_operand(self, operand: UnresolvedOperand, type: AttributeInvT) -> SSAValue[AttributeInvT]:
        if operand.operand_name not in self.ssa_values:
            self._first_uses.setdefault(operand.operand_name, operand.span)
        return super().resolve_operand(operand, type)

    def parse_region(self, arguments: Sequence[Parser.Argument] | None = None) -> Region:
        """Skip a `loc(...)` before the region. xDSL prints one in `scf.while`, and saved programs hold it."""
        self.parse_optional_location()
        return super().parse_region(arguments)

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        try:
            return super().parse_module(allow_implicit_module)
        except ParseError as error:
            if not error.msg.startswith("values used but not defined"):
                raise
            name = next(iter(self.forward_ssa_references))  # xDSL would point at the end of the file.
            raise ParseError(
                self._first_uses[name], f"%{name} is never defined where this op can see it"
            ) from None

    def _get_op_by_name(self, name: str) -> Any:
        op = self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)
        start = self.lexer.input.content.rfind(name, 0, self.pos)
        custom = self.lexer.input.content[start - 1 : start] != '"'
        if op and custom and op.name in SPELLINGS:
            return _Respelled(op)
        if op is None or (custom and op.parse.__func__ is Operation.parse.__func__):
            self.raise_error(self._unknown(name), start if start >= 0 else self.pos)
        return op

    def _unknown(self, name: str) -> str:
        dialect = name.partition(".")[0]
        if "." in name and dialect not in self.ctx.registered_dialect_names:
            return f"unsupported op {name}: lower it first to linalg, tensor, arith, math and scf"
        close = get_close_matches(name, {op.name for op in self.ctx.loaded_ops} - {name}, n=1, cutoff=0.85)
        return f"unknown or unsupported op {name}" + (f"; did you mean {close[0]}?" if close else "")

    def _parse_builtin_dense_attr(self) -> DenseIntOrFPElementsAttr:
        return constants.parse_dense(self)

    def parse_affine_map(self) -> AffineMap:
        start, map = self.pos, _AffineParser(self._parser_state).parse_affine_map()
        if any(sum(1 for _ in result.dfs()) > 2 * MAX_AFFINE_TERMS for result in map.results):
            self.raise_error(f"an affine expression may have at most {MAX_AFFINE_TERMS} terms", start)
        return map

    def parse_optional_attr_dict(self) -> dict[str, Attribute]:
        """MLIR 24 writes hints about memory before this, as `alignment = 64` or `alignment(64)`."""
        while self._current_token.text in ("alignment", "nontemporal", "invariant"):
            self._consume_token()
            bracketed = self.parse_optional_punctuation("=") is None and self.parse_punctuation("(")
            self.parse_integer()
            if bracketed:
                self.parse_punctuation(")")
        return super().parse_optional_attr_dict()

    def parse_affine_set(self) -> AffineSet:
        return _AffineParser(self._parser_state).parse_affine_set()

    def parse_affine_map_of_ssa_ids(self) -> tuple[AffineMap, Sequence[SSAValue[IndexType]]]:
        map, spans = _AffineParser(self._parser_state).parse_affine_map_of_ssa_ids()
        return map, [self.resolve_operand(UnresolvedOperand(span, 0), IndexType()) for span in spans]

    def parse_affine_bounds(self, combiner: str) -> tuple[AffineMap, list[int], list[SSAValue]]:
        """`(0, max(%m, 1))`: a map of all the expressions, how many each bound has, and its operands."""
        inner, parens = _AffineParser(self._parser_state), self.Delimiter.PAREN
        value, _, spans = inner._get_parse_optional_ssa_value()

        def bound() -> list[AffineExpr]:
            kind = parens if self.parse_optional_keyword(combiner) else None
            expression = partial(inner._parse_affine_expr, value)
            return self.parse_comma_separated_list(kind, expression) if kind else [expression()]

        bounds = self.parse_comma_separated_list(parens, bound)
        operands: list[SSAValue] = [self.resolve_operand(UnresolvedOperand(x, 0), IndexType()) for x in spans]
        return AffineMap(0, len(spans), tuple(chain(*bounds))), list(map(len, bounds)), operands

    def _parse_dialect_type_or_attribute_body(
        self, attr_name: str, is_type: bool, is_opaque: bool, starting_opaque_pos: int | None
    ) -> Any:
        """An attribute of an unknown dialect is kept as its text, since it means nothing to known ops."""
        strict = not self.ctx.allow_unregistered
        is_foreign = attr_name.partition(".")[0] not in self.ctx.registered_dialect_names
        self.ctx.allow_unregistered |= is_foreign and not is_type
        try:
            return super()._parse_dialect_type_or_attribute_body(
                attr_name, is_type, is_opaque, starting_opaque_pos
            )
        finally:
            self.ctx.allow_unregistered = not strict

    def _parse_tensor_attrs(self) -> Any:
        start, type = self.pos, super()._parse_tensor_attrs()
        if isinstance(type, TensorType) and isinstance(encoding := type.encoding, UnregisteredAttr):
            self.raise_error(
                f"the encoding #{encoding.attr_name.data} is not supported; use plain, dense tensors", start
            )
        return type

    # xDSL keeps the bytes of resources in one table for the whole process, and never frees them.

    def _parse_dialect_resource_handle(self, dialect_name: str, interface: object) -> str:
        return self.parse_identifier_or_str_literal()

    def _parse_resource(self, dialect_name: str, interface: object) -> None:
        handle = self.parse_identifier_or_str_literal()
        self.parse_punctuation(":")
        self.resources[handle] = constants.from_hexadecimal(self.parse_str_literal())

    def _parse_external_resources(self) -> None:
        self.raise_error("external resources are not supported; put the bytes under dialect_resources")

    def _parse_location(self) -> LocationAttr:
        """Parse a location, and keep its first file and line. An alias may be defined later, so it stays a
        name.
        """
        if (alias := self._parse_optional_token(MLIRTokenKind.HASH_IDENT)) is not None:
            return NameLoc(StringAttr(alias.text), NoneAttr())
        if (name := self.parse_optional_str_literal()) is not None:
            return self._parse_named_location(name)
        parts: list[LocationAttr] = []
        if self.parse_optional_keyword("callsite"):
            with self.in_parens():
                parts.append(self._parse_location())
                self.parse_keyword("at")
                parts.append(self._parse_location())
        elif self.parse_optional_keyword("fused"):
            self.parse_optional_comma_separated_list(self.Delimiter.ANGLE, self.parse_attribute)
            parts = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
        else:
            self.parse_keyword("unknown", " or another kind of location")
        return next((part for part in parts if not isinstance(part, UnknownLoc)), UnknownLoc())

    def _parse_named_location(self, name: str) -> LocationAttr:
        """`"name"`, `"name"(location)`, or `"file":1:2 to 3:4` with or without its later numbers."""
        if self.parse_optional_punctuation(":") is None:
            inner = self.parse_optional_comma_separated_list(self.Delimiter.PAREN, self._parse_location)
            return inner[0] if inner else UnknownLoc()
        line = self.parse_integer()
        column = self.parse_integer() if self.parse_optional_punctuation(":") else 0
        if self.parse_optional_keyword("to"):
            self.parse_optional_integer()
            self.parse_punctuation(":")
            self.parse_integer()
        return FileLineColLoc(StringAttr(name), IntAttr(line), IntAttr(column))


class _Respelled:
    """Stands in for an op's class while its custom form is parsed."""

    def __init__(self, op: type[Operation]) -> None:
        self.op = op

    def dialect_name(self) -> str:
        return self.op.dialect_name()

    def parse(self, parser: Parser) -> Operation:
        return SPELLINGS[self.op.name](self.op, parser)
