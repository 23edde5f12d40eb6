"""What one warp holds while it runs: its registers, with the 32 lanes of each in one NumPy array."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...errors import CheckError
from ...hardware.architectures import LANES
from ..checker import (
    CheckedBlock,
    Event,
    Knowledge,
    LaneOrder,
    Queue,
    Site,
    Task,
    WarpClock,
    describe,
    report,
)
from ..tensor_map import TensorMap

Lanes: TypeAlias = slice | np.ndarray
"""The lanes that run an instruction: `ALL`, or a mask of some but not all. Either indexes a value."""

ALL = slice(None)
LANE_NUMBERS = np.arange(LANES)

# As on the hardware, dynamic shared memory starts at 1024, and an address carries its block's rank.
SHARED_BASE = 1024
RANK_SHIFT = 24

REMEMBERED = 64  # How many accesses are kept for checks between lanes. Forgetting one can only hide a race.


class ParameterSpace(NamedTuple):
    """A launch's parameter space: its bytes, and the tensor maps that lie in it, by address."""

    data: bytes
    tensor_maps: dict[int, TensorMap]


class MmaUse(NamedTuple):
    """A wgmma's use of a register: as an accumulator of that shape or, if that is None, as part of A."""

    event: Event
    site: Site
    shape: str | None


class SharedAccess(NamedTuple):
    """An ordinary access to the block's own shared memory, with the lane of each offset."""

    lanes: np.ndarray
    offsets: np.ndarray
    width: int
    site: Site
    write: bool


class WarpState:
    """Values never change in place, so registers may share them. Their dtype is the last writer's."""

    def __init__(
        self,
        block: CheckedBlock,
        warp: WarpClock,
        registers: list[np.ndarray],
        arguments: ParameterSpace,
        lane_order: LaneOrder,
    ) -> None:
        self.warp = warp
        self.block = block
        self.memory = block.cluster.launch.addressed
        self.actor = block.cluster.actor(warp)
        self.observed: Knowledge = 0  # What its relaxed atomics have found, for its next fence to acquire.
        self.fenced: Knowledge = 0  # What its last fence released, for its relaxed atomics to pass on.
        self.registers = registers
        self.arguments = arguments
        self.lane_order = lane_order
        self.shared_base = SHARED_BASE + (block.rank << RANK_SHIFT)
        self.alive = np.ones(LANES, bool)
        self.local: dict[int, np.ndarray] = {}  # Words of local memory, by address.
        self.cycles = 0
        self.issuers: dict[Queue, np.ndarray] = {}  # The lanes that use each queue, as groups are per thread.
        self.storing: deque[tuple[int, SharedAccess]] = deque(maxlen=REMEMBERED)  # TMA stores, by tick.
        self._ungathered: deque[tuple[int, SharedAccess]] = deque(maxlen=REMEMBERED)
        self.warpgroup_steps: Counter[Site] = Counter()
        self.mma_uses: dict[int, MmaUse] = {}
        # For each register accessed since `wgmma.fence`: where, and whether it was written.
        self.unfenced: dict[int, tuple[Site, bool]] | None = None

    def set(self, slot: int, value: np.ndarray, lanes: Lanes) -> None:
        """Assign the chosen lanes of a value that has all 32."""
        if lanes is not ALL:
            value = np.where(lanes, value, self.registers[slot].view(value.dtype))  # pyright: ignore
        self.registers[slot] = value

    def scatter(self, slot: int, value: np.ndarray, lanes: Lanes) -> None:
        """Assign a value that has only the chosen lanes."""
        if lanes is not ALL:
            merged = self.registers[slot].view(value.dtype).copy()
            merged[lanes] = value
            value = merged
        self.registers[slot] = value

    def joined(self, slots: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """The lanes of several registers, end to end."""
        registers = self.registers
        return np.frombuffer(b"".join([registers[slot].tobytes() for slot in slots]), dtype)

    def uniform(self, values: np.ndarray, lanes: Lanes, site: Site) -> int:
        """The value of an operand that must be the same in every lane."""
        first, *rest = values[lanes].tolist()
        if rest.count(first) != len(rest):
            raise self.error(
                site, "an operand differs between the lanes of a warp", "give every lane the same value"
            )
        return first

    def require_whole_warp(self, lanes: Lanes, site: Site) -> None:
        if lanes is not ALL and not np.array_equal(lanes, self.alive):  # pyright: ignore
            headline = (
                f"only lanes {LANE_NUMBERS[lanes].tolist()} reach an instruction that needs the whole warp"
            )
            raise self.error(site, headline, "move it out of the branch or from under the predicate")

    def touch(self, access: SharedAccess) -> None:
        self.lane_order.access(self.warp, *access)
        self._ungathered.append((self.warp.tick, access))

    def gather(self) -> None:
        """Synchronise the lanes: order all their earlier accesses before all their later ones."""
        self.lane_order.gather(self.warp)
        self._ungathered.clear()

    def withhold_from_arrival(self, arrived: Lanes) -> None:
        """An arrival releases only its own lanes' accesses, so record the other lanes' again, after it."""
        if isinstance(arrived, slice):
            return
        warp, shared = self.warp, self.block.shared
        for tick, (lanes, offsets, width, site, write) in self._ungathered:
            (shared.note_write if write else shared.note_read)(warp, offsets[~arrived[lanes]], width, site)
            if write and warp.has_fenced(tick):
                warp.proxy_fence()

    def follow_warpgroup(self, site: Site) -> None:
        """Count an instruction that all four warps of a warpgroup must run."""
        self.warpgroup_steps[site] += 1

    def error(self, site: Site, headline: str, fix: str) -> CheckError:
        return CheckError(report(headline, describe(self.warp, site), fix=fix))


Action: TypeAlias = Callable[[WarpState, Lanes], Task | None]
"""A decoded instruction. One that may block is a generator."""
