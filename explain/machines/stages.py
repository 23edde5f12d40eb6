"""A kernel as a nest of pipelines: the stages of each loop, and the channels between them.

As for the GPU's scheduler, each load, matmul and store is a stage of its own, and the arithmetic between
matmuls is another. Arithmetic is also cut after a reduction, whose users must wait for all of it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Literal

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import tile
from ...passes.analysis.flow import flows, is_tile
from ..arithmetic import Count

Kind = Literal["load", "store", "matmul", "vector", "pipeline"]
_MOVES: dict[type[Operation], Kind] = {
    tile.LoadOp: "load",
    tile.GatherOp: "load",
    tile.StoreOp: "store",
    tile.ScatterOp: "store",
    tile.AtomicOp: "store",
    tile.AtomicCasOp: "store",
}


def bytes_of(value: SSAValue) -> int:
    return prod(tile.shape_of(value.type)) * tile.dtype_of(value.type).bytes


@dataclass(eq=False)
class DataflowStage:
    kind: Kind
    op: Operation
    """The first of its ops."""
    runs: float
    work: float = 0
    """The total over all its runs: bytes for a memory stage, or operations with a multiply-add as one."""
    inner: list["DataflowStage"] = field(default_factory=list)

    def leaves(self) -> Iterator["DataflowStage"]:
        if self.kind != "pipeline":
            yield self
        for stage in self.inner:
            yield from stage.leaves()


@dataclass
class Channel:
    """A tile that one stage makes and others use."""

    value: SSAValue
    source: DataflowStage
    users: list[DataflowStage] = field(default_factory=list)


class PipelineNest:
    def __init__(self, grid: tile.GridOp, counts: Mapping[Operation, Count]) -> None:
        self._counts = counts
        self._channels: dict[SSAValue, Channel] = {}
        self.root = DataflowStage("pipeline", grid, 1, inner=self._stages(grid.body.block))

    @property
    def channels(self) -> list[Channel]:
        return list({id(channel): channel for channel in self._channels.values() if channel.users}.values())

    def _stages(self, block: Block) -> list[DataflowStage]:
        stages: list[DataflowStage] = []
        arithmetic = None
        for op in (op for op in block.ops if op in self._counts):
            count, kind = self._counts[op], _MOVES.get(type(op))
            if op.regions:
                bodies = [self._stages(inner) for region in op.regions for inner in region.blocks]
                stages += [DataflowStage("pipeline", op, count.runs, inner=body) for body in bodies if body]
                for flow in flows(op):  # A variable stays with the stage that updates it.
                    self._alias(flow.targets, flow.sources[::-1])
                arithmetic = None
            elif kind and any(map(is_tile, (*op.operands, *op.results))):
                moved = op.results[0] if kind == "load" else op.operands[-1]
                stages.append(
                    DataflowStage(kind, op, count.runs, count.elements * tile.dtype_of(moved.type).bytes)
                )
                self._connect(op, stages[-1])
            elif isinstance(op, tile.MatmulOp):
                stages.append(DataflowStage("matmul", op, count.runs, count.flops / 2))
                self._connect(op, stages[-1])
                arithmetic = None
            elif isinstance(op, tile.REARRANGEMENTS):
                self._alias(op.results, op.operands)
            elif any(map(is_tile, op.operands)) and op.results:
                if arithmetic is None:
                    stages.append(arithmetic := DataflowStage("vector", op, count.runs))
                arithmetic.work += max(count.flops, count.elements)
                self._connect(op, arithmetic)
                if isinstance(op, tile.ReduceOp | tile.ScanOp):
                    arithmetic = None
        return stages

    def _alias(self, names: Sequence[SSAValue], sources: Sequence[SSAValue]) -> None:
        if channel := next((self._channels[x] for x in sources if x in self._channels), None):
            self._channels |= dict.fromkeys(names, channel)

    def _connect(self, op: Operation, stage: DataflowStage) -> None:
        for channel in (self._channels[x] for x in op.operands if x in self._channels):
            if channel.source is not stage and stage not in channel.users:
                channel.users.append(stage)
        self._channels |= {result: Channel(result, stage) for result in op.results}
