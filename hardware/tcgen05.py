"""Blackwell's tensor cores: tensor memory, the shapes of `tcgen05.mma`, and its two descriptors.

Tensor memory has 128 lanes by 512 columns of 32-bit cells. Warp w can access only the quarter of the lanes
that starts at `32 * (w % 4)`. A tile is stored in *units* of 64 rows. Unit u takes 16 lanes of each quarter
(the upper 16 if u is odd) in column range number `u // 2`. The lane of row r depends on the MMA's M:

    128 rows at a time (for a multiple of 128):  lane r % 128
    64 rows at a time (for any other):           lane 32 * (r % 64 // 16) + r % 16 + 16 * (r // 64 % 2)

In both cases a warp loads or stores 16 lanes at a time, in the same register fragments as other MMAs use.
"""

from collections.abc import Sequence

from . import wgmma
from .architectures import VECTOR_BYTES, WARPGROUP
from .block_formats import BlockFormat
from .layout import Digit, Layout
from .shared_layout import SWIZZLE_ROWS, SwizzleAtom

LANES = 128
COLUMNS = 512
CELL_BYTES = 4
LANE_SHIFT = 16  # An address is `lane << 16 | column`.
QUARTER = LANES // WARPGROUP
LANE_GROUP = 16  # The lanes that one load or store moves.
RESERVATIONS = (32, 64, 128, 256, 512)  # The numbers of columns that a block can allocate.
COLUMN_ALIGNMENT = 16
ATOM_COLUMNS = 4  # The columns of one atom of scales, whose 32 lines repeat in each quarter of the lanes.
PAIR = 2
PAIR_COLUMN_STEP = 32  # If N is a multiple of this, a pair of blocks supports every dtype.
# If N is a multiple of this, one block supports every dtype and either kind of left operand.
COLUMN_STEP = 16

OPERANDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "f32": ("tf32", 2),
    "ui8": ("i8", 0),
    "i8": ("i8", 1),
    "f8E4M3FN": ("f8f6f4", 0),
    "f8E5M2": ("f8f6f4", 1),
}
"""For each operand dtype, the MMA's `kind` and the dtype's code in that kind's instruction descriptor."""
FP8_FORMATS = "f8E4M3FN", "f8E5M2"
ACCUMULATORS = {"f16": 0, "f32": 1, "i32": 2, "ui32": 2}

_SWIZZLE_CODES = {16: 0, 128: 2, 64: 4, 32: 6}
_VERSION = 1 << 46


def instruction_rows(rows: int) -> int:
    """The M of the MMAs for a tile with this many rows. An MMA with M = 64 runs at half the rate."""
    return wgmma.ROWS if rows % LANES else LANES


def place_of_row(row: int, rows: int) -> tuple[int, int]:
    """The lane that holds a row of the tile, and the number of the column range that it is in."""
    run, row = divmod(row, LANES)
    if instruction_rows(rows) == LANES:
        return row, run
    half, row = divmod(row, wgmma.ROWS)
    return row // LANE_GROUP * QUARTER + half * LANE_GROUP + row % LANE_GROUP, run


class Tcgen05Split(wgmma.WgmmaSplit):
    """How warpgroups share the accumulator of MMAs with M = 128. Units take the place of wgmma's slabs."""

    def _fragments(self, columns: int, run: int, column_groups: Digit) -> Layout:
        half = Digit(2, 0, LANE_GROUP)
        if self.row_groups == 1:
            slabs, groups = [half, Digit(self.slabs // 2, 0, LANES)], []
        else:
            slabs = [Digit(self.slabs, 0, wgmma.ROWS * self.row_groups)]
            groups = [half, Digit(self.row_groups // 2, 0, LANES)]
        fragment = wgmma.WgmmaSplit(1, 1, 1, columns).left_operand(columns, CELL_BYTES // run)
        return Layout(
            [*fragment.reg, *slabs], fragment.lane, [Digit(WARPGROUP, 0, QUARTER), *groups, column_groups]
        )


def split(m: int, n: int, warps: int) -> wgmma.WgmmaSplit | None:
    """How warps hold an m x n tile of tensor memory. Slab s of row group g is unit s * row_groups + g."""
    shares = wgmma.split(m, n, warps)
    if shares is None or instruction_rows(m) < LANES:
        return shares
    return Tcgen05Split(*shares) if shares.row_groups == 1 or shares.row_groups % 2 == 0 else None


def shared_descriptor(shape: Sequence[int], size: int, swizzle_atom: SwizzleAtom, k_axis: int) -> int:
    """The descriptor of a shared tile at address 0, whose K lies along `k_axis`. Add the address / 16."""
    width, minor = swizzle_atom
    several = shape[minor] * size > width
    to_next_atom, to_next_rows = width * shape[1 - minor] * several, SWIZZLE_ROWS * width
    if width > VECTOR_BYTES:
        leading, stride = to_next_atom * (minor != k_axis), to_next_rows
    elif minor == k_axis:
        leading, stride = to_next_atom, to_next_rows
    else:
        leading, stride = to_next_rows, to_next_atom
    return _SWIZZLE_CODES[width] << 61 | _VERSION | stride >> 4 << 32 | leading >> 4 << 16


def instruction_descriptor(
    dtypes: tuple[str, str, str], m: int, n: int, transposed: tuple[bool, bool] = (False, False)
) -> int:
    """The descriptor for the left, right and accumulator dtypes. A `transposed` operand is MN-major."""
    left, right, accumulator = dtypes
    codes = ACCUMULATORS[accumulator] << 4 | OPERANDS[left][1] << 7 | OPERANDS[right][1] << 10
    return codes | transposed[0] << 15 | transposed[1] << 16 | n >> 3 << 17 | m >> 4 << 24


def scaled_descriptor(left: BlockFormat, right: BlockFormat, m: int, n: int, first_scale: int) -> int:
    """The descriptor for block-scaled operands whose scales start at byte `first_scale` of their cells."""
    codes = left.code << 7 | right.code << 10 | left.scales_by_powers << 23
    return codes | first_scale << 4 | first_scale << 29 | n >> 3 << 17 | m >> 4 << 24


def scale_column(atom: int, row_atom: int, row_atoms: int) -> int:
    """The first column of an atom of scales in its buffer. Atoms for the same range of K are adjacent."""
    return (atom * row_atoms + row_atom) * ATOM_COLUMNS
