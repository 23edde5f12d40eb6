"""`scaled_matmul`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom import kernels

from ..support.matmuls import run
from .cases import call, e4m3, exact, places, whole

M, N, K = 136, 144, 272


def spread(scale, shape):
    """A scale for each element."""
    scale = np.atleast_2d(scale)
    for axis, extent in enumerate(shape):
        if scale.shape[axis] not in (1, extent):
            scale = scale.take(np.arange(extent) // 128, axis)
    return scale


SCALES = places(
    {"rows and a number": ((M, 1), None, (64, 64)), "blocks": ((M, 3), (3, 2), (256, 128))},
    {
        "tensors": ((), (1, 1), None),
        "rows and columns": ((M, 1), (N,), None),
        "blocks of a": ((2, 3), (3, N), (128, 128)),
        "blocks of b only": ((1,), (3, 2), (128, 96)),
    },
)


@pytest.mark.parametrize(("on_gpu", "a_shape", "b_shape", "tile"), SCALES)
def test_scales(on_gpu, a_shape, b_shape, tile):
    a, b = whole((M, K), e4m3), whole((K, N), e4m3, "F", seed=1)
    scales = [
        0.5 if shape is None else np.asarray(2 ** whole(shape, np.float32, seed=2), np.float32)
        for shape in (a_shape, b_shape)
    ]
    found = call(on_gpu, kernels.scaled_matmul, a, b, *scales, out_dtype=np.float32, tile=tile)
    wanted = exact(*(x.astype(float) * spread(scale, x.shape) for x, scale in zip((a, b), scales)))
    assert_array_equal(found, wanted)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_steps_of_two_blocks_take_an_odd_number_of_them(on_gpu):
    large, factors = np.zeros((4096, 4096), e4m3), np.zeros((4096, 32), np.float32)
    examples = large, large.T, factors, factors[:32]
    program = kernels.scaled_matmul.compile(*examples, out_dtype=np.float32, arch="sm_90a")
    assert "slots 2" in program.ir("async").split("tile.alloc")[1]
    a, b = whole((M, K), e4m3), whole((K, N), e4m3, "F", seed=1)
    scales = [2 ** whole(shape, np.float32, seed=2) for shape in [(M, 3), (3, 2)]]
    wanted = exact(*(x.astype(float) * spread(scale, x.shape) for x, scale in zip((a, b), scales)))
    assert_array_equal(run(program, [a, b, *scales], "gpu" if on_gpu else "async"), wanted)


def test_refusals():
    a, b, one = whole((M, K), e4m3), whole((K, N), e4m3), np.ones((), np.float32)
    with pytest.raises(
        wl.ArgumentError, match=r"`a_scale` has the shape \(136, 2\).* 1, 2 or 136 rows by 1 or 3"
    ):
        kernels.scaled_matmul(a, b, np.ones((M, 2), np.float32), one)
    with pytest.raises(wl.ArgumentError, match="or 1 or 8 rows by 1 columns"):
        kernels.scaled_matmul(a[:8, :16], b[:16], np.ones(16, np.float32), one)
    with pytest.raises(wl.ArgumentError, match="`b` holds float32"):
        kernels.scaled_matmul(a, b.astype(np.float32), one, one)
    with pytest.raises(wl.ArgumentError, match="cannot multiply the shapes"):
        kernels.scaled_matmul(a, a, one, one)
