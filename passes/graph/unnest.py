"""Loop nests that are no formula of an element's indices, written out as the loops that they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import affine, cf, memref, scf, tensor
from xdsl.dialects.builtin import AffineMapAttr, MemRefType, ModuleOp, TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ...dialects.builder import Builder
from ...dialects.internals import walk
from ...dialects.tile import is_scalar
from ...dialects.upstream import linalg
from ...dialects.upstream.expansion import dim
from ...dialects.upstream.shapes import element_of


def is_on_scalars(op: Operation) -> bool:
    """Whether all that an op and those inside it do is to compute scalars, and to assert."""
    return not any(
        any(isinstance(type, TensorType | MemRefType) for type in nested.result_types)
        or isinstance(nested, memref.StoreOp | memref.CopyOp | linalg.StructuredOp | linalg.SoftmaxOp)
        or nested.dialect_name() in ("bufferization", "tm_tensor")
        or (isinstance(nested, scf.ForOp | scf.WhileOp) and not nested.results)
        for nested in op.walk()
    )


def _is_formula(op: linalg.StructuredOp) -> bool:
    """Whether its body has no effects, and each output reads only those that go in step with it."""
    *body, end = op.body.block.ops
    if not all(
        (x.name.startswith(("arith.", "math.")) and is_scalar(x.results[0].type)) or is_on_scalars(x)
        for x in body
    ):
        return False
    if len(maps := op.maps()[len(op.inputs) :]) == 1:
        return True
    read: dict[SSAValue, set[AffineMap]] = {
        old: {map} for old, map in zip(op.body.block.args[len(op.inputs) :], maps)
    }
    for inner in body:
        used = {map for nested in inner.walk() for value in nested.operands for map in read.get(value, ())}
        read.update(dict.fromkeys(inner.results, used))
    return all(read.get(new, set()) <= {map} for new, map in zip(end.operands, maps))


def _extent(builder: Builder, array: SSAValue, axis: int) -> SSAValue:
    return builder.value(dim(array, builder.constant(axis)))


def _element(builder: Builder, operand: SSAValue, at: Sequence[SSAValue]) -> SSAValue:
    if isinstance(operand.type, TensorType):
        return builder.value(tensor.ExtractOp(operand, at, element_of(operand.type)))
    return builder.value(memref.LoadOp.get(operand, at)) if isinstance(operand.type, MemRefType) else operand


def _iteration(
    builder: Builder, op: linalg.StructuredOp, loops: Sequence[SSAValue], tensors: Sequence[SSAValue]
) -> list[SSAValue]:
    """Gives the outputs afterwards, if they are tensors."""
    operands = [*op.inputs, *(tensors or op.outputs)]
    places = [
        [
            builder.value(affine.ApplyOp(loops, AffineMapAttr(AffineMap(len(loops), 0, (x,)))))
            for x in map.results
        ]
        for map in op.maps()
    ]
    values: dict[SSAValue, SSAValue] = {
        argument: _element(builder, operand, at)
        for argument, operand, at in zip(op.body.block.args, operands, places)
    }
    *body, end = op.body.block.ops
    for inner in body:
        builder.insert(inner.clone(values))
    for index in op.walk():
        if isinstance(index, linalg.IndexOp):
            copy, values[index.result] = values[index.result], loops[index.dim.value.data]
            assert isinstance(copy.owner, Operation)
            Rewriter.replace_op(copy.owner, [], [values[index.result]])
    writes = [
        (tensor.InsertOp if tensors else memref.StoreOp.get)(values.get(new, new), output, at)
        for new, output, at in zip(end.operands, operands[len(op.inputs) :], places[len(op.inputs) :])
    ]
    return [result for write in writes for result in builder.insert(write).results]


def _unnest(op: linalg.StructuredOp) -> None:
    outside = Builder.before(op)
    extents = [_extent(outside, array, axis) for array, axis in op.loop_sources()]
    for operand, map in zip(op.operands, op.maps()):
        for axis, result in enumerate(map.results):
            if isinstance(result, AffineDimExpr):
                fits = outside.apply("eq", _extent(outside, operand, axis), extents[result.position])
                outside.insert(cf.AssertOp(fits, f"mismatched shapes in {op.name}"))

    def nest(builder: Builder, loops: list[SSAValue], tensors: Sequence[SSAValue]) -> Sequence[SSAValue]:
        if len(loops) == len(extents):
            return _iteration(builder, op, loops, tensors)
        return builder.loop(0, extents[len(loops)], 1, tensors, lambda b, i, new: nest(b, [*loops, i], new))

    Rewriter.replace_op(op, [], nest(outside, [], op.outputs if op.results else ()))


@dataclass(frozen=True)
class Unnest(ModulePass):
    """Turn a linalg op into `scf.for` loops if its iterations can only run one by one.

    That is so if its body writes memory or works on whole tensors, or an output reads one with another map.
    """

    name = "graph-unnest"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for nest in reversed(walk(op)):
            if nest.regions and isinstance(nest, linalg.StructuredOp) and not _is_formula(nest):
                _unnest(nest)
