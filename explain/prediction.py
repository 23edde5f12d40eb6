"""Predicts one launch's work and time, from a sampled simulation of a few of its blocks.

The model and its rates (`hardware.cost`) are the scheduler's. The time is the launch overhead, plus one
memory latency unless the arrays fit in L2, plus the time of the slowest of the resources that overlap. The
scheduler estimates a tile's work, whereas this module counts real instructions. On an H100, a tiny kernel in
a CUDA graph takes 1.3 to 1.4 µs.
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
from ..hardware.cost import CACHED_BYTES, Rates
from ..hardware.latencies import CLOCK, QUARTERS
from ..hardware.occupancy import Occupancy
from ..lowering.printer import print_kernel
from .instructions import partners
from .probes import MmaProbe
from .resources import Assembly, assemble, occupancy_of
from .sampled_simulation import SampledSimulation
from .timeline import Timeline, effort, port_cycles, replay
from .traffic import Traffic, traffic

SAMPLED_BLOCKS = 2  # Besides block 0. They come from the middles of equal parts of the grid.
# A resource that is this busy is reported as the bound, even though stalls add a little time.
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
    """The seconds that each resource would take alone. `latency` is the timeline's length over all waves."""
    seconds: float
    peak: float
    """The peak operations per second of the units that this kernel uses."""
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
        simulation = SampledSimulation(text)
        marks, first = simulation.marks, simulation.run(0, blocks, parameters, logged=True)
        timeline = replay(marks, first, rates, kernel.cluster_size)
        numbers = {(2 * n + 1) * blocks // (2 * SAMPLED_BLOCKS) for n in range(SAMPLED_BLOCKS)}
        cluster_blocks = partners(simulation.source)

        def counted(block: int) -> np.ndarray:
            """Count how often a block passes each mark.

            For a pair of blocks that share MMAs, take the mean.
            """
            members = range(block - block % cluster_blocks, block - block % cluster_blocks + cluster_blocks)
            runs = (simulation.run(n, blocks, parameters, logged=False) if n else first for n in members)
            return np.sum([trace.counts for traces in runs for trace in traces], axis=0) / cluster_blocks

        counts = [counted(block) for block in (0, *sorted(numbers))]
    assembly = assembling.result()
    resident = occupancy_of(kernel, assembly, target)

    total = np.mean(counts[1:], axis=0) * blocks
    work = Counter[str]()
    for mark, count in zip(marks, total.tolist()):
        for name, amount in (mark.probe.work if isinstance(mark.probe, MmaProbe) else mark.work).items():
            work[name] += amount * count
    moved = traffic(marks, total, arguments)

    # With one wave, the slowest block sets the time. With many, the average block does.
    efforts = np.array(counts) @ [effort(mark, rates) for mark in marks]
    in_turn, waves = ceil(blocks / target.processors), blocks / (target.processors * resident.blocks)
    deciding = efforts.max() if waves <= 1 else efforts[1:].mean()
    share = float(in_turn / blocks * deciding / efforts[1:].mean())  # The busiest SM's share of the work.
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
    # The launch overhead already includes the wait for the first data, so remove it from the timeline.
    busy = limits | {"latency": limits["latency"] - latencies.LOAD_CYCLES / CLOCK}
    seconds = rates.launch + rates.latency * min(moved.memory / CACHED_BYTES, 1) + max(busy.values())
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
        simulation.follows_data,
    )
