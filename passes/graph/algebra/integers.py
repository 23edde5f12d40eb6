"""What can be proved about indices, and the division that reshapes need.

Collapsing `[B, S]` reads `[m // S, m % S]`, and expanding it again sets `m = b * S + s`. Since `s < S`, the
two cancel, whether or not `S` is known. Divisors are positive, and division rounds down.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import product as combinations
from math import floor, gcd, inf, prod

from ....hardware.architectures import MAX_EXTENT
from .memo import remembered
from .nodes import (
    BOOL,
    FALSE,
    INT,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Axis,
    Const,
    Node,
    Sum,
    Symbol,
    index,
    is_call,
    known,
    polynomial,
    product,
    total,
)

TYPICAL_EXTENT = 4096  # What choices that affect only speed take a `?` to be, if nothing says more.
_MAX_FLOAT_DEPTH = 12
_ROUNDING = 2**-23  # The most that one operation in f32 errs by, relative to its result.
_MONOTONIC: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{"min": min, "max": max, "floor": floor},
}


@remembered
def bounds(node: Node, largest: int = MAX_EXTENT) -> tuple[float, float]:
    """The least and greatest value of an integer, if no `?` extent exceeds `largest`.

    Under any limit but the true one, a `?` that has a likely value is taken to have it.
    """
    if isinstance(node, Const):
        return node.value, node.value
    if isinstance(node, Symbol):
        if largest != MAX_EXTENT and node.detail.likely:
            return node.detail.likely, node.detail.likely
        return node.detail.low, largest if node.detail.high == MAX_EXTENT else node.detail.high
    if isinstance(node, Axis):
        return 0, max(0, min(bounds(node.extent, largest)[1], MAX_EXTENT) - 1)
    if isinstance(node, Sum):
        ranges = [_term_bounds(atoms, factor, largest) for atoms, factor in node.terms.items()]
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)
    if is_call(node, "min", "max", "select", "floordiv", "mod"):
        (a, b), (c, d) = (bounds(x, largest) for x in node.operands[-2:])
        if is_call(node, "min", "max"):
            pick = min if is_call(node, "min") else max
            return pick(a, c), pick(b, d)
        if is_call(node, "select"):
            return min(a, c), max(b, d)
        if c >= 0 and is_call(node, "mod"):
            return (a % c, a % c) if a == b and c == d > 0 else (0, max(0, d - 1))
        if c >= 0 and a > -inf and b < inf:
            return (a // c, b // c) if c == d > 0 else (min(a, 0), max(b, 0))
    if (
        is_call(node, "abs")
        and node.dtype == INT
        and (ends := bounds(node.operands[0], largest))[0] > -(2**62)
    ):
        return max(ends[0], -ends[1], 0), max(-ends[0], ends[1])
    if is_call(node, "convert") and node.operands[0].dtype == BOOL:
        return 0, 1
    if is_call(node, "convert") and node.dtype == INT and node.operands[0].dtype.is_float:
        low, high = _float_bounds(node.operands[0], largest)
        if max(-low, high) <= MAX_EXTENT:
            return int(low), int(high)
    return -inf, inf


def _float_bounds(node: Node, largest: int) -> tuple[float, float]:
    """The range of a float that is computed from indices, with room for any rounding. It is never NaN."""
    ends: list[float] = []
    if node.tensors or node.dtype.bytes < 4 or node.depth > _MAX_FLOAT_DEPTH:
        return -inf, inf
    if isinstance(node, Const):
        ends = [node.value]
    elif is_call(node, "convert") and node.operands[0].dtype == INT:
        ends = list(bounds(node.operands[0], largest))
    elif is_call(node, *_MONOTONIC):
        sides = [_float_bounds(x, largest) for x in node.operands]
        if all(abs(x) < inf for side in sides for x in side):
            ends = [_MONOTONIC[node.detail](*corner) for corner in combinations(*sides)]
    if not ends or not all(abs(x) <= MAX_EXTENT for x in ends):
        return -inf, inf
    return min(x - abs(x) * _ROUNDING for x in ends), max(x + abs(x) * _ROUNDING for x in ends)


def _term_bounds(atoms: Iterable[Node], factor: int, largest: int) -> tuple[float, float]:
    ends: list[float] = [factor]
    for atom in atoms:
        ends = [x * y if x and y else 0 for x in (min(ends), max(ends)) for y in bounds(atom, largest)]
    return min(ends), max(ends)


@remembered
def estimate(extent: Node) -> int:
    """A likely value of an extent."""
    if (value := known(extent)) is not None:
        return value
    high = bounds(extent, TYPICAL_EXTENT)[1]
    return int(high) if 0 < high < inf else TYPICAL_EXTENT


def points(axes: Iterable[Axis]) -> int:
    """About how many points some axes span."""
    return prod(estimate(axis.extent) for axis in axes)


def _extreme(node: Node, greatest: bool) -> Node:
    """A bound on an integer, in which axes and remainders have given way to extents."""
    terms: list[Node] = []
    for atoms, factor in node.terms.items():
        if all(bounds(atom)[0] >= 0 for atom in atoms):
            atoms = [_extreme_atom(atom, greatest == (factor > 0)) for atom in atoms]
        terms.append(product(atoms) * factor)
    return total(terms)


def _extreme_atom(atom: Node, greatest: bool) -> Node:
    if not atom.axes:
        return atom
    if isinstance(atom, Axis) or is_call(atom, "mod"):
        return atom.operands[-1] - 1 if greatest else ZERO
    if greatest and is_call(atom, "floordiv"):
        dividend, divisor = atom.operands
        if (count := exact_quotient(_extreme(dividend, True) + 1, divisor)) is not None:
            return count - 1
    return atom


@remembered
def never_negative(node: Node) -> bool:
    return bounds(node)[0] >= 0 or bounds(_extreme(node, False))[0] >= 0


@remembered
def within(node: Node, extent: Node) -> bool:
    """Whether `0 <= node < extent` for certain."""
    return never_negative(node) and never_negative(extent - node - 1)


@remembered
def at_least_zero(node: Node) -> Node:
    """The one form that every inequality of indices takes."""
    if never_negative(node):
        return TRUE
    return FALSE if never_negative(node * -1 - 1) else Apply(BOOL, "ge", node, ZERO)


def _divided(node: Node, divisor: Node) -> tuple[Node, Node]:
    """`q` and `r` with `node = q * divisor + r`, where `q` takes every term that the divisor divides."""
    if node is divisor:
        return ONE, ZERO
    if len(divisor.terms) != 1:
        return ZERO, node
    ((needed, scale),) = divisor.terms.items()
    whole: list[tuple[tuple[Node, ...], int]] = []
    for atoms, factor in node.terms.items():
        left = list(atoms)
        for atom in needed:
            if atom in left:
                left.remove(atom)
        if len(left) == len(atoms) - len(needed) and (factor % scale == 0 or not atoms):
            whole.append((tuple(left), factor // scale))
    quotient = polynomial(whole)
    return quotient, node - quotient * divisor


@remembered
def exact_quotient(node: Node, divisor: Node) -> Node | None:
    quotient, rest = _divided(node, divisor)
    return quotient if rest is ZERO else None


def _digits(node: Node, divisor: Node) -> tuple[Node, int, Node, Node] | None:
    """`node = high * radix + low` with `low` below the radix, and the divisor divided by that radix."""
    size = gcd(*divisor.terms.values())
    for radix in sorted({gcd(x, size) for x in node.terms.values()} - {1, known(divisor)}, reverse=True):
        high, low = _divided(node, index(radix))
        if within(low, index(radix)):
            return high, radix, low, _divided(divisor, index(radix))[0]
    return None


@remembered
def floordiv(node: Node, divisor: Node) -> Node:
    if divisor is ZERO:  # Only an empty tensor asks, and nothing reads the answer.
        return ZERO
    quotient, rest = _divided(node, divisor)
    if rest is ZERO or within(rest, divisor):
        return quotient
    if digits := _digits(rest, divisor):
        return quotient + floordiv(digits[0], digits[3])
    if is_call(rest, "floordiv") and never_negative(rest.operands[1]):
        return quotient + floordiv(rest.operands[0], rest.operands[1] * divisor)
    if is_call(rest, "mod") and (count := exact_quotient(rest.operands[1], divisor)) and known(count):
        return quotient + mod(floordiv(rest.operands[0], divisor), count)
    return quotient + Apply(INT, "floordiv", rest, divisor)


@remembered
def mod(node: Node, divisor: Node) -> Node:
    if divisor is ZERO:
        return ZERO
    _, rest = _divided(node, divisor)
    if rest is ZERO or within(rest, divisor):
        return rest
    if digits := _digits(rest, divisor):
        high, radix, low, count = digits
        return mod(high, count) * radix + low
    if is_call(rest, "mod") and exact_quotient(rest.operands[1], divisor) is not None:
        return mod(rest.operands[0], divisor)
    return Apply(INT, "mod", rest, divisor)


@remembered
def recombine(node: Node) -> Node:
    """Turn `x // d * d + x % d` back into `x`."""
    for atoms, factor in node.terms.items():
        for position, atom in enumerate(atoms):
            if is_call(atom, "mod") and never_negative(atom.operands[1]):
                dividend, divisor = atom.operands
                scale = product(atoms[:position] + atoms[position + 1 :]) * factor
                partner = floordiv(dividend, divisor) * divisor * scale
                if partner.terms and partner.terms.items() <= node.terms.items():
                    return recombine(node - partner - atom * scale + dividend * scale)
    return node


def flatten(indices: Iterable[Node], shape: Iterable[Node]) -> Node:
    """The row-major position of an element."""
    position = ZERO
    for at, extent in zip(indices, shape):
        position = position * extent + at
    return recombine(position)


def unflatten(position: Node, shape: Iterable[Node]) -> list[Node]:
    """The indices of the element at a row-major position."""
    extents = list(shape)
    indices = [floordiv(position, product(extents[place + 1 :])) for place in range(len(extents))]
    return indices[:1] + [mod(at, extent) for at, extent in zip(indices[1:], extents[1:])]


@remembered
def linear(node: Node) -> tuple[Mapping[Axis, Node], Node] | None:
    """The step that an index takes along each axis, and its start; None if it is not of that form."""
    if node.tensors or "State" in node.kinds:
        return None
    steps: dict[Axis, Node] = {}
    start = ZERO
    for atoms, factor in node.terms.items():
        moving = [atom for atom in atoms if atom.axes]
        fixed = product(atom for atom in atoms if not atom.axes) * factor
        match moving:
            case []:
                start += fixed
            case [Axis() as along]:
                steps[along] = steps.get(along, ZERO) + fixed
            case _:
                return None
    return steps, start
