"""The functions of `tile.elementwise`, applied to one element of each operand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...dialects.tile.functions import COMPARISONS
from ...hardware.dtypes import DType
from ..emitter import Emitter, Word
from . import special, transcendental, trigonometry
from .division import divide, magnitude
from .elements import (
    Element,
    Field,
    Pairable,
    Rounded,
    as_int,
    as_real,
    as_word,
    is_narrow,
    kind_of,
    pack,
    real_word,
)
from .halves import bits_after, held_in
from .integers import Int, IntKind
from .precision import Precision
from .quotients import approximate_quotient, is_safe, python_division, quotient, reciprocal
from .reals import Real

_ROUNDINGS = {"floor": "rmi", "ceil": "rpi", "trunc": "rzi", "round": "rni"}
_EXTREMES = {"min": "min.NaN", "max": "max.NaN", "minnum": "min", "maxnum": "max"}
_PAIRABLE = {"add": "add.rn", "sub": "sub.rn", "mul": "mul.rn", "fma": "fma.rn", **_EXTREMES}
# Without a rounding mode, ptxas may fuse an add or a multiply. A subtraction is never fused, because in
# `a * b - max` the largest score must give exactly 0.
_INSTRUCTIONS = {**_PAIRABLE, **{name: name for name in ("add", "mul", "neg", "abs")}}
_NEVER_ROUNDED = {"neg", "abs", "rem", *_ROUNDINGS, *_EXTREMES}

Routine = Callable[..., Real]
_SPECIAL_NAMES = "asin acos atan atan2 sinh cosh asinh acosh atanh cbrt log10 erfc erfinv hypot"
_SPECIAL: dict[str, Routine] = {name: getattr(special, name) for name in _SPECIAL_NAMES.split()}
_QUICK: dict[str, Routine] = {
    **_SPECIAL,
    "exp": lambda x: (x * transcendental.LOG2_E).apply("ex2.approx"),
    "exp2": lambda x: x.apply("ex2.approx"),
    "exp2_ftz": transcendental.quick_exp2,
    "expm1": transcendental.quick_expm1,
    "tanh": transcendental.quick_tanh,
    "erf": transcendental.quick_erf,
    "rsqrt": lambda x: x.apply("rsqrt.approx"),
    "log": transcendental.quick_log,
    "log2": transcendental.log2,
    "log1p": transcendental.quick_log1p,
}
"""f32 routines that use the hardware's approximations."""
_FLUSHING: dict[str, Routine] = {
    "exp": lambda x: transcendental.quick_exp2(x * transcendental.LOG2_E),
    "exp2": transcendental.quick_exp2,
}
"""Routines for a result whose subnormal values may be flushed to 0."""
_ROUGH: dict[str, Routine] = {
    name: getattr(transcendental, f"rough_{name}") for name in ("expm1", "log", "log1p", "tanh")
}
"""Routines for a result that will be rounded to 16 bits."""
DEPENDS_ON_PRECISION = {"div", *_FLUSHING, *_ROUGH}
_IN_F64: dict[str, Routine] = {
    "exp2_ftz": transcendental.exp2,
    **{name: getattr(transcendental, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    "tanh": transcendental.tanh,
    "erf": transcendental.erf,
    "pow": transcendental.power,
    "lgamma": special.lgamma,
    **_SPECIAL,
    "rsqrt": lambda x: x.apply("sqrt.rn").apply("rcp.rn"),
}
_IN_PLACE: dict[str, Routine] = {
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "rem": trigonometry.remainder,
    "sqrt": lambda x: x.apply("sqrt.rn"),
    "copysign": Real.with_sign_of,
}

_SELECT_BITS = 0xF0 & ~0xAA | 0xCC & 0xAA  # The truth table that `lop3` takes for `b if c else a`.
_F32_MANTISSA = 2**23 - 1
_MAX_DEFERRED = 16  # Deferred instructions are walked as a tree, which shared operands make exponential.
_MAX_MULTIPLIED_POWER = 4  # Up to this power, repeated multiplication stays within two ulps.
_MAX_QUICK_POWER = 4  # A power multiplies the error of an f32 logarithm by its exponent.


@dataclass
class FunctionEmitter:
    """One function on one dtype. Calling it emits the instructions for one element."""

    emit: Emitter
    name: str
    dtype: DType
    """The dtype of the operands."""
    exact: bool = False
    on_tiles: bool = False
    """Whether the function will be applied to many elements."""
    shared_divisor: bool = False
    """Whether many of them have the same last operand."""
    precision: Precision = Precision.FULL
    """How much precision the result's users can observe."""

    def __post_init__(self) -> None:
        name, dtype = self.name, self.dtype
        opcode = _INSTRUCTIONS.get(name) if dtype.is_float else None
        is_missing = opcode is None or (dtype.bytes == 8 and name in ("min", "max"))
        self._opcode = None if is_missing else f"{opcode}.f{64 if dtype.bytes == 8 else 32}"
        self._rounds = is_narrow(dtype) and name not in _NEVER_ROUNDED
        in_pairs = dtype.name == "f16" or name in _EXTREMES or "bf16 additions" in self.emit.features
        self._pairs = dtype.is_float and dtype.bytes == 2 and name in _PAIRABLE and self.on_tiles and in_pairs

    def __call__(self, *arguments: Element) -> Element:
        if self._pairs and (deferred := self._in_pairs(arguments)):
            return deferred
        if self._opcode:
            result = self.emit(self._opcode, *[real_word(self.emit, x, self.dtype) for x in arguments])
            return Rounded(result) if self._rounds else result
        if self.name == "select":
            return self._select(as_word(arguments[0]), *arguments[1:])
        if self.dtype.is_float:
            return self._on_floats(arguments)
        if self.dtype.kind == "bool":
            return _on_bools(self.emit, self.name, *map(as_word, arguments))
        a, b = as_int(arguments[0]), as_int(arguments[-1])
        if self.name in COMPARISONS:
            return a.compare(self.name, b)
        kind = kind_of(self.dtype)
        return held_in(_on_integers(self.name, a, b, kind), bits_after(self.name, a, b, kind))

    def _select(self, condition: Word, a: Element, b: Element) -> Element:
        emit, dtype = self.emit, self.dtype
        if isinstance(condition, int):
            return a if condition else b
        if isinstance(a, Int):
            return a.select(condition, as_int(b))
        if dtype.kind == "bool":
            return emit.select(condition, as_word(a), as_word(b), 1)
        if dtype.bytes == 1:  # Going through f32 would saturate an infinity.
            return Field(emit.select(condition, *pack(emit, [a], dtype), *pack(emit, [b], dtype), bits=32), 0)
        if isinstance(a, Rounded | int) and isinstance(b, Rounded | int) and is_narrow(dtype):
            first, second = (x.value if isinstance(x, Rounded) else x for x in (a, b))
            return Rounded(emit.select(condition, first, second, 32))
        return as_real(emit, b, dtype).unless(condition, as_real(emit, a, dtype)).word

    def _in_pairs(self, arguments: Sequence[Element]) -> Pairable | None:
        # The packed fma rounds once. That matches the f32 path only if a factor is a power of two or zero.
        if self.name == "fma" and not any(
            isinstance(x, int) and not x & _F32_MANTISSA for x in arguments[:2]
        ):
            return None
        size = 1 + sum([x.size for x in arguments if isinstance(x, Pairable)])
        return Pairable(_PAIRABLE[self.name], arguments, size) if size <= _MAX_DEFERRED else None

    def _on_floats(self, arguments: Sequence[Element]) -> Element:
        name, dtype = self.name, self.dtype
        if name == "copysign" and is_narrow(dtype):  # Going through f32 would lose the sign of a NaN.
            size, sign = (pack(self.emit, [x], dtype)[0] for x in arguments)
            return Field(self.emit("lop3.b32", size, sign, 1 << 8 * dtype.bytes - 1, _SELECT_BITS), 0)
        x, *others = (as_real(self.emit, argument, dtype) for argument in arguments)
        if name in COMPARISONS:
            return x.test("neu" if name == "ne" else name, others[0])
        result = self._on_reals(x, others).word
        return Rounded(result) if self._rounds else result

    def _on_reals(self, x: Real, others: Sequence[Real]) -> Real:
        name = self.name
        if name in _ROUNDINGS:
            return x.rounded(_ROUNDINGS[name])
        if name in _EXTREMES:  # f64 has no instruction that keeps a NaN.
            return x.apply(name, *others).unless(x.test("nan", *others), math.nan)
        if name == "div":
            return self._divide(x, *others)
        if name in ("floordiv", "mod"):
            return python_division(x, *others)[name == "mod"]
        if name == "pow" and (power := _small_power(x, others[0].constant)):
            return power
        is_quick = x.bits == 32 and not self.exact
        if name == "pow" and is_quick and (y := others[0].constant) and y % 1 and abs(y) < _MAX_QUICK_POWER:
            return transcendental.quick_power(x, y)
        if name in _IN_PLACE:
            return _IN_PLACE[name](x, *others)
        if name in _QUICK and is_quick:
            if name in _FLUSHING and (self.precision is Precision.NORMAL or self.dtype.name == "f16"):
                return _FLUSHING[name](x)
            rough = name in _ROUGH and self.precision is Precision.ROUNDED
            return (_ROUGH if rough else _QUICK)[name](x, *others)
        return _IN_F64[name](x.resized(64), *(y.resized(64) for y in others)).resized(x.bits)

    def _divide(self, x: Real, y: Real) -> Real:
        if is_safe(y.constant) and abs(math.frexp(y.constant or 0)[0]) == 0.5:
            return x.apply("mul", reciprocal(y))
        if x.bits == 64 or not self.on_tiles or self.exact:
            return x / y
        if self.precision <= Precision.APPROXIMATE:
            return approximate_quotient(x, y, self.shared_divisor)
        return quotient(x, y)


def _small_power(x: Real, exponent: float | None) -> Real | None:
    if exponent is None or exponent not in range(1, _MAX_MULTIPLIED_POWER + 1):
        return None
    power = x
    for _ in range(1, int(exponent)):
        power = power * x
    return power


def _on_integers(name: str, a: Int, b: Int, kind: IntKind) -> Int:
    match name:
        case "add" | "sub":
            return a.add(b, kind, sign=1 if name == "add" else -1)
        case "neg" | "not":
            return a.like(0 if name == "neg" else kind.wrap(-1)).add(a, kind, sign=-1)
        case "abs":
            return magnitude(a).cast(kind)
        case "mul":
            return a.multiply(b, kind)
        case "mulhi":
            return a.multiply_high(b, kind)
        case "div" | "rem" | "floordiv" | "mod":
            return divide(a, b, kind, floor=name in ("floordiv", "mod"))[name in ("rem", "mod")]
        case "min" | "max":
            return a.extreme(name, b)
        case "popcount" | "clz" | "ctz":
            return _count_bits(name, a.cast(IntKind(kind.bits, False)), kind)
        case "shl":
            return a.shift_left(b, kind)
        case "shr":
            return a.shift_right(b, kind)
        case _:
            return a.bitwise(name, b, kind)


def _count_bits(name: str, bits: Int, kind: IntKind) -> Int:
    emit, unsigned = bits.emit, IntKind(kind.bits, False)
    if name == "ctz":  # Count the ones of a mask of the trailing zeros.
        bits = bits.add(1, unsigned, sign=-1).bitwise(
            "and", _on_integers("not", bits, bits, unsigned), unsigned
        )
    count = emit(f"{'clz' if name == 'clz' else 'popc'}.b{kind.width}", bits.word(kind.width))
    extension = kind.width - kind.bits if name == "clz" else 0
    return Int.within(emit, count, extension, extension + kind.bits).shifted(-extension)


def _on_bools(emit: Emitter, name: str, a: Word, b: Word = 0) -> Word:
    match name:
        case "not":
            return emit.negate(a)
        case "and" | "min":
            return emit.both(a, b)
        case "or" | "max":
            return emit.either(a, b)
        case "xor" | "ne":
            return emit("xor.pred", a, b)
        case "eq":
            return emit.negate(emit("xor.pred", a, b))
        case "lt" | "le":
            return (emit.both if name == "lt" else emit.either)(emit.negate(a), b)
        case _:
            return (emit.both if name == "gt" else emit.either)(a, emit.negate(b))
