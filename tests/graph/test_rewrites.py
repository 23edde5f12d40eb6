"""No default rewrite makes a finite result infinite, loses accuracy, or skips a rounding that shows.

Each program runs at the `ptx` level on inputs of many magnitudes. It is held to the same function in f64, as
closely as the unrewritten program is: the graph level, and what `exact` compiles.
"""

import itertools

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.dialects import tile
from warploom.interpreter.elements import convert

from ..support.graphs import run, tiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

F16, BF16, F32, F64, I8 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
PLACES = ["ptx", pytest.param("gpu", marks=pytest.mark.gpu)]
MAGNITUDES = {F16: [1e-3, 1, 300, 1e4], BF16: [1e-25, 1e-10, 1, 1e4, 2e19, 1e30], I8: [40]}
MAGNITUDES[F32] = [1e-37, *MAGNITUDES[BF16], 5e37]
SAMPLES = 10
MATRIX, WEIGHT, ROW, COLUMN = (16, 32), (32, 16), (16, 1), (1, 16)


def to(x, dtype):
    """A rounding, which the f64 reference leaves out."""
    return x if x.dtype == F64 else x.astype(dtype)


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def wide(a, b):
    return to(a, F32) @ to(b, F32)


def attention(q, k, v):
    return to(softmax(wide(q, k) * 0.17), v.dtype) @ v


def widened_attention(q, k, v):
    return to(wide(softmax(wide(to(q, F32) * 0.4, to(k, F32) * 0.4)), v), v.dtype)


def gated(x, w):
    y = x @ w
    return y / (1 + np.exp(-y)) * y


def qkv(dtype):
    return (MATRIX, dtype), ((32, 136), dtype), ((136, 16), dtype)


CASES = {
    "f32 beside f16": (lambda a, b: to(wide(a, b) / 1024, F16), (MATRIX, F32), (WEIGHT, F16)),
    "f32 beside bf16": (lambda a, b: to(np.sin(wide(a, b)), BF16), (MATRIX, F32), (WEIGHT, BF16)),
    "a constant factor": (lambda a, b: wide(to(a, F32) * 0.03, b), (MATRIX, BF16), (WEIGHT, BF16)),
    "a factor on the right": (lambda a, b: a @ (b * 1e20), (MATRIX, F32), (WEIGHT, F32)),
    "a rounded factor": (lambda a, s, b: to(a * s, F16) @ b, (MATRIX, F32), (ROW, F32), (WEIGHT, F16)),
    "two divisors": (lambda x, s: (x / s) @ (x / s).T, (MATRIX, F32), (ROW, F32)),
    "two scales": (
        lambda a, s, b, t: (to(a, F32) * s) @ (to(b, F32) * t),
        *((MATRIX, I8), (ROW, F32), (WEIGHT, I8), (COLUMN, F32)),
    ),
    "f16 attention": (attention, *qkv(F16)),
    "bf16 attention": (attention, *qkv(BF16)),
    "widened attention": (widened_attention, *qkv(BF16)),
    "a gate": (gated, (MATRIX, BF16), (WEIGHT, BF16)),
    "a shared divisor": (lambda x, s: x / s, (MATRIX, F32), (ROW, F32)),
    "a rounded quotient": (lambda x, s: to(x / s, BF16), (MATRIX, F32), (ROW, F32)),
    "a tiny divisor": (lambda x: to((y := abs(x) / 1000) / y.sum(-1, keepdims=True), BF16), (MATRIX, F32)),
    "a shifted divisor": (lambda x, y: to(x / (abs(y) + 1e-6), BF16), (MATRIX, F32), (MATRIX, F32)),
    "a softmax's logarithm": (lambda x: np.log(softmax(np.tanh(x) * 47)), (MATRIX, F32)),
}


def samples(inputs):
    rng = np.random.default_rng(0)
    choices = list(itertools.product(*(MAGNITUDES[dtype] for _, dtype in inputs)))
    alike = [sizes for sizes in choices if len(set(sizes)) == 1]
    for sizes in [*alike, *rng.permutation(choices)][:SAMPLES]:
        values = (rng.standard_normal(shape).clip(-3, 3) * size for (shape, _), size in zip(inputs, sizes))
        yield sizes, [convert(x, np.dtype(dtype)) for x, (_, dtype) in zip(values, inputs)]


def runner(source, place, **options):
    if place == "gpu":
        return lambda *arrays: run(source, list(arrays), place, **options)[0]
    program = wl.compile(source, **options)
    return lambda *arrays: program.interpret(*arrays, level=place)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_a_default_is_as_good_as_the_program_as_written(name, place):
    function, *inputs = CASES[name]
    source = wl.trace(function, *(wl.TensorSpec(*x) for x in inputs))
    default, unrewritten = runner(source, place), runner(source, "tile", exact=True)
    compared = 0
    for sizes, arrays in samples(inputs):
        truth, found = function(*(x.astype(F64) for x in arrays)), default(*arrays)
        limits, written = ml_dtypes.finfo(found.dtype), unrewritten(*arrays).astype(F64)
        finite = np.isfinite(written) & np.isfinite(truth)
        assert np.isfinite(found.astype(F64)[finite]).all(), sizes
        error, allowed = (np.linalg.norm((x.astype(F64) - truth)[finite]) for x in (found, written))
        noise = 2 * float(limits.eps) * np.linalg.norm(truth[finite]) + 32 * float(limits.smallest_subnormal)
        assert error <= 2 * allowed + noise, sizes
        compared += finite.sum()
    assert compared


def test_an_f32_operand_is_split_for_the_tensor_cores():
    source = wl.trace(
        lambda a, b: to(wide(a, b), BF16), wl.TensorSpec(MATRIX, F32), wl.TensorSpec(WEIGHT, BF16)
    )
    matmuls = [op for op in tiled(source).walk() if isinstance(op, tile.MatmulOp)]
    assert {tile.dtype_of(op.left.type).name for op in matmuls} == {"bf16"}
    a, b = np.ones(MATRIX, F32), np.ones(WEIGHT, BF16)
    a[0, 0], b[1, 1] = np.inf, np.inf
    np.testing.assert_array_equal(run(source, [a, b])[0].astype(F32), wide(a, b))


OBSERVED = {
    "an overflow": lambda y: np.where(abs(z := (y * 300).astype(F16)) == np.inf, 0, z),
    "a low half": lambda y: (y - y.astype(BF16).astype(F32)).astype(BF16),
    "a clipped overflow": lambda y: ((y * 300).astype(F16).astype(F32) / 1000).astype(F16),
    "a coarser format": lambda y: (y.astype(BF16).astype(F32) * 3).astype(F16),
    "a step": lambda y: np.floor(y.astype(BF16).astype(F32) / 7).astype(BF16),
}


@pytest.mark.parametrize("name", OBSERVED)
def test_a_rounding_that_shows_is_kept(name):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-20, 20, shape).astype(BF16) for shape in (MATRIX, WEIGHT))
    (found,) = run(wl.trace(lambda a, b: OBSERVED[name](wide(a, b)), a, b), [a, b])
    np.testing.assert_array_equal(found.astype(F32), OBSERVED[name](wide(a, b)).astype(F32))


@pytest.mark.parametrize("place", PLACES)
def test_a_whole_quotient_is_exact(place):
    divisors = np.array([*range(1, 120), *(41 * 2.0**x for x in (-140, -130, -70, 70, 110)), -7], F32)[
        :, None
    ]
    x = divisors * np.arange(-3, 125, dtype=F32)

    def quotients(x, row, each):
        return np.stack([np.floor(x / row), x / each, x / ((each - 1) + 1), np.floor(x / 41)])

    arrays = x, divisors, np.broadcast_to(divisors, x.shape).copy()
    found, wanted = runner(wl.trace(quotients, *arrays), place)(*arrays), quotients(*arrays)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("size", [30, 300, 1e4])
def test_attention_on_large_scores(size, place):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, n, 32)).clip(-3, 3).astype(F16) for n in (70, 200, 200))
    q, k = q * F16(size), k * F16(size)
    source, options, arguments = kernels.attention.trace(q, k, v)
    wanted = softmax(q.astype(F64) @ k.astype(F64).mT * 32**-0.5) @ v.astype(F64)
    np.testing.assert_allclose(runner(source, place, **options)(*arguments), wanted, atol=5e-3)


def upstream(ops, source, result):
    """A function that applies each op to a vector."""
    lines = "\n".join(f"%y{k} = {op.replace('T', source).replace('U', result)}" for k, op in enumerate(ops))
    names, types = ", ".join(f"%y{k}" for k in range(len(ops))), ", ".join([result] * len(ops))
    return f"func.func @main(%x: {source}) -> ({types}) {{\n{lines}\nreturn {names} : {types}\n}}"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("name", "dtype", "top"), [("f32", F32, 89.4), ("f64", F64, 710.4)])
def test_functions_reach_the_ends_of_their_range(name, dtype, top, place):
    functions = {"sinh": np.sinh, "cosh": np.cosh, "asinh": np.arcsinh, "acosh": np.arccosh, "cbrt": np.cbrt}
    limits = np.finfo(dtype)
    sizes = [0, limits.tiny, 1e-9, 0.3, 1, 1.5, 27, 79, 81, top, top + 1, 1e19, limits.max, np.inf]
    x = np.array([*sizes, *(-size for size in sizes), np.nan], dtype)
    vector = f"tensor<{len(x)}x{name}>"
    results = run(upstream([f"math.{f} %x : T" for f in functions], vector, vector), [x], place)
    for found, (function, reference) in zip(results, functions.items()):
        ulps = 100 if (function, name) == ("cosh", "f32") else 8  # As `exp`, by |x| more.
        wanted = reference(x.astype(F64)).astype(dtype)
        np.testing.assert_allclose(found, wanted, rtol=ulps * limits.eps, err_msg=function)


FP8_INPUTS = np.array([1, 448, 464, 465, -1e3, 57344, 61439, 61440, -1e6, np.inf, -np.inf, np.nan], F32)
FP8 = pytest.mark.parametrize(("name", "dtype"), [("f8E4M3FN", E4M3), ("f8E5M2", E5M2)])


@FP8
@pytest.mark.parametrize("place", ["graph", "tile", "ptx"])  # CuPy has no arrays of these dtypes.
def test_upstream_ops_overflow_in_8_bits(name, dtype, place):
    ops = ["arith.truncf %x : T to U", "arith.addf %y0, %y0 : U"]
    narrowed, doubled = run(upstream(ops, "tensor<12xf32>", f"tensor<12x{name}>"), [FP8_INPUTS], place)
    wanted = FP8_INPUTS.astype(dtype).astype(F32)
    np.testing.assert_array_equal(narrowed.astype(F32), wanted)
    np.testing.assert_array_equal(doubled.astype(F32), (2 * wanted).astype(dtype).astype(F32))


@FP8
@pytest.mark.parametrize("place", ["tile", "ptx"])
def test_an_upstream_op_in_a_kernel_overflows_too(name, dtype, place):
    source = f"""func.func @main(%x: !tile.view<12xf32>) -> !tile.view<12x{name}> {{
      %count = arith.constant 12 : index
      %one = arith.constant 1 : index
      %y = host.alloc () : !tile.view<12x{name}>
      tile.grid "narrow" (%i) to (%count) step (%one) {{
        %loaded = tile.load %x[%i] axes [0] : !tile.reg<1xf32>
        %wide = tile.extract %loaded : f32
        %narrow = arith.truncf %wide : f32 to {name}
        %stored = tile.splat %narrow : !tile.reg<1x{name}>
        tile.store %stored, %y[%i] axes [0]
      }}
      func.return %y : !tile.view<12x{name}>
    }}"""
    (found,) = run(source, [FP8_INPUTS], place)
    np.testing.assert_array_equal(found.astype(F32), FP8_INPUTS.astype(dtype).astype(F32))
