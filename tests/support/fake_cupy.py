"""A stand-in for CuPy, whose arrays belong to a `FakeGpu`."""

from types import ModuleType, SimpleNamespace

import numpy as np


def fake_cupy(gpu):
    """The part of CuPy that the runtime and its tests use."""

    class MemoryPointer(SimpleNamespace):
        def __add__(self, offset):
            return MemoryPointer(ptr=self.ptr + offset, device_id=self.device_id)

    class ndarray:
        def __init__(self, shape, dtype, memptr, strides):
            self.shape, self.dtype, self.data, self.strides = (
                tuple(shape),
                np.dtype(dtype),
                memptr,
                tuple(strides),
            )
            self.itemsize = self.dtype.itemsize

        def get(self):
            return self.host().copy()

        def host(self):
            if 0 in self.shape:
                return np.empty(self.shape, self.dtype)
            return np.ndarray(self.shape, self.dtype, *gpu.at(self.data.ptr), self.strides)

        def __getitem__(self, index):
            return wrap(self.host()[index], self.data.device_id)

        def __setitem__(self, index, value):
            self.host()[index] = value

        def view(self, dtype):
            assert np.dtype(dtype).itemsize == self.itemsize
            return ndarray(self.shape, dtype, self.data, self.strides)

        def transpose(self, *axes):
            return wrap(self.host().transpose(*axes), self.data.device_id)

    def wrap(array, device):
        return ndarray(
            array.shape, array.dtype, MemoryPointer(ptr=array.ctypes.data, device_id=device), array.strides
        )

    def empty(shape, dtype):
        if np.dtype(dtype).name.startswith("float8"):  # CuPy has these only as views of other arrays.
            raise ValueError(f"Unsupported dtype {dtype}")
        return wrap(gpu.allocate(shape, dtype), gpu.current_device())

    def asarray(values, device=0):
        array = gpu.allocate(values.shape, values.dtype)
        array[...] = values
        return wrap(array, device)

    cupy = ModuleType("cupy")
    cupy.ndarray, cupy.asarray, cupy.empty = ndarray, asarray, empty
    cupy.cuda = SimpleNamespace(get_current_stream=lambda *_: SimpleNamespace(ptr=gpu.thread.stream))
    return cupy
