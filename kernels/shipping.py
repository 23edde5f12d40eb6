"""What the shipped functions share: each looks at its arguments, and chooses a kernel and its constants."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec

from ..errors import ArgumentError
from ..frontend.program import Program
from ..hardware.architectures import DEFAULT_ARCHITECTURE, Architecture, architecture
from ..hardware.formats import FORMATS
from ..passes.options import Options, are_extents
from ..runtime.arrays import Array, describe, library_of
from ..runtime.device import card_architecture
from ..runtime.memo import Memo, fingerprint

Parameters = ParamSpec("Parameters")

_OPTIONS = ("arch", "stages", "cluster", "blocks", "split", "warps", "exact", "watchdog")
_GIVEN: ContextVar[dict[str, Any]] = ContextVar("options")


@dataclass(frozen=True)
class Choice:
    """A kernel, and the keywords to call it with."""

    kernel: Any
    keywords: dict[str, Any]
    pinned: dict[str, Any] = field(default_factory=dict)
    """Other keywords for `.compile`, whose program holds as a constant what a call passes as a scalar."""

    def names_of(self, values: list[Any]) -> list[str | None]:
        """The kernel's name for each of the caller's arrays, if it takes each once and as it is."""
        passed = [(id(x), name) for name, x in self.keywords.items() if library_of(type(x))]
        names, given = dict(passed), [id(x) for x in values if library_of(type(x))]
        one_to_one = len(names) == len(passed) and sorted(names) == sorted(given)
        return [names.get(id(x)) for x in values] if one_to_one else []


class Shipped(Generic[Parameters]):
    """A function that returns a new array. Beside its own parameters it takes the options of `wl.compile`."""

    __name__: str

    def __init__(self, choose: Callable[Parameters, Choice]) -> None:
        functools.update_wrapper(self, choose)
        self._choose: Callable[..., Choice] = choose
        self._signature = inspect.signature(choose)
        self._calls = Memo()

    def __repr__(self) -> str:
        return f"<warploom.kernels.{self.__name__}>"

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        key = fingerprint(arguments, keywords)
        ready = self._calls[key]
        if ready is None or not ready.holds():
            values = [*arguments, *keywords.values()]
            choice, options = self._chosen(arguments, keywords)
            ready = choice.kernel.prepare(**choice.keywords | options)
            self._calls.remember(key, ready, choice.names_of(values))
        return ready.call()

    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """A program that takes the array arguments, of these formats and ranks, and returns the same."""
        choice, options = self._chosen(arguments, keywords)
        return choice.kernel.compile(**choice.keywords | choice.pinned | options)

    def trace(self, *arguments: Any, **keywords: Any) -> tuple[Any, dict[str, Any], list[Any]]:
        """As a kernel's `trace`: the call's `tile` IR, the options for that, and the program's arguments."""
        choice, options = self._chosen(arguments, keywords)
        return choice.kernel.trace(**choice.keywords | options)

    def _chosen(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Choice, dict[str, Any]]:
        options = {name: keywords.pop(name) for name in _OPTIONS if name in keywords}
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
    """The description of an argument that must be an array."""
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
    if floats and not FORMATS[found.format].is_float:
        raise ArgumentError(f"`{name}` holds {FORMATS[found.format].numpy}; convert it to a float format")
    return found


def check_tile(tile: Any, lengths: tuple[int, ...] = (3,)) -> None:
    """Refuse a `tile` that is given, but is no block's extents."""
    if tile is not None and not are_extents(tile, lengths):
        raise ArgumentError(
            f"`tile` is {tile!r}; give three positive extents M, N, K, such as (128, 256, 64)"
        )


def number(value: Any, name: str) -> float:
    try:
        return float(value + 0)
    except (TypeError, ValueError):
        raise ArgumentError(f"`{name}` must be a number, not {type(value).__name__}") from None
