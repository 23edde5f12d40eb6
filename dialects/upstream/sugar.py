"""Ops that are expanded into others as soon as they are read, so that no pass has to know them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from xdsl.dialects import arith, memref, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    ArrayAttr,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    IntegerType,
    MemRefType,
    TensorType,
    UnitAttr,
    UnrealizedConversionCastOp,
    i64,
)
from xdsl.dialects.utils import DynamicIndexList, parse_assignment, parse_dynamic_index_list_without_types
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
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

from . import linalg, tm_tensor
from .shapes import element_of, may_be_equal, shape_of
from .syntax import parse_result_types

# The new ops, and the values that replace the old op's results.
Replacement = tuple[list[Operation], Sequence[SSAValue]]


def index_constant(value: int) -> arith.ConstantOp:
    return arith.ConstantOp.from_int_and_width(value, IndexType())


class Sugar(IRDLOperation, ABC):
    @abstractmethod
    def expand(self) -> Replacement: ...


class _Rank(Sugar, ABC):
    """How many axes an array has. It becomes a constant."""

    array = operand_def(TensorType | MemRefType)
    result = result_def(IndexType)

    assembly_format = "$array attr-dict `:` type($array)"

    def expand(self) -> Replacement:
        rank = index_constant(len(shape_of(self.array.type)))
        return [rank], rank.results


@irdl_op_definition
class TensorRankOp(_Rank):
    name = "tensor.rank"


@irdl_op_definition
class MemRefRankOp(_Rank):
    name = "memref.rank"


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
    """For each row of indices, the slice it selects along `gather_dims`. It becomes a `tensor.generate`."""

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
        body = Block(arg_types=[IndexType()] * len(wanted))
        at: dict[int, SSAValue] = dict(zip(axes, body.args[len(rows) :]))
        for column, axis in enumerate(picked):
            body.add_op(position := index_constant(column))
            row = [*body.args[: len(rows)], position.result]
            body.add_op(found := tensor.ExtractOp(self.indices, row, element_of(self.indices.type)))
            if found.result.type != IndexType():
                body.add_op(found := arith.IndexCastOp(found, IndexType()))
            at[axis] = found.result
        element = tensor.ExtractOp(self.source, [at[axis] for axis in range(len(shape))], type.element_type)
        body.add_ops([element, tensor.YieldOp(element)])
        origins = [
            *((self.indices, axis) for axis in range(len(rows))),
            *((self.source, axis) for axis in axes),
        ]
        ops, sizes = extents([origin for origin, size in zip(origins, wanted) if size == DYNAMIC_INDEX])
        ops.append(GenerateOp.create(operands=sizes, result_types=[type], regions=[Region(body)]))
        return ops, ops[-1].results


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
        ops: list[Operation] = []
        first = min(axes, default=len(shape))
        absent = [len(rows) + axis - first for axis in range(first, len(shape)) if axis not in axes]
        updates = _as_rows(ops, _with_unit_axes(ops, self.source, absent), len(rows))
        indices = _as_rows(ops, self.indices, len(rows))
        ops.append(tm_tensor.ScatterOp(updates, indices, self.dest, picked, self.unique is not None))
        return ops, ops[-1].results


def _rows_and_axes(
    keyword: str, picked: Sequence[int], indices: SSAValue, whole: SSAValue, slices: SSAValue
) -> tuple[list[int], list[int]]:
    """The batch extents of the indices, and the axes of `whole` that each of its slices keeps."""
    (*rows, width), rank = shape_of(indices.type) or (0,), len(shape_of(whole.type))
    if width != len(picked) or list(picked) != sorted(set(picked) & set(range(rank))):
        raise VerifyException(f"`{keyword}` must list axes in order, one for each index in a row")
    keeps_all = len(shape_of(slices.type)) == len(rows) + rank
    return rows, [axis for axis in range(rank) if keeps_all or axis not in picked]


def _groups(starts: Sequence[int], rank: int) -> ArrayAttr[ArrayAttr[IntegerAttr]]:
    """The reassociation in which the first group starts at axis 0, and the others as in `starts`."""
    borders = [0, *starts[1:], rank]
    return ArrayAttr(ArrayAttr(IntegerAttr(i, i64) for i in range(*ends)) for ends in pairwise(borders))


def _with_unit_axes(ops: list[Operation], value: SSAValue, new: Sequence[int]) -> SSAValue:
    """Insert axes of extent 1 at the result's positions `new`. The new ops are appended to `ops`."""
    if not new:
        return value
    if not (old := shape_of(value.type)):  # xDSL's `expand_shape` needs an axis to start from.
        only = tensor.ExtractOp(value, [], element := element_of(value.type))
        type = TensorType(element, [1] * len(new))
        ops += [only, tensor.FromElementsOp.create(operands=only.results, result_types=[type])]
        return ops[-1].results[0]
    kept = [axis for axis in range(len(old) + len(new)) if axis not in new]
    shape = [1 if axis in new else old[kept.index(axis)] for axis in range(len(old) + len(new))]
    sizing, sizes = extents([(value, axis) for axis, extent in enumerate(old) if extent == DYNAMIC_INDEX])
    type = TensorType(element_of(value.type), shape)
    ops += [*sizing, tensor.ExpandShapeOp(value, sizes, _groups(kept, len(shape)), shape, type)]
    return ops[-1].results[0]


def _as_rows(ops: list[Operation], value: SSAValue, count: int) -> SSAValue:
    """The value with its first `count` axes collapsed into one."""
    if count <= 1:
        return _with_unit_axes(ops, value, [0] * (1 - count))
    shape = shape_of(value.type)
    rows = DYNAMIC_INDEX if DYNAMIC_INDEX in shape[:count] else math.prod(shape[:count])
    ops.append(
        tensor.CollapseShapeOp.create(
            operands=[value],
            result_types=[TensorType(element_of(value.type), [rows, *shape[count:]])],
            properties={"reassociation": _groups([0, *range(count, len(shape))], len(shape))},
        )
    )
    return ops[-1].results[0]


def dim(array: SSAValue, axis: SSAValue) -> Operation:
    return (tensor.DimOp if isinstance(array.type, TensorType) else memref.DimOp)(array, axis)


def extents(axes: Sequence[tuple[SSAValue, int]]) -> Replacement:
    """Ops that compute the extent of each (array, axis) pair, and their results."""
    numbers = [index_constant(axis) for _, axis in axes]
    sizes = [dim(source, number.result) for (source, _), number in zip(axes, numbers)]
    return [*numbers, *sizes], [size.results[0] for size in sizes]


def switch_as_branches(op: scf.IndexSwitchOp) -> Replacement:
    *cases, last = (op.detach_region(region) for region in (*op.case_regions, op.default_region))
    ops: list[Operation] = [scf.ExecuteRegionOp(op.result_types, last)]
    for number, region in reversed(list(zip(op.cases.get_values(), cases))):
        case, otherwise = index_constant(number), Region(Block([*ops, scf.YieldOp(*ops[-1].results)]))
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
        block, rank = self.body.block, len(shape_of(self.result.type))
        end = block.last_op
        if len(block.args) != rank or not isinstance(end, tensor.YieldOp):
            raise VerifyException(f"its body must take {rank} indices and end in tensor.yield")
        body = Block(arg_types=[self.result.type.element_type])
        for axis, position in enumerate(block.args):
            body.add_op(index := linalg.IndexOp(axis))
            position.replace_all_uses_with(index.result)
        _move_ops(block, body)
        body.add_op(linalg.YieldOp(*end.operands))
        empty = tensor.EmptyOp(self.sizes, self.result.type)
        loops = [linalg.Iterator.PARALLEL] * rank
        generic = linalg.GenericOp([], [empty.tensor], Region(body), [AffineMap.identity(rank)], loops)
        return [empty, generic], generic.results


def _move_ops(source: Block, target: Block) -> None:
    """Move all but the terminator."""
    for op in list(source.ops)[:-1]:
        op.detach()
        target.add_op(op)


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
        ops: list[Operation] = []

        def values(numbers: DenseArrayBase[I64], dynamic: Sequence[SSAValue]) -> list[SSAValue]:
            rest = iter(dynamic)
            found = [next(rest) if n == DYNAMIC_INDEX else index_constant(n) for n in numbers.get_values()]
            ops.extend(value for value in found if isinstance(value, Operation))
            return [SSAValue.get(value) for value in found]

        lower, upper = values(self.static_lower, self.lower), values(self.static_upper, self.upper)
        step, block = values(self.static_step, self.step), self.body.block
        if not 0 < len(lower) == len(upper) == len(step) == len(block.args) - len(self.outputs):
            raise VerifyException("needs a lower bound, an upper bound and a step for each of its indices")
        loops: list[scf.ForOp] = []
        carried: Sequence[SSAValue] = self.outputs
        for index, bounds in zip(block.args, zip(lower, upper, step)):
            loop = scf.ForOp(*bounds, carried, Block(arg_types=[IndexType(), *self.outputs.types]))
            if loops:
                loops[-1].body.block.add_ops([loop, scf.YieldOp(*loop.results)])
            loops.append(loop)
            position, *carried = loop.body.block.args
            index.replace_all_uses_with(position)
        for shared, value in zip(block.args[len(lower) :], carried):
            shared.replace_all_uses_with(value)
        self._fill(loops[-1].body.block)
        return [*ops, loops[0]], loops[0].results

    def _fill(self, innermost: Block) -> None:
        end = self.body.block.last_op
        if not isinstance(end, InParallelOp):
            raise VerifyException("its body must end in scf.forall.in_parallel")
        _move_ops(self.body.block, innermost)
        latest: dict[SSAValue, SSAValue] = {value: value for value in innermost.args[1:]}
        for op in end.body.walk():
            if not isinstance(op, ParallelInsertSliceOp) or op.dest not in latest:
                raise VerifyException("scf.forall.in_parallel may only insert slices into the `shared_outs`")
            operands = [op.source, latest[op.dest], *op.operands[2:]]
            insert = tensor.InsertSliceOp.create(
                operands=operands,
                result_types=[op.dest.type],
                properties=dict(op.properties),
                location=op.location,
            )
            innermost.add_op(insert)
            latest[op.dest] = insert.result
        innermost.add_op(scf.YieldOp(*latest.values()))


OPS = [
    TensorRankOp,
    MemRefRankOp,
    BitcastOp,
    GatherOp,
    ScatterOp,
    GenerateOp,
    ParallelInsertSliceOp,
    InParallelOp,
    ForallOp,
]
