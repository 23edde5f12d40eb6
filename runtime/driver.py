"""The CUDA driver through ctypes.

Names, numbers and layouts are those of `cuda.h`; see https://docs.nvidia.com/cuda/cuda-driver-api/.
No function is given `argtypes`, which would double the cost of a launch. So every pointer and every
64-bit number must be passed as a ctypes object: a bare Python int is cut to 32 bits.
"""

import ctypes
import sys
from functools import cache
from typing import Any

from ..errors import DeviceError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

MULTIPROCESSOR_COUNT, L2_CACHE_SIZE, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 38, 75, 76  # CUdevice_attribute
MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES = 5, 6  # CUjit_option
CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION, PREFERRED_CLUSTER_DIMENSION = 4, 6, 11  # CUlaunchAttributeID
CAPTURE_RELAXED = 2  # CUstreamCaptureMode
STREAM_NON_BLOCKING, EVENT_UNTIMED = 1, 2
USER_OBJECT_NO_SYNC, USER_OBJECT_MOVE = 1, 1  # Flags of cuUserObjectCreate and cuGraphRetainUserObject.
HOST_PORTABLE, HOST_MAPPED = 1, 2  # Flags of cuMemHostAlloc.

LOG_BYTES = 16384

_Status = ctypes.c_int * 1


def import_cupy() -> Any:
    """Import CuPy. That takes a second, and calls on PyTorch's tensors do not need it."""
    try:
        import cupy  # pyright: ignore[reportMissingImports]
    except ImportError as error:
        raise DeviceError(
            f"arrays on a GPU need CuPy ({str(error).strip().splitlines()[0]}); "
            "install warploom[cuda13], or warploom[cuda12] for an older driver"
        ) from None
    return cupy


@cache
def _opened(name: str) -> Any:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def is_started() -> bool:
    """Whether anything in this process has initialised CUDA. Asking does not initialise it."""
    cuda = _opened(LIBRARY)
    return cuda is not None and not cuda.cuDeviceGetCount(_Status())


@cache
def library() -> Any:
    """Return the initialised driver library. Call this only when there are arrays on a GPU."""
    if (cuda := _opened(LIBRARY)) is None:
        raise DeviceError(f"there is no GPU to run on: NVIDIA's driver ({LIBRARY}) is not installed")
    if status := cuda.cuInit(0):
        raise DeviceError(f"there is no GPU to run on: the driver says {_explain(cuda, status)}")
    if not hasattr(cuda, "cuTensorMapEncodeTiled"):
        raise DeviceError("NVIDIA's driver is too old; install one for CUDA 12 or later")
    return cuda


def _explain(cuda: Any, status: int) -> str:
    name, text = ctypes.c_char_p(), ctypes.c_char_p()
    cuda.cuGetErrorName(status, ctypes.byref(name))
    cuda.cuGetErrorString(status, ctypes.byref(text))
    return f"{(name.value or b'error %d' % status).decode()} ({(text.value or b'unknown').decode()})"


def failure(action: str, status: int) -> DeviceError:
    return DeviceError(f"{action} failed: {_explain(library(), status)}")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise failure(function, status)


def query(kind: Any, function: str, *arguments: Any) -> Any:
    """Call a driver function whose first parameter is an output of the ctypes type `kind`, and return it."""
    answer = kind()
    call(function, ctypes.byref(answer), *arguments)
    return answer.value


def is_capturing(stream: int) -> bool:
    # The default stream never captures, and querying it during another stream's capture is an error.
    if not stream:
        return False
    answer = _Status()
    if status := library().cuStreamIsCapturing(ctypes.c_void_p(stream), answer):
        raise failure("cuStreamIsCapturing", status)
    return answer[0] != 0


def load_kernel(ptx: str, name: str) -> int:
    """Compile PTX in the current context, and return the handle of its kernel. It is never unloaded."""
    log, module = ctypes.create_string_buffer(LOG_BYTES), ctypes.c_void_p()
    options = (ctypes.c_int * 2)(JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES)
    values = (ctypes.c_void_p * 2)(ctypes.addressof(log), LOG_BYTES)
    cuda = library()
    if status := cuda.cuModuleLoadDataEx(ctypes.byref(module), ptx.encode(), len(options), options, values):
        reason = f"{_explain(cuda, status)}\n{log.value.decode(errors='replace')}"
        raise DeviceError(f"the driver cannot load the kernel {name}: {reason}".strip())
    return query(ctypes.c_void_p, "cuModuleGetFunction", module, name.encode())
