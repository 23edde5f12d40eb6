"""Reports a kernel's failed check, such as an assertion or a bounds check, to the user.

Each kernel that can fail has an *error word*: 32 bits of mapped host memory, in which it stores 1 + the index
of a message. Reading host memory does not involve the GPU, so every call polls the words without waiting, and
they stay readable after a `trap` has killed the CUDA context.

After a trap, the caller's array library fails with a generic error, and warploom may never be called again. A
background thread therefore prints the message as soon as it appears, and any failure that no call has raised
is reported when the process exits.
"""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from ..errors import CheckError, DeviceError
from . import driver
from .plan import KernelCode

WORD_BYTES = 4
PAGE_WORDS = 256  # One comparison of 1 kB, about 50 ns, covers this many kernels.
POLL_SECONDS = 0.05
_CLEAN = bytes(PAGE_WORDS * WORD_BYTES)
_STOPPED = (
    "\nThe kernel was stopped, so this process cannot use the GPU any more. "
    "To report a failed assertion or a bad index and carry on, compile with trap=False."
)


@dataclass
class _ErrorWord:
    code: ctypes.c_uint32
    kernel: KernelCode
    finish: Callable[[], int]
    """Waits for the kernel's GPU, and returns the driver's status."""
    printed: bool = False
    raised: bool = False

    def report(self, code: int, stopped: bool) -> str:
        messages = self.kernel.messages
        message = messages[code - 1] if code <= len(messages) else f"unknown error {code}"
        return f"{message} (in an earlier launch of {self.kernel.name} on the GPU){_STOPPED * stopped}"

    def print(self, stopped: bool) -> None:
        if not self.printed and (code := self.code.value):
            self.printed = True
            print(f"warploom: {self.report(code, stopped)}", file=sys.stderr, flush=True)

    def has_stopped(self) -> bool:
        """Whether the kernel trapped. Only the driver knows, since even with trap=False a watchdog traps."""
        return self.kernel.traps and bool(self.finish())


class _Page:
    def __init__(self) -> None:
        size, flags = ctypes.c_size_t(len(_CLEAN)), driver.HOST_PORTABLE | driver.HOST_MAPPED
        # With unified addressing, every device sees this memory at the host's address.
        self.address: int = driver.query(ctypes.c_void_p, "cuMemHostAlloc", size, flags)
        self.bytes = (ctypes.c_char * len(_CLEAN)).from_address(self.address)
        self.bytes.raw = _CLEAN
        self.words: list[_ErrorWord] = []


PAGES: list[_Page] = []  # Empty until a kernel that can fail is loaded.
_addresses: dict[object, int] = {}
_lock = threading.Lock()


def word_of(kernel: KernelCode, finish: Callable[[], int]) -> int:
    """Return the address of the kernel's error word on one GPU.

    It is never freed, since a CUDA graph may use it.
    """
    owner = (kernel.name, tuple(kernel.messages), kernel.traps, finish)
    with _lock:
        if owner not in _addresses:
            if not PAGES or len(PAGES[-1].words) == PAGE_WORDS:
                PAGES.append(_Page())
            page = PAGES[-1]
            address = _addresses[owner] = page.address + WORD_BYTES * len(page.words)
            page.words.append(_ErrorWord(ctypes.c_uint32.from_address(address), kernel, finish))
            _start_watching()
        return _addresses[owner]


def _failed() -> list[_ErrorWord]:
    return [word for page in PAGES if page.bytes.raw != _CLEAN for word in page.words if word.code.value]


def raise_pending() -> None:
    """Raise any reported failure: once if the kernel kept running, and on every call if it trapped."""
    for page in PAGES:
        if page.bytes.raw != _CLEAN and (reports := _take_reports()):
            raise CheckError("\n".join(reports))


def _take_reports() -> list[str]:
    reports: list[str] = []
    with _lock:
        for word in _failed():
            stopped = word.raised = word.has_stopped()
            reports.append(word.report(word.code.value, stopped))
            if not stopped:
                word.code.value, word.printed = 0, False
    return reports


@contextmanager
def explained() -> Iterator[None]:
    """Replace a driver error with the kernel's own report, since after a trap every driver call fails."""
    try:
        yield
    except DeviceError:
        raise_pending()
        raise


@cache
def _start_watching() -> None:
    atexit.register(_at_exit)
    if hasattr(os, "register_at_fork"):  # A child does not inherit the driver's mappings.
        os.register_at_fork(after_in_child=PAGES.clear)
    threading.Thread(target=_watch, name="warploom failed checks", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(POLL_SECONDS)
        for word in _failed():
            if word.kernel.traps and not word.raised:
                word.print(stopped=False)


def _at_exit() -> None:
    for finish in {word.finish for page in PAGES for word in page.words}:
        finish()
    unread = [(word, word.has_stopped()) for word in _failed() if not word.raised]
    for word, stopped in unread:
        word.print(stopped)
    if any(stopped for _, stopped in unread):
        _exit_with_failure()


def _exit_with_failure() -> None:
    """Make the process exit with status 1, from a C exit handler that runs after Python's own clean-up.

    Python's exit handlers cannot set the status.
    """
    if sys.platform == "win32":
        sys.stdout.flush()
        os._exit(1)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
