"""Runs many similar instructions as one, since NumPy's cost is mostly per call and not per lane.

Code for a tile repeats each operation for every element that a thread holds. Within a straight run of
lane-wise instructions, each one joins the first batch of its kind that follows all its dependences. A batch
concatenates its members' registers, as if they belonged to one very wide warp, and runs the first member's
semantics on that. Loads and stores keep their order within a state space. They are batched only with others
from the same source location, so that reports stay accurate.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ...hardware.architectures import LANES
from ..checker import Site
from .decoding import PRED, Operands
from .state import ALL, Action, Lanes, WarpState

# For a smaller batch of arithmetic, joining and splitting registers costs more than it saves.
SMALLEST_BATCH = 4


def form_batches(stretch: Sequence[Operands]) -> list[list[Operands]]:
    """Groups of independent instructions, in an order that has the same effect as the stretch's own."""
    batches: list[list[Operands]] = []
    of_kind: dict[Hashable, list[int]] = defaultdict(list)
    # For each slot and each state space, the last batch that reads it and that writes it.
    read: dict[int | str, int] = {}
    written: dict[int | str, int] = {}
    for member in stretch:
        reads: list[int | str] = [*member.reads]
        writes: list[int | str] = [*member.writes]
        if member.guard is not None:
            reads.append(member.guard)
        if member.space and not member.stores:
            reads.append(member.space)
        earliest = 1 + max(
            -1, *[written.get(x, -1) for x in reads + writes], *[read.get(x, -1) for x in writes]
        )
        if member.stores:  # It may share a batch with the store before it: later lanes win.
            writes.append(member.space)
            earliest = max(earliest, read.get(member.space, -1) + 1, written.get(member.space, 0))
        candidates = of_kind[_kind(member)]
        if (position := bisect_left(candidates, earliest)) == len(candidates):
            candidates.append(len(batches))
            batches.append([])
        index = candidates[position]
        batches[index].append(member)
        read.update((x, max(index, read.get(x, -1))) for x in reads)
        written.update((x, index) for x in writes)
    return [group for batch in batches for group in _unless_small(batch)]


def _unless_small(batch: list[Operands]) -> list[list[Operands]]:
    return [batch] if len(batch) >= SMALLEST_BATCH or batch[0].space else [[member] for member in batch]


def _kind(member: Operands) -> Hashable:
    statement, initial = member.statement, member.slots.initial
    sizes = tuple(initial[slot].dtype for slot in member.reads + member.writes)
    place = statement.location if member.space else None
    guard = None if member.guard is None else statement.negated
    return statement.opcode, sizes, len(member.writes), tuple(member.literals), guard, place


class _WideOperands(Operands):
    """Decodes against a register list of its own, with a slot for each mention of an operand."""

    def _number(self, slot: int) -> int:
        return len(self.reads) + len(self.writes)


def batch_action(members: list[Operands]) -> Action:
    first, last, count = members[0].statement, members[-1].statement, len(members)
    lines = f"PTX lines {first.line} to {last.line}"
    site = Site(first.opcode, f"{first.location} ({lines})" if first.location else lines)
    wide = _WideOperands(first._replace(site=site), members[0].slots)
    action, initial = wide.decode(), wide.slots.initial
    sources = [
        (at, slots, initial[slots[0]].dtype) for at, *slots in zip(wide.reads, *[x.reads for x in members])
    ]
    targets = [
        (at, slots, initial[slots[0]].dtype) for at, *slots in zip(wide.writes, *[x.writes for x in members])
    ]
    guards = [member.guard for member in members if member.guard is not None]

    def run(state: WarpState, active: Lanes) -> None:
        registers = state.registers
        lanes = active if isinstance(active, slice) else np.tile(active, count)
        if guards:
            chosen = state.joined(guards, PRED) ^ first.negated
            chosen = chosen if isinstance(lanes, slice) else chosen & lanes
            if not (running := np.count_nonzero(chosen)):
                return
            lanes = ALL if running == len(chosen) else chosen
        joined = [registers[0]] * (len(sources) + len(targets))
        for at, slots, dtype in sources if lanes is ALL else sources + targets:
            joined[at] = state.joined(slots, dtype)
        state.registers = joined
        action(state, lanes)
        state.registers = registers
        for at, slots, _ in targets:
            for slot, value in zip(slots, joined[at].reshape(count, LANES)):
                registers[slot] = value

    return run
