"""What the suites of whole PyTorch graphs have in common.

Such a suite is a module with `cases(seed)`, and with the `GIGABYTES` of GPU memory that a case may need.
A case makes its tensors on PyTorch's default device, so that on `meta` it allocates nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class BenchWorkload(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    precision: torch.dtype = torch.bfloat16
    """The narrowest float dtype that it computes in, which sets the tolerance of the check."""
    trained: torch.nn.Module | None = None
    """With a model, the function gives a loss, and a step also computes the parameters' gradients."""
    merged: bool = False
    """Whether to race it both merged and unmerged, against PyTorch's best mode."""
    dynamic: bool = False
    """What `torch.compile` is given under that name."""

    def step(self, function: Callable[..., Any]) -> Any:
        """Call the function or a compiled form of it. A training step returns the parameters' gradients."""
        with torch.set_grad_enabled(self.trained is not None):
            result = function(*self.inputs)
        if self.trained is None:
            return result
        return torch.autograd.grad(result, [*self.trained.parameters()], allow_unused=True)


Case = Callable[[], BenchWorkload]


def built(case: Case, device: str) -> BenchWorkload:
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        return case()


def exported(workload: BenchWorkload) -> torch.export.ExportedProgram:
    """The function's graph. No element is read, so the workload may be on `meta`."""

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> Any:
            return workload.function(*inputs)

    with torch.no_grad():
        return torch.export.export(Wrapper(), workload.inputs, strict=False)
