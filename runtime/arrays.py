"""One description of an array, whichever library made it.

No library is imported to recognise its arrays: a caller who holds one has imported it already.
"""

import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..hardware.formats import FORMATS
from ..interpreter.elements import dtype_for
from ..interpreter.views import span
from . import dlpack
from .driver import import_cupy

Library = Literal["numpy", "torch", "cupy", "dlpack"]

_ARRAY_TYPES: dict[Library, str] = {"torch": "Tensor", "cupy": "ndarray", "numpy": "ndarray"}
_FORMAT_NAMES = {row.numpy: row.name for row in FORMATS.values() if row.name != "index"}
_span = lru_cache(maxsize=1024)(span)


class Array(NamedTuple):
    library: Library
    format: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    address: int
    device: int | None
    """The GPU's number; None for the CPU."""
    writable: bool
    value: Any
    """The caller's own object."""
    keeper: object = None
    """Whatever else must live for the address to stay valid."""

    @property
    def itemsize(self) -> int:
        return FORMATS[self.format].bytes

    @property
    def reach(self) -> range:
        """The offsets from its address of its lowest byte to its highest."""
        elements, size = _span(0, self.shape, self.strides), self.itemsize
        return range(elements.start * size, elements.stop * size)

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
    """The array's description, or None if it is no array. A refusal reads on from the argument's name."""
    library = library_of(type(value))
    if library is None:
        return None
    array = _DESCRIBERS[library](value)
    if array.address % array.itemsize and 0 not in array.shape:
        raise ArgumentError(
            f"starts at an address that is no multiple of {array.itemsize}; pass a copy of it"
        )
    return array


@cache
def _format(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")  # Another byte order prints as `>f4`, and so is refused.
    if name not in _FORMAT_NAMES:
        raise ArgumentError(f"holds {name}, which is not supported; use one of {', '.join(_FORMAT_NAMES)}")
    return _FORMAT_NAMES[name]


def _element_strides(value: Any) -> tuple[int, ...]:
    size = value.itemsize
    if any(stride % size for stride, extent in zip(value.strides, value.shape) if extent > 1):
        raise ArgumentError(f"has strides of {value.strides} bytes, not whole elements; pass a copy of it")
    return tuple([stride // size for stride in value.strides])


def _describe_numpy(value: Any) -> Array:
    format, address = _format(value.dtype), value.__array_interface__["data"][0]
    return Array(
        "numpy", format, value.shape, _element_strides(value), address, None, value.flags.writeable, value
    )


def _describe_cupy(value: Any) -> Array:
    format, data = _format(value.dtype), value.data
    device = data.device_id if data.device_id >= 0 else value.device.id  # Empty arrays may have no memory.
    return Array("cupy", format, value.shape, _element_strides(value), data.ptr, max(device, 0), True, value)


def _describe_torch(value: Any) -> Array:
    if not (value.is_cuda or value.is_cpu):
        raise ArgumentError(f"is on the device `{value.device}`; move it to the CPU or to an NVIDIA GPU")
    try:
        layout, address = (tuple(value.shape), value.stride()), value.data_ptr()
    except RuntimeError:
        raise ArgumentError("is not an ordinary strided tensor; make it dense first") from None
    if value.is_neg():
        raise ArgumentError("is a lazily negated view; call resolve_neg() on it")
    device = value.get_device() if value.is_cuda else None
    return Array("torch", _format(value.dtype), *layout, address, device, True, value)


def _describe_dlpack(value: Any) -> Array:
    kind, number = value.__dlpack_device__()
    if kind in dlpack.HOST_DEVICES:
        device, stream = None, None
    elif kind in dlpack.CUDA_DEVICES:
        device, stream = int(number), import_cupy().cuda.get_current_stream(int(number)).ptr
    else:
        raise ArgumentError(f"is on a device of DLPack type {int(kind)}; move it to the CPU or an NVIDIA GPU")
    capsule, dtype, shape, strides, address, writable = dlpack.borrow(value, stream)
    strides = dense_strides(shape) if strides is None else strides
    return Array("dlpack", _format(dtype), shape, strides, address, device, writable, value, capsule)


_DESCRIBERS = {
    "numpy": _describe_numpy,
    "cupy": _describe_cupy,
    "torch": _describe_torch,
    "dlpack": _describe_dlpack,
}


def as_numpy(array: Array) -> np.ndarray:
    """A NumPy array over the same addresses. For an array on a GPU, only its geometry may be used."""
    if array.library == "numpy":
        return np.asarray(array.value)
    dtype = dtype_for(FORMATS[array.format])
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
