"""One launch's work and time, from the rehearsal of a few of its blocks.

The model is the scheduler's, with its rates (`hardware.cost`): a launch, one trip to memory, and then the
slowest of the things that overlap. Where the scheduler counts a tile's work, this counts real instructions.
"""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from ..dialects import ptx
from ..hardware import latencies
from ..hardware.architectures import Architecture
from ..hardware.cost import Rates
from ..hardware.latencies import CLOCK, QUARTERS
from ..lowering.printer import print_kernel
from .instructions import partners
from .probes import ProductProbe
from .rehearsal import Rehearsal
from .resources import Assembly, Occupancy, assemble, occupancy
from .timeline import Timeline, effort, port_cycles, replay
from .traffic import Traffic, traffic

SAMPLED_BLOCKS = 2  # Besides block 0, from the middles of equal parts of the grid.
# A resource that is this busy is called the bound, though waiting adds a little.
BOUND_SHARE = 0.75


@dataclass(frozen=True)
class Prediction:
    text: str
    """The kernel's PTX, with its locations."""
    work: Counter[str]
    traffic: Traffic
    assembly: Assembly | None
    occupancy: Occupancy
    waves: float
    timeline: Timeline
    limits: dict[str, float]
    """The seconds that each resource would take alone. `latency` is the timeline's, wave after wave."""
    seconds: float
    peak: float
    """Operations a second, on the units that this kernel uses."""
    follows_data: bool

    @property
    def flops(self) -> float:
        return self.work["tensor"] + self.work["float"]

    @property
    def bound(self) -> str:
        busiest = max((name for name in self.limits if name != "latency"), key=lambda name: self.limits[name])
        if (
            self.limits[busiest] >= BOUND_SHARE * max(self.limits.values())
            and self.limits[busiest] > self.seconds / 2
        ):
            return busiest
        return "latency"


def predict(
    kernel: ptx.KernelOp, blocks: int, arguments: Sequence[Any], target: Architecture, rates: Rates
) -> Prediction:
    text = print_kernel(kernel, annotated=True)
    parameters = [*arguments, np.zeros(1, np.uint32)] if kernel.error_messages else arguments
    with ThreadPoolExecutor() as threads:
        assembling = threads.submit(assemble, text, target)
        rehearsal = Rehearsal(text)
        marks, first = rehearsal.marks, rehearsal.run(0, blocks, parameters, logged=True)
        timeline = replay(marks, first, rates, kernel.cluster_size)
        numbers = {(2 * n + 1) * blocks // (2 * SAMPLED_BLOCKS) for n in range(SAMPLED_BLOCKS)}
        team = partners(rehearsal.source)

        def counted(block: int) -> np.ndarray:
            """How often a block passes each mark: on average, if it has a partner."""
            members = range(block - block % team, block - block % team + team)
            runs = (rehearsal.run(n, blocks, parameters, logged=False) if n else first for n in members)
            return np.sum([trace.counts for traces in runs for trace in traces], axis=0) / team

        counts = [counted(block) for block in (0, *sorted(numbers))]
    assembly = assembling.result()
    resident = occupancy(kernel, assembly, target)

    total = np.mean(counts[1:], axis=0) * blocks
    work = Counter[str]()
    for mark, count in zip(marks, total.tolist()):
        for name, amount in (mark.probe.work if isinstance(mark.probe, ProductProbe) else mark.work).items():
            work[name] += amount * count
    moved = traffic(marks, total, arguments)

    # In one wave the slowest block decides. In many, the average does.
    efforts = np.array(counts) @ [effort(mark, rates) for mark in marks]
    in_turn, waves = ceil(blocks / target.processors), blocks / (target.processors * resident.blocks)
    deciding = efforts.max() if waves <= 1 else efforts[1:].mean()
    share = float(in_turn / blocks * deciding / efforts[1:].mean())  # The busiest multiprocessor's.
    limits = {
        "tensor cores": share * work["tensor load"] / rates.operations,
        "memory": moved.memory / rates.memory,
        "L2": share * max(moved.loaded / rates.intake, moved.stored / rates.outflow),
        "shared memory": share * sum(access.wavefronts for access in moved.accesses) / CLOCK,
        "instructions": share * port_cycles(work) / QUARTERS / CLOCK,
        "latency": ceil(waves) * timeline.cycles / timeline.share / CLOCK * float(deciding / efforts[0]),
    }
    if timeline.stuck:
        limits["latency"] = 0
    seconds = rates.launch + rates.latency + max(limits.values())
    peak = 2 * latencies.FLOAT_LANES * CLOCK
    if work["tensor"]:
        peak = rates.operations * work["tensor"] / work["tensor load"]
    return Prediction(
        text,
        work,
        moved,
        assembly,
        resident,
        waves,
        timeline,
        limits,
        seconds,
        peak * target.processors,
        rehearsal.follows_data,
    )
