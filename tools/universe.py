"""The `xdsl.universe` plugin, through which xDSL's own tools see warploom's dialects and passes."""

from collections.abc import Callable

from xdsl.passes import ModulePass
from xdsl.universe import Universe

from ..dialects.registry import DIALECTS, OWN_DIALECTS
from ..lowering.pipelines import PIPELINES
from ..lowering.to_ptx import AsyncToPtx
from ..passes.registry import PASSES


def _factory(kind: type[ModulePass]) -> Callable[[], type[ModulePass]]:
    return lambda: kind


# A plugin can't replace one of xDSL's dialects, so only warploom's own tools read all of `linalg`.
UNIVERSE = Universe(
    all_dialects={name: DIALECTS[name] for name in OWN_DIALECTS},
    all_passes={kind.name: _factory(kind) for kind in (*PASSES, AsyncToPtx, *PIPELINES)},
)
