"""Packs a schedule's actions into the bytes that the driver takes, and hands them to it.

A call is described by its *words*: the address of each array, and the bits of each scalar. All the
launches' parameters lie side by side in one *frame* of host memory, so a call with new addresses
rewrites them in one step. The driver copies a launch's parameters before it returns.
"""

import ctypes
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_char, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, cached_property, lru_cache
from operator import add
from typing import Any, NamedTuple

from ..dialects.ptx.ops import TENSOR_MAP_BYTES
from ..errors import DeviceError
from . import driver, faults, graphs
from .device import Device
from .memo import CAPACITY, Recent, picker
from .plan import KernelCode
from .scalars import word_of
from .schedule import Action, BufferView, Clear, DeviceBuffer, Map, Passed, Run
from .tensor_maps import MAP_ALIGNMENT, MapLayout, layout_of
from .workspace import FIXED, Place

# Parameters are packed in 64-bit words. The driver reads only the low bytes of a narrower one.
WORD_BYTES = 8

# So many actions are replayed as a CUDA graph, once they have been run so many times on one stream.
MIN_GRAPH_ACTIONS, RUNS_BEFORE_GRAPH = 5, 3
_PATCH_COST = 3  # Writing one value alone takes about so many times as long as it does in a whole frame.
MAX_STREAMS = 16  # Those for which a frame keeps a graph.

# CUlaunchConfig: the grid, the block, shared bytes, the stream, and a list of attributes.
_CONFIG = struct.Struct("3I 3I I P P I 4x")
_STREAM_OFFSET = 32
_ATTRIBUTE = struct.Struct("i 4x 3I 52x")  # CUlaunchAttribute: its ID and its value.

_PARAMETER = re.compile(r"\.param [^,)]* param(\d+)")

_DriverCall = tuple[Callable[..., int], tuple[Any, ...], str]
"""A function that returns the driver's status, its arguments, and what it does."""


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


class LoadedKernel(NamedTuple):
    """What every launch of a kernel on one GPU passes."""

    function: c_void_p
    attributes: tuple[int, int]
    """Their address and their count."""
    parameters: Sequence[int]
    """The position of each parameter's first argument, after which it is named."""
    error_word: Sequence[int]
    """Its address, which is the last parameter, if the kernel has one."""
    overlaps: bool
    """Only a kernel that waits for its predecessor may be started early."""

    @classmethod
    def of(cls, device: Device, kernel: KernelCode) -> "LoadedKernel":
        function, error_word, overlaps = device.function(kernel), [], "griddepcontrol.wait" in kernel.ptx
        attributes, count = _attributes(overlaps, kernel.cluster, kernel.fallback)
        if kernel.messages:
            with device.setting_up():
                error_word.append(faults.word_of(kernel, device.finish))
        parameters = [int(number) for number in _PARAMETER.findall(kernel.ptx)]
        return cls(function, (ctypes.addressof(attributes), count), parameters, error_word, overlaps)


@lru_cache(CAPACITY)
def _format(maps: int, words: int) -> struct.Struct:
    return struct.Struct(f"{TENSOR_MAP_BYTES}s" * maps + f"{words}q")


def arguments_of(action: Action, kernel: LoadedKernel | None) -> Sequence[Any]:
    """What a frame holds for an action."""
    if isinstance(action, Run):
        assert kernel is not None
        return *action.arguments, *kernel.error_word
    return [buffer.whole() for buffer in action]


class Packer:
    """Runs a list of actions, for any addresses and passed scalars. Threads may share it.

    A frame holds all the actions' tensor maps in order, and then their other arguments, as one word each.
    """

    def __init__(
        self,
        device: Device,
        actions: Sequence[Action],
        places: Mapping[DeviceBuffer, Place],
        load: Callable[[KernelCode], LoadedKernel],
    ) -> None:
        self._layouts: list[MapLayout] = []
        self._actions: list[tuple[Action, LoadedKernel | None, list[tuple[bool, int]]]] = []
        """With each action, its arguments: whether each is a map, and how many of its kind come before."""
        maps, others = list[Place](), list[Place]()
        for action in actions:
            kernel, slots = load(action.kernel) if isinstance(action, Run) else None, list[tuple[bool, int]]()
            for x in arguments_of(action, kernel):
                shift = 0
                if is_map := isinstance(x, Map):
                    layout, shift = layout_of(x)
                    self._layouts.append(layout)
                    x = x.view
                slots.append((is_map, len(part := maps if is_map else others)))
                if isinstance(x, BufferView):
                    index, start = places[x.buffer]
                    part.append((index, start + x.byte_offset + shift))
                else:
                    part.append((x.position, 0) if isinstance(x, Passed) else (FIXED, word_of(x)))
            self._actions.append((action, kernel, slots))
        self._device, self._places = device, (others, maps)
        self._pick, self._offsets = picker([x[0] for x in maps + others]), [x[1] for x in maps + others]
        self._format, self._map_of = _format(len(maps), len(others)), device.tensor_maps.__getitem__
        self._idle: list[_Frame] = []
        self._runs = Recent[int](MAX_STREAMS)
        """For each stream, how often the actions have been run without a graph."""
        self.may_replay = (
            len(actions) >= MIN_GRAPH_ACTIONS
            and device.driver_version >= graphs.LEAST_DRIVER
            and all(not x.kernel.fallback if isinstance(x, Run) else isinstance(x, Clear) for x in actions)
        )

    @property
    def kernels(self) -> list[LoadedKernel | None]:
        return [kernel for _, kernel, _ in self._actions]

    @property
    def only_launches(self) -> bool:
        """Whether it makes no driver call but launches, which do not need a context to be current."""
        return not self._layouts and not self.may_replay and None not in self.kernels

    @cached_property
    def needs(self) -> set[int]:
        """The indices of the words that are read."""
        return {index for part in self._places for index, _ in part}

    def run(self, words: Sequence[int], stream: int, idle: "list[_Frame] | None" = None) -> None:
        """This is the hot path, where every line adds to the time of a call.

        A caller whose addresses differ from other callers', as a model's layers' do, passes a list for frames
        of its own. Its calls then find their frame and their graph as they left them.
        """
        idle = self._idle if idle is None else idle
        try:
            frame = idle.pop()  # The driver releases the GIL, so each thread needs a frame to itself.
        except IndexError:
            frame = self._frame()
        if words != frame.words and not (self.may_replay and self._patched(frame, words)):
            frame.words, values = None, map(add, self._pick((*words, 0)), self._offsets)
            # `zip` takes one address for each layout, and leaves the other values.
            maps = map(self._map_of, zip(self._layouts, values)) if self._layouts else ()
            self._format.pack_into(frame.memory, 0, *maps, *values)
            frame.words = words
        if not (self.may_replay and self._replayed(frame, words, stream)):
            if stream != frame.stream:
                frame.use(stream)
            for function, arguments, description in frame.calls:
                if status := function(*arguments):
                    self._retry(function, arguments, description, status)
        idle.append(frame)

    @cached_property
    def _readers(self) -> Mapping[int, Sequence[tuple[int, MapLayout | None, int]]]:
        """For each word, what depends on it: a position in a frame, a map's layout or None, and an offset."""
        (others, maps), readers = self._places, defaultdict[int, list[Any]](list)
        for n, ((index, offset), layout) in enumerate(zip(maps, self._layouts)):
            readers[index].append((n * TENSOR_MAP_BYTES, layout, offset))
        for n, (index, offset) in enumerate(others):
            readers[index].append((len(maps) * TENSOR_MAP_BYTES + n * WORD_BYTES, None, offset))
        return dict(readers)

    def _patched(self, frame: "_Frame", words: Sequence[int]) -> bool:
        """Rewrite only what depends on the words that have changed, unless that is much of the frame."""
        if frame.words is None:
            return False
        changed = [(words[n], self._readers.get(n, ())) for n in graphs.differences(words, frame.words)]
        if _PATCH_COST * sum(len(readers) for _, readers in changed) > len(self._offsets):
            return False
        frame.words = None
        for word, readers in changed:
            for position, layout, offset in readers:
                value = self._map_of((layout, word + offset)) if layout else word + offset
                (_format(1, 0) if layout else _format(0, 1)).pack_into(frame.memory, position, value)
        frame.words = words
        return True

    def code(
        self, name: Callable[[Any], str], contents: Sequence[str], sizes: Mapping[int, str]
    ) -> list[str]:
        """Return lines of Python that do what `run` does on `stream`, given all that a frame holds.

        `name` gives an expression for a value. `sizes` replaces the numbers of blocks of some actions, or of
        bytes if they are not kernels. So the lines have frames of their own.
        """
        idle, retry = name([]), name(self._retry)
        return [
            f"try: frame = {idle}.pop()",
            f"except IndexError: frame = {name(self._frame)}()",
            f"{name(self._format.pack_into)}(frame.memory, 0, {', '.join(contents)})",
            *(f"frame.sizes[{number}].value = {size}" for number, size in sizes.items()),
            "if stream != frame.stream: frame.use(stream)",
            "for function, arguments, description in frame.calls:",
            f" if status := function(*arguments): {retry}(function, arguments, description, status)",
            f"{idle}.append(frame)",
        ]

    def _retry(
        self, function: Callable[..., int], arguments: Sequence[Any], action: str, status: int
    ) -> None:
        """Make a failed call again in the device's context, since a new thread has none. Or else raise."""
        with self._device.current():
            if function(*arguments):
                faults.raise_pending()  # After a trap, the kernel's own report says more than the driver's.
                raise driver.failure(action, status)

    def _replayed(self, frame: "_Frame", words: Sequence[int], stream: int) -> bool:
        """Launch the actions as a CUDA graph if that is worthwhile, and return whether it was done."""
        if not graphs.suits(self._device, stream):
            return False
        if (graph := frame.graphs.get(stream)) is None:
            runs = self._runs.keep(stream, self._runs.get(stream, 0) + 1)
            if runs <= RUNS_BEFORE_GRAPH or not graphs.has_room(len(self._actions)):
                return False
        with suppress(DeviceError):
            graph = graph or frame.graphs.keep(stream, self._graph(frame, words))
            if graph.launch(words, stream):
                return True
        # The driver may lack the memory for a graph. If the cause is any other, a plain launch reports it.
        self.may_replay = False
        return False

    def _graph(self, frame: "_Frame", words: Sequence[int]) -> graphs.LaunchGraph:
        nodes: list[graphs.KernelNode | graphs.MemsetNode] = []
        for action, kernel, slots in self._actions:
            pointers = self._pointers(frame, slots)
            if isinstance(action, Run):
                assert kernel is not None
                firsts = (c_void_p * len(kernel.parameters))(*(pointers[n] for n in kernel.parameters))
                shape = action.blocks, 1, 1, action.kernel.threads, 1, 1, action.kernel.shared_bytes
                nodes.append(graphs.KernelNode.of(kernel.function, shape, firsts, kernel.overlaps))
            else:
                nodes.append(graphs.MemsetNode(c_uint64.from_address(pointers[0]), action.buffer.bytes))
        needs = [{self._places[is_map][n][0] for is_map, n in x[2]} - {FIXED} for x in self._actions]
        return graphs.LaunchGraph(self._device, nodes, needs, words)

    def _pointers(self, frame: "_Frame", slots: Sequence[tuple[bool, int]]) -> list[int]:
        maps, words = frame.address, frame.address + len(self._layouts) * TENSOR_MAP_BYTES
        return [maps + n * TENSOR_MAP_BYTES if is_map else words + n * WORD_BYTES for is_map, n in slots]

    def _frame(self) -> "_Frame":
        cuda, frame = driver.library(), _Frame(self._format.size)
        for action, kernel, slots in self._actions:
            pointers = self._pointers(frame, slots)
            if isinstance(action, Run):
                assert kernel is not None
                code, firsts = action.kernel, [pointers[n] for n in kernel.parameters]
                shape = action.blocks, 1, 1, code.threads, 1, 1, code.shared_bytes
                config = bytearray(_CONFIG.pack(*shape, 0, *kernel.attributes))
                size, stream = c_uint.from_buffer(config), c_void_p.from_buffer(config, _STREAM_OFFSET)
                function = c_void_p.from_param(kernel.function.value)  # ctypes need not convert this again.
                arguments = byref(size), function, _format(0, len(firsts)).pack(*firsts), None
                call = cuda.cuLaunchKernelEx, arguments, f"launching {code.name}"
            else:
                *source, target = map(c_uint64.from_address, pointers)  # Each is read when it is passed.
                size, stream = c_size_t(action.buffer.bytes), c_void_p()
                if isinstance(action, Clear):
                    call = cuda.cuMemsetD8Async, (target, 0, size, stream), "zeroing a new array"
                else:
                    call = cuda.cuMemcpyDtoDAsync_v2, (target, *source, size, stream), "copying a constant"
            frame.add(call, size, stream)
        return frame


class _Frame:
    """Memory for one call's parameters, and the driver calls that read it."""

    def __init__(self, size: int) -> None:
        whole = memoryview(bytearray(size + MAP_ALIGNMENT))  # While a view exists, the memory cannot move.
        start = ctypes.addressof(c_char.from_buffer(whole))
        self.address = start + -start % MAP_ALIGNMENT
        self.memory = whole[self.address - start :]
        self.words: Sequence[int] | None = None
        """Those that the memory was last packed for."""
        self.calls, self.sizes = list[_DriverCall](), list[c_uint | c_size_t]()
        self.stream, self._streams = 0, list[c_void_p]()
        self.graphs = Recent[graphs.LaunchGraph](MAX_STREAMS)

    def add(self, call: _DriverCall, size: c_uint | c_size_t, stream: c_void_p) -> None:
        """The call reads its number of blocks or bytes from `size`, and its stream from `stream`."""
        self.calls.append(call)
        self.sizes.append(size)
        self._streams.append(stream)

    def use(self, stream: int) -> None:
        self.stream = stream
        for each in self._streams:
            each.value = stream
