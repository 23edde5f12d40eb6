"""2:4 sparse matrices: making one, packing it, and multiplying it by a dense one."""

from math import prod
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware.formats import FORMATS
from ..hardware.sparsity import GROUP, KEPT, POSITION_BITS, WORD_COLUMNS, WORD_VALUES
from ..runtime.arrays import Array
from .products import (
    COMMON_SHAPES,
    has_room_for_deep_steps,
    operand_format,
    product_tile,
    result_dtype,
    sum_format,
)
from .shipping import Choice, Shipped, array, check_tile

ROWS, GROUPS = 32, 32  # What a block prunes or compresses.
WORDS_FETCHED = 8  # A tile of positions goes through shared memory only if it has so many columns.
NOWHERE = 2**62  # Stands for the first crowded group of a matrix that has none.


def _members(a: Any, i: Any, group: Any) -> list[Any]:
    """The first, second, third and fourth elements of a block's groups."""
    groups = a.load((i, group * GROUP), (ROWS, GROUPS * GROUP)).reshape(ROWS, GROUPS, GROUP)
    return [groups[:, :, member] for member in range(GROUP)]


def _magnitude(x: Any) -> Any:
    """NaN counts as largest, so that pruning hides none."""
    wide = abs(x.astype(wl.f32 if x.dtype.itemsize < 4 else wl.f64))
    return wl.where(wide != wide, np.inf, wide)


@wl.kernel
def pruning(a: Any) -> Any:
    out = wl.empty(a.shape, a.dtype)
    for i, group in wl.grid((a.shape[0], wl.cdiv(a.shape[1], GROUP)), step=(ROWS, GROUPS)):
        members = _members(a, i, group)
        sizes = [_magnitude(x) for x in members]
        larger = [
            sum((y >= x if other < own else y > x).astype(wl.i32) for other, y in enumerate(sizes))
            for own, x in enumerate(sizes)
        ]
        kept = [wl.where(count < KEPT, x, 0)[:, :, None] for count, x in zip(larger, members)]
        out.store((i, group * GROUP), wl.concatenate(kept, axis=2).reshape(ROWS, GROUPS * GROUP))
    return out


@wl.kernel
def compression(a: Any, LOCATE: wl.Const = True) -> Any:
    """A group with over two non-zeros fails the run; or `LOCATE` gives `NOWHERE` less the first's number."""
    M, words = a.shape[0], wl.cdiv(a.shape[1], WORD_COLUMNS)
    groups = wl.cdiv(a.shape[1], GROUP)
    values, positions = wl.empty((M, groups * KEPT), a.dtype), wl.empty((words, M), wl.u16)
    crowded = wl.empty((1,), wl.i64, zeroed=True)
    for i, group in wl.grid((M, groups), step=(ROWS, GROUPS)):
        members = _members(a, i, group)
        used = [x != 0 for x in members]
        first = wl.where(used[0], 0, wl.where(used[1], 1, 2))
        second = wl.where(used[0] & used[1], 1, wl.where(used[2] & (first < 2), 2, 3))
        pair = [
            wl.where(at == low, members[low], wl.where(at == low + 1, members[low + 1], members[low + 2]))[
                :, :, None
            ]
            for low, at in enumerate((first, second))
        ]
        values.store((i, group * KEPT), wl.concatenate(pair, axis=2).reshape(ROWS, GROUPS * KEPT))

        together = WORD_COLUMNS // GROUP
        fields = (first | second << POSITION_BITS) << wl.arange(GROUPS) % together * (KEPT * POSITION_BITS)
        positions.T.store(
            (i, group // together), fields.reshape(ROWS, GROUPS // together, together).sum(axis=2)
        )

        number = (i + wl.arange(ROWS)[:, None]).astype(wl.i64) * groups + group + wl.arange(GROUPS)
        worst: Any = wl.where(sum(x.astype(wl.i32) for x in used) > KEPT, NOWHERE - number, 0).max()
        if not LOCATE:
            assert worst == 0, "`a` is not 2:4 sparse; pass it through warploom.kernels.prune first"
        elif worst > 0:
            crowded.atomic_max((0,), worst)
    return (values, positions.T, crowded) if LOCATE else (values, positions.T)


@wl.kernel
def sparse_product(values: Any, positions: Any, b: Any, DTYPE: wl.Const, TILE: wl.Const) -> Any:
    (BM, BN, BK), M, (K, N) = TILE, values.shape[0], b.shape
    assert values.shape[1] == wl.cdiv(K, GROUP) * KEPT, (
        "`values` must have two columns for each four rows of `b`"
    )
    assert positions.shape == (M, wl.cdiv(K, WORD_COLUMNS)), "`positions` must be those of `values`"
    c, words = wl.empty((M, N), DTYPE), BK // WORD_COLUMNS
    for i, j in wl.grid(c.shape, step=(BM, BN)):
        acc = 0
        for word in range(0, positions.shape[1], words):
            kept = values.load((i, word * WORD_VALUES), (BM, words * WORD_VALUES))
            places = positions.load((i, word), (BM, max(words, WORDS_FETCHED)))
            acc += wl.decompress(kept, places[:, :words]) @ b.load((word * WORD_COLUMNS, j), (BK, BN))
        c.store((i, j), acc)
    return c


def _matrix(value: Any, name: str) -> Array:
    found = array(value, name, 2)
    if len(found.shape) != 2 or FORMATS[found.format].kind == "bool":
        raise ArgumentError(
            f"`{name}` must be a matrix of numbers, not {found.shape} of {FORMATS[found.format].numpy}"
        )
    return found


@Shipped
def prune(a: Any) -> Choice:
    """Keep the two largest magnitudes of each four in a row, the earlier on a tie; zero the rest."""
    _matrix(a, "a")
    return Choice(pruning, {"a": a})


class _Compress(Shipped[[Any]]):
    """Only the host can refuse a matrix, so a call waits for the kernel's verdict."""

    def __call__(self, a: Any, **options: Any) -> Any:
        values, positions, crowded = super().__call__(a, **options)
        if distance := int(crowded[0]):
            columns = array(a, "a").shape[1]
            row, group = divmod(NOWHERE - distance, wl.cdiv(columns, GROUP))
            first, last = group * GROUP, min(group * GROUP + GROUP, columns) - 1
            raise ArgumentError(
                f"compress: `a` is not 2:4 sparse: row {row} has more than {KEPT} non-zeros in columns "
                f"{first} to {last}; pass it through warploom.kernels.prune first"
            )
        return values, positions


@_Compress
def compress(a: Any) -> Choice:
    """The values and the positions of a 2:4 sparse matrix, for `sparse_matmul`. Any other is refused."""
    _matrix(a, "a")
    return Choice(compression, {"a": a}, {"LOCATE": False})


def _usual_tile(values: Array, b: Array) -> tuple[int, int, int]:
    """A large one is twice as deep as a dense one: sparse `wgmma` is twice as quick, and each step waits."""
    rows, columns, depth = product_tile(values, b)
    deep = rows * columns >= prod(COMMON_SHAPES[0]) and has_room_for_deep_steps(values, b)
    return rows, columns, depth * GROUP // KEPT if deep else depth


@Shipped
def sparse_matmul(
    values: Any, positions: Any, b: Any, out_dtype: Any = None, tile: tuple[int, int, int] | None = None
) -> Choice:
    """`a @ b`, given the two parts that `compress(a)` returns. Its formats are those of `matmul`."""
    check_tile(tile)
    left, places, right = _matrix(values, "values"), _matrix(positions, "positions"), _matrix(b, "b")
    format, (rows, _), (depth, _) = operand_format(left, right, ("values", "b")), left.shape, right.shape
    wanted = (rows, wl.cdiv(depth, GROUP) * KEPT), (rows, wl.cdiv(depth, WORD_COLUMNS))
    if (left.shape, places.shape) != wanted or places.format != "ui16":
        raise ArgumentError(
            f"`b` has {depth} rows, so `values` must have the shape {wanted[0]} and `positions` be "
            f"{wanted[1]} of uint16, not {left.shape} and {places.shape} of {FORMATS[places.format].numpy}; "
            "pass what warploom.kernels.compress returns"
        )
    if tile and tile[2] % WORD_COLUMNS:
        raise ArgumentError(f"`tile` is {tile}; its depth must be a multiple of {WORD_COLUMNS}")
    dtype = result_dtype(out_dtype, sum_format(format))
    arrays = {"values": values, "positions": positions, "b": b}
    return Choice(sparse_product, arrays | {"DTYPE": dtype, "TILE": tile or _usual_tile(left, right)})
