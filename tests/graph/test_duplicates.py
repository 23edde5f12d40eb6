"""Kernels that differ only in their tensors are scheduled once, and each computes with its own."""

import gc

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.writer import write
from warploom.passes.graph.algebra.nodes import Tensor
from warploom.passes.graph.scheduling import duplicates, search
from warploom.tools.bench import sources

from ..support.graphs import agree, normal, tiled
from .test_fusion import F16, F32, rms_norm, specs


def column_sums(*arrays):
    return [(x * x).sum(axis=0) for x in arrays]


def projections(x, *weights):
    for scale, weight in zip(weights[::2], weights[1::2]):
        x = rms_norm(x, scale) @ weight
    return x


LAYERS = {
    "partial sums": (column_sums, lambda count: specs(*[(9000, 8)] * count, dtype=F32)),
    "variants with stored operands": (
        projections,
        lambda count: specs((None, 1024), *[(1024,), (1024, 1024)] * count),
    ),
}


@pytest.fixture
def searched(monkeypatch):
    """The kernels whose candidates have been compared."""
    kernels, candidates = [], search.Search.candidates
    monkeypatch.setattr(
        search.Search, "candidates", lambda self, *given: kernels.append(given[0]) or candidates(self, *given)
    )
    return kernels


@pytest.mark.parametrize("name", LAYERS)
def test_more_layers_take_no_more_searching_and_get_the_same_code(name, searched, monkeypatch):
    function, arguments = LAYERS[name]
    counts = []
    for count in (2, 3):
        shared = tiled(source := wl.trace(function, *arguments(count)))
        counts.append(len(searched))
        searched.clear()
    assert counts[0] == counts[1]
    monkeypatch.setattr(duplicates, "_pattern", lambda kernel: (kernel, []))
    assert write(tiled(source)) == write(shared)
    assert len(searched) > counts[1]


def test_each_duplicate_reads_and_writes_its_own_tensors():
    arrays = normal(*[(9000, 8)] * 3)
    agree(wl.trace(column_sums, *arrays), *arrays)


def test_each_duplicate_has_its_own_variants():
    arrays = [x / 16 for x in normal((5, 512), *[(512,), (512, 512)] * 3, dtype=F16)]
    agree(wl.trace(projections, *specs((None, 512), *[(512,), (512, 512)] * 3)), *arrays)


def test_kernels_that_share_their_tensors_differently_are_no_duplicates():
    def function(a, b, c):
        return (a * a.T).sum(axis=0), (b * c.T).sum(axis=0)

    arrays = normal(*[(40, 40)] * 3)
    for found, wanted in zip(agree(wl.trace(function, *arrays), *arrays), function(*arrays)):
        np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_formulas_end_with_their_program():
    def tensors_left():
        tiled(sources.llama(1))
        gc.collect()
        return sum(type(x) is Tensor for x in gc.get_objects())

    assert tensors_left() == tensors_left()
