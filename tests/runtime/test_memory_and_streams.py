"""What a launch owes to the libraries of its arrays: order between streams, and memory that stays alive."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.runtime import device, dlpack, driver, streams

from .conftest import SLEEP_CYCLES
from .programs import Foreign, anew, compiled, in_a_process

COUNT = 1 << 16


@wl.kernel
def copy(x, out):
    for i in wl.grid(x.shape[0], step=1024):
        out.store(i, x.load(i, 1024))


class OnFakeGpu(Foreign):
    """A DLPack array in the fake GPU's memory, which notes the streams that it is told."""

    def __init__(self, gpu, values):
        super().__init__(gpu.allocate(values.shape, values.dtype))
        self.array[:], self.gpu = values, gpu

    def __dlpack__(self, stream=None, **options):
        if stream != dlpack.NO_STREAM:
            self.gpu.order.append((stream, "waits for", "producer"))
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0


def ones(count=4):
    return np.ones(count, "f4")


def test_a_dlpack_producer_is_told_the_stream_of_each_launch_and_then_waited_for(fake_gpu):
    y = OnFakeGpu(fake_gpu, ones())
    call = compiled("axpy").bind(2.0, OnFakeGpu(fake_gpu, ones()), y)
    for _ in range(2):
        fake_gpu.order.clear()
        with fake_gpu.stream() as stream:
            call()
        told = [(stream, "waits for", "producer")] * 2
        assert fake_gpu.order == [*told, (stream, "runs", "axpy_kernel"), ("host", "waits for", stream)]
    assert y.array.tolist() == [5] * 4


def test_two_libraries_streams_wait_for_each_other_unless_one_is_capturing(fake_gpu):
    with fake_gpu.stream() as own, fake_gpu.stream() as other, streams.shared(own, other, ()) as stream:
        assert (stream, fake_gpu.order) == (own, [(own, "waits for", other)])
    assert fake_gpu.order[1:] == [(other, "waits for", own)]
    with fake_gpu.capture():
        for pair in ((0, fake_gpu.graph.stream), (fake_gpu.graph.stream, own)):
            with streams.shared(*pair, ()) as stream:
                assert stream == fake_gpu.graph.stream
    assert len(fake_gpu.order) == 2


def test_a_bound_call_keeps_its_arrays_alive(gpu_library):
    x, y = gpu_library.put(ones()), gpu_library.put(ones())
    kernel = anew(copy)
    kernel(x, y)
    for bind in (lambda x, y: compiled("axpy").bind(1.0, x, y), lambda x, y: kernel.prepare(x, y).call):
        view = y[:]
        call, reference = bind(x, view), weakref.ref(view)
        del view
        assert reference() is not None
        del call
        assert reference() is None


def test_a_bound_call_that_ran_on_another_stream_outlasts_its_kernel(fake_gpu):
    import cupy

    call = compiled("axpy").bind(1.0, cupy.asarray(ones()), cupy.asarray(ones()))
    call()
    with fake_gpu.stream() as stream:
        call()
    del call
    assert fake_gpu.order[1:] == [(stream, "runs", "axpy_kernel"), ("host", "waits for", stream)]


def test_a_cupy_graph_keeps_its_memory_for_as_long_as_it_lives(fake_gpu, monkeypatch):
    import cupy

    made, empty = [], cupy.empty

    def noting(shape, dtype):
        array = empty(shape, dtype)
        made.extend([weakref.ref(array)] if shape else [])
        return array

    monkeypatch.setattr(cupy, "empty", noting)
    with fake_gpu.capture() as replay:
        compiled("chain")(cupy.asarray(ones()), 3)
    wl.synchronize()
    assert [reference() is not None for reference in made] == [True, True]  # The result, and the workspace.
    del replay
    gc.collect()
    wl.synchronize()
    assert [reference() for reference in made] == [None, None]


def test_a_new_thread_gets_the_first_devices_context_so_that_its_calls_are_quick(fake_gpu):
    gpu = device.device(0)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: gpu.is_current() and fake_gpu.thread.contexts).result() == [gpu.context]


def test_a_launch_stays_in_the_callers_context_if_that_is_on_the_arrays_gpu(fake_gpu):
    import cupy

    axpy, x, y = compiled("axpy"), cupy.asarray(ones()), cupy.asarray(ones())
    with fake_gpu.green_context() as green:
        axpy(1.0, x, y)
        with fake_gpu.green_context(1):
            axpy(1.0, x, y)
    assert [launch.context for launch in fake_gpu.launched] == [green, device.device(0).context]


def test_the_default_arch_is_that_of_the_arrays_gpu(fake_gpu):
    import cupy

    fake_gpu.capabilities[1] = (8, 6)
    kernel, program = anew(copy), wl.compile(wl.trace(lambda x: x + 1, ones()))
    for number, arch in [(0, "sm_90a"), (1, "sm_86"), (0, "sm_90a")]:
        x, y = (cupy.asarray(ones(), device=number) for _ in range(2))
        fake_gpu.launched.clear()
        kernel(x, y), program(x)
        made = [kernel.compile(x, y), kernels.softmax.compile(x), *program.launches(x), *fake_gpu.launched]
        assert [f".target {arch}\n" in code.ptx for code in made] == [True] * 5
    with pytest.raises(wl.DeviceError, match="compile for sm_86"):
        kernel(*(cupy.asarray(ones(), device=1) for _ in range(2)), arch="sm_90a")


def test_work_on_cpu_arrays_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr(driver, "is_started", lambda: False)
    monkeypatch.setattr(driver, "library", lambda: pytest.fail("CUDA was started"))
    anew(copy)(ones(), y := ones() * 0)
    program = wl.compile(wl.trace(lambda x: x + 1, y))
    assert program(y).tolist() == [2] * 4 and kernels.softmax(y).tolist() == [0.25] * 4
    program.launches(y), program.explain(y)


@pytest.mark.parametrize(("version", "rows", "cleared"), [(13000, 8, 1), (13000, 520, 0), (13040, 8, 0)])
def test_bit_85_of_small_tensor_maps_is_cleared_on_the_drivers_that_set_it(fake_gpu, version, rows, cleared):
    import cupy

    fake_gpu.version = version
    with fake_gpu.capture():  # Nothing need run.
        compiled("copy")(*(cupy.asarray(np.ones((rows, 128), "f2"))[:, :64] for _ in range(2)))
    assert fake_gpu.launched[0].map_flags == [2**64 - 1 - (cleared << 21)] * 2


def test_immutable_arrays_and_later_versions_of_dlpack_are_refused():
    class Immutable(Foreign):
        __module__ = "jaxlib._jax"

    class Later(Foreign):
        def __dlpack__(self, **options):
            capsule = self.array.__dlpack__(**options)
            ctypes.c_uint32.from_address(dlpack._pointer(capsule, b"dltensor_versioned")).value = 2
            return capsule

    axpy, y = compiled("axpy"), ones()
    axpy(1.0, Immutable(ones()), y)
    for array, message in [(Immutable(y), "read-only"), (Later(y), "version 2 of DLPack")]:
        with pytest.raises(wl.ArgumentError, match=message):
            axpy(1.0, ones(), array)
    assert y.tolist() == [2] * 4


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.gpu
def test_a_cupy_graph_does_not_write_into_later_arrays(cupy):
    a, b = cupy.ones((128, 8192), "f2"), cupy.ones((8192, 128), "f2")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        c = kernels.softmax(kernels.matmul(a, b, split=8))
        graph, result = stream.end_capture(), weakref.ref(c)
        later = [cupy.full(size, 7, "f4") for size in (1 << 13, 1 << 14, 1 << 17) for _ in range(8)]
        graph.launch(stream)
        assert all((x == 7).all() for x in later) and (c == 1 / 128).all()
    del graph, c
    for _ in range(1000):  # The driver tells of the graph's end from another thread.
        wl.synchronize()
    assert result() is None


@pytest.mark.gpu
def test_a_cupy_graph_captures_a_call_that_torch_leads(torch, cupy):
    x, out = cupy.ones(COUNT, "f4"), torch.zeros(COUNT, device="cuda")
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        copy(x, out)
        graph = stream.end_capture()
        x.fill(5)
        graph.launch(stream)
    stream.synchronize()
    assert (out == 5).all()


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["cupy", "dlpack"])
def test_a_launch_waits_for_the_other_library_which_then_waits_for_it(torch, cupy, wrap):
    x, tensor, side = cupy.ones(COUNT, "f4"), torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    for value in (1, 5):  # The first round loads the kernels.
        torch.cuda.synchronize()
        torch.cuda._sleep(SLEEP_CYCLES)  # On the default stream, which is CuPy's too.
        x.fill(value)
        with torch.cuda.stream(side):
            copy(wrap(x), tensor)
            assert (tensor == value).all()
            torch.cuda._sleep(SLEEP_CYCLES)
            copy(tensor + 1, wrap(x))
        assert (x == value + 1).all()


@pytest.mark.gpu
def test_a_temporary_dlpack_array_outlives_the_kernel(torch, cupy):
    out, side = cupy.zeros(COUNT, "f4"), torch.cuda.Stream()
    for value in (1.0, 5.0):
        torch.cuda._sleep(SLEEP_CYCLES)
        with torch.cuda.stream(side):
            copy(Foreign(torch.full((COUNT,), value, device="cuda")), out)
            torch.full((COUNT,), -1.0, device="cuda")
        assert (out == value).all()


@pytest.mark.gpu
def test_a_bound_temporary_outlives_a_kernel_on_another_stream(torch):
    out, side = torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    for value in (1.0, 5.0):
        call = copy.prepare(torch.full((COUNT,), value, device="cuda"), out).call
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLEEP_CYCLES)
            call()
        del call
        torch.full((COUNT,), -1.0, device="cuda")
        side.synchronize()
        assert (out == value).all()


@pytest.mark.gpu
def test_a_launch_is_in_order_with_a_green_context(tmp_path):
    script = """
        import torch
        from warploom import kernels
        from tests.runtime.test_memory_and_streams import COUNT, SLEEP_CYCLES, copy

        x, out = torch.ones(COUNT, device="cuda"), torch.zeros(COUNT, device="cuda")
        copy(x, out)
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        for value in (2, 3):
            torch.cuda._sleep(SLEEP_CYCLES)
            copy(x.fill_(value), out)
            assert (out == value).all()
        a = torch.ones(2048, 2048, device="cuda", dtype=torch.float16)
        assert (kernels.matmul(a, a) == 2048).all()
        green.pop_context()
    """
    done = in_a_process(script, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_a_child_can_use_the_gpu_after_calls_on_cpu_arrays(tmp_path):
    script = """
        import os, cupy, numpy as np
        from warploom import kernels
        from warploom.runtime.device import card_architecture

        kernels.softmax(np.ones(8, "f4"))
        print(card_architecture(), flush=True)
        if not os.fork():
            os._exit(int(kernels.softmax(cupy.ones(8, "f4")).sum() != 1))
        assert os.wait()[1] == 0
    """
    done = in_a_process(script, tmp_path)
    assert (done.returncode, done.stdout.strip()) == (0, device.device().arch), done.stderr


@pytest.mark.gpu
def test_jax_arrays_are_read_and_never_written(tmp_path):
    pytest.importorskip("jax")
    script = """
        import os
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax.numpy as jnp, pytest
        import warploom as wl
        from tests.runtime.test_memory_and_streams import copy

        x = jnp.ones(8)
        assert wl.kernels.softmax(x).tolist() == [0.125] * 8
        with pytest.raises(wl.ArgumentError, match="read-only"):
            copy(x + 1, x)
    """
    done = in_a_process(script, tmp_path)
    assert done.returncode == 0, done.stderr
