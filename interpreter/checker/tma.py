"""TMA (Tensor Memory Accelerator) loads and stores, for both the `async` and the `ptx` interpreter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...errors import CheckError
from ..elements import rounds_of
from ..tensor_map import CHUNK_BYTES, TensorMap
from .actors import READ
from .clocks import WarpClock
from .cluster import CheckedBlock
from .history import Units
from .reports import Site, describe, report

_COMBINERS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def tma_load(
    own: CheckedBlock,
    warp: WarpClock,
    site: Site,
    tensor_map: TensorMap,
    coordinates: Sequence[int],
    address: int,
    barrier: int,
    ranks: Iterable[int] | None = None,
    half: int | None = None,
) -> None:
    """Copy a box to shared offset `address`, and count its bytes on the mbarrier at offset `barrier`.

    This happens in each block of `ranks`, by default only in the warp's `own`. With `half`, the barrier is
    instead in block 0 or 1 of each such block's pair.
    """
    _check_faults(warp, site, tensor_map.fault(coordinates, address, store=False))
    cluster = own.cluster
    cluster.launch.addressed.check_available(warp, site, byte_bounds(tensor_map.array))
    chunks, data = tensor_map.shared_chunks(address), tensor_map.load(coordinates)
    # The warp's own block comes first. The completion of its mbarrier marks the end of the global read.
    ranks = [warp.rank] if ranks is None else sorted(ranks, key=warp.rank.__ne__)
    for rank in ranks:
        block = cluster.peer(warp, site, rank)
        owner = block if half is None else cluster.peer(warp, site, rank & ~1 | half)
        mbarrier = owner.mbarrier(warp, site, barrier)
        is_followed = rank == ranks[0] and cluster.launch.memory.follows(tensor_map.array)
        if is_followed and (box := tensor_map.part_read(coordinates)).size:
            cluster.launch.memory.note(cluster.actor(warp), READ, site, box, [mbarrier.completion()])
        block.shared.write(warp, chunks, data, site, mbarrier.completion())
        block.shared.require_fenced_reads(warp, chunks, CHUNK_BYTES, site)
        mbarrier.complete_bytes(warp, site, tensor_map.box_bytes)


def tma_store(
    block: CheckedBlock,
    warp: WarpClock,
    site: Site,
    tensor_map: TensorMap,
    coordinates: Sequence[int],
    address: int,
    combine: str | None = None,
) -> None:
    """Copy a box from shared offset `address`, in the warp's bulk queue. `combine` makes it a reduction."""
    _check_faults(warp, site, tensor_map.fault(coordinates, address, store=True))
    memory, actor = block.cluster.launch.addressed, block.cluster.actor(warp)
    read, written = warp.bulk.issue(), warp.bulk_writes.issue()
    targets, inside = tensor_map.store_targets(coordinates)
    targets, chunks = targets[inside], tensor_map.shared_chunks(address)[inside]
    data, dtype = block.shared.read(warp, chunks, CHUNK_BYTES, site, read), tensor_map.array.dtype
    if combine is None:
        memory.write(actor, targets, data, site, written)
        return

    for chosen in rounds_of(targets):  # The rows of a box may overlap in memory.

        def reduce(old: np.ndarray, new: np.ndarray = data[chosen]) -> np.ndarray:
            return _COMBINERS[combine](old.view(dtype), new.view(dtype)).view(np.uint8)

        memory.update(actor, Units(targets[chosen], CHUNK_BYTES), reduce, site, combine, event=written)


def _check_faults(warp: WarpClock, site: Site, fault: str | None) -> None:
    if fault:
        fix = "align the tile and its coordinates, or copy it without TMA"
        raise CheckError(report(f"TMA would fault with {fault}", describe(warp, site), fix=fix))
