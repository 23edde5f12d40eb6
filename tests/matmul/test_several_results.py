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
