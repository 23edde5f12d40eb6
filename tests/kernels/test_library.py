"""The kernel library against NumPy in f64, at every level and on the GPU."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warploom as wl
from warploom import kernels

from ..support.kernels import interpret_everywhere, run_on_gpu
from ..support.ptxas import assemble
from ..support.strided import stored

bf16 = ml_dtypes.bfloat16
ROUNDING = {
    np.dtype(bf16): 2**-8,
    np.dtype(np.float16): 2**-10,
    np.dtype(np.float32): 2e-6,
    np.dtype(float): 1e-14,
}


def on_cpu(function, *arguments, **keywords):
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    return interpret_everywhere(function.compile(*arguments, **keywords), arrays)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def call(request):
    return run_on_gpu if request.param == "gpu" else on_cpu


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_close(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    rounding = ROUNDING[np.dtype(dtype)]
    floor = min(rounding, 2e-6) * np.abs(expected).max(initial=0) + (dtype == np.float16) * 2**-24
    assert_allclose(actual.astype(float), expected, rtol=rounding, atol=floor)


def reference_softmax(x):
    e = np.exp(x.astype(float) - x.astype(float).max(axis=-1, keepdims=True, initial=-np.inf))
    return e / e.sum(axis=-1, keepdims=True)


ROWS = [
    ((9, 1000), bf16),
    ((2, 3, 37), np.float32),
    ((70,), np.float64),
    ((2, 20000), np.float16),  # A cluster.
]


@pytest.mark.parametrize(("shape", "dtype"), [*ROWS, ((0, 8), np.float32), ((3, 0), np.float32)])
def test_softmax(call, shape, dtype):
    x = normal(shape, dtype)
    assert_close(call(kernels.softmax, x), reference_softmax(x), dtype)


@pytest.mark.parametrize(("shape", "dtype"), ROWS[::3])
def test_rms_norm(call, shape, dtype):
    x, weight = normal(shape, dtype), normal(shape[-1], dtype, 1)
    wide = x.astype(float)
    expected = wide / np.sqrt((wide**2).mean(axis=-1, keepdims=True) + 0.25) * weight.astype(float)
    assert_close(call(kernels.rms_norm, x, weight, eps=0.25), expected, dtype)


@pytest.mark.parametrize(("shape", "dtype"), ROWS[:3])
def test_layer_norm(call, shape, dtype):
    x, weight, bias = (
        normal(shape, dtype) + dtype(3),
        normal(shape[-1], dtype, 1),
        normal(shape[-1], dtype, 2),
    )
    wide = x.astype(float)
    standard = (wide - wide.mean(axis=-1, keepdims=True)) / np.sqrt(wide.var(axis=-1, keepdims=True) + 1e-5)
    assert_close(call(kernels.layer_norm, x, weight, bias), standard * weight + bias, dtype)


def test_cross_entropy(call):
    logits, labels = normal((2, 3, 300), bf16), np.array([[0, 299, -100], [7, 8, 9]])
    chosen = np.take_along_axis(reference_softmax(logits), np.maximum(labels, 0)[..., None], -1)[..., 0]
    assert_close(call(kernels.cross_entropy, logits, labels), -np.log(chosen) * (labels >= 0), np.float32)


def test_leading_logits_of_minus_infinity(call):
    logits = np.full((1, 100000), -np.inf, np.float32)
    logits[0, 50000] = 10
    assert call(kernels.cross_entropy, logits, np.array([50000])) == 0


def test_rows_beyond_a_cluster_loop(call, monkeypatch):
    monkeypatch.setattr(kernels.rows, "BLOCK_TILE", 32)
    monkeypatch.setattr(kernels.rows, "LOOP_SHARE", 1)
    x = normal((2, 600), np.float32)
    x[0, :300] = -np.inf
    assert_close(call(kernels.softmax, x, cluster=2), reference_softmax(x), np.float32)


@pytest.mark.parametrize("function", [kernels.softmax, kernels.rms_norm, kernels.layer_norm])
def test_a_wide_row_is_read_once_by_a_cluster(function):
    program = function.compile(np.zeros((1, 131072), bf16))
    text = program.ir("async")
    assert text.count("tile.load") == text.count("host.launch") == text.count("cluster 8")
    assemble(program.launches(np.zeros((1, 131072), bf16))[0].ptx)


@pytest.mark.parametrize("shape", [(5000,), ()])
def test_saxpy(call, shape):
    x, y = normal(shape, np.float32), normal(shape, np.float32, 1)
    assert_close(call(kernels.saxpy, 2.5, x, y), np.asarray(2.5 * x.astype(float) + y), np.float32)


def test_add_takes_any_strides_and_broadcasts(call):
    x = np.arange(70 * 90, dtype=np.int32).reshape(70, 90)
    for a, b in [(stored(x, "reversed"), stored(x, "column_major")), (x.reshape(2, 35, 90)[:, :, :1], x[0])]:
        assert_array_equal(call(kernels.add, a, b), a + b)


def test_transpose(call):
    x = normal((2, 72, 130), np.float16)
    result = call(kernels.transpose, x)
    assert result.flags.c_contiguous
    assert_array_equal(result, x.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("left", "right", "dtype", "out_dtype"),
    [
        ((130, 72), (72, 136), bf16, np.float32),
        ((2, 1, 20, 30), (3, 30, 9), np.float16, None),
        ((33, 20), (20, 65), np.float32, None),
        ((8, 40), (40, 8), np.int8, None),
        ((64, 0), (0, 64), bf16, None),
        ((0, 64), (64, 64), bf16, None),
    ],
)
def test_matmul(call, left, right, dtype, out_dtype):
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(dtype) for shape in (left, right))
    result = call(kernels.matmul, a, b, out_dtype=out_dtype)
    assert result.dtype == (out_dtype or (np.int32 if dtype == np.int8 else dtype))
    assert_array_equal(result.astype(float), a.astype(float) @ b.astype(float))


def test_a_program_takes_other_strides_and_sizes():
    a = np.ones((64, 64), bf16)
    program = kernels.matmul.compile(a, a, arch="sm_90a")
    assert "wgmma" in program.ptx and "cp.async.bulk.tensor" in program.ptx
    assert_array_equal(program.interpret(a[:9, 1:].T, a[:9, ::2], level="async"), np.full((63, 32), 9))


def test_a_result_is_of_the_callers_kind():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-2, 2, 24, dtype=torch.bfloat16).reshape(3, 8)
    torch.testing.assert_close(kernels.softmax(x), torch.softmax(x, -1))
    torch.testing.assert_close(kernels.matmul(x, x.T, out_dtype=torch.float32), x.float() @ x.float().T)


ONES = np.ones((4, 6), np.float32)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: kernels.softmax([1.0]), "softmax: `x` must be a NumPy"),
        (lambda: kernels.softmax(ONES.astype(int)), "convert it to a float"),
        (lambda: kernels.softmax.compile(ONES)(np.ones((4, 9), np.float32)), "rows of up to 8"),
        (lambda: kernels.rms_norm(ONES, ONES[0, :5]), r"`weight` has the shape \(5,\)"),
        (lambda: kernels.rms_norm(ONES, ONES[0], eps="small"), "`eps` must be a number"),
        (lambda: kernels.cross_entropy(ONES, ONES[:, 0]), "an integer for each row"),
        (lambda: kernels.add(ONES, ONES.T), "do not broadcast"),
        (lambda: kernels.transpose(ONES[0]), "at least 2 axes"),
        (lambda: kernels.matmul(ONES, ONES), r"cannot multiply the shapes \(4, 6\) and \(4, 6\)"),
        (lambda: kernels.matmul(ONES, ONES.T.astype(bf16)), "same numeric dtype"),
        (lambda: kernels.matmul(ONES, ONES.T, out_dtype=complex), "not a dtype"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(wl.ArgumentError, match=message):
        attempt()
