"""From tensors to kernels.

| Module | Holds |
| --- | --- |
| `partition`, `rules` | which tensors are stored, and which are computed where they are read |
| `axes` | splitting, sharing and merging a kernel's axes |
| `arithmetic` | moving factors out of sums; the dtypes of matmuls; dropping roundings |
| `softmax_gradient`, `unrolling` | rewrites of reductions that let more be fused |
| `layouts`, `concatenations` | the order of stored tensors' axes; tensors that lie side by side |
| `fuse` | all of these in order |
"""

from .fuse import fuse

__all__ = ["fuse"]
