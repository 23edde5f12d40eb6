"""Ops of `arith`, `tensor`, `memref` and `scf` that are expanded into others as soon as they are read."""

from abc import ABC
from collections.abc import Sequence
from typing import Self

from xdsl.dialects import arith, cf, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IndexType,
    IntegerType,
    MemRefType,
    TensorType,
    UnitAttr,
    UnrealizedConversionCastOp,
    f32,
    i64,
)
from xdsl.dialects.utils import DynamicIndexList, parse_assignment, parse_dynamic_index_list_without_types
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import IsTerminator, NoTerminator
from xdsl.utils.exceptions import VerifyException

from . import tm_tensor
from .expansion import Expansion, Replacement, Sugar, Values
from .shapes import element_of, may_be_equal, shape_of
from .syntax import parse_result_types


class _Rank(Sugar, ABC):
    """How many axes an array has. It becomes a constant."""

    array = operand_def(TensorType | MemRefType)
    result = result_def(IndexType)

    assembly_format = "$array attr-dict `:` type($array)"

    def expand(self) -> Replacement:
        builder = Expansion.start()
        return builder.replacement(self, [builder.constant(len(shape_of(self.array.type)))])


@irdl_op_definition
class TensorRankOp(_Rank):
    name = "tensor.rank"


@irdl_op_definition
class MemRefRankOp(_Rank):
    name = "memref.rank"


@irdl_op_definition
class ConvertfOp(Sugar):
    """Converts between floats of one width. It goes through f32, which holds all their values."""

    name = "arith.convertf"

    source = operand_def()
    roundingmode = opt_prop_def()
    result = result_def()

    def expand(self) -> Replacement:
        wide = (
            TensorType(f32, shape_of(self.source.type)) if isinstance(self.source.type, TensorType) else f32
        )
        widened = arith.ExtFOp.create(operands=[self.source], result_types=[wide])
        narrowed = arith.TruncFOp.create(
            operands=widened.results, result_types=self.result_types, properties=dict(self.properties)
        )
        return [widened, narrowed], narrowed.results


@irdl_op_definition
class BitcastOp(Sugar):
    """The same bits as elements of another type. It becomes casts of signedness around an `arith.bitcast`."""

    name = "tensor.bitcast"

    source = operand_def(TensorType)
    result = result_def(TensorType)

    assembly_format = "$source attr-dict `:` type($source) `to` type($result)"

    def expand(self) -> Replacement:
        def signless(type: Attribute) -> Attribute:
            element = element_of(type)
            return (
                TensorType(IntegerType(element.bitwidth), shape_of(type))
                if isinstance(element, IntegerType)
                else type
            )

        ops: list[Operation] = []
        value: SSAValue = self.source
        kinds = UnrealizedConversionCastOp, arith.BitcastOp, UnrealizedConversionCastOp
        for kind, type in zip(kinds, (signless(value.type), signless(self.result.type), self.result.type)):
            if type != value.type:
                ops.append(kind.create(operands=[value], result_types=[type]))
                value = ops[-1].results[0]
        return ops, [value]


@irdl_op_definition
class GatherOp(Sugar):
    """For each row of indices, the slice it selects along `gather_dims`. It becomes a `linalg.generic`."""

    name = "tensor.gather"

    source = operand_def(TensorType)
    indices = operand_def(TensorType)
    gather_dims = prop_def(DenseArrayBase.constr(i64))
    unique = opt_prop_def(UnitAttr)
    result = result_def(TensorType)

    assembly_format = (
        "$source `[` $indices `]` `gather_dims` `(` $gather_dims `)` (`unique` $unique^)? attr-dict `:` "
        "functional-type(operands, results)"
    )

    def expand(self) -> Replacement:
        picked, shape = self.gather_dims.get_values(), shape_of(self.source.type)
        rows, axes = _rows_and_axes("gather_dims", picked, self.indices, self.source, self.result)
        wanted = [*rows, *(1 if axis in picked else shape[axis] for axis in axes)]
        if self.result.type != (type := TensorType(element_of(self.source.type), wanted)):
            raise VerifyException(f"mismatched shapes: it gives {type}")
        builder = Expansion.start()
        extents, batch = builder.sizes(self.source), builder.sizes(self.indices)[:-1]

        def element(b: Expansion, at: Values) -> SSAValue:
            place = dict(zip(axes, at[len(rows) :]))
            for column, axis in enumerate(picked):
                place[axis] = b.cast_index(b.extract(self.indices, [*at[: len(rows)], column]))
            return b.extract(self.source, [place[axis] for axis in range(len(shape))])

        sizes = [*batch, *(1 if axis in picked else extents[axis] for axis in axes)]
        return builder.replacement(self, [builder.generate(sizes, element)])


@irdl_op_definition
class ScatterOp(Sugar):
    """Replaces the slices of a tensor that rows of indices select. It becomes a `tm_tensor.scatter`."""

    name = "tensor.scatter"

    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    indices = operand_def(TensorType)
    scatter_dims = prop_def(DenseArrayBase.constr(i64))
    unique = opt_prop_def(UnitAttr)
    result = result_def(TensorType)

    assembly_format = (
        "$source `into` $dest `[` $indices `]` `scatter_dims` `(` $scatter_dims `)` (`unique` $unique^)? "
        "attr-dict `:` functional-type(operands, results)"
    )

    def expand(self) -> Replacement:
        picked, shape = self.scatter_dims.get_values(), shape_of(self.dest.type)
        rows, axes = _rows_and_axes("scatter_dims", picked, self.indices, self.dest, self.source)
        window = [1 if axis in picked else extent for axis, extent in enumerate(shape)]
        wanted = TensorType(element_of(self.dest.type), [*rows, *(window[axis] for axis in axes)])
        if self.result.type != self.dest.type:
            raise VerifyException(f"mismatched shapes: it gives {self.dest.type}")
        if element_of(self.source.type) != wanted.element_type or not may_be_equal(
            shape_of(self.source.type), wanted.get_shape()
        ):
            raise VerifyException(f"mismatched shapes: its source must be {wanted}")
        builder, spanned = Expansion.start(), range(min(axes, default=len(shape)), len(shape))
        sizes, batch = builder.sizes(self.source), builder.sizes(self.indices)[:-1]
        count, given = builder.product(batch), dict(zip(axes, sizes[len(rows) :]))
        agree = builder.all_of([builder.apply("eq", *pair) for pair in zip(sizes, batch)])
        if DYNAMIC_INDEX in (*rows, *shape_of(self.source.type)[: len(rows)]):
            builder.insert(cf.AssertOp(agree, "mismatched shapes: there must be indices for each update"))

        def update(b: Expansion, at: Values) -> SSAValue:
            within = dict(zip(spanned, at[1:]))
            return b.extract(self.source, [*b.unflatten(at[0], batch), *(within[axis] for axis in axes)])

        updates = builder.generate([count, *(given.get(axis, 1) for axis in spanned)], update)
        places = builder.generate(
            [count, len(picked)], lambda b, at: b.extract(self.indices, [*b.unflatten(at[0], batch), at[1]])
        )
        scatter = tm_tensor.ScatterOp(updates, places, self.dest, picked, self.unique is not None)
        return builder.replacement(self, builder.insert(scatter).results)


def _rows_and_axes(
    keyword: str, picked: Sequence[int], indices: SSAValue, whole: SSAValue, slices: SSAValue
) -> tuple[list[int], list[int]]:
    """The batch extents of the indices, and the axes of `whole` that each of its slices keeps."""
    (*rows, width), rank = shape_of(indices.type) or (0,), len(shape_of(whole.type))
    if width != len(picked) or list(picked) != sorted(set(picked) & set(range(rank))):
        raise VerifyException(f"`{keyword}` must list axes in order, one for each index in a row")
    keeps_all = len(shape_of(slices.type)) == len(rows) + rank
    return rows, [axis for axis in range(rank) if keeps_all or axis not in picked]


def switch_as_branches(op: scf.IndexSwitchOp) -> Replacement:
    *cases, last = (op.detach_region(region) for region in (*op.case_regions, op.default_region))
    ops: list[Operation] = [scf.ExecuteRegionOp(op.result_types, last)]
    for number, region in reversed(list(zip(op.cases.get_values(), cases))):
        case = arith.ConstantOp.from_int_and_width(number, IndexType())
        otherwise = Region(Block([*ops, scf.YieldOp(*ops[-1].results)]))
        ops = [
            case,
            matches := arith.CmpiOp(op.arg, case, "eq"),
            scf.IfOp(matches, op.result_types, region, otherwise),
        ]
    return ops, ops[-1].results


@irdl_op_definition
class GenerateOp(Sugar):
    """A tensor whose every element is computed from its position. It becomes a `linalg.generic`."""

    name = "tensor.generate"

    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)
    body = region_def("single_block")

    assembly_format = "$sizes $body attr-dict `:` type($result)"

    def expand(self) -> Replacement:
        builder, shape = Expansion.start(), shape_of(self.result.type)
        end = self.body.block.last_op
        if not isinstance(end, tensor.YieldOp) or end.operand_types != (self.result.type.element_type,):
            raise VerifyException(f"its body must end in a tensor.yield of {self.result.type.element_type}")
        sizes = builder.mixed(shape, self.sizes)
        result = builder.generate(sizes, lambda b, at: b.absorb(self.body.block, at).operands[0])
        return builder.replacement(self, [result])


@irdl_op_definition
class ParallelInsertSliceOp(IRDLOperation):
    """One iteration's share of an `scf.forall`'s result. It becomes a `tensor.insert_slice`."""

    name = "tensor.parallel_insert_slice"

    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    offsets = var_operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    strides = var_operand_def(IndexType)
    static_offsets = prop_def(DenseArrayBase.constr(i64))
    static_sizes = prop_def(DenseArrayBase.constr(i64))
    static_strides = prop_def(DenseArrayBase.constr(i64))

    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    custom_directives = (DynamicIndexList,)
    assembly_format = (
        "$source `into` $dest custom<DynamicIndexList>($offsets, $static_offsets) "
        "custom<DynamicIndexList>($sizes, $static_sizes) custom<DynamicIndexList>($strides, $static_strides) "
        "attr-dict `:` type($source) `into` type($dest)"
    )


@irdl_op_definition
class InParallelOp(IRDLOperation):
    """Ends an `scf.forall`'s body, and holds its insertions."""

    name = "scf.forall.in_parallel"

    body = region_def()

    traits = traits_def(IsTerminator(), NoTerminator())
    assembly_format = "$body attr-dict"


@irdl_op_definition
class ForallOp(Sugar):
    """Independent iterations that each fill a part of some tensors. It becomes nested `scf.for` loops."""

    name = "scf.forall"

    lower = var_operand_def(IndexType)
    upper = var_operand_def(IndexType)
    step = var_operand_def(IndexType)
    outputs = var_operand_def(TensorType)
    static_lower = prop_def(DenseArrayBase.constr(i64), prop_name="staticLowerBound")
    static_upper = prop_def(DenseArrayBase.constr(i64), prop_name="staticUpperBound")
    static_step = prop_def(DenseArrayBase.constr(i64), prop_name="staticStep")
    mapping = opt_prop_def()
    res = var_result_def(TensorType)
    body = region_def("single_block")

    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_bounds() -> tuple[Sequence[SSAValue], Sequence[int]]:
            names, numbers = parse_dynamic_index_list_without_types(
                parser, DYNAMIC_INDEX, delimiter=parser.Delimiter.PAREN
            )
            return [parser.resolve_operand(name, IndexType()) for name in names], numbers

        indices = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parser.parse_argument(expect_type=False).resolve(IndexType())
        )
        if parser.parse_optional_keyword("in"):
            bounds = [([], [0] * len(indices)), parse_bounds(), ([], [1] * len(indices))]
        else:
            bounds = []
            for word in ("=", "to", "step"):
                parser.parse_characters(word)
                bounds.append(parse_bounds())
        start, shared = parser.pos, []
        if parser.parse_optional_keyword("shared_outs"):
            shared = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: parse_assignment(parser)
            )
        types = parse_result_types(parser)
        outputs = parser.resolve_operands([initial for _, initial in shared], types, start)
        body = parser.parse_region(indices + [name.resolve(type) for (name, _), type in zip(shared, types)])
        if not isinstance(body.block.last_op, InParallelOp):
            body.block.add_op(InParallelOp.create(regions=[Region()]))
        # This holds a mapping to processors, but the compiler chooses its own.
        parser.parse_optional_attr_dict()
        names = ("staticLowerBound", "staticUpperBound", "staticStep")
        return cls.build(
            operands=[*(values for values, _ in bounds), outputs],
            properties={
                name: DenseArrayBase.from_list(i64, numbers) for name, (_, numbers) in zip(names, bounds)
            },
            result_types=[types],
            regions=[body],
        )

    def expand(self) -> Replacement:
        builder = Expansion.start()
        lists = zip(
            (self.static_lower, self.static_upper, self.static_step), (self.lower, self.upper, self.step)
        )
        lower, upper, step = (builder.mixed(numbers.get_values(), values) for numbers, values in lists)
        if not 0 < len(lower) == len(upper) == len(step):
            raise VerifyException("needs a lower bound, an upper bound and a step for each of its indices")
        return builder.replacement(
            self, builder.nest([*zip(lower, upper, step)], self.outputs, self._iteration)
        )

    def _iteration(self, builder: Expansion, counters: Values, shared: Values) -> Values:
        end = builder.absorb(self.body.block, [*counters, *shared])
        if not isinstance(end, InParallelOp):
            raise VerifyException("its body must end in scf.forall.in_parallel")
        latest = {value: value for value in shared}
        for op in end.body.walk():
            if not isinstance(op, ParallelInsertSliceOp) or op.dest not in latest:
                raise VerifyException("scf.forall.in_parallel may only insert slices into the `shared_outs`")
            insert = tensor.InsertSliceOp.create(
                operands=[op.source, latest[op.dest], *op.operands[2:]],
                result_types=[op.dest.type],
                properties=dict(op.properties),
                location=op.location,
            )
            latest[op.dest] = builder.value(insert)
        return list(latest.values())


OPS = [
    TensorRankOp,
    MemRefRankOp,
    ConvertfOp,
    BitcastOp,
    GatherOp,
    ScatterOp,
    GenerateOp,
    ParallelInsertSliceOp,
    InParallelOp,
    ForallOp,
]
