"""The state of the translation that is running on this thread, and the errors that it raises."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import Block, SSAValue

from ...dialects.builder import Builder
from ...dialects.host import LaunchOp
from ...errors import ArgumentError, CompileError
from .watch import Watch


class UnlocatedError(CompileError):
    """An error with no source location yet. The translator adds the user's file and line."""


class RankError(UnlocatedError):
    """An array is used as if it had another number of axes."""


class Unrepeatable(UnlocatedError):
    """An iterator is advanced by code that may be translated again, or that may not run."""


class LocatedError(CompileError):
    """An error whose message has the user's file and line."""


class LocatedRankError(LocatedError, ArgumentError):
    """A located rank error. It is both kinds of error, since the kernel or its caller may be at fault."""


class GridAxis(NamedTuple):
    """One axis of the grid around the code being translated."""

    coordinate: SSAValue
    extent: SSAValue
    step: SSAValue


@dataclass
class TranslationState:
    name: str
    builder: Builder
    cast: Callable[[Any, Any], Any]
    """Converts a value to a dtype. Calling a dtype goes through it, because tiles are built on dtypes."""
    call: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    """Calls a function that the user passed to one of ours, translating it as the kernel's own calls do."""
    watch: Watch = field(default_factory=Watch)
    scopes: list[dict[str, Any]] = field(default_factory=list)
    """The variables of every function that is running, innermost last."""
    captured: list[dict[str, Any]] = field(default_factory=list)
    """The variables that nested functions can reach."""
    aliases: dict[int, dict[int, Any]] = field(default_factory=dict)
    """For a list or a dict that a run-time branch or loop has chosen, or chosen from: all that it may be."""
    axes: Sequence[GridAxis] | None = None
    """The axes of the enclosing grid, or None in the host plan."""
    launch: LaunchOp | None = None
    """The enclosing `expert.launch`, if there is one."""
    blocks: tuple[Block, ...] = ()
    """The blocks around the code being translated. Each is attached to its op only once it is complete."""
    conditional: bool = False
    """Whether a run-time branch or loop may skip the code being translated."""

    @contextmanager
    def inside(self, block: Block, **changes: Any) -> Iterator[None]:
        """Temporarily append ops to `block`, and override the fields named in `changes`."""
        changes = {"builder": self.builder.at_end(block), "blocks": (*self.blocks, block)} | changes
        saved = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(saved)


_CURRENT: ContextVar[TranslationState | None] = ContextVar("trace", default=None)


def current() -> TranslationState:
    if (trace := _CURRENT.get()) is None:
        raise CompileError("tiles exist only inside kernels; call this from a function marked @wl.kernel")
    return trace


def builder() -> Builder:
    return current().builder


@contextmanager
def tracing(trace: TranslationState) -> Iterator[TranslationState]:
    token = _CURRENT.set(trace)
    try:
        yield trace
    finally:
        _CURRENT.reset(token)
