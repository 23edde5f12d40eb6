"""Divide a copy between a window and a swizzled tile into boxes for the Tensor Memory Accelerator (TMA)."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile, warp
from ...dialects.builder import INDEX, Builder, Operand, integer_of
from ...hardware.architectures import MAX_BOX_EXTENT
from ...hardware.shared_layout import SWIZZLE_ROWS, SwizzleAtom
from ...hardware.stacking import box_of
from ...hardware.tcgen05 import PAIR
from ..analysis.effects import is_pure
from ..analysis.flow import dependencies, result_of
from ..analysis.slices import slice_of
from ..analysis.wide import may_be_wide
from ..rewriting import backward_slice, erase
from ..stacked import shifted

_FAR_BEFORE = -(2**30)


def _are_equivalent(a: SSAValue, b: SSAValue) -> bool:
    """Whether two values are computed by the same pure ops from the same inputs."""
    x, y = a.owner, b.owner
    if a is b or not (isinstance(x, Operation) and isinstance(y, Operation) and is_pure(x)):
        return a is b
    same = (x.name, x.properties, a.type, len(x.operands)) == (y.name, y.properties, b.type, len(y.operands))
    return same and len(x.results) == 1 and all(map(_are_equivalent, x.operands, y.operands))


def _reused(new: async_copy.TensorMapOp) -> SSAValue:
    """Reuse an equal tensor map of the host plan, because each costs an encoding and a cache miss."""
    earlier = new.prev_op
    while earlier and not (
        isinstance(earlier, async_copy.TensorMapOp) and _are_equivalent(earlier.result, new.result)
    ):
        earlier = earlier.prev_op
    if earlier is None:
        return new.result
    for op in reversed(
        backward_slice(
            new.results, lambda op: is_pure(op) and op.parent is new.parent and earlier.is_before_in_block(op)
        )
    ):
        if not any(x.first_use for x in op.results):
            erase(op)
    return earlier.results[0]


class Boxes:
    """The tensor map for a window, and the coordinates of any of its boxes."""

    def __init__(
        self, builder: Builder, op: tile.WindowOp, launch: host.LaunchOp, swizzle_atom: SwizzleAtom, rows: int
    ) -> None:
        """One thread will copy `rows` rows in as few boxes as possible, at the builder's insertion point."""
        self.builder, self.window, axes, self.minor = builder, op, op.axes.data, swizzle_atom.minor
        self.stack = op.extents[:-1] if len(axes) > 2 else (rows,)
        heights = range(min(rows, MAX_BOX_EXTENT) // SWIZZLE_ROWS * SWIZZLE_ROWS, 0, -SWIZZLE_ROWS)
        self.height = next(height for height in heights if rows % height == 0 and box_of(self.stack, height))
        self.width = swizzle_atom.width // tile.dtype_of(op.view.type).bytes
        inner = axes if self.minor else axes[::-1]
        self.order = [*(axis for axis in range(len(op.at)) if axis not in inner), *inner]
        plan = Builder(Builder.before(launch).point, op.location)
        box = [*[1] * (len(op.at) - len(inner)), *(box_of(self.stack, self.height) or ()), self.width]
        part = slice_of(op, launch)
        base, order = (part.base, [part.axes[x] for x in self.order]) if part else (op.view, self.order)
        name, cut = f"{base.name_hint or 'view'}_map", self.order.index(part.cut) if part else None

        def map_of(view: SSAValue) -> SSAValue:
            return _reused(
                plan.insert(
                    async_copy.TensorMapOp(plan.permute(view, order), box, cut, "tf32" in op.properties)
                )
            )

        if pick := result_of(base, tile.PickOp):
            self.map = Builder.after(pick).value(tile.PickOp(pick.index, list(map(map_of, pick.choices))))
        else:
            self.map = map_of(base)
        self.map.name_hint = name
        self.end, self.at = list[SSAValue](), list(op.at)
        for axis, x in enumerate(op.at):
            if may_be_wide(x):  # TMA takes 32 bits of a coordinate, and those must be out of bounds too.
                end = builder.dim(base, part.axes[axis] if part else axis)
                self.at[axis] = builder.apply("max", builder.apply("min", x, end), _FAR_BEFORE)
        if part:
            beyond = builder.sub(builder.dim(base, part.axes[part.cut]), part.length)
            self.at[part.cut] = builder.add(beyond, builder.apply("min", self.at[part.cut], part.length))
            # The slice may be empty, with an end below zero.
            self.end = [builder.apply("max", builder.add(part.start, part.length), 0)]

    def origin(self, row: Operand, column: Operand) -> list[SSAValue]:
        """The tile's coordinates of a row of a swizzle atom and a position along the contiguous axis."""
        return self.builder.indices([row, column] if self.minor else [column, row])

    def coordinates(self, origin: Sequence[Operand]) -> list[SSAValue]:
        """The coordinates in the tensor map of the tile's element `origin`."""
        at = shifted(self.builder, self.window, origin, self.at)
        return [*self.end, *(at[axis] for axis in self.order)]


def same_across_cluster(values: list[SSAValue], cluster: int) -> bool:
    """Whether these values are the same in all the blocks of a cluster."""

    def is_cluster_number(value: SSAValue) -> bool:
        op = result_of(value, arith.DivSIOp)
        return op is not None and isinstance(op.lhs.owner, warp.BlockOp) and integer_of(op.rhs) == cluster

    sources = (x.owner for x in dependencies(values, is_cluster_number))
    return not any(isinstance(op, warp.BlockOp | warp.RankOp | tile.AtomicOp | tile.ReadOp) for op in sources)


def multicast_share(type: tile.SharedType, cluster: int) -> tuple[int, int] | None:
    """The rows and columns that each block of a cluster loads for all. Whole swizzle atoms are preferred."""
    assert type.swizzle_atom is not None
    rows, columns = type.shape[1 - type.minor], type.shape[type.minor]
    if columns * tile.dtype_of(type).bytes % (type.swizzle_atom.width * cluster) == 0:
        return rows, columns // cluster
    return (rows // cluster, columns) if rows % (SWIZZLE_ROWS * cluster) == 0 else None


def _load_pixels(
    builder: Builder, copy: tile.CopyToSharedOp, launch: host.LaunchOp, barriers: SSAValue, slot: SSAValue
) -> None:
    type, rank = tile.SharedType.of(copy.shared), tile.ViewType.of(copy.view).rank
    assert type.swizzle_atom is not None
    (rows, columns), width = type.shape, type.swizzle_atom.width // tile.dtype_of(type).bytes
    map = async_copy.TensorMapOp(copy.view, [*[1] * (rank - 2), rows, width])
    Builder(Builder.before(launch).point, copy.location).insert(map).im2col = copy.im2col
    for column in range(0, columns, width):
        at = [builder.add(x, column * (axis == rank - 1)) for axis, x in enumerate(copy.at)]
        builder.insert(
            async_copy.LoadOp(map.result, at, copy.shared, builder.indices([0, column]), barriers, slot)
        )


def load_boxes(
    builder: Builder,
    copy: tile.CopyToSharedOp,
    launch: host.LaunchOp,
    barriers: SSAValue,
    slot: SSAValue,
    multicast: bool,
    pair: bool = False,
    once: bool = False,
) -> None:
    """Start the TMA loads that implement `copy`. With `multicast`, start only this block's share of them.

    The two blocks of a `pair` load different tiles, so each multicasts its tile to its counterparts in the
    other pairs.
    """
    type = tile.SharedType.of(copy.shared)
    assert type.swizzle_atom is not None
    if copy.im2col:
        return _load_pixels(builder, copy, launch, barriers, slot)
    whole = multicast_share(type, 1)
    group = PAIR if pair else 1
    share = multicast_share(type, launch.cluster_size // group) if multicast else whole
    assert whole and share
    rank = builder.constant(0)
    if multicast:
        rank = builder.convert(builder.apply("div", builder.value(warp.RankOp(), "rank"), group), INDEX)
    top, left = (builder.mul(rank, part if part < full else 0) for part, full in zip(share, whole))
    boxes = Boxes(builder, copy, launch, type.swizzle_atom, share[0])
    for column in range(0, share[1], boxes.width):
        for row in range(0, share[0], boxes.height):
            origin = boxes.origin(builder.add(top, row), builder.add(left, column))
            at = boxes.coordinates(origin)
            builder.insert(
                async_copy.LoadOp(boxes.map, at, copy.shared, origin, barriers, slot, multicast, pair, once)
            )
