"""The options `autotune` and `candidate`. On the fake GPU a launch takes as long as it has blocks."""

import numpy as np
import pytest

import warploom as wl
from warploom.frontend import parallel
from warploom.runtime import timing

INCREMENT = """
#same = affine_map<(i, j) -> (i, j)>
func.func @main(%x: memref<8x512xf32>) {
  %one = arith.constant 1.0 : f32
  linalg.generic {indexing_maps = [#same], iterator_types = ["parallel", "parallel"]}
      outs(%x : memref<8x512xf32>) {
  ^body(%old: f32):
    %new = arith.addf %old, %one : f32
    linalg.yield %new : f32
  }
  func.return
}
"""


@pytest.fixture(autouse=True)
def timings(tmp_path, monkeypatch):
    """How many candidates each race has timed."""
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(parallel, "_processors", lambda: 1)
    counts, time_each = [], timing.time_each
    monkeypatch.setattr(
        timing, "time_each", lambda candidates: counts.append(len(candidates)) or time_each(candidates)
    )
    return counts


def test_an_update_is_applied_once_and_the_winner_is_remembered(gpu_library, timings, capsys):
    x, program = gpu_library.put(np.zeros((8, 512), "f4")), wl.compile(INCREMENT, autotune=True)
    with gpu_library.capture() as replay:
        program(x)
    replay()
    assert timings == []
    for again in (program, program, wl.compile(INCREMENT, autotune=True)):
        again(x)
    assert (gpu_library.get(x) == 4).all()
    assert len(timings) == 1 < timings[0] and capsys.readouterr().err == ""


def test_the_fastest_runs(fake_gpu, monkeypatch):
    import cupy

    monkeypatch.setattr(timing, "time_each", lambda candidates: [2.0, 1.0, 3.0, 3.0][: len(candidates)])
    x = cupy.asarray(np.zeros((8, 512), "f4"))
    (default,), (winner,) = (wl.compile(INCREMENT, candidate=k).launches(x) for k in (None, 1))
    for _ in range(2):
        wl.compile(INCREMENT, autotune=True)(x)
    assert [launch.blocks for launch in fake_gpu.launched] == [winner.grid[0]] * 2 != [default.grid[0]] * 2


def test_the_cpu_takes_the_default(timings):
    x, program = np.zeros((8, 512), "f4"), wl.compile(INCREMENT, autotune=True)
    program(x)
    assert (x == 1).all() and timings == [] and program.ptx == wl.compile(INCREMENT).ptx


@pytest.mark.parametrize("candidate", [1, 2, 3])
def test_every_candidate_is_right(candidate):
    def function(x, w):
        y = (x @ w).astype(np.float32)
        return y, np.cumsum(y, axis=0), y - y.max(axis=0)

    x, w = (np.random.default_rng(0).integers(-3, 4, size).astype("f2") for size in ((200, 96), (96, 72)))
    graph = wl.trace(function, x, w)
    program = wl.compile(graph, candidate=candidate)
    assert program.ir("tile") != wl.compile(graph).ir("tile")
    for found, wanted in zip(program(x, w), function(x, w), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_max_autotune(device, timings):
    torch = pytest.importorskip("torch")
    from warploom.frontend.torch_backend import backend, leftovers

    torch.compiler.reset()
    leftovers(clear=True)
    x = torch.randn(64, 2048, device=device)
    compiled = torch.compile(lambda x: x.softmax(0), backend=backend, mode="max-autotune")
    torch.testing.assert_close(compiled(x), x.softmax(0))
    assert len(timings) == (device == "cuda") and not leftovers()
