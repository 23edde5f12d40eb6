"""Identifies the installed GPU without initialising CUDA, which a forked child could then not use."""

import ctypes
import os
import sys
from contextlib import suppress
from ctypes import byref, c_int, c_void_p
from functools import cache
from typing import NamedTuple

from ..errors import DeviceError
from ..hardware.architectures import best_for
from . import driver

NVML = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
NAME_BYTES = 256


class InstalledCard(NamedTuple):
    name: str
    capability: tuple[int, int]

    @property
    def arch(self) -> str | None:
        """The best target for this GPU, or None if it is not supported."""
        target = best_for(self.capability)
        return target and target.name


def card(number: int) -> InstalledCard:
    """Identify the GPU with this number. This initialises CUDA, but creates no context."""
    handle, name = driver.query(c_int, "cuDeviceGet", number), ctypes.create_string_buffer(NAME_BYTES)
    driver.call("cuDeviceGetName", name, NAME_BYTES, handle)
    major, minor = (
        driver.query(c_int, "cuDeviceGetAttribute", which, handle)
        for which in (driver.CAPABILITY_MAJOR, driver.CAPABILITY_MINOR)
    )
    return InstalledCard(name.value.decode(), (major, minor))


def first_card() -> InstalledCard | None:
    """Identify the first GPU that this process may use, if there is one."""
    if driver.is_started():
        with suppress(DeviceError):  # Compiling must still work when the driver is too old to run the result.
            return card(0)
    return _card_from_nvml(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip())


@cache
def _card_from_nvml(which: str) -> InstalledCard | None:
    """Look a GPU up by index or UUID in NVML, NVIDIA's management library, which is safe before a fork."""
    try:
        nvml = ctypes.CDLL(NVML)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    handle, name, major, minor = c_void_p(), ctypes.create_string_buffer(NAME_BYTES), c_int(), c_int()
    failed = (
        nvml.nvmlDeviceGetHandleByIndex_v2(int(which), byref(handle))
        if which.isdecimal()
        else nvml.nvmlDeviceGetHandleByUUID(which.encode(), byref(handle))
    )
    failed = failed or nvml.nvmlDeviceGetName(handle, name, NAME_BYTES)
    failed = failed or nvml.nvmlDeviceGetCudaComputeCapability(handle, byref(major), byref(minor))
    nvml.nvmlShutdown()
    return None if failed else InstalledCard(name.value.decode(), (major.value, minor.value))
