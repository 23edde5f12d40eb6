"""Divide rows that are too long for one block among the blocks of a cluster.

Each block takes one segment of the long axis, so every element is still read once and kept in registers. A
reduction along the axis becomes:

    reduce this block's segment
    send the result to this block's column of a table in every block's shared memory
    wait on the mbarrier that counts the bytes arriving in this block's table
    reduce the table

All the blocks then hold the same bits, and so take the same branches. Inside a loop the table is reused, so
plain writes between two cluster barriers replace the sends. Those barriers cost a GPU-wide fence.

A block's shared memory may be written only once the block has started, which it signals by arriving on the
cluster barrier at the top of the kernel. No block can exit too early, because each waits for everything that
is written to it.
"""

from dataclasses import dataclass
from math import prod

from xdsl.dialects.builtin import f32, i32
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, host, mbarrier, tile, warp
from ...dialects.builder import INDEX, Builder
from ...dialects.schedule import LaunchSchedule
from ...dialects.tile.functions import identity
from ...hardware.architectures import VECTOR_BYTES
from ..analysis.flow import LOOPS, ancestors, users
from ..analysis.long_axis import axis_of, is_long
from ..rewriting import LaunchPass, guard, replace, replace_later_uses, retype
from .exchanges import with_extents

_OUTPUTS = (tile.StoreOp, tile.ScatterOp, tile.AtomicOp, tile.PrintOp)


def _segment_length(length: int, blocks: int) -> int:
    """Each block's share of the axis. An inexact one is rounded up to whole vectors, so the last is short."""
    return length // blocks if length % blocks == 0 else -(-length // (blocks * VECTOR_BYTES)) * VECTOR_BYTES


def _cluster_barrier() -> list[Operation]:
    return [warp.ClusterArriveOp(), warp.ClusterWaitOp()]


class _Splitter:
    def __init__(self, launch: host.LaunchOp, length: int) -> None:
        self.launch, self.length, self.blocks = launch, length, launch.cluster_size
        self.segment = _segment_length(length, self.blocks)
        self.ragged = self.segment * self.blocks != length
        self.ops = list(launch.body.walk())
        self.top = Builder.before(self.ops[0])
        self.rank = self.top.value(warp.RankOp(), "rank")
        self.offset = self.top.mul(self.top.convert(self.rank, INDEX), self.segment)
        self.start: Operation | None = None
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
        return tile.RegType(with_extents(type.shape, axis, self.segment), type.element)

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
        if self.ragged:  # Cut the view at the end of the whole window, so that the last segment stops there.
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
            new = tile.GatherOp(op.view, op.indices, tile.shape_of(long.type), mask, op.fill, bool(op.padded))
        elif isinstance(op, tile.AtomicOp):
            new = tile.AtomicOp(op.function.data, op.value, op.view, op.indices, mask)
            new.order = op.order
        else:
            assert isinstance(op, tile.ScatterOp)
            new = tile.ScatterOp(op.value, op.view, op.indices, mask)
        self.axes |= dict.fromkeys(new.results, self.axes[long])
        replace(op, *builder.insert(new).results)

    def finish(self, op: tile.ReduceOp) -> None:
        function, axis, partial = op.function.data, op.axis.data, op.result
        if self.ragged:
            builder, dtype = Builder.before(op), tile.dtype_of(partial.type)
            neutral = identity(function, dtype)
            op.operands = [builder.apply("select", self.inside(builder, op.source), op.source, neutral)]

        around, builder = list(ancestors(op, self.launch)), Builder.after(op)
        if self.start is None:
            self.start = self.top.insert(warp.ClusterArriveOp(relaxed=True))
            (Builder.before(around[-1]) if around else builder).insert(warp.ClusterWaitOp())
        readers, dtype = set(users(partial)), tile.dtype_of(partial.type)
        own = partial if dtype.bytes >= 4 else builder.convert(partial, f32 if dtype.is_float else i32)
        partials = self.exchange(builder, own, axis, repeats=any(isinstance(x, LOOPS) for x in around))
        whole = builder.convert(
            builder.value(tile.ReduceOp(function, partials, axis)), tile.element_of(partial.type)
        )
        replace_later_uses(partial, whole, set(users(partial)) - readers)

    def exchange(self, builder: Builder, own: SSAValue, axis: int, repeats: bool) -> SSAValue:
        """Gather every block's tile, side by side along `axis`."""
        assert self.start
        shape, element = with_extents(tile.shape_of(own.type), axis, self.blocks), tile.element_of(own.type)
        setup = Builder.before(self.start)
        table = setup.value(tile.AllocOp("partials", tile.SharedType(shape, element)), "partials")
        origin = builder.indices([0] * len(shape))
        column = [*origin[:axis], builder.convert(self.rank, INDEX), *origin[axis + 1 :]]
        peers = [builder.constant(peer, i32) for peer in range(self.blocks)]
        if repeats:  # The first barrier lets the other blocks finish reading the table's previous contents.
            writes = [tile.WriteOp(own, table, column, peer) for peer in peers]
            for op in (*_cluster_barrier(), *writes, *_cluster_barrier()):
                builder.insert(op)
        else:
            landed, zero = setup.value(mbarrier.AllocOp("landed", 1), "landed"), setup.constant(0, i32)
            setup.insert(mbarrier.InitOp(landed, 1))
            setup.insert(mbarrier.FenceOp())
            size = prod(shape) * tile.dtype_of(element).bytes
            builder.insert(mbarrier.ArriveOp(landed, zero, "role", expect=size))
            for peer in peers:
                builder.insert(async_copy.SendOp(own, table, column, peer, landed, zero))
            builder.insert(mbarrier.WaitOp(landed, zero, zero))
        return builder.value(tile.ReadOp(table, origin, tile.RegType(shape, element)))


@dataclass(frozen=True)
class SplitRows(LaunchPass):
    """Divide a launch's `split_axis` among the blocks of each cluster, and reduce across those blocks."""

    name = "tile-split-rows"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if length := LaunchSchedule.split_axis.pop(launch):
            _Splitter(launch, length).run()
