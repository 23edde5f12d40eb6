"""Kernels beyond matmuls and attention, written plainly in the tile language and left untuned.

They are examples of the language as well as the cases of the `language` suite.
"""

# Tiles and arrays have no annotations in the tile language.
# ruff: noqa: ANN001, ANN201, ANN202
# pyright: reportAttributeAccessIssue=false, reportGeneralTypeIssues=false
import math

from ...frontend import language as wl


@wl.kernel
def paged_decoding(q, keys, values, table, lengths, G: wl.Const = 4, D: wl.Const = 128, BLOCK: wl.Const = 64):
    """Attention for one token of each sequence. The caches are [page, 16 tokens, head, D]."""
    out = wl.empty(q.shape, q.dtype)
    for s, head in wl.grid(q.shape[0], keys.shape[2]):
        queries, length = q[s].load((head * G, 0), (G, D)), lengths[s]
        peak, weight, total = wl.full((G, 1), -math.inf), wl.zeros((G, 1)), wl.zeros((G, D))
        for start in range(0, length, BLOCK):
            token = start + wl.arange(BLOCK)
            page = table.gather((s, token // 16), mask=token < length)
            at, present = (page[:, None], token[:, None] % 16, head, wl.arange(D)), token[:, None] < length
            scores = wl.where(token < length, queries @ keys.gather(at, present).T * D**-0.5, -math.inf)
            higher = wl.maximum(peak, scores.max(axis=1, keepdims=True))
            shares, decay = wl.exp(scores - higher), wl.exp(peak - higher)
            weight = weight * decay + shares.sum(axis=1, keepdims=True)
            total, peak = total * decay + shares.astype(q.dtype) @ values.gather(at, present), higher
        out[s].store((head * G, 0), total / weight)
    return out


@wl.kernel
def expert_matmul(x, weights, rows, experts, BM: wl.Const = 128, BN: wl.Const = 256, BK: wl.Const = 64):
    """Multiply gathered rows of `x` by `weights[e].T`. Each BM of `rows` have one expert; -1 pads them."""
    y = wl.empty((rows.shape[0], weights.shape[1]), x.dtype)
    for i, j in wl.grid(y.shape, step=(BM, BN)):
        weight, row = weights[experts[i // BM]], rows.load(i, BM, fill=-1)[:, None]
        total = wl.zeros((BM, BN))
        for k in range(0, x.shape[1], BK):
            column = k + wl.arange(BK)[None, :]
            tokens = x.gather((row, column), mask=(row >= 0) & (column < x.shape[1]))
            total += tokens @ weight.load((j, k), (BN, BK)).T
        y.store((i, j), total)
    return y


def _compose(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@wl.kernel
def recurrence_by_scan(a, b, BLOCK: wl.Const = 2048):
    """h[t] = a[t] * h[t - 1] + b[t], along the last of two axes."""
    h = wl.empty(a.shape, a.dtype)
    for row in wl.grid(a.shape[0]):
        state = wl.f32(0)
        for t in range(0, a.shape[1], BLOCK):
            gains, values = wl.scan(_compose, (a[row].load(t, BLOCK, fill=1), b[row].load(t, BLOCK)))
            values += gains * state
            h[row].store(t, values)
            state = values[-1]
    return h


@wl.kernel
def recurrence_by_steps(a, b, BLOCK: wl.Const = 128):
    """The same along the middle of three axes, one step at a time."""
    h = wl.empty(a.shape, a.dtype)
    for i, c in wl.grid((a.shape[0], a.shape[2]), step=(1, BLOCK)):
        state = wl.zeros(BLOCK)
        for t in range(a.shape[1]):
            state = a[i, t].load(c, BLOCK) * state + b[i, t].load(c, BLOCK)
            h[i, t].store(c, state)
    return h


@wl.kernel
def histogram(x, BINS: wl.Const = 256, BLOCK: wl.Const = 8192):
    counts = wl.empty(BINS, wl.i32, zeroed=True)
    for i in wl.grid(x.shape[0], step=BLOCK):
        counts.store(0, wl.histogram(x.load(i, BLOCK, fill=-1), BINS), combine="add")
    return counts


@wl.kernel
def dropout(x, p, seed, BLOCK: wl.Const = 4096):
    y, scale = wl.empty(x.shape, x.dtype), 1 / (1 - p)
    for i in wl.grid(x.shape[0], step=BLOCK):
        keep = wl.rand(seed, i // 4 + wl.arange(BLOCK // 4), count=4).reshape(BLOCK) >= p
        y.store(i, wl.where(keep, x.load(i, BLOCK).astype(wl.f32) * scale, 0))
    return y


@wl.kernel
def gated_linear_attention(q, k, v, log_gates, D: wl.Const = 128, CHUNK: wl.Const = 64):
    """Causal linear attention on [sequence, token, D], whose state decays by a gate for each key channel."""
    out = wl.empty(v.shape, v.dtype)
    for s in wl.grid(q.shape[0]):
        state = wl.zeros((D, D))
        for t in range(0, q.shape[1], CHUNK):
            queries, keys, values, gates = (x[s].load((t, 0), (CHUNK, D)) for x in (q, k, v, log_gates))
            decay = gates.cumsum(axis=0)
            queries, keys = (queries * wl.exp(decay)).astype(q.dtype), (keys * wl.exp(-decay)).astype(q.dtype)
            scores = wl.where(wl.arange(CHUNK)[:, None] >= wl.arange(CHUNK), queries @ keys.T, 0)
            out[s].store((t, 0), queries @ state.astype(q.dtype) + scores.astype(q.dtype) @ values)
            state = (state + keys.T @ values) * wl.exp(decay[-1])[:, None]
    return out


@wl.kernel
def prefix_sums(x, BLOCK: wl.Const = 8192, WINDOW: wl.Const = 32):
    """A single pass over i32, in which each block looks back over a window of its predecessors at a time.

    A block's word of `status` holds a sum, and below it 1 if that is the block's own, or 2 if of all so far.
    """
    y, blocks = wl.empty(x.shape, x.dtype), wl.cdiv(x.shape[0], BLOCK)
    status, tickets = wl.empty(blocks, wl.i64, zeroed=True), wl.empty(1, wl.i32, zeroed=True)
    for _ in wl.grid(blocks):
        own = tickets.atomic_add(0, 1)
        sums = x.load(own * BLOCK, BLOCK).cumsum()
        total = sums[-1].astype(wl.i64)
        status.atomic("exchange", own, total << 2 | 1)
        before, last, back = wl.i64(0), own - 1, wl.arange(WINDOW)
        while last >= 0:
            words = status.gather(last - back, mask=back <= last, fill=2)
            ready = wl.where(words & 3 == 1, WINDOW, back).min()
            is_done = ((back == ready) & (words & 3 == 2)).any()
            before += wl.where(back < ready + is_done, words >> 2, 0).sum()
            last = -1 if is_done else last - ready
        status.atomic("exchange", own, (before + total) << 2 | 2)
        y.store(own * BLOCK, sums + before.astype(x.dtype))
    return y


@wl.kernel
def column_sums(x, SHARES: wl.Const = 32, ROWS: wl.Const = 16, BLOCK: wl.Const = 256):
    """The rows are divided into shares, and the last block to finish some columns adds up their shares."""
    out, parts = wl.empty(x.shape[1]), wl.empty((SHARES, x.shape[1]))
    finished = wl.empty(wl.cdiv(x.shape[1], BLOCK), wl.i32, zeroed=True)
    for share, j in wl.grid(parts.shape, step=(1, BLOCK)):
        total = wl.zeros(BLOCK)
        for i in range(share * ROWS, x.shape[0], SHARES * ROWS):
            total += x.load((i, j), (ROWS, BLOCK)).sum(axis=0)
        parts[share].store(j, total)
        if finished.atomic_add(j // BLOCK, 1) == SHARES - 1:
            out.store(j, parts.load((0, j), (SHARES, BLOCK)).sum(axis=0))
    return out


@wl.kernel
def adamw(
    weights, gradients, means, squares, step, rate, decay, SHARES: wl.Const = 64, BLOCK: wl.Const = 2048
):
    """One step for lists of vectors, with PyTorch's default betas and epsilon."""
    first, second = rate / (1 - 0.9**step), 1 / (1 - 0.999**step)
    for t, share in wl.grid(len(weights), SHARES):
        w, g, m, v = weights[t], gradients[t], means[t], squares[t]
        for i in range(share * BLOCK, w.shape[0], SHARES * BLOCK):
            weight, gradient = w.load(i, BLOCK) * (1 - rate * decay), g.load(i, BLOCK)
            mean = 0.9 * m.load(i, BLOCK) + 0.1 * gradient
            square = 0.999 * v.load(i, BLOCK) + 0.001 * gradient * gradient
            w.store(i, weight - first * mean / (wl.sqrt(square * second) + 1e-8))
            m.store(i, mean)
            v.store(i, square)
