"""Rows that are too short or too odd for vectors."""

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import tile
from warploom.passes.graph.scheduling import flat
from warploom.passes.graph.scheduling.search import Schedule, Search

from ..support.graphs import PLACES, agree, kernels, normal, tiled
from .test_random import SEEDS, _check_random_graph

F16 = np.float16
WALKED = {
    "channels last": (lambda x: x.transpose(0, 2, 1), [(64, 3, 50176)]),
    "a scale for each channel": (lambda x, s: x * s, [(256, 1024, 7, 7), (1024, 1, 1)]),
    "one more column": (lambda x, y: np.concatenate([x, y], axis=1), [(2**22, 4), (2**22, 1)]),
}


def traced(function, shapes):
    return wl.trace(function, *(wl.TensorSpec(shape, F16) for shape in shapes))


@pytest.mark.parametrize("name", WALKED)
def test_short_rows_are_stored_along_one_axis(name):
    (grid,) = kernels(tiled(traced(*WALKED[name])))
    assert [op.extents for op in grid.walk() if isinstance(op, tile.StoreOp)] == [(flat.TILE,)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_any_elementwise_kernel_can_be_walked_along_one_axis(seed, place, monkeypatch):
    def walked(search, kernel, others=Search._tilings):
        found = [Schedule((x,)) for x in flat.tilings(kernel, search.sample, search.target)]
        return found or others(search, kernel)

    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")
    monkeypatch.setattr(flat, "TILE", 256)
    monkeypatch.setattr(Search, "_tilings", walked)
    _check_random_graph(seed + 3000, place)


@pytest.mark.parametrize("place", ["ptx", PLACES[-1]])
def test_an_odd_transposition_passes_through_shared_memory(place):
    assert "st.shared" in wl.compile(traced(lambda x: x.T, [(4097, 5003)])).ptx
    assert "st.shared" not in wl.compile(traced(lambda x: x.T, [(4096, 5120)])).ptx
    agree(traced(lambda x: x.T, [(301, 403)]), *normal((301, 403), dtype=F16), place=place)


@pytest.mark.parametrize("place", ["ptx", PLACES[-1]])
def test_a_thread_reduces_a_short_row_by_itself(place):
    assert "shfl" not in wl.compile(traced(lambda x: x.var(axis=1), [(2**20, 7)])).ptx
    agree(traced(lambda x: x.var(axis=1), [(3001, 7)]), *normal((3001, 7), dtype=F16), place=place)
