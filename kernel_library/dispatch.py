"""Each function of the kernel library inspects its arguments, and chooses a kernel and constants."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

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
from ..runtime.shortcuts import MISSED, Shortcuts
from ..runtime.tensors import drops_gradient

Parameters = ParamSpec("Parameters")
Backward = TypeVar("Backward", bound=Callable[..., Any])

_OPTIONS = ("arch", "stages", "cluster", "blocks", "split", "warps", "exact", "watchdog", "trap")
_GENERAL = ("arch", "exact", "watchdog", "trap")  # The options that also suit a backward function's kernels.
_GIVEN: ContextVar[dict[str, Any]] = ContextVar("options")


@dataclass(frozen=True)
class KernelChoice:
    """A kernel, and the keywords to call it with."""

    kernel: Any
    keywords: dict[str, Any]
    pinned: dict[str, Any] = field(default_factory=dict)
    """Keywords that `.compile` overrides, since its program holds a call's scalars as constants."""

    def names_of(self, given: Mapping[str, Any]) -> list[str | None]:
        """The kernel's name for each of the caller's values that may change without another choice.

        Those are the arrays, and the scalars that `pinned` names. The list is empty unless the kernel takes
        each of the caller's arrays exactly once, unchanged.
        """
        passed = [(id(x), name) for name, x in self.keywords.items() if library_of(type(x))]
        names, arrays = dict(passed), [id(x) for x in given.values() if library_of(type(x))]
        if len(names) != len(passed) or sorted(names) != sorted(arrays):
            return []
        return [
            name if name in self.pinned and type(x) is type(self.keywords[name]) else names.get(id(x))
            for name, x in given.items()
        ]


class _Derivative(NamedTuple):
    backward: Callable[..., Any]
    by: Sequence[str]
    extra: str | None


def _needs_gradient(value: Any) -> bool:
    return library_of(type(value)) == "torch" and drops_gradient(value)


class LibraryFunction(Generic[Parameters]):
    """A function of the kernel library. It takes the options of `wl.compile` as extra keywords."""

    __name__: str

    def __init__(self, choose: Callable[Parameters, KernelChoice]) -> None:
        functools.update_wrapper(self, choose)
        self._choose: Callable[..., KernelChoice] = choose
        self._signature = inspect.signature(choose)
        self._calls, self._shortcuts = Memo(), Shortcuts()
        self._derivative: _Derivative | None = None

    def __repr__(self) -> str:
        return f"<warploom.kernels.{self.__name__}>"

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        if is_captured():
            return call_captured(self, arguments, keywords)
        if (result := self._shortcuts.run(arguments, keywords)) is not MISSED:
            return result
        key = fingerprint(arguments, keywords)
        if key is None and self._derivative and any(map(_needs_gradient, (*arguments, *keywords.values()))):
            return self._differentiated(arguments, keywords)
        ready = self._calls[key]
        if ready is None or not ready.holds():
            choice, options = self._chosen(arguments, keywords)
            chosen = choice.keywords | options
            if (result := choice.kernel._shortcuts.run((), chosen)) is not MISSED:
                return result
            ready = choice.kernel.prepare(**chosen)
            named = dict(zip(self._signature.parameters, arguments), **keywords)
            self._calls.remember(key, ready, choice.names_of(named))
        else:
            self._shortcuts.add(ready, arguments, keywords)
        return ready.call(arguments, keywords)

    def differentiable(self, *by: str, extra: str | None = None) -> Callable[[Backward], Backward]:
        """Register the backward function, which gives the gradients by these parameters.

        `extra` is a flag that adds a second result, which the backward function needs.
        """

        def register(backward: Backward) -> Backward:
            self._derivative = _Derivative(backward, by, extra)
            return backward

        return register

    def _differentiated(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        from ..frontend.autograd import differentiated

        assert self._derivative is not None
        backward, by, extra = self._derivative
        options = {name: keywords[name] for name in _OPTIONS if name in keywords}
        bound = self._bound(arguments, {name: x for name, x in keywords.items() if name not in options})
        given: dict[str, Any] = bound.arguments | ({extra: True} if extra else {})
        bound.apply_defaults()
        for name in (name for name, x in given.items() if _needs_gradient(x)):
            if name not in by or given[name].itemsize < 2:
                raise ArgumentError(
                    f"{self.__name__}: `{name}` requires a gradient, but there are gradients only by "
                    f"{', '.join(by)}, in floats of at least 16 bits; pass its .detach()"
                )
        known = bound.arguments | {"options": {name: options[name] for name in _GENERAL if name in options}}
        result = differentiated(
            self.__name__, functools.partial(self, **given, **options), backward, known, by
        )
        return result[0] if extra and not bound.arguments[extra] else result

    def _bound(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None

    @never_captured
    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """Compile a program that takes only the array arguments, with these dtypes and ranks."""
        choice, options = self._chosen(arguments, keywords)
        return choice.kernel.compile(**choice.keywords | choice.pinned | options)

    def trace(self, *arguments: Any, **keywords: Any) -> tuple[Any, dict[str, Any], list[Any]]:
        """Return the call's `tile` IR, options and run-time arguments, as a kernel's `trace` does."""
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
        if options := {name: keywords[name] for name in _OPTIONS if name in keywords} if keywords else {}:
            keywords = {name: value for name, value in keywords.items() if name not in options}
        options = for_arrays(options, [*arguments, *keywords.values()])
        outer = _GIVEN.set(options)
        try:
            return self._choose(*arguments, **keywords), options
        except TypeError:
            self._bound(arguments, keywords)
            raise
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        finally:
            _GIVEN.reset(outer)


def given() -> Options:
    """The options of the call whose kernel is being chosen."""
    options = _GIVEN.get({})
    return (
        _for_arch(arch)
        if len(options) == 1 and type(arch := options.get("arch")) is str
        else Options(**options)
    )


@functools.cache
def _for_arch(arch: str) -> Options:
    return Options(arch=arch)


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
    if _needs_gradient(value):
        raise ArgumentError(f"`{name}` requires a gradient, but is read as a number; pass its .detach()")
    try:
        return float(value + 0)
    except (TypeError, ValueError):
        raise ArgumentError(f"`{name}` must be a number, not {type(value).__name__}") from None
