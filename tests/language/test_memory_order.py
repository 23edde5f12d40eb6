"""Blocks that share global memory: through atomics, locks, counters, spin loops and combining stores.

On a CPU each case runs at every level, under the checker. On a GPU it runs on many more work tiles and many
times over, so that a missing barrier or fence shows.
"""

import re
import subprocess
import sys
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom import expert

from ..support.kernels import run_on_cpu
from ..support.ptxas import assemble
from ..support.strided import from_gpu, to_gpu

REPEATS = 40


def ints(*shape):
    return np.zeros(shape, np.int32)


def small(*shape, dtype=np.float16):
    """Whole numbers whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(dtype)


def reference_matmul(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


class Case(NamedTuple):
    kernel: object
    arguments: tuple
    expected: np.ndarray
    """What the last array must hold afterwards."""


def exchange_then_add(n):
    @wl.kernel
    def kernel(x):
        for i in wl.grid(x.shape[0]):
            x[i].atomic("exchange", wl.arange(1024), 100)
            x[i].atomic_add(1023 - wl.arange(1024), 1)
            x[i].store(0, wl.full(1024, 50, wl.i32), combine="max")
            x[i].atomic("xor", wl.arange(1024) ^ 512, 2)

    return Case(kernel, (ints(n, 1024),), ints(n, 1024) + (101 ^ 2))


def last_block_by_stores(n):
    @wl.kernel
    def kernel(x, parts, arrived, out):
        for g, p in wl.grid(x.shape[:2]):
            parts[g, p].store(0, x[g, p].load(0, 512))
            if arrived.atomic_add(g, 1) == x.shape[1] - 1:
                out[g].store(0, parts[g].load((0, 0), (4, 512)).sum(axis=0))

    x = small(n, 3, 512, dtype=np.int32)
    return Case(kernel, (x, ints(*x.shape), ints(n), ints(n, 512)), x.sum(1))


def last_block_by_atomics(n):
    @wl.kernel
    def kernel(x, sums, arrived, out):
        for g, p in wl.grid(x.shape[:2]):
            sums[g].atomic_add(0, x[g, p].load(0, 512))
            if arrived.atomic_add(g, 1) == x.shape[1] - 1:
                out[g].store(0, sums[g].load(0, 512))

    x = small(n, 3, 512, dtype=np.int32)
    return Case(kernel, (x, ints(n, 512), ints(n), ints(n, 512)), x.sum(1))


@wl.kernel
def split_k(a, b, parts, arrived, out):
    for i, p in wl.grid(a.shape[0], 2, step=(64, 1)):
        acc = wl.zeros((64, 64))
        for k in range(p * 128, p * 128 + 128, 64):
            acc += a.load((i, k), (64, 64)) @ b.load((k, 0), (64, 64))
        parts[p].store((i, 0), acc)
        if arrived.atomic_add(i // 64, 1) == 1:
            out.store((i, 0), parts[0].load((i, 0), (64, 64)) + parts[1].load((i, 0), (64, 64)))


def last_block_by_tma_stores(n):
    a, b, out = small(64 * n, 256), small(256, 64), np.zeros((64 * n, 64), np.float32)
    return Case(split_k, (a, b, np.stack([out, out]), ints(n), out), reference_matmul(a, b))


def lock(n, warps=None):
    @wl.kernel
    def kernel(x, locks, out):
        for i in wl.grid(x.shape[0], warps=warps):
            while locks.atomic_cas(i % 2, 0, 1) != 0:
                pass
            out[i % 2].store(0, out[i % 2].load(0, 512) + x[i].load(0, 512))
            locks.atomic("exchange", i % 2, 0)

    x = small(2 * min(n, 200), 512, dtype=np.int32)
    return Case(kernel, (x, ints(2), ints(2, 512)), x.reshape(-1, 2, 512).sum(0))


def lock_of_one_warp(n):
    return lock(n, warps=1)


@wl.kernel
def locked_matmul(a, b, locks, out):
    for i, p in wl.grid(a.shape[0], a.shape[1], step=(64, 128)):
        acc = wl.zeros((64, 64))
        for k in range(p, p + 128, 64):
            acc += a.load((i, k), (64, 64)) @ b.load((k, 0), (64, 64))
        while locks.atomic_cas(i // 64, 0, 1) != 0:
            pass
        out.store((i, 0), out.load((i, 0), (64, 64)) + acc)
        locks.atomic("exchange", i // 64, 0)


def lock_after_a_matmul(n):
    a, b = small(64 * n, 256), small(256, 64)
    return Case(locked_matmul, (a, b, ints(n), np.zeros((64 * n, 64), np.float32)), reference_matmul(a, b))


@wl.kernel
def two_stages(x, b, hidden, ready, out, blocks: wl.Const = None):
    for i, stage in wl.grid(x.shape[0], 2, step=(64, 1), blocks=blocks):
        if stage == 0:
            hidden.store((i, 0), 2 * x.load((i, 0), (64, 128)))
            ready.signal(i // 64)
        else:
            ready.wait(i // 64, 1)
            acc = wl.zeros((64, 64))
            for k in range(0, 128, 64):
                acc += hidden.load((i, k), (64, 64)) @ b.load((k, 0), (64, 64))
            out.store((i, 0), acc)


def producer_and_consumer(n, *blocks):
    x, b, out = small(64 * n, 128), small(128, 64), np.zeros((64 * n, 64), np.float32)
    return Case(two_stages, (x, b, np.zeros_like(x), ints(n), out, *blocks), 2 * reference_matmul(x, b))


def persistent_producer_and_consumer(n):
    return producer_and_consumer(n, 3)


def wait_in_each_step(n):
    @wl.kernel
    def kernel(x, b, hidden, ready, out):
        for g, p in wl.grid(x.shape[0], 4):
            if p < 3:
                hidden[g].store((0, 64 * p), 2 * x[g].load((0, 64 * p), (64, 64)))
                ready.signal((g, p))
            else:
                acc = wl.zeros((64, 64))
                for k in range(0, x.shape[2], 64):
                    ready.wait((g, k // 64), 1)
                    acc += hidden[g].load((0, k), (64, 64)) @ b.load((k, 0), (64, 64))
                out[g].store((0, 0), acc)

    x, b, out = small(n // 2, 64, 192), small(192, 64), np.zeros((n // 2, 64, 64), np.float32)
    return Case(kernel, (x, b, np.zeros_like(x), ints(n // 2, 3), out), 2 * reference_matmul(x, b))


def buffer_that_is_used_again(n):
    @wl.kernel
    def kernel(x, b, buffer, full, free, out):
        for g, p in wl.grid(x.shape[0], 2):
            acc = wl.zeros((64, 64))
            for step in range(x.shape[2] // 64):
                if p == 0:
                    free.wait(g, step)
                    buffer[g].store((0, 0), x[g].load((0, 64 * step), (64, 64)))
                    full.signal(g)
                else:
                    full.wait(g, step + 1)
                    left = buffer[g].load((0, 0), (64, 64))
                    free.signal(g)
                    acc += left @ b.load((64 * step, 0), (64, 64))
            if p == 1:
                out[g].store((0, 0), acc)

    n = min(n // 2, 16)
    x, b, out = small(n, 64, 192), small(192, 64), np.zeros((n, 64, 64), np.float32)
    return Case(kernel, (x, b, out.astype(x.dtype), ints(n), ints(n), out), reference_matmul(x, b))


def spin_on_a_window(n):
    @wl.kernel
    def kernel(x, parts, flags, out):
        for g, p in wl.grid(x.shape[0], 4):
            if p < 3:
                parts[g, p].store(0, x[g, p].load(0, 256))
                flags.atomic_max((g, p), 1.0)
            else:
                seen = flags[g].load(0, 64, fill=1.0)
                while seen.min() == 0:
                    seen = flags[g].load(0, 64, fill=1.0)
                out[g].store(0, parts[g].load((0, 0), (4, 256)).sum(axis=0))

    x = small(n, 3, 256, dtype=np.int32)
    return Case(kernel, (x, np.zeros_like(x), np.zeros((n, 3)), ints(n, 256)), x.sum(1))


def hand_written_launch(n):
    @wl.kernel
    def kernel(x, hidden, ready, out):
        with expert.launch(2 * x.shape[0], 4):
            row = wl.program_id(0) // 2
            if wl.program_id(0) % 2 == 0:
                hidden[row].store(0, x[row].load(0, 512))
                ready.signal(row)
            else:
                ready.wait(row, 1)
                out[row].store(0, hidden[row].load(0, 512))

    x = small(n, 512, dtype=np.int32)
    return Case(kernel, (x, np.zeros_like(x), ints(n), np.zeros_like(x)), x)


def look_back(n):
    @wl.kernel
    def kernel(x, states, sums, out):
        for i in wl.grid(x.shape[0]):
            own = wl.cumsum(x[i].load(0, 256), 0)
            total = x[i].load(0, 256).sum()
            sums[0, i] = total
            states.signal(i)
            before, j = total * 0, i - 1
            while j >= 0:
                state = states.atomic_add(j, 0)
                if state > 0:
                    before += sums[state - 1, j]
                    j = -1 if state == 2 else j - 1
            sums[1, i] = before + total
            states.signal(i)
            out[i].store(0, own + before)

    x = small(2 * n, 256, dtype=np.int32)
    return Case(kernel, (x, ints(2 * n), ints(2, 2 * n), ints(*x.shape)), x.cumsum().reshape(x.shape))


def spin_on_a_plain_load(n):
    @wl.kernel
    def kernel(x, flags, out):
        for i in wl.grid(x.shape[0]):
            if i > 0:
                while flags[i - 1] == 0:
                    pass
            out[i].store(0, x[i].load(0, 256) + out.load((i - 1, 0), 256))
            flags.atomic_add(i, 1)

    x = small(2 * min(n, 200), 256, dtype=np.int32)
    return Case(kernel, (x, ints(len(x)), ints(*x.shape)), x.cumsum(0))


def grid_barrier(n):
    @wl.kernel
    def kernel(x, parts, arrived, out):
        for i in wl.grid(x.shape[0]):
            parts[i].store(0, x[i].load(0, 256))
            arrived.signal(0)
            arrived.wait(0, x.shape[0])
            out[i].store(0, parts[x.shape[0] - 1 - i].load(0, 256))

    x = small(min(2 * n, 64), 256, dtype=np.int32)
    return Case(kernel, (x, ints(*x.shape), np.zeros(1, np.uint64), ints(*x.shape)), x[::-1])


def tile_of_swaps(n):
    @wl.kernel
    def kernel(x, out):
        for i in wl.grid(x.shape[0]):
            out[i].store(0, x[i].atomic_cas(0, 1, wl.arange(512)) + 1000 * x[i].load(0, 512))

    x = small(n, 500, dtype=np.int64)
    return Case(kernel, (x, np.zeros_like(x)), x + 1000 * np.where(x == 1, np.arange(500), x))


@wl.kernel
def combined_matmul(a, b, out, combine: wl.Const):
    for i, p in wl.grid(a.shape[0], a.shape[1], step=(64, 128)):
        acc = wl.zeros((64, 64))
        for k in range(p, p + 128, 64):
            acc += a.load((i, k), (64, 64)) @ b.load((k, 0), (64, 64))
        out.store((i, 0), acc, combine=combine)


def combined(n, dtype, combine, columns=56):
    a, b, out = small(64 * n - 5, 256), small(256, columns), small(64 * n - 5, columns, dtype=dtype)
    parts = [
        out.astype(np.float32),
        reference_matmul(a[:, :128], b[:128]),
        reference_matmul(a[:, 128:], b[128:]),
    ]
    expected = {"add": np.sum, "min": np.min, "max": np.max}[combine](parts, axis=0)
    return Case(combined_matmul, (a, b, out, combine), expected.astype(dtype))


OVERLAPPING_ROWS = """
func.func @overlap_add(%a: !tile.view<64x64xf16>, %b: !tile.view<64x64xf16>) -> !tile.view<1072xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c16 = arith.constant 16 : index
  %c64 = arith.constant 64 : index
  %out = host.alloc () zeroed : !tile.view<1072xf32>
  %rows = tile.view %out offset %c0 sizes [%c64, %c64] strides [%c16, %c1] : !tile.view<64x64xf32>
  tile.grid "overlap_add" (%i) to (%c1) step (%c1) {
    %left = tile.load %a[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf16>
    %right = tile.load %b[%c0, %c0] axes [0, 1] : !tile.reg<64x64xf16>
    %product = tile.matmul %left, %right : !tile.reg<64x64xf32>
    tile.store %product, %rows[%c0, %c0] axes [0, 1] combine add
  }
  func.return %out : !tile.view<1072xf32>
}"""


def test_a_combining_store_adds_every_element_of_rows_that_overlap():
    a, b, expected = small(64, 64), small(64, 64), np.zeros(1072, np.float32)
    np.add.at(expected, np.arange(64)[:, None] * 16 + np.arange(64), reference_matmul(a, b))
    program = wl.compile(OVERLAPPING_ROWS)
    assert "cp.reduce" in program.launches(a, b)[-1].ptx
    for level in "tile", "async", "ptx":
        np.testing.assert_array_equal(program.interpret(a, b, level=level), expected)


CASES = [
    exchange_then_add,
    last_block_by_stores,
    last_block_by_atomics,
    last_block_by_tma_stores,
    lock,
    lock_of_one_warp,
    lock_after_a_matmul,
    producer_and_consumer,
    persistent_producer_and_consumer,
    wait_in_each_step,
    buffer_that_is_used_again,
    spin_on_a_window,
    hand_written_launch,
    look_back,
    spin_on_a_plain_load,
    grid_barrier,
    tile_of_swaps,
]
MATMULS = [last_block_by_tma_stores, lock_after_a_matmul, producer_and_consumer]


def check_on_cpu(case, **options):
    run_on_cpu(case.kernel, *case.arguments, **options)
    assert_array_equal([x for x in case.arguments if isinstance(x, np.ndarray)][-1], case.expected)


def check_on_gpu(case, **options):
    originals = [to_gpu(x) if isinstance(x, np.ndarray) else x for x in case.arguments]
    expected = to_gpu(case.expected.astype([x for x in case.arguments if hasattr(x, "dtype")][-1].dtype))
    for _ in range(REPEATS):
        arguments = [x.copy() if hasattr(x, "dtype") else x for x in originals]
        case.kernel(*arguments, **options)
        out = [x for x in arguments if hasattr(x, "dtype")][-1]
        if not (out.view(np.uint8) == expected.view(np.uint8)).all():
            assert_array_equal(from_gpu(out), case.expected)


@pytest.mark.parametrize("make", CASES)
def test_on_a_cpu(make):
    check_on_cpu(make(2))


@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
@pytest.mark.parametrize("make", MATMULS)
def test_matmuls_on_other_targets(make, arch):
    check_on_cpu(case := make(1), arch=arch)
    assemble(case.kernel.compile(*case.arguments, arch=arch).ptx)


@pytest.mark.gpu
@pytest.mark.parametrize("make", CASES)
def test_on_a_gpu(make):
    check_on_gpu(make(1500))


@pytest.mark.gpu
@pytest.mark.parametrize("make", [*MATMULS, lock])
def test_on_a_gpu_with_mma_sync(make):
    check_on_gpu(make(500), arch="sm_80")


def ptx_of(case, **options):
    return case.kernel.compile(*case.arguments, **options).ptx


def test_ordered_matmuls_keep_tma():
    waits = ptx_of(producer_and_consumer(1))
    assert re.search(r"ld\.acquire.*?fence\.proxy\.async\.global.*?bulk\.tensor\.2d\.shared", waits, re.S)
    for releases in map(ptx_of, (last_block_by_tma_stores(1), lock_after_a_matmul(1))):
        assert "bulk.tensor.2d.shared" in releases
        assert re.search(
            r"d\.global\.shared.*?bulk\.wait_group 0.*?bar\.sync.*?(acq_rel|release)", releases, re.S
        )
        assemble(releases)


def test_no_load_runs_ahead_of_a_spin_loop():
    @wl.kernel
    def kernel(a, ready, out):
        for i in wl.grid(a.shape[0], step=64):
            while ready[0] == 0:
                pass
            out.store((i, 0), a.load((i, 0), (64, 64)) @ a.load((0, 0), (64, 64)))

    a = small(64, 64)
    text = kernel.compile(a, ints(1), a.copy()).ir("async")
    assert text.index("tile.atomic_load") < text.index("fetch") and "async_copy.load" not in text


def test_only_a_loop_that_memory_alone_can_end_polls():
    @wl.kernel
    def kernel(x, out, goes_on: wl.Const, step: wl.Const):
        for _ in wl.grid(1):
            i = out[0]
            while goes_on(x, i):
                i = step(x, i)
            out[0] = i

    def polls(goes_on, step=lambda x, i: i + 1):
        return "tile.atomic_load" in kernel.compile(ints(4), ints(1), goes_on, step).ir("tile")

    assert polls(lambda x, i: x[0] == 0) and polls(lambda x, i: (x[0] == 0) & (i < 100))
    assert not polls(lambda x, i: i < x[0]) and not polls(lambda x, i: x[i] < 5)
    assert not polls(lambda x, i: i >= 0, lambda x, i: x[i])


def test_atomics_that_nothing_observes_cost_no_barrier():
    @wl.kernel
    def histogram(x, counts):
        for i in wl.grid(x.shape[0], step=1024):
            for j in range(i, i + 1024, 256):
                counts.atomic_add(x.load(j, 256), 1)

    ptx = histogram.compile(ints(1024), ints(8)).ptx
    assert "red.global.add" in ptx and not re.search(r"bar\.|fence\.acq|\.gpu|clock", ptx)


COMBINATIONS = [
    (np.float32, "add", 56, "cp.reduce"),
    (np.float16, "add", 56, "cp.reduce"),
    (ml_dtypes.bfloat16, "add", 56, "cp.reduce"),
    (np.int32, "min", 56, "cp.reduce"),
    (np.int64, "max", 56, "cp.reduce"),
    (np.int64, "add", 56, "red.global.add.u64"),
    (np.float32, "max", 56, "atom.global.cas"),
    (np.float32, "add", 53, "red.global.add.f32"),
]


@pytest.mark.parametrize(("dtype", "combine", "columns", "instruction"), COMBINATIONS)
def test_an_accumulator_combines(dtype, combine, columns, instruction):
    check_on_cpu(case := combined(1, dtype, combine, columns))
    assert instruction in ptx_of(case)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "combine", "columns", "instruction"), COMBINATIONS)
def test_an_accumulator_combines_on_a_gpu(dtype, combine, columns, instruction):
    check_on_gpu(combined(200, dtype, combine, columns))


@wl.kernel
def combine_rows(x, out, combine: wl.Const):
    for i in wl.grid(x.shape[0]):
        out.store(-8, x[i].load(-8, 2048), combine=combine)


@pytest.mark.parametrize(
    ("dtype", "combine", "arch", "instruction"),
    [
        (np.float32, "add", "sm_90a", "add.v4.f32"),
        (np.float32, "add", "sm_80", "add.f32"),
        (np.float16, "add", "sm_80", "noftz.f16x2"),
        (ml_dtypes.bfloat16, "add", "sm_90a", "noftz.v4.bf16x2"),
        (np.float64, "min", "sm_90a", "cas.b64"),
        (np.uint32, "max", "sm_90a", "max.u32"),
    ],
)
def test_a_tile_combines_up_to_the_edges(run, dtype, combine, arch, instruction):
    x, out = small(5, 1000, dtype=dtype), np.ones(1000, dtype)
    expected = {"add": np.sum, "min": np.min, "max": np.max}[combine]([out, *x], axis=0)
    run(combine_rows, x, out, combine, arch=arch)
    assert_array_equal(out, expected)
    assert instruction in combine_rows.compile(x, out, combine, arch=arch).ptx


def test_split_k_combines_once():
    @wl.kernel
    def kernel(a, b, out):
        for i in wl.grid(a.shape[0], step=64, split=2):
            acc = wl.zeros((64, 64))
            for k in range(0, a.shape[1], 64):
                acc += a.load((i, k), (64, 64)) @ b.load((k, 0), (64, 64))
            out.store((i, 0), acc, combine="add")

    a, b = small(64, 128), small(128, 64)
    check_on_cpu(Case(kernel, (a, b, np.ones((64, 64), np.float32)), reference_matmul(a, b) + 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, n: x.store(0, 1.0, combine="mul"), "cannot combine by 'mul'; choose from add, min, max"),
        (lambda x, n: x.store(0, 1.0, combine="max"), "has no `max` on f16"),
        (lambda x, n: x.atomic_cas(0, 0, 1), "has no `cas` on f16"),
        (lambda x, n: x.signal(0), "a counter is an integer of 32 or 64 bits"),
        (lambda x, n: n.wait(0, 0.5), "a count is an integer"),
        (lambda x, n: n.wait(wl.arange(4), 1), "a wait is for one counter"),
    ],
)
def test_mistakes(mistake, message):
    @wl.kernel
    def kernel(x, n, mistake: wl.Const):
        for _ in wl.grid(1):
            mistake(x, n)

    with pytest.raises(wl.CompileError, match=rf"(?s)test_memory_order\.py:\d+.*{message}"):
        kernel.compile(small(4), ints(4), mistake)


HANG = """
import cupy
import warploom as wl

@wl.kernel
def hang(flag):
    for i in wl.grid({blocks}):
        {body}

hang(cupy.zeros(1, "int32"), watchdog={watchdog})
wl.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "blocks", "watchdog", "message"),
    [
        ("flag.wait(0, 1)", 2, True, "the watchdog stopped a wait for another block"),
        (
            "while flag.atomic_cas(0, 1, 2) == 0: pass",
            2,
            True,
            "the watchdog stopped a wait for another block",
        ),
        ("flag.signal(0); flag.wait(0, 100000)", 100000, False, "wait only for earlier work tiles"),
    ],
)
def test_a_wait_that_nothing_ends_stops_the_kernel(tmp_path, body, blocks, watchdog, message):
    (script := tmp_path / "hang.py").write_text(HANG.format(body=body, blocks=blocks, watchdog=watchdog))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=90)
    assert done.returncode and message in done.stderr and "hang.py:8" in done.stderr


def test_a_bounded_spin_sees_a_write_through_another_view():
    @wl.kernel
    def kernel(flags, data, out):
        for g in wl.grid(2):
            if g == 1:
                data[0] = 7
                flags.flatten().atomic_add(3, 1)
            else:
                for _ in range(1000):
                    if flags[1, 1] != 0:
                        break
                out[0] = data[0]

    arguments = np.zeros((2, 2), np.int32), np.zeros(1, np.int32), (out := np.zeros(1, np.int32))
    kernel.compile(*arguments).interpret(*arguments, level="ptx")
    assert out[0] == 7
