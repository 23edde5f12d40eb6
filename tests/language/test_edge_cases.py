"""Kinds of fault that kernel compilers are known for, each with its right result."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warploom as wl
from warploom import kernels

from ..support.kernels import LEVELS
from ..support.strided import from_gpu, to_gpu

bf16 = ml_dtypes.bfloat16


def small_integers(shape, seed):
    """Unlike ones, these show a stale slot of a ring. No sum of them rounds."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(bf16)


@wl.kernel
def row_sums(x, sums):
    for row in wl.grid(x.shape[0]):
        total = wl.zeros(16384, wl.i32)
        for j in range(0, x.shape[1], 16384):
            total += x[row].load(j, 16384)
        sums[row] = total.sum()


def test_offsets_past_32_bits():
    x, sums = np.zeros((2049, 2**20), np.uint8), np.zeros(2049, np.int32)  # Untouched pages take no memory.
    x[-1] = 7
    program = row_sums.compile(x, sums)
    for level in LEVELS:
        sums[:] = -1
        program.interpret(x, sums, level=level, only_blocks=[0, 2048])
        assert (sums[0], sums[-1]) == (0, 7340032)


@pytest.mark.gpu
def test_offsets_past_32_bits_on_the_gpu():
    import cupy

    x, sums = cupy.zeros((2049, 2**20), np.uint8), cupy.full(2049, -1, np.int32)
    x[-1] = 7
    row_sums(x, sums)
    assert sums.tolist() == [0] * 2048 + [7340032]


def test_a_loop_of_no_trips_leaves_no_old_accumulator(run):
    @wl.kernel
    def grouped(a, b, offsets, c):
        for g in wl.grid(c.shape[0]):
            start, stop = offsets[g], offsets[g + 1]
            left, right, acc = a[:, start:stop], b[start:stop], wl.zeros((16, 16))
            for k in range(0, stop - start, 16):
                acc += left.load((0, k), (16, 16)) @ right.load((k, 0), (16, 16))
            c[g].store((0, 0), acc)

    offsets, c = np.array([0, 0, 8, 16, 16, 32], np.int32), np.full((5, 16, 16), np.nan, np.float32)
    a, b = small_integers((16, 32), 0), small_integers((32, 16), 1)
    run(grouped, a, b, offsets, c, blocks=1)
    wide = a.astype(float), b.astype(float)
    assert_array_equal(c, [wide[0][:, i:j] @ wide[1][i:j] for i, j in itertools.pairwise(offsets)])


def test_one_block_loops_over_tiles_with_plain_loads_beside_tma(run):
    @wl.kernel
    def whole(a, b, c):
        for i in range(0, c.shape[0], 64):
            for j in range(0, c.shape[1], 64):
                acc = 0.0
                for k in range(0, a.shape[1], 64):
                    left = a[i + wl.arange(64)[:, None], k + wl.arange(64)]
                    acc += left @ b.load((k, j), (64, 64))
                c.store((i, j), acc)

    a, b, c = small_integers((128, 192), 0), small_integers((192, 128), 1), np.full((128, 128), np.nan, "f")
    run(whole, a, b, c)
    assert_array_equal(c, a.astype(float) @ b.astype(float))


def test_a_copy_from_an_unaligned_start(run):
    @wl.kernel
    def copy(x, y, start):
        y.store(0, x.load(start, 64))

    y = np.full(64, np.nan, np.float16)
    run(copy, np.arange(256, dtype=np.float16), y, 130)
    assert_array_equal(y, np.arange(130, 194))


def test_a_store_stops_at_the_edge_of_a_view(run):
    @wl.kernel
    def fill(x, columns):
        for j in wl.grid(columns, step=128):
            x[:, :columns].store((0, j), wl.ones((32, 128), wl.i8))

    x = np.full((32, 512), -1, np.int8)
    run(fill, x, 466)
    assert (x[:, :466] == 1).all() and (x[:, 466:] == -1).all()


def test_division_is_pythons(run):
    @wl.kernel
    def divide(out, a, b, c, d):
        for row, widen in enumerate([lambda x: x, lambda x: wl.full(1, x), wl.f32]):
            out[row, 0], out[row, 1], out[row, 2] = widen(a) // b, widen(a) % b, wl.cdiv(widen(c), d)
        out[3, 0], out[3, 1], out[3, 2] = -7 // 2, -7 % 2, wl.cdiv(c, 5)

    out = np.zeros((4, 3), np.int32)
    run(divide, out, -7, 2, -36, 5)
    assert_array_equal(out, [[-4, 1, -7]] * 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bf16])
def test_max_keeps_a_nan(run, dtype):
    @wl.kernel
    def extremes(x, out):
        t = x.load((0, 0), (6, 3))
        a, b, c = t.T
        results = t.max(axis=1), t.min(axis=1), wl.maximum(wl.maximum(a, b), c), wl.fmax(wl.fmax(a, b), c)
        out.store((0, 0), wl.stack(results))

    out = np.zeros((4, 6), np.float32)
    run(extremes, np.array(list(itertools.permutations([np.nan, 6, 8])), dtype), out)
    assert np.isnan(out[:3]).all() and (out[3] == 8).all()


def test_negative_zero_is_not_zero(run):
    @wl.kernel
    def signs(x):
        x[0], x[1] = 1 / (x[0] * 0.0), 1 / (x[1] * -0.0)

    x = np.ones(2, np.float32)
    run(signs, x)
    assert x.tolist() == [math.inf, -math.inf]


def test_f32_is_not_tf32(run):
    @wl.kernel
    def product(a, b, c):
        c.store((0, 0), a.load((0, 0), (64, 64)) @ b.load((0, 0), (64, 64)))

    a, c = np.full((64, 64), 1 + 2**-12, np.float32), np.full((64, 64), np.nan, np.float32)
    run(product, a, np.eye(64, dtype=np.float32), c)
    assert_array_equal(c, a)


def test_the_padding_of_a_layout_enters_no_reduction(run):
    @wl.kernel
    def summarise(x, out):
        t = x.load((0, 0), (3, 1000))
        e = wl.exp(t - t.max(axis=1, keepdims=True))
        out.store(
            (0, 0), wl.stack([t.max(axis=1), (e / e.sum(axis=1)[:, None]).min(axis=1), (t + 6).sum(1)], 1)
        )

    out = np.full((3, 3), np.nan, np.float32)
    run(summarise, np.full((3, 1000), -5, np.float32), out)
    assert_allclose(out, [[-5, 0.001, 1000]] * 3, rtol=1e-6)


def test_a_batch_past_65535():
    a = np.broadcast_to(np.ones((16, 16), bf16), (65538, 16, 16))
    (launch,) = kernels.matmul.compile(a, a).launches(a, a)
    assert max(launch.grid[1:], default=1) == 1


@pytest.mark.gpu
def test_a_batch_past_65535_on_the_gpu():
    a = to_gpu(np.ones((65538, 16, 16), np.float16))
    assert (from_gpu(kernels.matmul(a, a)) == 16).all()
