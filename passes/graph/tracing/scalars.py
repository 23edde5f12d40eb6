"""`arith`, `math` and `affine` ops as formulas. Those that `tile.elementwise` lacks are spelled out."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from xdsl.dialects import arith
from xdsl.dialects.builtin import AffineMapAttr, FloatAttr, IndexType, IntegerAttr
from xdsl.ir import Attribute, Operation
from xdsl.ir.affine import AffineBinaryOpExpr, AffineConstantExpr, AffineDimExpr, AffineExpr, AffineSymExpr

from ....dialects import tile
from ....dialects.location import refuse
from ....dialects.tile.functions import COMPARISONS, FUNCTIONS
from ....hardware.formats import FORMATS, Format
from ..algebra.build import apply, bitcast, constant, convert, negation, select
from ..algebra.integers import floordiv, mod, never_negative
from ..algebra.nodes import BOOL, F32, FALSE, INT, TRUE, Node, index, known

_MAX_UNROLLED_POWER = 64
_ATAN_STEPS = {"f32": 2, "f64": 3}  # The error goes from 0.07 to 1e-4, 4e-13 and 2e-38.
_ERFC_TAIL = 1.5  # From here on, 1 - erf(x) would lose more than five bits.
_ERFC_ZERO = 30  # From here on, erfc is 0 in every format.
_ERFC_TERMS = {"f32": 10, "f64": 48}  # The continued fraction has converged at the tail's start.


def format_of(op: Operation, element: Attribute) -> Format:
    if not tile.is_scalar(element):
        raise refuse(op, f"{op.name} on {element} is not supported; use one of {', '.join(FORMATS)}")
    return INT if isinstance(element, IndexType) else tile.format_of(element)


def _signed(x: Node) -> Node:
    """Upstream reads a true i1 as -1."""
    return apply("neg", convert(x, FORMATS["i8"])) if x.format == BOOL else x


def _unsigned(x: Node) -> Node:
    if x.format.kind != "signed" or (x.format == INT and never_negative(x)):
        return x
    return convert(x, FORMATS[f"u{x.format.name}"])


def _unsigned_alike(*operands: Node) -> list[Node]:
    found = [_unsigned(x) for x in operands]
    format = next((x.format for x in found if x.format.kind == "unsigned"), found[0].format)
    return [convert(x, format) for x in found]


def _narrowed(x: Node, format: Format) -> Node:
    """Wrap an integer to another width. For an i1 that is its lowest bit."""
    if format == BOOL != x.format and not x.format.is_float:
        x = apply("and", x, constant(1, x.format))
    return convert(x, format)


def _with(function: str, x: Node, number: float) -> Node:
    return apply(function, x, constant(number, x.format))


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


def _has_sign(x: Node) -> Node:
    return _with("lt", bitcast(x, FORMATS[f"i{8 * x.format.bytes}"]), 0)


def _copysign(magnitude: Node, sign: Node) -> Node:
    size = apply("abs", magnitude)
    return select(_has_sign(sign), apply("neg", size), size)


def _round_away(x: Node) -> Node:
    whole = apply("trunc", x)
    halfway = _with("ge", apply("abs", apply("sub", x, whole)), 0.5)
    return select(halfway, apply("add", whole, _copysign(constant(1, x.format), x)), whole)


def _ceil_div(a: Node, b: Node) -> Node:
    inexact = _with("ne", apply("mod", a, b), 0)
    return apply("add", apply("floordiv", a, b), convert(inexact, a.format))


def _power(x: Node, exponent: Node) -> Node | None:
    times = known(exponent)
    if times is None or not abs(times) <= _MAX_UNROLLED_POWER or times != int(times):
        return apply("pow", x, convert(exponent, x.format)) if x.format.is_float else None
    if times < 0:
        positive = _power(x, index(-int(times)))
        return apply("div", constant(1, x.format), positive) if positive and x.format.is_float else None
    result = constant(1, x.format)
    for bit in f"{int(times):b}":
        result = apply("mul", result, result)
        result = apply("mul", result, x) if bit == "1" else result
    return result


def _sinh(x: Node) -> Node:
    return _with("mul", apply("sub", apply("expm1", x), apply("expm1", apply("neg", x))), 0.5)


def _cosh(x: Node) -> Node:
    return _with("mul", apply("add", apply("exp", x), apply("exp", apply("neg", x))), 0.5)


def _atanh(x: Node) -> Node:
    return _with("mul", apply("sub", apply("log1p", x), apply("log1p", apply("neg", x))), 0.5)


def _asinh(x: Node) -> Node:
    size, one = apply("abs", x), constant(1, x.format)
    inverse = apply("div", one, size)  # This form neither overflows nor cancels.
    root = apply("sqrt", apply("fma", inverse, inverse, one))
    return _copysign(apply("log1p", apply("add", size, apply("div", size, apply("add", inverse, root)))), x)


def _acosh(x: Node) -> Node:
    below = _with("sub", x, 1)
    root = apply("mul", apply("sqrt", below), apply("sqrt", _with("add", x, 1)))
    return apply("log1p", apply("add", below, root))


def _atan2(y: Node, x: Node) -> Node:
    """Within an octant, refine a straight line's guess: a step by the tangent of the error cubes it."""
    across, up = apply("abs", x), apply("abs", y)
    slope = apply("div", apply("min", across, up), apply("max", across, up))
    slope = select(apply("eq", across, up), convert(_with("gt", up, 0), x.format), slope)
    angle = _with("mul", slope, math.pi / 4)
    for _ in range(_ATAN_STEPS[x.format.name]):
        sin, cos = apply("sin", angle), apply("cos", angle)
        error = apply("div", apply("fma", slope, cos, apply("neg", sin)), apply("fma", slope, sin, cos))
        angle = apply("add", angle, error)
    for flipped, about in ((apply("gt", up, across), math.pi / 2), (_has_sign(x), math.pi)):
        angle = select(flipped, apply("sub", constant(about, x.format), angle), angle)
    return _copysign(angle, y)


def _other_leg(x: Node) -> Node:
    return apply("sqrt", apply("mul", _with("add", apply("neg", x), 1), _with("add", x, 1)))


def _erfc(x: Node) -> Node:
    """In the tail, the even part of Laplace's continued fraction."""
    far = _with("min", x, _ERFC_ZERO)
    square, terms = apply("mul", far, far), _ERFC_TERMS[x.format.name]
    fraction = _with("add", square, 2 * terms + 0.5)
    for n in range(terms, 0, -1):
        rest = apply("div", constant(n * (n - 0.5), x.format), fraction)
        fraction = apply("sub", _with("add", square, 2 * n - 1.5), rest)
    ratio = apply("div", _with("mul", far, math.pi**-0.5), fraction)
    tail = apply("mul", ratio, apply("exp", apply("neg", square)))
    return select(_with("ge", x, _ERFC_TAIL), tail, apply("sub", constant(1, x.format), apply("erf", x)))


def _as_bits(x: Node) -> Node:
    return convert(x, FORMATS[f"ui{8 * x.format.bytes}"])


def _count_ones(bits: Node) -> Node:
    """Add neighbouring fields, of one bit at first, until one field is the whole number."""
    width, field = 8 * bits.format.bytes, 1
    while field < width:
        every_other = (2**width - 1) // (2**field + 1)
        low, high = (_with("and", part, every_other) for part in (bits, _with("shr", bits, field)))
        bits, field = apply("add", low, high), 2 * field
    return bits


def _leading_zeros(bits: Node) -> Node:
    for step in range((8 * bits.format.bytes).bit_length() - 1):
        bits = apply("or", bits, _with("shr", bits, 2**step))
    return _count_ones(apply("not", bits))


def _integer_power(x: Node, exponent: Node) -> Node:
    """A negative exponent gives 0, unless the base is 1 or -1."""
    square = _as_bits(x)
    result = constant(1, square.format)
    for bit in range(8 * x.format.bytes - 1):
        is_set = _with("ne", _with("and", _as_bits(exponent), 2**bit), 0)
        result, square = select(is_set, apply("mul", result, square), result), apply("mul", square, square)
    vanishes = apply("and", _with("lt", exponent, 0), _with("ne", apply("abs", x), 1))
    return select(vanishes, constant(0, x.format), convert(result, x.format))


_BIT_COUNTS: dict[str, Callable[[Node], Node]] = {
    "math.ctlz": _leading_zeros,
    "math.ctpop": _count_ones,
    "math.cttz": lambda bits: _count_ones(apply("and", apply("not", bits), _with("sub", bits, 1))),
}
_SPELLED_FLOATS: dict[str, Callable[..., Node | None]] = {
    "math.acos": lambda x: _atan2(_other_leg(x), x),
    "math.asin": lambda x: _atan2(x, _other_leg(x)),
    "math.atan": lambda x: _atan2(x, constant(1, x.format)),
    "math.atan2": _atan2,
    "math.acosh": _acosh,
    "math.asinh": _asinh,
    "math.atanh": _atanh,
    "math.cbrt": lambda x: _copysign(_with("pow", apply("abs", x), 1 / 3), x),
    "math.clampf": lambda x, low, high: apply("max", apply("min", x, high), low),
    "math.copysign": _copysign,
    "math.cosh": _cosh,
    "math.erfc": _erfc,
    "math.fpowi": _power,
    "math.isfinite": lambda x: _with("lt", apply("abs", x), math.inf),
    "math.isinf": lambda x: _with("eq", apply("abs", x), math.inf),
    "math.isnan": _is_nan,
    "math.log10": lambda x: _with("mul", apply("log2", x), math.log10(2)),
    "math.powf": _power,
    "math.round": _round_away,
    "math.sinh": _sinh,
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


def scalars(op: Operation, operands: Sequence[Node]) -> list[Node]:
    """The results of an op on scalars."""
    if op.name in _PAIRS and operands[0].format != BOOL:
        return [
            convert(x, format_of(op, type)) for x, type in zip(_PAIRS[op.name](*operands), op.result_types)
        ]
    if op.name == "builtin.unrealized_conversion_cast":  # The reader lets only changes of signedness through.
        return [convert(operands[0], format_of(op, op.results[0].type))]
    supported = len(op.results) == 1 and op.dialect_name() in ("arith", "math", "affine") and not op.regions
    if not supported or (result := _scalar(op, operands, format_of(op, op.results[0].type))) is None:
        raise unsupported(op)
    return [result]


def unsupported(op: Operation) -> Exception:
    return refuse(op, f"{op.name} is not supported here; express it with the ops that docs/models.md lists")


def _scalar(op: Operation, operands: Sequence[Node], format: Format) -> Node | None:
    name = op.name.partition(".")[2]
    if isinstance(op, arith.ConstantOp) and isinstance(op.value, FloatAttr | IntegerAttr):
        return constant(op.value.value.data, format)
    if op.name in ("affine.apply", "affine.min", "affine.max"):
        return _affine_op(op, operands)
    if op.name in _SPELLED_FLOATS:
        wide = [convert(x, F32) if x.format.is_float and x.format.bytes < 4 else x for x in operands]
        result = _SPELLED_FLOATS[op.name](*wide)
        return result and convert(result, format)
    match function := tile.function_of(op):
        case "convert":
            return convert(operands[0], format)
        case "bitcast":
            return bitcast(operands[0], format)
        case str() if operands[-1].format.kind in FUNCTIONS[function].kinds:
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
        return _narrowed(_unsigned(operands[0]), format)
    if name in ("extsi", "sitofp", "index_cast", "trunci"):
        return _narrowed(_signed(operands[0]), format)
    if name in ("fptoui", "fptosi"):
        return _narrowed(convert(operands[0], _unsigned(constant(-1, format)).format), format)
    if format == BOOL:
        return apply(_ON_BOOLS[name], *operands) if name in _ON_BOOLS else None
    if op.name in _UNSIGNED:
        return convert(apply(_UNSIGNED[op.name], *_unsigned_alike(*operands)), format)
    if name in ("ceildivsi", "ceildivui"):
        return convert(_ceil_div(*(operands if name == "ceildivsi" else _unsigned_alike(*operands))), format)
    if op.name in _BIT_COUNTS:
        return convert(_BIT_COUNTS[op.name](_as_bits(operands[0])), format)
    return _power(*operands) or _integer_power(*operands) if name == "ipowi" else None
