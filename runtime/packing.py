"""A schedule's actions as calls of the driver whose arguments are ready, byte for byte."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..dialects.ptx.ops import TENSOR_MAP_BYTES
from . import driver, faults
from .device import Device
from .scalars import to_bytes
from .schedule import Action, Buffer, Clear, Copy, Map, Passed, Run, View

MAP_ALIGNMENT = 64
SLOT_BYTES = 8  # Room for any parameter but a tensor map.

# CUtensorMapDataType. TMA only moves bits and fills with zeros, so unsigned types serve for all.
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a row of the box.
_NO_INTERLEAVE, _L2_PROMOTION_128, _FILL_WITH_ZEROS = 0, 2, 0

# CUlaunchConfig: the grid, the block, shared bytes, the stream, and a list of attributes.
_CONFIG = struct.Struct("3I 3I I P P I 4x")
# CUlaunchAttribute: the kernel may start while the one before it ends.
_OVERLAP = ctypes.create_string_buffer(struct.pack("i 4x i 60x", driver.PROGRAMMATIC_SERIALIZATION, 1))


class Request(NamedTuple):
    """`function(*arguments)` gives the driver's status. Nothing in it changes, so threads may share it."""

    function: Callable[..., int]
    arguments: tuple[Any, ...]
    description: str
    memory: object = None
    """What the arguments point into."""


class Packer:
    """Packs one action, again for each set of addresses. What does not depend on them is done here, once."""

    def __init__(self, device: Device, action: Action) -> None:
        self.action = action
        if isinstance(action, Run):
            kernel = action.kernel
            self.function = device.function(kernel)
            # Only a kernel that waits for its predecessor may be started early.
            self.attributes = (ctypes.addressof(_OVERLAP), int("griddepcontrol.wait" in kernel.ptx))
            self.encodings = {i: _encoding(x) for i, x in enumerate(action.arguments) if isinstance(x, Map)}
            self.word = None
            if kernel.messages:
                with device.setting_up():
                    self.word = faults.word_of(kernel)

    def pack(self, addresses: Mapping[Buffer, int], values: Sequence[Any], stream: int) -> Request:
        """`values` are the call's arguments, of which only scalars are read."""
        cuda = driver.library()
        match self.action:
            case Clear(buffer):
                arguments = (c_uint64(addresses[buffer]), 0, c_size_t(buffer.bytes), c_void_p(stream))
                return Request(cuda.cuMemsetD8Async, arguments, "zeroing a new array")
            case Copy(source, buffer):
                ends = (c_uint64(addresses[buffer]), c_uint64(addresses[source]))
                arguments = (*ends, c_size_t(buffer.bytes), c_void_p(stream))
                return Request(cuda.cuMemcpyDtoDAsync_v2, arguments, "copying a constant")
            case Run(kernel, blocks) as run:
                shape = (blocks, 1, 1, kernel.threads, 1, 1)
                config = _CONFIG.pack(*shape, kernel.shared_bytes, stream, *self.attributes)
                pointers, memory = self.parameters(run, addresses, values)
                arguments = (config, self.function, pointers, None)
                return Request(cuda.cuLaunchKernelEx, arguments, f"launching {kernel.name}", memory)

    def parameters(
        self, run: Run, addresses: Mapping[Buffer, int], values: Sequence[Any]
    ) -> tuple[bytes, object]:
        """A C array of pointers to the kernel's parameters, and the memory that holds those."""
        maps = len(self.encodings)
        data = bytearray(MAP_ALIGNMENT + maps * TENSOR_MAP_BYTES + (len(run.arguments) + 1) * SLOT_BYTES)
        memory = ctypes.c_char.from_buffer(data)
        base = ctypes.addressof(memory)
        next_map = -base % MAP_ALIGNMENT
        next_slot = next_map + maps * TENSOR_MAP_BYTES
        pointers: list[int] = []
        words = () if self.word is None else (self.word,)
        for index, argument in enumerate((*run.arguments, *words)):
            if isinstance(argument, Map):
                type, rank, *rest = self.encodings[index]
                address = c_void_p(_address(argument.view, addresses))
                driver.call("cuTensorMapEncodeTiled", c_void_p(base + next_map), type, rank, address, *rest)
                pointers.append(base + next_map)
                next_map += TENSOR_MAP_BYTES
                continue
            if isinstance(argument, View):
                argument = _address(argument, addresses)
            elif isinstance(argument, Passed):
                argument = values[argument.position]
            # The driver reads as many bytes as the parameter has, and the low ones come first.
            bits = to_bytes(argument, SLOT_BYTES)
            data[next_slot : next_slot + len(bits)] = bits
            pointers.append(base + next_slot)
            next_slot += SLOT_BYTES
        return struct.pack(f"{len(pointers)}P", *pointers), memory


def _address(view: View, addresses: Mapping[Buffer, int]) -> int:
    return addresses[view.buffer] + view.offset * view.buffer.itemsize


def _encoding(map: Map) -> tuple[Any, ...]:
    """The arguments of cuTensorMapEncodeTiled, less the result and the address. Minor axes come first."""
    view, size, rank = map.view, map.view.buffer.itemsize, len(map.box)
    # An axis of extent 1 may have any stride, but the driver judges that too.
    strides = [
        size * (view.shape[-1] if n == 1 else stride) for n, stride in zip(view.shape, view.strides[:-1])
    ]
    return (
        _MAP_TYPES[size],
        rank,
        (c_uint64 * rank)(*reversed(view.shape)),
        (c_uint64 * rank)(*reversed(strides)),
        (ctypes.c_uint32 * rank)(*reversed(map.box)),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[map.box[-1] * size],
        _L2_PROMOTION_128,
        _FILL_WITH_ZEROS,
    )
