"""Matmuls of 8-bit floats, with one scale for a whole matrix or for each row, column or block."""

from numbers import Real
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware.dtypes import DTYPES
from ..hardware.mma_dtypes import is_fp8
from .dense_matmul import has_room_for_large_k, matmul_tile, result_dtype
from .dispatch import KernelChoice, LibraryFunction, array, check_tile
from .microscaled import block_scaled

BLOCK = 128  # The side of a block that shares one scale. Each matmul in the loop covers this much of K.


def _scales(scale: Any, start: Any, extent: int, span: int | None, step: Any) -> Any:
    """Load the scales of `extent` rows from `start`, as a column or a scalar. `span` rows share a scale."""
    if not scale.ndim:
        return scale[()].astype(wl.f32)
    if span == 1 and scale.ndim == 2:
        return scale.load((start, step), (extent, 1)).astype(wl.f32)
    if span is None or span % extent == 0:
        return scale.load((0 if span is None else start // span, step)[: scale.ndim]).astype(wl.f32)
    rows = wl.minimum((start + wl.arange(extent)[:, None]) // span, scale.shape[0] - 1)
    return scale[(rows, step)[: scale.ndim]].astype(wl.f32)


def _as_row(scales: Any) -> Any:
    return scales.T if scales.shape else scales


@wl.kernel
def scaled_product(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    A_SPAN: wl.Const,
    B_SPAN: wl.Const,
    DTYPE: wl.Const,
    TILE: wl.Const,
    BLOCKS: wl.Const = 1,
) -> Any:
    """Each span is a pair: how many rows of `a` (or columns of `b`) share a scale, and how much of K does.

    None means the whole axis. Each step of the loop covers `BLOCKS` blocks along K.
    """
    (BM, BN), (M, K), N = TILE, a.shape, b.shape[1]
    left, right = a_scale, b_scale.T if b_scale.ndim == 2 else b_scale
    assert b.shape[0] == K, "the columns of `a` must be as many as the rows of `b`"
    for scale, spans, extents in ((left, A_SPAN, (M, K)), (right, B_SPAN, (N, K))):
        for count, span, extent in zip(scale.shape, spans, extents):
            assert count == (1 if span is None else wl.cdiv(extent, span)), (
                "a scale must cover the blocks that it was compiled for"
            )
    c = wl.empty((M, N), DTYPE)

    for i, j in wl.grid(c.shape, step=(BM, BN)):
        acc = wl.zeros((BM, BN), wl.f32)
        for first in range(0, wl.cdiv(K, BLOCK), BLOCKS):
            for n in wl.static_range(BLOCKS):
                block, factor = first + n, 1.0
                if A_SPAN[1]:
                    factor = _scales(left, i, BM, A_SPAN[0], block)
                if B_SPAN[1]:
                    factor = factor * _as_row(_scales(right, j, BN, B_SPAN[0], block))
                term = a.load((i, block * BLOCK), (BM, BLOCK)) @ b.load((block * BLOCK, j), (BLOCK, BN))
                acc += term * factor if A_SPAN[1] or B_SPAN[1] else term
        if not A_SPAN[1]:
            acc *= _scales(left, i, BM, A_SPAN[0], 0)
        if not B_SPAN[1]:
            acc *= _as_row(_scales(right, j, BN, B_SPAN[0], 0))
        c.store((i, j), acc)
    return c


def _one_of(*counts: int) -> str:
    *others, last = map(str, dict.fromkeys(counts))
    return f"{', '.join(others)} or {last}" if others else last


def _spans(scale: Any, name: str, matrix: tuple[int, ...], k_axis: int) -> tuple[int | None, int | None]:
    """Infer from the shape of `scale` how many rows or columns, and how much of K, each scale covers."""
    shape = () if isinstance(scale, Real) else array(scale, name, floats=True).shape
    if all(count == 1 for count in shape) and len(shape) <= 2:
        return None, None
    if shape == (matrix[1 - k_axis],):
        return 1, None
    spans = []
    for axis, (count, extent) in enumerate(zip(shape, matrix)):
        choices = {wl.cdiv(extent, BLOCK): BLOCK, 1: None}
        spans += [
            span
            for key, span in (choices if axis == k_axis else {extent: 1} | choices).items()
            if key == count
        ]
    if len(shape) != 2 or len(spans) != 2:
        across, along = matrix[1 - k_axis], wl.cdiv(matrix[k_axis], BLOCK)
        counts = [_one_of(1, wl.cdiv(across, BLOCK), across), _one_of(1, along)][:: 1 if k_axis else -1]
        raise ArgumentError(
            f"`{name}` has the shape {shape}, which does not say what each scale covers of a "
            f"{matrix[0]}x{matrix[1]} matrix; give one number, or {counts[0]} rows by {counts[1]} columns"
        )
    return spans[1 - k_axis], spans[k_axis]


@LibraryFunction
def scaled_matmul(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    out_dtype: Any = None,
    tile: tuple[int, ...] | None = None,
    format: str | tuple[str, str] | None = None,
) -> KernelChoice:
    """Compute `(a * a_scale) @ (b * b_scale)` for 8-bit floats, accumulating in f32.

    The result is bf16 unless `out_dtype` is given. The shape of a scale array says what each scale covers.
    Along K, that is the whole axis or a block of 128. Along M or N, it may also be a single row of `a` or
    column of `b`.

    `format` selects a block-scaled format, or a pair with one format for each operand. The four arrays are
    then the codes and scales from `quantize_blocks`, transposed for `b`. The scales may also be the result of
    `lay_out_scales`.
    """
    check_tile(tile, (2, 3))
    arrays = {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale}
    if format is not None:
        return block_scaled(arrays, format, out_dtype, tile)
    left, right = array(a, "a", 2), array(b, "b", 2)
    for name, side in (("a", left), ("b", right)):
        if not is_fp8(DTYPES[side.format]):
            raise ArgumentError(
                f"`{name}` holds {DTYPES[side.format].numpy}; convert it to float8_e4m3fn or float8_e5m2"
            )
    if (len(left.shape), len(right.shape)) != (2, 2) or left.shape[1] != right.shape[0]:
        raise ArgumentError(
            f"cannot multiply the shapes {left.shape} and {right.shape}; they must be [M, K] and [K, N]"
        )
    spans = {
        "A_SPAN": _spans(a_scale, "a_scale", left.shape, 1),
        "B_SPAN": _spans(b_scale, "b_scale", right.shape, 0),
    }
    blocks = 1
    if tile is None:
        tile = matmul_tile(left, right)
        if spans["A_SPAN"] == (BLOCK, BLOCK) or spans["B_SPAN"] == (1, BLOCK):  # These take more registers.
            tile = min(tile[0], BLOCK), tile[1]
        # Scales are prefetched one step ahead. With this many rows, one block's matmuls are too short to hide
        # that latency, so a step covers two blocks.
        even = wl.cdiv(left.shape[1], BLOCK) % 2 == 0
        blocks += even and tile[0] > BLOCK and has_room_for_large_k(left, right)
    constants = {"DTYPE": result_dtype(out_dtype, "bf16"), "TILE": tuple(tile[:2]), "BLOCKS": blocks}
    return KernelChoice(scaled_product, arrays | spans | constants)
