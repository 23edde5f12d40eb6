"""PyTorch does not see a launch, so this module checks tensors' storage and gradients, and bumps versions."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ..errors import ArgumentError


def drops_gradient(tensor: Any) -> bool:
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled()


@cache
def forward_mode() -> Any:
    """Return PyTorch's forward-mode AD module. Tensors may have tangents while `_current_level >= 0`."""
    return sys.modules["torch"].autograd.forward_ad


def may_lack_memory(kind: type) -> bool:
    """Whether a class of tensors handles ops itself, as fake tensors and wrappers of other tensors do."""
    return getattr(kind, "__torch_dispatch__") is not sys.modules["torch"].Tensor.__torch_dispatch__  # noqa: B009


def require_runnable(tensor: Any, reach: int) -> None:
    """Refuse a tensor that a kernel cannot run on. `reach` is the number of bytes that it spans.

    An error's message is written to follow the argument's name. Compiling skips these checks, since it reads
    no element.
    """
    if reach:
        _require_memory(tensor, reach)
    forward = forward_mode()
    if drops_gradient(tensor) or (
        forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None
    ):
        raise ArgumentError(
            "requires a gradient, which the kernel would drop; pass its .detach(), call under "
            "torch.no_grad(), or wrap the call in a torch.autograd.Function"
        )


def holds(tensor: Any, address: int, reach: int) -> bool:
    """A quick test that a tensor's storage holds `reach` bytes from its address. If not, more is checked."""
    storage = tensor.untyped_storage()
    try:
        return (start := storage.data_ptr()) > 0 and address + reach - start <= storage.nbytes()
    except RuntimeError:
        return False


def _require_memory(tensor: Any, reach: int) -> None:
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    try:
        start = storage.data_ptr()
    except RuntimeError:
        start = 0
    if size and not start:
        raise ArgumentError(
            f"is a {type(tensor).__name__} with no memory of its own; pass the plain tensor that holds its "
            "elements, as a DTensor's .to_local() or a collective's .wait() gives it"
        )
    if (needed := tensor.data_ptr() + reach - start) > size:
        raise ArgumentError(
            f"needs {needed} bytes of its storage, which has been freed or shrunk to {size}; "
            "restore the storage before the call"
        )


@cache
def version_bumper() -> Callable[[Sequence[Any]], None]:
    """Return the function that tells autograd that tensors were written. It skips inference tensors."""
    # `torch.autograd.graph.increment_version` calls this, and takes twice as long.
    return sys.modules["torch"]._C._increment_version
