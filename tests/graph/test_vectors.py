"""A vector times a large matrix runs as a matmul of one row, whatever comes before and after it."""

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import tile
from warploom.passes.graph.scheduling.vectors import with_a_row

from ..support.graphs import PLACES, agree, normal, tiled
from .test_fusion import BF16, F16, F32, ops, specs
from .test_schedules import force  # noqa: F401 (it is a fixture)


def normed(x):
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean() + 1e-5)).astype(x.dtype)


PRODUCTS = {
    "along": (lambda x, w: w @ x, lambda n, k: [(k,), (n, k)]),
    "across": (lambda x, w, bias: x @ w + bias, lambda n, k: [(1, k), (k, n), (n,)]),
    "gated": (lambda x, a, b: np.tanh(a @ normed(x)) * (b @ normed(x)), lambda n, k: [(k,), (n, k), (n, k)]),
    "batched": (lambda x, w: x @ w, lambda n, k: [(3, 1, k), (3, k, n)]),
    "sliced": (lambda x, w: w @ x[8:], lambda n, k: [(k + 8,), (n, k)]),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_matmul_of_one_row_gives_the_product(name, place, force):  # noqa: F811
    function, shapes = PRODUCTS[name]
    applied = force(lambda kernel, search: with_a_row(kernel, search.temporaries, exact=False))
    arrays = [x / F16(4) for x in normal(*shapes(72, 200), dtype=F16)]
    agree(wl.trace(function, *arrays), *arrays, place=place)
    assert applied


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("size", "dtype", "matmul"), [(8192, BF16, True), (256, BF16, False), (8192, F32, False)]
)
def test_only_large_16_bit_matrices_go_to_the_tensor_cores(name, size, dtype, matmul):
    function, shapes = PRODUCTS[name]
    module = tiled(wl.trace(function, *specs(*shapes(size, size), dtype=dtype)))
    assert bool(ops(tile.MatmulOp, module)) == matmul
