"""Joins a kernel and its backward function into one node of PyTorch's autograd graph.

A *backward function* takes the gradient of the result. Its other parameters name what it needs: any of the
kernel's arguments, `result`, or `wanted`, the names of the arguments that need a gradient. Only the tensors
that it names are saved.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from ..errors import ArgumentError


def needs_of(backward: Callable[..., Any], known: Collection[str]) -> list[str]:
    """Any other parameter that has a default is the backward function's own."""
    _, *others = inspect.signature(backward).parameters.values()
    return [x.name for x in others if x.name in known or x.default is x.empty]


def save(ctx: Any, backward: Callable[..., Any], arguments: Mapping[str, Any], result: Any) -> None:
    wanted = {name for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad}
    known = {**arguments, "result": result, "wanted": wanted}
    ctx.names = needs_of(backward, known)
    leaves, ctx.structure = tree_flatten([known[name] for name in ctx.names])
    ctx.constants = [None if isinstance(x, Tensor) else x for x in leaves]
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in leaves))


class _Final(torch.autograd.Function):
    """Gradients that refuse to be differentiated.

    PyTorch's `once_differentiable` would treat them as constants unless the incoming gradient required one.
    """

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *_: Any) -> Any:
        ctx.name = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise ArgumentError(
            f"{ctx.name} has no second derivative; write it with PyTorch's ops where you need one"
        )


def gradients(ctx: Any, name: str, backward: Callable[..., Any], given: Sequence[Any]) -> tuple[Any, ...]:
    """Call the backward function with what `save` kept."""
    saved = ctx.saved_tensors
    leaves = [constant if x is None else x for x, constant in zip(saved, ctx.constants)]
    needed = dict(zip(ctx.names, ctx.structure.unflatten(leaves)))

    def compute() -> tuple[Any, ...]:
        found = backward(given[0] if len(given) == 1 else tuple(given), **needed)
        return tuple(found) if isinstance(found, tuple | list) else (found,)

    return _Final.apply(name, compute, *given, *saved) if torch.is_grad_enabled() else compute()  # pyright: ignore


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        name: str,
        run: Callable[[], Any],
        backward: Any,
        arguments: dict[str, Any],
        *tensors: Tensor,
    ) -> Any:
        ctx.name, ctx.backward_function, ctx.count = name, backward, len(tensors)
        ctx.set_materialize_grads(False)
        # A result may be a view of memory that only it uses. PyTorch would not let that be changed in place.
        result = tree_map_only(Tensor, Tensor.detach, run())
        save(ctx, backward, arguments, result)
        return result

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        if all(x is None for x in given):
            return (None,) * (4 + ctx.count)
        return None, None, None, None, *gradients(ctx, ctx.name, ctx.backward_function, given)


def differentiated(
    name: str,
    run: Callable[[], Any],
    backward: Callable[..., Any],
    arguments: dict[str, Any],
    by: Sequence[str],
) -> Any:
    """The result of `run`. `backward` gives a gradient, or None, for each of the arguments named in `by`."""
    return _Differentiated.apply(name, run, backward, arguments, *(arguments[x] for x in by))
