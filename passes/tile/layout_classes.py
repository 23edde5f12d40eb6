"""Layout classes, and the layout that suits a class's own accesses where the hardware requires none."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from math import gcd, prod

from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.internals import operands_of, users_of
from ...hardware.architectures import LANES, VECTOR_BYTES
from ...hardware.layout import Layout, blocked, is_exchanged, is_short_row, patched
from ..analysis.alignment import access_bytes, alignment_of, run_axis
from ..analysis.flow import definer, result_of
from ..analysis.runs import longest_vector, reads_vectors

_INDEXED_WRITES = tile.ScatterOp | tile.AtomicOp
OUTER_PRODUCT_RUN = 4  # Each operand of a thread's patch of the result is then one 16-byte read of f32.
TRANSPOSING_RUN = 8  # A square patch of bytes with this side takes 16 registers.


@dataclass(eq=False)
class LayoutClass:
    members: list[SSAValue] = field(default_factory=list)
    layout: Layout | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tile.shape_of(self.members[0].type)

    @property
    def warps(self) -> int:
        return role_holding(self.members[0]).warps.data

    @cached_property
    def ops(self) -> list[Operation]:
        """Those that define or use its members."""
        return list(dict.fromkeys(op for x in self.members for op in (definer(x), *users_of(x))))


def role_holding(value: SSAValue) -> warp.RoleOp | host.LaunchOp:
    return warp.role_of(definer(value))


def _kept_axes(op: tile.TransposeOp | tile.ReshapeOp) -> dict[int, int]:
    """For each axis of the result that is a whole axis of the source, that axis."""
    if isinstance(op, tile.TransposeOp):
        return dict(enumerate(op.order.data))
    old, new = (
        {(prod(shape[:axis]), extent): axis for axis, extent in enumerate(shape) if extent > 1}
        for shape in (tile.shape_of(op.source.type), tile.shape_of(op.result.type))
    )
    return {axis: old[key] for key, axis in new.items() if key in old}


def _vector_axis(op: tile.IndexedOp) -> int | None:
    """The axis along which the indexed elements are adjacent, if only within each vector."""
    if (axis := run_axis(op)) is None and isinstance(op, tile.GatherOp | tile.ScatterOp):
        axes = reversed(range(len(tile.shape_of(op.indices[-1].type))))
        return next((x for x in axes if reads_vectors(op, x)), None)
    return axis


def _accesses_along(
    layout_classes: dict[SSAValue, LayoutClass], start: LayoutClass, through: tuple[type[Operation], ...]
) -> Iterator[tuple[Operation, int, int]]:
    """The accesses that can be vectors along an axis of a class, each with that axis and its run length.

    Those on the far side of the ops in `through` count too.
    """
    axes_of, pending = {start: {axis: axis for axis in range(len(start.shape))}}, [start]
    for layout_class in pending:
        axes = axes_of[layout_class]
        for op in layout_class.ops:
            if isinstance(op, tile.TransposeOp | tile.ReshapeOp) and isinstance(op, through):
                forward = layout_classes.get(op.source) is layout_class
                neighbour = layout_classes.get(op.result if forward else op.source)
                if neighbour and neighbour not in axes_of:
                    pairs = (pair if forward else pair[::-1] for pair in _kept_axes(op).items())
                    axes_of[neighbour] = {far: axes[near] for far, near in pairs if near in axes}
                    pending.append(neighbour)
            elif isinstance(op, tile.LoadOp | tile.StoreOp):
                unit = alignment_of(op.view, likely=True).unit
                axis = op.axes.data.index(unit) if unit in op.axes.data else None
                if axis is not None and axis in axes and layout_class.shape[axis] > 1:
                    yield op, axes[axis], access_bytes(op)[1] // tile.dtype_of(op.view.type).bytes
            elif isinstance(op, tile.GatherOp | _INDEXED_WRITES) and (axis := _vector_axis(op)) in axes:
                assert axis is not None
                yield op, axes[axis], longest_vector(op, axis)


def _preferred_runs(layout_classes: dict[SSAValue, LayoutClass], start: LayoutClass) -> dict[int, int]:
    """For each axis, how many consecutive elements a thread should hold to vectorise the class's accesses.

    Accesses on the far side of a transpose count too. The axes of stores come first in the result.
    """
    stores, loads = defaultdict[int, int](int), defaultdict[int, int](int)
    longest = VECTOR_BYTES  # The widest dtype that is written takes one vector for each lane.
    for op, axis, run in _accesses_along(layout_classes, start, (tile.TransposeOp,)):
        runs = stores if isinstance(op, tile.StoreOp) else loads
        runs[axis] = max(runs[axis], run)
        if isinstance(op, tile.StoreOp | _INDEXED_WRITES):
            longest = min(longest, VECTOR_BYTES // tile.dtype_of(op.view.type).bytes)
    # Stores decide: they fill whole memory sectors only if neighbouring lanes write neighbouring addresses.
    runs = {axis: stores[axis] or loads[axis] for axis in [*stores, *loads]}
    runs = {axis: min(run, longest) if len(runs) == 1 else run for axis, run in runs.items()}
    return runs | run_before_reordering(layout_classes, start)


def run_before_reordering(layout_classes: dict[SSAValue, LayoutClass], start: LayoutClass) -> dict[int, int]:
    """The run of a load that reshapes separate from a stored class, if it lies across the store's own run."""
    if not any(isinstance(op, tile.ReshapeOp) for op in start.ops):
        return {}
    near = list(_accesses_along(layout_classes, start, (tile.TransposeOp,)))
    if not near or not all(isinstance(op, tile.StoreOp) for op, _, _ in near):
        return {}
    far = _accesses_along(layout_classes, start, (tile.TransposeOp, tile.ReshapeOp))
    taken = {axis for _, axis, _ in near}
    return {axis: run for op, axis, run in far if isinstance(op, tile.LoadOp) and axis not in taken}


def loads_to_exchange(
    layout_classes: dict[SSAValue, LayoutClass], start: LayoutClass
) -> dict[SSAValue, Layout]:
    """The loads that should lie along their own axis and then change threads, each with that layout.

    A thread can transpose a patch by itself, but its warp then fills sectors only if it stores vectors.
    """
    if not {tile.LoadOp, tile.StoreOp}.issubset(map(type, start.ops)):
        return {}
    accesses = list(_accesses_along(layout_classes, start, ()))
    stores = {
        axis: run * tile.dtype_of(op.view.type).bytes
        for op, axis, run in accesses
        if isinstance(op, tile.StoreOp)
    }
    if len(stores) != 1:
        return {}
    ((minor, vector),), shape, found = stores.items(), start.shape, dict[SSAValue, Layout]()
    for op, axis, run in accesses:
        if (
            isinstance(op, tile.LoadOp)
            and axis != minor
            and is_exchanged(vector, shape[minor], shape[axis], prod(shape))
        ):
            run = gcd(run, shape[axis], 1 << (max(prod(shape) // (start.warps * LANES), 1).bit_length() - 1))
            found[op.result] = blocked(shape, start.warps, axis, run)
    return found


def is_outer_product(op: Operation) -> bool:
    if tile.function_of(op) not in ("mul", "fma"):
        return False
    factors = [result_of(x, tile.BroadcastOp) for x in operands_of(op)[:2]]
    shapes = {tile.shape_of(factor.source.type) for factor in factors if factor}
    return len(shapes) == 2 and all(len(shape) == 2 for shape in shapes)


def _swizzled_tiles(layout_class: LayoutClass) -> dict[int, tile.SharedType]:
    """The swizzled shared tiles that a class reads or writes, by their contiguous axes."""
    accesses = [op for op in layout_class.ops if isinstance(op, tile.SharedAccessOp)]
    return {type.minor: type for op in accesses if (type := tile.SharedType.of(op.shared)).swizzle_atom}


def _transposing_runs(layout_class: LayoutClass) -> dict[int, int]:
    """The run lengths for a tile that is read along one axis of shared memory and written along the other."""
    if len(types := _swizzled_tiles(layout_class)) < 2:
        return {}
    return {
        axis: min(VECTOR_BYTES // tile.dtype_of(type).bytes, TRANSPOSING_RUN) for axis, type in types.items()
    }


def _run_in_shared_memory(layout_class: LayoutClass, axis: int) -> int:
    """Four elements, or a whole vector of a narrow tile that only passes from one shared tile to another."""
    accesses = [op for op in layout_class.ops if isinstance(op, tile.SharedAccessOp)]
    along = all(tile.SharedType.of(op.shared).minor == axis for op in accesses)
    kinds = {type(op) for op in layout_class.ops}
    passes = along and tile.WriteOp in kinds and not kinds.isdisjoint({tile.ReadOp, tile.ConcatOp})
    widest = max(tile.dtype_of(x.type).bytes for x in layout_class.members)
    return VECTOR_BYTES // (min(widest, 4) if passes else 4)


def _ordered_axes(layout_class: LayoutClass) -> set[int]:
    """The axes along which a class's elements are combined in order."""
    return {
        op.axis.data
        for op in layout_class.ops
        if isinstance(op, tile.SCANS)
        or (
            isinstance(op, tile.ReduceWithOp) and not op.commutative and op.sources[0] in layout_class.members
        )
    }


def preferred_layout(layout_classes: dict[SSAValue, LayoutClass], layout_class: LayoutClass) -> Layout:
    """The layout that suits a class's own accesses, for a class to which no layout has propagated."""
    shape, warps = layout_class.shape, layout_class.warps
    share = max(prod(shape) // (warps * LANES), 1)
    preferred_runs = _transposing_runs(layout_class) or _preferred_runs(layout_classes, layout_class)
    products = set(filter(is_outer_product, layout_class.ops))
    accesses = _accesses_along(layout_classes, layout_class, ()) if products else ()
    stored = (run for op, _, run in accesses if isinstance(op, tile.StoreOp))
    # Narrow stores of a patch fill no sector, which only many products make up for.
    if products and max(len(products), min(stored, default=OUTER_PRODUCT_RUN)) >= OUTER_PRODUCT_RUN:
        preferred_runs = {1: OUTER_PRODUCT_RUN, 0: OUTER_PRODUCT_RUN}
    if not preferred_runs:
        longest = max((axis for axis, extent in enumerate(shape) if extent > 1), default=0)
        indexed = any(isinstance(op, tile.IndexedOp) for op in layout_class.ops)
        along = next(iter(_swizzled_tiles(layout_class)), longest)
        preferred_runs = {along: 1 if indexed else _run_in_shared_memory(layout_class, along)}
    runs = dict(list(preferred_runs.items())[:2])
    for axis in runs:
        while shape[axis] % runs[axis]:
            runs[axis] //= 2
    while prod(runs.values()) > share:  # Shorter runs are better than idle threads.
        runs[max(reversed(runs), key=lambda axis: runs[axis])] //= 2
    scanned = sorted(_ordered_axes(layout_class))
    reductions = (op for op in layout_class.ops if isinstance(op, tile.REDUCTIONS))
    folded = scanned or {op.axis.data for op in reductions if op.sources[0] in layout_class.members}
    if len(runs) == 1 and (axis := next(iter(runs))) in folded:
        is_stored = any(isinstance(op, tile.StoreOp | tile.ScatterOp) for op in layout_class.ops)
        size = min(
            (tile.dtype_of(op.view.type).bytes for op in layout_class.ops if isinstance(op, tile.LoadOp)),
            default=4,
        )
        if not is_stored and is_short_row(shape[axis], runs[axis], share, size):
            runs[axis] = shape[axis]
    layout = patched(shape, warps, runs) if len(runs) == 2 else blocked(shape, warps, *runs.popitem(), folded)
    # Each warp of a scan then has only one total to pass on.
    return reduce(Layout.warps_outermost, scanned, layout)
