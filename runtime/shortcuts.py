"""Caches the generated functions that make a callable's calls on torch tensors. `shortcut_code` writes them.

A form of call that is repeated gets a shortcut for exactly its sizes. If sizes keep changing, one that takes
any sizes is traced from the host plan. That one declines sizes that it has seen often, so that they get their
own, which is quicker and may replay a CUDA graph.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from .launcher import GpuCall
from .memo import CAPACITY, Ready, Recent
from .shortcut_code import FREQUENT, MISSED, Shortcut, ShortcutWriter, TracedCall

__all__ = ["MISSED", "Shortcuts", "TracedCall"]

MAX_ALIKE = 12  # The most shortcuts with one key, and the most families of each kind.
# Tracing a plan costs about as much as preparing a few calls, and a long plan's traces are less general.
LEAST_MISSES, LAUNCHES_PER_MISS = 2, 8

Features = Mapping[str, Hashable]
"""Expressions of a call's `given` and `grid`, and the values that a shortcut requires of them."""


class _Family:
    """Shortcuts that have the same features, by the values of those few that tell them apart."""

    __slots__ = "chosen", "key", "table"

    def __init__(self, chosen: Sequence[str], capacity: int) -> None:
        self.chosen, self.table = chosen, Recent[Sequence[tuple[Shortcut, Features]]](capacity)
        source = f"lambda given, grid: ({', '.join(chosen)})" if chosen else "None"
        self.key: Callable[[Sequence[Any], Any], Hashable] | None = eval(source, {"__name__": __name__})

    def _key_of(self, features: Features) -> Hashable:
        values = tuple(features[name] for name in self.chosen)
        return values[0] if len(values) == 1 else values or None

    def alike(self, features: Features) -> Sequence[tuple[Shortcut, Features]]:
        return self.table.get(self._key_of(features), ())

    def put(self, shortcut: Shortcut, features: Features) -> None:
        self.table.keep(self._key_of(features), ((shortcut, features), *self.alike(features)))

    def telling_apart(self, features: Features) -> "_Family":
        """Return this family, or a copy whose key separates these features from others that shared it."""
        for _, other in self.alike(features)[:1]:
            if name := next((name for name, value in features.items() if other[name] != value), None):
                finer = _Family((*self.chosen, name), self.table.capacity)
                for entries in [*self.table.values()]:
                    for entry in reversed(entries):
                        finer.put(*entry)
                return finer
        return self


class Shortcuts:
    """The shortcuts of one callable. They keep no tensor alive, and threads may share them."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity, self._misses, self._was_frequent = capacity, Recent[int](), False
        self._exact, self._any_size = Recent[_Family](), Recent[_Family]()
        """The families, by the expressions of their features."""
        self._families: Sequence[_Family] = ()
        self._counts: dict[int, int] = {}

    @property
    def take_any_size(self) -> bool:
        return bool(self._any_size)

    def run(self, arguments: Sequence[Any], keywords: Mapping[str, Any] | None, grid: Any = None) -> Any:
        """Make the call and return its results, or return `MISSED`. `grid` is a tuple or a function."""
        given = (*arguments, *keywords.values()) if keywords else arguments
        for family in self._families:
            key = family.key
            try:
                alike = family.table.get(key and key(given, grid), ())
            except (IndexError, AttributeError, TypeError, RuntimeError):  # The call has another form.
                continue
            for shortcut, _ in alike:
                if (result := shortcut(given, keywords, grid)) is not MISSED:
                    if result is not FREQUENT:
                        return result
                    self._was_frequent = True
                    return MISSED
        self._was_frequent = False
        return MISSED

    def add(
        self,
        ready: Ready,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any] | None = None,
        grid: Any = None,
        traced: TracedCall | None = None,
        is_new: bool = False,
    ) -> None:
        """Note a call that `run` missed. `is_new` says that its form has not been seen before.

        A shortcut must find each of the program's tensors among the caller's values, and return none of them.
        """
        if not isinstance(call := ready.call, GpuCall) or (is_new and ready.specialise is None):
            return
        if (prepared := call.prepared).only_torch and not prepared.returns_argument:
            writer = ShortcutWriter(ready, call, arguments, keywords or {}, grid, traced, any_size=is_new)
            self.add_written(writer)

    def add_written(self, writer: ShortcutWriter) -> None:
        """Make the writer's shortcut, if it can have one. One for any sizes waits for a few misses."""
        if (writer.any_size and self._was_frequent) or not writer.is_possible():
            return
        features, families = writer.features(), self._any_size if writer.any_size else self._exact
        try:
            hash((*features.values(),))
        except TypeError:
            return
        names = tuple(features)
        if writer.any_size:
            misses = self._misses.keep(names, self._misses.get(names, 0) + 1)
            if misses <= LEAST_MISSES + len(writer.prepared.actions) // LAUNCHES_PER_MISS:
                return
            self._misses[names] = LEAST_MISSES
        if names not in families and len(families) >= MAX_ALIKE:
            return
        family = (families.get(names) or _Family((), self._capacity)).telling_apart(features)
        if len(family.alike(features)) < MAX_ALIKE:
            family.put(writer.shortcut(self._counts), features)
        families[names] = family
        self._families = (*self._exact.values(), *self._any_size.values())
