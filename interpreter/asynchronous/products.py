"""The registers that a role's wgmmas own, and the fences that hand registers to them.

A register tile is known by the identity of its array, which stays while loops and branches carry it.
Each SSA value stands for fixed registers, so one that gets a new array while a product still uses its old
one, as in the next trip of a loop, has been overwritten in flight.
"""

from collections import deque
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...dialects import mma, tile
from ...errors import RaceError
from ..checker import Event, describe, report, touched_in_flight
from .role import Role, site_of


@dataclass
class Flight:
    op: mma.WgmmaOp
    event: Event
    """That of the role's leader. All its warps issue and wait alike."""
    sums: list[np.ndarray]
    """The result and the accumulator, which nothing but another product may touch."""
    pinned: dict[SSAValue, np.ndarray]
    """The values that must keep their arrays: the left operand, and the result until a product takes it."""


def _name(value: SSAValue) -> str:
    return f"%{value.name_hint}" if value.name_hint else "a register tile"


def _aliases(value: SSAValue) -> list[SSAValue]:
    """The value, and those whose registers it only renames."""
    renamed = isinstance(op := value.owner, tile.REARRANGEMENTS)
    return [value, *(alias for source in (op.operands if renamed else ()) for alias in _aliases(source))]


class Products:
    def __init__(self, role: Role) -> None:
        self._role = role
        self._flights: deque[Flight] = deque()
        self._fenced = False
        # Since the last fence: the tiles that ordinary ops wrote or read.
        self._written: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self._read: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        # For each product with no accumulator, what its registers hold now: its result, or a later sum on it.
        self._latest: dict[mma.WgmmaOp, np.ndarray] = {}

    def fence(self) -> None:
        self._fenced = True
        self._written.clear()
        self._read.clear()

    def read(self, op: Operation, value: SSAValue) -> None:
        array = self._role[value]
        self._require_landed(op, value, array)
        self._read[id(array)] = array

    def wrote(self, array: np.ndarray) -> None:
        self._written[id(array)] = array

    def issue(self, op: mma.WgmmaOp, event: Event, result: np.ndarray) -> None:
        role, sums = self._role, [result]
        pinned: dict[SSAValue, np.ndarray] = {op.result: result}
        if not self._fenced:
            raise self._missing_fence(op, "a role's first product needs one, whatever its registers")
        if isinstance(op.left.type, tile.RegType):
            self._require_landed(op, op.left, role[op.left])
            if id(role[op.left]) in self._written:
                raise self._missing_fence(op, f"its operand {_name(op.left)} is written after the last fence")
            pinned |= {alias: role[alias] for alias in _aliases(op.left) if alias in role.routine.slots}
        if op.accumulator:
            sums.append(accumulator := role[op.accumulator])
            if id(accumulator) in self._written or id(accumulator) in self._read:
                raise self._missing_fence(
                    op, f"its sum {_name(op.accumulator)} is touched after the last fence"
                )
            for flight in self._flights:
                if flight.sums[0] is accumulator:
                    flight.pinned.pop(flight.op.result, None)
            self._latest |= {first: result for first, held in self._latest.items() if held is accumulator}
        elif id(self._latest.get(op)) in self._read:
            raise self._missing_fence(op, "its last result is read after the last fence")
        else:
            self._latest[op] = result
        self._flights.append(Flight(op, event, sums, pinned))

    def retire(self) -> None:
        """After a wait."""
        role = self._role
        while self._flights and role.leader.knows(self._flights[0].event):
            flight = self._flights.popleft()
            for value, array in flight.pinned.items():
                if role[value] is not array:
                    writer = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
                    assert writer is not None
                    what = f"{_name(value)}, in the next trip of its loop,"
                    raise touched_in_flight(role.leader, site_of(writer), what, site_of(flight.op))

    def _require_landed(self, op: Operation, value: SSAValue, array: np.ndarray) -> None:
        for flight in reversed(self._flights):
            if any(array is owned for owned in flight.sums):
                what = f"the accumulator {_name(value)}"
                raise touched_in_flight(self._role.leader, site_of(op), what, site_of(flight.op))

    def _missing_fence(self, op: mma.WgmmaOp, reason: str) -> RaceError:
        fix = "put mma.fence after the last ordinary use of its registers, and before the product"
        issuer = describe(self._role.leader, site_of(op))
        return RaceError(report(f"missing mma.fence: {reason}", f"MMA: {issuer}", fix=fix))
