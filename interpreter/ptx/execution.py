"""Decoding a whole kernel, and running one warp of it.

When lanes disagree at a branch, those with the earlier instruction go first and the others are parked until
they catch up. For structured control flow printed in order, that reconverges wherever the hardware is sure
to.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...hardware.architectures import LANES
from ..checker import Task
from . import conversions, copies, floats, integers, memory, printing, synchronisation, wgmma
from .decoding import PRED, Operands, Slots
from .state import ALL, Action, Lanes, WarpState
from .syntax import Source, Statement, parse

INSTRUCTION_SETS = (integers, floats, conversions, memory, copies, synchronisation, wgmma, printing)
"""Importing these registers their semantics."""

_EVERY_LANE = bytes([True] * LANES)
_NO_LANE = bytes(LANES)


class Step(NamedTuple):
    """A decoded statement: an action or, if that is None, a jump to `target`."""

    action: Action | None
    target: int
    guard: int | None
    negated: bool


class Kernel(NamedTuple):
    source: Source
    slots: Slots
    steps: list[Step]


@lru_cache(maxsize=8)
def decode(ptx: str) -> Kernel:
    source = parse(ptx)
    slots = Slots(source)
    operands = [Operands(statement, slots) for statement in source.statements]
    steps = [_decode_statement(*pair) for pair in zip(source.statements, operands)]
    for index, step in enumerate(steps):
        if step.action and not operands[index].site.what.startswith("wgmma"):
            steps[index] = step._replace(action=wgmma.guard_mma_registers(step.action, operands[index]))
    return Kernel(source, slots, steps)


def _decode_statement(statement: Statement, operands: Operands) -> Step:
    source = operands.slots.source
    guard = None if statement.guard is None else operands.slot(statement.guard, PRED)
    if statement.opcode in ("ret", "exit"):
        return Step(None, len(source.statements), guard, statement.negated)
    if statement.opcode in ("bra", "bra.uni"):
        if (label := operands.names(0)[0]) not in source.labels:
            raise operands.refuse(f"there is no label {label}")
        return Step(None, source.labels[label], guard, statement.negated)
    return Step(operands.decode(), 0, guard, statement.negated)


def run_warp(steps: list[Step], state: WarpState) -> Task:
    registers, end = state.registers, len(steps)
    position, active = 0, ALL
    parked: dict[int, np.ndarray] = {}
    horizon = end  # The earliest position at which lanes are parked.
    while True:
        if position >= horizon:
            _park(parked, position, active, state, end)
            if not parked:
                break
            position = min(parked)
            active = _as_lanes(parked.pop(position))
            horizon = min(parked, default=end)
        action, target, guard, negated = steps[position]
        position += 1
        lanes = active
        if guard is not None:
            chosen = ~registers[guard] if negated else registers[guard]
            if active is not ALL:
                chosen = chosen & active
            flags = chosen.tobytes()
            if flags == _NO_LANE:
                continue
            if flags != (_EVERY_LANE if isinstance(active, slice) else active.tobytes()):
                lanes = chosen
        if action is not None:
            if (waits := action(state, lanes)) is not None:
                yield from waits
        elif lanes is active:
            position = target
        else:
            _park(parked, target, lanes, state, end)
            _park(parked, position, _as_mask(active) & ~_as_mask(lanes), state, end)
            position, active, horizon = end, ~state.alive, end  # Nobody is running: choose afresh.
    state.block.exit([state.warp])


def _park(parked: dict[int, np.ndarray], position: int, lanes: Lanes, state: WarpState, end: int) -> None:
    mask = _as_mask(lanes)
    if position == end:
        state.alive = state.alive & ~mask
    else:
        parked[position] = parked[position] | mask if position in parked else mask


def _as_mask(lanes: Lanes) -> np.ndarray:
    return np.ones(LANES, bool) if isinstance(lanes, slice) else lanes


def _as_lanes(mask: np.ndarray) -> Lanes:
    return ALL if mask.tobytes() == _EVERY_LANE else mask
