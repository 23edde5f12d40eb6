"""One GPU: its context, its loaded kernels, and the constants sent to it."""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from ..errors import DeviceError
from ..hardware.architectures import architecture, best_for
from . import driver, faults
from .plan import KernelCode

NAME_BYTES = 256


class _Slot(threading.local):
    """Where the driver writes this thread's current context."""

    def __init__(self) -> None:
        self.context = (c_void_p * 1)()


def _name_of(handle: int) -> str:
    name = ctypes.create_string_buffer(NAME_BYTES)
    driver.call("cuDeviceGetName", name, NAME_BYTES, handle)
    return name.value.decode()


class Device:
    """It works in the primary context, which is the one that torch and CuPy use."""

    def __init__(self, number: int) -> None:
        handle = driver.query(c_int, "cuDeviceGet", number)
        self.context: int = driver.query(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self.name = _name_of(handle)

        def attribute(which: int) -> int:
            return driver.query(c_int, "cuDeviceGetAttribute", which, handle)

        self.processors, self.cache_bytes = (
            attribute(driver.MULTIPROCESSOR_COUNT),
            attribute(driver.L2_CACHE_SIZE),
        )
        self.capability = (attribute(driver.CAPABILITY_MAJOR), attribute(driver.CAPABILITY_MINOR))
        self._slot, self._get_current = _Slot(), driver.library().cuCtxGetCurrent
        # Kernels stay loaded for good: a CUDA graph may hold one, and nothing says when that ends.
        self._functions: dict[tuple[str, int], Any] = {}

    def require(self, arch: str) -> None:
        target, own = architecture(arch), best_for(self.capability)
        if not target.runs_on(self.capability):
            found, needed = (
                "{}.{}".format(*capability) for capability in (self.capability, target.capability)
            )
            needed += " and later" if target.is_portable else ""
            remedy = f"compile for {own.name}, or " if own else ""
            raise DeviceError(
                f"the {self.name} has compute capability {found}, but code for {arch} runs only on {needed}; "
                f"{remedy}pass CPU arrays to interpret the program"
            )

    def is_current(self) -> bool:
        slot = self._slot.context
        self._get_current(slot)
        return slot[0] == self.context

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this device the thread's own for a while."""
        driver.call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            driver.library().cuCtxPopCurrent_v2(byref(c_void_p()))

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Also allow what the capture of a CUDA graph forbids. Such work is done once, uncaptured."""
        mode = c_int(driver.CAPTURE_RELAXED)
        with self.current():
            driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                driver.library().cuThreadExchangeStreamCaptureMode(byref(mode))

    def function(self, kernel: KernelCode) -> c_void_p:
        """The kernel's handle. The first request has the driver compile the PTX."""
        key = (kernel.ptx, kernel.shared_bytes)
        loaded = self._functions.get(key) or self._functions.setdefault(key, self._load(kernel))
        return c_void_p(loaded.ptr)

    def _load(self, kernel: KernelCode) -> Any:
        cupy, ptx = driver.import_cupy(), kernel.ptx.encode()
        with self.setting_up():
            module = cupy.cuda.Module()
            try:
                module.load(ptx)
                function = module.get_function(kernel.name)  # It keeps its module alive.
            except RuntimeError as error:
                log = driver.jit_log(ptx)
                raise DeviceError(
                    f"the driver cannot load the kernel {kernel.name}: {error}\n{log}".strip()
                ) from None
            handle = c_void_p(function.ptr)
            driver.call("cuFuncSetAttribute", handle, driver.MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        return function

    def synchronize(self) -> None:
        with self.current():
            status = driver.library().cuCtxSynchronize()
        faults.raise_pending()
        if status:
            raise driver.failure(f"work on the {self.name}", status)


class Constant:
    """Bytes on a device, there by the time this returns, and freed with this object."""

    def __init__(self, device: Device, data: bytes) -> None:
        with device.setting_up():
            self.address: int = driver.query(c_uint64, "cuMemAlloc_v2", c_size_t(max(len(data), 1)))
            self._finalizer = weakref.finalize(self, _free, device, self.address)
            self._finalizer.atexit = False
            # A stream of its own, since the caller's may be capturing, and stream 0 would disturb that.
            stream = c_void_p(driver.query(c_void_p, "cuStreamCreate", driver.STREAM_NON_BLOCKING))
            try:
                driver.call("cuMemcpyHtoDAsync_v2", c_uint64(self.address), data, c_size_t(len(data)), stream)
                driver.call("cuStreamSynchronize", stream)
            finally:
                driver.library().cuStreamDestroy_v2(stream)

    def keep_for_good(self) -> None:
        self._finalizer.detach()


def _free(device: Device, address: int) -> None:
    with suppress(DeviceError), device.setting_up():  # After a fault there is nothing left to free.
        driver.call("cuMemFree_v2", c_uint64(address))  # It waits for the kernels that may still read it.


_DEVICES: dict[int, Device] = {}


def device(number: int = 0) -> Device:
    """The GPU with this number; a `DeviceError` says why there is none."""
    return _DEVICES.get(number) or _DEVICES.setdefault(number, Device(number))


def card_architecture() -> str | None:
    """The best target for the first GPU, if there is one that any suits. It makes no context there."""
    try:
        handle = driver.query(c_int, "cuDeviceGet", 0)
        major, minor = (
            driver.query(c_int, "cuDeviceGetAttribute", which, handle)
            for which in (driver.CAPABILITY_MAJOR, driver.CAPABILITY_MINOR)
        )
    except DeviceError:
        return None
    target = best_for((major, minor))
    return target and target.name


def card_name() -> str | None:
    """What the driver calls the first GPU, if there is one. It makes no context there."""
    try:
        return _name_of(driver.query(c_int, "cuDeviceGet", 0))
    except DeviceError:
        return None


def synchronize() -> None:
    """Wait for every GPU that warploom has used, and raise `CheckError` if a kernel's check failed."""
    for used in list(_DEVICES.values()):
        used.synchronize()
