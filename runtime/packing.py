"""A schedule's actions as calls of the driver whose arguments are ready, byte for byte."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple, Protocol

from ..dialects.ptx.ops import TENSOR_MAP_BYTES
from . import driver, faults
from .device import Device
from .memo import Recent
from .scalars import bits_of
from .schedule import Action, Buffer, Clear, Copy, Map, Passed, Run, View

# Parameters are packed in 64-bit words. The driver reads only the low bytes of a narrower one.
WORD_BYTES = 8
MAP_ALIGNMENT = 64
_MapStorage = ctypes.c_char * (TENSOR_MAP_BYTES + MAP_ALIGNMENT)

# CUtensorMapDataType. TMA only moves bits and fills with zeros, so unsigned types serve for all.
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a row of the box.
_NO_INTERLEAVE, _L2_PROMOTION_128, _FILL_WITH_ZEROS = 0, 2, 0

# CUlaunchConfig: the grid, the block, shared bytes, the stream, and a list of attributes.
_CONFIG = struct.Struct("3I 3I I P P I 4x")
_ATTRIBUTE = struct.Struct("i 4x 3I 52x")  # CUlaunchAttribute: what it is, and its value.

Addresses = Mapping[Buffer, int]


class Request(NamedTuple):
    """`function(*arguments)` gives the driver's status. Nothing in it changes, so threads may share it."""

    function: Callable[..., int]
    arguments: tuple[Any, ...]
    description: str
    memory: object = None
    """What the arguments point into."""


class Packer(Protocol):
    def __call__(self, addresses: Addresses, values: Sequence[Any], stream: int) -> Request:
        """`values` are the call's arguments, of which only scalars are read."""
        ...


def packer(device: Device, action: Action) -> Packer:
    """What packs the action, again for each set of addresses."""
    if isinstance(action, Run):
        return _LaunchPacker(device, action)

    def pack(addresses: Addresses, values: Sequence[Any], stream: int) -> Request:
        cuda, target = driver.library(), c_uint64(addresses[action.buffer])
        rest = (c_size_t(action.buffer.bytes), c_void_p(stream))
        match action:
            case Clear():
                return Request(cuda.cuMemsetD8Async, (target, 0, *rest), "zeroing a new array")
            case Copy(source):
                arguments = (target, c_uint64(addresses[source]), *rest)
                return Request(cuda.cuMemcpyDtoDAsync_v2, arguments, "copying a constant")

    return pack


@cache
def _attributes(overlaps: bool, cluster: int, fallback: int | None) -> tuple[ctypes.Array[Any], int]:
    """A launch's attributes and their number, which the cache keeps alive."""
    rows = [(driver.PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] if overlaps else []
    if fallback:
        rows += [
            (driver.CLUSTER_DIMENSION, fallback, 1, 1),
            (driver.PREFERRED_CLUSTER_DIMENSION, cluster, 1, 1),
        ]
    return ctypes.create_string_buffer(b"".join(_ATTRIBUTE.pack(*row) for row in rows)), len(rows)


class _LaunchPacker:
    """The parameters are a word for each argument and for the error word's address, or else a tensor map.

    Whatever the schedule settles goes into a template once. Packing copies that, and fills in the rest.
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
                arguments.append(faults.word_of(kernel))
        slots = list(enumerate(arguments))
        self.views = [(i, x.buffer, x.byte_offset) for i, x in slots if isinstance(x, View)]
        self.passed = [(i, x.position) for i, x in slots if isinstance(x, Passed)]
        self.maps = [(i, x.view.buffer, _TensorMaps(x)) for i, x in slots if isinstance(x, Map)]
        words = [0 if isinstance(x, View | Passed | Map) else bits_of(x) for x in arguments]
        self.template, self.pointers = (c_uint64 * len(words))(*words), struct.Struct(f"{len(words)}P")
        self.launch = driver.library().cuLaunchKernelEx

    def __call__(self, addresses: Addresses, values: Sequence[Any], stream: int) -> Request:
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
        return Request(self.launch, arguments, self.description, memory)


class _TensorMaps(Recent[tuple[int, Any]]):
    """By the address of its buffer: where a view's tensor map is, and what keeps it there."""

    def __init__(self, map: Map) -> None:
        view, box = _as_tma_sees(map)
        self.offset, self.encoding = view.byte_offset, _encoding(view, box)

    def __missing__(self, address: int) -> tuple[int, Any]:
        storage, (element, rank, *rest) = _MapStorage(), self.encoding
        start = -(-ctypes.addressof(storage) // MAP_ALIGNMENT) * MAP_ALIGNMENT
        first = c_void_p(address + self.offset)
        driver.call("cuTensorMapEncodeTiled", c_void_p(start), element, rank, first, *rest)
        return self.keep(address, (start, storage))


def _as_tma_sees(map: Map) -> tuple[View, Sequence[int]]:
    """A map's view and box. A cut one starts a whole axis early, and its extra axis moves it forward."""
    (buffer, offset, shape, strides), box, cut = map
    # An axis of extent 1 may have any stride, but the driver judges that too.
    strides = (*(shape[-1] if n == 1 else stride for n, stride in zip(shape, strides[:-1])), 1)
    if cut is None:
        return View(buffer, offset, shape, strides), box
    offset -= shape[cut] * strides[cut]
    return View(buffer, offset, (shape[cut] + 1, *shape), (strides[cut], *strides)), (1, *box)


def _encoding(view: View, box: Sequence[int]) -> tuple[Any, ...]:
    """The arguments of cuTensorMapEncodeTiled, less the result and the address. Minor axes come first."""
    size, rank = view.buffer.itemsize, len(box)
    strides = [size * stride for stride in view.strides[:-1]]
    return (
        _MAP_TYPES[size],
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
