"""The ops of the `tt` dialect that compute addresses and access global memory."""

from typing import Self

from xdsl.dialects.builtin import TensorType, i1
from xdsl.ir import SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    SameVariadicOperandSize,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from ..definition import Word, require, require_choice
from .definition import FUNCTIONAL, Op, define, parse_defined
from .types import DescriptorType, PointerType, is_pointer, loaded_by, shape_of, with_element

ORDERS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("cta", "gpu", "sys")

_CACHE = "(`cacheModifier` `=` $cache^)? (`evictionPolicy` `=` $evict^)? attr-dict"
_MASK = "(`,` $mask^)?"


@define
class AddPtrOp(Op):
    name = "tt.addptr"
    pointer = operand_def()
    offset = operand_def()
    result = result_def()
    assembly_format = "$pointer `,` $offset attr-dict `:` type($result) `,` type($offset)"

    def verify_(self) -> None:
        require(is_pointer(self.result.type) and self.pointer.type == self.result.type, "needs pointers")
        require(shape_of(self.offset.type) == shape_of(self.result.type), "needs an offset for each pointer")


def _verify_access(pointer: SSAValue, mask: SSAValue | None, *values: SSAValue | None) -> None:
    require(is_pointer(pointer.type), f"needs pointers, not {pointer.type}")
    require(
        not mask or mask.type == with_element(pointer.type, i1), "needs an i1 for each pointer as its mask"
    )
    for value in filter(None, values):
        require(value.type == loaded_by(pointer.type), f"needs {loaded_by(pointer.type)}, not {value.type}")


class Cached(Op):
    """An op that may have hints for the caches, as Triton 3.6 writes them."""

    cache = opt_prop_def(Word)
    evict = opt_prop_def(Word)


@define
class LoadOp(Cached):
    name = "tt.load"
    pointer = operand_def()
    mask = opt_operand_def()
    other = opt_operand_def()
    result = result_def()
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    assembly_format = (
        f"$pointer {_MASK} (`,` $other^)? {_CACHE} `:` type($pointer) custom<Loaded>(type($result))"
    )

    def verify_(self) -> None:
        _verify_access(self.pointer, self.mask, self.other, self.result)


@define
class StoreOp(Cached):
    name = "tt.store"
    pointer = operand_def()
    value = operand_def()
    mask = opt_operand_def()
    assembly_format = f"$pointer `,` $value {_MASK} {_CACHE} `:` type($pointer)"

    def verify_(self) -> None:
        _verify_access(self.pointer, self.mask, self.value)


class Atomic(Op):
    order = prop_def(Word)
    scope = prop_def(Word)

    def verify_(self) -> None:
        require_choice(self.order, ORDERS)
        require_choice(self.scope, SCOPES)
        require(is_pointer(self.operands[0].type), "needs pointers")


@define
class AtomicRmwOp(Atomic):
    name = "tt.atomic_rmw"
    function = prop_def(Word)
    pointer = operand_def()
    value = operand_def()
    mask = opt_operand_def()
    result = result_def()
    assembly_format = f"$function `,` $order `,` $scope `,` $pointer `,` $value {_MASK} {FUNCTIONAL}"


@define
class AtomicCasOp(Atomic):
    name = "tt.atomic_cas"
    pointer = operand_def()
    expected = operand_def()
    value = operand_def()
    result = result_def()
    assembly_format = f"$order `,` $scope `,` $pointer `,` $expected `,` $value {FUNCTIONAL}"


@define
class AtomicLoadOp(Atomic):
    name = "tt.atomic_load"
    pointer = operand_def()
    mask = opt_operand_def()
    result = result_def()
    assembly_format = f"$order `,` $scope `,` $pointer {_MASK} {FUNCTIONAL}"


@define
class AtomicStoreOp(Atomic):
    name = "tt.atomic_store"
    pointer = operand_def()
    value = operand_def()
    mask = opt_operand_def()
    assembly_format = f"$order `,` $scope `,` $pointer `,` $value {_MASK} attr-dict `:` type($pointer)"


@define
class MakeDescriptorOp(Op):
    """Triton prints this op's types without their names."""

    name = "tt.make_tensor_descriptor"
    base = operand_def(PointerType)
    sizes = var_operand_def()
    strides = var_operand_def()
    result = result_def(DescriptorType)
    irdl_options = (SameVariadicOperandSize(),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = [parse_defined(parser)]
        for _ in range(2):
            parser.parse_punctuation(",")
            operands += parser.parse_comma_separated_list(
                parser.Delimiter.SQUARE, lambda: parse_defined(parser)
            )
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        PointerType.parse_parameters(parser)
        parser.parse_punctuation(",")
        type = DescriptorType.new(DescriptorType.parse_parameters(parser))
        return cls.create(operands=operands, result_types=[type], attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.base)
        for values in (self.sizes, self.strides):
            printer.print_string(", ")
            with printer.in_square_brackets():
                printer.print_list(values, printer.print_ssa_value)
        printer.print_op_attributes(self.attributes)
        types = (str(x.type).removeprefix(f"!{x.type.name}") for x in (self.base, self.result))
        printer.print_string(f" : {', '.join(types)}")


@define
class DescriptorLoadOp(Cached):
    name = "tt.descriptor_load"
    descriptor = operand_def(DescriptorType)
    at = var_operand_def()
    result = result_def(TensorType)
    assembly_format = f"$descriptor `[` $at `]` {_CACHE} `:` type($descriptor) `->` type($result)"


class DescriptorWrite(Op):
    descriptor = operand_def(DescriptorType)
    value = operand_def(TensorType)
    at = var_operand_def()
    assembly_format = "$descriptor `[` $at `]` `,` $value attr-dict `:` type($descriptor) `,` type($value)"


@define
class DescriptorStoreOp(DescriptorWrite):
    name = "tt.descriptor_store"


@define
class DescriptorReduceOp(DescriptorWrite):
    name = "tt.descriptor_reduce"
    function = prop_def(Word)
    assembly_format = f"$function `,` {DescriptorWrite.assembly_format}"


@define
class DescriptorGatherOp(Op):
    name = "tt.descriptor_gather"
    descriptor = operand_def(DescriptorType)
    rows = operand_def(TensorType)
    column = operand_def()
    result = result_def(TensorType)
    assembly_format = f"$descriptor `[` $rows `,` $column `]` {FUNCTIONAL}"


@define
class DescriptorScatterOp(Op):
    name = "tt.descriptor_scatter"
    descriptor = operand_def(DescriptorType)
    rows = operand_def(TensorType)
    column = operand_def()
    value = operand_def(TensorType)
    assembly_format = "$descriptor `[` $rows `,` $column `]` `,` $value attr-dict `:` type(operands)"
