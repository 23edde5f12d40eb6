"""The `graphs` suite: small PyTorch graphs, each of which stands for a kind of work. Most are in bf16."""

# pyright: reportPrivateImportUsage=false

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .workloads import BenchWorkload, Case

GIGABYTES = 5

Input = Callable[[], Tensor]


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Input:
    return lambda: torch.randn(shape, dtype=dtype)


def _weight(*shape: int) -> Input:
    """Make weights small enough that a dot product of a few thousand terms stays near 1."""
    return lambda: _normal(*shape)() / 48


def _below(high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Input:
    return lambda: torch.randint(high, shape, dtype=dtype)


def _channels_last(make: Input) -> Input:
    return lambda: make().contiguous(memory_format=torch.channels_last)


def _case(function: Callable[..., Any], *inputs: Input, precision: torch.dtype = torch.bfloat16) -> Case:
    return lambda: BenchWorkload(function, tuple(make() for make in inputs), precision)


_f32 = partial(_normal, dtype=torch.float32)


def _rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return gain * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _residual_mlp(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    normed = _rms_norm(x, gain)
    hidden = functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up)
    return x + functional.linear(hidden, down)


def _append_to_cache(cache: Tensor, position: Tensor, token: Tensor) -> Tensor:
    return cache.index_copy_(2, position, token)[:, :, :8].sum()


def _decoding() -> dict[str, Case]:
    width, hidden, keys = 4096, 14336, _normal(1, 32, 4096, 128)
    mlp = _normal(width), _weight(hidden, width), _weight(hidden, width), _weight(width, hidden)
    return {
        "norm_then_matvec": _case(
            lambda x, gain, weight: functional.linear(_rms_norm(x, gain), weight),
            *(_normal(1, 1, width), _normal(width), _weight(32000, width)),
        ),
        "mlp_one_token": _case(_residual_mlp, _normal(1, 1, width), *mlp),
        "mlp_three_tokens": _case(_residual_mlp, _normal(3, 1, width), *mlp),
        "one_query_attention": _case(
            functional.scaled_dot_product_attention, _normal(1, 32, 1, 128), keys, keys
        ),
        "cache_append": _case(
            _append_to_cache, _normal(32, 8, 4096, 128), lambda: torch.tensor([77]), _normal(32, 8, 1, 128)
        ),
    }


def _recurrence(sequence: Tensor, state: Tensor, weight: Tensor) -> Tensor:
    for step in sequence.unbind():
        state = (step + state @ weight).tanh()
    return state


def _matmuls() -> dict[str, Case]:
    square, tiny = _f32(4096, 4096), _normal(65536, 8, 8)
    return {
        "matmul_odd_k": _case(lambda a, b: a @ b.T, _normal(4096, 3001), _weight(4096, 3001)),
        "matmul_all_odd": _case(torch.matmul, _normal(5001, 3003), _weight(3003, 7005)),
        "matmul_f32": _case(torch.matmul, square, square, precision=torch.float32),
        "many_tiny_matmuls": _case(torch.matmul, tiny, tiny),
        "top_k_router": _case(
            lambda x, experts: (x @ experts).float().softmax(-1).topk(8).values,
            *(_normal(16384, 2048), _weight(2048, 128)),
        ),
        "recurrent_64_steps": _case(_recurrence, _normal(64, 16, 512), _normal(16, 512), _weight(512, 512)),
    }


def _reductions() -> dict[str, Case]:
    tall = _normal(65536, 1024)
    return {
        "group_norm_silu": _case(
            lambda x, gain, bias: functional.silu(functional.group_norm(x, 32, gain, bias)),
            *(_normal(2, 128, 512, 512), _normal(128), _normal(128)),
        ),
        "norm_of_few_long_rows": _case(
            lambda x, gain: functional.layer_norm(x, gain.shape, gain),
            *(_normal(8, 96, 192, 192), _normal(96, 192, 192)),
        ),
        "divide_by_whole_norm": _case(lambda x: x / x.norm(), _normal(64, 96, 192, 192)),
        "mean_down_odd_columns": _case(lambda x: x.mean(1), _normal(32, 3000, 3001)),
        "column_sums": _case(lambda x, y: (x * y).sum(0), tall, tall),
        "softmax_odd_vocabulary": _case(
            lambda x: x.float().log_softmax(-1), _normal(4096, 50257), precision=torch.float32
        ),
        "short_rows": _case(lambda x: x.softmax(-1), _normal(2**23, 6)),
        "cumsum_rows": _case(
            lambda x, mask: (x * mask).cumsum(1),
            _normal(8192, 16384),
            _below(2, 8192, 16384, dtype=torch.bool),
        ),
        "cumsum_one_row": _case(lambda x: x.cumsum(0), _below(3, 2**26)),
    }


def _adam_step(*state: Tensor) -> Tensor:
    """One Adam step, written with the `_foreach` functions that PyTorch's own optimizers call."""
    parameters, gradients, means, squares = (list(state[first::4]) for first in range(4))
    torch._foreach_lerp_(means, gradients, 0.1)
    torch._foreach_mul_(squares, 0.999)
    torch._foreach_addcmul_(squares, gradients, gradients, 0.001)
    torch._foreach_addcdiv_(parameters, means, torch._foreach_add(torch._foreach_sqrt(squares), 1e-8), -1e-6)
    return parameters[0]


def _adam() -> BenchWorkload:
    state = (torch.randn(768, 16 << number % 9).abs() for number in range(60) for _ in range(4))
    return BenchWorkload(_adam_step, tuple(state), torch.float32)


def _maps() -> dict[str, Case]:
    rows, bins = 1_000_000, 50000
    return {
        "elu_mish": _case(lambda x: functional.mish(functional.elu(x)), _normal(16384, 16384)),
        "embedding_mean": _case(
            lambda table, ids: functional.embedding(ids, table).mean(1),
            *(_normal(rows, 128), _below(rows, 16384, 50)),
        ),
        "scatter_add_rows": _case(
            lambda x, ids: x.new_zeros(bins, 128).index_add(0, ids, x.relu()),
            *(_f32(rows, 128), _below(bins, rows)),
            precision=torch.float32,
        ),
        "adamw_60_tensors": _adam,
    }


def _dense_block(x: Tensor, *filters: Tensor) -> Tensor:
    for weight in filters:
        x = torch.cat([x, functional.conv2d(x.relu(), weight, padding=1)], 1)
    return x


def _windows() -> dict[str, Case]:
    conv, last = functional.conv2d, _channels_last

    def conv_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return conv(x, weight, bias, padding=1).relu()

    return {
        "conv_3x3_padded": _case(
            conv_relu, last(_normal(64, 128, 28, 28)), last(_weight(128, 128, 3, 3)), _normal(128)
        ),
        "conv_3x3_channels_first": _case(
            conv_relu, _normal(32, 64, 112, 112), _weight(128, 64, 3, 3), _normal(128)
        ),
        "conv_stem_7x7": _case(
            lambda x, weight: functional.max_pool2d(conv(x, weight, stride=2, padding=3).relu(), 3, 2, 1),
            *(last(_normal(64, 3, 224, 224)), last(_weight(64, 3, 7, 7))),
        ),
        "conv_dilated_wide": _case(
            lambda x, weight: conv(x, weight, padding=(3, 6), dilation=(1, 2)),
            *(_normal(8, 32, 384, 384), _weight(64, 32, 7, 7)),
        ),
        "conv_grouped": _case(
            lambda x, weight: conv(x, weight, padding=1, groups=32),
            *(last(_normal(64, 256, 28, 28)), last(_weight(256, 8, 3, 3))),
        ),
        "conv_depthwise_7x7_norm": _case(
            lambda x, weight: functional.layer_norm(
                conv(x, weight, padding=3, groups=192).movedim(1, 3), [192]
            ),
            *(last(_normal(64, 192, 28, 28)), _weight(192, 1, 7, 7)),
        ),
        "conv_transposed": _case(
            lambda x, weight, bias: functional.gelu(functional.conv_transpose2d(x, weight, bias, 2, 1)),
            *(_normal(32, 128, 64, 64), _weight(128, 64, 4, 4), _normal(64)),
        ),
        "conv_causal_1d": _case(
            lambda x, weight: functional.silu(functional.conv1d(x, weight, padding=3, groups=4096)[..., :-3]),
            *(_normal(8, 4096, 2048), _normal(4096, 1, 4)),
        ),
        "conv_concatenated": _case(
            _dense_block,
            _normal(16, 32, 112, 112),
            *(_weight(32, width, 3, 3) for width in (32, 64, 96, 128)),
        ),
        "pool_3d": _case(
            lambda x: functional.avg_pool3d(functional.max_pool3d(x, 2), 3, 2, 1), _normal(8, 32, 64, 64, 64)
        ),
        "upsample_bilinear": _case(
            lambda x: functional.interpolate(x, scale_factor=2.0, mode="bilinear"), _normal(16, 64, 128, 128)
        ),
    }


def cases(seed: int) -> dict[str, Case]:
    return _decoding() | _matmuls() | _reductions() | _maps() | _windows()
