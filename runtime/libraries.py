"""What a call needs from the caller's array library: its current stream, new arrays, and views of them."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, Protocol

import numpy as np

from ..hardware.dtypes import DTYPES
from ..interpreter.elements import numpy_dtype
from ..interpreter.views import span
from .arrays import Array
from .driver import import_cupy


class GpuLibrary(Protocol):
    """An array library on a GPU. Every launch calls `stream` and `address`, so they use its fastest API."""

    stream: Callable[[], int]
    address: Callable[[Any], int]

    def allocator(self, shape: tuple[int, ...], dtype_name: str) -> Callable[[], Any]:
        """Return a function that allocates a contiguous array, ordered on the current stream."""
        ...

    def view(self, base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """Return a view of the memory of `base` that starts `offset` elements after its first element."""
        ...


def torch_dtype(dtype_name: str) -> Any:
    return getattr(sys.modules["torch"], DTYPES[dtype_name].numpy)


class Torch:
    def __init__(self, device: int) -> None:
        self.torch = torch = sys.modules["torch"]
        self.device = torch.device("cuda", device)
        self.address = methodcaller("data_ptr")
        # The private call takes 0.1 us and the public one several. Triton and Inductor rely on it too.
        if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            self.stream = partial(raw, device)
        else:
            self.stream = lambda: torch.cuda.current_stream(device).cuda_stream

    def allocator(self, shape: tuple[int, ...], dtype_name: str) -> Callable[[], Any]:
        return partial(self.torch.empty, shape, dtype=torch_dtype(dtype_name), device=self.device)

    def view(self, base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if not isinstance(base, self.torch.Tensor):
            base = self.torch.from_dlpack(base)
        start = base.storage_offset() + span(offset, shape, strides).start
        forward = base.as_strided(shape, [abs(stride) for stride in strides], start)
        backward = [axis for axis, stride in enumerate(strides) if stride < 0]
        return forward.flip(backward) if backward else forward  # torch has no negative strides.


class CuPy:
    """Its calls act on the current device, which the launcher sets."""

    def __init__(self) -> None:
        self.cupy = import_cupy()
        self.address = attrgetter("data.ptr")
        current = self.cupy.cuda.get_current_stream
        self.stream = lambda: current().ptr

    def allocator(self, shape: tuple[int, ...], dtype_name: str) -> Callable[[], Any]:
        dtype = numpy_dtype(DTYPES[dtype_name])
        try:
            self.cupy.empty(0, dtype)
        except (TypeError, ValueError):  # CuPy cannot allocate 8-bit floats, but it can view bytes as them.
            return lambda: self.cupy.empty(shape, f"u{dtype.itemsize}").view(dtype)
        return partial(self.cupy.empty, shape, dtype)

    def view(self, base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if not isinstance(base, self.cupy.ndarray):
            base = self.cupy.from_dlpack(base)
        size = base.itemsize
        bits = self.cupy.ndarray(shape, f"u{size}", base.data + offset * size, [size * x for x in strides])
        return bits.view(base.dtype)  # This also works for the dtypes that CuPy cannot allocate.


def leader(arrays: Sequence[Array]) -> Array | None:
    """Choose the argument whose library supplies the stream and the results: torch, then CuPy, then any."""
    for library in ("torch", "cupy"):
        for array in arrays:
            if array.library == library:
                return array
    return arrays[0] if arrays else None


def gpu_library(array: Array) -> GpuLibrary:
    assert array.device is not None
    return Torch(array.device) if array.library == "torch" else CuPy()


def like(result: Any, array: Array | None) -> Any:
    """Convert a NumPy or CuPy result to the library of `array`, without a copy if possible.

    A scalar becomes a Python number.
    """
    if isinstance(result, np.generic):
        return result.item()
    if array is None or isinstance(result, int | float):
        return result
    if array.library == "torch" and isinstance(result, np.ndarray):
        if not result.flags.writeable or min(result.strides, default=0) < 0:
            result = result.copy()
        torch = sys.modules["torch"]
        return torch.from_numpy(result.view(f"i{result.itemsize}")).view(getattr(torch, result.dtype.name))
    if array.library == "dlpack" and hasattr(array.value, "__array_namespace__"):
        namespace = array.value.__array_namespace__()
        # NumPy exports none of ml_dtypes' dtypes through DLPack.
        return namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)
    return result
