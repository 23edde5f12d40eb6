"""Integer, bit and predicate instructions, and moves. Arithmetic wraps, as NumPy's does."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...hardware.architectures import LANES
from .decoding import PRED, TYPES, U32, Operands, bits_of, compute, semantics, unsigned
from .state import Action, Lanes, WarpState

_INTEGER = r"([su](?:16|32|64))"
_BITS = r"(b16|b32|b64)"
_ANY = r"([bsu](?:16|32|64)|f32|f64)"

COMPARISONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Towards zero. PTX leaves division by zero to the machine, which gives all ones."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b))


def _doubled(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide = object if a.itemsize == 8 else _doubled(a.dtype)
    return (a.astype(wide) * b.astype(wide) >> bits_of(a.dtype)).astype(a.dtype)


BINARY: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": _high_product,
    "div": _divide,
    "rem": _remainder,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_UNARY = {"neg": np.negative, "abs": np.abs, "not": np.invert}


@semantics(rf"(add|sub|mul\.lo|mul\.hi|div|rem|min|max)\.{_INTEGER}")
@semantics(r"(and|or|xor)\.(b16|b32|b64|pred)")
def _binary(operands: Operands, name: str, kind: str) -> Action:
    return compute(operands, BINARY[name], TYPES[kind], [TYPES[kind]] * 2)


@semantics(r"(neg|abs)\.(s16|s32|s64)")
@semantics(r"(not)\.(b16|b32|b64|pred)")
def _unary(operands: Operands, name: str, kind: str) -> Action:
    return compute(operands, _UNARY[name], TYPES[kind], [TYPES[kind]])


@semantics(rf"mad\.(lo|hi)\.{_INTEGER}")
def _multiply_add(operands: Operands, half: str, kind: str) -> Action:
    multiply = BINARY[f"mul.{half}"]
    return compute(operands, lambda a, b, c: multiply(a, b) + c, TYPES[kind], [TYPES[kind]] * 3)


@semantics(r"(mul|mad)\.wide\.([su](?:16|32))")
def _multiply_wide(operands: Operands, name: str, kind: str) -> Action:
    narrow = TYPES[kind]
    wide = _doubled(narrow)
    if name == "mul":
        return compute(operands, lambda a, b: a.astype(wide) * b, wide, [narrow, narrow])
    return compute(operands, lambda a, b, c: a.astype(wide) * b + c, wide, [narrow, narrow, wide])


@semantics(rf"(shl)\.{_BITS}")
@semantics(r"(shr)\.([bsu](?:16|32|64))")
def _shift(operands: Operands, name: str, kind: str) -> Action:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    dtype, shift = TYPES[kind], np.left_shift if name == "shl" else np.right_shift
    if dtype == U32:
        return compute(operands, shift, dtype, [dtype, U32])
    limit = np.array(bits_of(dtype), U32)
    return compute(operands, lambda a, n: shift(a, np.minimum(n, limit).astype(dtype)), dtype, [dtype, U32])


@semantics(r"(clz|popc)\.(b32|b64)")
def _count_bits(operands: Operands, name: str, kind: str) -> Action:
    bits = bits_of(TYPES[kind])
    count = int.bit_count if name == "popc" else lambda value: bits - value.bit_length()
    return compute(operands, lambda a: np.array([count(x) for x in a.tolist()], U32), U32, [TYPES[kind]])


@semantics(r"bfe\.([su]32)")
def _extract_bits(operands: Operands, kind: str) -> Action:
    """Shifts the field to the top and back down, which extends its sign if the type has one."""
    dtype, start, length = TYPES[kind], operands.integer(2) & 0xFF, operands.integer(3) & 0xFF
    if start >= 32:  # PTX defines this, but the hardware gives something else.
        raise operands.refuse(f"cannot extract from bit {start}")
    if not length:
        return compute(operands, np.zeros_like, dtype, [dtype])
    above = max(0, 32 - start - length)
    up, down = np.array(above, dtype), np.array(above + start, dtype)
    return compute(operands, lambda a: a << up >> down, dtype, [dtype])


@semantics(r"lop3\.b32")
def _look_up_bits(operands: Operands) -> Action:
    """Each bit of the result is the table's bit whose number the three sources' bits spell."""
    rows = [row for row in range(8) if operands.integer(4) >> row & 1]

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in rows:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return compute(operands, look_up, U32, [U32] * 3)


@semantics(r"prmt\.b32")
def _permute_bytes(operands: Operands) -> Action:
    """Each nibble of the selector picks one of eight bytes; with its top bit set, only that byte's sign."""
    nibbles = operands.integer(3) >> np.arange(0, 16, 4)
    picks, shifts = nibbles & 7, np.where(nibbles & 8, 7, 0).astype(np.int8)

    def permute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        both = np.concatenate((a[:, None], b[:, None]), axis=1).view(np.int8)
        return (both.take(picks, axis=1) >> shifts).view(U32).ravel()

    return compute(operands, permute, U32, [U32] * 2)


@semantics(r"setp\.(eq|ne|lt|le|gt|ge)\.([bsu](?:16|32|64))")
def _compare(operands: Operands, name: str, kind: str) -> Action:
    return compute(operands, COMPARISONS[name], PRED, [TYPES[kind]] * 2)


@semantics(rf"selp\.{_ANY}")
def _select(operands: Operands, kind: str) -> Action:
    dtype = unsigned(TYPES[kind])
    return compute(operands, lambda a, b, chosen: np.where(chosen, a, b), dtype, [dtype, dtype, PRED])


@semantics(r"mov\.([bsu](?:16|32|64)|f32|f64|pred)")
@semantics(r"cvta(?:\.to)?\.(?:global|param|local)\.(u64)")
def _move(operands: Operands, kind: str) -> Action:
    """Each state space has its own addresses here, so converting one to a generic address changes nothing."""
    dtype = TYPES[kind]
    if operands.names(1)[0] in ("%clock", "%clock64", "%globaltimer"):
        return _read_clock(operands.target(0, dtype), dtype)
    if (parts := len(operands.names(1))) > 1:
        return _pack(operands, dtype, parts)
    if (parts := len(operands.names(0))) > 1:
        return _unpack(operands, dtype, parts)
    return compute(operands, lambda value: value, dtype, [dtype])


def _read_clock(target: int, dtype: np.dtype) -> Action:
    """Time is not modelled: a clock only counts how often it is read."""

    def run(state: WarpState, lanes: Lanes) -> None:
        state.cycles += 1
        state.set(target, np.full(LANES, state.cycles, dtype), lanes)

    return run


def _pack(operands: Operands, dtype: np.dtype, parts: int) -> Action:
    part, operands.lanewise = TYPES[f"u{bits_of(dtype) // parts}"], True
    target, sources = operands.target(0, dtype), operands.vector(1, part, parts)

    def run(state: WarpState, lanes: Lanes) -> None:
        packed = np.empty(len(state.registers[sources[0]]) * parts, part)
        for index, source in enumerate(sources):
            packed[index::parts] = state.registers[source].view(part)
        state.set(target, packed.view(dtype), lanes)

    return run


def _unpack(operands: Operands, dtype: np.dtype, parts: int) -> Action:
    part, operands.lanewise = TYPES[f"u{bits_of(dtype) // parts}"], True
    targets, source = operands.vector(0, part, parts, write=True), operands.source(1, dtype)

    def run(state: WarpState, lanes: Lanes) -> None:
        packed = state.registers[source].view(part)
        for index, target in enumerate(targets):
            state.set(target, packed[index::parts].copy(), lanes)

    return run
