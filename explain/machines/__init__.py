"""Models of other kinds of accelerator, on which the same `tile` program can be costed."""

from collections.abc import Callable

from ..report import Report
from ..subject import Subject

MACHINES: dict[str, Callable[[Subject], Report]] = {}
"""By the name that `warploom-explain --machine` takes."""
