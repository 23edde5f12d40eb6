"""A slice of rows that a kernel makes for itself is copied by TMA, which must not reach past its end."""

import re
from itertools import pairwise

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import async_copy
from warploom.dialects.builder import Builder
from warploom.dialects.reader import read
from warploom.interpreter import run as interpret

from ..support.kernels import run_on_cpu, run_on_gpu
from ..support.ptxas import assemble


@pytest.fixture(params=[run_on_cpu, pytest.param(run_on_gpu, marks=pytest.mark.gpu)])
def run(request):
    return request.param


def integers(*shape):
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(np.float16)


def cut_maps(kernel, *arguments, **keywords):
    return len(re.findall(r"tensor_map \S+ cut", kernel.compile(*arguments, **keywords).ir("async")))


@wl.kernel
def runs_of_rows(a, b, c, spans, SHIFT: wl.Const = 0, STEP: wl.Const = 1):
    for span in wl.grid(spans.shape[0]):
        rows = slice(spans[span, 0], spans[span, 1], STEP)
        c[rows].store((SHIFT, 0), a[rows].load((SHIFT, 0), (64, 32)) @ b.load((0, 0), (32, 64)))


SPANS = [(0, 3), (3, 3), (70, 60), (5, 75), (80, 89), (-9, 500)]


@pytest.mark.parametrize(
    ("spans", "rows", "shift", "step", "maps"),
    [
        (SPANS, 100, 0, 1, 2),
        (SPANS, 100, 8, 1, 2),
        (SPANS, 100, 2**31 - 70, 1, 2),  # Counted from the array's end, it would pass 32 bits.
        ([(0, 1), (1, 1)], 1, 0, 1, 2),  # The stride of a single row may be anything.
        (SPANS, 100, -8, 1, 0),  # A tensor map clips only the end of the slice.
        (SPANS, 100, 0, 2, 0),
    ],
)
def test_only_the_rows_of_each_run_change(run, spans, rows, shift, step, maps):
    a, b, spans = integers(rows, 32), integers(32, 64), np.array(spans, np.int32)
    c, expected = np.full((2, rows, 64), 77, np.float32)
    for start, end in spans:
        window = slice(max(shift, 0), shift + 64)
        expected[start:end:step][window] = a[start:end:step][window] @ b
    assert cut_maps(runs_of_rows, a, b, c, spans, shift, step) == maps
    run(runs_of_rows, a, b, c, spans, shift, step)
    np.testing.assert_array_equal(c, expected)


@wl.kernel
def grams(x, offsets):
    """For each sequence and head of a packed [tokens, heads, 128], the sum over its tokens of x' x."""
    c = wl.empty((x.shape[1], offsets.shape[0] - 1, 128, 128), wl.f32)
    for head, sequence in wl.grid(c.shape[:2]):
        own, acc = x[offsets[sequence] : offsets[sequence + 1], head], 0
        for k in range(0, own.shape[0], 32):
            acc += own.T.load((0, k), (128, 32)) @ own.load((k, 0), (32, 128))
        c[head, sequence].store((0, 0), acc)
    return c


def packed_sequences():
    x, offsets = integers(90, 2, 128), np.array([1, 41, 41, 46, 87], np.int32)
    x[:1] = x[87:] = np.nan
    sums = [np.einsum("thi,thj->hij", x[a:b], x[a:b]) for a, b in pairwise(offsets)]
    return (x, offsets), np.stack(sums, axis=1)


def test_what_follows_a_run_loads_as_zero(run):
    arguments, expected = packed_sequences()
    assert cut_maps(grams, *arguments) == 1
    np.testing.assert_array_equal(run(grams, *arguments), expected)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_cluster_does_not_share_runs_that_differ_among_its_blocks(arch):
    """Their coordinates are equal, and here so are their trip counts."""

    @wl.kernel
    def each_own(a, b, offsets):
        c = wl.empty((2, 128, 64), wl.f32)
        for i in wl.grid(2, cluster=2):
            own, acc = b[offsets[i] : offsets[i + 1]], 0
            for k in range(0, 64, 32):
                acc += a.load((0, k), (128, 32)) @ own.load((k, 0), (32, 64))
            c[i].store((0, 0), acc)
        return c

    a, b, offsets = integers(128, 64), integers(100, 64), np.array([0, 40, 100], np.int32)
    expected = [a[:, : end - start] @ b[start:end] for start, end in pairwise(offsets)]
    np.testing.assert_array_equal(run_on_cpu(each_own, a, b, offsets, arch=arch), expected)
    assemble(each_own.compile(a, b, offsets, arch=arch).ptx)


def test_runs_that_a_loop_moves_are_stored_in_order(run):
    """Each iteration's window is further on in its slice, but all are the same rows of the array."""

    @wl.kernel
    def overwrite(a, b, c):
        for _ in wl.grid(1):
            for i in range(0, 128, 64):
                c[64 - i :].store((i, 0), a.load((i, 0), (64, 32)) @ b.load((0, 0), (32, 64)))

    a, b, c = integers(128, 32), integers(32, 64), np.zeros((128, 64), np.float32)
    assert cut_maps(overwrite, a, b, c) == 0
    run(overwrite, a, b, c)
    np.testing.assert_array_equal(c, np.concatenate([np.zeros((64, 64)), a[64:] @ b]))


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        (r"cut \d", "cut 2", "any axis of its view but the last"),
        ("map<1x", "map<2x", "needs a 1 in front"),
        (r"cut \d", "", "a box of its view's rank"),
        ("banded", "banded across", "either `banded` or `across`"),
    ],
)
def test_malformed_maps_and_stores_are_refused(old, new, rule):
    with pytest.raises(wl.CompileError, match=rule):
        read(re.sub(old, new, grams.compile(*packed_sequences()[0]).ir("async")))


def test_a_box_before_the_start_of_a_cut_map_is_reported():
    arguments, _ = packed_sequences()
    module = read(grams.compile(*arguments).ir("async"))
    load = next(op for op in module.walk() if isinstance(op, async_copy.LoadOp))
    load.operands[1] = Builder.before(load).constant(3)
    with pytest.raises(wl.CheckError, match="of a cut map begins before its array"):
        interpret(module, arguments)
