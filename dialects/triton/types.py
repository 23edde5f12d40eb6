"""The types and attributes of the `tt` dialect. Its tiles are builtin tensors. Integers are signless."""

from typing import Any

from xdsl.dialects.builtin import ArrayAttr, IntegerType, StringAttr, TensorType
from xdsl.ir import Attribute, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer


@irdl_attr_definition
class PointerType(ParametrizedAttribute, TypeAttribute):
    """An address in global memory.

    !tt.ptr<f16>
    """

    name = "tt.ptr"
    pointee: Attribute

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> list[Attribute]:
        with parser.in_angle_brackets():
            pointee = parser.parse_type()
        if isinstance(pointee, TensorType):
            parser.raise_error(
                'this is a block pointer; give the IR after its first passes, as `asm["ttir"]` is'
            )
        return [pointee]


@irdl_attr_definition
class DescriptorType(ParametrizedAttribute, TypeAttribute):
    """An array that is read and written in blocks of one shape. Triton 3.6 writes `tensor<...>` inside.

    !tt.tensordesc<128x64xf16>
    """

    name = "tt.tensordesc"
    block: TensorType[Attribute]

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> list[Attribute]:
        with parser.in_angle_brackets():
            if parser._current_token.text == "tensor":
                return [parser.parse_type()]
            shape, element = parser.parse_ranked_shape()
            return [TensorType(element, shape)]

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(str(self.block).removeprefix("tensor"))

    @property
    def pointee(self) -> Attribute:
        """The elements' type. Only here does Triton give integers a sign, and this drops it."""
        element = self.block.element_type
        return IntegerType(element.width.data) if isinstance(element, IntegerType) else element


@irdl_attr_definition
class CachePolicyAttr(ParametrizedAttribute):
    """Hints for the caches, which change no result.

    #tt.cache_policy<cache_modifier = cg, eviction_policy = evict_last>
    """

    name = "tt.cache_policy"
    settings: ArrayAttr[StringAttr]

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> list[Attribute]:
        def setting() -> StringAttr:
            key = parser.parse_identifier()
            parser.parse_punctuation("=")
            return StringAttr(f"{key} = {parser.parse_identifier()}")

        return [ArrayAttr(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, setting))]

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(setting.data for setting in self.settings)}>")


def shape_of(type: Attribute) -> tuple[int, ...]:
    return type.get_shape() if isinstance(type, TensorType) else ()


def element_of(type: Attribute) -> Any:
    return type.element_type if isinstance(type, TensorType) else type


def with_element(type: Attribute, element: Attribute) -> Attribute:
    return TensorType(element, type.get_shape()) if isinstance(type, TensorType) else element


def is_pointer(type: Attribute) -> bool:
    """Whether this is a pointer, or a tensor of them."""
    return isinstance(element_of(type), PointerType)


def loaded_by(pointers: Attribute) -> Attribute:
    """The type of the values that these pointers point to."""
    return with_element(pointers, element_of(pointers).pointee)
