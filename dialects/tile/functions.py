"""The functions of `tile.elementwise`, and the upstream ops that mean the same.

Integers wrap. `div` and `rem` truncate towards zero, while `floordiv` and `mod` behave as in Python. An
integer division by zero has quotient 0 and remainder 0. `min` and `max` return NaN if either operand is NaN,
while `minnum` and `maxnum` return the other operand. `ne` is the only comparison that is true of a NaN. `shr`
keeps the sign of a signed type, and both shifts shift every bit out when the count is past the width. `round`
takes ties to even. `mulhi` is the high half of the double-width product. `exp2_ftz` is an `exp2` that may
flush a subnormal f32 result to 0. `popcount`, `clz` and `ctz` count the ones, the leading zeros and the
trailing zeros among the dtype's bits.
"""

from functools import cache
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.ir import Attribute, Operation
from xdsl.utils.type import get_element_type_or_self

from ...hardware.dtypes import FP8_OVERFLOWS, DType, Kind

FLOATS: tuple[Kind, ...] = ("float",)
INTEGERS: tuple[Kind, ...] = ("signed", "unsigned")
NUMBERS = (*FLOATS, *INTEGERS)
BITS: tuple[Kind, ...] = (*INTEGERS, "bool")
ANY: tuple[Kind, ...] = (*NUMBERS, "bool")

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
COMBINERS = ("add", "mul", "min", "max", "minnum", "maxnum", "and", "or", "xor")
"""The associative, commutative functions, which a reduction or a scan can use."""


class FunctionSignature(NamedTuple):
    arity: int
    kinds: tuple[Kind, ...]


def _rows(names: str, arity: int, kinds: tuple[Kind, ...]) -> dict[str, FunctionSignature]:
    return dict.fromkeys(names.split(), FunctionSignature(arity, kinds))


FUNCTIONS = {
    **_rows("add sub mul div rem floordiv mod", 2, NUMBERS),
    **_rows("neg abs", 1, NUMBERS),
    **_rows("min max " + " ".join(COMPARISONS), 2, ANY),
    **_rows("and or xor", 2, BITS),
    **_rows("not", 1, BITS),
    **_rows("shl shr mulhi", 2, INTEGERS),
    **_rows("popcount clz ctz", 1, INTEGERS),
    **_rows("minnum maxnum pow atan2 hypot copysign", 2, FLOATS),
    **_rows("asin acos atan sinh cosh asinh acosh atanh cbrt log10 erfc erfinv lgamma", 1, FLOATS),
    **_rows(
        "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh erf floor ceil trunc round", 1, FLOATS
    ),
    **_rows("exp2_ftz", 1, FLOATS),
    **_rows("fma", 3, FLOATS),
    **_rows("select", 3, ANY),
}

_UPSTREAM = {
    **{f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}i": name for name in ("and", "or", "xor", "shl")},
    **{f"arith.{name}si": name for name in ("div", "rem", "floordiv", "min", "max", "shr")},
    **{f"arith.{name}f": name for name in ("div", "rem", "neg", "minnum", "maxnum")},
    **{f"math.{name}": name for name in FUNCTIONS if FUNCTIONS[name].kinds == FLOATS and name != "round"},
    "arith.minimumf": "min",
    "arith.maximumf": "max",
    "arith.select": "select",
    "math.absf": "abs",
    "math.absi": "abs",
    "math.ctpop": "popcount",
    "math.ctlz": "clz",
    "math.cttz": "ctz",
    "math.powf": "pow",
    "math.roundeven": "round",
}
_NEVER_ROUNDING = ("arith.constant", "arith.select", "arith.bitcast")
_INTEGER_PREDICATES = dict(enumerate(COMPARISONS))  # eq, ne, slt, sle, sgt, sge
_FLOAT_PREDICATES = {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"}  # oeq, ogt, oge, olt, ole, une

UPSTREAM_CONVERSIONS = frozenset(
    f"arith.{name}" for name in ("extf", "truncf", "sitofp", "fptosi", "extsi", "trunci", "index_cast")
)
"""The upstream ops that mean `tile.convert`, unless they convert from or to i1."""


def upstream_function(op: Operation) -> str | None:
    """The function that an `arith` or `math` op computes, or None if it is not in FUNCTIONS."""
    if type(op) is arith.CmpiOp:
        return _INTEGER_PREDICATES.get(op.predicate.value.data)
    if type(op) is arith.CmpfOp:
        return _FLOAT_PREDICATES.get(op.predicate.value.data)
    return _UPSTREAM.get(op.name)


@cache
def _is_fp8(element: Attribute) -> bool:
    return str(element) in FP8_OVERFLOWS


def can_overflow_fp8(op: Operation) -> bool:
    """Whether an upstream op rounds to an 8-bit float. It then overflows, where `tile.convert` saturates."""
    rounds = (
        op.dialect_name() in ("arith", "math") and op.name not in _NEVER_ROUNDING and len(op.results) == 1
    )
    return rounds and _is_fp8(get_element_type_or_self(op.results[0].type))


def identity(combiner: str, dtype: DType) -> float:
    """The identity element of `combiner`."""
    if combiner in ("add", "or", "xor", "mul"):
        return int(combiner == "mul")
    kind, bits = dtype.kind, 8 * dtype.bytes
    greatest = 448.0 if dtype.name == "f8E4M3FN" else float("inf")  # That format has no infinity.
    lowest, highest = {
        "float": (-greatest, greatest),
        "signed": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
        "unsigned": (0, 2**bits - 1),
        "bool": (0, 1),
    }[kind]
    if combiner == "and":
        return -1 if kind == "signed" else highest
    return {"min": highest, "max": lowest}.get(combiner, float("nan"))
