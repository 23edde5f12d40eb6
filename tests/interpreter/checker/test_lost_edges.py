"""Mutants of compiled kernels whose blocks meet: each loses one step of its order, and must be reported."""

import re
from functools import cache

import numpy as np
import pytest

import warploom as wl


def ints(*shape, fill=0):
    return np.full(shape, fill, np.int32)


@wl.kernel
def last_block(parts, counter, out):
    for g in wl.grid(parts.shape[0]):
        parts[g].store(0, wl.arange(512))
        if counter.atomic_add(0, 1) == parts.shape[0] - 1:
            out.store(0, parts[0].load(0, 512) + parts[1].load(0, 512))


@wl.kernel
def reversed_chain(rows, ready):
    for g in wl.grid(2):
        ready.wait(0, 1 - g)
        rows[g].store(0, rows[g + 1].load(0, 512) + 1)
        ready.signal(0)


@wl.kernel
def flags_by_the_tile(rows, flags):
    for g in wl.grid(2):
        if g == 1:
            while (flags.atomic_add(wl.arange(512), 0) == 0).any():
                pass
        rows[g + 1].store(0, rows[g].load(0, 512) + 1)
        flags.atomic_add(wl.arange(512), 1)


@wl.kernel
def chained_matmuls(c, b, ready):
    for g in wl.grid(2):
        ready.wait(0, g)
        acc = wl.zeros((128, 128))
        for k in range(0, b.shape[0], 64):
            acc += c[g].load((0, k), (128, 64)) @ b.load((k, 0), (64, 128))
        c[g + 1].store((0, 0), acc, combine="add")
        ready.signal(0)


@wl.kernel
def reads_a_result(a, c, ready, out):
    for g in wl.grid(2):
        acc = wl.zeros((64, 64))
        for k in range(0, a.shape[0], 64):
            acc += a.load((0, k), (64, 64)) @ a.load((k, 0), (64, 64))
        c[g].store((0, 0), acc)
        if ready.atomic_add(0, 1) == 1:
            out.store(0, c[1 - g, 63].load(0, 64))


@wl.kernel
def two_atomics(x):
    for _ in wl.grid(1):
        x.atomic("exchange", wl.arange(1024), 100)
        x.atomic_add(1023 - wl.arange(1024), 1)


def halves(*shape):
    return np.ones(shape, np.float16) / 64


ARGUMENTS = {
    last_block: lambda: (ints(2, 512), ints(1), ints(512)),
    reversed_chain: lambda: (ints(3, 512), ints(1)),
    flags_by_the_tile: lambda: (ints(3, 512), ints(512)),
    chained_matmuls: lambda: (halves(3, 128, 128), halves(128, 128), ints(1)),
    reads_a_result: lambda: (halves(64, 64), halves(2, 64, 64), ints(1), halves(64)),
    two_atomics: lambda: (ints(1024),),
}


@cache
def compiled(kernel):
    return kernel.compile(*ARGUMENTS[kernel](), arch="sm_90a")


def replacing(old, new):
    return lambda text: re.sub(old, new, text)


def without_barrier(side, anchor):
    """Deletes the block barrier that lies nearest `side` of the first line that matches `anchor`."""

    def mutate(text):
        lines = text.splitlines()
        start = next(i for i, line in enumerate(lines) if re.search(anchor, line))
        others = range(start, len(lines)) if side == "after" else range(start, 0, -1)
        del lines[next(i for i in others if re.search(r"warp\.sync role|bar\.sync", lines[i]))]
        return "\n".join(lines)

    return mutate


RACE, UNFENCED = r"race on byte \d+ of the global", r"missing proxy fence on byte \d+ of the global"
UNWRITTEN, UNCOMMUTING = "awaited until it has written", "two atomics that do not commute"
MUTANTS = [
    (last_block, "async", replacing("order acq_rel", "order acquire"), RACE),
    (last_block, "async", replacing("order acq_rel", "order release"), RACE),
    (last_block, "async", without_barrier("before", "tile.atomic"), RACE),
    (last_block, "ptx", replacing(r"atom\.acq_rel\.gpu", "atom"), RACE),
    (last_block, "ptx", replacing(r"atom\.acq_rel", "atom.acquire"), RACE),
    (last_block, "ptx", replacing(r"atom\.acq_rel", "atom.release"), RACE),
    (last_block, "ptx", without_barrier("before", r"atom\."), RACE),
    (reversed_chain, "async", replacing("order release", "order relaxed"), RACE),
    (reversed_chain, "ptx", replacing(r"ld\.acquire", "ld.relaxed"), RACE),
    (reversed_chain, "ptx", replacing(r"red\.release\.gpu", "red"), RACE),
    (reversed_chain, "ptx", without_barrier("after", r"ld\.acquire"), RACE),
    (flags_by_the_tile, "async", replacing("order release", "order relaxed"), RACE),
    (flags_by_the_tile, "ptx", replacing(r".*fence\.acq_rel.*", ""), RACE),
    (chained_matmuls, "async", replacing(".*fence global.*", ""), UNFENCED),
    (chained_matmuls, "ptx", replacing(r"proxy\.async\.global", "proxy.async.shared::cta"), UNFENCED),
    (chained_matmuls, "ptx", replacing(r"ld\.acquire", "ld.relaxed"), RACE),
    (reads_a_result, "async", replacing("0 complete", "0"), UNWRITTEN),
    (reads_a_result, "async", without_barrier("before", "tile.atomic"), RACE),
    (reads_a_result, "ptx", replacing(r'bulk\.wait_group"', 'bulk.wait_group.read"'), UNWRITTEN),
    (two_atomics, "async", without_barrier("after", "exchange"), UNCOMMUTING),
    (two_atomics, "ptx", without_barrier("after", r"\.exch"), UNCOMMUTING),
]


@pytest.mark.parametrize("kernel", ARGUMENTS, ids=lambda kernel: kernel.__name__)
def test_the_compiled_kernel_is_clean_and_agrees_with_its_source(kernel):
    runs = {level: ARGUMENTS[kernel]() for level in ("tile", "async", "ptx")}
    for level, arguments in runs.items():
        compiled(kernel).interpret(*arguments, level=level)
        assert all(map(np.array_equal, arguments, runs["tile"]))


@pytest.mark.parametrize(("kernel", "level", "mutate", "message"), MUTANTS)
def test_a_mutant_is_reported(kernel, level, mutate, message):
    mutant = wl.compile(mutate(compiled(kernel).ir(level)))
    with pytest.raises(wl.RaceError, match=message):
        mutant.interpret(*ARGUMENTS[kernel](), level=level)
