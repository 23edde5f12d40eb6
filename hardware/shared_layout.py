"""Where the elements of a shared tile lie.

A plain tile is row-major. A tile for TMA or the tensor cores has two axes and is cut along its minor axis
into panels, each 16, 32, 64 or 128 bytes wide and stored whole, row after row. Within a panel the 16-byte
chunks of each row are permuted by `swizzle`, so that eight rows of one column lie in different banks.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, TypeVar

from .architectures import VECTOR_BYTES

PANEL_WIDTHS = (128, 64, 32, 16)
SWIZZLE_ROWS = 8  # The pattern repeats after this many rows.
BOX_ALIGNMENT = 128  # TMA faults on a shared address off this grid.

Address = TypeVar("Address")  # An int, or a NumPy array of them.


def swizzle(address: Address, width: int) -> Address:
    """Permute chunks by absolute address, as the hardware does. Widths up to 16 permute nothing."""
    mask = max(width // VECTOR_BYTES, 1) - 1
    return address ^ (((address >> 7) & mask) << 4)  # pyright: ignore[reportOperatorIssue]


class Panels(NamedTuple):
    width: int
    minor: int
    """The axis along which neighbours are adjacent in memory."""

    @property
    def alignment(self) -> int:
        return SWIZZLE_ROWS * self.width

    def flaw(self, shape: Sequence[int], size: int) -> str | None:
        """Why a tile of `shape` with elements of `size` bytes cannot be stored so, if it cannot."""
        if self.width not in PANEL_WIDTHS or len(shape) != 2 or self.minor not in (0, 1):
            return f"panels are one of {PANEL_WIDTHS} bytes wide, along axis 0 or 1 of a tile with two axes"
        if shape[self.minor] * size % self.width or shape[1 - self.minor] % SWIZZLE_ROWS:
            return (
                f"panels need rows of a multiple of {self.width} bytes, and a multiple of {SWIZZLE_ROWS} rows"
            )
        return None


def widest_panels(shape: Sequence[int], size: int, minor: int) -> Panels | None:
    candidates = (Panels(width, minor) for width in PANEL_WIDTHS)
    return next((panels for panels in candidates if not panels.flaw(shape, size)), None)


def byte_offset(point: Sequence[Address], shape: Sequence[int], size: int, panels: Panels | None) -> Address:
    """An element's distance from the start of its tile, before `swizzle`."""
    if panels is None:
        return sum(x * (prod(shape[axis + 1 :]) * size) for axis, x in enumerate(point))  # pyright: ignore
    width, minor = panels
    column, row = point[minor] * size, point[1 - minor]  # pyright: ignore[reportOperatorIssue]
    return column // width * (width * shape[1 - minor]) + row * width + column % width  # pyright: ignore
