"""The `arith`, `math` and `affine` ops.

Where MLIR leaves a result undefined, this matches the other levels: a conversion to an integer saturates, a
shift past the width shifts every bit out, and no division faults.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import AffineMapAttr, DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr
from xdsl.ir import Operation
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineExpr

from ...dialects.upstream.constants import is_abridged
from ..elements import FUNCTIONS, convert, is_float, widened
from .machine import MEANINGS, Machine, means

Function = Callable[..., Any]


def signed(x: Any) -> Any:
    """An integer read as signed, so that a true i1 is -1."""
    return -x.astype(np.int8) if x.dtype == bool else x


def unsigned(x: Any) -> Any:
    return x.astype(f"u{x.dtype.itemsize}")


def wrapped(x: Any, dtype: np.dtype) -> Any:
    """A result in its op's type: a float rounded, or the low bits of an integer."""
    if is_float(dtype):
        return convert(x, dtype, saturate=False)
    return (x & 1).astype(bool) if dtype.kind == "b" != x.dtype.kind else x.astype(dtype, copy=False)


def _round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _ceiling_division(a: Any, b: Any) -> Any:
    return a // b + (a % b != 0)


def _integer_power(base: Any, exponent: Any) -> Any:
    """With a negative exponent, the result is 0 unless the base is 1 or -1."""
    return np.where(
        (exponent < 0) & (np.abs(base) != 1), 0, base ** np.where(exponent < 0, exponent & 1, exponent)
    )


_SHARED_NAMES = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 floor fma "
    "log log10 log1p log2 rsqrt sin sinh sqrt tan tanh trunc"
)
ON_FLOATS: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    **{f"math.{name}": FUNCTIONS[name] for name in _SHARED_NAMES.split()},
    **{f"math.{name}": getattr(np, name) for name in ("isnan", "isinf", "isfinite")},
    "math.clampf": lambda x, low, high: np.maximum(np.minimum(x, high), low),
    "math.absf": np.abs,
    "math.powf": FUNCTIONS["pow"],
    "math.round": _round_half_away,
    "math.roundeven": np.rint,
}
ON_SIGNED: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": FUNCTIONS["div"],
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": _ceiling_division,
    "arith.remsi": np.fmod,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    **dict.fromkeys(("arith.extsi", "arith.trunci", "arith.index_cast"), np.asarray),
    "math.absi": np.abs,
    "math.ipowi": _integer_power,
}
ON_UNSIGNED: dict[str, Function] = {
    "arith.divui": np.floor_divide,
    "arith.ceildivui": _ceiling_division,
    "arith.remui": np.remainder,
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shrui": np.right_shift,
    **dict.fromkeys(("arith.extui", "arith.index_castui"), np.asarray),
    "math.ctlz": FUNCTIONS["clz"],
    "math.ctpop": FUNCTIONS["popcount"],
    "math.cttz": FUNCTIONS["ctz"],
}


def _register(table: dict[str, Function], read: Function) -> None:
    def meaning(machine: Machine, op: Operation, *operands: Any) -> Any:
        return wrapped(table[op.name](*map(read, operands)), machine.dtype(op))

    MEANINGS.update(dict.fromkeys(table, meaning))


_register(ON_FLOATS, widened)
_register(ON_SIGNED, signed)
_register(ON_UNSIGNED, unsigned)


@means("arith.constant")
def _constant(machine: Machine, op: arith.ConstantOp) -> Any:
    if isinstance(op.value, DenseIntOrFPElementsAttr):
        return elements(op.value, machine.dtype(op))
    assert isinstance(op.value, IntegerAttr | FloatAttr)
    return np.asarray(op.value.value.data).astype(machine.dtype(op))


def elements(constant: DenseIntOrFPElementsAttr, dtype: np.dtype) -> np.ndarray:
    stored = np.frombuffer(constant.data.data, np.uint8 if dtype.kind == "b" else dtype)
    stored, shape = stored.astype(dtype, copy=False), constant.get_shape()
    return np.broadcast_to(stored, shape) if is_abridged(constant) else stored.reshape(shape)


@means("arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp")
def _to_float(machine: Machine, op: Operation, x: Any) -> Any:
    return wrapped(unsigned(x) if op.name == "arith.uitofp" else signed(x), machine.dtype(op))


@means("arith.fptosi", "arith.fptoui")
def _to_integer(machine: Machine, op: Operation, x: Any) -> Any:
    dtype, kind = machine.dtype(op), "i" if op.name == "arith.fptosi" else "u"
    return wrapped(convert(x, np.dtype(f"{kind}{dtype.itemsize}")), dtype)


@means("arith.bitcast", "builtin.unrealized_conversion_cast")
def _bitcast(machine: Machine, op: Operation, x: Any) -> Any:
    return np.asarray(x).view(machine.dtype(op))


@means("math.fpowi")
def _power(machine: Machine, op: Operation, base: Any, exponent: Any) -> Any:
    return wrapped(np.power(widened(base), signed(exponent)), machine.dtype(op))


@means("arith.mulsi_extended", "arith.mului_extended")
def _multiply_extended(machine: Machine, op: Operation, a: Any, b: Any) -> list[Any]:
    read = signed if op.name == "arith.mulsi_extended" else unsigned
    return [a * b, FUNCTIONS["mulhi"](read(a), read(b)).astype(a.dtype)]


@means("arith.addui_extended")
def _add_extended(machine: Machine, op: Operation, a: Any, b: Any) -> list[Any]:
    total = wrapped(signed(a) + signed(b), a.dtype)
    return [total, unsigned(total) < unsigned(a)]


@means("math.sincos")
def _sincos(machine: Machine, op: Operation, x: Any) -> list[Any]:
    return [wrapped(function(widened(x)), x.dtype) for function in (np.sin, np.cos)]


@means("arith.select")
def _select(machine: Machine, op: Operation, condition: Any, a: Any, b: Any) -> Any:
    if condition.ndim == 0:  # It may choose between whole tensors or memrefs.
        return a if condition else b
    return np.where(condition, a, b)


@means("arith.cmpi")
def _compare_integers(machine: Machine, op: arith.CmpiOp, a: Any, b: Any) -> Any:
    predicate = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
    read = unsigned if predicate.startswith("u") else signed
    return getattr(operator, predicate[-2:])(read(a), read(b))


@means("arith.cmpf")
def _compare_floats(machine: Machine, op: arith.CmpfOp, a: Any, b: Any) -> Any:
    predicate = arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data]
    a, b = widened(a), widened(b)
    unordered = np.isnan(a) | np.isnan(b)
    if predicate in ("true", "false", "ord", "uno"):
        return np.where(unordered, predicate in ("true", "uno"), predicate in ("true", "ord"))
    return np.where(unordered, predicate.startswith("u"), getattr(operator, predicate[1:])(a, b))


_AFFINE: dict[AffineBinaryOpKind, Function] = {
    AffineBinaryOpKind.Add: np.add,
    AffineBinaryOpKind.Mul: np.multiply,
    AffineBinaryOpKind.Mod: np.remainder,
    AffineBinaryOpKind.FloorDiv: np.floor_divide,
    AffineBinaryOpKind.CeilDiv: _ceiling_division,
}


def evaluate(expression: AffineExpr, dims: Sequence[Any], symbols: Sequence[Any] = ()) -> Any:
    if isinstance(expression, AffineBinaryOpExpr):
        sides = evaluate(expression.lhs, dims, symbols), evaluate(expression.rhs, dims, symbols)
        return _AFFINE[expression.kind](*sides)
    return np.asarray(expression.eval(dims, symbols), np.int64)


@means("affine.apply", "affine.min", "affine.max")
def _affine(machine: Machine, op: Operation, *operands: Any) -> Any:
    map = op.properties["map"]
    assert isinstance(map, AffineMapAttr)
    dims, symbols = operands[: map.data.num_dims], operands[map.data.num_dims :]
    results = (evaluate(result, dims, symbols) for result in map.data.results)
    return reduce(np.maximum if op.name == "affine.max" else np.minimum, results)
