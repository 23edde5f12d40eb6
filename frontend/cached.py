"""A source's entry in the disk cache.

The key leaves out what cannot change the code: comments, spacing, the names of values, and where the source
is. Messages do quote locations, so an entry lists those of the source that made it, and a hit trades each for
its counterpart in the source at hand.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from ..dialects.location import where
from ..dialects.writer import write
from ..passes.options import Options
from ..runtime import archive, cache
from ..runtime.plan import Plan, Region


class Entry:
    def __init__(self, source: ModuleOp, options: Options) -> None:
        numbers: dict[str, int] = {}
        # Which ops share a location is in the key, so that the locations of two sources pair off.
        sharing = [numbers.setdefault(where(op), len(numbers)) for op in source.walk()]
        self.places = list(numbers)
        with _anonymous(source):
            self.key = cache.key("program", repr(options), str(sharing), write(source, generic=True))

    def fetch(self) -> Plan | None:
        try:
            plan, notes = archive.unpack(cache.fetch(self.key) or b"")
        except archive.UnreadableError:
            return None
        if notes.get("key") != self.key:
            return None
        return (
            plan if notes["places"] == self.places else _moved(plan, dict(zip(notes["places"], self.places)))
        )

    def store(self, plan: Plan) -> None:
        cache.store(self.key, archive.pack(plan, {"key": self.key, "places": self.places}))


@contextmanager
def _anonymous(module: ModuleOp) -> Iterator[None]:
    """Hide the names of all values but functions' arguments, which messages quote."""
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


def _moved(plan: Plan, places: dict[str, str]) -> Plan:
    files = "|".join(re.escape(file) for file in {place.rsplit(":", 2)[0] for place in places})
    pattern = re.compile(rf"(?:{files}):\d+:\d+|<unknown>")
    move = partial(pattern.sub, lambda match: places.get(match[0], match[0]))
    kernels = [kernel._replace(messages=list(map(move, kernel.messages))) for kernel in plan.kernels]
    _move_steps(plan.body, move)
    return plan._replace(kernels=kernels)


def _move_steps(region: Region, move: Callable[[str], str]) -> None:
    for step in region.steps:
        for name in step.details.keys() & {"at", "message"}:
            step.details[name] = move(step.details[name])
        for inner in step.regions:
            _move_steps(inner, move)
