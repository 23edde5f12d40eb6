"""The `models` suite: layers through `torch.compile`, with warploom's back end against the default one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, linear, scaled_dot_product_attention, silu

from ... import kernels
from ...errors import CompileError
from ...frontend.torch_backend import backend, leftovers
from .contest import Check, Contestant, Inputs, compared, contest, normal, rotating
from .report import Row, with_progress
from .sources import HEAD, HEADS, HIDDEN, KEY_HEADS, WIDTH

TOKENS, FEW_TOKENS = 4096, 16
ERROR_FACTOR = 1.5  # How many times eager PyTorch's error against f32 is allowed.

Tensor = torch.Tensor


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return linear(silu(linear(x, gate)) * linear(x, up), down)


def llama_layer(x: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> Tensor:
    first_norm, second_norm, *projections, output, gate, up, down = weights
    normed = rms_norm(x, first_norm)
    q, k, v = (linear(normed, weight).unflatten(-1, (-1, HEAD)).transpose(1, 2) for weight in projections)
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + linear(mixed.transpose(1, 2).flatten(2), output)
    return x + gated_mlp(rms_norm(x, second_norm), gate, up, down)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return gelu(linear(x, weight, bias))


def decomposed_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.mT * HEAD**-0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(hidden, float("-inf")).float().softmax(-1).to(v.dtype) @ v


def _weight(rows: int, columns: int) -> Tensor:
    return normal(rows, columns) * columns**-0.5


def _mlp_weights() -> Inputs:
    return _weight(HIDDEN, WIDTH), _weight(HIDDEN, WIDTH), _weight(WIDTH, HIDDEN)


def _layer_inputs(tokens: int) -> Inputs:
    angles = normal(tokens, HEAD // 2).repeat(1, 2)
    norms = [1 + normal(WIDTH) / 8 for _ in range(2)]
    projections = [_weight(heads * HEAD, WIDTH) for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)]
    return normal(1, tokens, WIDTH), angles.cos(), angles.sin(), *norms, *projections, *_mlp_weights()


class ModelCase(NamedTuple):
    name: str
    function: Contestant
    inputs: Callable[[], Inputs]
    peer: tuple[str, Contestant] | None = None
    """The peer to compare with, if it is not `torch.compile`."""

    def __str__(self) -> str:
        return self.name


CASES = [
    *(
        ModelCase(f"Llama layer, {n} tokens", llama_layer, partial(_layer_inputs, n))
        for n in (TOKENS, FEW_TOKENS)
    ),
    ModelCase(
        "linear, bias, GELU",
        linear_gelu,
        lambda: (normal(TOKENS, WIDTH), _weight(HIDDEN, WIDTH), normal(HIDDEN)),
    ),
    ModelCase("gated MLP", gated_mlp, lambda: (normal(TOKENS, WIDTH), *_mlp_weights())),
    ModelCase(
        "decomposed attention",
        decomposed_attention,
        lambda: tuple(normal(1, HEADS, TOKENS, HEAD) for _ in range(3)),
        ("kernels.attention", partial(kernels.attention, causal=True)),
    ),
]


def as_good_as_eager(function: Contestant, inputs: Inputs) -> Check:
    exact = function(*(x.float() for x in inputs))

    def error(output: Tensor) -> float:
        return float((output.float() - exact).norm() / exact.norm())

    eager = error(function(*inputs))

    def check(output: Tensor) -> str | None:
        if error(output) <= ERROR_FACTOR * eager:
            return None
        return f"the error against f32 is {error(output):.3g}, and eager PyTorch's is {eager:.3g}"

    return check


def _all_in_warploom(function: Contestant) -> Contestant:
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    leftovers(clear=True)

    def call(*inputs: Tensor) -> Tensor:
        output = compiled(*inputs)
        if left := leftovers():
            raise CompileError(f"{left[0].op} was left to PyTorch: {left[0].reason}")
        return output

    return call


def row(case: ModelCase, quick: bool) -> Row:
    inputs = rotating(case.inputs)
    default = ("torch.compile", torch.compile(case.function, fullgraph=True, dynamic=False))
    name, peer = case.peer or (("eager", case.function) if quick else default)
    contestants = {"peer": peer, "warploom": _all_in_warploom(case.function)}
    scores = contest(contestants, inputs, as_good_as_eager(case.function, inputs[0]), quick)
    return compared(f"{case}, against {name}", scores, 1, "calls/s", {"ratio": ("warploom", "peer")})


def rows(quick: bool) -> Iterator[Row]:
    for case in with_progress("models", CASES):
        yield row(case, quick)
