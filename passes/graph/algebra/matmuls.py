"""Which sums are matmuls, and which can follow a maximum as it grows.

A sum of products is a matmul when some axes reach only some of its factors (the rows), and other
axes only the rest (the columns). That covers any transposes and batches, and convolutions.
"""

import sys
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from ....hardware.dtypes import DType
from .build import apply, convert, is_wider, unwidened
from .integers import points
from .memo import remembered
from .nodes import BOOL, Axis, Node, Read, Reduce, Times, in_order, is_call
from .rewrite import find

_MAX_FACTORS = 16  # Shared subproducts would make an unbounded list exponential.
# Below these a tile of a matmul is nearly all padding, and plain arithmetic is faster.
_MIN_OUTPUTS = 64
_MIN_K = 4

LOWEST = {
    "f16": -(2 - 2.0**-10) * 2.0**15,
    "bf16": -(2 - 2.0**-7) * 2.0**127,
    "f32": -(2 - 2.0**-23) * 2.0**127,
    "f64": -sys.float_info.max,
}
"""The lowest finite value of each dtype that a running maximum can have."""


class Matmul(NamedTuple):
    node: Reduce
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def sides(self) -> tuple[Node, Node]:
        """The operands that have the rows and the columns, in the order and the groups of the source.

        That order does not depend on the names of the axes, so copies of one matmul stay alike.
        """
        parts = factors(self.node.body, lambda x: any(map(x.axes.isdisjoint, (self.rows, self.columns))))
        right = [part for part in parts if not part.axes.isdisjoint(self.columns)]
        first, second = multiplied(part for part in parts if part not in right), multiplied(right)
        return (second, first) if parts[0] in right else (first, second)

    @property
    def batch(self) -> frozenset[Axis]:
        """The axes that both operands have."""
        return self.node.axes - {*self.rows, *self.columns}

    @property
    def term(self) -> Times:
        """Fusion gives every matmul's terms this form."""
        assert isinstance(self.node.body, Times)
        return self.node.body

    def separates(self, first: str, second: str) -> bool:
        """Whether the axes of these names are on opposite sides."""
        rows, columns = ({axis.name for axis in side} for side in (self.rows, self.columns))
        return (first in rows and second in columns) or (second in rows and first in columns)


def rounds(term: Node) -> bool:
    """Whether it is a product whose operands the tensor cores may round to tf32."""
    return isinstance(term, Times) and term.detail == "tf32"


def multiplied(parts: Iterable[Node]) -> Node:
    return reduce(lambda a, b: apply("mul", a, b), parts)


def factors(body: Node, is_whole: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Values whose product is `body`, or is more precise than it. Whole ones are not taken apart."""
    narrow = unwidened(body)
    if isinstance(body, Times) or (body.dtype.is_float and narrow is not body and is_call(narrow, "mul")):
        return [convert(operand, body.dtype) for operand in narrow.operands]
    found, waiting = [], [body]
    while waiting:
        node = waiting.pop()
        if is_call(node, "mul") and not is_whole(node) and len(found) + len(waiting) < _MAX_FACTORS:
            waiting += reversed(node.operands)
        else:
            found.append(node)
    return found


@remembered
def as_matmul(node: Node) -> Matmul | None:
    if not isinstance(node, Reduce) or node.combiner != "add" or node.dtype == BOOL:
        return None
    parts = factors(node.body)
    summed = {k for k, part in enumerate(parts) if not part.axes.isdisjoint(node.bound)}
    groups: dict[frozenset[int], list[Axis]] = {}
    for axis in in_order(node.axes):
        groups.setdefault(frozenset(k for k, part in enumerate(parts) if axis in part.axes), []).append(axis)
    pairs = [
        (tuple(groups[a]), tuple(groups[b]))
        for a, b in combinations(groups, 2)
        if a.isdisjoint(b) and a & summed and b & summed
    ]
    rows, columns = max(pairs, key=lambda pair: points(pair[0] + pair[1]), default=((), ()))
    worthwhile = points(rows + columns) >= _MIN_OUTPUTS and points(node.bound) >= _MIN_K
    return Matmul(node, rows, columns) if worthwhile else None


def matmuls_in(roots: Iterable[Node]) -> list[Matmul]:
    return [matmul for node in find(Reduce, roots) if (matmul := as_matmul(node))]


def unconverted(node: Node) -> Node:
    """The float that a value is a rounding or a widening of."""
    while is_call(node, "convert") and node.operands[0].dtype.is_float:
        node = node.operands[0]
    return node


def narrowest(node: Node) -> DType:
    """The dtype that a value had, before any tensors that only move or widen it."""
    while isinstance(node := unwidened(node), Read) and node.tensor.body:
        if not isinstance(unwidened(node.tensor.body), Read):
            break
        node = node.tensor.body
    return node.dtype


def maximum_in(weight: Node) -> Reduce | None:
    """`m`, if this is `exp(s - m)` where `m` is the maximum of `s`: a value from 0 to 1."""
    if not (is_call(weight, "exp") and is_call(difference := unwidened(weight.operands[0]), "sub")):
        return None
    score, top = map(unwidened, difference.operands)
    return top if isinstance(top, Reduce) and top.combiner == "max" and unwidened(top.body) is score else None


def deep_factors(node: Node) -> list[Node]:
    """The factors of a float, through any roundings between the multiplications."""
    found, waiting = [], [node]
    while waiting:
        parts = factors(node := unconverted(waiting.pop()))
        if len(parts) > 1 and len(found) + len(waiting) < _MAX_FACTORS:
            waiting += parts
        else:
            found.append(node)
    return found


@remembered
def online_weight(node: Reduce) -> tuple[Node, Reduce] | None:
    """The factor `exp(s - m)` through which alone a sum depends on a maximum over its own axes; and `m`.

    Such a sum needs no final `m`. It can use the greatest `s` so far, and when that grows from `old` to
    `new` be multiplied by `exp(old - new)`. This is online softmax; with a matmul for the sum, it is flash
    attention.
    """
    if node.combiner != "add" or not node.dtype.is_float:
        return None
    parts = deep_factors(node.body)
    for position, part in enumerate(parts):
        if (top := maximum_in(part)) and top.bound == node.bound and not is_wider(top.dtype, node.dtype):
            others = parts[:position] + parts[position + 1 :]
            return None if top in find(Reduce, others) or top.dtype.name not in LOWEST else (part, top)
    return None
