"""Products of consecutive groups of rows, each with a matrix of its own, as in a mixture of experts.

Each point looks its tile up in the table that `grouping.py` makes, and runs the loop for that tile's height.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware import wgmma
from ..hardware.formats import FORMATS
from ..runtime.arrays import Array
from .grouping import FIELDS, list_points
from .products import COMMON_SHAPES, on_tensor_cores, operand_format, product_tile, result_dtype, sum_format
from .shipping import Choice, Shipped, array, check_tile, given, target

FINE_HEIGHTS = 208, 200, 192, 184, 176, 168, 160, 144, 128, 96, 64, 32
"""A transposed tile can have any multiple of 8 rows. Large groups are cut into the higher ones."""
FEW_ROWS = 64  # For each group. Memory then bounds the product, and lower tiles leave room for a stage more.
ZERO_ROWS = 16


def _multiply(a: Any, b: Any, c: Any, corner: tuple[Any, Any], tile: tuple[int, ...], turned: bool) -> None:
    (i, j), (BM, BN, BK) = corner, tile
    acc: Any = 0
    for k in range(0, a.shape[1], BK):
        if turned:
            acc += b.T.load((j, k), (BN, BK)) @ a.T.load((k, i), (BK, BM))
        else:
            acc += a.load((i, k), (BM, BK)) @ b.load((k, j), (BK, BN))
    c.store(corner, acc.T if turned else acc)


def _switch(height: Any, tiles: list[tuple[int, ...]], multiply: Callable[[tuple[int, ...]], None]) -> None:
    """A chain of branches, so that the compiler sees that only one of them runs."""
    if height == tiles[0][0]:
        multiply(tiles[0])
    elif len(tiles) > 1:
        _switch(height, tiles[1:], multiply)


@wl.kernel
def grouped_product(
    a: Any,
    b: Any,
    offsets: Any,
    DTYPE: wl.Const,
    TILE: wl.Const,
    LOWER: wl.Const = (),
    TURNED: wl.Const = False,
    BLOCKS: wl.Const = None,
) -> Any:
    """A group's tiles have the rows of `TILE`, or one of the falling heights `LOWER`."""
    (BM, BN, BK), (M, K), (groups, _, N) = TILE, a.shape, b.shape
    assert b.shape[1] == K, "the columns of `a` must be as many as the rows of each matrix of `b`"
    assert offsets.shape[0] == groups + 1, "`offsets` must have one element more than `b` has matrices"
    heights = (BM, *LOWER)
    table, c = list_points(offsets, M, wl.cdiv(N, BN), heights, BLOCKS), wl.empty((M, N), DTYPE)

    for point in wl.grid(table.shape[0]):
        group, first, end, height, column = (table.load((point, field)) for field in FIELDS)
        # TMA serves a view that ends early only where the compiler sees that no coordinate is negative.
        i, j = wl.maximum(first, 0), wl.maximum(column, 0) * BN
        if 0 <= group < groups:
            multiply = partial(_multiply, a[:end], b[group], c[:end], (i, j), turned=TURNED)
            _switch(height, [(rows, BN, BK) for rows in heights], multiply)
        else:
            for row in range(i, end, ZERO_ROWS):
                c[:end].store((row, j), wl.zeros((ZERO_ROWS, BN), DTYPE))
    return c


def _tiling(left: Array, right: Array, tile: tuple[int, int, int] | None, tf32: bool) -> dict[str, Any]:
    """Several heights share a ring only with `wgmma`; fine ones only if the panels of `a` lie along K."""
    chosen = tile or product_tile(left, right, tf32=tf32)
    if "wgmma" not in target().features or not on_tensor_cores(left, tf32):
        return {"TILE": chosen}
    free = not (tile or given().warps or given().stages)
    (groups, _, columns), (_, width) = right.shape, COMMON_SHAPES[0]
    fills_card = chosen[1] == width or groups * (columns // width) >= target().processors
    if free and fills_card and left.itemsize == 2 and left.strides[-1] == 1:
        few = left.shape[0] <= FEW_ROWS * groups
        highest, *lower = (x for x in FINE_HEIGHTS if not few or x <= 2 * FEW_ROWS)
        return {"TILE": (highest, width, chosen[2]), "LOWER": tuple(lower), "TURNED": True}
    halves = not any(extent % (2 * wgmma.ROWS) for extent in chosen[:2])  # Each needs whole panels of `b`.
    return {"TILE": chosen, "LOWER": (chosen[0] // 2,) if halves else ()}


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
    constants = {"DTYPE": dtype, "BLOCKS": given().blocks} | _tiling(left, right, tile, tf32)
    return Choice(grouped_product, {"a": a, "b": b, "offsets": offsets, "tf32": tf32} | constants)
