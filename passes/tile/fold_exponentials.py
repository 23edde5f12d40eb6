"""Fold a product's constant scale into the exponential that follows it.

    s = select(mask, (q @ k) * c, -inf);  m = max(s);  p = exp(s - m)

    t = select(mask, q @ k, -inf);  m = max(t) * c;  p = exp2(fma(t, c * log2(e), -m * log2(e)))

Each element then costs one multiply-add and one `exp2`, instead of two multiplies and a subtraction more.
The exponent is off by a rounding of `m`, as much as `s` itself was. That would be a loss on values as large
as the stand-ins for -inf that people add as masks, so only the scaled results of products are folded.
"""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...dialects.levels import is_exact
from ..rewriting import all_of, remove_dead_code, replace, result_of

LOG2_E = math.log2(math.e)
LARGEST_F32 = (2 - 2.0**-23) * 2.0**127
SAFE_SCALES = (2.0**-60, 2.0**60)  # Within these, a scale times log2(e) is an ordinary f32.


class _Folder:
    def __init__(self) -> None:
        self.scaled: dict[SSAValue, tuple[SSAValue, float]] = {}
        """Values that are known to be another, times a positive constant."""

    def visit(self, op: Operation) -> None:
        function, builder = tile.function_of(op), Builder.before(op)
        if isinstance(op, tile.MatmulOp) and tile.element_of(op.result.type) == f32:
            self.scaled[op.result] = op.result, 1.0
        elif function in ("mul", "div"):
            self.scale(op, function)
        elif function == "select":
            self.select(op, builder)
        elif function == "exp":
            self.exponential(op, builder)
        elif isinstance(op, tile.ReduceOp) and op.function.data in ("max", "maxnum", "min", "minnum"):
            base, scale = self.scaled.get(op.source, (op.source, 1.0))
            if scale != 1:
                replace(op, builder.mul(builder.value(op.clone({op.source: base})), scale))

    def scale(self, op: Operation, function: str) -> None:
        for value, other in [op.operands, op.operands[::-1]][: 2 if function == "mul" else 1]:
            if value in self.scaled and (factor := constant_of(other)):
                base, scale = self.scaled[value]
                scale = scale * factor if function == "mul" else scale / factor
                if SAFE_SCALES[0] < scale < SAFE_SCALES[1]:
                    self.scaled[op.results[0]] = base, scale

    def select(self, op: Operation, builder: Builder) -> None:
        for value, other in (op.operands[1:], op.operands[:0:-1]):
            if value in self.scaled and constant_of(other) in (-math.inf, math.inf):
                base, scale = self.scaled[value]
                masked = op.results[0] if base is value else builder.value(op.clone({value: base}))
                self.scaled[op.results[0]] = masked, scale

    def exponential(self, op: Operation, builder: Builder) -> None:
        difference = result_of(op.operands[0], tile.ElementwiseOp)
        if not (difference and difference.function.data == "sub" and difference.operands[0] in self.scaled):
            return
        base, scale = self.scaled[difference.operands[0]]
        if scale != 1 and (shift := result_of(difference.operands[1], tile.BroadcastOp)):
            # A running maximum that is still the lowest f32 must not overflow: -inf + inf would be NaN.
            offset = builder.apply("min", builder.mul(shift.source, -LOG2_E), LARGEST_F32)
            exponent = builder.apply(
                "fma", base, scale * LOG2_E, builder.broadcast(offset, tile.shape_of(base.type))
            )
            replace(op, builder.apply("exp2", exponent))


@dataclass(frozen=True)
class FoldExponentials(ModulePass):
    """Move a product's constant scale past masks and maxima, into one multiply-add before `exp2`."""

    name = "tile-fold-exponentials"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in [] if is_exact(op) else all_of(tile.GridOp, op):
            if any(tile.function_of(inner) == "exp" for inner in grid.walk()):
                folder = _Folder()
                for inner in list(grid.body.walk()):
                    folder.visit(inner)
                remove_dead_code(grid)
