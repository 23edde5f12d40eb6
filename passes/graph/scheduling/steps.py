"""A schedule: the launches that compute one kernel, with the time that they are predicted to take."""

from collections.abc import Iterable
from typing import NamedTuple

from ..plan import Launch, Variants


class Timed(NamedTuple):
    step: Launch | Variants
    seconds: float


class Schedule(NamedTuple):
    steps: tuple[Timed, ...]
    doubt: float = 0
    """Seconds that count against it in a comparison, beyond those that are predicted."""

    @classmethod
    def joining(cls, schedules: Iterable["Schedule"]) -> "Schedule":
        """One after another. What several of them would store is stored once."""
        steps, doubt = list[Timed](), 0.0
        for schedule in schedules:
            steps += [x for x in schedule.steps if all(x.step != other.step for other in steps)]
            doubt += schedule.doubt
        return cls(tuple(steps), doubt)

    @property
    def seconds(self) -> float:
        return sum(timed.seconds for timed in self.steps) + self.doubt
