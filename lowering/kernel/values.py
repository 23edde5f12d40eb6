"""What a value of the `async` level is to one thread."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...hardware.formats import Format
from ..emitter import Emitter, Word
from ..numbers.elements import Element, Field, is_narrow, pack, unpack
from ..numbers.integers import Int


class Tile:
    """The elements that a thread holds of a register tile; a scalar is a tile of one.

    An element is computed when it is first needed. A chain of elementwise ops is thus emitted element by
    element rather than op by op, and its temporaries never take more than a few registers.
    """

    def __init__(self, format: Format, count: int, compute: Callable[[int], Element], depth: int = 0) -> None:
        self.format = format
        self.depth = depth
        """The length of the longest chain of tiles that this one is waiting on."""
        self._compute = compute
        self._elements: list[Element | None] = [None] * count

    @staticmethod
    def of(format: Format, elements: Sequence[Element]) -> "Tile":
        return Tile(format, len(elements), elements.__getitem__)

    def __len__(self) -> int:
        return len(self._elements)

    def __getitem__(self, index: int) -> Element:
        if (element := self._elements[index]) is None:
            element = self._elements[index] = self._compute(index)
        return element

    def elements(self) -> list[Element]:
        return [self[index] for index in range(len(self))]

    def at(self, index: int) -> Element:
        """Like indexing, but a scalar is the same at every index."""
        return self[index if len(self._elements) > 1 else 0]

    def settle(self, emit: Emitter, start: int, stop: int) -> None:
        """Emit all that some elements need, the rounding and packing of narrow floats included."""
        elements = [self[index] for index in range(start, min(stop, len(self)))]
        if is_narrow(self.format) and not all(isinstance(x, Field | int) for x in elements):
            words = pack(emit, elements, self.format)
            self._elements[start:stop] = [unpack(emit, words, i, self.format) for i in range(len(elements))]
        self.depth = 0


class View(NamedTuple):
    """An array in global memory. Strides count elements."""

    address: Word
    extents: tuple[Int, ...]
    strides: tuple[Int, ...]


Lowered = Tile | View | Int
"""An `Int` is where something lies: the address of a tensor map, or a place in shared memory.

A row of barriers counts bytes from the start of shared memory. A tile or its descriptor counts
16-byte chunks, as descriptors do.
"""
