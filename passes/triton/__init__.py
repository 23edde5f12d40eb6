"""Lowers Triton IR to the `tile` level.

| Module | Holds |
| --- | --- |
| `inline`, `to_tile` | the passes `tt-inline` and `tt-to-tile` |
| `kernel` | a kernel's parameters and its grid |
| `conversion`, `storages` | the walk that converts a kernel's body, and the arrays behind its pointers |
| `control`, `memory`, `descriptors` | the rules for control flow and for memory |
| `arithmetic`, `libdevice`, `tensors`, `matmuls` | the rules for computing |
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from .inline import Inline
from .to_tile import TritonToTile

PASSES = (Inline, TritonToTile)


def lower_triton(module: ModuleOp, last: TritonToTile | None = None) -> ModuleOp:
    """Lower any Triton kernels in the module to the `tile` level, in place."""
    for step in (Inline(), last or TritonToTile()):
        step.apply(Context(), module)
    return module
