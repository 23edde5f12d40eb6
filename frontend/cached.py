"""Looks a program or a kernel up in the disk cache.

The key omits whatever cannot change the code: comments, spacing, value names and source locations. Error
messages do quote locations, so an entry lists the locations of the source that created it. On a hit, each is
replaced with the corresponding location in the current source.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from ..passes.analysis.flow import ops_of
from ..passes.analysis.structure import Digester, places_of, structure_of
from ..passes.options import Options
from ..runtime import archive, cache
from ..runtime.plan import CompiledPlan, PlanRegion, PlanStep


class Entry(NamedTuple):
    key: str
    places: Sequence[str]
    """The source's locations. Those of two sources with the same key correspond one to one."""

    @classmethod
    def of(cls, source: ModuleOp, options: Options) -> "Entry":
        places, sharing = places_of(ops := ops_of(source))
        # Messages quote the names of a function's arguments.
        names = tuple(x.name_hint for op in ops if isinstance(op, FuncOp) and op.body.blocks for x in op.args)
        digest = Digester().digest((replace(options, autotune=False), names, sharing, structure_of(ops)))
        return cls(cache.key("program", digest), places)

    def fetch(self) -> CompiledPlan | None:
        try:
            plan, notes = archive.unpack(cache.fetch(self.key) or b"")
        except archive.UnreadableError:
            return None
        return relocated(plan, notes["places"], self.places) if notes.get("key") == self.key else None

    def store(self, plan: CompiledPlan) -> None:
        if cache.capacity():
            cache.store(self.key, archive.pack(plan, {"key": self.key, "places": self.places}))


def relocated(plan: CompiledPlan, old: Sequence[str], new: Sequence[str]) -> CompiledPlan:
    """Return the plan with each location in `old` replaced by the corresponding one in `new`."""
    if old == new:
        return plan
    places = dict(zip(old, new))
    files = "|".join(map(re.escape, sorted({place.rsplit(":", 2)[0] for place in places})))
    pattern = re.compile(rf"(?:{files}):\d+:\d+|<unknown>")
    move = partial(pattern.sub, lambda match: places.get(match[0], match[0]))
    kernels = [kernel._replace(messages=list(map(move, kernel.messages))) for kernel in plan.kernels]
    return plan._replace(kernels=kernels, body=_relocated_region(plan.body, move))


def _relocated_region(region: PlanRegion, move: Callable[[str], str]) -> PlanRegion:
    return region._replace(steps=[_relocated_step(step, move) for step in region.steps])


def _relocated_step(step: PlanStep, move: Callable[[str], str]) -> PlanStep:
    moved = {name: move(step.details[name]) for name in step.details.keys() & {"at", "message"}}
    if "places" in step.details:
        moved |= {"places": list(map(move, step.details["places"]))}
    if not moved and not step.regions:
        return step
    regions = [_relocated_region(inner, move) for inner in step.regions]
    return step._replace(details=step.details | moved, regions=regions)
