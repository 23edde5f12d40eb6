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
from .instructions import Kind
from .probes import AccessProbe, BoxProbe
from .rehearsal import Mark


@dataclass
class Access:
    """The instructions of one opcode at one place in the source. Counts are of the whole launch."""

    location: str | None
    instruction: str
    writes: bool
    requests: float = 0
    """One warp's run of one instruction is a request."""
    sectors: float = 0
    ideal_sectors: float = 0
    wavefronts: float = 0
    ideal_wavefronts: float = 0
    depends_on_data: bool = False
    """If so, its addresses are those for data that are all zero."""

    @property
    def conflicts(self) -> float:
        return self.wavefronts - self.ideal_wavefronts


@dataclass
class Traffic:
    accesses: list[Access]
    loaded: float
    stored: float
    """Between L2 and the multiprocessors."""
    memory: float
    """Between memory and L2, if nothing is fetched twice."""


def _footprint(array: np.ndarray) -> float:
    """No more than the sectors that hold its elements."""
    low, high = byte_bounds(array)
    steps = [abs(stride) for extent, stride in zip(array.shape, array.strides) if stride and extent > 1]
    elements = prod(extent for extent, stride in zip(array.shape, array.strides) if stride)
    return min(high - low, elements * min([SECTOR_BYTES, *steps]))


def traffic(marks: Sequence[Mark], counts: np.ndarray, arguments: Sequence[Any]) -> Traffic:
    """`counts` says how often the launch passes each mark."""
    arrays = [
        x.array if isinstance(x, TensorMap) else x for x in arguments if isinstance(x, np.ndarray | TensorMap)
    ]
    footprints = {range(*byte_bounds(array)): _footprint(array) for array in arrays}
    rows: dict[tuple[str | None, str], Access] = {}
    moved, received = defaultdict[tuple[range | None, bool], float](float), {False: 0.0, True: 0.0}
    for mark, count in zip(marks, counts.tolist()):
        probe, opcode, location = mark.probe, mark.statement.opcode, mark.statement.location
        if not count or not isinstance(probe, AccessProbe | BoxProbe):
            continue
        writes = mark.kind is Kind.BOX_STORE or opcode.startswith(("st", "red", "atom"))
        row = rows.setdefault((location, opcode), Access(location, opcode, writes))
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
        moved[next((x for x in footprints if address in x), None), writes] += size
        received[writes] += size * copies
    memory = sum(min(size, footprints[array]) for (array, _), size in moved.items() if array)
    return Traffic(list(rows.values()), received[False], received[True], memory)


def _add_visits(row: Access, probe: AccessProbe, count: float) -> None:
    visits = probe.visits
    scale = count / len(visits)
    row.sectors += scale * sum(x.sectors.actual for x in visits if x.sectors)
    row.ideal_sectors += scale * sum(x.sectors.ideal for x in visits if x.sectors)
    row.wavefronts += scale * sum(x.wavefronts.actual for x in visits if x.wavefronts)
    row.ideal_wavefronts += scale * sum(x.wavefronts.ideal for x in visits if x.wavefronts)
