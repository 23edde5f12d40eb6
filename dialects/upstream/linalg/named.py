"""The named ops that are spelled `linalg.NAME ins(...) outs(...) -> type`, in four families.

Each op is a row of a table. Its maps come from a formula in the manner of einsum, and its body
from its family.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, DenseIntElementsAttr, DenseIntOrFPElementsAttr
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.irdl import AttrSizedOperandSegments, irdl_op_definition, opt_prop_def, prop_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..shapes import element_of, shape_of
from ..syntax import (
    parse_ins_and_outs,
    parse_result_types,
    print_ins_and_outs,
    print_result_types,
    tensor_types,
)
from .attributes import BinaryAttr, Cast, CastAttr, ElementwiseKind, ElementwiseKindAttr, UnaryAttr
from .bodies import BodyBuilder
from .structured import GenericOp, StructuredOp, YieldOp, take_properties


class NamedOp(StructuredOp, ABC):
    """A structured op with one output, whose name implies its maps and its body."""

    ins = var_operand_def()
    outs = var_operand_def()
    indexing_maps = opt_prop_def(ArrayAttr[AffineMapAttr])
    cast = opt_prop_def(CastAttr)

    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    @classmethod
    def of(
        cls,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
        attributes: dict[str, Attribute],
        result_types: Sequence[Attribute] | None = None,
    ) -> Self:
        if len(outputs) != 1:
            raise VerifyException(f"{cls.name} takes one output, but has {len(outputs)}")
        body = BodyBuilder([element_of(value.type) for value in (*inputs, *outputs)])
        types = tensor_types(outputs) if result_types is None else result_types
        op = cls.build(operands=[inputs, outputs], result_types=[types], regions=[Region(body.block)])
        take_properties(op, attributes)
        if len(inputs) + 1 != len(op.maps()):
            raise VerifyException(f"{cls.name} takes {len(op.maps()) - 1} inputs, but has {len(inputs)}")
        if isinstance(op, ElementwiseOp):  # Upstream's generic form has no default for its maps.
            op.indexing_maps = ArrayAttr(AffineMapAttr(map) for map in op.maps())
        *elements, old = body.block.args
        body.block.add_op(YieldOp(op.compute(body, elements, old)))
        return op

    @abstractmethod
    def default_maps(self) -> tuple[AffineMap, ...]: ...

    @abstractmethod
    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        """Emit the output's new element, given the inputs' elements and its old one."""

    def maps(self) -> tuple[AffineMap, ...]:
        if self.indexing_maps is None:
            return self.default_maps()
        return tuple(map.data for map in self.indexing_maps)

    def successor(self) -> StructuredOp | None:
        """The equivalent op in current MLIR, if MLIR has removed this one."""
        return None

    def converted(self, body: BodyBuilder, values: Sequence[SSAValue], like: SSAValue) -> list[SSAValue]:
        unsigned = self.cast == CastAttr(Cast.CAST_UNSIGNED) or self.name.endswith("_unsigned")
        return [body.cast(value, like.type, unsigned) for value in values]

    def multiply_and_add(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        """`old + a * b`. A quantised op's last two inputs are the zero points of `a` and `b`."""
        a, b, *zero_points = self.converted(body, elements, old)
        if zero_points:
            a, b = body.apply("sub", a, zero_points[0]), body.apply("sub", b, zero_points[1])
        return body.apply("add", old, body.apply("mul", a, b))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.parse_after(parser, {})

    @classmethod
    def parse_after(cls, parser: Parser, attributes: dict[str, Attribute]) -> Self:
        attributes |= _parse_options(parser)
        inputs, outputs = parse_ins_and_outs(parser)
        attributes |= _parse_options(parser)
        return cls.of(inputs, outputs, attributes, parse_result_types(parser))

    def print(self, printer: Printer) -> None:
        if self.indexing_maps is not None and self.maps() != self.default_maps():
            printer.print_string(" indexing_maps = ")
            printer.print_attribute(self.indexing_maps)
        entries = {
            name: value for name, value in self.properties.items() if value != CastAttr(Cast.CAST_SIGNED)
        }
        hidden = ("operandSegmentSizes", "indexing_maps", "kind", "linalg.memoized_indexing_maps")
        printer.print_op_attributes(entries | self.attributes, reserved_attr_names=hidden)
        print_ins_and_outs(printer, self.inputs, self.outputs)
        print_result_types(printer, self.result_types)


def _parse_options(parser: Parser) -> dict[str, Attribute]:
    attributes = parser.parse_optional_attr_dict()
    if parser.parse_optional_keyword("indexing_maps"):
        parser.parse_punctuation("=")
        start = parser.pos
        maps = attributes["indexing_maps"] = parser.parse_attribute()
        if not isinstance(maps, ArrayAttr) or not all(isinstance(map, AffineMapAttr) for map in maps):
            parser.raise_error("expected a list of affine maps", start)
    return attributes | parser.parse_optional_attr_dict()


def _maps(
    loops: str, operands: Sequence[str], first: dict[str, AffineExpr] | None = None
) -> tuple[AffineMap, ...]:
    """A map for each operand, whose axes are named by loop letters. `first` overrides operand 0's."""
    plain = {letter: AffineExpr.dimension(position) for position, letter in enumerate(loops)}
    tables = [plain | (first or {})] + [plain] * (len(operands) - 1)
    return tuple(
        AffineMap(len(loops), 0, tuple(table[letter] for letter in axes))
        for table, axes in zip(tables, operands)
    )


def _loops(inputs: Sequence[str], output: str) -> str:
    """The output's axes are the outer loops, and the reductions follow."""
    return "".join(dict.fromkeys(output + "".join(inputs)))


class Contraction(NamedOp, ABC):
    """`out += a * b` over the loops of `FORMULA`, in the output's type."""

    FORMULA: ClassVar[str]

    def default_maps(self) -> tuple[AffineMap, ...]:
        if not self.FORMULA:
            return ()
        *inputs, output = self.FORMULA.replace("->", ",").split(",")
        loops = "bmnk" if self.name == "linalg.batch_reduce_matmul" else _loops(inputs, output)
        return _maps(loops, [*inputs, output])

    def maps(self) -> tuple[AffineMap, ...]:
        if not (maps := super().maps()):
            raise VerifyException(f"{self.name} needs `indexing_maps = [...]`")
        return maps

    def successor(self) -> NamedOp | None:
        name, transposes, _ = self.name.removeprefix("linalg.").partition("_transpose_")
        if not transposes:
            return None
        maps = ArrayAttr(AffineMapAttr(map) for map in self.maps())
        return named(name, self.inputs, self.outputs, **(self.properties | {"indexing_maps": maps}))

    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        if not self.FORMULA and len(elements) != 2:
            raise VerifyException(f"{self.name} takes 2 inputs, but has {len(elements)}")
        return self.multiply_and_add(body, elements, old)


CONTRACTIONS = {
    "contract": "",  # Its maps are always written out.
    "dot": "k,k->",
    "matvec": "mk,k->m",
    "vecmat": "k,kn->n",
    "matmul": "mk,kn->mn",
    "matmul_transpose_a": "km,kn->mn",
    "matmul_transpose_b": "mk,nk->mn",
    "quantized_matmul": "mk,kn,,->mn",
    "mmt4d": "MKmk,NKnk->MNmn",
    "batch_matvec": "bmk,bk->bm",
    "batch_vecmat": "bk,bkn->bn",
    "batch_matmul": "bmk,bkn->bmn",
    "batch_matmul_transpose_a": "bkm,bkn->bmn",
    "batch_matmul_transpose_b": "bmk,bnk->bmn",
    "quantized_batch_matmul": "bmk,bkn,,->bmn",
    "batch_reduce_matmul": "bmk,bkn->mn",
    "batch_mmt4d": "bMKmk,bNKnk->bMNmn",
}

SPATIAL_AXES = "dhw"


class SlidingWindowOp(NamedOp, ABC):
    """A convolution or a pooling. Along each spatial axis, output position `o` and window position
    `k` read the input at `o * stride + k * dilation`. The op's name gives the operands' layouts."""

    LAYOUTS: ClassVar[tuple[str, str, str]]  # The axes of the input, the window and the output.
    POOLING: ClassVar[str | None]  # The function that combines elements; a convolution has none.

    strides = opt_prop_def(DenseIntElementsAttr)
    dilations = opt_prop_def(DenseIntElementsAttr)

    def default_maps(self) -> tuple[AffineMap, ...]:
        image, window, output = self.LAYOUTS
        spatial = [axis for axis in image if axis in SPATIAL_AXES]
        window = "".join(axis.upper() if axis in spatial else axis for axis in window)
        loops = _loops([window], output)
        loop = {letter: AffineExpr.dimension(position) for position, letter in enumerate(loops)}
        steps = zip(spatial, _steps(self.strides, len(spatial)), _steps(self.dilations, len(spatial)))
        sliding = {
            axis: loop[axis] * stride + loop[axis.upper()] * dilation for axis, stride, dilation in steps
        }
        zero_points = ["", ""] if self.name.endswith("_q") else []
        return _maps(loops, [image, window, *zero_points, output], sliding)

    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        if self.POOLING is None:
            return self.multiply_and_add(body, elements, old)
        return body.apply(self.POOLING, old, *self.converted(body, elements[:1], old))


def _steps(given: DenseIntElementsAttr | None, count: int) -> Sequence[int]:
    if given is None:
        return [1] * count
    steps = given.get_values() if isinstance(given, DenseIntOrFPElementsAttr) else ()
    if len(steps) != count or not all(isinstance(step, int) and step > 0 for step in steps):
        raise VerifyException(f"strides and dilations must be {count} positive integers each, not {given}")
    return steps


CONVOLUTIONS = (
    "conv_1d_nwc_wcf conv_1d_ncw_fcw conv_2d_nhwc_hwcf conv_2d_nhwc_fhwc conv_2d_nchw_fchw "
    "conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw conv_2d_nhwgc_gfhwc conv_3d_ndhwc_dhwcf conv_3d_ncdhw_fcdhw "
    "conv_2d_nhwc_hwcf_q conv_2d_nhwc_fhwc_q conv_2d_nchw_fchw_q conv_2d_ngchw_gfchw_q conv_2d_nhwgc_gfhwc_q "
    "conv_3d_ndhwc_dhwcf_q conv_1d conv_2d conv_3d depthwise_conv_1d_nwc_wc depthwise_conv_1d_ncw_cw "
    "depthwise_conv_1d_nwc_wcm depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nchw_chw "
    "depthwise_conv_2d_nhwc_hwcm depthwise_conv_2d_nhwc_hwc_q depthwise_conv_2d_nhwc_hwcm_q "
    "depthwise_conv_3d_ndhwc_dhwc depthwise_conv_3d_ncdhw_cdhw depthwise_conv_3d_ndhwc_dhwcm"
)
POOLINGS = {
    "nwc": "sum max min max_unsigned min_unsigned",
    "ncw": "sum max",
    "nhwc": "sum max min max_unsigned min_unsigned",
    "nchw": "sum max",
    "ndhwc": "sum max min",
}
# The scalar functions whose ops go by a shorter name.
FULL_NAMES = {"sum": "add", "max": "max_signed", "min": "min_signed"}


def _convolution_layouts(name: str) -> tuple[str, str, str]:
    _, rank, *layouts = name.removeprefix("depthwise_").removesuffix("_q").split("_")
    image, window = layouts or [SPATIAL_AXES[-int(rank[0]) :]] * 2
    if name.startswith("depthwise_"):
        return image, window, image + "m" * ("m" in window)
    return image, window, image.replace("c", "f")


class Elementwise(NamedOp, ABC):
    """One scalar function of inputs that have the output's shape."""

    FUNCTION: ClassVar[str]

    def default_maps(self) -> tuple[AffineMap, ...]:
        return (AffineMap.identity(len(shape_of(self.operands[-1].type))),) * len(self.operands)

    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        return body.apply(self.FUNCTION, *elements)

    def successor(self) -> NamedOp | None:
        if isinstance(self, ElementwiseOp):
            return None
        return named(
            "elementwise", self.inputs, self.outputs, kind=ElementwiseKindAttr(ElementwiseKind(self.FUNCTION))
        )


ELEMENTWISE = (
    "exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf "
    "add sub mul div div_unsigned max min powf select"
)


@irdl_op_definition
class ElementwiseOp(Elementwise):
    """A scalar function chosen by name, whose inputs may be broadcast or transposed by their maps.

    %y = linalg.elementwise <exp> ins(%x : tensor<8xf32>) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
    """

    name = "linalg.elementwise"

    kind = prop_def(ElementwiseKindAttr)

    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        return body.apply(self.kind.data.value, *elements)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        if parser.parse_optional_keyword("kind") is None:
            kind = ElementwiseKindAttr(ElementwiseKindAttr.parse_parameter(parser))
        else:  # The spelling of older MLIR.
            parser.parse_punctuation("=")
            if not isinstance(kind := parser.parse_attribute(), ElementwiseKindAttr):
                parser.raise_error("expected `kind=#linalg.elementwise_kind<NAME>`", start)
        return cls.parse_after(parser, {"kind": kind})

    def print(self, printer: Printer) -> None:
        printer.print_string(f" <{self.kind.data.value}>")
        super().print(printer)


class Elemwise(NamedOp, ABC):
    """Older MLIR's `elementwise`. It converts its inputs to the output's type, and they may be scalars."""

    DEFAULT: ClassVar[str]

    fun = opt_prop_def(UnaryAttr | BinaryAttr)

    def default_maps(self) -> tuple[AffineMap, ...]:
        rank = len(shape_of(self.operands[-1].type))
        whole, scalar = AffineMap.identity(rank), AffineMap(rank, 0, ())
        return tuple(whole if shape_of(type) else scalar for type in self.operand_types)

    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        return body.apply(
            self.fun.data.value if self.fun else self.DEFAULT, *self.converted(body, elements, old)
        )

    def successor(self) -> StructuredOp:
        return GenericOp(self.inputs, self.outputs, self.body.clone(), self.maps(), self.iterators())


@irdl_op_definition
class CopyOp(NamedOp):
    """Copies its input, converted to the output's type.

    %y = linalg.copy ins(%x : tensor<8xf16>) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
    """

    name = "linalg.copy"

    def default_maps(self) -> tuple[AffineMap, ...]:
        return (AffineMap.identity(len(shape_of(self.operands[-1].type))),) * 2

    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        return self.converted(body, elements, old)[0]


@irdl_op_definition
class FillOp(NamedOp):
    """Sets every element to one scalar.

    %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
    """

    name = "linalg.fill"

    def default_maps(self) -> tuple[AffineMap, ...]:
        rank = len(shape_of(self.operands[-1].type))
        return AffineMap(rank, 0, ()), AffineMap.identity(rank)

    def compute(self, body: BodyBuilder, elements: Sequence[SSAValue], old: SSAValue) -> SSAValue:
        return self.converted(body, elements, old)[0]


def _define(name: str, family: type[NamedOp], **row: Any) -> type[NamedOp]:
    title = name.title().replace("_", "") + "Op"
    members = {
        "name": f"linalg.{name}",
        "__module__": __name__,
        "__annotations__": dict.fromkeys(row, ClassVar),
    }
    return irdl_op_definition(type(title, (family,), members | row))


def _all_ops() -> list[type[NamedOp]]:
    ops: list[type[NamedOp]] = [ElementwiseOp, CopyOp, FillOp]
    ops += [_define(name, Contraction, FORMULA=formula) for name, formula in CONTRACTIONS.items()]
    ops += [_define(name, Elementwise, FUNCTION=FULL_NAMES.get(name, name)) for name in ELEMENTWISE.split()]
    ops += [
        _define("elemwise_unary", Elemwise, DEFAULT="exp"),
        _define("elemwise_binary", Elemwise, DEFAULT="add"),
    ]
    for name in CONVOLUTIONS.split():
        ops.append(_define(name, SlidingWindowOp, LAYOUTS=_convolution_layouts(name), POOLING=None))
    for image, functions in POOLINGS.items():
        layouts = image, "".join(axis for axis in image if axis in SPATIAL_AXES), image
        for name in functions.split():
            ops.append(
                _define(
                    f"pooling_{image}_{name}",
                    SlidingWindowOp,
                    LAYOUTS=layouts,
                    POOLING=FULL_NAMES.get(name, name),
                )
            )
    return ops


NAMED_OPS = {op.name: op for op in _all_ops()}


def named(
    name: str, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue], **properties: Attribute
) -> NamedOp:
    """Build the op `linalg.<name>`, body and all."""
    return NAMED_OPS[f"linalg.{name}"].of(inputs, outputs, properties)
