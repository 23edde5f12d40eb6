"""The translation in progress on this thread: where ops go, and what surrounds them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import Block, SSAValue

from ...dialects.builder import Builder
from ...dialects.host import LaunchOp
from ...errors import ArgumentError, CompileError
from .watch import Watch


class Mistake(CompileError):
    """A refusal that does not know its place yet. The translator adds the user's line."""


class WrongRank(Mistake):
    """An array is used as if it had another number of axes."""


class Placed(CompileError):
    """A refusal that names the user's line."""


class Misfit(Placed, ArgumentError):
    """A placed `WrongRank`. It is both errors, since either the kernel or its caller may be at fault."""


class Axis(NamedTuple):
    """One axis of the grid around the code being translated."""

    point: SSAValue
    extent: SSAValue
    step: SSAValue


@dataclass
class Trace:
    name: str
    builder: Builder
    watch: Watch = field(default_factory=Watch)
    scopes: list[dict[str, Any]] = field(default_factory=list)
    """The variables of every function that is running, innermost last."""
    captured: list[dict[str, Any]] = field(default_factory=list)
    """The variables that nested functions can reach."""
    axes: Sequence[Axis] | None = None
    """None in the host plan."""
    launch: LaunchOp | None = None
    """The launch that an expert is writing."""
    blocks: tuple[Block, ...] = ()
    """The regions around the code being translated. One joins its op only when it is complete."""
    conditional: bool = False
    """Whether a run-time branch or loop may skip the code being translated."""

    @contextmanager
    def inside(self, block: Block, **changes: Any) -> Iterator[None]:
        """Append to `block` for a while, with other values in some of the fields."""
        changes |= {"builder": self.builder.at_end(block), "blocks": (*self.blocks, block)}
        saved = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(saved)


_CURRENT: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    if (trace := _CURRENT.get()) is None:
        raise CompileError("tiles exist only inside kernels; call this from a function marked @wl.kernel")
    return trace


def builder() -> Builder:
    return current().builder


@contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _CURRENT.set(trace)
    try:
        yield trace
    finally:
        _CURRENT.reset(token)
