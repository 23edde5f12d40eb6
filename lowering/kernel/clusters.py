"""A block's position in its cluster. With a fallback, the cluster's size is known only at run time."""

from xdsl.ir import Operation

from ...dialects import warp
from ...hardware.tcgen05 import PAIR
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.integers import Int
from .walk import KernelWalk


def rank_of(walk: KernelWalk, op: Operation) -> Int:
    return Int.within(
        walk.emit, walk.emit("mov.u32", "%cluster_ctarank"), 0, warp.launch_of(op).cluster_size - 1
    )


def ranks_of(walk: KernelWalk, op: Operation) -> Int:
    launch = warp.launch_of(op)
    return Int.within(
        walk.emit, walk.emit("mov.u32", "%cluster_nctarank"), launch.least_cluster_size, launch.cluster_size
    )


def leader_of(walk: KernelWalk, op: Operation) -> Int:
    """The rank of the even block of this pair."""
    return (rank_of(walk, op) >> 1) * PAIR


def by_size(walk: KernelWalk, op: Operation, preferred: int, fallback: int) -> Int:
    whole = ranks_of(walk, op).compare("eq", warp.launch_of(op).cluster_size)
    return walk.number(preferred).select(whole, fallback)


def _mask(bits: Int) -> Word:
    return bits.half()


def _every(walk: KernelWalk, op: Operation, step: int) -> Int:
    """A mask with a bit for rank 0 and for every `step`th rank after it."""
    launch = warp.launch_of(op)
    sizes = launch.cluster_size, launch.least_cluster_size
    return by_size(walk, op, *(sum(1 << rank for rank in range(0, size, step)) for size in sizes))


def cluster_mask(walk: KernelWalk, op: Operation) -> Word:
    """The mask for a multicast to all the cluster's blocks."""
    return _mask(_every(walk, op, 1))


def pair_mask(walk: KernelWalk, op: Operation) -> Word:
    """The mask for a multicast to both blocks of this pair."""
    return _mask(walk.number(2**PAIR - 1) << leader_of(walk, op))


def half_mask(walk: KernelWalk, op: Operation) -> Word:
    """The mask for a multicast to this block's counterpart in every pair."""
    return _mask(_every(walk, op, PAIR) << divide(rank_of(walk, op), PAIR)[1])
