"""Runs generators in turn until all have finished or none can.

The order is fixed, so a report repeats. It does not matter to the verdict: that comes from the clocks.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ...errors import DeadlockError
from .clocks import Warp
from .reports import Site, report


class Wait(NamedTuple):
    """What a task yields to sleep until `ready()`. `explain()` says what is missing, should that never be."""

    warps: Sequence[Warp]
    site: Site
    ready: Callable[[], bool]
    explain: Callable[[], str]
    fix: str


Task: TypeAlias = Generator[Wait, None, None]


def run_tasks(tasks: Iterable[Task]) -> None:
    sleeping: dict[Task, Wait | None] = dict.fromkeys(tasks)
    while sleeping:
        moved = False
        for task, wait in list(sleeping.items()):
            if wait is None or wait.ready():
                moved = True
                sleeping[task] = next(task, None)
                if sleeping[task] is None:
                    del sleeping[task]
        if not moved:
            raise DeadlockError(_deadlock_report([wait for wait in sleeping.values() if wait and wait.warps]))


def _deadlock_report(waits: list[Wait]) -> str:
    """A line for each place where warps are stuck for the same reason."""
    places: dict[tuple[int, str, Site, str], list[int]] = {}
    for wait in waits:
        for warp in wait.warps:
            places.setdefault((warp.block.number, warp.role, wait.site, wait.explain()), []).append(
                warp.index
            )
    lines = []
    for (block, role, site, reason), warps in places.items():
        who = f"warp{'s' if len(warps) > 1 else ''} {', '.join(map(str, warps))}"
        who += f" ({role})" if role else ""
        lines.append(f"{site.what} at {site.where}, by {who} of block {block}: {reason}")
    fixes = dict.fromkeys(wait.fix for wait in waits)
    return report("deadlock: every warp that has not exited is waiting", *lines, fix="; or ".join(fixes))
