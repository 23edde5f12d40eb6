"""Bit operations on 16-bit integers, done on both halves of a register at once.

An integer that was loaded as half of a register remembers that register. Any chain of masks and shifts by
constants keeps it in the form `(word & keep) ^ flip`, which is one instruction for both halves. The ordinary
`Int` is emitted too, and dead-code removal drops whichever form is unused.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..emitter import Emitter
from ..statements import Register
from .integers import Int, IntKind

BITS = 16
ALL = 2**BITS - 1
_IN_BOTH = 1 + 2**BITS  # Multiplying by this repeats a constant in each half.
_AND_XOR = 0xF0 & 0xCC ^ 0xAA  # The truth table that `lop3` takes for (a & b) ^ c.


class Bits(NamedTuple):
    """Half number `position` of `word`, masked by `keep` and then flipped by `flip`."""

    word: Register
    position: int
    keep: int = ALL
    flip: int = 0

    def register(self, emit: Emitter) -> Register:
        if (self.keep, self.flip) == (ALL, 0):
            return self.word
        return emit("lop3.b32", self.word, self.keep * _IN_BOTH, self.flip * _IN_BOTH, _AND_XOR)


@dataclass(slots=True, eq=False)
class _Half(Int):
    bits: Bits | None = None


def bits_of(value: Int) -> Bits | None:
    return value.bits if isinstance(value, _Half) else None


def held_in(value: Int, bits: Bits | None) -> Int:
    """The same number, with a record of the packed bits that equal it, or with none."""
    parts = value.emit, value.register, value.offset, value.low, value.high, value.multiple
    return Int(*parts) if bits is None else _Half(*parts, bits)


def bits_after(name: str, a: Int, b: Int, kind: IntKind) -> Bits | None:
    """The result of a function as `Bits`, or None if it does not have that form."""
    if name in ("and", "or", "xor") and a.constant is not None:
        a, b = b, a
    if (bits := bits_of(a)) is None or b.constant is None:
        return None
    (word, position, keep, flip), other = bits, b.constant & ALL
    match name:
        case "and":
            return Bits(word, position, keep & other, flip & other)
        case "or":
            return Bits(word, position, keep & ~other, flip | other)
        case "xor":
            return Bits(word, position, keep, flip ^ other)
        case "shl" | "shr" if other == 0:
            return bits
        case "shl" if other < BITS:
            return Bits(a.emit("shl.b32", word, other), position, keep << other & ALL, flip << other & ALL)
        case "shr" if other < BITS and not kind.signed:
            return Bits(a.emit("shr.u32", word, other), position, keep >> other, flip >> other)
    return None
