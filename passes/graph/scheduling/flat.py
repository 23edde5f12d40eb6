"""The schedule that walks an elementwise kernel's results in the order of memory, a vector to a thread.

A tile of short or odd rows is stored a few bytes at a time, and each such store takes a whole memory sector.
With one axis for all its elements, the kernel stores whole vectors whatever its shape. Reads that lie
otherwise become gathers, which is cheap if L1 serves them: a bias, a few channels, or the parts of a row.
"""

from collections.abc import Iterator
from itertools import zip_longest
from math import prod

from ....hardware.architectures import LANES, MAX_EXTENT, VECTOR_BYTES, WARPGROUP, Architecture
from ....hardware.cost import LINE_BYTES
from ....hardware.latencies import SECTOR_BYTES
from ..algebra.integers import unflatten
from ..algebra.nodes import INT, Axis, Read, index, is_call, known
from ..algebra.rewrite import has_loop, walk
from ..algebra.windows import innermost_first, window
from ..plan import Kernel, Launch, Part, PatchWork, Tiling
from . import patches
from .plain_cost import CONSTANTS
from .steps import Timed
from .workload import Access, Sample

ELEMENTS = 8  # Of each thread.
TILE = WARPGROUP * LANES * ELEMENTS
_DIVISION_SLOTS = 2  # By a constant.
_MISS_CYCLES = 0.7  # L1 takes in a sector from L2 in this time.


def _merged(kernel: Kernel, order: list[Axis], sample: Sample) -> Kernel:
    every = Axis(INT, order[-1].name, index(sample.points(order)))
    return kernel.over([every], dict(zip(order, unflatten(every, [x.extent for x in order]))))


def _is_contiguous(access: Read) -> bool:
    found = window(access, access.axes)
    return found is not None and known(found.dimensions[-1].stride) == 1 if access.axes else True


def _gather_cycles(access: Access, extents: dict[int, int], run: int) -> float:
    """L1's time for all of one warp's loads. An index that is not regular is taken to follow its axis.

    `extents` has the kernel's axes, innermost first.
    """
    strides, addresses = dict(zip_longest(access.axes, access.strides, fillvalue=1)), [0]
    for axis, extent in extents.items():
        step, count = strides.get(axis, 0) * access.size, min(extent, -(-TILE // len(addresses)))
        addresses = [first + number * step for number in range(count) for first in addresses]
    lines = len({x // LINE_BYTES for x in addresses[: LANES * run : run]})
    return lines * ELEMENTS + len({x // SECTOR_BYTES for x in addresses[:TILE]}) * _MISS_CYCLES / WARPGROUP


def tilings(kernel: Kernel, sample: Sample, target: Architecture) -> Iterator[Timed]:
    """Nothing unless the kernel is large, has fixed extents, and fills whole arrays that lie alike."""
    order = innermost_first(kernel.stores[0].place)[::-1]
    if len(order) < 2 or set(order) != set(kernel.axes) or any(map(has_loop, kernel.values)):
        return
    if kernel.writes_in_place or not TILE <= prod(known(x.extent) or 0 for x in order) <= MAX_EXTENT:
        return
    flat, (axes, work) = _merged(kernel, order, sample), sample.workload(kernel)
    if len(flat.accesses) != len(kernel.accesses) or any(x.indirect for x in work.accesses):
        return
    if not all(x.place.axes and _is_contiguous(x.place) for x in flat.stores):
        return
    extents = {axes.index(axis): sample(axis.extent) for axis in reversed(order)}
    run = min(VECTOR_BYTES // min(x.place.dtype.bytes for x in flat.stores), ELEMENTS)
    indices = (at for x in flat.accesses if not _is_contiguous(x) for at in x.operands)
    divisions = sum(is_call(x, "floordiv", "mod") for x in walk(indices))
    slots = CONSTANTS.setup + ELEMENTS * (sum(x.slots for x in work.arithmetic) + _DIVISION_SLOTS * divisions)
    cycles = 0.0
    for access, merged in zip(work.accesses, flat.accesses):
        if _is_contiguous(merged):
            slots, cycles = slots + CONSTANTS.access, cycles + 2 * access.size
        else:
            slots += ELEMENTS * (CONSTANTS.gather + access.gathers)
            cycles += _gather_cycles(access, extents, run)
    (every,), thread = (
        flat.axes,
        PatchWork(slots * CONSTANTS.issue, cycles, CONSTANTS.registers + ELEMENTS * 2, 1),
    )
    part = Part(flat, Tiling(1, [every], [], {every: TILE}, {every.name: 0}, patch=thread))
    yield Timed(Launch((part,)), patches.seconds(*part, sample, target))
