"""The types of the `tile` dialect. Scalars are builtin types; iN is signed, uiN unsigned and i1 a bool."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self

from typing_extensions import TypeVar
from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType, IntegerType, bf16, f16, f32, i1, i32, i64
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ...hardware.architectures import MAX_EXTENT, VECTOR_BYTES
from ...hardware.dtypes import DTYPES, DType
from ...hardware.layout import Digit, Layout
from ...hardware.shared_layout import SwizzleAtom
from ..definition import require
from ..internals import Interned

INDEX = IndexType()
MAX_TILE_ELEMENTS = 2**22  # Far more than a cluster can hold, and little enough to reason about quickly.


_DTYPES: dict[Hashable, DType | None] = {}


def _dtype(element: Attribute) -> DType | None:
    """An attribute is slow to hash and slower to print, so a builtin type is looked up by its parts."""
    if type(element) is IntegerType:
        key = element.width.data, id(element.signedness.data)
    else:
        key = element if vars(element) else type(element)
    if key not in _DTYPES:
        _DTYPES[key] = DTYPES.get(str(element))
    return _DTYPES[key]


_BY_IDENTITY = {id(x): _dtype(x) for x in (INDEX, i1, i32, i64, bf16, f16, f32)}


def is_scalar(type: Attribute) -> bool:
    return id(type) in _BY_IDENTITY or (not isinstance(type, Shaped) and _dtype(type) is not None)


def element_of(type: Attribute) -> Attribute:
    return type.element if isinstance(type, Shaped) else type


def dtype_of(type: Attribute) -> DType:
    """The dtype of a scalar, or of the elements of a tile or a view."""
    found = type.dtype if isinstance(type, Shaped) else _BY_IDENTITY.get(id(type)) or _dtype(type)
    if found is None:
        raise VerifyException(f"needs numbers, not {type}; the dtypes are {', '.join(DTYPES)}")
    return found


def shape_of(type: Attribute) -> tuple[int, ...]:
    """The shape of a tile; that of a scalar is ()."""
    return type.shape if isinstance(type, _TILES) else ()


def with_element(type: Attribute, element: Attribute) -> Attribute:
    """A register tile or scalar type like `type`, with another element type."""
    return RegType(type.shape, element, type.layout) if isinstance(type, RegType) else element


@irdl_attr_definition
class LayoutAttr(Data[Layout]):
    """Which thread holds which element, as mixed-radix digits `extent:axis*stride`, least significant first.

    #tile.layout<reg = [8:d1*1], lane = [32:d1*8], warp = [2:d0*1, 2:all]>
    """

    name = "tile.layout"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Layout:
        def digit() -> Digit:
            extent = parser.parse_integer(allow_negative=False)
            parser.parse_punctuation(":")
            axis = parser.parse_identifier()
            if axis == "all":
                return Digit(extent)
            if not (axis[0] == "d" and axis[1:].isdecimal()):
                parser.raise_error("expected an axis such as d0, or `all`")
            parser.parse_punctuation("*")
            return Digit(extent, int(axis[1:]), parser.parse_integer(allow_negative=False))

        dimensions: list[list[Digit]] = []
        with parser.in_angle_brackets():
            for name in ("reg", "lane", "warp"):
                if dimensions:
                    parser.parse_punctuation(",")
                parser.parse_keyword(name)
                parser.parse_punctuation("=")
                dimensions.append(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, digit))
        return Layout(*dimensions)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


Extent = TypeVar("Extent", int, int | None, default=int)
Arrangement = TypeVar("Arrangement", default=None)


class TypeParts(NamedTuple, Generic[Extent, Arrangement]):
    shape: tuple[Extent, ...]
    element: Attribute
    arrangement: Arrangement | None


class _InternedShape(Interned):
    if not TYPE_CHECKING:

        def __call__(cls, shape: Any, element: Any = None, arrangement: Any = None) -> Any:
            """The parser passes all three as one."""
            parts = shape if type(shape) is TypeParts else (tuple(shape), element, arrangement)
            return Interned.__call__(cls, *parts)


class Shaped(
    Data[TypeParts[Extent, Arrangement]],
    TypeAttribute,
    Generic[Extent, Arrangement],
    metaclass=_InternedShape,
):
    """`<128x64xbf16>`, with an optional arrangement after a comma."""

    def __init__(
        self,
        shape: Sequence[Extent],
        element: Attribute | None = None,
        arrangement: Arrangement | None = None,
    ) -> None:
        assert element is not None
        extents: Any = tuple(x if x is None else int(x) for x in shape)  # NumPy integers must not be shared.
        super().__init__(TypeParts(extents, element, arrangement))

    @cached_property
    def dtype(self) -> DType | None:
        return _dtype(self.element)

    @cached_property
    def _hash(self) -> int:
        return hash(self.data)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(self) is type(other) and self.data == other.data)

    @cached_property
    def shape(self) -> tuple[Extent, ...]:
        return self.data.shape

    @cached_property
    def element(self) -> Attribute:
        return self.data.element

    @property
    def rank(self) -> int:
        return len(self.data.shape)

    @classmethod
    def of(cls, value: SSAValue) -> Self:
        """The value's type, which must be this kind of type."""
        if not isinstance(value.type, cls):
            raise VerifyException(f"needs a !{cls.name} where it has {value.type}")
        return value.type

    @classmethod
    def parse_arrangement(cls, parser: AttrParser) -> Arrangement:
        parser.raise_error(f"!{cls.name} has only a shape and an element type")

    def print_arrangement(self, printer: Printer) -> None: ...

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TypeParts[Any, Any]:
        with parser.in_angle_brackets():
            shape, element = parser.parse_ranked_shape()
            arrangement = cls.parse_arrangement(parser) if parser.parse_optional_punctuation(",") else None
        return TypeParts(
            tuple(None if extent == DYNAMIC_INDEX else extent for extent in shape), element, arrangement
        )

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string("".join("?x" if extent is None else f"{extent}x" for extent in self.shape))
            printer.print_attribute(self.element)
            if self.data.arrangement is not None:
                printer.print_string(", ")
                self.print_arrangement(printer)

    def verify_tile(self) -> None:
        require(
            is_scalar(self.element),
            lambda: f"a tile cannot hold {self.element}; it holds {', '.join(DTYPES)}",
        )
        extents = [extent or 0 for extent in self.shape]
        require(extents and min(extents) > 0, "a tile needs at least one axis, and fixed, positive extents")
        require(prod(extents) <= MAX_TILE_ELEMENTS, f"a tile holds at most {MAX_TILE_ELEMENTS} elements")


ShapedT = TypeVar("ShapedT", bound=Shaped[Any, Any])


def define_shaped(cls: type[ShapedT]) -> type[ShapedT]:
    """`irdl_attr_definition`, without telling type checkers that it replaces the constructor."""
    return irdl_attr_definition(cls)


@define_shaped
class ViewType(Shaped[int | None, None]):
    """An array in global memory: an address, extents and strides. Only the extents can be static.

    !tile.view<?x4096xbf16>
    """

    name = "tile.view"

    def verify(self) -> None:
        require(
            is_scalar(self.element),
            lambda: f"a view cannot hold {self.element}; it holds {', '.join(DTYPES)}",
        )
        fits = all(extent is None or 0 <= extent <= MAX_EXTENT for extent in self.shape)
        require(fits, f"a view's extents are at most {MAX_EXTENT}; give it more axes")


@define_shaped
class RegType(Shaped[int, Layout]):
    """A tile distributed over the registers of a role's threads. Lowering to `async` assigns its layout.

    !tile.reg<128x256xf32>
    """

    name = "tile.reg"

    @cached_property
    def layout(self) -> Layout | None:
        return self.data.arrangement

    @classmethod
    def parse_arrangement(cls, parser: AttrParser) -> Layout:
        if not isinstance(layout := parser.parse_attribute(), LayoutAttr):
            parser.raise_error("expected a #tile.layout")
        return layout.data

    def print_arrangement(self, printer: Printer) -> None:
        assert self.layout is not None
        printer.print_attribute(LayoutAttr(self.layout))

    def verify(self) -> None:
        self.verify_tile()
        if self.layout and (flaw := self.layout.flaw(self.shape)):
            raise VerifyException(f"this layout cannot hold a tile of shape {self.shape}: {flaw}")


def layout_of(value: SSAValue) -> Layout:
    """The layout of a register tile that has one."""
    layout = RegType.of(value).layout
    if layout is None:
        raise VerifyException(f"needs a layout on {value.type}; run tile-assign-layouts first")
    return layout


@define_shaped
class SharedType(Shaped[int, SwizzleAtom]):
    """A tile in shared memory, either row-major or swizzled.

    `panels W along A` says that axis A is contiguous, and that the swizzle atom is W bytes wide. A panel is
    one column of such atoms, and the panels are stored one after another.

    !tile.shared<128x64xbf16, panels 128 along 1>
    """

    name = "tile.shared"

    @property
    def swizzle_atom(self) -> SwizzleAtom | None:
        return self.data.arrangement

    @property
    def minor(self) -> int:
        return self.swizzle_atom.minor if self.swizzle_atom else self.rank - 1

    @property
    def alignment(self) -> int:
        return self.swizzle_atom.alignment if self.swizzle_atom else VECTOR_BYTES

    @cached_property
    def bytes(self) -> int:
        """The size in bytes, rounded up to the alignment. This is also the distance between two slots."""
        return -(-prod(self.shape) * dtype_of(self).bytes // self.alignment) * self.alignment

    def fits_in(self, other: "SharedType") -> bool:
        return self.bytes <= other.bytes and self.alignment <= other.alignment

    @classmethod
    def parse_arrangement(cls, parser: AttrParser) -> SwizzleAtom:
        parser.parse_keyword("panels")
        width = parser.parse_integer()
        parser.parse_keyword("along")
        return SwizzleAtom(width, parser.parse_integer())

    def print_arrangement(self, printer: Printer) -> None:
        assert self.swizzle_atom is not None
        printer.print_string(f"panels {self.swizzle_atom.width} along {self.swizzle_atom.minor}")

    def verify(self) -> None:
        self.verify_tile()
        if self.swizzle_atom and (flaw := self.swizzle_atom.flaw(self.shape, dtype_of(self).bytes)):
            raise VerifyException(f"a shared tile of shape {self.shape} cannot have this swizzle: {flaw}")


_TILES = RegType, SharedType
