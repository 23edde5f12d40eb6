"""Inverse trigonometric, hyperbolic and special functions, for f32 and f64.

The f32 forms build on the `quick_` routines of `transcendental`. `lgamma` has only an f64 form.
"""

import math

from . import transcendental, trigonometry
from .reals import Real
from .transcendental import LN2, LOG2_E

# Chebyshev fits, constant term first. Each is good to a fraction of a unit in the last place.
# (atan(t) / t - 1) / t^2, in t^2 <= 1.
_ATAN_F32 = (
    -0.333333317, 0.199997393, -0.142785687, 0.110337641, -0.0865688043, 0.0625016944, -0.035871539,
    0.0135077714, -0.00238699732,
)  # fmt: skip
_ATAN_F64 = (
    -0.3333333333333333, 0.19999999999999554, -0.14285714285648404, 0.11111111107234799, -0.09090908969557403,
    0.07692305354678655, -0.06666636435777692, 0.05882074956371294, -0.05261265735709454, 0.04752086773576656,
    -0.04308119655330471, 0.03872640214042632, -0.033750132001619734, 0.027567942297344678,
    -0.020238706986393514, 0.012756172907694298, -0.006575683344151699, 0.002622977891906089,
    -0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05,
)  # fmt: skip
# erfc(x) exp(x^2) (1 + 2x) - 1, in (x - 4) / (x + 4), from 0 up to where erfc underflows.
_ERFC_F32 = (
    0.232995134, -0.139621059, 0.0153775239, 0.0680932213, -0.100993962, 0.0938203119, -0.0666138787,
    0.0364350477, -0.015944368, 0.0069493901, 0.00085644578,
)  # fmt: skip
_ERFC_F64 = (
    0.2329951186255525, -0.13962111684056286, 0.015379652102621091, 0.0680970542547336, -0.10103906603637362,
    0.09373283499690535, -0.0663303658110103, 0.03716751556105671, -0.016197734065502876,
    0.005031969765051122, -0.0007577732963739462, -0.00019925553476007838, 0.0001506220523230599,
    -2.4403160497192634e-05, -1.1224293594679385e-05, 5.718067004785881e-06, 3.006053020270926e-07,
    -8.356886054802244e-07, 6.326381936013845e-08, 1.1597564919712835e-07, -7.796210935750394e-09,
    -1.3952812123042382e-08, -1.907388627007971e-09,
)  # fmt: skip
_ERFC_ZERO = {32: 10.1, 64: 27.3}
# erfinv(x) / x to f32's precision. With w = -log(1 - x^2), it is in w - 2.5 below 5, and then in sqrt(w) - 3.
_ERFINV_MIDDLE = (
    1.50140936, 0.246640279, -0.00417739288, -0.00125272639, 0.000218349386, -4.97241969e-06, -3.46398527e-06,
    4.68131348e-07, 2.33359672e-08, -8.93192597e-09,
)  # fmt: skip
_ERFINV_TAIL = (
    2.83297678, 1.00167537, 0.00944603703, -0.00764621005, 0.00568427003, -0.00354487772, 0.00147050738,
    -0.000168180912, -0.000239268829, 0.000185416268, -6.95109665e-05, 1.5228293e-05, -1.86280148e-06,
    9.86656425e-08,
)  # fmt: skip
# lgamma(2 + z) / z, in |z| <= 0.5.
_LGAMMA = (
    0.42278433509846713, 0.32246703342411326, -0.0673523010531981, 0.02058080842778038,
    -0.0073855510286719986, 0.002890510331034267, -0.0011927539118428156, 0.0005096695154115458,
    -0.00022315475400520507, 9.945767355819498e-05, -4.49263133791557e-05, 2.0505590755833454e-05,
    -9.438715099211532e-06, 4.38470440459836e-06, -2.0439048107029907e-06, 9.200527894968101e-07,
    -4.3252393445604814e-07, 2.78740805211359e-07, -1.3219945666117874e-07,
)  # fmt: skip
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)  # In 1 / x^2.
_STIRLING_FROM = 10

_LOG2_E_REST = {32: 1.925963033500011e-08, 64: 2.0355273740931033e-17}  # What rounding takes from log2(e).
_LOG10_2 = 0.301025390625  # Its products with exponents are exact.
_LOG10_2_REST = 4.605038981195214e-06
_HYPERBOLIC_TAIL = 80.0  # Here exp(x) is finite in f32, and exp(x / 2) - 1 is exp(x / 2) in f64.
_INVERSE_HYPERBOLIC_TAIL = 2.0**60  # Here 1 + x is x in f64, and the square of x is finite in f32.


def _expm1(x: Real) -> Real:
    return transcendental.quick_expm1(x) if x.bits == 32 else transcendental.expm1(x)


def _log1p(x: Real) -> Real:
    return transcendental.quick_log1p(x) if x.bits == 32 else transcendental.log1p(x)


def _exp2(x: Real) -> Real:
    return x.apply("ex2.approx") if x.bits == 32 else transcendental.exp2(x)


def _sqrt(x: Real) -> Real:
    return x.apply("sqrt.rn")


def _ordered(a: Real, b: Real) -> tuple[Real, Real]:
    """The smaller and the larger of two sizes. A NaN stays, as one of them."""
    swapped = a.test("gt", b)
    return a.unless(swapped, b), b.unless(swapped, a)


def _slope(small: Real, large: Real) -> Real:
    """`small / large`, which is 0 for two zeros and 1 for two infinities."""
    return (small / large).unless(small.test("eq", large), small.apply("min", 1.0).rounded("rpi"))


def atan2(y: Real, x: Real) -> Real:
    slope = _slope(*_ordered(abs(y), abs(x)))
    square = slope * slope
    angle = (slope * square).fma(square.polynomial(_ATAN_F32 if x.bits == 32 else _ATAN_F64), slope)
    angle = angle.unless(abs(y).test("gt", abs(x)), math.pi / 2 - angle)
    return angle.unless(x.like(1.0).with_sign_of(x).test("lt", 0.0), math.pi - angle).with_sign_of(y)


def atan(x: Real) -> Real:
    return atan2(x, x.like(1.0))


def asin(x: Real) -> Real:
    return atan2(x, _sqrt((1 - x) * (x + 1)))


def acos(x: Real) -> Real:
    return atan2(_sqrt((1 - x) * (x + 1)), x)


def hypot(x: Real, y: Real) -> Real:
    small, large = _ordered(abs(x), abs(y))
    slope = _slope(small, large)
    infinite = x.emit.either(small.test("eq", math.inf), large.test("eq", math.inf))
    return (large * _sqrt(slope.fma(slope, 1.0))).unless(infinite, math.inf)


def _hyperbolic(x: Real, odd: bool) -> Real:
    """|sinh x| or cosh x. Far out, exp(|x|) would overflow too early, so that of a half is squared."""
    far = abs(x).test("gt", _HYPERBOLIC_TAIL)
    grown = _expm1(abs(x).unless(far, abs(x) * 0.5))
    twice = grown + grown / (grown + 1) if odd else (grown + 1) + (grown + 1).apply("rcp.rn")
    return (twice * 0.5).unless(far, grown * 0.5 * grown)


def sinh(x: Real) -> Real:
    return _hyperbolic(x, odd=True).with_sign_of(x)


def cosh(x: Real) -> Real:
    return _hyperbolic(x, odd=False)


def _log_twice(size: Real, near: Real) -> Real:
    """log1p(near), or far out log(2 size), whose argument could overflow."""
    far = size.test("gt", _INVERSE_HYPERBOLIC_TAIL)
    return _log1p(near.unless(far, size)) + size.like(0.0).unless(far, LN2)


def asinh(x: Real) -> Real:
    return _log_twice(abs(x), abs(x) + x * x / (_sqrt(x.fma(x, 1.0)) + 1)).with_sign_of(x)


def acosh(x: Real) -> Real:
    return _log_twice(x, (x - 1) + _sqrt((x - 1) * (x + 1))).unless(x.test("lt", 1.0), math.nan)


def atanh(x: Real) -> Real:
    size = abs(x)
    return (_log1p(size * 2 / (1 - size)) * 0.5).with_sign_of(x).unless(size.test("gt", 1.0), math.nan)


def cbrt(x: Real) -> Real:
    """A third is not a float, so one step of Newton's follows the power."""
    size = abs(x)
    root = _exp2((size.apply("lg2.approx") if x.bits == 32 else transcendental.log2(size)) * (1 / 3))
    better = (size / (root * root) - root).fma(1 / 3, root)
    return better.unless(better.test("nan", better), root).with_sign_of(x)


def log10(x: Real) -> Real:
    k, m = transcendental.split_exponent(x)
    leading, rest = transcendental.log_near_one(m)
    small = leading.fma(math.log10(math.e), rest.fma(math.log10(math.e), k * _LOG10_2_REST))
    return transcendental.at_edges(k.fma(_LOG10_2, small), x)


def _gaussian(x: Real) -> Real:
    """exp(-x^2). The exponent is large, so its rounding errors are kept and corrected for."""
    square = x * x
    power = square * LOG2_E
    lost = square.fma(_LOG2_E_REST[x.bits], square.fma(LOG2_E, -power)).fma(LN2, x.fma(x, -square))
    result = _exp2(-power)
    return (-lost).fma(result, result)


def erfc(x: Real) -> Real:
    size = abs(x).unless(abs(x).test("gt", _ERFC_ZERO[x.bits]), _ERFC_ZERO[x.bits])
    place = (size / (size + 4)).fma(2.0, -1.0)
    scaled = place.polynomial(_ERFC_F32 if x.bits == 32 else _ERFC_F64)
    result = (scaled + 1) / size.fma(2.0, 1.0) * _gaussian(size)
    return result.unless(x.test("lt", 0.0), 2 - result).unless(x.test("eq", 0.0), 1.0)


def erfinv(x: Real) -> Real:
    size = abs(x)
    w = -transcendental.log((1 - size) * (size + 1))
    ratio = (
        (_sqrt(w) - 3)
        .polynomial(_ERFINV_TAIL)
        .unless(w.test("lt", 5.0), (w - 2.5).polynomial(_ERFINV_MIDDLE))
    )
    root = size * ratio
    if x.bits == 64:  # One step of Halley's.
        excess = ((1 - size) - erfc(root)).unless(size.test("lt", 0.5), transcendental.erf(root) - size)
        step = excess * (math.sqrt(math.pi) / 2) / _gaussian(root)
        root = root - step / root.fma(step, 1.0)
    return root.unless(size.test("eq", 1.0), math.inf).with_sign_of(x)


def lgamma(x: Real) -> Real:
    """Gamma's recurrence brings a small argument to near 2, and its reflection serves below -0.5."""
    emit, reflected = x.emit, x.test("lt", -0.5)
    y = x.unless(reflected, -x)
    n, is_large = y.rounded("rni"), y.test("ge", _STIRLING_FROM)
    z = y - n
    factors = y.like(1.0).unless(n.test("eq", 1.0), y).unless(n.test("eq", 0.0), abs(y.fma(y, y)))
    for k in range(2, _STIRLING_FROM):
        factors = factors.unless(n.test("gt", k), factors * (z + k))
    logarithm = transcendental.log(factors.unless(is_large, y))
    small = z.fma(z.polynomial(_LGAMMA), logarithm.unless(n.test("lt", 2.0), -logarithm))
    inverse = y.apply("rcp.rn")
    rest = inverse.fma((inverse * inverse).polynomial(_STIRLING), (math.log(math.tau) - 1) / 2)
    result = small.unless(is_large, (y - 0.5).fma(logarithm - 1, rest))
    mirrored = -transcendental.log(abs(trigonometry.sin(z * math.pi) * y) * (1 / math.pi)) - result
    is_infinite = emit.either(y.test("eq", math.inf), emit.both(reflected, z.test("eq", 0.0)))
    return result.unless(reflected, mirrored).unless(is_infinite, math.inf)
