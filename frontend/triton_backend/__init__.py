"""Runs unmodified Triton kernels on warploom: `with triton_backend.enabled(): kernel[grid](...)`.

Triton's own front end turns a kernel into Triton IR, and `passes/triton/` lowers that to the `tile` level.

| Module | Holds |
| --- | --- |
| `session` | `enabled`, which takes over Triton's launches and gives them back |
| `tracing` | everything that is asked of Triton's compiler |
| `launching`, `arguments` | a launch, from Triton's arguments to a program's |
| `kernels`, `hints` | a kernel's IR and its program; what `num_warps` says about its blocks |
| `shortcuts` | generated code for launches that repeat |
| `autotuning` | `triton.autotune`, with choices that are kept apart from Triton's own |
| `report` | the kernels that were left to Triton |
"""

from .kernels import TritonLaunch
from .report import Fallback, fallbacks
from .session import enabled

__all__ = ["Fallback", "TritonLaunch", "enabled", "fallbacks"]
