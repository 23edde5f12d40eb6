"""Checks the registers that a role's wgmmas use while in flight, and the fences that must precede them.

A register tile is identified by its NumPy array object, which stays the same while loops and branches carry
it. Each SSA value stands for fixed registers. So if a value gets a new array while an MMA still uses its old
one, as can happen in the next iteration of a loop, it has been overwritten in flight.
"""

from collections import deque
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...dialects import mma, tile
from ...errors import RaceError
from ..checker import Event, describe, report, touched_in_flight
from ..routine import site_of
from .role import Role


@dataclass
class InFlightWgmma:
    op: mma.WgmmaOp
    event: Event
    """The event of the role's first warp. All its warps issue and wait in the same way."""
    accumulators: list[np.ndarray]
    """The result and the accumulator, which only another MMA may use."""
    pinned: dict[SSAValue, np.ndarray]
    """The values that must keep their arrays: the left operand, and the result until an MMA consumes it."""


def _name(value: SSAValue) -> str:
    return f"%{value.name_hint}" if value.name_hint else "a register tile"


def _aliases(value: SSAValue) -> list[SSAValue]:
    """The value, and those whose registers it only renames."""
    renamed = isinstance(op := value.owner, tile.REARRANGEMENTS)
    return [value, *(alias for source in (op.operands if renamed else ()) for alias in _aliases(source))]


class WgmmaRegisters:
    def __init__(self, role: Role) -> None:
        self._role = role
        self._in_flight: deque[InFlightWgmma] = deque()
        self._fenced = False
        # Since the last fence: the tiles that ordinary ops wrote or read.
        self._written: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self._read: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        # For each MMA with no accumulator, what its registers hold: its result, or a later accumulation on
        # it.
        self._latest: dict[mma.WgmmaOp, np.ndarray] = {}

    def fence(self) -> None:
        self._fenced = True
        self._written.clear()
        self._read.clear()

    def read(self, op: Operation, value: SSAValue) -> None:
        array = self._role[value]
        self._require_complete(op, value, array)
        self._read[id(array)] = array

    def wrote(self, array: np.ndarray) -> None:
        self._written[id(array)] = array

    def issue(self, op: mma.WgmmaOp, event: Event, result: np.ndarray) -> None:
        role, accumulators = self._role, [result]
        pinned: dict[SSAValue, np.ndarray] = {op.result: result}
        if not self._fenced:
            raise self._missing_fence(op, "a role's first MMA needs one, whatever its registers")
        if isinstance(op.left.type, tile.RegType):
            self._require_complete(op, op.left, role[op.left])
            if id(role[op.left]) in self._written:
                raise self._missing_fence(op, f"its operand {_name(op.left)} is written after the last fence")
            pinned |= {alias: role[alias] for alias in _aliases(op.left) if alias in role.routine.slots}
        if op.accumulator:
            accumulators.append(accumulator := role[op.accumulator])
            if id(accumulator) in self._written or id(accumulator) in self._read:
                raise self._missing_fence(
                    op, f"its accumulator {_name(op.accumulator)} is touched after the last fence"
                )
            for flight in self._in_flight:
                if flight.accumulators[0] is accumulator:
                    flight.pinned.pop(flight.op.result, None)
            self._latest |= {first: result for first, held in self._latest.items() if held is accumulator}
        elif id(self._latest.get(op)) in self._read:
            raise self._missing_fence(op, "its last result is read after the last fence")
        else:
            self._latest[op] = result
        self._in_flight.append(InFlightWgmma(op, event, accumulators, pinned))

    def retire(self) -> None:
        """Retire the MMAs that a wait has completed, and check that their registers were not overwritten."""
        role = self._role
        while self._in_flight and role.leader.knows(self._in_flight[0].event):
            flight = self._in_flight.popleft()
            for value, array in flight.pinned.items():
                if role[value] is not array:
                    writer = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
                    assert writer is not None
                    what = f"{_name(value)}, in the next iteration of its loop,"
                    raise touched_in_flight(role.leader, site_of(writer), what, site_of(flight.op))

    def _require_complete(self, op: Operation, value: SSAValue, array: np.ndarray) -> None:
        for flight in reversed(self._in_flight):
            if any(array is owned for owned in flight.accumulators):
                what = f"the accumulator {_name(value)}"
                raise touched_in_flight(self._role.leader, site_of(op), what, site_of(flight.op))

    def _missing_fence(self, op: mma.WgmmaOp, reason: str) -> RaceError:
        fix = "put mma.fence after the last ordinary use of its registers, and before the MMA"
        issuer = describe(self._role.leader, site_of(op))
        return RaceError(report(f"missing mma.fence: {reason}", f"MMA: {issuer}", fix=fix))
