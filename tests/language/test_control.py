"""Branches, loops and jumps mean what they mean in Python, so Python itself gives the right answers."""

import dataclasses
import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl


@wl.kernel
def tabulate(numbers, out, function: wl.Const):
    for i in wl.grid(numbers.shape[0]):
        out[i] = function(int(numbers[i]))


def branches(n):
    if n < 0:
        sign, size = -1, -n
    elif n == 0:
        sign, size = 0, 7
    else:
        sign, size = 1, n
    return sign * 100 + (size if size % 2 and not 3 < size <= 5 else size // 2) + (n > 2 or n in (-1, -3))


def loops(n):
    total = 0
    for i in range(n):
        for j in range(i, -2, -2):
            total += i * j
    for i in reversed(range(-3, n, 3)):
        total = total * 2 + i
    for i in range(0, 9, n | 1):
        total -= i
    return total


def collatz(n):
    steps, n = 0, abs(n) + 1
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def jumps(n):
    total = 0
    for i in range(12):
        if i % 3 == 0:
            continue
        if i > n:
            break
        else:
            step = i * i
        total += step
    return total


def early_returns(n):
    if n < -4:
        return 1000
    for i in range(2, n):
        for j in range(2, n):
            if i * j == n:
                return 10 * i + j
    while True:
        n += 5
        if n > 11:
            return -n


def do_while(n):
    while True:
        last = n
        n -= 4
        if n < 0:
            break
    return last


def unrolled_with_a_break(n):
    found = -1
    for position, bound in enumerate((0, 3, 8)):
        if n < bound:
            found = position
            break
    return found


def containers(n):
    sums, pair, table = [0, 0], (1, n), {"calls": 0}

    def count():
        table["calls"] += 1

    for i in range(n):
        sums[0] += i
        if i % 2:
            sums[1] -= 1
            count()
        pair = pair[1], pair[0] + pair[1]
    return sums[0] + 10 * sums[1] + 100 * pair[0] + 1000 * table["calls"]


@dataclasses.dataclass(frozen=True)
class Moments:
    count: int
    total: int

    def add(self, number):
        return Moments(self.count + 1, self.total + number) if number % 3 else self


def records(n):
    moments = Moments(0, 0)
    for i in range(n):
        moments = moments.add(i)
    return 100 * moments.count + moments.total


def nested_functions(n):
    total = 0

    def add(amount, times=2):
        nonlocal total
        total += amount * times

    for i in range(n):
        add(i)
    scale = functools.partial(lambda a, b: a * b, 3)
    return scale(total) + sum([k * n for k in range(4) if k != 2]) + max(n, 2, -n) + min([n, 0])


def fixed_loops(n):
    width = 1
    while width < 5:
        width *= 2
    weights, total = (3, 1, 4, 1, 5, 9, 2, 6), 0
    for i in range(width):
        total += weights[i] * n
    for i in range(3):
        last = i * n
    return total + last


def division(n):
    return (n // 2) * 10000 + (n % 2) * 1000 + (7 // (n | 1)) * 100 + (7 % (n | 1)) * 10 + divmod(n, -3)[0]


@pytest.mark.parametrize(
    "function",
    [
        branches,
        loops,
        collatz,
        jumps,
        early_returns,
        do_while,
        unrolled_with_a_break,
        containers,
        records,
        nested_functions,
        fixed_loops,
        division,
    ],
)
def test_python_meaning(run, function):
    numbers = np.array([-7, -3, -1, 0, 1, 4, 5, 6, 9, 13])
    out = np.zeros_like(numbers)
    run(tabulate, numbers, out, function)
    assert_array_equal(out, [function(int(n)) for n in numbers])


def test_a_number_becomes_a_tile(run):
    @wl.kernel
    def column_sums(x, out):
        for j in wl.grid(x.shape[1], step=8):
            total = 0.0
            for i in range(x.shape[0]):
                total += x.load((i, j), (8,))
            out.store(j, total)

    x, out = np.arange(60, dtype=np.float32).reshape(5, 12), np.zeros(12, np.float32)
    run(column_sums, x, out)
    assert_array_equal(out, x.sum(axis=0))


def test_a_branch_gives_tiles_and_a_temporary_may_change_its_shape(run):
    @wl.kernel
    def choose(x, out):
        for i in wl.grid(x.shape[0]):
            t = x.load((i, 0), (1, 4))
            if t.sum() > 10:
                t = x[i].load(0, 2)
                row = wl.concatenate([t, t])
            else:
                row = -x[i].load(0, 4)
            out[i].store(0, row)

    x = np.arange(8, dtype=np.int32).reshape(2, 4)
    out = np.zeros_like(x)
    run(choose, x, out)
    assert_array_equal(out, [[0, -1, -2, -3], [4, 5, 4, 5]])


def test_a_loop_is_unrolled_when_its_shapes_change(run):
    @wl.kernel
    def halve(x, out):
        t, n = x.load(0, 16), 16
        while n > 1:
            n //= 2
            t = t[:n] + t[n:]
        out.store(0, t)

    out = np.zeros(1, np.int32)
    run(halve, np.arange(16, dtype=np.int32), out)
    assert out[0] == 120


def test_and_does_not_evaluate_what_it_need_not(run):
    @wl.kernel
    def positive(x, out):
        for i in wl.grid(out.shape[0]):
            out[i] = i < len(x) and x[i] > 0

    out = np.ones(4, np.bool_)
    run(positive, np.array([1, -1], np.int32), out)
    assert_array_equal(out, [True, False, False, False])


def test_a_grid_of_programs(run):
    @wl.kernel
    def number(out, skipped):
        i, j = wl.program_id(0), wl.program_id(1)
        if i == skipped:
            return
        out = out[i]
        out[j] = 10 * i + j + 100 * wl.num_programs(1)

    out = np.zeros((3, 2), np.int32)
    run(number[3, 2], out, 1)
    assert_array_equal(out, [[200, 201], [0, 0], [220, 221]])
    run(number[lambda arguments: tuple(arguments["out"].shape)], out, -1)
    assert_array_equal(out[1], [210, 211])


def test_the_host_plan_loops_over_launches_and_swaps_arrays(run):
    @wl.kernel
    def smooth(x, y, rounds):
        for _ in range(rounds):
            for i in wl.grid(x.shape[0], step=4):
                y.store(i, x.load(i - 1, 4) + x.load(i + 1, 4))
            x, y = y, x

    x, y = np.zeros(9, np.int32), np.zeros(9, np.int32)
    x[4] = 1
    run(smooth, x, y, 3)
    assert_array_equal(y, [0, 1, 0, 3, 0, 3, 0, 1, 0])


def test_tile_work_outside_the_grid(run):
    @wl.kernel
    def weighted_sum(x, weights, total):
        total[0] = 0
        w = weights.load(0, 8) + wl.arange(8)
        for i in wl.grid(x.shape[0]):
            total.atomic_add(0, (x[i].load(0, 8) * w).sum())
        total[1] = 2 * total[0]

    x, weights, total = np.ones((5, 8), np.int32), np.ones(8, np.int32), np.full(2, 99, np.int32)
    run(weighted_sum, x, weights, total)
    assert_array_equal(total, [180, 360])


def test_a_kernel_returns_new_arrays(run):
    @wl.kernel
    def both(x, bias=None):
        doubled, count = wl.empty(x.shape, x.dtype), wl.empty(1, wl.i32, zeroed=True)
        for i in wl.grid(x.shape[0], step=4):
            doubled.store(i, 2 * x.load(i, 4) + (0 if bias is None else bias))
            count.atomic_add(0, 1)
        return doubled, count

    doubled, count = run(both, np.arange(10, dtype=np.float16))
    assert doubled.dtype == np.float16 and count == 3
    assert_array_equal(doubled, 2 * np.arange(10))
