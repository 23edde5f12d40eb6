"""Blackwell's tensor cores: tensor memory, the shapes of `tcgen05.mma`, and its two descriptors.

Tensor memory is 128 lanes by 512 columns of 32-bit cells, and warp w reaches only the 32 lanes from
32 * (w % 4). A tile lies there in *units* of 64 rows. Unit u takes 16 lanes of each quarter, the upper 16
if u is odd, in the (u // 2)th run of columns. Where row r lies depends on the instruction:

    128 rows at a time (for a multiple of 128):  lane r % 128
    64 rows at a time (for any other):           lane 32 * (r % 64 // 16) + r % 16 + 16 * (r // 64 % 2)

Either way a warp moves 16 lanes at a time, and gets them as the fragments that every other tensor core uses.
"""

from collections.abc import Sequence

from . import wgmma
from .architectures import VECTOR_BYTES, WARPGROUP
from .block_formats import BlockFormat
from .layout import Digit, Layout
from .shared_layout import SWIZZLE_ROWS, Panels

LANES = 128
COLUMNS = 512
CELL_BYTES = 4
LANE_SHIFT = 16  # An address is `lane << 16 | column`.
QUARTER = LANES // WARPGROUP
BAND = 16  # The lanes that one load or store moves.
RESERVATIONS = (32, 64, 128, 256, 512)  # The counts of columns that a block can ask for.
COLUMN_ALIGNMENT = 16
ATOM_COLUMNS = 4  # Of an atom of scales, whose 32 lines are repeated in each quarter of the lanes.
PAIR = 2
PAIR_COLUMN_STEP = 32  # With N a multiple of this, a pair takes every format...
COLUMN_STEP = 16  # ...and with this, so does one block, wherever its left operand lies.

OPERANDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "f32": ("tf32", 2),
    "ui8": ("i8", 0),
    "i8": ("i8", 1),
    "f8E4M3FN": ("f8f6f4", 0),
    "f8E5M2": ("f8f6f4", 1),
}
"""The kind of instruction that takes each format, and the format's code in that kind."""
SUMS = {"f16": 0, "f32": 1, "i32": 2, "ui32": 2}

_SWIZZLE_CODES = {16: 0, 128: 2, 64: 4, 32: 6}
_VERSION = 1 << 46


def instruction_rows(rows: int) -> int:
    """The M of the instructions for a tile of so many rows. Those of 64 run at half the rate."""
    return wgmma.ROWS if rows % LANES else LANES


def place_of_row(row: int, rows: int) -> tuple[int, int]:
    """The lane of one of a tile's rows, and which run of columns it is in."""
    run, row = divmod(row, LANES)
    if instruction_rows(rows) == LANES:
        return row, run
    half, row = divmod(row, wgmma.ROWS)
    return row // BAND * QUARTER + half * BAND + row % BAND, run


class Split(wgmma.Split):
    """How warpgroups share a product of 128-row instructions: by units, as they would by slabs of wgmma."""

    def _fragments(self, columns: int, run: int, column_groups: Digit) -> Layout:
        half = Digit(2, 0, BAND)
        if self.row_groups == 1:
            slabs, groups = [half, Digit(self.slabs // 2, 0, LANES)], []
        else:
            slabs = [Digit(self.slabs, 0, wgmma.ROWS * self.row_groups)]
            groups = [half, Digit(self.row_groups // 2, 0, LANES)]
        fragment = wgmma.Split(1, 1, 1, columns).left_operand(columns, CELL_BYTES // run)
        return Layout(
            [*fragment.reg, *slabs], fragment.lane, [Digit(WARPGROUP, 0, QUARTER), *groups, column_groups]
        )


def split(m: int, n: int, warps: int) -> wgmma.Split | None:
    """How warps hold an m x n tile of tensor memory. Slab s of row group g is unit s * row_groups + g."""
    shares = wgmma.split(m, n, warps)
    if shares is None or instruction_rows(m) < LANES:
        return shares
    return Split(*shares) if shares.row_groups == 1 or shares.row_groups % 2 == 0 else None


def shared_descriptor(shape: Sequence[int], size: int, panels: Panels, depth_axis: int) -> int:
    """The descriptor of a shared tile at address 0, whose K lies along `depth_axis`. Add the address / 16."""
    width, minor = panels
    several = shape[minor] * size > width
    to_next_panel, to_next_rows = width * shape[1 - minor] * several, SWIZZLE_ROWS * width
    if width > VECTOR_BYTES:
        leading, stride = to_next_panel * (minor != depth_axis), to_next_rows
    elif minor == depth_axis:
        leading, stride = to_next_panel, to_next_rows
    else:
        leading, stride = to_next_rows, to_next_panel
    return _SWIZZLE_CODES[width] << 61 | _VERSION | stride >> 4 << 32 | leading >> 4 << 16


def instruction_descriptor(
    formats: tuple[str, str, str], m: int, n: int, transposed: tuple[bool, bool] = (False, False)
) -> int:
    """For the formats of left, right and sum. An operand is `transposed` if K is not its minor axis."""
    left, right, total = formats
    codes = SUMS[total] << 4 | OPERANDS[left][1] << 7 | OPERANDS[right][1] << 10
    return codes | transposed[0] << 15 | transposed[1] << 16 | n >> 3 << 17 | m >> 4 << 24


def scaled_descriptor(left: BlockFormat, right: BlockFormat, m: int, n: int, first_scale: int) -> int:
    """For block-scaled operands, whose scales start at byte `first_scale` of their cells."""
    codes = left.code << 7 | right.code << 10 | left.scales_by_powers << 23
    return codes | first_scale << 4 | first_scale << 29 | n >> 3 << 17 | m >> 4 << 24


def scale_column(atom: int, row_atom: int, row_atoms: int) -> int:
    """Where an atom of scales lies in its buffer: those of the same blocks along K are side by side."""
    return (atom * row_atoms + row_atom) * ATOM_COLUMNS
