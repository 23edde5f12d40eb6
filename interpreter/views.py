"""Views of global memory, which the interpreter holds as strided NumPy arrays."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ..hardware.architectures import MAX_EXTENT
from .checker import address_of
from .elements import is_float
from .tensor_map import MAX_STRIDE

ALLOCATION_ALIGNMENT = 256
JUNK_FLOAT_BYTE = 0xFF  # A NaN in every float dtype.
JUNK_INTEGER_BYTE = 0xA5  # Neither 0 nor -1, which are often the correct result.


def is_nested(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether each axis steps over all that those with smaller strides span, as in any slice or transpose."""
    spanned = 0
    for stride, extent in sorted(zip(map(abs, strides), shape)):
        if extent > 1 and stride <= spanned:
            return False
        spanned += stride * (extent - 1)
    return True


def fits(
    address: int, shape: Sequence[int], strides: Sequence[int], size: int, unit: int | None, align: int
) -> bool:
    """`host.fits`, for elements of `size` bytes and strides counted in elements."""
    if unit is not None and shape[unit] > 1 and strides[unit] != 1 and 0 not in shape:
        return False
    if align == size or unit is None:
        return True
    if 0 in shape or address % align or shape[unit] * size % align:
        return False
    for axis, stride in enumerate(strides):
        if axis != unit and shape[axis] > 1 and (stride * size % align or not 0 < stride * size < MAX_STRIDE):
            return False
    return True


def strides_of(array: np.ndarray) -> list[int]:
    return [stride // array.itemsize for stride in array.strides]


def array_fits(array: np.ndarray, unit: int | None, align: int) -> bool:
    return fits(address_of(array), array.shape, strides_of(array), array.itemsize, unit, align)


def span(offset: int, shape: Sequence[int], strides: Sequence[int]) -> range:
    """From the lowest to the highest offset of a view's elements."""
    if 0 in shape:
        return range(0)
    lowest, highest = bounds(offset, shape, strides)
    return range(lowest, highest + 1)


def bounds(offset: int, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and the highest offset of the elements of a view that is not empty."""
    lowest = highest = offset
    for extent, stride in zip(shape, strides):
        if stride < 0:
            lowest += (extent - 1) * stride
        else:
            highest += (extent - 1) * stride
    return lowest, highest


def view_flaw(base: range, offset: int, shape: Sequence[int], strides: Sequence[int]) -> str | None:
    """Why these operands of `tile.view` are invalid for a base whose `span` is `base`, or None if valid."""
    if not all(0 <= extent <= MAX_EXTENT for extent in shape):
        return f"has the sizes {list(shape)}; each must be from 0 to {MAX_EXTENT}"
    reach = span(offset, shape, strides)
    if reach and not (reach[0] in base and reach[-1] in base):
        held = f"elements {base[0]} to {base[-1]}" if base else "no elements"
        return f"reaches elements {reach[0]} to {reach[-1]} of a base that has {held}; keep it inside"
    return None


class _ArrayInterface:
    """Shows NumPy some memory in a new shape, and keeps its owner alive."""

    def __init__(self, owner: np.ndarray, interface: dict[str, object]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def strided(base: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """`tile.view`, unchecked. NumPy's `as_strided` has no offset, and fails on some types of ml_dtypes."""
    size = base.itemsize
    interface = {
        "data": (address_of(base) + (0 if 0 in shape else offset * size), not base.flags.writeable),
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides),
        "typestr": np.dtype(f"u{size}").str,
        "version": 3,
    }
    return np.asarray(_ArrayInterface(base, interface)).view(base.dtype)


def allocate(shape: Sequence[int], dtype: np.dtype, zeroed: bool = False) -> np.ndarray:
    """`host.alloc`. Uninitialised memory gets a recognisable pattern, so that unwritten elements show."""
    size = prod(shape) * dtype.itemsize
    memory = np.zeros(size + ALLOCATION_ALIGNMENT, np.uint8)
    if not zeroed:
        memory.fill(1 if dtype.kind == "b" else JUNK_FLOAT_BYTE if is_float(dtype) else JUNK_INTEGER_BYTE)
    start = -address_of(memory) % ALLOCATION_ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def window(
    view: np.ndarray, at: Sequence[int], axes: Sequence[int], shape: Sequence[int]
) -> tuple[np.ndarray, tuple[slice, ...]] | None:
    """The part of a window that lies inside the view, in the tile's axes, and where that is in the tile."""
    index: list[Any] = list(map(int, at))
    extents, inside = view.shape, []
    for axis, extent in zip(axes, shape):
        start = index[axis]
        first, stop = max(start, 0), min(start + extent, extents[axis])
        if first >= stop:
            return None
        index[axis] = slice(first, stop)
        inside.append(slice(first - start, stop - start))
    if len(axes) < len(index) and not all(type(x) is slice or 0 <= x < n for x, n in zip(index, extents)):
        return None
    part = view[(*index, ...)]
    if len(axes) > 1 and (kept := sorted(axes)) != list(axes):
        part = part.transpose([kept.index(axis) for axis in axes])
    return part, tuple(inside)


def byte_offsets(view: np.ndarray, index: Sequence[np.ndarray] | None = None) -> np.ndarray:
    """How far the elements at `index`, or all of them, lie from the view's first, as a flat array."""
    index = np.indices(view.shape, sparse=True) if index is None else index
    return np.ravel(sum(x * stride for x, stride in zip(index, view.strides)))
