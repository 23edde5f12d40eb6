"""A kernel evaluates each expression as often, and in the same order, as Python does."""

import collections
import dataclasses
import itertools
import random
import types

import numpy as np
import pytest

import warploom as wl


class Counter:
    """Plain Python's stand-in for an array with atomics."""

    value = 0

    def atomic_add(self, _, amount):
        self.value += amount
        return self.value - amount


def while_test(tick, out, n):
    while tick() < 5:
        out[0] += 1


def while_test_with_jumps(tick, out, n):
    while tick() < 9 and tick() < 99:
        if tick() == 2:
            continue
        if out[0] == 1:
            break
        out[0] += 1


def while_test_that_assigns(tick, out, n):
    k = 0

    def step():
        nonlocal k
        k += 2
        return k < n + 4

    while step():
        out[0] += k
    out[1] = k


def while_test_that_assigns_later(tick, out, n):
    k, seen = 0, [0]

    def step():
        if k > 1:
            seen[0] += k
        return k < n

    while step():
        k += 1
    out[0] = seen[0]


def augmented_subscripts(tick, out, n):
    out[tick()] += 10 + tick()
    pair = [[0], [0]]
    pair[[tick(), 1][1]][0] += tick()
    out[1] = pair[1][0]


def calls(tick, out, n):
    def digits(a, b=tick(), *, c=tick()):  # noqa: B008
        return 100 * a + 10 * b + c

    out[0] = [tick(), digits][1](tick(), c=tick())
    out[1] = digits(*[tick()], **{"b": tick()})


def decorators(tick, out, n):
    def adding(amount):
        return lambda function: lambda: 10 * function() + amount

    @adding(tick())
    @adding(tick())
    def value(default=tick()):  # noqa: B008
        return default

    out[0] = value()


def conditions(tick, out, n):
    out[0] = tick() < tick() < tick() < 0 < tick()
    out[1] = (tick() and tick()) or tick() or tick()
    out[2] = tick() if tick() > n else -tick()
    assert tick() >= 0, f"{tick()}"


def bounds_and_unpacking(tick, out, n):
    for k in range(tick(), tick() + n, tick()):
        out[0] += k
    out[tick() - 4], out[tick() - 4] = tick(), tick()
    for k in range(3):
        out[3] += (tick(), 7, 8)[k]


def iterators(tick, out, n):
    weights, numbers, squares = iter([1, 10, 100]), itertools.count(5), (k * k for k in range(1, 4))
    for _ in range(3):
        out[0] += next(weights) * n
    for _ in range(3):
        out[1] += next(numbers) + next(squares)


@dataclasses.dataclass
class Box:
    items: list


def containers(tick, out, n):
    box, queue, counts, table = Box([1]), collections.deque([1, 2, 3]), collections.Counter(a=1), np.zeros(1)
    for k in range(n):
        box.items[0] += k
        queue.rotate()
        counts["a"] *= 2
    for _ in range(3):
        table[0] += 1
        out[3] += int(table[0])
    out[0], out[1], out[2] = box.items[0], queue[1], counts["a"]


def returned_lists(tick, out, n):
    def pair(value):
        items = [1, 2]
        if value > 0:
            items[0] = value
            return items
        items[1] = value
        return items

    def added(items, value):
        if value == 0:
            return items
        items[0] += value
        return items

    out[0], out[1] = sum(pair(n)), sum(pair(-n))
    total = [1]
    added(added(total, n), tick())
    out[2] = total[0]


def chosen_lists(tick, out, n):
    changed, chosen = [1, 2], [0, 0]
    if n > 0:
        changed[0], chosen = n, changed
    current, following = [1, 2], [0, 0]
    for k in range(n):
        following[0], following[1] = current[1] + k, current[0]
        current, following = following, current
    out[0], out[1], out[2] = chosen[0], current[0], following[0]


class Slotted:
    __slots__ = ("items",)

    def __init__(self):
        self.items = [0]


def hidden_lists(tick, out, n):
    def count(calls=[0]):  # noqa: B006
        calls[0] += 1
        return calls[0]

    space, slotted, rotate = types.SimpleNamespace(items=[0]), Slotted(), collections.deque([1, 2, 3]).rotate
    for _ in range(n):
        space.items[0] += 1
        slotted.items[0] += 2
        out[2] += count()
        rotate()
    out[0], out[1], out[3] = space.items[0], slotted.items[0], rotate.__self__[0]


def distant_nonlocal(tick, out, n):
    total = 0

    def outer():
        def inner():
            nonlocal total
            total += n

        inner()

    outer()
    out[0] = total


def identity_and_membership(tick, out, n):
    flag = n > 0
    out[0] = (flag is True) + 2 * (flag is not False) + 4 * (flag is None) + 8 * (n is True)
    out[1] = isinstance(n, int) + 2 * (type(n / 2) is float) + 4 * isinstance(n, tuple)
    out[2] = (n in range(10**9, 0, -2)) + 2 * (n in range(1, 10**9, 2)) + 4 * (4 in (1, n))


def lazy_generators(tick, out, n):
    out[0] = n
    for k, value in enumerate(out[k] for k in range(3)):
        out[k + 1] = value + next(tick() for _ in range(5))


@pytest.mark.parametrize(
    "body",
    [
        while_test,
        while_test_with_jumps,
        while_test_that_assigns,
        while_test_that_assigns_later,
        augmented_subscripts,
        calls,
        decorators,
        conditions,
        bounds_and_unpacking,
        iterators,
        containers,
        returned_lists,
        chosen_lists,
        hidden_lists,
        distant_nonlocal,
        identity_and_membership,
        lazy_generators,
    ],
)
def test_as_in_python(body):
    @wl.kernel
    def kernel(counter, out, n):
        for _ in wl.grid(1):
            body(lambda: counter.atomic_add(0, 1), out, n)

    plain, wanted = Counter(), [0] * 4
    body(lambda: plain.atomic_add(0, 1), wanted, 4)
    kernel(counter := np.zeros(1, np.int32), out := np.zeros(4, np.int32), 4)
    assert (counter[0], out.tolist()) == (plain.value, wanted)


def iterator_in_a_run_time_loop(x, n):
    numbers = itertools.count()
    for _ in range(n):
        x[0] += next(numbers)


def set_in_a_run_time_branch(x, n):
    seen = set()
    if n > 9:
        seen.add(1)
    x[0] = len(seen)


def generator_that_would_stop_early(x, n):
    x[1] = any(x.atomic_add(0, 1) == 0 for _ in range(3))


def changing_a_chosen_list(x, n):
    evens, odds = [0], [0]
    for k in range(n):
        (odds if k % 2 else evens)[0] += k
    x[0] = evens[0]


def changing_what_was_chosen(x, n):
    first, second = {"k": 1}, {"k": 2}
    chosen = first if n else second
    first.update(k=7)
    x[0] = chosen["k"]


def changing_a_list_that_was_returned_early(x, n):
    def either(first, second):
        if n > 0:
            return first if n > 1 else second
        return [0]

    first = [x[1]]
    either(first, [2])[0] += 1
    x[0] = first[0]


def changing_a_source_that_was_chosen_again(x, n):
    first = [1]
    chosen = first if n > 0 else [2]
    first = first if n > 1 else [3]
    first[0] += 1
    x[0] = chosen[0]


def key_that_a_loop_adds(x, n):
    sums = {}
    for k in range(n):
        x[0] = sums["k"] = sums.get("k", 0) + k


def pythons_random_numbers(x, n):
    for _ in range(n):
        x[0] += random.randrange(9)


def dtype_in_numpys_position(x, n):
    x.store(0, x.load(0, 2).sum(0, np.int64))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (iterator_in_a_run_time_loop, "an iterator cannot advance"),
        (set_in_a_run_time_branch, "a set or a NumPy array cannot change"),
        (generator_that_would_stop_early, "this one writes memory"),
        (changing_a_chosen_list, "may be the same object"),
        (changing_what_was_chosen, "`chosen` may be the same object"),
        (changing_a_list_that_was_returned_early, "`first` may be the same object"),
        (changing_a_source_that_was_chosen_again, "`chosen` may be the same object"),
        (key_that_a_loop_adds, "the item 'k' of this dict is not assigned"),
        (pythons_random_numbers, "use wl.rand"),
        (dtype_in_numpys_position, "a dtype by keyword"),
    ],
)
def test_what_cannot_follow_python_is_refused(body, message):
    @wl.kernel
    def kernel(x, n):
        for _ in wl.grid(1):
            body(x, n)

    with pytest.raises(wl.CompileError, match=message):
        kernel(np.zeros(2, np.int32), 3)


@wl.kernel
def pick(x, rows, out):
    for i in wl.grid(rows.shape[0]):
        row = rows[i]
        out[i - rows.shape[0]].store(0, x[row].load(0, 4) + 100 * x[row, wl.arange(4)])
        out[i, 4] = x[row, row]


def test_negative_subscripts_count_from_the_end(run):
    x, rows, out = np.arange(16).reshape(4, 4), np.array([-1, 2, -4, -2], np.int32), np.zeros((4, 5), int)
    run(pick, x, rows, out)
    np.testing.assert_array_equal(out, np.c_[101 * x[rows], x[rows, rows]])


def test_a_subscript_before_the_start_fails():
    @wl.kernel
    def row_of(x, rows, ROW: wl.Const = None):
        for _ in wl.grid(1):
            rows.store(0, x[rows[0] if ROW is None else ROW].load(0, 1))

    x, rows = np.ones((4, 4), int), np.array([-5])
    with pytest.raises(wl.CheckError, match="before the start"):
        row_of(x, rows)
    with pytest.raises(wl.ArgumentError, match="before the start"):
        row_of(x, rows, -5)


def test_subscripts_that_cannot_be_negative_cost_nothing():
    @wl.kernel
    def kernel(x, rows):
        for i in wl.grid(x.shape[0]):
            for k in range(rows.shape[0]):
                row = rows[k]
                if 0 <= row < 9:
                    x[i // 2 + k].store(0, x[row].load(0, 4))

    text = kernel.compile(np.ones((4, 4)), np.zeros(2, np.int32)).ir("tile")
    assert "assert" not in text and "select" not in text


def test_a_wrapped_subscript_keeps_its_tma_loads():
    @wl.kernel
    def paged(a, b, pages, c):
        for i in wl.grid(c.shape[0], step=64):
            acc = 0.0
            for k in range(pages.shape[0]):
                acc += a.load((i, 64 * k), (64, 64)) @ b[pages[k]].load((0, 0), (64, 64))
            c.store((i, 0), acc)

    a, b = np.ones((64, 128), np.float16), np.arange(3, dtype=np.float16).repeat(4096).reshape(3, 64, 64)
    arguments = a, b, np.array([-1, 1], np.int32), (c := a[:, :64].copy())
    program = paged.compile(*arguments)
    assert program.ir("async").count("async_copy.load") >= 2
    program.interpret(*arguments, level="async")
    assert (c == 192).all()


def test_a_dict_gives_one_item_though_a_loop_adds_another():
    @wl.kernel
    def kernel(x, n, KEY: wl.Const):
        state = {"total": 1}
        for _ in range(n):
            state["doubled"] = state["total"] * 2
            state["total"] = state["doubled"] + 1
        x[0] = state.get(KEY)

    kernel[1](x := np.zeros(1, np.int32), 3, "total")
    assert x[0] == 15
    with pytest.raises(wl.CompileError, match="not assigned on every path"):
        kernel[1](x, 3, "doubled")
