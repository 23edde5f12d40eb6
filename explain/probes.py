"""What a rehearsal notes of each instruction that matters: its addresses' cost, its bytes, its barrier."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ..interpreter.checker import address_of
from ..interpreter.ptx.decoding import U16, U32, U64, Operands
from ..interpreter.ptx.state import LANE_NUMBERS, RANK_SHIFT, Lanes, WarpState
from ..interpreter.ptx.syntax import Address
from . import banks
from .instructions import ACCESSES, PAIRED, Kind, access_bytes, kind_of, product_work

Probe: TypeAlias = Callable[[WarpState, Lanes], Any]

MEASURED_VISITS = 8  # By each warp to each access. Its later visits are taken to be like those.
MATRIX_ROWS = 8
WARP_ROWS = 16  # A warp's share of a wgmma.
_SENT_BYTES = {Kind.SEND: 4, Kind.CLAIM: 16}  # What one lane's instruction brings to a barrier.


class Visit(NamedTuple):
    """One warp's access. Either cost is None if it does not touch that memory."""

    sectors: banks.Cost | None
    wavefronts: banks.Cost | None
    address: int
    """Of its first lane in global memory."""


class Box(NamedTuple):
    bytes: int
    address: int
    """Of the array."""
    barrier: int = 0
    copies: int = 1
    """How many blocks receive it, and so how many like it this block receives."""


class Signal(NamedTuple):
    barrier: int
    arrivals: int = 0
    bytes: int = 0
    ranks: frozenset[int] = frozenset()
    """The blocks that it goes to, if it names any."""


class AccessProbe:
    def __init__(self, operands: Operands) -> None:
        statement = operands.statement
        kind, opcode = kind_of(statement.opcode), statement.opcode
        places = [n for n, operand in enumerate(statement.operands) if isinstance(operand, Address)]
        self._global = operands.address(places[-1], U64) if kind is not Kind.SHARED else None
        self._shared = operands.address(places[0], U32) if kind is not Kind.GLOBAL else None
        matrices = re.search(r"matrix.*\.x(\d)", opcode)
        self._rows = MATRIX_ROWS * int(matrices[1]) if matrices else None
        self._width, self._may_pair = access_bytes(statement), opcode.startswith("ld.")
        self._by_warp: dict[WarpState, list[Visit]] = {}

    @property
    def visits(self) -> list[Visit]:
        return [visit for visits in self._by_warp.values() for visit in visits]

    def __call__(self, state: WarpState, lanes: Lanes) -> Visit:
        visits = self._by_warp.setdefault(state, [])
        if len(visits) < MEASURED_VISITS:
            numbers, sectors, wavefronts, first = LANE_NUMBERS[lanes].tolist()[: self._rows], None, None, 0
            if self._global:
                addresses = self._global(state, lanes).tolist()
                sectors, first = banks.sectors(dict(zip(numbers, addresses)), self._width), addresses[0]
            if self._shared:
                addresses = self._shared(state, lanes).tolist()
                wavefronts = banks.wavefronts(dict(zip(numbers, addresses)), self._width, self._may_pair)
            visits.append(Visit(sectors, wavefronts, first))
        return visits[-1]


class BoxProbe:
    def __init__(self, operands: Operands) -> None:
        is_load = kind_of(operands.statement.opcode) is Kind.BOX_LOAD
        self._map = operands.address(is_load, U64)
        self._barrier = _barrier(operands, 2) if is_load else None
        self._mask = _first(operands, 3, U16) if "multicast" in operands.statement.opcode else None
        self.box: Box | None = None

    def __call__(self, state: WarpState, lanes: Lanes) -> Box:
        places = self._map(state, lanes)
        tensor_map = state.arguments.tensor_maps[int(places[0])]
        self.box = Box(
            tensor_map.box_bytes * len(places),
            address_of(tensor_map.array),
            self._barrier(state, lanes) if self._barrier else 0,
            self._mask(state, lanes).bit_count() if self._mask else 1,
        )
        return self.box


class ProductProbe:
    """A tcgen05 product's shape is in a register, and a wgmma's in its opcode."""

    def __init__(self, operands: Operands) -> None:
        self._opcode = opcode = operands.statement.opcode
        columns = re.search(r"\.m64n(\d+)", opcode)
        self._descriptor = None if columns else _first(operands, 3, U32)
        self.work = product_work(opcode, WARP_ROWS, int(columns[1])) if columns else Counter[str]()

    def __call__(self, state: WarpState, lanes: Lanes) -> None:
        if self._descriptor and not self.work:
            bits = self._descriptor(state, lanes)
            self.work = product_work(self._opcode, (bits >> 24 & 31) * 16, (bits >> 17 & 63) * 8)


def _first(operands: Operands, position: int, dtype: Any) -> Callable[[WarpState, Lanes], int]:
    read = operands.reader(position, dtype)
    return lambda state, lanes: int(read(state)[lanes][0])


def _barrier(operands: Operands, position: int) -> Callable[[WarpState, Lanes], int]:
    """A barrier's place in its block. Peers mirror this block, so what it sends them, it also receives."""
    address = operands.address(position, U32)
    return lambda state, lanes: int(address(state, lanes)[0]) % (1 << RANK_SHIFT)


def _signal(operands: Operands, kind: Kind) -> Probe:
    opcode, words = operands.statement.opcode, operands.words
    position = max(n for n, word in enumerate(words) if isinstance(word, Address))
    barrier = _barrier(operands, position)
    remote = operands.address(position, U32) if kind is Kind.ARRIVE and "::cluster" in opcode else None
    has_amount = position + 1 < len(words) and kind is not Kind.ARRIVE_LATER
    amount = _first(operands, position + 1, U32) if has_amount else None
    mask = (
        _first(operands, position + 1, U16) if "multicast" in opcode and kind is Kind.ARRIVE_LATER else None
    )

    def signal(state: WarpState, lanes: Lanes) -> Signal:
        count, number = len(LANE_NUMBERS[lanes]), amount(state, lanes) if amount else 1
        if mask:  # Each block that it names does the same, but one speaks for a pair.
            number = mask(state, lanes).bit_count() // (2 if PAIRED in opcode else 1)
        if kind in _SENT_BYTES:
            return Signal(barrier(state, lanes), bytes=count * _SENT_BYTES[kind])
        ranks = frozenset((remote(state, lanes) >> RANK_SHIFT).tolist() if remote else ())
        if "expect_tx" in opcode:
            return Signal(barrier(state, lanes), count * (".arrive" in opcode), count * number, ranks)
        return Signal(barrier(state, lanes), count * number, ranks=ranks)

    return signal


def probe_for(operands: Operands) -> Probe | None:
    """Every register that the probe will read is noted in `operands.reads`."""
    kind, words = kind_of(operands.statement.opcode), operands.words
    if kind in ACCESSES:
        return AccessProbe(operands)
    if kind in (Kind.BOX_LOAD, Kind.BOX_STORE):
        return BoxProbe(operands)
    if kind is Kind.PRODUCT:
        return ProductProbe(operands)
    if kind in (Kind.ARRIVE, Kind.ARRIVE_LATER, *_SENT_BYTES):
        return _signal(operands, kind)
    if kind in (Kind.INIT, Kind.WAIT):  # The barrier, then its arrivals or the parity.
        barrier, number = _barrier(operands, len(words) - 2), _first(operands, len(words) - 1, U32)
        return lambda state, lanes: (barrier(state, lanes), number(state, lanes))
    if kind in (Kind.SYNC, Kind.DRAIN):  # The barrier's number and its threads; or the groups left pending.
        numbers = [_first(operands, position, U32) for position in range(len(words))]
        return lambda state, lanes: [number(state, lanes) for number in numbers]
    return None
