"""Caches the generated functions that make a callable's calls on torch tensors. `shortcut_code` writes them.

A form of call that is repeated gets a shortcut for exactly its sizes. If sizes keep changing, one that takes
any sizes is traced from the host plan. That one declines sizes that it has seen often, so that they get their
own, which is quicker and may replay a CUDA graph.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import repeat
from typing import Any

from .launcher import GpuCall
from .memo import CAPACITY, Picker, Ready, Recent, picker
from .shortcut_code import FREQUENT, MISSED, Shortcut, ShortcutWriter, TracedCall

__all__ = ["MISSED", "Shortcuts", "TracedCall"]

MAX_ALIKE = 12  # The most shortcuts that are tried for one call.
# Tracing a plan costs about as much as preparing a few calls, and a long plan's traces are less general.
LEAST_MISSES, LAUNCHES_PER_MISS = 2, 8

_SHAPE, _NONE = repeat("shape"), repeat(None)


class _Index(Recent[Sequence[Shortcut]]):
    """Finds shortcuts by a cheap summary of the arguments, and by those values that they hold constant."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._pickers = Recent[Picker](capacity)

    def key(self, summary: Hashable, given: Sequence[Any], fixed: Sequence[int] | None = None) -> Hashable:
        """`fixed` has the indices of the constant values. Without it, an unknown summary has the key None."""
        pick = self._pickers.get(summary)
        if pick is None and fixed is not None:
            pick = self._pickers.keep(summary, picker(fixed))
        return pick and (summary, pick(given))


class Shortcuts:
    """The shortcuts of one callable. They keep no tensor alive, and threads may share them."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._exact, self._any_size, self._misses = _Index(capacity), _Index(capacity), Recent[int]()
        self._guesses, self._leader = Recent[Shortcut](capacity), 0
        """The latest shortcut for each shape of the argument at the index `_leader`."""
        self._was_frequent = False

    @property
    def take_any_size(self) -> bool:
        return bool(self._any_size)

    def run(self, arguments: Sequence[Any], keywords: Mapping[str, Any] | None, grid: Any = None) -> Any:
        """Make the call and return its results, or return `MISSED`. `grid` is a tuple or a function."""
        given = (*arguments, *keywords.values()) if keywords else arguments
        if self._guesses:
            try:
                guess = self._guesses.get(shape := given[self._leader].shape)
            except (IndexError, AttributeError, TypeError, RuntimeError):
                guess = shape = None
            if guess and (result := guess(given, keywords, grid)) is not MISSED:
                return result
            try:
                alike = self._exact.get(self._exact.key(_shapes(given, grid), given), ())
            except (TypeError, RuntimeError):  # An argument cannot be hashed, or has an unusual `shape`.
                return MISSED
            for shortcut in alike:
                if shortcut is not guess and (result := shortcut(given, keywords, grid)) is not MISSED:
                    self._guesses.keep(shape, shortcut)
                    return result
        return self.run_any_size(given, keywords, grid) if self._any_size and not callable(grid) else MISSED

    def run_any_size(self, given: Sequence[Any], keywords: Mapping[str, Any] | None, grid: Any = None) -> Any:
        """`given` has the values of the keywords too, and `grid` is not a function."""
        try:
            alike = self._any_size.get(self._any_size.key(tuple(map(type, given)), given), ())
        except (TypeError, RuntimeError):
            return MISSED
        result = MISSED
        for shortcut in alike:
            if (result := shortcut(given, keywords, grid)) is not MISSED:
                break
        self._was_frequent = result is FREQUENT
        return MISSED if result is FREQUENT else result

    def add(
        self,
        ready: Ready,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any] | None = None,
        grid: Any = None,
        traced: TracedCall | None = None,
    ) -> None:
        """Note a call whose form has been seen before, and make it a shortcut if it can have one."""
        if (writer := _writer(ready, arguments, keywords, grid, traced, any_size=False)) is None:
            return
        given, fixed = writer.given, [n for n in writer.fixed if type(writer.given[n]) in (int, float)]
        try:
            alike = self._exact.get(key := self._exact.key(_shapes(given, grid), given, fixed), ())
        except (TypeError, RuntimeError):
            return
        if len(alike) < MAX_ALIKE:
            self._leader, shortcut = min(writer.arrays.values()), writer.shortcut()
            self._exact.keep(key, (shortcut, *alike))
            self._guesses.keep(given[self._leader].shape, shortcut)

    def add_new(
        self,
        ready: Ready,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any] | None = None,
        grid: Any = None,
    ) -> None:
        """Note a call of a new form. After a few of those, make a shortcut for any sizes."""
        if self._was_frequent or ready.specialise is None:
            return
        if (writer := _writer(ready, arguments, keywords, grid, None, any_size=True)) is None:
            return
        given = writer.given
        try:
            alike = self._any_size.get(
                key := self._any_size.key(tuple(map(type, given)), given, writer.fixed), ()
            )
        except (TypeError, RuntimeError):
            return
        misses = self._misses.keep(key, self._misses.get(key, 0) + 1)
        needed = LEAST_MISSES + len(writer.prepared.actions) // LAUNCHES_PER_MISS
        if misses > needed and len(alike) < MAX_ALIKE and writer.takes_any_size():
            self._misses[key] = 0
            self._any_size.keep(key, (*alike, writer.shortcut()))


def _shapes(given: Sequence[Any], grid: Any) -> Hashable:
    shapes = tuple(map(getattr, given, _SHAPE, _NONE))
    return (shapes, grid) if type(grid) is tuple else shapes


def _writer(
    ready: Ready,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any] | None,
    grid: Any,
    traced: TracedCall | None,
    any_size: bool,
) -> ShortcutWriter | None:
    """A shortcut must find each of the program's tensors among the caller's values, and return none."""
    if not isinstance(call := ready.call, GpuCall) or not call.prepared.only_torch:
        return None
    writer = ShortcutWriter(ready, call, arguments, keywords or {}, grid, traced, any_size)
    is_hidden = any(reach and n not in writer.arrays for n, reach in call.prepared.reaches.items())
    return None if is_hidden or call.prepared.returns_argument or not writer.arrays else writer
