"""Share rows that are too long for one block among the blocks of a cluster.

Each block takes one stretch of the long axis, so every element is still read once and kept in registers.
A reduction along the axis becomes

    reduce this block's stretch
    write the result to this block's column of a table in every block's shared memory
    warp.cluster_arrive, warp.cluster_wait
    reduce the table

after which all the blocks hold the same bits, and so take the same branches. A block may be written to only
once it has started, which an arrival at the top of the kernel shows. None can exit too early: the last
write to a block comes before a barrier that the block waits at.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import INDEX, Builder
from ...dialects.definition import Number
from ...dialects.tile.functions import identity
from ...hardware.architectures import VECTOR_BYTES
from ..analysis.flow import LOOPS, ancestors
from ..analysis.long_axis import axis_of, is_long
from ..marks import SPLIT
from ..rewriting import LaunchPass, guard, replace, replace_later_uses, retype

_OUTPUTS = (tile.StoreOp, tile.ScatterOp, tile.AtomicOp, tile.PrintOp)


def _stretch(length: int, blocks: int) -> int:
    """Each block's share of the axis. Where that is not exact, it is whole vectors and the last is short."""
    return length // blocks if length % blocks == 0 else -(-length // (blocks * VECTOR_BYTES)) * VECTOR_BYTES


def _with_extent(shape: Sequence[int], axis: int, extent: int) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis + 1 :])


class _Splitter:
    def __init__(self, launch: host.LaunchOp, length: int) -> None:
        self.launch, self.length, self.blocks = launch, length, launch.cluster_size
        self.stretch = _stretch(length, self.blocks)
        self.ragged = self.stretch * self.blocks != length
        self.ops = list(launch.body.walk())
        self.top = Builder.before(self.ops[0])
        self.rank = self.top.value(warp.RankOp(), "rank")
        self.offset = self.top.mul(self.top.convert(self.rank, INDEX), self.stretch)
        self.started = False
        self.axes: dict[SSAValue, int] = {}

    def run(self) -> None:
        values = [x for op in self.ops for x in op.results]
        values += [
            x for op in self.ops for region in op.regions for block in region.blocks for x in block.args
        ]
        long = {op for op in self.ops if is_long(op, self.length)}
        self.axes = {
            retype(value, self.narrowed(value, axis)): axis
            for value in values
            if (axis := axis_of(value, self.length)) is not None
        }
        for op in self.ops:
            if op in long:
                self.divide(op)
            elif isinstance(op, _OUTPUTS):
                guard([op], Builder.before(op).apply("eq", self.rank, 0))

    def narrowed(self, value: SSAValue, axis: int) -> tile.RegType:
        type = tile.RegType.of(value)
        return tile.RegType(_with_extent(type.shape, axis, self.stretch), type.element)

    def positions(self, builder: Builder, like: SSAValue) -> SSAValue:
        iota = builder.value(tile.IotaOp(tile.shape_of(like.type), self.axes[like]))
        return builder.add(iota, builder.convert(self.offset, i32))

    def inside(self, builder: Builder, like: SSAValue) -> SSAValue:
        return builder.apply("lt", self.positions(builder, like), self.length)

    def divide(self, op: Operation) -> None:
        builder = Builder.before(op)
        match op:
            case tile.IotaOp() if op.axis.data == self.axes[op.result]:
                positions = self.positions(builder, op.result)
                self.axes[positions] = op.axis.data
                replace(op, positions)
            case tile.WindowOp():
                self.shift(builder, op)
            case tile.ReduceOp() if op.axis.data == self.axes[op.source]:
                self.finish(op)
            case tile.IndexedOp() if self.ragged:
                self.mask(builder, op)
            case tile.AssertOp() if self.ragged:
                op.operands = [builder.apply("select", self.inside(builder, op.condition), op.condition, 1)]

    def shift(self, builder: Builder, op: tile.WindowOp) -> None:
        view, at, axis = op.view, list(op.at), op.axes.data[self.axes[op.tile]]
        if self.ragged:  # The view ends where the whole window does, so that the last stretch stops there.
            sizes = [builder.dim(view, number) for number in range(len(at))]
            end = builder.apply("max", builder.add(at[axis], self.length), 0)
            sizes[axis] = builder.apply("min", sizes[axis], end)
            view = builder.view(view, 0, sizes, [builder.stride(view, number) for number in range(len(at))])
        at[axis] = builder.add(at[axis], self.offset)
        op.operands = [view, *at, *op.operands[1 + len(at) :]]

    def mask(self, builder: Builder, op: tile.IndexedOp) -> None:
        long = next(x for x in (*op.results, *op.operands) if x in self.axes)
        mask = self.inside(builder, long)
        mask = builder.apply("and", mask, op.mask) if op.mask else mask
        if isinstance(op, tile.GatherOp):
            new = tile.GatherOp(op.view, op.indices, tile.shape_of(long.type), mask, op.fill)
        elif isinstance(op, tile.AtomicOp):
            new = tile.AtomicOp(op.function.data, op.value, op.view, op.indices, mask)
        else:
            assert isinstance(op, tile.ScatterOp)
            new = tile.ScatterOp(op.value, op.view, op.indices, mask)
        self.axes |= dict.fromkeys(new.results, self.axes[long])
        replace(op, *builder.insert(new).results)

    def finish(self, op: tile.ReduceOp) -> None:
        function, axis, partial = op.function.data, op.axis.data, op.result
        if self.ragged:
            builder, format = Builder.before(op), tile.format_of(partial.type)
            neutral = identity(function, format.kind, format.bytes)
            op.operands = [builder.apply("select", self.inside(builder, op.source), op.source, neutral)]

        around = list(ancestors(op, self.launch))
        builder = Builder.after(op)
        if not self.started:
            self.started = True
            self.top.insert(warp.ClusterArriveOp(relaxed=True))
            (Builder.before(around[-1]) if around else builder).insert(warp.ClusterWaitOp())
        if any(isinstance(parent, LOOPS) for parent in around):  # Peers may still be reading the last table.
            builder.insert(warp.ClusterArriveOp())
            builder.insert(warp.ClusterWaitOp())

        shape, element = (
            _with_extent(tile.shape_of(partial.type), axis, self.blocks),
            tile.element_of(partial.type),
        )
        table = self.top.value(tile.AllocOp("partials", tile.SharedType(shape, element)), "partials")
        origin = builder.indices([0] * len(shape))
        column = [*origin[:axis], builder.convert(self.rank, INDEX), *origin[axis + 1 :]]
        writes = [
            builder.insert(tile.WriteOp(partial, table, column, builder.constant(peer, i32)))
            for peer in range(self.blocks)
        ]
        builder.insert(warp.ClusterArriveOp())
        builder.insert(warp.ClusterWaitOp())
        partials = builder.value(tile.ReadOp(table, origin, tile.RegType(shape, element)))
        replace_later_uses(partial, builder.value(tile.ReduceOp(function, partials, axis)), writes)


@dataclass(frozen=True)
class SplitRows(LaunchPass):
    """Divide the long axis of a marked launch among each cluster's blocks, and reduce across them."""

    name = "tile-split-rows"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if isinstance(length := launch.attributes.pop(SPLIT, None), Number):
            _Splitter(launch, length.data).run()
