"""Decodes each statement into a Python function once, so that running it involves no text.

Semantics are registered against patterns of whole opcodes. An opcode that matches none is refused, so an
unknown modifier can never be ignored. Every operand, literals included, becomes a *slot* in the warp's list
of values.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from ...errors import CompileError
from ...hardware.architectures import LANES
from .state import ALL, Action, Lanes, WarpState
from .syntax import AddressOperand, ParsedKernel, Statement

TYPES: dict[str, np.dtype] = {
    **{
        f"{kind}{8 * size}": np.dtype(f"{code}{size}")
        for kind, code in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    "b128": np.dtype("V16"),
    "pred": np.dtype(bool),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype(np.float32),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
U16, U32, U64, S32, F32, PRED = (TYPES[name] for name in ("u16", "u32", "u64", "s32", "f32", "pred"))

SPECIAL_REGISTERS = frozenset(
    [
        "%tid.x",
        "%ntid.x",
        "%laneid",
        "%ctaid.x",
        "%nctaid.x",
        "%clusterid.x",
        "%nclusterid.x",
        "%cluster_ctarank",
        "%cluster_nctarank",
    ]
)
SYMBOL_ALIGNMENT = 128  # This suffices for parameters, strings and local arrays.

Decoder: TypeAlias = Callable[..., Action]
_D = TypeVar("_D", bound=Decoder)
_SEMANTICS: list[tuple[re.Pattern[str], Decoder]] = []


def semantics(pattern: str) -> Callable[[_D], _D]:
    """Register a decoder. It is called with the `Operands`, then each group of the pattern ("" if absent)."""

    def register(decoder: _D) -> _D:
        _SEMANTICS.append((re.compile(pattern), decoder))
        return decoder

    return register


@cache
def _decoder_of(opcode: str) -> tuple[Decoder, tuple[str, ...]] | None:
    for pattern, decoder in _SEMANTICS:
        if found := pattern.fullmatch(opcode):
            return decoder, found.groups("")
    return None


def unsigned(dtype: np.dtype) -> np.dtype:
    return TYPES[f"u{8 * dtype.itemsize}"]


def bits_of(dtype: np.dtype) -> int:
    return 1 if dtype == PRED else 8 * dtype.itemsize


class Slots:
    """Numbers a kernel's registers, literals and symbols, and holds their initial values."""

    def __init__(self, source: ParsedKernel) -> None:
        self.source = source
        self.initial: list[np.ndarray] = []
        self.specials: dict[str, int] = {}  # Slots that differ from warp to warp.
        self.names: dict[int, str] = {}
        self.mma_registers: set[int] = set()
        self._slots: dict[tuple[str, int], int] = {}
        self._filled = cache(self._fill)
        # Each kind of symbol lies in a space of its own, so one count serves them all.
        sizes = (
            source.parameters
            | source.local_bytes
            | {name: len(text) for name, text in source.strings.items()}
        )
        self.symbols: dict[str, int] = {}
        self.symbol_bytes = 0
        for name, size in sizes.items():
            self.symbols[name] = self.symbol_bytes
            self.symbol_bytes += size + -size % SYMBOL_ALIGNMENT

    def find(self, word: str, bits: int) -> int | None:
        """The slot of `word` as an operand of `bits` bits, or None if it cannot be one."""
        if (slot := self._slots.get((word, bits))) is not None:
            return slot
        if word in self.source.register_bits or word == "_":
            # A register starts as all ones, a NaN in every float dtype, so that an uninitialised use shows.
            value = -1 if self.source.register_bits.get(word, bits) == bits else None
        elif word in SPECIAL_REGISTERS or word == self.source.shared_symbol:
            value = 0 if bits == 32 else None
            self.specials[word] = len(self.initial)
        else:
            value = self.symbols.get(word, literal(word))
        if value is None:
            return None
        slot = self._slots[word, bits] = len(self.initial)
        self.names[slot] = word
        self.initial.append(self._filled(value, bits))
        return slot

    @staticmethod
    def _fill(value: int, bits: int) -> np.ndarray:
        if bits == 128:
            return np.frombuffer((value % 2**bits).to_bytes(16, "little") * LANES, TYPES["b128"])
        return np.full(
            LANES, value != 0 if bits == 1 else value % 2**bits, PRED if bits == 1 else TYPES[f"u{bits}"]
        )


def literal(word: str) -> int | None:
    """The bits of an integer, or of a float written as `0f3F800000` or `0d3FF0000000000000`."""
    try:
        return int(word[2:], 16) if word[:2] in ("0f", "0d") else int(word, 0)
    except ValueError:
        return None


class Operands:
    """One statement's operands, by position. Notes what the statement uses, for `batching`."""

    def __init__(self, statement: Statement, slots: Slots) -> None:
        self.statement = statement
        self.site = statement.site
        self.slots = slots
        self.words = statement.operands
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.literals: list[int] = []
        self.lanewise = False  # Whether its action works on any number of lanes, and never blocks.
        self.space = ""  # The state space that it loads from or stores to.
        self.stores = False
        self._taken: set[int] = set()
        self.guard = None if statement.guard is None else self._find(statement.guard, PRED, write=False)

    def decode(self) -> Action:
        if not (found := _decoder_of(self.site.what)):
            raise self.refuse("the simulator has no semantics for this instruction")
        action = found[0](self, *found[1])
        if len(self._taken) != len(self.words):
            raise self.refuse(f"takes {len(self._taken)} operands, not {len(self.words)}")
        return action

    def refuse(self, problem: str) -> CompileError:
        return CompileError(f"{self.site.where}: {self.site.what}: {problem}")

    def names(self, position: int) -> tuple[str, ...]:
        """The words of a vector, or the one word of a scalar."""
        word = self._take(position)
        if isinstance(word, AddressOperand):
            raise self.refuse(f"operand {position + 1} must not be an address")
        return (word,) if isinstance(word, str) else word

    def width(self, position: int, default: np.dtype) -> np.dtype:
        """The type of the register there, which may be wider than `default` but has its sign."""
        bits = max(self.slots.source.register_bits.get(self.names(position)[0], 0), bits_of(default))
        return default if bits == bits_of(default) else TYPES[f"{'s' if default.kind == 'i' else 'u'}{bits}"]

    def slot(self, word: str, dtype: np.dtype, write: bool = False) -> int:
        slot = self._number(self._find(word, dtype, write))
        (self.writes if write else self.reads).append(slot)
        return slot

    def _number(self, slot: int) -> int:
        return slot

    def _find(self, word: str, dtype: np.dtype, write: bool) -> int:
        slot = self.slots.find(word, bits_of(dtype))
        if slot is None or (write and word != "_" and word not in self.slots.source.register_bits):
            raise self.refuse(f"{word} is not a {'register' if write else 'value'} of {bits_of(dtype)} bits")
        return slot

    def vector(self, position: int, dtype: np.dtype, count: int, write: bool = False) -> list[int]:
        if len(names := self.names(position)) != count:
            raise self.refuse(f"operand {position + 1} must have {count} elements, not {len(names)}")
        return [self.slot(name, dtype, write) for name in names]

    def source(self, position: int, dtype: np.dtype) -> int:
        return self.vector(position, dtype, 1)[0]

    def target(self, position: int, dtype: np.dtype) -> int:
        return self.vector(position, dtype, 1, write=True)[0]

    def reader(self, position: int, dtype: np.dtype) -> Callable[[WarpState], np.ndarray]:
        slot = self.source(position, dtype)
        return lambda state: state.registers[slot].view(dtype)

    def integer(self, position: int) -> int:
        if (value := literal(self.names(position)[0])) is None:
            raise self.refuse(f"operand {position + 1} must be a literal")
        self.literals.append(value)
        return value

    def bracket(self, position: int) -> AddressOperand:
        if not isinstance(word := self._take(position), AddressOperand):
            raise self.refuse(f"operand {position + 1} must be an address")
        return word

    def address(self, position: int, dtype: np.dtype) -> Callable[[WarpState, Lanes], np.ndarray]:
        """A function that gives the active lanes' addresses. The sum wraps at the width of `dtype`."""
        base, offset, _ = self.bracket(position)
        slots = self.slot(base, dtype), self.slot(str(offset), dtype)

        def addresses(state: WarpState, lanes: Lanes) -> np.ndarray:
            start, step = state.registers[slots[0]], state.registers[slots[1]]
            return (start.view(dtype) + step)[lanes].astype(np.int64)

        return addresses

    def _take(self, position: int) -> str | tuple[str, ...] | AddressOperand:
        if position >= len(self.words):
            raise self.refuse(f"needs more than {len(self.words)} operands")
        self._taken.add(position)
        return self.words[position]


def compute(
    operands: Operands, function: Callable[..., np.ndarray], result: np.dtype, sources: Sequence[np.dtype]
) -> Action:
    """An instruction whose first operand is a pure function of the rest."""
    operands.lanewise = True
    target = operands.target(0, result)
    inputs = [(operands.source(position, dtype), dtype) for position, dtype in enumerate(sources, 1)]

    def general(state: WarpState, lanes: Lanes) -> None:
        state.set(target, function(*[state.registers[slot].view(dtype) for slot, dtype in inputs]), lanes)

    if len(inputs) != 2:
        return general
    (left, left_type), (right, right_type) = inputs

    def binary(state: WarpState, lanes: Lanes) -> None:  # The most common case, so it has a fast path.
        registers = state.registers
        value = function(registers[left].view(left_type), registers[right].view(right_type))
        if lanes is ALL:
            registers[target] = value
        else:
            state.set(target, value, lanes)

    return binary
