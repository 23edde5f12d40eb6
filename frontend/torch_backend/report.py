"""The record of what is left to PyTorch."""

import logging
from collections import Counter
from typing import NamedTuple

from ...errors import WarploomError
from .table import Unsupported

LOG = logging.getLogger("warploom")
_LEFT: Counter[tuple[str, str]] = Counter()


class Leftover(NamedTuple):
    """An op that PyTorch runs, why, and how often it occurs."""

    op: str
    reason: str
    occurrences: int


def leftovers(clear: bool = False) -> list[Leftover]:
    """What has been left to PyTorch in the graphs compiled so far, or since the last call with `clear`."""
    found = [Leftover(op, reason, count) for (op, reason), count in _LEFT.most_common()]
    if clear:
        _LEFT.clear()
    return found


def leave(op: object, reason: str, level: int = logging.INFO) -> None:
    LOG.log(level, "%s is left to PyTorch: %s", op, reason)
    _LEFT[str(op), reason] += 1


def reason_for(error: Exception) -> str:
    """An error as a reason. The traceback of an internal one is logged at `DEBUG`."""
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, WarploomError):
        return f"it was refused: {error}"
    LOG.debug("internal error", exc_info=error)
    return f"internal error: {type(error).__name__}: {error}"
