"""The shapes and register layouts of `mma.sync`, with which one warp multiplies 16 rows by 8 columns."""

from typing import NamedTuple

from .layout import Digit, Layout
from .sparsity import GROUP, KEPT
from .wgmma import REGISTER_BYTES, positions_layout

ROWS = 16
COLUMNS = 8
DEPTH_BYTES = 32  # What one instruction reads along K.
POSITIONS_DEPTH = 64  # The K that one register of a sparse operand's positions covers.
LEFT_REGISTERS, RIGHT_REGISTERS, SUM_REGISTERS = 4, 2, 4  # Of one instruction, in each thread.


class Split(NamedTuple):
    """How the warps of a role share an M x N product, in blocks of 16 x 8 that are dealt out cyclically.

    Warp w takes block row w % row_groups and block column w // row_groups, and so on at those periods:
    `slabs` block rows and `columns` columns in all. Its blocks' registers come row after row.
    """

    row_groups: int
    column_groups: int
    slabs: int
    columns: int

    @property
    def layout(self) -> Layout:
        """The accumulator's."""
        across = Digit(self.columns // COLUMNS, 1, COLUMNS * self.column_groups)
        return self._by_rows(2, across, Digit(self.column_groups, 1, COLUMNS))

    def left_operand(self, depth: int, size: int = 2) -> Layout:
        """The layout of an M x `depth` operand of `size`-byte elements: slab by slab, step by step."""
        run = REGISTER_BYTES // size
        return self._by_rows(run, Digit(depth // (4 * run), 1, 4 * run), Digit(self.column_groups))

    def right_operand(self, depth: int, size: int = 2) -> Layout:
        """The layout of a `depth` x N operand: for each block column, each step's registers."""
        run = REGISTER_BYTES // size
        across = Digit(self.columns // COLUMNS, 1, COLUMNS * self.column_groups)
        return Layout(
            reg=[Digit(run, 0, 1), Digit(depth // (4 * run), 0, 4 * run), across],
            lane=[Digit(4, 0, run), Digit(COLUMNS, 1, 1)],
            warp=[Digit(self.row_groups), Digit(self.column_groups, 1, COLUMNS)],
        )

    def sparse_parts(self, depth: int, size: int) -> tuple[Layout, Layout]:
        """The layouts of the values and the positions of a sparse M x `depth` left operand."""
        values = self.left_operand(depth * KEPT // GROUP, size)
        return values, positions_layout(values, Digit(self.slabs, 0, ROWS * self.row_groups), depth, size)

    def _by_rows(self, run: int, across: Digit, column_groups: Digit) -> Layout:
        return Layout(
            reg=[Digit(run, 1, 1), Digit(2, 0, 8), across, Digit(self.slabs, 0, ROWS * self.row_groups)],
            lane=[Digit(4, 1, run), Digit(8, 0, 1)],
            warp=[Digit(self.row_groups, 0, ROWS), column_groups],
        )

    @property
    def fragment_registers(self) -> int:
        """What the operands of one step along K take of each thread."""
        return self.slabs * LEFT_REGISTERS + self.columns // COLUMNS * RIGHT_REGISTERS


def splits(m: int, n: int, warps: int) -> list[Split]:
    """Every way to share a product, those with the most row groups first."""
    grids = ((rows, warps // rows) for rows in range(warps, 0, -1) if warps % rows == 0)
    return [
        Split(rows, columns, m // (ROWS * rows), n // columns)
        for rows, columns in grids
        if m % (ROWS * rows) == 0 and n % (COLUMNS * columns) == 0
    ]


def split(m: int, n: int, warps: int, by_rows: bool = False) -> Split | None:
    """The split that reads least from shared memory; `by_rows`, the one that best keeps rows in one warp."""
    choices = splits(m, n, warps)
    return min(choices[:1] if by_rows else choices, key=lambda x: x.fragment_registers, default=None)


def split_with(layout: Layout, m: int, n: int) -> Split | None:
    """The split whose accumulator has this layout."""
    return next((x for x in splits(m, n, layout.warps) if x.layout == layout), None)
