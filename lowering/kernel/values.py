"""How one thread represents each value of the `async` level."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...hardware.dtypes import DType
from ..emitter import Emitter, Word
from ..numbers.elements import Element, Field, is_narrow, pack, unpack
from ..numbers.integers import Int


class ThreadTile:
    """The elements that a thread holds of a register tile; a scalar is a tile of one.

    An element is computed when it is first needed. A chain of elementwise ops is thus emitted element by
    element rather than op by op, and its temporaries never take more than a few registers.
    """

    def __init__(
        self,
        emit: Emitter,
        dtype: DType,
        elements: list[Any],
        compute: Callable[[int], Element] | None = None,
    ) -> None:
        """`compute` gives the elements that are None. Their instructions get the present source location."""
        self.emit, self.dtype, self._location = emit, dtype, emit.location
        self.depth = 0
        """The length of the longest chain of unevaluated tiles that this one depends on."""
        self._elements = elements
        self._compute: Any = compute

    def __len__(self) -> int:
        return len(self._elements)

    def __getitem__(self, index: int) -> Element:
        if (element := self._elements[index]) is None:
            emit = self.emit
            outer, emit.location = emit.location, self._location
            element = self._elements[index] = self._compute(index)
            emit.location = outer
        return element

    def elements(self) -> list[Element]:
        return [self[index] for index in range(len(self))]

    def at(self, index: int) -> Element:
        """Like indexing, but a scalar is the same at every index."""
        if len(self._elements) == 1:
            index = 0
        return self._elements[index] or self[index]

    def settle(self, start: int, stop: int) -> None:
        """Evaluate a range of elements, including the rounding and packing of narrow floats."""
        elements = [self[index] for index in range(start, min(stop, len(self)))]
        if is_narrow(self.dtype) and not all(isinstance(x, (Field, int)) for x in elements):
            words = pack(self.emit, elements, self.dtype)
            self._elements[start:stop] = [
                unpack(self.emit, words, i, self.dtype) for i in range(len(elements))
            ]
        self.depth = 0


class LoweredView(NamedTuple):
    """An array in global memory. Strides count elements."""

    address: Word
    extents: tuple[Int, ...]
    strides: tuple[Int, ...]


Lowered = ThreadTile | LoweredView | Int
"""An `Int` here is a location: the address of a tensor map, or an offset in shared memory.

The offset of an array of barriers is in bytes. That of a tile or its descriptor is in 16-byte chunks, which
is the unit that descriptors use.
"""
