"""TMA's im2col mode, in which the rows of a box are pixels that run on across an image's rows and images.

The array is [images, *spatial axes, channels]. A copy has the coordinates of its first pixel and channel,
and then an offset along each spatial axis, which chooses the tap and is added to every pixel's position.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_STEP = 8
_BITS = {1: 16, 2: 8, 3: 5}  # Of a corner and of an offset, by the number of spatial axes.


class Im2col(NamedTuple):
    """Along a spatial axis of extent n, the pixels go in steps from `lower` to `n - 1 + upper` at most."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def of(cls, numbers: Sequence[int]) -> "Im2col":
        count = len(numbers) // 3
        return cls(*(tuple(numbers[k * count : (k + 1) * count]) for k in range(3)))

    @property
    def numbers(self) -> tuple[int, ...]:
        return *self.lower, *self.upper, *self.steps

    def allows(self, offsets: Sequence[int] = ()) -> bool:
        """Whether the hardware's fields can hold all this, and these offsets."""
        if not (limit := 1 << _BITS.get(len(self.steps), 0) >> 1):
            return False
        corners = all(-limit <= x < limit for x in (*self.lower, *self.upper))
        return (
            corners
            and all(0 < x <= MAX_STEP for x in self.steps)
            and all(0 <= x < 2 * limit for x in offsets)
        )
