"""From a plan of kernels to the `tile` level.

| Module | Holds |
| --- | --- |
| `values` | scopes, and formulas' arithmetic on scalars and tiles |
| `memory` | loads, stores, gathers and checks |
| `loops`, `reductions` | loops over axes; reductions, matmuls, and sums that follow a running maximum |
| `stacks` | matmuls whose rows, or whose K, are a box of several axes |
| `look_back` | a scan across blocks in a single pass |
| `kernel`, `host` | one `tile.grid`; the function around them |
"""

from .host import emit

__all__ = ["emit"]
