"""The shapes and register layouts of `mma.sync`, with which one warp computes 16 x 8 elements of a matmul."""

from typing import NamedTuple

from .layout import Digit, Layout
from .sparsity import GROUP, KEPT
from .wgmma import REGISTER_BYTES, positions_layout

ROWS = 16
COLUMNS = 8
K_BYTES = 32  # The bytes along K that one instruction reads.
POSITIONS_K = 64  # The elements along K that one register of sparse metadata (positions) covers.
LEFT_REGISTERS, RIGHT_REGISTERS, ACCUMULATOR_REGISTERS = 4, 2, 4  # Per thread, for one instruction.


class MmaSyncSplit(NamedTuple):
    """How the warps of a role share an M x N matmul, as 16 x 8 blocks that are distributed cyclically.

    Warp w starts at block row `w % row_groups` and block column `w // row_groups`, and repeats every
    `row_groups` block rows and every `column_groups` block columns. In all it computes `slabs` block rows and
    `columns` columns. Its registers hold the blocks in row-major order.
    """

    row_groups: int
    column_groups: int
    slabs: int
    columns: int

    @property
    def layout(self) -> Layout:
        """The accumulator's layout."""
        across = Digit(self.columns // COLUMNS, 1, COLUMNS * self.column_groups)
        return self._by_rows(2, across, Digit(self.column_groups, 1, COLUMNS))

    def left_operand(self, k_size: int, size: int = 2) -> Layout:
        """The layout of an M x `k_size` operand of `size`-byte elements, ordered by slab, then by K step."""
        run = REGISTER_BYTES // size
        return self._by_rows(run, Digit(k_size // (4 * run), 1, 4 * run), Digit(self.column_groups))

    def right_operand(self, k_size: int, size: int = 2) -> Layout:
        """The layout of a `k_size` x N operand, ordered by block column, then by K step."""
        run = REGISTER_BYTES // size
        across = Digit(self.columns // COLUMNS, 1, COLUMNS * self.column_groups)
        return Layout(
            reg=[Digit(run, 0, 1), Digit(k_size // (4 * run), 0, 4 * run), across],
            lane=[Digit(4, 0, run), Digit(COLUMNS, 1, 1)],
            warp=[Digit(self.row_groups), Digit(self.column_groups, 1, COLUMNS)],
        )

    def sparse_parts(self, k_size: int, size: int) -> tuple[Layout, Layout]:
        """The layouts of the values and the positions of a sparse M x `k_size` left operand."""
        values = self.left_operand(k_size * KEPT // GROUP, size)
        return values, positions_layout(values, Digit(self.slabs, 0, ROWS * self.row_groups), k_size, size)

    def _by_rows(self, run: int, across: Digit, column_groups: Digit) -> Layout:
        return Layout(
            reg=[Digit(run, 1, 1), Digit(2, 0, 8), across, Digit(self.slabs, 0, ROWS * self.row_groups)],
            lane=[Digit(4, 1, run), Digit(8, 0, 1)],
            warp=[Digit(self.row_groups, 0, ROWS), column_groups],
        )

    @property
    def fragment_registers(self) -> int:
        """The registers per thread that the operands of one step along K need."""
        return self.slabs * LEFT_REGISTERS + self.columns // COLUMNS * RIGHT_REGISTERS


def splits(m: int, n: int, warps: int) -> list[MmaSyncSplit]:
    """Every way to share a matmul among the warps, starting with those that have the most row groups."""
    grids = ((rows, warps // rows) for rows in range(warps, 0, -1) if warps % rows == 0)
    return [
        MmaSyncSplit(rows, columns, m // (ROWS * rows), n // columns)
        for rows, columns in grids
        if m % (ROWS * rows) == 0 and n % (COLUMNS * columns) == 0
    ]


def split(m: int, n: int, warps: int, by_rows: bool = False) -> MmaSyncSplit | None:
    """The split that reads the least shared memory, or with `by_rows` the one with the most row groups."""
    choices = splits(m, n, warps)
    return min(choices[:1] if by_rows else choices, key=lambda x: x.fragment_registers, default=None)


def split_with(layout: Layout, m: int, n: int) -> MmaSyncSplit | None:
    """The split whose accumulator has this layout."""
    return next((x for x in splits(m, n, layout.warps) if x.layout == layout), None)
