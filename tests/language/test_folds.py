"""`wl.reduce` and `wl.scan` with the user's own functions."""

import itertools
import os
from typing import NamedTuple

import numpy as np
import pytest

import warploom as wl

from ..support.ptxas import assemble

THOROUGH = os.environ.get("WARPLOOM_THOROUGH") == "1"


def compose(first, second):
    """Affine maps, one after the other. On wrapping integers this is exact, and does not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def affine_maps(shape):
    gains, offsets = np.random.default_rng(0).integers(-50, 50, (2, *shape), np.int32)
    return gains | 1, offsets


def scanned(gains, offsets, axis):
    maps = zip(np.moveaxis(gains, axis, 0)[..., None], np.moveaxis(offsets, axis, 0)[..., None])
    return [np.moveaxis(np.stack(x)[..., 0], 0, axis) for x in zip(*itertools.accumulate(maps, compose))]


@wl.kernel
def fold_affine(a, b, running, backwards, total, SHAPE: wl.Const, AXIS: wl.Const):
    at = (0,) * len(SHAPE)
    maps = a.load(at, SHAPE), b.load(at, SHAPE)
    running.store(at, wl.scan(compose, maps, AXIS)[1])
    backwards.store(at, wl.scan(compose, maps, AXIS, reverse=True)[1])
    total.store(at, wl.reduce(compose, maps, AXIS, keepdims=True)[1])


CASES = [((1024,), 0, 4), ((333,), 0, 3), ((5, 44), 1, 2), ((37, 6), 0, 4), ((1,), 0, 1)]
if THOROUGH:
    shapes = [
        (2,),
        (7,),
        (32,),
        (100,),
        (4096,),
        (64, 64),
        (3, 130),
        (129, 1),
        (1, 96),
        (3, 5, 12),
        (8, 2, 40),
    ]
    CASES += [(shape, axis, warps) for shape in shapes for axis in range(len(shape)) for warps in (1, 4, 6)]


@pytest.mark.parametrize(("shape", "axis", "warps"), CASES, ids=str)
def test_elements_are_combined_in_their_order(run, shape, axis, warps):
    a, b = affine_maps(shape)
    running, backwards, total = np.zeros_like(b), np.zeros_like(b), np.zeros_like(b.take([0], axis))
    run(fold_affine, a, b, running, backwards, total, SHAPE=shape, AXIS=axis, warps=warps)
    np.testing.assert_array_equal(running, scanned(a, b, axis)[1])
    np.testing.assert_array_equal(
        np.flip(backwards, axis), scanned(np.flip(a, axis), np.flip(b, axis), axis)[1]
    )
    np.testing.assert_array_equal(total, running.take([-1], axis))


class Best(NamedTuple):
    value: object
    index: object


def better(a, b):
    if a.value > b.value or (a.value == b.value and a.index < b.index):
        return a
    return b


@pytest.mark.parametrize(("shape", "dtype"), [((3, 2048), np.float32), ((2, 300), np.float16)], ids=str)
def test_a_commutative_function_may_branch_and_take_named_tuples(run, shape, dtype):
    @wl.kernel
    def first_largest(x, out):
        for row in wl.grid(x.shape[0]):
            candidates = Best(x[row].load(0, shape[1]), wl.arange(shape[1]))
            out[row] = wl.reduce(better, candidates, commutative=True).index

    x, out = np.random.default_rng(0).integers(0, 99, shape).astype(dtype), np.zeros(shape[0], np.int32)
    run(first_largest, x, out)
    np.testing.assert_array_equal(out, x.argmax(1))


def test_the_function_may_use_the_kernels_scalars_and_tiles_of_several_dtypes(run):
    @wl.kernel
    def capped_segments(x, starts, out, cap: wl.i64):
        def add(a, b):
            return wl.where(b[1], b[0], wl.minimum(a[0] + b[0], cap)), a[1] | b[1]

        out.store(0, wl.scan(add, (x.load(0, 200), starts.load(0, 200)), 0)[0])

    rng = np.random.default_rng(0)
    x, starts, out = rng.integers(0, 9, 200), rng.random(200) < 0.05, np.zeros(200, np.int64)
    run(capped_segments, x, starts, out, 60)
    expected = itertools.accumulate(zip(x, starts), lambda a, b: (b[0] if b[1] else min(a[0] + b[0], 60), 0))
    assert out.tolist() == [value for value, _ in expected]


@pytest.mark.parametrize("arch", ["sm_90a", *(["sm_80", "sm_100a"] if THOROUGH else [])])
def test_the_result_of_a_matmul_is_folded_in_a_loop(run, arch):
    @wl.kernel
    def fold_products(a, b, out):
        total = wl.zeros((64, 16), wl.i32)
        for k in range(0, a.shape[1], 16):
            product = (a.load((0, k), (64, 16)) @ b.load((k, 0), (16, 16))).astype(wl.i32)
            total += wl.scan(compose, (product | 1, product), 0)[1]
            total += wl.reduce(compose, (product | 1, product), 1, keepdims=True)[1]
        out.store((0, 0), total)

    rng, out = np.random.default_rng(0), np.zeros((64, 16), np.int32)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(64, 48), (48, 16)])
    run(fold_products, a, b, out, **({} if arch == "sm_90a" else {"arch": arch}))
    products = [(a[:, k : k + 16] @ b[k : k + 16]).astype(np.int32) for k in range(0, 48, 16)]
    expected = sum(scanned(p | 1, p, 0)[1] + scanned(p | 1, p, 1)[1][:, -1:] for p in products)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("shape", "transposed"), [((128, 64), False), ((128, 64), True), ((72, 200), False)])
def test_threads_divide_the_columns_of_a_reduction_across_warps(run, shape, transposed):
    @wl.kernel
    def centred(x):
        y = wl.empty(x.shape, x.dtype)
        for (_,) in wl.grid((1,), warps=8):
            t = x.load((0, 0), shape)
            y.store((0, 0), t - (t.T.max(axis=1)[None, :] if transposed else t.max(axis=0, keepdims=True)))
        return y

    x = np.random.default_rng(0).integers(-999, 999, shape).astype(np.float16)
    np.testing.assert_array_equal(run(centred, x), x - x.max(0))
    assert centred.compile(x).launches(x)[0].ptx.count("bar.sync") == 2


def test_a_scan_of_a_long_row_goes_by_shuffles_with_one_barrier():
    @wl.kernel
    def recurrence(a, b, h):
        for row in wl.grid(a.shape[0]):
            h[row].store(0, wl.scan(compose, (a[row].load(0, 1024), b[row].load(0, 1024)), 0)[1])

    ptx = recurrence.compile(*np.zeros((3, 2, 1024), np.float32)).ptx
    assert ptx.count("bar.sync") == ptx.count(".entry")
    assemble(ptx)


def test_a_function_that_has_a_name_compiles_to_the_same_code():
    def ptx(total):
        @wl.kernel
        def row_sums(x, out):
            out.store(0, total(x.load((0, 0), (8, 512))))

        lines = row_sums.compile(np.zeros((8, 512), np.float32), np.zeros(8, np.float32)).ptx.splitlines()
        return [line for line in lines if not line.strip().startswith((".loc", ".file", "//"))]

    assert ptx(lambda x: wl.reduce(lambda a, b: b + a, x, 1)) == ptx(lambda x: x.sum(1))
