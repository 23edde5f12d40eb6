"""Sorting, selection, flips, gathers within a tile and histograms."""

import os

import ml_dtypes
import numpy as np
import pytest

import warploom as wl

from ..support.ptxas import assemble

THOROUGH = os.environ.get("WARPLOOM_THOROUGH") == "1"


def with_ties(shape, dtype):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        choices = np.array(
            [limits.min, limits.max, 0, 1, *rng.integers(limits.min, limits.max, 20, dtype)], dtype
        )
    else:
        choices = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *rng.standard_normal(20)]).astype(
            dtype
        )
    return rng.choice(choices, shape)


def stable_order(x, axis, descending):
    ranks = np.unique(x if x.dtype.kind in "iub" else x.astype(float), return_inverse=True)[1].reshape(
        x.shape
    )
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def assert_same(actual, expected):
    wide = float if actual.dtype.kind not in "iub" else actual.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


@wl.kernel
def sort_tile(x, values, indices, SHAPE: wl.Const, AXIS: wl.Const, DOWN: wl.Const):
    at = (0,) * len(SHAPE)
    values.store(at, wl.sort(x.load(at, SHAPE), AXIS, DOWN))
    indices.store(at, wl.argsort(x.load(at, SHAPE), AXIS, descending=DOWN))


SORTS = [
    ((128,), 0, np.float32, False, 4),
    ((3, 21), 1, ml_dtypes.bfloat16, True, 2),
    ((6, 5), 0, np.uint64, True, 3),
]
if THOROUGH:
    dtypes = [
        np.float64,
        np.float16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        np.int8,
        np.uint32,
        bool,
    ]
    SORTS += [((2, 19), 1, dtype, down, 4) for dtype in dtypes for down in (False, True)]
    shapes = [(1,), (2,), (1000,), (16, 64), (33, 4), (2, 3, 9)]
    SORTS += [
        (shape, axis, np.int32, False, w) for shape in shapes for axis in range(len(shape)) for w in (1, 6)
    ]


@pytest.mark.parametrize(("shape", "axis", "dtype", "descending", "warps"), SORTS, ids=str)
def test_sorts_are_stable_and_take_nan_as_largest(run, shape, axis, dtype, descending, warps):
    x = with_ties(shape, dtype)
    values, indices = np.zeros_like(x), np.zeros(shape, np.int32)
    run(sort_tile, x, values, indices, SHAPE=shape, AXIS=axis, DOWN=descending, warps=warps)
    np.testing.assert_array_equal(indices, stable_order(x, axis, descending))
    assert_same(values, np.take_along_axis(x, indices, axis))


@wl.kernel
def largest(x, values, indices, SHAPE: wl.Const, AXIS: wl.Const, K: wl.Const):
    found = wl.topk(x.load((0, 0), SHAPE), K, AXIS)
    values.store((0, 0), found[0])
    indices.store((0, 0), found[1])


SELECTIONS = [((4, 60), 1, 3), ((1, 512), 1, 1), ((5, 3), 0, 5)]
SELECTIONS += [((2, 2048), 1, 50), ((64, 8), 1, 2), ((100, 2), 0, 8)] * THOROUGH


@pytest.mark.parametrize(("shape", "axis", "k"), SELECTIONS, ids=str)
def test_topk_gives_the_largest_first(run, shape, axis, k):
    x = with_ties(shape, np.float32)
    expected = stable_order(x, axis, descending=True).take(range(k), axis)
    values, indices = np.zeros(expected.shape, np.float32), np.zeros(expected.shape, np.int32)
    run(largest, x, values, indices, SHAPE=shape, AXIS=axis, K=k)
    np.testing.assert_array_equal(indices, expected)
    assert values.tobytes() == np.take_along_axis(x, expected, axis).tobytes()


def test_a_sort_within_a_warp_needs_no_shared_memory():
    x = np.zeros((8, 128), np.float32)
    ptx = sort_tile.compile(x, x.copy(), x.astype(np.int32), SHAPE=x.shape, AXIS=1, DOWN=False).ptx
    assert "shfl.sync.bfly" in ptx and "bar.sync" not in ptx
    assemble(ptx)


@pytest.mark.parametrize(("shape", "axis"), [((4, 256), None), ((5, 12), 1)], ids=str)
def test_flip(run, shape, axis):
    @wl.kernel
    def flipped(x, out):
        out.store((0, 0), wl.flip(x.load((0, 0), shape), axis))

    x = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    run(flipped, x, out := np.zeros_like(x))
    np.testing.assert_array_equal(out, np.flip(x, axis))


@wl.kernel
def take(x, indices, out, SHAPES: wl.Const, AXIS: wl.Const):
    out.store((0, 0), wl.take_along_axis(x.load((0, 0), SHAPES[0]), indices.load((0, 0), SHAPES[1]), AXIS))


@pytest.mark.parametrize(
    ("shapes", "axis", "dtype"),
    [(((6, 50), (6, 7)), 1, np.float16), (((9, 20), (33, 1)), 0, np.int64)],
    ids=str,
)
def test_take_along_axis_broadcasts_and_counts_negative_indices_from_the_end(run, shapes, axis, dtype):
    x, extent = with_ties(shapes[0], dtype), shapes[0][axis]
    indices = np.random.default_rng(0).integers(-extent, extent, shapes[1])
    expected = np.take_along_axis(x, indices, axis)
    run(take, x, indices, out := np.zeros_like(expected), SHAPES=shapes, AXIS=axis)
    assert_same(out, expected)


@pytest.mark.parametrize("level", ["tile", "ptx"])
def test_an_index_outside_the_tile_is_reported_at_its_line(level):
    arguments = np.zeros((2, 8), np.float32), np.full((2, 1), 2**32, np.int64), np.zeros((2, 1), np.float32)
    with pytest.raises(wl.CheckError, match=r"test_sorting.py:\d+.*outside the 8 elements"):
        take.compile(*arguments, SHAPES=((2, 8), (2, 1)), AXIS=1).interpret(*arguments, level=level)


@pytest.mark.parametrize(("block", "bins", "dtype"), [(512, 256, np.int32), (20, 7, np.int64)], ids=str)
def test_histogram_counts_what_is_in_range_and_not_masked(run, block, bins, dtype):
    @wl.kernel
    def count(x, out):
        total = wl.zeros(bins, wl.i32)
        for i in range(0, x.shape[0], block):
            total += wl.histogram(x.load(i, block), bins, mask=i + wl.arange(block) < x.shape[0])
        out.store(0, total)

    x = np.random.default_rng(0).integers(-3, bins + 3, 2 * block + 9, dtype)
    x[0] = np.iinfo(dtype).min + 1
    run(count, x, out := np.zeros(bins, np.int32))
    np.testing.assert_array_equal(out, np.bincount(x[(x >= 0) & (x < bins)], minlength=bins))
    assemble(ptx := count.compile(x, out).ptx)
    assert "red.shared" in ptx


@pytest.mark.parametrize("barrier", [0, 1])
def test_the_checker_finds_a_count_that_is_not_ordered_with_the_zeros_or_the_read(barrier):
    @wl.kernel
    def count(x, out):
        out.store(0, wl.histogram(x.load(0, 128), 128))

    arguments = np.arange(128, dtype=np.int32)[::-1].copy(), np.zeros(128, np.int32)
    lines = wl.compile(count.trace(*arguments)[0]).ir("async").splitlines()
    del lines[[number for number, line in enumerate(lines) if "warp.sync" in line][barrier]]
    for level in ("async", "ptx"):
        with pytest.raises(wl.RaceError, match="atomic update"):
            wl.compile("\n".join(lines)).interpret(*arguments, level=level)
