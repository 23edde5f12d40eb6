"""The launches of one call, each with all that is known of it, and the advice that follows."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any

import numpy as np

from ..dialects import host, ptx
from ..dialects.location import where
from ..hardware.architectures import LANES
from ..hardware.latencies import CLOCK
from ..interpreter.tensor_map import TensorMap
from . import choices
from .prediction import Prediction, predict
from .subject import Subject

MAX_GEOMETRIES = 4  # Of one launch in a loop of the host plan. Further ones are taken to be like the last.
WASTE = 1.25  # An access that costs this many times its ideal gets a remark, if it is not a trifle...
TRIFLE = 0.1  # ...with less than this share of the kernel's time.
FULL_WAVES = 0.8

_BOUNDS = {
    "tensor cores": "only fewer operations, or a narrower format, can make it much faster",
    "memory": "move fewer bytes: fuse it with its neighbours, or use a narrower format",
    "L2": "larger tiles, or clusters that share loads, would fetch less",
    "shared memory": "remove bank conflicts, or keep more in registers",
    "instructions": "do less arithmetic for each element, or use the tensor cores",
    "latency": "no unit is kept busy: give it more work at once, more stages, or fuse it with a neighbour",
}


@dataclass
class Kernel:
    op: ptx.KernelOp
    launch: host.LaunchOp | None
    """None in a program that starts at `ptx`."""
    blocks: int
    prediction: Prediction
    launches: int = 0


def kernels_of(subject: Subject) -> list[Kernel]:
    above: list[host.LaunchOp] = []
    if subject.start != "ptx":
        subject.visit("async", host.LaunchOp, lambda op, *_: above.append(op))
    launches, found = iter(above), dict[ptx.LaunchOp, dict[Hashable, Kernel]]()

    def visit(op: ptx.LaunchOp, _: object, blocks: int, arguments: list[Any]) -> None:
        launch, known = next(launches, None), found.setdefault(op, {})
        if blocks > 0:
            key = (blocks, *(np.shape(x.array if isinstance(x, TensorMap) else x) for x in arguments))
            if key not in known and len(known) < MAX_GEOMETRIES:
                prediction = predict(op.kernel, int(blocks), arguments, subject.target, subject.card.rates)
                known[key] = Kernel(op.kernel, launch, int(blocks), prediction)
            known.get(key, [*known.values()][-1]).launches += 1

    subject.visit("ptx", ptx.LaunchOp, visit)
    return [kernel for known in found.values() for kernel in known.values()]


def _advice(kernel: Kernel, processors: int) -> Iterator[str]:
    found = kernel.prediction
    if found.timeline.stuck:
        yield "its timeline ends with every warp waiting, so stalls are not counted; interpret it at `ptx`"
    if found.follows_data:
        yield "it branches on what arrays hold, and these figures are for arrays of zeros"
    accesses = found.traffic.accesses
    wavefronts, sectors = (sum(getattr(x, name) for x in accesses) for name in ("wavefronts", "sectors"))
    moving = max(found.limits["L2"], found.limits["memory"])
    for x in accesses:
        at = f"{x.instruction} at {x.location}"
        if x.wavefronts > WASTE * x.ideal_wavefronts and (
            found.limits["shared memory"] * x.wavefronts / wavefronts > TRIFLE * found.seconds
        ):
            ways = x.wavefronts / x.ideal_wavefronts
            yield f"{at} has {ways:.3g}-way bank conflicts; pad or swizzle the tile"
        if x.sectors > WASTE * x.ideal_sectors and moving * x.sectors / sectors > TRIFLE * found.seconds:
            used = x.ideal_sectors / x.sectors
            yield f"{at} uses {used:.0%} of its sectors; give neighbouring lanes neighbouring addresses"
    if found.assembly:
        yield from (f"ptxas: {note}" for note in found.assembly.notes)
        if found.assembly.spilled_bytes:
            yield f"each thread spills {found.assembly.spilled_bytes} bytes; use smaller tiles, or more warps"
    if (filled := kernel.blocks / processors / ceil(kernel.blocks / processors)) < FULL_WAVES:
        yield f"its blocks keep {filled:.0%} of the multiprocessors busy; use smaller tiles, or more work"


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


def figures(kernel: Kernel, subject: Subject, fusions: dict[str, list[dict[str, str]]]) -> dict[str, Any]:
    """The kernel's entry in the JSON. Counts and times are of one launch."""
    op, launch, found, target = kernel.op, kernel.launch, kernel.prediction, subject.target
    grid = choices.grid_of(launch, subject.at("tile")) if launch and subject.start != "async" else None
    remarks = [*choices.remarks(launch, grid, bool(found.work["tensor"]))] if launch else []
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
        "fused": fusions.get(where(launch), []),
        "schedule": [*choices.schedule(launch, grid)] if launch else [],
        "tiles": [rival._asdict() for rival in choices.rivals(grid, target)],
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
