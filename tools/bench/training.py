"""The `training` suite: the forward and backward passes of layers, and of a small GPT, in bf16."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .workloads import BenchWorkload, Case

GIGABYTES = 16


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        x = x + self.project(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class SmallGpt(nn.Module):
    """Gives the loss of predicting each token from those before it."""

    def __init__(
        self, words: int, length: int, width: int, layers: int, heads: int, checkpointed: bool = False
    ) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.head, self.checkpointed = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words)),
            checkpointed,
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens[:, :-1]) + self.places
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens[:, 1:].flatten())


def _gpt(checkpointed: bool) -> BenchWorkload:
    model = SmallGpt(50304, 1024, 768, 6, 12, checkpointed).bfloat16()
    return BenchWorkload(model, (torch.randint(50304, (8, 1025)),), trained=model)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _weight(*shape: int) -> Tensor:
    return _normal(*shape) / 48


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _trained(function: Callable[..., Tensor], *inputs: Tensor) -> BenchWorkload:
    """Every float gets a gradient. The loss weighs the result by noise, so that no gradient is a constant."""
    inputs = tuple(nn.Parameter(x) if x.is_floating_point() else x for x in inputs)
    noise, parameters = (
        torch.randn_like(function(*inputs)),
        nn.ParameterList(x for x in inputs if x.requires_grad),
    )
    return BenchWorkload(lambda *xs: (function(*xs) * noise).float().sum(), inputs, trained=parameters)


def _attention(batch: int, heads: int, key_heads: int, length: int, dim: int, causal: bool) -> BenchWorkload:
    function = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=key_heads != heads)
    return _trained(function, *(_normal(batch, n, length, dim) for n in (heads, key_heads, key_heads)))


def _capped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    ahead = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    scores = torch.tanh(q @ k.mT / 400) * 50
    return scores.masked_fill((ahead < 0) | (ahead > 1024), -torch.inf).softmax(-1) @ v


def _convolution(channels: int, filters: int, size: int, stride: int) -> BenchWorkload:
    def block(x: Tensor, weight: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(F.conv2d(x, weight, None, stride, 1), None, None, gain, bias, True).relu()

    images, weight = _normal(64, channels, size, size), _weight(filters, channels, 3, 3)
    return _trained(block, _channels_last(images), _channels_last(weight), _normal(filters), _normal(filters))


def cases(seed: int) -> dict[str, Case]:
    return {
        "attention_128_causal": partial(_attention, 4, 16, 16, 4096, 128, True),
        "attention_128_full": partial(_attention, 4, 16, 16, 4096, 128, False),
        "attention_64_causal": partial(_attention, 16, 12, 12, 1024, 64, True),
        "attention_shared_keys": partial(_attention, 2, 32, 8, 4096, 128, True),
        "attention_written_out": lambda: _trained(
            _capped_attention, *(_normal(2, 8, 4096, 128) for _ in "qkv")
        ),
        "gated_mlp": lambda: _trained(
            lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
            *(_normal(8192, 2048), _weight(8192, 2048), _weight(8192, 2048), _weight(2048, 8192)),
        ),
        "linear_bias_gelu": lambda: _trained(
            lambda *xs: F.gelu(F.linear(*xs)), _normal(32768, 768), _weight(3072, 768), _normal(3072)
        ),
        "layer_norm": lambda: _trained(
            lambda x, *rest: F.layer_norm(x, [1024], *rest),
            _normal(65536, 1024),
            _normal(1024),
            _normal(1024),
        ),
        "head_and_loss": lambda: _trained(
            lambda x, weight, labels: F.cross_entropy(F.linear(x, weight).float(), labels),
            *(_normal(8192, 768), _weight(50257, 768), torch.randint(50257, [8192])),
        ),
        "embedding": lambda: _trained(F.embedding, torch.randint(32000, [32768]), _normal(32000, 2048)),
        "experts": lambda: _trained(
            torch.ops.aten._grouped_mm,
            _normal(16384, 2048),
            _weight(8, 2048, 4096),
            torch.arange(2048, 16385, 2048).int(),
        ),
        "conv_norm_relu": partial(_convolution, 128, 128, 28, 1),
        "conv_norm_relu_strided": partial(_convolution, 128, 256, 56, 2),
        "max_pool": lambda: _trained(
            lambda x: F.max_pool2d(x, 3, 2, 1), _channels_last(_normal(64, 64, 112, 112))
        ),
        "small_gpt": partial(_gpt, False),
        "small_gpt_checkpointed": partial(_gpt, True),
    }
