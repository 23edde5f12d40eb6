"""Division of floats. `div.rn.f32` branches for each element, so tiles multiply by a reciprocal instead."""

from . import trigonometry
from .reals import Real

_SAFE_DIVISORS = (2.0**-100, 2.0**100)  # Neither their reciprocals nor their sums are subnormal.
_FAR = 2.0**64  # A divisor above this, or below its reciprocal, is rescaled.


def is_safe(divisor: float | None) -> bool:
    return divisor is not None and _SAFE_DIVISORS[0] <= abs(divisor) <= _SAFE_DIVISORS[1]


def reciprocal(y: Real) -> Real:
    """The approximate reciprocal. Neither y nor its reciprocal may be subnormal."""
    return y.like(1 / known) if (known := y.constant) else y.apply("rcp.approx.ftz")


def _in_range(x: Real, y: Real) -> tuple[Real, Real]:
    """Scale both by a power of two so that y has a reciprocal. x overflows only if the quotient does."""
    if is_safe(y.constant):
        return x, y
    scale = y.like(1.0).unless(abs(y).test("lt", 1 / _FAR), _FAR).unless(abs(y).test("gt", _FAR), 0.25)
    return x * scale, y * scale


def quotient(x: Real, y: Real) -> Real:
    """An f32 quotient, refined by its remainder. It is exact when that is representable: 41 / 41 is 1."""
    x, y = _in_range(x, y)
    guess = x * reciprocal(y)
    corrected = (-guess).fma(y, x).fma(reciprocal(y), guess)
    # The guess has the right zeros and infinities.
    return guess.unless(abs(corrected).test("gt", 0.0), corrected)


def approximate_quotient(x: Real, y: Real, shared: bool) -> Real:
    """An f32 quotient within two units in the last place. A `shared` divisor serves many elements."""
    if shared or is_safe(y.constant):
        x, y = _in_range(x, y)
        return x.apply("mul", reciprocal(y))
    opcode, terms = (not isinstance(y.word, int) and y.word.formula) or ("", ())
    if opcode == "add.f32":
        # If y is a sum with a constant, like a sigmoid's 1 + exp(-x), then y / 4 always has a reciprocal.
        term, other = sorted(map(y.holding, terms), key=lambda term: is_safe(term.constant))  # pyright: ignore
        if is_safe(other.constant):
            return x.apply("mul", reciprocal(term.fma(0.25, (other.constant or 0) / 4)) * 0.25)
    return x.apply("div.full", y)


def python_division(x: Real, y: Real) -> tuple[Real, Real]:
    """`divmod` of floats, step for step as Python and NumPy compute it."""
    emit, rest = x.emit, trigonometry.remainder(x, y)
    opposite = emit.select(y.test("lt", 0.0), rest.test("gt", 0.0), rest.test("lt", 0.0), 1)
    ratio = (x - rest) / y
    ratio = ratio.unless(opposite, ratio - 1)
    whole = ratio.rounded("rmi")
    whole = whole.unless((ratio - whole).test("gt", 0.5), whole + 1)
    whole = whole.unless(ratio.test("eq", 0.0), x.like(0.0).with_sign_of(x / y))
    return whole.unless(y.test("eq", 0.0), x / y), rest.unless(opposite, rest + y).with_sign_of(y)
