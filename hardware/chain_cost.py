"""The time of a chain of dependent kernels: launched one by one, or as the stages of one merged kernel.

A merged kernel pays a signal where separate ones pay a launch. While it waits, its ring buffers fill with the
next weights. But a stage has only one block on each multiprocessor, so any other work is slower there.
The constants were fitted to decoders and to a recurrence on an H200.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .cost import Rates

START = 4e-6  # A merged kernel clears its counters and takes its first tickets in this time.
SIGNAL = 2.0e-6  # From the end of one stage until the next has its first data.
AHEAD_BYTES = 20 * 2**20  # What the ring buffers of all the blocks hold.
DRAIN = 12e12  # The bytes a second at which they multiply what those buffers hold by a vector.
RAMP = (
    2.0e-6  # What a kernel that streams weights loses while the memory gets busy, and as its last blocks end.
)
SET_UP = 0.9e-6  # What a kernel with tensor cores spends on its barriers and tensor maps.
SLOWDOWN = {"matmul": 1.5, "plain": 4.0}


class Link(NamedTuple):
    """One kernel of a chain."""

    kind: Literal["streams", "matmul", "plain"]
    """A kernel `streams` a matrix if it multiplies that by a vector."""
    seconds: float
    """Its work, without a launch and without the wait for its first data."""
    bytes: float


def separate_seconds(chain: Sequence[Link], rates: Rates) -> float:
    extra = {"streams": RAMP, "matmul": SET_UP, "plain": 0}
    return sum(rates.launch + extra[link.kind] + link.seconds for link in chain)


def merged_seconds(chain: Sequence[Link], rates: Rates) -> float:
    seconds = ahead = 0.0
    for link in chain:
        ahead = min(ahead + SIGNAL * rates.memory, AHEAD_BYTES)
        if link.kind == "streams":
            work = max((link.bytes - ahead) / rates.memory, link.bytes / DRAIN)
            ahead += work * rates.memory - link.bytes
        else:
            work = link.seconds * SLOWDOWN[link.kind]
        seconds += SIGNAL + work
    return START + seconds
