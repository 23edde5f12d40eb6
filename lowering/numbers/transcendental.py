"""Exponentials, logarithms, `tanh`, `erf` and powers, emitted inline without a math library.

The f64 routines reduce their argument and sum a Taylor series; each is good to a few units in the last
place. The `quick_` routines are for f32 and build on the hardware's `ex2.approx`. Where that is forbidden
or no such routine exists, f32 is computed in f64 and rounded. The `rough_` routines are good to about
2^-16, for results that are rounded to 16 bits.
"""

import math
from collections.abc import Sequence

from ..emitter import Word
from .reals import Real

LN2 = math.log(2)
LN2_REST = 2.3190468138462996e-17  # ln 2 - LN2
LOG2_E = 1 / LN2

_EXP_LIMIT = 750.0  # Beyond this, exp is 0 or infinite in f64.
_EXPM1_SERIES = [1 / math.factorial(n) for n in range(2, 15)]  # (exp(r) - 1 - r) / r^2, for |r| <= ln 2 / 2.
_ATANH_SERIES = [2 / n for n in range(3, 25, 2)]  # (2 atanh(s) - 2s) / s^3, in s^2 <= 0.03.
_ATANH_TERMS_F32 = 4
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]

# Weighted minimax fits, constant term first.
# erfc(x) exp(x^2) in x - 3.5, for 1 <= x <= 6: erf is off by at most 2e-17.
_ERFC_SCALED = (
    0.1552936556072001, -0.04132357783588406, 0.010661133312492639, -0.0026730738362081663,
    0.0006526868239598237, -0.00015547190937241698, 3.6173132342655166e-05, -8.244228957938459e-06,
    1.8459472916653106e-06, -3.803033543503616e-07, 1.0133676964233854e-07, -2.113334798488882e-08,
    -9.17811469392403e-09, -1.0249154565748229e-08, -2.0066695336804126e-09, 1.3469811080736506e-09,
    1.3913279878637539e-09, 5.748140361127855e-10, 1.3735317513572542e-10, 1.8427525694857684e-11,
    1.129161226964584e-12,
)  # fmt: skip
# Fits of erf(x) / x in x^2 for x < 0.75, and of log2(erfc(x)) above that. The second keeps decreasing for
# large x. The error of both is 7e-8.
_QUICK_ERF_BORDER = 0.75
_QUICK_ERF = (1.12837911, -0.376119286, 0.112737328, -0.0263601746, 0.00415875996)
_QUICK_ERFC = (-0.00139680679, -1.62108183, -0.931452572, -0.136765063, 0.0243376922, -0.00205842615)
# A fit of (log(1 + f) - f) / f^2 for 1 + f between 1/sqrt(2) and sqrt(2), with an error of 1.4e-8.
_QUICK_LOG = (
    -0.49999997, 0.333333313, -0.250007808, 0.200012341, -0.166266456, 0.142048553, -0.13127555, 0.127226725,
    -0.0767364129,
)  # fmt: skip
# A fit of tanh(x) / x in x^2 for x < 0.55, with an error of 4e-8.
_QUICK_TANH_BORDER = 0.55
_QUICK_TANH = (1.0, -0.333329558, 0.133209318, -0.0526835956, 0.0164578483)
# A fit of (log1p(m) - m) / m^2 for -0.25 <= m <= 0.5, with an error of 3e-8.
_QUICK_LOG1P = (
    -0.500000606, 0.333335486, -0.249934423, 0.199770773, -0.16822812, 0.149839159, -0.120673644, 0.0541324363
)  # fmt: skip
# Below this, a three-term series has an error of 2^-17. Above it, the hardware's functions are no worse.
_ROUGH_BORDER = 2.0**-5
_LN2_F32 = 0.693145751953125  # Its products with whole numbers below 2^8 are exact.
_EXPM1_TERMS_F32 = 6


def quick_exp2(x: Real) -> Real:
    """2^x, with a subnormal result flushed to 0."""
    return x.apply("ex2.approx.ftz")


def quick_expm1(x: Real) -> Real:
    bounded = x.apply("max.NaN", -20.0).apply("min.NaN", 89.0)  # Beyond these the result is -1 or infinite.
    k = (bounded * LOG2_E).rounded("rni")
    r = k.fma(_LN2_F32 - LN2, k.fma(-_LN2_F32, bounded))
    small = (r * r).fma(r.polynomial(_EXPM1_SERIES[:_EXPM1_TERMS_F32]), r)
    half_scale = x.holding(x.emit("shl.b32", (k + (2.0**23 + 126)).word, 23))
    return (small.fma(half_scale, half_scale - 0.5) * 2).unless(abs(x).test("lt", 2.0**-25), x)


def quick_log1p(x: Real) -> Real:
    """With 1 + x = 2^k (1 + m). The scaling is exact, so the rounding of 1 + x only chooses k."""
    emit = x.emit
    shifted_k = emit("and.b32", emit("sub.s32", (x + 1).word, x.like(0.75).word), 0xFF800000)
    four_over_power = x.holding(emit("sub.s32", x.like(4.0).word, shifted_k))
    m = x.holding(emit("sub.s32", x.word, shifted_k)) + four_over_power.fma(0.25, -1.0)
    k_ln2 = x.holding(emit("cvt.rn.f32.s32", shifted_k))
    result = k_ln2.fma(LN2 * 2.0**-23, (m * m).fma(m.polynomial(_QUICK_LOG1P), m))
    # The hardware's logarithm is right for -1 and below.
    result = result.unless(x.test("le", -1.0), (x + 1).apply("lg2.approx.ftz"))
    return x.unless(x.test("lt", math.inf), result).unless(x.test("eq", 0.0), x)


def _rough(x: Real, series: Sequence[float], elsewhere: Real) -> Real:
    return elsewhere.unless(abs(x).test("lt", _ROUGH_BORDER), x * x.polynomial(series))


def rough_expm1(x: Real) -> Real:
    return _rough(x, (1, 1 / 2, 1 / 6), quick_exp2(x * LOG2_E) - 1)


def rough_log1p(x: Real) -> Real:
    return _rough(x, (1, -1 / 2, 1 / 3), (x + 1).apply("lg2.approx.ftz") * LN2)


def _quick_split(x: Real) -> tuple[Real, Real, Word]:
    """Return k * 2^23 and log m, where x = 2^k m with m near 1; and whether x is normal and positive."""
    emit, least, infinity = x.emit, x.like(2.0**-126).word, x.like(math.inf).word
    assert isinstance(least, int) and isinstance(infinity, int)
    exponent = emit("and.b32", emit("sub.s32", x.word, x.like(math.sqrt(0.5)).word), -least)
    f = x.holding(emit("sub.s32", x.word, exponent)) - 1
    k, log = x.holding(emit("cvt.rn.f32.s32", exponent)), (f * f.polynomial(_QUICK_LOG)).fma(f, f)
    return k, log, emit("setp.lt.u32", emit("sub.s32", x.word, least), infinity - least)


def quick_log(x: Real) -> Real:
    """The hardware's logarithm is too coarse near 1, so it serves only where x is not normal and positive."""
    k, log, is_usual = _quick_split(x)
    unusual = (x * 2.0**24).apply("lg2.approx.ftz").fma(LN2, -24 * LN2)
    return unusual.unless(is_usual, k.fma(LN2 * 2.0**-23, log))


def quick_power(x: Real, y: float) -> Real:
    """For a small exponent that is not whole. The rounding error of y log2 x is applied afterwards."""
    is_tiny = x.test("lt", 2.0**-126)
    k, log, is_usual = _quick_split(x.unless(is_tiny, x * 2.0**24))
    k, fraction = k.fma(2.0**-23, x.like(0.0).unless(is_tiny, -24.0)), log * (y * LOG2_E)
    high = k.fma(y, fraction)
    usual = high.apply("ex2.approx") * (k.fma(y, -high) + fraction).fma(LN2, 1.0)
    edge = (x.unless(x.test("eq", -math.inf), math.inf).apply("lg2.approx") * y).apply("ex2.approx.ftz")
    return edge.unless(is_usual, usual)


def rough_log(x: Real) -> Real:
    return _rough(x - 1, (1, -1 / 2, 1 / 3), x.apply("lg2.approx") * LN2)


def rough_tanh(x: Real) -> Real:
    return _large_tanh(x).unless(abs(x).test("lt", _ROUGH_BORDER), x * (x * x).fma(-1 / 3, 1.0))


def _large_tanh(x: Real) -> Real:
    return (quick_exp2(x * (2 * LOG2_E)) + 1).apply("rcp.approx.ftz").fma(-2.0, 1.0)


def quick_tanh(x: Real) -> Real:
    small = x * (x * x).polynomial(_QUICK_TANH)
    return _large_tanh(x).unless(abs(x).test("lt", _QUICK_TANH_BORDER), small)


def quick_erf(x: Real) -> Real:
    large = (1 - quick_exp2(abs(x).polynomial(_QUICK_ERFC))).with_sign_of(x)
    return large.unless(abs(x).test("lt", _QUICK_ERF_BORDER), x * (x * x).polynomial(_QUICK_ERF))


def _clamped(x: Real, low: float, high: float) -> Real:
    """Unlike `min` and `max`, this keeps a NaN."""
    return x.unless(x.test("lt", low), low).unless(x.test("gt", high), high)


def _power_of_two(k: Real) -> Real:
    """2^k for a whole k within f64's normal exponents. Adding 2^52 leaves k + 1023 in the low bits."""
    return k.holding(k.emit("shl.b64", (k + (2.0**52 + 1023)).word, 52))


def _small_expm1(r: Real) -> Real:
    return (r * r).fma(r.polynomial(_EXPM1_SERIES), r)


def _scaled_exp(k: Real, r: Real) -> Real:
    """2^k exp(r). Scaling in two steps reaches subnormals and infinity."""
    half = (k * 0.5).rounded("rmi")
    return (_small_expm1(r) + 1) * _power_of_two(half) * _power_of_two(k - half)


def _split_ln2(x: Real) -> tuple[Real, Real]:
    """k and r such that x = k ln 2 + r."""
    k = (x * LOG2_E).rounded("rni")
    return k, k.fma(-LN2_REST, k.fma(-LN2, x))


def exp(x: Real) -> Real:
    return _scaled_exp(*_split_ln2(_clamped(x, -_EXP_LIMIT, _EXP_LIMIT)))


def exp2(x: Real) -> Real:
    x = _clamped(x, -_EXP_LIMIT * LOG2_E, _EXP_LIMIT * LOG2_E)
    k = x.rounded("rni")
    return _scaled_exp(k, (x - k) * LN2)


def expm1(x: Real) -> Real:
    k, r = _split_ln2(_clamped(x, -40.0, 710.0))  # Beyond these the result is -1 or infinite.
    half_scale = _power_of_two(k - 1)  # 2^k itself would overflow a little too early.
    return (_small_expm1(r).fma(half_scale, half_scale - 0.5) * 2).unless(abs(x).test("lt", 2.0**-54), x)


def tanh(x: Real) -> Real:
    grown = expm1(_clamped(abs(x), 0.0, 20.0) * 2)  # tanh(20) rounds to 1.
    return (grown / (grown + 2)).with_sign_of(x)


def erf(x: Real) -> Real:
    size = _clamped(abs(x), 0.0, 6.0)  # erf(6) rounds to 1.
    large = exp(-(size * size)).fma(-(size - 3.5).polynomial(_ERFC_SCALED), 1.0).with_sign_of(x)
    return large.unless(size.test("lt", 1.0), x * (x * x).polynomial(_ERF_SERIES))


def split_exponent(x: Real) -> tuple[Real, Real]:
    """k and m such that x = 2^k m, with m between 1/sqrt(2) and sqrt(2), for a positive, finite x."""
    emit, bits = x.emit, x.bits
    fraction_bits, least_exponent = (23, -126) if bits == 32 else (52, -1022)
    subnormal = x.test("lt", 2.0**least_exponent)
    word = x.unless(subnormal, x * 2.0**fraction_bits).word
    k = emit(f"shr.s{bits}", emit(f"sub.s{bits}", word, x.like(math.sqrt(0.5)).word), fraction_bits)
    m = emit(f"sub.s{bits}", word, emit(f"shl.b{bits}", k, fraction_bits))
    exponent = x.holding(emit(f"cvt.rn.f{bits}.s{bits}", k))
    return exponent.unless(subnormal, exponent - fraction_bits), x.holding(m)


def log_near_one(m: Real) -> tuple[Real, Real]:
    """log m = 2 atanh(s) with s = (m - 1) / (m + 1), as a leading part and a small correction."""
    f = m - 1
    reciprocal = (m + 1).apply("rcp.approx.ftz" if m.bits == 32 else "rcp.rn")
    s = f * reciprocal
    s_error = (-s).fma(f, s.fma(-2.0, f)) * reciprocal  # This also corrects the reciprocal's error.
    series = (s * s).polynomial(_ATANH_SERIES[:_ATANH_TERMS_F32] if m.bits == 32 else _ATANH_SERIES)
    return s * 2, (s * s * s).fma(series, s_error * 2)


def at_edges(result: Real, x: Real) -> Real:
    """Fix the special cases of a logarithm, where x is not positive and finite."""
    result = x.unless(x.test("lt", math.inf), result)
    return result.unless(x.test("lt", 0.0), math.nan).unless(x.test("eq", 0.0), -math.inf)


def log(x: Real) -> Real:
    k, m = split_exponent(x)
    leading, rest = log_near_one(m)
    return at_edges(k.fma(LN2, leading + rest), x)


def log2(x: Real) -> Real:
    k, m = split_exponent(x)
    leading, rest = log_near_one(m)
    return at_edges((leading + rest).fma(LOG2_E, k), x)


def log1p(x: Real) -> Real:
    whole = x + 1
    lost = (x - (whole - 1)) / whole  # The rounding error of the addition, to first order.
    finite = x.emit.both(whole.test("gt", 0.0), whole.test("lt", math.inf))
    return (log(whole) + x.like(0.0).unless(finite, lost)).unless(whole.test("eq", 1.0), x)


def _sum_exactly(a: Real, b: Real) -> tuple[Real, Real]:
    """a + b and its rounding error, if a is zero or the larger."""
    total = a + b
    return total, (a - total) + b


def power(x: Real, y: Real) -> Real:
    """C's `pow` in f64. An error in log x is multiplied by y, so the logarithm is kept in two parts."""
    emit, size = x.emit, abs(x)
    k, m = split_exponent(size)
    leading, rest = log_near_one(m)
    scaled = k * LN2
    high, low = _sum_exactly(scaled, leading)
    high, low = _sum_exactly(high, low + (k.fma(LN2_REST, k.fma(LN2, -scaled)) + rest))
    high = at_edges(high, size)
    product = y * high
    correction = y.like(0.0).unless(abs(product).test("lt", _EXP_LIMIT), y.fma(low, y.fma(high, -product)))
    k, r = _split_ln2(_clamped(product, -_EXP_LIMIT, _EXP_LIMIT))
    result = _scaled_exp(k, r + correction)

    whole = y.rounded("rzi").test("eq", y)
    odd = emit.both(whole, (y * 0.5).rounded("rzi").test("neu", y * 0.5))
    result = result.unless(emit.both(size.test("eq", 1.0), whole), 1.0)
    result = result.unless(odd, result.with_sign_of(x))
    no_root = emit.both(x.test("lt", 0.0), x.test("gt", -math.inf), emit.negate(whole))
    return result.unless(no_root, math.nan).unless(emit.either(y.test("eq", 0.0), x.test("eq", 1.0)), 1.0)
