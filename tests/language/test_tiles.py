"""Tiles compute what NumPy's arrays do: each case is one function, run with `wl` and with `np`."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warploom as wl

SHAPE = (6, 10)


@wl.kernel
def evaluate(x, y, out, function: wl.Const):
    results = function(wl, x.load((0, 0), SHAPE), y.load((0, 0), SHAPE))
    for row, result in enumerate(results):
        out[row].store(0, result.flatten())


def arithmetic(xp, x, y):
    return x + y, 2 - x, x * y[0], x / y, x // y, x % y, -x, abs(x), x**3, y[:, :1] ** 0, xp.clip(x, -1, 2)


def comparisons(xp, x, y):
    return x < y, (x >= 1) & ~(y == 2), xp.where(x > y, x, -1), xp.maximum(x, y), xp.minimum(x, 0), x != y


def bits(xp, x, y):
    return x & y, x | 3, x ^ y, ~x, x << 2, x >> 1, 2**y, xp.where(x, y, 7)


def functions(xp, x, y):
    names = ("exp", "exp2", "expm1", "sin", "cos", "tanh", "floor", "ceil", "round", "trunc")
    positive = [xp.log(y), xp.log2(y), xp.log1p(y), xp.sqrt(y), y**x, np.exp(x)]
    return [getattr(xp, name)(x / 2) for name in names] + positive


def reductions(xp, x, y):
    return (
        x.sum(),
        xp.sum(x, axis=0),
        x - x.max(axis=1, keepdims=True),
        x.min(axis=(0, -1)),
        y[:2].prod(axis=0),
        x.mean(axis=1),
        (x > 3).any(axis=0),
        xp.all(x > -4, axis=1),
        (x > 0).sum(axis=1),
    )


def positions(xp, x, y):
    return x.argmax(axis=1), xp.argmin(x, axis=0), x.argmax(), xp.cumsum(x, axis=1), y[:2].cumsum()


def subscripts(xp, x, y):
    return x[1], x[-1, 2], x[2:5, 3:], x[:, ::2], x[:, 1::3], x[::-1, 9::-4], x[..., 0][:, None] * y[None, 0]


def shapes(xp, x, y):
    return (
        x.T,
        x.reshape(3, -1, 5).transpose(2, 0, 1),
        xp.concatenate([x[:, :3], y[:, 6:]], axis=1),
        xp.stack([x[0], y[1]], axis=-1),
        xp.broadcast_to(x[0], (2, 10)),
        xp.expand_dims(x[0], 1).squeeze(),
    )


def creation(xp, x, y):
    return (
        xp.arange(3, 20, 4),
        xp.full((2, 3), 1.5),
        xp.zeros_like(x) + xp.ones(10),
        xp.arange(6)[:, None] * x,
    )


def products(xp, x, y):
    return x @ y.T, x[0] @ y.T, x @ y[0], x[0] @ y[0], x.reshape(2, 3, 10) @ y.T, x[None] @ y.T


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (arithmetic, np.int32),
        (arithmetic, np.float32),
        (comparisons, np.float16),
        (bits, np.int8),
        (functions, np.float32),
        (reductions, np.int16),
        (reductions, np.float64),
        (positions, np.float32),
        (subscripts, np.int32),
        (shapes, np.float16),
        (creation, np.int64),
        (products, np.float32),
    ],
)
def test_numpy_meaning(run, function, dtype):
    random = np.random.default_rng(0)
    x, y = random.integers(-4, 5, SHAPE).astype(dtype), random.integers(1, 5, SHAPE).astype(dtype)
    expected = function(np, x, y)
    out = np.zeros((len(expected), math.prod(SHAPE)), np.float32)
    run(evaluate, x, y, out, function)
    for number, (row, wanted) in enumerate(zip(out, expected)):
        assert_allclose(
            row[: wanted.size], wanted.flatten(), rtol=1e-5, atol=1e-6, err_msg=f"result {number}"
        )


def test_promotion():
    @wl.kernel
    def formats(count, scale):
        def of(dtype):
            return wl.ones((16, 16), dtype)

        assert (of(wl.bf16) * 2.5).dtype == wl.bf16 and (of(wl.bf16) * scale).dtype == wl.bf16
        assert (of(wl.bf16) + of(wl.f16)).dtype == wl.f32 and (of(wl.f32) + of(wl.f64)).dtype == np.float64
        assert (of(wl.i32) + count).dtype == wl.i32 and (of(wl.u8) + count).dtype == wl.i32
        assert (of(wl.u8) + 1).dtype == wl.u8 and (of(wl.u8) + 256).dtype == wl.i32
        assert (of(wl.u8) + of(wl.i8)).dtype == wl.i16 and (of(wl.i32) & 0xFFFFFFFF).dtype == wl.i64
        assert (of(wl.i32) / 2).dtype == wl.f32 and (of(wl.i32) * of(wl.f16)).dtype == wl.f32
        assert (of(wl.f16) @ of(wl.f16)).dtype == wl.f32 and (of(wl.i8) @ of(wl.i8)).dtype == wl.i32
        assert of(wl.bf16).sum().dtype == wl.f32 and of(wl.bf16).max().dtype == wl.bf16
        assert (of(wl.f8e4m3) + 1).dtype == wl.f32 and wl.where(of(wl.bool), 1, 0.5).dtype == wl.f32
        assert count.dtype == wl.i64 and scale.dtype == wl.f64

    formats.trace(3, 0.5)


def test_scalars_keep_their_precision(run):
    @wl.kernel
    def scale(x, factor, shift, negate, byte: wl.u8):
        x.store(0, x.load(0, 2) * (-factor if negate else factor) + shift + (byte + 1))

    x = np.array([1.0, 3.0])
    run(scale, x, 0.1, np.float32(0.5), True, 255)
    assert_allclose(x, [0.4, 0.2], rtol=1e-15)


def test_conversions(run):
    @wl.kernel
    def convert(x, narrow, whole, bits):
        t = x.load(0, 4)
        narrow.store(0, t)
        whole.store(0, t.astype(wl.i8))
        bits.store(0, t.bitcast(wl.u32) >> 31)
        narrow[4] = 1e9

    x = np.array([1.06, -2.7, 1000, -1000], np.float32)
    narrow, whole, bits = np.zeros(5, ml_dtypes.float8_e4m3fn), np.zeros(4, np.int32), np.zeros(4, np.bool_)
    run(convert, x, narrow, whole, bits)
    assert_array_equal(narrow.astype(np.float32), [1, -2.75, 448, -448, 448])
    assert_array_equal(whole, [1, -2, 127, -128])
    assert_array_equal(bits, [False, True, False, True])


def test_random_bits_are_philox(run):
    @wl.kernel
    def bits(words, out):
        for i in wl.grid(out.shape[0]):
            seed = words[i, 4].astype(wl.u64) | words[i, 5].astype(wl.u64) << 32
            out[i] = wl.randint(seed, words[i, 0], words[i, 1], words[i, 2], words[i, 3])

    # The known answers published with Random123: counter, key, and the first word of the result.
    digits_of_pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]
    words, out = np.array([[0] * 6, [2**32 - 1] * 6, digits_of_pi], np.uint32), np.zeros(3, np.uint32)
    run(bits, words, out)
    assert_array_equal(out, [0x6627E8D5, 0x408F276D, 0xD16CFE09])


def test_random_numbers_do_not_depend_on_the_tiling(run):
    @wl.kernel
    def noise(uniform, normal, seed, ROWS: wl.Const):
        for i in wl.grid(uniform.shape[0], step=ROWS):
            rows, columns = i + wl.arange(ROWS)[:, None], wl.arange(64)
            uniform.store((i, 0), wl.rand(seed, rows, columns))
            normal.store((i, 0), wl.randn(seed + 1, rows, columns))

    uniform, normal, again, unused = (np.zeros((32, 64), np.float32) for _ in range(4))
    run(noise, uniform, normal, 7, 4)
    run(noise, again, unused, 7, 3)
    assert_array_equal(uniform, again)
    assert 0 <= uniform.min() < 0.01 and 0.99 < uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.03
    assert abs(normal.mean()) < 0.1 and abs(normal.std() - 1) < 0.1
