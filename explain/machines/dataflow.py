"""Models a tile program on a spatial machine, where all stages of a kernel run at once on their own units.

Every channel is double-buffered in memory units. A loop therefore takes the sum of its stages for the first
iteration, and its slowest stage for each further one. Kernels run one after another. In the *unfused*
variant, each stage uses the whole machine in turn, and every tile that passes between two compute stages goes
off the chip and back.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

from ...dialects import tile
from ...dialects.location import where
from ...passes.analysis.flow import is_tile
from ..arithmetic import executions
from ..markup import quantity
from ..report import Report
from ..subject import ReportSubject
from .stages import Channel, DataflowStage, PipelineNest, bytes_of
from .tables import model_report

BUFFERS = 2
COMPUTING = ("matmul", "vector")


@dataclass(frozen=True)
class Dataflow:
    compute_units: int = 64
    memory_units: int = 64
    lanes: int = 128
    """The operations that a compute unit does in a cycle. A multiply-add is one."""
    unit_bytes: int = 256 * 1024
    bandwidth: int = 256
    """The off-chip bytes per cycle, in either direction."""

    def __call__(self, subject: ReportSubject) -> Report:
        counts = executions(subject)
        tables: dict[str, list[dict[str, Any]]] = {"kernels": [], "stages": [], "channels": []}
        for grid in (op for op in counts if isinstance(op, tile.GridOp)):
            self._map(PipelineNest(grid, counts), grid.label.data, tables)
        kernels = tables["kernels"]
        names = ("cycles", "unfused cycles", "off-chip bytes", "unfused off-chip bytes")
        totals = [sum(row[name] for row in kernels) for name in names]
        lines = [
            f"{title}: {cycles:,} cycles, {quantity(moved, 'B')} off the chip."
            for title, cycles, moved in zip(("Fused", "Unfused"), totals[:2], totals[2:])
        ]
        for row in kernels:
            lines.append(f"{row['kernel']}: the slowest stage is the {row['slowest stage']}.")
            if not row["fits"]:
                lines.append(f"{row['kernel']} does not fit: it needs more units, or smaller tiles.")
        data = {name.replace(" ", "_").replace("-", "_"): total for name, total in zip(names, totals)}
        machine = f"a dataflow machine of {self.compute_units} compute and {self.memory_units} memory units"
        return model_report(subject, self, machine, lines, data, tables)

    def _share(self, stages: list[DataflowStage]) -> dict[DataflowStage, int]:
        """Give each compute stage one unit, and then each remaining unit to whichever stage is slowest."""
        units = {stage: 1 for stage in stages if stage.kind in COMPUTING}
        for _ in range(self.compute_units - len(units) if units else 0):
            units[max(units, key=lambda stage: stage.work / units[stage])] += 1
        return units

    def _map(self, nest: PipelineNest, name: str, tables: dict[str, list[dict[str, Any]]]) -> None:
        if not (stages := list(nest.root.leaves())):
            return
        units = self._share(stages)

        def cycles(stage: DataflowStage) -> float:
            """Return the cycles of all the stage's runs."""
            if stage.kind != "pipeline":
                return stage.work / (units[stage] * self.lanes if stage in units else self.bandwidth)
            parts, trips = list(map(cycles, stage.inner)), max(x.runs for x in stage.inner) / stage.runs
            return (sum(parts) + max(trips - 1, 0) * max(parts)) / max(trips, 1)

        moved = sum(stage.work for stage in stages if stage not in units)
        spilled = sum(map(_round_trip, nest.channels))
        computing = sum(stage.work for stage in units) / (self.compute_units * self.lanes)
        memory = [ceil(BUFFERS * bytes_of(channel.value) / self.unit_bytes) for channel in nest.channels]
        slowest = max(stages, key=cycles)
        tables["kernels"].append(
            {
                "kernel": name,
                "cycles": ceil(max(cycles(nest.root), moved / self.bandwidth)),
                "unfused cycles": ceil(computing + (moved + spilled) / self.bandwidth),
                "off-chip bytes": round(moved),
                "unfused off-chip bytes": round(moved + spilled),
                "memory units": sum(memory),
                "fits": len(units) <= self.compute_units and sum(memory) <= self.memory_units,
                "slowest stage": _name(slowest),
            }
        )
        tables["stages"] += [
            {
                "kernel": name,
                "stage": _name(x),
                "runs": round(x.runs),
                "units": units.get(x, 0),
                "cycles": ceil(cycles(x)),
            }
            for x in stages
        ]
        tables["channels"] += [
            {
                "kernel": name,
                "from": _name(x.source),
                "bytes": BUFFERS * bytes_of(x.value),
                "memory units": count,
            }
            for x, count in zip(nest.channels, memory)
        ]


def _name(stage: DataflowStage) -> str:
    """Name a stage. The shape of its first tile distinguishes stages from the same source line."""
    first = next(filter(is_tile, (*stage.op.results, *reversed(stage.op.operands))))
    return f"{stage.kind} of {'x'.join(map(str, tile.shape_of(first.type)))} at {where(stage.op)}"


def _round_trip(channel: Channel) -> float:
    """The bytes that a channel between computing stages would move, were it off the chip."""
    reads = [user.runs for user in channel.users if user.kind in COMPUTING]
    if channel.source.kind not in COMPUTING or not reads:
        return 0
    writes = min(channel.source.runs, max(reads))  # An accumulator is written once, after its loop.
    return bytes_of(channel.value) * (writes + sum(reads))
