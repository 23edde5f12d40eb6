"""The threads of a role: a thread's own index, and which elements of a layout it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ...hardware.architectures import LANES
from ...hardware.layout import Digit, Layout, Point, offsets
from ..emitter import Emitter, Word
from ..numbers.division import divide
from ..numbers.integers import Int

ALL_LANES = -1  # The member mask of a warp-wide instruction.


@dataclass(frozen=True, eq=False)
class Threads:
    emit: Emitter
    count: int
    thread: Int
    """This thread's index in the role."""
    warp: Int
    """Its warp's index in the role, in a register that ptxas knows to be uniform across the warp."""
    barrier: Word
    """The named barrier at which the whole role synchronises."""

    @property
    def lane(self) -> Int:
        return self.thread & LANES - 1

    def first(self) -> Word:
        return self.thread.compare("eq", 0)

    def one_per_warp(self) -> Word:
        """A predicate for one fixed lane. Under `elect`, ptxas issues TMA with no loop over lanes."""
        if self.count > 1 and "elect.sync" in self.emit.features:
            return self.emit("elect.sync", ALL_LANES)
        return self.lane.compare("eq", 0)

    def one(self) -> Word:
        return self.emit.both(self.warp.compare("eq", 0), self.one_per_warp())

    def sync(self) -> None:
        if self.count == LANES:
            self.emit.do("bar.warp.sync", ALL_LANES)
        else:
            self.emit.do("bar.sync", self.barrier, self.count)

    def _digits(self, layout: Layout) -> list[tuple[Digit, Int]]:
        """This thread's value of each lane and warp digit."""

        def write() -> list[tuple[Digit, Int]]:
            values, weight = list[tuple[Digit, Int]](), 1
            # `Layout` merges a digit that spans both lanes and warps.
            for digit in Layout([], [*layout.lane, *layout.warp], []).lane:
                values.append((digit, divide(divide(self.thread, weight)[0], digit.extent)[1]))
                weight *= digit.extent
            return values

        return self.emit.once((self, layout.lane, layout.warp), write)

    def origin(self, layout: Layout, rank: int) -> Sequence[Int]:
        """The coordinates of this thread's first element."""

        def write() -> list[Int]:
            origin = [self.thread.like(0)] * rank
            for digit, value in self._digits(layout):
                if digit.axis is not None:
                    origin[digit.axis] += value * digit.stride
            return origin

        return self.emit.once((self, layout.lane, layout.warp, rank), write)

    def first_replica(self, layout: Layout) -> Word:
        """Whether no earlier thread holds the same elements."""
        return self.emit.both(
            *(value.compare("eq", 0) for digit, value in self._digits(layout) if digit.axis is None)
        )


class ThreadElements:
    """The part of a tile that one thread holds: element i is at `origin + points[i]`."""

    def __init__(self, threads: Threads, layout: Layout, shape: Sequence[int]) -> None:
        self.threads, self.layout, self.shape = threads, layout, shape
        self.origin = threads.origin(layout, len(shape))
        self.points: Sequence[Point] = offsets(layout.reg, len(shape))
        self.padded = [axis for axis, extent in enumerate(shape) if layout.covers(axis) > extent]

    def real(self, index: int) -> Word:
        """Whether an element is part of the tile, and not padding."""
        if not self.padded:
            return 1
        point = self.points[index]
        return self.threads.emit.both(
            *(self.origin[axis].shifted(point[axis]).compare("lt", self.shape[axis]) for axis in self.padded)
        )

    def owned(self) -> Word:
        """Whether this is the one thread that writes its elements."""
        return self.threads.first_replica(self.layout)

    def vectors(self, axis: int | None, most: int) -> list[list[int]]:
        """Group the elements into runs along `axis`, none of which mixes real elements with padding.

        Their length is the largest power of two, up to `most`, at whose multiples they can all start.
        """
        length = 1 if axis is None else self.layout.run(axis)
        if axis in self.padded:
            length |= self.shape[axis]
        length = min(length & -length, most)
        if axis is None or length == 1:
            return [[index] for index in range(len(self.points))]
        earlier = self.layout.reg[: [(d.axis, d.stride) for d in self.layout.reg].index((axis, 1))]
        step = prod(digit.extent for digit in earlier)
        starts = (index for index, point in enumerate(self.points) if point[axis] % length == 0)
        return [list(range(start, start + length * step, step)) for start in starts]
