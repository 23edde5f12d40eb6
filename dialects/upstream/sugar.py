"""Ops that are read only to be rewritten at once into others, so that no pass has to know them."""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects import arith, scf, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, I64, DenseArrayBase, IndexType, TensorType, i64
from xdsl.dialects.utils import DynamicIndexList, parse_assignment, parse_dynamic_index_list_without_types
from xdsl.ir import Block, Operation, Region, SSAValue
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

from . import linalg
from .shapes import shape_of
from .syntax import parse_result_types

# New ops, and the values among theirs that stand for the old op's results.
Replacement = tuple[list[Operation], Sequence[SSAValue]]


def index_constant(value: int) -> arith.ConstantOp:
    return arith.ConstantOp.from_int_and_width(value, IndexType())


@irdl_op_definition
class GenerateOp(IRDLOperation):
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
class ForallOp(IRDLOperation):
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
        parser.parse_optional_attr_dict()  # A mapping to processors: the compiler chooses its own.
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


OPS = [GenerateOp, ParallelInsertSliceOp, InParallelOp, ForallOp]
