"""Skip the iterations of a loop in which a mask hides the whole tile, when those change nothing.

Whether they do is worked out by running the body on symbols, with the masked tile all fill. In an online
softmax: max(m, -inf) is m, so exp(m - m) is 1 and exp(-inf - m) is 0, so `l * 1 + 0` is l and
`acc * 1 + 0 @ v` is acc. This takes a variable that starts finite to stay so, and zero times anything to
be zero: an infinity or a NaN among the hidden operands never shows. `exact` forbids it.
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
from ..analysis.flow import terminator
from ..analysis.masks import Mask, first_step_from, masks_in, span_where
from ..rewriting import all_of, body_of, has_effects

Symbol = float | SSAValue
"""The number that all of a value's elements are, or the value that it equals."""

_NEUTRAL = {"add": 0, "mul": 1, "max": -math.inf, "maxnum": -math.inf, "min": math.inf, "minnum": math.inf}
_UNARY: dict[str, Callable[[float], float | None]] = {
    "exp": {0: 1.0, -math.inf: 0.0}.get,
    "exp2": {0: 1.0, -math.inf: 0.0}.get,
    "neg": lambda x: -x,
}


def _changes_nothing(loop: scf.ForOp, mask: Mask) -> bool:
    variables = loop.body.block.args[1:]
    symbols: dict[SSAValue, Symbol] = {mask.op.result: mask.fill}
    starts = (constant_of(start) for start in loop.iter_args)
    finite = set[Symbol](
        x for x, start in zip(variables, starts) if start is not None and math.isfinite(start)
    )

    def symbol(value: SSAValue) -> Symbol:
        known = constant_of(value)
        return symbols.get(value, value if known is None else known)

    def is_finite(x: Symbol) -> bool:
        return x in finite or (not isinstance(x, SSAValue) and math.isfinite(x))

    def evaluate(op: Operation, operands: list[Symbol]) -> Symbol | None:
        first, last, function = operands[0], operands[-1], tile.function_of(op)
        if isinstance(op, tile.BroadcastOp | tile.ReshapeOp | tile.TransposeOp | tile.SplatOp):
            if first in finite:
                finite.add(op.results[0])
            return None if isinstance(first, SSAValue) else first
        if isinstance(op, tile.ReduceOp):
            return first if first == _NEUTRAL.get(op.function.data) else None
        if isinstance(op, tile.MatmulOp):
            return (last if op.accumulator else 0.0) if 0 in operands[:2] else None
        if function == "convert" or (function == "select" and operands[1] == last):
            return last if function == "select" or last in (0, 1) else None
        if function in _UNARY:
            return None if isinstance(first, SSAValue) else _UNARY[function](first)
        if function == "sub" and is_finite(last):
            return 0.0 if first == last else first if first == -math.inf or last == 0 else None
        scales = function in ("mul", "div") and not isinstance(last, SSAValue) and 0 < last < math.inf
        if scales and first in (0, -math.inf):
            return first
        if function in _NEUTRAL and _NEUTRAL[function] in operands:
            other = last if first == _NEUTRAL[function] else first
            return other if not isinstance(other, SSAValue) or other.type == op.results[0].type else None
        return 0.0 if function == "mul" and 0 in operands else None

    for op in body_of(loop.body.block):
        if op is not mask.op and len(op.results) == 1 and op.operands:
            result = evaluate(op, [symbol(x) for x in op.operands])
            if result is not None:
                symbols[op.results[0]] = result
    return all(symbol(new) is old for old, new in zip(variables, terminator(loop.body.block).operands))


def _narrow(loop: scf.ForOp) -> None:
    if loop.lb.type != INDEX or any(map(has_effects, loop.walk())):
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
    """Tighten the bounds of loops to leave out the iterations that a mask makes idle."""

    name = "tile-narrow-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not is_exact(op):
            for loop in all_of(scf.ForOp, op):
                _narrow(loop)
