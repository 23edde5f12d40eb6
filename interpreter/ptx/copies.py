"""Asynchronous copies: `cp.async`, TMA (the Tensor Memory Accelerator), and their commit groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ...hardware.architectures import LANES
from ..checker import Event, Queue, Site, tma_load, tma_store
from ..tensor_map import CHUNK_BYTES, TensorMap
from .decoding import S32, U16, U32, U64, Operands, semantics
from .memory import cluster_place
from .state import LANE_NUMBERS, Action, Lanes, SharedAccess, WarpState


def _note_issuers(state: WarpState, queue: Queue, lanes: Lanes) -> None:
    state.issuers.setdefault(queue, np.zeros(LANES, bool))[lanes] = True


def _read_ragged(
    state: WarpState, sources: np.ndarray, sizes: np.ndarray, width: int, site: Site, event: Event
) -> np.ndarray:
    if sizes.max() > width or (sources[sizes > 0] % width).any():
        headline = f"a copy of {width} bytes has a misaligned source, or a source size over that"
        raise state.error(site, headline, "clamp the size, or copy with narrower accesses")
    data, wanted = np.zeros((len(sources), width), np.uint8), np.arange(width) < sizes[:, None]
    addresses = sources[:, None] + np.arange(width)
    data[wanted] = state.memory.read(state.actor, addresses[wanted], 1, site, event)[:, 0]
    return data


@semantics(r"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global(?:\.L2::\d+B)?")
def _copy(operands: Operands, cache: str) -> Action:
    """Copies the first `size` of `width` bytes, and fills the rest with zeros."""
    target, source = operands.address(0, U32), operands.address(1, U64)
    width, site = operands.integer(2), operands.site
    size = operands.reader(3 if len(operands.words) > 3 else 2, U32)
    if width not in ((16,) if cache == "cg" else (4, 8, 16)):
        raise operands.refuse(f"cannot copy {width} bytes")

    def run(state: WarpState, lanes: Lanes) -> None:
        warp, sources, sizes = state.warp, source(state, lanes), size(state)[lanes]
        event = warp.cp_async.issue()
        if np.count_nonzero(sizes != width):
            data = _read_ragged(state, sources, sizes, width, site, event)
        else:
            data = state.memory.read(state.actor, sources, width, site, event)
        offsets = target(state, lanes) - state.shared_base
        state.block.shared.write(warp, offsets, data, site, event)
        _note_issuers(state, warp.cp_async, lanes)

    return run


@semantics(r"cp\.async()\.(commit_group|wait_group|wait_all)()")
@semantics(r"cp\.async(\.bulk)\.(commit_group|wait_group)(\.read)?")
def _group(operands: Operands, bulk: str, verb: str, only_read: str) -> Action:
    pending = operands.integer(0) if verb == "wait_group" else 0

    def run(state: WarpState, lanes: Lanes) -> None:
        queue = state.warp.bulk if bulk else state.warp.cp_async
        if queue not in state.issuers or not state.issuers[queue][lanes].any():
            return  # These lanes have copied nothing, and cannot wait for what others have.
        for each in [queue, state.warp.bulk_writes] if bulk and not only_read else [queue]:
            if verb != "wait_group":
                each.commit()
            if verb != "commit_group":
                each.wait(pending)
        while bulk and state.storing and state.warp.knows(Event(queue.timeline, state.storing[0][0])):
            state.lane_order.access(state.warp, *state.storing.popleft()[1])

    return run


def _boxes(
    operands: Operands, position: int, rank: str
) -> Callable[[WarpState, Lanes], Iterator[tuple[TensorMap, list[int]]]]:
    """A function that gives each active lane's tensor map and coordinates, outermost first."""
    address, names = operands.address(position, U64), operands.bracket(position).coordinates
    if len(names) != int(rank):
        raise operands.refuse(f"needs {rank} coordinates, not {len(names)}")
    slots = [operands.slot(name, S32) for name in reversed(names)]

    def boxes(state: WarpState, lanes: Lanes) -> Iterator[tuple[TensorMap, list[int]]]:
        for lane, at in zip(LANE_NUMBERS[lanes].tolist(), address(state, lanes).tolist()):
            if at not in state.arguments.tensor_maps:
                fix = "take the address of a tensor map parameter with cvta.param"
                raise state.error(operands.site, "TMA is given an address that holds no tensor map", fix)
            yield (
                state.arguments.tensor_maps[at],
                [int(state.registers[slot].view(S32)[lane]) for slot in slots],
            )

    return boxes


@semantics(
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::cluster\.global(?:\.tile|(\.im2col))?\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster)?(\.cta_group::2)?(\.L2::cache_hint)?"
)
def _tensor_load(operands: Operands, rank: str, im2col: str, multicast: str, pair: str, hint: str) -> Action:
    target, boxes, barrier = operands.address(0, U32), _boxes(operands, 1, rank), operands.address(2, U32)
    offsets, after = operands.vector(3, U16, int(rank) - 2)[::-1] if im2col else [], 3 + bool(im2col)
    masks, site = operands.reader(after, U16) if multicast else None, operands.site
    if hint:
        operands.source(after + bool(multicast), U64)

    def run(state: WarpState, lanes: Lanes) -> None:
        places = zip(target(state, lanes).tolist(), barrier(state, lanes).tolist())
        for index, ((tensor_map, at), addresses) in enumerate(zip(boxes(state, lanes), places)):
            (block, offset), (barrier_block, barrier_offset) = (
                cluster_place(state, x, site) for x in addresses
            )
            if block.rank >> bool(pair) != barrier_block.rank >> bool(pair):
                fix = "map both addresses to the same block"
                raise state.error(site, "a TMA load's tile and mbarrier lie in different blocks", fix)
            mask = int(masks(state)[lanes][index]) if masks else 1 << block.rank
            ranks = [peer for peer in range(mask.bit_length()) if mask >> peer & 1]
            tma_load(
                state.block,
                state.warp,
                site,
                tensor_map,
                [*at, *(int(state.registers[slot].view(U16)[lanes][index]) for slot in offsets)],
                offset,
                barrier_offset,
                ranks,
                barrier_block.rank % 2 if pair else None,
            )

    return run


@semantics(r"st\.async\.weak\.shared::cluster\.mbarrier::complete_tx::bytes\.b32")
def _send(operands: Operands) -> Action:
    target, words, barrier = operands.address(0, U32), operands.reader(1, U32), operands.address(2, U32)
    site = operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        places = zip(target(state, lanes).tolist(), barrier(state, lanes).tolist())
        for addresses, data in zip(places, np.array(words(state)[lanes]).reshape(-1, 1).view(np.uint8)):
            (block, offset), (barrier_block, barrier_offset) = (
                cluster_place(state, x, site) for x in addresses
            )
            if block is not barrier_block:
                fix = "map both addresses to the same block"
                raise state.error(site, "st.async's target and mbarrier lie in different blocks", fix)
            mbarrier = block.mbarrier(state.warp, site, barrier_offset)
            block.shared.write(state.warp, np.array([offset]), data[None], site, mbarrier.completion())
            mbarrier.complete_bytes(state.warp, site, len(data))

    return run


@semantics(r"cp\.async\.bulk\.tensor\.([1-5])d\.global\.shared::cta()(?:\.tile)?\.bulk_group")
@semantics(
    r"cp\.reduce\.async\.bulk\.tensor\.([1-5])d\.global\.shared::cta\.(add|min|max)(?:\.tile)?\.bulk_group"
)
def _tensor_store(operands: Operands, rank: str, combine: str) -> Action:
    boxes, source, site = _boxes(operands, 0, rank), operands.address(1, U32), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        offsets = (source(state, lanes) - state.shared_base).tolist()
        for lane, (tensor_map, at), offset in zip(LANE_NUMBERS[lanes], boxes(state, lanes), offsets):
            tma_store(state.block, state.warp, site, tensor_map, at, offset, combine or None)
            # For the check between lanes, the copy is a read by the issuing lane until that lane has waited.
            chunks = tensor_map.shared_chunks(offset)
            access = SharedAccess(np.full_like(chunks, lane), chunks, CHUNK_BYTES, site, write=False)
            state.lane_order.access(state.warp, *access)
            state.storing.append((state.warp.bulk.issued, access))
        _note_issuers(state, state.warp.bulk, lanes)

    return run


@semantics(r"createpolicy\.fractional\.L2::evict_first\.b64")
def _policy(operands: Operands) -> Action:
    """Caches are not modelled, so any value will do."""
    target = operands.target(0, U64)
    return lambda state, lanes: state.set(target, np.zeros(LANES, U64), lanes)


@semantics(r"prefetch\.(?:tensormap|global\.L2)")
def _prefetch(operands: Operands) -> Action:
    """It gives the thread no value, so it may even come before `griddepcontrol.wait`."""
    operands.address(0, U64)
    return lambda state, lanes: None
