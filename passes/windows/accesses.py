"""Reads gathers and scatters as linear accesses, and replaces such an access by a window of a view."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import INDEX, Builder, integer_of
from ...dialects.levels import architecture_of
from ...dialects.location import where
from ...dialects.schedule import add_remark
from ...dialects.tile.memory import COMBINERS
from ..analysis.alignment import alignment_of
from ..analysis.effects import is_pure
from ..analysis.flow import is_inside, is_tile, ops_of, result_of
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import roots, written_roots
from ..graph.algebra.integers import exact_quotient, linear
from ..graph.algebra.nodes import ZERO, Axis, Node, axes_of, index, known
from ..rewriting import erase, move, replace
from .polynomials import Polynomials
from .variants import all_true

Write = tile.ScatterOp | tile.AtomicOp
Indexed = tile.GatherOp | Write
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


def remark(op: Indexed, reason: str) -> None:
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


def _as_linear(
    op: Indexed, grid: tile.GridOp, polynomials: Polynomials, may_read_more: bool
) -> LinearAccess | None:
    shape = _shape(op)
    at = axes_of(list(map(index, shape)))
    indices = [form for x in op.indices if (found := polynomials.of(x, at)) and (form := linear(found))]
    conditions = polynomials.conditions(op.mask, at) if op.mask else []
    if len(indices) < len(op.indices):
        return remark(op, "its indices are looked up, wrap round, or are otherwise not linear")
    if conditions is None:
        return remark(op, NOT_BOUNDS)
    diagonals = [x for x in conditions if may_read_more and _is_diagonal(x)]
    conditions = [polynomials.clamped(x, grid) for x in conditions if x not in diagonals]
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
            return remark(op, NOT_BOUNDS)
        ((axis, step),), rest = form[0].items(), form[1]
        if axis not in axes or (slope := known(step)) is None:
            return remark(op, NOT_BOUNDS)
        if slope > 0:
            axes[axis].starts.append(divided(rest, slope) * -1)
        elif (known(stop := divided(rest, -slope) + 1) or 0) < axes[axis].extent:
            axes[axis].stops.append(stop)
    repeats = len(axes) < sum(extent > 1 for extent in shape)
    if not axes or (repeats and isinstance(op, Write)):
        return remark(op, "it repeats elements")
    corner = [start for _, start in indices]
    return LinearAccess(op, corner, list(axes.values()), [x for x in conditions if not x.axes], not diagonals)


def _load_once(op: tile.GatherOp, at: list[Node], conditions: list[Node], polynomials: Polynomials) -> None:
    """Replace a gather whose indices and mask are the same for all its elements."""
    builder = Builder.before(op)
    emit = partial(polynomials.emit, builder)
    wanted = all_true(builder, [builder.apply("ge", emit(x), 0) for x in conditions])
    value = builder.broadcast(builder.value(tile.GatherOp(op.view, [*map(emit, at)], (), wanted)), _shape(op))
    replace(op, builder.apply("select", wanted, value, op.fill) if op.fill else value)


def only_combines(op: tile.AtomicOp, grid: tile.GridOp) -> bool:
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


def linear_accesses(grid: tile.GridOp, polynomials: Polynomials, tested: bool = False) -> list[LinearAccess]:
    """If the host plan has `tested` the windows, a read-only one may hold more than its mask keeps."""
    found, written = list[LinearAccess](), written_roots(grid)
    for op in ops_of(grid):
        if not isinstance(op, Indexed) or not _shape(op) or "padded" in op.properties:
            continue
        if isinstance(op, tile.AtomicOp) and not only_combines(op, grid):
            continue
        access = _as_linear(op, grid, polynomials, tested and written.isdisjoint(roots(op.view)))
        if access and not (isinstance(op, tile.AtomicOp) and _may_repeat_an_element(access)):
            found.append(access)
    return found


def strided_view(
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
    inside = all_true(builder, tests)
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


def use_window(access: LinearAccess, view: SSAValue, at: Sequence[SSAValue]) -> None:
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


def hoist_indices(loop: tile.GridOp | scf.ForOp) -> None:
    """Move out the integer scalars that are the same for all iterations. A grid's views move too."""
    views = tile.ViewType if isinstance(loop, tile.GridOp) else ()
    for op in ops_of(loop)[1:]:
        types = [x.type for x in (*op.operands, *op.results) if not isinstance(x.type, views)]
        on_integers = all(tile.is_scalar(x) and not tile.dtype_of(x).is_float for x in types)
        if is_pure(op) and on_integers and not any(is_inside(x, loop) for x in op.operands):
            move([op], Builder.before(loop))
