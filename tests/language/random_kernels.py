"""Seeded random kernels: loops, branches and carried values, with reductions beside matmuls.

Every value is a small integer, so all levels must agree with NumPy exactly. The same text runs under NumPy,
with the classes below standing in for arrays and for `wl`.
"""

import itertools
import random
from types import SimpleNamespace

import ml_dtypes
import numpy as np

EXTENT = 136  # Of the square arrays: no tile divides it.

STATEMENTS = [
    "{t} += a.load((i, {k}), (M, K)) @ b.load(({k}, j), (K, N))",
    "{t} += a.load((i, {k}), (M, K)) @ b.load((j, {k}), (N, K)).T",
    "{t} = a.T.load((i, {k}), (M, K)) @ b.load(({k}, j), (K, N)) - small({u})",
    "{t} = small({t}) + small({u}).astype(wl.bf16) @ b.load(({k}, j), (N, N))",
    "{t} = a.load((i, {k}), (M, M)) @ small({u}).astype(wl.bf16)",
    "{t} = {t} * (r > 0) + (a.load((i, {k}), (M, K)) * 2) @ b.load(({k}, j), (K, N))",
    "{t} = small({u}) * small(r) + a.load((i + s, j + {k}), (M, N))",
    "{t} = wl.where({t} > c, {u}, i + wl.arange(M)[:, None] - wl.arange(N)).astype(wl.f32)",
    "{t} = small({u}).cumsum(axis=1)",
    "{t}, {u} = {u}, small({t}) - r",
    "r = wl.maximum(r - 3, {t}.max(axis=1, keepdims=True))",
    "r = small(r) + small({t}).sum(axis=1, keepdims=True)",
    "c = small({t}).sum(axis=0, keepdims=True)",
    "s = int(small({t}).sum()) % 4",
    "s = (s + i // M + j // N + 1) % 4",
    "side.store((i, j), {t})",
]
CONDITIONS = ["s % 2 == 0", "n > s", "i > j", "{k} > 0", "r.max() > 20"]
BOUNDS = ["n * K", "s * K", "2 * K", "i // 2"]


def _block(choose, depth, counters):
    lines = []
    for _ in range(choose.randint(2, 4) if depth == 0 else choose.randint(1, 2)):
        t, u = choose.sample(["x", "y"], 2)
        names = {"t": t, "u": u, "k": choose.choice(counters[-2:] or ["0", "K"])}
        kind = choose.choice(["plain"] * (1 + 2 * depth) + ["for", "for", "if", "while"] * (depth < 2))
        if kind == "plain":
            lines.append(choose.choice(STATEMENTS).format(**names))
            continue
        counter, condition = f"k{depth}", choose.choice(CONDITIONS).format(**names)
        body = _block(choose, depth + 1, counters if kind == "if" else [*counters, counter])
        if kind == "if":
            lines += [f"if {condition}:", *_indented(body)]
            if choose.random() < 0.5:
                lines += ["else:", *_indented(_block(choose, depth + 1, counters))]
        elif kind == "for":
            if choose.random() < 0.2:
                body += [
                    f"if {condition}: {choose.choice(['break', 'continue'])}",
                    *_block(choose, 2, [counter]),
                ]
            lines += [f"for {counter} in range(0, {choose.choice(BOUNDS)}, K):", *_indented(body)]
        else:
            lines += [f"{counter} = 0", f"while {counter} < s * K:", *_indented([*body, f"{counter} += K"])]
    return lines


def _indented(lines):
    return [f"    {line}" for line in lines]


def generate(seed):
    """The text of a function `random_kernel(a, b, out, side, n)`, and the overrides to compile it with."""
    choose = random.Random(seed)
    shape = choose.choice([64, 64, 128, 48]), choose.choice([32, 64, 40]), choose.choice([16, 32, 64])
    body = [
        "x, y = wl.zeros((M, N), wl.f32), b.load((i, j), (M, N)).astype(wl.f32)",
        "r, c, s = wl.zeros((M, 1), wl.f32), wl.zeros((1, N), wl.f32), n",
        *_block(choose, 0, []),
        "out.store((i, j), x + 2 * y + r + c + s)",
    ]
    lines = [
        "M, N, K = {}, {}, {}".format(*shape),
        "small = lambda t: wl.clip(t, -4, 4)",
        "for i, j in wl.grid(out.shape, step=(M, N)):",
        *_indented(body),
    ]
    overrides = choose.choice([{}, {"blocks": 1}, {"blocks": 2, "stages": 2}, {"blocks": 2, "cluster": 2}])
    return "\n".join(["def random_kernel(a, b, out, side, n):", *_indented(lines), ""]), overrides


def arguments(seed):
    numbers = np.random.default_rng(seed)
    a, b = (numbers.integers(-2, 3, (EXTENT, EXTENT)).astype(ml_dtypes.bfloat16) for _ in range(2))
    return [a, b, *(np.full((EXTENT, 56), np.nan, np.float32) for _ in range(2)), seed % 3 + 1]


class Plain:
    """A view, in NumPy."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    @property
    def T(self):
        return Plain(self.array.T)

    def _window(self, at, shape):
        return self.array[at[0] : at[0] + shape[0], at[1] : at[1] + shape[1]]

    def load(self, at, shape):
        part = self._window(at, shape).astype(np.float64)
        return np.pad(part, [(0, whole - held) for whole, held in zip(shape, part.shape)])

    def store(self, at, tile):
        part = self._window(at, tile.shape)
        part[...] = tile[: part.shape[0], : part.shape[1]]


def run_in_numpy(text, values):
    def grid(extents, step):
        return itertools.product(*map(range, (0, 0), extents, step))

    wl = SimpleNamespace(**vars(np) | {"f32": np.float64, "bf16": np.float64, "grid": grid})
    exec(text.replace("x += ", "x = x + ").replace("y += ", "y = y + "), names := {"wl": wl})
    names["random_kernel"](*(Plain(x) if isinstance(x, np.ndarray) else x for x in values))
