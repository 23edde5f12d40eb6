"""Reads and prints `dense<...>` constants by their bytes.

xDSL goes through Python floats, which reads `dense<0xFF800000>` (minus infinity) as 4.29e9, takes
`[0.0, -0.0]` for a splat, and needs 30 bytes an element.
"""

import math
from collections.abc import Iterator

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    MemRefType,
    TensorType,
    VectorType,
    i1,
)
from xdsl.ir import Attribute
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

# A longer splat keeps one element, until `normalise` turns its constant into a `tensor.splat`.
MAX_STORED_SPLAT = 1 << 16
# As upstream: a longer constant prints as one hexadecimal string.
MAX_LISTED_ELEMENTS = 100

Number = AnyFloat | IntegerType | IndexType
Literal = str | list["Literal"]


def from_bytes(type: Attribute, data: bytes) -> DenseIntOrFPElementsAttr:
    """The constant whose little-endian elements are `data`. A single element makes a splat."""
    element, shape = _element_and_shape(type)
    count, size = math.prod(shape), element.compile_time_size
    if element == i1:
        if len(data) != count and len(data) == (count + 7) // 8:  # Older MLIR packs eight to a byte.
            data = bytes(data[bit // 8] >> bit % 8 & 1 for bit in range(count))
        data = data.translate(b"\0" + i1.pack([i1.get_normalized_value(1)]) * 255)
    if len(data) == size and count <= MAX_STORED_SPLAT:
        data *= count
    if len(data) not in (size, count * size):
        raise VerifyException(f"{type} takes {count * size} bytes, but the constant has {len(data)}")
    return DenseIntOrFPElementsAttr(type, BytesAttr(data))  # pyright: ignore[reportArgumentType]


def from_hexadecimal(text: str) -> bytes:
    try:
        if text.startswith("0x"):
            return bytes.fromhex(text[2:])
    except ValueError:
        pass
    raise VerifyException('expected bytes in hexadecimal, such as "0x0000803F"')


def is_abridged(attribute: Attribute) -> bool:
    """Whether this is a splat of which only one element is stored."""
    return isinstance(attribute, DenseIntOrFPElementsAttr) and len(attribute) < math.prod(
        attribute.get_shape()
    )


def first_element(constant: DenseIntOrFPElementsAttr) -> IntegerAttr | FloatAttr:
    element, _ = _element_and_shape(constant.type)
    (value,) = element.unpack(constant.data.data[: element.compile_time_size], 1)
    return FloatAttr(value, element) if isinstance(element, AnyFloat) else IntegerAttr(int(value), element)


def _element_and_shape(type: Attribute) -> tuple[Number, tuple[int, ...]]:
    if (
        not isinstance(type, TensorType | VectorType | MemRefType)
        or not isinstance(element := type.element_type, Number)
        or DYNAMIC_INDEX in type.get_shape()
    ):
        raise VerifyException(f"a constant needs a static shape and real numbers, not {type}")
    return element, type.get_shape()


def parse_dense(parser: Parser, type: Attribute | None = None) -> DenseIntOrFPElementsAttr:
    """Parse what follows the keyword `dense`: the elements, and then their type unless that is given."""
    literal: Literal = []
    with parser.in_angle_brackets():
        empty = parser._current_token.text == ">"
        if (text := parser.parse_optional_str_literal()) is None and not empty:
            literal = _parse_literal(parser)
    if type is None:
        parser.parse_punctuation(":")
        type = parser.parse_type()
    if text is not None:
        return from_bytes(type, from_hexadecimal(text))
    element, shape = _element_and_shape(type)
    if empty and 0 in shape:
        return from_bytes(type, b"")
    if not isinstance(literal, str):
        return from_bytes(type, b"".join(_pack(number, element) for number in _flatten(literal, shape, type)))
    splat = _pack(literal, element)
    return from_bytes(
        type, b"\xff" if element == i1 and any(splat) else splat
    )  # It may be read as packed bits.


def _parse_literal(parser: Parser) -> Literal:
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: _parse_literal(parser)
    )
    if items is not None:
        return items
    sign = "-" if parser.parse_optional_punctuation("-") else ""
    text = parser._current_token.text
    if parser.parse_optional_boolean() is None and parser.parse_optional_number() is None:
        parser.raise_error("expected a number, `true` or `false`")
    return sign + text


def _flatten(literal: Literal, shape: tuple[int, ...], type: Attribute) -> Iterator[str]:
    if isinstance(literal, str) and not shape:
        yield literal
    elif isinstance(literal, list) and shape and len(literal) == shape[0]:
        for item in literal:
            yield from _flatten(item, shape[1:], type)
    else:
        raise VerifyException(f"the constant's lists do not have the shape of {type}")


def _pack(number: str, element: Number) -> bytes:
    try:
        if isinstance(element, AnyFloat):
            if number.startswith("0x"):
                return int(number, 16).to_bytes(element.compile_time_size, "little")
            return element.pack([FloatAttr(float(number), element).value.data])
        if element == i1 and number in ("true", "false"):
            return bytes([number == "true"])
        value = int(number, 16 if "x" in number else 10)
        return element.pack([IntegerAttr(value, element).value.data])
    except (ValueError, OverflowError, VerifyException):
        raise VerifyException(f"{number} is not a value of {element}") from None


def print_dense(printer: Printer, constant: DenseIntOrFPElementsAttr) -> None:
    data, element = constant.data.data, constant.get_element_type()
    first = data[: element.compile_time_size]
    printer.print_string("dense")
    with printer.in_angle_brackets():
        if not data:
            pass
        elif data == first * len(constant):
            first_element(constant).print_without_type(printer)
        elif len(constant) > MAX_LISTED_ELEMENTS and element != i1:  # Versions of MLIR differ on i1's bytes.
            printer.print_string(f'"0x{data.hex().upper()}"')
        else:
            constant._print_dense_list(constant.get_values(), constant.get_shape(), printer)
    printer.print_string(" : ")
    printer.print_attribute(constant.type)
