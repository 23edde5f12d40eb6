"""Passes from upstream MLIR to the `tile` level.

`graph-to-tile` analyses first and rewrites once. `tracing` turns ops into the formulas of `algebra`, `fusion`
groups those into kernels, `scheduling` finds the quickest launches for each, and `emission` writes the IR.
Between those steps, `write_loops` and `read_loops` turn the plan into the `loops` dialect and back.
"""

from dataclasses import fields

from xdsl.passes import ModulePass

from ..options import Options
from .inline import Inline
from .renest import Renest
from .to_tile import STEPS, GraphToTile
from .unnest import Unnest

PASSES: tuple[type[ModulePass], ...] = (Inline, Renest, Unnest, GraphToTile, *STEPS)


def graph_passes(options: Options) -> list[ModulePass]:
    chosen = {field.name: getattr(options, field.name) for field in fields(GraphToTile)}
    if options.merge is None and options.overrides_kernels:
        chosen["merge"] = False
    return [Inline(options.entry), Renest(), Unnest(), GraphToTile(**chosen)]
