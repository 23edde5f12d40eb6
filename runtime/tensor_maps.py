"""Encodes tensor maps, the descriptors that TMA copies need, and caches them by layout and address."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import lru_cache
from struct import Struct
from typing import Any, NamedTuple

from ..dialects.ptx.ops import TENSOR_MAP_BYTES
from ..hardware.dtypes import DTYPES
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


class MapKind(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled that do not depend on an array's address or its extents."""

    element: int
    rank: int
    pack: Callable[..., bytes]
    """Packs one number for each axis."""
    rest: tuple[Any, ...]


@lru_cache(CAPACITY)
def _kind(format: str, box: tuple[int, ...], tf32: bool) -> MapKind:
    size, rank = DTYPES[format].bytes, len(box)
    numbers = ctypes.c_uint32 * rank
    settings = _NO_INTERLEAVE, _SWIZZLES[box[-1] * size], _L2_PROMOTION_128, _FILL_WITH_ZEROS
    element = _MAP_TYPES.get("tf32" if tf32 else format, _UNSIGNED_MAP_TYPES[size])
    return MapKind(
        element, rank, Struct(f"{rank}Q").pack, (numbers(*box[::-1]), numbers(*[1] * rank), *settings)
    )


def map_fields(map: Map) -> tuple[MapKind, int, bool, Sequence[int]]:
    """Return a map's kind, its offset in bytes from the view, whether it is small, and `encode`'s numbers.

    A map with a `cut` axis starts one whole extent of that axis early, and gets an extra leading axis whose
    coordinate moves it forward again.
    """
    (buffer, _, shape, strides), box, cut, tf32 = map
    size, offset, (lowest, highest) = buffer.itemsize, 0, bounds(0, shape, strides)
    # The stride of an axis of extent 1 is never used, but the driver validates it anyway.
    pitches = [size * (shape[-1] if n == 1 else stride) for n, stride in zip(shape, strides[:-1])]
    if cut is not None:
        pitch = (*pitches, size)[cut]
        offset = -shape[cut] * pitch
        shape, pitches, box = (shape[cut] + 1, *shape), (pitch, *pitches), (1, *box)
    is_small = (highest - lowest + 1) * size < _LARGE_VIEW_BYTES
    return _kind(buffer.format, tuple(box), tf32), offset, is_small, (*shape[::-1], *pitches[::-1], 0)


class MapLayout:
    """All of a tensor map except its address. Equal layouts are usually one object, which is its own key."""

    def __init__(self, map: Map) -> None:
        self.kind, self.offset, self.is_small, self.numbers = map_fields(map)


_LAYOUTS = Recent[MapLayout]()


def layout_of(map: Map) -> MapLayout:
    view = map.view
    key = view.buffer.format, view.shape, view.strides, tuple(map.box), map.cut, map.tf32
    return _LAYOUTS.get(key) or _LAYOUTS.keep(key, MapLayout(map))


class _Storage(threading.local):
    """Aligned memory in which the driver encodes a map for this thread."""

    def __init__(self) -> None:
        self._whole = (ctypes.c_char * (TENSOR_MAP_BYTES + MAP_ALIGNMENT))()
        skip = -ctypes.addressof(self._whole) % MAP_ALIGNMENT
        self.map = (ctypes.c_ubyte * TENSOR_MAP_BYTES).from_buffer(self._whole, skip)


class TensorMaps(Recent[bytes]):
    """Maps a layout and the address of a view to the bytes of its tensor map, on one GPU."""

    capacity = 16 * CAPACITY  # A large model has a few thousand. An entry takes about 400 bytes.

    def __init__(self, driver_version: int) -> None:
        self._needs_workaround, self._storage = driver_version <= _LAST_FAULTY_DRIVER, _Storage()

    def __missing__(self, key: tuple[MapLayout, int]) -> bytes:
        layout, address = key
        return self.keep(
            key, self.encode(layout.kind, address + layout.offset, layout.is_small, *layout.numbers)
        )

    def encode(self, kind: MapKind, address: int, is_small: bool, *numbers: int) -> bytes:
        """`numbers` are the extents and then the strides, minor axis first."""
        (element, rank, pack, rest), result = kind, self._storage.map
        shape, strides = pack(*numbers[:rank]), pack(*numbers[rank:])
        encode = driver.library().cuTensorMapEncodeTiled
        if status := encode(result, element, rank, c_void_p(address), shape, strides, *rest):
            raise driver.failure("cuTensorMapEncodeTiled", status)
        if is_small and self._needs_workaround:
            result[_LARGE_VIEW_BIT // 8] &= ~(1 << _LARGE_VIEW_BIT % 8)
        return bytes(result)
