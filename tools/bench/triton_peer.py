"""The suites' kernels in Triton, in its usual style of pointers and masks."""

# Triton gives annotations a meaning of its own.
# ruff: noqa: ANN001, ANN201, ANN202
from itertools import product
from typing import Any

import torch
import triton  # pyright: ignore[reportMissingImports]
import triton.language as tl  # pyright: ignore[reportMissingImports]


@triton.jit
def saxpy(alpha, x, y, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    tl.store(out + at, alpha * tl.load(x + at, inside) + tl.load(y + at, inside), inside)


def _configs(names: str, *rows: tuple[int, ...]) -> list[triton.Config]:
    """Each row has the values of `names`, and then the numbers of warps and stages."""
    return [triton.Config(dict(zip(names.split(), x)), num_warps=x[-2], num_stages=x[-1]) for x in rows]


# The tile sizes that Triton's documentation suggests for NVIDIA's cards, and two more that suit Hopper.
_MATMUL_TILES = [
    (128, 256, 64, 8, 3), (64, 256, 32, 4, 4), (128, 128, 32, 4, 4), (128, 64, 32, 4, 4),
    (64, 128, 32, 4, 4), (128, 32, 32, 4, 4), (64, 32, 32, 2, 5), (32, 64, 32, 2, 5),
    (128, 256, 128, 8, 3), (256, 128, 128, 8, 3), (256, 64, 128, 4, 4), (64, 256, 128, 4, 4),
    (128, 128, 128, 4, 4), (128, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 32, 64, 4, 4),
    (128, 256, 64, 8, 4), (128, 128, 64, 4, 4),
]  # fmt: skip


@triton.autotune(_configs("BM BN BK", *_MATMUL_TILES), key=["M", "N", "K"])
@triton.jit
def _matmul(a, b, c, M, N, K, a_row, a_step, b_step, b_column, c_row, c_column,
            BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr):  # fmt: skip
    program, across = tl.program_id(0), GROUP * tl.cdiv(N, BN)
    first = program // across * GROUP
    height = min(tl.cdiv(M, BM) - first, GROUP)
    rows = (first + program % across % height) * BM + tl.arange(0, BM)
    columns = program % across // height * BN + tl.arange(0, BN)
    steps = tl.arange(0, BK)
    left = a + (rows % M)[:, None] * a_row + steps[None, :] * a_step
    right = b + steps[:, None] * b_step + (columns % N)[None, :] * b_column
    total = tl.zeros((BM, BN), tl.float32)
    for trip in range(tl.cdiv(K, BK)):
        x = tl.load(left, mask=steps[None, :] < K - trip * BK, other=0.0)
        y = tl.load(right, mask=steps[:, None] < K - trip * BK, other=0.0)
        total = tl.dot(x, y, total)
        left += BK * a_step
        right += BK * b_step
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + rows[:, None] * c_row + columns[None, :] * c_column, total.to(c.dtype.element_ty), inside)


def matmul(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """The product, and what the launch returned."""
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    launch = _matmul[lambda x: (triton.cdiv(m, x["BM"]) * triton.cdiv(n, x["BN"]),)]
    return c, launch(a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride(), GROUP=8)


@triton.autotune(
    _configs("BM BN", *product((128, 64), (128, 64, 32), (8, 4), (2, 3, 4))), key=["length", "D", "CAUSAL"]
)
@triton.jit
def _attention(q, k, v, out, scale, heads, length, batch_stride, head_stride, row_stride,
               D: tl.constexpr, CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    pair = tl.program_id(1).to(tl.int64)
    start = pair // heads * batch_stride + pair % heads * head_stride
    rows, steps, features = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, D)
    own = start + rows[:, None] * row_stride + features[None, :]
    queries = tl.load(q + own, mask=rows[:, None] < length, other=0.0)
    keys = k + start + steps[None, :] * row_stride + features[:, None]
    values = v + start + steps[:, None] * row_stride + features[None, :]
    peak = tl.full((BM,), float("-inf"), tl.float32)
    weight, total = tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for first in range(0, min((tl.program_id(0) + 1) * BM, length) if CAUSAL else length, BN):
        present = first + steps < length
        scores = tl.dot(queries, tl.load(keys, mask=present[None, :], other=0.0)) * (
            scale * 1.4426950408889634
        )
        seen = present[None, :] & (first + steps[None, :] <= rows[:, None]) if CAUSAL else present[None, :]
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        weight = weight * decay + tl.sum(weights, 1)
        block = tl.load(values, mask=present[:, None], other=0.0)
        total = tl.dot(weights.to(block.dtype), block, total * decay[:, None])
        peak = higher
        keys += BN * row_stride
        values += BN * row_stride
    tl.store(out + own, (total / weight[:, None]).to(out.dtype.element_ty), mask=rows[:, None] < length)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> tuple[torch.Tensor, Any]:
    """The output for [batch, heads, length, features] with equal strides, and what the launch returned."""
    (batch, heads, length, features), out = q.shape, torch.empty_like(q)
    launch = _attention[lambda x: (triton.cdiv(length, x["BM"]), batch * heads)]
    return out, launch(
        q, k, v, out, features**-0.5, heads, length, *q.stride()[:3], D=features, CAUSAL=causal
    )
