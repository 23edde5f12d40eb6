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

from ..support.graphs import PLACES, assert_close, normal, run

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


def traced(function):
    return wl.trace(function, *(wl.TensorSpec(shape, bfloat16) for shape in SHAPES))


def stores_scores(function, exact=False):
    module = traced(function)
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


def test_exact_keeps_the_sum_as_it_was_written():
    assert stores_scores(attention, exact=True)


@pytest.mark.parametrize("place", PLACES)
def test_huge_scores_agree_with_their_stored_maximum(place):
    """One rounding of such a score is thousands, so a kernel that skipped it would get infinite weights."""
    q, k, v, g = normal(*SHAPES, dtype=bfloat16)
    results = run(traced(attention), [q * bfloat16(1024), k * bfloat16(1024), v, g], place)
    assert all(np.isfinite(x.astype(np.float32)).all() for x in results)
    assert_close(results[-1].astype(np.float32).sum(1), g.astype(np.float32).sum(1), 0.02)
