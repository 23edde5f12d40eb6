"""Indices that a program computes in floats, as resizing does with `int((i + 0.5) * scale - 0.5)`.

Where no step of such a formula rounds, it is a division of integers, which later rules can bound and split.
"""

from fractions import Fraction
from math import isfinite, lcm

from .integers import bounds, floordiv
from .nodes import INT, Node, index, is_call, known

_EXACT_INTEGERS = {"f32": 2**24, "f64": 2**53}


def _fraction(node: Node) -> tuple[Node, int] | None:
    """An index and a power of two whose quotient is exactly this float."""
    found: tuple[Node, int] | None = None
    if (value := known(node)) is not None and isfinite(value):
        found = index(Fraction(value).numerator), Fraction(value).denominator
    elif is_call(node, "convert") and node.operands[0].dtype == INT:
        found = node.operands[0], 1
    elif is_call(node, "add", "sub", "mul"):
        left, right = map(_fraction, node.operands)
        if not left or not right:
            return None
        (a, m), (b, n) = left, right
        if is_call(node, "mul"):
            found = a * b, m * n
        else:
            both = lcm(m, n)
            found = a * (both // m) + b * (both // n * (1 if is_call(node, "add") else -1)), both
    limit = _EXACT_INTEGERS.get(node.dtype.name, 0)
    return found if found and max(found[1], *map(abs, bounds(found[0]))) <= limit else None


def rounded_down(node: Node) -> Node | None:
    """The index that equals the floor of a float, if it can be written without floats."""
    if is_call(node, "floor"):
        return rounded_down(node.operands[0])
    found = None if node.tensors else _fraction(node)
    return found and floordiv(found[0], index(found[1]))
