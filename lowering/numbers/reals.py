"""An f32 or f64 register with Python's operators, so that numerical routines read as formulas."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...dialects.ptx.instruction_op import bits_float, float_bits
from ..emitter import Emitter, Word


def literal(value: float, bits: int) -> int:
    """The bits of a number as an f32 or an f64."""
    return float_bits(value, "f" if bits == 32 else "d")


@dataclass(slots=True, eq=False)
class Real:
    """Each operator rounds once, as written: ptxas may not fuse or reorder what they emit."""

    emit: Emitter
    word: Word
    bits: int

    @property
    def constant(self) -> float | None:
        return bits_float(self.word, "f" if self.bits == 32 else "d") if isinstance(self.word, int) else None

    def holding(self, word: Word) -> "Real":
        return Real(self.emit, word, self.bits)

    def like(self, other: "Real | float") -> "Real":
        return other if isinstance(other, Real) else self.holding(literal(other, self.bits))

    def apply(self, name: str, *others: "Real | float") -> "Real":
        emit, bits = self.emit, self.bits
        words = [x.word if isinstance(x, Real) else literal(x, bits) for x in others]
        return Real(emit, emit(f"{name}.f{bits}", self.word, *words), bits)

    def fma(self, factor: "Real | float", addend: "Real | float") -> "Real":
        return self.apply("fma.rn", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> "Real":
        """Horner's rule. The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, coefficient)
        return total

    def rounded(self, mode: str) -> "Real":
        """Round to an integer: `rni` to the nearest, `rzi` towards zero, `rmi` down and `rpi` up."""
        return self.apply(f"cvt.{mode}.f{self.bits}")

    def resized(self, bits: int) -> "Real":
        if bits == self.bits:
            return self
        if (constant := self.constant) is not None:
            return Real(self.emit, literal(constant, bits), bits)
        return Real(self.emit, self.emit("cvt.f64.f32" if bits == 64 else "cvt.rn.f32.f64", self.word), bits)

    def with_sign_of(self, other: "Real") -> "Real":
        return other.apply("copysign", self)

    def test(self, relation: str, other: "Real | float") -> Word:
        return self.emit(f"setp.{relation}.f{self.bits}", self.word, self.like(other).word)

    def unless(self, condition: Word, other: "Real | float") -> "Real":
        """`other` where the condition holds, and this value elsewhere."""
        return self.holding(self.emit.select(condition, self.like(other).word, self.word, self.bits))

    def __add__(self, other: "Real | float") -> "Real":
        return self.apply("add.rn", other)

    def __sub__(self, other: "Real | float") -> "Real":
        return self.apply("sub.rn", other)

    def __rsub__(self, other: float) -> "Real":
        return self.like(other) - self

    def __mul__(self, other: "Real | float") -> "Real":
        return self.apply("mul.rn", other)

    def __truediv__(self, other: "Real | float") -> "Real":
        return self.apply("div.rn", other)

    def __neg__(self) -> "Real":
        return self.apply("neg")

    def __abs__(self) -> "Real":
        return self.apply("abs")
