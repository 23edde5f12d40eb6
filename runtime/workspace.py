"""Says where each of a schedule's buffers lies, relative to the *words* of a call.

Those are the address or the bits of each argument, the deferred scalars, and the addresses of the call's
allocations: one for each output, and one for all the temporaries.

Temporaries with disjoint lifetimes share memory. Actions run in order on one stream. A kernel that is
launched early touches no memory until the previous kernel has ended, so a buffer's bytes can be reused by the
action after its last use. For the same reason a result can hold temporaries until its first use.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from ..interpreter.views import ALLOCATION_ALIGNMENT
from .schedule import Action, BufferView, DeviceBuffer, LaunchSequence, buffers_of

Place = tuple[int, int]
"""The index of one of a call's words, and a number to add to it."""
FIXED = -1  # The index of a word that is always zero.


class CallMemory(NamedTuple):
    places: dict[DeviceBuffer, Place]
    outputs: list[DeviceBuffer]
    workspace_bytes: int | None
    """It is None if the call needs no workspace."""


def arrange(schedule: LaunchSequence, arguments: int, constant_address: Callable[[int], int]) -> CallMemory:
    """Sort the buffers into inputs, constants, outputs and temporaries, and say where each one is."""
    actions, start = schedule.effective(), arguments + len(schedule.deferred)
    used = {buffer for action in actions for buffer in buffers_of(action)}
    returned = dict.fromkeys(result.buffer for result in schedule.results if type(result) is BufferView)
    places = {x: (x.argument, 0) for x in (*used, *returned) if x.argument is not None}
    places |= {x: (FIXED, constant_address(x.constant)) for x in used if x.constant is not None}
    outputs = [buffer for buffer in returned if buffer not in places]
    places |= {buffer: (index, 0) for index, buffer in enumerate(outputs, start)}
    offsets, size = place(actions, used - places.keys(), outputs)
    places |= {buffer: (start + number, offset) for buffer, (number, offset) in offsets.items()}
    return CallMemory(places, outputs, size if len(outputs) in (x[0] for x in offsets.values()) else None)


def place(
    actions: Sequence[Action], temporaries: Collection[DeviceBuffer], results: Sequence[DeviceBuffer]
) -> tuple[dict[DeviceBuffer, tuple[int, int]], int]:
    """Give each temporary an allocation and an offset, the largest first. Also return the workspace's bytes.

    The allocations are numbered: first the results, and then the workspace.
    """
    first, last = dict[DeviceBuffer, int](), dict[DeviceBuffer, int]()
    for index, action in enumerate(actions):
        for buffer in buffers_of(action):
            first.setdefault(buffer, index)
            last[buffer] = index
    taken = defaultdict[tuple[int, int], dict[DeviceBuffer, tuple[int, int]]](dict)
    """For an allocation and an action, where each buffer that is then in it starts and ends."""
    places, size = dict[DeviceBuffer, tuple[int, int]](), 0
    for buffer in sorted((x for x in first if x in temporaries), key=lambda x: -x.bytes):
        life, length = range(first[buffer], last[buffer] + 1), buffer.bytes

        def gap(number: int, life: range = life, length: int = length) -> tuple[int, int]:
            others = {x: ends for index in life for x, ends in taken.get((number, index), {}).items()}
            return number, _first_gap(length, others.values())

        gaps = (gap(number) for number, x in enumerate(results) if first.get(x, 0) >= life.stop)
        fitting = (x for x in gaps if x[1] + length <= results[x[0]].bytes)
        number, offset = places[buffer] = next(fitting, None) or gap(len(results))
        for index in life:
            taken[number, index][buffer] = offset, offset + length
        size = max(size, offset + length) if number == len(results) else size
    return places, size


def _first_gap(size: int, taken: Iterable[tuple[int, int]]) -> int:
    start = 0
    for offset, end in sorted(taken):
        if start + size <= offset:
            break
        start = max(start, -(-end // ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT)
    return start
