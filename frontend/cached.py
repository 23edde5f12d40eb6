"""Looks a source program up in the disk cache.

The key omits whatever cannot change the code: comments, spacing, value names and source locations. Error
messages do quote locations, so an entry lists the locations of the source that created it. On a hit, each is
replaced with the corresponding location in the current source.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from ..dialects.location import where
from ..dialects.writer import write
from ..passes.options import Options
from ..runtime import archive, cache
from ..runtime.plan import CompiledPlan, PlanRegion
from .levels import Levels


def plan_of(levels: Levels) -> CompiledPlan:
    """Return the source's plan from the cache, or else compile it and store it there."""
    entry = Entry(levels.source, levels.options)
    if (plan := entry.fetch()) is None:
        entry.store(plan := levels.plan())
    return plan


class Entry:
    def __init__(self, source: ModuleOp, options: Options) -> None:
        numbers: dict[str, int] = {}
        # The key records which ops share a location, so two sources' locations correspond one to one.
        sharing = [numbers.setdefault(where(op), len(numbers)) for op in source.walk()]
        self.places = list(numbers)
        with _anonymous(source):
            self.key = cache.key(
                "program", repr(replace(options, autotune=False)), str(sharing), write(source, generic=True)
            )

    def fetch(self) -> CompiledPlan | None:
        try:
            plan, notes = archive.unpack(cache.fetch(self.key) or b"")
        except archive.UnreadableError:
            return None
        if notes.get("key") != self.key:
            return None
        return (
            plan
            if notes["places"] == self.places
            else _relocated(plan, dict(zip(notes["places"], self.places)))
        )

    def store(self, plan: CompiledPlan) -> None:
        cache.store(self.key, archive.pack(plan, {"key": self.key, "places": self.places}))


@contextmanager
def _anonymous(module: ModuleOp) -> Iterator[None]:
    """Temporarily hide all value names except those of function arguments, which messages quote."""
    values = [result for op in module.walk() for result in op.results]
    values += [
        x for block in module.walk_blocks() if not isinstance(block.parent_op(), FuncOp) for x in block.args
    ]
    names = [value.name_hint for value in values]
    for value in values:
        value.name_hint = None
    try:
        yield
    finally:
        for value, name in zip(values, names):
            value.name_hint = name


def _relocated(plan: CompiledPlan, places: dict[str, str]) -> CompiledPlan:
    files = "|".join(re.escape(file) for file in {place.rsplit(":", 2)[0] for place in places})
    pattern = re.compile(rf"(?:{files}):\d+:\d+|<unknown>")
    move = partial(pattern.sub, lambda match: places.get(match[0], match[0]))
    kernels = [kernel._replace(messages=list(map(move, kernel.messages))) for kernel in plan.kernels]
    _relocate_steps(plan.body, move)
    return plan._replace(kernels=kernels)


def _relocate_steps(region: PlanRegion, move: Callable[[str], str]) -> None:
    for step in region.steps:
        for name in step.details.keys() & {"at", "message"}:
            step.details[name] = move(step.details[name])
        for inner in step.regions:
            _relocate_steps(inner, move)
