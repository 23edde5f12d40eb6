"""The functions of NVIDIA's libdevice, written with those of `tile.elementwise`.

A name is listed once for all its dtypes: `tanh` stands for `__nv_tanh` and `__nv_tanhf`. The `fast_`
functions are the ordinary ones, which are at least as accurate.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import inf, nan, pi, sqrt

from xdsl.dialects.builtin import IntegerType, f64, i64
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.definition import require
from ...dialects.triton import ops
from ...dialects.triton.types import element_of
from .arithmetic import correctly_rounded
from .conversion import Conversion, bitcast, converts, unsigned

Function = Callable[..., SSAValue]
"""Takes a builder and the operands. Its result is then converted to the dtype that libdevice gives."""

_SAME = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil clz copysign cos cosh erf erfc erfinv exp exp2 "
    "expm1 floor fma hypot lgamma log log10 log1p log2 mulhi pow rsqrt sin sinh sqrt tan tanh trunc"
)
_RENAMED = {
    "fabs": "abs", "llabs": "abs", "clzll": "clz", "popc": "popcount", "popcll": "popcount", "fmod": "rem",
    "rint": "round", "llrint": "round", "nearbyint": "round", "mul64hi": "mulhi", "fdivide": "div",
    "fma_rn": "fma", "fmaf_rn": "fma", "fsqrt_rn": "sqrt", "dsqrt_rn": "sqrt", "ddiv_rn": "div",
}  # fmt: skip
_ROUNDINGS = {"rn": "round", "rz": "trunc", "rd": "floor", "ru": "ceil"}


def _plain(function: str, builder: Builder, *operands: SSAValue) -> SSAValue:
    return builder.apply(function, *operands)


def _bits(builder: Builder, x: SSAValue) -> SSAValue:
    return bitcast(builder, x, IntegerType(8 * tile.dtype_of(x.type).bytes))


def _like(builder: Builder, number: float, x: SSAValue) -> SSAValue:
    return builder.constant(number, tile.element_of(x.type))


def _round_away(builder: Builder, x: SSAValue) -> SSAValue:
    apply, whole = builder.apply, builder.apply("trunc", x)
    further = builder.add(whole, apply("select", apply("lt", x, 0), _like(builder, -1, x), 1))
    return apply("select", apply("ge", apply("abs", builder.sub(x, whole)), 0.5), further, whole)


def _of_half_turns(function: str, builder: Builder, x: SSAValue) -> SSAValue:
    """sin(pi x) or cos(pi x). The angle is reduced exactly, so that the function's zeros are exact."""
    apply, wide = builder.apply, builder.convert(x, f64)
    turns = apply("rem", wide, 2)
    turns = builder.sub(0.5, apply("abs", turns)) if function == "cos" else turns
    nearest = apply("round", turns)
    value = apply("sin", builder.mul(builder.sub(turns, nearest), pi))
    return apply("select", apply("eq", apply("rem", nearest, 2), 0), value, apply("neg", value))


def _scaled(builder: Builder, x: SSAValue, exponent: SSAValue) -> SSAValue:
    """x 2^exponent, in three steps that are each within the range of f64."""
    apply, result = builder.apply, builder.convert(x, f64)
    rest = builder.convert(exponent, i64)
    for _ in range(3):
        step = apply("min", apply("max", rest, -1000), 1000)
        result = builder.mul(result, bitcast(builder, apply("shl", builder.add(step, 1023), 52), f64))
        rest = builder.sub(rest, step)
    return result


def _next_after(builder: Builder, x: SSAValue, towards: SSAValue) -> SSAValue:
    apply, size = builder.apply, builder.apply("abs", x)
    grows = apply("or", apply("eq", x, 0), apply("eq", apply("gt", towards, x), apply("gt", x, 0)))
    bits = _bits(builder, size)
    size = bitcast(
        builder, apply("select", grows, builder.add(bits, 1), builder.sub(bits, 1)), tile.element_of(x.type)
    )
    moved = apply("copysign", size, apply("select", apply("eq", x, 0), towards, x))
    differs = apply("or", apply("lt", x, towards), apply("gt", x, towards))
    return apply("select", differs, moved, apply("select", apply("eq", x, x), towards, x))


def _exponent(builder: Builder, x: SSAValue) -> SSAValue:
    """floor(log2 |x|) in f64, exactly. A small number is scaled first, since it may be subnormal."""
    apply, size = builder.apply, builder.apply("abs", builder.convert(x, f64))
    is_small = apply("lt", size, 1)
    field = apply("shr", _bits(builder, apply("select", is_small, builder.mul(size, 2.0**64), size)), 52)
    found = builder.sub(
        builder.convert(field, f64), apply("select", is_small, _like(builder, 1087, size), 1023)
    )
    return apply("select", apply("eq", size, 0), -inf, apply("select", apply("lt", size, inf), found, size))


def _integer_exponent(builder: Builder, x: SSAValue) -> SSAValue:
    """That of 0 and of NaN is the lowest i32, and that of an infinity the highest."""
    return builder.apply("minnum", builder.apply("maxnum", _exponent(builder, x), -(2**31)), 2**31 - 1)


def _gamma(builder: Builder, x: SSAValue) -> SSAValue:
    apply, wide = builder.apply, builder.convert(x, f64)
    size, whole = apply("exp", apply("lgamma", wide)), apply("floor", wide)
    negative = apply("select", apply("eq", apply("rem", whole, 2), 0), size, apply("neg", size))
    negative = apply("select", apply("eq", whole, wide), nan, negative)
    return apply("select", apply("lt", wide, 0), negative, apply("copysign", size, wide))


def _scaled_erfc(builder: Builder, x: SSAValue) -> SSAValue:
    """exp(x^2) erfc(x). Where that would overflow, a continued fraction gives it."""
    apply, wide = builder.apply, builder.convert(x, f64)
    fraction = wide
    for term in range(12, 0, -1):
        fraction = builder.add(wide, apply("div", term / 2, fraction))
    product = builder.mul(apply("exp", builder.mul(wide, wide)), apply("erfc", wide))
    return apply("select", apply("gt", wide, 10), apply("div", 1 / sqrt(pi), fraction), product)


def _norm(builder: Builder, *operands: SSAValue) -> SSAValue:
    return reduce(partial(builder.apply, "hypot"), operands)


def _reversed_bits(builder: Builder, x: SSAValue) -> SSAValue:
    apply, x, width = builder.apply, unsigned(builder, x), 8 * tile.dtype_of(x.type).bytes
    for shift in (1 << n for n in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**shift + 1)
        x = apply(
            "or", apply("shl", apply("and", x, mask), shift), apply("and", apply("shr", x, shift), mask)
        )
    return x


def _permuted_bytes(builder: Builder, low: SSAValue, high: SSAValue, selector: SSAValue) -> SSAValue:
    apply = builder.apply
    low, high, selector = (builder.convert(unsigned(builder, x), i64) for x in (low, high, selector))
    both = apply("or", low, apply("shl", high, 32))
    shifts = (builder.mul(apply("and", apply("shr", selector, 4 * n), 7), 8) for n in range(4))
    chosen = (apply("shl", apply("and", apply("shr", both, x), 255), 8 * n) for n, x in enumerate(shifts))
    return reduce(partial(apply, "or"), chosen)


FUNCTIONS: dict[str, Function] = {
    **{name: partial(_plain, name) for name in _SAME.split()},
    **{name: partial(_plain, function) for name, function in _RENAMED.items()},
    **{
        f"f{x}_rn": lambda b, *xs, name=x: correctly_rounded(b, name, *xs)
        for x in ("add", "sub", "mul", "div")
    },
    **{f"{kind}rcp_rn": lambda b, x: correctly_rounded(b, "div", _like(b, 1, x), x) for kind in "fd"},
    **{
        f"{source}2{result}_{mode}": partial(_plain, function)
        for source in ("float", "double")
        for result in ("int", "ll")
        for mode, function in _ROUNDINGS.items()
    },
    **{f"{x}2{y}_rn": lambda b, x: x for x in ("int", "ll", "double") for y in ("float", "double")},
    **{f"{x}2{y}_rn": unsigned for x in ("uint", "ull") for y in ("float", "double")},
    **dict.fromkeys(("umulhi", "umul64hi"), lambda b, x, y: b.apply("mulhi", unsigned(b, x), unsigned(b, y))),
    **dict.fromkeys(("round", "llround"), _round_away),
    **dict.fromkeys(("ldexp", "scalbn"), _scaled),
    **dict.fromkeys(("isnan", "isnand"), lambda b, x: b.apply("ne", x, x)),
    **dict.fromkeys(("isinf", "isinfd"), lambda b, x: b.apply("eq", b.apply("abs", x), inf)),
    **dict.fromkeys(("finite", "isfinited"), lambda b, x: b.apply("lt", b.apply("abs", x), inf)),
    **dict.fromkeys(("signbit", "signbitd"), lambda b, x: b.apply("lt", _bits(b, x), 0)),
    **dict.fromkeys(
        ("ffs", "ffsll"), lambda b, x: b.apply("select", b.apply("eq", x, 0), 0, b.add(b.apply("ctz", x), 1))
    ),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda b, *xs: b.apply("div", 1, _norm(b, *xs))),
    **dict.fromkeys(("brev", "brevll"), _reversed_bits),
    "byte_perm": _permuted_bytes,
    "logb": _exponent,
    "ilogb": _integer_exponent,
    "tgamma": _gamma,
    "erfcx": _scaled_erfc,
    "nextafter": _next_after,
    "sinpi": partial(_of_half_turns, "sin"),
    "cospi": partial(_of_half_turns, "cos"),
    "exp10": lambda b, x: b.apply("pow", 10, x),
    "powi": lambda b, x, n: b.apply("pow", b.convert(x, f64), b.convert(n, f64)),
    "rcbrt": lambda b, x: b.apply("div", 1, b.apply("cbrt", x)),
    "frsqrt_rn": lambda b, x: b.apply("rsqrt", b.convert(x, f64)),
    "normcdf": lambda b, x: b.mul(b.apply("erfc", b.mul(b.convert(x, f64), -sqrt(0.5))), 0.5),
    "saturate": lambda b, x: b.apply("minnum", b.apply("maxnum", x, 0), 1),
    "fdim": lambda b, x, y: b.apply("select", b.apply("le", x, y), 0, b.sub(x, y)),
}


@converts(ops.ExternOp)
def _call(conversion: Conversion, op: ops.ExternOp) -> SSAValue:
    builder, symbol, element = conversion.builder, op.symbol.data, element_of(op.result.type)
    operands, name = [conversion[x] for x in op.arguments], symbol.removeprefix("__nv_").removeprefix("fast_")
    if symbol.startswith("__nv_") and "_as_" in name:
        return bitcast(builder, operands[0], element)
    function = FUNCTIONS.get(name) or FUNCTIONS.get(name.removesuffix("f"))
    require(
        function and symbol.startswith("__nv_"),
        f"calls {symbol}, which warploom does not have; write it with other functions",
    )
    assert function is not None
    return builder.convert(function(builder, *operands), element)
