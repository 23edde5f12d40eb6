"""Traced arithmetic gives what Python's does, for any numbers that pass its guards."""

import random
from contextlib import suppress
from itertools import product

from warploom.dialects.builder import FOLDS
from warploom.runtime.symbolic import Source, Symbol, Untraceable, applied

VALUES = range(-3, 7)


def computed(steps, values, apply):
    """Each step applies a function to two earlier values, and may branch on the result."""
    values = [*values, 0, 1, 4]
    for name, first, second, branches in steps:
        result = apply(name, values[first % len(values)], values[second % len(values)])
        values.append((7 if result else values[-1]) if branches else result)
    return values


def test_random_formulas():
    draw, served = random.Random(0), 0
    for _ in range(200):
        steps = [(draw.choice([*FOLDS]), *draw.sample(range(99), 2), draw.random() < 0.2) for _ in range(5)]
        source, scope = Source(), {"MISSED": None}
        symbols = [
            source.input(name, draw.choice(VALUES[low:]), VALUES[low], 6)
            for name, low in [("a", 0), ("b", 5)]
        ]
        with suppress(Untraceable):
            results = source.listed(computed(steps, symbols, applied))
            scope |= {f"c{n}": value for n, value in enumerate(source.constants)}
            exec("\n ".join(["def traced(a, b):", *source.lines, f"return {results}"]), scope)
            assert scope["traced"](*(symbol.value for symbol in symbols)) is not None
            for pair in product(VALUES, VALUES):
                if found := scope["traced"](*pair):
                    assert list(found) == computed(steps, pair, lambda name, a, b: FOLDS[name](a, b))
                    served += 1
    assert served > 1000


def test_bounds_settle_comparisons_without_guards():
    source = Source()
    rows = source.input("rows", 100, 2, 2**31)
    assert 0 not in (rows, 4) and (rows + 63) // 64 > 0 and type(rows % 8 == 0) is Symbol
    assert len(source.lines) == 1


def test_guards_and_multiples_settle_later_questions():
    source = Source()
    rows = source.input("rows", 96, 0, 2**31, multiple=16)
    assert rows > 40
    lines = len(source.lines)
    assert rows != 0 and rows - 40 > 0 and (2 * rows + 8) % 8 == 0 and rows // 16 * 16 is rows
    assert len(source.lines) == lines and type(rows // 32 * 32 % 64) is Symbol
