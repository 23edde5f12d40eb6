"""Who did what, and where: the vocabulary of the checker's reports."""

from __future__ import annotations

from typing import NamedTuple

from ...errors import RaceError
from .clocks import Warp


class Site(NamedTuple):
    """An operation and its place in the source, such as `Site("mbarrier.wait", "gemm.mlir:31:7")`."""

    what: str
    where: str


class Origin(NamedTuple):
    """A site as one warp ran it. Blocks go by rank, so that a launch has few origins however long it runs."""

    rank: int
    warp: int
    role: str
    site: Site

    def describe(self, first_block: int) -> str:
        role = f" ({self.role})" if self.role else ""
        who = f"warp {self.warp}{role} of block {first_block + self.rank}"
        return f"{self.site.what} at {self.site.where}, by {who}"


def origin_of(warp: Warp, site: Site) -> Origin:
    return Origin(warp.block.rank, warp.index, warp.role, site)


def describe(warp: Warp, site: Site) -> str:
    return origin_of(warp, site).describe(warp.block.number - warp.block.rank)


def report(headline: str, *facts: str, fix: str) -> str:
    """The one shape of every report: what is wrong, a line for each party, and the likely fix."""
    return "\n  ".join([headline, *facts, f"likely fix: {fix}"])


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def touched_in_flight(warp: Warp, site: Site, what: str, mma: Site) -> RaceError:
    """The report for registers, called `what`, that `site` uses while the MMA issued at `mma` owns them."""
    return RaceError(
        report(
            f"{what} is touched while an MMA is in flight on it",
            f"MMA: {describe(warp, mma)}",
            f"touched by: {describe(warp, site)}",
            fix="commit the MMA and wait for its group first",
        )
    )
