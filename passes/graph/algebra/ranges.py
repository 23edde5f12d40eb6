"""What is certain about the size of a float, wherever it is finite. Rewrites take their proofs from here."""

import sys
from math import inf
from typing import NamedTuple

from ....hardware.dtypes import DType
from .integers import bounds
from .matmuls import maximum_in, unconverted
from .nodes import Apply, Const, Node, Reduce, product

_MAX_DEPTH = 8  # Operands are walked as a tree, which shared ones would make exponential.
_LIMITS = {  # The least positive value and the greatest finite one.
    "f8E4M3FN": (2.0**-9, 448.0),
    "f8E5M2": (2.0**-16, 57344.0),
    "f16": (2.0**-24, 65504.0),
    "bf16": (2.0**-133, 2.0**128),
    "f32": (2.0**-149, 2.0**128),
    "f64": (2.0**-1074, sys.float_info.max),
}
_SMALLEST_NORMAL = {"f32": 2.0**-126, "f64": sys.float_info.min}


class Range(NamedTuple):
    """Bounds on a magnitude."""

    least: float
    """Of the values that are not zero."""
    most: float
    positive: bool = False
    """Whether it is never negative, and is zero only by underflow."""

    def times(self, other: "Range") -> "Range":
        return Range(self.least * other.least, self.most * other.most, self.positive and other.positive)

    def over(self, other: "Range") -> "Range":
        return self.times(Range(1 / other.most, 1 / other.least, other.positive))

    def fits(self, dtype: DType) -> bool:
        """Whether it cannot overflow."""
        return self.most <= _whole(dtype).most

    def is_normal(self, dtype: DType) -> bool:
        """Whether it can neither overflow nor lose bits by underflow."""
        return self.fits(dtype) and self.least >= _SMALLEST_NORMAL.get(dtype.name, inf)


def _whole(dtype: DType) -> Range:
    return Range(*_LIMITS[dtype.name]) if dtype.is_float else Range(1, 2.0 ** (8 * dtype.bytes))


def normal_range(dtype: DType) -> Range:
    return Range(_SMALLEST_NORMAL[dtype.name], _whole(dtype).most)


def is_softmax_sum(node: Node) -> bool:
    """Whether it is the sum of `exp(s - max s)`, or that plus an exponential or a constant: at least 1."""
    node = unconverted(node)
    if isinstance(node, Apply) and node.function == "add":
        pairs = (node.operands, node.operands[::-1])
        return any(range_of(rest).positive and is_softmax_sum(total) for total, rest in pairs)
    if not isinstance(node, Reduce) or node.combiner != "add":
        return False
    top = maximum_in(unconverted(node.body))
    return top is not None and top.bound == node.bound


def sum_range(node: Reduce, term: Range) -> Range:
    """The range of the terms of a sum, and of its partial sums before any cancel."""
    count = bounds(product(axis.extent for axis in node.bound))[1]
    return term._replace(most=term.most * max(1, count))


def unrounded_range(node: Node, depth: int = _MAX_DEPTH) -> Range:
    """The range of a value before its last operation rounds it to its dtype."""
    if isinstance(node, Const) and 0 < abs(node.value) < inf:
        return Range(abs(node.value), abs(node.value), node.value > 0)
    whole = _whole(node.dtype)
    if not depth or not node.dtype.is_float:
        return whole
    if isinstance(node, Reduce) and is_softmax_sum(node):
        return sum_range(node, Range(1, 1, True))
    if not isinstance(node, Apply):
        return whole
    if node.function in ("sin", "cos", "tanh", "erf") or maximum_in(node):
        return whole._replace(most=1)
    match node.function, [range_of(x, depth - 1) for x in node.operands]:
        case "convert", [source]:
            return source
        case "neg" | "abs", [source]:
            return source._replace(positive=False)
        case "exp" | "exp2", _:
            return whole._replace(positive=True)
        case "mul", [a, b]:
            return a.times(b)
        case "div", [a, b]:
            return a.over(b)
        case "add" | "sub", [a, b]:
            positive = node.function == "add" and a.positive and b.positive
            least = max(a.least, b.least) if positive else min(a.least, b.least) * 2.0**-53
            return Range(least, a.most + b.most, positive)
        case "select" | "min" | "max", [*_, a, b]:
            return Range(min(a.least, b.least), max(a.most, b.most), a.positive and b.positive)
    return whole


def range_of(node: Node, depth: int = _MAX_DEPTH) -> Range:
    found, whole = unrounded_range(node, depth), _whole(node.dtype)
    least, most = (min(max(x, whole.least), whole.most) for x in found[:2])
    return Range(least, most, found.positive)
