"""Skip the loop iterations in which a mask hides the whole tile, if those iterations change nothing.

To find that out, the pass evaluates the loop's body symbolically, with the masked tile set to its fill value.
In an online softmax, max(m, -inf) is m, so exp(m - m) is 1 and exp(-inf - m) is 0. Then `l * 1 + 0` is l, and
`acc * 1 + 0 @ v` is acc. A store that adds a tile of zeros changes nothing either.

This assumes that a loop-carried value which starts finite stays finite, and that zero times anything is zero.
An infinity or a NaN among the hidden operands therefore never reaches the result. `exact` turns this pass
off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import INDEX, Builder, constant_of
from ...dialects.levels import is_exact
from ..analysis.effects import has_effects
from ..analysis.flow import ops_of, terminator
from ..analysis.masks import Mask, first_step_from, masks_in, span_where
from ..rewriting import all_of, body_of

Symbol = float | SSAValue
"""What is known about a value: the number that all its elements are, or another value that it equals."""

_NEUTRAL = {"add": 0, "mul": 1, "max": -math.inf, "maxnum": -math.inf, "min": math.inf, "minnum": math.inf}
_UNARY: dict[str, Callable[[float], float | None]] = {
    "exp": {0: 1.0, -math.inf: 0.0}.get,
    "exp2": {0: 1.0, -math.inf: 0.0}.get,
    "neg": lambda x: -x,
    "abs": abs,
}


def _identity_result(op: Operation, function: str, operands: list[Symbol]) -> Symbol | None:
    """Evaluate an op of which one operand may be the identity, as in `x + 0`, or may be 0 in a product."""
    if _NEUTRAL[function] not in operands:
        return 0.0 if function == "mul" and 0 in operands else None
    other = operands[-1] if operands[0] == _NEUTRAL[function] else operands[0]
    return other if not isinstance(other, SSAValue) or other.type == op.results[0].type else None


class _SymbolicIteration:
    """One iteration of a loop, evaluated with the mask hiding its whole tile. None means unknown."""

    def __init__(self, loop: scf.ForOp, mask: Mask) -> None:
        self.symbols: dict[SSAValue, Symbol] = {mask.op.result: mask.fill}
        starts = zip(loop.body.block.args[1:], map(constant_of, loop.iter_args))
        self.finite = set[Symbol](x for x, start in starts if start is not None and math.isfinite(start))
        for op in body_of(loop.body.block):
            if op is not mask.op and len(op.results) == 1 and op.operands:
                result = self._evaluate(op, [self.symbol(x) for x in op.operands])
                if result is not None:
                    self.symbols[op.results[0]] = result

    def symbol(self, value: SSAValue) -> Symbol:
        known = constant_of(value)
        return self.symbols.get(value, value if known is None else known)

    def _evaluate(self, op: Operation, operands: list[Symbol]) -> Symbol | None:
        first = operands[0]
        if isinstance(op, tile.BroadcastOp | tile.ReshapeOp | tile.TransposeOp | tile.SplatOp):
            if first in self.finite:
                self.finite.add(op.results[0])
            return None if isinstance(first, SSAValue) else first
        if isinstance(op, tile.ReduceOp):
            return first if first == _NEUTRAL.get(op.function.data) else None
        if isinstance(op, tile.MatmulOp):
            return (operands[-1] if op.accumulator else 0.0) if 0 in operands[:2] else None
        return self._elementwise(op, operands)

    def _elementwise(self, op: Operation, operands: list[Symbol]) -> Symbol | None:
        first, last, function = operands[0], operands[-1], tile.function_of(op)
        if function == "convert":
            return last if last in (0, 1) else None
        if function == "select":
            return last if operands[1] == last else None
        if function in ("max", "min") and first == last:
            return first
        if function in _UNARY:
            return None if isinstance(first, SSAValue) else _UNARY[function](first)
        if function == "fma":
            product = _identity_result(op, "mul", operands[:2])
            return None if product is None else _identity_result(op, "add", [product, last])
        if function == "sub":
            return self._difference(first, last)
        scales = function in ("mul", "div") and not isinstance(last, SSAValue) and 0 < last < math.inf
        if scales and first in (0, -math.inf):
            return first
        return _identity_result(op, function, operands) if function in _NEUTRAL else None

    def _difference(self, left: Symbol, right: Symbol) -> Symbol | None:
        if not (right in self.finite or (not isinstance(right, SSAValue) and math.isfinite(right))):
            return None
        if left == right:
            return 0.0
        return left if left == -math.inf or right == 0 else None


def _adds_zero(op: Operation, iteration: _SymbolicIteration) -> bool:
    if not (isinstance(op, tile.StoreOp) and op.combine):
        return False
    return op.combine.data == "add" and iteration.symbol(op.value) == 0


def _changes_nothing(loop: scf.ForOp, mask: Mask) -> bool:
    """Whether a fully masked iteration leaves memory and every loop-carried value as they were."""
    iteration, body = _SymbolicIteration(loop, mask), loop.body.block
    if not all(_adds_zero(op, iteration) for op in ops_of(loop) if has_effects(op)):
        return False
    return all(iteration.symbol(new) is old for old, new in zip(body.args[1:], terminator(body).operands))


def _narrow(loop: scf.ForOp) -> None:
    if loop.lb.type != INDEX:
        return
    for mask in masks_in(loop):
        if _changes_nothing(loop, mask):
            (start, stop), builder = span_where(mask, loop, everywhere=False), Builder.before(loop)
            if stop is not None:
                loop.operands[1] = builder.apply("min", loop.ub, stop)
            if start is not None:
                loop.operands[0] = first_step_from(builder, loop, start)


@dataclass(frozen=True)
class NarrowLoops(ModulePass):
    """Tighten the bounds of loops, to leave out the fully masked iterations that change nothing."""

    name = "tile-narrow-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_exact(op):
            for loop in all_of(scf.ForOp, op):
                _narrow(loop)
