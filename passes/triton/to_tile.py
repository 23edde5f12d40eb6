"""Turn each Triton kernel into a host plan with one `tile.grid`, which has a work tile for each program.

A pointer becomes an index into a *storage*, which is a dense array with one axis, and a load or a store
becomes a gather or a scatter. `tile-find-windows` later turns those into windows where it can.

The plan takes the kernel's arguments, with an array for each pointer, and then the grid's extents, `x` first.
There are as many of those as the kernel uses, and at least `axes`. Unless the caller has `tested` the
`tt.divisibility` of each integer, the plan does so, and has a general variant of the kernel for when it
fails. It likewise tests that the divisions of indices have positive operands.
An atomic with the scope `sys` is refused, unless `one_device` says that no other device is running.
With `unfused`, each product is rounded before it is added to anything.

A pointer with the attribute `warploom.storage = N` becomes an index into the array of argument N, so that
pointers can share a storage. Argument N itself becomes an array and an index. `warploom.aligned` on it says
whether the array's address and length are multiples of 16 bytes.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr, f32, f64
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.levels import APPROXIMATE, MANY_BLOCKS
from ...dialects.location import refuse
from ...dialects.verify import verify
from ..analysis.flow import ops_of
from ..cse import cse
from ..rewriting import remove_dead_code, replace
from ..tile.order_atomics import make_polling_atomic
from .inline import triton_functions


def _round_products(function: FuncOp) -> None:
    """Adding -0 changes no product, and nothing fuses an `fma` with a later addition."""
    for op in ops_of(function):
        if tile.function_of(op) == "mul" and tile.element_of(op.results[0].type) in (f32, f64):
            replace(op, Builder.before(op).apply("fma", *op.operands, -0.0))


@dataclass(frozen=True)
class TritonToTile(ModulePass):
    """Turn each Triton kernel into a host plan and a grid, and its pointers into indices of arrays."""

    name = "tt-to-tile"
    axes: int | None = None
    one_device: bool = False
    tested: bool = False
    unfused: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in triton_functions(op):
            from .kernel import convert_kernel  # Few programs are Triton's, and defining its ops takes time.

            try:
                function = convert_kernel(kernel, self.axes or 1, self.one_device, self.tested)
            except VerifyException as error:
                raise refuse(kernel, f"{kernel.sym_name.data} {error}") from None
            if self.unfused:
                _round_products(function)
            Rewriter.replace_op(kernel, function)
            op.attributes[APPROXIMATE] = op.attributes[MANY_BLOCKS] = UnitAttr()
            verify(function)
            make_polling_atomic(function)
            cse(function.body)
            remove_dead_code(function)
