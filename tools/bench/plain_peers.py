"""The peers of `plain_kernels` that are written in Triton. Their sizes must be multiples of their blocks."""

# Triton gives annotations a meaning of its own.
# ruff: noqa: ANN001, ANN202
# pyright: reportArgumentType=false, reportCallIssue=false, reportGeneralTypeIssues=false
import torch
import triton  # pyright: ignore[reportMissingImports]
import triton.language as tl  # pyright: ignore[reportMissingImports]
from torch import Tensor


@triton.jit
def _paged_decoding(q, keys, values, table, lengths, out, pages, HEADS: tl.constexpr, G: tl.constexpr,
                    D: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    sequence, head, rows, features = tl.program_id(0), tl.program_id(1), tl.arange(0, 16), tl.arange(0, D)
    own, length = ((sequence * HEADS + head) * G + rows[:, None]) * D + features, tl.load(lengths + sequence)
    queries = tl.load(q + own, mask=rows[:, None] < G, other=0.0)
    peak, weight = tl.full((16, 1), float("-inf"), tl.float32), tl.zeros((16, 1), tl.float32)
    total = tl.zeros((16, D), tl.float32)
    for start in range(0, length, BLOCK):
        token = start + tl.arange(0, BLOCK)
        page = tl.load(table + sequence * pages + token // 16, mask=token < length, other=0).to(tl.int64)
        at = (((page * 16 + token % 16) * HEADS + head) * D)[:, None] + features
        scores = tl.where(token < length, tl.dot(queries, tl.load(keys + at).T) * D**-0.5, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shares, decay = tl.exp(scores - higher), tl.exp(peak - higher)
        weight = weight * decay + tl.sum(shares, 1, keep_dims=True)
        total, peak = tl.dot(shares.to(queries.dtype), tl.load(values + at), total * decay), higher
    tl.store(out + own, (total / weight).to(queries.dtype), mask=rows[:, None] < G)


def paged_decoding(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    out, (heads, features) = torch.empty_like(q), keys.shape[2:]
    sizes = table.shape[1], heads, q.shape[1] // heads, features, 64
    _paged_decoding[len(q), heads](q, keys, values, table, lengths, out, *sizes, num_stages=3)
    return out


@triton.jit
def _expert_matmul(x, weights, rows, experts, y, N: tl.constexpr, K: tl.constexpr):
    slots, columns = tl.program_id(1) * 128 + tl.arange(0, 128), tl.program_id(0) * 256 + tl.arange(0, 256)
    row, expert = tl.load(rows + slots)[:, None], tl.load(experts + tl.program_id(1)).to(tl.int64)
    total = tl.zeros((128, 256), tl.float32)
    for k in range(0, K, 64):
        steps = k + tl.arange(0, 64)
        tokens = tl.load(x + row * K + steps, mask=row >= 0, other=0.0)
        total = tl.dot(tokens, tl.load(weights + expert * N * K + columns * K + steps[:, None]), total)
    tl.store(y + slots[:, None] * N + columns, total.to(y.dtype.element_ty))


def expert_matmul(x: Tensor, weights: Tensor, rows: Tensor, experts: Tensor) -> Tensor:
    y, (n, k) = x.new_empty(len(rows), weights.shape[1]), weights.shape[1:]
    _expert_matmul[n // 256, len(experts)](x, weights, rows, experts, y, n, k, num_warps=8, num_stages=4)
    return y


@triton.jit
def _compose(gain, value, later_gain, later_value):
    return gain * later_gain, value * later_gain + later_value


@triton.jit
def _recurrence_by_scan(a, b, h, LENGTH: tl.constexpr):
    at = tl.program_id(0) * LENGTH + tl.arange(0, LENGTH)
    tl.store(h + at, tl.associative_scan((tl.load(a + at), tl.load(b + at)), 0, _compose)[1])


def recurrence_by_scan(a: Tensor, b: Tensor) -> Tensor:
    _recurrence_by_scan[(len(a),)](a, b, h := torch.empty_like(a), a.shape[1], num_warps=8)
    return h


@triton.jit
def _recurrence_by_steps(a, b, h, length, WIDTH: tl.constexpr):
    first = tl.program_id(1) * length * WIDTH + tl.program_id(0) * 128 + tl.arange(0, 128)
    state = tl.zeros((128,), tl.float32)
    for t in tl.range(0, length, num_stages=8):
        state = tl.load(a + first + t * WIDTH) * state + tl.load(b + first + t * WIDTH)
        tl.store(h + first + t * WIDTH, state)


def recurrence_by_steps(a: Tensor, b: Tensor) -> Tensor:
    _recurrence_by_steps[a.shape[2] // 128, len(a)](a, b, h := torch.empty_like(a), *a.shape[1:])
    return h


@triton.jit
def _histogram(x, counts):
    total = tl.zeros((256,), tl.int32)
    for i in range(0, 16384, 1024):
        total += tl.histogram(tl.load(x + tl.program_id(0) * 16384 + i + tl.arange(0, 1024)), 256)
    tl.atomic_add(counts + tl.arange(0, 256), total, sem="relaxed")


def histogram(x: Tensor) -> Tensor:
    _histogram[(len(x) // 16384,)](x, counts := x.new_zeros(256))
    return counts


@triton.jit
def _dropout(x, y, p, seed):
    a, b, c, d = tl.rand4x(seed, tl.program_id(0) * 512 + tl.arange(0, 512))
    keep, at = (
        tl.join(tl.join(a, b), tl.join(c, d)).reshape(2048) >= p,
        tl.program_id(0) * 2048 + tl.arange(0, 2048),
    )
    tl.store(y + at, tl.where(keep, tl.load(x + at).to(tl.float32) * (1 / (1 - p)), 0).to(y.dtype.element_ty))


def dropout(x: Tensor, p: float, seed: int) -> Tensor:
    _dropout[(len(x) // 2048,)](x, y := torch.empty_like(x), p, seed)
    return y


@triton.jit
def _gated_linear_attention(q, k, v, log_gates, out, length, D: tl.constexpr):
    rows, state = tl.arange(0, 64), tl.zeros((D, D), tl.float32)
    for t in range(0, length, 64):
        at = (tl.program_id(0) * length + t + rows[:, None]) * D + tl.arange(0, D)
        gates, values = tl.load(log_gates + at), tl.load(v + at)
        decay = tl.cumsum(gates, 0)
        queries = (tl.load(q + at) * tl.exp(decay)).to(values.dtype)
        keys = (tl.load(k + at) * tl.exp(-decay)).to(values.dtype)
        scores = tl.where(rows[:, None] >= rows, tl.dot(queries, keys.T), 0).to(values.dtype)
        tl.store(out + at, tl.dot(scores, values, tl.dot(queries, state.to(values.dtype))).to(values.dtype))
        state = tl.dot(keys.T, values, state) * tl.exp(tl.sum(gates, 0))[:, None]


def gated_linear_attention(q: Tensor, k: Tensor, v: Tensor, log_gates: Tensor) -> Tensor:
    out = torch.empty_like(v)
    _gated_linear_attention[(len(q),)](q, k, v, log_gates, out, *q.shape[1:], num_warps=8, num_stages=2)
    return out
