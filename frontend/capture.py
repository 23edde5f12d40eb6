"""Detects that PyTorch is capturing a graph, so that a kernel call can become one op of that graph.

Every callable that launches kernels starts with `if is_captured(): return call_captured(...)`. TorchDynamo
inlines those two functions and so never reaches the runtime. Nothing here imports torch before the user has.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from .outline import Outline

__all__ = ["Outline", "call_captured", "is_captured", "never_captured"]

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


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


def call_captured(target: Any, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any = None) -> Any:
    """Record `target(*arguments, **keywords)`, or the same call of `target[grid]`, in PyTorch's graph."""
    from .torch_op import call

    return call(target, arguments, keywords, grid)


def never_captured(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keep PyTorch's tracers out of a function. Inside `torch.compile`, calling it is a graph break."""

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        if not is_captured():
            return function(*arguments, **keywords)
        from .torch_op import call_eagerly

        return call_eagerly(function, arguments, keywords)

    return wrapper
