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
from . import (
    block_scaled,
    conversions,
    copies,
    floats,
    integers,
    launch_control,
    memory,
    mma_sync,
    printing,
    synchronisation,
    tcgen05,
    wgmma,
)
from .batching import batch_action, form_batches
from .decoding import Operands, Slots
from .state import ALL, Action, Lanes, WarpState
from .syntax import Source, parse

INSTRUCTION_SETS = (
    integers,
    floats,
    conversions,
    memory,
    copies,
    synchronisation,
    wgmma,
    mma_sync,
    tcgen05,
    block_scaled,
    launch_control,
    printing,
)
"""Importing these registers their semantics."""

_JUMPS = ("bra", "bra.uni", "ret", "exit")
_EVERY_LANE = bytes([True] * LANES)
_NO_LANE = bytes(LANES)


class Step(NamedTuple):
    """A decoded statement, or batch of them: an action or, if that is None, a jump to `target`."""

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
    statements = [Operands(statement, slots) for statement in source.statements]
    actions = {x: x.decode() for x in statements if x.statement.opcode not in _JUMPS}
    groups, positions = _group(statements, set(source.labels.values()))
    steps = []
    for group in groups:
        first = group[0]
        if first not in actions:
            steps.append(Step(None, positions[_jump_target(first)], first.guard, first.statement.negated))
        elif len(group) == 1:
            action = wgmma.guard_mma_registers(actions[first], group)
            steps.append(Step(action, 0, first.guard, first.statement.negated))
        else:
            steps.append(Step(wgmma.guard_mma_registers(batch_action(group), group), 0, None, False))
    return Kernel(source, slots, steps)


def _group(statements: list[Operands], labelled: set[int]) -> tuple[list[list[Operands]], dict[int, int]]:
    """The statements of each step, and the step of each labelled statement and of the end."""
    groups: list[list[Operands]] = []
    positions: dict[int, int] = {}
    stretch: list[Operands] = []
    for index, operands in enumerate(statements):
        if index in labelled or not operands.lanewise:
            groups += form_batches(stretch)
            positions[index], stretch = len(groups), []
        if operands.lanewise:
            stretch.append(operands)
        else:
            groups.append([operands])
    groups += form_batches(stretch)
    return groups, positions | {len(statements): len(groups)}


def _jump_target(operands: Operands) -> int:
    source = operands.slots.source
    if operands.statement.opcode in ("ret", "exit"):
        return len(source.statements)
    if (label := operands.names(0)[0]) not in source.labels:
        raise operands.refuse(f"there is no label {label}")
    return source.labels[label]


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
