"""Attention and its gradient in one function, as JAX writes them: no kernel stores the scores."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warploom as wl
from warploom.dialects.levels import architecture_of, entry_of
from warploom.passes.graph.algebra.integers import estimate
from warploom.passes.graph.plan import Kernel
from warploom.passes.graph.to_tile import fused_plan

from ..support.graphs import PLACES, assert_close, normal, run, tiled

QUERIES, KEYS, HEAD = 80, 300, 16
SHAPES = [(2, QUERIES, HEAD), (2, KEYS, HEAD), (2, KEYS, HEAD), (2, QUERIES, HEAD)]


def attention(q, k, v, g, dropout=False, change=lambda v: v):
    """`change` makes the values that the gradient reads differ from those of the result."""
    kept = k.mT[:, :1] > -1

    def dropped(x):
        return np.where(kept, x / 0.8, 0) if dropout else x

    scores = q @ k.mT * 0.3
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    total = weights.sum(-1, keepdims=True)
    shares = dropped(weights / total)
    result, by_shares = shares @ v, dropped(g @ change(v).mT)
    by_total = (by_shares * (1 / (total * total)) * weights).sum(-1, keepdims=True)
    by_scores = (by_shares / total - by_total) * weights * 0.3
    return result, by_scores @ k, by_scores.mT @ q, shares.mT @ g


def traced(function, dtype=bfloat16):
    return wl.trace(function, *(wl.TensorSpec(shape, dtype) for shape in SHAPES))


def stores_scores(function, exact=False, dtype=bfloat16):
    module = traced(function, dtype)
    steps = fused_plan(entry_of(module), exact, architecture_of(module)).block.steps
    sizes = [estimate(x.size) for step in steps if isinstance(step, Kernel) for x in step.outputs]
    return max(sizes) >= 2 * QUERIES * KEYS


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dropout", [False, True])
def test_the_gradients_compute_their_scores_again(dropout, place):
    function, arguments = partial(attention, dropout=dropout), normal(*SHAPES, dtype=bfloat16)
    assert not stores_scores(function)
    wanted = function(*(x.astype(np.float64) for x in arguments))
    for found, exact in zip(run(traced(function), arguments, place), wanted, strict=True):
        assert_close(found.astype(np.float64), exact, 0.02)


@pytest.mark.parametrize("change", [lambda v: v * 2, lambda v: v[:1], lambda v: v[:, :, :1] * v, np.tanh])
def test_a_sum_that_the_result_does_not_give_is_left_alone(change):
    assert stores_scores(partial(attention, change=change))


def in_f32(q, k, v, g):
    """As with JAX's `preferred_element_type`: the scores and their gradient are f32, and the rest is not."""
    scores = np.matmul(q, k.mT, dtype=np.float32) * 0.3
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    shares = weights / weights.sum(-1, keepdims=True)
    result, by_shares = shares.astype(v.dtype) @ v, (g @ v.mT).astype(np.float32)
    by_scores = shares * (by_shares - (shares * by_shares).sum(-1, keepdims=True)) * 0.3
    return result, (by_scores @ k).astype(k.dtype), (by_scores.mT @ q).astype(q.dtype)


@pytest.mark.parametrize("place", PLACES)
def test_an_f32_gradient_of_the_scores_is_rounded_to_bf16_but_never_to_f16(place):
    arguments = normal(*SHAPES, dtype=bfloat16)
    assert not stores_scores(in_f32) and stores_scores(in_f32, dtype=np.float16)
    matmuls = [op for op in tiled(traced(in_f32)).walk() if op.name == "tile.matmul"]
    assert {str(op.left.type.element) for op in matmuls} == {"bf16"}
    wanted = in_f32(*(x.astype(np.float32) for x in arguments))
    for found, exact in zip(run(traced(in_f32), arguments, place), wanted, strict=True):
        assert_close(found.astype(np.float32), exact, 0.01)


def test_exact_keeps_the_sum_as_it_was_written():
    assert stores_scores(attention, exact=True)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("function", [attention, lambda *arrays: attention(*arrays)[::3]])
def test_huge_scores_agree_with_their_stored_maximum(function, place):
    """One rounding of such a score is thousands, so a kernel that skipped it would get infinite weights."""
    q, k, v, g = normal(*SHAPES, dtype=bfloat16)
    assert not stores_scores(function)
    results = run(traced(function), [q * bfloat16(1024), k * bfloat16(1024), v, g], place)
    assert all(np.isfinite(x.astype(np.float32)).all() for x in results)
    assert_close(results[-1].astype(np.float32).sum(1), g.astype(np.float32).sum(1), 0.02)
