"""Cluster launch control, with which a running cluster cancels unstarted clusters and takes their work.

Clusters start one after another here, so the first could cancel all the others. Instead each gets a few from
the end of the grid, and is then refused. The hardware may refuse at any time, and a kernel must be correct
whichever clusters it gets.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import CheckError
from .clocks import WarpClock
from .reports import Site, describe, report

RESPONSE_BYTES = 16
MAX_CANCELLATIONS = 4  # Enough for a ring buffer of responses to wrap.
# A response is opaque. Here its second word marks success, and its last word names the block.
_GRANTED = 0x600D


class Unstarted:
    """The first block of each of a launch's clusters, in starting order. Cancellations shorten the list."""

    def __init__(self, firsts: Sequence[int], cancellable: bool) -> None:
        self._firsts, self._cancellable = firsts, cancellable
        self._started, self._stop = 0, len(firsts)
        self._cancellations: Counter[int] = Counter()  # The count for each block.
        self._refused: set[int] = set()  # The blocks that have seen a refusal.

    def __len__(self) -> int:
        return self._stop

    def __iter__(self) -> Iterator[int]:
        while self._started < self._stop:
            self._started += 1
            yield self._firsts[self._started - 1]

    def try_cancel(self, warp: WarpClock, site: Site) -> np.ndarray:
        """The response, as `uint8[1, 16]`."""
        if warp.block in self._refused:
            fix = "leave the loop at the first refusal"
            raise CheckError(report("a cluster is claimed after a refusal", describe(warp, site), fix=fix))
        words = np.zeros((1, RESPONSE_BYTES // 4), np.uint32)
        if (
            self._cancellable
            and self._started < self._stop
            and self._cancellations[warp.block] < MAX_CANCELLATIONS
        ):
            self._stop -= 1
            self._cancellations[warp.block] += 1
            words[0, 1], words[0, -1] = _GRANTED, self._firsts[self._stop]
        return words.view(np.uint8)

    def query_cancel(self, block: int, response: bytes) -> int | None:
        """The first block of the cluster that a response cancelled, or None for a refusal."""
        words = np.frombuffer(response, np.uint32)
        if words[1] == _GRANTED:
            return int(words[-1])
        self._refused.add(block)
        return None
