"""Ordinary ways to write a kernel keep its fast paths, or get a remark that says why not."""

import os

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom import kernels
from warploom.tools.bench import plain_kernels

from ..support.kernels import run_on_cpu, run_on_gpu
from ..support.ptxas import assemble

THOROUGH = os.environ.get("WARPLOOM_THOROUGH") == "1"
RUNS = [run_on_cpu, pytest.param(run_on_gpu, marks=pytest.mark.gpu)]


def compiled(kernel, *arguments, **keywords):
    """The program that a call with exactly these arguments runs."""
    module, options, _ = kernel.trace(*arguments, **keywords)
    return wl.compile(module, **options)


def small_integers(*shape, dtype=np.float16):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


@wl.kernel
def grouped_order(a, b, c, shift, STEP: wl.Const = 64):
    """Triton's order of tiles, whose coordinates the compiler cannot prove to be positive."""
    rows, columns = wl.cdiv(a.shape[0], 64), wl.cdiv(b.shape[1], 64)
    for tile in wl.grid(rows * columns):
        first, within = tile // (8 * columns) * 8, tile % (8 * columns)
        height = min(rows - first, 8)
        i, j = first + within % height, within // height * 64
        c.store(((i + shift) * STEP, j), a.load((i * 64, 0), (64, 16)) @ b.load((0, j), (16, 64)))


@pytest.mark.parametrize("run", RUNS)
def test_whole_tiles_are_stored_by_tma_whatever_their_sign(run):
    a, b, c = small_integers(128, 16), small_integers(16, 64), np.zeros((128, 64), np.float16)
    assert "async_copy.store" in compiled(grouped_order, a, b, c, -1).ir("async")
    run(grouped_order, a, b, c, -1)
    np.testing.assert_array_equal(c, np.concatenate([a[64:] @ b, np.zeros((64, 64))]))
    assert "does not use TMA: it may start before" in compiled(grouped_order, a, b, c, -1, STEP=60).ir(
        "async"
    )


@wl.kernel
def second_of_each_pair(x, y, width, HINT: wl.Const):
    width = wl.multiple_of(width, 8) if HINT else width
    for i in wl.grid(y.shape[0]):
        y[i].store(0, x[2 * i : 2 * i + 2].reshape(-1, width)[1].load(0, 1024))


@pytest.mark.parametrize("run", RUNS)
def test_a_hint_gives_a_reshape_with_run_time_extents_wide_loads(run):
    x, y = small_integers(4, 1024), np.zeros((2, 1024), np.float16)
    assert "say so with wl.multiple_of" in compiled(second_of_each_pair, x, y, 1024, HINT=False).ir("async")
    hinted = compiled(second_of_each_pair, x, y, 1024, HINT=True)
    assert "ld.global.u16" not in hinted.ptx and "remarks" not in hinted.ir("async")
    run(second_of_each_pair, x, y, 1024, HINT=True)
    np.testing.assert_array_equal(y, x[1::2])
    with pytest.raises(wl.ArgumentError, match=r"test_fast_paths.py:\d+.*not a multiple of 8"):
        run(second_of_each_pair, x, y, 4, HINT=True)


@wl.kernel
def decayed_sums(x, order, out):
    for c in wl.grid(x.shape[1], step=128):
        state = wl.zeros(128)
        for t in range(order.shape[0]):
            state = state * 2 + x[order[t]].load(c, 128)
            out[t].store(c, state)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("steps", "options"), [(7, {"stages": 4}), (2, {"stages": 4}), (17, {})], ids=str)
def test_a_loop_with_no_matmul_loads_ahead_and_needs_no_barrier(run, steps, options):
    x, order = small_integers(5, 100, dtype=np.float32), np.arange(steps, dtype=np.int32) * 3 % 5
    out = np.zeros((steps, 100), np.float32)
    ptx = compiled(decayed_sums, x, order, out, **options).ptx
    assert "bar.sync" not in ptx and ptx.count("ld.global") == 2 * 2 * (options.get("stages", 17) - 1)
    assemble(ptx)
    run(decayed_sums, x, order, out, **options)
    np.testing.assert_array_equal(out, np.tril(2.0 ** np.subtract.outer(*[np.arange(steps)] * 2)) @ x[order])


@pytest.mark.parametrize(("step", "barriers"), [(96, False), (192, False), (48, True)])
def test_stores_in_a_loop_need_a_barrier_only_if_other_threads_touch_their_elements(step, barriers):
    @wl.kernel
    def double(x, start):
        for i in range(start, x.shape[0], step):
            x.store(i, x.load(i, 96) * 2)

    x = np.ones(300, np.float32)
    assert ("warp.sync" in compiled(double, x, 5, warps=3).ir("async")) == barriers
    run_on_cpu(double, x, 5, warps=3)
    assert x.sum() == sum(2.0 ** sum(i <= at < i + 96 for i in range(5, 300, step)) for at in range(300))


def test_column_sums_stay_within_threads_where_there_are_enough_columns():
    @wl.kernel
    def column_sums(x, out):
        out.store(0, x.load((0, 0), (8, 1024)).sum(axis=0))

    ptx = compiled(column_sums, np.zeros((8, 1024), np.float32), np.zeros(1024, np.float32), warps=8).ptx
    assert ".shared.v" not in ptx and "shfl.sync.bfly" not in ptx and "bar.sync" not in ptx


@wl.kernel
def gathered_product(x, w, rows, y):
    for i in wl.grid(y.shape[0], step=128):
        row, acc = rows.load(i, 128, fill=-1)[:, None], wl.zeros((128, 16))
        for k in range(0, x.shape[1], 32):
            column = k + wl.arange(32)[None, :]
            a = x.gather((row // 2, column), mask=(row != -1) & (column < x.shape[1]))
            acc += a @ w.load((0, k), (16, 32)).T
        y.store((i, 0), acc)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "options", [{}, *[{"arch": "sm_80"}, {"arch": "sm_100a"}, {"warps": 4}] * THOROUGH], ids=str
)
def test_gathered_rows_run_ahead(run, options):
    x, w, y = small_integers(9, 72), small_integers(16, 72), np.zeros((150, 16), np.float32)
    rows = np.random.default_rng(0).integers(-1, 18, 150, np.int32)
    program = compiled(gathered_product, x, w, rows, y, **options)
    assert "cp.async.cg" in program.ptx and "remarks" not in program.ir("async")
    assemble(program.ptx)
    run(gathered_product, x, w, rows, y, **options)
    np.testing.assert_array_equal(y, np.where(rows[:, None] < 0, 0, x[rows // 2]) @ w.T)
    for level, wrong in [("async", 18), ("ptx", -3)]:
        rows[5] = wrong
        with pytest.raises(wl.CheckError, match=r"test_fast_paths.py:\d+.*out of bounds"):
            program.interpret(x, w, rows, y, level=level)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("start", "is_copied"), [(8, True), *[(4, False)] * THOROUGH])
def test_pages_that_are_looked_up_in_the_loop_are_copied_if_their_vectors_are_aligned(run, start, is_copied):
    @wl.kernel
    def weighted_pages(p, cache, table, out):
        acc = wl.zeros((64, 16))
        for n in range(0, p.shape[1], 32):
            token = (n + wl.arange(32))[:, None]
            values = cache.gather((table.gather(token // 4), token % 4, start + wl.arange(16)[None, :]))
            acc += p.load((0, n), (64, 32)) @ values
        out.store((0, 0), acc)

    p, cache, out = small_integers(64, 96), small_integers(30, 4, 24), np.zeros((64, 16), np.float32)
    table = np.random.default_rng(0).permutation(30)[:24]
    assert ("cp.async.cg" in compiled(weighted_pages, p, cache, table, out).ptx) == is_copied
    run(weighted_pages, p, cache, table, out)
    np.testing.assert_array_equal(out, p @ cache[table].reshape(96, 24)[:, start : start + 16])


@wl.kernel
def gathered_codes(p, cache, rows, out, K: wl.Const):
    total = wl.zeros((64, 32))
    for n in range(0, rows.shape[0], 32):
        row = rows.load(n, 32, fill=-1)[:, None]
        total += p.load((0, 0), (64, K)) @ cache.gather((row, wl.arange(K)), mask=row >= 0).astype(p.dtype).T
    out.store((0, 0), total)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("dtype", "width"), [(np.float16, 64), (ml_dtypes.float8_e4m3fn, 256)])
def test_gathers_run_ahead_of_a_conversion_and_of_a_division_along_k(run, dtype, width):
    p, cache = small_integers(64, width, dtype=dtype), small_integers(9, width, dtype=ml_dtypes.float8_e4m3fn)
    rows, out = np.arange(64, dtype=np.int32) * 4 % 9, np.zeros((64, 32), np.float32)
    text = compiled(gathered_codes, p, cache, rows, out, width).ir("async")
    assert "async_copy.fetch" in text and "tile.gather" not in text and "remarks" not in text
    run(gathered_codes, p, cache, rows, out, width)
    np.testing.assert_array_equal(out, p.astype("f4") @ cache[rows].astype("f4").reshape(2, 32, -1).sum(0).T)


def test_shifts_masks_and_running_offsets_keep_wide_accesses():
    @wl.kernel
    def copy(x, y, start, count):
        i, j = start & -8, 0
        while j < count:
            y.store(j, x.load(i + (count << 3), 1024))
            i, j = i + 1024, j + 1024

    x, y = small_integers(4096), np.zeros(1024, np.float16)
    assert "u16" not in compiled(copy, x, y, 13, 2).ptx
    run_on_cpu(copy, x, y, 13, 2)
    np.testing.assert_array_equal(y, x[8 + 16 :][:1024])


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("options", [{}, *[{"arch": "sm_89"}, {"arch": "sm_100a"}] * THOROUGH], ids=str)
def test_the_format_of_8_bit_floats_may_be_an_argument(run, options):
    @wl.kernel
    def product(a, b, c, format):
        total = wl.zeros((64, 16))
        for k in range(0, a.shape[1], 32):
            x, y = a.load((0, k), (64, 32)), b.load((0, k), (16, 32)).T
            if format == 1:
                total += x.bitcast(wl.f8e5m2) @ y.bitcast(wl.f8e5m2)
            else:
                total += x.bitcast(wl.f8e4m3) @ y.bitcast(wl.f8e4m3)
        c.store((0, 0), total)

    a, b, c = small_integers(64, 64), small_integers(16, 64)[::-1], np.zeros((64, 16), np.float32)
    for format, dtype in enumerate([ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]):
        codes = [np.ascontiguousarray(x.astype(dtype)).view(np.uint8) for x in (a, b)]
        run(product, *codes, c, format, **options)
        np.testing.assert_array_equal(c, a @ b.T)
    text = compiled(product, *codes, c, 0, **options).ir("async")
    assert "tile.bitcast" not in text and "remarks" not in text


@wl.kernel
def mixed_formats(a, b, c, left, right, READS: wl.Const):
    def times(x, y):
        return x @ y.bitcast(wl.f8e5m2) if right else x @ y.bitcast(wl.f8e4m3)

    total = wl.zeros((64, 16))
    for k in range(0, a.shape[1], 32):
        x, y = a.load((0, k), (64, 32)), b.load((0, k), (16, 32)).T
        if left:
            total += times(x.bitcast(wl.f8e5m2), y)
            total *= x.bitcast(wl.f8e5m2).astype(wl.f32).max() if READS else 1
        else:
            total += times(x.bitcast(wl.f8e4m3), y)
            total *= x.bitcast(wl.f8e4m3).astype(wl.f32).max() if READS else 1
    c.store((0, 0), total)


@pytest.mark.parametrize("reads_left", [False, *[True] * THOROUGH])
def test_blackwell_takes_the_formats_in_its_descriptor_unless_other_ops_read_the_values(reads_left):
    a, b, c = small_integers(64, 32), small_integers(16, 32)[::-1], np.zeros((64, 16), np.float32)
    dtypes, program = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2], None
    for left, right, level in [(False, True, "async"), (True, False, "ptx"), (True, True, "ptx")]:
        codes = [np.ascontiguousarray(x.astype(dtypes[i])).view(np.uint8) for x, i in ((a, left), (b, right))]
        program = program or compiled(mixed_formats, *codes, c, left, right, reads_left, arch="sm_100a")
        program.interpret(*codes, c, left, right, level=level)
        np.testing.assert_array_equal(c, a @ b.T * (3 if reads_left else 1))
    assert len(assemble(program.ptx)) == 1 + reads_left
    if THOROUGH:  # A program for any strides has a test of alignment in each arm.
        program = mixed_formats.compile(*codes, c, True, True, reads_left, arch="sm_100a")
        assert len([name for name in assemble(program.ptx) if "strided" not in name]) == 1 + reads_left
        for array in codes[0], np.repeat(codes[0], 2, axis=1)[:, ::2]:
            program.interpret(array, codes[1], c, True, True, level="ptx")
            np.testing.assert_array_equal(c, a @ b.T * (3 if reads_left else 1))


def test_a_scan_between_matmuls_needs_no_shuffles_and_its_triangular_mask_no_second_loop():
    x = np.zeros((1, 64, 128), np.float16)
    text = compiled(plain_kernels.gated_linear_attention, x, x, x, x.astype(np.float32), warps=8).ptx
    assert "shfl.sync.bfly" not in text and text.count("wgmma.commit_group") == 4 * text.count(".entry")


def test_fp8_attention_skips_masked_tiles_overlaps_its_matmuls_and_reorders_in_vectors():
    x = np.zeros((1, 1, 256, 128), ml_dtypes.float8_e4m3fn)
    program = compiled(kernels.attention, x, x, x, causal=True)
    text = program.ir("async")
    assert "warp.take_turn" in text and "mma.wait pending 1" in text and "elementwise exp " not in text
    assert "st.global.v2.b32" in program.ptx and "ld.global.v2.b32" in program.ptx
    assemble(program.ptx)
    # A NaN among the values would reach every row whose loop loads it.
    v = x.copy()
    v[..., 128:, :] = np.nan
    assert not np.isnan(program.interpret(x, x, v, level="async")[..., :128, :].astype(np.float32)).any()


def test_two_blocks_that_walk_pages_share_a_multiprocessor():
    q, cache, table = small_integers(1, 4, 128), small_integers(2, 16, 1, 128), np.zeros((1, 2), np.int32)
    program = compiled(plain_kernels.paged_decoding, q, cache, cache, table, np.ones(1, np.int32))
    assert "resident 2" in program.ir("async") and ".minnctapersm 2" in program.ptx
    assert set(assemble(program.ptx).values()) == {128}


@pytest.mark.parametrize("run", RUNS)
def test_a_loop_that_loads_ahead_runs_each_iteration_once_whatever_its_bounds(run):
    @wl.kernel
    def running_sums(x, out, start, stop):
        state = wl.zeros(32)
        for t in range(start, stop, 2):
            state += x.load((t, 0), (1, 32))[0]
            out.store((t, 0), state[None, :])
        out[0].store(0, state)

    x = small_integers(20, 32, dtype=np.float32)
    for stop in 0, 4, 7, 9, 10, 20:
        out, expected = np.zeros_like(x), np.zeros_like(x)
        expected[3:stop:2], expected[0] = x[3:stop:2].cumsum(0), x[3:stop:2].sum(0)
        run(running_sums, x, out, 3, stop, stages=4)
        np.testing.assert_array_equal(out, expected)
