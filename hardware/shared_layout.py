"""Where the elements of a shared tile lie.

A plain tile is row-major. A tile for TMA or the tensor cores has two axes, and is a grid of swizzle atoms. An
atom has 8 rows and is 16, 32, 64 or 128 bytes wide along the tile's minor (contiguous) axis. Within an atom,
`swizzle` permutes the 16-byte chunks of each row, so that a column's eight chunks lie in different banks.

The atoms that share a range of the minor axis form a *panel*. Each panel is stored whole, row after row,
before the next. The IR writes this as `panels 128 along 1`.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, TypeVar

from .architectures import VECTOR_BYTES

SWIZZLE_WIDTHS = (128, 64, 32, 16)
SWIZZLE_ROWS = 8  # The pattern repeats after this many rows.
BOX_ALIGNMENT = 128  # TMA faults on a shared address that is not a multiple of this.

Address = TypeVar("Address")  # An int, or a NumPy array of them.


def swizzle(address: Address, width: int) -> Address:
    """Permute 16-byte chunks by absolute address, as the hardware does. A width up to 16 changes nothing."""
    mask = max(width // VECTOR_BYTES, 1) - 1
    return address ^ (((address >> 7) & mask) << 4)  # pyright: ignore[reportOperatorIssue]


class SwizzleAtom(NamedTuple):
    width: int
    minor: int
    """The axis along which neighbours are adjacent in memory."""

    @property
    def alignment(self) -> int:
        return SWIZZLE_ROWS * self.width

    def flaw(self, shape: Sequence[int], size: int) -> str | None:
        """Why a tile of `shape` with `size`-byte elements cannot use this atom, or None if it can."""
        if self.width not in SWIZZLE_WIDTHS or len(shape) != 2 or self.minor not in (0, 1):
            return f"panels are one of {SWIZZLE_WIDTHS} bytes wide, along axis 0 or 1 of a tile with two axes"
        if shape[self.minor] * size % self.width or shape[1 - self.minor] % SWIZZLE_ROWS:
            return (
                f"panels need rows of a multiple of {self.width} bytes, and a multiple of {SWIZZLE_ROWS} rows"
            )
        return None


def widest_swizzle_atom(shape: Sequence[int], size: int, minor: int) -> SwizzleAtom | None:
    candidates = (SwizzleAtom(width, minor) for width in SWIZZLE_WIDTHS)
    return next((swizzle_atom for swizzle_atom in candidates if not swizzle_atom.flaw(shape, size)), None)


def byte_offset(
    point: Sequence[Address], shape: Sequence[int], size: int, swizzle_atom: SwizzleAtom | None
) -> Address:
    """An element's byte offset from the start of its tile, before `swizzle`."""
    if swizzle_atom is None:
        return sum(x * (prod(shape[axis + 1 :]) * size) for axis, x in enumerate(point))  # pyright: ignore
    width, minor = swizzle_atom
    column, row = point[minor] * size, point[1 - minor]  # pyright: ignore[reportOperatorIssue]
    return column // width * (width * shape[1 - minor]) + row * width + column % width  # pyright: ignore
