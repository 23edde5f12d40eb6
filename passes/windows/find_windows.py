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

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.traits import IsTerminator

from ...dialects import tile
from ...dialects.builder import Builder, integer_of
from ...dialects.levels import architecture_of, checks_indices, has_small_mmas
from ...hardware.architectures import VECTOR_BYTES
from ..analysis.alignment import alignment_of, divisor, start_and_step
from ..analysis.effects import has_effects, is_pure
from ..analysis.flow import dependencies, is_tile, ops_of
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import MIN_PIECE
from ..cse import cse
from ..rewriting import all_of, erase, move, remove_dead_code
from ..tile.specialise import GENERAL
from .accesses import (
    Indexed,
    LinearAccess,
    ViewAxis,
    hoist_indices,
    linear_accesses,
    only_combines,
    remark,
    strided_view,
    use_window,
)
from .host_views import variant_for_tma
from .polynomials import Polynomials
from .variants import GENERAL_WINDOWS, all_true


def _vector_bytes(view: SSAValue, at: Sequence[SSAValue]) -> int:
    """The widest access that a window of the view is likely to allow."""
    (unit, align), size = alignment_of(view, likely=True), tile.dtype_of(view.type).bytes
    return 0 if unit is None else min(align, divisor(at[unit], likely=True) * size)


def _in_the_kernel(access: LinearAccess, polynomials: Polynomials, least_bytes: int) -> tile.AssertOp | None:
    """Use a view of just the elements that the mask keeps, if it has wide accesses. Return its check."""
    builder, corner, axes = Builder.before(access.op), access.corner, list[ViewAxis]()
    emit = partial(polynomials.emit, builder)
    wanted = all_true(builder, [builder.apply("ge", emit(x), 0) for x in access.conditions])
    for axis in access.axes:
        start = reduce(partial(builder.apply, "max"), map(emit, axis.starts), builder.constant(0))
        stop = reduce(partial(builder.apply, "min"), map(emit, axis.stops), builder.constant(axis.extent))
        size = builder.apply("max", builder.sub(stop, start), 0)
        size = builder.apply("select", wanted, size, 0) if access.conditions else size
        first = polynomials.scalar(start)
        corner = [x + first * step for x, step in zip(corner, axis.steps)]
        axes.append(ViewAxis(polynomials.scalar(size), axis.steps, first * -1))
    checks = checks_indices(access.op)
    view, inside = strided_view(builder, polynomials, access.op.view, corner, axes, checks)
    if _vector_bytes(view, at := [emit(axis.at) for axis in axes]) >= least_bytes:
        empty = (builder.apply("eq", emit(axis.size), 0) for axis in axes)
        valid = reduce(partial(builder.apply, "or"), empty, inside)
        message = f"an index of {access.op.name} is out of bounds"
        check = builder.insert(tile.AssertOp(valid, message)) if checks else None
        use_window(access, view, at)
        return check
    return remark(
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


def _find_windows(grid: tile.GridOp) -> None:
    multiplies, plan = bool(tensor_core_matmuls(grid)), grid.parent_block()
    assert plan is not None
    before, variants = set(plan.ops), [grid]
    for loop in all_of(scf.ForOp, grid):
        if any(isinstance(op, Indexed) for op in ops_of(loop)) and loop.iter_args:
            hoist_indices(loop)
    is_fallback = grid.label.data.endswith((GENERAL, GENERAL_WINDOWS))
    if multiplies and "TMA" in architecture_of(grid).features and not is_fallback:
        variants += filter(None, [variant_for_tma(grid)])
    for variant in variants:
        polynomials, least = Polynomials(), MIN_PIECE if multiplies else VECTOR_BYTES
        checks = [_in_the_kernel(x, polynomials, least) for x in linear_accesses(variant, polynomials)]
        for check in filter(None, checks):
            _delay(check)
        _count_from_the_start(variant)
        for loop in all_of(scf.ForOp, variant) if has_small_mmas(variant) else ():
            hoist_indices(loop)  # Their copies will be in branches, from which ptxas hoists nothing.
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
            if any(not isinstance(x, tile.AtomicOp) or only_combines(x, grid) for x in indexed):
                _find_windows(grid)
