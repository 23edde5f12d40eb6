"""Whether PyTorch is tracing a call, and the summary of a call that its tracer needs."""

import sys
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


def is_captured() -> bool:
    """Whether PyTorch may be tracing this call. It is on the path of every launch, so it is kept cheap."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack()
        or state._dynamo.eval_frame.get_eval_frame_callback()
        # Tracing before dispatch has no entry on the dispatch stack.
        or (state._is_torch_function_mode_enabled() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
    )
