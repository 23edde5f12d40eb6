"""Upstream's spellings of ops that xDSL has, but parses only in part.

Each function reads what follows the op's name and builds xDSL's own class, so that passes see
no difference. Flags that only permit an optimisation are dropped where the class has no place
for them.
"""

from collections.abc import Callable

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import (
    DenseResourceAttr,
    IndexType,
    IntegerAttr,
    StringAttr,
    TensorType,
    UnitAttr,
    i1,
    i64,
)
from xdsl.dialects.utils import parse_assignment
from xdsl.ir import Attribute, Operation, Region
from xdsl.parser import Parser

from . import constants
from .buffers import parse_conversion, parse_materialisation
from .loop_forms import parse_affine_if, parse_parallel
from .shapes import element_of, shape_of
from .syntax import parse_result_types

# Properties that promise something about the operands, or give a hint. An op means the same without them.
PERMISSIONS = ("fastmath", "overflowFlags", "isExact", "nonNeg", "alignment", "invariant", "no_inline")
_PERMISSION_KEYWORDS = ("fastmath", "overflow", "exact", "nneg")
_ROUNDINGS = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")


def _skip_permissions(parser: Parser) -> None:
    while any(parser.parse_optional_keyword(keyword) for keyword in _PERMISSION_KEYWORDS):
        parser.parse_optional_comma_separated_list(parser.Delimiter.ANGLE, parser.parse_identifier)


def _booleans_like(type: Attribute) -> Attribute:
    return TensorType(i1, type.get_shape()) if isinstance(type, TensorType) else i1


def _parse_cast(op: type[Operation], parser: Parser) -> Operation:
    """`%x to_nearest_even fastmath<fast> : tensor<4xf32> to tensor<4xf16>`"""
    name = parser.parse_unresolved_operand()
    properties: dict[str, Attribute] = {}
    for number, rounding in enumerate(_ROUNDINGS):
        if parser.parse_optional_keyword(rounding):
            properties["roundingmode"] = IntegerAttr(number, i64)
    _skip_permissions(parser)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    operand = parser.resolve_operand(name, parser.parse_type())
    parser.parse_keyword("to")
    return op.create(
        operands=[operand], result_types=[parser.parse_type()], properties=properties, attributes=attributes
    )


def _parse_test(op: type[Operation], parser: Parser) -> Operation:
    """`olt, %x, %y : tensor<4xf32>`, or with no predicate and one operand; the result is booleans."""
    properties: dict[str, Attribute] = {}
    if op in (arith.CmpfOp, arith.CmpiOp):
        predicates = (
            arith.CMPF_COMPARISON_OPERATIONS if op is arith.CmpfOp else arith.CMPI_COMPARISON_OPERATIONS
        )
        start = parser.pos
        if (predicate := parser.parse_optional_identifier_or_str_literal()) not in predicates:
            parser.raise_error(f"expected one of the predicates {', '.join(predicates)}", start)
        properties["predicate"] = IntegerAttr(predicates.index(predicate), i64)
        parser.parse_punctuation(",")
    names = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
    _skip_permissions(parser)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    type = parser.parse_type()
    operands = [parser.resolve_operand(name, type) for name in names]
    return op.create(
        operands=operands, result_types=[_booleans_like(type)], properties=properties, attributes=attributes
    )


def _parse_division(op: type[Operation], parser: Parser) -> Operation:
    """`%x, %y exact : i32`"""
    start = parser.pos
    names = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
    _skip_permissions(parser)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    type = parser.parse_type()
    operands = parser.resolve_operands(names, [type, type], start)
    return op.create(operands=operands, result_types=[type], attributes=attributes)


def _parse_select(op: type[Operation], parser: Parser) -> Operation:
    """`%mask, %x, %y : tensor<4xi1>, tensor<4xf32>`"""
    start = parser.pos
    names = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    condition, type = i1, parser.parse_type()
    if parser.parse_optional_punctuation(","):
        condition, type = type, parser.parse_type()
    operands = parser.resolve_operands(names, [condition, type, type], start)
    return op.create(operands=operands, result_types=[type], attributes=attributes)


def _parse_for(op: type[Operation], parser: Parser) -> Operation:
    """`%i = %a to %b step %c iter_args(%x = %y) -> f32 { ... }`: one result needs no parentheses."""
    if parser.parse_optional_keyword("unsigned"):
        parser.raise_error("a loop with unsigned bounds is not supported; widen them, and drop `unsigned`")
    index = parser.parse_argument(expect_type=False)
    bounds = []
    for word in ("=", "to", "step"):
        parser.parse_characters(word)
        bounds.append(parser.parse_unresolved_operand())
    start, carried = parser.pos, []
    if parser.parse_optional_keyword("iter_args"):
        carried = parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: parse_assignment(parser))
    types = parse_result_types(parser)
    initial = parser.resolve_operands([value for _, value in carried], types, start)
    index_type = parser.parse_type() if parser.parse_optional_punctuation(":") else IndexType()
    lower, upper, step = (parser.resolve_operand(bound, index_type) for bound in bounds)
    arguments = [index.resolve(index_type), *(name.resolve(type) for (name, _), type in zip(carried, types))]
    body = parser.parse_region(arguments)
    if not carried and not isinstance(body.blocks[0].last_op, scf.YieldOp):
        body.blocks[0].add_op(scf.YieldOp())
    loop = scf.ForOp(lower, upper, step, initial, body)
    loop.attributes |= parser.parse_optional_attr_dict()
    return loop


def _parse_if(op: type[Operation], parser: Parser) -> Operation:
    """`%c -> f32 { ... } else { ... }`"""
    condition = parser.parse_operand(i1)
    types = parse_result_types(parser)
    then = scf.IfOp.parse_region_with_yield(parser)
    otherwise = (
        scf.IfOp.parse_region_with_yield(parser) if parser.parse_optional_keyword("else") else Region()
    )
    return scf.IfOp(condition, types, then, otherwise, parser.parse_optional_attr_dict())


def _parse_copy(op: type[Operation], parser: Parser) -> Operation:
    """`%from, %to : memref<4xf32> to memref<4xf32>`"""
    start = parser.pos
    names = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    source = parser.parse_type()
    parser.parse_keyword("to")
    operands = parser.resolve_operands(names, [source, parser.parse_type()], start)
    return op.create(operands=operands, attributes=attributes)


def _parse_global(op: type[Operation], parser: Parser) -> Operation:
    """`"private" constant @name : memref<2xf32> = dense<1.0> {alignment = 64 : i64}`"""
    visibility = parser.parse_optional_str_literal() or "public"
    properties: dict[str, Attribute] = {"sym_visibility": StringAttr(visibility), "initial_value": UnitAttr()}
    if parser.parse_optional_keyword("constant"):
        properties["constant"] = UnitAttr()
    properties["sym_name"] = parser.parse_symbol_name()
    parser.parse_punctuation(":")
    properties["type"] = type = parser.parse_type()
    if parser.parse_optional_punctuation("=") and not parser.parse_optional_keyword("uninitialized"):
        values = TensorType(element_of(type), shape_of(type))
        if parser.parse_optional_keyword("dense_resource"):
            with parser.in_angle_brackets():
                handle = StringAttr(parser.parse_identifier_or_str_literal())
            properties["initial_value"] = DenseResourceAttr(handle, values)
        else:
            parser.parse_keyword("dense")
            properties["initial_value"] = constants.parse_dense(parser, values)
    parser.parse_optional_attr_dict()  # This holds an alignment, but the host plan chooses its own.
    return op.create(properties=properties)


_CASTS = "convertf extf truncf extsi extui trunci sitofp uitofp fptosi fptoui index_cast index_castui bitcast"
_TESTS = "arith.cmpf arith.cmpi math.isnan math.isinf math.isfinite"

SPELLINGS: dict[str, Callable[[type[Operation], Parser], Operation]] = {
    **{f"arith.{name}": _parse_cast for name in _CASTS.split()},
    **dict.fromkeys(_TESTS.split(), _parse_test),
    **{f"arith.{name}": _parse_division for name in ("divsi", "divui", "shrsi", "shrui")},
    **{f"bufferization.to_{name}": parse_conversion for name in ("buffer", "memref", "tensor")},
    "affine.if": parse_affine_if,
    "arith.select": _parse_select,
    "bufferization.clone": parse_conversion,
    "bufferization.materialize_in_destination": parse_materialisation,
    "memref.cast": _parse_cast,
    "memref.copy": _parse_copy,
    "memref.global": _parse_global,
    "scf.for": _parse_for,
    "scf.if": _parse_if,
    "scf.parallel": parse_parallel,
}
