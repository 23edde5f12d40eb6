"""What each case of `tools/bench/triton_libraries.py` computes, in plain PyTorch."""

import torch
from torch.nn import functional as F


def rms(x, eps=1e-6):
    return x * x.square().mean(-1, keepdim=True).add(eps).rsqrt()


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def rope(q, k, cos, sin):
    return turned(q, cos, sin), turned(k, cos, sin)


def sectioned_rope(q, k, cos, sin, sections):
    cos, sin = (
        torch.cat([x[n % 3] for n, x in enumerate(y.split(sections * 2, -1))], -1) for y in (cos, sin)
    )
    return rope(q, k, cos, sin)


def complex_rope(q, k, turns):
    pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (q, k))
    return [torch.view_as_real(x * turns[:, None]).flatten(-2) for x in pairs]


def jsd(log_q, log_p):
    log_m = torch.logaddexp(log_q, log_p) - torch.tensor(2.0).log()
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2 / len(log_q)


def entropy_and_tvd(student, teacher, labels):
    distance = (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2
    return F.cross_entropy(student, labels, reduction="none"), distance * (labels >= 0)


def experts(x, up, down, chosen, scores):
    gate, value = torch.einsum("th,tkih->tki", x, up[chosen.long()]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * value, down[chosen.long()], scores)


def neighbourhood(q, k, v, size):
    places = torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, (places[:, None] - places).abs() <= size // 2)


def grpo(logits, old, reference, tokens, advantages, mask, temperature, beta, low, high, _):
    new = (logits[:, :-1] / temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    ratio, gap = (new - old).exp(), reference - new
    loss = -torch.minimum(ratio * advantages[:, None], ratio.clamp(1 - low, 1 + high) * advantages[:, None])
    return (((loss + beta * (gap.exp() - gap - 1)) * mask).sum(-1) / mask.sum(-1)).mean()


def score_centering(x, weight, tokens, _, advantages, __, best, likely):
    """The sampler's tail is taken to be proportional to the model's."""
    logs = F.linear(x, weight).log_softmax(-1)
    head = logs.gather(-1, best)
    tail = (1 - likely.exp().sum(-1, keepdim=True)) / (1 - head.exp().sum(-1, keepdim=True))
    expected = ((likely.exp() - tail * head.exp()).detach() * head).sum(-1)
    expected += (tail * logs.exp() * logs).sum(-1).detach()
    return (-advantages[:, None] * (logs.gather(-1, tokens[..., None])[..., 0] - expected)).mean()


def mixing(x, phi, bias, before, after, across, _, rounds, eps, floor, sinkhorn_eps, factor):
    n = x.shape[1]
    parts = zip((rms(x.flatten(1), eps) @ phi).split([n, n, n * n], -1), bias.split([n, n, n * n]))
    before, after, across = (mix * scale + b for (mix, b), scale in zip(parts, (before, after, across)))
    matrix = across.unflatten(-1, (n, n)).softmax(-1) + sinkhorn_eps
    for axis in [-2, *[-1, -2] * (rounds - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + sinkhorn_eps)
    return before.sigmoid() + floor, after.sigmoid() * factor, matrix


def multi_token(scores, weight, *_):
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return F.conv2d(F.pad(weights, (1, 1, 2, 0)), weight).masked_fill(hidden, 0)


def sparsemax(x, _):
    ordered, counts = x.sort(-1, descending=True).values, torch.arange(1, x.shape[-1] + 1)
    return (x - ((ordered.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)).relu()


def packed_matmul(a, b):
    return (a.long() @ torch.cat([(b >> shift & 3).long() - 1 for shift in (0, 2, 4, 6)])).int()


def linear_attention(q, k, v, decays, state):
    outputs = []
    for t in range(q.shape[1]):
        state = state * decays[:, t, ..., None].exp() + k[:, t, ..., None] * v[:, t, :, None]
        outputs.append((q[:, t, ..., None] * state).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5, state


def delta_rule(q, k, v, decays, beta, state):
    outputs = []
    for t in range(q.shape[1]):
        state = state * decays[:, t, :, None, None].exp()
        error = (v[:, t] - (k[:, t, ..., None] * state).sum(-2)) * beta[:, t, :, None]
        state = state + k[:, t, ..., None] * error[:, :, None]
        outputs.append((q[:, t, ..., None] * state).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5, state


REFERENCES = {
    "attention residuals": lambda v, q, w, eps: (((rms(v, eps) * w) @ q).softmax(0)[..., None] * v).sum(0),
    "cross entropy": lambda x, labels, *rest: F.cross_entropy(x, labels, label_smoothing=rest[-1]),
    "cross entropy and TVD": entropy_and_tvd,
    "vocabulary-parallel cross entropy": lambda x, y, *_: F.cross_entropy(x.mT, y, reduction="none"),
    "DyT": lambda x, alpha, gamma, beta: (alpha * x).tanh() * gamma + beta,
    "embedding": lambda table, rows: table[rows],
    "int8 by int2 matmul": packed_matmul,
    "add and RMSNorm": lambda x, residual, w, eps: (rms(x + residual, eps) * w, x + residual),
    "linear and cross entropy": lambda x, w, labels: F.cross_entropy(x @ w.T, labels),
    "linear and JSD": lambda x, w, y, v: jsd((x @ w.T).log_softmax(-1), (y @ v.T).log_softmax(-1)),
    "linear and KL divergence": lambda x, w, p: F.kl_div((x @ w.T).log_softmax(-1), p, reduction="batchmean"),
    "linear and score centering": score_centering,
    "mixture of experts": experts,
    "neighbourhood attention": neighbourhood,
    "GeGLU": lambda a, b: F.gelu(a, approximate="tanh") * b,
    "GroupNorm": lambda x, w, b, _, groups, eps: F.group_norm(x, groups, w, b, eps),
    "GRPO": grpo,
    "JSD": jsd,
    "KL divergence": lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
    "LayerNorm": lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
    "Llama 4 RoPE": complex_rope,
    "mHC coefficients": mixing,
    "mHC before a layer": lambda x, weights: (x * weights[..., None]).sum(1),
    "mHC after a layer": lambda x, y, after, across: across @ x + after[..., None] * y[:, None],
    "MLP": lambda x, gate, up, down: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T,
    "modulated RMSNorm": lambda x, w, scale, shift, eps: (
        rms(x, eps) * w * (1 + scale[:, None]) + shift[:, None]
    ),
    "multi-token attention": multi_token,
    "PolyNorm": lambda x, w, b, eps: sum(w[3 - n] * rms(x**n, eps) for n in (1, 2, 3)) + b,
    "Qwen2-VL RoPE": sectioned_rope,
    "squared ReLU": lambda x: x.relu().square(),
    "RMSNorm": lambda x, w, eps: rms(x, eps) * w,
    "RoPE": rope,
    "strided RoPE": lambda q, k, cos, sin, *_: rope(q, k, cos, sin),
    "softmax": lambda x: x.softmax(-1),
    "sparsemax": sparsemax,
    "SwiGLU": lambda a, b: F.silu(a) * b,
    "SwiGLU of one tensor": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "TVD": lambda p, q: (p - q).abs().sum() / 2 / len(p),
    "gated linear attention": linear_attention,
    "gated delta rule": delta_rule,
}
