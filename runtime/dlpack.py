"""Reads what an array says of itself through DLPack, for libraries that have no support of their own here.

NumPy's and CuPy's importers refuse some narrow floats. The capsule is only borrowed: for as long as it lives
it keeps the memory alive, and its destructor gives the memory back. The structures are those of
https://dmlc.github.io/dlpack/latest/c_api.html.
"""

import ctypes
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..errors import ArgumentError

HOST_DEVICES = (1, 3)  # Ordinary and pinned memory.
CUDA_DEVICES = (2, 13)  # Device and managed memory.
LEGACY_STREAM = 1  # DLPack's name for stream 0.

_READ_ONLY, _COPIED = 1, 2
_DTYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_DTYPES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}


class _Tensor(Structure):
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
        ("tensor", _Tensor),
    ]


_CAPSULE_TEST = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_CAPSULE_QUERY = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
_is_named = _CAPSULE_TEST(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = _CAPSULE_QUERY(("PyCapsule_GetPointer", ctypes.pythonapi))


class Borrowed(NamedTuple):
    capsule: object
    dtype: str
    """Its name in NumPy or in ml_dtypes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; None means dense and row-major."""
    address: int
    writable: bool


def borrow(value: Any, stream: int | None) -> Borrowed:
    """The array's description. On a GPU, its library also makes `stream` wait until the data is ready."""
    order = {} if stream is None else {"stream": stream or LEGACY_STREAM}
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 0), **order)
        except TypeError:  # A library from before DLPack 1.0.
            capsule = value.__dlpack__(**order)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"cannot be shared through DLPack: {error}") from None
    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        tensor, writable = versioned.tensor, not versioned.flags & (_READ_ONLY | _COPIED)
    elif _is_named(capsule, b"dltensor"):
        tensor, writable = _Tensor.from_address(_pointer(capsule, b"dltensor")), True
    else:
        raise ArgumentError("has a __dlpack__ that gives no DLPack capsule")
    dtype = _DTYPES.get(tensor.code, f"DLPack type {tensor.code}").format(tensor.bits)
    return Borrowed(
        capsule,
        dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        tuple(tensor.shape[: tensor.rank]),
        tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        (tensor.data or 0) + tensor.byte_offset,
        writable,
    )
