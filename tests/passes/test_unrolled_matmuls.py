"""Matmuls that are too many for a ring buffer each share one."""

import os

import numpy as np
import pytest

import warploom as wl

COUNT = 8  # Each has 32 KiB of operands, so this is the fewest that do not fit.
THOROUGH = os.environ.get("WARPLOOM_THOROUGH")


@wl.kernel
def summed(a, b, c):
    for i in wl.grid(c.shape[0], step=64):
        acc = 0
        for n in wl.static_range(COUNT):
            acc += a[n].load((i, 0), (64, 128)) @ b[n].load((0, 0), (128, 64))
        c.store((i, 0), acc)


@wl.kernel
def with_a_kept_operand(a, b, c):
    for i in wl.grid(c.shape[0], step=64):
        kept, acc = b[0].load((0, 0), (128, 64)), 0
        for n in wl.static_range(2 * COUNT):
            acc = wl.maximum(acc + a[n // 2].load((i, n % 2 * 128), (64, 128)) @ kept, -1000)
        c.store((i, 0), acc)


@wl.kernel
def in_loops(a, b, c):
    for i in wl.grid(c.shape[0], step=64):
        acc = wl.zeros((64, 64), wl.f32)
        for n in wl.static_range(COUNT):
            for k in range(0, a.shape[2], 128):
                acc += a[n].load((i, k), (64, 128)) @ b[n].load((k, 0), (128, 64))
        c.store((i, 0), acc)


@pytest.mark.parametrize("place", ["ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stages", [None, 1, 2] if THOROUGH else [None])
@pytest.mark.parametrize("kernel", [summed, with_a_kept_operand, in_loops] if THOROUGH else [summed])
def test_results(kernel, stages, place):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype("f2") for shape in [(COUNT, 128, 256), (COUNT, 256, 64)])
    expected, c = np.zeros((128, 64), "f4"), np.zeros((128, 64), "f4")
    program = kernel.compile(a, b, c, stages=stages, blocks=1)
    program(a, b, expected)
    if place == "gpu":
        import cupy

        program(cupy.asarray(a), cupy.asarray(b), c := cupy.asarray(c))
        c = c.get()
    else:
        program.interpret(a, b, c, level=place)
    assert expected.any() and np.array_equal(c, expected)
