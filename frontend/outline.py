"""The summary of a call that a framework's tracer needs."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..runtime.plan import CompiledPlan


class Outline(NamedTuple):
    """What a call would run. Kernels, library functions and programs return one from `_outline`."""

    plan: CompiledPlan
    arguments: Mapping[Any, Any]
    """The program's arguments in order, by name."""
    positional: Sequence[Hashable]
    """The names of the caller's positional arguments."""
    unused: Collection[Hashable] = ()
    """The names of other arguments whose values cannot affect the results' shapes."""
    reads: Collection[Hashable] = ()
    """The Python globals, attributes and cells that the kernel reads, in the form of `Watch.places`."""
