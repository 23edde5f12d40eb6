"""The enumerations of the `linalg` dialect."""

from enum import auto

from xdsl.dialects.utils.enum_attribute import EnumAttribute
from xdsl.ir import Attribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.str_enum import StrEnum

from .bodies import FUNCTIONS


class Iterator(StrEnum):
    PARALLEL = auto()
    REDUCTION = auto()


class Cast(StrEnum):
    """How a named op reads integers when it converts its inputs to its output's type."""

    CAST_SIGNED = auto()
    CAST_UNSIGNED = auto()


ElementwiseKind = StrEnum("ElementwiseKind", list(FUNCTIONS))


class _InAngleBrackets(Attribute):
    """Spells an enumeration `#linalg.name<case>`."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser):  # noqa: ANN206 (each subclass has its own enumeration)
        with parser.in_angle_brackets():
            return super().parse_parameter(parser)  # pyright: ignore[reportAttributeAccessIssue]

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            super().print_parameter(printer)  # pyright: ignore[reportAttributeAccessIssue]


@irdl_attr_definition
class IteratorAttr(_InAngleBrackets, EnumAttribute[Iterator]):
    name = "linalg.iterator_type"


@irdl_attr_definition
class CastAttr(_InAngleBrackets, EnumAttribute[Cast]):
    name = "linalg.type_fn"


@irdl_attr_definition
class ElementwiseKindAttr(_InAngleBrackets, EnumAttribute[ElementwiseKind]):
    name = "linalg.elementwise_kind"


@irdl_attr_definition
class UnaryAttr(_InAngleBrackets, EnumAttribute[ElementwiseKind]):
    name = "linalg.unary_fn"


@irdl_attr_definition
class BinaryAttr(_InAngleBrackets, EnumAttribute[ElementwiseKind]):
    name = "linalg.binary_fn"
