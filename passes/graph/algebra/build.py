"""Constructors of formulas. They fold constants and put indices in canonical form, and change no value."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import isfinite, nan
from typing import Any

from xdsl.dialects.builtin import (
    AnyFloat,
    Float8E4M3FNType,
    Float8E5M2Type,
    FloatAttr,
    IntegerType,
    Signedness,
    bf16,
    f16,
    f32,
    f64,
    i1,
)
from xdsl.ir import Attribute

from ....dialects.tile.functions import COMPARISONS, identity
from ....hardware.dtypes import DTYPES, FP8_OVERFLOWS, DType
from .coordinates import rounded_down
from .integers import at_least_zero, bounds, floordiv, mod, never_negative, within
from .memo import remembered
from .nodes import (
    BOOL,
    F32,
    FALSE,
    INT,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Axis,
    Check,
    Complaint,
    Const,
    Node,
    Read,
    Tensor,
    is_call,
    known,
)

_ROUNDED: dict[str, AnyFloat] = {"f64": f64, "f32": f32, "f16": f16, "bf16": bf16}
_FLOATS = {**_ROUNDED, "f8E4M3FN": Float8E4M3FNType(), "f8E5M2": Float8E5M2Type()}
_FOLDS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)
}
# Polynomials do not wrap, so a program's own arithmetic becomes one only while it stays small. Extents that
# are multiplied together count elements, which fit in memory: for this test each is taken to be under 2^20.
_MULTIPLIED_EXTENT = 2**20
_MAX_FACTOR = 2**31
_MAX_TERMS = 16


@cache
def element_type(dtype: DType) -> Attribute:
    if dtype.is_float:
        return _FLOATS[dtype.name]
    if dtype == BOOL:
        return i1
    return IntegerType(
        8 * dtype.bytes, Signedness.UNSIGNED if dtype.kind == "unsigned" else Signedness.SIGNLESS
    )


def constant(value: float, dtype: DType) -> Node:
    if dtype.is_float:
        type = _ROUNDED.get(dtype.name) if value else None
        return Const(dtype, FloatAttr(float(value), type).value.data if type else float(value))
    if dtype == BOOL:
        return TRUE if value else FALSE
    span = 2 ** (8 * dtype.bytes)
    lowest = -span // 2 if dtype.kind == "signed" else 0
    return Const(dtype, (int(value) - lowest) % span + lowest)


def neutral(combiner: str, dtype: DType) -> Node:
    return constant(identity(combiner, dtype), dtype)


def is_wider(dtype: DType, than: DType) -> bool:
    """Whether it holds every value of another dtype, of its own kind."""
    fits = dtype.kind == than.kind or (dtype.kind, than.kind) == ("signed", "unsigned")
    return fits and dtype.bytes > than.bytes


def unwidened(node: Node) -> Node:
    """The narrowest value that this one is an exact conversion of."""
    while is_call(node, "convert") and is_wider(node.dtype, node.operands[0].dtype):
        node = node.operands[0]
    return node


def _chooses_constants(node: Node) -> bool:
    """As a mask that is written in numbers does: `tril(ones) == 0` should come back to its condition."""
    return is_call(node, "select") and all(isinstance(x, Const) for x in node.operands[1:])


def _truncated(node: Node, clamped: bool = False) -> Node | None:
    """The index that a float converts to, if that can be written without floats.

    Rounding down and rounding towards zero agree on a value that is `clamped` to 0 or more afterwards.
    """
    if is_call(node, "min", "max") and (limit := known(node.operands[1])) is not None and limit % 1 == 0:
        inner = _truncated(node.operands[0], clamped or (is_call(node, "max") and limit >= 0))
        return inner and apply(node.detail, inner, constant(limit, INT))
    result = rounded_down(node)
    return result if result and (clamped or is_call(node, "floor") or never_negative(result)) else None


@remembered
def convert(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    node = unwidened(node)
    if node.dtype == dtype:
        return node
    value = known(node)
    if value is not None and (dtype.name in _ROUNDED or not (dtype.is_float or node.dtype.is_float)):
        return constant(value, dtype)
    if dtype == INT and node.dtype.is_float and (position := _truncated(node)):
        return position
    if _chooses_constants(node) and not (node.dtype.is_float and dtype.name not in _ROUNDED):
        return select(node.operands[0], *(convert(x, dtype) for x in node.operands[1:]))
    return Apply(dtype, "convert", node)


def bitcast(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else Apply(dtype, "bitcast", node)


def overflowing(node: Node, dtype: DType) -> Node:
    """Upstream's rounding to an 8-bit float: past the range, an infinity, or NaN if the dtype has none."""
    if unwidened(node).dtype == dtype:
        return unwidened(node)
    wide = node if node.dtype.bytes == 8 else convert(node, F32)
    size, limit = apply("abs", wide), constant(FP8_OVERFLOWS[dtype.name], wide.dtype)
    if dtype.name == "f8E4M3FN":
        return convert(select(apply("gt", size, limit), constant(nan, wide.dtype), wide), dtype)
    byte = DTYPES["ui8"]  # The infinity's code follows the largest value's.
    step = convert(apply("ge", size, limit), byte)
    return bitcast(apply("add", bitcast(convert(wide, dtype), byte), step), dtype)


@remembered
def _is_index(node: Node) -> bool:
    if node.dtype != INT or node.tensors or len(node.terms) > _MAX_TERMS:
        return False
    low, high = bounds(node, _MULTIPLIED_EXTENT)
    return max(-low, high) < 2**62 and all(abs(x) <= _MAX_FACTOR for atoms, x in node.terms.items() if atoms)


@remembered
def _on_indices(function: str, a: Node, b: Node) -> Node | None:
    match function:
        case "add" | "sub" | "mul":
            result = _FOLDS[function](a, b)
            return result if _is_index(result) else None
        case "floordiv" | "mod" | "div" | "rem" if never_negative(b):
            if function in ("floordiv", "mod") or never_negative(a):
                return floordiv(a, b) if "div" in function else mod(a, b)
        case "ge" | "gt":
            return at_least_zero(a - b - (function == "gt"))
        case "le" | "lt":
            return at_least_zero(b - a - (function == "lt"))
        case "eq" | "ne" if a is b or never_negative(a - b - 1) or never_negative(b - a - 1):
            return constant((a is b) == (function == "eq"), BOOL)
        case "min" | "max" if never_negative(a - b) or never_negative(b - a):
            return a if never_negative(a - b) == (function == "max") else b
    return None


def _on_bools(function: str, a: Node, b: Node) -> Node | None:
    if isinstance(a, Const):
        a, b = b, a
    if function in ("and", "or") and (a is b or isinstance(b, Const)):
        return a if b is neutral(function, BOOL) else b
    if function == "xor" and isinstance(b, Const):
        return negation(a) if b is TRUE else a
    return None


def apply(function: str, *operands: Node) -> Node:
    if function == "select":
        return select(*operands)
    dtype = operands[0].dtype
    if dtype.kind == "float" and function not in COMPARISONS and Const not in map(type, operands):
        return Apply(dtype, function, *operands)
    return _simplified(function, *operands)


@remembered
def _simplified(function: str, *operands: Node) -> Node:
    dtype = operands[0].dtype
    result = BOOL if function in COMPARISONS or function == "inside" else dtype
    if function == "not" and dtype == BOOL:
        return negation(*operands)
    if function == "inside":
        return Apply(BOOL, function, *operands)
    values = [known(x) for x in operands]
    if None not in values and (dtype.name in _ROUNDED or dtype.kind in ("signed", "unsigned")):
        if function in _FOLDS:
            return constant(_FOLDS[function](*values), result)
        if function == "div" and dtype.is_float and values[1] and isfinite(values[1]):
            return constant(values[0] / values[1], dtype)
    if function in COMPARISONS and _chooses_constants(operands[0]) and values[1] is not None:
        condition, *choices = operands[0].operands
        return select(condition, *(apply(function, x, operands[1]) for x in choices))
    if len(operands) == 2:
        if dtype == BOOL and (folded := _on_bools(function, *operands)):
            return folded
        if all(map(_is_index, operands)) and (folded := _on_indices(function, *operands)):
            return folded
        if function == "mul" and 1 in values:
            return operands[1 - values.index(1)]
    return Apply(result, function, *operands)


def negation(condition: Node) -> Node:
    if isinstance(condition, Const):
        return constant(not condition.value, BOOL)
    if is_call(condition, "not"):
        return condition.operands[0]
    if is_call(condition, "ge") and condition.operands[1] is ZERO and _is_index(condition.operands[0]):
        return at_least_zero(condition.operands[0] * -1 - 1)
    return Apply(BOOL, "not", condition)


def select(condition: Node, then: Node, otherwise: Node) -> Node:
    if isinstance(condition, Const) or then is otherwise:
        return otherwise if condition is FALSE else then
    if then.dtype == BOOL and isinstance(otherwise, Const):
        return apply("and", condition, then) if otherwise is FALSE else apply("or", negation(condition), then)
    if then.dtype == BOOL and isinstance(then, Const):
        return select(negation(condition), otherwise, then)
    # `i >= 1 ? f(i) : f(0)`, as when a difference is taken after a first element has been put in front.
    if (
        is_call(condition, "ge")
        and condition.operands[1] is ZERO
        and _is_index(then)
        and _is_index(otherwise)
    ):
        position = condition.operands[0] + 1
        if isinstance(position, Axis) and all(position in atoms for atoms in (then - otherwise).terms):
            return then
    # How exporters broadcast a `?` axis: `n == 1 ? 0 : i`. That is `i`, if `i` is below `n` anyway.
    broadcasts = then is ZERO and is_call(condition, "eq") and condition.operands[1] is ONE
    if broadcasts and within(otherwise, condition.operands[0]):
        return otherwise
    return Apply(then.dtype, "select", condition, then, otherwise)


def conjuncts(condition: Node) -> list[Node]:
    if is_call(condition, "and"):
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is TRUE else [condition]


def all_of(conditions: Iterable[Node]) -> Node:
    return _all_of(*conditions)


@remembered
def _all_of(*conditions: Node) -> Node:
    result = TRUE
    for part in dict.fromkeys(part for condition in conditions for part in conjuncts(condition)):
        result = apply("and", result, part)
    return result


def in_range(indices: Sequence[Node], shape: Sequence[Node]) -> Node:
    """The condition that some indices name an element."""
    return _in_range(tuple(indices), tuple(shape))


@remembered
def _in_range(indices: tuple[Node, ...], shape: tuple[Node, ...]) -> Node:
    return all_of(at_least_zero(x) for at, extent in zip(indices, shape) for x in (at, extent - at - 1))


def read(tensor: Tensor, indices: Sequence[Node], guard: Node = TRUE) -> Node:
    if guard is FALSE or ZERO in (shape := tensor.shape):
        return constant(0, tensor.dtype)
    assert len(indices) == len(shape)
    if ONE in shape:
        indices = [ZERO if extent is ONE else at for at, extent in zip(indices, shape)]
    if guard is not TRUE and in_range(indices, shape) is TRUE:
        guard = TRUE
    return Read(tensor.dtype, tensor, guard, *indices)


def check(value: Node, condition: Node, complaint: Complaint) -> Node:
    return value if condition is TRUE else Check(value.dtype, complaint, value, condition)
