"""Give every buffer and barrier an offset in shared memory.

The compiler's own buffers share memory when their live ranges do not overlap. The author's buffers never do.
"""

from dataclasses import dataclass

from ...dialects import host
from ...dialects.definition import Number
from ...dialects.levels import architecture_of
from ...dialects.location import refuse
from ..analysis.memory import place_buffers
from ..rewriting import LaunchPass


@dataclass(frozen=True)
class AllocateShared(LaunchPass):
    """Assign byte offsets. The compiler's buffers share memory when their live ranges do not overlap."""

    name = "async-allocate-shared"

    def rewrite(self, launch: host.LaunchOp) -> None:
        (offsets, size), limit = place_buffers(launch), architecture_of(launch).shared_bytes
        if size > limit:
            largest = max(offsets, key=lambda buffer: buffer.bytes)
            raise refuse(
                largest,
                f"the kernel needs {size} bytes of shared memory, {largest.bytes} of them for this tile, "
                f"and a block has {limit}; use smaller tiles or fewer stages",
            )
        for buffer, offset in offsets.items():
            buffer.offset = Number(offset)
        launch.shared = Number(size)
        launch.stages = None
