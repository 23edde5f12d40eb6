"""The parts of the checker's reports, which say who did what, and where."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...errors import RaceError
from .clocks import Event, WarpClock


class Site(NamedTuple):
    """An operation and its place in the source, such as `Site("mbarrier.wait", "gemm.mlir:31:7")`."""

    what: str
    where: str

    @property
    def source(self) -> str:
        """The place in the program that was compiled, which all the instructions of one op share."""
        return self.where.partition("(PTX line")[0]


class Origin(NamedTuple):
    """A site as run by one warp. It names the block by rank, so that even a long launch has few origins."""

    rank: int
    warp: int
    role: str
    site: Site

    def describe(self, first_block: int) -> str:
        who = name_warps([self.warp], self.role, first_block + self.rank)
        return f"{self.site.what} at {self.site.where}, by {who}"


def name_warps(indices: Sequence[int], role: str, block: int) -> str:
    warps = f"warp{'s' if len(indices) > 1 else ''} {', '.join(map(str, indices))}"
    return f"{warps} ({role}) of block {block}" if role else f"{warps} of block {block}"


def origin_of(warp: WarpClock, site: Site) -> Origin:
    return Origin(warp.rank, warp.index, warp.role, site)


def describe(warp: WarpClock, site: Site) -> str:
    return origin_of(warp, site).describe(warp.block - warp.rank)


class Step(NamedTuple):
    """Something that a warp did."""

    warp: WarpClock
    site: Site
    event: Event

    def __str__(self) -> str:
        return describe(self.warp, self.site)


def report(headline: str, *facts: str, fix: str) -> str:
    """Format a report: what is wrong, a line for each operation involved, and the likely fix."""
    return "\n  ".join([headline, *facts, f"likely fix: {fix}"])


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def touched_in_flight(warp: WarpClock, site: Site, what: str, mma: Site) -> RaceError:
    """The report for registers, called `what`, that `site` uses while the MMA issued at `mma` owns them."""
    return RaceError(
        report(
            f"{what} is touched while an MMA is in flight on it",
            f"MMA: {describe(warp, mma)}",
            f"touched by: {describe(warp, site)}",
            fix="commit the MMA and wait for its group first",
        )
    )
