"""The cost rule that picks a matmul's tile.

A kernel takes as long as its waves of tiles: one tile for each multiprocessor at a time. Large tiles use the
tensor cores best, but a last wave that is nearly empty wastes more than that gains. At 3072 cubed, 288 tiles
of 128x256 make three waves on 132 multiprocessors; so do 384 of 128x192, which are a quarter smaller.
"""

from math import ceil
from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


DEPTH = 64  # One 128-byte swizzled row of 16-bit elements.
EFFICIENCY = {
    (128, 256): 1.0,
    (128, 192): 0.98,
    (128, 128): 0.86,
    (128, 64): 0.46,
    (64, 256): 0.62,
    (64, 128): 0.45,
    (64, 64): 0.33,
    (64, 32): 0.2,
}
"""The share of the tensor cores' rate that a tile reaches, as the loads that feed it allow.

Those of 128 rows are from a hand-written kernel on an H100. Those of 64 are scaled from them by bytes loaded.
"""
_COLUMN_STEP = 32
_COMPUTED_COLUMNS = 128  # An operand that is computed or gathered needs registers too.
_SCALAR_TILES = (Tile(128, 128, 16), Tile(64, 64, 16))


def _count(rows: int, columns: int, batch: int, tile: Tile) -> int:
    return batch * ceil(rows / tile.rows) * ceil(columns / tile.columns)


def tensor_core_tile(
    rows: int, columns: int, batch: int, products: int, computed: bool, processors: int
) -> Tile:
    """The tile of each of `products` accumulators that share a block."""

    def shared(height: int, width: int) -> Tile:
        each = max(_COLUMN_STEP, width // products // _COLUMN_STEP * _COLUMN_STEP)
        return Tile(height, each, DEPTH // 2 if computed else DEPTH)

    def time(shape: tuple[int, int]) -> float:
        tile = shared(*shape)
        waves = ceil(_count(rows, columns, batch, tile) / processors)
        return waves * tile.rows * tile.columns / EFFICIENCY[shape]

    allowed = [x for x in EFFICIENCY if x[1] <= _COMPUTED_COLUMNS or not computed]
    return shared(*min((x for x in allowed if x[1] >= _COLUMN_STEP * products), key=time))


def scalar_tile(rows: int, columns: int, batch: int, bytes_per_element: int, processors: int) -> Tile:
    """The tile of a product that runs on plain multiply-adds. The bytes are those of all its accumulators."""
    large, small = _SCALAR_TILES
    fills = _count(rows, columns, batch, large) >= processors and min(rows, columns) > small.rows
    return large if fills and bytes_per_element <= 4 else small
