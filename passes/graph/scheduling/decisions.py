"""What the scheduler chose for each kernel, and what else it could have: for `explain` and for autotuning."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ..plan import Kernel, Launch, Part, launches_in
from . import matmul, plain
from .search import Search
from .steps import Schedule, Timed

MAX_CANDIDATES = 6
CLOSE = 1.3  # The model seldom errs by more, so a candidate that is predicted this much slower is not tried.


class Decision(NamedTuple):
    kernel: Kernel
    chosen: Schedule
    search: Search

    def candidates(self) -> list[Schedule]:
        """The scheduler's own choice, and then others, the quickest first. All suit any `?` extents."""
        search = self.search.cautious()
        found = search.candidates(self.kernel)
        others = [*found, *_retiled(found[0], search)]
        distinct = {_outline(x): x for x in sorted(others, key=lambda x: -x.seconds)}
        distinct.pop(_outline(self.chosen), None)
        return [self.chosen, *sorted(distinct.values(), key=lambda x: x.seconds)][:MAX_CANDIDATES]


_RECORD = ContextVar[list[Decision] | None]("decisions", default=None)


@contextmanager
def recorded() -> Iterator[list[Decision]]:
    """A list that gets a decision for each kernel that is scheduled inside this context."""
    token = _RECORD.set(decisions := list[Decision]())
    try:
        yield decisions
    finally:
        _RECORD.reset(token)


def decided(kernel: Kernel, best: Schedule, search: Search) -> Schedule:
    """The schedule to use: the best, unless the option `candidate` asks for a runner-up that is close."""
    decision = Decision(kernel, best, search)
    if rank := search.options.candidate:
        close = [x for x in decision.candidates() if x.seconds <= CLOSE * best.seconds]
        decision = decision._replace(chosen=close[rank] if rank < len(close) else best)
    if (record := _RECORD.get()) is not None:
        record.append(decision._replace(search=search.cautious()))  # Let all that it has tried be freed.
    return decision.chosen


def _outline(schedule: Schedule) -> tuple[object, ...]:
    """What tells two schedules of one kernel apart."""
    return tuple(
        (*tiling.sizes.items(), tuple(tiling.grid), *tiling.overrides.items(), tiling.matmuls, kernel.splits)
        for launch in launches_in(x.step for x in schedule.steps)
        for kernel, tiling in launch.parts
    )


def _retiled(schedule: Schedule, search: Search) -> Iterator[Schedule]:
    """The same kernels, with other tiles for the one that takes longest."""
    longest = max(schedule.steps, key=lambda timed: timed.seconds)
    if (
        not isinstance(longest.step, Launch)
        or len(longest.step.parts) != 1
        or longest.step.parts[0].tiling.patch
    ):
        return
    part = longest.step.parts[0]
    if part.tiling.matmuls:
        others = matmul.other_tiles(part, search.target, search.options)
    else:
        others = _other_plain_tiles(part.kernel, search)
    for other in others:
        yield schedule._replace(steps=tuple(other if x is longest else x for x in schedule.steps))


def _other_plain_tiles(kernel: Kernel, search: Search) -> Iterator[Timed]:
    axes, work = search.sample.workload(kernel)
    times = {x: plain.seconds(work, x, search.target) for x in plain.choices(work, search.target)}
    for choice in sorted((x for x in times if not x.whole), key=times.__getitem__)[:MAX_CANDIDATES]:
        yield Timed(Launch((Part(kernel, plain.tiling_of(kernel, axes, work, choice)),)), times[choice])
