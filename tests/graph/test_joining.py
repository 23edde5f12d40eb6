"""Kernels that fusion leaves apart, and that become one."""

import numpy as np
import pytest

import warploom as wl
from warploom import interpreter
from warploom.dialects.reader import parse, read
from warploom.dialects.registry import context
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph
from warploom.passes.graph.to_tile import LoopsSchedule

from ..support.graphs import PLACES, agree, assert_close, kernels, normal, tiled
from .test_fusion import layer_norm, softmax

ONE_KERNEL = {
    "a running sum of a softmax": lambda x: np.cumsum(softmax(x), axis=-1),
    "a norm of a running sum": lambda x: layer_norm(np.cumsum(x, axis=-1)),
    "scans along two axes": lambda x: np.cumsum(np.tanh(np.cumsum(x, axis=2)), axis=1),
    "the greatest running sum": lambda x: np.cumsum(x, axis=-1).max(axis=-1),
    "two results of a scan": lambda x: (
        np.tanh(y := np.cumsum(x, axis=-1)),
        (y * y).reshape(-1, x.shape[-1]),
    ),
    "a tensor and its row sums": lambda x: (y := np.tanh(x), y.sum(axis=-1)),
}


def traced(function, shape):
    return wl.trace(function, wl.TensorSpec(shape, np.float32))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_they_become_one_kernel(name, place):
    assert len(kernels(tiled(traced(ONE_KERNEL[name], (4096, 12, 80))))) == 1
    agree(traced(ONE_KERNEL[name], (5, 12, 70)), *normal((5, 12, 70)), place=place)


def test_a_scan_inside_a_reduction_can_be_printed_read_and_run():
    source, arguments = traced(ONE_KERNEL["a norm of a running sum"], (5, 70)), normal((5, 70))
    LoopsSchedule().apply(context(), module := read(source))
    text = write(module)
    assert text.count("loops.kernel") == 1
    assert_close(*interpreter.run(parse(text, "scheduled"), arguments), *run_graph(read(source), arguments))


def test_a_scan_that_no_tile_covers_stays_apart_from_its_reduction():
    function = ONE_KERNEL["the greatest running sum"]
    assert len(kernels(tiled(traced(function, (4096, 40000))))) == 2
    assert len(kernels(tiled(traced(function, (4096, None))))) != 1


@pytest.mark.parametrize("place", PLACES)
def test_a_mean_over_rows_that_have_statistics_reads_them_once(place):
    def entropy(x):
        return (softmax(x) * x).mean()

    module = tiled(traced(entropy, (4096, 8192)))
    assert len(kernels(module)) == 2
    agree(traced(entropy, (300, 70)), *normal((300, 70)), place=place)


@pytest.mark.parametrize("axes", [[1], [0], [0, 1]])
def test_a_scan_stores_its_results_reversed(axes):
    torch = pytest.importorskip("torch")

    class FromTheEnd(torch.nn.Module):
        def forward(self, x):
            sums = x.flip(1).cumsum(1)
            return sums.flip(axes), sums.amax(1)

    x = torch.randn(37, 70)
    program = wl.compile(torch.export.export(FromTheEnd(), (x,)))
    assert program.ir("tile").count("tile.grid") == 1
    for found, wanted in zip(program.interpret(x, level="tile"), FromTheEnd()(x), strict=True):
        assert_close(np.asarray(found), wanted.numpy())
