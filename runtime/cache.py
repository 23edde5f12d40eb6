"""The disk cache: a folder of entries, each named by a digest of everything that it depends on.

It needs no lock. An entry appears by an atomic rename, two processes that create the same entry write the
same bytes, and a missing or damaged entry is rebuilt. If the cache is unusable, compiling is only slower.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from ..errors import CompileError
from .files import DRAFT_PREFIX, replace_file
from .version import __version__

DEFAULT_MEGABYTES = 256  # Several thousand kernels.
DRAFT_SECONDS = 3600  # A temporary file that is this old has been abandoned by its writer.
# Trimming reads the whole folder, so a process trims at its first store and this often as it fills the cache.
TRIMS = 64

_unchecked: dict[Path, int] = {}
"""The bytes that this process has stored in each folder since it last trimmed it."""

_ENTRY = re.compile(r"[0-9a-f]{64}\.warploom")
_COMPILER = ("hardware", "dialects", "passes", "lowering", "runtime", "frontend", "kernel_library")


def compiler_digest(root: Path) -> str:
    """Return a digest that identifies the compiler's version, and changes with any edit of its source."""
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(path for folder in _COMPILER for path in (root / folder).rglob("*.py")):
        with suppress(OSError):  # An editor's lock file may be a broken link.
            digest.update(path.read_bytes())
    return digest.hexdigest()


# This is computed at import time, because later edits of the files do not affect the running compiler.
_VERSION = compiler_digest(Path(__file__).parents[1])


def key(*parts: str) -> str:
    digest = hashlib.sha256(_VERSION.encode())
    for part in parts:
        data = part.encode(errors="surrogatepass")
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


def capacity() -> int:
    """Return the cache's size limit in bytes. Zero turns the cache off."""
    text = os.environ.get("WARPLOOM_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
        raise CompileError(f"WARPLOOM_CACHE_MB is {text!r}; give a size in megabytes, or 0 for no cache")
    return int(float(text) * 2**20)


def _path(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("WARPLOOM_CACHE_DIR") or os.path.join(home, "warploom")
    return Path(os.path.expanduser(folder), f"{key}.warploom")


def fetch(key: str) -> bytes | None:
    """Return the entry's bytes, which may be damaged, or None if there is no entry."""
    data = None
    if capacity():
        with suppress(OSError):
            data = _path(key).read_bytes()
            os.utime(_path(key))  # Eviction removes the least recently used entries first.
    return data


def store(key: str, data: bytes) -> None:
    if len(data) <= (room := capacity()):
        with suppress(OSError):
            (folder := _path(key).parent).mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(_path(key), data)
            _unchecked[folder] = _unchecked.get(folder, room) + len(data)
            if _unchecked[folder] > room // TRIMS:
                _unchecked[folder] = 0
                _trim(folder)


def _trim(folder: Path) -> None:
    """Evict entries until the rest fit, and delete abandoned temporary files. Touch no other file."""
    entries: list[tuple[float, int, str]] = []
    for file in list(os.scandir(folder)):
        with suppress(OSError):  # Another process may be trimming too.
            status = file.stat()
            if _ENTRY.fullmatch(file.name):
                entries.append((status.st_mtime, status.st_size, file.path))
            elif file.name.startswith(DRAFT_PREFIX) and time.time() - status.st_mtime > DRAFT_SECONDS:
                os.unlink(file.path)
    room = capacity()
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)
