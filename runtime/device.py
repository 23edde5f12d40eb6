"""One GPU: its context, its loaded kernels, and the constants uploaded to it."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ..errors import DeviceError
from ..hardware.architectures import architecture
from . import driver, faults, streams
from .cards import card, first_card
from .plan import KernelCode
from .tensor_maps import TensorMaps


class _CurrentContext(threading.local):
    """Per-thread storage into which the driver writes the current context and its device."""

    def __init__(self) -> None:
        self.context, self.device = (c_void_p * 1)(), (c_int * 1)()


class Device:
    """One GPU. Kernels and constants are set up in its primary context, which torch and CuPy also use.

    Launches go to the caller's current context if it belongs to this device, so green contexts work too.
    """

    def __init__(self, number: int) -> None:
        handle = self._handle = driver.query(c_int, "cuDeviceGet", number)
        self.context: int = driver.query(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self.name, self.capability = found = card(number)
        self.arch, self._is_first = found.arch, number == 0
        self.driver_version: int = driver.query(c_int, "cuDriverGetVersion")

        def attribute(which: int) -> int:
            return driver.query(c_int, "cuDeviceGetAttribute", which, handle)

        self.processors, self.cache_bytes = (
            attribute(driver.MULTIPROCESSOR_COUNT),
            attribute(driver.L2_CACHE_SIZE),
        )
        self._current, self._get_current = _CurrentContext(), driver.library().cuCtxGetCurrent
        self.tensor_maps = TensorMaps(self.driver_version)
        # Kernels are never unloaded: a CUDA graph may refer to one, and there is no way to tell for how long.
        self._functions: dict[tuple[str, int], int] = {}

    @property
    def kernel_count(self) -> int:
        """How many kernels have been loaded."""
        return len(self._functions)

    def require(self, arch: str) -> None:
        target = architecture(arch)
        if not target.runs_on(self.capability):
            found, needed = (
                "{}.{}".format(*capability) for capability in (self.capability, target.capability)
            )
            needed += " and later" if target.is_portable else ""
            remedy = f"compile for {self.arch}, or " if self.arch else ""
            raise DeviceError(
                f"the {self.name} has compute capability {found}, but code for {arch} runs only on {needed}; "
                f"{remedy}pass CPU arrays to interpret the program"
            )

    def is_current(self) -> bool:
        """Whether this thread's current context belongs to this device.

        A thread with none gets the first device's, as it would from its first call of the CUDA runtime.
        PyTorch's backward passes run in such a thread.
        """
        slot = self._current.context
        self._get_current(slot)
        if slot[0] == self.context:
            return True
        if not slot[0] and self._is_first:
            driver.call("cuCtxSetCurrent", c_void_p(self.context))
            return True
        answer = self._current.device
        return not driver.library().cuCtxGetDevice(answer) and answer[0] == self._handle

    def current(self) -> AbstractContextManager[None]:
        """Return a context manager that makes this device current for the calling thread."""
        return nullcontext() if self.is_current() else self._primary()

    @contextmanager
    def _primary(self) -> Iterator[None]:
        driver.call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            driver.library().cuCtxPopCurrent_v2(byref(c_void_p()))

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Enter the primary context, and allow calls that CUDA graph capture forbids.

        They are not captured.
        """
        mode = c_int(driver.CAPTURE_RELAXED)
        with self._primary():
            driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                driver.library().cuThreadExchangeStreamCaptureMode(byref(mode))

    def function(self, kernel: KernelCode) -> c_void_p:
        """Return the kernel's handle. On first use, the driver compiles the PTX."""
        key = (kernel.ptx, kernel.shared_bytes)
        return c_void_p(self._functions.get(key) or self._functions.setdefault(key, self._load(kernel)))

    def _load(self, kernel: KernelCode) -> int:
        with self.setting_up():
            function = c_void_p(handle := driver.load_kernel(kernel.ptx, kernel.name))
            driver.call("cuFuncSetAttribute", function, driver.MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        return handle

    def finish(self) -> int:
        """Wait for all work on this device, green contexts included, and return the driver's status."""
        cuda = driver.library()
        if not (status := cuda.cuCtxPushCurrent_v2(c_void_p(self.context))):
            status = cuda.cuCtxSynchronize()
            cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
        return status

    def outlast(self, events: Mapping[int, c_void_p], memory: object) -> None:
        """Keep `memory` alive until the events have completed, and then destroy the events."""
        with suppress(DeviceError), self.setting_up():  # After a fault nothing runs any more.
            for event in events.values():
                driver.call("cuEventSynchronize", event)
                driver.call("cuEventDestroy_v2", event)

    def synchronize(self) -> None:
        status = self.finish()
        faults.raise_pending()
        if status:
            raise driver.failure(f"work on the {self.name}", status)


class DeviceConstant:
    """Read-only data in device memory. The constructor waits for the upload, and the finaliser frees it."""

    def __init__(self, device: Device, data: bytes) -> None:
        with device.setting_up():
            self.address: int = driver.query(c_uint64, "cuMemAlloc_v2", c_size_t(max(len(data), 1)))
            self._finalizer = weakref.finalize(self, _free, device, self.address)
            self._finalizer.atexit = False
            # Use a private stream: the caller's may be capturing a graph, and stream 0 would break that
            # capture.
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
    """Return the GPU with this number, or raise a `DeviceError` that says why it is unavailable."""
    return _DEVICES.get(number) or _DEVICES.setdefault(number, Device(number))


def card_architecture() -> str | None:
    """Return the best target for the first GPU, or None if there is none. This does not initialise CUDA."""
    first = first_card()
    return first and first.arch


def card_name() -> str | None:
    """Return the name of the first GPU, or None if there is none. This does not initialise CUDA."""
    first = first_card()
    return first and first.name


def synchronize() -> None:
    """Wait for every GPU that warploom has used, and raise `CheckError` if a kernel's check failed."""
    for used in list(_DEVICES.values()):
        used.synchronize()
    streams.release_ended_graphs()
