"""Decoding a whole kernel, and running one warp of it.

When lanes diverge at a branch, those at the earlier instruction run first, and the others are parked until
those catch up. For structured control flow that is printed in order, this reconverges wherever the hardware
is guaranteed to.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...hardware.architectures import LANES
from ..checker import Spin, Task
from . import (
    atomics,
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
from .loops import Flow, PtxLoop
from .state import ALL, Action, Lanes, WarpState
from .syntax import ParsedKernel, parse

INSTRUCTION_SETS = (
    integers,
    floats,
    conversions,
    memory,
    atomics,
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


class DecodedStatement(NamedTuple):
    """A decoded statement, or batch of them: an action or, if that is None, a jump to `target`."""

    action: Action | None
    target: int
    guard: int | None
    negated: bool
    loop: PtxLoop | None = None
    """For a backward jump, the loop that it repeats."""


class DecodedKernel(NamedTuple):
    source: ParsedKernel
    slots: Slots
    steps: list[DecodedStatement]
    written: Sequence[int] = ()
    """The positions of the arrays that it may write, among its parameters."""


@lru_cache(maxsize=8)
def decode(ptx: str, arrays: tuple[int, ...] = ()) -> DecodedKernel:
    """`arrays` are the positions of the parameters that are arrays or tensor maps."""
    source = parse(ptx)
    slots = Slots(source)
    statements = [Operands(statement, slots) for statement in source.statements]
    actions = {x: x.decode() for x in statements if x.statement.opcode not in _JUMPS}
    groups, positions = _group(statements, set(source.labels.values()))
    jumps = {position: _jump_target(x) for position, x in enumerate(statements) if x not in actions}
    names = {position: name for position, (name, *_) in enumerate(source.arguments) if position in arrays}
    flow = Flow(statements, jumps, set(names.values()))
    loops = {statements[position]: loop for position, loop in flow.loops.items()}
    steps = []
    for group in groups:
        first = group[0]
        if first not in actions:
            target = positions[_jump_target(first)]
            steps.append(
                DecodedStatement(None, target, first.guard, first.statement.negated, loops.get(first))
            )
        elif len(group) == 1:
            action = wgmma.guard_mma_registers(actions[first], group)
            steps.append(DecodedStatement(action, 0, first.guard, first.statement.negated))
        else:
            steps.append(
                DecodedStatement(wgmma.guard_mma_registers(batch_action(group), group), 0, None, False)
            )
    return DecodedKernel(source, slots, steps, [x for x, name in names.items() if name in flow.written])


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


def run_warp(steps: list[DecodedStatement], state: WarpState) -> Task:
    registers, end = state.registers, len(steps)
    position, active = 0, ALL
    parked: dict[int, np.ndarray] = {}
    horizon = end  # The earliest position at which lanes are parked.
    spins: dict[range, Spin] = {}  # One for each loop that is running.
    while True:
        if position >= horizon:
            _park(parked, position, active, state, end)
            if not parked:
                break
            position = min(parked)
            active = _as_lanes(parked.pop(position))
            horizon = min(parked, default=end)
        action, target, guard, negated, loop = steps[position]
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
        if loop:
            yield from _repeat(loop, spins, state, lanes)
        if action is not None:
            if (waits := action(state, lanes)) is not None:
                yield from waits
        elif lanes is active:
            position = target
        else:
            _park(parked, target, lanes, state, end)
            _park(parked, position, _as_mask(active) & ~_as_mask(lanes), state, end)
            position, active, horizon = end, ~state.alive, end  # No lane is running, so choose again.
    state.block.exit([state.warp])


def _repeat(loop: PtxLoop, spins: dict[range, Spin], state: WarpState, lanes: Lanes) -> Task:
    """Begin another iteration, and let others run first if the loop spins."""
    for left in [statements for statements in spins if loop.statements[-1] not in statements]:
        spins.pop(left).idle = False
    if (spin := spins.get(loop.statements)) is None:
        spin = spins[loop.statements] = Spin(loop.polls)
    values = [state.registers[slot].tobytes() for slot in loop.state]
    if spin.ends_slice((isinstance(lanes, slice) or lanes.tobytes(), *values)) or loop.takes_turns:
        yield spin.wait([state.warp], loop.site)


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
