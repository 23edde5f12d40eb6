"""Derivatives of elementwise functions, against central differences in float64."""

import math

import numpy as np
import pytest

import warploom as wl
from warploom.frontend.language.derivatives import with_derivative


@wl.kernel
def slopes(x, n, FUNCTION: wl.Const):
    out = wl.empty((2, 64))
    for _ in wl.grid(1):
        tile = x.load(0, 64) + 0
        value, slope = with_derivative(FUNCTION(tile, n), tile)
        out[0].store(0, value)
        out[1].store(0, wl.zeros(64) + slope)
    return out


def branching(x, n):
    y = x
    if n > 2:
        y = x * x
    elif n > 1:
        y = x * 0 + 1
    return y * x


def looping(x, n):
    y = np.sin(x)
    for _ in range(n):
        y = y * x + 1
    return y


FUNCTIONS = {
    "arithmetic": lambda x, n: (x - 2 * -x) / (n + x * x) + 3 / x + x % 0.7 + 7 % (x + 9),
    "powers": lambda x, n: x**2.5 + 1.5**x + np.sqrt(x) + x**x + x**-2,
    "exponentials": lambda x, n: np.exp(x) + np.exp2(x) + np.expm1(x),
    "logarithms": lambda x, n: np.log(x) + np.log2(x) + np.log1p(x),
    "trigonometry": lambda x, n: np.sin(x) * np.cos(x) + np.tan(x / 4) + np.tanh(x),
    "inverses": lambda x, n: np.arcsin(x / 9) * np.arccos(x / 9) + np.arctan(x) * np.arctan2(x, 1 + x * x),
    "hyperbolic": lambda x, n: (
        np.sinh(x) + np.cosh(x) * np.arcsinh(x) + np.arccosh(2 + x) + np.arctanh(x / 9)
    ),
    "sizes": lambda x, n: np.hypot(x, x * x) + np.cbrt(x) + np.log10(x) + np.copysign(x, -x),
    "corners": lambda x, n: abs(x - 1) + np.maximum(x, 1.5) * np.minimum(2 - x, x) + np.floor(x),
    "select": lambda x, n: np.where(x > 1, x * x, 3.0),
    "root of a clamp": lambda x, n: np.sqrt(np.maximum(x - 1, 0)),
    "constant": lambda x, n: n * 2.0,
    "branching": branching,
    "looping": looping,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_central_differences(name):
    function, x = FUNCTIONS[name], np.linspace(0.31, 2.43, 64, dtype=np.float32)
    for n in (1, 2, 3):
        value, slope = slopes(x, n, function)
        below, here, above = (function(x.astype(np.float64) + step, n) for step in (-1e-6, 0, 1e-6))
        np.testing.assert_allclose(value, here, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(slope, (above - below) / 2e-6, rtol=1e-4, atol=1e-5)


def test_functions_that_numpy_lacks():
    x = np.linspace(0.3, 2, 64, dtype=np.float32)
    _, slope = slopes(x, 0, lambda x, n: wl.erf(x) + wl.fma(x, x, wl.rsqrt(x)))
    np.testing.assert_allclose(
        slope, 2 / math.sqrt(math.pi) * np.exp(-x * x) + 2 * x - x**-1.5 / 2, atol=1e-5
    )


def test_a_function_that_mixes_elements_is_refused():
    with pytest.raises(wl.CompileError, match=r"cannot differentiate `tile\.reduce`"):
        slopes(np.ones(64, np.float32), 0, lambda x, n: x - x.max())
