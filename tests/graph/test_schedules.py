"""Every candidate schedule is right, and the cost model takes the ones that fill the card."""

import importlib
import re

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import tile
from warploom.dialects.builder import integer_of
from warploom.passes.graph.fusion.axes import merge_axes
from warploom.passes.graph.scheduling import plain, splitting, staging
from warploom.passes.graph.scheduling.parts import taken_apart
from warploom.passes.graph.scheduling.steps import Schedule
from warploom.passes.graph.scheduling.vectors import with_a_row

from ..support.graphs import PLACES, agree, assert_close, kernels, normal, run, tiled
from .test_fusion import BF16, F16, F32, attend, buffers, layer_norm, ops, rms_norm, softmax, specs

scheduling = importlib.import_module("warploom.passes.graph.scheduling.schedule")
everywhere = pytest.mark.parametrize("place", PLACES)


@pytest.fixture
def force(monkeypatch):
    """Apply a rewrite wherever it can be, whatever it costs. Gives the kernels that it applied to."""
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")

    def forcing(rewrite):
        applied = []

        def choose(kernel, search, _):
            search, staged = search.cautious(), rewrite(kernel, search)
            applied.extend([kernel] * bool(staged))
            return Schedule.joining(
                search.best(x, 0) for x in ([*staged.earlier, staged.last] if staged else [kernel])
            )

        monkeypatch.setattr(scheduling, "for_any_size", choose)
        return applied

    return forcing


def in_pieces_of(length):
    return lambda kernel, search: splitting.split(
        merge_axes(kernel), length, search.sample, search.temporaries
    )


def masked(s):
    return np.where(np.tril(np.ones_like(s, dtype=bool), 100), s / 5, -np.inf)


SPLIT = {
    "columns": (lambda x, y: (x * y).sum(axis=0), [(300, 70)] * 2, F32),
    "several axes": (lambda x: x.max(axis=(0, 2, 3)), [(5, 3, 9, 21)], F32),
    "softmax": (softmax, [(3, 333)], F32),
    "softmax down columns": (lambda x: softmax(x, 0), [(333, 40)], F16),
    "variance far from zero": (lambda x: layer_norm(x + 100), [(3, 333)], F32),
    "variance over two axes": (lambda x: x.var(axis=(0, 2)), [(7, 5, 100)], F32),
    "argmax": (lambda x: np.floor(x).argmax(axis=1), [(3, 333)], F32),
    "argmin with NaNs": (lambda x: np.log(x + 2.5).argmin(axis=0), [(333, 9)], F32),
    "a mean of row statistics": (lambda x: np.log(np.exp(x).sum(axis=1)).mean(), [(333, 20)], F32),
    "cumsum": (lambda x: np.cumsum(x * 2, axis=1) + 1, [(3, 333)], F32),
    "cumsum down columns": (lambda x: np.cumsum(x, axis=0), [(333, 40)], F32),
    "vector times matrix": (lambda x, g, w: rms_norm(x, g) @ w, [(1, 333), (333,), (333, 40)], F16),
    "matmul": (np.matmul, [(20, 333), (333, 24)], F32),
    "one query": (attend(lambda s: s / 5), [(3, 1, 32), (3, 333, 32), (3, 333, 48)], F16),
    "masked attention": (attend(masked), [(2, 70, 32), (2, 333, 32), (2, 333, 48)], F16),
}


@everywhere
@pytest.mark.parametrize("name", SPLIT)
def test_split_reductions_and_scans_are_right(name, place, force):
    function, shapes, dtype = SPLIT[name]
    applied, arrays = force(in_pieces_of(128)), normal(*shapes, dtype=dtype)
    agree(wl.trace(function, *arrays), *arrays, place=place)
    assert applied


@everywhere
@pytest.mark.parametrize("length", [0, 1, 128, 300])
@pytest.mark.parametrize(
    "function", [softmax, layer_norm, lambda x: np.cumsum(x, axis=1), lambda x: x.sum(axis=1)]
)
def test_split_rows_of_unknown_length(function, length, place, force):
    applied = force(in_pieces_of(128))
    agree(wl.trace(function, *specs((None, None), dtype=F32)), *normal((3, length)), place=place)
    assert applied


STAGED = {
    "operand": (staging.with_operands_stored, lambda a, b: np.tanh(a) @ b, [(20, 24), (24, 520)]),
    "vector": (
        staging.with_shared_values_stored,
        lambda x, g, w: rms_norm(x, g) @ w.T,
        [(1, 90), (90,), (70, 90)],
    ),
    "statistics": (staging.with_reductions_stored, softmax, [(30, 70)]),
    "statistics of statistics": (
        staging.with_reductions_stored,
        lambda x: softmax(x.sum(axis=0)),
        [(30, 70)],
    ),
    "inner matmul": (
        staging.with_reductions_stored,
        lambda a, b, c: np.tanh(a @ b / 8) @ c,
        [(70, 50), (50, 90), (90, 40)],
    ),
    "batch innermost": (
        staging.with_operands_stored,
        lambda a, b: a.transpose(2, 1, 0) @ b,
        [(40, 30, 8), (8, 40, 24)],
    ),
    "odd rows in a batch": (staging.with_operands_stored, np.matmul, [(3, 30, 131), (131, 40)]),
    "concatenation": (
        lambda kernel, _: next(taken_apart(kernel), None),
        lambda a, b: np.tanh(np.concatenate([a * 2, b], 1)),
        [(30, 64), (30, 1)],
    ),
    "equal parts": (
        lambda kernel, _: next((x for x in taken_apart(kernel) if not x.earlier), None),
        lambda a, b: np.concatenate([a, np.tanh(a), b, a * 2], 1) + 1,
        [(30, 3), (30, 6)],
    ),
    "odd K": (staging.with_operands_stored, lambda a, b: a @ b.T, [(70, 131), (50, 131)]),
    "all odd": (staging.with_operands_stored, lambda a, b: a[:, 1:] @ b, [(71, 132), (131, 93)]),
}


@everywhere
@pytest.mark.parametrize("name", STAGED)
def test_staged_parts_are_right(name, place, force):
    rewrite, function, shapes = STAGED[name]
    applied, arrays = (
        force(lambda kernel, search: rewrite(kernel, search.temporaries)),
        normal(*shapes, dtype=F16),
    )
    agree(wl.trace(function, *arrays), *arrays, place=place)
    assert applied


def test_a_value_with_several_sources_is_stored_before_it_is_gathered():
    arrays = [*specs(*[(2**22,)] * 3), wl.TensorSpec((2**23,), np.int32)]
    module = tiled(wl.trace(lambda x, y, z, at: (x * y + z)[at], *arrays))
    assert len(kernels(module)) == 2 and len(ops(tile.GatherOp, module)) == 1


def test_a_few_gathered_elements_are_computed_where_they_are_wanted():
    arrays = [*specs(*[(2**22,)] * 3), wl.TensorSpec((2**10,), np.int32)]
    assert len(kernels(tiled(wl.trace(lambda x, y, z, at: (x * y + z)[at], *arrays)))) == 1


@everywhere
@pytest.mark.parametrize(("queries", "keys", "head"), [(3, 200, 80), (8, 300, 64)])
def test_a_few_queries_are_the_columns_of_the_mmas(queries, keys, head, place):
    arrays = normal((2, queries, head), (2, keys, head), (2, keys, head), dtype=F16)
    source = wl.trace(attend(lambda s: s / 8), *arrays)
    agree(source, *arrays, place=place)
    assert set(re.findall(r"wgmma.* : !tile.reg<\d+x(\d+)x", wl.compile(source).ir("async"))) == {"8"}


@everywhere
@pytest.mark.parametrize("length", [128, 1024])
def test_one_query_on_tensor_cores(length, place, force):
    def rewrite(kernel, search):
        widened = with_a_row(kernel, search.temporaries, exact=False)
        return widened and (in_pieces_of(length)(widened.last, search) or widened)

    applied, arrays = force(rewrite), normal((3, 1, 64), (3, 333, 64), (3, 333, 64), dtype=F16)
    agree(wl.trace(attend(lambda s: s / 8), *arrays), *arrays, place=place)
    assert applied


@pytest.mark.parametrize("place", [*PLACES, "ptx"])
@pytest.mark.parametrize("dtype", [F32, np.int64])
@pytest.mark.parametrize("shape", [(2, 700), (None, None)])
def test_a_scan_across_blocks_in_one_pass(shape, dtype, place, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")
    for name, value in [("BYTES", 64 * np.dtype(dtype).itemsize), ("SLOWDOWN", 1e-3), ("SECONDS", 0)]:
        monkeypatch.setattr(plain, f"LOOK_BACK_{name}", value)
    source = wl.trace(lambda x: np.cumsum(x, axis=1) + 1, *specs(shape, dtype=dtype))
    assert any(isinstance(op, tile.AtomicLoadOp) for op in tiled(source).walk())
    agree(source, (normal((2, 700))[0] * 2**40).astype(dtype), place=place)


@pytest.mark.gpu
@pytest.mark.parametrize(("slowdown", "launches"), [(plain.LOOK_BACK_SLOWDOWN, 1), (3, 2)])
def test_a_long_scan_is_right_and_repeats_bit_for_bit(slowdown, launches, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")
    monkeypatch.setattr(plain, "LOOK_BACK_SLOWDOWN", slowdown)
    (x,) = normal(1 << 24)
    source = wl.trace(np.cumsum, x)
    (first,), (second,) = (run(source, [x], "gpu") for _ in range(2))
    assert len(kernels(tiled(source))) == launches and (first == second).all()
    assert_close(first, np.cumsum(x, dtype=np.float64).astype(F32))


@everywhere
@pytest.mark.parametrize("name", ["columns", "softmax", "matmul", "masked attention"])
def test_split_applies_to_any_reduction(name, place):
    function, shapes, dtype = SPLIT[name]
    source = wl.trace(function, *(arrays := normal(*shapes, dtype=dtype)))
    assert [len(kernels(tiled(source, split=x, exact=name == "matmul"))) > 1 for x in (1, 3)] == [False, True]
    agree(source, *arrays, place=place, split=3)


def test_a_split_that_cannot_apply_is_refused():
    with pytest.raises(wl.CompileError, match="split is 2, but the program has no reduction"):
        tiled(wl.trace(np.exp, *specs((100, 100))), split=2)


def blocks(grid):
    return np.prod([-(-integer_of(x) // integer_of(step)) for x, step in zip(grid.extents, grid.steps)])


WIDE = {
    "norm, then matrix times vector": (
        lambda x, g, w: rms_norm(x, g) @ w.T,
        [(1, 4096), (4096,), (32000, 4096)],
    ),
    "column sums": (lambda x: x.sum(axis=0), [(65536, 256)]),
    "few long rows": (layer_norm, [(4, 1 << 22)]),
    "one long cumsum": (np.cumsum, [(1 << 24,)]),
    "argmax of one row": (np.argmax, [(1 << 24,)]),
    "one query": (attend(lambda s: s / 8), [(8, 1, 128), (8, 16384, 128), (8, 16384, 128)]),
    "a thin matmul in f32": (
        lambda a, b: a.astype(F32) ** 3 @ b.astype(F32) ** 3,
        [(64, 1 << 18), (1 << 18, 64)],
    ),
}


@pytest.mark.parametrize("name", WIDE)
def test_large_inputs_are_read_by_many_blocks(name):
    function, shapes = WIDE[name]
    assert max(map(blocks, kernels(tiled(wl.trace(function, *specs(*shapes, dtype=BF16)))))) >= 100


def test_large_unaligned_operands_are_padded_and_small_ones_are_not():
    large, small = (tiled(wl.trace(lambda a, b: a @ b.T, *specs(x, x))) for x in [(4096, 3001), (64, 31)])
    assert sorted(buffers(large)) == [(4096, 3008), (4096, 3008), (4096, 4096)]
    assert buffers(small) == [(64, 64)]


@everywhere
def test_small_independent_kernels_share_a_launch(place):
    arrays = normal((3000,), (40, 50), (7, 9, 33), (2000, 2), (5000,))
    source = wl.trace(lambda *xs: tuple(x * 2 + 1 for x in xs), *arrays)
    assert len(kernels(module := tiled(source))) == 1 and len(ops(tile.StoreOp, module)) == 5
    agree(source, *arrays, place=place)


def test_elementwise_work_on_odd_rows_moves_whole_vectors():
    program = wl.compile(wl.trace(lambda x: x + 1, wl.TensorSpec((8, 1000003), F32)))
    assert "ld.global.v4" in program.ptx


@everywhere
def test_a_softmax_of_gathered_elements_gathers_them_once(place):
    def function(table, positions):
        powers = np.exp((x := table[positions]) - x.max())
        return powers / powers.sum()

    large = wl.trace(function, wl.TensorSpec((2**24,), F32), wl.TensorSpec((2**23,), np.int64))
    gathers = [any(isinstance(op, tile.GatherOp) for op in grid.walk()) for grid in kernels(tiled(large))]
    assert sum(gathers) == 1
    arrays = *normal((50000,)), np.random.default_rng(0).integers(50000, size=200000)
    agree(wl.trace(function, *arrays), *arrays, place=place)


@everywhere
def test_column_sums_of_a_softmax_down_the_columns(place):
    """The sums may be taken in pieces of rows, but the softmax needs all the rows."""

    def function(x):
        powers = np.exp(x - x.max(0, keepdims=True))
        weights = powers / powers.sum(0, keepdims=True)
        return weights, (weights * weights).sum(0)

    (x,) = normal((5000, 6))
    agree(wl.trace(function, x), x, place=place)


def test_rows_too_long_for_a_tile_leave_their_column_sums_to_another_kernel():
    def function(x, labels, words):
        chosen = (labels == words).astype(F32)
        slope = (chosen - np.exp(x.astype(F32)) * chosen.sum(1, keepdims=True)).astype(x.dtype)
        return slope, slope.astype(F32).sum(0)

    def stores(width):
        specs = [((8192, width), np.float16), ((8192, 1), np.int32), ((1, width), np.int32)]
        grids = kernels(tiled(wl.trace(function, *(wl.TensorSpec(*x) for x in specs))))
        return max(sum(isinstance(op, tile.StoreOp) for op in grid.walk()) for grid in grids)

    assert (stores(2048), stores(50304)) == (2, 1)


@pytest.mark.parametrize("shape", [(5, 7, 3), (64, 784, 128), (2, 3, 500_001), (None, 49, 96)])
def test_no_tiling_beats_its_lower_bound(shape, monkeypatch):
    def function(x, at):
        centred = x - x.mean(axis=(0, 1))
        return np.exp(centred).sum(axis=2), x.swapaxes(1, 2) * 2, x[:, 1:] + x[:, :-1], x[:, :, at]

    asked, best = set(), plain.best
    monkeypatch.setattr(plain, "best", lambda *given: asked.add(given[:2]) or best(*given))
    tiled(wl.trace(function, wl.TensorSpec(shape, np.float16), wl.TensorSpec((40,), np.int32)))
    assert asked
    for work, target in asked:
        bound = plain.LowerBound(work, target)
        for choice in plain.choices(work, target):
            steps = [-(-loop.extent // size) for loop, size in zip(work.loops, choice.sizes)]
            assert bound.seconds(choice, steps) <= plain.seconds(work, choice, target), (work, choice)
