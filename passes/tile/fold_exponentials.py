"""Compute each weight of a softmax with one multiply-add and one `exp2`. `exact` turns this pass off.

    s = select(mask, (q @ k) * c, -inf);  m = max(old, max(s));  p = exp(s - m)

becomes

    t = select(mask, q @ k, -inf);  peak = max(t);  m = max(old, peak * c)
    p = exp2(fma(t, rate, (peak * c - m) * log2(e) - peak * rate))        where rate = c * log2(e)

The exponent is off by the rounding error of `peak * rate`, which is as large as that of `s` itself. If that
error could exceed 1, the weights might all overflow or all vanish. Such a row uses the nearest power of two
as its rate, so that the multiplication is exact and the peak's weight is exactly 1. Its scores are so large
that they have no fractional part.

If the weights are only summed or fed to a matmul, they are added to a weight of 1. Subnormal weights are then
flushed to zero, which saves three instructions. The same holds for weights that are recomputed from a stored
log-sum-exp, as in a backward pass.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, f32
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...dialects.internals import walk
from ...dialects.levels import is_exact
from ..analysis.flow import result_of, terminator, users
from ..rewriting import all_of, backward_slice, remove_dead_code, replace

LOG2_E = math.log2(math.e)
LARGEST_F32 = (2 - 2.0**-23) * 2.0**127
SAFE_SCALES = (2.0**-60, 2.0**60)  # Within this range, a scale times log2(e) is a normal f32.
WHOLE_SCORES = 2.0**23  # An f32 of at least this size has no fractional part.
_MAXIMA = ("max", "maxnum")
_SCALINGS = ("mul", "div", "select", "convert")
_CONTINUOUS = (*_SCALINGS, *_MAXIMA, "neg", "abs", "fma")


class _Scaled(NamedTuple):
    """A value that equals `base` multiplied or divided by some positive constants."""

    base: SSAValue
    steps: tuple[tuple[str, float], ...] = ()

    @property
    def scale(self) -> float:
        return math.prod(x if function == "mul" else 1 / x for function, x in self.steps)


def _unbroadcast(value: SSAValue) -> SSAValue:
    return spread.source if (spread := result_of(value, tile.BroadcastOp)) else value


def _is_maximum(value: SSAValue) -> bool:
    op = value.owner
    if isinstance(op, scf.ForOp) and isinstance(value, OpResult):
        return _is_maximum(terminator(op.body.block).operands[value.index])
    if isinstance(op, tile.BroadcastOp | tile.ReshapeOp | tile.ExtractOp):
        return _is_maximum(op.source)
    return isinstance(op, tile.ReduceOp | tile.ElementwiseOp) and op.function.data in _MAXIMA


def _is_loaded(value: SSAValue) -> bool:
    op = value.owner
    return _is_loaded(op.source) if isinstance(op, tile.ReshapeOp) else isinstance(op, tile.LoadOp)


def _consumers(value: SSAValue, through: tuple[str, ...] = _SCALINGS) -> list[Operation]:
    """The ops that use a value after any rearranging, and any of these functions."""
    found: dict[Operation, bool] = {}
    waiting = users(value)
    while waiting:
        if (user := waiting.pop()) not in found:
            found[user] = tile.function_of(user) in through or isinstance(user, tile.REARRANGEMENTS)
            waiting += users(user.results[0]) if found[user] else []
    return [user for user, passes in found.items() if not passes]


def _is_sum(op: Operation) -> bool:
    adds = isinstance(op, tile.ReduceOp | tile.ElementwiseOp) and op.function.data == "add"
    return adds or isinstance(op, tile.MatmulOp) or tile.function_of(op) == "fma"


class _Folder:
    def __init__(self) -> None:
        self.scaled: dict[SSAValue, _Scaled] = {}
        self.peaks: dict[SSAValue, tuple[SSAValue, SSAValue]] = {}
        """Maps the row maxima of a scaled value to that value, and to the row maxima of its base."""

    def visit(self, op: Operation) -> None:
        function, builder = tile.function_of(op), Builder.before(op)
        if isinstance(op, tile.MatmulOp) and tile.element_of(op.result.type) == f32:
            self.scaled[op.result] = _Scaled(op.result)
        elif isinstance(op, scf.IfOp):  # It may mask a matmul's result in one arm only.
            yields = (terminator(block).operands for region in op.regions for block in region.blocks)
            for result, *arms in zip(op.results, *yields):
                self.scaled |= {result: _Scaled(result)} if any(x in self.scaled for x in arms) else {}
        elif function in ("mul", "div"):
            self.scale(op, function)
        elif function == "select":
            self.select(op, builder)
        elif function in ("exp", "exp2") and tile.element_of(op.results[0].type) == f32:
            self.exponential(op, LOG2_E if function == "exp" else 1, builder)
        elif isinstance(op, tile.ReduceOp) and op.function.data in _MAXIMA and op.source in self.scaled:
            self.maximum(op, builder)

    def scale(self, op: Operation, function: str) -> None:
        for value, other in [op.operands, op.operands[::-1]][: 2 if function == "mul" else 1]:
            if value in self.scaled and (factor := constant_of(other)) and factor > 0:
                base, steps = self.scaled[value]
                scaled = _Scaled(base, (*steps, (function, factor)))
                if SAFE_SCALES[0] < scaled.scale < SAFE_SCALES[1]:
                    self.scaled[op.results[0]] = scaled

    def select(self, op: Operation, builder: Builder) -> None:
        for value, other in (op.operands[1:], op.operands[:0:-1]):
            if value in self.scaled and constant_of(other) in (-math.inf, math.inf):
                base, steps = self.scaled[value]
                masked = op.results[0] if base is value else builder.value(op.clone({value: base}))
                self.scaled[op.results[0]] = _Scaled(masked, steps)

    def maximum(self, op: tile.ReduceOp, builder: Builder) -> None:
        """Take the maximum before scaling. Rounding is monotonic, so the result has the same bits."""
        base, steps = self.scaled[op.source]
        top = peak = builder.value(op.clone({op.source: base})) if steps else op.result
        for function, factor in steps:
            top = builder.apply(function, top, factor)
        self.peaks[top] = op.source, peak
        if steps:
            replace(op, top)

    def _follows_a_matmul(self, scores: SSAValue) -> bool:
        """Whether they are a matmul's scaled result, with or without a bias."""
        biased = result_of(scores, tile.ElementwiseOp)
        terms = biased.operands if biased and biased.function.data == "add" else [scores]
        return any(term in self.scaled for term in terms)

    def exponential(self, op: Operation, to_base_two: float, builder: Builder) -> None:
        difference = result_of(op.operands[0], tile.ElementwiseOp)
        if not (difference and difference.function.data in ("sub", "fma")):
            return
        scores, shift = difference.operands[0], _unbroadcast(difference.operands[-1])
        consumers = _consumers(op.results[0])
        recomputed = (
            shift is not difference.operands[-1]
            and _is_loaded(shift)
            and self._follows_a_matmul(scores)
            and all(isinstance(x, tile.MatmulOp) for x in _consumers(op.results[0], _CONTINUOUS))
        )
        is_maximum = difference.function.data == "sub" and (shift in self.peaks or _is_maximum(shift))
        if not (recomputed or (is_maximum and all(map(_is_sum, consumers)))):
            return
        tops = (x.results[0] for x in backward_slice([shift], lambda x: x.parent is op.parent) if x.results)
        top = next((x for x in tops if x in self.peaks and self.peaks[x][0] is scores), None)
        # If a later loop recomputes these weights, their sum here must use the same rounding as that loop.
        if top is not None and any(isinstance(x, tile.MatmulOp) for x in consumers):
            exponent = self.exponent(top, shift, to_base_two, builder)
        else:
            exponent = difference.result if to_base_two == 1 else builder.mul(difference.result, to_base_two)
        replace(op, builder.apply("exp2_ftz", exponent))

    def exponent(self, top: SSAValue, shift: SSAValue, to_base_two: float, builder: Builder) -> SSAValue:
        scores, peak = self.peaks[top]
        scaled, shape = self.scaled[scores], tile.shape_of(scores.type)
        rate = scaled.scale * to_base_two
        # A rate that is greater than both 1 and the scale could make a finite score overflow.
        power = min(round(math.log2(rate)), max(0, math.floor(math.log2(scaled.scale))))
        is_whole = builder.apply("ge", builder.apply("abs", peak), WHOLE_SCORES / scaled.scale)
        rates = builder.apply(
            "select", is_whole, builder.constant(2.0**power, f32), builder.constant(rate, f32)
        )
        # A fully masked row has a peak of -inf. Clamp it so that `peak * rate` is finite, or the offset is
        # NaN.
        finite = builder.apply("max", peak, -LARGEST_F32 / 2.0 ** max(0, power))
        lowered = builder.mul(builder.apply("neg", finite), rates)
        offset = builder.apply("fma", builder.sub(top, shift), to_base_two, lowered)
        return builder.apply("fma", scaled.base, *(builder.broadcast(x, shape) for x in (rates, offset)))


@dataclass(frozen=True)
class FoldExponentials(ModulePass):
    """Move a matmul's constant scale past masks and maxima, into one multiply-add before `exp2`."""

    name = "tile-fold-exponentials"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in [] if is_exact(op) else all_of(tile.GridOp, op):
            if any(tile.function_of(inner) in ("exp", "exp2") for inner in walk(grid)):
                folder = _Folder()
                for inner in walk(grid)[1:]:
                    folder.visit(inner)
                remove_dead_code(grid)
