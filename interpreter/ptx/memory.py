"""Loads and stores in every state space, `ldmatrix`, `stmatrix` and `mapa`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...hardware.architectures import LANES
from ..checker import CheckedBlock, Site
from .decoding import TYPES, U16, U32, U64, Operands, semantics, unsigned
from .state import ALL, RANK_SHIFT, SHARED_BASE, Action, Lanes, SharedAccess, WarpState

MATRIX_ROWS = 8
MATRIX_ROW_BYTES = 16

_DATA = r"(?:\.v([24]))?\.([bsu](?:8|16|32|64)|f32|f64)"
_SPACE = r"(global|shared|shared::cta|shared::cluster)"


def cluster_place(state: WarpState, address: int, site: Site) -> tuple[CheckedBlock, int]:
    """The block that a `shared::cluster` address lies in, and its offset there."""
    block = state.block.cluster.peer(state.warp, site, address >> RANK_SHIFT)
    return block, address % (1 << RANK_SHIFT) - SHARED_BASE


def _by_block(
    state: WarpState, space: str, addresses: np.ndarray, site: Site
) -> Iterator[tuple[CheckedBlock, Lanes, np.ndarray]]:
    """Each block that a shared access touches, which of the addresses lie there, and their offsets."""
    if space != "shared::cluster":
        yield state.block, ALL, addresses - state.shared_base
        return
    ranks = addresses >> RANK_SHIFT
    for rank in np.unique(ranks).tolist():
        part = ranks == rank
        block = state.block.cluster.peer(state.warp, site, rank)
        yield block, part, addresses[part] % (1 << RANK_SHIFT) - SHARED_BASE


def _lane_numbers(lanes: Lanes, addresses: np.ndarray) -> np.ndarray:
    """The lane that each address comes from, also in a batch of instructions."""
    return (np.arange(len(addresses)) if isinstance(lanes, slice) else np.flatnonzero(lanes)) % LANES


def _read(
    state: WarpState, lanes: Lanes, space: str, addresses: np.ndarray, width: int, site: Site
) -> np.ndarray:
    if space == "global":
        return state.memory.read(state.actor, addresses, width, site)
    data = np.empty((len(addresses), width), np.uint8)
    for block, part, offsets in _by_block(state, space, addresses, site):
        data[part] = block.shared.read(state.warp, offsets, width, site)
        if block is state.block:
            state.touch(
                SharedAccess(_lane_numbers(lanes, addresses)[part], offsets, width, site, write=False)
            )
    return data


def _write(
    state: WarpState, lanes: Lanes, space: str, addresses: np.ndarray, data: np.ndarray, site: Site
) -> None:
    if space == "global":
        state.memory.write(state.actor, addresses, data, site)
        return
    for block, part, offsets in _by_block(state, space, addresses, site):
        block.shared.write(state.warp, offsets, data[part], site)
        if block is state.block:
            state.touch(
                SharedAccess(_lane_numbers(lanes, addresses)[part], offsets, data.shape[1], site, write=True)
            )


def _gather(state: WarpState, slots: list[int], dtype: np.dtype) -> np.ndarray:
    """Registers side by side, as `[lane, register]`."""
    return state.joined(slots, dtype).reshape(len(slots), -1).T


@semantics(rf"ld\.{_SPACE}(?:\.nc)?{_DATA}")
def _load(operands: Operands, space: str, vector: str, kind: str) -> Action:
    dtype, count, site = TYPES[kind], int(vector or 1), operands.site
    held = operands.width(0, dtype)
    operands.lanewise, operands.space = True, space.partition(":")[0]
    targets, address = (
        operands.vector(0, held, count, write=True),
        operands.address(1, U64 if space == "global" else U32),
    )

    def run(state: WarpState, lanes: Lanes) -> None:
        data = _read(state, lanes, space, address(state, lanes), count * dtype.itemsize, site)
        for target, value in zip(targets, data.view(dtype).T.astype(held, order="C")):
            state.scatter(target, value, lanes)

    return run


@semantics(rf"st\.{_SPACE}{_DATA}")
def _store(operands: Operands, space: str, vector: str, kind: str) -> Action:
    dtype, site = unsigned(TYPES[kind]), operands.site
    held = operands.width(1, dtype)
    operands.lanewise, operands.space, operands.stores = True, space.partition(":")[0], True
    address, sources = (
        operands.address(0, U64 if space == "global" else U32),
        operands.vector(1, held, int(vector or 1)),
    )

    def run(state: WarpState, lanes: Lanes) -> None:
        data = _gather(state, sources, held)[lanes].astype(dtype, order="C").view(np.uint8)
        _write(state, lanes, space, address(state, lanes), data, site)

    return run


def _load_from_table(operands: Operands, dtype: np.dtype, held: np.dtype) -> Action:
    target, address = operands.target(0, held), operands.address(1, U64)

    def run(state: WarpState, lanes: Lanes) -> None:
        data = np.frombuffer(state.arguments.data, dtype)
        state.scatter(target, data[address(state, lanes) // dtype.itemsize].astype(held), lanes)

    return run


@semantics(r"ld\.param\.([bsu](?:8|16|32|64)|f32|f64)")
def _load_parameter(operands: Operands, kind: str) -> Action:
    dtype, (name, offset, _) = TYPES[kind], operands.bracket(1)
    held = operands.width(0, dtype)
    if name in operands.slots.source.register_bits:
        return _load_from_table(operands, dtype, held)
    if not 0 <= offset <= operands.slots.source.parameters.get(name, 0) - dtype.itemsize:
        raise operands.refuse(f"[{name}+{offset}] is not {dtype.itemsize} bytes of a parameter")
    target, start = operands.target(0, held), operands.slots.symbols[name] + offset

    def run(state: WarpState, lanes: Lanes) -> None:
        value = np.frombuffer(state.arguments.data, dtype, 1, start)
        state.set(target, value.astype(held).repeat(LANES), lanes)

    return run


@semantics(r"(ld|st)\.local\.[bsuf]64")
def _local(operands: Operands, verb: str) -> Action:
    """Local memory serves only to pass values to `vprintf`, so it holds 64-bit words at fixed addresses."""
    name, offset, _ = operands.bracket(verb == "ld")
    if offset % U64.itemsize or not 0 <= offset < operands.slots.source.local_bytes.get(name, 0):
        raise operands.refuse(f"[{name}+{offset}] is not a word of a local array")
    address, unset = operands.slots.symbols[name] + offset, ~np.zeros(LANES, U64)
    if verb == "ld":
        target = operands.target(0, U64)
        return lambda state, lanes: state.set(target, state.local.get(address, unset), lanes)
    source = operands.reader(1, U64)

    def store(state: WarpState, lanes: Lanes) -> None:
        word = state.local[address] = state.local.get(address, unset).copy()
        word[lanes] = source(state)[lanes]

    return store


@semantics(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16")
def _matrix(operands: Operands, verb: str, matrices: str, transposed: str) -> Action:
    """Lane 8m + i gives the address of row i of matrix m. Register m holds it, two elements per lane."""
    count, site, load = int(matrices), operands.site, verb == "ld"
    slots, address = operands.vector(not load, U32, count, write=load), operands.address(load, U32)
    rows = slice(count * MATRIX_ROWS)

    def arrange(data: np.ndarray) -> np.ndarray:
        elements = data.view(U16).reshape(count, MATRIX_ROWS, -1)
        return np.ascontiguousarray(elements.swapaxes(1, 2)) if transposed else elements

    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, site)
        addresses = address(state, ALL)[rows]
        if load:
            data = _read(state, rows, "shared", addresses, MATRIX_ROW_BYTES, site)
            for slot, value in zip(slots, arrange(data).reshape(count, -1).view(U32)):
                state.registers[slot] = value
        else:
            data = arrange(_gather(state, slots, U32).T).view(np.uint8).reshape(-1, MATRIX_ROW_BYTES)
            _write(state, rows, "shared", addresses, data, site)

    return run


@semantics(r"mapa\.shared::cluster\.u32")
def _map_address(operands: Operands) -> Action:
    target, address, rank = operands.target(0, U32), operands.reader(1, U32), operands.reader(2, U32)
    return lambda state, lanes: state.set(
        target, address(state) % (1 << RANK_SHIFT) | rank(state) << RANK_SHIFT, lanes
    )
