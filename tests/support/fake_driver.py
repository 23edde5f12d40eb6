"""A stand-in for the CUDA driver, which runs launches on the PTX simulator.

Its functions are real C function pointers with the signatures of `cuda.h`, so what the runtime passes goes
through ctypes exactly as it would on its way to the driver. Device memory is host memory.
"""

import ctypes
import re
import threading
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_void_p,
)
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from warploom.errors import CheckError
from warploom.interpreter import views
from warploom.interpreter.ptx import launch
from warploom.interpreter.tensor_map import TensorMap

INVALID_VALUE, INVALID_CONTEXT, INVALID_PTX, INVALID_HANDLE, CAPTURE_UNSUPPORTED = 1, 201, 218, 400, 900
LAUNCH_FAILED = 719
HANDLES = 0x7F00_0000_0000  # Handles lie above 2^32, so that one cut to an int is not found.
DEFAULT_SHARED_BYTES = 48 << 10
MAP_DTYPES = {
    0: "u1",
    1: "u2",
    2: "u4",
    3: "i4",
    4: "u8",
    5: "i8",
    6: "f2",
    7: "f4",
    9: ml_dtypes.bfloat16,
    11: "f4",
}

INT, UINT, U64, POINTERS = POINTER(c_int), POINTER(c_uint), POINTER(c_uint64), POINTER(c_void_p)


class Attribute(Structure):
    _fields_ = [("id", c_int), ("pad", c_int), ("value", c_int * 16)]


class Config(Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("count", c_uint),
    ]


class KernelNode(Structure):
    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("parameters", POINTERS),
        ("others", c_void_p * 3),
    ]


class MemsetNode(Structure):
    _fields_ = [
        ("target", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("element", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    ]


def takes(*types):
    def mark(method):
        method.prototype = CFUNCTYPE(c_int, *types)
        return method

    return mark


class ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.stream, self.relaxed = [], 0, 0


class FakeDriver:
    """`launched` lists each launch's kernel, stream, blocks and whether it may start early.

    `order` lists launches, waits between streams and waits of the host. `capabilities` overrides a GPU's.
    """

    def __init__(self, capability=(9, 0), processors=4):
        self.attributes = {16: processors, 38: 1024, 75: capability[0], 76: capability[1]}
        self.thread, self.lock = ThreadState(), threading.RLock()
        self.memory, self.objects, self.launched, self.freed, self.crashes = [], [], [], [], []
        self.uploads, self.graph, self.jit_error = 0, None, None
        self.order, self.capabilities, self.version, self.status = [], {}, 13000, 0
        self.graph_launches, self.node_updates, self.graph_status = 0, 0, 0
        methods = {name: getattr(self, name) for name in dir(self) if re.match("cu[A-Z]", name)}
        self.library = SimpleNamespace(**{name: self._exported(method) for name, method in methods.items()})

    def _exported(self, method):
        def guarded(*arguments):
            try:
                with self.lock:
                    return method(*arguments) or 0
            except Exception as error:  # ctypes would only print it.
                self.crashes.append(error)
                return INVALID_VALUE

        pointer = method.prototype(guarded)
        self.objects.append(pointer)
        return ctypes.CDLL(None)._FuncPtr(ctypes.cast(pointer, c_void_p).value)  # It has no argtypes.

    def handle(self, value):
        with self.lock:
            self.objects.append(value)
            return HANDLES + len(self.objects) - 1

    def allocate(self, shape, dtype):
        whole = views.allocate([int(np.prod(shape)) * np.dtype(dtype).itemsize], np.dtype("u1"))
        self.memory.append(whole)
        return whole.view(dtype).reshape(shape)

    def at(self, address):
        """The allocation that holds an address, and the offset into it."""
        inside = (x for x in reversed(self.memory) if 0 <= address - x.ctypes.data < x.size)
        return next(((x, address - x.ctypes.data) for x in inside), (None, 0))

    def enqueue(self, stream, work):
        if not self.thread.contexts:
            return INVALID_CONTEXT
        if self.status:
            return self.status
        if self.graph is not None and stream == self.graph.stream:
            self.graph.work.append(work)
        else:
            work()

    def forbidden(self):
        return self.graph is not None and self.thread.relaxed != 2

    def device_of(self, context):
        return self.objects[context - HANDLES]

    def current_device(self):
        return self.device_of(self.thread.contexts[-1]) if self.thread.contexts else 0

    def load(self, ptx, name):
        """The handle of a kernel, in the current context."""
        assert f".entry {name}(" in ptx
        context = self.thread.contexts[-1]
        return self.handle(SimpleNamespace(name=name, ptx=ptx, context=context, shared=DEFAULT_SHARED_BYTES))

    @takes(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, status, name):
        pass

    cuGetErrorString = cuGetErrorName

    @takes(INT, c_int)
    def cuDeviceGet(self, handle, number):
        handle[0] = number

    @takes(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, size, number):
        ctypes.memmove(name, b"Fake GPU\0", 9)

    @takes(INT, c_int, c_int)
    def cuDeviceGetAttribute(self, answer, attribute, number):
        answer[0] = (self.attributes | dict(zip((75, 76), self.capabilities.get(number, ()))))[attribute]

    @takes(INT)
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @takes(INT)
    def cuCtxGetDevice(self, number):
        if not self.thread.contexts:
            return INVALID_CONTEXT
        number[0] = self.device_of(self.thread.contexts[-1])

    @takes(POINTERS, c_int)
    def cuDevicePrimaryCtxRetain(self, context, number):
        context[0] = self.handle(number)

    @takes(POINTERS)
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.contexts[-1] if self.thread.contexts else None

    @takes(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        assert isinstance(self.objects[context - HANDLES], int)
        self.thread.contexts.append(context)

    @takes(c_void_p)
    def cuCtxSetCurrent(self, context):
        self.thread.contexts[-1:] = [context]

    @takes(POINTERS)
    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.thread.contexts.pop()

    @takes()
    def cuCtxSynchronize(self):
        return self.status if self.thread.contexts else INVALID_CONTEXT

    @takes(INT)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.thread.relaxed = self.thread.relaxed, mode[0]

    @takes(c_void_p, INT)
    def cuStreamIsCapturing(self, stream, status):
        status[0] = self.graph is not None and stream == self.graph.stream

    @takes(c_void_p, INT, U64, POINTERS, c_void_p, c_void_p)
    def cuStreamGetCaptureInfo_v2(self, stream, status, capture, graph, nodes, count):
        assert stream == self.graph.stream
        status[0], capture[0], graph[0] = 1, stream, self.handle(self.graph)

    @takes(POINTERS, c_void_p, CFUNCTYPE(None, c_void_p), c_uint, c_uint)
    def cuUserObjectCreate(self, token, pointer, destroy, references, flags):
        assert (references, flags) == (1, 1)
        token[0] = self.handle(lambda: destroy(pointer))

    @takes(c_void_p, c_void_p, c_uint, c_uint)
    def cuGraphRetainUserObject(self, graph, token, references, flags):
        assert (references, flags) == (1, 1)
        self.objects[graph - HANDLES].destructors.append(self.objects[token - HANDLES])

    @takes(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        self.order.append((stream or 0, "waits for", self.objects[event - HANDLES].stream))

    @takes(POINTERS, c_uint)
    def cuStreamCreate(self, stream, flags):
        stream[0] = self.handle("stream")

    @takes(c_void_p)
    def cuStreamSynchronize(self, stream):
        self.order.append(("host", "waits for", stream or 0))
        return CAPTURE_UNSUPPORTED if self.forbidden() else self.status

    @takes(c_void_p)
    def cuStreamDestroy_v2(self, stream):
        assert self.objects[stream - HANDLES] == "stream"

    @takes(POINTERS, c_uint)
    def cuEventCreate(self, event, flags):
        event[0] = self.handle(SimpleNamespace(time=None))

    @takes(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        self.objects[event - HANDLES].stream = stream or 0
        self.objects[event - HANDLES].time = sum(
            launch.blocks for launch in self.launched
        )  # A block takes 1 ms.

    @takes(c_void_p)
    def cuEventSynchronize(self, event):
        self.order.append(("host", "waits for", self.objects[event - HANDLES].stream))
        return CAPTURE_UNSUPPORTED if self.forbidden() else 0

    @takes(c_void_p)
    def cuEventDestroy_v2(self, event):
        assert hasattr(self.objects[event - HANDLES], "time")

    @takes(POINTER(ctypes.c_float), c_void_p, c_void_p)
    def cuEventElapsedTime(self, time, start, end):
        time[0] = self.objects[end - HANDLES].time - self.objects[start - HANDLES].time

    @takes(U64, c_size_t)
    def cuMemAlloc_v2(self, address, size):
        address[0] = self.allocate([size], "u1").ctypes.data
        return CAPTURE_UNSUPPORTED if self.forbidden() else 0

    @takes(U64, c_size_t, c_uint)
    def cuMemHostAlloc(self, address, size, flags):
        return self.cuMemAlloc_v2(address, size)

    @takes(c_uint64)
    def cuMemFree_v2(self, address):
        self.freed.append(address)
        self.at(address)[0].fill(0xFF)

    @takes(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self.uploads += 1
        return self.cuMemcpyDtoDAsync_v2(target, source, size, stream)

    @takes(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        return self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    @takes(c_uint64, c_ubyte, c_size_t, c_void_p)
    def cuMemsetD8Async(self, target, byte, size, stream):
        return self.enqueue(stream, lambda: ctypes.memset(target, byte, size))

    @takes(POINTERS, c_char_p, c_uint, INT, POINTERS)
    def cuModuleLoadDataEx(self, module, ptx, count, options, values):
        if self.status or not self.thread.contexts:
            return self.status or INVALID_CONTEXT
        if self.jit_error:
            given = dict(zip(options[:count], values[:count]))
            ctypes.memmove(given[5], self.jit_error.encode(), min(len(self.jit_error), given[6]))
            return INVALID_PTX
        module[0] = self.handle(ptx.decode())

    @takes(POINTERS, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        function[0] = self.load(self.objects[module - HANDLES], name.decode())

    @takes(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self.objects[function - HANDLES].shared = value

    @takes(c_void_p, c_int, c_uint, c_void_p, U64, U64, UINT, UINT, c_int, c_int, c_int, c_int)
    def cuTensorMapEncodeTiled(
        self, out, type, rank, address, dims, strides, box, steps, interleave, swizzle, _, fill
    ):
        size = np.dtype(MAP_DTYPES[type]).itemsize
        assert (
            self.thread.contexts
            and out % 64 == 0
            and not interleave
            and not fill
            and steps[:rank] == [1] * rank
        )
        assert all(stride % 16 == 0 and stride < 2**40 for stride in strides[: rank - 1])
        axes = list(zip(dims[:rank], [size, *strides[: rank - 1]]))[::-1]
        # A cut map's first axis is one longer than another of the same stride, and it starts that much early.
        repeated = axes[0][0] - 1, axes[0][1]
        cut = axes[1:].index(repeated) if repeated in axes[1:-1] and box[rank - 1] == 1 else None
        if cut is not None:
            axes, address = axes[1:], address + repeated[0] * repeated[1]
        shape, pitches = zip(*axes)
        array = np.ndarray(shape, MAP_DTYPES[type], *self.at(address), pitches)
        c_uint64.from_address(out + 8).value = 2**64 - 1
        c_uint64.from_address(out).value = self.handle(
            TensorMap(array, box[: len(axes)][::-1], (0, 32, 64, 128)[swizzle], cut=cut, tf32=type == 11)
        )

    @takes(POINTER(Config), c_void_p, POINTERS, c_void_p)
    def cuLaunchKernelEx(self, config, handle, parameters, extra):
        assert extra is None
        context = self.objects[handle - HANDLES].context
        if [*map(self.device_of, self.thread.contexts[-1:])] != [self.device_of(context)]:
            return INVALID_HANDLE
        return self.launcher(config[0], handle, parameters)(config[0].stream or 0)

    def launcher(self, config, handle, parameters):
        """Copy the parameters, and return a function that launches the kernel on a stream."""
        function = self.objects[handle - HANDLES]
        threads = int(re.search(r"\.reqntid (\d+)", function.ptx)[1])
        assert (config.grid[1:], config.block[:]) == ([1, 1], [threads, 1, 1])
        assert config.grid[0] > 0 and config.shared <= function.shared
        attributes = {x.id: x.value[:3] for x in config.attributes[: config.count]}
        early, fallback = attributes.pop(6, [0])[0] == 1, attributes.get(4, [None])[0]
        preferred = re.search(r"\.maxclusterrank (\d+)", function.ptx)
        assert attributes == ({4: [fallback, 1, 1], 11: [int(preferred[1]), 1, 1]} if preferred else {})
        declared = re.findall(r"\.param (?:\.align \d+ )?\.b(\d+) param\d+(?:\[(\d+)\])?", function.ptx)
        places = []
        for i, (bits, count) in enumerate(declared):
            size = 128 if count and bits == "8" else int(bits) // 8
            offsets = range(0, int(count or 1) * int(bits) // 8, size)
            places += [(parameters[i] + offset, int(bits), size == 128) for offset in offsets]
        arguments = [self.argument(*place) for place in places]
        blocks, shared = config.grid[0], config.shared
        flags = [c_uint64.from_address(pointer + 8).value for pointer, _, is_map in places if is_map]
        details = {"name": function.name, "ptx": function.ptx, "blocks": blocks, "map_flags": flags}

        def run():
            try:
                launch(function.ptx, blocks, shared, arguments, fallback=fallback, unsettled=[])
            except CheckError as error:
                if "the kernel traps" not in str(error):
                    raise
                self.status = LAUNCH_FAILED

        def start(stream, early=early):
            context = self.thread.contexts[-1]
            self.launched.append(SimpleNamespace(stream=stream, early=early, context=context, **details))
            self.order.append((stream, "runs", function.name))
            return self.enqueue(stream, run)

        return start

    @takes(c_void_p, POINTERS)
    def cuStreamGetCtx(self, stream, context):
        context[0] = self.thread.contexts[-1]

    @takes(POINTERS, c_uint)
    def cuGraphCreate(self, graph, flags):
        graph[0] = self.handle([])

    def add_node(self, node, graph):
        node[0] = self.handle(SimpleNamespace(early=False, after=None))
        self.objects[graph - HANDLES].append(self.objects[node[0] - HANDLES])
        return node[0]

    def set_kernel(self, node, given):
        config = Config(given.grid, given.block, given.shared)
        self.objects[node - HANDLES].start = self.launcher(config, given.function, given.parameters)
        assert given.others[:] == [None] * 3

    def set_memset(self, node, given):
        assert (given.element, given.height) == (1, 1)
        fill = partial(ctypes.memset, given.target, given.value, given.width)
        self.objects[node - HANDLES].start = lambda stream, _: self.enqueue(stream, fill)

    @takes(POINTERS, c_void_p, c_void_p, c_size_t, POINTER(KernelNode))
    def cuGraphAddKernelNode_v2(self, node, graph, after, count, given):
        self.set_kernel(self.add_node(node, graph), given[0])

    @takes(POINTERS, c_void_p, c_void_p, c_size_t, POINTER(MemsetNode), c_void_p)
    def cuGraphAddMemsetNode(self, node, graph, after, count, given, context):
        self.set_memset(self.add_node(node, graph), given[0])

    @takes(c_void_p, POINTERS, POINTERS, POINTER(c_ubyte), c_size_t)
    def cuGraphAddDependencies_v2(self, graph, earlier, later, edge, count):
        node = self.objects[later[0] - HANDLES]
        node.after, node.early = self.objects[earlier[0] - HANDLES], edge[:3] == [1, 0, 1]

    @takes(POINTERS, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, instance, graph, flags):
        nodes = self.objects[graph - HANDLES]
        assert all(later.after is earlier for earlier, later in pairwise(nodes))
        instance[0] = self.handle(nodes)
        return CAPTURE_UNSUPPORTED if self.forbidden() else self.graph_status

    @takes(c_void_p, c_void_p, POINTER(KernelNode))
    def cuGraphExecKernelNodeSetParams_v2(self, instance, node, given):
        self.node_updates += 1
        self.set_kernel(node, given[0])

    @takes(c_void_p, c_void_p, POINTER(MemsetNode), c_void_p)
    def cuGraphExecMemsetNodeSetParams(self, instance, node, given, context):
        self.node_updates += 1
        self.set_memset(node, given[0])

    @takes(c_void_p, c_void_p)
    def cuGraphLaunch(self, instance, stream):
        self.graph_launches += 1
        return max(node.start(stream or 0, node.early) or 0 for node in self.objects[instance - HANDLES])

    @takes(c_void_p)
    def cuGraphDestroy(self, graph):
        pass

    cuGraphExecDestroy = cuGraphDestroy

    def argument(self, pointer, bits, is_map):
        if is_map:
            return self.objects[c_uint64.from_address(pointer).value - HANDLES]
        value = int.from_bytes(ctypes.string_at(pointer, bits // 8), "little")
        memory, offset = self.at(value)
        if memory is None:
            return value
        # An array that starts at the address, and still spans its whole allocation.
        return views.strided(memory, offset, (2, offset + 1, memory.size - offset), (0, -1, 1))
