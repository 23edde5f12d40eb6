"""Grouped matmul: each group of consecutive rows is multiplied by its own matrix, as in a mixture of experts.

A block looks its work tile up in the table from `group_scheduler.py`, and runs the K loop for that height.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware import wgmma
from ..hardware.dtypes import DTYPES
from ..runtime.arrays import Array
from .dense_matmul import (
    COMMON_SHAPES,
    accumulator_dtype,
    matmul_tile,
    on_tensor_cores,
    operand_dtype,
    result_dtype,
)
from .dispatch import KernelChoice, LibraryFunction, array, check_tile, given, target
from .group_scheduler import FIELDS, list_work_tiles

FINE_HEIGHTS = 208, 200, 192, 184, 176, 168, 160, 144, 128, 96, 64, 32
"""A transposed tile may have any multiple of 8 rows. Large groups are cut into the taller of these."""
# With at most this many rows per group the matmul is memory-bound, and shorter tiles leave room for one more
# stage.
FEW_ROWS = 64
ZERO_ROWS = 16


def _multiply(
    a: Any, b: Any, c: Any, corner: tuple[Any, Any], tile: tuple[int, ...], transposed: bool
) -> None:
    (i, j), (BM, BN, BK) = corner, tile
    acc: Any = 0
    for k in range(0, a.shape[1], BK):
        if transposed:
            acc += b.T.load((j, k), (BN, BK)) @ a.T.load((k, i), (BK, BM))
        else:
            acc += a.load((i, k), (BM, BK)) @ b.load((k, j), (BK, BN))
    c.store(corner, acc.T if transposed else acc)


def _switch(height: Any, tiles: list[tuple[int, ...]], multiply: Callable[[tuple[int, ...]], None]) -> None:
    """Dispatch on `height` with an if/elif chain, so that the compiler sees that only one branch runs."""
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
    BLOCKS: wl.Const = 0,
) -> Any:
    """A tile has the height in `TILE`, or one of the smaller heights in `LOWER`, which must be descending."""
    (BM, BN, BK), (M, K), (groups, _, N) = TILE, a.shape, b.shape
    assert b.shape[1] == K, "the columns of `a` must be as many as the rows of each matrix of `b`"
    assert offsets.shape[0] == groups + 1, "`offsets` must have one element more than `b` has matrices"
    heights = (BM, *LOWER)
    table, c = list_work_tiles(offsets, M, wl.cdiv(N, BN), heights, BLOCKS), wl.empty((M, N), DTYPE)

    for work_tile in wl.grid(table.shape[0]):
        group, first, end, height, column = (table.load((work_tile, field)) for field in FIELDS)
        # TMA can copy from a truncated view only if the compiler can prove that no coordinate is negative.
        i, j = wl.maximum(first, 0), wl.maximum(column, 0) * BN
        if 0 <= group < groups:
            multiply = partial(_multiply, a[:end], b[group], c[:end], (i, j), transposed=TURNED)
            _switch(height, [(rows, BN, BK) for rows in heights], multiply)
        else:
            for row in range(i, end, ZERO_ROWS):
                c[:end].store((row, j), wl.zeros((ZERO_ROWS, BN), DTYPE))
    return c


def _tiling(left: Array, right: Array, tile: tuple[int, int, int] | None, tf32: bool) -> dict[str, Any]:
    """Choose the tile heights.

    Several heights can share one multi-stage buffer only with `wgmma`, and `FINE_HEIGHTS` also need `a` to be
    K-major.
    """
    chosen = tile or matmul_tile(left, right, tf32=tf32)
    if "wgmma" not in target().features or not on_tensor_cores(left, tf32):
        return {"TILE": chosen}
    free = not (tile or given().warps or given().stages)
    (groups, _, columns), (_, width) = right.shape, COMMON_SHAPES[0]
    fills_card = chosen[1] == width or groups * (columns // width) >= target().processors
    if free and fills_card and left.itemsize == 2 and left.strides[-1] == 1:
        few = left.shape[0] <= FEW_ROWS * groups
        highest, *lower = (x for x in FINE_HEIGHTS if not few or x <= 2 * FEW_ROWS)
        return {"TILE": (highest, width, chosen[2]), "LOWER": tuple(lower), "TURNED": True}
    # Each half needs whole swizzle atoms of `b`.
    halves = not any(extent % (2 * wgmma.ROWS) for extent in chosen[:2])
    return {"TILE": chosen, "LOWER": (chosen[0] // 2,) if halves else ()}


@LibraryFunction
def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    out_dtype: Any = None,
    tf32: bool = False,
    tile: tuple[int, int, int] | None = None,
) -> KernelChoice:
    """Multiply each group of rows of `a` [M, K] by its own matrix in `b` [G, K, N].

    `offsets` holds G + 1 integers that never decrease. Rows `offsets[g]` up to `offsets[g + 1]` of the result
    are those rows of `a` times `b[g]`. Rows that are in no group are zero. `out_dtype`, `tf32` and `tile` are
    as for `matmul`.
    """
    check_tile(tile)
    left, right, borders = array(a, "a"), array(b, "b"), array(offsets, "offsets")
    element_type = operand_dtype(left, right)
    if (len(left.shape), len(right.shape)) != (2, 3) or left.shape[1] != right.shape[1]:
        raise ArgumentError(
            f"cannot multiply the shapes {left.shape} and {right.shape}; they must be [M, K] and [G, K, N]"
        )
    if DTYPES[borders.format].kind not in ("signed", "unsigned") or borders.shape != (right.shape[0] + 1,):
        raise ArgumentError(
            f"`offsets` holds {DTYPES[borders.format].numpy} in the shape {borders.shape}; "
            f"give {right.shape[0] + 1} integers: where each group starts, and where the last ends"
        )
    dtype = result_dtype(out_dtype, accumulator_dtype(element_type))
    constants = {"DTYPE": dtype, "BLOCKS": given().blocks} | _tiling(left, right, tile, tf32)
    return KernelChoice(grouped_product, {"a": a, "b": b, "offsets": offsets, "tf32": tf32} | constants)


@wl.kernel
def outer_products(a: Any, b: Any, offsets: Any, TILE: wl.Const) -> Any:
    (BM, BN, BK), rows = TILE, a.shape[0]
    assert b.shape[0] == rows, "`a` and `b` must have the same number of rows"
    c = wl.empty((offsets.shape[0] - 1, a.shape[1], b.shape[1]), a.dtype)
    for group, i, j in wl.grid(c.shape, step=(1, BM, BN)):
        first, end = (wl.minimum(wl.maximum(offsets.load(group + n), 0), rows) for n in (0, 1))
        acc = wl.zeros((BM, BN), wl.f64 if a.dtype == wl.f64 else wl.f32)
        for k in range(first, end, BK):
            acc += a[:end].T.load((i, k), (BM, BK)) @ b[:end].load((k, j), (BK, BN))
        c[group].store((i, j), acc)
    return c


@LibraryFunction
def grouped_outer_products(a: Any, b: Any, offsets: Any, tf32: bool = False) -> KernelChoice:
    """Compute `a[rows].T @ b[rows]` for each group of rows. This is `grouped_matmul`'s gradient by `b`."""
    left, right, (borders,) = array(a, "a", 2), array(b, "b", 2), array(offsets, "offsets").shape
    turned = left._replace(shape=left.shape[::-1], strides=left.strides[::-1])
    tile = matmul_tile(turned, right, max(borders - 1, 1), tf32)
    return KernelChoice(outer_products, {"a": a, "b": b, "offsets": offsets, "TILE": tile, "tf32": tf32})
