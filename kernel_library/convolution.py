"""Convolution as an implicit GEMM: M is the output pixels, N the output channels, and K the input channels of
every filter tap.

The rows of a tile are a window of images, image rows and image columns. For each filter tap, the kernel loads
that window at a shifted position. Padding needs no code, since a load gives zeros past any edge. This
requires a channels-last layout and a stride of 1, so other inputs are first copied into that form.
"""

from itertools import product
from math import prod
from numbers import Integral
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware.architectures import VECTOR_BYTES
from ..runtime.arrays import Array
from .dense_matmul import accumulator_dtype, matmul_tile, operand_dtype, result_dtype
from .dispatch import KernelChoice, LibraryFunction, array, check_tile

Pair = tuple[int, int]
COPY_TILE = 2, 32, 64  # Rows, columns and channels.


def _rounded_channels(x: Any) -> Any:
    """Round the number of channels up to whole 16-byte vectors, since TMA copies only such rows."""
    run = VECTOR_BYTES // x.dtype.itemsize
    return wl.cdiv(x.shape[-1], run) * run


def _in_phases(x: Any, stride: Pair, starts: Any, counts: Any) -> Any:
    """Copy `x` to [phase, image, row, column, channel]. A phase holds every `stride`-th row and column.

    `counts` is the number of phases along the rows and along the columns. `starts(axis, number)` gives the
    first row or column of a phase.
    """
    extents = (wl.cdiv(extent, step) for extent, step in zip(x.shape[1:3], stride))
    copy = wl.empty((prod(counts), x.shape[0], *extents, _rounded_channels(x)), x.dtype)
    for phase, n, *at in wl.grid(copy.shape, step=(1, 1, *COPY_TILE)):
        source = x
        if stride != (1, 1):
            source = x[
                :, starts(0, phase // counts[1]) :: stride[0], starts(1, phase % counts[1]) :: stride[1]
            ]
        copy[phase, n].store(at, source[n].load(at, COPY_TILE))
    return copy


@wl.kernel
def convolve(
    x: Any,
    weight: Any,
    STRIDE: wl.Const,
    PADDING: wl.Const,
    DILATION: wl.Const,
    COPIED: wl.Const,
    WINDOW: wl.Const,
    DTYPE: wl.Const,
    TILE: wl.Const,
) -> Any:
    """`COPIED` is a pair that says whether `x` and `weight` must first be copied to channels-last form."""
    x, weight, (BM, BN, BK) = x.transpose(0, 2, 3, 1), weight.transpose(0, 2, 3, 1), TILE
    (images, *size, channels), (outputs, *taps, _) = x.shape, weight.shape
    assert weight.shape[-1] == channels, "`x` and `weight` must have as many channels"
    extents = _result_size(size, taps, STRIDE, PADDING, DILATION)
    assert min(*taps, *extents) > 0, "the filter must not be empty, nor larger than the padded image"
    y = wl.empty((images, *extents, outputs), DTYPE)

    def tap_offset(axis: int, tap: Any) -> Any:
        return tap * DILATION[axis] - PADDING[axis]

    counts = [min(step, count) for step, count in zip(STRIDE, taps)]  # Taps a stride apart share a phase.
    if COPIED[0]:
        x = _in_phases(x, STRIDE, lambda axis, tap: tap_offset(axis, tap) % STRIDE[axis], counts)
    if COPIED[1]:
        weight = _in_phases(weight, (1, 1), None, (1, 1))[0]

    windows = [wl.cdiv(extent, step) for extent, step in zip(y.shape, WINDOW)]
    down, across = (max(count, 1) for count in windows[1:])
    for number, o in wl.grid(prod(windows), outputs, step=(1, BN)):
        place = number // across // down, number // across % down, number % across
        n, i, j = (at * step for at, step in zip(place, WINDOW))
        acc: Any = 0
        for r in range(taps[0]):
            for s in range(taps[1]):
                source = x[r % STRIDE[0] * counts[1] + s % STRIDE[1]] if COPIED[0] else x
                top, left = i + tap_offset(0, r) // STRIDE[0], j + tap_offset(1, s) // STRIDE[1]
                for c in range(0, channels, BK):
                    pixels = source.load((n, top, left, c), (*WINDOW, BK)).reshape(BM, BK)
                    acc += pixels @ weight[:, r, s].T.load((c, o), (BK, BN))
        y.store((n, i, j, o), acc.reshape(*WINDOW, BN))
    return y.transpose(0, 3, 1, 2)


def _result_size(size: Any, taps: Any, stride: Pair, padding: Pair, dilation: Pair) -> list[Any]:
    return [
        (extent + 2 * pad - gap * (count - 1) - 1) // step + 1
        for extent, count, step, pad, gap in zip(size, taps, stride, padding, dilation)
    ]


def _pair(value: Any, name: str, least: int) -> Pair:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(x, Integral) and int(x) >= least for x in pair):
        raise ArgumentError(f"`{name}` is {value!r}; give one or two whole numbers of at least {least}")
    return int(pair[0]), int(pair[1])


def _is_channels_last(x: Array) -> bool:
    pitches = [stride for axis, stride in enumerate(x.strides) if axis != 1 and x.shape[axis] > 1]
    return x.strides[1] == 1 and all(
        n > 0 and n * x.itemsize % VECTOR_BYTES == 0 for n in (x.shape[1], *pitches)
    )


def _window(extents: tuple[int, ...], pixels: int) -> tuple[int, ...]:
    """Choose the images, rows and columns of a tile to minimise padding. The widest window wins a tie."""
    powers = [2**n for n in range(pixels.bit_length()) if pixels % 2**n == 0]
    windows = [(pixels // (h * w), h, w) for w, h in product(powers[::-1], repeat=2) if pixels % (h * w) == 0]
    return min(windows, key=lambda window: prod(map(wl.cdiv, extents, window)))


@LibraryFunction
def conv2d(
    x: Any,
    weight: Any,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    out_dtype: Any = None,
    tf32: bool = False,
    tile: tuple[int, int, int] | None = None,
) -> KernelChoice:
    """Convolve `x` of shape [N, C, H, W] with `weight` of shape [O, C, R, S], as PyTorch's `conv2d` does.

    The result has the shape [N, O, H', W'], and is channels-last in memory. `out_dtype`, `tf32` and `tile`
    are as for `matmul`.
    """
    check_tile(tile)
    images, filters = array(x, "x"), array(weight, "weight")
    dtype = operand_dtype(images, filters, ("x", "weight"))
    if (len(images.shape), len(filters.shape)) != (4, 4) or images.shape[1] != filters.shape[1]:
        raise ArgumentError(
            f"cannot convolve the shapes {images.shape} and {filters.shape}; "
            "they must be [N, C, H, W] and [O, C, R, S]"
        )
    steps = _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1)
    extents = (images.shape[0], *_result_size(images.shape[2:], filters.shape[2:], *steps))
    if min(*filters.shape[2:], *extents[1:]) < 1:
        raise ArgumentError(
            f"a filter of {filters.shape[2:]} with dilation {steps[2]} is empty, or does not fit an image of "
            f"{images.shape[2:]} with padding {steps[1]}; pad more, or use another filter"
        )
    k_size = prod(filters.shape[1:])
    pixels = images._replace(shape=(prod(extents), k_size), strides=(k_size, 1))
    tile = tile or matmul_tile(
        pixels, filters._replace(shape=(k_size, filters.shape[0]), strides=(1, k_size)), tf32=tf32
    )
    constants = dict(zip(("STRIDE", "PADDING", "DILATION"), steps)) | {
        "COPIED": (steps[0] != (1, 1) or not _is_channels_last(images), not _is_channels_last(filters)),
        "WINDOW": _window(extents, tile[0]),
        "DTYPE": result_dtype(out_dtype, accumulator_dtype(dtype)),
        "TILE": tile,
    }
    return KernelChoice(convolve, {"x": x, "weight": weight, "tf32": tf32} | constants)
