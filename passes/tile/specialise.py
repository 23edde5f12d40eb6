"""Give each kernel a fast variant for the arrays that it is likely to get, and a general one for any strides.

    scf.if (host.fits %a unit 1 align 16, and so on for each view) { the kernel, on assumed views }
    else { the kernel as it was }

Later passes rely only on proven alignment. So the first variant gets wide accesses and copies by the Tensor
Memory Accelerator (TMA), and the second gets plain loads.
"""

from dataclasses import dataclass
from functools import reduce

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, StringAttr, i1
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, internals, tile
from ...dialects.builder import Builder, integer_of
from ..analysis.alignment import ViewAlignment, alignment_of, run_axis
from ..analysis.flow import is_inside, is_tile, ops_of, users
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.runs import reads_vectors
from ..rewriting import all_of, backward_slice, move

GENERAL = "_strided"  # The suffix in the name of the variant that assumes nothing.


def _outermost(view: SSAValue, grid: tile.GridOp) -> SSAValue:
    """The view of the host plan that a view inside the kernel was sliced from."""
    while is_inside(view, grid) and isinstance(view.owner, tile.ViewOp):
        view = view.owner.base
    return view


def _is_matrix_of_vectors(op: tile.GatherOp) -> bool:
    return len(tile.shape_of(op.result.type)) == 2 and reads_vectors(op, 1, likely=True)


def _unproven_alignments(grid: tile.GridOp) -> dict[SSAValue, ViewAlignment]:
    """The views of the host plan whose alignment is unproven, and worth a check at run time."""
    multiplies = bool(tensor_core_matmuls(grid))

    def is_slight(op: tile.WindowOp) -> bool:
        """A vector that is stored beside matmuls, as attention's log-sum-exp is, is not worth their TMA."""
        return multiplies and isinstance(op, tile.StoreOp) and len(op.extents) == 1

    accesses = (
        op
        for op in ops_of(grid)[1:]
        if (isinstance(op, tile.WindowOp) and is_tile(op.tile) and not is_slight(op))
        or (isinstance(op, tile.GatherOp | tile.ScatterOp | tile.AtomicOp) and run_axis(op) is not None)
        or (isinstance(op, tile.GatherOp) and _is_matrix_of_vectors(op))
    )
    bases = (_outermost(op.view, grid) for op in accesses)
    views = (
        x for base in bases for x in (base.owner.choices if isinstance(base.owner, tile.PickOp) else [base])
    )
    likely = {view: alignment_of(view, likely=True) for view in views if not is_inside(view, grid)}
    return {
        view: alignment
        for view, alignment in likely.items()
        if alignment.unit is not None and alignment != alignment_of(view)
    }


def _common_strides(
    builder: Builder, grid: tile.GridOp, unproven: dict[SSAValue, ViewAlignment]
) -> dict[SSAValue, dict[int, SSAValue]]:
    """The choices of a pick probably have the strides of the first, and then need no table of their own."""
    found: dict[SSAValue, dict[int, SSAValue]] = {}
    for pick in all_of(tile.PickOp, grid):
        first, shape = pick.choices[0], tile.ViewType.of(pick.result).shape
        if None not in shape and all(x in unproven for x in pick.choices):
            axes = [axis for axis, extent in enumerate(shape) if extent != 1 and axis != unproven[first].unit]
            strides = {axis: builder.stride(first, axis) for axis in axes}
            found |= dict.fromkeys(pick.choices, strides)
    return found


def fork(
    grid: tile.GridOp, unproven: dict[SSAValue, ViewAlignment] | None = None
) -> tuple[Builder, dict[SSAValue, SSAValue]]:
    """Move a kernel into the `else` arm of an alignment check.

    Return a builder for the fast arm, and a map from each checked view to its aligned version there.
    """
    builder, unproven = Builder.before(grid), unproven or _unproven_alignments(grid)
    tests = [builder.value(host.FitsOp(view, *alignment)) for view, alignment in unproven.items()]
    strides = _common_strides(builder, grid, unproven)
    for view, own in strides.items():
        tests += [builder.apply("eq", builder.stride(view, axis), stride) for axis, stride in own.items()]
    fits = reduce(lambda a, b: builder.apply("and", a, b), tests) if tests else builder.constant(1, i1)
    choice = builder.insert(scf.IfOp(fits, [], [scf.YieldOp()], [scf.YieldOp()]))
    fast, general = (builder.at_start(region.block) for region in choice.regions)

    def restrided(view: SSAValue) -> SSAValue:
        if not (own := strides.get(view)):
            return view
        axes = range(tile.ViewType.of(view).rank)
        return fast.view(
            view, 0, [fast.dim(view, x) for x in axes], [own.get(x) or fast.stride(view, x) for x in axes]
        )

    assumed = {
        view: fast.value(tile.AssumeOp(restrided(view), *alignment), view.name_hint)
        for view, alignment in unproven.items()
    }
    grid.label = StringAttr(grid.label.data + GENERAL)
    move([grid], general)
    return fast, assumed


def _measures(view: SSAValue, unit: int) -> dict[SSAValue, int | None]:
    """Map the values that are a view's strides to their axes, and its unit-stride extent to None."""
    op, found = view.owner, dict[SSAValue, int | None]()
    if isinstance(op, tile.AssumeOp):
        found = _measures(op.view, unit)
    elif isinstance(op, tile.ViewOp):
        found = {op.sizes[unit]: None, **{stride: axis for axis, stride in enumerate(op.strides)}}
    elif isinstance(op, host.AllocOp) and tile.ViewType.of(view).shape[unit] is None:
        found[op.size_along(unit)] = None
    for query in users(view):
        if isinstance(query, tile.StrideOp):
            found[query.result] = query.axis.data
        elif isinstance(query, tile.DimOp) and query.axis.data == unit:
            found[query.result] = None
    return {value: axis for value, axis in found.items() if integer_of(value) is None}


def _remeasure(view: SSAValue, grid: tile.GridOp) -> None:
    """Make the kernel's slices take their strides and extents from the view whose alignment is known."""
    unit, plan = alignment_of(view).unit, Builder.before(grid)
    slices = [op for op in all_of(tile.ViewOp, grid) if _outermost(op.result, grid) is view]
    within = backward_slice([x for op in slices for x in op.operands], grid.is_ancestor)
    assert unit is not None
    for value, axis in _measures(view, unit).items():
        if uses := [use for use in value.uses if use.operation in slices or use.operation in within]:
            known = plan.value(tile.DimOp(view, unit) if axis is None else tile.StrideOp(view, axis))
            for use in uses:
                use.operation.operands[use.index] = known


def _specialise(grid: tile.GridOp) -> None:
    if not (label := grid.label).data.endswith(GENERAL) and (unproven := _unproven_alignments(grid)):
        fast, assumed = fork(grid, unproven)
        copy = fast.insert(internals.clone(grid, dict(assumed)))
        copy.label = label
        for view in assumed.values():
            _remeasure(view, copy)


@dataclass(frozen=True)
class Specialise(ModulePass):
    """Make a variant of each kernel for aligned, dense arrays, and choose the variant in the host plan."""

    name = "tile-specialise"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            _specialise(grid)
