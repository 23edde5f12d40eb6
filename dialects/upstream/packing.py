"""`linalg.pack` and `linalg.unpack`, which were in the `tensor` dialect until MLIR 20."""

from abc import ABC
from collections.abc import Sequence
from typing import Self

from xdsl.dialects import cf
from xdsl.dialects.builtin import DYNAMIC_INDEX, I64, DenseArrayBase, IndexType, TensorType, i64
from xdsl.dialects.utils import parse_dynamic_index_list_without_types
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.utils.exceptions import VerifyException

from ..builder import integer_of
from .expansion import Expansion, Replacement, Sugar, Values
from .shapes import element_of, shape_of
from .syntax import parse_integers, parse_operand_group


class _Packing(Sugar, ABC):
    """The packed form has an axis that counts tiles for each plain axis, and then the axes within a tile."""

    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    scalars = var_operand_def()
    """The padding value, if there is one, and then the tile sizes that are not numbers."""
    outer_dims_perm = opt_prop_def(DenseArrayBase[I64])
    inner_dims_pos = prop_def(DenseArrayBase[I64])
    static_inner_tiles = prop_def(DenseArrayBase[I64])
    segments = opt_prop_def(prop_name=AttrSizedOperandSegments.attribute_name)
    result = result_def(TensorType)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source, padding = parser.parse_unresolved_operand(), parse_operand_group(parser, "padding_value")
        properties: dict[str, Attribute] = {}
        for name in ("outer_dims_perm", "inner_dims_pos"):
            if parser.parse_optional_keyword(name):
                parser.parse_punctuation("=")
                properties[name] = parse_integers(parser)
        parser.parse_keyword("inner_tiles")
        parser.parse_punctuation("=")
        names, numbers = parse_dynamic_index_list_without_types(parser, DYNAMIC_INDEX)
        properties["static_inner_tiles"] = DenseArrayBase.from_list(i64, numbers)
        parser.parse_keyword("into")
        dest = parser.parse_unresolved_operand()
        parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        operands = [parser.resolve_operand(source, parser.parse_type())]
        parser.parse_punctuation("->")
        operands += [parser.resolve_operand(dest, type := parser.parse_type()), *padding]
        operands += [parser.resolve_operand(name, IndexType()) for name in names]
        return cls.create(operands=operands, result_types=[type], properties=properties)

    def layout(
        self, builder: Expansion, plain: SSAValue, packed: SSAValue
    ) -> tuple[Sequence[int], dict[int, SSAValue], Values]:
        """The plain axis that each outer one counts, the tiled axes' sizes, and any padding value."""
        rank, axes = len(shape_of(plain.type)), self.inner_dims_pos.get_values()
        order = self.outer_dims_perm.get_values() if self.outer_dims_perm else range(rank)
        numbers = self.static_inner_tiles.get_values()
        if sorted(order) != list(range(rank)) or len(set(axes) & set(order)) != len(axes):
            raise VerifyException(f"its lists must name different axes of {plain.type}")
        spare = len(self.scalars) - numbers.count(DYNAMIC_INDEX)
        if len(numbers) != len(axes) or spare not in (0, 1) or any(DYNAMIC_INDEX != x < 1 for x in numbers):
            raise VerifyException("needs one positive tile size for each axis in `inner_dims_pos`")
        if len(shape_of(packed.type)) != rank + len(axes) or element_of(plain.type) != element_of(
            packed.type
        ):
            raise VerifyException(
                f"mismatched shapes: {packed.type} cannot be the packed form of {plain.type}"
            )
        tiles = dict(zip(axes, builder.mixed(numbers, self.scalars[spare:])))
        sizes, extents = builder.sizes(plain), builder.sizes(packed)
        fits = [builder.apply("eq", *pair) for pair in zip(extents[rank:], tiles.values())]
        for axis, count in zip(order, extents):
            room = builder.mul(count, tiles.get(axis, 1))
            fits.append(builder.apply("ge" if axis in tiles else "eq", room, sizes[axis]))
        if 0 in map(integer_of, fits):
            raise VerifyException(
                f"mismatched shapes: {packed.type} cannot be the packed form of {plain.type}"
            )
        builder.insert(cf.AssertOp(builder.all_of(fits), f"mismatched shapes in {self.name}"))
        return order, tiles, self.scalars[:spare]


class _Pack(_Packing, ABC):
    """Cuts a tensor into tiles. It becomes a `linalg.generic`."""

    def expand(self) -> Replacement:
        builder = Expansion.start()
        order, tiles, padding = self.layout(builder, self.source, self.dest)
        sizes = builder.sizes(self.source)

        def element(b: Expansion, at: Values) -> SSAValue:
            place = dict(zip(order, at))
            for (axis, size), within in zip(tiles.items(), at[len(order) :]):
                place[axis] = b.add(b.mul(place[axis], size), within)
            indices = [place[axis] for axis in range(len(order))]
            if not padding:
                return b.extract(self.source, indices)
            inside = b.all_of([b.apply("lt", place[axis], sizes[axis]) for axis in tiles])
            return b.choose(inside, lambda b: b.extract(self.source, indices), padding[0])

        return builder.replacement(self, [builder.generate(builder.sizes(self.dest), element)])


class _Unpack(_Packing, ABC):
    """Joins tiles, and drops their padding. It becomes a `linalg.generic`."""

    def expand(self) -> Replacement:
        builder = Expansion.start()
        order, tiles, _ = self.layout(builder, self.dest, self.source)

        def element(b: Expansion, at: Values) -> SSAValue:
            outer = [b.apply("div", at[axis], tiles.get(axis, 1)) for axis in order]
            return b.extract(
                self.source, [*outer, *(b.apply("rem", at[x], size) for x, size in tiles.items())]
            )

        return builder.replacement(self, [builder.generate(builder.sizes(self.dest), element)])


@irdl_op_definition
class PackOp(_Pack):
    name = "linalg.pack"


@irdl_op_definition
class UnpackOp(_Unpack):
    name = "linalg.unpack"


@irdl_op_definition
class TensorPackOp(_Pack):
    name = "tensor.pack"


@irdl_op_definition
class TensorUnpackOp(_Unpack):
    name = "tensor.unpack"


OPS = [PackOp, UnpackOp, TensorPackOp, TensorUnpackOp]
