"""Sampled simulation: runs one block's PTX in the simulator, for its addresses and control flow only.

Only the instructions that an address, a branch or a barrier depends on are run, and every loaded value is
taken to be 0. Warps then need neither memory nor each other, so they run one at a time. Each warp logs the
marks (see `Mark`) that it passes, for the timeline, and counts them.

Once a warp has used its budget of steps, its loops are cut short and their counts are extrapolated over the
remaining iterations. Every kernel therefore takes about the same time to simulate.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..hardware.architectures import LANES
from ..interpreter.checker import CheckedCluster, CheckedLaunch
from ..interpreter.ptx.decoding import PRED, Operands, Slots
from ..interpreter.ptx.execution import DecodedKernel, DecodedStatement, run_warp
from ..interpreter.ptx.launching import pack, start_block
from ..interpreter.ptx.state import Lanes, WarpState
from ..interpreter.ptx.syntax import Statement, parse
from .instructions import (
    ACCESSES,
    WAITS,
    InstructionKind,
    kind_of,
    partners,
    reads,
    reads_data,
    unescaped,
    work_of,
    writes,
)
from .probes import Probe, probe_for

LOGGED_STEPS = 60_000  # A block's budget over all its warps, after which innermost loops are cut short.
# After this many more steps, outer loops are cut too. After twice as many, the warp stops.
COUNTED_STEPS = 100_000
LEAST_TRIPS = 2


@dataclass
class Mark:
    """An instruction that the timeline models, or a run of other instructions, whose kind is ARITHMETIC."""

    kind: InstructionKind
    statement: Statement
    work: Counter[str] = field(default_factory=Counter)
    steps: int = 1
    awaits_loads: bool = False
    """Whether the run begins with the first use of a value loaded from global memory."""
    follows_data: bool = False
    """Whether an address depends on the contents of arrays."""
    probe: Probe | None = None


@dataclass
class WarpTrace:
    """What one warp did."""

    role: str
    counts: np.ndarray
    budget: int
    log: list[tuple[int, Any]] = field(default_factory=list)
    """Each mark's number, with what its probe recorded. The log ends where a loop was first cut short."""
    whole: bool = True
    steps: int = 0
    loops: dict[int, tuple[np.ndarray, list[int]]] = field(default_factory=dict)
    """For each active loop: the counts when it was entered, and its iterations so far."""


class _EndlessError(Exception):
    """A loop that has no trip count has used up a warp's budget."""


class SampledSimulation:
    def __init__(self, ptx: str) -> None:
        self.source = source = parse(ptx)
        source.statements = [
            x._replace(location=x.location and unescaped(x.location)) for x in source.statements
        ]
        self.marks: list[Mark] = []
        self.follows_data = False
        """Whether a branch depends on the contents of arrays."""
        self._slots, self._steps = Slots(source), list[DecodedStatement]()
        self._writers: defaultdict[str, list[Statement]] = defaultdict(list)
        for statement in source.statements:
            for name in writes(statement):
                self._writers[name].append(statement)
        self._traces: dict[WarpState, WarpTrace] = {}
        self._decode()

    def run(self, block: int, blocks: int, arguments: Sequence[Any], logged: bool) -> list[WarpTrace]:
        directives, kernel = self.source.directives, DecodedKernel(self.source, self._slots, self._steps)
        warps = directives["reqntid"] // LANES
        size = directives.get("reqnctapercluster", partners(self.source))  # With two sizes, the fallback.
        cluster = CheckedCluster(CheckedLaunch(warps=warps, cluster_size=size), block - block % size)
        states = start_block(kernel, cluster.blocks[block % size], blocks, pack(kernel, arguments))
        budget = LOGGED_STEPS // warps * logged
        self._traces = {
            x: WarpTrace(unescaped(x.warp.role), np.zeros(len(self.marks)), budget) for x in states
        }
        for state in states:
            with np.errstate(all="ignore"), suppress(_EndlessError):
                for _ in run_warp(self._steps, state):
                    raise AssertionError("nothing waits in a sampled simulation")
        return list(self._traces.values())

    # Decoding.

    def _needed(self, roots: Iterable[str]) -> set[str]:
        """Return the backward slice of these registers, stopping at values that are loaded."""
        needed, pending = set[str](), list(roots)
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += [
                    x for writer in self._writers[name] if not reads_data(writer) for x in reads(writer)
                ]
        return needed

    def _from_data(self, names: set[str]) -> set[str]:
        """Return those of `names` that depend on loaded values."""
        found, writers = set[str](), [(name, writer) for name in names for writer in self._writers[name]]
        while fresh := {
            name
            for name, writer in writers
            if name not in found
            and "%clock64" not in writer.operands
            # Every `try_cancel` is taken to fail, so each block does only its own work tile.
            and "query_cancel" not in writer.opcode
            and "mma" not in writer.opcode  # An accumulator reuses the register of its initial value.
            and (reads_data(writer) or not found.isdisjoint(reads(writer)))
        }:
            found |= fresh
        return found

    def _decode(self) -> None:
        statements, labelled = self.source.statements, set(self.source.labels.values())
        operands = {x.line: Operands(x, self._slots) for x in statements}
        probes = {line: probe_for(x) for line, x in operands.items()}
        roots = {line: self._roots(x) for line, x in operands.items()}
        needed = self._needed(name for names in roots.values() for name in names)
        from_data, loops, first_uses = (
            self._from_data(needed),
            self._loops(),
            _first_uses(statements, labelled),
        )
        positions, jumps, stretch = dict[int, int](), dict[int, int](), None
        for index, statement in enumerate(statements):
            kind, decoded = kind_of(statement.opcode), operands[statement.line]
            guard = (decoded.guard, statement.negated)
            self._steps += [self._entering(end) for end, start in loops.items() if start == index]
            positions[index] = len(self._steps)
            if stretch is None or index in labelled or index in first_uses:
                stretch = self._mark(
                    Mark(InstructionKind.ARITHMETIC, statement, awaits_loads=index in first_uses)
                )
            stretch.work.update(work_of(statement.opcode))
            follows_data = not from_data.isdisjoint(roots[statement.line])
            if kind is InstructionKind.JUMP:
                self.follows_data |= follows_data
                target = self._target(statement)
                if index in loops:
                    self._steps.append(self._cutting(index, loops))
                jumps[len(self._steps)] = target
                self._steps.append(DecodedStatement(None, 0, *guard))
            elif kind is not InstructionKind.ARITHMETIC:
                self._mark(
                    Mark(kind, statement, follows_data=follows_data, probe=probes[statement.line]), *guard
                )
            # A wait's predicate is left true, so that nothing ever waits.
            if not needed.isdisjoint(writes(statement)) and kind is not InstructionKind.WAIT:
                stretch.steps += 1
                self._perform(decoded)
            if kind in (InstructionKind.JUMP, InstructionKind.COMMIT, InstructionKind.ARRIVE, *WAITS):
                stretch = None
        positions[len(statements)] = len(self._steps)
        for step, target in jumps.items():
            self._steps[step] = self._steps[step]._replace(target=positions[target])

    def _roots(self, probed: Operands) -> list[str]:
        """The registers that a statement's probe and guard read."""
        if kind_of(probed.statement.opcode) is InstructionKind.ARITHMETIC:
            return []
        return [self._slots.names[slot] for slot in [*probed.reads, probed.guard] if slot is not None]

    def _target(self, jump: Statement) -> int:
        return self.source.labels[str(jump.operands[0])] if jump.operands else len(self.source.statements)

    def _loops(self) -> dict[int, int]:
        """Map each loop's back edge to its start.

        A back edge on a negated predicate is only a barrier wait.
        """
        jumps = (
            (n, x) for n, x in enumerate(self.source.statements) if kind_of(x.opcode) is InstructionKind.JUMP
        )
        return {n: self._target(x) for n, x in jumps if self._target(x) <= n and not x.negated}

    def _perform(self, decoded: Operands) -> None:
        statement, slots = decoded.statement, self._slots
        if not reads_data(statement):
            self._steps.append(
                DecodedStatement(Operands(statement, slots).decode(), 0, decoded.guard, statement.negated)
            )
            return
        for name in writes(statement):
            if (slot := slots.find(name, self.source.register_bits[name])) is not None:
                slots.initial[slot] = np.zeros_like(slots.initial[slot])

    def _mark(self, mark: Mark, guard: int | None = None, negated: bool = False) -> Mark:
        number, probe = len(self.marks), mark.probe
        self.marks.append(mark)

        def passing(state: WarpState, lanes: Lanes) -> None:
            trace = self._traces[state]
            trace.counts[number] += 1
            trace.steps += mark.steps
            if (
                mark.kind in ACCESSES
                or trace.whole
                or mark.kind in (InstructionKind.BOX_LOAD, InstructionKind.BOX_STORE)
            ):
                seen = probe(state, lanes) if probe else None
                if trace.whole:
                    trace.log.append((number, seen))

        self._steps.append(DecodedStatement(passing, 0, guard, negated))
        return mark

    # Loops.

    def _entering(self, end: int) -> DecodedStatement:
        def enter(state: WarpState, lanes: Lanes) -> None:
            trace = self._traces[state]
            trace.loops[end] = trace.counts.copy(), [0]

        return DecodedStatement(enter, 0, None, False)

    def _cutting(self, end: int, loops: dict[int, int]) -> DecodedStatement:
        statements = self.source.statements
        again, trips_left = (
            Operands(statements[end], self._slots).guard,
            self._trips_left(statements[end - 3 : end]),
        )
        is_outer = any(loops[end] <= other < end for other in loops)

        def cut(state: WarpState, lanes: Lanes) -> None:
            trace = self._traces[state]
            before, trips = trace.loops[end]
            trips[0] += 1
            allowance = COUNTED_STEPS // len(self._traces)
            if again is None or trips_left is None:
                if trace.steps > trace.budget + 2 * allowance:
                    trace.whole = False
                    raise _EndlessError
                return
            is_spent = trace.steps > trace.budget + is_outer * allowance and trips[0] >= LEAST_TRIPS
            if is_spent and state.registers[again][lanes].any():
                trace.counts += (trace.counts - before) * (trips_left(state, lanes) / trips[0])
                trace.whole, state.registers[again] = False, np.zeros(LANES, PRED)

        return DecodedStatement(cut, 0, None, False)

    def _trips_left(self, tail: Sequence[Statement]) -> Callable[[WarpState, Lanes], int] | None:
        """Derive a counted loop's remaining iterations from its last instructions, in either printed form."""
        text = " ".join(f"{x.opcode} {' '.join(map(str, x.operands))}" for x in tail)
        found = re.search(
            r"add\.s(?P<bits>\d+) (?P<i>\S+) \2 (?P<step>\S+) setp\.lt\S+ \S+ \2 (?P<stop>\S+)$", text
        )
        found = found or re.match(
            r"sub\.s(?P<bits>\d+) \S+ (?P<stop>\S+) (?P<i>\S+) setp.* add\S+ \3 \3 (?P<step>\S+)$", text
        )
        if not found:
            return None
        bits = int(found["bits"])
        slots = [self._slots.find(found[name], bits) or 0 for name in ("i", "stop", "step")]

        def trips_left(state: WarpState, lanes: Lanes) -> int:
            i, stop, step = (int(state.registers[slot].view(f"i{bits // 8}")[lanes][0]) for slot in slots)
            return len(range(i, stop, max(step, 1)))

        return trips_left


def _first_uses(statements: Sequence[Statement], labelled: set[int]) -> set[int]:
    """Find where a warp waits for global loads. ptxas issues consecutive loads together, up to a store."""
    found, loaded, has_waited = set[int](), set[str](), False
    for index, statement in enumerate(statements):
        kind = kind_of(statement.opcode)
        if loaded and not loaded.isdisjoint(reads(statement)):
            found.update([] if has_waited else [index])
            loaded, has_waited = set(), True
        if index in labelled or kind in WAITS or statement.opcode.startswith("st.global"):
            has_waited = False
        if kind is InstructionKind.GLOBAL:
            loaded.update(writes(statement))
    return found
