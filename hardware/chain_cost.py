"""The time of a chain of dependent kernels: launched one by one, or as the stages of one merged kernel.

A merged kernel pays a signal where separate ones pay a launch. While it waits, its ring buffers fill with the
next weights. But a stage has only one block on each multiprocessor, so any other work is slower there.
The constants were fitted to decoders and to a recurrence on an H200.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .cost import Rates

START = 4e-6  # A merged kernel clears its counters and takes its first tickets in this time.
SIGNAL = 1.8e-6  # From the end of one stage until the next has its first data.
AHEAD_BYTES = 20 * 2**20  # What the ring buffers of all the blocks hold.
DRAIN = 8e12  # The bytes a second at which the blocks multiply that by a vector.
SET_UP = 0.9e-6  # What a separate kernel with tensor cores spends on its barriers and tensor maps.
SLOWDOWN = {"matmul": 1.5, "plain": 4.0}


class Link(NamedTuple):
    """One kernel of a chain."""

    kind: Literal["streams", "matmul", "plain"]
    """A kernel `streams` a matrix if it multiplies that by a vector. A `matmul` uses the tensor cores."""
    seconds: float
    """Its work, without a launch and without the wait for its first data."""
    bytes: float
    waits: int = 1
    """The launches or signals that it adds. There is none if it can run beside the kernel before it."""


def separate_seconds(chain: Sequence[Link], rates: Rates) -> float:
    return sum(link.waits * rates.launch + SET_UP * (link.kind == "matmul") + link.seconds for link in chain)


def merged_seconds(chain: Sequence[Link], rates: Rates) -> float:
    seconds = ahead = 0.0
    for link in chain:
        ahead = min(ahead + link.waits * SIGNAL * rates.memory, AHEAD_BYTES)
        if link.kind == "streams":
            work = max((link.bytes - ahead) / rates.memory, link.bytes / DRAIN)
            ahead += work * rates.memory - link.bytes
        else:
            work = link.seconds * SLOWDOWN[link.kind]
        seconds += link.waits * SIGNAL + work
    return START + seconds
