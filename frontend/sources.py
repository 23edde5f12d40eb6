"""`wl.compile`, which takes IR or an exported model."""

import sys
from typing import TYPE_CHECKING, Any, cast

from ..dialects.reader import Source
from .capture import never_captured
from .compile import compile as compile_ir
from .compile import options_from
from .program import Program

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@never_captured
def compile(source: "Source | ExportedProgram", **options: Any) -> Program:
    """Compile a path, IR text or a ModuleOp, at any level, to PTX. No GPU is needed.

    The source may also be the result of `torch.export.export`. The program then has the model's weights
    bound, and has the model's own inputs and outputs.

    The options are `arch`, `entry`, the overrides `tile`, `stages`, `cluster`, `blocks`, `warps` and `split`,
    and the switches `tf32`, `exact`, `watchdog` and `trap`. A bad program or option raises `CompileError`
    here, not at a call. Without `arch`, the target is the first GPU, and the program is compiled again if
    it is called on another kind of GPU.

    With `autotune`, a graph's first call on a GPU times its best few schedules and keeps the fastest, for
    later processes too. `candidate=k` takes one of those runners-up with no timing.
    """
    if not isinstance(source, getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        return compile_ir(cast(Source, source), **options)
    from .torch_backend.exported import compile_model

    options_from(options)
    return compile_model(cast("ExportedProgram", source), options)
