"""Builds the implicit scalar bodies of named ops, from the same ops as upstream MLIR uses."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IndexType, IntegerType, i1
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException


class ScalarFunction(NamedTuple):
    """A scalar function: the op that computes it on each kind of number, if there is one."""

    arity: int
    on_floats: type[Operation] | None
    on_integers: type[Operation] | None = None
    on_booleans: type[Operation] | None = None


FUNCTIONS = {
    "exp": ScalarFunction(1, math.ExpOp),
    "log": ScalarFunction(1, math.LogOp),
    "abs": ScalarFunction(1, math.AbsFOp),
    "ceil": ScalarFunction(1, math.CeilOp),
    "floor": ScalarFunction(1, math.FloorOp),
    "negf": ScalarFunction(1, arith.NegfOp),
    "reciprocal": ScalarFunction(1, arith.DivfOp),
    "round": ScalarFunction(1, math.RoundOp),
    "sqrt": ScalarFunction(1, math.SqrtOp),
    "rsqrt": ScalarFunction(1, math.RsqrtOp),
    "square": ScalarFunction(1, arith.MulfOp),
    "tanh": ScalarFunction(1, math.TanhOp),
    "erf": ScalarFunction(1, math.ErfOp),
    "sin": ScalarFunction(1, math.SinOp),
    "cos": ScalarFunction(1, math.CosOp),
    "tan": ScalarFunction(1, math.TanOp),
    "acos": ScalarFunction(1, math.AcosOp),
    "acosh": ScalarFunction(1, math.AcoshOp),
    "asin": ScalarFunction(1, math.AsinOp),
    "asinh": ScalarFunction(1, math.AsinhOp),
    "atan": ScalarFunction(1, math.AtanOp),
    "atanh": ScalarFunction(1, math.AtanhOp),
    "log10": ScalarFunction(1, math.Log10Op),
    "log1p": ScalarFunction(1, math.Log1pOp),
    "log2": ScalarFunction(1, math.Log2Op),
    "add": ScalarFunction(2, arith.AddfOp, arith.AddiOp, arith.OrIOp),
    "sub": ScalarFunction(2, arith.SubfOp, arith.SubiOp),
    "mul": ScalarFunction(2, arith.MulfOp, arith.MuliOp, arith.AndIOp),
    "div": ScalarFunction(2, arith.DivfOp, arith.DivSIOp),
    "div_unsigned": ScalarFunction(2, None, arith.DivUIOp),
    "max_signed": ScalarFunction(2, arith.MaximumfOp, arith.MaxSIOp, arith.MaxSIOp),
    "min_signed": ScalarFunction(2, arith.MinimumfOp, arith.MinSIOp, arith.MinSIOp),
    "max_unsigned": ScalarFunction(2, arith.MaximumfOp, arith.MaxUIOp, arith.MaxUIOp),
    "min_unsigned": ScalarFunction(2, arith.MinimumfOp, arith.MinUIOp, arith.MinUIOp),
    "powf": ScalarFunction(2, math.PowFOp),
    "select": ScalarFunction(3, arith.SelectOp, arith.SelectOp, arith.SelectOp),
}


class BodyBuilder:
    """Builds a block of scalar ops, with one argument for each of `types`."""

    def __init__(self, types: Sequence[Attribute]) -> None:
        self.block = Block(arg_types=types)

    def emit(self, op: type[Operation], operands: Sequence[SSAValue], result: Attribute) -> SSAValue:
        created = op.create(operands=operands, result_types=[result])
        self.block.add_op(created)
        return created.results[0]

    def apply(self, name: str, *operands: SSAValue) -> SSAValue:
        function, type = FUNCTIONS[name], operands[-1].type
        if len(operands) != function.arity:
            raise VerifyException(f"{name} takes {function.arity} inputs, but has {len(operands)}")
        on_integers = function.on_booleans if type == i1 else function.on_integers
        op = function.on_floats if isinstance(type, AnyFloat) else on_integers
        if op is None:
            raise VerifyException(f"{name} is not defined on {type}; convert the inputs first")
        if name == "square":
            operands *= 2
        elif name == "reciprocal" and isinstance(type, AnyFloat):
            one = arith.ConstantOp(FloatAttr(1.0, type))
            self.block.add_op(one)
            operands = (one.result, *operands)
        return self.emit(op, operands, type)

    def cast(self, value: SSAValue, target: Attribute, unsigned: bool = False) -> SSAValue:
        if value.type == target:
            return value
        return self.emit(cast_op(value.type, target, unsigned), [value], target)


def cast_op(source: Attribute, target: Attribute, unsigned: bool) -> type[Operation]:
    """The `arith` op that converts between two different types."""
    if isinstance(source, AnyFloat):
        if isinstance(target, AnyFloat) and source.bitwidth != target.bitwidth:
            return arith.ExtFOp if source.bitwidth < target.bitwidth else arith.TruncFOp
        if isinstance(target, IntegerType):
            return arith.FPToUIOp if unsigned else arith.FPToSIOp
    elif isinstance(source, IntegerType):
        if isinstance(target, AnyFloat):
            return arith.UIToFPOp if unsigned else arith.SIToFPOp
        if isinstance(target, IndexType):
            return arith.IndexCastOp
        if isinstance(target, IntegerType) and source.bitwidth > target.bitwidth:
            return arith.TruncIOp
        if isinstance(target, IntegerType) and source.bitwidth < target.bitwidth:
            return arith.ExtUIOp if unsigned else arith.ExtSIOp
    elif isinstance(source, IndexType) and isinstance(target, IntegerType):
        return arith.IndexCastOp
    raise VerifyException(f"no single op converts {source} to {target}; convert through a wider type first")
