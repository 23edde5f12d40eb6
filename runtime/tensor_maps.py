"""Encodes tensor maps, the descriptors that TMA copies need, and caches them by layout and address."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_void_p
from functools import lru_cache
from struct import Struct
from typing import Any

from ..dialects.ptx.ops import TENSOR_MAP_BYTES
from ..hardware.dtypes import DTYPES
from ..hardware.im2col import Im2col
from ..interpreter.views import bounds
from . import driver
from .memo import CAPACITY, Recent
from .schedule import Map

MAP_ALIGNMENT = 128

# CUtensorMapDataType. Only TMA reductions and the rounding to tf32 depend on more than the element size,
# so other dtypes map to unsigned types.
_MAP_TYPES = {"i32": 3, "i64": 5, "f16": 6, "f32": 7, "bf16": 9, "tf32": 11}
_UNSIGNED_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a row of the box.
_NO_INTERLEAVE, _L2_PROMOTION_128, _FILL_WITH_ZEROS = 0, 2, 0

# Bit 85 of a tensor map may be set only for views that span at least 128 KiB. Drivers up to CUDA 13.3 also
# set it for smaller views that are not contiguous, which makes Blackwell fault intermittently; Hopper ignores
# the bit. See the known issues of NVIDIA's driver 595.71.05, and
# https://github.com/triton-lang/triton/issues/10442.
_LARGE_VIEW_BIT, _LARGE_VIEW_BYTES, _LAST_FAULTY_DRIVER = 85, 128 << 10, 13030


class _MapKind:
    """The driver's function that encodes a map, and its arguments but for the address and the extents."""

    def __init__(self, format: str, box: tuple[int, ...], tf32: bool, im2col: tuple[int, ...]) -> None:
        size, self.rank = DTYPES[format].bytes, len(box)
        self.element = _MAP_TYPES.get("tf32" if tf32 else format, _UNSIGNED_MAP_TYPES[size])
        self.pack, self.function = Struct(f"{self.rank}Q").pack, "cuTensorMapEncodeTiled"
        shape = _words(box), _words([1] * self.rank)
        if im2col:
            (lower, upper, steps), self.function = Im2col.of(im2col), "cuTensorMapEncodeIm2col"
            shape = _words(lower), _words(upper), box[-1], box[-2], _words([1, *steps, 1])
        self.rest = *shape, _NO_INTERLEAVE, _SWIZZLES[box[-1] * size], _L2_PROMOTION_128, _FILL_WITH_ZEROS


def _words(numbers: Sequence[int]) -> bytes:
    """The minor axis comes first."""
    return Struct(f"{len(numbers)}i").pack(*numbers[::-1])


_kind = lru_cache(CAPACITY)(_MapKind)

MapLayout = tuple[Any, ...]
"""All of a tensor map except its address: its kind, whether it is small, its extents and then its strides.

The minor axis comes first.
"""


def layout_of(map: Map) -> tuple[MapLayout, int]:
    """Return a map's layout, and its offset in bytes from the view.

    A map with a `cut` axis starts one whole extent of that axis early, and gets an extra leading axis whose
    coordinate moves it forward again.
    """
    (buffer, _, shape, strides), box, cut, tf32, im2col = map
    size, offset, (lowest, highest) = buffer.itemsize, 0, bounds(0, shape, strides)
    # The stride of an axis of extent 1 is never used, but the driver validates it anyway.
    pitches = [size * (shape[-1] if n == 1 else stride) for n, stride in zip(shape, strides[:-1])]
    if cut is not None:
        pitch = (*pitches, size)[cut]
        offset = -shape[cut] * pitch
        shape, pitches, box = (shape[cut] + 1, *shape), (pitch, *pitches), (1, *box)
    is_small = (highest - lowest + 1) * size < _LARGE_VIEW_BYTES
    return (_kind(buffer.format, tuple(box), tf32, im2col), is_small, *shape[::-1], *pitches[::-1]), offset


class _Storage(threading.local):
    """Aligned memory in which the driver encodes a map for this thread."""

    def __init__(self) -> None:
        self._whole = (ctypes.c_char * (TENSOR_MAP_BYTES + MAP_ALIGNMENT))()
        skip = -ctypes.addressof(self._whole) % MAP_ALIGNMENT
        self.map = (ctypes.c_ubyte * TENSOR_MAP_BYTES).from_buffer(self._whole, skip)


class TensorMaps(Recent[bytes]):
    """Maps a layout and an address to the bytes of its tensor map, on one GPU."""

    capacity = 16 * CAPACITY  # A large model has a few thousand. An entry takes about 400 bytes.

    def __init__(self, driver_version: int) -> None:
        self._needs_workaround, self._storage = driver_version <= _LAST_FAULTY_DRIVER, _Storage()

    def __missing__(self, key: tuple[MapLayout, int]) -> bytes:
        (layout, address), result = key, self._storage.map
        kind, is_small = layout[:2]
        shape, strides = kind.pack(*layout[2 : 2 + kind.rank]), kind.pack(*layout[2 + kind.rank :], 0)
        encode = getattr(driver.library(), kind.function)
        if status := encode(result, kind.element, kind.rank, c_void_p(address), shape, strides, *kind.rest):
            raise driver.failure(kind.function, status)
        if is_small and self._needs_workaround:
            result[_LARGE_VIEW_BIT // 8] &= ~(1 << _LARGE_VIEW_BIT % 8)
        return self.keep(key, bytes(result))
