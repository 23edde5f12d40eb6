"""The frame of a running kernel, and where its buffers lie in shared memory."""

from collections.abc import Container, Sequence

import numpy as np
from xdsl.ir import Operation

from ...dialects import mbarrier, tile
from ..checker import POLL, READ, Actor, GlobalMemory, SharedBuffer, Site, Units, WarpClock
from ..routine import Frame, failure

Allocation = tile.AllocOp | mbarrier.AllocOp
BUFFER_ALIGNMENT = 1024  # The period of the widest swizzle.


class SharedPlan:
    """The offsets of a kernel's buffers: those in the IR if all are allocated, or else consecutive."""

    def __init__(self, kernel: Operation, size: int | None = None) -> None:
        allocations = [op for op in kernel.walk() if isinstance(op, Allocation)]
        written = {op: op.offset.data for op in allocations if op.offset}
        self.placed = size is not None and len(written) == len(allocations)
        self.offsets, self.size = (written, size or 0) if self.placed else _side_by_side(allocations)
        self.buffers = [SharedBuffer(op.label.data, offset, op.bytes) for op, offset in self.offsets.items()]
        for op, offset in self.offsets.items():
            if offset + op.bytes > self.size:
                raise failure(op, f"ends at byte {offset + op.bytes}, and its kernel has {self.size}")


def _side_by_side(allocations: list[Allocation]) -> tuple[dict[Allocation, int], int]:
    offsets, size = {}, 0
    for op in allocations:
        offsets[op] = size
        size += op.bytes + -op.bytes % BUFFER_ALIGNMENT
    return offsets, size


class BlockFrame(Frame):
    """One sequential program with its shared memory. The `async` level extends it with warps and peers.

    `polls` are the plain loads on which a loop spins, and which therefore acquire.
    """

    def __init__(
        self,
        plan: SharedPlan,
        shared: np.ndarray,
        memory: GlobalMemory,
        actor: Actor,
        polls: Container[Operation] = (),
    ) -> None:
        self.plan = plan
        self.shared = shared
        self.memory = memory
        self.polls = polls
        self._actor = actor

    @property
    def who(self) -> Sequence[WarpClock] | str:
        return str(self._actor.author)

    def actor(self, op: Operation) -> Actor:
        """The actor that makes the global memory access of `op`."""
        return self._actor

    def shared_of(self, op: Operation, peer: int | None) -> np.ndarray:
        """The bytes of this block's shared memory, or of a peer's."""
        if peer is not None:
            raise failure(op, "names a peer, which only a block of a host.launch can have")
        return self.shared

    def read(self, op: Operation, site: Site, place: np.ndarray | Units) -> None:
        """Check and record a plain read of global memory."""
        self.memory.note(self.actor(op), READ, site, place)

    def poll(self, op: Operation, site: Site, place: Units, surplus: int = 0, system: bool = False) -> None:
        """Check and record an atomic read."""
        actor, acquires = self.actor(op), not isinstance(op, tile.AtomicAccess) or op.acquires
        if self.memory.note(actor, POLL, site, place) and acquires:
            actor.acquire(self.memory.meet(place.addresses, surplus=surplus, system=system))
