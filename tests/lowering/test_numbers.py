"""Every function and conversion on every dtype, against NumPy."""

import itertools
import math
import os
import re

import ml_dtypes
import numpy as np
import pytest

from warploom.dialects.tile.functions import COMPARISONS, FUNCTIONS
from warploom.hardware.dtypes import DTYPES
from warploom.interpreter import elements
from warploom.lowering.printer import print_module

from ..support.ptxas import assemble
from .running import DEVICES, dtype, lowered, module_text, reg, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = [name for name in DTYPES if name != "index"]
WARPS, COUNT = 8, 1024
LAYOUT = f"reg = [4:d0*1], lane = [32:d0*4], warp = [{WARPS}:d0*128]"

# How many units in the last place a function may be off. The rest are exact.
ULPS = dict.fromkeys(
    ["exp", "exp2", "exp2_ftz", "expm1", "log", "log2", "log1p", "rsqrt", "sin", "cos", "erf"], 3
)
ULPS |= {"tanh": 4, "tan": 4, "pow": 6, "erfc": 5, "lgamma": 8}
SPECIAL = "asin acos atan atan2 sinh cosh asinh acosh atanh cbrt log10 erfinv hypot"
ULPS |= dict.fromkeys(SPECIAL.split(), 3)
QUICK_ULPS = ULPS | {"div": 1}


def special_values(name):
    type = dtype(name)
    if name == "i1":
        return np.array([False, True])
    if not DTYPES[name].is_float:
        limits = np.iinfo(type)
        edges = [0, 1, 2, 3, 7, limits.bits, 100, limits.max, limits.max - 1, limits.max // 2 + 1]
        return np.array(edges + ([-1, -2, -7, limits.min, limits.min + 1] if limits.min else []), type)
    limits = ml_dtypes.finfo(type)
    sizes = [0, 0.5, 1, 2.5, 3, math.inf, *map(float, (limits.max, limits.tiny, limits.smallest_subnormal))]
    return np.array([*sizes, *(-float(x) for x in sizes), math.nan]).astype(type)


def operands(name):
    """Two arrays: each pair of special values, then random bits, then ordinary numbers."""
    rng, type = np.random.default_rng(0), dtype(name)
    pairs = np.array(list(itertools.product(special_values(name), repeat=2)), type).T
    if name == "i1":
        return np.tile(pairs, COUNT // 4)
    bits = rng.integers(0, 256, (2, 256 * type.itemsize), np.uint8).view(type)
    rest = (2, COUNT - pairs.shape[1] - 256)
    scale = 2.0 ** rng.integers(-4, 5, rest) if DTYPES[name].is_float else 30
    ordinary = elements.convert(rng.standard_normal(rest) * scale, type)
    return np.concatenate([pairs, bits, ordinary], axis=1)


def evaluate(name, inputs, lines, device, exact=False):
    """Run `lines`, each (result dtype, op without its type), on the tiles %x and %y."""
    formats = sorted({format for format, _ in lines})
    arguments = [f"%in: !tile.view<2x{COUNT}x{name}>", *(f"%{f}: !tile.view<?x{COUNT}x{f}>" for f in formats)]
    plan = [
        f"%dense_{value} = tile.assume %{value} unit 1 align 16 : {argument.split(': ')[1]}"
        for value, argument in zip(["in", *formats], arguments)
    ]
    tile = reg([COUNT], name, LAYOUT)
    body = [f"%{x} = tile.load %dense_in[%c{i}, %c0] axes [1] : {tile}" for i, x in enumerate("xy")]
    body.append(f"%less = tile.elementwise lt %x, %y : {reg([COUNT], 'i1', LAYOUT)}")
    for i, (format, op) in enumerate(lines):
        body += [
            f"{op.replace('%out', f'%out{i}')} : {reg([COUNT], format, LAYOUT)}",
            f"%row{i} = arith.constant {i} : index",
            f"tile.store %out{i}, %dense_{format}[%row{i}, %c0] axes [1]",
        ]
    text = module_text(", ".join(arguments), "\n".join(body), warps=WARPS, plan="\n".join(plan), exact=exact)
    outputs = {format: np.zeros((len(lines), COUNT), dtype(format)) for format in formats}
    run(module := lowered(text), [np.array(inputs, order="C"), *outputs.values()], device)
    return [outputs[format][i] for i, (format, _) in enumerate(lines)], print_module(module)


def wrong(got, want, ulps=0, floor=0.0):
    """Where two arrays differ by over `ulps` units in the last place and `floor`, or in a zero's sign."""
    if not elements.is_float(want.dtype):
        return got != want
    limits = ml_dtypes.finfo(want.dtype)
    got, want = got.astype(np.float64), want.astype(np.float64)
    unit = np.maximum(np.abs(want) * float(limits.eps), float(limits.smallest_subnormal))
    close = np.isfinite(want) & (got != want) & (np.abs(got - want) <= np.maximum(ulps * unit, floor))
    same = (got == want) & (np.signbit(got) == np.signbit(want))
    return ~(close | same | (np.isnan(got) & np.isnan(want)))


def check_functions(name, device, exact):
    format, (x, y) = DTYPES[name], operands(name)
    names = [function for function, row in FUNCTIONS.items() if format.kind in row.kinds]
    if (exact or name not in ("f32", "f64")) and not os.environ.get("WARPLOOM_THOROUGH"):
        names = [
            x for x in names if x not in (*SPECIAL.split(), "erfc", "lgamma")
        ]  # The routines are the same.
    lines = []
    for function in names:
        arguments = ["%less", "%x", "%y"] if function == "select" else ["%x", "%y", "%x"]
        op = f"%out = tile.elementwise {function} {', '.join(arguments[: FUNCTIONS[function].arity])}"
        lines.append(("i1" if function in COMPARISONS else name, op))
    results, ptx = evaluate(name, [x, y], lines, device, exact)
    failures = {}
    for function, got in zip(names, results):
        arguments = ([x < y, x, y] if function == "select" else [x, y, x])[: FUNCTIONS[function].arity]
        ulps, floor = (ULPS if exact or name == "f64" else QUICK_ULPS).get(function, 0), 0.0
        if ulps and format.is_float:
            want = elements.convert(
                elements.FUNCTIONS[function](*(a.astype(float) for a in arguments)), x.dtype
            )
        else:
            want = elements.function(function, x.dtype)(*arguments)
        if function == "exp2_ftz" and name != "f64" and not exact:
            floor = 2.0**-126
        if function == "exp" and name == "f32" and not exact:
            ulps += np.abs(x.astype(float))  # x log2(e) is rounded.
        if (
            function == "lgamma"
        ):  # It has zeros among the negative numbers, and the reference errs at 1 and 2.
            floor = 2.0**-47
        if function == "fma" and name == "f64":  # NumPy rounds the product.
            floor, want = np.abs(x * y) * 2.0**-52 + 5e-324, np.where(np.isinf(x * y), got, want)
            ulps = 1
        bad = wrong(got, want, min(ulps, 1) if format.bytes < 4 and np.isscalar(ulps) else ulps, floor)
        if function in ("min", "max", "minnum", "maxnum"):
            bad &= x != y  # Either zero may be the smaller.
        if bad.any():
            failures[function] = [(x[i], y[i], got[i], want[i]) for i in np.flatnonzero(bad)[:3]]
    assert not failures
    return ptx


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_functions(name, device):
    check_functions(name, device, exact=False)


@pytest.mark.parametrize("device", DEVICES)
def test_exact_functions_use_no_approximate_instruction(device):
    assert "approx" not in check_functions("f32", device, exact=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_conversions(name, device):
    x, y = operands(name)
    if name in ("f64", "i32"):  # Just above a tie of bf16 and of f16, where rounding twice goes wrong.
        x[-2:] = [1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11 + 2.0**-40] if name == "f64" else 2**30 + 2**22 + 1
    alike = [other for other in NAMES if DTYPES[other].bytes == x.itemsize and "i1" not in (name, other)]
    lines = [(other, "%out = tile.convert %x") for other in NAMES]
    results, ptx = evaluate(
        name, [x, y], lines + [(other, "%out = tile.bitcast %x") for other in alike], device
    )
    for other, got in zip(NAMES, results):
        bad = wrong(got, elements.convert(x, dtype(other)))
        assert not bad.any(), (other, x[bad][:3], got[bad][:3])
    for got in results[len(NAMES) :]:
        assert got.tobytes() == x.tobytes()
    assemble(ptx)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["i8", "ui16", "i32", "ui32", "i64", "ui64"])
def test_division_by_constants_uses_no_div(name, device):
    x, y = operands(name)
    limits = np.iinfo(x.dtype)
    divisors = [0, 1, 3, 7, 8, 100, limits.max, *([-1, -7, -8, limits.min] if limits.min else [])]
    cases = list(itertools.product(divisors, ("div", "rem", "floordiv", "mod")))
    lines = [
        (
            name,
            f"""%out_wide = arith.constant {(divisor + 2**63) % 2**64 - 2**63} : i64
            %out_divisor = tile.convert %out_wide : {name}
            %out = tile.elementwise {function} %x, %out_divisor""",
        )
        for divisor, function in cases
    ]
    results, ptx = evaluate(name, [x, y], lines, device)
    assert not re.search(r"\b(div|rem)\.", ptx)
    for (divisor, function), got in zip(cases, results):
        np.testing.assert_array_equal(
            got, elements.FUNCTIONS[function](x, x.dtype.type(divisor)), (divisor, function)
        )


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_neighbouring_16_bit_floats_share_instructions(name):
    x, y = operands(name)
    tile = reg([COUNT], name, LAYOUT)
    chain = f"""%product = tile.elementwise mul %x, %y : {tile}
        %sum = tile.elementwise add %product, %x : {tile}
        %out = tile.elementwise max %sum, %y"""
    (got,), ptx = evaluate(name, [x, y], [(name, chain)], "simulator")
    np.testing.assert_array_equal(got.astype(float), np.maximum(x * y + x, y).astype(float))
    assert ptx.count(f".{name}x2 ") == 3 * 2 and "cvt" not in ptx.replace("cvt.u", "")


@pytest.mark.parametrize("device", DEVICES)
def test_a_small_constant_power_stays_in_f32(device):
    (x, y), exponents = operands("f32"), np.array([0.75, -0.75, 1 / 3, 2.2, -3.99, 3.9, 0.01], np.float32)
    x[len(x) // 4 :] = abs(x[len(x) // 4 :])
    lines = [
        ("f32", f"%e{n} = arith.constant {float(e)!r} : f32\n%out = tile.elementwise pow %x, %e{n}")
        for n, e in enumerate(exponents)
    ]
    results, ptx = evaluate("f32", [x, y], lines, device)
    assert ".f64" not in ptx
    for exponent, got in zip(exponents, results):
        want = elements.FUNCTIONS["pow"](x.astype(float), np.float64(exponent)).astype(np.float32)
        assert not x[wrong(got, want, ULPS["pow"])].tolist(), exponent


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "factor"), [("f16", 2.0**15), ("bf16", 2.0**127), ("bf16", -0.25)])
def test_a_multiply_add_by_a_power_of_two_is_done_in_pairs(name, factor, device):
    x, y = operands(name)
    x[-256:] = np.arange(256, dtype=np.uint16).view(x.dtype)  # Subnormal numbers keep their value.
    line = f"""%number = arith.constant {factor:.17e} : {name}
        %factor = tile.splat %number : {reg([COUNT], name, LAYOUT)}
        %out = tile.elementwise fma %x, %factor, %y"""
    (got,), ptx = evaluate(name, [x, y], [(name, line)], device)
    with np.errstate(all="ignore"):
        want = elements.convert(x.astype(float) * factor + y.astype(float), x.dtype)
    assert not wrong(got, want).any() and f"fma.rn.{name}x2" in ptx
