"""Describes an array through DLPack, for array libraries that the runtime does not support directly.

The importers of NumPy and CuPy refuse some narrow floats, so this module reads the capsule itself. The
capsule is only borrowed: it keeps the memory alive, and its destructor releases the memory. The structures
follow https://dmlc.github.io/dlpack/latest/c_api.html.
"""

import ctypes
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..errors import ArgumentError

HOST_DEVICES = (1, 3)  # Ordinary and pinned memory.
CUDA_DEVICES = (2, 13)  # Device and managed memory.
LEGACY_STREAM = 1  # DLPack's name for stream 0.
NO_STREAM = -1  # Asks the producer not to synchronise.
MAJOR_VERSION = 1  # Other major versions lay the structures out differently.

# These libraries' arrays are immutable, but they export unversioned capsules, which have no read-only flag.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")

_READ_ONLY, _COPIED = 1, 2
_DTYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_DTYPES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}


class _DLTensor(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class _Versioned(Structure):
    _fields_ = [
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _DLTensor),
    ]


_CAPSULE_TEST = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_CAPSULE_QUERY = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
_is_named = _CAPSULE_TEST(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = _CAPSULE_QUERY(("PyCapsule_GetPointer", ctypes.pythonapi))


class Borrowed(NamedTuple):
    capsule: object
    dtype: str
    """The dtype's name in NumPy or in ml_dtypes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """The strides in elements, or None for a contiguous row-major array."""
    address: int
    writable: bool


def is_immutable(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] in _IMMUTABLE for kind in type(value).__mro__)


def borrow(value: Any, stream: int | None) -> Borrowed:
    """Describe the array. On a GPU, its library also makes `stream` wait until the data is ready."""
    order = {} if stream is None else {"stream": stream}
    try:
        try:
            capsule = value.__dlpack__(max_version=(MAJOR_VERSION, 0), **order)
        except TypeError:  # A library from before DLPack 1.0.
            capsule = value.__dlpack__(**order)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if stream == NO_STREAM:  # Not every library supports NO_STREAM.
            return borrow(value, None)
        raise ArgumentError(f"cannot be shared through DLPack: {error}") from None
    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if (major := versioned.version[0]) != MAJOR_VERSION:
            raise ArgumentError(
                f"comes in version {major} of DLPack, and warploom reads version {MAJOR_VERSION}; "
                "convert it to a NumPy, CuPy or torch array"
            )
        tensor, writable = versioned.tensor, not versioned.flags & (_READ_ONLY | _COPIED)
    elif _is_named(capsule, b"dltensor"):
        tensor, writable = _DLTensor.from_address(_pointer(capsule, b"dltensor")), True
    else:
        raise ArgumentError("has a __dlpack__ that gives no DLPack capsule")
    dtype = _DTYPES.get(tensor.code, f"DLPack type {tensor.code}").format(tensor.bits)
    return Borrowed(
        capsule,
        dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        tuple(tensor.shape[: tensor.rank]),
        tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        (tensor.data or 0) + tensor.byte_offset,
        writable and not is_immutable(value),
    )
