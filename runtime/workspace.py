"""Places a schedule's temporary buffers in one allocation. Buffers with disjoint lifetimes share memory.

Actions run in order on one stream. A kernel that is launched early touches no memory until the previous
kernel has ended, so a buffer's bytes can be reused by the action after its last use.
"""

from collections.abc import Collection, Sequence

from ..interpreter.views import ALLOCATION_ALIGNMENT
from .schedule import Action, DeviceBuffer, buffers_of


def place(
    actions: Sequence[Action], temporaries: Collection[DeviceBuffer]
) -> tuple[dict[DeviceBuffer, int], int]:
    """Assign offsets by first fit. Return each temporary's offset, and the total size in bytes."""
    last_use = {buffer: index for index, action in enumerate(actions) for buffer in buffers_of(action)}
    offsets: dict[DeviceBuffer, int] = {}
    live: list[DeviceBuffer] = []
    for index, action in enumerate(actions):
        for buffer in buffers_of(action):
            if buffer in temporaries and buffer not in offsets:
                offsets[buffer] = _first_gap(buffer.bytes, sorted((offsets[x], x.bytes) for x in live))
                live.append(buffer)
        live = [buffer for buffer in live if last_use[buffer] > index]
    return offsets, max((offset + buffer.bytes for buffer, offset in offsets.items()), default=0)


def _first_gap(size: int, taken: Sequence[tuple[int, int]]) -> int:
    start = 0
    for offset, length in taken:
        if start + size <= offset:
            break
        start = max(start, -(-(offset + length) // ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT)
    return start
