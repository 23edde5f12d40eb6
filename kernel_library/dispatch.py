"""Each function of the kernel library inspects its arguments, and chooses a kernel and constants."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec

from ..errors import ArgumentError
from ..frontend.capture import Outline, call_captured, is_captured, never_captured
from ..frontend.compile import for_arrays
from ..frontend.program import Program
from ..hardware.architectures import DEFAULT_ARCHITECTURE, Architecture, architecture
from ..hardware.dtypes import DTYPES
from ..passes.options import Options, are_extents
from ..runtime.arrays import Array, describe, library_of
from ..runtime.device import card_architecture
from ..runtime.memo import Memo, fingerprint

Parameters = ParamSpec("Parameters")

_OPTIONS = ("arch", "stages", "cluster", "blocks", "split", "warps", "exact", "watchdog", "trap")
_GIVEN: ContextVar[dict[str, Any]] = ContextVar("options")


@dataclass(frozen=True)
class KernelChoice:
    """A kernel, and the keywords to call it with."""

    kernel: Any
    keywords: dict[str, Any]
    pinned: dict[str, Any] = field(default_factory=dict)
    """Keywords that `.compile` overrides: a compiled program holds as constants the scalars that a call
    passes.
    """

    def names_of(self, values: list[Any]) -> list[str | None]:
        """Map each of the caller's values to the kernel's name for it.

        The list is empty unless the kernel takes each of the caller's arrays exactly once, unchanged.
        """
        passed = [(id(x), name) for name, x in self.keywords.items() if library_of(type(x))]
        names, given = dict(passed), [id(x) for x in values if library_of(type(x))]
        one_to_one = len(names) == len(passed) and sorted(names) == sorted(given)
        return [names.get(id(x)) for x in values] if one_to_one else []


class LibraryFunction(Generic[Parameters]):
    """A function of the kernel library. It takes the options of `wl.compile` as extra keywords."""

    __name__: str

    def __init__(self, choose: Callable[Parameters, KernelChoice]) -> None:
        functools.update_wrapper(self, choose)
        self._choose: Callable[..., KernelChoice] = choose
        self._signature = inspect.signature(choose)
        self._calls = Memo()

    def __repr__(self) -> str:
        return f"<warploom.kernels.{self.__name__}>"

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        if is_captured():
            return call_captured(self, arguments, keywords)
        key = fingerprint(arguments, keywords)
        ready = self._calls[key]
        if ready is None or not ready.holds():
            values = [*arguments, *keywords.values()]
            choice, options = self._chosen(arguments, keywords)
            ready = choice.kernel.prepare(**choice.keywords | options)
            self._calls.remember(key, ready, choice.names_of(values))
        return ready.call(arguments, keywords)

    @never_captured
    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """Compile a program that takes only the array arguments, with these dtypes and ranks, and gives the
        same results as a call.
        """
        choice, options = self._chosen(arguments, keywords)
        return choice.kernel.compile(**choice.keywords | choice.pinned | options)

    def trace(self, *arguments: Any, **keywords: Any) -> tuple[Any, dict[str, Any], list[Any]]:
        """Return the call's `tile` IR, its compile options and the program's arguments, like a kernel's
        `trace`.
        """
        choice, options = self._chosen(arguments, keywords)
        return choice.kernel.trace(**choice.keywords | options)

    def _outline(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Outline:
        """Outline the program that `compile` gives, since it returns exactly what a call returns."""
        choice, options = self._chosen(arguments, keywords)
        outline = choice.kernel._outline((), choice.keywords | choice.pinned | options)
        return outline._replace(positional=list(self._signature.parameters), unused=choice.pinned)

    def _chosen(
        self, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[KernelChoice, dict[str, Any]]:
        options = {name: keywords[name] for name in _OPTIONS if name in keywords}
        keywords = {name: value for name, value in keywords.items() if name not in options}
        options = for_arrays(options, [*arguments, *keywords.values()])
        try:
            self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        outer = _GIVEN.set(options)
        try:
            return self._choose(*arguments, **keywords), options
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        finally:
            _GIVEN.reset(outer)


def given() -> Options:
    """The options of the call whose kernel is being chosen."""
    return Options(**_GIVEN.get({}))


def target() -> Architecture:
    """The target of the call whose kernel is being chosen."""
    return architecture(given().arch or card_architecture() or DEFAULT_ARCHITECTURE)


def array(value: Any, name: str, least_rank: int = 0, floats: bool = False) -> Array:
    """Describe an argument, and refuse it unless it is an array of the required rank and dtype."""
    try:
        found = describe(value)
    except ArgumentError as error:
        raise ArgumentError(f"`{name}` {error}") from None
    if found is None:
        raise ArgumentError(
            f"`{name}` must be a NumPy, CuPy, torch or DLPack array, not {type(value).__name__}"
        )
    if len(found.shape) < least_rank:
        raise ArgumentError(f"`{name}` has the shape {found.shape}, but needs at least {least_rank} axes")
    if floats and not DTYPES[found.format].is_float:
        raise ArgumentError(f"`{name}` holds {DTYPES[found.format].numpy}; convert it to a float dtype")
    return found


def check_tile(tile: Any, lengths: tuple[int, ...] = (3,)) -> None:
    """Refuse a `tile` argument that is neither None nor a tuple of positive extents."""
    if tile is not None and not are_extents(tile, lengths):
        raise ArgumentError(
            f"`tile` is {tile!r}; give three positive extents M, N, K, such as (128, 256, 64)"
        )


def number(value: Any, name: str) -> float:
    try:
        return float(value + 0)
    except (TypeError, ValueError):
        raise ArgumentError(f"`{name}` must be a number, not {type(value).__name__}") from None
