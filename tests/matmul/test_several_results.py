"""A matmul kernel that stores several tiles, as a training step's forward pass does."""

import numpy as np
from ml_dtypes import bfloat16

import warploom as wl


@wl.kernel
def gated(a, b, c):
    gate, up, both = (wl.empty((a.shape[0], b.shape[1]), a.dtype) for _ in range(3))
    for i, j in wl.grid(gate.shape, step=(128, 128)):
        x, y = wl.zeros((128, 128)), wl.zeros((128, 128))
        for k in range(0, a.shape[1], 64):
            left = a.load((i, k), (128, 64))
            x += left @ b.load((k, j), (64, 128))
            y += left @ c.load((k, j), (64, 128))
        gate.store((i, j), x)
        up.store((i, j), y)
        both.store((i, j), x * y)
    return gate, up, both


def test_the_stores_share_one_staging_buffer_and_cost_no_stage():
    a, b, c = (np.random.default_rng(n).integers(-1, 2, (n, 128)).astype(bfloat16) for n in (256, 128, 128))
    program = gated.compile(a, b, c := c[::-1].copy(), blocks=1)
    fast = program.ir("async").partition("_strided")[0]
    assert fast.count('tile.alloc "staging"') == 1 and 'tile.alloc "a" slots 4' in fast
    x, y = (a.astype(np.float32) @ each.astype(np.float32) for each in (b, c))
    for found, wanted in zip(program.interpret(a, b, c, level="async"), (x, y, x * y)):
        np.testing.assert_array_equal(found, wanted.astype(bfloat16))


@wl.kernel
def two_gradients(a, b, x, y):
    first, second = (wl.empty(x.shape, x.dtype) for _ in range(2))
    for i, j in wl.grid(x.shape, step=(128, 256)):
        total = wl.zeros((128, 256))
        for k in range(0, a.shape[1], 64):
            total += a.load((i, k), (128, 64)) @ b.load((k, j), (64, 256))
        left, right = (each.load((i, j), (128, 256)) for each in (x, y))
        first.store((i, j), total * left * right)
        second.store((i, j), total * left + right)
    return first, second


def test_tiles_that_an_epilogue_has_no_registers_for_are_prefetched_once():
    shapes = (130, 64), (64, 256), (130, 256), (130, 256)
    a, b, x, y = (np.random.default_rng(n).integers(-1, 2, s).astype(bfloat16) for n, s in enumerate(shapes))
    program = two_gradients.compile(a, b, x, y, blocks=1)
    assert program.ir("async").partition("_strided")[0].partition("mma.wgmma")[0].count("tile.prefetch") == 2
    total = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(program.interpret(a, b, x, y, level="async")[1], total * x + y)
