"""Encodes tensor maps, the descriptors that TMA copies need, and caches them by layout and address."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint64, c_void_p
from functools import lru_cache
from typing import Any

from ..dialects.ptx.ops import TENSOR_MAP_BYTES
from ..hardware.dtypes import DTYPES
from ..interpreter.views import span
from . import driver
from .memo import CAPACITY, Recent
from .schedule import Map

MAP_ALIGNMENT = 128
_MapStorage = ctypes.c_char * (TENSOR_MAP_BYTES + MAP_ALIGNMENT)

# CUtensorMapDataType. Only TMA reductions depend on more than the element size, so other dtypes map to
# unsigned types.
_MAP_TYPES = {"i32": 3, "i64": 5, "f16": 6, "f32": 7, "bf16": 9}
_UNSIGNED_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a row of the box.
_NO_INTERLEAVE, _L2_PROMOTION_128, _FILL_WITH_ZEROS = 0, 2, 0

# Bit 85 of a tensor map may be set only for views that span at least 128 KiB. Drivers up to CUDA 13.3 also
# set it for smaller views that are not contiguous, which makes Blackwell fault intermittently; Hopper ignores
# the bit. See the known issues of NVIDIA's driver 595.71.05, and
# https://github.com/triton-lang/triton/issues/10442.
_LARGE_VIEW_BIT, _LARGE_VIEW_BYTES, _LAST_FAULTY_DRIVER = 85, 128 << 10, 13030


class MapLayout:
    """All of a tensor map except its address. Equal layouts are usually one object, which is its own key."""

    def __init__(
        self, format: str, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], cut: int | None
    ) -> None:
        """A map with a `cut` axis starts one whole extent of that axis early, and gets an extra leading axis
        whose coordinate moves it forward again.
        """
        size, self.offset = DTYPES[format].bytes, 0
        self.is_small = len(span(0, shape, strides)) * size < _LARGE_VIEW_BYTES
        # The stride of an axis of extent 1 is never used, but the driver validates it anyway.
        pitches = [size * (shape[-1] if n == 1 else stride) for n, stride in zip(shape, strides[:-1])]
        if cut is not None:
            pitch = (*pitches, size)[cut]
            self.offset = -shape[cut] * pitch
            shape, pitches, box = (shape[cut] + 1, *shape), (pitch, *pitches), (1, *box)
        rank = len(box)
        self.element, self.rank = _MAP_TYPES.get(format, _UNSIGNED_MAP_TYPES[size]), rank
        self.rest: tuple[Any, ...] = (
            (c_uint64 * rank)(*shape[::-1]),
            (c_uint64 * rank)(*pitches[::-1]),
            *_box_arguments(tuple(box), size),
        )
        """The arguments of cuTensorMapEncodeTiled after the address, minor axis first."""


@lru_cache(CAPACITY)
def _box_arguments(box: tuple[int, ...], size: int) -> tuple[Any, ...]:
    numbers = ctypes.c_uint32 * len(box)
    settings = _NO_INTERLEAVE, _SWIZZLES[box[-1] * size], _L2_PROMOTION_128, _FILL_WITH_ZEROS
    return numbers(*box[::-1]), numbers(*[1] * len(box)), *settings


_layout = lru_cache(CAPACITY)(MapLayout)


def layout_of(map: Map) -> MapLayout:
    view = map.view
    return _layout(view.buffer.format, view.shape, view.strides, tuple(map.box), map.cut)


class TensorMaps(Recent[bytes]):
    """Maps a layout and the address of a view to the bytes of its tensor map, on one GPU."""

    capacity = 16 * CAPACITY  # A large model has a few thousand. An entry takes about 400 bytes.

    def __init__(self, driver_version: int) -> None:
        self._needs_workaround = driver_version <= _LAST_FAULTY_DRIVER

    def __missing__(self, key: tuple[MapLayout, int]) -> bytes:
        (layout, address), storage = key, _MapStorage()
        skip = -(start := ctypes.addressof(storage)) % MAP_ALIGNMENT
        result, first = c_void_p(start + skip), c_void_p(address + layout.offset)
        driver.call("cuTensorMapEncodeTiled", result, layout.element, layout.rank, first, *layout.rest)
        if layout.is_small and self._needs_workaround:
            byte = ctypes.c_uint8.from_buffer(storage, skip + _LARGE_VIEW_BIT // 8)
            byte.value &= ~(1 << _LARGE_VIEW_BIT % 8)
        return self.keep(key, storage.raw[skip : skip + TENSOR_MAP_BYTES])
