"""Atomic file replacement."""

import os
import secrets
import shutil
from pathlib import Path

DRAFT_PREFIX = ".warploom-"


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a temporary file beside `path` and rename it, so that readers see the old file or the new one."""
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device can't be replaced.
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(8)}")
    try:
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
