"""Launching a kernel: its arguments, its grid, and what each warp starts with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...dialects.ptx.ops import TENSOR_MAP_BYTES
from ...errors import ArgumentError, CompileError
from ...hardware.architectures import LANES
from ..checker import (
    CheckedBlock,
    CheckedCluster,
    CheckedLaunch,
    GlobalMemory,
    LaneOrder,
    PartyRun,
    address_of,
    run_in_each_order,
)
from ..checker.addressed import Unsettled
from ..tensor_map import TensorMap
from .decoding import U32
from .execution import DecodedKernel, decode, run_warp
from .state import LANE_NUMBERS, ParameterSpace, WarpState
from .wgmma import check_warpgroups

Argument: TypeAlias = np.ndarray | TensorMap | np.generic | int | float

_FIRST_CONTROL = re.compile(r"griddepcontrol\.(\w+)")
_ACQUIRE = re.compile(r"(atom|ld)\.(acquire|acq_rel)\.")
_STRONG_READ, _FENCE = re.compile(r"\batom\.|ld\.relaxed"), re.compile(r"fence\.(sc|acq_rel)\.(gpu|sys)")


def launch(
    ptx: str,
    blocks: int,
    shared_bytes: int,
    arguments: Sequence[Argument],
    only_blocks: Iterable[int] | None = None,
    progress: Callable[[int, int], None] | None = None,
    fallback: int | None = None,
    unsettled: Unsettled = None,
) -> Unsettled:
    """Run the one kernel in `ptx` on `blocks` blocks, changing arrays in place, or raise a `CheckError`.

    An array is passed as its address, and a scalar by value. `only_blocks` limits the run to those blocks and
    the rest of their clusters. `progress` is called with the number of blocks that are done, and their total.
    A kernel that only prefers clusters of its `.maxclusterrank` needs the size of its `fallback`.

    `unsettled` is the memory that earlier kernels may still be writing, and the result is the same for the
    next kernel. By default it is all memory.
    """
    with np.errstate(all="ignore"):
        arrays = {
            position: x.array if isinstance(x, TensorMap) else x
            for position, x in enumerate(arguments)
            if isinstance(x, np.ndarray | TensorMap)
        }
        kernel = decode(ptx, tuple(arrays))
        directives = kernel.source.directives
        threads = directives.get("reqntid", 0)
        if not threads or threads % LANES:
            raise CompileError("the simulator needs a .reqntid that is a multiple of 32")
        packed = pack(kernel, arguments)
        written = [arrays[position] for position in kernel.written]
        acquires = bool(_ACQUIRE.search(ptx) or (_STRONG_READ.search(ptx) and _FENCE.search(ptx)))
        wanted = None if only_blocks is None else list(only_blocks)

        def run(memory: GlobalMemory, backwards: bool) -> None:
            CheckedLaunch(
                warps=threads // LANES,
                cluster_size=directives.get("maxclusterrank" if fallback else "reqnctapercluster", 1),
                fallback=fallback,
                shared_bytes=shared_bytes,
                buffers=kernel.source.buffers,
                memory=memory,
                registers=directives.get("maxnreg"),
                resident=directives.get("minnctapersm", 1),
                starts_early="griddepcontrol.wait" in ptx,  # The runtime overlaps exactly those kernels.
                unsettled=unsettled,
            ).run(partial(_run_cluster, kernel, blocks, packed), blocks, wanted, progress, backwards)

        run_in_each_order(run, arrays.values(), written, acquires, blocks)
    own = list(map(byte_bounds, written))
    if _FIRST_CONTROL.findall(ptx)[:1] != ["launch_dependents"]:
        return own
    return None if unsettled is None else unsettled + own


def _run_cluster(
    kernel: DecodedKernel, blocks: int, arguments: ParameterSpace, cluster: CheckedCluster
) -> PartyRun:
    states = [start_block(kernel, block, blocks, arguments) for block in cluster.blocks]
    yield from cluster.run(run_warp(kernel.steps, state) for block in states for state in block)
    for block in states:
        check_warpgroups(block)


def start_block(
    kernel: DecodedKernel, block: CheckedBlock, blocks: int, arguments: ParameterSpace
) -> list[WarpState]:
    size, lane_order = len(block.cluster.blocks), LaneOrder(len(block.warps), block.shared)
    states = []
    for warp in block.warps:
        warp.role = kernel.source.roles.get(warp.index, "")
        state = WarpState(block, warp, kernel.slots.initial.copy(), arguments, lane_order)
        specials = {
            "%tid.x": warp.index * LANES + LANE_NUMBERS,
            "%ntid.x": len(block.warps) * LANES,
            "%laneid": LANE_NUMBERS,
            "%ctaid.x": block.number,
            "%nctaid.x": blocks,
            "%clusterid.x": block.number // size,
            "%nclusterid.x": blocks // size,
            "%cluster_ctarank": block.rank,
            "%cluster_nctarank": size,
            kernel.source.shared_symbol: state.shared_base,
        }
        for name, slot in kernel.slots.specials.items():
            state.registers[slot] = np.full(LANES, specials[name], U32)
        states.append(state)
    return states


def pack(kernel: DecodedKernel, arguments: Sequence[Argument]) -> ParameterSpace:
    parameters = kernel.source.arguments
    if len(arguments) != len(parameters):
        raise ArgumentError(f"the kernel takes {len(parameters)} arguments, not {len(arguments)}")
    data, tensor_maps = bytearray(kernel.slots.symbol_bytes), {}
    for (name, offset, size), argument in zip(parameters, arguments):
        address, value = kernel.slots.symbols[name] + offset, _bytes_of(argument, size)
        if len(value) != size:
            raise ArgumentError(f"the kernel's {name} has {size} bytes, but its argument has {len(value)}")
        data[address : address + size] = value
        if isinstance(argument, TensorMap):
            tensor_maps[address] = argument
    return ParameterSpace(bytes(data), tensor_maps)


def _bytes_of(argument: Argument, size: int) -> bytes:
    """Python's numbers take the parameter's size; anything else has its own."""
    if isinstance(argument, TensorMap):
        return bytes(TENSOR_MAP_BYTES)
    if isinstance(argument, np.ndarray):
        return np.uint64(address_of(argument)).tobytes()
    if isinstance(argument, np.generic):
        return np.array(argument).tobytes()
    if isinstance(argument, float):
        return np.array(argument, "f4" if size == 4 else "f8").tobytes()
    return (argument % 2 ** (8 * size)).to_bytes(size, "little")
