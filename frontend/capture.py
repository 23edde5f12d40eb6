"""Lets a kernel's call become one op of a graph that PyTorch is capturing.

Every callable that launches kernels starts with `if is_captured(): return call_captured(...)`. TorchDynamo
inlines those two functions and so never reaches the runtime. Nothing here imports torch before the user has.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from .outline import Outline, is_captured

__all__ = ["Outline", "call_captured", "is_captured", "never_captured"]

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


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
