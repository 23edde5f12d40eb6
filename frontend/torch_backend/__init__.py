"""`torch.compile(model, backend="warploom")`, and kernels as PyTorch's custom ops.

PyTorch hands over a graph of ATen ops. It is cut into regions of the ops that are known here, each region is
written as `graph` IR and compiled, and whatever is left runs in PyTorch between them.

| Module | Holds |
| --- | --- |
| `compiler` | the back end itself, and its report |
| `regions` | cutting a graph into regions |
| `translate` | one region as IR: its arguments, symbolic sizes and strides |
| `arithmetic`, `shaping`, `layers` | ATen's ops, on the graph builder's tensors |
| `custom` | a `@wl.kernel` as an op |
"""

from .compiler import Leftover, backend, leftovers
from .custom import custom_op

__all__ = ["Leftover", "backend", "custom_op", "leftovers"]
