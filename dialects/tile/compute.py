"""Ops that compute on tiles in registers."""

from collections.abc import Sequence

from xdsl.dialects.builtin import UnitAttr, i1, i32
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryReadEffect, Pure

from ...hardware.mma_dtypes import PACKED_INT4, can_pair
from ..definition import Number, Op, Word, define, flag, require, require_choice
from .functions import COMPARISONS, FUNCTIONS, INTEGERS, UPSTREAM_CONVERSIONS, upstream_function
from .types import RegType, SharedType, dtype_of, element_of, is_scalar, shape_of, with_element


class UnaryOp(Op):
    """A pure op with one operand, which is fully described by its result type."""

    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$source `:` type($result)"

    def __init__(self, source: SSAValue, type: Attribute) -> None:
        super().__init__(operands=[source], result_types=[type])


@define
class SplatOp(UnaryOp):
    """A tile in which every element is the given scalar.

    %zeros = tile.splat %zero : !tile.reg<64x64xf32>
    """

    name = "tile.splat"

    def verify_(self) -> None:
        element = RegType.of(self.result).element
        require(self.source.type == element, lambda: f"needs a scalar {element}, not {self.source.type}")


@define
class IotaOp(Op):
    """A tile in which each element is its own coordinate along the given axis.

    %columns = tile.iota 1 : !tile.reg<64x64xi32>
    """

    name = "tile.iota"
    axis = prop_def(Number)
    result = result_def(RegType)
    traits = traits_def(Pure())
    assembly_format = "$axis `:` type($result)"

    def __init__(self, shape: Sequence[int], axis: int) -> None:
        super().__init__(result_types=[RegType(shape, i32)], properties={"axis": Number(axis)})

    def verify_(self) -> None:
        type = RegType.of(self.result)
        require(self.axis.data < type.rank, f"needs an axis below {type.rank}")
        require(type.element == i32, "gives i32; use tile.convert for another dtype")


def _elementwise_type(function: str, operands: Sequence[SSAValue]) -> Attribute:
    widest = next((x.type for x in operands if isinstance(x.type, RegType)), operands[-1].type)
    return with_element(widest, i1 if function in COMPARISONS else element_of(operands[-1].type))


@define
class ElementwiseOp(Op):
    """Apply a function to each element. Operands are tiles of one shape and layout, or scalars.

    All operands have one dtype, except for the i1 condition of `select`. Comparisons return i1.

        %shifted = tile.elementwise add %zeros, %zero : !tile.reg<64x64xf32>
    """

    name = "tile.elementwise"
    function = prop_def(Word)
    arguments = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$function $arguments `:` type($result)"

    def __init__(self, function: str, *arguments: SSAValue) -> None:
        type = _elementwise_type(function, arguments)
        super().__init__(operands=[arguments], result_types=[type], properties={"function": Word(function)})

    def verify_(self) -> None:
        require_choice(self.function, FUNCTIONS)
        name, types = self.function.data, self.operand_types
        arity, kinds = FUNCTIONS[name]
        require(len(types) == arity, f"`{name}` takes {arity} operands, not {len(types)}")
        dtype = dtype_of(types[-1])
        require(
            dtype.kind in kinds,
            f"has no `{name}` on {dtype.name}; convert to a {' or '.join(kinds)} dtype",
        )
        result = _elementwise_type(name, self.operands)
        for position, type in enumerate(types):
            element = i1 if (name, position) == ("select", 0) else element_of(types[-1])
            if type != element and type != (wanted := with_element(result, element)):
                require(False, f"needs {wanted} as operand {position}, not {type}; convert or broadcast it")
        require(self.result.type == result, lambda: f"gives {result}")


@define
class ConvertOp(UnaryOp):
    """Convert a tile or a scalar to another dtype.

    Floats round to nearest, ties to even, and fp8 saturates at its largest finite value. A float converts to
    an integer by truncation, with saturation, and NaN becomes 0. Integers wrap. Any nonzero value converts to
    true, and true converts to 1.

        %narrow = tile.convert %shifted : !tile.reg<64x64xbf16>
    """

    name = "tile.convert"

    def verify_(self) -> None:
        dtype_of(self.source.type), dtype_of(self.result.type)  # pyright: ignore[reportUnusedExpression]
        kept = with_element(self.source.type, element_of(self.result.type)) == self.result.type
        require(kept and (is_scalar(self.source.type) or RegType.of(self.source)), "changes only the dtype")


@define
class BitcastOp(UnaryOp):
    """Reinterpret the bits as another dtype of the same size.

    %bits = tile.bitcast %shifted : !tile.reg<64x64xi32>
    """

    name = "tile.bitcast"

    def verify_(self) -> None:
        ConvertOp.verify_(self)  # pyright: ignore[reportArgumentType]
        source, result = dtype_of(self.source.type), dtype_of(self.result.type)
        require(
            source.bytes == result.bytes, f"needs dtypes of one size, not {source.name} and {result.name}"
        )
        require("bool" not in (source.kind, result.kind), "has no bits to take from an i1; use tile.convert")


def function_of(op: Operation) -> str | None:
    """What an elementwise op of any dialect computes: one of FUNCTIONS, `convert` or `bitcast`."""
    if isinstance(op, ElementwiseOp):
        return op.function.data
    if isinstance(op, Op):
        return "convert" if isinstance(op, ConvertOp) else "bitcast" if isinstance(op, BitcastOp) else None
    if op.name == "arith.bitcast":
        return "bitcast"
    if op.name in UPSTREAM_CONVERSIONS:
        return None if i1 in (op.operands[0].type, op.results[0].type) else "convert"
    function = upstream_function(op)
    on_bools = function is not None and op.operands[-1].type == i1  # Upstream reads true as -1.
    return None if on_bools and function not in ("and", "or", "xor", "eq", "ne", "select") else function


def verify_matmul(left: Attribute, right: Attribute, accumulator: SSAValue | None, result: Attribute) -> None:
    """Check the rules that all matmul and MMA ops share."""
    shapes = [shape_of(type) for type in (left, right, result)]
    require(all(len(shape) == 2 for shape in shapes), "needs tiles with two axes")
    (m, k), (k_size, n), _ = shapes
    require(k == k_size, f"multiplies {m}x{k} by {k_size}x{n}; the inner extents must agree")
    require(shapes[2] == (m, n), f"gives a {m}x{n} tile")
    require(can_pair(dtype_of(left), dtype_of(right)), "needs operands of one dtype; convert one of them")
    require(
        not accumulator or accumulator.type == result,
        lambda: f"needs an accumulator of its result's type, {result}",
    )


def verify_int4(operand: Attribute, result: Attribute) -> None:
    packed = dtype_of(operand).name in PACKED_INT4 and dtype_of(result).bytes == 4
    require(packed, "takes 4-bit integers in pairs, as i8 or ui8, and accumulates them in 32 bits")


@define
class MatmulOp(Op):
    """Compute `left @ right`, plus the accumulator if there is one, in the result's dtype.

    Operands are register or shared tiles. The result is f32 or f64 for floats, and has 32 or 64 bits for
    integers. The two 8-bit floats may be mixed. With `tf32`, or in a module with `warploom.tf32`, a matmul of
    f32 into f32 ignores the low 13 bits of its operands. With `rounds` too, it first rounds them to the
    nearest tf32, and a tie may go either way. With `int4`, each element packs two 4-bit integers along K,
    which are signed in an `i8` and unsigned in a `ui8`.

        %product = tile.matmul %narrow, %narrow plus %zeros : !tile.reg<64x64xf32>
    """

    name = "tile.matmul"
    left = operand_def(RegType | SharedType)
    right = operand_def(RegType | SharedType)
    accumulator = opt_operand_def(RegType)
    int4 = opt_prop_def(UnitAttr)
    tf32 = opt_prop_def(UnitAttr)
    rounds = opt_prop_def(UnitAttr)
    result = result_def(RegType)
    traits = traits_def(MemoryReadEffect())
    assembly_format = (
        "$left `,` $right (`plus` $accumulator^)? (`int4` $int4^)? (`tf32` $tf32^)? "
        "(`rounds` $rounds^)? `:` type($result)"
    )

    def __init__(
        self,
        left: SSAValue,
        right: SSAValue,
        element: Attribute,
        accumulator: SSAValue | None = None,
        int4: bool = False,
        tf32: bool = False,
        rounds: bool = False,
    ) -> None:
        shape = (shape_of(left.type)[0], shape_of(right.type)[-1])
        type = accumulator.type if accumulator else RegType(shape, element)
        properties = {"int4": flag(int4), "tf32": flag(tf32), "rounds": flag(rounds)}
        super().__init__(operands=[left, right, accumulator], result_types=[type], properties=properties)

    def on(self, left: SSAValue, right: SSAValue, accumulator: SSAValue | None = None) -> "MatmulOp":
        """A matmul with the same accumulator dtype and flags, on other operands."""
        flags = self.int4 is not None, self.tf32 is not None, self.rounds is not None
        return MatmulOp(left, right, element_of(self.result.type), accumulator, *flags)

    def verify_(self) -> None:
        verify_matmul(self.left.type, self.right.type, self.accumulator, self.result.type)
        if self.int4:
            verify_int4(self.left.type, self.result.type)
        operand, result = dtype_of(self.left.type), dtype_of(self.result.type)
        if self.rounds:
            require(
                bool(self.tf32) and operand.name == result.name == "f32", "`rounds` only f32, with `tf32`"
            )
        alike = operand.kind in INTEGERS if result.kind in INTEGERS else operand.is_float and result.is_float
        require(
            alike and result.bytes >= max(4, operand.bytes),
            f"cannot accumulate {operand.name} in {result.name}; use a dtype of the same kind, of 32 bits "
            "or more",
        )
