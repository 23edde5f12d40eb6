"""The kernels that warploom could not compile, and that ran on Triton's own back end."""

from typing import NamedTuple


class Fallback(NamedTuple):
    kernel: str
    """The kernel's name."""
    reason: str
    """What could not be compiled, after the `file:line:column` of the Python that asked for it."""

    def __str__(self) -> str:
        return f"{self.kernel}: {self.reason}"


FALLBACKS: dict[Fallback, None] = {}


def fallbacks(clear: bool = False) -> list[Fallback]:
    """List the kernels that have run on Triton's own back end inside `enabled()`, each reason once.

    With `clear`, the list then starts again.
    """
    found = list(FALLBACKS)
    for fallback in found if clear else ():
        FALLBACKS.pop(fallback, None)
    return found
