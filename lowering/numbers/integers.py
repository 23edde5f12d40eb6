"""Integers with known ranges, so that arithmetic is simplified as it is emitted.

An `Int` is the exact number `register + offset`, with bounds on the register and a power of two that
divides it. That is enough to

- keep a 64-bit `index` in a 32-bit register, and divide it in 32 bits, whenever it is known to fit;
- add constants for free: the 128 column numbers that a thread holds are one register and 128 offsets,
  which end up as the immediates of addresses and comparisons;
- decide comparisons, which drops the masks of accesses that cannot cross an edge.

Each operation takes the `IntKind` of its result. If the exact result may leave that kind's range, the
machine instruction is used and wraps. The Python operators work on `INDEX`.
"""

import operator
from dataclasses import dataclass

from ..emitter import Emitter, Word
from ..statements import Register


@dataclass(unsafe_hash=True)
class IntKind:
    """An integer type. Those of 8 and 16 bits are held in 32-bit registers, extended."""

    bits: int
    signed: bool

    def __post_init__(self) -> None:
        self.low = -(1 << self.bits - 1) if self.signed else 0
        self.high = self.low + (1 << self.bits) - 1
        self.width = max(self.bits, 32)
        self.suffix = f"{'s' if self.signed else 'u'}{self.width}"

    def wrap(self, value: int) -> int:
        return (value - self.low) % (1 << self.bits) + self.low

    def holds(self, low: int, high: int) -> bool:
        return self.low <= low and high <= self.high


S32, U32, S64, U64 = IntKind(32, True), IntKind(32, False), IntKind(64, True), IntKind(64, False)
INDEX = S64

_ANY_POWER = 1 << 64  # The power of two that is taken to divide zero.
_CLAMP = 1 << 30  # Clamping a value to this does not change its comparison with a smaller constant.
_FEW = 3  # This many comparisons of two registers cost less than clamping their difference.
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def narrowest(low: int, high: int) -> IntKind | None:
    """The cheapest register that holds a range."""
    if low >= -(2**31) and high < 2**31:
        return S32
    return next((kind for kind in (U32, S64, U64) if kind.holds(low, high)), None)


def _power_dividing(value: int) -> int:
    power = value & -value
    return power if 0 < power < _ANY_POWER else _ANY_POWER


@dataclass(slots=True, eq=False)
class Int:
    """The number `register + offset`, where `low <= register <= high` and `multiple` divides the register."""

    emit: Emitter
    register: Register | None
    offset: int
    low: int = 0
    high: int = 0
    multiple: int = _ANY_POWER

    @staticmethod
    def within(emit: Emitter, register: Register, low: int, high: int, multiple: int = 1) -> "Int":
        """A register that is known to lie in a range, which its width must be able to hold."""
        multiple = _power_dividing(multiple)
        low, high = low + -low % multiple, high - high % multiple
        return Int(emit, None, low) if low >= high else Int(emit, register, 0, low, high, multiple)

    @staticmethod
    def of(emit: Emitter, word: Word, kind: IntKind, multiple: int = 1) -> "Int":
        """Any value of a kind, properly extended in its register."""
        if isinstance(word, int):
            return Int(emit, None, kind.wrap(word))
        return Int.within(emit, word, kind.low, kind.high, multiple)

    def like(self, other: "Int | int") -> "Int":
        return Int(self.emit, None, other) if isinstance(other, int) else other

    @property
    def least(self) -> int:
        return self.low + self.offset

    @property
    def most(self) -> int:
        return self.high + self.offset

    @property
    def constant(self) -> int | None:
        return self.offset if self.register is None else None

    @property
    def alignment(self) -> int:
        """A power of two that divides the whole value."""
        return min(self.multiple, _power_dividing(self.offset))

    def shifted(self, by: int) -> "Int":
        return Int(self.emit, self.register, self.offset + by, self.low, self.high, self.multiple)

    def knowing(self, least: int | None = None, most: int | None = None, multiple: int = 1) -> "Int":
        """The same value, with bounds and a divisor that the caller guarantees."""
        if self.register is None:
            return self
        low = self.low if least is None else max(self.low, least - self.offset)
        high = self.high if most is None else min(self.high, most - self.offset)
        multiple = max(self.multiple, min(_power_dividing(multiple), _power_dividing(self.offset)))
        return Int.within(self.emit, self.register, low, high, multiple).shifted(self.offset)

    # Registers.

    def bare(self, bits: int) -> Word:
        """The register alone, extended or truncated to 32 or 64 bits."""
        if self.register is None:
            return 0
        if self.register.bits == bits:
            return self.register
        extend = "cvt.s64.s32" if self.low < 0 else "cvt.u64.u32"
        return self.emit("cvt.u32.u64" if bits == 32 else extend, self.register)

    def word(self, bits: int) -> Word:
        """The value, modulo 2 to the power `bits`."""
        offset = (S32 if bits == 32 else S64).wrap(self.offset)
        if self.register is None:
            return offset
        return self.emit(f"add.s{bits}", self.bare(bits), offset) if offset else self.bare(bits)

    def half(self) -> Word:
        """A value that fits 16 bits, for a slot of that width."""
        return self.word(32) if self.register is None else self.emit("cvt.u16.u32", self.word(32))

    def _wrapped(self, opcode: str, kind: IntKind, *sources: Word, multiple: int = 1) -> "Int":
        result = self.emit(opcode, *sources)
        if kind.bits < 32:
            result = self.emit(f"bfe.{kind.suffix}", result, 0, kind.bits)
        return Int.of(self.emit, result, kind, multiple)

    def cast(self, kind: IntKind) -> "Int":
        """Wrap into a kind's range."""
        if kind.holds(self.least, self.most):
            return self
        word = self.word(kind.width)
        if kind.bits < 32 and not isinstance(word, int):
            word = self.emit(f"bfe.{kind.suffix}", word, 0, kind.bits)
        return Int.of(self.emit, word, kind, self.alignment)

    # Arithmetic.

    def add(self, other: "Int | int", kind: IntKind = INDEX, sign: int = 1) -> "Int":
        """`self + sign * other`, for a sign of 1 or -1."""
        other, name = self.like(other), "add" if sign > 0 else "sub"
        offset = self.offset + sign * other.offset
        low, high = (other.low, other.high) if sign > 0 else (-other.high, -other.low)
        low, high = self.low + low, self.high + high
        if self.register is other.register and (sign < 0 or self.register is None):
            return self.like(kind.wrap(offset))
        if kind.holds(low + offset, high + offset) and (holder := narrowest(low, high)):
            if other.register is None or (self.register is None and sign > 0):
                return self.shifted(offset - self.offset) if self.register else other.shifted(self.offset)
            total = self.emit(f"{name}.s{holder.bits}", self.bare(holder.bits), other.bare(holder.bits))
            return Int.within(self.emit, total, low, high, min(self.multiple, other.multiple)).shifted(offset)
        # An offset below what divides both registers carries into no higher bit, so it survives the wrap.
        if (common := min(self.multiple, other.multiple, 1 << kind.bits - 1)) > 1 and sign > 0:
            mine, theirs = self.offset % common, other.offset % common
            if 0 < mine + theirs < common and self.register and other.register:
                return self.shifted(-mine).add(other.shifted(-theirs), kind).shifted(mine + theirs)
        words, multiple = (
            (self.word(kind.width), other.word(kind.width)),
            min(self.alignment, other.alignment),
        )
        return self._wrapped(f"{name}.s{kind.width}", kind, *words, multiple=multiple)

    def multiply(self, other: "Int | int", kind: IntKind = INDEX) -> "Int":
        other = self.like(other)
        if self.register is None:
            return (
                other.multiply(self, kind)
                if other.register
                else self.like(kind.wrap(self.offset * other.offset))
            )
        if other.constant in (0, 1):
            return self if other.constant else other
        corners = [a * b for a in (self.least, self.most) for b in (other.least, other.most)]
        multiple = self.alignment * other.alignment
        if not kind.holds(min(corners), max(corners)):
            words = self.word(kind.width), other.word(kind.width)
            return self._wrapped(f"mul.lo.s{kind.width}", kind, *words, multiple=multiple)
        if (
            other.register is None
            and self.offset
            and kind.holds(*sorted(x * other.offset for x in (self.low, self.high)))
        ):
            return self.shifted(-self.offset).multiply(other, kind).shifted(self.offset * other.offset)
        factors = narrowest(min(self.least, other.least), max(self.most, other.most))
        if narrowest(min(corners), max(corners)) in (S32, U32):
            product = self.emit("mul.lo.s32", self.word(32), other.word(32))
        elif factors and factors.bits == 32:
            product = self.emit(f"mul.wide.{factors.suffix}", self.word(32), other.word(32))
        else:
            product = self.emit("mul.lo.s64", self.word(64), other.word(64))
        return Int.within(self.emit, product, min(corners), max(corners), multiple)

    def multiply_high(self, other: "Int", kind: IntKind) -> "Int":
        """The upper half of the full product."""
        if kind.bits < 32:
            return self.multiply(other).shift_right(kind.bits)
        return self._wrapped(f"mul.hi.{kind.suffix}", kind, self.word(kind.bits), other.word(kind.bits))

    def extreme(self, name: str, other: "Int | int") -> "Int":
        """The `min` or the `max`."""
        other, pick = self.like(other), min if name == "min" else max
        for small, large in ((self, other), (other, self)):
            if small.most <= large.least:
                return small if name == "min" else large
        holder = self._holder(other)
        result = self.emit(f"{name}.{holder.suffix}", self.word(holder.bits), other.word(holder.bits))
        low, high = pick(self.least, other.least), pick(self.most, other.most)
        return Int.within(self.emit, result, low, high, min(self.alignment, other.alignment))

    def _holder(self, other: "Int") -> IntKind:
        holder = narrowest(min(self.least, other.least), max(self.most, other.most))
        assert holder is not None, "the operands are of different kinds"
        return holder

    def bitwise(self, name: str, other: "Int | int", kind: IntKind = INDEX) -> "Int":
        """`and`, `or` or `xor`."""
        other = self.like(other)
        if self.register is None:
            if other.register is None:
                return self.like(getattr(operator, f"__{name}__")(self.offset, other.offset))
            return other.bitwise(name, self, kind)
        if other.constant == 0:
            return other if name == "and" else self
        # The part of an offset above all the other operand's bits is dropped by `and`, and kept by the
        # others.
        above = self.offset - self.offset % (1 << other.most.bit_length()) if other.least >= 0 else 0
        if above and kind.holds(self.least - above, self.most - above):
            below = self.shifted(-above).bitwise(name, other, kind)
            return below if name == "and" else below.shifted(above)
        low, high, multiple = kind.low, kind.high, min(self.alignment, other.alignment)
        if name == "and":
            multiple = max(self.alignment, other.alignment)
            if limits := [x.most for x in (self, other) if x.least >= 0]:
                low, high = 0, min(limits)
            mask = other.constant
            if mask and mask & (mask + 1) == 0 and self.least >= 0 and self.most <= mask:
                return self
        elif min(self.least, other.least) >= 0:
            low, high = 0, (1 << max(self.most, other.most).bit_length()) - 1
        bits = (narrowest(low, high) or kind).bits
        return Int.within(
            self.emit, self.emit(f"{name}.b{bits}", self.word(bits), other.word(bits)), low, high, multiple
        )

    def _distance(self, kind: IntKind) -> Word:
        """This value as a shift count. PTX shifts saturate, and treat a negative count as a huge one."""
        if kind.bits < 64 or S32.holds(self.least, self.most):
            return self.word(32)
        return self.cast(U64).extreme("min", 64).word(32)

    def shift_left(self, count: "Int | int", kind: IntKind = INDEX) -> "Int":
        count = self.like(count)
        if count.register is None:
            return self.multiply(kind.wrap(1 << count.offset) if 0 <= count.offset < kind.bits else 0, kind)
        return self._wrapped(f"shl.b{kind.width}", kind, self.word(kind.width), count._distance(kind))

    def shift_right(self, count: "Int | int", kind: IntKind = INDEX) -> "Int":
        """Round towards minus infinity: an arithmetic shift for signed kinds."""
        count = self.like(count)
        low, high = min(self.least, 0), max(self.most, 0)
        if count.register is None:
            count = self.like(count.offset if 0 <= count.offset < 64 else 64)
            low, high = self.least >> count.offset, self.most >> count.offset
            if low == high or count.offset == 0:
                return self if count.offset == 0 else self.like(low)
            whole = self.offset >> count.offset
            rest = self.shifted(-whole << count.offset)
            if whole and narrowest(rest.least, rest.most):
                return rest.shift_right(count, kind).shifted(whole)
        holder = self._holder(self)
        result = self.emit(f"shr.{holder.suffix}", self.word(holder.bits), count._distance(kind))
        multiple = 1 if count.register else max(1, self.alignment >> count.offset)
        return Int.within(self.emit, result, low, high, multiple)

    def select(self, condition: Word, other: "Int | int") -> "Int":
        """This value where the condition holds, else the other."""
        other = self.like(other)
        if isinstance(condition, int):
            return self if condition else other
        bits = self._holder(other).bits
        result = self.emit(f"selp.b{bits}", self.word(bits), other.word(bits), condition)
        low, high = min(self.least, other.least), max(self.most, other.most)
        return Int.within(self.emit, result, low, high, min(self.alignment, other.alignment))

    # Comparison.

    def compare(self, relation: str, other: "Int | int") -> Word:
        """A predicate for `lt`, `le`, `gt`, `ge`, `eq` or `ne`."""
        if isinstance(other, int):
            other = Int(self.emit, None, other)
        elif self.register is None and other.register is not None:
            return other.compare(_MIRRORED[relation], self)
        gap = other.offset - self.offset
        low, high = (
            (0, 0) if self.register is other.register else (self.low - other.high, self.high - other.low)
        )
        if relation in _COMPARISONS:
            if (verdict := _COMPARISONS[relation](low, gap)) == _COMPARISONS[relation](high, gap):
                return int(verdict)
        elif low == high or not low <= gap <= high:
            return int((low == gap) == (relation == "eq"))
        if abs(gap) < _CLAMP // 2 and (difference := self._shared_difference(other, low, high)):
            return difference._compare_register(relation, gap)
        if other.register is None:
            return self._compare_register(relation, gap)
        common = min(self.multiple, other.multiple, other.alignment)
        if relation in ("lt", "ge") and self.offset % common:  # Neighbours then share a predicate.
            return self.shifted(-(self.offset % common)).compare(relation, other)
        holder = self._holder(other)
        suffix = holder.suffix if relation in _COMPARISONS else f"s{holder.bits}"
        return self.emit(f"setp.{relation}.{suffix}", self.word(holder.bits), other.word(holder.bits))

    def _shared_difference(self, other: "Int", low: int, high: int) -> "Int | None":
        """The difference of the two registers in 32 bits, if they are likely to be compared at many offsets.

        Each such comparison is then one instruction with an immediate.
        """
        fits = narrowest(low, high) in (S32, U32)
        if fits and (self.offset or other.offset or min(self.multiple, other.multiple) > 1):
            return self.shifted(-self.offset) - other.shifted(-other.offset)
        if fits or not S64.holds(low, high):
            return None
        in_vectors = min(self.multiple, other.multiple) > 1  # Their elements must get the same predicate.
        if self.emit.count_use(self.register, other.register) <= _FEW and not in_vectors:
            return None
        difference = self.shifted(-self.offset) - other.shifted(-other.offset)
        clamped = difference.extreme("min", _CLAMP).extreme("max", -_CLAMP)
        return clamped if clamped.register else None

    def _compare_register(self, relation: str, bound: int) -> Word:
        holder = narrowest(self.low, self.high)
        assert holder is not None
        if relation not in _COMPARISONS:
            return self.emit(f"setp.{relation}.s{holder.bits}", self.bare(holder.bits), bound)
        if relation in ("le", "gt"):
            relation, bound = "lt" if relation == "le" else "ge", bound + 1
        # Round the bound to a multiple, which gives the same answer, so that neighbours share a predicate.
        bound += -bound % self.multiple
        return self.emit(f"setp.{relation}.{holder.suffix}", self.bare(holder.bits), bound)

    def __add__(self, other: "Int | int") -> "Int":
        return self.add(other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self.add(other, sign=-1)

    def __mul__(self, other: "Int | int") -> "Int":
        return self.multiply(other)

    def __and__(self, other: "Int | int") -> "Int":
        return self.bitwise("and", other)

    def __xor__(self, other: "Int | int") -> "Int":
        return self.bitwise("xor", other)

    def __lshift__(self, count: "Int | int") -> "Int":
        return self.shift_left(count)

    def __rshift__(self, count: "Int | int") -> "Int":
        return self.shift_right(count)
