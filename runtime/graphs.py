"""Replays a long list of launches as one CUDA graph, whose parameters follow each call's addresses.

The graph reads and writes the caller's own arrays, so it needs no copies and holds no memory. It is built
node by node, since during a stream capture it would be an error for any other thread to wait for the GPU.
"""

import ctypes
import struct
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from ..errors import DeviceError
from . import driver
from .device import Device

_KERNEL_PARAMETERS = struct.Struct("P 3I 3I I P P P P")  # CUDA_KERNEL_NODE_PARAMS_v2
_MEMSET_PARAMETERS = struct.Struct("Q N I I N N")  # CUDA_MEMSET_NODE_PARAMS
_FULL_EDGE, _PROGRAMMATIC_EDGE = bytes(8), bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData

LEAST_DRIVER = 12030  # The first whose graphs have programmatic edges.
# The limit is on all the graphs together. On an H200, a node took about 6 kB of host memory, and even a small
# graph took 100 kB on the GPU, so each counts as some more nodes.
MAX_NODES, NODES_PER_GRAPH = 2**14, 64

_SIZES: dict[int, int] = {}
"""The number of nodes of each living graph, by its `id`."""


class KernelNode(NamedTuple):
    parameters: bytes
    pointers: ctypes.Array[c_void_p]
    """The addresses of the kernel's arguments, which change between calls. `parameters` points to these."""
    overlaps: bool
    """Whether the kernel waits for its predecessor, and so may be started early."""

    @classmethod
    def of(
        cls, function: c_void_p, shape: Sequence[int], pointers: ctypes.Array[c_void_p], overlaps: bool
    ) -> "KernelNode":
        """`shape` has the grid, the block and the bytes of shared memory."""
        parameters = _KERNEL_PARAMETERS.pack(function.value, *shape, ctypes.addressof(pointers), 0, 0, 0)
        return cls(parameters, pointers, overlaps)


class MemsetNode(NamedTuple):
    target: c_uint64
    """The word that holds the address of the bytes to zero."""
    size: int

    @property
    def parameters(self) -> bytes:
        return _MEMSET_PARAMETERS.pack(self.target.value, 0, 0, 1, self.size, 1)


class LaunchGraph:
    """A chain of nodes for one stream. One thread uses it at a time."""

    def __init__(
        self,
        device: Device,
        nodes: Sequence[KernelNode | MemsetNode],
        needs: Sequence[Collection[int]],
        words: Sequence[int],
    ) -> None:
        """`needs` has the indices of the words that each node reads. The nodes are packed for `words`."""
        self._nodes, self._words, self._context = nodes, words, c_void_p(device.context)
        self._readers: list[list[int]] = [[] for _ in words]
        for number, indices in enumerate(needs):
            for index in indices:
                self._readers[index].append(number)
        self._handles, self._instance, graph = [c_void_p() for _ in nodes], c_void_p(), c_void_p()
        _SIZES[id(self)] = len(nodes) + NODES_PER_GRAPH
        self._finalizer = weakref.finalize(self, _destroy, device, id(self), graph, self._instance)
        self._finalizer.atexit = False
        with device.setting_up():
            driver.call("cuGraphCreate", byref(graph), 0)
            for number in range(len(nodes)):
                self._add(graph, number)
            driver.call("cuGraphInstantiateWithFlags", byref(self._instance), graph, c_uint64(0))

    def _add(self, graph: c_void_p, number: int) -> None:
        node, handle = self._nodes[number], byref(self._handles[number])
        arguments = handle, graph, None, c_size_t(0), node.parameters
        if isinstance(node, KernelNode):
            driver.call("cuGraphAddKernelNode_v2", *arguments)
        else:
            driver.call("cuGraphAddMemsetNode", *arguments, self._context)
        if number:
            is_early = (
                type(node) is KernelNode and node.overlaps and type(self._nodes[number - 1]) is KernelNode
            )
            edge = byref(self._handles[number - 1]), handle, _PROGRAMMATIC_EDGE if is_early else _FULL_EDGE
            driver.call("cuGraphAddDependencies_v2", graph, *edge, c_size_t(1))

    def launch(self, words: Sequence[int], stream: int) -> bool:
        """Launch the nodes, which are packed for `words`. If this returns False, nothing was launched.

        An update does not affect the launches that are already queued.
        """
        cuda, instance = driver.library(), self._instance
        if words != self._words:
            changed = (self._readers[index] for index in differences(words, self._words))
            for number in set[int]().union(*changed):
                node, handle = self._nodes[number], self._handles[number]
                if type(node) is KernelNode:
                    status = cuda.cuGraphExecKernelNodeSetParams_v2(instance, handle, node.parameters)
                else:
                    status = cuda.cuGraphExecMemsetNodeSetParams(
                        instance, handle, node.parameters, self._context
                    )
                if status:
                    return False
            self._words = words
        return not cuda.cuGraphLaunch(instance, c_void_p(stream))


def differences(first: Sequence[int], second: Sequence[int]) -> Iterator[int]:
    """The indices at which two calls' words differ."""
    return compress(count(), map(ne, first, second))


def suits(device: Device, stream: int) -> bool:
    """Whether a graph may be launched on the stream. In a green context it would use the whole GPU."""
    if driver.is_capturing(stream):
        return False
    context = (ctypes.c_void_p * 1)()
    return not driver.library().cuStreamGetCtx(c_void_p(stream), context) and context[0] == device.context


def has_room(nodes: int) -> bool:
    return sum(_SIZES.copy().values()) + nodes + NODES_PER_GRAPH <= MAX_NODES


def _destroy(device: Device, key: int, graph: c_void_p, instance: c_void_p) -> None:
    _SIZES.pop(key, None)
    with suppress(DeviceError), device.setting_up():  # The driver lets the launches in flight finish.
        if instance:
            driver.call("cuGraphExecDestroy", instance)
        if graph:
            driver.call("cuGraphDestroy", graph)
