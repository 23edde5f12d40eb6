"""`arith`, `math` and `affine` ops as formulas. Those that `tile.elementwise` lacks are spelled out."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from xdsl.dialects import arith
from xdsl.dialects.builtin import AffineMapAttr, FloatAttr, IndexType, IntegerAttr
from xdsl.ir import Attribute, Operation
from xdsl.ir.affine import AffineBinaryOpExpr, AffineConstantExpr, AffineDimExpr, AffineExpr, AffineSymExpr

from ....dialects import tile
from ....dialects.levels import ROUNDS
from ....dialects.location import refuse
from ....dialects.tile.functions import COMPARISONS, FUNCTIONS, can_overflow_fp8
from ....hardware.dtypes import DTYPES, DType
from ....hardware.mma_dtypes import is_fp8
from ..algebra.build import apply, bitcast, constant, convert, negation, overflowing, select
from ..algebra.integers import bounds, floordiv, mod, never_negative
from ..algebra.nodes import BOOL, F32, FALSE, INT, TRUE, Node, State, Times, index, is_call, known

_MAX_UNROLLED_POWER = 64


def dtype_of(op: Operation, element: Attribute) -> DType:
    if not tile.is_scalar(element):
        raise refuse(op, f"{op.name} on {element} is not supported; use one of {', '.join(DTYPES)}")
    return INT if isinstance(element, IndexType) else tile.dtype_of(element)


def _signed(x: Node) -> Node:
    """Upstream reads a true i1 as -1."""
    return apply("neg", convert(x, DTYPES["i8"])) if x.dtype == BOOL else x


def _unsigned(x: Node) -> Node:
    if x.dtype.kind != "signed" or (x.dtype == INT and never_negative(x)):
        return x
    return convert(x, DTYPES[f"u{x.dtype.name}"])


def _unsigned_alike(*operands: Node) -> list[Node]:
    found = [_unsigned(x) for x in operands]
    dtype = next((x.dtype for x in found if x.dtype.kind == "unsigned"), found[0].dtype)
    return [convert(x, dtype) for x in found]


def _narrowed(x: Node, dtype: DType) -> Node:
    """Wrap an integer to another width. For an i1 that is its lowest bit."""
    if dtype == BOOL != x.dtype and not x.dtype.is_float:
        x = apply("and", x, constant(1, x.dtype))
    return convert(x, dtype)


def _with(function: str, x: Node, number: float) -> Node:
    return apply(function, x, constant(number, x.dtype))


def _is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def _compare_floats(predicate: str, a: Node, b: Node) -> Node:
    if predicate in ("true", "false"):
        return TRUE if predicate == "true" else FALSE
    if predicate in ("ord", "uno"):
        unordered = apply("or", _is_nan(a), _is_nan(b))
        return unordered if predicate == "uno" else negation(unordered)
    if predicate == "one":
        return apply("or", apply("lt", a, b), apply("gt", a, b))
    opposite = {"ueq": "one", "ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt"}[predicate]
    return negation(_compare_floats(opposite, a, b) if opposite == "one" else apply(opposite[1:], a, b))


def _round_away(x: Node) -> Node:
    whole = apply("trunc", x)
    halfway = _with("ge", apply("abs", apply("sub", x, whole)), 0.5)
    return select(halfway, apply("add", whole, apply("copysign", constant(1, x.dtype), x)), whole)


def _ceil_div(a: Node, b: Node) -> Node:
    inexact = _with("ne", apply("mod", a, b), 0)
    return apply("add", apply("floordiv", a, b), convert(inexact, a.dtype))


def _root(x: Node, exponent: float) -> Node:
    """A power from a square root, which is ten times cheaper. As in `pow`, -0 and -inf count as positive."""
    wide = x if x.dtype.bytes >= F32.bytes else convert(x, F32)
    base = select(apply("or", _with("eq", wide, 0), _with("eq", wide, -math.inf)), apply("abs", wide), wide)
    root = apply("sqrt" if exponent > 0 else "rsqrt", base)
    if abs(exponent) > 1:
        root = apply("mul", root, base) if exponent > 0 else apply("div", root, base)
    return convert(root, x.dtype)


def _power(x: Node, exponent: Node) -> Node | None:
    times = known(exponent)
    if times in (-1.5, -0.5, 0.5, 1.5):
        return _root(x, times)
    if times is None or not abs(times) <= _MAX_UNROLLED_POWER or times != int(times):
        return apply("pow", x, convert(exponent, x.dtype)) if x.dtype.is_float else None
    if times < 0:
        positive = _power(x, index(-int(times)))
        return apply("div", constant(1, x.dtype), positive) if positive and x.dtype.is_float else None
    result = constant(1, x.dtype)
    for bit in f"{int(times):b}":
        result = apply("mul", result, result)
        result = apply("mul", result, x) if bit == "1" else result
    return result


def _as_bits(x: Node) -> Node:
    return convert(x, DTYPES[f"ui{8 * x.dtype.bytes}"])


def _integer_power(x: Node, exponent: Node) -> Node:
    """A negative exponent gives 0, unless the base is 1 or -1."""
    square = _as_bits(x)
    result = constant(1, square.dtype)
    for bit in range(8 * x.dtype.bytes - 1):
        is_set = _with("ne", _with("and", _as_bits(exponent), 2**bit), 0)
        result, square = select(is_set, apply("mul", result, square), result), apply("mul", square, square)
    vanishes = apply("and", _with("lt", exponent, 0), _with("ne", apply("abs", x), 1))
    return select(vanishes, constant(0, x.dtype), convert(result, x.dtype))


_SPELLED_FLOATS: dict[str, Callable[..., Node | None]] = {
    "math.clampf": lambda x, low, high: apply("max", apply("min", x, high), low),
    "math.fpowi": _power,
    "math.isfinite": lambda x: _with("lt", apply("abs", x), math.inf),
    "math.isinf": lambda x: _with("eq", apply("abs", x), math.inf),
    "math.isnan": _is_nan,
    "math.powf": _power,
    "math.round": _round_away,
}
_UNSIGNED = {f"arith.{name}ui": name for name in ("div", "rem", "min", "max", "shr")}
_ON_BOOLS = {"addi": "xor", "subi": "xor", "muli": "and", "minsi": "or", "maxsi": "and"}
_ON_BOOLS |= {"minui": "and", "maxui": "or"}


def affine(expression: AffineExpr, dimensions: Sequence[Node], symbols: Sequence[Node] = ()) -> Node:
    match expression:
        case AffineConstantExpr():
            return index(expression.value)
        case AffineDimExpr():
            return dimensions[expression.position]
        case AffineSymExpr():
            return symbols[expression.position]
    assert isinstance(expression, AffineBinaryOpExpr)
    a, b = (affine(side, dimensions, symbols) for side in (expression.lhs, expression.rhs))
    match expression.kind.get_token():
        case "+":
            return a + b
        case "*":
            return a * b
        case "mod":
            return mod(a, b)
        case "floordiv":
            return floordiv(a, b)
    return floordiv(a + b - 1, b)


def _affine_op(op: Operation, operands: Sequence[Node]) -> Node:
    attribute = op.properties["map"]
    assert isinstance(attribute, AffineMapAttr)
    split = attribute.data.num_dims
    results = [affine(result, operands[:split], operands[split:]) for result in attribute.data.results]
    return reduce(lambda a, b: apply(op.name.removeprefix("affine."), a, b), results)


def _multiply_extended(a: Node, b: Node) -> list[Node]:
    return [apply("mul", a, b), apply("mulhi", a, b)]


def _add_extended(a: Node, b: Node) -> list[Node]:
    return [total := apply("add", a, b), apply("lt", total, a)]


_PAIRS: dict[str, Callable[..., list[Node]]] = {
    "arith.addui_extended": lambda *operands: _add_extended(*map(_as_bits, operands)),
    "arith.mulsi_extended": _multiply_extended,
    "arith.mului_extended": lambda *operands: _multiply_extended(*map(_as_bits, operands)),
    "math.sincos": lambda x: [apply("sin", x), apply("cos", x)],
}


def _as_index(x: Node) -> Node | None:
    """A narrower integer as an index, if it is a constant or an index that is sure to fit."""
    if x.dtype.kind != "signed" or x.dtype == INT:
        return None
    if known(x) is not None:
        return convert(x, INT)
    return x.operands[0] if is_call(x, "convert") and _fits(x.operands[0], x.dtype) else None


def to_index(x: Node) -> Node:
    return _as_index(x) or convert(x, INT)


def _fits(wide: Node, dtype: DType) -> bool:
    low, high = bounds(wide)
    return wide.dtype == INT and max(-low - 1, high) < 2 ** (8 * dtype.bytes - 1)


def _on_narrow_indices(op: Operation, operands: Sequence[Node], dtype: DType) -> Node | None:
    """StableHLO computes positions in i32. Only as indices would they be seen to make masks and windows."""
    indices = [found for x in operands if (found := _as_index(x))]
    if not indices or len(indices) < len(operands):
        return None
    if dtype == INT and op.name in ("arith.index_cast", "arith.extsi"):
        return indices[0]
    if (function := tile.function_of(op)) in COMPARISONS:
        return apply(function, *indices)
    if function in ("add", "sub", "mul", "min", "max", "div", "rem"):
        return convert(wide, dtype) if _fits(wide := apply(function, *indices), dtype) else None
    return None


def scalars(op: Operation, operands: Sequence[Node]) -> list[Node]:
    """The results of an op on scalars."""
    if op.name in _PAIRS and operands[0].dtype != BOOL:
        return [
            convert(x, dtype_of(op, type)) for x, type in zip(_PAIRS[op.name](*operands), op.result_types)
        ]
    if op.name == "builtin.unrealized_conversion_cast":  # The reader lets only changes of signedness through.
        return [convert(operands[0], dtype_of(op, op.results[0].type))]
    supported = len(op.results) == 1 and op.dialect_name() in ("arith", "math", "affine") and not op.regions
    if not supported:
        raise unsupported(op)
    dtype = dtype_of(op, op.results[0].type)
    # A loop's state keeps its dtype, so that a sum is still seen to be one.
    if can_overflow_fp8(op) and not any(isinstance(x, State) for x in operands):
        wide = [convert(x, F32) if is_fp8(x.dtype) else x for x in operands]
        result = wide[0] if op.name == "arith.truncf" else _scalar(op, wide, F32)
        result = result and overflowing(result, dtype)
    else:
        result = _scalar(op, operands, dtype)
    if result is None:
        raise unsupported(op)
    return [result]


def unsupported(op: Operation) -> Exception:
    return refuse(op, f"{op.name} is not supported here; express it with the ops that docs/mlir.md lists")


def _scalar(op: Operation, operands: Sequence[Node], dtype: DType) -> Node | None:
    name = op.name.partition(".")[2]
    if isinstance(op, arith.ConstantOp) and isinstance(op.value, FloatAttr | IntegerAttr):
        return constant(op.value.value.data, dtype)
    if op.name in ("affine.apply", "affine.min", "affine.max"):
        return _affine_op(op, operands)
    if found := _on_narrow_indices(op, operands, dtype):
        return found
    if op.name == "arith.mulf" and ROUNDS in op.attributes and dtype == F32:
        return Times(dtype, "tf32", *operands)
    if op.name in _SPELLED_FLOATS:
        wide = [convert(x, F32) if x.dtype.is_float and x.dtype.bytes < 4 else x for x in operands]
        result = _SPELLED_FLOATS[op.name](*wide)
        return result and convert(result, dtype)
    match function := tile.function_of(op):
        case "convert":
            return convert(operands[0], dtype)
        case "bitcast":
            return bitcast(operands[0], dtype)
        case str() if operands[-1].dtype.kind in FUNCTIONS[function].kinds:
            return apply(function, *operands)
    if isinstance(op, arith.CmpfOp):
        return _compare_floats(arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data], *operands)
    if isinstance(op, arith.CmpiOp):
        predicate = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
        assert predicate[1:] in COMPARISONS
        return apply(
            predicate[1:], *(map(_signed, operands) if predicate[0] == "s" else _unsigned_alike(*operands))
        )
    if name in ("extui", "uitofp", "index_castui"):
        return _narrowed(_unsigned(operands[0]), dtype)
    if name in ("extsi", "sitofp", "index_cast", "trunci"):
        return _narrowed(_signed(operands[0]), dtype)
    if name in ("fptoui", "fptosi"):
        return _narrowed(convert(operands[0], _unsigned(constant(-1, dtype)).dtype), dtype)
    if dtype == BOOL:
        return apply(_ON_BOOLS[name], *operands) if name in _ON_BOOLS else None
    if op.name in _UNSIGNED:
        return convert(apply(_UNSIGNED[op.name], *_unsigned_alike(*operands)), dtype)
    if name in ("ceildivsi", "ceildivui"):
        return convert(_ceil_div(*(operands if name == "ceildivsi" else _unsigned_alike(*operands))), dtype)
    return _power(*operands) or _integer_power(*operands) if name == "ipowi" else None
