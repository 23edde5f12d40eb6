"""What a call needs from the caller's array library: its current stream, new arrays, and views of them."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, Protocol

import numpy as np

from ..errors import ArgumentError
from ..hardware.formats import FORMATS
from ..interpreter.elements import dtype_for
from ..interpreter.views import span
from .arrays import Array
from .driver import import_cupy


class GpuLibrary(Protocol):
    """The first two are called at every launch, so they are made of the library's own fastest calls."""

    stream: Callable[[], int]
    address: Callable[[Any], int]

    def allocator(self, shape: tuple[int, ...], format: str) -> Callable[[], Any]:
        """A function that makes a new dense array, in the order of the current stream."""
        ...

    def view(self, base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """Other extents and strides over the memory of `base`, from `offset` elements past its first."""
        ...


def _torch_dtype(format: str) -> Any:
    return getattr(sys.modules["torch"], FORMATS[format].numpy)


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

    def allocator(self, shape: tuple[int, ...], format: str) -> Callable[[], Any]:
        return partial(self.torch.empty, shape, dtype=_torch_dtype(format), device=self.device)

    def view(self, base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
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

    def allocator(self, shape: tuple[int, ...], format: str) -> Callable[[], Any]:
        dtype = dtype_for(FORMATS[format])
        try:
            self.cupy.empty(0, dtype)
        except (TypeError, ValueError):
            raise ArgumentError(
                f"the program makes an array of {format}, which CuPy lacks; use torch"
            ) from None
        return partial(self.cupy.empty, shape, dtype)

    def view(self, base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if not isinstance(base, self.cupy.ndarray):
            base = self.cupy.from_dlpack(base)
        size = base.itemsize
        return self.cupy.ndarray(shape, base.dtype, base.data + offset * size, [size * x for x in strides])


def leader(arrays: Sequence[Array]) -> Array | None:
    """The argument whose library gives the stream and the results: the first tensor, else the first array."""
    for library in ("torch", "cupy"):
        for array in arrays:
            if array.library == library:
                return array
    return arrays[0] if arrays else None


def gpu_library(array: Array) -> GpuLibrary:
    assert array.device is not None
    return Torch(array.device) if array.library == "torch" else CuPy()


def like(result: Any, array: Array | None) -> Any:
    """A NumPy or CuPy result as an array of the library of `array`, without a copy where that can be.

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
        # NumPy exports none of ml_dtypes' formats through DLPack.
        return namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)
    return result
