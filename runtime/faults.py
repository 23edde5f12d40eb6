"""Error words: how a kernel reports a failed check without a `trap`, which would kill the CUDA context.

Each kernel that can fail has a 32-bit word in mapped host memory, where it stores 1 + the index of a
message. Reading host memory needs no help from the GPU, so every call looks, and never waits.
"""

import ctypes
import threading
from collections.abc import Sequence

from ..errors import CheckError
from . import driver
from .plan import KernelCode

WORD_BYTES = 4
PAGE_WORDS = 256  # One comparison of 1 kB, about 50 ns, covers this many kernels.
_CLEAN = bytes(PAGE_WORDS * WORD_BYTES)


class _Page:
    def __init__(self) -> None:
        size, flags = ctypes.c_size_t(len(_CLEAN)), driver.HOST_PORTABLE | driver.HOST_MAPPED
        # Under unified addressing, every device knows this memory by the host's own address.
        self.address: int = driver.query(ctypes.c_void_p, "cuMemHostAlloc", size, flags)
        self.bytes = (ctypes.c_char * len(_CLEAN)).from_address(self.address)
        self.words = (ctypes.c_uint32 * PAGE_WORDS).from_address(self.address)
        self.bytes.raw = _CLEAN
        self.owners: list[tuple[str, Sequence[str]]] = []


PAGES: list[_Page] = []  # Empty until a kernel that can fail is loaded.
_addresses: dict[tuple[str, Sequence[str]], int] = {}
_lock = threading.Lock()


def word_of(kernel: KernelCode) -> int:
    """The address of the kernel's word. It is never freed, since a CUDA graph may hold it."""
    owner = (kernel.name, tuple(kernel.messages))
    with _lock:
        if owner not in _addresses:
            if not PAGES or len(PAGES[-1].owners) == PAGE_WORDS:
                PAGES.append(_Page())
            page = PAGES[-1]
            _addresses[owner] = page.address + WORD_BYTES * len(page.owners)
            page.owners.append(owner)
        return _addresses[owner]


def raise_pending() -> None:
    """Raise what kernels have reported since the last look."""
    for page in PAGES:
        if page.bytes.raw != _CLEAN and (reports := _take_reports()):
            raise CheckError("\n".join(reports))


def _take_reports() -> list[str]:
    reports: list[str] = []
    with _lock:
        for page in PAGES:
            for index, (name, messages) in enumerate(page.owners):
                if code := page.words[index]:
                    page.words[index] = 0
                    message = messages[code - 1] if code <= len(messages) else f"unknown error {code}"
                    reports.append(f"{message} (in an earlier launch of {name} on the GPU)")
    return reports
