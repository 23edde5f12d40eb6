"""Replace indices that wrap round or are clamped by masked ones, where no result depends on the difference.

Triton's matmuls keep their loads inside an array with `rows % m`, and then store only where `rows < m`. Row i
of a matmul depends only on row i of its left operand, so nothing sees what the rows from m on hold:

    %a = tile.gather %x[(rows % m) * pitch + columns]
    %a = tile.gather %x[rows * pitch + columns] mask rows < m

The second form is a window, which TMA can copy. `minimum(rows, m - 1)` and `where(rows < m, rows, 0)` are
treated alike. A remainder equals `rows` only if that is not negative. Where the host plan has to test this,
the kernel keeps its original form as a general variant.

Such a matmul may look up a scale at `columns // 128`. That becomes a scalar if all the columns agree on it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import IsTerminator

from ...dialects import tile
from ...dialects.builder import INDEX, Builder, integer_of
from ..analysis.flow import CONTROL, flows, is_tile, users
from ..analysis.masks import axes_through
from ..graph.algebra.integers import exact_quotient
from ..graph.algebra.nodes import ZERO, Node, axes_of, index
from ..rewriting import all_of, erase, remove_dead_code, replace
from ..tile.specialise import GENERAL
from .polynomials import Polynomials, Ranges
from .variants import all_true, choose_variant


class Wrap(NamedTuple):
    """An op whose result is `plain` at the first `kept` coordinates along `axis`."""

    op: tile.ElementwiseOp
    plain: SSAValue
    axis: int
    kept: Node
    start: Node | None
    """The first element of `plain`, if the op needs that to be at least 0."""


def _coordinates(value: SSAValue) -> tuple[Node, ...]:
    return axes_of(list(map(index, tile.shape_of(value.type))))


def _as_wraps(op: tile.ElementwiseOp, polynomials: Polynomials) -> Iterator[Wrap]:
    function, at = op.function.data, _coordinates(op.result)
    if function not in ("rem", "mod", "min", "select") or not at or tile.dtype_of(op.result.type).is_float:
        return
    if function == "select":
        choices = [(op.operands[1], x) for x in polynomials.conditions(op.operands[0], at) or ()]
        choices = choices if len(choices) == 1 else []
    else:
        orders = [op.operands[:], op.operands[::-1]][: 1 + (function == "min")]
        forms = ((x, polynomials.of(x, at), polynomials.of(limit, at)) for x, limit in orders)
        choices = [(x, limit - form - int(function != "min")) for x, form, limit in forms if form and limit]
    for plain, slack in choices:  # The op gives `plain` wherever `slack` is at least 0.
        for axis, coordinate in enumerate(at):
            if is_tile(plain) and not (count := slack + coordinate + 1).axes:
                start = polynomials.of(plain, at) if function in ("rem", "mod") else None
                if start is None or not (start := start - coordinate).axes:
                    yield Wrap(op, plain, axis, count, start)


def _axis_after(op: Operation, operand: SSAValue, axis: int) -> int | None:
    """The axis of the op's result whose element i depends on the operand only through its element i."""
    if (axes := axes_through(op)) is not None:
        return axes[axis]
    if isinstance(op, tile.MatmulOp):
        return None if operand is (op.right, op.left)[axis] else axis
    if isinstance(op, tile.ReduceOp | tile.ScanOp):
        return None if axis == op.axis.data else axis
    return axis if tile.function_of(op) or isinstance(op, tile.GatherOp) else None


def _affected_gathers(wrap: Wrap, polynomials: Polynomials) -> dict[tile.GatherOp, int] | None:
    """The gathers that the wrapped elements reach, each with its axis, or None if they could be seen."""
    axes: dict[SSAValue, int] = {wrap.op.result: wrap.axis}
    pending, writes = list(axes), list[tuple[Operation, int]]()
    while pending:
        axis = axes[value := pending.pop()]
        for user in users(value):
            holder = user.parent_op() if user.has_trait(IsTerminator) else user
            if isinstance(user, tile.ScatterOp | tile.AtomicOp) and not any(
                x.first_use for x in user.results
            ):
                writes.append((user, axis))
                continue
            if isinstance(holder, CONTROL) and not polynomials.varies_in(wrap.kept, holder):
                reached = {x: axis for flow in flows(holder) if value in flow.sources for x in flow.targets}
            elif (after := _axis_after(user, value, axis)) is not None:
                reached = {user.results[0]: after}
            else:
                return None
            pending += reached.keys() - axes.keys()
            if any(axes.setdefault(x, new) != new for x, new in reached.items()):
                return None
    for op, axis in writes:
        assert isinstance(op, tile.ScatterOp | tile.AtomicOp)
        at = _coordinates(op.value)
        bounds = op.mask and op.mask not in axes and _conjuncts(op.mask, at, polynomials)
        if not bounds or not any(x is wrap.kept - 1 - at[axis] for x in bounds):
            return None
    return {x.owner: axis for x, axis in axes.items() if isinstance(x.owner, tile.GatherOp)}


def _conjuncts(mask: SSAValue, at: tuple[Node, ...], polynomials: Polynomials) -> list[Node]:
    """Bounds that hold wherever the mask does. The rest of it need not be linear."""
    if (found := polynomials.conditions(mask, at)) is not None:
        return found
    op = mask.owner
    if isinstance(op, Operation) and tile.function_of(op) == "and":
        return [bound for x in op.operands for bound in _conjuncts(x, at, polynomials)]
    return []


def _mask(gather: tile.GatherOp, counts: list[tuple[int, SSAValue]]) -> None:
    """Read only the first elements along some axes. Where all have one index, the first decides for them."""
    builder, shape, mask = Builder.before(gather), tile.shape_of(gather.result.type), gather.mask
    at, polynomials = _coordinates(gather.result), Polynomials()
    forms = [polynomials.of(x, at) for x in gather.indices]
    for axis, count in counts:
        varies = any(x is None or at[axis] in x.axes for x in forms)
        steps = builder.convert(builder.value(tile.IotaOp(shape, axis)), INDEX) if varies else 0
        kept = builder.apply("lt", steps, count)
        mask = builder.apply("and", mask, kept) if mask else kept
    masked = tile.GatherOp(gather.view, gather.indices, shape, mask, gather.fill, bool(gather.padded))
    replace(gather, builder.value(masked))


def _uniform_quotients(grid: tile.GridOp) -> Iterator[tuple[tile.ElementwiseOp, Node, Polynomials]]:
    """The divisions of an aligned run by a multiple of its length, each with the run's first element."""
    for op in all_of(tile.ElementwiseOp, grid):
        if op.function.data != "div" or len(shape := tile.shape_of(op.result.type)) != 1 or shape == (1,):
            continue
        polynomials, at = Polynomials(), _coordinates(op.result)
        run, divisor = polynomials.of(op.operands[0], at), integer_of(op.operands[1]) or 0
        if run is None or divisor <= 0 or divisor % shape[0] or (start := run - at[0]).axes:
            continue
        if exact_quotient(start, index(shape[0])) is not None:
            yield op, start, polynomials


def _droppable(grid: tile.GridOp) -> Iterator[tuple[Wrap, dict[tile.GatherOp, int], Polynomials]]:
    for op in all_of(tile.ElementwiseOp, grid):
        polynomials = Polynomials(by_value=True)  # Each rewrite makes more values linear.
        for wrap in _as_wraps(op, polynomials):
            if gathers := _affected_gathers(wrap, polynomials):
                yield wrap, gathers, polynomials
                break


def _drop_wraps(original: tile.GridOp) -> None:
    plan = Builder.before(original)
    grid, tests = plan.insert(original.clone()), list[SSAValue]()
    counts = defaultdict[tile.GatherOp, list[tuple[int, SSAValue]]](list)

    def require_not_negative(start: Node, polynomials: Polynomials) -> bool:
        """Add the host plan's tests of this, if there are such."""
        ranges = Ranges(polynomials, grid)
        if ends := ranges.of(start):
            bounds = dict.fromkeys([ends[0], *ranges.assumed])
            tests.extend(ranges.plan.apply("ge", polynomials.emit(ranges.plan, x), 0) for x in bounds)
        return ends is not None

    for wrap, gathers, polynomials in _droppable(grid):
        if require_not_negative(wrap.start or ZERO, polynomials):
            for gather, axis in gathers.items():
                counts[gather].append((axis, polynomials.emit(Builder.before(gather), wrap.kept)))
            replace(wrap.op, wrap.plain)
    for op, start, polynomials in _uniform_quotients(grid) if tests else ():
        if require_not_negative(start, polynomials):
            builder = Builder.before(op)
            first = builder.convert(polynomials.emit(builder, start), tile.element_of(op.result.type))
            quotient = builder.apply("div", first, op.operands[1])
            replace(op, builder.broadcast(quotient, tile.shape_of(op.result.type)))
    for gather, own in counts.items():
        _mask(gather, own)
    if not tests:
        return erase(grid)
    remove_dead_code(grid)
    if integer_of(suits := all_true(plan, tests)) == 1:
        return erase(original)
    choose_variant(plan, suits, grid, original)


@dataclass(frozen=True)
class DropWraps(ModulePass):
    """Mask the loads whose indices wrap round or are clamped, where only discarded results would change."""

    name = "tile-drop-wraps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            if (
                not grid.label.data.endswith(GENERAL)
                and all_of(tile.GatherOp, grid)
                and any(_droppable(grid))
            ):
                _drop_wraps(grid)
