"""Launching a kernel: its arguments, its grid, and what each warp starts with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from ...errors import ArgumentError, CompileError
from ...hardware.architectures import LANES
from ..checker import Block, Cluster, LaneOrder, Launch, address_of
from ..tensor_map import TensorMap
from .decoding import U32
from .execution import Kernel, decode, run_warp
from .state import LANE_NUMBERS, Arguments, WarpState
from .wgmma import check_warpgroups

Argument: TypeAlias = np.ndarray | TensorMap | np.generic | int | float

TENSOR_MAP_BYTES = 128


def launch(
    ptx: str,
    blocks: int,
    shared_bytes: int,
    arguments: Sequence[Argument],
    only_blocks: Iterable[int] | None = None,
    progress: Callable[[int, int], None] | None = None,
    fallback: int | None = None,
) -> None:
    """Run the one kernel in `ptx` on `blocks` blocks, changing arrays in place, or raise a `CheckError`.

    An array is passed as its address and a scalar by value. `only_blocks` limits the run to those blocks and
    the rest of their clusters. `progress` is told how many blocks are done, and out of how many.
    A kernel that prefers clusters of its `.maxclusterrank` needs the size of its `fallback`.
    """
    with np.errstate(all="ignore"):
        kernel = decode(ptx)
        directives = kernel.source.directives
        threads = directives.get("reqntid", 0)
        if not threads or threads % LANES:
            raise CompileError("the simulator needs a .reqntid that is a multiple of 32")
        packed = pack(kernel, arguments)
        arrays = [
            x.array if isinstance(x, TensorMap) else x
            for x in arguments
            if isinstance(x, np.ndarray | TensorMap)
        ]
        grid = Launch(
            warps=threads // LANES,
            cluster_size=directives.get("maxclusterrank" if fallback else "reqnctapercluster", 1),
            fallback=fallback,
            shared_bytes=shared_bytes,
            buffers=kernel.source.buffers,
            arrays=arrays,
            registers=directives.get("maxnreg"),
            resident=directives.get("minnctapersm", 1),
            starts_early="griddepcontrol.wait" in ptx,  # The runtime overlaps exactly those kernels.
        )
        for cluster in grid.clusters(blocks, only_blocks, progress):
            _run_cluster(kernel, cluster, blocks, packed)


def _run_cluster(kernel: Kernel, cluster: Cluster, blocks: int, arguments: Arguments) -> None:
    states = [start_block(kernel, block, blocks, arguments) for block in cluster.blocks]
    cluster.run(run_warp(kernel.steps, state) for block in states for state in block)
    for block in states:
        check_warpgroups(block)


def start_block(kernel: Kernel, block: Block, blocks: int, arguments: Arguments) -> list[WarpState]:
    size, lane_order = len(block.cluster.blocks), LaneOrder(len(block.warps), block.shared.size)
    states = []
    for warp in block.warps:
        warp.role = kernel.source.roles.get(warp.index, "")
        state = WarpState(warp, kernel.slots.initial.copy(), arguments, lane_order)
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


def pack(kernel: Kernel, arguments: Sequence[Argument]) -> Arguments:
    parameters = kernel.source.parameters
    if len(arguments) != len(parameters):
        raise ArgumentError(f"the kernel takes {len(parameters)} arguments, not {len(arguments)}")
    data, tensor_maps = bytearray(kernel.slots.symbol_bytes), {}
    for (name, size), argument in zip(parameters.items(), arguments):
        address, value = kernel.slots.symbols[name], _bytes_of(argument, size)
        if len(value) != size:
            raise ArgumentError(f"the kernel's {name} has {size} bytes, but its argument has {len(value)}")
        data[address : address + size] = value
        if isinstance(argument, TensorMap):
            tensor_maps[address] = argument
    return Arguments(bytes(data), tensor_maps)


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
