"""Write the merged kernel: a table with a row for each work tile, and one branch for each kind of stage.

    tile.grid (%n) to (%work_tiles) ordered {
      if (table[n].kind == 0) {
        %weights = tile.pick table[n].instance of (%weights_0, %weights_1, ...)
        tile.wait %counters[table[n].counter] until table[n].count
        for (table[n].start ... table[n].stop) { the stage's own body }
        tile.atomic add 1, %counters[table[n].signals]
      } else ...
      tile.pace %counters[table[n].counter] until table[n].count or table[n].taken
    }

Equal stages share a branch, so the code does not grow with the number of a model's layers.
"""

from collections.abc import Hashable, Sequence
from enum import IntEnum
from functools import partial
from math import prod

import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, TensorType, UnitAttr, i32
from xdsl.ir import Operation, SSAValue

from ....dialects import host, tile
from ....dialects.builder import INDEX, Builder, integer_of
from ....dialects.levels import architecture_of
from ....hardware.shared_layout import SWIZZLE_ROWS
from ...analysis.effects import is_pure
from ...analysis.flow import ops_of, uses_within
from ...analysis.matmuls import tensor_core_matmuls
from ...analysis.memory import roots, written_roots
from ...rewriting import all_of, clone, erase
from ..ordered import resident_blocks
from ..persist import row_major
from ..prefetching import prefetch_weights
from .dependences import Order
from .stages import Stage, identity

COUNTER_PITCH = 8  # Each counter has a 32-byte sector of its own.
PREFETCHED_BYTES = 2**24  # For a whole stage, which leaves most of L2 free.


class Column(IntEnum):
    """The first columns of the table. After them come any fixed coordinates, and then the signals."""

    KIND = 0
    INSTANCE = 1
    START = 2
    STOP = 3
    COUNTER = 4
    COUNT = 5
    TAKEN = 6


def _invariant_ops(grid: tile.GridOp) -> list[Operation]:
    """The ops that compute the scalars which all work tiles share, such as the scale of a norm."""
    written, varying, invariant = written_roots(grid), set[SSAValue](grid.body.block.args), list[Operation]()

    def can_repeat(op: Operation) -> bool:
        unchanged = isinstance(op, tile.LoadOp) and written.isdisjoint(roots(op.view))
        return unchanged or is_pure(op) or isinstance(op, scf.ForOp | scf.YieldOp)

    for op in grid.body.ops:
        if all(map(can_repeat, ops_of(op))) and varying.isdisjoint(uses_within(op)):
            invariant.append(op)
        else:
            varying.update(op.results)
    hoisted, needed = list[Operation](), set[SSAValue]()
    for op in reversed(invariant):
        if any(tile.is_scalar(x.type) or x in needed for x in op.results):
            hoisted.insert(0, op)
            needed |= uses_within(op)
    return hoisted


def _loads_run_ahead(grid: tile.GridOp) -> bool:
    """Whether a producer role will fetch a stage's weights before its wait, so that it needs no prefetch.

    The role cannot fetch a matmul's weights before its other operand, which must wait.
    """
    matrices = (op.extents for op in all_of(tile.LoadOp, grid) if len(op.extents) > 1)
    whole = all(len(extents) == 2 and extents[0] % SWIZZLE_ROWS == 0 for extents in matrices)
    return whole and "TMA" in architecture_of(grid).features and not tensor_core_matmuls(grid)


class _Branch:
    """The stages of one kind. The first one's body serves them all."""

    def __init__(self, stages: Sequence[Stage], order: Order, signals: Sequence[list[int]]) -> None:
        self.stages, self.order, self.signals = stages, order, signals
        work_tiles = [number for stage in stages for number in stage.work_tiles]
        self.waits = bool(order.waits[work_tiles].any())
        self.loops = any(stage.run > 1 for stage in stages)
        self.fan_out = max(len(signals[number]) for number in work_tiles)
        places = zip(*(stage.fixed_coordinates() for stage in stages))
        values = {own[0]: [integer_of(op.operands[i]) for op, i in own] for own in places}
        self.coordinates = {place: own for place, own in values.items() if len(set(own)) > 1}
        """The fixed coordinates that differ among the stages, with each stage's value."""
        self.first_signal = len(Column) + len(self.coordinates)

    def fill(self, table: np.ndarray, kind: int) -> None:
        for instance, stage in enumerate(self.stages):
            rows, waits = table[stage.first : stage.work_tiles.stop], self.order.waits[stage.work_tiles]
            rows[:, Column.KIND], rows[:, Column.INSTANCE] = kind, instance
            rows[:, Column.START] = stage.starts
            rows[:, Column.STOP] = np.minimum(stage.starts + stage.run, prod(stage.counts))
            rows[:, Column.COUNTER] = waits
            rows[:, Column.COUNT] = [len(self.order.counters[number].signallers) for number in waits]
            rows[:, Column.TAKEN] = stage.level_end
            rows[:, len(Column) : self.first_signal] = [own[instance] for own in self.coordinates.values()]
            for row, signals in zip(rows, self.signals[stage.first : stage.work_tiles.stop]):
                row[self.first_signal :][: len(signals)] = signals

    def emit(
        self,
        builder: Builder,
        table: SSAValue,
        number: SSAValue,
        cells: Sequence[SSAValue],
        counters: SSAValue,
    ) -> list[SSAValue]:
        """`cells` are those of the first columns in the row `number`."""
        stage = self.stages[0]
        builder, total = Builder(builder.point, stage.grid.location), prod(stage.counts)

        def read(column: int, name: str, most: int | None = None) -> SSAValue:
            """With `most`, the clamp tells later passes the range of the value."""
            cell = cells[column] if column < len(cells) else _cell(builder, table, number, column, name)
            value = builder.convert(cell, INDEX)
            return value if most is None else builder.apply("min", builder.apply("max", value, 0), most)

        values: dict[SSAValue, SSAValue] = {}
        instance = read(Column.INSTANCE, "instance")
        for choices in zip(*(x.views() for x in self.stages)):
            if len(set(map(identity, choices))) > 1:
                values[choices[0]] = builder.value(tile.PickOp(instance, choices), choices[0].name_hint)
        for column, (op, position) in enumerate(self.coordinates, len(Column)):
            op.operands[position] = read(column, "at")
        start, stop = read(Column.START, "start", total - 1), read(Column.STOP, "stop", total)
        shape, origin = (self.fan_out,), builder.constant(0)
        at = [number, builder.constant(self.first_signal)]
        signals = builder.value(tile.LoadOp(table, at, [1], shape), "signals") if self.fan_out else None
        if self.waits:
            if not _loads_run_ahead(stage.grid):
                budget = PREFETCHED_BYTES // min(len(stage.work_tiles), resident_blocks(stage.grid))
                prefetch_weights(builder, stage.grid, values | self._coordinates(builder, start), budget)
            builder.insert(
                tile.WaitOp(counters, [read(Column.COUNTER, "counter"), origin], cells[Column.COUNT])
            )
        self._body(builder, start, stop, values)
        if signals:
            one, real = builder.constant(1, tile.RegType(shape, i32)), builder.apply("gt", signals, 0)
            builder.insert(tile.AtomicOp("add", one, counters, [signals, origin], real, order="release"))
        return []

    def _coordinates(self, builder: Builder, number: SSAValue) -> dict[SSAValue, SSAValue]:
        """The coordinates of one of the stage's own work tiles."""
        stage = self.stages[0]
        positions = row_major(builder, number, builder.indices(stage.counts))
        return dict(zip(stage.grid.body.block.args, map(builder.mul, positions, stage.grid.steps)))

    def _body(
        self, builder: Builder, start: SSAValue, stop: SSAValue, values: dict[SSAValue, SSAValue]
    ) -> None:
        stage = self.stages[0]
        grid, hoisted = stage.grid, _invariant_ops(stage.grid) if self.loops else []
        clone(hoisted, builder, values)

        def work_tile(builder: Builder, number: SSAValue, _: object = None) -> list[SSAValue]:
            values.update(self._coordinates(builder, number))
            clone([op for op in grid.body.ops if op not in hoisted], builder, values)
            return []

        if self.loops:
            builder.loop(start, stop, 1, [], work_tile)
        else:
            work_tile(builder, start)


def _cell(builder: Builder, table: SSAValue, number: SSAValue, column: int, name: str) -> SSAValue:
    return builder.value(tile.LoadOp(table, [number, builder.constant(column)], [], ()), name)


def _table(branches: Sequence[_Branch], work_tiles: int) -> host.ConstantOp:
    width = max((x.first_signal + x.fan_out for x in branches), default=len(Column))
    table = np.zeros((work_tiles, width), "<i4")
    for kind, branch in enumerate(branches):
        branch.fill(table, kind)
    return host.ConstantOp(DenseIntOrFPElementsAttr(TensorType(i32, table.shape), BytesAttr(table.tobytes())))


def _agreed(grids: Sequence[tile.GridOp], name: str) -> int | None:
    """An override, if all the kernels that have it give the same value."""
    values = {value.data for grid in grids if (value := getattr(grid, name))}
    return values.pop() if len(values) == 1 else None


def emit(label: str, grids: Sequence[tile.GridOp], stages: Sequence[Stage], order: Order) -> None:
    """Replace the kernels by one, where the last of them stands."""
    kinds: dict[Hashable, list[Stage]] = {}
    for stage in stages:
        kinds.setdefault(stage.kind, []).append(stage)
    signals, plan = order.signals(), Builder.before(grids[-1])
    branches = [_Branch(own, order, signals) for own in kinds.values()]
    table = plan.value(_table(branches, len(signals)), "table")
    type = tile.ViewType([len(order.counters), COUNTER_PITCH], i32)
    counters = plan.value(host.AllocOp(type), "counters")
    overrides = {name: _agreed(grids, name) for name in ("warps", "stages", "blocks")}
    extents, steps = plan.indices([len(signals)]), plan.indices([1])
    merged = plan.insert(
        tile.GridOp(f"merged_{label}", extents, steps, None, cluster=1, split=1, **overrides)
    )
    merged.ordered = UnitAttr()
    builder, (number,) = plan.at_end(merged.body.block), merged.body.block.args
    cells = [_cell(builder, table, number, column, column.name.lower()) for column in Column]

    def choose(among: range, builder: Builder) -> Sequence[SSAValue]:
        if len(among) == 1:
            return branches[among[0]].emit(builder, table, number, cells, counters)
        middle = len(among) // 2
        sides = partial(choose, among[:middle]), partial(choose, among[middle:])
        return builder.branch(builder.apply("lt", cells[Column.KIND], among[middle]), *sides)

    if branches:
        choose(range(len(branches)), builder)
    row = builder.convert(cells[Column.COUNTER], INDEX)
    builder.insert(tile.PaceOp(counters, row, cells[Column.COUNT], cells[Column.TAKEN]))
    for grid in grids:
        erase(grid)
