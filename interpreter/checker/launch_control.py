"""Cluster launch control: a running cluster takes over clusters that have not started.

Clusters run one after another here, so the first could take them all. Instead each gets a few, from the end,
and is then refused: the hardware may refuse at any time, and a kernel must be right whichever it gets.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...errors import CheckError
from .clocks import Warp
from .reports import Site, describe, report

if TYPE_CHECKING:
    from .cluster import Block

ANSWER_BYTES = 16
MOST_CLAIMS = 4  # Enough for a ring of answers to wrap.
_GRANTED = 0x600D  # An answer is opaque. Here its second word says yes, and its last names the block.


class Unstarted:
    """The first blocks of a launch's clusters, in the order in which they start. Claims shorten it."""

    def __init__(self, firsts: Sequence[int], claimable: bool) -> None:
        self._firsts, self._claimable = firsts, claimable
        self._started, self._stop = 0, len(firsts)
        self._claims = 0
        self._refused: set[int] = set()  # The blocks that have seen a refusal.

    def __len__(self) -> int:
        return self._stop

    def __iter__(self) -> Iterator[int]:
        while self._started < self._stop:
            self._started, self._claims = self._started + 1, 0
            yield self._firsts[self._started - 1]

    def claim(self, warp: Warp, site: Site) -> np.ndarray:
        """The answer, as `uint8[1, 16]`."""
        if warp.block.number in self._refused:
            fix = "leave the loop at the first refusal"
            raise CheckError(report("a cluster is claimed after a refusal", describe(warp, site), fix=fix))
        words = np.zeros((1, ANSWER_BYTES // 4), np.uint32)
        if self._claimable and self._started < self._stop and self._claims < MOST_CLAIMS:
            self._stop, self._claims = self._stop - 1, self._claims + 1
            words[0, 1], words[0, -1] = _GRANTED, self._firsts[self._stop]
        return words.view(np.uint8)

    def claimed(self, block: Block, answer: bytes) -> int | None:
        """The first block of the cluster that an answer grants."""
        words = np.frombuffer(answer, np.uint32)
        if words[1] == _GRANTED:
            return int(words[-1])
        self._refused.add(block.number)
        return None


def claim_cluster(warp: Warp, site: Site, address: int, barrier: int, everywhere: bool) -> None:
    """Have the answer land at a shared offset and credit an mbarrier, in this block or in its cluster."""
    cluster = warp.block.cluster
    answer = cluster.launch.unstarted.claim(warp, site)
    for block in cluster.blocks if everywhere else [warp.block]:
        mbarrier = block.mbarrier(warp, site, barrier)
        block.shared.write(warp, np.array([address]), answer, site, mbarrier.completion())
        block.shared.require_fenced_reads(warp, np.array([address]), ANSWER_BYTES, site)
        mbarrier.complete_bytes(warp, site, ANSWER_BYTES)
