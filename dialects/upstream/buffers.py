"""The ops of `bufferization` that only allocate or copy, as the few that the passes know."""

from abc import ABC

from xdsl.dialects import bufferization, memref, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, TensorType, UnitAttr
from xdsl.ir import Attribute, Operation
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, result_def
from xdsl.parser import Parser

from .expansion import Expansion, Replacement, Sugar
from .shapes import element_of, shape_of


def alloc_tensor(op: bufferization.AllocTensorOp) -> Replacement:
    if op.copy:
        return [], [op.copy]
    empty = tensor.EmptyOp(op.dynamic_sizes, op.tensor.type)
    return [empty], empty.results


class _NewBuffer(Sugar, ABC):
    """It becomes an allocation and a copy."""

    source = operand_def(TensorType | MemRefType)
    read_only = opt_prop_def(UnitAttr)
    result = result_def(MemRefType)

    def expand(self) -> Replacement:
        builder, wanted, shape = Expansion.start(), self.result.type, shape_of(self.result.type)
        sizes = [size for size, extent in zip(builder.sizes(self.source), shape) if extent == DYNAMIC_INDEX]
        buffer = builder.value(memref.AllocOp(sizes, [], MemRefType(wanted.element_type, shape)))
        if isinstance(self.source.type, TensorType):
            fill, writable = bufferization.MaterializeInDestinationOp, {"writable": UnitAttr()}
            builder.insert(fill.build(operands=[self.source, buffer], result_types=[[]], properties=writable))
        else:
            builder.insert(memref.CopyOp(self.source, buffer))
        if buffer.type != wanted:
            buffer = builder.value(memref.CastOp.get(buffer, wanted))
        return builder.replacement(self, [buffer])


@irdl_op_definition
class CloneOp(_NewBuffer):
    name = "bufferization.clone"


@irdl_op_definition
class ToBufferOp(_NewBuffer):
    name = "bufferization.to_buffer"


@irdl_op_definition
class ToMemRefOp(_NewBuffer):
    name = "bufferization.to_memref"  # The name of `to_buffer` until MLIR 20.


def through_dense_buffer(op: Operation) -> Replacement | None:
    """xDSL converts tensors only from and to dense memrefs, so any other memref takes a copy on the way."""
    array = op.operands[-1] if op.operands else None
    if not array or not isinstance(array.type, MemRefType):
        return None
    if array.type == (dense := MemRefType(array.type.element_type, shape_of(array.type))):
        return None
    if isinstance(op, bufferization.ToTensorOp):
        copy = CloneOp.create(operands=[array], result_types=[dense])
        last = bufferization.ToTensorOp(copy, restrict=True)
    else:
        copy = ToBufferOp.create(operands=op.operands[:1], result_types=[dense])
        last = memref.CopyOp(copy, array)
    return [copy, last], last.results


def parse_conversion(op: type[Operation], parser: Parser) -> Operation:
    """`%x restrict writable : memref<4xf32> to tensor<4xf32>`. MLIR 19 writes only the memref's type."""
    name = parser.parse_unresolved_operand()
    flags = [word for word in ("read_only", "restrict", "writable") if parser.parse_optional_keyword(word)]
    parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    types: list[Attribute] = [first := parser.parse_type()]
    if parser.parse_optional_keyword("to"):
        types.append(parser.parse_type())
    else:
        types.insert(op is bufferization.ToTensorOp, TensorType(element_of(first), shape_of(first)))
    operands = [parser.resolve_operand(name, types[0])]
    return op.create(operands=operands, result_types=types[1:], properties=dict.fromkeys(flags, UnitAttr()))


def parse_materialisation(op: type[Operation], parser: Parser) -> Operation:
    """`%x in restrict writable %m : (tensor<4xf32>, memref<4xf32>) -> ()`"""
    start, source = parser.pos, parser.parse_unresolved_operand()
    parser.parse_keyword("in")
    flags = {word: UnitAttr() for word in ("restrict", "writable") if parser.parse_optional_keyword(word)}
    target = parser.parse_unresolved_operand()
    parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    type = parser.parse_function_type()
    operands = parser.resolve_operands([source, target], type.inputs.data, start)
    return op.create(operands=operands, result_types=type.outputs.data, properties=flags)


OPS = [CloneOp, ToBufferOp, ToMemRefOp]
