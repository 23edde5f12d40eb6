"""Probes record an instruction's cost, bytes or barrier during a sampled simulation."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ..interpreter.checker import address_of
from ..interpreter.ptx.decoding import U16, U32, U64, Operands
from ..interpreter.ptx.state import LANE_NUMBERS, RANK_SHIFT, Lanes, WarpState
from ..interpreter.ptx.syntax import AddressOperand
from . import banks
from .instructions import ACCESSES, PAIRED, InstructionKind, access_bytes, kind_of, mma_work

Probe: TypeAlias = Callable[[WarpState, Lanes], Any]

# How many times each warp measures each access. Later executions are assumed to cost the same.
MEASURED_VISITS = 8
MATRIX_ROWS = 8
WARP_ROWS = 16  # A warp's share of a wgmma.
# The bytes that one lane's instruction counts on a barrier.
_SENT_BYTES = {InstructionKind.SEND: 4, InstructionKind.TRY_CANCEL: 16}


class Visit(NamedTuple):
    """One warp's access. Either cost is None if it does not touch that memory."""

    sectors: banks.AccessCost | None
    wavefronts: banks.AccessCost | None
    address: int
    """The global address of its first lane."""


class BoxTransfer(NamedTuple):
    bytes: int
    address: int
    """The address of the array."""
    barrier: int = 0
    copies: int = 1
    """How many blocks receive the box. By symmetry, this block also receives that many boxes."""


class Signal(NamedTuple):
    barrier: int
    arrivals: int = 0
    bytes: int = 0
    ranks: frozenset[int] = frozenset()
    """The ranks of the target blocks, if the signal names any."""


class AccessProbe:
    def __init__(self, operands: Operands) -> None:
        statement = operands.statement
        kind, opcode = kind_of(statement.opcode), statement.opcode
        places = [n for n, operand in enumerate(statement.operands) if isinstance(operand, AddressOperand)]
        self._global = operands.address(places[-1], U64) if kind is not InstructionKind.SHARED else None
        self._shared = operands.address(places[0], U32) if kind is not InstructionKind.GLOBAL else None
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
        is_load = kind_of(operands.statement.opcode) is InstructionKind.BOX_LOAD
        self._map = operands.address(is_load, U64)
        self._barrier = _barrier(operands, 2) if is_load else None
        self._mask = _first(operands, 3, U16) if "multicast" in operands.statement.opcode else None
        self.box: BoxTransfer | None = None

    def __call__(self, state: WarpState, lanes: Lanes) -> BoxTransfer:
        places = self._map(state, lanes)
        tensor_map = state.arguments.tensor_maps[int(places[0])]
        self.box = BoxTransfer(
            tensor_map.box_bytes * len(places),
            address_of(tensor_map.array),
            self._barrier(state, lanes) if self._barrier else 0,
            self._mask(state, lanes).bit_count() if self._mask else 1,
        )
        return self.box


class MmaProbe:
    """Records an MMA's work.

    The shape of a tcgen05 MMA is in a register, and that of a wgmma in its opcode.
    """

    def __init__(self, operands: Operands) -> None:
        self._opcode = opcode = operands.statement.opcode
        columns = re.search(r"\.m64n(\d+)", opcode)
        self._descriptor = None if columns else _first(operands, 3, U32)
        self.work = mma_work(opcode, WARP_ROWS, int(columns[1])) if columns else Counter[str]()

    def __call__(self, state: WarpState, lanes: Lanes) -> None:
        if self._descriptor and not self.work:
            bits = self._descriptor(state, lanes)
            self.work = mma_work(self._opcode, (bits >> 24 & 31) * 16, (bits >> 17 & 63) * 8)


def _first(operands: Operands, position: int, dtype: Any) -> Callable[[WarpState, Lanes], int]:
    read = operands.reader(position, dtype)
    return lambda state, lanes: int(read(state)[lanes][0])


def _barrier(operands: Operands, position: int) -> Callable[[WarpState, Lanes], int]:
    """Read a barrier's offset in its block. Peers are assumed to send this block what it sends them."""
    address = operands.address(position, U32)
    return lambda state, lanes: int(address(state, lanes)[0]) % (1 << RANK_SHIFT)


def _signal(operands: Operands, kind: InstructionKind) -> Probe:
    opcode, words = operands.statement.opcode, operands.words
    position = max(n for n, word in enumerate(words) if isinstance(word, AddressOperand))
    barrier = _barrier(operands, position)
    remote = (
        operands.address(position, U32) if kind is InstructionKind.ARRIVE and "::cluster" in opcode else None
    )
    has_amount = position + 1 < len(words) and kind is not InstructionKind.ARRIVE_LATER
    amount = _first(operands, position + 1, U32) if has_amount else None
    mask = (
        _first(operands, position + 1, U16)
        if "multicast" in opcode and kind is InstructionKind.ARRIVE_LATER
        else None
    )

    def signal(state: WarpState, lanes: Lanes) -> Signal:
        count, number = len(LANE_NUMBERS[lanes]), amount(state, lanes) if amount else 1
        if mask:  # Each block in the mask does the same, but only one block of a pair does.
            number = mask(state, lanes).bit_count() // (2 if PAIRED in opcode else 1)
        if kind in _SENT_BYTES:
            return Signal(barrier(state, lanes), bytes=count * _SENT_BYTES[kind])
        ranks = frozenset((remote(state, lanes) >> RANK_SHIFT).tolist() if remote else ())
        if "expect_tx" in opcode:
            return Signal(barrier(state, lanes), count * (".arrive" in opcode), count * number, ranks)
        return Signal(barrier(state, lanes), count * number, ranks=ranks)

    return signal


def probe_for(operands: Operands) -> Probe | None:
    """Return a probe for an instruction, and record the registers that it reads in `operands.reads`."""
    kind, words = kind_of(operands.statement.opcode), operands.words
    if kind in ACCESSES:
        return AccessProbe(operands)
    if kind in (InstructionKind.BOX_LOAD, InstructionKind.BOX_STORE):
        return BoxProbe(operands)
    if kind is InstructionKind.MMA:
        return MmaProbe(operands)
    if kind in (InstructionKind.ARRIVE, InstructionKind.ARRIVE_LATER, *_SENT_BYTES):
        return _signal(operands, kind)
    if kind in (InstructionKind.INIT, InstructionKind.WAIT):  # The barrier, then its arrivals or the parity.
        barrier, number = _barrier(operands, len(words) - 2), _first(operands, len(words) - 1, U32)
        return lambda state, lanes: (barrier(state, lanes), number(state, lanes))
    # The barrier's number and its threads; or the groups left pending.
    if kind in (InstructionKind.SYNC, InstructionKind.DRAIN):
        numbers = [_first(operands, position, U32) for position in range(len(words))]
        return lambda state, lanes: [number(state, lanes) for number in numbers]
    return None
