"""Kernels that are neither a GEMM nor attention get roles and overlap from the same passes."""

import re
import runpy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warploom as wl

from ..support.matmuls import assert_same, run
from ..support.ptxas import assemble
from ..support.strided import from_gpu, to_gpu

EXAMPLES = Path(__file__).parents[2] / "examples"
PIPELINES = {
    kernel.__name__: (kernel, *rest) for kernel, *rest in runpy.run_path(EXAMPLES / "pipelines.py")["cases"]()
}
LEVELS = ["tile", "async", "ptx", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def chained():
    return wl.compile(EXAMPLES / "chained.mlir", blocks=2)


def test_chained_matmuls_in_a_branch_are_specialised(chained):
    text = chained.ir("async")
    assert re.search(r'warp.role "load" .* single', text) and "warp.take_turn" in text
    assemble(chained.ptx)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("live", [0, 300])
def test_chained_matmuls_in_a_branch(chained, level, live):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, shape).astype(bfloat16) for shape in [(512, 128), (128, 384), (384, 128)]]
    x, up, down = (array.astype(np.float32) for array in arrays)
    expected = np.maximum(x @ up, 0) @ down
    expected[-(-live // 128) * 128 :] = 0
    if level == "gpu":
        assert_same(from_gpu(chained(*map(to_gpu, arrays), live)), expected)
    else:
        assert_same(chained.interpret(*arrays, live, level=level), expected)


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("name", PIPELINES)
def test_example_pipelines_are_right(name, level):
    kernel, arguments, expected = PIPELINES[name]
    result = run(kernel.compile(*arguments, blocks=2), arguments, level).astype(np.float64)
    assert np.linalg.norm(result - expected) <= 2**-8 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "name, overlap",
    [
        ("gated_mlp", r"mma.wgmma.*\n.*mma.commit\n.*mma.wait pending 2"),
        ("back_to_back", r"mma.wait pending 1\n(?:(?!.*mma\.).*\n)*?.*tile.elementwise exp"),
        ("scatter_matrix", r"mma.commit\n(?:(?!.*mma\.).*\n)*?.*tile.elementwise sub"),
    ],
)
def test_example_pipelines_overlap(name, overlap):
    kernel, arguments, _ = PIPELINES[name]
    program = kernel.compile(*arguments, blocks=2)
    assert 'warp.role "load"' in program.ir("async") and re.search(overlap, program.ir("async"))
    assemble(program.ptx)


def test_a_tile_that_threads_and_tensor_cores_both_read_is_released_by_all_lanes():
    @wl.kernel
    def neighbours(a, c):
        for i in wl.grid(c.shape[0], step=64):
            previous, total = a.load((0, 0), (64, 64)), wl.zeros((64, 64))
            for k in range(64, a.shape[1], 64):
                current = a.load((0, k), (64, 64))
                total, previous = total + previous @ current, current
            c.store((i, 0), total + previous)

    a = np.random.default_rng(0).integers(-2, 3, (64, 256)).astype(np.float16)
    c, parts = np.zeros((128, 64), np.float32), np.split(a.astype(np.float32), 4, axis=1)
    neighbours.compile(a, c, arch="sm_90a", blocks=1, stages=2).interpret(a, c, level="ptx")
    wanted = sum(left @ right for left, right in pairwise(parts)) + parts[-1]
    np.testing.assert_array_equal(c, np.tile(wanted, (2, 1)))


@wl.kernel
def two_computed_operands(a, x, out):
    for i in wl.grid(a.shape[0], step=128):
        u, v = wl.zeros((128, 128)), wl.zeros((128, 128))
        for k in range(0, a.shape[1], 64):
            left = a.load((i, k), (128, 64))
            u += left @ (x.load((k, 0), (64, 128)) * 2)
            v += left @ (x.load((k, 128), (64, 128)) + 2)
        out.store((i, 0), u + v)


def test_matmuls_are_not_pipelined_if_their_operands_must_share_memory():
    a, x, out = (np.ones(shape, np.float16) for shape in [(128, 128), (128, 256), (128, 128)])
    program = two_computed_operands.compile(a, x, out)
    program.interpret(a, x, out, level="async")
    assert (out == 5 * 128).all() and "shared memory is short" in program.ir("async")
