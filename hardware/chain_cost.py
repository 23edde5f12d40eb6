"""The time of a chain of dependent kernels: launched one by one, or as the stages of one merged kernel.

A merged kernel pays a signal where separate ones pay a launch. While it waits, its ring buffers fill with the
next weights. But a stage has only one block on each multiprocessor, so any other work is slower there.
The constants were fitted to decoders, recurrences and plain chains of layers on an H200.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .cost import Rates

START = 4e-6  # A merged kernel clears its counters and takes its first tickets in this time.
SIGNAL = 1.8e-6  # From the end of one stage until the next has its first data.
AHEAD_BYTES = 20 * 2**20  # What the ring buffers of all the blocks hold.
SET_UP = 0.9e-6  # What a separate kernel with tensor cores spends on its barriers and tensor maps.
# A separate kernel that streams weights launches early, but the memory idles while its last blocks end.
EARLY, RAMP = 0.4e-6, 1.05
MATMUL_SLOWDOWN, PLAIN_SLOWDOWN = 1.5, 4.0


class Link(NamedTuple):
    """One kernel of a chain."""

    seconds: float
    """Its work, without a launch and without the wait for its first data."""
    tensor_cores: bool
    waits: int = 1
    """The launches or signals that it adds: 0 if it runs beside the kernel before it."""
    draining: float | None = None
    """If a stage would stream its matrices through the ring buffers, the time it takes to empty those."""


def separate_seconds(chain: Sequence[Link], rates: Rates) -> float:
    def seconds(link: Link) -> float:
        if link.draining is None:
            return link.waits * rates.launch + SET_UP * link.tensor_cores + link.seconds
        return link.waits * (rates.launch - EARLY) + link.seconds * RAMP

    return sum(map(seconds, chain))


def merged_seconds(chain: Sequence[Link], rates: Rates) -> float:
    seconds = ahead = 0.0  # The second is the memory's time for what the ring buffers hold.
    for link in chain:
        ahead = min(ahead + link.waits * SIGNAL, AHEAD_BYTES / rates.memory)
        if link.draining is None:
            work = link.seconds * (MATMUL_SLOWDOWN if link.tensor_cores else PLAIN_SLOWDOWN)
        else:
            work = max(link.seconds - ahead, link.draining)
            ahead += work - link.seconds
        seconds += link.waits * SIGNAL + work
    return START + seconds
