"""Sine, cosine and tangent of any finite f32 or f64, and the exact remainder of a division.

Range reduction splits an angle into a number of quarter turns and a remainder of at most pi/4. For moderate
angles it subtracts a multiple of pi/2 in three parts (Cody and Waite). Larger angles take a slow path, which
multiplies by only those bits of 2/pi that matter at their exponent (Payne and Hanek).
"""

import math
from fractions import Fraction
from functools import cache

from ..emitter import Word
from ..statements import Register
from .reals import Real

_MODERATE = {32: 2.0**16, 64: 2.0**30}
_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
_COSINE_SERIES = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_SINE_TERMS_F32, _COSINE_TERMS_F32 = 5, 6
_TURN_WORDS = 20  # The 64-bit words of 1 / (2 pi) needed for f64's largest exponent, plus two.
_STRIDE = 2.0**20  # Each step of `remainder` takes 20 bits of the quotient, which f32 holds exactly.


@cache
def _pi() -> Fraction:
    """Machin's formula, to more bits than `_TURN_WORDS` need."""
    one = 1 << 64 * (_TURN_WORDS + 1)

    def arccot(x: int) -> int:
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(one.bit_length() // 4))

    return Fraction(16 * arccot(5) - 4 * arccot(239), one)


def _reduce_moderate(x: Real) -> tuple[Word, Real]:
    quarters, rest, step = (x * (2 / math.pi)).rounded("rni"), x, _pi() / 2
    for _ in range(3):
        part = x.like(float(step)).constant
        assert part is not None
        rest, step = quarters.fma(-part, rest), step - Fraction(part)
    return x.emit(f"cvt.rzi.s32.f{x.bits}", quarters.word), rest


def _reduce_huge(x: Real) -> tuple[Word, Real]:
    emit, wide = x.emit, x.resized(64)
    # |x| = m 2^e for a 53-bit m. Bits of 1 / (2 pi) above 2^-e only add whole turns.
    m = emit("or.b64", emit("and.b64", wide.word, 2**52 - 1), 2**52)
    exponent = emit("bfe.u32", emit("cvt.u32.u64", emit("shr.u64", wide.word, 52)), 0, 11)
    position = emit("add.s32", exponent, 64 - 1075)  # e, counted from a word of zeros before the point.
    turn = int((1 << 64 * (_TURN_WORDS - 1)) / (2 * _pi()))
    words = [turn >> 64 * i & 2**64 - 1 for i in reversed(range(_TURN_WORDS))]
    window: list[Word] = list(words[:3])
    for i in range(1, 3 if x.bits == 32 else _TURN_WORDS - 3):
        reached = emit("setp.ge.s32", position, 64 * i)
        window = [emit.select(reached, words[i + j], window[j], 64) for j in range(3)]
    left = emit("and.b32", position, 63)
    right = emit("sub.s32", 64, left)
    high, low = (
        emit("or.b64", emit("shl.b64", window[j], left), emit("shr.u64", window[j + 1], right))
        for j in (0, 1)
    )
    turns = emit("mad.lo.s64", m, high, emit("mul.hi.u64", m, low))  # A fraction of a turn, in 64 bits.
    turns = emit.select(x.test("lt", 0.0), emit("neg.s64", turns), turns, 64)
    quarters = emit("cvt.u32.u64", emit("shr.u64", emit("add.s64", turns, 2**61), 62))
    rest = wide.holding(emit("cvt.rn.f64.s64", emit("shl.b64", turns, 2))) * (math.pi / 2 * 2.0**-64)
    return quarters, rest.resized(x.bits) + (x - x)  # Infinity gives NaN.


def _reduce(x: Real) -> tuple[Register, Real]:
    emit = x.emit

    def registers(quarters: Word, rest: Real) -> list[Register]:
        return [emit.register(quarters, 32), emit.register(rest.word, x.bits)]

    def is_huge(angle: Real) -> Word:
        return abs(angle).test("gt", _MODERATE[x.bits])

    # This loop runs at most once. ptxas would if-convert a branch, and every angle would take the slow path.
    quarters, moderate = _reduce_moderate(x)
    quarters, rest = emit.loop_while(
        lambda quarters, rest: (is_huge(x.holding(rest)), [quarters, rest]),
        lambda _, angle: registers(*_reduce_huge(x.holding(angle))),
        registers(quarters, moderate.unless(is_huge(x), x)),
    )
    return quarters, x.holding(rest).unless(x.test("eq", 0.0), x)  # The sign of a zero stays.


def _sine(quarters: Word, rest: Real) -> Real:
    emit, square, single = rest.emit, rest * rest, rest.bits == 32
    sine = rest * square.polynomial(_SINE_SERIES[:_SINE_TERMS_F32] if single else _SINE_SERIES)
    cosine = square.polynomial(_COSINE_SERIES[:_COSINE_TERMS_F32] if single else _COSINE_SERIES)
    odd, opposite = (emit("setp.ne.s32", emit("and.b32", quarters, bit), 0) for bit in (1, 2))
    size = sine.unless(odd, cosine)
    return size.unless(opposite, -size)


def sin(x: Real) -> Real:
    return _sine(*_reduce(x))


def cos(x: Real) -> Real:
    quarters, rest = _reduce(x)
    return _sine(x.emit("add.s32", quarters, 1), rest)


def tan(x: Real) -> Real:
    quarters, rest = _reduce(x)
    return _sine(quarters, rest) / _sine(x.emit("add.s32", quarters, 1), rest)


def remainder(x: Real, y: Real) -> Real:
    """C's `fmod`: long division, in which each step is exact."""
    emit, divisor = x.emit, abs(y)
    defined = emit.both(abs(x).test("lt", math.inf), divisor.test("gt", 0.0))

    def step(left: Register) -> list[Register]:
        def too_small(scaled: Register) -> tuple[Word, list[Register]]:
            return (x.holding(scaled) * _STRIDE).test("le", x.holding(left)), [scaled]

        (scaled,) = emit.loop_while(too_small, lambda d: [held(x.holding(d) * _STRIDE)], [held(divisor)])
        part = x.holding(scaled)
        rest = (x.holding(left) / part).rounded("rzi").fma(-part, x.holding(left))
        return [held(rest.unless(rest.test("lt", 0.0), rest + part))]  # The quotient was rounded up.

    def held(value: Real) -> Register:
        return emit.register(value.word, x.bits)

    start = held(x.like(math.nan).unless(defined, abs(x)))
    (rest,) = emit.loop_while(lambda left: (x.holding(left).test("ge", divisor), [left]), step, [start])
    return x.holding(rest).with_sign_of(x)
