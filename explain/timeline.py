"""Replays a simulated block against the latency table, to show what overlaps and what waits.

An SM has four quarters, each with its own warp scheduler and tensor core. Warps compete for those, for shared
memory and for the paths to and from L2, and they synchronise at the kernel's real barriers. The block is
alone on its SM. Times are in cycles.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from ..hardware import latencies
from ..hardware.architectures import LANES, WARPGROUP
from ..hardware.cost import Rates
from ..hardware.latencies import CLOCK, QUARTERS, SECTOR_BYTES
from .instructions import PAIRED, InstructionKind
from .probes import BoxTransfer, MmaProbe, Signal, Visit
from .sampled_simulation import Mark, WarpTrace

TENSOR_CORES, LOADS, STORES = "tensor cores", "loads", "stores"
# A run of instructions this short issues between other warps' instructions, without queueing.
SHORT_CYCLES = 48

WAITING_FOR = {
    "wgmma": "MMAs", "cp.async.bulk": "stores", "cp.async": "copies", "mbarrier": "an mbarrier",
    "barrier.cluster": "the cluster", "bar": "other warps",
}  # fmt: skip
_CLUSTER = ("named", None)  # The key of the cluster's barrier.
_ENGINES = {"wgmma": "MMAs", "tcgen05": "MMAs", "cp.async.bulk": "stores", "cp.async": "copies"}


def by_prefix(table: dict[str, str], opcode: str) -> str:
    return next(name for prefix, name in table.items() if opcode.startswith(prefix))


class TimeSpan(NamedTuple):
    start: float
    end: float
    location: str | None
    waiting_for: str | None = None


class Timeline(NamedTuple):
    tracks: dict[str, list[TimeSpan]]
    """A track for the first warp of each warpgroup of each role, and then one for each asynchronous unit."""
    cycles: float
    """The length of the timeline."""
    share: float
    """The share of the block's work that the timeline covers."""
    stuck: bool
    """Whether it ends with every warp waiting, either in a deadlock or for a peer that behaves differently.
    """


def port_cycles(work: Counter[str]) -> float:
    """Return the cycles for which these instructions keep their quarter from issuing others."""
    *_, second, first = sorted(work[pipe] for pipe in ("issue", *latencies.PIPES))
    return first + latencies.PIPE_CLASH * second


def tensor_cycles(work: Counter[str], rates: Rates) -> float:
    """Return the cycles that this work takes on one quarter's tensor core."""
    return work["tensor load"] * QUARTERS * CLOCK / rates.operations


def effort(mark: Mark, rates: Rates) -> float:
    """Return a rough cost in cycles, for comparing parts of a run."""
    work = mark.probe.work if isinstance(mark.probe, MmaProbe) else mark.work
    return 1 + port_cycles(work) + tensor_cycles(work, rates)


@dataclass(eq=False)
class _ReplayWarp:
    number: int
    trace: WarpTrace
    spans: list[TimeSpan] = field(default_factory=list)
    done: int = 0
    """The number of log entries that have been replayed."""
    finishing: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each asynchronous unit, the time at which this warp's latest operation on it completes."""
    groups: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class _ReplayBarrier:
    arrivals: int
    arrived: int = 0
    bytes: int = 0
    phase: int = 0
    sleepers: list[Callable[[], None]] = field(default_factory=list)


Pause = float | _ReplayBarrier
"""What a warp yields: a time at which to resume, or a barrier whose phase must complete first."""


def replay(marks: Sequence[Mark], traces: Sequence[WarpTrace], rates: Rates, cluster: int) -> Timeline:
    """Replay the first block's `traces`. `cluster` is the number of blocks in its cluster."""
    block = _ReplayBlock(marks, traces, rates, cluster)
    block.run()
    efforts = [effort(mark, rates) for mark in marks]
    busiest = max(block.warps, key=lambda warp: warp.trace.counts @ efforts)
    behind = sum(efforts[number] for number, _ in busiest.trace.log[: busiest.done])
    tracks: dict[str, list[TimeSpan]] = {}
    for warp in block.warps:
        if warp.number % WARPGROUP == 0 or warp.trace.role != traces[warp.number - 1].role:
            tracks[f"{warp.trace.role} warp {warp.number}".lstrip()] = warp.spans
    share = max(behind, 1) / float(busiest.trace.counts @ efforts)
    return Timeline(tracks | block.engines, block.now, min(share, 1), block.is_stuck)


def _gathering(traces: Sequence[WarpTrace]) -> set[int]:
    """Find the barriers at which the first block gathers signals from its peers, and sends them none."""
    ranks = defaultdict[int, set[int]](set)
    for seen in (seen for trace in traces for _, seen in trace.log if isinstance(seen, Signal)):
        ranks[seen.barrier] |= seen.ranks
    return {barrier for barrier, named in ranks.items() if named == {0}}


class _ReplayBlock:
    def __init__(
        self, marks: Sequence[Mark], traces: Sequence[WarpTrace], rates: Rates, cluster: int
    ) -> None:
        self.marks, self.rates = marks, rates
        self._senders = dict.fromkeys(_gathering(traces), cluster)
        self.warps = [_ReplayWarp(number, trace) for number, trace in enumerate(traces)]
        self.now, self.is_stuck = 0.0, False
        self._is_cut = False
        self.engines: defaultdict[str, list[TimeSpan]] = defaultdict(list)
        self._free: defaultdict[Any, float] = defaultdict(float)
        self._barriers: dict[Any, _ReplayBarrier] = {_CLUSTER: _ReplayBarrier(len(traces))}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def run(self) -> None:
        """Replay to the end, or until a warp's log was cut short, as the others would then wait forever."""
        for warp in self.warps:
            self._resume(self._warp(warp))
        while self._agenda and not self._is_cut:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        self.is_stuck = not self._is_cut and any(barrier.sleepers for barrier in self._barriers.values())

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action))

    def _resume(self, task: Iterator[Pause]) -> None:
        pause = next(task, None)
        if isinstance(pause, _ReplayBarrier):
            pause.sleepers.append(partial(self._resume, task))
        elif pause is not None:
            self._at(pause, partial(self._resume, task))

    def _occupy(self, unit: Any, cycles: float, track: str | None, mark: Mark) -> float:
        """Queue work on a unit, and return the time at which it completes."""
        start = max(self.now, self._free[unit])
        end = self._free[unit] = start + cycles
        if track:
            self.engines[track].append(TimeSpan(start, end, mark.statement.location))
        return end

    def _signal(self, key: Any, arrivals: int, size: int) -> None:
        if barrier := self._barriers.get(key):
            barrier.arrived, barrier.bytes = barrier.arrived + arrivals, barrier.bytes + size
            if barrier.arrived >= barrier.arrivals and not barrier.bytes:
                barrier.arrived, barrier.phase = barrier.arrived - barrier.arrivals, barrier.phase + 1
                while barrier.sleepers:
                    self._at(self.now + latencies.BARRIER_CYCLES, barrier.sleepers.pop(0))

    def _warp(self, warp: _ReplayWarp) -> Iterator[Pause]:
        for number, seen in warp.trace.log:
            mark, warp.done = self.marks[number], warp.done + 1
            for pause, reason in self._pauses(warp, mark, seen):
                start = self.now
                if isinstance(pause, _ReplayBarrier) or pause > start:
                    yield pause
                    warp.spans.append(TimeSpan(start, self.now, mark.statement.location, reason))
        if warp.trace.whole:
            self._barriers[_CLUSTER].arrivals -= 1  # A warp that has exited is not waited for.
            self._signal(_CLUSTER, 0, 0)
            yield self._free[STORES]
        else:
            self._is_cut = True

    def _pauses(self, warp: _ReplayWarp, mark: Mark, seen: Any) -> Iterator[tuple[Pause, str | None]]:
        """Yield each pause that a mark causes, with its reason.

        The reason is None for the warp's own work.
        """
        opcode = mark.statement.opcode
        match mark.kind:
            case InstructionKind.ARITHMETIC:
                if mark.awaits_loads:
                    yield warp.finishing["loads"], "loads"
                yield self._compute(warp, mark), None
            case InstructionKind.GLOBAL | InstructionKind.SHARED | InstructionKind.COPY:
                yield self._access(warp, mark, seen), None
            case InstructionKind.DRAIN:
                groups, pending = warp.groups[by_prefix(_ENGINES, opcode)], sum(seen)
                yield (
                    max(groups[: max(len(groups) - pending, 0)][-1:], default=0),
                    by_prefix(WAITING_FOR, opcode),
                )
            case InstructionKind.WAIT:
                barrier = self._barriers.get(seen[0])
                if barrier and barrier.phase % 2 == seen[1] % 2:
                    yield barrier, by_prefix(WAITING_FOR, opcode)
            case InstructionKind.SYNC | InstructionKind.CLUSTER_SYNC:
                yield from self._meet(opcode, *seen or ())
            case _:
                self._start(warp, mark, seen)

    def _meet(self, opcode: str, number: int | None = None, threads: int = 0) -> Iterator[tuple[Pause, str]]:
        """Synchronise at a named barrier, or at the cluster's barrier if there is no number."""
        key, reason = ("named", number), by_prefix(WAITING_FOR, opcode)
        barrier = self._barriers.setdefault(key, _ReplayBarrier(0))
        if key != _CLUSTER:
            barrier.arrivals = threads // LANES or len(self.warps)
        phase = barrier.phase
        self._signal(key, 1, 0)
        if ".arrive" not in opcode:
            yield barrier if barrier.phase == phase else self.now + latencies.BARRIER_CYCLES, reason
        if number is None:
            yield self.now + latencies.CLUSTER_CYCLES, reason

    def _compute(self, warp: _ReplayWarp, mark: Mark) -> float:
        quarter, cycles = warp.number % QUARTERS, port_cycles(mark.work)
        end = (
            self._occupy(("port", quarter), cycles, None, mark)
            if cycles > SHORT_CYCLES
            else self.now + cycles
        )
        if mark.work["tensor load"]:
            end = max(end, self._multiply(warp, mark, tensor_cycles(mark.work, self.rates)))
        return end + min(mark.work["issue"], latencies.DEPENDENT_CHAIN) * latencies.DEPENDENT_CYCLES

    def _multiply(self, warp: _ReplayWarp, mark: Mark, cycles: float) -> float:
        """Occupy a quarter's tensor core. The timeline draws only one of the four."""
        quarter = warp.number % QUARTERS
        drawn = quarter == 0 or mark.statement.opcode.startswith("tcgen05")
        return self._occupy((TENSOR_CORES, quarter), cycles, TENSOR_CORES if drawn else None, mark)

    def _load(self, mark: Mark, size: int) -> float:
        return self._occupy(LOADS, size * CLOCK / self.rates.intake, LOADS, mark) + latencies.LOAD_CYCLES

    def _store(self, mark: Mark, size: int) -> float:
        return self._occupy(STORES, size * CLOCK / self.rates.outflow, STORES, mark)

    def _access(self, warp: _ReplayWarp, mark: Mark, visit: Visit) -> float:
        if visit.sectors:
            size = visit.sectors.actual * SECTOR_BYTES
            if mark.statement.opcode.startswith(("st", "red")):
                self._store(mark, size)
            else:
                warp.finishing["copies" if visit.wavefronts else "loads"] = self._load(mark, size)
        return self._occupy("shared", visit.wavefronts.actual, None, mark) if visit.wavefronts else 0

    def _start(self, warp: _ReplayWarp, mark: Mark, seen: Any) -> None:
        """Replay an instruction that does not block its warp."""
        opcode, kind = mark.statement.opcode, mark.kind
        blocks = 2 if PAIRED in opcode else 1
        match seen:
            case BoxTransfer(size, _, barrier, copies) if kind is InstructionKind.BOX_LOAD:
                self._at(
                    self._load(mark, size * copies),
                    partial(self._signal, barrier, 0, -size * copies * blocks),
                )
            case BoxTransfer(size):
                warp.finishing["stores"] = self._store(mark, size)
            case Signal(barrier, _, size) if kind in (InstructionKind.SEND, InstructionKind.TRY_CANCEL):
                self._at(self.now + latencies.CLUSTER_CYCLES, partial(self._signal, barrier, 0, -size))
            case Signal(barrier, arrivals) if kind is InstructionKind.ARRIVE_LATER:
                self._at(
                    warp.finishing[by_prefix(_ENGINES, opcode)], partial(self._signal, barrier, arrivals, 0)
                )
            case Signal(barrier, arrivals, size, ranks):
                senders = self._senders.get(barrier, 1) if ranks else 1
                self._signal(barrier, senders * arrivals, senders * size)
            case (barrier, arrivals):
                self._barriers[barrier] = _ReplayBarrier(arrivals)
            case None if isinstance(mark.probe, MmaProbe):
                quarters = QUARTERS * blocks if opcode.startswith("tcgen05") else 1
                end = self._multiply(warp, mark, tensor_cycles(mark.probe.work, self.rates) / quarters)
                warp.finishing["MMAs"] = end + latencies.MMA_CYCLES
            case _:
                engine = by_prefix(_ENGINES, opcode)
                warp.groups[engine].append(warp.finishing[engine])
