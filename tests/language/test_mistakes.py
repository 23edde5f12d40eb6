"""A mistake gets the user's line and the remedy; assertions and prints work at every level."""

import inspect
import math
import re

import numpy as np
import pytest

import warploom as wl

OUTSIDE = np.ones(4)
MISTAKES = []


def mistake(message):
    """The kernel's line that ends in `# !` must be refused with this message."""
    return lambda function: MISTAKES.append(pytest.param(function, message, id=function.__name__))


@mistake("a tile's extent must be known when compiling.*wl.Const")
def run_time_shape(x, n):
    x.load((0, 0), (n, 4))  # !


@mistake(r"\(4,\) and \(4, 8\) do not broadcast.*keepdims")
def shapes_differ(x, n):
    t = x.load((0, 0), (4, 8))
    x.store((0, 0), t.max(axis=1) - t)  # !


@mistake(r"cannot multiply the shapes \(4, 8\) and \(4, 8\)")
def inner_extents_differ(x, n):
    x.load((0, 0), (4, 8)) @ x.load((0, 0), (4, 8))  # !


@mistake("has 2 axes and needs as many coordinates, not 1")
def too_few_coordinates(x, n):
    x.load(0, 4)  # !


@mistake("a coordinate must be an integer.*//")
def true_division(x, n):
    x.load((n / 2, 0), (4, 4))  # !


@mistake(r"`combine` must return a scalar i32 as item 1, but it returns a scalar f32; convert")
def combine_changes_a_dtype(x, n):
    wl.scan(lambda a, b: (a[0] + b[0], a[1] / b[1]), (x.load((0, 0), 8), wl.arange(8)), 0)  # !


@mistake(r"`combine` must return a scalar f32, but it returns a tile .* single elements")
def combine_changes_a_shape(x, n):
    t = x.load((0, 0), 8)
    wl.reduce(lambda a, b: a + b + t, t, 0)  # !


@mistake("`combine` must return a tuple of 2 values")
def combine_drops_an_item(x, n):
    wl.reduce(lambda a, b: a[0] + b[0], (x.load((0, 0), 8), wl.arange(8)), 0)  # !


@mistake("`combine` may only compute with scalars.*tile.gather")
def combine_reads_memory(x, n):
    wl.scan(lambda a, b: a + b * x[0, 0], x.load((0, 0), 8), 0)  # !


@mistake("wl.scan takes a function and then a tile")
def tile_before_combine(x, n):
    wl.scan(x.load((0, 0), 8), wl.maximum)  # !


@mistake("`k` is 9, but axis 1 of this tile has 8 elements; choose it from 1 to 8")
def k_beyond_the_axis(x, n):
    wl.topk(x.load((0, 0), (4, 8)), 9)  # !


@mistake("`k` must be known when compiling")
def run_time_k(x, n):
    wl.topk(x.load((0, 0), (4, 8)), n)  # !


@mistake("what wl.histogram counts must be a tile of integers")
def histogram_of_floats(x, n):
    wl.histogram(x.load((0, 0), 8), 4)  # !


@mistake("the indices must have as many axes as the tile")
def too_few_axes_of_indices(x, n):
    wl.take_along_axis(x.load((0, 0), (4, 8)), wl.arange(4), 1)  # !


@mistake("`count` is 5, but Philox gives 1 to 4")
def too_many_random_words(x, n):
    wl.rand(n, wl.arange(8), count=5)  # !


@mistake("needs one value.*wl.where")
def branch_on_a_tile(x, n):
    if x.load((0, 0), (4, 4)) > 0:  # !
        pass


@mistake(r"`t` is a tile of f32 in the shape \(8,\) on one path and .* \(4,\) on another through the branch")
def shape_depends_on_a_branch(x, n):
    t = wl.zeros(4)
    if n:
        t = wl.zeros(8)
    x.store((0, 0), t)  # !


@mistake("`last` is assigned only inside the loop at line")
def loop_may_not_run(x, n):
    for i in range(n):
        last = i
    x[0, 0] = last  # !


@mistake("`total` is changed inside the loop.*atomic")
def blocks_share_a_variable(x, n):
    total = 0
    for i in wl.grid(n):
        total += x[i, 0]  # !


@mistake("none can end it.*continue")
def break_out_of_a_grid(x, n):
    for i in wl.grid(n):  # !
        if i > 3:
            break


@mistake("give one wl.grid all the axes")
def nested_grids(x, n):
    for i in wl.grid(n):
        for j in wl.grid(n):  # !
            x[i, j] = 0


@mistake("a list cannot grow")
def list_grows(x, n):
    parts = []
    for i in range(n):  # !
        parts.append(i)


@mistake("the host must decide")
def grid_depends_on_data(x, n):
    for i in wl.grid(int(x[0, 0])):  # !
        x[i, 1] = 0


@mistake("would each repeat this load.*writes that array")
def load_cannot_sink(x, n):
    first = x[0].load(0, 4)  # !
    for i in wl.grid(n):
        x[i].store(0, x[i].load(0, 4) - first)


@mistake(r"launch the kernel as kernel\[grid\]")
def no_grid(x, n):
    x[wl.program_id(0), 0] = 0  # !


@mistake("wl.load is not for kernels; write x.load")
def triton_load(x, n):
    wl.load(x)  # !


@mistake("`store` has no `mask`; out-of-bounds elements need no mask")
def triton_mask(x, n):
    x.store((0, 0), wl.ones(4), mask=n > 0)  # !


@mistake("not a value or a pointer")
def pointer_arithmetic(x, n):
    x + wl.arange(4)  # !


@mistake("wl has no `float32`; write wl.f32")
def numpy_format(x, n):
    wl.zeros(4, wl.float32)  # !


@mistake("did you mean `maximum`")
def misspelling(x, n):
    wl.maximun(n, 1)  # !


@mistake("array from outside; pass it as an argument")
def captured_array(x, n):
    x.store((0, 0), wl.ones(4) * OUTSIDE)  # !


@mistake("a tile is immutable")
def assignment_to_a_tile(x, n):
    wl.zeros(4)[0] = 1  # !


@mistake("`gamma` does not take tiles")
def unknown_function(x, n):
    math.gamma(n)  # !


@mistake("ZeroDivisionError")
def python_raises(x, n):
    x[0, 0] = 1 // (x.ndim - 2)  # !


@mistake("needs three axes")
def static_assertion(x, n):
    assert x.ndim == 3, "needs three axes"  # !


@mistake("do not support this `try` statement")
def unsupported_statement(x, n):
    try:  # !
        x[0, 0] = n
    finally:
        pass


@mistake("a recursion must end on a wl.Const")
def recursion(x, n):
    def depth(m):
        return m and 1 + depth(m - 1)  # !

    x[0, 0] = depth(n) if n > 0 else 0


@mistake("atomics take 32 and 64 bits")
def rule_of_the_dialect(x, n):
    wl.empty(4, wl.i8).atomic_add(0, 1)  # !


@pytest.mark.parametrize(("function", "message"), MISTAKES)
def test_mistakes(function, message):
    lines, first = inspect.getsourcelines(function)
    line = first + next(number for number, text in enumerate(lines) if text.endswith("# !\n"))
    with pytest.raises(wl.CompileError, match=message) as caught:
        wl.kernel(function)(np.zeros((8, 8), np.float32), 2)
    assert str(caught.value).startswith(f"{__file__}:{line}:")


def test_a_helpers_mistake_names_its_caller():
    def helper(t):
        return t.reshape(3)

    @wl.kernel
    def caller():
        helper(wl.zeros(4))

    with pytest.raises(wl.CompileError, match=r"reshape\(3\)\n  called from .*test_mistakes.py:\d+$"):
        caller()


def test_tiles_exist_only_in_kernels():
    with pytest.raises(wl.CompileError, match="only inside kernels"):
        wl.zeros(4)
    assert (wl.cdiv(7, 2), wl.cdiv(-36, 5), wl.cdiv(7, -2), wl.next_power_of_2(33)) == (4, -7, -3, 64)


@wl.kernel
def careful(x):
    assert len(x) % 4 == 0, "the length must be a multiple of 4"
    for i in wl.grid(len(x), step=4):
        assert x.load(i, 4) >= 0
        if x[i] > 100:
            raise ValueError("too large")


def test_assertions(run):
    run(careful, np.arange(8))
    with pytest.raises(wl.ArgumentError, match="multiple of 4"):
        run(careful, np.arange(7))
    with pytest.raises(wl.CheckError, match=re.escape("x.load(i, 4) >= 0")):
        run(careful, np.arange(8) - 1, trap=False)
    with pytest.raises(wl.CheckError, match=r"test_mistakes.py:\d+.*too large"):
        run(careful, np.arange(8) + 100, trap=False)


def test_print(run, capfd):
    @wl.kernel
    def report(x):
        wl.print("row {} of", 3, x.shape, f"starts at {x[0]}")
        print("element", x.load(0, 2))

    run(report, np.array([41, 42], np.int32))
    lines = capfd.readouterr().out.splitlines()
    assert "row 3 of (2) starts at 41" in lines
    assert all(any(re.fullmatch(f".*element.*{number}", line) for line in lines) for number in (41, 42))


def columns(x):
    return x.shape[1]


@pytest.mark.parametrize("use", range(4))
def test_an_array_of_the_wrong_rank_is_an_argument_error(use):
    @wl.kernel
    def on_a_matrix(x, USE: wl.Const):
        if USE == 0:
            _, _ = x.shape
        elif USE == 1:
            columns(x)
        elif USE == 2:
            x.load((0, 0), (4, 4))
        else:
            x[0, 0] = 1

    with pytest.raises(wl.ArgumentError, match=r"test_mistakes.py:\d+"):
        on_a_matrix(np.zeros(4), use)
