"""The maths functions as the language names them, random words, and tf32 for one matmul."""

import math

import numpy as np
import pytest

import warploom as wl


def test_functions_take_the_names_of_numpy_and_math(run):
    def functions(x, bits):
        inverses = np.arctan2(x, -x * x), np.arcsinh(x), np.log10(abs(x)), np.copysign(2, x), np.hypot(x, 3)
        return *inverses, np.sign(x), np.signbit(x), np.sign(bits), np.bitwise_count(bits)

    @wl.kernel
    def apply(x, bits, out):
        for row, value in enumerate(functions(x.load(0, 8), bits.load(0, 8))):
            out[row].store(0, value)

    x = np.array([-1000, -0.0, 1e-3, 0.5, 10, 1e7, -1e-30, np.nan], np.float32)
    bits, out = np.array([0, 1, -1, 127, -128, 6, -7, 64], np.int8), np.zeros((9, 8), np.float32)
    run(apply, x, bits, out)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, np.array(functions(x, bits), np.float32), rtol=4e-7)
    assert out[2, [0, 4, 5]].tolist() == [3, 1, 7]


def test_the_host_plan_computes_them_on_scalar_arguments(run):
    @wl.kernel
    def scalars(out, x, n):
        out[0], out[1], out[2] = math.lgamma(x), wl.erfinv(x / 8), wl.clz(n) + 100 * wl.ctz(n)

    run(scalars, out := np.zeros(3), 5.0, 48)
    np.testing.assert_allclose([out[0], math.erf(out[1]), out[2]], [math.log(24), 5 / 8, 458], rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint64])
def test_bits_are_counted_in_the_integers_own_dtype(run, dtype):
    @wl.kernel
    def count(x, out):
        bits = x.load(0, 8)
        for row, value in enumerate([wl.popcount(bits), wl.clz(bits), wl.ctz(bits), wl.mulhi(bits, bits)]):
            out[row].store(0, value)

    x, width = np.array([0, 1, -1, 6, -128, 96, -7, 2**40 + 2**20 + 8]).astype(dtype), np.iinfo(dtype).bits
    run(count, x, out := np.zeros((4, 8), dtype))
    words = [format(n % 2**width, f"0{width}b") for n in x.tolist()]
    assert out.tolist() == [
        [word.count("1") for word in words],
        [width - len(word.lstrip("0")) for word in words],
        [width - len(word.rstrip("0")) for word in words],
        [n * n >> width for n in x.tolist()],
    ]


@wl.kernel
def draw(words, single, normal):
    at = wl.arange(256)
    words.store((0, 0), wl.randint(0, at, count=4))
    single.store(0, wl.randint(0, at))
    normal.store(0, wl.randn(0, at, count=4).reshape(-1))


def test_four_random_numbers_come_from_one_counter(run):
    words, single, normal = (
        np.zeros((256, 4), np.uint32),
        np.zeros(256, np.uint32),
        np.zeros(1024, np.float32),
    )
    run(draw, words, single, normal)
    assert words[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Philox's known answer.
    np.testing.assert_array_equal(words[:, 0], single)
    np.testing.assert_allclose(np.cov(normal.reshape(-1, 4).T), np.eye(4), atol=0.25)


def test_tf32_applies_to_one_matmul(run):
    @wl.kernel
    def both(a, b, out):
        x, y = a.load((0, 0), (64, 8)), b.load((0, 0), (8, 8)).T
        out[0].store((0, 0), wl.dot(x, y, tf32=True))
        out[1].store((0, 0), x @ y)

    a, out = np.full((64, 8), 1 + 2.0**-20, np.float32), np.zeros((2, 64, 8), np.float32)
    run(both, a, np.eye(8, dtype=np.float32), out)
    assert (out[0] == 1).all() and (out[1] == a).all()


def test_fma_of_f64_rounds_once(run):
    @wl.kernel
    def rounding_error(x, out):
        out[0] = wl.fma(x[0], x[0], -x[1])

    run(rounding_error, np.array([1 + 2.0**-30, 1 + 2.0**-29]), out := np.zeros(1))
    assert out[0] == 2.0**-60
