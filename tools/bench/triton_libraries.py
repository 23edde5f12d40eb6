"""Calls of Liger-Kernel's ops and of flash-linear-attention's, whose kernels are written in Triton.

A case makes its tensors on PyTorch's default device, and imports its library only when it is built.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

EPS = 1e-6
STREAMS, EXPERTS, CHOSEN, TAPS = 4, 8, 2, 3


class Sizes(NamedTuple):
    """The defaults are those of Llama 3 8B."""

    batch: int = 2
    length: int = 2048
    hidden: int = 4096
    inner: int = 14336
    vocabulary: int = 128256
    heads: int = 32
    key_heads: int = 8
    head: int = 128
    dtype: torch.dtype = torch.bfloat16

    @property
    def rows(self) -> int:
        return self.batch * self.length

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        """A random tensor that requires a gradient."""
        return (torch.randn(shape) * scale).to(dtype or self.dtype).requires_grad_()

    def activations(self, width: int | None = None) -> Tensor:
        return self.normal(self.batch, self.length, width or self.hidden)

    def weights(self, *shape: int) -> Tensor:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def logits(self) -> Tensor:
        return self.normal(self.rows, self.vocabulary)

    def labels(self) -> Tensor:
        """Every seventh is ignored."""
        return torch.randint(self.vocabulary, (self.rows,)).masked_fill(
            torch.arange(self.rows) % 7 == 3, -100
        )

    def distribution(self, log: bool = False) -> Tensor:
        return (torch.log_softmax if log else torch.softmax)(self.logits().detach(), -1)

    def head_of(self, heads: int) -> Tensor:
        return self.normal(self.batch, self.length, heads, self.head)

    def last_layer(self) -> tuple[Tensor, Tensor]:
        return self.normal(self.rows, self.hidden), self.weights(self.vocabulary, self.hidden)


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]

    def step(self, cotangents: list[Tensor]) -> list[Tensor]:
        """Run forward and backward, and return the outputs and then the gradients.

        An empty list of `cotangents` is filled with random ones. The op may overwrite them and its inputs.
        """
        outputs = [x for x in tree_leaves(self.function(*self.arguments)) if isinstance(x, Tensor)]
        trained = [x for x in self.arguments if isinstance(x, Tensor) and x.requires_grad]
        losses = [x for x in outputs if x.requires_grad]
        if not cotangents:
            cotangents += [torch.randn(x.shape, device=x.device).to(x.dtype) for x in losses]
        gradients = torch.autograd.grad(losses, trained, cotangents) if trained else ()
        return [x.detach() for x in (*outputs, *gradients)]


def _liger(path: str, *arguments: Any, outputs: int | None = None) -> Call:
    """A call of an autograd function, as "module.Class". Only the first `outputs` of its results are kept."""
    module, _, name = path.rpartition(".")
    apply = getattr(import_module(f"liger_kernel.ops.{module}"), name).apply
    return Call((lambda *given: apply(*given)[:outputs]) if outputs else apply, arguments)


def _rotations(s: Sizes, *leading: int) -> tuple[Tensor, ...]:
    angles = torch.randn(*leading, s.length, s.head // 2).repeat(*[1] * len(leading), 1, 2)
    q, k = (s.head_of(heads).detach().transpose(1, 2).requires_grad_() for heads in (s.heads, s.key_heads))
    return q, k, angles.cos().to(s.dtype), angles.sin().to(s.dtype)


def _strided_rope(s: Sizes) -> Call:
    cos, sin = _rotations(s)[2:]
    return _liger(
        "rope.LigerStridedRopeFunction", s.head_of(s.heads), s.head_of(s.key_heads), cos, sin, s.head, 1
    )


def _llama4_rope(s: Sizes) -> Call:
    turns = torch.polar(torch.ones(s.length, s.head // 2), torch.randn(s.length, s.head // 2))
    return _liger("llama4_rope.LigerLlama4RopeFunction", s.head_of(s.heads), s.head_of(s.key_heads), turns)


def _experts(s: Sizes) -> Call:
    scores, chosen = torch.randn(s.rows, EXPERTS).softmax(-1).topk(CHOSEN)
    weights = s.weights(EXPERTS, 2 * s.inner, s.hidden), s.weights(EXPERTS, s.hidden, s.inner)
    routing = chosen.int(), scores.to(s.dtype).requires_grad_()
    return _liger("fused_moe.LigerFusedMoEFunction", s.normal(s.rows, s.hidden), *weights, *routing)


def _grpo(s: Sizes) -> Call:
    shape = s.batch, s.length
    old, reference = (torch.randn(shape) * 0.1 - torch.tensor(s.vocabulary).log() for _ in range(2))
    tokens, mask = torch.randint(s.vocabulary, shape), (torch.rand(shape) < 0.9).int()
    logits = s.normal(s.batch, s.length + 1, s.vocabulary)
    arguments = logits, old, reference, tokens, torch.randn(s.batch), mask, 0.9, 0.04, 0.2, 0.4, False
    return _liger("grpo_loss.GrpoLossFunction", *arguments, outputs=1)


def _score_centering(s: Sizes) -> Call:
    shape = s.batch, s.length
    likely, best = (x.unflatten(0, shape) for x in s.distribution(log=True).float().topk(CHOSEN))
    sampled = best[..., 0].clone(), torch.ones(shape), torch.randn(s.batch), likely[..., 0].clone()
    path = "fused_linear_score_centering.LigerFusedLinearScoreCenteringFunction"
    return _liger(path, s.activations(), s.weights(s.vocabulary, s.hidden), *sampled, best, likely, outputs=1)


def _mixing(s: Sizes) -> Call:
    count, wide = STREAMS * (STREAMS + 2), torch.float32
    x, phi = s.normal(s.rows, STREAMS, s.head), s.normal(STREAMS * s.head, count, scale=0.05)
    factors = [s.normal(count, dtype=wide), *(s.normal(dtype=wide) for _ in range(3))]
    return _liger("mhc.LigerMHCCoeffsFunction", x, phi, *factors, True, 3, EPS, 0.0, EPS, 2.0)


def _streams(s: Sizes, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [s.normal(s.rows, *shape, dtype=torch.float32) for shape in shapes]


def _scores(s: Sizes) -> Tensor:
    return s.normal(s.batch, s.key_heads, s.length, s.length)


def _sparsemax(s: Sizes) -> Call:
    """No score may equal its row's threshold, where the gradient jumps and a division's last bit decides it.

    The scores' distances above the threshold add up to 1, which multiples of 3/32 cannot do.
    """
    scores = (s.activations().detach() * 10).round() * (3 / 32)
    return _liger("sparsemax.LigerSparsemaxFunction", scores.requires_grad_(), -1)


def _embedding(s: Sizes) -> Call:
    """Few tokens repeat. The gradient is a sum in bf16 by atomics, and a long one depends on their order."""
    table, tokens = s.weights(s.vocabulary, s.hidden), torch.randint(s.vocabulary, (s.rows,))
    return _liger("experimental.embedding.LigerEmbeddingFunction", table, tokens)


def _packed_matmul(s: Sizes) -> Call:
    a = torch.randint(-128, 128, (s.rows, 8 * s.hidden), dtype=torch.int8)
    b = torch.randint(256, (2 * s.hidden, s.hidden), dtype=torch.uint8)
    return Call(import_module("liger_kernel.ops.experimental.mm_int8int2").matmul, (a, b))


def _decays(s: Sizes, *shape: int) -> Tensor:
    return (functional.logsigmoid(torch.randn(s.batch, s.length, s.heads, *shape)) / 16).requires_grad_()


def _state(s: Sizes) -> Tensor:
    return s.normal(s.batch, s.heads, s.head, s.head, dtype=torch.float32)


def _gated_linear_attention(s: Sizes) -> Call:
    chunk = import_module("fla.ops.gla").chunk_gla
    arguments = *(s.head_of(s.heads) for _ in range(3)), _decays(s, s.head), _state(s)
    return Call(lambda *x: chunk(*x[:4], initial_state=x[4], output_final_state=True), arguments)


def _gated_delta_rule(s: Sizes) -> Call:
    chunk = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    q, k = (functional.normalize(s.head_of(s.heads).detach(), dim=-1).requires_grad_() for _ in range(2))
    beta = torch.rand(s.batch, s.length, s.heads).to(s.dtype).requires_grad_()
    arguments = q, k, s.head_of(s.heads), _decays(s), beta, _state(s)
    return Call(lambda *x: chunk(*x[:5], initial_state=x[5], output_final_state=True), arguments)


LIGER: dict[str, Callable[[Sizes], Call]] = {
    "attention residuals": lambda s: _liger(
        "attn_res.LigerAttnResFunction",
        s.normal(STREAMS, s.batch, s.length, s.hidden),
        s.weights(s.hidden),
        s.normal(s.hidden),
        EPS,
    ),
    "cross entropy": lambda s: _liger(
        "cross_entropy.LigerCrossEntropyFunction", s.logits(), s.labels(), None, -100, 0.0, 0.1, outputs=1
    ),
    "cross entropy and TVD": lambda s: _liger(
        "fused_ce_tvd.LigerFusedCETVDFunction", s.logits(), s.logits().detach(), s.labels()
    ),
    "vocabulary-parallel cross entropy": lambda s: _liger(
        "vocab_parallel_cross_entropy.LigerVocabParallelCEFunction",
        s.activations(s.vocabulary),
        s.labels().view(s.batch, -1),
        None,
        -100,
        0.0,
        "pytorch",
        "global",
    ),
    "DyT": lambda s: _liger(
        "dyt.LigerDyTFunction", s.activations(), s.normal(1), s.normal(s.hidden), s.normal(s.hidden)
    ),
    "embedding": _embedding,
    "int8 by int2 matmul": _packed_matmul,
    "add and RMSNorm": lambda s: _liger(
        "fused_add_rms_norm.LigerFusedAddRMSNormFunction",
        s.activations(),
        s.activations(),
        s.normal(s.hidden),
        EPS,
    ),
    "linear and cross entropy": lambda s: _liger(
        "fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction",
        *s.last_layer(),
        s.labels(),
        outputs=1,
    ),
    "linear and JSD": lambda s: _liger(
        "fused_linear_jsd.LigerFusedLinearJSDFunction", *s.last_layer(), *(x.detach() for x in s.last_layer())
    ),
    "linear and KL divergence": lambda s: _liger(
        "fused_linear_kl_div.LigerFusedLinearKLDivFunction", *s.last_layer(), s.distribution()
    ),
    "linear and score centering": _score_centering,
    "mixture of experts": _experts,
    "neighbourhood attention": lambda s: _liger(
        "fused_neighborhood_attention.LigerFusedNeighborhoodAttentionFunction",
        *(s.normal(s.batch, s.key_heads, s.length, s.head) for _ in range(3)),
        7,
    ),
    "GeGLU": lambda s: _liger("geglu.LigerGELUMulFunction", s.activations(s.inner), s.activations(s.inner)),
    "GroupNorm": lambda s: _liger(
        "group_norm.LigerGroupNormFunction",
        s.normal(s.batch, s.heads, s.length),
        s.normal(s.heads),
        s.normal(s.heads),
        s.heads,
        s.key_heads,
        EPS,
    ),
    "GRPO": _grpo,
    "JSD": lambda s: _liger(
        "jsd.LigerJSDFunction", s.distribution(log=True).requires_grad_(), s.distribution(log=True)
    ),
    "KL divergence": lambda s: _liger(
        "kl_div.LigerKLDivLossFunction", s.distribution(log=True).requires_grad_(), s.distribution()
    ),
    "LayerNorm": lambda s: _liger(
        "layer_norm.LigerLayerNormFunction", s.activations(), s.normal(s.hidden), s.normal(s.hidden), EPS
    ),
    "Llama 4 RoPE": _llama4_rope,
    "mHC coefficients": _mixing,
    "mHC before a layer": lambda s: _liger(
        "mhc.LigerMHCPreFunction", s.normal(s.rows, STREAMS, s.hidden), *_streams(s, (STREAMS,))
    ),
    "mHC after a layer": lambda s: _liger(
        "mhc.LigerMHCPostResFunction",
        s.normal(s.rows, STREAMS, s.hidden),
        s.normal(s.rows, s.hidden),
        *_streams(s, (STREAMS,), (STREAMS, STREAMS)),
    ),
    "MLP": lambda s: _liger(
        "mlp.LigerMLPFunction",
        s.activations(),
        s.weights(s.inner, s.hidden),
        s.weights(s.inner, s.hidden),
        s.weights(s.hidden, s.inner),
    ),
    "modulated RMSNorm": lambda s: _liger(
        "modulated_rms_norm.LigerModulatedRMSNormFunction",
        s.activations(),
        s.normal(s.hidden),
        s.normal(s.batch, s.hidden),
        s.normal(s.batch, s.hidden),
        EPS,
    ),
    "multi-token attention": lambda s: _liger(
        "multi_token_attention.LigerMultiTokenAttentionFunction",
        _scores(s),
        s.normal(s.key_heads, s.key_heads, TAPS, TAPS),
        None,
        1,
        1,
    ),
    "PolyNorm": lambda s: _liger(
        "poly_norm.LigerPolyNormFunction", s.activations(), s.normal(3), s.normal(), EPS
    ),
    "Qwen2-VL RoPE": lambda s: _liger(
        "qwen2vl_mrope.LigerQwen2VLMRopeFunction",
        *_rotations(s, 3, s.batch),
        [s.head // 8, s.head // 8, s.head // 4],
    ),
    "squared ReLU": lambda s: _liger("relu_squared.LigerReLUSquaredFunction", s.activations(s.inner)),
    "RMSNorm": lambda s: _liger("rms_norm.LigerRMSNormFunction", s.activations(), s.normal(s.hidden), EPS),
    "RoPE": lambda s: _liger("rope.LigerRopeFunction", *_rotations(s, 1)),
    "strided RoPE": _strided_rope,
    "softmax": lambda s: _liger("softmax.LigerSoftmaxFunction", s.activations()),
    "sparsemax": _sparsemax,
    "SwiGLU": lambda s: _liger("swiglu.LigerSiLUMulFunction", s.activations(s.inner), s.activations(s.inner)),
    "SwiGLU of one tensor": lambda s: _liger(
        "swiglu.LigerFusedGateUpSiLUMulFunction", s.normal(s.rows, 2 * s.inner)
    ),
    "TVD": lambda s: _liger("tvd.LigerTVDLossFunction", s.distribution().requires_grad_(), s.distribution()),
}
LINEAR_ATTENTION: dict[str, Callable[[Sizes], Call]] = {
    "gated linear attention": _gated_linear_attention,
    "gated delta rule": _gated_delta_rule,
}


def built(name: str, sizes: Sizes, device: str) -> Call:
    """The same tensors every time."""
    torch.manual_seed(0)
    with torch.device(device):
        return (LIGER | LINEAR_ATTENTION)[name](sizes)
