"""Simplified index arithmetic has the value of what was written."""

import itertools
import math
import operator
import random

import pytest

from warploom.passes.graph.algebra import integers
from warploom.passes.graph.algebra.nodes import INT, Apply, Const, Sum, Symbol, Unknown, axis, index

N = Symbol(INT, Unknown(0, 0, 2**31 - 1))
AXES = [axis("a", index(4)), axis("b", index(6)), axis("c", N)]


def value(node, point):
    if isinstance(node, Const):
        return node.value
    if isinstance(node, Sum):
        return sum(k * math.prod(value(x, point) for x in atoms) for atoms, k in node.terms.items())
    if isinstance(node, Apply):
        return getattr(operator, node.function)(*(value(x, point) for x in node.operands))
    return point[node]


def formula(chance, depth):
    """A node, and a function that computes it with no simplification."""
    if depth == 0:
        leaf = chance.choice([*AXES, N, index(chance.randint(-7, 7))])
        return leaf, lambda point: value(leaf, point)
    node, plain = formula(chance, depth - 1)
    size = chance.choice([N, N * 2, *map(index, (2, 3, 4, 6, 12, 24))])
    name = chance.choice(["add", "add", "sub", "floordiv", "mod"])
    if name in ("floordiv", "mod"):
        divide = getattr(operator, name)
        return getattr(integers, name)(node, size), lambda point: divide(plain(point), value(size, point))
    other, second = formula(chance, chance.randrange(depth))
    combine = getattr(operator, name)
    return combine(node * size, other), lambda point: combine(
        plain(point) * value(size, point), second(point)
    )


@pytest.mark.parametrize("seed", range(4))
def test_values_ranges_and_proofs(seed):
    chance = random.Random(seed)
    grid = [x for x in itertools.product(range(4), range(6), range(5), (1, 2, 5)) if x[2] < x[3]]
    for _ in range(150):
        node, plain = formula(chance, chance.randint(1, 4))
        node = integers.recombine(node)
        (low, high), proved = integers.bounds(node), integers.never_negative(node)
        for point in (dict(zip([*AXES, N], x)) for x in chance.sample(grid, 25)):
            wanted = plain(point)
            assert value(node, point) == wanted and low <= wanted <= high and (wanted >= 0 or not proved)


def test_reshapes_cancel():
    shape = [x.extent for x in AXES]
    assert integers.unflatten(integers.flatten(AXES, shape), shape) == AXES
    flat = axis("m", N * 24)
    assert integers.flatten(integers.unflatten(flat, shape), shape) is flat


def test_merging_outer_axes_of_unknown_size_leaves_the_inner_one_alone():
    row, column = axis("m", N * 4), AXES[1]
    position = integers.flatten([row, column], [row.extent, column.extent])
    expected = [integers.floordiv(row, N), integers.mod(row, N), column]
    assert integers.unflatten(position, [index(4), N, column.extent]) == expected
