"""Turns a schedule's actions into driver calls whose arguments are already packed as bytes."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple, Protocol

from ..dialects.ptx.ops import TENSOR_MAP_BYTES
from ..interpreter.views import span
from . import driver, faults
from .device import Device
from .memo import Recent
from .scalars import bits_of
from .schedule import Action, BufferView, Clear, Copy, DeviceBuffer, Map, Passed, Run

# Parameters are packed in 64-bit words. The driver reads only the low bytes of a narrower one.
WORD_BYTES = 8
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

# CUlaunchConfig: the grid, the block, shared bytes, the stream, and a list of attributes.
_CONFIG = struct.Struct("3I 3I I P P I 4x")
_ATTRIBUTE = struct.Struct("i 4x 3I 52x")  # CUlaunchAttribute: its ID and its value.

Addresses = Mapping[DeviceBuffer, int]


class DriverCall(NamedTuple):
    """`function(*arguments)` returns the driver's status.

    The object is immutable, so threads may share it.
    """

    function: Callable[..., int]
    arguments: tuple[Any, ...]
    description: str
    memory: object = None
    """Keeps alive the memory that the arguments point into."""


class Packer(Protocol):
    def __call__(self, addresses: Addresses, values: Sequence[Any], stream: int) -> DriverCall:
        """`values` are the call's arguments, of which only scalars are read."""
        ...


def packer(device: Device, action: Action) -> Packer:
    """Return a function that packs the action for a given set of addresses."""
    if isinstance(action, Run):
        return _LaunchPacker(device, action)

    def pack(addresses: Addresses, values: Sequence[Any], stream: int) -> DriverCall:
        cuda, target = driver.library(), c_uint64(addresses[action.buffer])
        rest = (c_size_t(action.buffer.bytes), c_void_p(stream))
        match action:
            case Clear():
                return DriverCall(cuda.cuMemsetD8Async, (target, 0, *rest), "zeroing a new array")
            case Copy(source):
                arguments = (target, c_uint64(addresses[source]), *rest)
                return DriverCall(cuda.cuMemcpyDtoDAsync_v2, arguments, "copying a constant")

    return pack


@cache
def _attributes(overlaps: bool, cluster: int, fallback: int | None) -> tuple[ctypes.Array[Any], int]:
    """Return a launch's packed attributes and their count. The cache keeps the buffer alive."""
    rows = [(driver.PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] if overlaps else []
    if fallback:
        rows += [
            (driver.CLUSTER_DIMENSION, fallback, 1, 1),
            (driver.PREFERRED_CLUSTER_DIMENSION, cluster, 1, 1),
        ]
    return ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(*row) for row in rows)), len(rows)


class _LaunchPacker:
    """Packs a kernel launch.

    Each parameter is a tensor map or one word, and the error word's address is last.

    The values that the schedule fixes are written into a template once. Each call copies the template and
    fills in the rest.
    """

    def __init__(self, device: Device, run: Run) -> None:
        kernel = run.kernel
        self.function, self.description = device.function(kernel), f"launching {kernel.name}"
        self.shape = (run.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
        # Only a kernel that waits for its predecessor may be started early.
        attributes, count = _attributes("griddepcontrol.wait" in kernel.ptx, kernel.cluster, kernel.fallback)
        self.attributes = ctypes.addressof(attributes), count
        arguments = list(run.arguments)
        if kernel.messages:
            with device.setting_up():
                arguments.append(faults.word_of(kernel, device.finish))
        slots = list(enumerate(arguments))
        self.views = [(i, x.buffer, x.byte_offset) for i, x in slots if isinstance(x, BufferView)]
        self.passed = [(i, x.position) for i, x in slots if isinstance(x, Passed)]
        self.maps = [(i, x.view.buffer, _TensorMaps(device, x)) for i, x in slots if isinstance(x, Map)]
        words = [0 if isinstance(x, BufferView | Passed | Map) else bits_of(x) for x in arguments]
        self.template, self.pointers = (c_uint64 * len(words))(*words), struct.Struct(f"{len(words)}P")
        self.launch = driver.library().cuLaunchKernelEx

    def __call__(self, addresses: Addresses, values: Sequence[Any], stream: int) -> DriverCall:
        words = type(self.template).from_buffer_copy(self.template)
        for slot, buffer, offset in self.views:
            words[slot] = addresses[buffer] + offset
        for slot, position in self.passed:
            words[slot] = bits_of(values[position])
        start, memory = ctypes.addressof(words), [words]
        pointers = [*range(start, start + len(words) * WORD_BYTES, WORD_BYTES)]
        for slot, buffer, maps in self.maps:
            pointers[slot], storage = maps[addresses[buffer]]
            memory.append(storage)
        config = _CONFIG.pack(*self.shape, stream, *self.attributes)
        arguments = (config, self.function, self.pointers.pack(*pointers), None)
        return DriverCall(self.launch, arguments, self.description, memory)


class _TensorMaps(Recent[tuple[int, Any]]):
    """Maps a buffer's address to the address of the view's tensor map, and the storage that holds the map."""

    def __init__(self, device: Device, map: Map) -> None:
        view, box = _as_tma_sees(map)
        self.offset, self.encoding = view.byte_offset, _encoding(view, box)
        spanned = len(span(0, map.view.shape, map.view.strides)) * view.buffer.itemsize
        self.needs_workaround = spanned < _LARGE_VIEW_BYTES and device.driver_version <= _LAST_FAULTY_DRIVER

    def __missing__(self, address: int) -> tuple[int, Any]:
        storage, (element, rank, *rest) = _MapStorage(), self.encoding
        start = -(-ctypes.addressof(storage) // MAP_ALIGNMENT) * MAP_ALIGNMENT
        first = c_void_p(address + self.offset)
        driver.call("cuTensorMapEncodeTiled", c_void_p(start), element, rank, first, *rest)
        if self.needs_workaround:
            ctypes.c_uint8.from_address(start + _LARGE_VIEW_BIT // 8).value &= ~(1 << _LARGE_VIEW_BIT % 8)
        return self.keep(address, (start, storage))


def _as_tma_sees(map: Map) -> tuple[BufferView, Sequence[int]]:
    """Return the view and the box to encode in a tensor map.

    A map with a `cut` axis starts one whole extent of that axis early, and gets an extra leading axis whose
    coordinate moves it forward again.
    """
    (buffer, offset, shape, strides), box, cut = map
    # The stride of an axis of extent 1 is never used, but the driver validates it anyway.
    strides = (*(shape[-1] if n == 1 else stride for n, stride in zip(shape, strides[:-1])), 1)
    if cut is None:
        return BufferView(buffer, offset, shape, strides), box
    offset -= shape[cut] * strides[cut]
    return BufferView(buffer, offset, (shape[cut] + 1, *shape), (strides[cut], *strides)), (1, *box)


def _encoding(view: BufferView, box: Sequence[int]) -> tuple[Any, ...]:
    """Return the arguments of cuTensorMapEncodeTiled except the result and the address, minor axis first."""
    size, rank = view.buffer.itemsize, len(box)
    strides = [size * stride for stride in view.strides[:-1]]
    return (
        _MAP_TYPES.get(view.buffer.format, _UNSIGNED_MAP_TYPES[size]),
        rank,
        (c_uint64 * rank)(*reversed(view.shape)),
        (c_uint64 * rank)(*reversed(strides)),
        (ctypes.c_uint32 * rank)(*reversed(box)),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[box[-1] * size],
        _L2_PROMOTION_128,
        _FILL_WITH_ZEROS,
    )
