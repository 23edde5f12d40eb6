"""Convolution as an implicit GEMM: M is the output pixels, N the output channels, and K the input channels of
every filter tap.

The rows of a tile are a window of images, image rows and image columns. For each filter tap, the kernel loads
that window at a shifted position. Padding needs no code, since a load gives zeros past any edge. This
requires a channels-last layout and a stride of 1, so other inputs are first copied into that form. Each group
is a convolution of its own, on its own channels.
"""

from itertools import product
from math import prod
from numbers import Integral
from typing import Any

from ..errors import ArgumentError
from ..frontend import language as wl
from ..hardware.architectures import VECTOR_BYTES
from ..hardware.dtypes import DTYPES
from ..runtime.arrays import Array
from .dense_matmul import accumulator_dtype, matmul_tile, operand_dtype, result_dtype
from .dispatch import KernelChoice, LibraryFunction, array, check_tile

Pair = tuple[int, int]
COPY_TILE = 2, 32, 64  # Rows, columns and channels.


def _rounded_channels(x: Any) -> Any:
    """Round the number of channels up to whole 16-byte vectors, since TMA copies only such rows."""
    run = VECTOR_BYTES // x.dtype.itemsize
    return wl.cdiv(x.shape[-1], run) * run


def _in_groups(x: Any, groups: int, axis: int = -1) -> Any:
    """With a first axis that chooses a group's share of another axis. One group needs no such axis."""
    if groups == 1:
        return x
    axis %= len(x.shape)
    x = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return x.transpose(axis, *range(axis), *range(axis + 1, len(x.shape)))


def _share(x: Any, group: Any, groups: int) -> Any:
    """One group of the result of `_in_groups`."""
    return x if groups == 1 else x[group]


def _in_phases(x: Any, groups: int, stride: Pair, starts: Any, counts: Any) -> Any:
    """Copy `x` to [group and phase, image, row, column, channel]. A phase has every `stride`-th pixel.

    `counts` is the number of phases along the rows and along the columns. `starts(axis, number)` gives the
    first row or column of a phase.
    """
    extents = (wl.cdiv(extent, step) for extent, step in zip(x.shape[-3:-1], stride))
    copy = wl.empty((groups * prod(counts), x.shape[-4], *extents, _rounded_channels(x)), x.dtype)
    for part, n, *at in wl.grid(copy.shape, step=(1, 1, *COPY_TILE)):
        source, phase = (x, part) if groups == 1 else (x[part // prod(counts)], part % prod(counts))
        if stride != (1, 1):
            source = source[
                :, starts(0, phase // counts[1]) :: stride[0], starts(1, phase % counts[1]) :: stride[1]
            ]
        copy[part, n].store(at, source[n].load(at, COPY_TILE))
    return copy


@wl.kernel
def convolve(
    x: Any,
    weight: Any,
    bias: Any,
    GROUPS: wl.Const,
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
    (images, *size, channels), (outputs, *taps, own) = x.shape, weight.shape
    assert own * GROUPS == channels, "`x` must have as many channels as `weight`, for each group"
    if GROUPS > 1:
        assert outputs % GROUPS == 0, "the groups must have equally many filters"
    if bias is not None:
        assert bias.shape[0] == outputs, "`bias` must have one element for each filter"
    extents = _result_size(size, taps, STRIDE, PADDING, DILATION)
    assert min(*taps, *extents) > 0, "the filter must not be empty, nor larger than the padded image"
    y = wl.empty((images, *extents, outputs), DTYPE)

    def tap_offset(axis: int, tap: Any) -> Any:
        return tap * DILATION[axis] - PADDING[axis]

    counts = [min(step, count) for step, count in zip(STRIDE, taps)]  # Taps a stride apart share a phase.
    x, results = _in_groups(x, GROUPS), _in_groups(y, GROUPS)
    channels, outputs = x.shape[-1], results.shape[-1]
    if COPIED[0]:
        x = _in_phases(x, GROUPS, STRIDE, lambda axis, tap: tap_offset(axis, tap) % STRIDE[axis], counts)
    if COPIED[1]:
        weight = _in_phases(weight, 1, (1, 1), None, (1, 1))[0]
    weight = _in_groups(weight, GROUPS, 0)

    windows = [wl.cdiv(extent, step) for extent, step in zip(y.shape, WINDOW)]
    down, across = (max(count, 1) for count in windows[1:])
    grouped = [GROUPS] * (GROUPS > 1)
    for *groups, number, o in wl.grid(*grouped, prod(windows), outputs, step=(*[1] * len(grouped), 1, BN)):
        group = sum(groups)
        place = number // across // down, number // across % down, number % across
        n, i, j = (at * step for at, step in zip(place, WINDOW))
        acc: Any = 0
        for r in range(taps[0]):
            for s in range(taps[1]):
                phase = group * prod(counts) + r % STRIDE[0] * counts[1] + s % STRIDE[1]
                source = x[phase] if COPIED[0] else _share(x, group, GROUPS)
                top, left = i + tap_offset(0, r) // STRIDE[0], j + tap_offset(1, s) // STRIDE[1]
                for c in range(0, channels, BK):
                    pixels = source.load((n, top, left, c), (*WINDOW, BK)).reshape(BM, BK)
                    acc += pixels @ _share(weight, group, GROUPS)[:, r, s].T.load((c, o), (BK, BN))
        if bias is not None:
            acc += _share(_in_groups(bias, GROUPS), group, GROUPS).load((o,), (BN,)).astype(acc.dtype)
        _share(results, group, GROUPS).store((n, i, j, o), acc.reshape(*WINDOW, BN))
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


def _is_channels_last(x: Array, groups: int = 1) -> bool:
    pitches = [stride for axis, stride in enumerate(x.strides) if axis != 1 and x.shape[axis] > 1]
    return x.strides[1] == 1 and all(
        n > 0 and n * x.itemsize % VECTOR_BYTES == 0 for n in (x.shape[1] // groups, *pitches)
    )


def _window(extents: tuple[int, ...], pixels: int) -> tuple[int, ...]:
    """Choose the images, rows and columns of a tile to minimise padding. The widest window wins a tie."""
    powers = [2**n for n in range(pixels.bit_length()) if pixels % 2**n == 0]
    windows = [(pixels // (h * w), h, w) for w, h in product(powers[::-1], repeat=2) if pixels % (h * w) == 0]
    return min(windows, key=lambda window: prod(map(wl.cdiv, extents, window)))


def _check_shapes(images: tuple[int, ...], filters: tuple[int, ...], groups: Any) -> None:
    if not isinstance(groups, Integral) or int(groups) < 1:
        raise ArgumentError(f"`groups` is {groups!r}; give a whole number of at least 1")
    if (len(images), len(filters)) != (4, 4) or images[1] != filters[1] * groups or filters[0] % groups:
        wanted = (
            "[O, C, R, S]"
            if groups == 1
            else f"[O, C / {groups}, R, S], where {groups} groups divide C and O"
        )
        raise ArgumentError(
            f"cannot convolve the shapes {images} and {filters}; they must be [N, C, H, W] and {wanted}"
        )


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
    *,
    bias: Any = None,
    groups: int = 1,
) -> KernelChoice:
    """Convolve `x` of shape [N, C, H, W] with `weight` of shape [O, C / groups, R, S], as PyTorch does.

    `bias` has the shape [O]. The result has the shape [N, O, H', W'], and is channels-last in memory.
    `out_dtype`, `tf32` and `tile` are as for `matmul`.
    """
    check_tile(tile)
    images, filters = array(x, "x"), array(weight, "weight")
    dtype = operand_dtype(images, filters, ("x", "weight"))
    _check_shapes(images.shape, filters.shape, groups)
    if bias is not None and (given := array(bias, "bias").shape) != filters.shape[:1]:
        raise ArgumentError(
            f"`bias` has the shape {given}; give one element for each of {filters.shape[0]} filters"
        )
    if bias is not None and DTYPES[array(bias, "bias").format].is_float > DTYPES[images.format].is_float:
        raise ArgumentError("`bias` holds floats, and `x` integers; convert `bias` to int32")
    steps = _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1)
    extents = (images.shape[0], *_result_size(images.shape[2:], filters.shape[2:], *steps))
    if min(*filters.shape[2:], *extents[1:]) < 1:
        raise ArgumentError(
            f"a filter of {filters.shape[2:]} with dilation {steps[2]} is empty, or does not fit an image of "
            f"{images.shape[2:]} with padding {steps[1]}; pad more, or use another filter"
        )
    k_size = prod(filters.shape[1:])
    pixels = images._replace(shape=(prod(extents) * groups, k_size), strides=(k_size, 1))
    tile = tile or matmul_tile(
        pixels, filters._replace(shape=(k_size, filters.shape[0] // groups), strides=(1, k_size)), tf32=tf32
    )
    constants = dict(zip(("STRIDE", "PADDING", "DILATION"), steps)) | {
        "COPIED": (
            steps[0] != (1, 1) or not _is_channels_last(images, groups),
            not _is_channels_last(filters),
        ),
        "GROUPS": int(groups),
        "WINDOW": _window(extents, tile[0]),
        "DTYPE": result_dtype(out_dtype, accumulator_dtype(dtype)),
        "TILE": tile,
    }
    return KernelChoice(convolve, {"x": x, "weight": weight, "bias": bias, "tf32": tf32} | constants)
