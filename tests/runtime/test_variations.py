"""A call that differs from an earlier one in addresses and numbers skips checks, but none that matters."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom.runtime.launcher import Launcher
from warploom.runtime.memo import Recent
from warploom.runtime.tensor_maps import TensorMaps

from .programs import compiled


@pytest.fixture
def full_checks(monkeypatch):
    """Has an item for each call that takes the long way."""
    calls, bind = [], Launcher.bind
    monkeypatch.setattr(Launcher, "bind", lambda *arguments: calls.append(1) or bind(*arguments))
    return calls


def affine(x, y, factor, count, OFFSET: wl.Const = 0):
    for i in wl.grid(count, step=8):
        y.store((i,), (x.load((i,), (8,)) * factor + OFFSET).astype(wl.f32))


def test_new_addresses_and_scalars_are_used(gpu_library, full_checks):
    kernel, x = wl.kernel(affine), gpu_library.put(np.arange(64, dtype="f4"))
    outputs = [gpu_library.put(np.zeros(16, "f4")) for _ in range(3)]
    for n, y in enumerate(outputs):
        kernel(x[4 * n : 4 * n + 16], factor=n + 0.5, count=16, y=y)
    for n, y in enumerate(outputs):
        assert_array_equal(gpu_library.get(y), (n + 0.5) * np.arange(4 * n, 4 * n + 16))
    assert len(full_checks) == 1


def test_a_scalar_may_stay_while_addresses_change(gpu_library):
    kernel, x = wl.kernel(affine), gpu_library.put(np.ones(8, "f4"))
    factors = [1.5, 1.5, -2.0, 1.5, 0.0, -0.0, np.inf, -2.0]
    outputs = [gpu_library.put(np.zeros(8, "f4")) for _ in factors]
    for factor, y in zip(factors, outputs):
        kernel(x, y, factor, 8, OFFSET=-0.0)
    assert [str(gpu_library.get(y)[0]) for y in outputs] == [*map(str, factors)]


def test_numbers_that_choose_a_program_or_a_grid_still_do(gpu_library, full_checks):
    kernel, x = wl.kernel(affine), gpu_library.put(np.ones(16, "f4"))
    for factor, count, offset in [(1.0, 8, 1), (2.0, 16, 1), (3.0, 16, 2), (4.0, 8, 1), (5.0, 16, 2)]:
        y = gpu_library.put(np.zeros(16, "f4"))
        kernel(x, y, factor, count, offset)
        assert gpu_library.get(y).tolist() == [factor + offset] * count + [0] * (16 - count)
    assert len(full_checks) == 3


def test_a_bool_does_not_keep_addresses_from_varying(gpu_library, full_checks):
    @wl.kernel
    def mark(y, flag):
        y.store((0,), wl.full((4,), wl.where(flag, 1.0, 2.0), wl.f32))

    y = gpu_library.put(np.zeros(16, "f4"))
    for start, flag in [(0, True), (4, False), (8, True), (12, False)]:
        mark(y[start : start + 4], flag)
    assert gpu_library.get(y)[::4].tolist() == [1, 2, 1, 2]
    assert len(full_checks) == 2


def test_an_integer_changes_dtype_with_its_size(gpu_library):
    @wl.kernel
    def halve(y, n):
        y.store((0,), wl.full((1,), n // 2, wl.f64))

    y = gpu_library.put(np.zeros(1, "f8"))
    for n in (2, 2**63, -4, 2**63 + 2**20):
        halve(y, n)
        assert gpu_library.get(y)[0] == n // 2


def test_overlaps_alignment_and_ranges_are_still_checked(gpu_library):
    axpy, memory = compiled("axpy"), gpu_library.put(np.ones(64, "f4"))
    axpy(1.0, memory[:16], memory[32:48])
    axpy(1.0, memory[16:32], memory[32:48])
    for start in (20, 32, 44):
        with pytest.raises(wl.ArgumentError, match="overlaps"):
            axpy(1.0, memory[start : start + 16], memory[32:48])

    @wl.kernel
    def fill(y, n: wl.i8):
        y.store((0,), wl.full((16,), n, wl.f32))

    fill(memory[:16], 1)
    fill(memory[1:17], 5)
    assert gpu_library.get(memory)[:18].tolist() == [1] + [5] * 16 + [1]
    with pytest.raises(wl.ArgumentError, match="does not fit"):
        fill(memory[:16], 300)


def test_a_library_function_tells_its_arrays_apart(gpu_library, full_checks):
    a, b, c = (gpu_library.put(np.full((8, 24), n, "f4")) for n in (1, 10, 100))
    for x, y, total in [(a, a, 3), (a, b, 12), (b, c, 120), (c, a, 201), (b, b, 30)]:
        assert (gpu_library.get(wl.kernels.saxpy(2.0, x, y)) == total).all()
    assert (gpu_library.get(wl.kernels.saxpy(3.0, c, b)) == 310).all()
    assert len(full_checks) <= 1


def test_a_tuned_kernel_chooses_again_for_a_scalar_in_its_key(gpu_library, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))  # Another library's run has stored its choices.
    tuned = wl.autotune([{"OFFSET": 1}, {"OFFSET": 2}], key=["factor"])(wl.kernel(affine))
    x, y = (gpu_library.put(np.zeros(8, "f4")) for _ in range(2))
    for factor in (1.0, 2.0, 1.0):
        tuned(x, y, factor, 8)
    assert capsys.readouterr().err.count("chose") == 2


def test_tensor_maps_follow_new_addresses(gpu_library, full_checks):
    copy, values = compiled("copy"), np.arange(12 * 64).reshape(12, 64).astype("f2")
    x, y = gpu_library.put(values), gpu_library.put(np.zeros((12, 64), "f2"))
    for source, target in [(0, 2), (1, 0), (2, 1)]:
        copy(x[4 * source : 4 * source + 4], y[4 * target : 4 * target + 4])
    assert_array_equal(gpu_library.get(y), np.roll(values, -4, 0))
    assert len(full_checks) == 1


def test_streams_and_captures_keep_their_own_addresses(fake_gpu, full_checks):
    import cupy

    axpy, x, y = compiled("axpy"), cupy.asarray(np.ones(4, "f4")), cupy.asarray(np.zeros(16, "f4"))
    axpy(1.0, x, y[:4])
    with fake_gpu.capture() as replay:
        axpy(2.0, x, y[4:8])
    with fake_gpu.stream() as stream:
        axpy(3.0, x, y[8:12])
    axpy(4.0, x, y[12:])
    replay()
    assert y.get()[::4].tolist() == [1, 2, 3, 4] and len(full_checks) == 1
    assert [launch.stream for launch in fake_gpu.launched[2:]] == [stream, 0]


def test_threads_with_their_own_addresses_and_scalars_do_not_mix(gpu_library):
    axpy, x, y = compiled("axpy"), gpu_library.put(np.ones(4, "f4")), gpu_library.put(np.zeros(128, "f4"))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: axpy(n + 1.0, x, y[4 * n : 4 * n + 4]), range(32)))
    assert gpu_library.get(y).tolist() == np.repeat(np.arange(1, 33), 4).tolist()


def test_arithmetic_on_new_scalars_is_that_of_the_interpreter(gpu_library, full_checks):
    @wl.kernel
    def rates(y, lr, beta, step):
        results = lr / (1 - beta**step), beta * 2, (step - 5) // 2
        for _ in wl.grid(1):
            for n in wl.static_range(3):
                y.store(n, wl.full((1,), results[n], wl.f64))

    y, expected = gpu_library.put(np.zeros(3, "f8")), np.zeros(3, "f8")
    for scalars in [
        (0.1, 0.9, 1),
        (0.1, 0.9, 2),
        (0.2, 0.9, 2),
        (0.2, 1.0, -3),
        (0.2, 1e300, 7),
        (0.1, 0.9, 1),
    ]:
        rates(y, *scalars), rates(expected, *scalars)
        np.testing.assert_allclose(gpu_library.get(y), expected, rtol=1e-14)
    assert len(full_checks) == 1


def test_interleaved_views_may_alternate(gpu_library, full_checks):
    axpy, memory = compiled("axpy"), gpu_library.put(np.ones(32, "f4"))
    for start in (0, 16) * 4:
        axpy(1.0, memory[start : start + 16 : 2], memory[start + 1 : start + 16 : 2])
    assert gpu_library.get(memory).tolist() == [1, 5] * 16 and len(full_checks) <= 3


def test_memory_stays_flat_while_shapes_change(fake_gpu, monkeypatch):
    import cupy

    monkeypatch.setattr(Recent, "capacity", 16)
    monkeypatch.setattr(TensorMaps, "capacity", 16)
    for name in ("cuLaunchKernelEx", "cuTensorMapEncodeTiled"):  # The fake keeps a record of each.
        monkeypatch.setattr(fake_gpu.library, name, lambda *_: 0)
    copy, x, y = compiled("copy"), *(cupy.asarray(np.zeros((4096, 64), "f2")) for _ in range(2))
    blocks = []
    for rows in range(1, 2081):
        copy(x[rows % 7 :][:rows], y[:rows])
        if rows in (1120, 2080):  # By then every cache is full.
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 500 and len(fake_gpu.memory) == 2
