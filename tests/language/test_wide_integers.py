"""An integer that does not fit its dtype is an error or is handled exactly, and never wraps unseen."""

import numpy as np
import pytest

import warploom as wl


@wl.kernel
def numbered(out, n, rows, IN_LOOP: wl.Const):
    for first in wl.grid(1 if IN_LOOP else rows):
        for row in range(rows) if IN_LOOP else [first]:
            out[row].store(0, row * n + wl.arange(4))


@pytest.mark.parametrize(("in_loop", "error"), [(False, wl.CheckError), (True, wl.ArgumentError)])
def test_a_scalar_is_never_cut_short_by_promotion(in_loop, error):
    numbered(out := np.zeros((3, 4), np.int64), 2**30 - 4, 3, in_loop)
    assert out[2, 3] == 2**31 - 5
    with pytest.raises(error, match="does not fit the 32 bits"):
        numbered(out, 2**30, 3, in_loop)


def merged_with_an_element(x, n):
    x[0] = x[1] if x[1] else n


def counter_of_a_loop(x, n):
    for i in range(n, n + 2):
        x.store(0, i + wl.arange(2))


def unsigned_maximum(x, n):
    x[0] = max(wl.u32(x[1]), 2**33 - 1 - n)


def negative_exponent(x, n):
    x[0] = 2 ** (2**33 - 1 - n)


@pytest.mark.parametrize(
    "body", [merged_with_an_element, counter_of_a_loop, unsigned_maximum, negative_exponent]
)
def test_an_integer_that_does_not_fit_is_an_error(body):
    with pytest.raises((wl.CheckError, wl.ArgumentError), match=r"does not fit|negative exponent"):
        wl.kernel(body)[1](np.zeros(2, np.int32), 2**33)


def test_a_power_of_two_takes_a_constant_tile():
    @wl.kernel
    def kernel(x):
        x.store(0, 2 ** wl.i32(3) + 2 ** wl.full((2,), 2, wl.i32))

    kernel[1](x := np.zeros(2, np.int32))
    assert x.tolist() == [12, 12]


def test_the_host_checks_the_coordinates_of_a_long_grid():
    @wl.kernel
    def kernel(out, n, step):
        for i in wl.grid(n, step=step):
            out[i // step].store(0, i + wl.arange(2))

    kernel(out := np.zeros((2, 2), np.int64), 2**31, 2**30)
    assert out[1].tolist() == [2**30, 2**30 + 1]
    with pytest.raises(wl.ArgumentError, match="does not fit the 32 bits"):
        kernel(out, 2**33, 2**32)


def test_a_distant_window_lies_past_the_edge_for_tma_too(run):
    @wl.kernel
    def kernel(a, c, far):
        for _ in wl.grid(1):
            b = a[0].load((0, 0), (64, 64))
            c.store((0, 0), a[far].load((0, 0), (64, 64)) @ b + a[1].load((-far, 0), (64, 64)) @ b)

    arguments = np.ones((2, 64, 64), np.float16), (c := np.ones((64, 64), np.float32)), 2**32
    assert kernel.compile(*arguments).ir("async").count("async_copy.load") >= 3
    run(kernel, *arguments)
    assert not c.any()


def test_signed_and_unsigned_integers_compare_by_value(run):
    @wl.kernel
    def kernel(unsigned, signed, out, n):
        for _ in wl.grid(1):
            u, s = unsigned.load(0, 4), signed.load(0, 4)
            out.store((0, 0), wl.stack([u > s, s >= u, u == s, u > n, u != -1, s < 2**63, wl.sign(u) == 1]))

    u, s = np.array([2**64 - 1, 2**63, 5, 0], np.uint64), np.array([-1, 2**62, 5, -(2**63)])
    run(kernel, u, s, out := np.zeros((7, 4), bool), -1)
    np.testing.assert_array_equal(out, [u > s, s >= u, u == s, *[[True] * 4] * 3, u > 0])
