"""A fused multiply-add with a single rounding, which NumPy lacks."""

from fractions import Fraction
from math import inf

import numpy as np

_BELOW_F32 = np.array(2**29 - 1, np.uint64)  # The digits of an f64 that a normal f32 lacks.
_F32_TIE = np.array(2**28, np.uint64)
_VELTKAMP = 2.0**27 + 1  # Splits an f64 into halves whose products are exact.
_SAFE_EXPONENT = 400  # Within 2^±400, no partial product of an f64 fma overflows or underflows.


def _sum_and_error(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def add_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """An f64 sum with round-to-odd, so that rounding it again gives the correctly rounded value."""
    total, error = _sum_and_error(a, b)
    nudge = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, error * inf), total) if np.count_nonzero(nudge) else total


def _fma_single(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = a.astype(np.float64) * b.astype(np.float64)  # Exact.
    total = product + c.astype(np.float64)
    # Rounding a second time goes wrong only where the first gave a tie.
    if np.count_nonzero(total.view(np.uint64) & _BELOW_F32 == _F32_TIE):
        total = add_to_odd(product, c.astype(np.float64))
    return total.astype(np.float32)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * _VELTKAMP
    high = scaled - (scaled - x)
    return high, x - high


def _fma_double(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Boldo and Melquiond's emulation by round-to-odd, with exact fractions for extreme exponents."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, error = _sum_and_error(c, product)
    finite = np.isfinite(a) & np.isfinite(b)
    exact = finite & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(
        exact, total + add_to_odd(error, product_error), np.where(finite & np.isinf(c), c, total)
    )
    extreme = (np.abs(np.frexp([a, b, c])[1]) > _SAFE_EXPONENT).any(axis=0)
    for lane in np.flatnonzero(exact & extreme):
        value = Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane])
        try:
            result[lane] = float(value)
        except OverflowError:
            result[lane] = inf if value > 0 else -inf
    return result


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c` on flat arrays of f32 or f64."""
    return _fma_single(a, b, c) if a.dtype == np.float32 else _fma_double(a, b, c)
