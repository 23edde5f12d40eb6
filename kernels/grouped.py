"""Products of consecutive groups of rows, each with a matrix of its own, as in a mixture of experts.

Only the device knows where the groups end. So a small kernel checks the offsets and cuts the groups into
tiles of rows, and the product then looks each of its tiles up in that table. Its points are numbered
band by band, and a band lies within one group, whose matrix all its tiles read.
"""

from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware import wgmma
from ..hardware.formats import FORMATS
from ..runtime.arrays import Array
from .products import COMMON_SHAPES, on_tensor_cores, operand_format, product_tile, result_dtype, sum_format
from .shipping import Choice, Shipped, array, check_tile, target

GROUPS_AT_ONCE = 128
BAND = 16  # The most tiles of rows that are walked together, down each column, so that L2 serves them.
GROUP, FIRST, END, SIDE, BAND_START, BAND_TILES = COLUMNS = range(6)  # Of the table.


def _cut_into_tiles(offsets: Any, rows: Any, height: int, tall: int) -> Any:
    """For each tile: its group, its first row, its group's end, and its band. Spare tiles come last, empty.

    The rows before the first offset count as group -1, and those after the last as one group more.
    If `tall` rows hold a group's last two tiles, both start together, and each takes one side of the columns.
    """
    count = offsets.shape[0]
    table = wl.empty((wl.cdiv(rows, height) + count, len(COLUMNS)), wl.i32)
    for number in wl.grid(table.shape[0]):
        group = first = end = rank = size = earlier = faults = wl.i64(0)
        for base in range(0, count + 1, GROUPS_AT_ONCE):
            starts = offsets.load(base - 1, GROUPS_AT_ONCE).astype(wl.i64)
            ends = offsets.load(base, GROUPS_AT_ONCE).astype(wl.i64)
            places = base + wl.arange(GROUPS_AT_ONCE).astype(wl.i64)
            starts, ends = wl.where(places > count, rows, starts), wl.where(places >= count, rows, ends)
            faults += wl.sum(starts > ends)
            tiles = wl.cdiv(ends - starts, height)
            within = number - earlier - (wl.cumsum(tiles) - tiles)
            own = (within >= 0) & (within < tiles)
            group += wl.sum(wl.where(own, places - 1, 0))
            first += wl.sum(wl.where(own, starts + within * height, 0))
            end += wl.sum(wl.where(own, ends, 0))
            rank += wl.sum(wl.where(own, within, 0))
            size += wl.sum(wl.where(own, tiles, 0))
            earlier += wl.sum(tiles)
        assert faults == 0, "`offsets` must never decrease, and must lie from 0 to the rows of `a`"
        even = max(wl.cdiv(size, max(wl.cdiv(size, BAND), 1)), 1)
        start, length = number - rank % even, min(even, size - rank + rank % even)
        side = wl.i64(rank > 0 and end - first + height <= tall)
        for column, value in zip(COLUMNS, (group, first - side * height, end, side, start, length)):
            table.store((number, column), 0 if faults else value)  # A GPU carries on after an assertion.
    return table


def _product(left: Any, right: Any, corner: tuple[Any, Any], depth: Any, tile: tuple[int, int, int]) -> Any:
    (i, j), (BM, BN, BK), acc = corner, tile, 0
    for k in range(0, depth, BK):
        acc += left.load((i, k), (BM, BK)) @ right.load((k, j), (BK, BN))
    return acc


@wl.kernel
def grouped_product(
    a: Any, b: Any, offsets: Any, DTYPE: wl.Const, TILE: wl.Const, SHORT: wl.Const = 0, TALL: wl.Const = 0
) -> Any:
    """A group's last rows get a tile of the height `SHORT` or `TALL`, if they fit one. 0 is for none."""
    (BM, BN, BK), (M, K), (groups, _, N) = TILE, a.shape, b.shape
    assert b.shape[1] == K, "the columns of `a` must be as many as the rows of each matrix of `b`"
    assert offsets.shape[0] == groups + 1, "`offsets` must have one element more than `b` has matrices"
    table, c = _cut_into_tiles(offsets, M, BM, TALL), wl.empty((M, N), DTYPE)

    across = wl.cdiv(N, BN)
    for point in wl.grid(table.shape[0] * across):
        start, length = (table.load((point // max(across, 1), column)) for column in (BAND_START, BAND_TILES))
        j, down = divmod(wl.i32(point - start * across), max(length, 1))
        group, first, end, side = (table.load((start + down, column)) for column in (GROUP, FIRST, END, SIDE))
        # TMA stores only where the compiler sees that no coordinate is negative.
        i, j, depth = wl.maximum(first, 0), wl.maximum(j, 0) * BN, K if 0 <= group < groups else 0
        rows = end - i
        if rows > SHORT and not BM < rows <= TALL:
            acc = _product(a, b[group], (i, j), depth, TILE)
            if rows >= BM:
                c.store((i, j), acc)
            else:  # A view that ends with the group protects the next one, but TMA cannot store to it.
                c[:end].store((i, j), acc)
        elif TALL and rows > BM:  # Transposed, so that the warpgroups can share it evenly.
            corner = j + side * (BN // 2), i
            c[:end].T.store(corner, _product(b[group].T, a.T, corner, depth, (BN // 2, TALL, BK)))
        elif SHORT and rows > 0:
            c[:end].store((i, j), _product(a, b[group], (i, j), depth, (SHORT, BN, BK)))
    return c


def _last_heights(left: Array, tile: tuple[int, int, int], tf32: bool) -> dict[str, int]:
    """Only with `wgmma` do several shapes of tile share a ring. Each warpgroup needs whole panels of `b`."""
    shares = "wgmma" in target().features and on_tensor_cores(left, tf32)
    short = tile[0] // 2 if shares and not any(extent % (2 * wgmma.ROWS) for extent in tile[:2]) else 0
    joins = short and left.itemsize == 2 and tuple(tile[:2]) == COMMON_SHAPES[0]
    return {"SHORT": short, "TALL": tile[0] + short if joins else 0}


@Shipped
def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    out_dtype: Any = None,
    tf32: bool = False,
    tile: tuple[int, int, int] | None = None,
) -> Choice:
    """The rows from `offsets[g]` to `offsets[g + 1]` are those of `a` times `b[g]`. Any others are zero."""
    check_tile(tile)
    left, right, borders = array(a, "a"), array(b, "b"), array(offsets, "offsets")
    format = operand_format(left, right)
    if (len(left.shape), len(right.shape)) != (2, 3) or left.shape[1] != right.shape[1]:
        raise ArgumentError(
            f"cannot multiply the shapes {left.shape} and {right.shape}; they must be [M, K] and [G, K, N]"
        )
    if FORMATS[borders.format].kind not in ("signed", "unsigned") or borders.shape != (right.shape[0] + 1,):
        raise ArgumentError(
            f"`offsets` holds {FORMATS[borders.format].numpy} in the shape {borders.shape}; "
            f"give {right.shape[0] + 1} integers: where each group starts, and where the last ends"
        )
    dtype = result_dtype(out_dtype, sum_format(format))
    tile = tile or product_tile(left, right, tf32=tf32)
    constants = {"DTYPE": dtype, "TILE": tile} | _last_heights(left, tile, tf32)
    return Choice(grouped_product, {"a": a, "b": b, "offsets": offsets, "tf32": tf32} | constants)
