"""`gpu_library`: one interface to CuPy, to torch and to a fake of CuPy, so that a test runs on all three."""

from contextlib import contextmanager

import pytest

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
        return self.torch.from_numpy(values).cuda()

    def get(self, array):
        return array.cpu().numpy()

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


@pytest.fixture(params=["fake", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch"))])
def gpu_library(request):
    if request.param == "fake":
        return Fake(request.getfixturevalue("fake_gpu"))
    return CuPy() if request.param == "cupy" else Torch()
