"""What NumPy's ufuncs and casts do to scalars, in `arith` and `math` ops."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat, f32, i1
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects.builder import Builder
from ...dialects.internals import create
from ...dialects.registry import context
from ...dialects.upstream.linalg.bodies import cast_op

Scalar = Callable[..., SSAValue]
"""Takes a `Builder` and some scalars."""

_OPS = context()


def _applied(
    builder: Builder, kind: type[Operation], operands: Sequence[SSAValue], result: Attribute
) -> SSAValue:
    made = create(kind, operands, [result], {}, builder.location)
    made.__post_init__()  # This sets its default flags.
    return builder.value(made)


def op(name: str, result: Attribute | None = None) -> Scalar:
    def emit(builder: Builder, *operands: SSAValue) -> SSAValue:
        return _applied(builder, _OPS.get_op(name), operands, result or operands[-1].type)

    return emit


select = op("arith.select")


def compare(builder: Builder, predicate: str, a: SSAValue, b: SSAValue | float) -> SSAValue:
    """`predicate` is one of eq, ne, lt, le, gt and ge. Only `ne` is true of a NaN."""
    b = builder.operand(b, a.type)
    if isinstance(a.type, AnyFloat):
        return builder.value(arith.CmpfOp(a, b, ("u" if predicate == "ne" else "o") + predicate))
    sign = "" if predicate in ("eq", "ne") else "u" if a.type == i1 else "s"
    return builder.value(arith.CmpiOp(a, b, sign + predicate))


def cast(builder: Builder, value: SSAValue, target: Attribute) -> SSAValue:
    source = value.type
    if source == target:
        return value
    if target == i1:
        return compare(builder, "ne", value, 0)
    if isinstance(source, AnyFloat) and isinstance(target, AnyFloat) and source.bitwidth == target.bitwidth:
        return cast(builder, cast(builder, value, f32), target)
    return _applied(builder, cast_op(source, target, source == i1), [value], target)


def _comparison(predicate: str) -> Scalar:
    return lambda builder, a, b: compare(builder, predicate, a, b)


def _logical(bitwise: Scalar) -> Scalar:
    return lambda builder, *operands: bitwise(builder, *(cast(builder, x, i1) for x in operands))


def _with(number: float, binary: Scalar) -> Scalar:
    return lambda builder, x: binary(builder, builder.constant(number, x.type), x)


def _twice(binary: Scalar) -> Scalar:
    return lambda builder, x: binary(builder, x, x)


def _integer_remainder(builder: Builder, a: SSAValue, b: SSAValue) -> SSAValue:
    return builder.sub(a, builder.mul(op("arith.floordivsi")(builder, a, b), b))


def _sign(builder: Builder, x: SSAValue) -> SSAValue:
    negative = select(builder, compare(builder, "lt", x, 0), builder.constant(-1, x.type), x)
    return select(builder, compare(builder, "gt", x, 0), builder.constant(1, x.type), negative)


_invert = _with(-1, op("arith.xori"))
_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_BITWISE = {name: op(f"arith.{name}i") for name in ("and", "or", "xor")}
_MATH = "sqrt exp exp2 expm1 log log2 log1p sin cos tan tanh floor ceil trunc"

_ON_ANY: dict[str, Scalar] = {
    **{name: _comparison(predicate) for name, predicate in _COMPARISONS.items()},
    **{f"logical_{name}": _logical(bitwise) for name, bitwise in _BITWISE.items()},
    "logical_not": _logical(_invert),
    "positive": lambda _, x: x,
}
_ON_BITS = _ON_ANY | {f"bitwise_{name}": bitwise for name, bitwise in _BITWISE.items()} | {"invert": _invert}

# By the kind of the operands, once NumPy's rules have given them one type; then by the ufunc's name.
UFUNCS: dict[str, dict[str, Scalar]] = {
    "float": {
        **_ON_ANY,
        **{name: op(f"math.{name}") for name in _MATH.split()},
        "add": op("arith.addf"),
        "subtract": op("arith.subf"),
        "multiply": op("arith.mulf"),
        "divide": op("arith.divf"),
        "fmod": op("arith.remf"),
        "negative": op("arith.negf"),
        "maximum": op("arith.maximumf"),
        "minimum": op("arith.minimumf"),
        "fmax": op("arith.maxnumf"),
        "fmin": op("arith.minnumf"),
        "absolute": op("math.absf"),
        "power": op("math.powf"),
        "rint": op("math.roundeven"),
        "erf": op("math.erf"),
        "square": _twice(op("arith.mulf")),
        "reciprocal": _with(1, op("arith.divf")),
        "isnan": _twice(_comparison("ne")),
        "sign": _sign,
    },
    "signed": {
        **_ON_BITS,
        "add": op("arith.addi"),
        "subtract": op("arith.subi"),
        "multiply": op("arith.muli"),
        "floor_divide": op("arith.floordivsi"),
        "remainder": _integer_remainder,
        "fmod": op("arith.remsi"),
        "negative": _with(0, op("arith.subi")),
        "maximum": op("arith.maxsi"),
        "minimum": op("arith.minsi"),
        "absolute": op("math.absi"),
        "left_shift": op("arith.shli"),
        "right_shift": op("arith.shrsi"),
        "square": _twice(op("arith.muli")),
        "sign": _sign,
    },
    "bool": {
        **_ON_BITS,
        **dict.fromkeys(("add", "maximum"), _BITWISE["or"]),
        **dict.fromkeys(("multiply", "minimum"), _BITWISE["and"]),
    },
}
