"""Rewrites of loops keep the result for values at the ends of their dtypes' ranges."""

import numpy as np
import pytest

import warploom as wl


def kept_columns(a, out, limit):
    for i in wl.grid(out.shape[0], step=64):
        total = wl.zeros((64, 64), wl.f32)
        for k in range(0, a.shape[0], 64):
            scores = a.load((i, 0), (64, 64)) @ a.load((k, 0), (64, 64)).T
            total += wl.where(wl.arange(64).astype(wl.i64)[None, :] + k <= limit, scores, 0.0)
        out.store((i, 0), total)


@wl.kernel
def up_to_an_argument(a, out, limit: int):
    kept_columns(a, out, limit)


@wl.kernel
def up_to_a_constant(a, out, LIMIT: wl.Const):
    kept_columns(a, out, LIMIT)


@pytest.mark.parametrize("kernel", [up_to_an_argument, up_to_a_constant])
@pytest.mark.parametrize(("limit", "tiles"), [(2**63 - 1, 3), (127, 2), (-(2**63), 0)])
def test_a_mask_may_compare_with_any_integer(kernel, limit, tiles):
    a, out = np.ones((192, 64), np.float16), np.ones((64, 64), np.float32)
    arguments = (a, out, limit) if kernel is up_to_an_argument else (a, out)
    kernel.compile(a, out, limit).interpret(*arguments, level="async")
    assert (out == 64 * tiles).all()


@wl.kernel
def scaled_sum(x, factors, out):
    for i in wl.grid(x.shape[0], step=4):
        total = wl.zeros((4, 1), wl.f32)
        for k in range(0, x.shape[1], 32):
            total = total * factors.load((i, k // 32), (4, 1)) + wl.sum(
                x.load((i, k), (4, 32)), 1, keepdims=True
            )
        out.store((i, 0), total)


def test_with_exact_a_factor_applies_to_the_whole_sum():
    """A thread whose own part is zero would make it NaN."""
    x, out = np.eye(4, 64, dtype=np.float32), np.zeros((4, 1), np.float32)
    factors = np.tile(np.float32([1, np.inf]), (4, 1))
    scaled_sum.compile(x, factors, out, exact=True).interpret(x, factors, out, level="ptx")
    assert (out == np.inf).all()


@wl.kernel
def strided_copy(x, out, count: int, STEP: wl.Const):
    for _ in wl.grid(1):
        for k in range(32, count, STEP):
            out.store((k,), x.load((k,), (32,)) + 1)


@pytest.mark.parametrize("step", [2**62, 2**63 - 1])
def test_a_loop_may_have_any_step(step):
    x, out = np.ones(64, np.float32), np.zeros(64, np.float32)
    strided_copy.compile(x, out, 64, step).interpret(x, out, 64, level="ptx")
    assert (out == np.repeat([0, 2], 32)).all()


@wl.kernel
def ticks_before(times, out):
    for _ in wl.grid(1):
        total, start, end = wl.zeros((64,), wl.f32), times[0], times[1]
        for t in range(start, start + 640, 64):
            total += wl.where(t + wl.arange(64).astype(wl.i64) < end, out.load(0, 64), 0)
        out.store(0, total)


@pytest.mark.parametrize(
    ("start", "end", "count"), [(10**18, 10**18 + 100, 100), (10**18, 2**63 - 1, 640), (-(10**18), 0, 640)]
)
def test_a_masked_loop_may_start_anywhere(start, end, count):
    times, out = np.array([start, end]), np.ones(64, np.float32)
    ticks_before.compile(times, out).interpret(times, out, level="ptx")
    assert out.sum() == count
