"""`torch.compile(model, backend="warploom")`, and kernels as PyTorch's custom ops.

PyTorch hands over a graph of ATen ops. It is cut into regions of the ops that are known here, each region is
written as `graph` IR and compiled, and whatever is left runs in PyTorch between them.

| Module | Holds |
| --- | --- |
| `compiler` | the back end itself |
| `decompositions`, `prepare` | what is done to a graph before it is cut |
| `training`, `scores`, `attention`, `dropout`, `editing` | what a backward graph computes again |
| `lifetimes` | where a backward graph is cut, to free what was saved |
| `gradients` | the backward ops of convolutions, pooling and losses |
| `mutations` | where in a graph its inputs are written |
| `regions` | cutting a graph into regions, and the order that they run in |
| `translate` | one region as IR, with its arguments and symbolic sizes |
| `calls` | calling a region's program, and giving its results the traced strides |
| `caching` | a whole compiled graph in the disk cache |
| `streams` | running each node on the stream that it was traced under |
| `table` | the table of rules, one for each ATen op |
| `symbols`, `report` | what PyTorch traced; and what is left to it |
| `arithmetic`, `reductions`, `shaping`, `layers`, `pooling` | ATen's ops, on the graph builder's tensors |
| `scatters` | the ops that update what indices name |
| `random`, `sorting`, `grouped` | random numbers; top-k, sorts and medians; grouped matmul |
| `exported`, `formulas` | `wl.compile` of an exported model, and its symbolic numbers as IR |
| `inspection`, `comparison` | the programs that have run; and checking them against eager |
| `custom` | a `@wl.kernel` as an op |
"""

from .compiler import backend
from .custom import custom_op
from .inspection import ProgramCalls, programs
from .report import Leftover, leftovers

__all__ = ["Leftover", "ProgramCalls", "backend", "custom_op", "leftovers", "programs"]
