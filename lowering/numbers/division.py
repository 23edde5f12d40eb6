"""Integer division. ptxas expands `div` in full even for a constant divisor, so those are handled here."""

from .integers import INDEX, S64, U32, U64, Int, IntKind, narrowest


def divide(a: Int, b: Int | int, kind: IntKind = INDEX, *, floor: bool = True) -> tuple[Int, Int]:
    """The quotient, rounded down or else towards zero, and the remainder."""
    b = a.like(b)
    if a.least >= 0 and b.least >= 0:
        return _divide_natural(a, b)
    if floor and b.constant is not None and b.constant > 0:
        return _floor_by_constant(a, b.constant, kind)
    return _divide_signed(a, b, kind, floor)


def _divide_natural(a: Int, b: Int) -> tuple[Int, Int]:
    if b.least == 0:  # Division by zero gives 0, with a remainder of 0.
        quotient, remainder = _divide_natural(a, b.extreme("max", 1))
        return quotient.select(b.compare("ne", 0), 0), remainder
    if a.most < b.least:
        return a.like(0), a
    common = min(a.multiple, b.alignment)
    if within := a.offset % common:  # The elements of a vector share a quotient, and stay neighbours.
        quotient, remainder = _divide_natural(a.shifted(-within), b)
        return quotient, remainder.shifted(within)
    kind = U32 if U32.holds(0, max(a.most, b.most)) else U64
    if b.constant is None:
        word = a.emit(f"div.{kind.suffix}", a.word(kind.bits), b.word(kind.bits))
        quotient = Int.within(a.emit, word, 0, a.most // b.least)
    elif b.constant.bit_count() == 1:
        return a.shift_right(b.constant.bit_length() - 1, kind), a.bitwise("and", b.constant - 1, kind)
    else:
        quotient = _multiply_by_reciprocal(a, b.constant, kind).knowing(0, a.most // b.constant)
    remainder = a.add(quotient.multiply(b, kind), kind, sign=-1)
    return quotient, remainder.knowing(0, min(a.most, b.most - 1), common)


def _multiply_by_reciprocal(a: Int, divisor: int, kind: IntKind) -> Int:
    """Granlund and Montgomery's division. It is exact while the reciprocal's error times `a` is under 1."""
    if a.constant is not None:
        return a.like(a.constant // divisor)
    length = divisor.bit_length()
    for shift in range(length):
        scale = 1 << kind.bits + shift
        reciprocal = -(-scale // divisor)
        if (reciprocal * divisor - scale) * a.most < scale:
            return a.multiply_high(a.like(reciprocal), kind).shift_right(shift, kind)
    # The reciprocal needs one bit more than a register has: add that bit's share separately.
    reciprocal = -(-(1 << kind.bits + length) // divisor) - (1 << kind.bits)
    high = a.multiply_high(a.like(reciprocal), kind)
    return a.add(high, kind, sign=-1).shift_right(1, kind).add(high, kind).shift_right(length - 1, kind)


def _floor_by_constant(a: Int, divisor: int, kind: IntKind) -> tuple[Int, Int]:
    if divisor.bit_count() == 1:
        return a.shift_right(divisor.bit_length() - 1, kind), a.bitwise("and", divisor - 1, kind)
    # For a negative a, ~a is non-negative and a // d == ~(~a // d).
    kind = narrowest(min(a.least, -divisor), max(a.most, divisor)) or S64
    sign = a.shift_right(kind.bits - 1, kind)
    natural = a.bitwise("xor", sign, kind).knowing(0, max(a.most, ~a.least))
    quotient = _divide_natural(natural, a.like(divisor))[0].bitwise("xor", sign, kind)
    remainder = a.add(quotient.multiply(divisor, kind), kind, sign=-1)
    return quotient.knowing(a.least // divisor, a.most // divisor), remainder.knowing(0, divisor - 1)


def magnitude(a: Int) -> Int:
    """The exact absolute value. For the most negative number, it needs an unsigned register.

    ptxas 13.0 assumes that the result of `abs` is positive even after it is negated, and folds comparisons of
    it wrongly. It introduces such negations itself, in adds and multiplies, so `abs` is never emitted.
    """
    if a.least >= 0 or a.constant is not None:
        return a if a.least >= 0 else a.like(-a.offset)
    emit, bits = a.emit, (narrowest(a.least, a.most) or S64).bits
    sign = emit(f"shr.s{bits}", a.word(bits), bits - 1)
    size = emit(f"sub.s{bits}", emit(f"xor.b{bits}", a.word(bits), sign), sign)
    return Int.within(emit, size, max(0, -a.most), max(a.most, -a.least))


def _divide_signed(a: Int, b: Int, kind: IntKind, floor: bool) -> tuple[Int, Int]:
    emit, zero = a.emit, a.like(0)
    quotient, remainder = (x.cast(kind) for x in _divide_natural(magnitude(a), magnitude(b)))
    a_negative, b_negative = a.compare("lt", 0), b.compare("lt", 0)
    opposite = emit.select(a_negative, emit.negate(b_negative), b_negative, 1)
    quotient = zero.add(quotient, kind, sign=-1).select(opposite, quotient)
    remainder = zero.add(remainder, kind, sign=-1).select(a_negative, remainder)
    if not floor:
        return quotient, remainder
    overshot = emit.both(opposite, remainder.compare("ne", 0))
    return quotient.add(-1, kind).select(overshot, quotient), remainder.add(b, kind).select(
        overshot, remainder
    )
