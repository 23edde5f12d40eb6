"""The `decoders` suite: chains of small dependent kernels, merged into one and not, in bf16."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, scaled_dot_product_attention

from . import networks
from .models import gated_mlp, rms_norm, rotate
from .workloads import BenchWorkload, Case

GIGABYTES = 40


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    cache_length: int = 1024


SIZES = {"1b": Llama(16, 2048, 8192), "8b": Llama(32, 4096, 14336)}


def _weight(rows: int, columns: int, dtype: torch.dtype) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.randn(rows, columns, dtype=dtype) * columns**-0.5)


class _Layer(torch.nn.Module):
    def __init__(self, size: Llama, batch: int, dtype: torch.dtype) -> None:
        super().__init__()
        head, self.heads = size.width // size.heads, [size.heads, size.key_heads, size.key_heads]
        self.qkv = _weight(sum(self.heads) * head, size.width, dtype)
        self.out = _weight(size.width, size.width, dtype)
        self.gate, self.up = (_weight(size.hidden, size.width, dtype) for _ in range(2))
        self.down = _weight(size.width, size.hidden, dtype)
        self.before, self.between = (
            torch.nn.Parameter(torch.ones(size.width, dtype=dtype)) for _ in range(2)
        )
        shape = batch, size.key_heads, size.cache_length, head
        self.keys, self.values = (torch.nn.Buffer(torch.randn(shape, dtype=dtype)) for _ in range(2))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        projected = linear(rms_norm(x, self.before), self.qkv).unflatten(-1, (sum(self.heads), -1))
        q, k, v = projected.transpose(1, 2).split(self.heads, 1)
        self.keys[:, :, position], self.values[:, :, position] = rotate(k, cos, sin), v
        # The query heads of one group are rows of one matrix, so that no key is repeated.
        q = rotate(q, cos, sin).reshape(len(x), self.heads[1], -1, q.shape[-1])
        x = x + linear(
            scaled_dot_product_attention(q, self.keys, self.values, mask).reshape(x.shape), self.out
        )
        return x + gated_mlp(rms_norm(x, self.between), self.gate, self.up, self.down)


class Decoder(torch.nn.Module):
    """One step of decoding by a Llama with a static cache, in plain PyTorch."""

    def __init__(self, size: Llama, batch: int, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(_Layer(size, batch, dtype) for _ in range(size.layers))
        self.words = _weight(size.vocabulary, size.width, dtype)
        self.last = torch.nn.Parameter(torch.ones(size.width, dtype=dtype))
        pairs = size.width // size.heads // 2
        angles = torch.arange(size.cache_length)[:, None] * 5e5 ** -(torch.arange(pairs) / pairs)
        self.angles = torch.nn.Buffer(angles.repeat(1, 2))

    def forward(self, ids: Tensor, position: Tensor) -> Tensor:
        x, angles = embedding(ids, self.words), self.angles[position]
        mask = torch.arange(len(self.angles), device=ids.device)[None] <= position
        for layer in self.layers:
            x = layer(x, position, angles.cos().to(x.dtype), angles.sin().to(x.dtype), mask)
        return linear(rms_norm(x, self.last), self.words)


def _step(size: Llama, batch: int) -> BenchWorkload:
    inputs = torch.randint(size.vocabulary, (batch, 1)), torch.tensor([size.cache_length - 24])
    return BenchWorkload(Decoder(size, batch), inputs, merged=True)


def recurrent(xs: Tensor, state: Tensor, weight: Tensor) -> Tensor:
    for x in xs.unbind():
        state = torch.tanh(x + state @ weight)
    return state


def _recurrence(steps: int, batch: int, width: int) -> BenchWorkload:
    inputs = (
        torch.randn(steps, batch, width),
        torch.randn(batch, width),
        torch.randn(width, width) / width**0.5,
    )
    return BenchWorkload(recurrent, tuple(x.bfloat16() for x in inputs), merged=True)


def cases(seed: int) -> dict[str, Case]:
    plain = [("1b", 1), ("1b", 8), ("1b", 32), ("8b", 1), ("8b", 8)]
    return {
        **{f"plain_llama{name}_b{batch}": partial(_step, SIZES[name], batch) for name, batch in plain},
        "transformers_llama1b_b1": lambda: networks.cases(seed)["llama1b_decode_b1"]()._replace(merged=True),
        "recurrent_64_steps": partial(_recurrence, 64, 16, 512),
    }
