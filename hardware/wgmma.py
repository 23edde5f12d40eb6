"""The shapes and register layouts of `wgmma`, Hopper's warpgroup matrix multiply-accumulate (MMA)."""

from typing import NamedTuple

from .architectures import WARPGROUP
from .layout import Digit, Layout
from .sparsity import GROUP, KEPT, WORD_COLUMNS

ROWS = 64  # The M of every instruction.
COLUMN_STEP = 8  # N is a multiple of this.
MAX_COLUMNS = 256  # The largest N.
K_BYTES = 32  # The bytes along K that one instruction reads.
REGISTER_BYTES = 4
SPARE_REGISTERS = 32  # The most registers that ptxas needs for one instruction besides its accumulator.


class WgmmaSplit(NamedTuple):
    """How the warpgroups of a role share an M x N matmul.

    Warpgroup g is in row group `g % row_groups` and column group `g // row_groups`. It computes `slabs`
    slabs, each of 64 rows by `columns` columns. Slab s starts at row `64 * (s * row_groups + its row group)`.
    """

    row_groups: int
    column_groups: int
    slabs: int
    columns: int

    @property
    def layout(self) -> Layout:
        """The accumulator's layout. Slab s has `columns / 2` registers, from register `s * columns / 2`."""
        return self._fragments(self.columns, 2, Digit(self.column_groups, 1, self.columns))

    def left_operand(self, k_size: int, size: int = 2) -> Layout:
        """The layout of an M x `k_size` left operand of `size`-byte elements, in 4 registers per K step."""
        return self._fragments(k_size, REGISTER_BYTES // size, Digit(self.column_groups))

    def sparse_parts(self, k_size: int, size: int) -> tuple[Layout, Layout]:
        """The layouts of the values and the positions of a sparse M x `k_size` left operand."""
        values = self.left_operand(k_size * KEPT // GROUP, size)
        return values, positions_layout(values, Digit(self.slabs, 0, ROWS * self.row_groups), k_size, size)

    def _fragments(self, columns: int, run: int, column_groups: Digit) -> Layout:
        slab = Digit(self.slabs, 0, ROWS * self.row_groups)
        return Layout(
            reg=[Digit(run, 1, 1), Digit(2, 0, 8), Digit(columns // (4 * run), 1, 4 * run), slab],
            lane=[Digit(4, 1, run), Digit(8, 0, 1)],
            warp=[Digit(WARPGROUP * self.row_groups, 0, 16), column_groups],
        )


def positions_layout(values: Layout, slabs: Digit, k_size: int, size: int) -> Layout:
    """The layout of sparse metadata. One register serves two 16-bit MMAs, or one 8-bit MMA."""
    rows, columns = Digit(2, 0, 8), Digit(2, 1, 1)
    half, lane = (rows, columns) if size == 2 else (columns, rows)
    reg = [half, Digit(-(-k_size // (4 * WORD_COLUMNS)), 1, 4), slabs]
    return Layout(reg, [lane, Digit(2, 1, 2), Digit(8, 0, 1)], values.warp)


def is_sparse_k(k_size: int, size: int) -> bool:
    """Whether sparse MMAs, which read twice as much of K, can cover a dense K of `k_size` such elements."""
    return size <= 2 and k_size * size % (2 * K_BYTES) == 0


def widths(columns: int, integers: bool, registers: int) -> list[int]:
    """The N of each instruction needed to cover `columns`. For integers, an N over 24 is a multiple of 16.

    ptxas requires each instruction to fit in the `registers` that a thread starts with, even if `setmaxnreg`
    gives its role more.
    """
    if columns // 2 + SPARE_REGISTERS > registers and columns > MAX_COLUMNS // 2:
        return [MAX_COLUMNS // 2, *widths(columns - MAX_COLUMNS // 2, integers, registers)]
    odd = integers and columns > 3 * COLUMN_STEP and columns % (2 * COLUMN_STEP)
    return [columns - COLUMN_STEP, COLUMN_STEP] if odd else [columns]


def split(m: int, n: int, warps: int) -> WgmmaSplit | None:
    """Split the rows among warpgroups, and the columns too if necessary. None if no split fits wgmma."""
    groups, spare = divmod(warps, WARPGROUP)
    for row_groups in range(groups, 0, -1):
        column_groups = groups // row_groups
        fits = not (
            spare or groups % row_groups or m % (ROWS * row_groups) or n % (COLUMN_STEP * column_groups)
        )
        if fits and n // column_groups <= MAX_COLUMNS:
            return WgmmaSplit(row_groups, column_groups, m // (ROWS * row_groups), n // column_groups)
    return None
