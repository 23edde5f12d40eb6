"""`gpu_library`: one interface to CuPy, to torch and to a fake of CuPy, so that a test runs on all three."""

import ctypes
from contextlib import contextmanager

import numpy as np
import pytest

from warploom.runtime import arrays, device, libraries

from ..support.fake_gpu import FakeGpu

SLEEP_CYCLES = 50_000_000


class Fake:
    def __init__(self, gpu):
        import cupy

        self.kind, self.put = cupy.ndarray, cupy.asarray
        self.stream, self.capture = gpu.stream, gpu.capture

    def get(self, array):
        return array.get()

    def keep_busy(self):
        pass


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.kind = self.cupy.ndarray

    def put(self, values):
        array = self.cupy.asarray(values)
        self.cupy.cuda.get_current_stream().synchronize()
        return array

    def get(self, array):
        return array.get()

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def keep_busy(self):
        self.cupy.zeros(2**28, "f4").cumsum()

    @contextmanager
    def capture(self):
        self.cupy.cuda.Device().synchronize()
        with self.stream() as stream:
            stream.begin_capture()
            try:
                yield lambda: graph.launch(self.cupy.cuda.get_current_stream())
            finally:
                graph = stream.end_capture()


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this build of torch has no CUDA")
        self.kind = self.torch.Tensor

    def put(self, values):
        bits = self.torch.from_numpy(values.view(f"i{values.itemsize}"))  # torch knows none of ml_dtypes'.
        return bits.view(getattr(self.torch, values.dtype.name)).cuda()

    def get(self, array):
        bits = array.cpu().view(getattr(self.torch, f"int{8 * array.itemsize}"))
        return bits.numpy().view(str(array.dtype).removeprefix("torch."))

    def stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def keep_busy(self):
        self.torch.cuda._sleep(SLEEP_CYCLES)

    @contextmanager
    def capture(self):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            yield graph.replay


@pytest.fixture
def fake_gpu(monkeypatch):
    with FakeGpu().installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def fake_torch(fake_gpu, monkeypatch):
    """Makes PyTorch's CPU tensors pass for the fake GPU's. It gives a function that puts one there."""
    torch = pytest.importorskip("torch")

    def put(x):
        storage = x.untyped_storage()
        whole = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
        fake_gpu.memory.append(np.ctypeslib.as_array(whole))
        return x

    def allocate(shape, strides, dtype):
        return put(torch.empty_strided(shape, strides, dtype=dtype))

    def allocator(_, shape, name):
        return lambda: put(torch.empty(shape, dtype=libraries.torch_dtype(name)))

    monkeypatch.setattr(arrays, "gpu_of", lambda _: 0)
    clone = torch.Tensor.clone
    monkeypatch.setattr(
        torch.Tensor, "clone", lambda x, **k: put(y) if type(y := clone(x, **k)) is torch.Tensor else y
    )
    monkeypatch.setattr(libraries.Torch, "allocator", allocator)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda _: fake_gpu.thread.stream, raising=False
    )
    monkeypatch.setattr(torch._C, "_cuda_getDevice", fake_gpu.current_device, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
    with device.device(0).current():
        yield put


@pytest.fixture(params=["fake", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch"))])
def gpu_library(request):
    if request.param == "fake":
        return Fake(request.getfixturevalue("fake_gpu"))
    return CuPy() if request.param == "cupy" else Torch()
