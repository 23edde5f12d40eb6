"""Equal kernels go through the passes once, and only equal ones."""

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import tile
from warploom.dialects.reader import read
from warploom.lowering.pipelines import lower
from warploom.passes.options import Options
from warploom.passes.rewriting import all_of
from warploom.passes.tile.simplify import Simplify

from ..support.graphs import agree, normal

everywhere = pytest.mark.parametrize("place", ["async", "ptx", pytest.param("gpu", marks=pytest.mark.gpu)])


def layers(x, *weights):
    for weight in weights:
        x = np.tanh(x @ weight)
    return x


def grids_lowered(source, monkeypatch):
    seen, apply = [], Simplify.apply
    monkeypatch.setattr(Simplify, "apply", lambda *a: seen.extend(all_of(tile.GridOp, a[2])) or apply(*a))
    lower(read(source), "async", Options())
    return len(seen)


@pytest.mark.parametrize("rows", [600, None])
def test_more_layers_are_no_more_work(rows, monkeypatch):
    def source(count):
        return wl.trace(
            layers, wl.TensorSpec((rows, 512), "float16"), *normal(*[(512, 512)] * count, dtype="f2")
        )

    assert grids_lowered(source(6), monkeypatch) == grids_lowered(source(2), monkeypatch)


@everywhere
def test_each_duplicate_uses_its_own_arrays_and_constants(place):
    x, a, b, c, d = normal((20, 40), *[(40, 40)] * 4)
    source = wl.trace(lambda x, a, b: layers(x, a, b, a, c, d), wl.TensorSpec((None, 40), x.dtype), a, b)
    agree(source, x, a, b, place=place, tolerance=1e-2)


@everywhere
def test_kernels_that_differ_only_in_the_plan_are_no_duplicates(place):
    x, y, z = normal(*[(8, 64)] * 3)
    source = wl.trace(lambda x, y, z: (x[:, :32] * 0.0, y[:, 1:33] * 0.0, z[:, :32] * -0.0), x, y, z)
    *_, negative = agree(source, x, y, z, place=place)
    assert np.array_equal(np.signbit(negative), z[:, :32] > 0)
    agree(wl.trace(lambda x, y: (x[:, :32] + 1, y[:, 1:33] + 1), x, y), x, y, place=place)


def test_an_error_names_the_line_of_its_own_duplicate():
    def gathers(x, i, y, j):
        first = x[i]
        return first, y[j]

    x, good, bad = np.ones((5, 8), np.float32), np.array([1, 2]), np.array([1, 7])
    program = wl.compile(wl.trace(gathers, x, good, x, good))
    with pytest.raises(wl.CheckError, match=f":{gathers.__code__.co_firstlineno + 2}:"):
        program.interpret(x, good, x, bad, level="ptx")
