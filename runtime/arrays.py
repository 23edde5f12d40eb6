"""Describes an array in the same way, whichever library made it.

No array library is imported here, since a caller who holds one of its arrays has already imported it.
"""

import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..hardware.dtypes import DTYPES
from ..interpreter.elements import numpy_dtype
from ..interpreter.views import span
from . import dlpack

Library = Literal["numpy", "torch", "cupy", "dlpack"]

_ARRAY_TYPES: dict[Library, str] = {"torch": "Tensor", "cupy": "ndarray", "numpy": "ndarray"}
_DTYPE_NAMES = {row.numpy: row.name for row in DTYPES.values() if row.name != "index"}


@lru_cache(1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype_name: str) -> range:
    elements, size = span(0, shape, strides), DTYPES[dtype_name].bytes
    return range(elements.start * size, elements.stop * size)


class Array(NamedTuple):
    library: Library
    format: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides are counted in elements."""
    address: int
    device: int | None
    """The GPU's number, or None for the CPU."""
    writable: bool
    value: Any
    """The caller's own object."""
    keeper: object = None
    """Any other object that must stay alive for the address to be valid."""

    @property
    def itemsize(self) -> int:
        return DTYPES[self.format].bytes

    @property
    def reach(self) -> range:
        """The range of bytes that the array spans, relative to its address."""
        return _reach(self.shape, self.strides, self.format)

    @property
    def byte_range(self) -> range:
        return range(self.address + self.reach.start, self.address + self.reach.stop)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


@lru_cache
def library_of(kind: type) -> Library | None:
    for name, base in _ARRAY_TYPES.items():
        if issubclass(kind, getattr(sys.modules.get(name), base, ())):
            return name
    speaks_dlpack = hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__")
    return "dlpack" if speaks_dlpack and not issubclass(kind, np.generic) else None


def describe(value: Any) -> Array | None:
    """Describe an array, or return None if the value is not one.

    An error's message is written to follow the argument's name, which the caller adds.
    """
    library = library_of(type(value))
    if library is None:
        return None
    array = _DESCRIBERS[library](value)
    if array.address % array.itemsize and 0 not in array.shape:
        raise ArgumentError(
            f"starts at an address that is not a multiple of {array.itemsize}; pass a copy of it"
        )
    return array


@cache
def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")  # Another byte order prints as `>f4`, and so is refused.
    if name not in _DTYPE_NAMES:
        raise ArgumentError(f"holds {name}, which is not supported; use one of {', '.join(_DTYPE_NAMES)}")
    return _DTYPE_NAMES[name]


def _element_strides(value: Any) -> tuple[int, ...]:
    size = value.itemsize
    if any(stride % size for stride, extent in zip(value.strides, value.shape) if extent > 1):
        raise ArgumentError(f"has strides of {value.strides} bytes, not whole elements; pass a copy of it")
    return tuple([stride // size for stride in value.strides])


def _describe_numpy(value: Any) -> Array:
    format, address = _dtype_name(value.dtype), value.__array_interface__["data"][0]
    return Array(
        "numpy", format, value.shape, _element_strides(value), address, None, value.flags.writeable, value
    )


def _cupy_device(value: Any) -> int:
    number = value.data.device_id
    return number if number >= 0 else max(value.device.id, 0)  # Empty arrays may have no memory.


def _describe_cupy(value: Any) -> Array:
    layout = _dtype_name(value.dtype), value.shape, _element_strides(value)
    return Array("cupy", *layout, value.data.ptr, _cupy_device(value), True, value)


def _describe_torch(value: Any) -> Array:
    if not (value.is_cuda or value.is_cpu):
        raise ArgumentError(f"is on the device `{value.device}`; move it to the CPU or to an NVIDIA GPU")
    try:
        layout, address = (tuple(value.shape), value.stride()), value.data_ptr()
    except RuntimeError:
        raise ArgumentError(
            "is not an ordinary strided tensor with memory; pass a plain, dense one"
        ) from None
    if value.is_neg():
        raise ArgumentError("is a lazily negated view; call resolve_neg() on it")
    return Array("torch", _dtype_name(value.dtype), *layout, address, gpu_of(value), True, value)


def _describe_dlpack(value: Any) -> Array:
    kind, number = value.__dlpack_device__()
    if kind in dlpack.HOST_DEVICES:
        device, stream = None, None
    elif kind in dlpack.CUDA_DEVICES:
        # Each launch gives the producer its stream later. JAX would mistake NO_STREAM for a stream handle.
        device, stream = int(number), dlpack.LEGACY_STREAM if dlpack.is_immutable(value) else dlpack.NO_STREAM
    else:
        raise ArgumentError(f"is on a device of DLPack type {int(kind)}; move it to the CPU or an NVIDIA GPU")
    capsule, dtype, shape, strides, address, writable = dlpack.borrow(value, stream)
    strides = dense_strides(shape) if strides is None else strides
    return Array("dlpack", _dtype_name(dtype), shape, strides, address, device, writable, value, capsule)


def gpu_of(value: Any) -> int | None:
    """Return the number of the GPU that holds `value`, or None if it is not an array on a GPU."""
    match library_of(type(value)):
        case "torch":
            return value.get_device() if value.is_cuda else None
        case "cupy":
            return _cupy_device(value)
        case "dlpack":
            kind, number = value.__dlpack_device__()
            return int(number) if kind in dlpack.CUDA_DEVICES else None
    return None


_DESCRIBERS = {
    "numpy": _describe_numpy,
    "cupy": _describe_cupy,
    "torch": _describe_torch,
    "dlpack": _describe_dlpack,
}


def as_numpy(array: Array) -> np.ndarray:
    """Return a NumPy array over the same addresses. For a GPU array, its elements must not be accessed."""
    if array.library == "numpy":
        return np.asarray(array.value)
    dtype = numpy_dtype(DTYPES[array.format])
    if 0 in array.shape:  # Its address may be null, which NumPy would not take.
        return np.empty(array.shape, dtype)
    interface = {
        "version": 3,
        "typestr": f"<u{array.itemsize}",
        "shape": array.shape,
        "strides": tuple(stride * array.itemsize for stride in array.strides),
        "data": (array.address, not array.writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, array=array)).view(dtype)
