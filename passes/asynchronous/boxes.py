"""Cutting a copy between a window and a tile in panels into the boxes that TMA moves."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, tile, warp
from ...dialects.builder import INDEX, Builder, Operand, integer_of
from ...hardware.architectures import MAX_BOX_EXTENT
from ...hardware.shared_layout import SWIZZLE_ROWS, Panels
from ...hardware.stacking import box_of, place_of
from ...hardware.tcgen05 import PAIR
from ..analysis.flow import dependencies
from ..analysis.slices import slice_of
from ..rewriting import cone, erase, is_pure, result_of


def shifted(
    builder: Builder, op: tile.WindowOp, origin: Sequence[Operand], at: Sequence[SSAValue] = ()
) -> list[SSAValue]:
    """The view's coordinates of the element `origin` of a matrix, whose rows may stand for several axes.

    They count from `at`, or else from the window's own place.
    """

    def divide(row: Operand, extent: int) -> tuple[Operand, Operand]:
        if isinstance(row, int):
            return divmod(row, extent)
        return builder.apply("div", row, extent), builder.apply("rem", row, extent)

    if len(origin) < len(op.extents):
        origin = [*place_of(origin[0], op.extents[:-1], divide), origin[1]]
    shifts = dict(zip(op.axes.data, origin))
    return [builder.add(x, shifts.get(axis, 0)) for axis, x in enumerate(at or op.at)]


def _alike(a: SSAValue, b: SSAValue) -> bool:
    """Whether two values are computed in the same way from the same things."""
    x, y = a.owner, b.owner
    if a is b or not (isinstance(x, Operation) and isinstance(y, Operation) and is_pure(x)):
        return a is b
    same = (x.name, x.properties, a.type, len(x.operands)) == (y.name, y.properties, b.type, len(y.operands))
    return same and len(x.results) == 1 and all(map(_alike, x.operands, y.operands))


def _reused(new: async_copy.TensorMapOp) -> SSAValue:
    """An equal map from earlier in the plan, if there is one: each costs an encoding and a cache miss."""
    earlier = new.prev_op
    while earlier and not (
        isinstance(earlier, async_copy.TensorMapOp) and _alike(earlier.result, new.result)
    ):
        earlier = earlier.prev_op
    if earlier is None:
        return new.result
    for op in reversed(
        cone(
            new.results, lambda op: is_pure(op) and op.parent is new.parent and earlier.is_before_in_block(op)
        )
    ):
        if not any(x.first_use for x in op.results):
            erase(op)
    return earlier.results[0]


class Boxes:
    """The tensor map for a window, and the coordinates of any of its boxes."""

    def __init__(
        self, builder: Builder, op: tile.WindowOp, launch: host.LaunchOp, panels: Panels, rows: int
    ) -> None:
        """`rows` are to be moved by one thread, in as few boxes as there can be, where `builder` stands."""
        self.builder, self.window, axes, self.minor = builder, op, op.axes.data, panels.minor
        self.stack = op.extents[:-1] if len(axes) > 2 else (rows,)
        heights = range(min(rows, MAX_BOX_EXTENT) // SWIZZLE_ROWS * SWIZZLE_ROWS, 0, -SWIZZLE_ROWS)
        self.height = next(height for height in heights if rows % height == 0 and box_of(self.stack, height))
        self.width = panels.width // tile.format_of(op.view.type).bytes
        inner = axes if self.minor else axes[::-1]
        self.order = [*(axis for axis in range(len(op.at)) if axis not in inner), *inner]
        plan = Builder(Builder.before(launch).point, op.location)
        box = [*[1] * (len(op.at) - len(inner)), *(box_of(self.stack, self.height) or ()), self.width]
        part = slice_of(op, launch)
        base, order = (part.base, [part.axes[x] for x in self.order]) if part else (op.view, self.order)
        name, cut = f"{base.name_hint or 'view'}_map", self.order.index(part.cut) if part else None
        self.map = _reused(plan.insert(async_copy.TensorMapOp(plan.permute(base, order), box, cut)))
        self.map.name_hint = name
        self.end, self.at = list[SSAValue](), list(op.at)
        if part:
            beyond = builder.sub(builder.dim(base, part.axes[part.cut]), part.length)
            self.at[part.cut] = builder.add(beyond, builder.apply("min", op.at[part.cut], part.length))
            self.end = [builder.apply("max", builder.add(part.start, part.length), 0)]  # If it is empty.

    def origin(self, row: Operand, column: Operand) -> list[SSAValue]:
        """The tile's coordinates of a place given as a row of a panel and a position along the minor axis."""
        return self.builder.indices([row, column] if self.minor else [column, row])

    def coordinates(self, origin: Sequence[Operand]) -> list[SSAValue]:
        """The map's coordinates of the tile's element `origin`."""
        at = shifted(self.builder, self.window, origin, self.at)
        return [*self.end, *(at[axis] for axis in self.order)]


def same_across_cluster(values: list[SSAValue], cluster: int) -> bool:
    def is_cluster_number(value: SSAValue) -> bool:
        op = result_of(value, arith.DivSIOp)
        return op is not None and isinstance(op.lhs.owner, warp.BlockOp) and integer_of(op.rhs) == cluster

    sources = (x.owner for x in dependencies(values, is_cluster_number))
    return not any(isinstance(op, warp.BlockOp | warp.RankOp | tile.AtomicOp | tile.ReadOp) for op in sources)


def shares(type: tile.SharedType, cluster: int) -> tuple[int, int] | None:
    """The rows and the columns that each block of a cluster fetches for all: whole panels if it can."""
    assert type.panels is not None
    rows, columns = type.shape[1 - type.minor], type.shape[type.minor]
    if columns * tile.format_of(type).bytes % (type.panels.width * cluster) == 0:
        return rows, columns // cluster
    return (rows // cluster, columns) if rows % (SWIZZLE_ROWS * cluster) == 0 else None


def load_boxes(
    builder: Builder,
    fetch: tile.FetchOp,
    launch: host.LaunchOp,
    barriers: SSAValue,
    slot: SSAValue,
    multicast: bool,
    pair: bool = False,
    once: bool = False,
) -> None:
    """Start the TMA loads that do the work of `fetch`; with `multicast`, this block's share of them.

    The blocks of a `pair` load different tiles, so each shares its own with the other pairs.
    """
    type = tile.SharedType.of(fetch.shared)
    assert type.panels is not None
    whole = shares(type, 1)
    group = PAIR if pair else 1
    share = shares(type, launch.cluster_size // group) if multicast else whole
    assert whole and share
    rank = builder.constant(0)
    if multicast:
        rank = builder.convert(builder.apply("div", builder.value(warp.RankOp(), "rank"), group), INDEX)
    top, left = (builder.mul(rank, part if part < full else 0) for part, full in zip(share, whole))
    boxes = Boxes(builder, fetch, launch, type.panels, share[0])
    for column in range(0, share[1], boxes.width):
        for row in range(0, share[0], boxes.height):
            origin = boxes.origin(builder.add(top, row), builder.add(left, column))
            at = boxes.coordinates(origin)
            builder.insert(
                async_copy.LoadOp(boxes.map, at, fetch.shared, origin, barriers, slot, multicast, pair, once)
            )
