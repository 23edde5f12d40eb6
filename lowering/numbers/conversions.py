"""`tile.convert` and `tile.bitcast` of one element."""

import math

from ...hardware.dtypes import DType
from ..emitter import Emitter, Word
from .elements import (
    Element,
    Field,
    Rounded,
    Widened,
    as_f16,
    as_int,
    as_real,
    as_word,
    constant,
    is_narrow,
    kind_of,
    pack,
    unpack,
)
from .halves import bits_of, held_in
from .integers import S32, S64, Int, IntKind, narrowest
from .reals import Real, literal

_WHOLE_IN_F32 = 2**24  # f32 holds every integer up to this.


def convert(emit: Emitter, element: Element, source: DType, result: DType) -> Element:
    if source == result:
        return element
    if source.kind == "bool":
        one, zero = (constant(emit, value, result) for value in (1, 0))
        if isinstance(one, Int):
            return one.select(as_word(element), 0)
        return emit.select(as_word(element), as_word(one), as_word(zero), 64 if result.bytes == 8 else 32)
    if not source.is_float:
        integer = as_int(element)
        if result.is_float:
            rounds_twice = is_narrow(result) and max(-integer.least, integer.most) > _WHOLE_IN_F32
            return _to_float(_real_of(integer, 64 if result.bytes == 8 or rounds_twice else 32), result)
        if result.kind == "bool":
            return integer.compare("ne", 0)
        return held_in(
            integer.cast(kind_of(result)), bits_of(integer) if source.bytes == result.bytes else None
        )
    if isinstance(element, Field) and result.name == "f32":
        return Widened(element, source)
    if isinstance(element, Field) and source.bytes == 1 and result.name == "f16":
        return as_f16(emit, element, source)
    if isinstance(element, Widened) and element.dtype == result and result.bytes == 2:
        return element.field
    real = as_real(emit, element, source)
    if result.is_float:
        return _to_float(real, result)
    return real.test("neu", 0.0) if result.kind == "bool" else _truncate(real, kind_of(result))


def bitcast(emit: Emitter, element: Element, source: DType, result: DType) -> Element:
    if isinstance(element, Int) and not result.is_float:
        return held_in(element.cast(kind_of(result)), bits_of(element))
    if isinstance(element, Int) and (bits := bits_of(element)):
        return Field(bits.register(emit), bits.position)
    return unpack(emit, pack(emit, [element], source), 0, result)


def _real_of(integer: Int, bits: int) -> Real:
    if integer.constant is not None and abs(integer.constant) <= 2**53:  # Python's float holds it exactly.
        return Real(integer.emit, literal(integer.constant, bits), bits)
    holder = narrowest(integer.least, integer.most) or S64
    return Real(
        integer.emit, integer.emit(f"cvt.rn.f{bits}.{holder.suffix}", integer.word(holder.bits)), bits
    )


def _to_float(real: Real, dtype: DType) -> Element:
    if not is_narrow(dtype):
        return real.resized(8 * dtype.bytes).word
    if real.constant == 0:
        return real.resized(32).word
    return Rounded(real.word if real.bits == 32 else _round_to_odd(real))


def _round_to_odd(real: Real) -> Word:
    """Round an f64 to an f32 by round-to-odd, so that a second rounding gives the correctly rounded value."""
    emit = real.emit
    chopped = Real(emit, emit("cvt.rz.f32.f64", real.word), 32)
    return emit("or.b32", chopped.word, emit.select(chopped.resized(64).test("neu", real), 1, 0, 32))


def _truncate(real: Real, kind: IntKind) -> Int:
    emit, machine = real.emit, kind if kind.bits >= 32 else S32
    if (known := real.constant) is not None:
        return Int.of(emit, 0 if math.isnan(known) else int(min(max(known, kind.low), kind.high)), kind)
    result = Int.of(emit, emit(f"cvt.rzi.{machine.suffix}.f{real.bits}", real.word), machine)
    if 64 in (real.bits, machine.bits):  # The hardware turns NaN into 0 only from f32 to 32 bits.
        result = result.like(0).select(real.test("nan", real), result)
    return result.extreme("max", kind.low).extreme("min", kind.high)
