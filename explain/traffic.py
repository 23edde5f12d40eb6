"""A launch's memory accesses, line by line, and the bytes that they move."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..hardware.latencies import SECTOR_BYTES
from ..interpreter.tensor_map import TensorMap
from .instructions import InstructionKind
from .probes import AccessProbe, BoxProbe
from .sampled_simulation import Mark


@dataclass
class AccessSummary:
    """The accesses of one opcode at one source location. Counts cover the whole launch."""

    location: str | None
    instruction: str
    writes: bool
    requests: float = 0
    """A request is one execution of one instruction by one warp."""
    sectors: float = 0
    ideal_sectors: float = 0
    wavefronts: float = 0
    ideal_wavefronts: float = 0
    depends_on_data: bool = False
    """If this is true, the addresses are those for arrays of zeros."""

    @property
    def conflicts(self) -> float:
        return self.wavefronts - self.ideal_wavefronts


@dataclass
class Traffic:
    accesses: list[AccessSummary]
    loaded: float
    stored: float
    """`loaded` and `stored` are the bytes moved between L2 and the SMs."""
    memory: float
    """The bytes moved between global memory and L2, assuming that nothing is fetched twice."""
    by_array: dict[tuple[int, bool], float]
    """The same for each array in `arrays_of`, keyed by its position and whether it is written."""


def arrays_of(arguments: Sequence[Any]) -> list[np.ndarray]:
    return [
        x.array if isinstance(x, TensorMap) else x for x in arguments if isinstance(x, np.ndarray | TensorMap)
    ]


def footprint(array: np.ndarray) -> float:
    """Return the bytes that an array occupies, counting at most one sector per element."""
    low, high = byte_bounds(array)
    steps = [abs(stride) for extent, stride in zip(array.shape, array.strides) if stride and extent > 1]
    elements = prod(extent for extent, stride in zip(array.shape, array.strides) if stride)
    return min(high - low, elements * min([SECTOR_BYTES, *steps]))


def traffic(marks: Sequence[Mark], counts: np.ndarray, arguments: Sequence[Any]) -> Traffic:
    """Summarise a launch's accesses. `counts` says how often the launch passes each mark."""
    arrays = arrays_of(arguments)
    spans = [range(*byte_bounds(array)) for array in arrays]
    rows: dict[tuple[str | None, str], AccessSummary] = {}
    moved, received = defaultdict[tuple[int | None, bool], float](float), {False: 0.0, True: 0.0}
    for mark, count in zip(marks, counts.tolist()):
        probe, opcode, location = mark.probe, mark.statement.opcode, mark.statement.location
        if not count or not isinstance(probe, AccessProbe | BoxProbe):
            continue
        writes = mark.kind is InstructionKind.BOX_STORE or opcode.startswith(("st", "red", "atom"))
        row = rows.setdefault((location, opcode), AccessSummary(location, opcode, writes))
        row.requests += count
        row.depends_on_data |= mark.follows_data
        before, address, copies = row.sectors, 0, 1
        if isinstance(probe, AccessProbe):
            _add_visits(row, probe, count)
            address = probe.visits[0].address
        elif probe.box:
            row.sectors = row.ideal_sectors = before + count * probe.box.bytes / SECTOR_BYTES
            address, copies = probe.box.address, probe.box.copies
        size = (row.sectors - before) * SECTOR_BYTES
        moved[next((n for n, x in enumerate(spans) if address in x), None), writes] += size
        received[writes] += size * copies
    by_array = {
        (n, writes): min(x, footprint(arrays[n])) for (n, writes), x in moved.items() if n is not None
    }
    # If blocks use different arrays, the sampled blocks' traffic also stands for the arrays that were not
    # seen.
    seen = {spans[n] for n, _ in by_array}
    unseen = sum({span: footprint(x) for span, x in zip(spans, arrays) if span not in seen}.values())
    excess = (
        received[side] - sum(x for (_, writes), x in by_array.items() if writes == side) for side in received
    )
    memory = sum(by_array.values()) + sum(min(size, unseen) for size in excess)
    return Traffic(list(rows.values()), received[False], received[True], memory, by_array)


def _add_visits(row: AccessSummary, probe: AccessProbe, count: float) -> None:
    visits = probe.visits
    scale = count / len(visits)
    row.sectors += scale * sum(x.sectors.actual for x in visits if x.sectors)
    row.ideal_sectors += scale * sum(x.sectors.ideal for x in visits if x.sectors)
    row.wavefronts += scale * sum(x.wavefronts.actual for x in visits if x.wavefronts)
    row.ideal_wavefronts += scale * sum(x.wavefronts.ideal for x in visits if x.wavefronts)
