"""Turn gathers and scatters into windows of strided views, which wide loads, `cp.async` and TMA can move.

An access qualifies if its indices are linear in the tile's coordinates, and each part of its mask bounds one
coordinate. Strides and bounds may be any scalars. The view ends where the mask does, so the load needs none:

    %x = tile.gather %memory[start + rows * pitch + columns] mask (rows < m) & (columns < n)

    %view = tile.view %memory offset start sizes [min(m, 64), min(n, 64)] strides [pitch, 1]
    %x = tile.load %view[0, 0] axes [0, 1]

An index out of bounds is still an error, which one check of the view's corners finds, unless the module is
`warploom.unchecked`. The view is then empty, so the check can wait until the loads that follow it have
started. An access to a flat array that stays a gather or a scatter gets a remark that says why. In a kernel
with matmuls, a relaxed atomic whose result is unused becomes a combining store in the same way.

That view is made inside the kernel, and TMA needs one from the host plan. So a kernel with tensor-core
matmuls also gets a variant in which one view serves all the work tiles and all the trips of its loops. The
host plan runs that variant if every such view is aligned and lies inside its array. In that variant a
triangular mask is no obstacle: the whole window is loaded, and then masked in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, i1, i32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import IsTerminator

from ...dialects import host, tile
from ...dialects.builder import INDEX, Builder, integer_of
from ...dialects.levels import architecture_of, checks_indices, has_small_mmas
from ...dialects.location import where
from ...dialects.schedule import add_remark
from ...dialects.tile.memory import COMBINERS
from ...hardware.architectures import MAX_EXTENT, MAX_MAP_RANK, VECTOR_BYTES
from ..analysis.alignment import alignment_of, divisor, start_and_step
from ..analysis.effects import has_effects, is_pure
from ..analysis.flow import dependencies, is_inside, is_tile, ops_of, result_of
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import MIN_PIECE, roots, written_roots
from ..cse import cse
from ..graph.algebra.integers import exact_quotient, linear
from ..graph.algebra.nodes import ONE, ZERO, Axis, Node, axes_of, index, known, polynomial, product
from ..rewriting import all_of, erase, move, remove_dead_code, replace
from ..tile.specialise import GENERAL
from .polynomials import Polynomials, Ranges

Write = tile.ScatterOp | tile.AtomicOp
Indexed = tile.GatherOp | Write
GENERAL_WINDOWS = "_local"  # The suffix in the name of the variant whose kernel makes its own views.
NOT_BOUNDS = "its mask is not just bounds on each axis, joined by `&`"


class TileAxis(NamedTuple):
    """How an access depends on its coordinate along one axis of the tile."""

    position: int
    extent: int
    steps: list[Node]
    """How far a step along it moves each index."""
    starts: list[Node]
    """The mask keeps only coordinates from each of these on."""
    stops: list[Node]
    """The mask keeps only coordinates below each of these."""


class LinearAccess(NamedTuple):
    op: Indexed
    corner: list[Node]
    """The indices of the tile's first element."""
    axes: list[TileAxis]
    conditions: list[Node]
    """Scalars that the mask needs to be at least 0."""
    is_exact: bool
    """If not, the mask also cuts the window along a diagonal."""


class ViewAxis(NamedTuple):
    size: Node
    steps: list[Node]
    at: Node
    is_looked_up: bool = False


def _shape(op: Indexed) -> tuple[int, ...]:
    return tile.shape_of((op.result if isinstance(op, tile.GatherOp) else op.value).type)


def _remark(op: Indexed, reason: str) -> None:
    """Only an array with one axis is indexed as by pointers, where the author may have meant a window."""
    if len(op.indices) == 1 and prod(_shape(op)) > 1:
        kind = "load" if isinstance(op, tile.GatherOp) else "store"
        add_remark(
            op, f"the {kind} at {where(op)} is not a window, and so cannot be an asynchronous copy: {reason}"
        )


def _is_diagonal(condition: Node) -> bool:
    """Whether it compares two of the tile's coordinates, and depends on nothing else."""
    form = linear(condition)
    return bool(form and len(form[0]) > 1 and None not in map(known, (form[1], *form[0].values())))


def _as_linear(op: Indexed, polynomials: Polynomials, may_read_more: bool) -> LinearAccess | None:
    shape = _shape(op)
    at = axes_of(list(map(index, shape)))
    indices = [form for x in op.indices if (found := polynomials.of(x, at)) and (form := linear(found))]
    conditions = polynomials.conditions(op.mask, at) if op.mask else []
    if len(indices) < len(op.indices):
        return _remark(op, "its indices are looked up, wrap round, or are otherwise not linear")
    if conditions is None:
        return _remark(op, NOT_BOUNDS)
    diagonals = [x for x in conditions if may_read_more and _is_diagonal(x)]
    conditions = [x for x in conditions if x not in diagonals]
    varies = diagonals or any(x.axes for x in conditions) or any(steps for steps, _ in indices)
    if isinstance(op, tile.GatherOp) and prod(shape) > 1 and not varies:
        return _load_once(op, [start for _, start in indices], conditions, polynomials)
    axes = {
        axis: TileAxis(position, shape[position], [steps.get(axis, ZERO) for steps, _ in indices], [], [])
        for position, axis in enumerate(at)
        if isinstance(axis, Axis) and any(axis in steps for steps, _ in indices)
    }
    builder = Builder.before(op)

    def divided(node: Node, by: int) -> Node:
        exact = exact_quotient(node, index(by))
        return exact or polynomials.scalar(builder.apply("floordiv", polynomials.emit(builder, node), by))

    for condition in (x for x in conditions if x.axes):
        if not (form := linear(condition)) or len(form[0]) > 1:
            return _remark(op, NOT_BOUNDS)
        ((axis, step),), rest = form[0].items(), form[1]
        if axis not in axes or (slope := known(step)) is None:
            return _remark(op, NOT_BOUNDS)
        if slope > 0:
            axes[axis].starts.append(divided(rest, slope) * -1)
        elif (known(stop := divided(rest, -slope) + 1) or 0) < axes[axis].extent:
            axes[axis].stops.append(stop)
    repeats = len(axes) < sum(extent > 1 for extent in shape)
    if not axes or (repeats and isinstance(op, Write)):
        return _remark(op, "it repeats elements")
    corner = [start for _, start in indices]
    return LinearAccess(op, corner, list(axes.values()), [x for x in conditions if not x.axes], not diagonals)


def _all_true(builder: Builder, tests: Sequence[SSAValue]) -> SSAValue:
    return reduce(partial(builder.apply, "and"), tests, builder.constant(1, i1))


def _load_once(op: tile.GatherOp, at: list[Node], conditions: list[Node], polynomials: Polynomials) -> None:
    """Replace a gather whose indices and mask are the same for all its elements."""
    builder = Builder.before(op)
    emit = partial(polynomials.emit, builder)
    wanted = _all_true(builder, [builder.apply("ge", emit(x), 0) for x in conditions])
    value = builder.broadcast(builder.value(tile.GatherOp(op.view, [*map(emit, at)], (), wanted)), _shape(op))
    replace(op, builder.apply("select", wanted, value, op.fill) if op.fill else value)


def _strided_view(
    builder: Builder,
    polynomials: Polynomials,
    base: SSAValue,
    corner: Sequence[Node],
    axes: Sequence[ViewAxis],
    checks: bool = True,
) -> tuple[SSAValue, SSAValue]:
    """A view that starts at the indices `corner`, and whether it lies in `base`. If not, it is empty."""
    emit, tests = partial(polynomials.emit, builder), list[SSAValue]()
    for number, start in enumerate(corner if checks else ()):
        low = high = emit(start)
        for size, steps, *_ in axes:
            reach = builder.mul(emit(size - 1), step := emit(steps[number]))
            sign = integer_of(step)
            if sign is None or sign < 0:
                low = builder.add(low, reach if sign else builder.apply("min", reach, 0))
            if sign is None or sign > 0:
                high = builder.add(high, reach if sign else builder.apply("max", reach, 0))
        tests += [builder.apply("ge", low, 0), builder.apply("lt", high, builder.dim(base, number))]
    sizes = [emit(axis.size) for axis in axes]
    inside = _all_true(builder, tests)
    if integer_of(inside) != 1:
        sizes = [builder.apply("select", inside, size, 0) for size in sizes]

    def in_memory(indices: Sequence[Node]) -> SSAValue:
        moves = ((x, number) for number, x in enumerate(indices) if x is not ZERO)
        unit = alignment_of(base).unit
        terms = (builder.mul(emit(x), 1 if axis == unit else builder.stride(base, axis)) for x, axis in moves)
        return reduce(builder.add, terms, builder.constant(0))

    offset = in_memory(corner)
    if not checks:  # The corner is taken to be inside the array, where 32 bits suffice.
        offset = builder.convert(builder.convert(offset, i32), INDEX)
    return builder.view(base, offset, sizes, [in_memory(x.steps) for x in axes]), inside


def _use_window(access: LinearAccess, view: SSAValue, at: Sequence[SSAValue]) -> None:
    """The tile's axes are the last ones of the view."""
    op, builder, shape = access.op, Builder.before(access.op), _shape(access.op)
    numbers, extents = range(len(at) - len(access.axes), len(at)), [axis.extent for axis in access.axes]
    if isinstance(op, Write):
        combine = op.function.data if isinstance(op, tile.AtomicOp) else None
        builder.insert(tile.StoreOp(builder.reshape(op.value, extents), view, at, numbers, combine))
        return erase(op)
    fill = splat.source if op.fill and (splat := result_of(op.fill, tile.SplatOp)) else op.fill
    is_uniform = not (fill and is_tile(fill))
    loaded = builder.value(tile.LoadOp(view, at, numbers, extents, fill if is_uniform else None))
    spanned = {axis.position for axis in access.axes}
    loaded = builder.reshape(loaded, [x if position in spanned else 1 for position, x in enumerate(shape)])
    loaded = builder.broadcast(loaded, shape)
    if op.mask and not (is_uniform and access.is_exact):
        loaded = builder.apply("select", op.mask, loaded, fill or 0)
    replace(op, loaded)


def _vector_bytes(view: SSAValue, at: Sequence[SSAValue]) -> int:
    """The widest access that a window of the view is likely to allow."""
    (unit, align), size = alignment_of(view, likely=True), tile.dtype_of(view.type).bytes
    return 0 if unit is None else min(align, divisor(at[unit], likely=True) * size)


def _in_the_kernel(access: LinearAccess, polynomials: Polynomials, least_bytes: int) -> tile.AssertOp | None:
    """Use a view of just the elements that the mask keeps, if it has wide accesses. Return its check."""
    builder, corner, axes = Builder.before(access.op), access.corner, list[ViewAxis]()
    emit = partial(polynomials.emit, builder)
    wanted = _all_true(builder, [builder.apply("ge", emit(x), 0) for x in access.conditions])
    for axis in access.axes:
        start = reduce(partial(builder.apply, "max"), map(emit, axis.starts), builder.constant(0))
        stop = reduce(partial(builder.apply, "min"), map(emit, axis.stops), builder.constant(axis.extent))
        size = builder.apply("max", builder.sub(stop, start), 0)
        size = builder.apply("select", wanted, size, 0) if access.conditions else size
        first = polynomials.scalar(start)
        corner = [x + first * step for x, step in zip(corner, axis.steps)]
        axes.append(ViewAxis(polynomials.scalar(size), axis.steps, first * -1))
    checks = checks_indices(access.op)
    view, inside = _strided_view(builder, polynomials, access.op.view, corner, axes, checks)
    if _vector_bytes(view, at := [emit(axis.at) for axis in axes]) >= least_bytes:
        empty = (builder.apply("eq", emit(axis.size), 0) for axis in axes)
        valid = reduce(partial(builder.apply, "or"), empty, inside)
        message = f"an index of {access.op.name} is out of bounds"
        check = builder.insert(tile.AssertOp(valid, message)) if checks else None
        _use_window(access, view, at)
        return check
    return _remark(
        access.op, f"no axis is known to be contiguous, in whole and aligned runs of {least_bytes} bytes"
    )


def _delay(check: tile.AssertOp) -> None:
    """Move a check down past loads and arithmetic. ptxas would start no load before the check's branch."""
    last: Operation = check
    while (op := last.next_op) and not op.regions and (not has_effects(op) or isinstance(op, tile.AssertOp)):
        if op.has_trait(IsTerminator):
            break
        last = op
    if last is not check:
        move([check], Builder.after(last))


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
    view, _ = _strided_view(plan, polynomials, op.view, corner, axes)
    unit, size = alignment_of(view, likely=True).unit, tile.dtype_of(view.type).bytes
    if unit is None or unit < len(at) - len(access.axes) or divisor(at[unit]) * size < VECTOR_BYTES:
        return None
    if isinstance(op, Write) and not any(axis.starts for axis in access.axes):
        at = [builder.apply("max", x, 0) for x in at]  # This only shows TMA that none is negative.
    if access.conditions:  # A window past the end of the view is empty.
        wanted = _all_true(
            builder, [builder.apply("ge", polynomials.emit(builder, x), 0) for x in access.conditions]
        )
        other = int(unit == 0)
        at[other] = builder.apply("select", wanted, at[other], sizes[other])
    if axes[0].is_looked_up:
        exists = _all_true(builder, [builder.apply("ge", at[0], 0), builder.apply("lt", at[0], sizes[0])])
        skipped = (builder.apply("ge", x, size) for x, size in zip(at[1:], sizes[1:]))
        valid = reduce(partial(builder.apply, "or"), skipped, exists)
        builder.insert(tile.AssertOp(valid, f"an index of {op.name} is out of bounds"))
    _use_window(access, view, at)
    return plan.insert(host.FitsOp(view, unit, VECTOR_BYTES))


def _only_combines(op: tile.AtomicOp, grid: tile.GridOp) -> bool:
    """Whether an atomic only combines a matrix with memory, in a kernel where TMA could do that instead."""
    is_plain = op.function.data in COMBINERS and not (op.acquires or op.releases or op.result.first_use)
    is_matrix = len(_shape(op)) == 2 and len(op.indices) > 1
    return (
        is_plain and is_matrix and "TMA" in architecture_of(grid).features and bool(tensor_core_matmuls(grid))
    )


def _may_repeat_an_element(access: LinearAccess) -> bool:
    """False if each axis of the tile moves an index that no other moves, by a constant."""
    moves = [[x for x in steps if x is not ZERO] for steps in zip(*(axis.steps for axis in access.axes))]
    return any(len(steps) > 1 or None in map(known, steps) for steps in moves)


def _linear_accesses(grid: tile.GridOp, polynomials: Polynomials, tested: bool = False) -> list[LinearAccess]:
    """If the host plan has `tested` the windows, a read-only one may hold more than its mask keeps."""
    found, written = list[LinearAccess](), written_roots(grid)
    for op in ops_of(grid):
        if not isinstance(op, Indexed) or not _shape(op) or "padded" in op.properties:
            continue
        if isinstance(op, tile.AtomicOp) and not _only_combines(op, grid):
            continue
        access = _as_linear(op, polynomials, tested and written.isdisjoint(roots(op.view)))
        if access and not (isinstance(op, tile.AtomicOp) and _may_repeat_an_element(access)):
            found.append(access)
    return found


def _hoist_indices(loop: tile.GridOp | scf.ForOp) -> None:
    """Move out the integer scalars that are the same for all iterations. A grid's views move too."""
    views = tile.ViewType if isinstance(loop, tile.GridOp) else ()
    for op in ops_of(loop)[1:]:
        types = [x.type for x in (*op.operands, *op.results) if not isinstance(x.type, views)]
        on_integers = all(tile.is_scalar(x) and not tile.dtype_of(x).is_float for x in types)
        if is_pure(op) and on_integers and not any(is_inside(x, loop) for x in op.operands):
            move([op], Builder.before(loop))


def _count_from_the_start(grid: tile.GridOp) -> None:
    """Compute from a loop's counter the indices that it advances evenly. Their gathers can then run ahead."""
    addresses = dependencies(x for op in all_of(tile.GatherOp, grid) for x in op.operands)
    for loop in (op for op in all_of(scf.ForOp, grid) if integer_of(op.step)):
        (counter, *carried), builder = loop.body.block.args, Builder.before(loop).at_start(loop.body.block)
        for value in (x for x in carried if x in addresses and tile.dtype_of(x.type).kind == "signed"):
            match start_and_step(value):
                case first, step if not is_tile(step):
                    trips = builder.apply("div", builder.sub(counter, loop.lb), loop.step)
                    moved = builder.mul(builder.convert(trips, step.type), step)
                    value.replace_all_uses_with(builder.add(first, moved))


def _variant_for_tma(grid: tile.GridOp) -> tile.GridOp | None:
    """Make a copy of the kernel that uses views of the host plan, and a branch that chooses between them."""
    fast, polynomials = Builder.before(grid).insert(grid.clone()), Polynomials()
    _hoist_indices(fast)
    ranges = Ranges(polynomials, fast)
    accesses = _linear_accesses(fast, polynomials, tested=True)
    tests = [x for access in accesses if (x := _in_the_host_plan(access, ranges))]
    if not tests:
        erase(fast)
        return None
    plan = ranges.plan
    bounds = [plan.apply("ge", polynomials.emit(plan, x), 0) for x in dict.fromkeys(ranges.assumed)]
    suits = _all_true(plan, [*bounds, *(test.result for test in tests)])
    choice = plan.insert(scf.IfOp(suits, [], [scf.YieldOp()], [scf.YieldOp()]))
    then, otherwise = (plan.at_start(region.block) for region in choice.regions)
    for test in tests:
        aligned = then.value(tile.AssumeOp(test.view, test.unit and test.unit.data, VECTOR_BYTES))
        test.view.replace_uses_with_if(aligned, lambda use: fast.is_ancestor(use.operation))
    grid.label = StringAttr(grid.label.data + GENERAL_WINDOWS)
    move([fast], then)
    move([grid], otherwise)
    return fast


def _find_windows(grid: tile.GridOp) -> None:
    multiplies, plan = bool(tensor_core_matmuls(grid)), grid.parent_block()
    assert plan is not None
    before, variants = set(plan.ops), [grid]
    for loop in all_of(scf.ForOp, grid):
        if any(isinstance(op, Indexed) for op in ops_of(loop)) and loop.iter_args:
            _hoist_indices(loop)
    is_fallback = grid.label.data.endswith((GENERAL, GENERAL_WINDOWS))
    if multiplies and "TMA" in architecture_of(grid).features and not is_fallback:
        variants += filter(None, [_variant_for_tma(grid)])
    for variant in variants:
        polynomials, least = Polynomials(), MIN_PIECE if multiplies else VECTOR_BYTES
        checks = [_in_the_kernel(x, polynomials, least) for x in _linear_accesses(variant, polynomials)]
        for check in filter(None, checks):
            _delay(check)
        _count_from_the_start(variant)
        for loop in all_of(scf.ForOp, variant) if has_small_mmas(variant) else ():
            _hoist_indices(loop)  # Their copies will be in branches, from which ptxas hoists nothing.
        remove_dead_code(variant)
        cse(variant.body)
    for op in reversed([op for op in plan.ops if op not in before and is_pure(op)]):
        if not any(result.first_use for result in op.results):
            erase(op)


@dataclass(frozen=True)
class FindWindows(ModulePass):
    """Turn gathers and scatters with linear indices, under masks that are bounds, into loads and stores."""

    name = "tile-find-windows"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            indexed = (x for x in ops_of(grid) if isinstance(x, Indexed))
            if any(not isinstance(x, tile.AtomicOp) or _only_combines(x, grid) for x in indexed):
                _find_windows(grid)
