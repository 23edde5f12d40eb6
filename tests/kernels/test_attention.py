"""`kernels.attention` against the definition in float64, at the checked levels and on the GPU."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import warploom as wl
from warploom import kernels

from ..support.ptxas import assemble
from ..support.strided import from_gpu, to_gpu


def inputs(queries, keys, dim=64, heads=(1, 1), batch=1, dtype=bfloat16):
    rng = np.random.default_rng(0)
    shapes = [(batch, heads[0], queries, dim), *[(batch, heads[1], keys, dim)] * 2]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def exact(q, k, v, causal=False, scale=None, window=(None, None), score=None, mask=None):
    """The probabilities, the result and the log-sum-exp."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    s = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    place = np.indices(s.shape)
    ahead = place[3] - place[2] - (k.shape[2] - q.shape[2])
    before, after = (math.inf if side is None else side for side in window)
    kept = (ahead >= -before) & (ahead <= (0 if causal else after)) & (mask(*place) if mask else True)
    s = np.where(kept, score(s, *place) if score else s, -np.inf)
    with np.errstate(all="ignore"):
        lse = np.logaddexp.reduce(s, axis=3, initial=-np.inf)
        p = np.nan_to_num(np.exp(s - lse[..., None]))
    return p, p @ v, lse


def assert_close(actual, p, v):
    """Within a rounding of each probability and a rounding of the result."""
    v = v.astype(np.float64).repeat(p.shape[1] // v.shape[1], axis=1)
    unit = 2.0**-8 if actual.dtype == bfloat16 else 2.0**-11
    assert actual.shape == (*p.shape[:3], v.shape[3])
    assert (np.abs(actual.astype(np.float64) - p @ v) <= unit * (p @ np.abs(v) + np.abs(p @ v)) + 1e-6).all()


def attend(level, arrays, **keywords):
    if level != "gpu":
        return kernels.attention.compile(*arrays, **keywords).interpret(*arrays, level=level)
    result = kernels.attention(*map(to_gpu, arrays), **keywords)
    return tuple(map(from_gpu, result)) if isinstance(result, tuple) else from_gpu(result)


def at(*levels):
    return pytest.mark.parametrize("level", [*levels, pytest.param("gpu", marks=pytest.mark.gpu)])


def soft_cap(s, batch, head, query, key):
    return 5 * np.tanh(s / 5)


def alibi(s, batch, head, query, key):
    return s + (key - query) / (8 * (head + 1))


def same_document(batch, head, query, key):
    return query // 70 == key // 70


CASES = {
    "dim 64": (inputs(200, 300), {}),
    "dim 96, f16": (inputs(130, 200, 96, dtype=np.float16), {}),
    "dim 128, causal, grouped": (inputs(260, 300, 128, heads=(4, 2)), {"causal": True}),
    "dim 256, causal": (inputs(140, 170, 256), {"causal": True}),
    "dim 40, one key head, batch": (inputs(33, 17, 40, heads=(2, 1), batch=2), {"scale": -0.3}),
    "more queries than keys": (inputs(420, 130), {"causal": True}),
    "window": (inputs(600, 700), {"window": (150, 20)}),
    "soft cap": (inputs(70, 200), {"score": soft_cap, "causal": True}),
    "alibi": (inputs(70, 200, heads=(2, 2)), {"score": alibi}),
    "own mask": (inputs(200, 200), {"mask": same_document}),
    "decoding": (inputs(1, 700, 128, heads=(8, 2), batch=2), {}),
    "decoding several": (inputs(5, 333, heads=(16, 1)), {"causal": True, "window": (100, None)}),
}


@at("async")
@pytest.mark.parametrize("name", CASES)
def test_result_and_log_sum_exp(name, level):
    arrays, keywords = CASES[name]
    result, lse = attend(level, arrays, lse=True, blocks=2, **keywords)
    p, _, expected = exact(*arrays, **keywords)
    assert_close(result, p, arrays[2])
    np.testing.assert_allclose(lse, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["dim 64", "dim 128, causal, grouped", "dim 256, causal", "decoding"])
def test_the_ptx_is_clean_and_right(name):
    arrays, keywords = CASES[name]
    program = kernels.attention.compile(*arrays, **keywords)
    assemble(program.ptx)
    assert_close(program.interpret(*arrays, level="ptx"), exact(*arrays, **keywords)[0], arrays[2])


@at("async")
def test_strided_inputs(level):
    q, k, v = inputs(150, 150, heads=(2, 2))
    interleaved = np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2)
    spaced = np.repeat(k, 2, axis=3)[..., ::2]
    for arrays in ([interleaved, k, v], [q, spaced, v]):
        assert_close(attend(level, arrays, causal=True), exact(q, k, v, causal=True)[0], v)


@at("tile", "async")
@pytest.mark.parametrize("hidden", [2, 200])
def test_a_row_with_no_keys_is_zero(level, hidden):
    q, k, v = inputs(hidden + 2, 2)
    result = attend(level, [q, k, np.full_like(v, 3)], causal=True).astype(np.float32)
    assert (result[0, 0, :hidden] == 0).all() and (result[0, 0, hidden:] == 3).all()


@at("tile")
@pytest.mark.parametrize("queries, keys", [(0, 5), (3, 0), (40, 0)])
def test_empty_sequences(level, queries, keys):
    result = attend(level, inputs(queries, keys))
    assert result.shape == (1, 1, queries, 64) and not result.astype(np.float32).any()


@at("async")
def test_dropout_follows_its_seed(level):
    q, k, _ = inputs(100, 64)
    identity = np.eye(64, dtype=bfloat16)[None, None]
    first, other = (attend(level, [q, k, identity], dropout=0.25, seed=seed) for seed in (7, 8))
    kept = first != 0
    assert np.array_equal(kept, attend("tile", [q, k, identity], dropout=0.25, seed=7) != 0)
    assert abs(kept.mean() - 0.75) < 0.02 and not np.array_equal(kept, other != 0)
    assert_close(first, exact(q, k, identity)[0] * kept / 0.75, identity)


@pytest.mark.parametrize(
    "queries, level",
    [(130, "ptx"), (2, "tile"), *(pytest.param(n, "gpu", marks=pytest.mark.gpu) for n in (130, 2))],
)
def test_fp8(queries, level):
    """Within a rounding of each probability to e4m3, and of the result to bf16."""
    arrays = inputs(queries, 150, 128, heads=(2, 1), dtype=float8_e4m3fn)
    result, (p, expected, _) = attend(level, arrays, causal=True), exact(*arrays, causal=True)
    error = np.abs(result.astype(np.float64) - expected)
    assert result.dtype == bfloat16
    assert (error <= 2.0**-4 * (p @ np.abs(arrays[2].astype(np.float64))) + 2.0**-8 * np.abs(expected)).all()
    assert np.linalg.norm(error) <= 0.03 * np.linalg.norm(expected)


@at("async")
@pytest.mark.parametrize("scale", [3e4, 1e7])
def test_fp8_weights_do_not_overflow_at_large_scores(level, scale):
    q, k, _ = inputs(20, 150, dtype=float8_e4m3fn)
    result = attend(level, [q, k, np.ones_like(k)], scale=scale).astype(np.float32)
    np.testing.assert_allclose(result, 1, rtol=2.0**-4)  # One rounding of the largest weight.


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_error_is_at_most_twice_pytorchs(dim, dtype):
    torch = pytest.importorskip("torch")
    q, k, v = (torch.randn(2, 4, 1500, dim, device="cuda", dtype=getattr(torch, dtype)) for _ in range(3))
    fused = torch.nn.functional.scaled_dot_product_attention
    for causal in (False, True):
        wanted = fused(q.double(), k.double(), v.double(), is_causal=causal)
        ours, theirs = kernels.attention(q, k, v, causal), fused(q, k, v, is_causal=causal)
        assert (ours - wanted).abs().max() <= 2 * (theirs - wanted).abs().max()


@pytest.mark.parametrize(
    "arrays, keywords, complaint",
    [
        (inputs(4, 4, dtype=np.float32), {}, "convert them all to f16"),
        (inputs(4, 4, heads=(3, 2)), {}, "key heads dividing heads"),
        ([x[0] for x in inputs(4, 4)], {}, r"give q as \[batch"),
        (inputs(4, 4, 264), {}, "from 1 to 256"),
        (inputs(4, 4), {"attn_mask": None}, "unexpected keyword argument 'attn_mask'"),
        (inputs(4, 4), {"window": 5}, "keys before, keys after"),
        (inputs(4, 4), {"dropout": 0.5}, "an integer `seed`"),
        (inputs(4, 4), {"scale": math.nan}, "a finite number"),
        (inputs(4, 4), {"mask": np.ones((4, 4), bool)}, "not arrays"),
    ],
)
def test_refusals(arrays, keywords, complaint):
    with pytest.raises(wl.ArgumentError, match=complaint):
        kernels.attention(*arrays, **keywords)


@pytest.mark.parametrize(("queries", "keys"), [(80, 32), (6, 130)])
def test_a_row_that_is_masked_with_the_lowest_float_takes_the_mean(queries, keys):
    (q, k, v), bias = inputs(queries, keys), np.zeros((queries, keys), np.float32)
    bias[3], bias[4], bias[5, 1:] = np.finfo(np.float32).min, -np.inf, np.finfo(np.float32).min
    result = kernels.attention.compile(q, k, v, bias=bias).interpret(q, k, v, bias, level="ptx")
    rows, values = result[0, 0, 3:6].astype(np.float32), v[0, 0].astype(np.float32)
    np.testing.assert_allclose(rows, [values.mean(axis=0), np.zeros(64), values[0]], atol=2**-8)
