"""The `loops` dialect: a graph on its way to tiles, as scalar formulas over named axes.

It stands in a host plan. A formula is a flat list of scalar ops, in which every value is a function of the
axes that it depends on. So `loops.reduce add %x over (%k)` needs no region: `%x` depends on `%k`, and the sum
does not. Beside these ops a formula holds constants, `tile.elementwise`, `tile.convert` and `tile.bitcast`.

The function's attribute `loops.stage` says how far it has come. A `traced` function has a `loops.tensor` for
each op of the graph, a `fused` one has only kernels, and in a `scheduled` one each kernel has a schedule.

The examples use these values:

    %x: !tile.view<?x?xf32>, %rows: index, %columns: index, %zero: f32, %ok: i1
"""

from xdsl.ir import Dialect

from .formulas import (
    PREVIOUS,
    AxisOp,
    CheckOp,
    FoldOp,
    FreeVariables,
    IndexOp,
    LoadOp,
    MultiplyOp,
    NestOp,
    ReduceOp,
    ScanOp,
    StateOp,
    YieldOp,
    is_arithmetic,
    name_of,
)
from .nests import (
    BufferOp,
    FusedOp,
    KernelOp,
    LaunchOp,
    ScheduleOp,
    SplitOp,
    StoreOp,
    TensorOp,
    VariantsOp,
)

Loops = Dialect(
    "loops",
    [
        *(AxisOp, IndexOp, LoadOp, CheckOp, MultiplyOp, ReduceOp, ScanOp, StateOp, FoldOp, YieldOp, TensorOp),
        *(BufferOp, StoreOp, FusedOp, SplitOp, ScheduleOp, KernelOp, LaunchOp, VariantsOp),
    ],
)

__all__ = [
    "PREVIOUS",
    "AxisOp",
    "BufferOp",
    "CheckOp",
    "FoldOp",
    "FreeVariables",
    "FusedOp",
    "IndexOp",
    "KernelOp",
    "LaunchOp",
    "LoadOp",
    "Loops",
    "MultiplyOp",
    "NestOp",
    "ReduceOp",
    "ScanOp",
    "ScheduleOp",
    "SplitOp",
    "StateOp",
    "StoreOp",
    "TensorOp",
    "VariantsOp",
    "YieldOp",
    "is_arithmetic",
    "name_of",
]
