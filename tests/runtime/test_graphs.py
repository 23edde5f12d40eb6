"""A program of many kernels is replayed as one CUDA graph, which follows its addresses and scalars."""

import numpy as np
import pytest

import warploom as wl
from warploom.frontend.program import known_call
from warploom.runtime import graphs
from warploom.runtime.packing import MIN_GRAPH_ACTIONS, RUNS_BEFORE_GRAPH
from warploom.runtime.shortcuts import Shortcuts

CALLS = RUNS_BEFORE_GRAPH + 3


def chain(x, y, factor):
    total = wl.empty((8,), wl.f32, zeroed=True)
    for _ in wl.static_range(MIN_GRAPH_ACTIONS):
        for i in wl.grid(1):
            total.store(i, total.load(i, 8) + x.load(i, 8))
    for i in wl.grid(1):
        y.store(i, total.load(i, 8) * factor)


def run_chain(library, kernel, calls=CALLS):
    x, y = library.put(np.arange(8 * calls, dtype="f4")), library.put(np.zeros(8 * calls, "f4"))
    for n in range(calls):
        kernel(x[8 * n : 8 * n + 8], y[8 * n : 8 * n + 8], n + 1.0)
    factors = np.repeat(np.arange(1, calls + 1), 8)
    assert (library.get(y) == MIN_GRAPH_ACTIONS * factors * np.arange(8 * calls)).all()


def test_each_call_has_its_own_addresses_and_scalars(gpu_library):
    kernel = wl.kernel(chain)
    run_chain(gpu_library, kernel)
    with gpu_library.stream():
        run_chain(gpu_library, kernel)
    x, y = gpu_library.put(np.ones(8, "f4")), gpu_library.put(np.zeros(8, "f4"))
    with gpu_library.capture() as replay:
        for _ in range(CALLS):
            kernel(x, y, 2.0)
    replay()
    assert (gpu_library.get(y) == 2 * MIN_GRAPH_ACTIONS).all()


def test_a_call_may_change_only_a_few_words(gpu_library):
    @wl.kernel
    def relay(x, y):
        steps = [x, *(wl.empty((64, 64), wl.f16) for _ in wl.static_range(MIN_GRAPH_ACTIONS)), y]
        for n in wl.static_range(MIN_GRAPH_ACTIONS + 1):
            source, target = steps[n], steps[n + 1]
            for _ in wl.grid(1):
                tile = source.load((0, 0), (64, 64))
                target.store((0, 0), wl.dot(tile, wl.full((64, 64), 1 / 64, wl.f16)))

    x, y = (
        gpu_library.put(
            np.full((64 * CALLS, 64), n, "f2") * (np.arange(64 * CALLS)[:, None] // 64).astype("f2")
        )
        for n in (1, 0)
    )
    for n in range(0, 64 * CALLS, 64):
        relay(x[n : n + 64], y[n : n + 64])
    assert (gpu_library.get(y) == gpu_library.get(x)).all()


@pytest.mark.parametrize("gpu_library", ["fake"], indirect=True)
@pytest.mark.parametrize("status", [0, 2])
def test_a_graph_is_used_if_the_driver_can_make_it(gpu_library, fake_gpu, status):
    fake_gpu.graph_status = status
    run_chain(gpu_library, wl.kernel(chain))
    assert fake_gpu.graph_launches == (0 if status else CALLS - RUNS_BEFORE_GRAPH)
    assert all(launch.early for launch in fake_gpu.launched[-MIN_GRAPH_ACTIONS:])


def test_each_shortcut_has_a_graph_of_its_own(fake_torch, fake_gpu):
    import torch

    @wl.kernel
    def count(x):
        for _ in wl.static_range(MIN_GRAPH_ACTIONS):
            for i in wl.grid(1):
                x.store(i, x.load(i, 8) + 1)

    first, *layers = (fake_torch(torch.zeros(8)) for _ in range(3))
    program, callers = count.compile(first), [(Shortcuts(), (x,)) for x in layers]
    program(first)
    for shortcuts, arguments in callers:
        shortcuts.add(known_call(program, arguments), arguments)
    for shortcuts, arguments in callers * 3:
        shortcuts.run(arguments, None)
    assert all((x == 3 * MIN_GRAPH_ACTIONS).all() for x in layers)
    assert fake_gpu.graph_launches == 4 and not fake_gpu.node_updates


@pytest.mark.parametrize("gpu_library", ["fake"], indirect=True)
def test_graphs_are_bounded(gpu_library, fake_gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_SIZES", {})
    monkeypatch.setattr(graphs, "MAX_NODES", 2 * graphs.NODES_PER_GRAPH)
    kernel = wl.kernel(chain)
    run_chain(gpu_library, kernel)
    with gpu_library.stream():
        run_chain(gpu_library, kernel)
    assert fake_gpu.graph_launches == CALLS - RUNS_BEFORE_GRAPH


@pytest.mark.parametrize("gpu_library", ["fake"], indirect=True)
def test_a_green_context_gets_plain_launches(gpu_library, fake_gpu):
    with fake_gpu.green_context():
        run_chain(gpu_library, wl.kernel(chain))
    assert not fake_gpu.graph_launches
