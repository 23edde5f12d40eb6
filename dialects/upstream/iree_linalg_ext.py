"""The ops of `iree_linalg_ext` that IREE's lowerings of StableHLO and TOSA leave among linalg ops.

Each is rewritten as soon as it is read: into `tm_tensor`, which descends from this dialect, or into linalg.
"""

from abc import ABC
from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import I64, BoolAttr, DenseArrayBase, IntegerAttr, TensorType, i1, i64
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, Dialect, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import IsTerminator
from xdsl.utils.exceptions import VerifyException

from . import tm_tensor
from .expansion import Expansion, Replacement, Sugar, Values, replaced
from .linalg.structured import verify_destinations
from .shapes import element_of, may_be_equal, shape_of
from .sorting import sort
from .syntax import parse_ins_and_outs, parse_integers, parse_result_types


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    name = "iree_linalg_ext.yield"

    traits = traits_def(IsTerminator())


class _Op(Sugar, ABC):
    """The custom form of each is `setting(value) ... ins(...) outs(...) { body } -> types`."""

    SETTINGS: ClassVar[tuple[str, ...]]

    arrays = var_operand_def()
    segments = opt_prop_def(prop_name=AttrSizedOperandSegments.attribute_name)
    res = var_result_def(TensorType)
    body = region_def("single_block")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        parser.parse_optional_attr_dict()
        for name in cls.SETTINGS:
            if parser.parse_optional_keyword(name) is None:
                continue
            if parser.parse_optional_punctuation("="):
                properties[name] = parse_integers(parser)
                continue
            with parser.in_parens():
                flag = parser.parse_optional_boolean()
                properties[name] = (
                    IntegerAttr(parser.parse_integer(), i64) if flag is None else BoolAttr.from_bool(flag)
                )
        parser.parse_optional_attr_dict()
        inputs, outputs = parse_ins_and_outs(parser)
        body = parser.parse_region()
        types = parse_result_types(parser)
        return cls.create(
            operands=[*inputs, *outputs], result_types=types, properties=properties, regions=[body]
        )

    def split(self, *counts: int) -> tuple[Values, Values]:
        """The inputs, of which there must be one of `counts`, and the outputs."""
        if not self.res or not all(isinstance(type, TensorType) for type in self.operand_types):
            raise VerifyException("it is supported only on ranked tensors; give it before bufferisation")
        inputs, outputs = self.arrays[: -len(self.res)], self.arrays[-len(self.res) :]
        verify_destinations(self, outputs)
        if len(inputs) not in counts:
            raise VerifyException(f"takes {' or '.join(map(str, counts))} inputs, but has {len(inputs)}")
        return inputs, outputs

    def test(self, builder: Expansion, arguments: Values) -> SSAValue:
        """The body's comparison. A plain one of floats cannot order a NaN, so that is put last."""
        results = builder.call(self.body.block, arguments)
        if [result.type for result in results] != [i1]:
            raise VerifyException("its body must yield one i1")
        if not isinstance(plain := results[0].owner, arith.CmpfOp) or {plain.lhs, plain.rhs} - {*arguments}:
            return results[0]
        first, second = sorted(plain.operands, key=arguments.index)
        has_nan, is_number = arith.CmpfOp(first, second, "uno"), arith.CmpfOp(first, first, "ord")
        return builder.select(builder.value(has_nan), builder.value(is_number), results[0])


def _axis(dimension: IntegerAttr, arrays: Values) -> int:
    axis, shape = dimension.value.data, shape_of(arrays[0].type)
    if not 0 <= axis < len(shape):
        raise VerifyException(f"{arrays[0].type} has no axis {axis}")
    if not all(may_be_equal(shape_of(array.type), shape) for array in arrays):
        raise VerifyException("mismatched shapes: the arrays that it orders together must have one shape")
    return axis


def combining(builder: Expansion, body: Block, swapped: bool = False) -> Region:
    """A copy of a body of two scalars, for an op of `tm_tensor`."""
    types = [element_of(type) for type in body.arg_types]
    inner = builder.at_end(block := Block(arg_types=types[::-1] if swapped else types))
    inner.insert(tm_tensor.YieldOp(*inner.call(body, block.args[::-1] if swapped else block.args)))
    return Region(block)


@irdl_op_definition
class ScanOp(_Op):
    """It becomes `tm_tensor.scan`."""

    name = "iree_linalg_ext.scan"
    SETTINGS: ClassVar = ("dimension", "inclusive")

    dimension = prop_def(IntegerAttr[I64])
    inclusive = prop_def(BoolAttr)

    def expand(self) -> Replacement:
        builder, axis, inclusive = (
            Expansion.start(),
            self.dimension.value.data,
            bool(self.inclusive.value.data),
        )
        scan = tm_tensor.ScanOp(*self.split(1), combining(builder, self.body.block), axis, inclusive)
        return builder.replacement(self, builder.insert(scan).results)


@irdl_op_definition
class ScatterOp(_Op):
    """It becomes `tm_tensor.scatter`. It skips updates that are masked off or out of range."""

    name = "iree_linalg_ext.scatter"
    SETTINGS: ClassVar = ("dimension_map", "unique_indices")

    dimension_map = prop_def(DenseArrayBase[I64])
    unique_indices = opt_prop_def(BoolAttr)

    def expand(self) -> Replacement:
        (updates, indices, *masks), (original, *_) = self.split(2, 3)
        builder, axes = Expansion.start(), self.dimension_map.get_values()
        sizes, index_rank = builder.sizes(updates), len(shape_of(indices.type))
        # The batch axes come first. The indices have one more, unless each place is a single index.
        rank = len(sizes) - (len(shape_of(original.type)) - len(axes))
        if not (rank == index_rank and len(axes) == 1):
            rank = index_rank - 1
        if not 0 <= rank <= len(sizes) or any(len(shape_of(mask.type)) != rank for mask in masks):
            raise VerifyException("mismatched shapes: its inputs must start with the same batch axes")
        batch, count = sizes[:rank], builder.product(sizes[:rank])

        def place(b: Expansion, at: Values) -> SSAValue:
            row = b.unflatten(at[0], batch)
            index = b.cast_index(b.extract(indices, [*row, at[1]][:index_rank]))
            for flag in (b.extract(mask, row) for mask in masks):
                index = b.select(flag if flag.type == i1 else b.apply("ne", flag, 0), index, -1)
            return index

        rows = builder.generate(
            [count, *sizes[rank:]], lambda b, at: b.extract(updates, [*b.unflatten(at[0], batch), *at[1:]])
        )
        places, body = builder.generate([count, len(axes)], place), combining(builder, self.body.block)
        unique = self.unique_indices is None or bool(self.unique_indices.value.data)
        scatter = tm_tensor.ScatterOp(rows, places, original, axes, unique, body, skips_outside=True)
        return builder.replacement(self, builder.insert(scatter).results)


@irdl_op_definition
class SortOp(_Op):
    """Sorts arrays together, always stably. With no inputs, as in older versions, it sorts its outputs.

    The body takes two elements of each array in turn, and says whether the first ones precede the second.
    """

    name = "iree_linalg_ext.sort"
    SETTINGS: ClassVar = ("dimension", "is_stable")

    dimension = prop_def(IntegerAttr[I64])
    is_stable = opt_prop_def()

    def expand(self) -> Replacement:
        inputs, outputs = self.split(0, len(self.res))
        builder, arrays = Expansion.start(), inputs or outputs
        axis = _axis(self.dimension, [*inputs, *outputs])

        def precedes(b: Expansion, first: Values, second: Values) -> SSAValue:
            return self.test(b, [value for pair in zip(first, second) for value in pair])

        count = self._places_used(axis)
        results = sort(builder, arrays, axis, precedes, count)
        if count is not None:  # Nothing reads the places that this adds.
            results = [_padded(builder, result, array) for result, array in zip(results, arrays)]
        return builder.replacement(self, results)

    def _places_used(self, axis: int) -> int | None:
        """How many of the first places are read, if only static slices read them, as for a top-k."""
        ends: list[int] = []
        for op in (use.operation for result in self.res for use in result.uses):
            if not isinstance(op, tensor.ExtractSliceOp) or len(op.operands) > 1:
                return None
            lists = (op.static_offsets, op.static_sizes, op.static_strides)
            for first, size, step in [*zip(*(numbers.get_values() for numbers in lists))][axis : axis + 1]:
                ends += [first + 1, first + (size - 1) * step + 1]
        return max(ends, default=None)


def _padded(builder: Expansion, part: SSAValue, model: SSAValue) -> SSAValue:
    known, zero = builder.sizes(part), builder.constant(0, element_of(part.type))

    def element(b: Expansion, at: Values) -> SSAValue:
        inside = b.all_of([b.apply("lt", index, size) for index, size in zip(at, known)])
        return b.choose(inside, lambda b: b.extract(part, at), zero)

    return builder.generate(builder.sizes(model), element)


@irdl_op_definition
class TopkOp(_Op):
    """The first few values along an axis, by the body's order, and their indices. Ties go to lower indices.

    What the outputs hold at first competes too. Without a second input, an element's index is its position.
    """

    name = "iree_linalg_ext.topk"
    SETTINGS: ClassVar = ("dimension",)

    dimension = prop_def(IntegerAttr[I64])

    def expand(self) -> Replacement:
        (values, *given), outputs = self.split(1, 2)
        builder, axis = Expansion.start(), _axis(self.dimension, [values, *given])
        if len(outputs) != 2 or _axis(self.dimension, outputs) != axis:
            raise VerifyException("takes two outputs: the values and their indices")
        sizes, kept, index_type = (
            builder.sizes(values),
            builder.sizes(outputs[0]),
            element_of(outputs[1].type),
        )
        indices = given or [builder.generate(sizes, lambda b, at: b.cast_index(at[axis], index_type))]

        def joined(first: SSAValue, second: SSAValue) -> SSAValue:
            def element(b: Expansion, at: Values) -> SSAValue:
                return b.branch(
                    b.apply("lt", at[axis], kept[axis]),
                    lambda b: [b.extract(first, at)],
                    lambda b: [b.extract(second, replaced(at, axis, b.sub(at[axis], kept[axis])))],
                )[0]

            return builder.generate(replaced(sizes, axis, builder.add(kept[axis], sizes[axis])), element)

        def precedes(b: Expansion, first: Values, second: Values) -> SSAValue:
            forward, back = self.test(b, [first[0], second[0]]), self.test(b, [second[0], first[0]])
            return b.select(b.apply("xor", forward, back), forward, b.apply("lt", first[1], second[1]))

        arrays = [joined(*pair) for pair in zip(outputs, [values, *indices])]
        count = max(shape_of(outputs[0].type)[axis], 0) or None
        results: Sequence[SSAValue] = sort(builder, arrays, axis, precedes, count)
        firsts = [builder.generate(kept, lambda b, at, x=x: b.extract(x, at)) for x in results]
        return builder.replacement(self, firsts)


LinalgExt = Dialect("iree_linalg_ext", [ScanOp, ScatterOp, SortOp, TopkOp, YieldOp])
