"""The record of the programs that `torch.compile` has made and run."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from ..program import Program

if TYPE_CHECKING:
    from ...explain.report import Report


@dataclass
class ProgramCalls:
    """A program, the arguments of its latest call, and how often it was called."""

    program: Program
    layouts: Sequence[Any]
    """For each argument, its shape, strides and dtype; or a number."""
    calls: int = 0

    @property
    def arguments(self) -> list[Any]:
        """Numbers, and tensors on the device `meta`, each with its axes in the order of its memory."""
        return [
            torch.empty_strided(*x[:2], dtype=x[2], device="meta") if isinstance(x, tuple) else x
            for x in self.layouts
        ]

    def explain(self, **keywords: Any) -> "Report":
        """`Program.explain` for these arguments."""
        return self.program.explain(*self.arguments, **keywords)


_CALLED = WeakKeyDictionary["RecordedProgram", ProgramCalls]()
_LATEST = deque["RecordedProgram"](maxlen=32)  # These stay listed even after PyTorch has dropped them.


def programs(clear: bool = False) -> list[ProgramCalls]:
    """The programs that have run so far, or since the last call with `clear`, the earliest first."""
    found = list(_CALLED.values())
    if clear:
        _CALLED.clear()
        _LATEST.clear()
    return found


class RecordedProgram:
    """A program whose calls `programs` knows of. With a `level`, it is interpreted there."""

    def __init__(self, program: Program, level: str | None) -> None:
        self.program, self.level = program, level

    def recorder(self, arguments: Sequence[Any]) -> Callable[[], None]:
        """Return a function that records a call with arguments like these."""
        layouts = [(x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments]

        def record() -> None:
            if (found := _CALLED.get(self)) is None:
                found = _CALLED.setdefault(self, ProgramCalls(self.program, ()))
                _LATEST.append(self)
            found.layouts = layouts
            found.calls += 1

        return record

    def __call__(self, *arguments: Any) -> Any:
        self.recorder(arguments)()
        if self.level is None:
            return self.program(*arguments)
        return self.program.interpret(*arguments, level=self.level)
