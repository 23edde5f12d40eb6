"""Dropout whose mask is a pure function of a seed, so that the backward graph can compute it again."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph_builder.tensor import SymbolicTensor
from .random import KEY_STEP, MULTIPLIER, ROUNDS, bernoulli, draw_seed
from .table import RULES, ResultMetadata

_WORD, _DIGITS = 2**32 - 1, 24  # An f32 has so many significant bits.


@torch.library.custom_op("warploom::dropout_mask", mutates_args=())
def _mask(seed: Tensor, shape: Sequence[int], kept: float) -> Tensor:
    """The bits that a program computes. PyTorch runs this only if a program refuses the call."""
    counters = torch.arange(math.prod(shape), device=seed.device).view(shape) + seed[1]
    left, right, key = counters & _WORD, counters >> 32 & _WORD, seed[0]
    for _ in range(ROUNDS):
        product = left * (MULTIPLIER & _WORD)
        left, right, key = (product >> 32 ^ key ^ right) & _WORD, product & _WORD, key + KEY_STEP
    return (left % 2**_DIGITS).float() * 2.0**-_DIGITS < kept


_mask.register_fake(lambda seed, shape, kept: seed.new_empty(shape, dtype=torch.bool))
MASK = torch.ops.warploom.dropout_mask.default


def _translated(result: ResultMetadata, seed: SymbolicTensor, _: Any, kept: float) -> SymbolicTensor:
    return bernoulli(result._replace(seed=lambda: (seed, 0)), None, kept)


RULES[MASK] = _translated


def seeded_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """The decomposition of `native_dropout`."""
    if train is False or not isinstance(p, float) or not 0 < p < 1 or not x.is_floating_point():
        return NotImplemented
    mask = MASK(draw_seed(x.device), x.shape, 1 - p)
    return (x.to(torch.promote_types(x.dtype, torch.float32)) * mask * (1 / (1 - p))).to(x.dtype), mask
