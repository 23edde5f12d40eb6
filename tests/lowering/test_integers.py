"""Random programs of integer, index, mask and conversion arithmetic, against the interpreter.

Neither our folding by ranges nor ptxas may change a value. Many programs share a kernel.
"""

import random
import re
from typing import NamedTuple

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.tile.functions import COMPARISONS
from warploom.hardware.dtypes import DTYPES

from ..support.graphs import THOROUGH, run

WIDTH, BLOCKS = 256, 3
PER_KERNEL, KERNELS = 50, 120
INTEGERS = ["i32"] * 5 + ["i64"] * 3 + ["i8", "ui8", "i16", "ui16", "ui32", "ui64"]
FLOATS = ["f32", "f16", "bf16", "f64"]
UNARY = ["neg", "neg", "abs", "abs", "not"]
BINARY = ["add", "sub", "min", "max"] * 3 + ["mul", "mul", "mulhi", "and", "or", "xor", "shl", "shr"]
DIVISIONS = ["div", "rem", "floordiv", "mod"]
TILES = {"lane": "i32", "position": "i32", "wide": "i64", "small": "i32", "byte": "i8"}
SCALARS = {"start": "index", "n": "i32", "m": "i64"}


class Term(NamedTuple):
    function: str
    """Or a leaf's name, or a constant's digits."""
    format: str
    operands: tuple = ()

    def __str__(self):
        name = self.format if self.function == "convert" else self.function
        return f"{name}({', '.join(map(str, self.operands))})" if self.operands else name

    @property
    def parts(self):
        return [self, *(part for operand in self.operands for part in operand.parts)]


def cast(x, format):
    return x if x.format == format else Term("convert", format, (x,))


def call(function, *operands):
    return Term(function, "i1" if function in COMPARISONS else operands[-1].format, operands)


def number(value, format):
    return cast(Term(str(value), "i64"), format)


class Generator(random.Random):
    def constant(self, format):
        edge = 2 ** self.choice([7, 8, 15, 16, 31, 32, 63]) - self.choice([0, 1])
        size = self.choice([self.randrange(4), self.randrange(9), self.randrange(300), edge])
        return number(DTYPES["i64"].wrap(self.choice([size, size, -size])), format)

    def leaf(self, format):
        name, own = self.choice([*TILES.items(), *TILES.items(), *SCALARS.items()])
        return cast(Term(name, own), format)

    def second(self, format, depth):
        return (
            self.constant(format) if self.random() < 0.55 else self.integer(format, self.randrange(depth + 1))
        )

    def pair(self, format, depth):
        return self.sample([self.integer(format, depth), self.second(format, depth)], 2)

    def mask(self, format, depth):
        if depth and self.random() < 0.25:
            function = self.choice(["and", "or", "xor", "not", "min", "max", *COMPARISONS])
            return call(function, *(self.mask(format, depth - 1) for _ in range(1 + (function != "not"))))
        if self.random() < 0.1:
            return cast(self.integer(format, depth), "i1")
        return call(self.choice(COMPARISONS), *self.pair(format, depth))

    def reflected(self, format, depth):
        """An index mirrored at both ends of an axis, and then wrapped if it is negative."""
        last, zero = number(self.randrange(1, 200), format), number(0, format)
        index = call("sub", self.integer(format, depth), number(self.randrange(9), format))
        index = call("sub", last, call("abs", call("sub", last, call("abs", index))))
        return call("select", call("lt", index, zero), call("add", index, last), index)

    def integer(self, format, depth):
        if not depth:
            return self.leaf(format)
        kinds = {"unary": 6, "binary": 9, "division": 2, "select": 2, "convert": 3, "reflected": 0.5}
        depth -= 1
        match self.choices(list(kinds), list(kinds.values()))[0]:
            case "unary":
                return call(self.choice(UNARY), self.integer(format, depth))
            case "binary":
                return call(self.choice(BINARY), *self.pair(format, depth))
            case "division":
                return call(self.choice(DIVISIONS), self.integer(format, depth), self.second(format, depth))
            case "select":
                return call("select", self.mask(format, depth), *self.pair(format, depth))
            case "reflected":
                return self.reflected(format, depth // 2)
        source = self.choice(INTEGERS)
        value = self.mask(source, depth) if self.random() < 0.2 else self.integer(source, depth)
        return cast(cast(value, self.choice(FLOATS)) if self.random() < 0.25 else value, format)

    def program(self):
        return self.choice([self.integer, self.integer, self.mask])(
            self.choice(INTEGERS), self.randrange(2, 5)
        )


def source_of(programs):
    """A kernel that stores each program's values in a row."""
    values = {Term(name, format): (f"%{name}", name in TILES) for name, format in (TILES | SCALARS).items()}
    lines = []

    def emit(term):
        if term not in values:
            names, tiled = zip(*map(emit, term.operands)) if term.operands else ((), ())
            op = "tile.convert" if term.function == "convert" else f"tile.elementwise {term.function}"
            op = f"{op} {', '.join(names)}" if names else f"arith.constant {term.function}"
            values[term] = f"%v{len(values)}", any(tiled)
            type = f"!tile.reg<{WIDTH}x{term.format}>" if any(tiled) else term.format
            lines.append(f"{values[term][0]} = {op} : {type}")
        return values[term]

    for row, program in enumerate(programs):
        name, tiled = emit(cast(program, "i64"))
        if not tiled:
            lines.append(f"%all{row} = tile.splat {name} : !tile.reg<{WIDTH}xi64>")
        lines.append(f"%row{row} = arith.constant {row} : index")
        lines.append(f"tile.store {name if tiled else f'%all{row}'}, %out[%row{row}, %start] axes [1]")
    count, body = WIDTH * BLOCKS, "\n".join(lines)
    inputs = {name: TILES[name] for name in ("wide", "small", "byte")}
    views = ", ".join(f"%{name}s: !tile.view<{count}x{format}>" for name, format in inputs.items())
    loads = (f"%{x} = tile.load %{x}s[%start] axes [0] : !tile.reg<{WIDTH}x{f}>" for x, f in inputs.items())
    return f"""func.func @main({views}, %n: i32, %m: i64) -> !tile.view<{len(programs)}x{count}xi64> {{
      %count = arith.constant {count} : index
      %width = arith.constant {WIDTH} : index
      %out = host.alloc () : !tile.view<{len(programs)}x{count}xi64>
      tile.grid "programs" (%start) to (%count) step (%width) {{
        %lane = tile.iota 0 : !tile.reg<{WIDTH}xi32>
        %first = tile.convert %start : i32
        %position = tile.elementwise add %lane, %first : !tile.reg<{WIDTH}xi32>
        {" ".join(loads)}
        {body}
      }}
      func.return %out : !tile.view<{len(programs)}x{count}xi64>
    }}"""


def failing(programs, place, seed=0):
    """The programs that give other values than at the `tile` level, each with its first wrong one."""
    rng, count = np.random.default_rng(seed), WIDTH * BLOCKS
    wide = rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)
    wide[:16] = [x for bits in (7, 15, 31, 63) for x in (-(2**bits), 1 - 2**bits, 2**bits - 1, 2**bits - 2)]
    small = rng.integers(-9, 10, count).astype(np.int32)
    arguments = [wide, small, rng.integers(-128, 128, count).astype(np.int8), seed % 19 - 9, int(wide[-1])]
    source = source_of(programs)
    (wanted,), (found,) = run(source, arguments), run(source, arguments, place)
    firsts = (found != wanted).argmax(axis=1)
    rows = ((x, at, got[at], want[at]) for x, at, got, want in zip(programs, firsts, found, wanted))
    return {x: f"element {at} is {got}, not {want}" for x, at, got, want in rows if got != want}


def check(programs, place, seed=0):
    if wrong := failing(programs, place, seed):
        parts = list(dict.fromkeys(part for x in wrong for part in x.parts if part.format not in FLOATS))
        wrong |= failing(sorted(parts, key=lambda x: len(x.parts))[:200], place, seed)
        smallest = min(wrong, key=lambda x: len(x.parts))
        pytest.fail(f"the smallest of {len(wrong)} wrong programs is {smallest}: {wrong[smallest]}")


@pytest.mark.parametrize(
    ("place", "seed"),
    [
        *(("ptx", seed) for seed in range(KERNELS if THOROUGH else 1)),
        *(pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(KERNELS)),
    ],
)
def test_random_programs(place, seed):
    generator = Generator(seed)
    check([generator.program() for _ in range(PER_KERNEL)], place, seed)


def negated_magnitudes(format, leaf):
    size, two = call("abs", cast(Term(leaf, TILES[leaf]), format)), number(-2, format)
    negations = [call("neg", size), call("sub", two, size), call("mul", size, number(-1, format))]
    values = [*negations, *(call(function, negations[0], two) for function in ("min", "max"))]
    return [*values, *(call(relation, x, two) for x in values for relation in ("lt", "eq"))]


@pytest.mark.parametrize("place", ["ptx", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_comparisons_of_negated_magnitudes(place):
    """ptxas folds these wrongly if they are spelled with `abs`."""
    cases = [("i8", "byte"), ("i32", "small"), ("i32", "wide"), ("i64", "wide")]
    programs = [x for case in cases for x in negated_magnitudes(*case)]
    assert not re.search(r"\babs\.s", wl.compile(source_of(programs)).ptx)
    check(programs, place)
