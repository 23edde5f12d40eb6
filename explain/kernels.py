"""Analyses the launches of one call, and derives advice from the results."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..dialects import host, ptx, tile
from ..dialects.location import where
from ..hardware import chain_cost
from ..hardware.architectures import LANES
from ..hardware.latencies import CLOCK
from ..interpreter.tensor_map import TensorMap
from ..passes.graph.scheduling.chains import links_of
from ..passes.tile.specialise import GENERAL
from . import choices
from .prediction import Prediction, predict
from .subject import ReportSubject
from .traffic import arrays_of

# A launch in a host loop is analysed for this many geometries. Later ones are assumed to match the last.
MAX_GEOMETRIES = 4
WASTE = 1.25  # An access gets a remark if it costs this many times its ideal...
NEGLIGIBLE_SHARE = 0.1  # ...and takes more than this share of the kernel's time.
FULL_WAVES = 0.8

_BOUNDS = {
    "tensor cores": "only fewer operations, or a narrower dtype, can make it much faster",
    "memory": "move fewer bytes: fuse it with its neighbours, or use a narrower dtype",
    "L2": "larger tiles, or clusters that share loads, would read less from it",
    "shared memory": "remove bank conflicts, or keep more in registers",
    "instructions": "do less arithmetic for each element, or use the tensor cores",
    "latency": "no unit is kept busy: give it more work at once, more stages, or fuse it with a neighbour",
}


@dataclass
class KernelReport:
    op: ptx.KernelOp
    launch: host.LaunchOp | None
    """None if the program starts at `ptx`."""
    grid: tile.GridOp | None
    """None if the launch is hand-written, or was added by a pass."""
    blocks: int
    prediction: Prediction
    launches: int = 0


class CallAnalysis(NamedTuple):
    kernels: list[KernelReport]
    """Launches of the same code on arrays of the same geometry, as in a model's layers, share one entry."""
    moved: dict[tuple[int, bool], float]
    """Maps (an array's first address, whether it is written) to the number of bytes moved."""
    arrays: list[tuple[range, np.ndarray, bool]]
    """The arguments and results: the addresses of each, the array, and whether it is a result."""


def _launches_above(subject: ReportSubject) -> list[tuple[host.LaunchOp, tile.GridOp | None]]:
    """List the call's launches at the `async` level, in order, each with the grid that it came from."""
    launches, grids = list[host.LaunchOp](), defaultdict[Hashable, list[tile.GridOp]](list)

    def key(op: host.LaunchOp | tile.GridOp) -> Hashable:
        return where(op), op.label.data.removesuffix(GENERAL)

    if subject.start in ("graph", "tile"):
        subject.visit("tile", tile.GridOp, lambda op, *_: grids[key(op)].append(op))
    if subject.start != "ptx":
        subject.visit("async", host.LaunchOp, lambda op, *_: launches.append(op))
    waiting = {place: iter(own) for place, own in grids.items()}
    return [(launch, next(waiting.get(key(launch), iter(())), None)) for launch in launches]


def call_of(subject: ReportSubject) -> CallAnalysis:
    above, kernels = iter(_launches_above(subject)), dict[Hashable, KernelReport]()
    by_launch = defaultdict[ptx.LaunchOp, dict[Hashable, KernelReport]](dict)
    moved, alive = defaultdict[tuple[int, bool], float](float), list[np.ndarray]()

    def visit(op: ptx.LaunchOp, _: object, blocks: int, arguments: list[Any]) -> None:
        (launch, grid), known, arrays = next(above, (None, None)), by_launch[op], arrays_of(arguments)
        if blocks <= 0:
            return
        geometry = (blocks, *((x.shape, x.strides) for x in arrays))
        if geometry not in known and len(known) < MAX_GEOMETRIES:
            scalars = (x for x in arguments if not isinstance(x, np.ndarray | TensorMap))
            if (key := (op.kernel, geometry, *scalars)) not in kernels:
                prediction = predict(op.kernel, int(blocks), arguments, subject.target, subject.card.rates)
                kernels[key] = KernelReport(op.kernel, launch, grid, int(blocks), prediction)
            known[geometry] = kernels[key]
        kernel = known.get(geometry, [*known.values()][-1])
        kernel.launches += 1
        alive.extend(arrays)  # So that no later array has the same addresses.
        for (position, writes), size in kernel.prediction.traffic.by_array.items():
            moved[byte_bounds(arrays[position])[0], writes] += size

    results = subject.visit("ptx", ptx.LaunchOp, visit)
    ends = [*((x, False) for x in subject.arguments), *((x, True) for x in results)]
    arrays = [(range(*byte_bounds(x)), x, is_result) for x, is_result in ends if isinstance(x, np.ndarray)]
    return CallAnalysis(list(kernels.values()), moved, arrays)


def merged_seconds(call: CallAnalysis, subject: ReportSubject) -> float:
    """The time of the call's launches as one kernel, by the model with which the scheduler chooses that."""
    rates, decisions = subject.card.rates, subject.decisions()
    if sum(x.launches for x in call.kernels) <= sum(len(x.chosen.steps) for x in decisions):
        return chain_cost.merged_seconds(
            links_of([x.kernel for x in decisions], subject.target, rates), rates
        )
    # The program is no graph, or it has a loop. Only the launches themselves are known.
    found = [x.prediction for x in call.kernels for _ in range(x.launches)]
    chain = [chain_cost.Link(x.seconds - rates.launch, bool(x.work["tensor"])) for x in found]
    return chain_cost.merged_seconds(chain, rates)


def _advice(kernel: KernelReport, processors: int) -> Iterator[str]:
    found = kernel.prediction
    if found.timeline.stuck:
        yield "its timeline ends with every warp waiting, so stalls are not counted; interpret it at `ptx`"
    if found.follows_data:
        yield "it branches on the contents of arrays, and these figures are for arrays of zeros"
    accesses = found.traffic.accesses
    wavefronts, sectors = (sum(getattr(x, name) for x in accesses) for name in ("wavefronts", "sectors"))
    moving = max(found.limits["L2"], found.limits["memory"])
    for x in accesses:
        at = f"{x.instruction} at {x.location}"
        if x.wavefronts > WASTE * x.ideal_wavefronts and (
            found.limits["shared memory"] * x.wavefronts / wavefronts > NEGLIGIBLE_SHARE * found.seconds
        ):
            ways = x.wavefronts / x.ideal_wavefronts
            yield f"{at} has {ways:.3g}-way bank conflicts; pad or swizzle the tile"
        if (
            x.sectors > WASTE * x.ideal_sectors
            and moving * x.sectors / sectors > NEGLIGIBLE_SHARE * found.seconds
        ):
            used = x.ideal_sectors / x.sectors
            yield f"{at} uses {used:.0%} of its sectors; give neighbouring lanes neighbouring addresses"
    if found.assembly:
        yield from (f"ptxas: {note}" for note in found.assembly.notes)
        if found.assembly.spilled_bytes:
            yield f"each thread spills {found.assembly.spilled_bytes} bytes; use smaller tiles, or more warps"
    if (filled := kernel.blocks / processors / ceil(kernel.blocks / processors)) < FULL_WAVES:
        yield f"its blocks keep {filled:.0%} of the SMs busy; use smaller tiles, or more work"


def _stalls(prediction: Prediction) -> list[dict[str, Any]]:
    timeline, waits = prediction.timeline, defaultdict[tuple[str, str, str | None], float](float)
    for track, spans in timeline.tracks.items():
        for start, end, location, reason in spans:
            if reason:
                waits[track, reason, location] += end - start
    return [
        {"track": track, "waiting_for": reason, "location": location, "share": cycles / timeline.cycles}
        for (track, reason, location), cycles in sorted(waits.items(), key=lambda item: -item[1])
    ]


def figures(kernel: KernelReport, subject: ReportSubject) -> dict[str, Any]:
    """Return the kernel's entry in the JSON. Counts and times are for one launch."""
    op, launch, found, target = kernel.op, kernel.launch, kernel.prediction, subject.target
    grid, decision = kernel.grid, choices.decision_for(kernel.grid, subject.decisions())
    remarks = [*choices.remarks(launch, grid)] if launch else []
    return {
        "name": op.kernel_name,
        "location": where(launch or op),
        "launches": kernel.launches,
        "seconds": found.seconds,
        "bound": found.bound,
        "advice": _BOUNDS[found.bound],
        "limits": found.limits,
        "flops": round(found.flops),
        "tensor_flops": round(found.work["tensor"]),
        "peak_flops_per_second": found.peak,
        "bytes": round(found.traffic.memory),
        "l2_bytes": round(found.traffic.loaded + found.traffic.stored),
        "intensity": found.flops / found.traffic.memory if found.traffic.memory else None,
        "fused": choices.fused(decision) if decision else [],
        "candidates": choices.candidates(decision) if decision else [],
        "schedule": [*choices.schedule(launch, grid)] if launch else [],
        "tiles": [estimate._asdict() for estimate in choices.tile_estimates(grid, target)],
        "remarks": [*remarks, *_advice(kernel, target.processors)],
        "blocks": kernel.blocks,
        "threads": op.thread_count,
        "cluster": op.cluster_size,
        "registers": found.assembly and found.assembly.registers,
        "spilled_bytes": found.assembly and found.assembly.spilled_bytes,
        "shared_bytes": op.shared_bytes,
        "shared": [{"name": name, "offset": start, "bytes": size} for name, start, size in op.buffer_spans],
        "resident_blocks": found.occupancy.blocks,
        "resident_warps": found.occupancy.blocks * op.thread_count // LANES,
        "occupancy_limit": found.occupancy.limit,
        "waves": found.waves,
        "accesses": [asdict(x) | {"conflicts": x.conflicts} for x in found.traffic.accesses],
        "timeline_seconds": found.timeline.cycles / CLOCK,
        "stalls": _stalls(found),
    }
