"""Three kernels that are not attention, and get their overlapped pipelines from the same passes.

Run this file to check each against NumPy, and to see how many stages the compiler gave each ring buffer.
"""

import re

import numpy as np
from ml_dtypes import bfloat16

import warploom as wl


@wl.kernel
def gated_mlp(x, gate, up, BM: wl.Const = 128, BN: wl.Const = 128, BK: wl.Const = 64):
    """silu(x @ gate) * (x @ up). Both matmuls read one copy of `x`, and stay in flight across steps."""
    out = wl.empty((x.shape[0], gate.shape[1]), x.dtype)
    for i, j in wl.grid(out.shape, step=(BM, BN)):
        g, u = wl.zeros((BM, BN), wl.f32), wl.zeros((BM, BN), wl.f32)
        for k in range(0, x.shape[1], BK):
            rows = x.load((i, k), (BM, BK))
            g += rows @ gate.load((k, j), (BK, BN))
            u += rows @ up.load((k, j), (BK, BN))
        out.store((i, j), g * wl.sigmoid(g) * u)
    return out


@wl.kernel
def back_to_back(x, first, second, WIDTH: wl.Const = 128, BM: wl.Const = 128, BH: wl.Const = 128):
    """silu(x @ first) @ second. The second matmul is software-pipelined to overlap the next activation."""
    assert x.shape[1] <= WIDTH and second.shape[1] <= WIDTH, "raise WIDTH"
    out = wl.empty((x.shape[0], second.shape[1]), x.dtype)
    for i in wl.grid(x.shape[0], step=BM):
        rows, total = x.load((i, 0), (BM, WIDTH)), wl.zeros((BM, WIDTH), wl.f32)
        for h in range(0, first.shape[1], BH):
            hidden = rows @ first.load((0, h), (WIDTH, BH))
            total += (hidden * wl.sigmoid(hidden)).astype(x.dtype) @ second.load((h, 0), (BH, WIDTH))
        out.store((i, 0), total)
    return out


@wl.kernel
def scatter_matrix(x, mean, B: wl.Const = 128, BK: wl.Const = 64):
    """The sum over the rows r of outer(r - mean, r - mean), as Gaussian discriminant analysis needs it."""
    out = wl.empty((x.shape[1], x.shape[1]), wl.f32)
    for i, j in wl.grid(out.shape, step=(B, B)):
        left_mean, right_mean = mean.load(i, B)[:, None], mean.load(j, B)[None, :]
        total = wl.zeros((B, B), wl.f32)
        for k in range(0, x.shape[0], BK):
            real = (k + wl.arange(BK) < x.shape[0])[None, :]
            left = wl.where(real, x.load((k, i), (BK, B)).T - left_mean, 0).astype(x.dtype)
            total += left @ (x.load((k, j), (BK, B)) - right_mean).astype(x.dtype)
        out.store((i, j), total)
    return out


def silu(x):
    return x / (1 + np.exp(-x))


def cases():
    """Each kernel, with arguments and the result that they should give."""
    rng = np.random.default_rng(0)
    shapes = [(200, 128), (128, 392), (128, 392), (392, 128)]
    x, a, b, c = ((rng.standard_normal(shape) / 4).astype(bfloat16) for shape in shapes)
    wide_x, wide_a, wide_b, wide_c = (array.astype(np.float64) for array in (x, a, b, c))
    mean = wide_x.mean(axis=0).astype(np.float32)
    yield gated_mlp, (x, a, b), silu(wide_x @ wide_a) * (wide_x @ wide_b)
    yield back_to_back, (x, a, c), silu(wide_x @ wide_a) @ wide_c
    yield scatter_matrix, (x, mean), (wide_x - mean).T @ (wide_x - mean)


if __name__ == "__main__":
    for kernel, arguments, expected in cases():
        program = kernel.compile(*arguments)
        result = program.interpret(*arguments, level="async").astype(np.float64)
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        rings = dict(re.findall(r'mbarrier.alloc "(\w+)_full" slots (\d+)', program.ir("async")))
        print(f"{kernel.__name__}: relative error {error:.1e}, rings {rings}")
