"""The frame of a running kernel, and where its buffers lie in shared memory."""

import numpy as np
from xdsl.ir import Operation

from ...dialects import mbarrier, tile
from ..checker import Buffer
from ..routine import Frame, failure

Allocation = tile.AllocOp | mbarrier.AllocOp
BUFFER_ALIGNMENT = 1024  # The period of the widest swizzle.


class SharedPlan:
    """The offsets of a kernel's buffers: as written, once all are placed, and until then side by side."""

    def __init__(self, kernel: Operation, size: int | None = None) -> None:
        allocations = [op for op in kernel.walk() if isinstance(op, Allocation)]
        written = {op: op.offset.data for op in allocations if op.offset}
        self.placed = size is not None and len(written) == len(allocations)
        self.offsets, self.size = (written, size or 0) if self.placed else _side_by_side(allocations)
        self.buffers = [Buffer(op.label.data, offset, op.bytes) for op, offset in self.offsets.items()]
        for op, offset in self.offsets.items():
            if offset + op.bytes > self.size:
                raise failure(op, f"ends at byte {offset + op.bytes}, and its kernel has {self.size}")


def _side_by_side(allocations: list[Allocation]) -> tuple[dict[Allocation, int], int]:
    offsets, size = {}, 0
    for op in allocations:
        offsets[op] = size
        size += op.bytes + -op.bytes % BUFFER_ALIGNMENT
    return offsets, size


class Block(Frame):
    """One sequential program with its shared memory. The `async` level extends it with warps and peers."""

    def __init__(self, plan: SharedPlan, shared: np.ndarray) -> None:
        self.plan = plan
        self.shared = shared

    def shared_of(self, op: Operation, peer: int | None) -> np.ndarray:
        """The bytes of this block's shared memory, or of a peer's."""
        if peer is not None:
            raise failure(op, "names a peer, which only a block of a host.launch can have")
        return self.shared

    def storing(self, op: Operation, view: np.ndarray, index: tuple[np.ndarray, ...] | None = None) -> None:
        """Told before `op` writes all of `view`, or the elements at `index`."""
        if not view.flags.writeable:
            raise failure(op, "writes to a read-only array; pass a writable one, or write to a copy")
