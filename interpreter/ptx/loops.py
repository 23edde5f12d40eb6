"""Static analysis of PTX: which arrays a kernel may write, and what decides when each loop ends.

Both analyses are flow-insensitive backward slices over registers, so they may find more than there is.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..checker import Site
from ..dependences import closure
from .decoding import Operands
from .syntax import AddressOperand

_READS_GLOBAL = re.compile(r"(ld|atom)\.\S*global")
_POLLS = re.compile(r"ld\.(acquire|relaxed)")  # Its array may be written through another parameter.
_WRITES_GLOBAL = re.compile(r"(st|atom|red)\.\S*global|cp\.\S*\.global\.shared")
_TAKES_A_TICKET, _SYNCHRONISES = re.compile(r"atom\.global\.add"), re.compile(r"ld\.acquire|red\.release")
_READS_ON_CHIP = re.compile(r"ld\S*\.shared|wgmma\.mma|tcgen05\.ld")
_WRITES_ON_CHIP = re.compile(r"st\S*\.shared|cp\.\S*\.shared\S*\.global|tcgen05\.(st|mma|cp)")


class PtxLoop(NamedTuple):
    statements: range
    site: Site
    state: tuple[int, ...]
    """The slots of the registers that decide whether this loop, or another that waits for it, ever ends."""
    polls: bool
    """Whether any of them is read from an array that the kernel writes."""
    takes_turns: bool
    """Whether it takes tickets and its blocks synchronise. A block that took them all would hide races."""


class Flow:
    """`jumps` gives the target of each jump, by position. `arrays` names the parameters that are arrays."""

    def __init__(
        self, statements: Sequence[Operands], jumps: dict[int, int], arrays: Collection[str]
    ) -> None:
        self._statements, self._jumps, self._arrays = statements, jumps, arrays
        self._writers: defaultdict[int, list[int]] = defaultdict(list)
        for position, operands in enumerate(statements):
            for slot in operands.writes:
                self._writers[slot].append(position)
        self.written = self._memories(self._matching(range(len(statements)), _WRITES_GLOBAL))
        """The parameters through which the kernel may write."""
        self._synchronises = bool(self._matching(range(len(statements)), _SYNCHRONISES))
        bodies = {end: range(start, end + 1) for end, start in jumps.items() if start <= end}
        exits = {end: self._slice(body, self._exits(body)) for end, body in bodies.items()}
        self._awaited = self._read_by(position for found in exits.values() for position in found)
        self.loops = {end: self._loop(body, exits[end]) for end, body in bodies.items()}
        """The loops, by the position of their backward jump."""

    def _matching(self, positions: Iterable[int], opcodes: re.Pattern[str]) -> list[int]:
        return [x for x in positions if opcodes.match(self._statements[x].statement.opcode)]

    def _memories(self, accesses: Iterable[int]) -> set[str]:
        """The arrays from which some statements' global addresses are derived."""

        def sources(position: int) -> list[int]:
            operands = self._statements[position]
            if _READS_GLOBAL.match(operands.statement.opcode):
                return []
            return [writer for slot in operands.reads for writer in self._writers[slot]]

        bases = []
        for operands in (self._statements[position] for position in accesses):
            base = next(word.base for word in operands.words if isinstance(word, AddressOperand))
            bases += self._writers[operands.slots.find(base, 64) or 0]
        words = (word for position in closure(bases, sources) for word in self._statements[position].words)
        return {word.base if isinstance(word, AddressOperand) else str(word) for word in words} & {
            *self._arrays
        }

    def _read_by(self, positions: Iterable[int]) -> set[str]:
        return self._memories(self._matching(positions, _READS_GLOBAL))

    def _exits(self, body: range) -> list[int]:
        return [body[-1], *(x for x, target in self._jumps.items() if x in body and target not in body)]

    def _controlled(self, jump: int) -> range:
        """The statements that are control dependent on a jump: a loop, or both sides of a branch."""
        target = self._jumps[jump]
        if target <= jump:
            return range(target, jump)
        return range(jump + 1, max(target, self._jumps.get(target - 1, 0)))

    def _slice(self, body: range, roots: Iterable[int]) -> set[int]:
        """The backward slice of `roots` within a loop."""
        controls = {jump: self._controlled(jump) for jump in self._jumps if jump in body}

        def sources(position: int) -> list[int]:
            operands = self._statements[position]
            slots = operands.reads if operands.guard is None else [*operands.reads, operands.guard]
            writers = [writer for slot in slots for writer in self._writers[slot] if writer in body]
            return writers + [jump for jump, controlled in controls.items() if position in controlled]

        return closure(roots, sources)

    def _on_chip_sources(self, body: range, found: set[int]) -> list[int]:
        """The on-chip writes that reads in `found` may see. A source op that does both sees only its own."""

        def source(position: int) -> str | None:
            return self._statements[position].statement.location

        readers, writes = (
            set(map(source, self._matching(found, _READS_ON_CHIP))),
            self._matching(body, _WRITES_ON_CHIP),
        )
        own = [position for position in writes if source(position) in readers]
        return own if set(map(source, own)) == readers else writes

    def _loop(self, body: range, found: set[int]) -> PtxLoop:
        """Extend a loop's state with whatever decides its writes to memory that something waits on."""
        while (read := self._read_by(found)) or self._matching(found, _READS_ON_CHIP):
            roots = self._on_chip_sources(body, found)
            if awaited := (read | self._awaited) & self.written:
                roots += [x for x in self._matching(body, _WRITES_GLOBAL) if awaited & self._memories([x])]
            if found.issuperset(roots):
                break
            found = self._slice(body, [*found, *roots])
        state = {slot for position in found for slot in self._statements[position].writes}
        named = self._statements[min(self._matching(found, _READS_GLOBAL), default=body[-1])]
        turns = self._synchronises and bool(self._matching(found, _TAKES_A_TICKET))
        polls = bool(read & self.written or self._matching(found, _POLLS))
        return PtxLoop(body, named.site, tuple(state), polls, turns)
