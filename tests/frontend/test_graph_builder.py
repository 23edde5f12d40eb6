"""A traced function gives what the same function gives on NumPy arrays: values, shapes and types."""

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom.dialects.reader import read
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((6, 8), np.float32)
H = RANDOM.standard_normal((6, 8)).astype(np.float16)
N = RANDOM.integers(-5, 6, (6, 8), np.int32)
WEIGHTS = RANDOM.standard_normal((2, 8, 3), np.float32)

# Each takes X, H and N.
FUNCTIONS = {
    "promotion": lambda x, h, n: (
        h * 2 + 0.5,
        h + x,
        n * 0.5,
        n / 2,
        x + n,
        (n > 0) + h,
        np.exp(n),
        h * np.float32(2),
    ),
    "integers": lambda x, h, n: (n // 3, n % -3, -n, abs(n), n << 2, ~n & 7, n**2, np.sign(n), np.fmod(n, 3)),
    "floats": lambda x, h, n: (
        np.tanh(x),
        abs(x) ** 0.3,
        1 / x,
        np.rint(4 * x),
        np.sign(x),
        np.isnan(np.log(x)),
    ),
    "booleans": lambda x, h, n: ((x > 0) | (n != 1), ~(x < h), np.logical_and(n, x), (x > 0) < (n > 0)),
    "casts": lambda x, h, n: (
        x.astype(np.int8),
        n.astype(bool),
        h.astype(ml_dtypes.bfloat16),
        (x > 0).astype(float),
    ),
    "choices": lambda x, h, n: (
        np.where(n, h, -1),
        np.clip(x, -0.5, h),
        np.tril(x, 1),
        np.triu(np.ones_like(n)),
    ),
    "broadcasts": lambda x, h, n: (x[:, :1] * x[0], x[:, None] - x, np.broadcast_to(x[0, 0], (2, *x.shape))),
    "negative extents": lambda x, h, n: (x[: x.shape[0] - 8], x[-x.shape[0] // 2 :], x[x.shape[0] - 8]),
    "numbers from extents": lambda x, h, n: (
        h / h.shape[0] ** 0.5,
        x * (1 / x.shape[0]),
        n * (n.shape[0] % 4),
        n * (n.shape[0] / 4),
    ),
    "sums": lambda x, h, n: (
        x.sum(),
        h.sum(1),
        n.sum(0, keepdims=True),
        (x > 0).sum(),
        x.prod(-1),
        x.cumsum(1),
    ),
    "bounds": lambda x, h, n: (
        x.max(1),
        np.min(n, (0, 1)),
        (n > 4).any(0),
        n.all(1),
        n.argmax(1),
        x.argmin(),
    ),
    "first_nan_wins": lambda x, h, n: (np.sqrt(x).argmax(1), np.sqrt(x).max(1)),
    "moments": lambda x, h, n: (
        x.mean(0),
        n.mean(),
        h.mean(1),
        x.var(0, ddof=1),
        x[:1].var(0, ddof=2),
        np.std(x, 1, keepdims=True),
    ),
    "products": lambda x, h, n: (x @ x.T, h @ h[0], x[0] @ WEIGHTS, x @ WEIGHTS, n.T @ n, x[None] @ WEIGHTS),
    "einsum": lambda x, h, n: (np.einsum("ik,jk", x, x), np.einsum("ii->i", x @ x.T), np.einsum("ij->", x)),
    "wide_product": lambda x, h, n: np.matmul(h, h.mT, dtype=np.float32),
    "reshapes": lambda x, h, n: (
        x.reshape(-1, 2, 4),
        x.reshape(x.shape[0], 2, -1).transpose(2, 0, 1),
        n.ravel(),
    ),
    "unit_axes": lambda x, h, n: (
        np.expand_dims(x, (0, -1)).squeeze(0),
        x.sum().reshape(1, 1),
        x[0, :1].reshape(()),
    ),
    "slices": lambda x, h, n: (x[1:-1, ::3], x[-1], x[..., 2], x[-100:100], x[4:2], x[: x.shape[0] // 2 + 1]),
    "gathers": lambda x, h, n: (x[n], x[1:, n[0]], np.take(x, [1, -1], axis=1), np.take(x, n)),
    "joins": lambda x, h, n: (np.concatenate([x, h]), np.stack([n, n], -1), np.pad(x, ((1, 0), (0, 2)))),
    "extents": lambda x, h, n: (h / x.shape[0], n * x.size, np.full_like(x, 3, shape=(x.shape[0] + 1,))),
    "passing_through": lambda x, h, n: (x, WEIGHTS),
}


def assert_same(results, expected):
    expected = expected if isinstance(expected, tuple) else (expected,)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), number
        tolerance = 4e-3 if wanted.itemsize == 2 else 1e-5
        np.testing.assert_allclose(
            result.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=number
        )


@pytest.mark.parametrize("rows", [6, None], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_the_graph_agrees_with_numpy(name, rows):
    module = wl.trace(FUNCTIONS[name], *(wl.TensorSpec((rows, 8), array.dtype) for array in (X, H, N)))
    with np.errstate(all="ignore"):
        assert_same(run_graph(read(write(module)), [X, H, N]), FUNCTIONS[name](X, H, N))


def attention(q, k, v):
    scores = np.matmul(q, k.mT, dtype=np.float32) * q.shape[-1] ** -0.5
    scores = np.where(np.tril(np.ones_like(scores, bool)), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(v.dtype) @ v


def test_a_traced_function_compiles_and_serves_every_size():
    program = wl.compile(wl.trace(attention, *[wl.TensorSpec((2, None, 16), np.float16)] * 3))
    for length in (1, 37):
        q, k, v = RANDOM.standard_normal((3, 2, length, 16)).astype(np.float16)
        assert_same([program(q, k, v)], attention(q, k, v))


def test_python_numbers_do_not_widen_bfloat16():
    x = H.astype(ml_dtypes.bfloat16)
    assert_same(run_graph(wl.trace(lambda x: x * 0.5 + 1, x), [x]), (x / x.dtype.type(2) + x.dtype.type(1),))


def in_place(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x, r"matmul: mismatched shapes: float32\[6, 8\] and float32\[6, 8\]"),
        (lambda x: x + x.T, "add: mismatched shapes"),
        (lambda x: x.reshape(5, -1), "reshape: mismatched shapes"),
        (lambda x: x.sum(2), "sum: axis 2 is out of bounds"),
        (lambda x: x.sum(initial=1), "sum: got an unexpected keyword argument 'initial'"),
        (lambda x: x[6], "index 6 is out of range"),
        (lambda x: x[x > 0], "for a mask, use np.where"),
        (lambda x: x if x.sum() > 0 else -x, "known only at run time"),
        (lambda x: np.sort(x), "sort: it cannot be traced"),
        (lambda x: np.arctan(x), "arctan: it cannot be traced on float32"),
        (lambda x: x.astype(np.uint8), "no unsigned integers"),
        (lambda x: x.astype(np.int8) + 300, "300 out of bounds for int8"),
        (in_place, "cannot change in place"),
    ],
)
def test_a_mistake_gets_the_users_line(function, message):
    line = function.__code__.co_firstlineno + (function is in_place)
    with pytest.raises(wl.CompileError, match=rf"test_graph_builder\.py:{line}:\d+: .*{message}"):
        wl.trace(function, X)


def test_a_tensor_cannot_outlive_its_trace():
    kept = []
    wl.trace(lambda x: kept.append(x) or x, X)
    with pytest.raises(wl.CompileError, match="another trace"):
        wl.trace(lambda x: x + kept[0], X)


def test_a_fault_at_run_time_names_the_python_line():
    def look_up(table, indices):
        return table[indices]

    with pytest.raises(wl.CheckError, match=rf"\.py:{look_up.__code__.co_firstlineno + 1}:.*index 8 is out"):
        run_graph(wl.trace(look_up, X, N), [X, N * 0 + 8])


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_maxima_of_8_bit_floats(dtype):
    def bounds(x):
        return x.max(1), x.min(0), x.argmax(1)

    x = (np.random.default_rng(0).standard_normal((5, 37)) * 9).astype(dtype)
    x[0] = -448
    results = wl.compile(wl.trace(bounds, x)).interpret(x, level="ptx")
    for found, wanted in zip(results, bounds(x.astype(np.float32)), strict=True):
        np.testing.assert_array_equal(found.astype(np.float32), wanted)
