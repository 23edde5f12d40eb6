"""A lower bound on the time that `plain_cost` gives a tiling. It is ten times quicker, and rules out most.

It takes a block's work to be spread evenly over its threads, in whole vectors and with no exchanges.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from math import prod

from ....hardware import cost
from ....hardware.architectures import LANES, Architecture
from ....hardware.latencies import MAX_RESIDENT_WARPS, SECTOR_BYTES
from ...tile.block_shape import BLOCK_ELEMENTS, plain_warps
from .plain_cost import CONSTANTS, TileSizes, latency_of, tiles_of, total_seconds
from .workload import Workload


@dataclass(slots=True)
class _Element:
    """The work for one element along some axes: in a single pass, and then in all the passes of a loop."""

    slots: list[float] = field(default_factory=lambda: [0, 0])
    bytes: list[float] = field(default_factory=lambda: [0, 0])
    registers: float = 0
    """What its loads take while they are in flight."""
    rows: int = 0
    """The accesses that run along axis 0, and skip memory if a tile does not cover that axis."""


class LowerBound:
    def __init__(self, work: Workload, target: Architecture) -> None:
        self.target, self.tiles, self.latency = target, tiles_of(work), latency_of(work)
        self.memory, self.extents = (
            work.footprint / cost.rates_of(target).memory,
            [x.extent for x in work.loops],
        )
        self.serial = [x.role == "serial" for x in work.loops], [x.role != "parallel" for x in work.loops]
        elements = defaultdict[tuple[int, ...], _Element](_Element)
        for x in work.arithmetic:
            for looped, passes in enumerate((1, x.passes)):
                elements[x.axes].slots[looped] += (x.slots + x.multiply_adds) * passes
        for x in work.accesses:
            own = elements[tuple(sorted(x.axes))]
            for looped, passes in enumerate((1, x.passes)):
                own.slots[looped] += (
                    CONSTANTS.access * x.size / x.vector + CONSTANTS.gather * x.gathers
                ) * passes
                own.bytes[looped] += 0 if x.row else x.size * passes
            own.registers += 0 if x.written else x.size / 4
            if x.axes[:1] == (0,) and x.strides[:1] == (1,) and not x.row:
                own.rows += all(stride >= self.extents[0] for stride in x.strides[1:2])
        self.elements = [(axes, prod(self.extents[x] for x in axes), own) for axes, own in elements.items()]

    def seconds(self, choice: TileSizes, steps: Sequence[int]) -> float:
        """`steps` has the number of tiles along each axis."""
        sizes, serial = choice.sizes, self.serial[choice.loops_over_either]
        largest = max([prod(map(sizes.__getitem__, tile)) for tile in self.tiles])
        if largest > BLOCK_ELEMENTS:
            return self.memory
        warps, slots, moved = plain_warps(largest), CONSTANTS.setup, 0.0
        registers, waits = CONSTANTS.registers, 0
        line = CONSTANTS.line / sizes[0] if sizes and self.extents[0] - sizes[0] >= SECTOR_BYTES else 0
        for axes, points, own in self.elements:
            size = tiles = rounds = 1
            for axis in axes:
                size *= sizes[axis]
                tiles *= steps[axis]
                if serial[axis]:
                    rounds *= steps[axis]
            held = size / (warps * LANES) if size > warps * LANES else 1
            slots += own.slots[rounds > 1] * held * rounds
            moved += (own.bytes[rounds > 1] + own.rows * line) * points / tiles * rounds
            if own.registers:
                registers, waits = registers + own.registers * held, rounds if rounds > waits else waits
        registers = min(registers, self.target.registers / (warps * LANES), self.target.thread_registers)
        resident = min(MAX_RESIDENT_WARPS, self.target.registers / (registers * LANES)) / warps
        blocks = prod(steps) // prod(compress(steps, serial))
        return total_seconds(
            self.target, blocks, warps, resident, slots, moved, waits * self.latency, self.memory
        )
