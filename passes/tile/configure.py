"""Record the caller's options in the IR, so that the text alone says how to compile it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.definition import Number
from ...dialects.levels import ARCH, EXACT, TF32, architecture_of
from ...dialects.tile.kernel import OVERRIDES
from ...hardware.architectures import architecture
from ..rewriting import all_of


@dataclass(frozen=True)
class Configure(ModulePass):
    """Put the target on the module, and put the given overrides on each `tile.grid`."""

    name = "tile-configure"
    arch: str | None = None
    exact: bool = False
    warps: int | None = None
    stages: int | None = None
    cluster: int | None = None
    blocks: int | None = None
    tf32: bool = False
    split: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        op.attributes[ARCH] = StringAttr((architecture(self.arch) if self.arch else architecture_of(op)).name)
        if self.exact:
            op.attributes[EXACT] = UnitAttr()
        if self.tf32:
            op.attributes[TF32] = UnitAttr()
        for grid in all_of(tile.GridOp, op):
            for name in OVERRIDES:
                if (value := getattr(self, name)) is not None:
                    grid.properties[name] = Number(value)
