"""2:4 sparse matrices: making one, packing it, and multiplying it by a dense one."""

from math import prod
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..frontend import language as wl
from ..frontend.capture import call_captured, is_captured
from ..hardware.dtypes import DTYPES
from ..hardware.sparsity import GROUP, KEPT, POSITION_BITS, WORD_COLUMNS, WORD_VALUES
from ..runtime.arrays import Array
from .dense_matmul import (
    COMMON_SHAPES,
    accumulator_dtype,
    has_room_for_large_k,
    matmul_tile,
    operand_dtype,
    result_dtype,
)
from .dispatch import KernelChoice, LibraryFunction, array, check_tile

ROWS, GROUPS = 32, 32  # The rows, and the groups of four, that one block prunes or compresses.
# A tile of positions is copied through shared memory only if it has at least this many columns.
WORDS_COPIED = 8
# Exceeds every group number, so `NOWHERE - number` is positive and largest for the first group.
NOWHERE = 2**62


def _members(a: Any, i: Any, group: Any) -> list[Any]:
    """Load a block's groups, and return four tiles: their first, second, third and fourth elements."""
    groups = a.load((i, group * GROUP), (ROWS, GROUPS * GROUP)).reshape(ROWS, GROUPS, GROUP)
    return [groups[:, :, member] for member in range(GROUP)]


def _magnitude(x: Any) -> Any:
    """Return `abs(x)` with NaN as the largest value, so that pruning never hides a NaN."""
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
    """Pack a 2:4 sparse matrix into its values and their positions.

    A group with more than two non-zeros fails an assertion. With `LOCATE`, a third result instead holds
    `NOWHERE` minus the number of the first such group, or 0 if there is none.
    """
    M, words = a.shape[0], wl.cdiv(a.shape[1], WORD_COLUMNS)
    groups = wl.cdiv(a.shape[1], GROUP)
    values, positions = wl.empty((M, groups * KEPT), a.dtype), wl.empty((words, M), wl.u16)
    violation = wl.empty((1,), wl.i64, zeroed=True)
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
            violation.atomic_max((0,), worst)
    return (values, positions.T, violation) if LOCATE else (values, positions.T)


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
            places = positions.load((i, word), (BM, max(words, WORDS_COPIED)))
            acc += wl.decompress(kept, places[:, :words]) @ b.load((word * WORD_COLUMNS, j), (BK, BN))
        c.store((i, j), acc)
    return c


def _matrix(value: Any, name: str) -> Array:
    found = array(value, name, 2)
    if len(found.shape) != 2 or DTYPES[found.format].kind == "bool":
        raise ArgumentError(
            f"`{name}` must be a matrix of numbers, not {found.shape} of {DTYPES[found.format].numpy}"
        )
    return found


@LibraryFunction
def prune(a: Any) -> KernelChoice:
    """Make a matrix 2:4 sparse: in each group of four along a row, zero all but the two largest magnitudes.

    The earlier element wins a tie.
    """
    _matrix(a, "a")
    return KernelChoice(pruning, {"a": a})


class _Compress(LibraryFunction[[Any]]):
    """Waits for the kernel and reads its result, since only the host can raise an error about the matrix."""

    def __call__(self, a: Any, **options: Any) -> Any:
        if is_captured():
            return call_captured(self, (a,), options)
        values, positions, violation = super().__call__(a, **options)
        if distance := int(violation[0]):
            columns = array(a, "a").shape[1]
            row, group = divmod(NOWHERE - distance, wl.cdiv(columns, GROUP))
            first, last = group * GROUP, min(group * GROUP + GROUP, columns) - 1
            raise ArgumentError(
                f"compress: `a` is not 2:4 sparse: row {row} has more than {KEPT} non-zeros in columns "
                f"{first} to {last}; pass it through warploom.kernels.prune first"
            )
        return values, positions


@_Compress
def compress(a: Any) -> KernelChoice:
    """Pack a 2:4 sparse matrix into `(values, positions)` for `sparse_matmul`.

    A matrix that is not 2:4 sparse raises `ArgumentError`; `prune` makes one that is.
    """
    _matrix(a, "a")
    return KernelChoice(compression, {"a": a}, {"LOCATE": False})


def _usual_tile(values: Array, b: Array) -> tuple[int, int, int]:
    """Choose a tile. A large one gets twice the dense K: sparse `wgmma` is twice as fast, and each step
    waits.
    """
    rows, columns, k_size = matmul_tile(values, b)
    double_k = rows * columns >= prod(COMMON_SHAPES[0]) and has_room_for_large_k(values, b)
    return rows, columns, k_size * GROUP // KEPT if double_k else k_size


@LibraryFunction
def sparse_matmul(
    values: Any, positions: Any, b: Any, out_dtype: Any = None, tile: tuple[int, int, int] | None = None
) -> KernelChoice:
    """Compute `a @ b`, where `values, positions = compress(a)`. The dtypes are as for `matmul`.

    Positions from elsewhere must increase within each group, or the kernel fails a check.
    """
    check_tile(tile)
    left, places, right = _matrix(values, "values"), _matrix(positions, "positions"), _matrix(b, "b")
    element_type, (rows, _), (k_size, _) = (
        operand_dtype(left, right, ("values", "b")),
        left.shape,
        right.shape,
    )
    wanted = (rows, wl.cdiv(k_size, GROUP) * KEPT), (rows, wl.cdiv(k_size, WORD_COLUMNS))
    if (left.shape, places.shape) != wanted or places.format != "ui16":
        raise ArgumentError(
            f"`b` has {k_size} rows, so `values` must have the shape {wanted[0]} and `positions` be "
            f"{wanted[1]} of uint16, not {left.shape} and {places.shape} of {DTYPES[places.format].numpy}; "
            "pass what warploom.kernels.compress returns"
        )
    if tile and tile[2] % WORD_COLUMNS:
        raise ArgumentError(f"`tile` is {tile}; its K must be a multiple of {WORD_COLUMNS}")
    dtype = result_dtype(out_dtype, accumulator_dtype(element_type))
    arrays = {"values": values, "positions": positions, "b": b}
    return KernelChoice(sparse_product, arrays | {"DTYPE": dtype, "TILE": tile or _usual_tile(left, right)})
