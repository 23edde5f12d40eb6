"""Makes the variant of a kernel whose windows lie in views of the host plan, as TMA needs.

One view must hold an access's windows for all the work tiles and all the trips of their loops.
"""

from collections.abc import Sequence
from functools import partial, reduce

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...hardware.architectures import MAX_EXTENT, MAX_MAP_RANK, VECTOR_BYTES
from ..analysis.alignment import alignment_of, divisor
from ..analysis.flow import is_inside
from ..graph.algebra.integers import exact_quotient
from ..graph.algebra.nodes import ONE, ZERO, Node, known, polynomial, product
from ..rewriting import erase
from .accesses import (
    LinearAccess,
    ViewAxis,
    Write,
    hoist_indices,
    linear_accesses,
    strided_view,
    use_window,
)
from .polynomials import Polynomials, Ranges
from .variants import GENERAL_WINDOWS, all_true, choose_variant


def _by_variables(node: Node, polynomials: Polynomials, grid: tile.GridOp) -> dict[Node, Node]:
    """For each product of the kernel's own scalars, its coefficient, which the host plan can compute."""
    parts: dict[Node, Node] = {ONE: ZERO}
    for atoms, factor in node.terms.items():
        own = [x for x in atoms if polynomials.varies_in(x, grid)]
        others = tuple(x for x in atoms if x not in own)
        parts[product(own)] = parts.get(product(own), ZERO) + polynomial([(others, factor)])
    return parts


def _for_all_work_tiles(access: LinearAccess, ranges: Ranges) -> tuple[list[Node], list[ViewAxis]] | None:
    """The corner and the axes of a view that holds every window of the access, and ends where its mask does.

    Whatever moves the window and is not a shift along an axis of the tile, such as a batch, gets an axis.
    """
    polynomials, grid = ranges.polynomials, ranges.grid
    shifts, sizes, corner = dict[int, Node](), dict[int, Node](), access.corner
    for number, (_, _, steps, starts, stops) in enumerate(access.axes):
        if max(len(starts), len(stops)) > 1 or any(polynomials.varies_in(x, grid) for x in steps):
            return None
        shift = ZERO
        if starts or stops:
            shift = starts[0] * -1 if starts else _by_variables(stops[0], polynomials, grid)[ONE] - stops[0]
        if stops and not starts and (ends := ranges.of(shift)):  # A loop may run towards the start.
            shift -= ends[0]
        if stops:
            sizes[number] = stops[0] + shift
        shifts[number], corner = shift, [x - shift * step for x, step in zip(corner, steps)]
    parts, outer = [_by_variables(x, polynomials, grid) for x in corner], list[tuple[Node, list[Node]]]()
    for variable in dict.fromkeys(x for part in parts for x in part if x is not ONE):
        moves = [part.get(variable, ZERO) for part in parts]
        if all(factor < 0 for x in moves for factor in x.terms.values()) and (ends := ranges.of(variable)):
            for part, step in zip(parts, moves):  # TMA takes no negative strides, so count from the far end.
                part[ONE] += step * ends[1]
            variable, moves = ends[1] - variable, [x * -1 for x in moves]
        for number, axis in enumerate(access.axes):
            if not (axis.starts or axis.stops) and (times := _multiple(moves, axis.steps)):
                shifts[number] += variable * times
                break
        else:
            outer.append((variable, moves))

    def covering(at: Node, extent: int, steps: list[Node], clipped: bool = False) -> ViewAxis | None:
        if not (ends := ranges.of(at)):
            return None
        ranges.assumed += [] if clipped else [ends[0]]
        return ViewAxis(ends[1] + extent, steps, at)

    axes = [covering(variable, 1, moves) for variable, moves in outer]
    for number, axis in enumerate(access.axes):
        found = covering(shifts[number], axis.extent, axis.steps, bool(axis.starts))
        axes.append(found and found._replace(size=sizes.get(number, found.size)))
    known_axes = [x for x in axes if x and not polynomials.varies_in(x.size, grid)]
    corner, unknown = [part[ONE] for part in parts], [x for x, axis in zip(outer, axes) if axis is None]
    if len(axes) > MAX_MAP_RANK or len(known_axes) + len(unknown) < len(axes):
        return None
    if not unknown:
        return corner, known_axes
    is_plain = len(unknown) == len(corner) == 1 and isinstance(access.op, tile.GatherOp)
    is_plain &= access.is_exact and not (access.conditions or any(axis.starts for axis in access.axes))
    return _stacked(access, ranges, corner[0], known_axes, *unknown[0]) if is_plain else None


def _stacked(
    access: LinearAccess, ranges: Ranges, corner: Node, axes: list[ViewAxis], number: Node, moves: list[Node]
) -> tuple[list[Node], list[ViewAxis]] | None:
    """Add an axis for a looked-up `number`, such as an expert's, that reaches across the whole flat array.

    The array must be a stack of slabs, each of which holds the other axes. A window is then inside the array
    exactly if its number is that of a slab.
    """
    (pitch,), reach = moves, sum(((axis.size - 1) * axis.steps[0] for axis in axes), ZERO)
    if (known(pitch - reach) or 1) < 0:
        return None
    before = ranges.apply("div", corner, positive := ranges.apply("max", pitch, ONE))
    corner, length = corner - before * pitch, ranges.polynomials.scalar(ranges.plan.dim(access.op.view, 0))
    slabs = ranges.apply("div", length + pitch - 1 - corner, positive)
    ranges.assumed += [pitch - 1 - corner - reach, *(axis.steps[0] for axis in axes)]
    return [corner], [ViewAxis(slabs, moves, number + before, is_looked_up=True), *axes]


def _multiple(moves: Sequence[Node], steps: Sequence[Node]) -> int | None:
    """The positive constant that `steps` must be multiplied by to give `moves`, if there is one."""
    quotient = next(exact_quotient(move, step) for move, step in zip(moves, steps) if step is not ZERO)
    times = (quotient and known(quotient)) or 0
    return times if times > 0 and all(move is step * times for move, step in zip(moves, steps)) else None


def _in_the_host_plan(access: LinearAccess, ranges: Ranges) -> host.FitsOp | None:
    """Use a view of the host plan, and return the test that it must pass. It is empty if it does not suit."""
    op, polynomials, plan = access.op, ranges.polynomials, ranges.plan
    if len(access.axes) < 2 or is_inside(op.view, ranges.grid):
        return None
    if not (found := _for_all_work_tiles(access, ranges)):
        return None
    (corner, axes), builder = found, Builder.before(op)
    at = [polynomials.emit(builder, axis.at) for axis in axes]
    sizes = [plan.apply("max", polynomials.emit(plan, axis.size), 0) for axis in axes]
    sizes = [plan.apply("select", plan.apply("le", size, MAX_EXTENT), size, 0) for size in sizes]
    axes = [axis._replace(size=polynomials.scalar(size)) for axis, size in zip(axes, sizes)]
    view, _ = strided_view(plan, polynomials, op.view, corner, axes)
    unit, size = alignment_of(view, likely=True).unit, tile.dtype_of(view.type).bytes
    if unit is None or unit < len(at) - len(access.axes) or divisor(at[unit]) * size < VECTOR_BYTES:
        return None
    if isinstance(op, Write) and not any(axis.starts for axis in access.axes):
        at = [builder.apply("max", x, 0) for x in at]  # This only shows TMA that none is negative.
    if access.conditions:  # A window past the end of the view is empty.
        wanted = all_true(
            builder, [builder.apply("ge", polynomials.emit(builder, x), 0) for x in access.conditions]
        )
        other = int(unit == 0)
        at[other] = builder.apply("select", wanted, at[other], sizes[other])
    if axes[0].is_looked_up:
        exists = all_true(builder, [builder.apply("ge", at[0], 0), builder.apply("lt", at[0], sizes[0])])
        skipped = (builder.apply("ge", x, size) for x, size in zip(at[1:], sizes[1:]))
        valid = reduce(partial(builder.apply, "or"), skipped, exists)
        builder.insert(tile.AssertOp(valid, f"an index of {op.name} is out of bounds"))
    use_window(access, view, at)
    return plan.insert(host.FitsOp(view, unit, VECTOR_BYTES))


def variant_for_tma(grid: tile.GridOp) -> tile.GridOp | None:
    """Make a copy of the kernel that uses views of the host plan, and a branch that chooses between them."""
    fast, polynomials = Builder.before(grid).insert(grid.clone()), Polynomials()
    hoist_indices(fast)
    ranges = Ranges(polynomials, fast)
    accesses = linear_accesses(fast, polynomials, tested=True)
    tests = [x for access in accesses if (x := _in_the_host_plan(access, ranges))]
    if not tests:
        erase(fast)
        return None
    plan = ranges.plan
    bounds = [plan.apply("ge", polynomials.emit(plan, x), 0) for x in dict.fromkeys(ranges.assumed)]
    choose_variant(plan, all_true(plan, [*bounds, *(x.result for x in tests)]), fast, grid, GENERAL_WINDOWS)
    then = Builder.before(fast)
    for test in tests:
        aligned = then.value(tile.AssumeOp(test.view, test.unit and test.unit.data, VECTOR_BYTES))
        test.view.replace_uses_with_if(aligned, lambda use: fast.is_ancestor(use.operation))
    return fast
