"""Launching: on a fake driver everywhere, and from CuPy and torch where there is a GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom.runtime import device, driver

from .programs import Foreign, compiled

BIAS = np.array([1, 2, 3, 4], "f4")


def ramp(count):
    return np.arange(count, dtype="f4")


def test_strided_arguments_change_in_place(gpu_library):
    x, y = gpu_library.put(ramp(140)), gpu_library.put(np.ones(211, "f4"))
    assert compiled("axpy")(2.0, x[::2], y[1::3]) is None
    expected = np.ones(211, "f4")
    expected[1::3] += 2 * ramp(140)[::2]
    assert_array_equal(gpu_library.get(y), expected)


def test_a_remembered_call_sees_new_scalars_addresses_and_shapes(gpu_library):
    axpy, x = compiled("axpy"), gpu_library.put(ramp(40))
    first, second = (gpu_library.put(np.zeros(40, "f4")) for _ in range(2))
    for alpha, y, count in [
        (1, first, 40),
        (1, first, 40),
        (3.0, first, 40),
        (1, second, 40),
        (1, second, 8),
    ]:
        axpy(alpha, x[:count], y[:count])
    assert_array_equal(gpu_library.get(first), 5 * ramp(40))
    assert_array_equal(gpu_library.get(second), ramp(40) * (1 + (ramp(40) < 8)))


@pytest.mark.parametrize("rows", [0, 1, 21])
def test_tensor_maps_follow_strides_and_edges(gpu_library, rows):
    values = np.random.default_rng(0).normal(size=(24, 96)).astype("f2")
    x, y = gpu_library.put(values), gpu_library.put(np.zeros((24, 128), "f2"))
    compiled("copy")(x[:rows, 8:72], y[2 : 2 + rows, 64:])
    expected = np.zeros((24, 128), "f2")
    expected[2 : 2 + rows, 64:] = values[:rows, 8:72]
    assert_array_equal(gpu_library.get(y), expected)


def test_a_view_that_tma_cannot_take_is_refused(gpu_library):
    x, y = (gpu_library.put(np.zeros((8, 72), "f2")) for _ in range(2))
    copy = compiled("copy")
    copy(x[:, :64], y[:, :64])
    with pytest.raises(wl.ArgumentError, match=r"programs.mlir:\d+:\d+: argument 0 \(`x`\).*16 bytes"):
        copy(x[:, 1:65], y[:, :64])


@pytest.mark.parametrize("doublings", [0, 5])
def test_results_temporaries_and_constants(gpu_library, doublings):
    chain, x = compiled("chain"), gpu_library.put(ramp(4))
    results = [chain(x, doublings) for _ in range(3)]
    for result in results:
        assert isinstance(result, gpu_library.kind)
        assert_array_equal(gpu_library.get(result), 2**doublings * ramp(4) + BIAS)


def test_every_kind_of_result(gpu_library):
    program, x = compiled("results"), gpu_library.put(ramp(10))
    program(x[::2])[1][:] = 0  # A returned constant is the caller's own copy.
    *arrays, count = program(x[::2])
    assert [gpu_library.get(array).tolist() for array in arrays] == [[2, 4], [7, 8, 9], [9, 8, 7]]
    assert count == 5


def test_each_call_uses_the_current_stream(gpu_library):
    axpy, x, y = compiled("axpy"), gpu_library.put(ramp(64)), gpu_library.put(np.zeros(64, "f4"))
    axpy(1.0, x, y)
    gpu_library.get(y)
    with gpu_library.stream():
        gpu_library.keep_busy()  # A launch on any other stream would overtake the next two lines.
        x[:], y[:] = 5, 1
        axpy(1.0, x, y)
        assert_array_equal(gpu_library.get(y), np.full(64, 6))


@pytest.mark.parametrize("warm", [True, False])
def test_a_captured_call_replays_on_new_data(gpu_library, warm):
    chain, x = compiled("chain"), gpu_library.put(ramp(4))
    if warm:
        chain(x, 2)
    with gpu_library.capture() as replay:
        result = chain(x, 2)
    del chain  # The graph still needs its kernels and its constant.
    gc.collect()
    for value in (5, 7):
        x[:] = value
        replay()
        assert_array_equal(gpu_library.get(result), 4 * value + BIAS)


def test_threads_share_a_program(gpu_library):
    chain = compiled("chain")
    inputs = [gpu_library.put(ramp(4) + thread) for thread in range(4)]
    with ThreadPoolExecutor(4) as threads:  # New threads have no CUDA context yet.
        results = list(threads.map(lambda x: [chain(x, count) for count in (1, 2, 1, 2)], inputs))
    wl.synchronize()
    for thread, arrays in enumerate(results):
        for scale, array in zip((2, 4, 2, 4), arrays):
            assert_array_equal(gpu_library.get(array), scale * (ramp(4) + thread) + BIAS)


def test_a_failed_check_is_raised_once_by_synchronize_or_the_next_call(gpu_library):
    axpy = compiled("axpy")
    bad, good, y = (gpu_library.put(np.full(1, value, "f4")) for value in (np.nan, 1, 0))
    for look in (wl.synchronize, lambda: compiled("chain")(gpu_library.put(ramp(4)), 0)):
        axpy(1.0, bad, y)
        gpu_library.get(y)
        with pytest.raises(wl.CheckError, match=r"axpy\.py:3:5: x holds a NaN"):
            look()
        y[:] = 0
        axpy(1.0, good, y)
        wl.synchronize()
        assert gpu_library.get(y) == 1


def test_a_remembered_call_keeps_no_array_alive(gpu_library):
    chain, x = compiled("chain"), gpu_library.put(ramp(4))
    references = [weakref.ref(x), weakref.ref(chain(x, 1))]
    del x
    assert [reference() for reference in references] == [None, None]


def test_cpu_and_gpu_arrays_do_not_mix(gpu_library):
    x = gpu_library.put(ramp(4))
    with pytest.raises(wl.ArgumentError, match=r"`y`\) is on the CPU, but .* is on GPU 0"):
        compiled("axpy")(1.0, x, ramp(4))
    with pytest.raises(wl.ArgumentError, match="interpreter runs on the CPU"):
        compiled("chain").interpret(x, 1)
    with pytest.raises(wl.ArgumentError, match="overlaps"):
        compiled("axpy")(1.0, x[:3], x[1:])


def test_the_driver_gets_the_stream_and_leave_to_start_early(fake_gpu):
    import cupy

    axpy, x, y = compiled("axpy"), cupy.asarray(ramp(70)), cupy.asarray(ramp(70))
    axpy(1.0, x, y)
    with fake_gpu.stream() as stream:
        axpy(1.0, x, y)
    axpy(1.0, x[:0], y[:0])
    assert [(x.stream, x.blocks, x.early) for x in fake_gpu.launched] == [(0, 3, True), (stream, 3, True)]


def test_a_kernel_that_does_not_wait_is_not_started_early(fake_gpu):
    import cupy

    text = compiled("axpy").ir("ptx").replace('ptx.op "griddepcontrol.wait"', "")
    wl.compile(text, entry="axpy")(1.0, cupy.asarray(ramp(4)), cupy.asarray(ramp(4)))
    assert [x.early for x in fake_gpu.launched] == [False]


def test_work_goes_to_the_device_of_the_arrays(fake_gpu):
    import cupy

    chain = compiled("chain")
    with device.device(0).current():
        results = [chain(cupy.asarray(ramp(4), device=number), 1) for number in (1, 0, 1)]
        assert device.device(0).is_current()
    assert [result.data.device_id for result in results] == [1, 0, 1]
    assert all(result.get().tolist() == [1, 4, 7, 10] for result in results)
    assert fake_gpu.uploads == 2


def test_constants_go_up_once_and_are_freed_with_the_program(fake_gpu):
    import cupy

    chain = compiled("chain")
    for doublings in range(3):
        chain(cupy.asarray(ramp(4)), doublings)
    assert (fake_gpu.uploads, fake_gpu.freed) == (1, [])
    del chain
    gc.collect()
    assert len(fake_gpu.freed) == 1


def test_temporaries_that_never_meet_share_memory(fake_gpu):
    import cupy

    compiled("chain")(cupy.asarray(ramp(4)), 12)
    assert fake_gpu.memory[-1].size == 16  # They take turns in the workspace and in the result.


def test_a_jit_error_comes_with_the_drivers_log(fake_gpu):
    import cupy

    fake_gpu.jit_error = "ptxas application ptx input, line 7; fatal"
    with pytest.raises(wl.DeviceError, match=r"(?s)axpy_kernel: error 218.*line 7; fatal"):
        compiled("chain")(cupy.asarray(ramp(4)), 1)


def test_a_card_that_cannot_run_the_arch_is_refused(fake_gpu):
    import cupy

    fake_gpu.attributes[driver.CAPABILITY_MAJOR] = 8
    with pytest.raises(wl.DeviceError, match=r"Fake GPU has compute capability 8\.0, but code for sm_90a"):
        compiled("chain")(cupy.asarray(ramp(4)), 1)


def test_no_driver_is_one_clear_error(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libcuda-that-is-not-there.so")
    with pytest.raises(wl.DeviceError, match="no GPU to run on"):
        driver.library.__wrapped__()


@pytest.mark.gpu
def test_the_real_driver_explains_bad_ptx():
    kernel = compiled("axpy")._plan.kernels[0]
    with pytest.raises(wl.DeviceError, match=r"line \d+.*frobnicate"):
        device.device().function(kernel._replace(ptx=kernel.ptx.replace("fma.rn", "frobnicate")))


@pytest.mark.gpu
def test_dlpack_arrays_and_mixed_libraries_run_on_the_gpu():
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    x, y = cupy.arange(8, dtype="f4"), torch.ones(4, device="cuda")
    compiled("axpy")(2.0, x[::2], y)
    compiled("axpy")(1.0, Foreign(x[4:]), Foreign(y))
    assert y.tolist() == [5, 10, 15, 20]
    assert compiled("chain")(Foreign(y), 0).get().tolist() == [6, 12, 18, 24]


def test_many_kernels_are_loaded_at_once_and_each_only_once(fake_gpu):
    import cupy

    @wl.kernel
    def in_steps(x):
        for step in (1, 2, 3, 4, 1):
            for i in wl.grid(x.shape[0], step=32):
                x.store(i, 2 * x.load(i, 32) + step)

    in_steps(x := cupy.asarray(np.zeros(4, "f4")))
    assert x.get().tolist() == [53] * 4 and device.device().kernel_count == 4
