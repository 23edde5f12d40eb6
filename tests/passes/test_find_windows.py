"""Gathers and scatters that become windows give the same elements, and the same errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl

from ..support.kernels import interpret_everywhere
from ..support.ptxas import assemble
from ..support.strided import from_gpu, to_gpu


def compiled(kernel, *arguments, **options):
    module, own, _ = kernel.trace(*arguments)
    return wl.compile(module, **own | options)


@wl.kernel
def pointer_matmul(a, b, c, batches, m, n8, k8):
    """As Triton writes it: flat arrays, offsets that a loop carries, and work tiles numbered in groups."""
    n, k = n8 * 8, k8 * 8
    down, across = wl.cdiv(m, 64), wl.cdiv(n, 64)
    for batch, number in wl.grid(batches, down * across):
        first = number // (2 * across) * 2
        height = min(down - first, 2)
        within = number % (2 * across)
        rows = (first + within % height) * 64 + wl.arange(64)[:, None]
        columns = within // height * 64 + wl.arange(64)[None, :]
        steps = wl.arange(32)
        left = batch * m * k + rows * k + steps[None, :]
        right = steps[:, None] * n + columns
        total = wl.zeros((64, 64), wl.f32)
        for done in range(0, k, 32):
            x = a.gather(left, mask=(rows < m) & (steps[None, :] < k - done))
            y = b.gather(right, mask=(steps[:, None] < k - done) & (columns < n))
            total += x @ y
            left += 32
            right += 32 * n
        c.scatter((batch * m + rows) * n + columns, total, mask=(rows < m) & (columns < n))


def operands(batches=2, m=136, n=72, k=40):
    draw = np.random.default_rng(0).integers
    a, b = draw(-3, 4, (batches, m, k)).astype(np.float16), draw(-3, 4, (k, n)).astype(np.float16)
    arguments = [a.ravel(), b.ravel(), np.zeros(batches * m * n, np.float32), batches, m, n // 8, k // 8]
    return arguments, (a.astype(np.float32) @ b).ravel()


@pytest.fixture(scope="module")
def matmul():
    return compiled(pointer_matmul, *operands()[0], arch="sm_90a")


def test_a_matmul_on_flat_arrays_is_fed_by_tma(matmul):
    arguments, expected = operands()
    (launch,) = matmul.launches(*arguments)
    assert launch.name == "pointer_matmul_kernel"
    body = matmul.ir("async").split("host.launch")[1]
    assert (body.count("async_copy.load"), body.count("tile.gather")) == (2, 0)
    assert "async_copy.store" in body
    assemble(matmul.ptx)
    matmul.interpret(*arguments, level="ptx")
    assert_array_equal(arguments[2], expected)


@pytest.mark.parametrize("level", ["async", "ptx"])
def test_an_array_that_is_too_short_is_still_an_error(matmul, level):
    (a, *others), _ = operands(1, 8, 8, 8)
    with pytest.raises(wl.CheckError, match=r"an index of tile\.gather is out of bounds"):
        matmul.interpret(a[:-8], *others, level=level)


def test_without_tma_the_loads_are_cp_async():
    arguments, expected = operands(1, 72, 72, 40)
    program = compiled(pointer_matmul, *arguments, arch="sm_80")
    assert "cp.async.cg" in program.ptx
    program.interpret(*arguments, level="async")
    assert_array_equal(arguments[2], expected)


@pytest.mark.gpu
def test_the_matmul_on_a_gpu():
    arguments, expected = operands(3, 1000, 520, 264)
    a, b, c = map(to_gpu, arguments[:3])
    pointer_matmul(a, b, c, *arguments[3:])
    assert_array_equal(from_gpu(c), expected)


@wl.kernel
def shifted_rows(x, y, top, low, high, wanted):
    for block in wl.grid(2):
        rows, columns = top + block * 4 + wl.arange(4)[:, None], wl.arange(16)[None, :]
        kept = (2 * rows >= low) & ~(3 * rows > high) & (columns >= 4) & (wanted > block)
        y.store((block * 4, 0), x.gather((rows, columns - 4), mask=kept, fill=-1))


def test_bounds_on_either_side():
    x, y = np.arange(72, dtype=np.int32).reshape(6, 12), np.zeros((8, 16), np.int32)
    program = compiled(shifted_rows, x, y, 0, 0, 0, 0)
    assert "tile.gather %" not in program.ir("async")
    for top, low, high, wanted in (-1, 0, 15, 2), (-2, 3, 13, 2), (0, -1, 17, 1), (50, 0, 9, 2), (0, 9, 3, 2):
        interpret_everywhere(program, [x, y, top, low, high, wanted])
        expected = np.full((8, 16), -1)
        for row in range(4 * wanted):
            if 2 * (top + row) >= low and 3 * (top + row) <= high:
                expected[row, 4:] = x[top + row]
        assert_array_equal(y, expected)
