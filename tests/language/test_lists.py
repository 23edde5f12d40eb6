"""Lists of arrays and numbers as a kernel's arguments."""

from contextlib import nullcontext

import numpy as np
import pytest

import warploom as wl

from ..support.fake_gpu import FakeGpu
from ..support.kernels import interpret_everywhere


@wl.kernel
def add_scaled(xs, ys, factors, shift=0):
    for t in wl.grid(len(xs)):
        x, y = xs[t + shift], ys[t + shift]
        for i in range(0, x.shape[0], 256):
            y.store(i, y.load(i, 256) + factors[t] * x.load(i, 256))


def arrays(*sizes):
    return [np.arange(size, dtype=np.float32) for size in sizes]


def test_a_run_time_index_chooses_an_item():
    xs, ys, factors = arrays(600, 4, 0, 37), tuple(arrays(600, 4, 0, 37)), [1, 2.5, 3, -1]
    module, options, passed = add_scaled.trace(xs, ys, factors, -4)
    interpret_everywhere(wl.compile(module, **options), passed)
    for x, y, factor in zip(xs, ys, factors):
        np.testing.assert_array_equal(y, x * (1 + factor))


def test_each_call_works_on_its_own_arrays():
    for sizes in [(8, 12), (12, 4), (4, 4, 4)]:
        ys = arrays(*sizes)
        add_scaled(arrays(*sizes), ys, factors=[2.0] * len(sizes))
        assert [y[-1] for y in ys] == [3 * (size - 1) for size in sizes]


def test_a_loop_over_a_list_of_unlike_arrays_is_unrolled():
    @wl.kernel
    def clear(xs):
        for t in range(len(xs)):
            xs[t].flatten().store(0, wl.zeros(8))

    clear(xs := [np.ones(8, np.int8), np.ones((2, 4))])
    assert not any(x.any() for x in xs)


def test_misuse_is_refused():
    with pytest.raises(wl.CompileError, match=r"test_lists.py:\d+.*arrays of one dtype and rank"):
        add_scaled([np.ones(4), np.ones(4, np.float32)], arrays(4, 4), [1, 1])
    with pytest.raises(wl.ArgumentError, match="`xs` is a list, so it can hold only arrays and numbers"):
        add_scaled([arrays(4)], arrays(4), [1])
    with pytest.raises(wl.CheckError, match=r"test_lists.py:\d+.*outside a list of 2 items"):
        add_scaled(arrays(4, 4), arrays(4, 4), [1, 1], 1)
    with pytest.raises(wl.ArgumentError, match="overlap"):
        add_scaled(arrays(4, 4), arrays(4) * 2, [1, 1])


@pytest.mark.parametrize("device", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_cached_launch_serves_other_arrays_and_numbers(device, monkeypatch):
    with FakeGpu().installed(monkeypatch) if device == "fake" else nullcontext():
        import cupy

        sets = [[[cupy.asarray(x) for x in arrays(8, 8)] for _ in "xy"] for _ in range(2)]
        for number, factor in [(0, 1.0), (1, 2.0), (0, 4.0), (0, 4.0)]:
            add_scaled(*sets[number], [factor, 0.0])
        assert [[y.get()[1] for y in ys] for _, ys in sets] == [[10, 1], [3, 1]]
