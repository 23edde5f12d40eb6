"""From tensors to kernels.

| Module | Holds |
| --- | --- |
| `partition`, `rules` | which tensors are stored, and which are computed where they are read |
| `axes` | splitting, sharing and merging a kernel's axes |
| `arithmetic` | moving factors out of sums; the formats of products; dropping roundings |
| `staging` | work that is better done in a kernel before: costly operands, and pieces of long sums |
| `siblings` | joining kernels that read the same memory |
| `schedule` | all of these in order |
"""

from .schedule import fuse

__all__ = ["fuse"]
