"""Kernels that touch each element once: saxpy, a strided add and a transpose.

A tile covers the last two axes. It is wide if every array is contiguous along the last axis. It is square if
some array is contiguous along the second-last, so that the compiler can access each array along its own
contiguous axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..frontend import language as wl
from ..runtime.arrays import Array
from .dispatch import KernelChoice, LibraryFunction, array, number

TILE_BYTES = 8192  # For each array: four 16-byte accesses by each thread of four warps.
SQUARE = 64, 64


class ElementwiseTiling(NamedTuple):
    tile: tuple[int, int]
    repeated: tuple[tuple[bool, ...], ...]
    """`repeated[array][axis]` says whether the array is broadcast along that axis. There are at least two
    axes.
    """


def _tiling(arrays: Sequence[Array]) -> ElementwiseTiling:
    try:
        shape = np.broadcast_shapes((1, 1), *(x.shape for x in arrays))
    except ValueError:
        raise ArgumentError(
            f"the shapes {' and '.join(str(x.shape) for x in arrays)} do not broadcast"
        ) from None
    padded = [(1,) * (len(shape) - len(x.shape)) + x.shape for x in arrays]
    repeated = tuple(tuple(own != whole for own, whole in zip(extents, shape)) for extents in padded)
    if any(len(x.shape) > 1 and abs(x.strides[-2]) == 1 < abs(x.strides[-1]) for x in arrays):
        return ElementwiseTiling(SQUARE, repeated)
    elements = TILE_BYTES // max(x.itemsize for x in arrays)
    width = min(wl.next_power_of_2(shape[-1]), elements) if shape[-2] > 1 else elements
    return ElementwiseTiling((elements // width, width), repeated)


def _with_rank(x: Any, rank: int) -> Any:
    return x[(None,) * (rank - x.ndim) + (...,)]


def _window(x: Any, at: Sequence[Any], tile: tuple[int, int], repeated: Sequence[bool]) -> Any:
    """Load the tile at `at`. Along a broadcast axis, load one element and broadcast it in registers."""
    *batch, i, j = [0 if repeats else index for index, repeats in zip(at, repeated)]
    return x[*batch].load((i, j), [1 if repeats else extent for extent, repeats in zip(tile, repeated[-2:])])


def _mapped(function: Callable[..., Any], arrays: Sequence[Any], tiling: ElementwiseTiling) -> Any:
    """Apply `function` to each tile of the arrays, and return the results as a new array."""
    (tile, repeated), rank = tiling, len(tiling.repeated[0])
    sources = [(_with_rank(x, rank), axes) for x, axes in zip(arrays, repeated)]
    shape = [next(x.shape[axis] for x, axes in sources if not axes[axis]) for axis in range(rank)]
    for x, axes in sources:
        wanted = tuple(1 if repeats else extent for extent, repeats in zip(shape, axes))
        assert x.shape == wanted, "the shapes must broadcast as they did when this was compiled"

    dtype = function(*[wl.zeros(tile, x.dtype) for x in arrays]).dtype
    out = wl.empty(shape[rank - max(x.ndim for x in arrays) :], dtype)
    for at in wl.grid(shape, step=(1,) * (rank - 2) + tile):
        result = function(*[_window(x, at, tile, axes) for x, axes in sources])
        _with_rank(out, rank)[at[:-2]].store(at[-2:], result)
    return out


@wl.kernel
def scaled_sum(x: Any, y: Any, alpha: Any, ALPHA: wl.Const, TILING: wl.Const) -> Any:
    def combine(a: Any, b: Any) -> Any:
        wide = wl.f64 if (a + b).dtype == wl.f64 else wl.f32
        return ((ALPHA if alpha is None else alpha) * a.astype(wide) + b).astype((a + b).dtype)

    return _mapped(combine, [x, y], TILING)


@wl.kernel
def plain_sum(x: Any, y: Any, TILING: wl.Const) -> Any:
    return _mapped(lambda a, b: a + b, [x, y], TILING)


@wl.kernel
def transposed(x: Any, TILING: wl.Const) -> Any:
    return _mapped(lambda a: a, [x.swapaxes(-1, -2)], TILING)


def _pair(x: Any, y: Any, floats: bool) -> dict[str, Any]:
    return {"x": x, "y": y, "TILING": _tiling([array(x, "x", floats=floats), array(y, "y", floats=floats)])}


@LibraryFunction
def saxpy(alpha: float, x: Any, y: Any) -> KernelChoice:
    """Compute `alpha * x + y` in at least f32, with broadcasting."""
    alpha = number(alpha, "alpha")
    keywords = _pair(x, y, floats=True) | {"alpha": alpha, "ALPHA": None}
    return KernelChoice(scaled_sum, keywords, pinned={"alpha": None, "ALPHA": alpha})


@LibraryFunction
def add(x: Any, y: Any) -> KernelChoice:
    """Compute `x + y` with broadcasting. The arrays may have any strides."""
    return KernelChoice(plain_sum, _pair(x, y, floats=False))


@LibraryFunction
def transpose(x: Any) -> KernelChoice:
    """Return a contiguous copy of `x` with its last two axes swapped."""
    rank = len(array(x, "x", 2).shape)
    return KernelChoice(transposed, {"x": x, "TILING": ElementwiseTiling(SQUARE, ((False,) * rank,))})
