"""Places a schedule's temporary buffers in one allocation, sharing memory between those that never meet.

Actions run in order on one stream. A kernel that starts early touches no memory until the one before it
has ended, so a buffer's bytes are free for the action after its last.
"""

from collections.abc import Collection, Sequence

from ..interpreter.views import ALLOCATION_ALIGNMENT
from .schedule import Action, Buffer, buffers_of


def place(actions: Sequence[Action], temporaries: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, by first fit, and the bytes that they need in all."""
    last_use = {buffer: index for index, action in enumerate(actions) for buffer in buffers_of(action)}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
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
