"""Folding by ranges must never change a value: random expressions against NumPy's wrapping arithmetic."""

import os
import random

import numpy as np
import pytest

from warploom.dialects.tile.functions import COMPARISONS, FUNCTIONS
from warploom.interpreter import elements

from .running import dtype, lowered, module_text, reg, run

LAYOUT = "reg = [4:d0*1], lane = [32:d0*4], warp = []"
COUNT, STEPS = 128, 60
KINDS = ["i8", "ui8", "i16", "i32", "i32", "ui32", "i64", "i64", "ui64"]
BINARY = [name for name, row in FUNCTIONS.items() if "signed" in row.kinds and row.arity == 2]
DIVISIONS = ("div", "rem", "floordiv", "mod")
SEEDS = 1000 if os.environ.get("WARPLOOM_THOROUGH") else 8


class Program:
    """Lines of IR, with the value that each should give."""

    def __init__(self, rng, inputs):
        self.rng, self.lines, self.values = rng, [], []
        self.add("i32", "tile.iota 0", np.arange(COUNT, dtype=np.int32))
        self.add("i64", "tile.load %in[%c0] axes [0]", inputs)

    def add(self, format, op, value):
        name = f"%v{len(self.values)}"
        self.lines.append(f"{name} = {op} : {reg([COUNT], format, LAYOUT)}")
        self.values.append((name, value))
        return name, value

    def operand(self, format):
        rng = self.rng
        if rng.random() < 0.4:
            size = rng.choice(
                [rng.randrange(9), 2 ** rng.randrange(63), 2 ** rng.choice([7, 31, 32, 63]) - 1]
            )
            number, name = rng.choice([size, size, -size]), f"%n{len(self.values)}"
            self.lines.append(f"{name} = arith.constant {number} : i64")
            name, value = self.add("i64", f"tile.splat {name}", np.full(COUNT, number))
        else:
            name, value = rng.choice(self.values[:2] + self.values[-8:])
        return self.add(format, f"tile.convert {name}", value.astype(dtype(format)))

    def step(self):
        format, function = (
            self.rng.choice(KINDS),
            self.rng.choice([*BINARY, "add", "mul", "neg", "abs", "not"]),
        )
        names, values = zip(*(self.operand(format) for _ in range(FUNCTIONS[function].arity)))
        if function in DIVISIONS and not values[1].all():
            return
        result = elements.FUNCTIONS[function](*values)
        op = f"tile.elementwise {function} {', '.join(names)}"
        name, _ = self.add("i1" if function in COMPARISONS else format, op, result)
        if function in COMPARISONS:
            self.add(format, f"tile.elementwise select {name}, {', '.join(names)}", np.where(result, *values))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_expressions(seed):
    numbers = np.random.default_rng(seed)
    inputs = numbers.integers(-(2**63), 2**63, COUNT) >> numbers.integers(0, 64, COUNT)
    program, results = Program(random.Random(seed), inputs), []
    for _ in range(STEPS):
        program.step()
        results += program.values[-2:]
    for row, (name, _) in enumerate(results):
        program.lines += [
            f"%wide{row} = tile.convert {name} : {reg([COUNT], 'i64', LAYOUT)}",
            f"%row{row} = arith.constant {row} : index",
            f"tile.store %wide{row}, %dense[%row{row}, %c0] axes [1]",
        ]
    view, out = f"!tile.view<{len(results)}x{COUNT}xi64>", np.zeros((len(results), COUNT), np.int64)
    plan = f"%dense = tile.assume %out unit 1 align 16 : {view}"
    text = module_text(
        f"%in: !tile.view<{COUNT}xi64>, %out: {view}", "\n".join(program.lines), warps=1, plan=plan
    )
    run(lowered(text), [inputs, out], "simulator")
    for (name, want), got in zip(results, out):
        np.testing.assert_array_equal(got, want.astype(np.int64), name)
