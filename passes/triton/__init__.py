"""Lowers Triton IR to the `tile` level.

| Module | Holds |
| --- | --- |
| `inline`, `to_tile`, `keep_axes` | the passes, in the order in which they run |
| `kernel`, `divisions` | a kernel's parameters and its grid, and what the host plan tests about them |
| `conversion`, `storages` | the walk that converts a kernel's body, and the arrays behind its pointers |
| `control`, `memory`, `descriptors` | the rules for control flow and for memory |
| `arithmetic`, `libdevice`, `tensors`, `matmuls` | the rules for computing |
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from .inline import Inline, triton_functions
from .keep_axes import KeepAxes
from .to_tile import TritonToTile

PASSES = (Inline, TritonToTile, KeepAxes)


def lower_triton(module: ModuleOp, to_tile: TritonToTile | None = None) -> ModuleOp:
    """Lower any Triton kernels in the module to the `tile` level, in place."""
    for step in (Inline(), to_tile or TritonToTile(), KeepAxes()) if triton_functions(module) else ():
        step.apply(Context(), module)
    return module
