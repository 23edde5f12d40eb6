"""How an element of each dtype is represented, in a register and in memory.

| Dtype | Element |
| --- | --- |
| integers | an `Int` |
| bool | a predicate |
| f32, f64 | a register or literal of its bits; or a narrow float that is still to be `Widened` |
| f16, bf16, fp8 | the f32 that equals it; or a `Field`, a `Rounded` or a `Pairable` |

Narrow floats are kept in a deferred form until it is known how they will be used. This pays when two
neighbours are packed into one register: a loaded pair passes through untouched, one `cvt` rounds two results,
and 16-bit arithmetic works on both halves at once.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ...dialects.ptx.instruction_op import bits_float
from ...hardware.dtypes import DTYPES, DType
from ..emitter import Emitter, Word
from ..statements import Register
from .halves import Bits, held_in
from .integers import Int, IntKind
from .reals import Real, literal

PAIR_TYPES = {"f16": "f16x2", "bf16": "bf16x2", "f8E4M3FN": "e4m3x2", "f8E5M2": "e5m2x2"}
"""PTX's name for a packed pair of each narrow dtype."""

# `prmt` selectors: each hexadecimal digit picks a byte of the result from the eight of its two sources.
_JOIN_BYTES, _JOIN_HALVES = 0x0040, 0x5410
_WIDEN_HALF = 0x1044, 0x3244


class Field(NamedTuple):
    """The bits of element number `position` of a packed register."""

    word: Word
    position: int


class Rounded(NamedTuple):
    """An f32 that is still to be rounded."""

    value: Word


class Pairable(NamedTuple):
    """The result of an instruction that also exists for two 16-bit floats in one register."""

    opcode: str
    operands: Sequence["Element"]
    size: int
    """How many deferred instructions this one's expression tree has, including itself."""


class Widened(NamedTuple):
    """The f32 that equals a field. Until it is used, it takes no register of its own."""

    field: Field
    dtype: DType


Element: TypeAlias = Int | Word | Field | Rounded | Pairable | Widened


def is_narrow(dtype: DType) -> bool:
    return dtype.name in PAIR_TYPES


_KINDS = {name: IntKind(8 * dtype.bytes, dtype.kind == "signed") for name, dtype in DTYPES.items()}


def kind_of(dtype: DType) -> IntKind:
    return _KINDS[dtype.name]


def as_int(element: Element) -> Int:
    assert isinstance(element, Int)
    return element


def as_word(element: Element) -> Word:
    assert not isinstance(element, (Int, tuple))
    return element


def constant(emit: Emitter, value: float, dtype: DType) -> Element:
    """A constant, which the dtype must be able to represent."""
    if dtype.is_float:
        return literal(value, 64 if dtype.bytes == 8 else 32)
    return int(value != 0) if dtype.kind == "bool" else Int.of(emit, int(value), kind_of(dtype))


def as_f16(emit: Emitter, field: Field, dtype: DType) -> Field:
    """The f16 that equals an 8-bit float. One instruction converts it and its neighbour."""
    pair = emit.many("mov.b32", 2, field.word)[field.position // 2]
    return Field(emit(f"cvt.rn.f16x2.{PAIR_TYPES[dtype.name]}", pair), field.position % 2)


def as_real(emit: Emitter, element: Element, dtype: DType) -> Real:
    """The value of a float: an f64 as it is, and anything else as an f32."""
    return Real(emit, real_word(emit, element, dtype), 64 if dtype.bytes == 8 else 32)


def real_word(emit: Emitter, element: Element, dtype: DType) -> Word:
    """The register or the literal of `as_real`."""
    if not isinstance(element, tuple):
        return element  # pyright: ignore[reportReturnType]
    if isinstance(element, Widened):
        element, dtype = element
    if isinstance(element, Pairable):
        result = emit(f"{element.opcode}.f32", *[real_word(emit, x, dtype) for x in element.operands])
        return real_word(emit, Rounded(result), dtype) if element.opcode.endswith(".rn") else result
    if isinstance(element, Rounded):
        if dtype.name == "bf16":  # A bf16 in a register's high half is the equal f32.
            return emit("cvt.rn.bf16x2.f32", element.value, 0)
        element = Field(_pack_floats(emit, [element], dtype), 0)
    word, position = element
    if dtype.name != "bf16":
        word = as_f16(emit, element, dtype).word if dtype.bytes == 1 else word
        return emit("cvt.f32.f16", emit.many("mov.b32", 2, word)[position % 2])
    if emit.widens_with_prmt:
        return emit("prmt.b32", word, 0, _WIDEN_HALF[position])
    return emit("and.b32", word, 0xFFFF0000) if position else emit("shl.b32", word, 16)


def word_of(emit: Emitter, element: Element, dtype: DType, bits: int) -> Word:
    """The register of an element that is not packed with others."""
    if isinstance(element, Int):
        return element.word(bits)
    return real_word(emit, element, dtype) if dtype.is_float else as_word(element)


def _literal_bits(word: int, dtype: DType) -> int:
    """Encode an f32 literal that a narrow dtype holds exactly, by truncating its f32 or f16 encoding."""
    value = bits_float(word, "f")
    if math.isnan(value) or (math.isinf(value) and dtype.name == "f8E4M3FN"):
        return (1 << 8 * dtype.bytes - 1) - 1
    if dtype.name == "bf16":
        return word >> 16
    if dtype.name == "f8E4M3FN":  # Its exponent has one bit less than f16's, and a bias lower by 8.
        (half,) = struct.unpack("<H", struct.pack("<e", value * 2.0**-8))
        return half >> 8 & 0x80 | half >> 7 & 0x7F
    (half,) = struct.unpack("<H", struct.pack("<e", value))
    return half >> 8 * (2 - dtype.bytes)


def _pack_floats(emit: Emitter, elements: Sequence[Element], dtype: DType) -> Word:
    """Pack narrow floats into one register. If they do not fill it, its upper bits are undefined."""
    first, last, size = elements[0], elements[-1], dtype.bytes
    if isinstance(first, int) and all(isinstance(x, int) for x in elements):
        return sum(_literal_bits(x, dtype) << 8 * size * i for i, x in enumerate(elements))  # pyright: ignore
    if fields := [x for x in elements if isinstance(x, Field)]:
        if len(fields) == len(elements) and len({x.word for x in fields}) <= 2:
            return _pick_fields(emit, fields, size)
        if size == 1:  # Going through f32 would saturate an infinity.
            return _join(emit, [_pack_floats(emit, [x], dtype) for x in elements], size)
    if isinstance(first, Pairable) and isinstance(last, Pairable) and first.opcode == last.opcode:
        sides = (_pack_floats(emit, side, dtype) for side in zip(first.operands, last.operands))
        return emit(f"{first.opcode}.{PAIR_TYPES[dtype.name]}", *sides)
    values = [x.value if isinstance(x, Rounded) else real_word(emit, x, dtype) for x in elements]
    values += [0] * (len(values) % 2)
    opcode = f"cvt.rn{'.satfinite' if size == 1 else ''}.{PAIR_TYPES[dtype.name]}.f32"
    pairs = [emit(opcode, high, low) for low, high in zip(values[::2], values[1::2])]
    return pairs[0] if size == 2 else emit("mov.b32", pairs[0], pairs[-1])


def _pick_fields(emit: Emitter, fields: Sequence[Field], size: int) -> Word:
    """Gather fields of at most two registers into one."""
    if fields == [(fields[0].word, position) for position in range(len(fields))]:
        return fields[0].word
    words = list(dict.fromkeys(field.word for field in fields))
    picks = [
        4 * words.index(word) + size * position + byte for word, position in fields for byte in range(size)
    ]
    return emit("prmt.b32", words[0], words[-1], sum(pick << 4 * i for i, pick in enumerate(picks)))


def _join(emit: Emitter, words: Sequence[Word], size: int) -> Word:
    """One register from the low `size` bytes of several."""
    if len(words) == 1:
        return words[0]
    if all(isinstance(word, int) for word in words):
        return sum(word % 256**size << 8 * size * i for i, word in enumerate(words))  # pyright: ignore
    selector = _JOIN_BYTES if size == 1 else _JOIN_HALVES
    pairs = [words[i : i + 2] for i in range(0, len(words), 2)]
    return _join(emit, [emit("prmt.b32", x[0], x[-1], selector) for x in pairs], 2)


def pack(emit: Emitter, elements: Sequence[Element], dtype: DType) -> list[Word]:
    """The 32-bit words that hold these elements in memory. Bits past the last element are undefined."""
    if dtype.bytes == 8:
        longs = [word_of(emit, x, dtype, 64) for x in elements]
        halves = (
            (x % 2**32, x % 2**64 >> 32) if isinstance(x, int) else emit.many("mov.b64", 2, x) for x in longs
        )
        return [half for pair in halves for half in pair]
    count = 4 // dtype.bytes
    groups = [elements[i : i + count] for i in range(0, len(elements), count)]
    if is_narrow(dtype):
        return [_pack_floats(emit, group, dtype) for group in groups]

    def low_bits(x: Element) -> Word:
        if dtype.kind == "bool":
            return emit.select(as_word(x), 1, 0, 32)
        return word_of(emit, x, dtype, 32)

    return [_join(emit, [low_bits(x) for x in group], dtype.bytes) for group in groups]


def unpack(emit: Emitter, words: Sequence[Word], index: int, dtype: DType) -> Element:
    """Element number `index` of the words that `pack` gives."""
    if dtype.bytes == 8:
        word = emit("mov.b64", *words[2 * index : 2 * index + 2])
        return word if dtype.is_float else Int.of(emit, word, kind_of(dtype))
    place, position = divmod(index, 4 // dtype.bytes)
    word = words[place]
    if dtype.is_float:
        return word if dtype.bytes == 4 else Field(word, position)
    kind = kind_of(dtype)
    if dtype.kind == "bool":
        return emit("setp.ne.s32", emit("and.b32", word, 0xFF << 8 * position), 0)
    half = Bits(word, position) if dtype.bytes == 2 and not isinstance(word, int) else None
    if dtype.bytes < 4:
        word = emit(f"bfe.{kind.suffix}", word, kind.bits * position, kind.bits)
    return held_in(Int.of(emit, word, kind), half)


def to_registers(emit: Emitter, elements: Sequence[Element], dtype: DType) -> list[Register]:
    """The registers in which control flow carries these elements: one each, but narrow floats are packed."""
    if is_narrow(dtype):
        return [emit.register(word, 32) for word in pack(emit, elements, dtype)]
    bits = 1 if dtype.kind == "bool" else max(32, 8 * dtype.bytes)
    return [emit.register(word_of(emit, x, dtype, bits), bits) for x in elements]


def from_registers(emit: Emitter, registers: Sequence[Register], count: int, dtype: DType) -> list[Element]:
    if is_narrow(dtype):
        return [unpack(emit, registers, index, dtype) for index in range(count)]
    if dtype.kind in ("signed", "unsigned"):
        return [Int.of(emit, register, kind_of(dtype)) for register in registers]
    return list(registers)
