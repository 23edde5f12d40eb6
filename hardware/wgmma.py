"""The shapes and register layouts of Hopper's warpgroup matrix instruction."""

from typing import NamedTuple

from .architectures import WARPGROUP
from .layout import Digit, Layout
from .sparsity import GROUP, KEPT, WORD_COLUMNS

ROWS = 64  # M of every instruction.
COLUMN_STEP = 8  # N is a multiple of this...
MAX_COLUMNS = 256  # ...up to this.
DEPTH_BYTES = 32  # What one instruction reads along K.
REGISTER_BYTES = 4
SPARE_REGISTERS = 32  # What ptxas wants beside the sums of one instruction, with the largest operands.


class Split(NamedTuple):
    """How the warpgroups of a role share an M x N product.

    Warpgroup g is in row group g % row_groups and column group g // row_groups. For each slab s, it
    computes the 64 rows from 64 * (s * row_groups + its row group), in its own `columns` columns.
    """

    row_groups: int
    column_groups: int
    slabs: int
    columns: int

    @property
    def layout(self) -> Layout:
        """The accumulator's. Slab s is the columns / 2 registers from s * columns / 2."""
        return self._fragments(self.columns, 2, Digit(self.column_groups, 1, self.columns))

    def left_operand(self, depth: int, size: int = 2) -> Layout:
        """The layout of an M x `depth` left operand of `size`-byte elements: four registers a step."""
        return self._fragments(depth, REGISTER_BYTES // size, Digit(self.column_groups))

    def sparse_parts(self, depth: int, size: int) -> tuple[Layout, Layout]:
        """The layouts of the values and the positions of a sparse M x `depth` left operand."""
        values = self.left_operand(depth * KEPT // GROUP, size)
        return values, positions_layout(values, Digit(self.slabs, 0, ROWS * self.row_groups), depth, size)

    def _fragments(self, columns: int, run: int, column_groups: Digit) -> Layout:
        slab = Digit(self.slabs, 0, ROWS * self.row_groups)
        return Layout(
            reg=[Digit(run, 1, 1), Digit(2, 0, 8), Digit(columns // (4 * run), 1, 4 * run), slab],
            lane=[Digit(4, 1, run), Digit(8, 0, 1)],
            warp=[Digit(WARPGROUP * self.row_groups, 0, 16), column_groups],
        )


def positions_layout(values: Layout, slabs: Digit, depth: int, size: int) -> Layout:
    """For 16-bit values a register of positions serves two instructions, and for 8-bit values one."""
    rows, columns = Digit(2, 0, 8), Digit(2, 1, 1)
    half, lane = (rows, columns) if size == 2 else (columns, rows)
    reg = [half, Digit(-(-depth // (4 * WORD_COLUMNS)), 1, 4), slabs]
    return Layout(reg, [lane, Digit(2, 1, 2), Digit(8, 0, 1)], values.warp)


def is_sparse_depth(depth: int, size: int) -> bool:
    """Whether sparse instructions, which read twice as much of K, can take a dense depth of such elements."""
    return size <= 2 and depth * size % (2 * DEPTH_BYTES) == 0


def widths(columns: int, integers: bool, registers: int) -> list[int]:
    """The N of the instructions that cover so many columns. For integers, N past 24 is a multiple of 16.

    ptxas wants each instruction to fit the `registers` that a thread starts with, whatever its role gets.
    """
    if columns // 2 + SPARE_REGISTERS > registers and columns > MAX_COLUMNS // 2:
        return [MAX_COLUMNS // 2, *widths(columns - MAX_COLUMNS // 2, integers, registers)]
    odd = integers and columns > 3 * COLUMN_STEP and columns % (2 * COLUMN_STEP)
    return [columns - COLUMN_STEP, COLUMN_STEP] if odd else [columns]


def split(m: int, n: int, warps: int) -> Split | None:
    """Share rows if that can be done, else columns too. None if the product does not fit the instruction."""
    groups, spare = divmod(warps, WARPGROUP)
    for row_groups in range(groups, 0, -1):
        column_groups = groups // row_groups
        fits = not (
            spare or groups % row_groups or m % (ROWS * row_groups) or n % (COLUMN_STEP * column_groups)
        )
        if fits and n // column_groups <= MAX_COLUMNS:
            return Split(row_groups, column_groups, m // (ROWS * row_groups), n // column_groups)
    return None
