"""Places a schedule's temporary buffers in one allocation. Buffers with disjoint lifetimes share memory.

Actions run in order on one stream. A kernel that is launched early touches no memory until the previous
kernel has ended, so a buffer's bytes can be reused by the action after its last use. For the same reason a
result can hold temporaries until the first action that uses it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ..interpreter.views import ALLOCATION_ALIGNMENT
from .schedule import Action, DeviceBuffer, buffers_of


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
    taken = defaultdict[tuple[int, int], list[tuple[int, int]]](list)
    """For an allocation and an action, where each buffer that is then in it starts and ends."""
    places, size = dict[DeviceBuffer, tuple[int, int]](), 0
    for buffer in sorted((x for x in first if x in temporaries), key=lambda x: -x.bytes):
        life, length = range(first[buffer], last[buffer] + 1), buffer.bytes

        def gap(number: int, life: range = life, length: int = length) -> tuple[int, int]:
            return number, _first_gap(length, {x for index in life for x in taken.get((number, index), ())})

        gaps = (gap(number) for number, x in enumerate(results) if first.get(x, 0) >= life.stop)
        fitting = (x for x in gaps if x[1] + length <= results[x[0]].bytes)
        number, offset = places[buffer] = next(fitting, None) or gap(len(results))
        for index in life:
            taken[number, index].append((offset, offset + length))
        size = max(size, offset + length) if number == len(results) else size
    return places, size


def _first_gap(size: int, taken: Iterable[tuple[int, int]]) -> int:
    start = 0
    for offset, end in sorted(taken):
        if start + size <= offset:
            break
        start = max(start, -(-end // ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT)
    return start
