"""Seeded random programs, compiled and compared with the graph interpreter."""

import math
from itertools import chain

import numpy as np
import pytest

import warploom as wl
from warploom.passes.graph.fusion.axes import flattened, merge_axes
from warploom.passes.graph.scheduling import joining, plain, splitting
from warploom.passes.graph.scheduling.steps import Schedule

from ..support.graphs import PLACES, THOROUGH, agree
from .test_schedules import scheduling

SEEDS = range(400 if THOROUGH else 24)
EXTENTS = [1, 2, 3, 4, 6, 8, 12, 17, 24, 40, 70]
MAX_ELEMENTS = 20000


class Writer:
    """Writes a NumPy function one step at a time, running each on arrays to learn its shape."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.arguments, self.values, self.steps = [], [], []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def argument(self, shape):
        array = self.random.standard_normal(shape).astype(self.dtype)
        if self.random.random() < 0.3:
            array = np.asfortranarray(array) if array.ndim else array
        self.arguments.append(array)
        self.steps.append((None, [len(self.arguments) - 1]))
        self.values.append(array)
        return len(self.values) - 1

    def partner(self, shape):
        """An earlier value of this shape, or a new argument that broadcasts to it."""
        alike = [k for k, value in enumerate(self.values) if value.shape == shape]
        if self.random.random() < 0.6:
            return self.pick(alike)
        return self.argument(tuple(self.pick([n, n, 1]) for n in shape[self.random.integers(len(shape)) :]))

    def factorised(self, size):
        shape = []
        while size > 1 and len(shape) < 3:
            shape.append(self.pick([n for n in range(2, size + 1) if size % n == 0]))
            size //= shape[-1]
        return (*shape, size)

    def choose(self, source):
        shape = self.values[source].shape
        axis = int(self.random.integers(len(shape)))
        order, new = self.random.permutation(len(shape)).tolist(), self.factorised(math.prod(shape))
        start, step, width = int(self.random.integers(shape[axis])), self.pick([1, 1, 2]), self.pick(EXTENTS)
        part = (slice(None),) * axis + (slice(start, None, step),)
        pads = [(self.pick([0, 1, 3]), self.pick([0, 2])) for _ in shape]

        def softmax(x):
            powers = np.exp(x - x.max(axis=axis, keepdims=True))
            return powers / powers.sum(axis=axis, keepdims=True)

        unary = [
            np.tanh,
            lambda x: np.maximum(x, -0.5),
            lambda x: x * 0.5 + 0.25,
            lambda x: x.transpose(order),
            lambda x: x.reshape(new),
            lambda x: x[part],
            lambda x: np.pad(x, pads, constant_values=0.5),
            lambda x: np.broadcast_to(x, (2, *shape)),
            lambda x: x.mean(axis=axis, keepdims=True),
            lambda x: x.max(axis=axis, keepdims=len(shape) == 1),
            lambda x: x - x.mean(axis=tuple(order[:2]), keepdims=True),
            lambda x: x / np.sqrt((x * x).mean(axis=axis, keepdims=True) + 1),
            lambda x: np.cumsum(x, axis=axis) * 0.25,
            lambda x: np.tril(x) if len(shape) > 1 else x,
            softmax,
            softmax,
        ]
        match self.pick(["unary"] * 4 + ["binary", "binary", "join", "matmul", "matmul"]):
            case "unary":
                return self.pick(unary), [source]
            case "binary":
                return self.pick([np.add, np.multiply, np.maximum]), [source, self.partner(shape)]
            case "join":
                return lambda x: np.concatenate([x, x[part] * 2], axis=axis), [source]
        fitting = [k for k, x in enumerate(self.values) if x.ndim == 2 and x.shape[0] == shape[-1]]
        reuse = fitting and self.random.random() < 0.4
        other = (
            self.pick(fitting)
            if reuse
            else self.argument((*shape[:-2][self.pick([0, 9]) :], shape[-1], width))
        )
        return lambda x, y: (x @ y) * shape[-1] ** -0.5, [source, other]

    def write(self, length):
        last = self.argument(tuple(self.pick(EXTENTS[:-1]) for _ in range(self.pick([2, 2, 3]))))
        for _ in range(length):
            source = last if self.random.random() < 0.8 else int(self.random.integers(len(self.values)))
            function, operands = self.choose(source)
            value = function(*(self.values[k] for k in operands))
            if value.size <= MAX_ELEMENTS and value.ndim <= 5:
                self.steps.append((function, operands))
                self.values.append(value)
                last = len(self.values) - 1
        results = [last, *self.random.integers(len(self.values), size=self.pick([0, 0, 1, 2]))]

        def program(*arguments):
            values = []
            for function, operands in self.steps:
                values.append(
                    function(*(values[k] for k in operands)) if function else arguments[operands[0]]
                )
            return tuple(values[k] for k in results)

        return program


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, place):
    _check_random_graph(seed, place)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_under_a_random_schedule(seed, place, monkeypatch):
    """Any rewrite and any tiling must be right, also those that the cost model would not choose here."""
    _schedule_at_random(seed, monkeypatch)
    _check_random_graph(seed + 1000, place)


class RowWriter(Writer):
    """Chains of scans and statistics with several results, which fusion leaves in separate kernels."""

    def choose(self, source):
        shape = self.values[source].shape
        axis, other = (self.pick([-1, int(self.random.integers(len(shape)))]) for _ in range(2))
        steps = [
            lambda x: np.cumsum(x, axis=axis) * 0.25,
            lambda x: np.tanh(np.cumsum(x, axis=axis)) + x,
            lambda x: x - x.mean(axis=axis, keepdims=True),
            lambda x: x / np.sqrt((x * x).mean(axis=axis, keepdims=True) + 1),
            lambda x: (x - x.max(axis=axis, keepdims=True)).mean(keepdims=True),
            lambda x: x.max(axis=other, keepdims=True),
        ]
        return (self.pick(steps), [source]) if self.random.random() < 0.6 else super().choose(source)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_with_every_join_made(seed, place, monkeypatch):
    _schedule_at_random(seed, monkeypatch)
    monkeypatch.setattr(joining, "is_quicker", lambda *_: True)
    _check_random_graph(seed + 2000, place, RowWriter)


def _schedule_at_random(seed, monkeypatch):
    random = np.random.default_rng(seed)

    def any_tiling(work, target, guesses):
        choices = [x for x in plain.choices(work, target) if guesses or not x.whole]
        choice = choices[random.integers(len(choices))]
        return choice, plain.seconds(work, choice, target)

    def any_schedule(kernel, search, rewrites):
        shaped = flattened(merge_axes(kernel))
        split = splitting.split(shaped, int(random.choice([4, 16])), search.sample, search.temporaries)
        found = chain(search._first_tried(kernel), search._staged(kernel), filter(None, [split]))
        found = list(found) if rewrites and not kernel.splits else []
        if not found or random.random() < 0.1:
            return search.best(kernel, 0)
        staged = found[random.integers(len(found))]
        return Schedule.joining(any_schedule(x, search, rewrites - 1) for x in (*staged.earlier, staged.last))

    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")
    monkeypatch.setattr(plain, "best", any_tiling)
    monkeypatch.setattr(
        scheduling, "for_any_size", lambda x, search, _: any_schedule(x, search.cautious(), 2)
    )


def _check_random_graph(seed, place, kind=Writer):
    writer = kind(seed, np.float16 if seed % 3 == 0 else np.float32)
    program = writer.write(3 + seed % 10)
    unknown = 0.6 * (seed % 2)  # The share of extents that are `?`. Only a fixed 1 broadcasts.
    specs = [
        wl.TensorSpec([None if n > 1 and writer.random.random() < unknown else n for n in x.shape], x.dtype)
        for x in writer.arguments
    ]
    agree(wl.trace(program, *specs), *writer.arguments, place=place, exact=seed % 7 == 0)


def _index(random, loops):
    """An affine expression, as text that is also Python but for its divisions."""
    a, b = (f"d{k}" for k in random.integers(len(loops), size=2))
    forms = [a] * 5 + [
        f"{a} + {b}",
        f"{a} * 2 + {b}",
        f"{a} * 3 + 1",
        f"{a} floordiv 2",
        f"({a} + {b}) mod 3",
    ]
    forms += ["1", f"{loops[int(a[1])] - 1} - {a}"]
    return forms[random.integers(len(forms))]


def _operand(random, loops):
    """A random map, and the smallest shape that it fits."""
    indices = [_index(random, loops) for _ in range(random.integers(0, 4))]
    grid = {f"d{k}": axis for k, axis in enumerate(np.indices(loops))}
    return indices, [
        int(np.max(eval(x.replace("floordiv", "//").replace("mod", "%"), grid))) + 1 for x in indices
    ]


UPDATES = [
    "%r = arith.addi %out, %p : i32",
    "%r = arith.maxsi %p, %out : i32",
    "%r = arith.subi %p, %b : i32",
    "%t = arith.addi %out, %out : i32\n %r = arith.xori %t, %p : i32",
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_maps(seed, place):
    """Any maps on inputs and on the output, with bodies that do and do not care about the order."""
    random = np.random.default_rng(seed)
    loops = [int(random.choice([1, 2, 3, 5, 9])) for _ in range(random.integers(1, 5))]
    names = [f"d{k}" for k in range(len(loops))]
    order = random.permutation(len(loops))
    operands = [
        ([names[k] for k in order], [loops[k] for k in order]),
        _operand(random, loops),
        _operand(random, loops),
    ]
    maps = ", ".join(f"affine_map<({', '.join(names)}) -> ({', '.join(indices)})>" for indices, _ in operands)
    a, b, c = (f"tensor<{''.join(f'{n}x' for n in shape)}i32>" for _, shape in operands)
    kinds = ", ".join('"parallel"' if name in operands[2][0] else '"reduction"' for name in names)
    source = f"""
    func.func @f(%x: {a}, %y: {b}, %z: {c}) -> {c} {{
      %result = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
          ins(%x, %y : {a}, {b}) outs(%z : {c}) {{
      ^bb0(%a: i32, %b: i32, %out: i32):
        %p = arith.muli %a, %b : i32
        {UPDATES[seed % len(UPDATES)]}
        linalg.yield %r : i32
      }} -> {c}
      return %result : {c}
    }}"""
    agree(
        source, *(np.asarray(random.integers(-9, 9, shape), np.int32) for _, shape in operands), place=place
    )
