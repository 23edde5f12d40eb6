"""The functions of `tile.elementwise`, and the upstream ops that mean the same.

Integers wrap. `div` and `rem` truncate towards zero, while `floordiv` and `mod` are Python's; an integer
divided by zero gives some value, and no fault. `min` and `max` give NaN if either operand is NaN; `minnum`
and `maxnum` drop it. Only `ne` is true of a NaN. `shr` keeps the sign of a signed type, and both shifts move
everything out when the count is past the width. `round` takes ties to even. `mulhi` is the high half of
the double-width product.
"""

from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.ir import Operation

from ...hardware.formats import Kind

FLOATS: tuple[Kind, ...] = ("float",)
INTEGERS: tuple[Kind, ...] = ("signed", "unsigned")
NUMBERS = (*FLOATS, *INTEGERS)
BITS: tuple[Kind, ...] = (*INTEGERS, "bool")
ANY: tuple[Kind, ...] = (*NUMBERS, "bool")

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
COMBINERS = ("add", "mul", "min", "max", "minnum", "maxnum", "and", "or", "xor")
"""The associative, commutative functions: those that a reduction or a scan can fold with."""


class Function(NamedTuple):
    arity: int
    kinds: tuple[Kind, ...]


def _rows(names: str, arity: int, kinds: tuple[Kind, ...]) -> dict[str, Function]:
    return dict.fromkeys(names.split(), Function(arity, kinds))


FUNCTIONS = {
    **_rows("add sub mul div rem floordiv mod", 2, NUMBERS),
    **_rows("neg abs", 1, NUMBERS),
    **_rows("min max " + " ".join(COMPARISONS), 2, ANY),
    **_rows("and or xor", 2, BITS),
    **_rows("not", 1, BITS),
    **_rows("shl shr mulhi", 2, INTEGERS),
    **_rows("minnum maxnum pow", 2, FLOATS),
    **_rows(
        "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh erf floor ceil trunc round", 1, FLOATS
    ),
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
    "math.powf": "pow",
    "math.roundeven": "round",
}
_INTEGER_PREDICATES = dict(enumerate(COMPARISONS))  # eq, ne, slt, sle, sgt, sge
_FLOAT_PREDICATES = {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"}  # oeq, ogt, oge, olt, ole, une

UPSTREAM_CONVERSIONS = frozenset(
    f"arith.{name}" for name in ("extf", "truncf", "sitofp", "fptosi", "extsi", "trunci", "index_cast")
)
"""The upstream ops that mean `tile.convert`, unless they convert from or to i1."""


def upstream_function(op: Operation) -> str | None:
    """The function that an `arith` or `math` op computes; None when it is none of ours."""
    if isinstance(op, arith.CmpiOp):
        return _INTEGER_PREDICATES.get(op.predicate.value.data)
    if isinstance(op, arith.CmpfOp):
        return _FLOAT_PREDICATES.get(op.predicate.value.data)
    return _UPSTREAM.get(op.name)


def identity(combiner: str, kind: Kind, size: int) -> float:
    """The value that changes nothing under `combiner`, in a format of `size` bytes."""
    if combiner in ("add", "or", "xor", "mul"):
        return int(combiner == "mul")
    bits = 8 * size
    lowest, highest = {
        "float": (float("-inf"), float("inf")),
        "signed": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
        "unsigned": (0, 2**bits - 1),
        "bool": (0, 1),
    }[kind]
    if combiner == "and":
        return -1 if kind == "signed" else highest
    return {"min": highest, "max": lowest}.get(combiner, float("nan"))
