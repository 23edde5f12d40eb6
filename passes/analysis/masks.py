"""Work out, from a mask's index arithmetic, where it keeps or hides whole tiles.

A mask such as `(k + iota(1) < keys) & (k + iota(1) <= q + iota(0))` is a conjunction of inequalities `linear
form >= 0`. Over one tile, each form stays within a constant range around its scalar part. Scalar arithmetic
can therefore tell whether the mask hides nothing, or everything. The analysis assumes that arithmetic on
coordinates does not overflow.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import INDEX, Builder, constant_of, integer_of
from .flow import evaluate, is_inside, is_tile
from .wide import may_be_wide

Term = SSAValue | int | None
"""A term of a linear form: a scalar value, the number of an axis for its coordinate, or None for 1."""
Linear = dict[Term, int]

_FAR = 2**52  # Far beyond any coordinate.
NEGATIONS = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def _combine(*parts: tuple[int, Linear]) -> Linear:
    total = Counter[Term]()
    for factor, form in parts:
        total.update({term: factor * coefficient for term, coefficient in form.items()})
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def axes_through(op: Operation) -> list[int | None] | None:
    """The result axis that each source axis of a rearrangement becomes. An axis of extent 1 maps to None."""
    if not isinstance(op, tile.SplatOp | tile.BroadcastOp | tile.TransposeOp | tile.ReshapeOp):
        return None
    old, new = tile.shape_of(op.operands[0].type), tile.shape_of(op.results[0].type)
    if isinstance(op, tile.TransposeOp):
        return [op.order.data.index(axis) for axis in range(len(old))]
    if isinstance(op, tile.ReshapeOp):
        if [extent for extent in old if extent > 1] != [extent for extent in new if extent > 1]:
            return None
        long = (axis for axis, extent in enumerate(new) if extent > 1)
        return [next(long) if extent > 1 else None for extent in old]
    return [axis if extent > 1 else None for axis, extent in enumerate(old)]


def _renumbered(form: Linear, axes: Sequence[int | None]) -> Linear:
    kept = {term: x for term, x in form.items() if not isinstance(term, int) or axes[term] is not None}
    return {axes[term] if isinstance(term, int) else term: x for term, x in kept.items()}


def _is_linear(op: Operation) -> bool:
    return axes_through(op) is not None or tile.function_of(op) in ("add", "sub", "neg", "mul", "convert")


def _linear(top: SSAValue, loop: scf.ForOp) -> Linear | None:
    """The value as a linear form in tile coordinates, the loop's counter and loop-invariant scalars."""

    @cache
    def form_of(value: SSAValue) -> Linear | None:
        dtype, op = tile.dtype_of(value.type), value.owner
        if dtype.kind != "signed" or dtype.bytes < 4:
            return None
        if (known := integer_of(value)) is not None:
            return {None: known}
        if value is loop.body.block.args[0] or not (is_tile(value) or is_inside(value, loop)):
            return {value: 1}
        if isinstance(op, tile.IotaOp):
            return {op.axis.data: 1}
        if not (isinstance(op, Operation) and _is_linear(op)):
            return None
        if len(forms := [form for x in op.operands if (form := form_of(x)) is not None]) < len(op.operands):
            return None
        if (axes := axes_through(op)) is not None:
            return _renumbered(forms[0], axes)
        if (function := tile.function_of(op)) == "mul":
            constant, other = sorted(forms, key=lambda form: set(form) - {None} != set())
            return None if set(constant) - {None} else _combine((constant.get(None, 0), other))
        return _combine(*zip({"sub": (1, -1), "neg": (-1,)}.get(function or "", (1, 1)), forms))

    return evaluate(
        form_of, top, lambda op: _is_linear(op) and tile.dtype_of(op.results[0].type).kind == "signed"
    )


def _conditions(mask: SSAValue, holds: bool, loop: scf.ForOp) -> list[Linear | None]:
    """Linear forms that are all at least 0 exactly where the mask equals `holds`.

    None in the list stands for a condition that is not linear.
    """
    op = mask.owner
    if not isinstance(op, Operation):
        return [None]
    if constant_of(mask) == holds:
        return []
    if (axes := axes_through(op)) is not None:
        return [form and _renumbered(form, axes) for form in _conditions(op.operands[0], holds, loop)]
    function = tile.function_of(op)
    if function == "not":
        return _conditions(op.operands[0], not holds, loop)
    if function == ("and" if holds else "or"):
        return [form for operand in op.operands for form in _conditions(operand, holds, loop)]
    if function not in NEGATIONS:
        return [None]
    left, right = (_linear(x, loop) for x in op.operands)
    if left is None or right is None:
        return [None]
    function = function if holds else NEGATIONS[function]
    sign = 1 if function in ("gt", "ge") else -1
    return [_combine((sign, left), (-sign, right), (-(function in ("gt", "lt")), {None: 1}))]


class Mask(NamedTuple):
    """A `select` in a loop that keeps a tile where some conditions hold, and gives a constant elsewhere."""

    op: tile.ElementwiseOp
    side: int
    """The position of the operand that it keeps."""
    fill: float
    conditions: list[Linear | None]


def masks_in(loop: scf.ForOp) -> list[Mask]:
    masks: list[Mask] = []
    for op in loop.body.ops:
        if isinstance(op, tile.ElementwiseOp) and op.function.data == "select" and is_tile(op.operands[0]):
            for side, other in ((1, 2), (2, 1)):
                if (fill := constant_of(op.operands[other])) is not None and is_tile(op.operands[side]):
                    masks.append(Mask(op, side, fill, _conditions(op.operands[0], side == 1, loop)))
                    break
    return masks


class CounterRange(NamedTuple):
    """The values of a loop's counter from `start` up to `stop`. None leaves that side unbounded."""

    start: SSAValue | None
    stop: SSAValue | None


def _scalar_part(builder: Builder, form: Linear, loop: scf.ForOp) -> SSAValue:
    """The form without its tile coordinates and the loop's counter.

    A bound may be as large as its dtype allows, to mean no bound. So as not to overflow, it is clamped to a
    value that is still far beyond the counter.
    """
    terms = {term: factor for term, factor in form.items() if isinstance(term, SSAValue) and factor}
    slope, far = terms.pop(loop.body.block.args[0], 0), _FAR
    if slope and may_be_wide(loop.lb):
        far = builder.add(builder.apply("abs", builder.mul(builder.convert(loop.lb, INDEX), slope)), _FAR)

    def clamped(value: SSAValue) -> SSAValue:
        return builder.apply("min", builder.apply("max", value, builder.sub(0, far)), far)

    wide, constant = list(filter(may_be_wide, terms)), form[None]
    total = builder.constant(constant)
    if not wide and abs(constant) > _FAR:
        total = clamped(total)
    for term, factor in terms.items():
        value = builder.convert(term, INDEX)
        if wide == [term] and abs(constant) < _FAR // 2:
            value = clamped(value)
        total = builder.add(total, builder.mul(value, factor))
    return total


def span_where(mask: Mask, loop: scf.ForOp, everywhere: bool) -> CounterRange:
    """The iterations in which each of the mask's linear conditions holds somewhere in the tile.

    With `everywhere`, the conditions must hold in the whole tile, and the range is empty if one that does not
    involve the counter fails. The ops that compute the range are inserted before the loop.
    """
    builder, counter = Builder.before(loop), loop.body.block.args[0]
    shape, extreme = tile.shape_of(mask.op.result.type), min if everywhere else max
    limits: dict[str, SSAValue] = {}

    def limit(function: str, value: SSAValue) -> None:
        limits[function] = builder.apply(function, limits[function], value) if function in limits else value

    for form in (form for form in mask.conditions if form is not None):
        reach = sum(extreme(0, x * (shape[term] - 1)) for term, x in form.items() if isinstance(term, int))
        rest = _scalar_part(builder, {**form, None: form.get(None, 0) + reach}, loop)
        slope = form.get(counter, 0)  # The condition is `slope * counter + rest >= 0`.
        if slope > 0:
            limit("max", builder.sub(0, builder.apply("floordiv", rest, slope)))
        elif slope < 0:
            limit("min", builder.add(builder.apply("floordiv", rest, -slope), 1))
        elif everywhere:
            if (integer_of(rest) or 0) < 0:
                return CounterRange(None, loop.lb)
            limit("min", builder.apply("select", builder.apply("ge", rest, 0), loop.ub, loop.lb))
    return CounterRange(limits.get("max"), limits.get("min"))


def first_step_from(builder: Builder, loop: scf.ForOp, value: SSAValue) -> SSAValue:
    """The first value of the loop's counter that is at least `value`, ignoring the loop's upper bound."""
    distance = builder.apply("max", builder.sub(value, loop.lb), 0)
    return builder.add(loop.lb, builder.mul(builder.ceil_div(distance, loop.step), loop.step))
